"""Padding: of batch dims, of sequences that differ in length, and of ragged leaves."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from tdfunc.core.batch import lead_shape
from tdfunc.core.edit import Edit, find
from tdfunc.core.join import cat_nodes, check_trees, stack_nodes
from tdfunc.core.node import N, Node
from tdfunc.core.rows import filler
from tdfunc.core.traverse import batch_of, replace_leaves, walk
from tdfunc.errors import MismatchError, blame, show
from tdfunc.keys import NestedKey, Path, as_path
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Entry, with_ndim
from tdfunc.leaves.flat_rows import listed_rows
from tdfunc.leaves.plain import signed
from tdfunc.leaves.ragged import FlatTable, Ragged, is_dense, jagged_to_ragged, shared_dtype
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

    Returns:
        A tree of the same type with the larger batch size.
    """
    if len(pad_size) % 2 or len(pad_size) > 2 * len(tree._batch) or any(size < 0 for size in pad_size):
        raise MismatchError(
            f"pad: {list(pad_size)} must be pairs of counts of 0 or more, at most one pair for each dim of the batch "
            f"size {list(tree._batch)}. To cut rows off, index the tree."
        )
    for dim in range(len(pad_size) // 2):
        tree = _pad_dim(tree, dim, pad_size[2 * dim], pad_size[2 * dim + 1], value)
    return tree


def _is_left(side: str, name: str) -> bool:
    if side not in ("left", "right"):
        raise ValueError(f'{name} is "left" or "right", not {side!r}.')
    return side == "left"


def _grown(x: Tensor, shape: Sequence[int], value: float, left: bool) -> Tensor:
    """`x` padded to `shape`. torch's `pad` would take the value through a double, which rounds large integers."""
    for dim, (size, goal) in enumerate(zip(x.shape, shape, strict=True)):
        if size != goal:
            gap = x.new_full((*x.shape[:dim], goal - size, *x.shape[dim + 1 :]), value)
            x = torch.cat([gap, x] if left else [x, gap], dim)
    return x


def _alike(rows: Sequence[Tensor]) -> list[Tensor]:
    """Rows in one dtype. The tensor that `[]` becomes says nothing of its dtype or further dims, so it gets theirs."""
    dtype, model = shared_dtype(rows), next((row for row in rows if row.numel()), rows[0])
    return [model.new_empty((0, *model.shape[1:]), dtype=dtype) if x.shape == (0,) else x.to(dtype) for x in rows]


def _with_leaves_alike(trees: Sequence[N]) -> list[N]:
    """The trees, with `_alike` applied to the tensors under each key that has an empty one or several dtypes."""
    leaves = [dict(walk(tree)) for tree in trees]
    changed = False
    for path in leaves[0]:
        rows = [found.get(path) for found in leaves]
        if all([type(x) is Tensor for x in rows]) and len({(x.dtype, x.shape == (0,)) for x in rows}) > 1:  # type: ignore[union-attr]
            changed = True
            for found, row in zip(leaves, _alike(rows), strict=True):  # type: ignore[arg-type]
                found[path] = row
    return list(map(replace_leaves, trees, leaves)) if changed else list(trees)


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
    padding_side: Literal["left", "right"] = "right",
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

    Returns:
        A tree with one more batch dim in front. The trees' strings make a column, even if they are equal.
    """
    trees, left = list(list_of_tensordicts), _is_left(padding_side, "padding_side")
    check_trees(trees, "pad_sequence")
    trees = _with_leaves_alike(trees)
    out = stack_nodes(_pad_alike(trees, pad_dim, padding_value, left), separate_rows=True)
    if return_mask is False:
        return out
    masks = []
    for path, leaf in walk(out):
        if is_dense(leaf) and -leaf.ndim < pad_dim < leaf.ndim - 1:
            stop = max(pad_dim % (leaf.ndim - 1) + 1, len(out._batch) - 1)
            real = [leaf.new_ones(find(tree, path).shape[:stop], dtype=torch.bool) for tree in trees]
            masks.append((path, torch.stack([_grown(ones, leaf.shape[1 : stop + 1], False, left) for ones in real])))
    return _add_masks(out, "masks" if return_mask is True else return_mask, masks)


def _padded_segments(flat: FlatTable, padding: float, left: bool) -> tuple[Tensor, Tensor]:
    """Rows that lie end to end as one dense tensor, and a mask of its real elements that may be expanded."""
    values, lengths = flat.values.movedim(flat.dim, 0), flat.bounds.diff()
    longest = int(lengths.max()) if len(lengths) else 0
    places = torch.arange(longest, device="cpu")
    real = (places.flip(0) if left else places) < lengths[:, None]
    dense = values.new_full((*real.shape, *values.shape[1:]), padding)
    mask = with_ndim(real.to(values.device), dense.ndim).expand(dense.shape)
    signed(dense).masked_scatter_(mask, signed(values))
    return dense.movedim(1, flat.dim + 1), mask.movedim(1, flat.dim + 1)


def _padded_blocks(rows: Sequence[Any], padding: float, left: bool) -> tuple[Tensor, Tensor]:
    """Rows that may differ in any dim, or be absent, as one dense tensor, and the mask of its real elements."""
    present = [row for row in rows if row is not None]
    present = _alike(present) if present and all([isinstance(row, Tensor) for row in present]) else []
    if len({row.ndim for row in present}) != 1:
        raise MismatchError("only tensors with equally many dims can be padded. Exclude this key, or take rows.")
    shape: Shape = tuple(map(max, zip(*[row.shape for row in present], strict=True)))
    blank, found = present[0].new_full(shape, padding), iter(present)
    dense, mask = [], present[0].new_zeros((len(rows), *shape), dtype=torch.bool)
    for i, row in enumerate(rows):
        if row is not None:
            row = next(found)
            cut = [slice(goal - n, goal) if left else slice(n) for n, goal in zip(row.shape, shape, strict=True)]
            mask[(i, *cut)] = True
        dense.append(blank if row is None else _grown(row, shape, padding, left))
    return torch.stack(dense), mask


def _padded(leaf: Ragged, padding: float, left: bool) -> list[Tensor]:
    """Ragged rows as one dense tensor, and the mask of its real elements."""
    flat = leaf._end_to_end()
    both = _padded_blocks(leaf._rows(), padding, left) if flat is None else _padded_segments(flat, padding, left)
    return [x.reshape(leaf.batch_size + x.shape[1:]) for x in both]


def to_padded(tree: N, padding: float, mask_key: NestedKey | None, side: Literal["left", "right"] = "right") -> N:
    """`Tree.to_padded_tensor`. A leaf with feature dims may be rows whose lengths agree, so it gets a mask too."""
    masks, left = [], _is_left(side, "side")
    with Edit(tree._copy()) as edit:
        for path, leaf in walk(tree):
            try:
                if is_dense(leaf):
                    if mask_key is not None and leaf.ndim > len(batch_of(find(tree, path[:-1]))):
                        masks.append((path, torch.ones(leaf.shape, dtype=torch.bool, device=leaf.device)))
                    continue
                rows = jagged_to_ragged(leaf, lead_shape(leaf) or ())
                if isinstance(leaf, Constant) and batch_of(find(tree, path[:-1])):
                    continue  # a list that is not one for each row
                if not isinstance(rows, Ragged) and (rows := listed_rows(leaf, fill_gaps=True)) is None:
                    continue
                dense, mask = _padded(rows, padding, left)
            except Exception as error:
                blame(error, *path)
                raise
            edit.put(path, dense)
            masks.append((path, mask))
    if mask_key is None:
        return edit.tree
    return _add_masks(edit.tree, mask_key, [(path, mask.contiguous()) for path, mask in masks])
