"""Tensors as bytes: dtypes, `.npy` headers, and writing a piece at a time."""

import contextlib
import errno
import functools
import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdfunc._torch import is_vmapped
from tdfunc.storage import system
from tdfunc.storage.codec.checks import MAX_DIMS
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
        raise ValueError(f"this torch has no dtype {name!r}")
    return DTYPES[name]


@functools.cache
def _carrier(dtype: torch.dtype) -> str:
    """The dtype itself if NumPy has it, or else unsigned integers of its width."""
    return dtype_name(dtype) if dtype_name(dtype) in _NUMPY_HAS.split() else f"uint{8 * dtype.itemsize}"


def as_numpy(tensor: Tensor) -> np.ndarray:
    """The bits of a CPU tensor of any dtype, in the same memory."""
    return tensor.view(DTYPES[_carrier(tensor.dtype)]).numpy()


@functools.lru_cache(256)
def npy_header(dtype: torch.dtype, shape: Shape) -> bytes:
    """What precedes the data in a `.npy` file. The format fixes every byte, so a reader compares and need not parse."""
    text = f"{{'descr': '{np.dtype(_carrier(dtype)).str}', 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode()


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


def array_of(tensor: Any, blank: bool = False) -> Array:
    """A dense tensor's values, or if `blank`, zeros like them."""
    plain = isinstance(tensor, Tensor) and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not plain or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or is_vmapped(tensor):
        raise TypeError("only ordinary dense tensors can be stored. Use to_dense(), dequantize() or full_tensor().")
    if tensor.is_meta and not blank:
        raise TypeError("a tensor on the meta device has no values to store. Use tdfunc.allocate for zeros like it.")
    if tensor.ndim > MAX_DIMS:
        raise ValueError(f"a stored tensor has at most {MAX_DIMS} dims. Flatten some.")
    return Array(tensor.dtype, tuple(tensor.shape), None if blank else pieces_of([tensor]))


def check_space(folder: str, arrays: Iterable[Array]) -> None:
    """Refuse at once what cannot fit, rather than fill the disk first."""
    needed, free = sum([array.nbytes for array in arrays]), shutil.disk_usage(folder).free
    if needed > free:
        raise OSError(errno.ENOSPC, f"{needed} bytes are needed and {free} are free. Make room on the disk of", folder)


def write_array(file: BinaryIO, array: Array, sparse: bool = False, advance: Callable[[int], Any] = int) -> None:
    """Append an array's bytes to a file, telling `advance` how many each step wrote."""
    end = file.tell() + array.nbytes
    if array.pieces is None:
        system.append_zeros(file, array.nbytes, sparse)
    for piece in array.pieces or ():
        advance(file.write(piece))
    if file.tell() != end:
        raise RuntimeError("the tree changed while it was being saved. Save it when nothing else is writing to it.")
    file.flush()


@contextlib.contextmanager
def new_file(path: str, like: str) -> Iterator[BinaryIO]:
    """A file that did not exist, which is on the disk once the block ends. Others may use it as they may `like`."""
    try:
        with open(path, "xb") as file:
            with contextlib.suppress(OSError):  # there is no `like` yet, or the file system has no modes
                os.chmod(path, os.stat(like).st_mode & 0o777 | 0o600)
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = error.filename or path
        raise


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """The name of a draft, which takes the place of `path` if the block succeeds. Mappings of the old file survive."""
    folder = os.path.dirname(path)
    draft = os.path.join(folder, f"tdfunc-{secrets.token_hex(8)}.tmp")
    os.makedirs(folder, exist_ok=True)
    try:
        yield draft
        os.replace(draft, path)
        system.sync_folder(folder)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
