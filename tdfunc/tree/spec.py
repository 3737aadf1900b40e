"""A hashable description of a tree."""

import dataclasses

import torch
from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.core.sequence import sequence_kind
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Leaf
from tdfunc.tree.display import leaf_kind


@dataclasses.dataclass(frozen=True)
class Spec:
    """What `tdfunc.spec` returns, for a tree or for one entry.

    Attributes:
        kind: `"tree"`, `"tuple"`, `"list"`, `"constant"`, `"column"`, `"ragged"`, or a dtype's name.
        shape: A tree's batch size or a leaf's shape, with -1 where rows differ.
        dtype: A tensor's dtype.
        device: A tensor's device.
        entries: A tree's keys, sorted, each with its spec.
    """

    kind: str
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    entries: tuple[tuple[str, "Spec"], ...] = ()


def spec(tree: Node | Tensor | Leaf) -> Spec:
    """The keys, batch sizes, shapes, dtypes and devices of a tree, as a value to hash and compare. No data is read.

    >>> a, b = tdfunc.freeze({"x": [1.0], "y": [2]}, [1]), tdfunc.freeze({"y": [5], "x": [7.0]}, [1])
    >>> tdfunc.spec(a) == tdfunc.spec(b), tdfunc.spec(a) == tdfunc.spec(a.double())
    (True, False)

    Args:
        tree: A tree, or one of its leaves.

    Returns:
        A `Spec`, in which the order of keys does not count.
    """
    if isinstance(tree, Node):
        kind, entries = sequence_kind(tree), tuple((key, spec(tree._data[key])) for key in tree._sorted_keys())
        return Spec("tree" if kind is None else kind.__name__, tree._batch, entries=entries)
    if isinstance(tree, Constant):
        return Spec("constant")
    if not hasattr(tree, "shape"):
        raise TypeError(f"spec describes a tree or a tensor, not a {type(tree).__name__}. Use tdfunc.freeze first.")
    shape = tuple(size if isinstance(size, int) else -1 for size in tree.shape)  # type: ignore[union-attr]
    return Spec(leaf_kind(tree), shape, getattr(tree, "dtype", None), getattr(tree, "device", None))
