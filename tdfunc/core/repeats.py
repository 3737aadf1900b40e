"""Writes whose index names a row twice. In torch either value may land; here the last one does, in every leaf."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc._torch import is_intercepted, transform_level
from tdfunc.core.index import index_device
from tdfunc.leaves.base import Placed, move, take, with_ndim
from tdfunc.typing import Shape

#: Up to this many positions, a set finds a repeat sooner than sorting does.
_FEW = 64
#: Up to this many rows, numbering them all is quicker than working out the numbers of the indexed ones.
_SMALL_BATCH = 4096


def flat_positions(items: tuple[Any, ...], batch: Shape) -> Tensor:
    """The rows that a normalized index names, numbered as if the batch were flattened."""
    if len(items) == len(batch) == 1 and isinstance(items[0], Tensor) and items[0].dtype == torch.int64:
        return items[0].flatten().remainder(max(batch[0], 1))
    device = index_device(items) or "cpu"
    if torch.compiler.is_compiling() or math.prod(batch) <= _SMALL_BATCH:
        return torch.arange(math.prod(batch), device=device).view(batch)[items].flatten()
    positions = torch.zeros((), dtype=torch.int64, device=device).expand(batch)[items]
    for dim, size in enumerate(batch):
        coordinates = with_ndim(torch.arange(size, device=device), len(batch) - dim).expand(batch)
        positions = positions * size + coordinates[items]
    return positions.flatten()


def _is_readable(positions: Tensor) -> bool:
    """Whether Python may look at these values: they are not traced, and not on a device that it would wait for."""
    if type(positions) is not Tensor or not positions.is_cpu or torch.compiler.is_compiling():
        return False
    return transform_level() is None and not is_intercepted()


def may_repeat(items: tuple[Any, ...], batch: Shape) -> bool:
    """Whether a normalized index names a row twice, or might for all that can be read of it."""
    if len(items) == 1 and _is_readable(rows := items[0]) and rows.dtype is torch.int64 and rows.ndim == 1:
        if rows.shape[0] <= _FEW:
            return len({row % batch[0] for row in rows.tolist()}) < rows.shape[0]
    tensors = [item for item in items if isinstance(item, Tensor)]
    if not any([item.ndim > 0 and item.dtype != torch.bool for item in tensors]):
        return False
    if not all([_is_readable(item) for item in tensors]):
        return True
    positions = flat_positions(items, batch).numpy()
    ordered = np.sort(positions)
    return bool((ordered[1:] == ordered[:-1]).any())


def last_writers(positions: Tensor) -> Tensor:
    """For each of `positions`, where its value occurs last."""
    ordered, order = positions.sort(stable=True)
    return order[torch.searchsorted(ordered, positions, right=True) - 1]


def copy_from_last(source: Tensor, last: Tensor) -> Tensor:
    """Rows in which all writers of one position hold the last one's value. Only that one gets a gradient."""
    if not source.is_floating_point() and not source.is_complex():
        return source[last]
    is_last = last == torch.arange(last.shape[0], device=last.device)
    return torch.where(with_ndim(is_last, source.ndim), source, source.detach()[last])


def without_repeats(items: tuple[Any, ...], batch: Shape, lead: Shape) -> tuple[tuple[Any, ...], Callable[[Any], Any]]:
    """Make `leaf[items] = source` deterministic.

    Args:
        items: A normalized index that is known to be in range.
        batch: The batch size that it indexes.
        lead: The batch size of the indexed rows.

    Returns:
        The index to write with, and a function that turns each source, a tensor or a coded leaf, into rows for it.
    """
    if not may_repeat(items, batch):
        return items, lambda source: source
    positions = flat_positions(items, batch)
    last = last_writers(positions)
    if _is_readable(positions):
        kept = last.unique()
        return torch.unravel_index(positions[kept], batch), lambda source: take(source, lead, kept)
    placed, count = Placed(last), math.prod(lead)

    def agreed(x: Tensor) -> Tensor:
        return copy_from_last(x.reshape((count, *x.shape[len(lead) :])), placed.on_device_of(x)).reshape(x.shape)

    return items, lambda source: move(source, agreed, lead, lead)
