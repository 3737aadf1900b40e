"""Functions of each leaf: mapping over them, and splitting a tree by them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from tdfunc.core.batch import as_batch
from tdfunc.core.construct import require_tree
from tdfunc.core.join import check_trees, merge_disjoint
from tdfunc.core.pairwise import map_nodes, map_rebatched
from tdfunc.core.traverse import divide, walk
from tdfunc.errors import MismatchError
from tdfunc.keys import Matching, Path
from tdfunc.leaves.entry import Entry, unwrap
from tdfunc.tree.arithmetic import as_operand
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.tree.pytrees import PyTree, describe, leaves_of, refuse_hidden_tensors, zip_structures
from tdfunc.typing import BatchSize

T = TypeVar("T", bound=Tree)
V = TypeVar("V")


def map_trees(
    fn: Callable[..., Any],
    tree: T,
    rest: Sequence[Any],
    path: Path | None,
    batch_size: BatchSize | None,
) -> T:
    """What `map` and `map_with_path` share. `fn` is given each leaf's path if `path` is one."""
    trees = [tree]
    for other in rest:
        trees.append(as_operand(tree, other))
        require_tree(trees[-1], "map")
    if batch_size is None:
        return map_nodes(fn, trees, path)
    return map_rebatched(fn, trees, path, as_batch(batch_size), prune=False)


def _map_pytrees(fn: Callable[..., Any], values: Sequence[PyTree], with_path: bool, size: BatchSize | None) -> PyTree:
    def apply(path: Path, first: Any, *rest: Any) -> Any:
        if isinstance(first, Tree):
            return map_trees(fn, first, rest, path if with_path else None, size)
        if isinstance(first, Tensor) and all([isinstance(other, Tensor) for other in rest]):
            return fn(path, first, *rest) if with_path else fn(first, *rest)
        if all([isinstance(leaf, Entry) for leaf in (first, *rest)]):  # a bare column or ragged rows
            trees = [FrozenTensorDict._make({"": leaf}, ()) for leaf in (first, *rest)]
            return map_nodes((lambda *xs: fn(path, *xs)) if with_path else fn, trees)[""]
        if leaves_of([first, *rest]):
            kinds = " and ".join([describe(leaf) for leaf in (first, *rest)])
            raise MismatchError(f"map cannot pair {kinds}. Give all arguments one structure.")
        refuse_hidden_tensors(first)
        return first

    if not leaves_of(values[0]):
        raise TypeError(f"map found no tree or tensor in {describe(values[0])}. Convert it with tdfunc.freeze.")
    return zip_structures(apply, values)


def map(fn: Callable[..., object], tree: V, *rest: object, batch_size: BatchSize | None = None) -> V:
    """Apply `fn` to each tensor of `tree`, along with the tensors that `rest` have under the same key.

    >>> t = tdfunc.freeze({"x": torch.ones(2, 3), "label": "a"}, [2])
    >>> tdfunc.map(lambda x, y: (x + y).sum(-1), t, t).to_dict()
    {'x': tensor([6., 6.]), 'label': 'a'}

    Args:
        fn: Takes one tensor from each tree. Constants and columns pass through from `tree` without it. It sees ragged
            rows in groups of one shape, each with a single batch dim.
        tree: A tree, or any other pytree.
        rest: More values with the same keys.
        batch_size: The batch size of the result, if `fn` changes it. A result that does not fit raises.

    Returns:
        The results of `fn`, with the type, key order and batch size of `tree`.
    """
    if isinstance(tree, Tree):
        return map_trees(fn, tree, rest, None, batch_size)
    return _map_pytrees(fn, (tree, *rest), False, batch_size)


def map_with_path(fn: Callable[..., object], tree: V, *rest: object, batch_size: BatchSize | None = None) -> V:
    """Apply `fn` to the path of each tensor and to the tensor itself.

    >>> t = tdfunc.freeze({"layer": {"weight": 1.0, "bias": 1.0}})
    >>> tdfunc.map_with_path(lambda path, x: x * 0 if path[-1] == "bias" else x, t).to_dict()
    {'layer': {'weight': tensor(1.), 'bias': tensor(0.)}}

    Args:
        fn: Takes a tuple of strings, and one tensor from each tree. A position in a sequence is a string too.
        tree: A tree, or any other pytree. Its constants and columns pass through.
        rest: More values with the same keys.
        batch_size: The batch size of the result, if `fn` changes it.

    Returns:
        The results of `fn`, with the type, key order and batch size of `tree`.
    """
    if isinstance(tree, Tree):
        return map_trees(fn, tree, rest, (), batch_size)
    return _map_pytrees(fn, (tree, *rest), True, batch_size)


# Splitting a tree by key, and putting it together again.


def partition(tree: T, predicate: Callable[[Path, Any], object]) -> tuple[T, T]:
    """The leaves for which `predicate(path, leaf)` is true, and the others. `combine` is the inverse.

    >>> t = tdfunc.freeze({"head": {"w": 1.0}, "body": {"w": 2.0}})
    >>> trained, fixed = tdfunc.partition(t, lambda path, leaf: path[0] == "head")
    >>> list(trained.keys()), list(fixed.keys())
    (['head'], ['body'])

    Args:
        tree: What to split.
        predicate: Takes a tuple of strings and the leaf there. `tdfunc.matching` makes one from patterns.

    Returns:
        Two trees of the same type and batch size, which share the leaves.
    """
    require_tree(tree, "partition")
    if isinstance(predicate, Matching):
        predicate.check([path for path, _ in walk(tree)])
    return divide(tree, lambda path, leaf: predicate(path, unwrap(leaf)))


def combine(*trees: T) -> T:
    """Merge trees that have no leaf in common, such as the two that `partition` gives.

    >>> tdfunc.combine(tdfunc.freeze({"net": {"w": 1}}), tdfunc.freeze({"net": {"b": 2}})).to_dict()
    {'net': {'w': tensor(1), 'b': tensor(2)}}

    Args:
        trees: Trees of one batch size.

    Returns:
        A tree of the first one's type, with the leaves of all.
    """
    check_trees(trees, "combine")
    return merge_disjoint(trees)
