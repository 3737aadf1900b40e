"""Strategies for every kind of tree, and a plain-Python view of a tree's rows to compare them by."""

import math
from typing import Any

import torch
from hypothesis import strategies as st

import tdfunc
from tdfunc.testing import assert_close, exact, trees

ALL_KINDS = ("tensor", "tensor", "constant", "column", "ragged", "sequence")


class Pair(tdfunc.TensorClass):
    left: Any
    right: Any


def any_trees(kinds=ALL_KINDS, **options):
    """Frozen, packed, mutable and typed trees."""
    options = {"kinds": kinds, "names": True, "elements": exact} | options
    frozen = trees(**options)
    return st.one_of(
        frozen, frozen.map(tdfunc.pack), trees(cls=tdfunc.TensorDict, **options), trees(cls=Pair, **options)
    )


def tensor_trees(**options):
    return any_trees(("tensor",), **options)


def leaves(tree):
    return {tdfunc.unravel_key(key): tree[key] for key in tree.keys(True, True)}


def _flatten(nested, depth):
    return [nested] if depth == 0 else [cell for row in nested for cell in _flatten(row, depth - 1)]


def rows_of(tree):
    """A dict of leaves for each row, in flat order, read without any batch operation."""
    count, rows = math.prod(tree.shape), [{} for _ in range(math.prod(tree.shape))]
    for key, leaf in leaves(tree).items():
        if isinstance(leaf, torch.Tensor):
            cells = leaf.reshape(count, *leaf.shape[tree.ndim :]).unbind() if count else []
        else:
            cells = _flatten(leaf.tolist(), tree.ndim) if hasattr(leaf, "tolist") else [leaf] * count
        for row, cell in zip(rows, cells, strict=True):
            row[key] = cell
    return rows


def _lists(cell):
    """Ragged rows in a finer child are a list of tensors, or one tensor where they agree."""
    return (
        [_lists(part) for part in cell]
        if isinstance(cell, list)
        else cell.tolist()
        if hasattr(cell, "tolist")
        else cell
    )


def check_rows(result, sources, ids):
    """`result` has the batch size of `ids`, and in each place the row of `sources` with that id."""
    assert result.shape == ids.shape
    assert type(result) is type(sources[0])
    available = [row for source in sources for row in rows_of(source)]
    for got, i in zip(rows_of(result), ids.flatten().tolist(), strict=True):
        assert {k: _lists(v) for k, v in got.items()} == {k: _lists(v) for k, v in available[i].items()}
    first = sources[0]
    for key in first.keys(True):
        before, after = first[key], result[key]
        if isinstance(before, (tdfunc.Tree, torch.Tensor)):
            assert after.shape == ids.shape + before.shape[first.ndim :]
        if isinstance(before, torch.Tensor):
            assert after.dtype == before.dtype


def row_ids(tree, start=0):
    return torch.arange(math.prod(tree.shape)).reshape(tree.shape) + start


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
