"""Values that must keep their form: the carry of a compiled loop, and the results of two branches."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.core.packed import packed_as
from tdfunc.core.traverse import batch_of, replace_leaves, walk
from tdfunc.errors import MismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.base import Entry
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant, same_value
from tdfunc.transforms.jit.errors import CannotLoop
from tdfunc.transforms.stacking import NUMBERS, number_like
from tdfunc.transforms.structure import PyTree, describe, refuse_hidden_tensors, zip_structures

_MISSED = (
    " A parameter had no gradient, which the optimizer records in its state. "
    'Freeze it with optim.groups({..., "frozen": None}, label).'
)


class Leaves:
    """A pytree's leaves by path, those inside its trees included."""

    def __init__(self, value: PyTree) -> None:
        self.value = value
        self.by_path: dict[Path, Any] = {}
        #: How each tree and child is described in an error. Values of one form have equal texts.
        self._trees: dict[Path, str] = {}
        zip_structures(self._collect, [value])

    def _collect(self, path: Path, leaf: Any) -> None:
        refuse_hidden_tensors(leaf)
        for place, entry in (
            [(path, leaf), *walk(leaf, path, branches=True)] if isinstance(leaf, Node) else [(path, leaf)]
        ):
            if isinstance(entry, Node):
                self._trees[place] = f"a tree with the batch size {list(batch_of(entry))}"
            else:
                self.by_path[place] = entry

    def rebuild(self, changes: dict[Path, Any], repack: bool = True) -> PyTree:
        """The pytree with some other leaves."""
        leaves = self.by_path | changes

        def fill(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Node):
                return leaves[path]
            tree = replace_leaves(leaf, leaves, path)
            return packed_as(leaf, tree) if repack else tree

        return zip_structures(fill, [self.value])

    def _traced(self) -> Iterator[tuple[Path, Tensor | Column]]:
        for path, leaf in self.by_path.items():
            if isinstance(leaf, (Tensor, Column)):
                yield path, leaf
            elif isinstance(leaf, Entry) and not isinstance(leaf, Constant):
                raise CannotLoop("it carries ragged rows. Pad them first")

    def tensors(self, order: "Leaves | None" = None) -> list[Tensor]:
        """The tensors and the codes of columns, in the order in which `order` has them."""
        leaves = [self.by_path[path] for path, _ in (order or self)._traced()]
        return [leaf if isinstance(leaf, Tensor) else leaf._codes for leaf in leaves]

    def with_tensors(self, tensors: Sequence[Tensor], repack: bool = True) -> PyTree:
        """The inverse of `tensors`."""
        pairs = zip(self._traced(), tensors, strict=True)
        return self.rebuild({path: x if isinstance(old, Tensor) else old._with(x) for (path, old), x in pairs}, repack)

    def numbers_as_tensors(self, other: "Leaves") -> dict[Path, Tensor]:
        """A tensor for each Python number here whose place in `other` has a tensor or another number."""
        changes = {}
        for path, leaf in self.by_path.items():
            theirs = other.by_path.get(path)
            if isinstance(leaf, NUMBERS) and isinstance(theirs, (Tensor, *NUMBERS)) and not same_value(leaf, theirs):
                changes[path] = number_like(leaf, torch.as_tensor(theirs))
        return changes

    def check_same_form(self, other: "Leaves", sides: tuple[str, str], *, same_values: bool) -> None:
        """Raise unless both have one structure, and tensors of one shape, dtype and device.

        Args:
            other: The other value.
            sides: What to call the two in an error.
            same_values: Whether constants must be equal too, and columns have one table, as in a graph.
        """
        ours, theirs = self._trees | self.by_path, other._trees | other.by_path
        for path in {**ours, **theirs}:
            a, b = [
                _form(side[path], path in trees, same_values) if path in side else "nothing"
                for side, trees in [(ours, self._trees), (theirs, other._trees)]
            ]
            if a != b or (same_values and not _hold_the_same(ours[path], theirs[path])):
                raise MismatchError(
                    f"{f'at {show(path)}: ' if path else ''}{sides[0]} has {a}, but {sides[1]} has "
                    f"{'another one' if a == b else b}. Give both the same structure, shapes and dtypes, and keep "
                    "what differs in tensors." + _MISSED * ("missed" in path)
                )
        zip_structures(lambda *_: None, [self.value, other.value])


def _form(leaf: Any, is_tree: bool, with_value: bool) -> str:
    if is_tree:
        return leaf
    if isinstance(leaf, Tensor):
        return describe(leaf) + ("" if leaf.is_cpu else f" on {leaf.device}")
    if isinstance(leaf, (Constant, Column)) and not with_value:
        return "Python values"
    return describe(leaf.data if isinstance(leaf, Constant) else leaf)


def _hold_the_same(a: Any, b: Any) -> bool:
    if isinstance(a, Column):
        return a._table is b._table and a.shape == b.shape
    return isinstance(a, Tensor) or (a == b if isinstance(a, Constant) else same_value(a, b))
