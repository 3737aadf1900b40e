"""Looking inside a user's Python values, so that no tensor ends up unnoticed in a constant."""

import collections
import dataclasses
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from tdfunc._torch import torch_pytree
from tdfunc.core.node import Node
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.constant import Constant

#: Types that hold nothing. Most long lists have only these, and are then passed over at C speed.
_ATOMS = frozenset([str, bytes, int, float, bool, complex, type(None)])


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
        if type(item) is dict and set(map(type, item.values())) <= _ATOMS:  # most rows of a long list
            continue
        if _is_data(item):
            found.append(item)
        elif isinstance(item, (tuple, list, Mapping)) or is_record(item):
            if not torch.compiler.is_compiling():  # a list may contain itself
                if id(item) in seen:
                    continue
                seen.add(id(item))
            parts = item if isinstance(item, (tuple, list)) else list(fields_of(item).values())
            if not set(map(type, parts)) <= _ATOMS:
                pending.extend(parts)
    return found


def holds_tensors(value: object) -> bool:
    """Whether `data_in` finds anything."""
    return len(data_in(value)) > 0


def _parts(value: Any) -> list[Any]:
    """What a container or a class registered as a pytree node holds, or else nothing."""
    if isinstance(value, (tuple, list, set, frozenset, collections.deque)):
        return list(value)
    if isinstance(value, Mapping) or is_record(value):
        return list(fields_of(value).values())
    if optree.register_pytree_node.get(type(value), namespace="tdfunc") is not None:
        return optree.tree_flatten_one_level(value, namespace="tdfunc")[0]
    return [
        leaf for leaf in torch_pytree.tree_leaves(value, is_leaf=lambda part: part is not value) if leaf is not value
    ]


def _is_foreign_array(value: object) -> bool:
    """Whether `value` is an array of a library such as JAX or xarray."""
    return hasattr(type(value), "__array__") and not isinstance(value, (np.ndarray, np.generic))


def hides_tensors(value: object) -> bool:
    """Whether an object that no tree can take apart holds tensors: as a container, a pytree, or in its attributes."""
    if type(value) in _ATOMS or torch.compiler.is_compiling() or isinstance(value, (type, FunctionType, ModuleType)):
        return False
    if isinstance(value, torch.nn.Module):
        return next(value.parameters(), None) is not None or next(value.buffers(), None) is not None
    pending, seen = [value, *getattr(value, "__dict__", {}).values()], {}
    while pending:
        item = pending.pop()
        if isinstance(item, (Tensor, Node)) or _is_foreign_array(item):
            return True
        if type(item) not in _ATOMS and not isinstance(item, Constant) and id(item) not in seen:
            seen[id(item)] = item
            parts = _parts(item)
            if not set(map(type, parts)) <= _ATOMS:
                pending += parts
    return False
