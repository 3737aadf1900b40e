"""The public functions that join, split and update the rows of trees, and of any other pytree."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from tdfunc.core.contents import is_record
from tdfunc.core.index import normalize, width
from tdfunc.core.join import cat_nodes, stack_nodes
from tdfunc.core.node import Node
from tdfunc.errors import MismatchError
from tdfunc.keys import Path
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.constant import same_value
from tdfunc.leaves.entry import Entry
from tdfunc.transforms.stacking import NUMBERS, cat_leaves, stack_outputs
from tdfunc.transforms.vmap import has_rows, mapped_dim, mapped_size, rows_at
from tdfunc.tree.arithmetic import call_pointwise, choose_rows
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict, freeze
from tdfunc.tree.pytrees import (
    PyTree,
    describe,
    leaves_of,
    map_structure,
    open_container,
    refuse_hidden_tensors,
    zip_structures,
)
from tdfunc.tree.subscripts import At, updated
from tdfunc.typing import Dim, Index

T = TypeVar("T", bound=Tree)
V = TypeVar("V")


def _as_trees(items: Iterable[Any], copy: bool | None = None) -> list[Any]:
    """Mappings, dataclasses and named tuples count as frozen trees with no batch dims."""
    return [
        freeze(x, copy=copy) if not isinstance(x, Node) and (isinstance(x, Mapping) or is_record(x)) else x
        for x in items
    ]


def _into(out: Any, result: Any) -> Any:
    if out is None:
        return result
    if out.shape != result.shape:
        raise MismatchError(f"out has the batch size {list(out.shape)}, and the result {list(result.shape)}.")
    out[()] = result
    return out


def _are_other_pytrees(items: Sequence[object]) -> bool:
    return len(items) > 0 and (isinstance(items[0], Tensor) or open_container(items[0]) is not None)


@overload
def stack(trees: Iterable[T], dim: int = 0, *, out: Tree | None = None) -> T: ...
@overload
def stack(trees: Iterable[Mapping[Any, Any]], dim: int = 0, *, out: Tree | None = None) -> FrozenTensorDict: ...
@overload
def stack(trees: Iterable[object], dim: int = 0, *, out: Tree | None = None) -> PyTree: ...
def stack(trees: Iterable[Any], dim: int = 0, *, out: Tree | None = None) -> Any:
    """Join trees along a new batch dim. `unbind` is the inverse.

    >>> rows = [tdfunc.freeze({"x": i, "word": word}) for i, word in enumerate(["a", "b"])]
    >>> tdfunc.stack(rows).to_dict()
    {'x': tensor([0, 1]), 'word': ['a', 'b']}

    Args:
        trees: Trees or other pytrees with equal keys and shapes. Constants that differ become a column.
        dim: Where the new batch dim goes.
        out: A mutable tree to write the result into, which is then returned.

    Returns:
        A tree of the first one's type. Dicts, named tuples and dataclasses give a frozen tree. Any other pytree, such
        as a tuple of trees, keeps its structure.
    """
    if isinstance(trees, Tree):
        return _into(out, trees.movedim(0, dim))
    items = _as_trees(trees, copy=False)
    return _into(out, stack_outputs(items, dim) if _are_other_pytrees(items) else stack_nodes(items, dim))


@overload
def lazy_stack(trees: Iterable[T], dim: int = 0, *, out: Tree | None = None) -> T: ...  # type: ignore[overload-overlap]
@overload
def lazy_stack(trees: Iterable[object], dim: int = 0, *, out: Tree | None = None) -> FrozenTensorDict: ...
def lazy_stack(trees: Iterable[Any], dim: int = 0, *, out: Tree | None = None) -> Any:
    """Join trees whose keys or leaf shapes differ along a new batch dim.

    >>> t = tdfunc.lazy_stack([tdfunc.freeze({"x": torch.zeros(n, 4)}) for n in (2, 3)])
    >>> t["x"], t[1]["x"].shape
    (Ragged([2, *, 4]), torch.Size([3, 4]))

    Args:
        trees: Trees of one batch size, or dicts, named tuples or dataclasses.
        dim: Where the new batch dim goes.
        out: A mutable tree to write the result into, which is then returned.

    Returns:
        A tree in which the entries that differ are ragged rows. Those that agree are stacked, and so copied, at once.
    """
    if isinstance(trees, Tree):
        return _into(out, trees.movedim(0, dim))
    return _into(out, stack_nodes(_as_trees(trees), dim, lazy=True))


def cat(trees: Iterable[V], dim: Dim = 0, *, out: Tree | None = None) -> V:
    """Join trees along a batch dim that they have. `split` is the inverse.

    >>> t = tdfunc.freeze({"x": [1, 2]}, [2])
    >>> tdfunc.cat([t, t[:1]])["x"]
    tensor([1, 2, 1])

    Args:
        trees: Trees or other pytrees with equal keys, whose shapes differ only in `dim`.
        dim: The batch dim, or its name.
        out: A mutable tree to write the result into, which is then returned.

    Returns:
        A value with the type and structure of the first.
    """
    items: list[Any] = list(trees)
    if _are_other_pytrees(items):
        return _into(out, zip_structures(lambda path, *leaves: cat_leaves(leaves, dim), items))
    return _into(out, cat_nodes(items, dim))


def split(tree: T, split_size: int | Sequence[int], dim: Dim = 0) -> tuple[T, ...]:
    """Cut a tree into pieces along a batch dim. `cat` is the inverse.

    >>> [part["x"].tolist() for part in tdfunc.split(tdfunc.freeze({"x": [1, 2, 3]}, [3]), 2)]
    [[1, 2], [3]]

    Args:
        tree: What to cut.
        split_size: The size of each piece (the last may be smaller), or a list of the sizes.
        dim: The batch dim, or its name.

    Returns:
        Views of the tree.
    """
    return Tree.split(tree, split_size, dim)


def unbind(tree: V, dim: Dim = 0) -> tuple[V, ...]:
    """Take a tree apart into its rows. `stack` is the inverse.

    >>> [row["x"].item() for row in tdfunc.unbind(tdfunc.freeze({"x": [1, 2]}, [2]))]
    [1, 2]

    Args:
        tree: A tree, or any pytree whose trees and tensors agree in the size of `dim`.
        dim: The batch dim, or its name.

    Returns:
        A view of each row, with the structure of `tree`.
    """
    if isinstance(tree, Tree):
        return Tree.unbind(tree, dim)
    map_structure(refuse_hidden_tensors, tree)
    size = mapped_size(map_structure(lambda leaf: leaf if has_rows(leaf) else None, tree), dim)
    rows = map_structure(lambda leaf: iter(_rows_of(leaf, dim, size)), tree)
    return tuple([map_structure(next, rows) for _ in range(size)])


def _rows_of(leaf: Any, dim: Dim, size: int) -> Sequence[Any]:
    if isinstance(leaf, (Tree, Tensor)):
        return leaf.unbind(mapped_dim(leaf, dim)[1])
    return [rows_at(leaf, dim, i) if has_rows(leaf) else leaf for i in range(size)]


@overload
def where(condition: Tensor | Tree | bool, input: T, other: object) -> T: ...
@overload
def where(condition: Tensor | Tree | bool, input: complex | Tensor, other: T) -> T: ...
@overload
def where(condition: object, input: object, other: object) -> PyTree: ...
def where(condition: Any, input: Any, other: Any) -> Any:
    """Take each row from one of two trees.

    >>> tdfunc.where(torch.tensor([True, False]), tdfunc.freeze({"x": [[1, 2], [3, 4]]}, [2]), 0)["x"].tolist()
    [[1, 2], [0, 0]]

    Args:
        condition: A bool, a mask that lines up with the batch dims, or a tree or pytree of masks.
        input: The rows where the condition holds: a tree, any other pytree, or a number.
        other: The other rows, likewise.

    Returns:
        A value with the structure of `input`, or of `other` if `input` is a number.
    """
    args = (condition, input, other)
    containers = [arg for arg in (input, other, condition) if open_container(arg) is not None]
    if containers and not any([isinstance(side, Tree) for side in (input, other)]):
        model = containers[0]
        args = tuple([arg if open_container(arg) is not None else _at_each_leaf(arg, model) for arg in args])
        return zip_structures(_choose, [model, *args])
    return _choose((), None, *args)


def _at_each_leaf(value: object, model: PyTree) -> PyTree:
    return map_structure(lambda _: value, model)


def _choose(path: Path, model: object, condition: Any, input: Any, other: Any) -> Any:
    """`where` for one tree or leaf."""
    sides = input, other
    trees = [arg for arg in (*sides, condition) if isinstance(arg, Tree)]
    mask = torch.tensor(condition) if isinstance(condition, NUMBERS) else condition
    if trees:
        return call_pointwise(torch.where, trees[0], (mask, *sides), {}, choose_rows)
    if any([isinstance(side, Entry) for side in sides]):
        holders = [freeze({"rows": side}, mask.shape) for side in sides]
        return _choose(path, model, mask, *holders)["rows"]
    if all([isinstance(side, (Tensor, *NUMBERS)) for side in sides]):
        return torch.where(mask, input, other)
    refuse_hidden_tensors(model)
    if any([isinstance(side, NUMBERS) for side in sides]) and not any([isinstance(side, Tensor) for side in sides]):
        return model  # a constant, which a number leaves as it is, as in a tree
    if not same_value(input, other):
        raise MismatchError(f"the two sides hold {input!r} and {other!r}. Make these equal, or put each in a tree.")
    return input


def at(x: V) -> At[V]:
    """Pure updates of some elements: `tdfunc.at(x)[index].set(value)`, and `.add`, `.mul`, `.min` and `.max`.

    >>> tdfunc.at(torch.zeros(4))[torch.tensor([1, 1, 3])].add(2.0)
    tensor([0., 4., 0., 2.])
    >>> tdfunc.at({"seen": torch.zeros(3), "best": torch.ones(3)})[1].set({"seen": 1.0, "best": 5.0})
    {'seen': tensor([0., 1., 0.]), 'best': tensor([1., 5., 1.])}

    The index is any that torch takes, and may be traced or mapped. One that is out of range raises. Inside `jit`, a
    loop's carry is updated in place.

    Args:
        x: A tensor, a tree, or any other pytree. For a pytree, the value has the same structure, or is one number or
            tensor for all leaves.

    Returns:
        An object to index. The methods of the result give an updated copy of `x`, with the same dtypes.
    """
    if not leaves_of(x):
        refuse_hidden_tensors(x)
        raise TypeError(f"at takes a tensor, a tree or a pytree of them, not {describe(x)}.")
    return At(_updated, x)


def _updated(x: PyTree, index: Index, how: str, value: object) -> PyTree:
    if open_container(x) is None:
        return _updated_leaf(x, index, how, value)
    if not isinstance(value, (Tensor, *NUMBERS)):
        return zip_structures(lambda path, leaf, new: _updated_leaf(leaf, index, how, new), [x, value])
    return zip_structures(lambda path, leaf: _updated_leaf(leaf, index, how, value if has_rows(leaf) else leaf), [x])


def _updated_leaf(leaf: Any, index: Any, how: str, value: Any) -> Any:
    if isinstance(leaf, Node):
        return updated(leaf, index, how, value)
    if not isinstance(leaf, (Tensor, Coded)):
        refuse_hidden_tensors(leaf)
        if not same_value(leaf, value):
            raise MismatchError(f"{describe(leaf)} has no rows to update with {describe(value)}. Make it a tensor.")
        return leaf
    # The leaf goes into a tree whose batch dims are those that the index reaches.
    shape = tuple(leaf.shape if isinstance(leaf, Tensor) else leaf.batch_size)
    items = normalize(index, shape)
    holder = FrozenTensorDict._make({"tensor": leaf}, shape[: sum([width(item) for item in items])])
    is_scalar = isinstance(leaf, Tensor) and (
        isinstance(value, NUMBERS) or (isinstance(value, Tensor) and not value.ndim)
    )
    return updated(holder, items[0] if len(items) == 1 else items, how, value if is_scalar else {"tensor": value})[
        "tensor"
    ]
