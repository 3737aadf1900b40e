"""The type of a file-backed leaf."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, Self, TypeAlias

import torch
from torch import Tensor

from tdfunc.core.batch import as_batch, as_sizes
from tdfunc.storage import files
from tdfunc.storage.arrays import Array, array_of, write_array
from tdfunc.storage.descriptions import damaged
from tdfunc.storage.files import absolute, check_space, open_file, replacing
from tdfunc.storage.regions import Check, Region, is_labelled, label, scratch_regions
from tdfunc.typing import BatchSize, Device, FilePath, Shape

#: Whether writes reach the files (`"r+"`) or stay in this process (`"r"`).
Mode: TypeAlias = Literal["r", "r+"]


class _Meta(type(Tensor)):  # type: ignore[misc]
    """Mapped leaves are of no subclass, since `torch.compile` and `torch.nn.Parameter` refuse those."""

    def __instancecheck__(cls, value: Any) -> bool:
        return is_labelled(value)


class MemoryMappedTensor(Tensor, metaclass=_Meta):
    """A tensor whose memory is a file. The leaves of a loaded store are instances of it.

    >>> leaf = tdfunc.MemoryMappedTensor.zeros(2, 3, filename="leaf.bin")
    >>> leaf[0] = 1
    >>> tdfunc.MemoryMappedTensor.from_filename("leaf.bin", torch.float32, [2, 3]).sum(1)
    tensor([3., 0.])

    An instance is an ordinary `torch.Tensor` with a `filename`. What is computed from it is not an instance, though a
    view still lies in the file. It goes to other processes by reference, while `pickle`, `torch.save` and
    `copy.deepcopy` take its values.
    """

    #: The absolute path of the file, or `None` for a temporary one, which has no name.
    filename: str | None

    def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("make a MemoryMappedTensor with from_tensor, zeros, empty or from_filename.")

    @staticmethod
    def from_tensor(
        input: Tensor,
        *,
        filename: FilePath | None = None,
        existsok: bool = False,
        copy_existing: bool = False,
        copy_data: bool = True,
    ) -> "MemoryMappedTensor":
        """A copy of a tensor in a new file, which holds the raw bytes in row-major order.

        Args:
            input: The tensor.
            filename: The file. By default it is a temporary one that goes with its last user.
            existsok: Replace the file if it exists.
            copy_existing: Accepted for tensordict's sake. A mapped tensor is copied like any other.
            copy_data: If false, the values are not copied. The result is then what `empty` gives.

        Returns:
            The mapped tensor, whose writes reach the file.
        """
        return _create(array_of(input, blank=not copy_data), filename, existsok, keep=not copy_data)

    @staticmethod
    def zeros(
        *sizes: BatchSize,
        shape: BatchSize | None = None,
        dtype: torch.dtype | None = None,
        device: Device | None = None,
        filename: FilePath | None = None,
        existsok: bool = False,
    ) -> "MemoryMappedTensor":
        """Zeros in a new file, whose disk space is reserved.

        Args:
            sizes: The sizes, or one sequence of them.
            shape: The same, as a keyword.
            dtype: By default, torch's.
            device: Only the CPU is accepted.
            filename: The file. By default it is a temporary one that goes with its last user.
            existsok: Replace the file if it exists.

        Returns:
            The mapped tensor, whose writes reach the file.
        """
        return _create(_blank(sizes, shape, dtype, device), filename, existsok, keep=False)

    @staticmethod
    def empty(
        *sizes: BatchSize,
        shape: BatchSize | None = None,
        dtype: torch.dtype | None = None,
        device: Device | None = None,
        filename: FilePath | None = None,
        existsok: bool = False,
    ) -> "MemoryMappedTensor":
        """A tensor in a file that may already hold it, as it does for a restarted job or for a second rank.

        Args:
            sizes: The sizes, or one sequence of them.
            shape: The same, as a keyword.
            dtype: By default, torch's.
            device: Only the CPU is accepted.
            filename: The file. By default it is a temporary one that goes with its last user.
            existsok: Accept a file that exists. Its bytes are kept if it has just the right size.

        Returns:
            The mapped tensor, whose writes reach the file. It holds zeros if the file is new.
        """
        return _create(_blank(sizes, shape, dtype, device), filename, existsok, keep=True)

    @staticmethod
    def full(*sizes: BatchSize, fill_value: complex, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        """One number everywhere, in a new file.

        Args:
            sizes: The sizes, or one sequence of them.
            fill_value: The number.
            dtype: By default, the one that torch gives that number.
            options: The `shape`, `device`, `filename` and `existsok` of `zeros`.

        Returns:
            The mapped tensor, whose writes reach the file.
        """
        value = torch.full((), fill_value, dtype=dtype, device="cpu")
        return MemoryMappedTensor.zeros(*sizes, dtype=value.dtype, **options).fill_(value)

    @staticmethod
    def zeros_like(
        input: Tensor,
        *,
        filename: FilePath | None = None,
        existsok: bool = False,
        copy_existing: bool = False,
        copy_data: bool = False,
    ) -> "MemoryMappedTensor":
        """Zeros with the shape and dtype of a tensor, in a new file.

        Args:
            input: The tensor.
            filename: The file. By default it is a temporary one that goes with its last user.
            existsok: Replace the file if it exists.
            copy_existing: Accepted for tensordict's sake.
            copy_data: Copy the values after all.

        Returns:
            The mapped tensor, whose writes reach the file.
        """
        return _create(array_of(input, blank=not copy_data), filename, existsok, keep=False)

    ones = staticmethod(functools.partial(full, fill_value=1.0))
    empty_like = staticmethod(functools.partial(from_tensor, copy_data=False))

    @staticmethod
    def from_filename(
        filename: FilePath, dtype: torch.dtype, shape: Sequence[int], *, mode: Mode | None = None
    ) -> "MemoryMappedTensor":
        """Map the raw bytes at the start of a file, which must be long enough.

        Args:
            filename: The file.
            dtype: What the bytes are.
            shape: The shape of the tensor.
            mode: With `"r+"` writes reach the file, and with `"r"` they do not. By default they do if it is writable.

        Returns:
            The mapped tensor.
        """
        path, array = os.path.realpath(absolute(filename)), Array(dtype, as_batch(shape))
        shared = os.access(path, os.W_OK) if mode is None else is_writing(mode)
        return map_tensor(Region(path, 0, array.nbytes, shared), dtype, array.shape)


def _blank(sizes: Sequence[Any], shape: BatchSize | None, dtype: torch.dtype | None, device: Device | None) -> Array:
    if sizes and shape is not None:
        raise TypeError("give the sizes either by position or as shape=, not both.")
    if device is not None and torch.device(device).type != "cpu":
        raise ValueError(f"a mapped tensor is on the CPU, not on {device}. Move the rows that you read from it.")
    return array_of(
        torch.empty(as_sizes(sizes) if shape is None else as_batch(shape), dtype=dtype, device="meta"), blank=True
    )


def _create(array: Array, filename: FilePath | None, existsok: bool, keep: bool) -> MemoryMappedTensor:
    """Write an array to a file and map it. With `keep`, a file of the right size gives the values instead."""
    if filename is None:
        return map_tensor(scratch_regions([array])[0], array.dtype, array.shape)
    path = absolute(filename)
    if (exists := os.path.lexists(path)) and not existsok:
        raise FileExistsError(f"{path} exists. Open it with from_filename, or pass existsok=True to replace it.")
    fits = keep and os.path.isfile(path) and os.path.getsize(path) == array.nbytes
    if fits and os.path.islink(path):  # others may share its target, so that is copied rather than written into
        array, fits = array_of(MemoryMappedTensor.from_filename(path, array.dtype, array.shape, mode="r")), False
    if not fits:
        try:
            with replacing(path, overwrite=exists or (existsok and not keep)) as draft, open(draft, "wb") as file:
                check_space(os.path.dirname(path), array.nbytes)
                write_array(file, array)
        except FileExistsError:
            if exists or not os.path.lexists(path):
                raise
            return _create(array, filename, existsok, keep)  # another process has made it meanwhile
    return map_tensor(Region(path, 0, array.nbytes, True), array.dtype, array.shape)


def is_writing(mode: str) -> bool:
    """Whether a user's `mode` asks for writes to reach the files."""
    if mode not in ("r", "r+"):
        raise ValueError(f'mode is "r" or "r+", not {mode!r}.')
    return mode == "r+"


def map_tensor(region: Region, dtype: torch.dtype, shape: Shape, check: Check | None = None) -> MemoryMappedTensor:
    """Map a region, which has just the size of this dtype and shape."""
    flat = region.map(dtype, check)
    return label(flat if len(shape) == 1 else flat.view(shape))


class OpenFile:
    """One version of a file that holds many tensors, for reading. A save that replaces it meanwhile changes nothing."""

    def __init__(self, path: str, follow: bool = True) -> None:
        fd, found = open_file(path, follow=follow)
        self.path, self.file = path, open(fd, "rb")
        self.size, self.identity = found.st_size, (found.st_dev, found.st_ino)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.file.close()

    @functools.cached_property
    def _mapping(self) -> Any:
        return files.map_bytes(self.file.fileno(), 0, self.size, False)[0] if self.size else b""

    def tensor(self, offset: int, dtype: torch.dtype, shape: Shape) -> Tensor:
        """A part of the file. It is read into memory if it is misaligned, or if a mapping would block later saves."""
        region = Region(self.path, offset, math.prod(shape) * dtype.itemsize, False, True, self.identity)
        if offset + region.size > self.size:
            raise damaged(self.path, f"it has {self.size} bytes and should have at least {offset + region.size}")
        if offset % dtype.itemsize or not files.can_replace_mapped_files():
            data = torch.empty(region.size, dtype=torch.uint8, device="cpu")
            self.file.seek(offset)
            self.file.readinto(data.numpy().data)
            return data.view(dtype).view(shape)
        return label(region.over(self._mapping, offset, dtype).view(shape))
