"""Padding: of batch dims, of sequences that differ in length, and of ragged leaves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdfunc.core.batch import lead_shape
from tdfunc.core.edit import Edit, find
from tdfunc.core.join import cat_nodes, check_trees, stack_nodes
from tdfunc.core.node import N, Node
from tdfunc.core.rows import filler
from tdfunc.core.traverse import walk
from tdfunc.errors import MismatchError, blame, show
from tdfunc.keys import NestedKey, Path, as_path
from tdfunc.leaves.base import Entry
from tdfunc.leaves.ragged import Ragged, is_dense, jagged_to_ragged
from tdfunc.typing import Shape


def _pad_dim(tree: N, dim: int, before: int, after: int, value: Any) -> N:
    old = tree._batch
    ends = [filler(tree, old, (*old[:dim], size, *old[dim + 1 :]), value) for size in (before, after)]
    return cat_nodes([ends[0], tree, ends[1]], dim)


def pad(tree: N, pad_size: Sequence[int], value: float = 0) -> N:
    """Add rows at the ends of batch dims. Tensors get `value` there, and columns `None`.

    >>> tdfunc.pad(tdfunc.freeze({"x": [1, 2]}, [2]), [1, 2])["x"]
    tensor([0, 1, 2, 0, 0])

    Args:
        tree: What to pad.
        pad_size: `[before, after]` for dim 0, then for dim 1, and so on. `torch.nn.functional.pad` starts at the last
            dim instead.
        value: The value of the added elements.
    """
    if len(pad_size) % 2 or len(pad_size) > 2 * len(tree._batch) or any(size < 0 for size in pad_size):
        raise MismatchError(
            f"pad: {list(pad_size)} must be pairs of counts of 0 or more, at most one pair for each dim of the batch "
            f"size {list(tree._batch)}. To cut rows off, index the tree."
        )
    for dim in range(len(pad_size) // 2):
        tree = _pad_dim(tree, dim, pad_size[2 * dim], pad_size[2 * dim + 1], value)
    return tree


def _grown(x: Tensor, shape: Sequence[int], value: Any, left: bool = False) -> Tensor:
    gaps = [(goal - size, 0) if left else (0, goal - size) for size, goal in zip(x.shape, shape, strict=True)]
    return torch.nn.functional.pad(x, [gap for pair in reversed(gaps) for gap in pair], value=value)


def _add_masks(tree: N, key: NestedKey, masks: Sequence[tuple[Path, Tensor]]) -> N:
    if find(tree, as_path(key)) is not None:
        raise KeyError(f"the masks cannot go under {show(as_path(key))}, which exists. Name another key.")
    with Edit(tree) as edit:
        for path, mask in masks:
            edit.put(as_path(key) + path, mask)
    return edit.tree


def _pad_alike(entries: Sequence[Any], dim: int, value: Any, left: bool) -> list[Any]:
    """The entries under one key, padded to one length in `dim`."""
    first, shapes = entries[0], [lead_shape(entry) for entry in entries]
    if any(type(entry) is not type(first) for entry in entries) and any(isinstance(e, Entry) for e in entries):
        return list(entries)  # stack either reconciles or reports this
    if isinstance(first, Node) and not 0 <= dim < len(first._batch):
        padded = [entry._like(entry._data.copy(), entry._batch, entry._names) for entry in entries]
        for key in first._data:
            if all(key in entry._data for entry in entries):
                try:
                    results = _pad_alike([entry._data[key] for entry in entries], dim, value, left)
                except Exception as error:
                    blame(error, key)
                    raise
                for node, result in zip(padded, results, strict=True):
                    node._data[key] = result
        return padded
    if not (isinstance(first, Node) or is_dense(first)) or not all(s and -len(s) <= dim < len(s) for s in shapes):
        return list(entries)
    lengths = [shape[dim] for shape in shapes if shape]
    if isinstance(first, Node):
        gaps = [max(lengths) - length for length in lengths]
        return [_pad_dim(e, dim, gap * left, gap * (not left), value) for e, gap in zip(entries, gaps, strict=True)]
    goals = [[max(lengths) if d == dim % x.ndim else size for d, size in enumerate(x.shape)] for x in entries]
    return [_grown(x, goal, value, left) for x, goal in zip(entries, goals, strict=True)]


def pad_sequence(
    list_of_tensordicts: Sequence[N],
    pad_dim: int = 0,
    padding_value: float = 0,
    *,
    return_mask: bool | NestedKey = False,
    padding_side: str = "right",
) -> N:
    """Stack trees whose leaves differ in length, padding each leaf to the longest of its key.

    >>> rows = [tdfunc.freeze({"x": [1, 2]}), tdfunc.freeze({"x": [3]})]
    >>> out = tdfunc.pad_sequence(rows, return_mask=True)
    >>> out["x"].tolist(), out["masks", "x"].tolist()
    ([[1, 2], [3, 0]], [[True, True], [True, False]])

    Args:
        list_of_tensordicts: The trees.
        pad_dim: The dim of the leaves that differs. It may be a batch dim. Leaves without it are stacked as they are.
        padding_value: The value of the added elements.
        return_mask: Add a child that tells, for each tensor, which positions up to `pad_dim` are real. It goes under
            `"masks"`, or under the key given here.
        padding_side: `"right"` or `"left"`.
    """
    trees, left = list(list_of_tensordicts), padding_side == "left"
    check_trees(trees, "pad_sequence")
    if padding_side not in ("left", "right"):
        raise ValueError(f'padding_side is "left" or "right", not {padding_side!r}.')
    out = stack_nodes(_pad_alike(trees, pad_dim, padding_value, left))
    if return_mask is False:
        return out
    masks = []
    for path, leaf in walk(out):
        if is_dense(leaf) and -leaf.ndim < pad_dim < leaf.ndim - 1:
            stop = max(pad_dim % (leaf.ndim - 1) + 1, len(out._batch) - 1)
            real = [leaf.new_ones(find(tree, path).shape[:stop], dtype=torch.bool) for tree in trees]
            masks.append((path, torch.stack([_grown(ones, leaf.shape[1 : stop + 1], False, left) for ones in real])))
    return _add_masks(out, "masks" if return_mask is True else return_mask, masks)


def _padded_rows(leaf: Ragged, padding: Any) -> tuple[Tensor, Tensor]:
    """Ragged rows as one dense tensor, and the mask of its real elements."""
    rows = leaf._rows()
    present = [row for row in rows if row is not None]
    if not present or not all(isinstance(row, Tensor) and row.ndim == present[0].ndim for row in present):
        raise MismatchError("only tensors with equally many dims can be padded. Exclude this key, or take rows.")
    shape: Shape = tuple(map(max, zip(*[row.shape for row in present], strict=True)))
    blank = present[0].new_full(shape, padding)
    dense = torch.stack([blank if row is None else _grown(row, shape, padding) for row in rows])
    mask = torch.zeros_like(dense, dtype=torch.bool)
    for i, row in enumerate(rows):
        if row is not None:
            mask[i][tuple(map(slice, row.shape))] = True
    return dense.reshape(leaf.batch_size + shape), mask.reshape(leaf.batch_size + shape)


def to_padded(tree: N, padding: Any, mask_key: NestedKey | None) -> N:
    """`Tree.to_padded_tensor`."""
    masks = []
    with Edit(tree._copy()) as edit:
        for path, leaf in walk(tree):
            if not is_dense(leaf) and isinstance(leaf := jagged_to_ragged(leaf, lead_shape(leaf) or ()), Ragged):
                try:
                    dense, mask = _padded_rows(leaf, padding)
                except Exception as error:
                    blame(error, *path)
                    raise
                edit.put(path, dense)
                masks.append((path, mask))
    return edit.tree if mask_key is None else _add_masks(edit.tree, mask_key, masks)
