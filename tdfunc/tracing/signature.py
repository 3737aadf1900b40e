"""Taking a function's arguments or results apart into tensors and a static rest, and putting them together again."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.core.packed import parts_of, rebuilder_of, signature_and_parts
from tdfunc.leaves.coded import Coded, Table
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.tracing import refusals
from tdfunc.tree.pytrees import Container, PyTree, open_container

#: Types whose values never change, and hold nothing that could.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, range})
#: Makes a value from its tensors, in order, and the tables of the arguments' columns.
Rebuild: TypeAlias = Callable[[Iterator[Tensor], Sequence[Table]], Any]


#: What is static about a tensor. Its strides are not, since programs take contiguous tensors.
form_of = operator.attrgetter("shape", "dtype", "device", "layout", "requires_grad")


class _Identity:
    """Compares a value that cannot be hashed by identity, and keeps it alive so that its id stays its own."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def static_key(value: Any) -> object:
    """A key that is equal only for Python values that are interchangeable, as 1 and 1.0, or 0.0 and -0.0, are not."""
    kind = type(value)
    if kind is float or kind is complex:
        return kind, repr(value)
    if kind in (tuple, list, set, frozenset):
        return kind, *map(static_key, value)
    if kind is dict:
        return kind, *map(static_key, value.items())
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        return kind, value.dtype, value.shape, value.tobytes()
    if kind in ATOMS or (isinstance(value, Hashable) and not isinstance(value, (Tensor, Node, tuple))):
        return kind, value
    return (kind, *map(static_key, value)) if isinstance(value, tuple) else _Identity(value)


def _open(value: Any) -> Container | None:
    """`open_container`, and dataclasses too, since the tensors in one that is passed or returned must be traced."""
    container = open_container(value)
    if container is not None or not hasattr(type(value), "__dataclass_fields__") or isinstance(value, torch.nn.Module):
        return container
    names = list(getattr(value, "__dict__", None) or [field.name for field in dataclasses.fields(value)])
    kind = type(value)

    def rebuild(items: list[Any]) -> object:
        instance = object.__new__(kind)
        for name, item in zip(names, items, strict=True):
            object.__setattr__(instance, name, item)
        return instance

    return Container(names, [getattr(value, name) for name in names], rebuild)


class SealedTable(Table):
    """Stands for the table of an argument's column in a trace, where the values may be moved but not read."""

    def __init__(self) -> None:
        super().__init__()
        self.users = None

    def _refuse(self, *args: object) -> NoReturn:
        raise refusals.refusal(
            "the values of a column are read or merged with another's, but there they can only be moved and returned",
            "Do that outside jit, or turn the values into a tensor first.",
        )

    get = add = __len__ = _refuse  # type: ignore[assignment]


class Signature:
    """What `add` found in some values.

    Attributes:
        key: All that is static apart from the `form_of` each tensor, in a form to hash.
        tensors: The tensors, among them the buffers of packed trees and the codes of columns.
        tables: The distinct tables of the columns.
        objects: The static values that are more than plain values, and so may change inside.
    """

    __slots__ = ("key", "objects", "tables", "tensors")

    def __init__(self) -> None:
        self.key: list[object] = []
        self.tensors: list[Tensor] = []
        self.tables: list[Table] = []
        self.objects: list[object] = []

    def add(self, values: Any) -> None:
        """Take each of `values` apart. This runs on every call, so the common cases come first."""
        key, tensors = self.key, self.tensors
        for value in values:
            kind = type(value)
            if kind is Tensor or kind is torch.nn.Parameter:
                tensors.append(value)
                key.append(Tensor)
            elif isinstance(value, Node):
                signature, parts = signature_and_parts(value)
                key.append(signature)
                self.add(parts.values())
            elif kind is tuple or kind is list:
                key.append((kind, len(value)))
                self.add(value)
            else:
                self._add_other(value)

    def _add_other(self, value: Any) -> None:
        if type(value) in ATOMS:
            self.key.append(static_key(value))
        elif isinstance(value, Tensor):
            self.key.append(type(value))
            self.tensors.append(value)
        elif isinstance(value, Column):
            if not any(table is value._table for table in self.tables):
                self.tables.append(value._table)
            self.key.append((Column, [id(table) for table in self.tables].index(id(value._table))))
            self.add([value._codes])
        elif isinstance(value, Coded):
            self.key.append(type(value))
        elif not isinstance(value, Constant) and (container := _open(value)) is not None:
            self.key.append((type(value), static_key(list(container.keys)), static_key(container.metadata)))
            self.add(container.items)
        else:
            inner = value.data if isinstance(value, Constant) else value
            self.key.append((type(value), static_key(inner)))
            self.objects.append(inner)


def rebuilder(value: PyTree, tables: Sequence[Table]) -> Rebuild:
    """The inverse of `Signature.add` for one value. It keeps none of the tensors.

    A column whose table is among `tables` gets the one that is given in that position.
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
        is_mutable = isinstance(value, (np.ndarray, set, bytearray))
        return lambda tensors, _: copy.copy(value) if is_mutable else value
    parts, rebuild = [rebuilder(item, tables) for item in container.items], container.rebuild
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
