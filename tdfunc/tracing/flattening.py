"""Taking a pytree apart into the tensors that are traced and a static rest, and putting it together again."""

import operator
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.contents import ATOMS, attributes_of, set_attributes
from tdfunc.core.node import Node
from tdfunc.core.packed import packed_as, parts_of, rebuilder_of, signature_and_parts
from tdfunc.core.traverse import batch_of, entries_of, with_entries
from tdfunc.keys import Path
from tdfunc.leaves.coded import Coded, Table
from tdfunc.leaves.column import Column, TypedColumn
from tdfunc.leaves.constant import Constant, same_value
from tdfunc.tracing import refusals
from tdfunc.tree.pytrees import Container, PyTree, describe, open_container

#: Makes a value from its tensors, in order, and the tables of the arguments' columns.
Rebuild: TypeAlias = Callable[[Iterator[Tensor], Sequence[Table]], Any]
#: What a graph takes for granted about a tensor, apart from its strides.
form_of = operator.attrgetter("shape", "dtype", "device", "layout", "requires_grad")
#: How deep into objects that define `==` a key looks.
_DEEPEST_KEY = 8


class _Identity:
    """Compares a value by identity, and keeps it alive so that its id stays its own."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def static_key(value: Any, depth: int = 0) -> object:
    """A key that is equal only for Python values that are interchangeable, as 1 and 1.0, or 0.0 and -0.0, are not."""
    kind = type(value)
    if kind is float or kind is complex:
        return kind, repr(value)
    if kind in ATOMS:
        return kind, value
    if depth > _DEEPEST_KEY or isinstance(value, (Tensor, Node)):
        return _Identity(value)
    if kind in (list, set, frozenset, dict) or isinstance(value, tuple):
        return kind, *[static_key(item, depth + 1) for item in (value.items() if kind is dict else value)]
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        return kind, value.dtype, value.shape, value.tobytes()
    if kind.__eq__ is object.__eq__ or not isinstance(value, Hashable):
        return _Identity(value)
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:  # a path, a date, a fraction, a bound method
        return kind, value
    return kind, value, static_key(attributes_of(value), depth + 1)  # its `==` may overlook some


def is_open_dataclass(value: object) -> bool:
    """Whether `value` is a dataclass that is no pytree to other transforms. Its tensors are traced all the same."""
    is_dataclass = hasattr(type(value), "__dataclass_fields__") and not isinstance(value, (torch.nn.Module, Node))
    return is_dataclass and open_container(value) is None


def _open(value: Any) -> Container | None:
    if not is_open_dataclass(value):
        return open_container(value)
    kind, attributes = type(value), attributes_of(value)
    names = list(attributes)

    def rebuild(items: list[Any]) -> object:
        instance = object.__new__(kind)
        set_attributes(instance, dict(zip(names, items, strict=True)))
        return instance

    return Container(names, list(attributes.values()), rebuild)


class SealedTable(Table):
    """Stands for the table of an argument's column in a trace, where the values may be moved but not read."""

    def __init__(self) -> None:
        super().__init__()
        self.users = None
        #: Its `table` is the real one of the last call in this thread, if the graph has callbacks or checks.
        self.last_call = threading.local()

    def _refuse(self, *args: object) -> NoReturn:
        raise refusals.refusal(
            "the values of a column are read or merged with another's, but there they can only be moved and returned",
            "Do that outside jit, or turn the values into a tensor first.",
        )

    get = add = __len__ = _refuse  # type: ignore[assignment]


class Flat:
    """A pytree, taken apart.

    Attributes:
        value: The pytree.
        key: All that is static apart from the `form_of` each tensor, in a form to hash.
        tensors: The tensors, among them the buffers of packed trees and the codes of columns.
        tables: The distinct tables of the columns.
        objects: The static values that are more than plain values, and so may change inside.
    """

    __slots__ = ("key", "objects", "tables", "tensors", "value")

    def __init__(self, value: PyTree) -> None:
        self.value = value
        self.key: list[object] = []
        self.tensors: list[Tensor] = []
        self.tables: list[Table] = []
        self.objects: list[object] = []
        self._add((value,))

    def _add(self, values: Any) -> None:
        """Take each of `values` apart. This runs on every call of a jitted function, so the common cases come first."""
        key, tensors = self.key, self.tensors
        for value in values:
            kind = type(value)
            if kind is Tensor or kind is torch.nn.Parameter:
                tensors.append(value)
                key.append(self._with_attributes(value) if value.__dict__ else kind)
            elif kind is tuple or kind is list:
                key.append((kind, len(value)))
                self._add(value)
            elif isinstance(value, Node):
                signature, parts = signature_and_parts(value)
                key.append(signature)
                self._add(parts.values())
            else:
                self._add_other(value)

    def _with_attributes(self, x: Tensor) -> object:
        """The key of a tensor that carries Python values, as a parameter with a learning rate of its own does."""
        self.objects += [value for value in vars(x).values() if type(value) not in ATOMS]
        return type(x), static_key(vars(x))

    def _add_other(self, value: Any) -> None:
        if type(value) in ATOMS:
            self.key.append(static_key(value))
        elif isinstance(value, Tensor):
            self.key.append(type(value))
            self.tensors.append(value)
        elif isinstance(value, TypedColumn):  # its codes are its values, and its table is only their type
            self.key.append(value._table)
            self._add([value._codes])
        elif isinstance(value, Column):
            if not any(table is value._table for table in self.tables):
                self.tables.append(value._table)
            self.key.append((Column, [id(table) for table in self.tables].index(id(value._table))))
            self._add([value._codes])
        elif isinstance(value, Coded):
            self.key.append(type(value))
        elif not isinstance(value, Constant) and (container := _open(value)) is not None:
            self.key.append((type(value), static_key(list(container.keys)), static_key(container.metadata)))
            if container.metadata is not None:
                self.objects.append(container.metadata)
            self._add(container.items)
        else:
            inner = value.data if isinstance(value, Constant) else value
            self.key.append((type(value), static_key(inner)))
            self.objects.append(inner)

    def with_tensors(self, tensors: Sequence[Tensor]) -> PyTree:
        """The pytree around other tensors. Raises `CannotTrace` for ragged rows."""
        return rebuilder(self.value, ())(iter(tensors), ())


def rebuilder(value: PyTree, tables: Sequence[Table], copy: Callable[[Any], Any] = lambda value: value) -> Rebuild:
    """The inverse of `Flat(value)`, which is quick to call and keeps none of the tensors.

    A column whose table is among `tables` gets the one that is given in that position. Static values outside
    trees go through `copy`.
    """
    if isinstance(value, Tensor):
        return lambda tensors, _: next(tensors)
    if isinstance(value, Node):
        return _tree_rebuilder(value, tables)
    if isinstance(value, Column):
        own = value._table
        at = next((i for i, table in enumerate(tables) if table is own), None)
        return lambda tensors, given: Column._of(next(tensors), own if at is None else given[at])
    if isinstance(value, Coded):
        raise refusals.CannotTrace("it takes or returns ragged rows, whose shapes are data. Pad them first")
    if isinstance(value, Constant) or (container := _open(value)) is None:
        return lambda tensors, _: copy(value)
    parts, rebuild = [rebuilder(item, tables, copy) for item in container.items], container.rebuild
    return lambda tensors, given: rebuild([part(tensors, given) for part in parts])


def _tree_rebuilder(tree: Node, tables: Sequence[Table]) -> Rebuild:
    build = rebuilder_of(tree)
    parts = [(key, None if isinstance(x, Tensor) else rebuilder(x, tables)) for key, x in parts_of(tree).items()]

    def rebuild(tensors: Iterator[Tensor], given: Sequence[Table]) -> Node:
        entries = {}
        for key, part in parts:  # quicker than a comprehension
            entries[key] = next(tensors) if part is None else part(tensors, given)
        return build(entries)

    return rebuild


# The same by path, for values that must keep their form: the carry of a loop, and the results of two branches.


def _level(value: Any) -> Container | None:
    """One level of a pytree or of a tree in it. A packed tree shows its leaves, and is rebuilt unpacked."""
    if not isinstance(value, Node):
        return _open(value)
    keys, items = list(entries_of(value)), list(entries_of(value).values())
    return Container(keys, items, lambda items: with_entries(value, dict(zip(keys, items, strict=True))))


def leaves_by_path(value: PyTree, path: Path = ()) -> dict[Path, Any]:
    """The leaves of `value`, Python values included. Tensors are in the order of `Flat(unpacked(value))`."""
    if (level := _level(value)) is None:
        return {path: value}
    pairs = zip(level.keys, level.items, strict=True)
    return {place: leaf for key, item in pairs for place, leaf in leaves_by_path(item, (*path, key)).items()}


def with_leaves(value: PyTree, changes: Mapping[Path, Any], *, repack: bool, path: Path = ()) -> PyTree:
    """`value` with other leaves at some paths. Its packed trees come unpacked, unless `repack` is set."""
    if (level := _level(value)) is None:
        return changes.get(path, value)
    pairs = zip(level.keys, level.items, strict=True)
    new = level.rebuild([with_leaves(item, changes, repack=repack, path=(*path, key)) for key, item in pairs])
    return packed_as(value, new) if repack and isinstance(value, Node) else new


def unsealed(value: PyTree) -> PyTree:
    """While a graph runs, `value` with the real tables of the call in its columns."""
    columns = {path: leaf for path, leaf in leaves_by_path(value).items() if isinstance(leaf, Column)}
    changes = {
        path: Column._of(column._codes, getattr(column._table.last_call, "table", column._table))
        for path, column in columns.items()
        if isinstance(column._table, SealedTable)
    }
    return with_leaves(value, changes, repack=True) if changes else value


def unpacked(value: PyTree) -> PyTree:
    """`value` with a tensor for each leaf of its packed trees."""
    return with_leaves(value, {}, repack=False)


class Difference(NamedTuple):
    """Where two pytrees differ in more than their tensors' values, and what each has there, in words."""

    path: Path
    ours: str
    theirs: str


def first_difference(
    ours: PyTree, theirs: PyTree, *, values: bool = True, order: bool = True, path: Path = ()
) -> Difference | None:
    """Compare structures, batch sizes, shapes, dtypes and devices. Packing does not count.

    Args:
        ours: One pytree.
        theirs: The other.
        values: Whether Python values must be equal too, and columns have one table, as in a graph.
        order: Whether the keys of dicts must be in one order. Those of trees never need to be.
        path: Where the two lie.
    """
    words = _form_in_words(ours, values), _form_in_words(theirs, values)
    if words[0] != words[1]:
        return Difference(path, *words)
    a, b = _level(ours), _level(theirs)
    if a is None or b is None:
        return None if not values or _hold_the_same(ours, theirs) else Difference(path, words[0], "another one")
    sides = dict(zip(a.keys, a.items, strict=True)), dict(zip(b.keys, b.items, strict=True))
    for key in sides[0] | sides[1]:
        if key not in sides[0] or key not in sides[1]:
            return Difference((*path, key), *[_form_in_words(x[key], values) if key in x else "nothing" for x in sides])
        if found := first_difference(sides[0][key], sides[1][key], values=values, order=order, path=(*path, key)):
            return found
    if order and not isinstance(ours, Node) and list(a.keys) != list(b.keys):
        return Difference(path, f"its keys in the order {list(a.keys)}", f"the order {list(b.keys)}")
    if not same_value(a.metadata, b.metadata):
        return Difference(path, f"the static parts {a.metadata!r}", repr(b.metadata))
    return None


def _form_in_words(value: Any, with_values: bool) -> str:
    if isinstance(value, Node):
        return f"a tree with the batch size {list(batch_of(value))}"
    if isinstance(value, Tensor):
        return describe(value) + ("" if value.is_cpu else f" on {value.device}")
    if isinstance(value, (Constant, Column)) and not with_values:
        return "Python values"
    if isinstance(value, Constant):
        return describe(value.data)
    return "None" if value is None else "a sequence" if type(value) in (tuple, list) else f"a {type(value).__name__}"


def _hold_the_same(a: Any, b: Any) -> bool:
    if isinstance(a, Column):
        return isinstance(b, Column) and a._table == b._table and a.shape == b.shape
    return isinstance(a, Tensor) or (a == b if isinstance(a, Constant) else same_value(a, b))
