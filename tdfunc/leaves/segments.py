"""Runs of a flat buffer, such as the rows of a ragged leaf, gathered with no Python call for each run."""

import itertools

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from tdfunc._torch import transform_level

#: From this mean size on, copying each segment as a whole beats making an index of all elements.
_LONG_BYTES = 96
#: With many more alive, the garbage collector would start to run.
_SLICES_AT_ONCE = 512
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def offsets_of(lengths: Tensor) -> Tensor:
    """Where each segment starts when they lie end to end, and then where the last one ends."""
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def is_untracked(x: object) -> bool:
    """Whether `x` is an ordinary tensor that no gradient, transform or compiler follows."""
    if type(x) is not Tensor or torch.compiler.is_compiling() or transform_level() is not None:
        return False
    return not x.requires_grad and unpack_dual(x).tangent is None


def movable(x: Tensor) -> Tensor:
    """`x`, or its bits as signed integers if torch cannot gather and scatter its dtype: unsigned, or 8-bit floats."""
    is_unsigned = x.dtype in (torch.uint16, torch.uint32, torch.uint64)
    return x.view(_SIGNED[x.dtype.itemsize]) if is_unsigned or (x.is_floating_point() and x.dtype.itemsize == 1) else x


def _positions(starts: Tensor, lengths: Tensor, total: int) -> Tensor:
    """The place of each element of some segments."""
    shifts = starts - (lengths.cumsum(0) - lengths)
    return shifts.repeat_interleave(lengths, output_size=total) + torch.arange(total, device="cpu")


def join_bytes(memory: memoryview, starts: Tensor, ends: Tensor) -> bytearray:
    """The slices `memory[start:end]`, end to end."""
    if len(starts) and torch.equal(starts[1:], ends[:-1]):
        return bytearray(memory[int(starts[0]) : int(ends[-1])])
    if (total := int((lengths := ends - starts).sum())) <= _LONG_BYTES // 4 * len(starts):
        return bytearray(np.frombuffer(memory, np.uint8)[_positions(starts, lengths, total).numpy()].data)
    joined, slices = bytearray(), map(memory.__getitem__, map(slice, starts.tolist(), ends.tolist()))
    for _ in range(0, len(starts), _SLICES_AT_ONCE):
        joined += b"".join(itertools.islice(slices, _SLICES_AT_ONCE))
    return joined


def gather_segments(values: Tensor, starts: Tensor, lengths: Tensor, dim: int = 0) -> Tensor:
    """A copy of the segments `values.narrow(dim, start, length)`, end to end. `starts` and `lengths` are on the CPU."""
    total = int(lengths.sum())
    if dim == 0 and is_untracked(values) and values.is_cpu and values.is_contiguous() and values.numel():
        width = values.nbytes // len(values)
        if total * width > _LONG_BYTES * len(starts):
            memory = values.resolve_conj().resolve_neg().view(-1).view(torch.uint8).numpy().data
            joined = join_bytes(memory, starts * width, (starts + lengths) * width)
            return torch.frombuffer(joined, dtype=values.dtype).view(total, *values.shape[1:]).data
    bits = movable(values)
    gathered = bits[(slice(None),) * dim + (_positions(starts, lengths, total),)]
    return gathered if bits is values else gathered.view(values.dtype)
