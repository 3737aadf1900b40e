"""Immutable trees of tensors that share batch dims, with pure transforms and a mutable `TensorDict` on top."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

import optree.pytree as _optree_pytree

from tdfunc.core.column import Column as NonTensorStack
from tdfunc.core.column import column
from tdfunc.core.entry import Constant as NonTensorData
from tdfunc.core.frozen import FrozenTensorDict, freeze
from tdfunc.core.joins import cat, lazy_stack, split, stack, unbind, where
from tdfunc.core.keys import NestedKey, unravel_key
from tdfunc.core.padding import pad, pad_sequence
from tdfunc.core.spec import spec
from tdfunc.core.tree import TensorDictBase, Tree
from tdfunc.facade.stores import allocate, load
from tdfunc.facade.tensorclass import TensorClass, is_tensorclass, tensorclass
from tdfunc.facade.tensordict import TensorDict, from_module, is_tensor_collection
from tdfunc.storage.formats import save
from tdfunc.storage.tensor import MemoryMappedTensor
from tdfunc.transforms.autodiff import grad, value_and_grad
from tdfunc.transforms.flat import pack, ravel
from tdfunc.transforms.mapping import map, map_with_path
from tdfunc.transforms.partition import combine, partition
from tdfunc.transforms.scan import scan
from tdfunc.transforms.vmap import vmap

__version__ = "0.1.0"

from_modules = TensorDict.from_modules

#: optree's API, bound to the namespace "tdfunc".
pytree = _optree_pytree.reexport(namespace="tdfunc", module="tdfunc.pytree")

__all__ = [
    "FrozenTensorDict",
    "MemoryMappedTensor",
    "NestedKey",
    "NonTensorData",
    "NonTensorStack",
    "TensorClass",
    "TensorDict",
    "TensorDictBase",
    "Tree",
    "allocate",
    "cat",
    "column",
    "combine",
    "freeze",
    "from_module",
    "from_modules",
    "grad",
    "is_tensor_collection",
    "is_tensorclass",
    "lazy_stack",
    "load",
    "map",
    "map_with_path",
    "pack",
    "pad",
    "pad_sequence",
    "partition",
    "pytree",
    "ravel",
    "save",
    "scan",
    "spec",
    "split",
    "stack",
    "tensorclass",
    "unbind",
    "unravel_key",
    "value_and_grad",
    "vmap",
    "where",
]

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> _Any:
        if name in ("compat", "distributed", "nn", "optim", "testing"):
            return _importlib.import_module(f"tdfunc.{name}")
        raise AttributeError(f"module 'tdfunc' has no attribute {name!r}")
