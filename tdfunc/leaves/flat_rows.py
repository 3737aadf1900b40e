"""Columns and ragged rows to and from the forms that files, lists and other libraries hold them in."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc.errors import MismatchError
from tdfunc.leaves.coded import join_bytes, offsets_of
from tdfunc.leaves.column import Column, Integers, TypedColumn, listed_numbers
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.ragged import ROW_BITS, Block, FlatTable, Ragged, is_dense, jagged_to_ragged
from tdfunc.typing import Shape


def text_of(column: Column) -> tuple[bytearray, np.ndarray, np.ndarray] | None:
    """The UTF-8 of a column's strings, their offsets and a mask of the gaps, if its table `is_text`."""
    if not (table := column._table).is_text:
        return None
    starts, ends = table.text_bounds(ids := column._readable().flatten().numpy())
    return join_bytes(table.text.data, starts, ends), offsets_of(ends - starts).numpy(), table.text_gaps(ids)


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


def flat_rows(entry: Any) -> tuple[FlatTable, Shape, Tensor | None]:
    """Ragged rows or a jagged tensor, for a format that holds no other rows than those with a `flat_kind`.

    Returns:
        The rows in one buffer, their batch size, and a flat mask of the absent ones if there are any.
    """
    leaf = entry if isinstance(entry, Ragged) else jagged_to_ragged(entry, entry.shape[:1])
    present, gaps = leaf, None
    if leaf._flat_table() is None and any([sample is None for sample, _ in leaf._samples()]):
        gaps = torch.tensor([row is None for row in leaf._rows()], device="cpu")
        present = leaf._with(leaf._codes.flatten()[~gaps])
    if flat_kind(present, exact=False) is None:
        raise TypeError(
            "this format holds ragged rows only if all are tensors of one dtype that differ in their first dim alone. "
            "Call to_padded_tensor(), or exclude this key."
        )
    flat = end_to_end(present)
    if gaps is not None:
        lengths = torch.zeros_like(gaps, dtype=torch.int64).masked_scatter(~gaps, flat.bounds.diff())
        flat = FlatTable(flat.values, offsets_of(lengths))
    return flat, tuple(leaf.batch_size), gaps


def rows_from_flat(table: FlatTable, shape: Shape, gaps: Tensor | None = None) -> Ragged:
    """The inverse of `flat_rows`."""
    leaf = Ragged._from_flat(table, shape)
    if gaps is None or not gaps.any():
        return leaf
    codes = leaf._codes.masked_fill(gaps.view(shape), len(table) << ROW_BITS)
    return Ragged._of(codes, table.extended([Block(None, ())]))


# Ragged rows from lists and arrays, such as a tokenizer gives.


def _end_to_end(rows: list[Any], dtype: torch.dtype | None) -> Tensor:
    """The elements of all rows, in one tensor whose dtype is close enough to `dtype` that nothing is lost yet."""
    kinds = set(map(type, rows))
    if not (kinds == {np.ndarray} or kinds <= {list, tuple, range}):
        plain = [row if isinstance(row, (Tensor, np.ndarray)) else list(row) for row in rows]
        return torch.cat([row if isinstance(row, Tensor) else _end_to_end([row], dtype) for row in plain])
    array = np.concatenate(rows) if np.ndarray in kinds else np.array(list(itertools.chain.from_iterable(rows)))
    if array.dtype == np.float64 and (abs(array) >= 2**53).any():  # NumPy makes floats of uint64 beside other integers
        exact = np.concatenate([np.array(row, object) for row in rows])
        if all([isinstance(number, (int, np.integer)) for number in exact.flat]):
            return torch.from_numpy(exact.astype(np.int64 if exact.min() < 0 else np.uint64))
    if dtype is None and array.dtype == np.float64 and np.ndarray not in kinds:
        return torch.from_numpy(array).to(torch.get_default_dtype())
    return torch.from_numpy(array.view(array.dtype.str))  # torch knows only one of NumPy's two types for uint64


def cast_exactly(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values.to(dtype)`, which may round a float, but raises rather than overflow or truncate to an integer."""
    cast = values.to(dtype)
    if cast is values or values.is_meta or dtype.is_complex:
        return cast
    if dtype.is_floating_point:
        fits = torch.equal(cast.to(torch.promote_types(values.dtype, torch.float32)).isfinite(), values.isfinite())
    else:
        wraps = values.dtype.is_signed != dtype.is_signed and bool(((cast if dtype.is_signed else values) < 0).any())
        fits = not wraps and torch.equal(cast.to(values.dtype), values)
    if not fits:
        raise ValueError(f"some values do not fit {dtype}. Choose a wider dtype, or convert them first.")
    return cast


def ragged(rows: Iterable[Sequence[Any] | np.ndarray[Any, Any] | Tensor], dtype: torch.dtype | None = None) -> Ragged:
    """A leaf whose rows differ in length, held as one buffer and offsets.

    >>> data = tdfunc.freeze({"ids": tdfunc.ragged([[7, 8, 9], [], [5]], dtype=torch.int32)}, [3])
    >>> data[0]["ids"], data["ids"].lengths()
    (tensor([7, 8, 9], dtype=torch.int32), tensor([3, 0, 1]))
    >>> data[1:].to_padded_tensor(-1)["ids"].tolist()
    [[-1], [5]]

    The rows stay ragged even if their lengths happen to agree. Indexing, joining, padding, pickling and saving them
    takes no Python call for each row.

    Args:
        rows: Lists, NumPy arrays or tensors, which are copied. They may have further dims, which must agree.
        dtype: The dtype of the values. By default it is the one that holds all rows.

    Returns:
        A leaf with one batch dim, to put into a tree.
    """
    listed = list(rows)
    if np.ma.MaskedArray in set(map(type, listed)):
        raise TypeError("ragged rows have no mask. Fill each row with filled(), or drop its gaps with compressed().")
    try:
        lengths = np.fromiter(map(len, listed), np.int64, len(listed))
        values = _end_to_end(list(itertools.compress(listed, lengths.tolist())) or listed[:1], dtype)
    except TypeError as error:
        raise TypeError(
            f"ragged: each row is a list, array or tensor of numbers. For other values, use tdfunc.column. ({error})"
        ) from None
    except OverflowError:
        raise ValueError("ragged: no integer dtype holds all these values. Use tdfunc.column.") from None
    except (ValueError, RuntimeError) as error:
        raise MismatchError(
            f"ragged: rows may differ in their first dim only. For other rows, use tdfunc.lazy_stack. ({error})"
        ) from None
    table = FlatTable(values if dtype is None else cast_exactly(values, dtype), offsets_of(torch.from_numpy(lengths)))
    return Ragged._from_flat(table, (len(listed),))


def even_rows(tensor: Tensor, lead: Shape) -> Ragged:
    """A dense tensor as ragged rows over `lead`, whose lengths happen to agree."""
    n, count = len(lead), math.prod(lead)
    values = tensor.reshape(count * tensor.shape[n], *tensor.shape[n + 1 :])
    return Ragged._from_flat(FlatTable(values, torch.arange(count + 1, device="cpu") * tensor.shape[n]), lead)


def listed_rows(entry: object, dtype: torch.dtype | None = None, fill_gaps: bool = False) -> Ragged | None:
    """A column of lists of numbers as ragged rows, or `None` for any other entry.

    Lists of unequal length become such a column, or a constant until their tree has a batch size. Their floats get
    `dtype` if that is a floating-point one. A column with `None` in it counts only if those may become empty rows.
    """
    shape: Shape
    if isinstance(entry, Constant) and entry._listed:
        values, shape = entry.data, (len(entry.data),)
    elif type(entry) is Column and not entry._table.is_text:
        values, shape = entry._flat(), tuple(entry.shape)
    else:
        return None
    if set(map(type, values)) not in ({list}, {list, type(None) if fill_gaps else list}):
        return None
    try:
        rows = ragged(lists := [value or [] for value in values])
        if dtype is not None and dtype.is_floating_point and rows.dtype == torch.get_default_dtype() != dtype:
            rows = ragged(lists, dtype)
    except (TypeError, ValueError):
        return None
    return rows._with(rows._codes.view(shape))


def absent_rows(entry: object) -> Ragged | None:
    """A column of nothing but gaps as ragged rows that are all absent, or `None` for any other entry.

    That is what a column of lists becomes in a part of a table that has no list in it.
    """
    if type(entry) is not Column or not entry._codes.numel() or not entry.isna().all():
        return None
    return Ragged._from_blocks([Block(None, ())], torch.zeros_like(entry._codes))


def _with_gaps_as_numbers(entries: Sequence[Any]) -> Sequence[Any]:
    """Arrow's integers are a tensor in a part of a table that has no gap, and a column in a part that has one."""
    tensor = next((entry for entry in entries if is_dense(entry)), None)
    if not isinstance(tensor, Tensor):
        return entries
    listed = [listed_numbers(entry, tensor.dtype) if isinstance(entry, Column) else None for entry in entries]
    entries = [entry if numbers is None else numbers for entry, numbers in zip(entries, listed, strict=True)]
    if not any([isinstance(entry, TypedColumn) and entry._is(Integers) for entry in entries]):
        return entries
    return [TypedColumn._from_numbers(entry) if is_whole_numbers(entry) else entry for entry in entries]


def is_whole_numbers(entry: Any) -> bool:
    """Whether an entry is a dense tensor of integers or booleans."""
    return isinstance(entry, Tensor) and is_dense(entry) and not (entry.is_floating_point() or entry.is_complex())


def with_lists_as_rows(entries: Sequence[Any], leads: Sequence[Shape]) -> Sequence[Any]:
    """The entries under one key, fit to be joined if numbers became a tensor in one tree and a column in another.

    Args:
        entries: Tensors, columns and ragged rows. Anything else is returned as it is.
        leads: The batch size of each entry's tree.
    """
    entries = _with_gaps_as_numbers(entries)
    numbers = [entry for entry in entries if isinstance(entry, (Tensor, Ragged))]
    if not numbers or not all([isinstance(entry, (Tensor, Ragged, Column)) for entry in entries]):
        return entries
    flat = [
        entry
        for entry in numbers
        if isinstance(entry, Ragged) and not entry._jagged and entry._flat_table() is not None
    ]
    if not flat and len(numbers) == len(entries):
        return entries
    converted = []
    for entry, lead in zip(entries, leads, strict=True):
        if isinstance(entry, Column):
            absent = absent_rows(entry) if flat else None
            entry = listed_rows(entry, numbers[0].dtype) if absent is None else absent
        elif is_dense(entry) and entry.ndim > len(lead) > 0:
            entry = even_rows(entry, lead)
        elif is_dense(entry):
            entry = None
        if entry is None:
            return entries
        converted.append(entry)
    return converted
