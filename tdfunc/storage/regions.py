"""Parts of files that are mapped under tensors, and how they go to other processes."""

import contextlib
import copy
import ctypes
import dataclasses
import errno
import functools
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from multiprocessing import reduction
from typing import Any, BinaryIO, TypeAlias

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tdfunc._torch import was_written
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.column import Column
from tdfunc.leaves.entry import Entry, LeafFn, kept_for_spawn
from tdfunc.leaves.plain import is_only_memory, written_by
from tdfunc.leaves.ragged import Ragged, check_row_is_current, restore_ragged
from tdfunc.storage import files
from tdfunc.storage.arrays import Array, array_of, write_array
from tdfunc.storage.decode import READ_ONLY, StoredTable
from tdfunc.storage.descriptions import damaged
from tdfunc.storage.files import check_space, open_file
from tdfunc.typing import Shape

#: Takes a file's descriptor and size, and raises if they are not as they should be.
Check: TypeAlias = Callable[[int, int], None]
#: A copy that is smaller than this is not worth a temporary file, which stays open while it is mapped.
SMALL_BYTES = 1 << 22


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
        return files.mapped_path(address)

    def check_current(self, address: int) -> None:
        """Raise if another file has replaced this one. A file that was only deleted still serves as scratch space."""
        if isinstance(self.file, str) and os.access(self.file, os.F_OK) and self.current_path(address) is None:
            raise RuntimeError(f"{self.file} was replaced since it was mapped, so a write would be lost. Map it again.")

    def place(self) -> int:
        """A number that is equal for mappings that may hold the same bytes. A temporary file's regions lie apart."""
        return hash((self.identity, self.offset if isinstance(self.file, Scratch) else 0))

    def copy_of(self, tensor: Tensor) -> Tensor:
        """A copy of a tensor in this region, which is not read into memory. No write into either reaches the other.

        A private mapping is mapped again, and gets the pages that were changed. That would not do for a shared one,
        whose later writes a private mapping sees, so its bytes go to a temporary file.
        """
        labelled, layout = is_labelled(tensor), (tensor.shape, tensor.stride())
        is_small = tensor.nbytes < SMALL_BYTES and (self.shared or not labelled)
        is_expanded = any([size > 1 and not stride for size, stride in zip(*layout, strict=True)])
        if is_small or is_expanded or not tensor.numel() or tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
            return tensor.clone()
        copied = None
        file = self.file if isinstance(self.file, Scratch) else self.current_path(tensor.data_ptr())
        if file is not None:
            with contextlib.suppress(FileNotFoundError):  # another process has just saved over it
                copied = self._copy_file(tensor, file) if self.shared else self._map_again(tensor, file)
        if copied is None:
            if tensor.nbytes < SMALL_BYTES:
                return tensor.clone()
            region = dataclasses.replace(scratch_regions([array_of(tensor)])[0], shared=False)
            copied = region.map(tensor.dtype).view(tensor.shape)
        return label(copied) if labelled else copied

    def _map_again(self, tensor: Tensor, file: str | Scratch) -> Tensor | None:
        changed = files.changed_spans(start := tensor.data_ptr(), _extent(tensor))
        if changed is None and was_written(tensor):
            return None
        flat = dataclasses.replace(self, file=file).map(tensor.dtype)
        copied = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        for low, high in changed or ():
            ctypes.memmove(copied.data_ptr() + low - start, low, high - low)
        return copied

    def _copy_file(self, tensor: Tensor, file: str | Scratch) -> Tensor | None:
        if not tensor.is_contiguous():
            return None
        scratch, offset = (
            Scratch(tempfile.TemporaryFile()),
            self.offset + int(tensor.storage_offset()) * tensor.itemsize,
        )
        with contextlib.nullcontext(file.file) if isinstance(file, Scratch) else open(file, "rb") as source:
            files.copy_bytes(source.fileno(), offset, tensor.nbytes, scratch.file)
        return Region(scratch, 0, tensor.nbytes, False).map(tensor.dtype).view(tensor.shape)

    def _map_open(self, fd: int, dtype: torch.dtype) -> Tensor:
        buffer, start = files.map_bytes(fd, self.offset, self.size, self.shared) if self.size else (b"", 0)
        data = self.over(buffer, start, dtype)
        if self.shared and self.size:
            self._before_writes(buffer, data.data_ptr())
        return data

    def _before_writes(self, buffer: Any, address: int) -> None:
        """Called when the file has been mapped for writing, at `address`, for as long as `buffer` lives."""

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


def _extent(tensor: Tensor) -> int:
    """How many bytes lie from a tensor's first element to the end of its last."""
    last = sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    return (last + 1) * tensor.itemsize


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


def label(tensor: Tensor) -> Any:
    """Give a tensor in a region its `filename`, which makes it a `MemoryMappedTensor`."""
    file = vars(tensor.untyped_storage())["tdfunc_region"].file
    tensor.__dict__ = _Attributes(filename=file if type(file) is str else None, __getstate__=_no_state)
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


# Mapped leaves whose store has been saved over. They can be read as before, but refuse torch's writes. A
# mapped leaf is a plain tensor, whose operations we do not see. So it changes its class once its file is gone.

#: The leaves whose writes reach a store, each with the folder of that store and the path of its file.
_WRITABLE = WeakTensorKeyDictionary()


class OrphanedTensor(Tensor):
    """A leaf whose file is no longer part of its store, or a view of one."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tuple(args), kwargs or {}
        if torch.compiler.is_compiling():
            return super().__torch_function__(func, types, args, kwargs)
        name, first = getattr(func, "__name__", ""), args[0] if args else kwargs.get("tensor")
        for target in written_by(func, args, kwargs):
            check_current(target)
        if name in ("__reduce_ex__", "__deepcopy__", "__repr__"):  # no copy or text is to name this class
            args = (Tensor.__torch_function__(Tensor.as_subclass, (), (first, Tensor)), *args[1:])
        result = Tensor.__torch_function__(func, (), args, kwargs)
        for x in result if isinstance(result, (list, tuple)) else [result]:
            if type(x) is Tensor and type(first) is cls and (region := region_of(x)) and region is region_of(first):
                x.__class__ = cls
        return result


def watch(leaf: Tensor, folder: str, path: str) -> None:
    """Remember a leaf whose writes reach the file `path` of the store in `folder`, for as long as it lives."""
    _WRITABLE[leaf] = folder, path


def mark_orphans(folder: str, used: Collection[str]) -> None:
    """Let the leaves of the store in `folder` refuse writes, unless their files are among the `used` ones."""
    for leaf in [reference() for reference in _WRITABLE.keyrefs()]:  # one step, since other threads may add leaves
        if leaf is not None and (place := _WRITABLE.get(leaf)) and place[0] == folder and place[1] not in used:
            leaf.__class__ = OrphanedTensor


def refresh(leaf: object) -> None:
    """Let a leaf that a writable tree hands out refuse writes, if another process has taken its file from the store."""
    if type(leaf) is Tensor and (region := region_of(leaf)) is not None and region.shared and region.size:
        try:
            region.check_current(leaf.untyped_storage().data_ptr())
        except RuntimeError:
            leaf.__class__ = OrphanedTensor


# How `multiprocessing` pickles mapped tensors, columns and ragged rows.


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
    return label(view) if labelled else view


def _dressed(tensor: Tensor, cls: type, requires_grad: bool) -> Tensor:
    return tensor.requires_grad_(requires_grad) if cls is Tensor else cls(tensor, requires_grad)


def _has_changed(tensor: Tensor) -> bool:
    """Whether a tensor in a private mapping may differ from its file."""
    return was_written(tensor) or bool(tensor.numel() and files.changed_spans(tensor.data_ptr(), _extent(tensor)))


def _send(tensor: Tensor) -> Any:
    """How `multiprocessing` pickles a tensor. torch's own way would copy a whole mapping, and part it from its file."""
    region, like = region_of(tensor), (type(tensor), tensor.requires_grad)
    if region is None or not tensor.is_leaf:  # torch refuses the latter
        return reduce_tensor(tensor)
    if (not region.shared and _has_changed(tensor)) or tensor.is_conj() or tensor.is_neg():  # the file has other values
        return reduce_tensor(_dressed(tensor.detach().clone(), *like))
    layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return _receive_view, (region, tensor.dtype, layout, is_labelled(tensor), like)


@functools.cache
def _send_by_reference() -> None:
    """From the first mapping on, every tensor is looked at on its way. Those in memory go on to torch's reducer."""
    for cls in (Tensor, torch.nn.Parameter):
        reduction.register(cls, _send)


def _receive(cls: type[Coded], codes: Tensor, table: Any, arguments: Any, state: dict[str, Any]) -> Coded:
    leaf = cls._of(codes, table(*arguments))
    vars(leaf).update(state)
    return leaf


def _is_private(x: Tensor) -> bool:
    """Whether a tensor is one whose memory no other process shares, so that a copy serves as well."""
    return is_only_memory(x) and x.is_cpu and not x.is_shared() and not region_of(x)


def _send_blocks(leaf: Ragged) -> Any:
    """Separate rows go as parts of a few buffers, since each buffer takes a file descriptor."""
    compact = leaf._map(lambda x: x)
    kinds: dict[torch.dtype, list[Tensor]] = defaultdict(list)

    def each_tensor(fn: LeafFn) -> list[tuple[Any, Shape]]:
        def apply(x: Tensor) -> Tensor:
            return fn(x) if _is_private(x) else x

        return [
            (entry._map(apply) if isinstance(entry, Entry) else entry if entry is None else apply(entry), lead)
            for entry, lead in compact._table.objects
        ]

    def note(x: Tensor) -> Tensor:
        kinds[x.dtype].append(x.flatten())
        return x

    each_tensor(note)
    parts = {dtype: iter(torch.cat(xs).split([len(x) for x in xs])) for dtype, xs in kinds.items()}
    blocks = each_tensor(lambda x: next(parts[x.dtype]).view(x.shape))
    return restore_ragged, kept_for_spawn((blocks, compact._codes, leaf._inner, leaf._jagged))


def _send_coded(leaf: Coded) -> Any:
    """A view of a stored leaf goes by reference. A gathered batch takes its own values along."""
    table = leaf._table
    if leaf._read_only == READ_ONLY and isinstance(table, StoredTable):
        state = {name: value for name, value in vars(leaf).items() if name not in ("_codes", "_table")}
        return _receive, (type(leaf), leaf._codes, type(table), table.arguments, state)
    return _send_blocks(leaf) if isinstance(leaf, Ragged) and leaf._flat_table() is None else leaf.__reduce__()


reduction.register(Column, _send_coded)
reduction.register(Ragged, _send_coded)
