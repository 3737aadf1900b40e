"""The node: its four fields, the unchecked builders, and the walks that every operation is written with."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import torch
from torch import Tensor

from tdfunc.errors import KeyMismatchError, MismatchError, blame
from tdfunc.leaves.entry import Entry, LeafFn, Rename, SplitFn, unwrap
from tdfunc.leaves.ragged import jagged_to_ragged
from tdfunc.typing import Names, Shape

N = TypeVar("N", bound="Node")


class Buffered:
    """Stands in for the dict of a node whose tensors lie in a few buffers. `core/packed.py` has the one such class."""

    @property
    def parts(self) -> dict[str, Any]:
        """The buffers, and the entries that fit in none. All have the node's batch dims, so any operation applies."""
        raise NotImplementedError

    def with_parts(self, parts: dict[str, Any], batch: Shape, names: Names | None, device: torch.device | None) -> Self:
        """The same layout over other buffers."""
        raise NotImplementedError


class Node(Entry):
    """A mapping from keys to entries, whose shapes all start with `_batch`.

    Nothing here validates. Whatever comes from a user passes through `tdfunc.core.construct` first.
    """

    #: A dict, or a `Buffered` that reads like one.
    _data: Any
    _batch: Shape
    #: One name or `None` for each batch dim; `None` as a whole if no dim is named.
    _names: Names | None
    #: The device that the user asked for, to which new entries move.
    _device: torch.device | None
    _frozen = True
    #: If set, it is shown each entry that a user reads by key. A tree that is mapped for writing checks its files so.
    _on_read: Callable[[Any], None] | None = None
    #: The attributes of an instance that pickles leave out, beyond the four fields.
    _transient: ClassVar[tuple[str, ...]] = ()
    #: The keys of a record that are constants whatever happens.
    _static: ClassVar[frozenset[str]] = frozenset()
    #: On a plain tree type, the classes of the tuples and lists inside it. See `SequenceNode`.
    _sequence_types: ClassVar[dict[str, type["Node"]]]

    @classmethod
    def _make(cls, data: Any, batch: Shape, names: Names | None = None, device: torch.device | None = None) -> Self:
        node = object.__new__(cls)
        node._data, node._batch, node._names, node._device = data, batch, names, device
        return node

    def _like(self, data: Any, batch: Shape, names: Names | None) -> Self:
        """A node of the same type and device. `_make` is written out here, since every operation calls this."""
        node = object.__new__(type(self))
        node._data = data
        node._batch = batch
        node._names = names
        node._device = self._device
        return node

    def _repacked(self, parts: dict[str, Any], batch: Shape, names: Names | None) -> Self:
        """`_like` for a packed node, given new buffers."""
        return self._like(self._data.with_parts(parts, batch, names, self._device), batch, names)

    def _plain(self) -> type["Node"]:
        """The type that a nested mapping takes inside this node."""
        raise NotImplementedError

    def _recast(self, plain: type["Node"]) -> "Node":
        """A copy of the nesting, for use inside a tree of type `plain`. The leaves are shared."""
        data = self._data.copy()
        for key, value in data.items():
            if isinstance(value, Node):
                try:
                    value._check_led_by(self._batch)
                    data[key] = value._recast(plain)
                except Exception as error:
                    blame(error, key)
                    raise
        return plain._make(data, self._batch, self._names, self._device)

    def _accept(self, key: str, value: Any) -> Any:
        """Check or convert a user's value before `admit` does. Typed records and sequences override this."""
        return value

    def _declared_keys(self) -> list[str] | None:
        """The fields of a typed record, or `None` for a tree with free keys."""
        return None

    def _lead_shape(self) -> Shape:
        return self._batch

    def _tensors(self) -> list[Tensor]:
        return [x for entry in self._data.values() for x in (entry._tensors() if isinstance(entry, Entry) else [entry])]

    def _sorted_keys(self) -> list[str]:
        """The keys in an order that does not depend on insertion: alphabetical, or by position in a sequence."""
        return sorted(self._data.keys())

    def _container(self, values: Mapping[str, Any]) -> Any:
        """A value for each key, in the Python container that this node stands for: a dict, a tuple or a list."""
        return values

    def _check_unlocked(self) -> None:
        """Raise unless this node's keys may be changed in place."""
        raise self._frozen_error()

    def _frozen_error(self) -> TypeError:
        return TypeError(
            f"this {type(self).__name__} is frozen. Use tree.set(key, value) or tree.at[index].set(value), which "
            "return a new tree, or tree.thaw() for a mutable one."
        )

    def _check_led_by(self, lead: Shape) -> None:
        """A mutable child does not know its parents, so its batch size may have changed without theirs."""
        if self._batch[: len(lead)] != lead:
            raise MismatchError(
                f"this child's batch size was changed to {list(self._batch)}, which does not start with its "
                f"parent's {list(lead)}. Change the parent's batch size instead."
            )

    def _led_by(self, old: Shape, new: Shape, rename: Rename) -> tuple[Shape, Names | None]:
        """This node's batch size and names, once the leading dims `old` have become `new`."""
        self._check_led_by(old)
        n = len(old)
        names = self._names
        if names and rename is not None:
            names = names_or_none(rename(names[:n]) + names[n:])
        return new + self._batch[n:], names

    def _move(self, fn: LeafFn, old: Shape, new: Shape, rename: Rename = None) -> Self:
        batch, names = (new, None) if self._batch == old and not self._names else self._led_by(old, new, rename)
        packed = type(self._data) is not dict and isinstance(self._data, Buffered)
        data = {}
        for key, value in (self._data.parts if packed else self._data).items():
            try:
                if type(value) is Tensor:
                    data[key] = fn(value)
                    continue
                if not isinstance(value, Entry):
                    value = jagged_to_ragged(value, self._batch)
                value = value._move(fn, old, new, rename) if isinstance(value, Entry) else fn(value)
                if value is not None:
                    data[key] = value
            except Exception as error:
                if packed:  # try again on the leaves, as `_map` does
                    return self._copy()._move(fn, old, new, rename)
                blame(error, key)
                raise
        return self._repacked(data, batch, names) if packed else self._like(data, batch, names)

    def _split(self, fn: SplitFn, old: Shape, news: Sequence[Shape], rename: Rename = None) -> list[Self]:
        extra, names = self._led_by(old, (), rename)
        packed = type(self._data) is not dict and isinstance(self._data, Buffered)
        datas: list[dict[str, Any]] = [{} for _ in news]
        for key, value in (self._data.parts if packed else self._data).items():
            if type(value) is not Tensor:
                value = jagged_to_ragged(value, self._batch)
            pieces = value._split(fn, old, news, rename) if isinstance(value, Entry) else fn(value)
            for data, piece in zip(datas, pieces, strict=True):
                if piece is not None:
                    data[key] = piece
        build = self._repacked if packed else self._like
        return [build(data, new + extra, names) for data, new in zip(datas, news, strict=True)]

    def _map(self, fn: LeafFn) -> Self:
        packed = type(self._data) is not dict and isinstance(self._data, Buffered)
        data = {}
        for key, value in (self._data.parts if packed else self._data).items():
            try:
                data[key] = value._map(fn) if isinstance(value, Entry) else fn(value)
            except Exception as error:
                if packed:  # try again on the leaves: that may work, and otherwise the error names a key
                    return self._copy()._map(fn)
                blame(error, key)
                raise
        return (self._repacked if packed else self._like)(data, self._batch, self._names)

    def _copy(self) -> Self:
        """A copy of the nesting, unpacked. The leaves are shared."""
        data = {key: value._copy() if isinstance(value, Node) else value for key, value in self._data.items()}
        return self._like(data, self._batch, self._names)

    def _dim(self, dim: int | str, extra: int = 0) -> int:
        """The position of a batch dim, given from either end or by name. `extra` counts dims about to be added."""
        if isinstance(dim, str):
            if not self._names or dim not in self._names:
                raise ValueError(f"no batch dim is named {dim!r}; the names are {list(self._names or ())}.")
            return self._names.index(dim)
        n = len(self._batch) + extra
        if not -n <= dim < n:
            raise IndexError(
                f"dim {dim} is out of range for the batch size {list(self._batch)}. Dims count batch dims only; "
                "for feature dims, use tdfunc.map."
            )
        return dim + n if dim < 0 else dim


def names_or_none(names: Sequence[str | None]) -> Names | None:
    """Names as a node stores them."""
    return tuple(names) if any(name is not None for name in names) else None


def unequal_keys(first: Any, other: Any, position: int, remedy: str = "") -> KeyMismatchError:
    """The error for the entries of tree `position`, whose keys differ from those of tree 0."""
    sides = [(first, other, "lacks"), (other, first, "also has")]
    found = [f"{verb} {keys[:10]}" for a, b, verb in sides if (keys := [key for key in a if key not in b])]
    return KeyMismatchError(
        f"keys differ: compared with tree 0, tree {position} {' and '.join(found)}. "
        f"Use select or exclude to make them equal{remedy}."
    )


# Sequences: children that a user gave as a tuple or a list. A sequence is an ordinary node with the keys "0", "1" and
# so on, so every walk covers it. Its class records whether it was a tuple or a list, and reading it by key gives one
# again. A dict with integer keys, as a file with an optimizer's state holds it, is a third kind.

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


def are_positions(keys: Collection[object]) -> bool:
    """Whether a dict with these keys can be a sequence, as the `"state"` of one of torch's optimizers can."""
    return len(keys) > 0 and all([type(key) is int and 0 <= key < 10**8 for key in keys])
