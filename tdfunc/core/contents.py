"""What a user's Python object holds. Whatever must look inside one asks here.

`held_by` is the whole answer, and `search` follows it to any depth. `attributes_of` is the part of it that has names,
and `data_in` the part that a tree can take apart.
"""

import contextlib
import dataclasses
import functools
import gc
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc._torch import uncompiled
from tdfunc.core.node import Node
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.constant import Constant

#: Types whose values never change and hold nothing. Most long lists have only these, and are passed over at C speed.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size})


class Opaque:
    """The base of tdfunc's own bookkeeping, such as the traces of a jitted function. No search looks inside."""


#: What an object refers to without holding it. Most of these lead on to the whole program.
_NOT_HELD = (type, ModuleType, CodeType, FrameType, logging.Logger, Opaque)


def held_by(value: Any) -> list[Any]:
    """All that `value` holds directly: items, attributes, slots, a closure, what a partial or a method binds.

    A function does not hold its globals, and a tensor holds nothing.
    """
    if type(value) is FunctionType:
        if (inner := uncompiled(value)) is not value:
            return [inner]
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    if type(value) is functools.partial:
        return [value.func, value.args, value.keywords]
    if type(value) in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError):
            return [getattr(value.__repr__, "__self__", None)]
        return []
    if issubclass(type(value), weakref.ref):
        return [weakref.ref.__call__(value)]
    if issubclass(type(value), np.ndarray):
        return value.ravel().tolist() if value.dtype.hasobject else []
    return [] if issubclass(type(value), (Tensor, *_NOT_HELD)) else gc.get_referents(value)


def search(value: object, skip: Callable[[Any], bool], held: Callable[[Any], list[Any]] = held_by) -> Iterator[Any]:
    """`value` and all that it holds at any depth, each once. Atoms are left out, as is all below what to `skip`."""
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if type(item) not in ATOMS and id(item) not in seen and not skip(item):
            seen[id(item)] = item  # alive, so that its id stays its own
            yield item
            parts = held(item)
            if not ATOMS.issuperset(map(type, parts)):
                pending += parts


def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    """The `__slots__` of a class and its bases."""
    members = [vars(base) for base in reversed(kind.__mro__) if "__slots__" in vars(base)]
    return {name: slot for each in members for name, slot in each.items() if type(slot) is MemberDescriptorType}


def attributes_of(value: object) -> dict[str, Any]:
    """An object's own attributes, from its `__dict__` and its slots."""
    found = dict(getattr(value, "__dict__", {}))
    for name, slot in slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):  # an empty slot
            found[name] = slot.__get__(value)
    return found


def set_attributes(value: object, attributes: Mapping[str, Any]) -> None:
    """The inverse of `attributes_of`. It goes past any `__setattr__`."""
    slots = slots_of(type(value))
    for name, item in attributes.items():
        if name in slots:
            slots[name].__set__(value, item)
        else:
            vars(value)[name] = item


def hides_tensors(value: object) -> bool:
    """Whether an object holds a tensor, a tree or another library's array at any depth, outside `NonTensorData`."""
    if type(value) in ATOMS or torch.compiler.is_compiling():
        return False
    kinds = map(type, search(value, skip=lambda item: issubclass(type(item), Constant)))
    return any(issubclass(kind, (Tensor, Node)) or _is_foreign_array(kind) for kind in kinds)


def _is_foreign_array(kind: type) -> bool:
    """Whether this is the array of a library such as JAX or xarray."""
    return hasattr(kind, "__array__") and not issubclass(kind, (np.ndarray, np.generic))


def is_record(value: object) -> bool:
    """Whether `value` is a named tuple or an instance of a dataclass."""
    if isinstance(value, tuple):
        return hasattr(value, "_fields")
    return hasattr(type(value), "__dataclass_fields__")


def fields_of(source: Any) -> Mapping[Any, Any]:
    """The entries of a tree, a mapping, a named tuple or a dataclass."""
    if isinstance(source, Node):
        return source._data
    if isinstance(source, (dict, Mapping)):
        return source
    if not is_record(source):
        raise TypeError(f"a tree is made from a mapping, a dataclass or a named tuple, not a {type(source).__name__}.")
    names = source._fields if isinstance(source, tuple) else [field.name for field in dataclasses.fields(source)]  # type: ignore[attr-defined]
    return {name: getattr(source, name) for name in names}


def _is_data(value: object) -> bool:
    """Whether `value` has dims that a batch operation would act on."""
    return isinstance(value, (Tensor, Node, Coded)) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def data_in(value: object) -> list[Any]:
    """The tensors, numeric arrays, trees and columns in `value`, through tuples, lists, mappings and records."""
    found, pending, seen = [], [value], set()
    while pending:
        item = pending.pop()
        if type(item) is dict and set(map(type, item.values())) <= ATOMS:  # most rows of a long list
            continue
        if _is_data(item):
            found.append(item)
        elif isinstance(item, (tuple, list, Mapping)) or is_record(item):
            if not torch.compiler.is_compiling():  # a list may contain itself
                if id(item) in seen:
                    continue
                seen.add(id(item))
            parts = item if isinstance(item, (tuple, list)) else list(fields_of(item).values())
            if not set(map(type, parts)) <= ATOMS:
                pending.extend(parts)
    return found


def holds_tensors(value: object) -> bool:
    """Whether `data_in` finds anything."""
    return len(data_in(value)) > 0
