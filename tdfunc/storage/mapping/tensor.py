"""The type of a file-backed leaf."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tdfunc.core.batch import as_batch, as_sizes
from tdfunc.storage.codec.arrays import Array, array_of, check_space, new_file, replacing, write_array
from tdfunc.storage.mapping.regions import Region, is_labelled, label, scratch_regions
from tdfunc.typing import FilePath, Shape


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
            copy_data: If false, the result is zeros like `input`.
        """
        array = array_of(input, blank=not copy_data)
        if filename is None:
            return map_tensor(scratch_regions([array])[0], array.dtype, array.shape)
        path = os.path.realpath(filename)
        if not existsok and os.path.exists(path):
            raise FileExistsError(f"{path} exists. Open it with from_filename, or pass existsok=True to replace it.")
        with replacing(path) as draft, new_file(draft, path) as file:
            check_space(os.path.dirname(path), [array])
            write_array(file, array)
        return map_tensor(Region(path, 0, array.nbytes, True), array.dtype, array.shape)

    @staticmethod
    def zeros(
        *shape: Any,
        dtype: torch.dtype | None = None,
        device: Any = None,
        filename: FilePath | None = None,
        existsok: bool = False,
    ) -> "MemoryMappedTensor":
        """Zeros in a new file, whose disk space is reserved. The arguments are `torch.zeros`'s and `from_tensor`'s."""
        if device is not None and torch.device(device).type != "cpu":
            raise ValueError(f"a mapped tensor is on the CPU, not on {device}. Move the rows that you read from it.")
        like = torch.empty(as_sizes(shape), dtype=dtype, device="meta")
        return MemoryMappedTensor.from_tensor(like, filename=filename, existsok=existsok, copy_data=False)

    @staticmethod
    def full(*shape: Any, fill_value: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        """As `zeros`, filled with a number."""
        value = torch.full((), fill_value, dtype=dtype, device="cpu")
        return MemoryMappedTensor.zeros(*shape, dtype=value.dtype, **options).fill_(value)

    empty = zeros
    ones = staticmethod(functools.partial(full, fill_value=1.0))
    zeros_like = empty_like = staticmethod(functools.partial(from_tensor, copy_data=False))

    @staticmethod
    def from_filename(
        filename: FilePath, dtype: torch.dtype, shape: Sequence[int], *, mode: str | None = None
    ) -> "MemoryMappedTensor":
        """Map the raw bytes at the start of a file, which must be long enough.

        Args:
            filename: The file.
            dtype: What the bytes are.
            shape: The shape of the tensor.
            mode: With `"r+"` writes reach the file, and with `"r"` they do not. By default they do if it is writable.
        """
        path, array = os.path.realpath(filename), Array(dtype, as_batch(shape))
        shared = os.access(path, os.W_OK) if mode is None else is_writing(mode)
        return map_tensor(Region(path, 0, array.nbytes, shared), dtype, array.shape)


def is_writing(mode: str) -> bool:
    """Whether a user's `mode` asks for writes to reach the files."""
    if mode not in ("r", "r+"):
        raise ValueError(f'mode is "r" or "r+", not {mode!r}.')
    return mode == "r+"


def map_tensor(region: Region, dtype: torch.dtype, shape: Shape, header: bytes | None = None) -> MemoryMappedTensor:
    """Map a region, which has just the size of this dtype and shape."""
    flat = region.map(dtype, header)
    return label(flat if len(shape) == 1 else flat.view(shape), region)


def map_part(path: str, offset: int, dtype: torch.dtype, shape: Shape) -> Tensor:
    """A tensor inside a larger file, for reading. One that does not start at a multiple of its width is copied."""
    region = Region(path, offset, math.prod(shape) * dtype.itemsize, False, follow=True)
    return (
        region.map(torch.uint8).clone().view(dtype).view(shape)
        if offset % dtype.itemsize
        else map_tensor(region, dtype, shape)
    )
