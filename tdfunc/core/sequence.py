"""Sequences: children that a user gave as a tuple or a list.

A sequence is an ordinary node with the keys "0", "1" and so on, so every walk covers it. Its class records whether it
was a tuple or a list, and reading it by key gives one again. A dict with integer keys, as a file with an optimizer's
state holds it, is a third kind.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias

from tdfunc.core.node import Node
from tdfunc.leaves.entry import unwrap

SequenceKind: TypeAlias = type[tuple[Any, ...]] | type[list[Any]] | type[dict[int, Any]]
#: By the names under which they are stored.
SEQUENCE_KINDS: dict[str, SequenceKind] = {"tuple": tuple, "list": list, "dict": dict}


class SequenceNode(Node):
    """Mixed into each plain tree type by `add_sequence_types`."""

    _kind: ClassVar[SequenceKind]

    def _accept(self, key: str, value: Any) -> Any:
        if not (key.isdecimal() and str(int(key)) == key):
            raise KeyError(f'the keys of a {self._kind.__name__} are "0", "1" and so on, not {key!r}. Use a dict.')
        return value

    def _recast(self, plain: type[Node]) -> Node:
        return as_sequence(super()._recast(plain), self._kind)

    def _sorted_keys(self) -> list[str]:
        return [str(position) for position in sorted([int(key) for key in self._data.keys()])]

    def _container(self, values: Mapping[str, Any]) -> Any:
        """Items that `exclude` or `partition` removed read as `None`, so that later ones keep their positions."""
        if self._kind is dict:
            return {int(key): value for key, value in values.items()}
        length = max([-1] + [int(key) for key in values]) + 1
        items = [values.get(str(position)) for position in range(length)]
        return tuple(items) if self._kind is tuple else items

    def _unwrapped(self) -> Any:
        return self._container({key: unwrap(entry) for key, entry in self._data.items()})


def add_sequence_types(plain: type[Node]) -> None:
    """Define the classes that tuples and lists have inside trees of the type `plain`."""
    plain._sequence_types = {
        name: type(
            f"{plain.__name__}{name.title()}", (SequenceNode, plain), {"_kind": kind, "__module__": plain.__module__}
        )
        for name, kind in SEQUENCE_KINDS.items()
    }


def sequence_kind(entry: object) -> SequenceKind | None:
    """`tuple`, `list` or `dict` if an entry is a sequence, or else `None`."""
    return entry._kind if isinstance(entry, SequenceNode) else None


def as_sequence(node: Node, kind: SequenceKind) -> Node:
    """A node whose keys are "0", "1" and so on, as a sequence with the same entries. Nothing is checked or copied."""
    cls = node._plain()._sequence_types[kind.__name__]
    return cls._make(node._data, node._batch, node._names, node._device)


def by_position(items: tuple[Any, ...] | list[Any]) -> dict[str, Any]:
    """The items of a tuple or list, under the keys that they have in a sequence."""
    return {str(position): item for position, item in enumerate(items)}
