"""Columns and ragged rows as one buffer and offsets, which is how files and other libraries hold them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc.leaves.blocks import FlatTable
from tdfunc.leaves.coded import Table
from tdfunc.leaves.column import Column
from tdfunc.leaves.ragged import Ragged, is_dense, jagged_to_ragged
from tdfunc.leaves.segments import join_bytes, offsets_of
from tdfunc.typing import Shape


def is_text(column: Column) -> bool:
    """Whether all values of a column are strings in its table's UTF-8, which can be told without reading them."""
    return type(column._table)._read is Table._read and not column._table.objects


def text_bounds(table: Table, codes: Tensor) -> tuple[Tensor, Tensor]:
    """Where the values with these flat codes start and end in a table's text."""
    ids = codes.numpy()
    return torch.from_numpy(table.offsets[ids]), torch.from_numpy(table.offsets[ids + 1])


def text_of(column: Column) -> tuple[bytearray, np.ndarray] | None:
    """The UTF-8 of a column's strings and their offsets, if it `is_text`."""
    if not is_text(column):
        return None
    starts, ends = text_bounds(column._table, column._readable().flatten())
    return join_bytes(column._table.text.data, starts, ends), offsets_of(ends - starts).numpy()


def flat_kind(leaf: Ragged, exact: bool) -> tuple[torch.dtype, Shape] | None:
    """The dtype and further dims of rows that differ in their first dim only, or `None` for other rows.

    Unless `exact`, empty rows fit any dtype and dims.
    """
    if leaf._jagged > 1 or (exact and leaf._inner):
        return None
    if (table := leaf._flat_table()) is not None:
        return None if table.dim else (table.values.dtype, tuple(table.values.shape[1:]))
    kinds: set[tuple[torch.dtype, Shape]] = set()
    empty = kinds.copy()
    for entry, n in leaf._samples():
        if entry is None or not is_dense(entry) or entry.ndim == n:
            return None
        (kinds if exact or entry.shape[n] else empty).add((entry.dtype, tuple(entry.shape[n + 1 :])))
    return (kinds or empty).pop() if len(kinds or empty) == 1 else None


def end_to_end(leaf: Ragged) -> FlatTable:
    """Rows that have a `flat_kind`, in one buffer."""
    flat = leaf._end_to_end()
    return FlatTable.from_rows(leaf._rows()) if flat is None else flat


def flat_rows(entry: Any) -> tuple[FlatTable, Shape]:
    """Ragged rows or a jagged tensor in one buffer, and their batch size, for a format that holds no other rows."""
    leaf = entry if isinstance(entry, Ragged) else jagged_to_ragged(entry, entry.shape[:1])
    if flat_kind(leaf, exact=False) is None:
        raise TypeError(
            "this format holds ragged rows only if all are tensors of one dtype that differ in their first dim alone. "
            "Call to_padded_tensor(), or exclude this key."
        )
    return end_to_end(leaf), tuple(leaf.batch_size)
