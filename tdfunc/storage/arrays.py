"""Tensors as bytes: dtypes, `.npy` headers, and writing a piece at a time."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdfunc._torch import is_vmapped
from tdfunc.storage import files
from tdfunc.storage.descriptions import MAX_DIMS, UnsupportedError, field, sizes
from tdfunc.typing import Shape

PIECE_BYTES = 1 << 24

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}
_NUMPY_HAS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"


def dtype_name(dtype: torch.dtype) -> str:
    """A dtype's key in `DTYPES`."""
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    """The dtype that a file names."""
    if name not in DTYPES:
        raise UnsupportedError(f"this torch has no dtype {name!r}")
    return DTYPES[name]


@functools.cache
def _carrier(dtype: torch.dtype) -> str:
    """The dtype itself if NumPy has it, or else unsigned integers of its width."""
    return dtype_name(dtype) if dtype_name(dtype) in _NUMPY_HAS.split() else f"uint{8 * dtype.itemsize}"


def as_numpy(tensor: Tensor) -> np.ndarray:
    """The bits of a CPU tensor of any dtype, in the same memory."""
    return tensor.view(DTYPES[_carrier(tensor.dtype)]).numpy()


@functools.lru_cache(256)
def npy_header(dtype: torch.dtype, shape: Shape, start: int = 0) -> bytes:
    """What precedes the data in a `.npy` file, padded up to `start` if that is given.

    The format fixes every byte, so a reader compares and need not parse.
    """
    text = f"{{'descr': '{np.dtype(_carrier(dtype)).str}', 'fortran_order': False, 'shape': {shape}, }}"
    text = (text + " " * (-(len(text) + 11) % 64)).ljust(start - 11) + "\n"
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode()


def roomy_start(dtype: torch.dtype, shape: Shape) -> int:
    """The length of a header in which the first dim can grow to any size."""
    return len(npy_header(dtype, shape and (1 << 62, *shape[1:])))


class Stored(NamedTuple):
    """An array in a file, as a description names it."""

    file: str
    dtype: torch.dtype
    shape: Shape
    header: bytes

    @classmethod
    def described(cls, found: Any) -> "Stored":
        dtype, shape = dtype_named(field(found, "dtype", str)), sizes(found, "shape")
        start = field(found, "start", int) if "start" in found else 0
        if start % 64 or not 0 <= start < 4096:
            raise ValueError(f"no array starts at byte {start}")
        return cls(field(found, "file", str), dtype, shape, npy_header(dtype, shape, start))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def end(self) -> int:
        """The length of its file."""
        return len(self.header) + self.nbytes


class Array(NamedTuple):
    """An array that is yet to be written. Its `pieces` give the bytes in order; without them it is all zeros."""

    dtype: torch.dtype
    shape: Shape
    pieces: Iterable[Any] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def cut(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """Views of at most `most` elements, which together cover `tensor` in row-major order."""
    if tensor.numel() <= most:
        yield tensor
        return
    rows = most // (tensor.numel() // len(tensor))
    for start in range(0, len(tensor), max(rows, 1)):
        yield from cut(tensor[start : start + rows] if rows else tensor[start], most)


def pieces_of(tensors: Iterable[Tensor]) -> Iterator[np.ndarray]:
    """The bytes of `tensors`, of which no more than one piece is copied at a time."""
    for tensor in tensors:
        for piece in cut(tensor.detach(), max(PIECE_BYTES // tensor.dtype.itemsize, 1)):
            yield np.ascontiguousarray(as_numpy(piece.cpu().resolve_conj().resolve_neg())).reshape(-1).view(np.uint8)


def _gathered(tensor: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """`tensor[rows]`, a piece at a time."""
    at_once = PIECE_BYTES // max(math.prod(tensor.shape[1:]) * tensor.dtype.itemsize, 8)
    if not at_once:
        yield from (tensor[int(row)] for row in rows)
        return
    for chosen in rows.split(at_once):
        if tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg():  # NumPy copies whole rows, of any dtype
            yield torch.from_numpy(as_numpy(tensor)[chosen.numpy()])
        else:
            yield tensor[chosen]


def selected(shape: Sequence[int], rows: Tensor | None) -> Shape:
    """A shape after indexing by `rows`, if there are any."""
    return tuple(shape) if rows is None else (len(rows), *shape[1:])


def array_of(tensor: Any, blank: bool = False, rows: Tensor | None = None) -> Array:
    """A dense tensor's values, or those of some `rows`, or if `blank`, zeros like them."""
    plain = isinstance(tensor, Tensor) and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not plain or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or is_vmapped(tensor):
        raise TypeError("only ordinary dense tensors can be stored. Use to_dense(), dequantize() or full_tensor().")
    if tensor.is_meta and not blank:
        raise TypeError("a tensor on the meta device has no values to store. Use tdfunc.allocate for zeros like it.")
    if tensor.ndim > MAX_DIMS:
        raise ValueError(f"a stored tensor has at most {MAX_DIMS} dims. Flatten some.")
    parts = [tensor] if rows is None else _gathered(tensor.detach(), rows)
    return Array(tensor.dtype, selected(tensor.shape, rows), None if blank else pieces_of(parts))


def write_array(file: BinaryIO, array: Array, sparse: bool = False, seen: Callable[[Any], object] = len) -> None:
    """Write an array's bytes at the position of `file`, and show each piece to `seen`."""
    end = file.tell() + array.nbytes
    if array.pieces is None:
        files.append_zeros(file, array.nbytes, sparse)
    for piece in array.pieces or ():
        file.write(piece)
        seen(piece)
    if file.tell() != end:
        raise RuntimeError("the tree changed while it was being saved. Save it when nothing else is writing to it.")
    file.flush()
