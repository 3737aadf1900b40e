"""Per-leaf functions."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tdfunc.core.batch import as_batch
from tdfunc.core.construct import require_tree
from tdfunc.core.pairwise import map_nodes, map_rebatched
from tdfunc.keys import Path
from tdfunc.tree.arithmetic import as_operand
from tdfunc.tree.base import Tree

T = TypeVar("T", bound=Tree)


def map_trees(
    fn: Callable[..., Any], tree: T, rest: Sequence[Any], path: Path | None, batch_size: Any, prune: bool = False
) -> T:
    """What `map`, `map_with_path` and the facade's `apply` share."""
    require_tree(tree, "map")
    trees = [tree]
    for other in rest:
        trees.append(as_operand(tree, other))
        require_tree(trees[-1], "map")
    if batch_size is None:
        return map_nodes(fn, trees, path, prune)
    return map_rebatched(fn, trees, path, as_batch(batch_size), prune)


def map(fn: Callable[..., Any], tree: T, *rest: Any, batch_size: Sequence[int] | int | None = None) -> T:
    """Apply `fn` to each tensor of `tree`, along with the tensors that `rest` have under the same key.

    >>> t = tdfunc.freeze({"x": torch.ones(2, 3), "label": "a"}, [2])
    >>> tdfunc.map(lambda x, y: (x + y).sum(-1), t, t).to_dict()
    {'x': tensor([6., 6.]), 'label': 'a'}

    Args:
        fn: Takes one tensor from each tree. Constants and columns pass through from `tree` without it. It sees ragged
            rows in groups of one shape, each with a single batch dim.
        tree: Gives the result its type, key order and batch size.
        rest: Trees with the same keys.
        batch_size: The batch size of the result, if `fn` changes it. A result that does not fit raises.
    """
    return map_trees(fn, tree, rest, None, batch_size)


def map_with_path(fn: Callable[..., Any], tree: T, *rest: Any, batch_size: Sequence[int] | int | None = None) -> T:
    """As `map`, with each leaf's path, a tuple of strings, as the first argument of `fn`."""
    return map_trees(fn, tree, rest, (), batch_size)
