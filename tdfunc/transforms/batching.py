"""The public functions that join and split trees."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from tdfunc.core.construct import is_record
from tdfunc.core.join import cat_nodes, stack_nodes
from tdfunc.core.node import Node
from tdfunc.tree.arithmetic import call_pointwise, choose_rows
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import freeze

T = TypeVar("T", bound=Tree)


def _trees(items: Iterable[Any]) -> list[Any]:
    """Mappings, dataclasses and named tuples count as frozen trees with no batch dims."""
    return [freeze(x) if not isinstance(x, Node) and (isinstance(x, Mapping) or is_record(x)) else x for x in items]


def stack(trees: Iterable[T], dim: int = 0) -> T:
    """Join trees along a new batch dim. They have equal keys and shapes. Constants that differ become a column.

    >>> rows = [tdfunc.freeze({"x": i, "word": word}) for i, word in enumerate(["a", "b"])]
    >>> tdfunc.stack(rows).to_dict()
    {'x': tensor([0, 1]), 'word': ['a', 'b']}
    """
    return trees.movedim(0, dim) if isinstance(trees, Tree) else stack_nodes(_trees(trees), dim)


def lazy_stack(trees: Iterable[T], dim: int = 0) -> T:
    """As `stack`, for trees whose keys or leaf shapes differ. Entries that differ become ragged rows.

    Entries that agree are stacked, and so copied, at once.

    >>> t = tdfunc.lazy_stack([tdfunc.freeze({"x": torch.zeros(n, 4)}) for n in (2, 3)])
    >>> t["x"], t[1]["x"].shape
    (Ragged([2, *, 4]), torch.Size([3, 4]))
    """
    return trees.movedim(0, dim) if isinstance(trees, Tree) else stack_nodes(_trees(trees), dim, lazy=True)


def cat(trees: Iterable[T], dim: int | str = 0) -> T:
    """Join trees along a batch dim that they have. `split` is the inverse."""
    return cat_nodes(list(trees), dim)


def split(tree: T, split_size: int | Sequence[int], dim: int | str = 0) -> tuple[T, ...]:
    """Cut a tree along `dim` into views of one size (the last may be smaller), or of the listed sizes."""
    return tree.split(split_size, dim)


def unbind(tree: T, dim: int | str = 0) -> tuple[T, ...]:
    """The rows of a tree along `dim`, as views. `stack` is the inverse."""
    return tree.unbind(dim)


def where(condition: Any, input: Any, other: Any) -> Any:
    """Rows from `input` where `condition` holds, and from `other` elsewhere. Either may be a number.

    `condition` is a tensor that broadcasts against the batch size, or a tree of masks.

    >>> tdfunc.where(torch.tensor([True, False]), tdfunc.freeze({"x": [[1, 2], [3, 4]]}, [2]), 0)["x"].tolist()
    [[1, 2], [0, 0]]
    """
    args = (condition, input, other)
    trees = [arg for arg in args if isinstance(arg, Tree)]
    return call_pointwise(torch.where, trees[0], args, {}, choose_rows) if trees else torch.where(*args)
