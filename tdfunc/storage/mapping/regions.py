"""Parts of files that are mapped under tensors, and how such tensors go to other processes by reference."""

import contextlib
import copy
import dataclasses
import errno
import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from typing import Any, BinaryIO, TypeAlias

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from tdfunc._torch import was_written
from tdfunc.leaves.row_views import check_row_is_current
from tdfunc.storage import system
from tdfunc.storage.codec.arrays import Array, write_array
from tdfunc.storage.codec.checks import damaged
from tdfunc.storage.files import check_space, open_file

#: Takes a file's descriptor and size, and raises if they are not as they should be.
Check: TypeAlias = Callable[[int, int], None]


class Scratch:
    """An open file with no name. The kernel frees it when its last user is gone, however that user ends."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file

    def __del__(self) -> None:
        self.file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_scratch, (reduction.DupFd(self.file.fileno()),)


def _receive_scratch(descriptor: Any) -> Scratch:
    return Scratch(open(descriptor.detach(), "r+b"))


@dataclasses.dataclass(eq=False)
class Region:
    """`size` bytes at `offset` in a file. Writes reach the file if `shared`, and otherwise stay in this process."""

    file: str | Scratch
    offset: int
    size: int
    shared: bool
    #: Whether the file may be a link.
    follow: bool = False
    #: The device and inode of the file when it was first mapped.
    identity: tuple[int, int] | None = None

    def map(self, dtype: torch.dtype = torch.uint8, check: Check | None = None) -> Tensor:
        """The bytes as a flat tensor. `check` sees the open file and its size first."""
        if isinstance(self.file, Scratch):
            found = os.fstat(fd := self.file.file.fileno())
            self.identity = found.st_dev, found.st_ino
            return self._map_open(fd, dtype)
        (fd, found), end = open_file(self.file, self.shared, self.follow), self.offset + self.size
        try:
            if self.identity not in (None, (found.st_dev, found.st_ino)):
                raise FileNotFoundError(errno.ENOENT, "Another file has taken its place")
            if found.st_size < end:
                raise damaged(self.file, f"it has {found.st_size} bytes and should have {end}")
            if check is not None:
                check(fd, found.st_size)
            self.identity = found.st_dev, found.st_ino
            return self._map_open(fd, dtype)
        except OSError as error:
            error.filename = self.file
            raise
        finally:
            os.close(fd)

    def current_path(self, address: int) -> str | None:
        """Where the file is now, given an address in its mapping, or `None` if it cannot be found."""
        with contextlib.suppress(OSError):
            if isinstance(self.file, str) and ((found := os.stat(self.file)).st_dev, found.st_ino) == self.identity:
                return self.file
        return system.mapped_path(address)

    def check_current(self, address: int) -> None:
        """Raise if another file has replaced this one. A file that was only deleted still serves as scratch space."""
        if isinstance(self.file, str) and os.access(self.file, os.F_OK) and self.current_path(address) is None:
            raise RuntimeError(f"{self.file} was replaced since it was mapped, so a write would be lost. Map it again.")

    def place(self) -> int:
        """A number that is equal for mappings that may hold the same bytes. A temporary file's regions lie apart."""
        return hash((self.identity, self.offset if isinstance(self.file, Scratch) else 0))

    def _map_open(self, fd: int, dtype: torch.dtype) -> Tensor:
        buffer, start = system.map_bytes(fd, self.offset, self.size, self.shared) if self.size else (b"", 0)
        return self.over(buffer, start, dtype)

    def over(self, buffer: Any, start: int, dtype: torch.dtype) -> Tensor:
        """The bytes as a flat tensor, given a buffer that maps them from `start` on."""
        if torch.is_inference_mode_enabled():  # whose tensors can be written only there, and do not count their edits
            with torch.inference_mode(False):
                return self.over(buffer, start, dtype)
        _send_by_reference()
        if self.size:
            data = torch.frombuffer(buffer, dtype=dtype, count=self.size // dtype.itemsize, offset=start)
        else:
            data = torch.empty(0, dtype=dtype, device="cpu")
        # A storage's attributes follow every view and no copy. Sharing its memory would part it from the file.
        vars(data.untyped_storage()).update(tdfunc_region=self, share_memory_=_already_shared)
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        """It arrives as its mapped bytes, once for all the views in a message."""
        return _receive_region, (type(self), *vars(self).values())


def _already_shared() -> None:
    pass


def scratch_regions(arrays: Sequence[Array], sparse: bool = False) -> list[Region]:
    """Write arrays into one new temporary file."""
    if not sparse:
        check_space(tempfile.gettempdir(), sum([array.nbytes for array in arrays]))
    scratch, regions = Scratch(tempfile.TemporaryFile()), []
    for array in arrays:
        regions.append(Region(scratch, scratch.file.seek(-(-scratch.file.tell() // 64) * 64), array.nbytes, True))
        write_array(scratch.file, array, sparse)
    return regions


def region_of(leaf: object) -> Region | None:
    """The region of which `leaf` is a view, if it is one."""
    if not isinstance(leaf, Tensor) or torch.compiler.is_compiling():
        return None
    return _region_of_storage(leaf)


def _region_of_storage(leaf: Tensor) -> Region | None:
    try:
        return getattr(leaf.untyped_storage(), "tdfunc_region", None)
    except RuntimeError:  # sparse tensors and wrappers have no storage
        return None


class _Attributes(dict[str, Any]):
    def __deepcopy__(self, memo: Any) -> dict[str, Any]:
        """A copy of a tensor lies in no file."""
        return copy.deepcopy({name: v for name, v in self.items() if name not in ("filename", "__getstate__")}, memo)


def _no_state() -> None:
    """A pickle of a tensor lies in no file."""


def label(tensor: Tensor, region: Region) -> Any:
    """Give a tensor its `filename`, which makes it a `MemoryMappedTensor`."""
    tensor.__dict__ = _Attributes(filename=region.file if type(region.file) is str else None, __getstate__=_no_state)
    return tensor


def is_labelled(value: Any) -> bool:
    """Whether `value` has been through `label`, and still lies in its file."""
    return region_of(value) is not None and "filename" in vars(value)


def check_current(leaf: object) -> None:
    """Refuse a write into a file that nobody can open any more or its store no longer names, or into a replaced row."""
    if not isinstance(leaf, Tensor) or torch.compiler.is_compiling():
        return
    check_row_is_current(leaf)
    if (region := _region_of_storage(leaf)) is not None and region.shared and region.size:
        region.check_current(leaf.untyped_storage().data_ptr())


def _receive_region(cls: type[Region], *fields: Any) -> Tensor:
    try:
        return cls(*fields).map()
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"a tensor was sent as a reference to {fields[0]}, which has been moved, deleted or saved over. Load the "
            "store again, or send a clone()."
        ) from error


def _receive_view(data: Tensor, dtype: torch.dtype, layout: Any, labelled: bool, like: tuple[type, bool]) -> Tensor:
    view = _dressed(data[: len(data) - len(data) % dtype.itemsize].view(dtype).as_strided(*layout).detach(), *like)
    return label(view, vars(data.untyped_storage())["tdfunc_region"]) if labelled else view


def _dressed(tensor: Tensor, cls: type, requires_grad: bool) -> Tensor:
    return tensor.requires_grad_(requires_grad) if cls is Tensor else cls(tensor, requires_grad)


def _send(tensor: Tensor) -> Any:
    """How `multiprocessing` pickles a tensor. torch's own way would copy a whole mapping, and part it from its file."""
    region, like = region_of(tensor), (type(tensor), tensor.requires_grad)
    if region is None or not tensor.is_leaf:  # torch refuses the latter
        return reduce_tensor(tensor)
    if (not region.shared and was_written(tensor)) or tensor.is_conj() or tensor.is_neg():  # the file has other values
        return reduce_tensor(_dressed(tensor.detach().clone(), *like))
    layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return _receive_view, (region, tensor.dtype, layout, is_labelled(tensor), like)


@functools.cache
def _send_by_reference() -> None:
    """From the first mapping on, every tensor is looked at on its way. Those in memory go on to torch's reducer."""
    for cls in (Tensor, torch.nn.Parameter):
        reduction.register(cls, _send)
