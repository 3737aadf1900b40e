"""Immutable trees of tensors that share batch dims, with pure transforms and a mutable `TensorDict` on top."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

import optree.pytree as _optree_pytree

from tdfunc._legacy import install as _install_legacy_paths
from tdfunc._public import publish as _publish
from tdfunc.core.padding import pad, pad_sequence
from tdfunc.debug.inspection import eval_shape
from tdfunc.errors import BadKeyError as _BadKeyError  # noqa: F401
from tdfunc.errors import CheckError, KeyMismatchError, MismatchError, StoreError
from tdfunc.familiar import (
    LazyStackedTensorDict,
    default_is_leaf,
    from_any,
    from_dataclass,
    from_dict,
    from_module,
    from_namedtuple,
    fromkeys,
    is_leaf_nontensor,
    is_non_tensor,
    is_tensor_collection,
    make_tensordict,
    maybe_dense_stack,
    merge_tensordicts,
)
from tdfunc.keys import NestedKey, matching, unravel_key, unravel_key_list
from tdfunc.leaves.column import Column as NonTensorStack
from tdfunc.leaves.column import column
from tdfunc.leaves.column import restore_column as _restore_column  # noqa: F401
from tdfunc.leaves.constant import Constant as NonTensorData
from tdfunc.leaves.constant import MetaData, UnbatchedTensor
from tdfunc.leaves.flat_rows import ragged
from tdfunc.leaves.ragged import Ragged
from tdfunc.leaves.ragged import restore_ragged as _restore_ragged  # noqa: F401
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.records.fields import field
from tdfunc.records.tensorclass import TensorClass, is_tensorclass, tensorclass
from tdfunc.storage.formats import export, save, writer
from tdfunc.storage.formats.tensordict_stores import NotWritableError as _NotWritableError  # noqa: F401
from tdfunc.storage.mapped_tensor import MemoryMappedTensor
from tdfunc.storage.reader import verify_store
from tdfunc.storage.saving import update_store
from tdfunc.storage.writer import Writer
from tdfunc.stores import allocate, load, load_memmap, memmap
from tdfunc.transforms.batching import at, cat, lazy_stack, split, stack, unbind, where
from tdfunc.transforms.checkpoint import checkpoint
from tdfunc.transforms.control import cond, switch, while_loop
from tdfunc.transforms.custom_vjp import custom_vjp
from tdfunc.transforms.flat import pack, ravel, vdot
from tdfunc.transforms.grad import grad, value_and_grad
from tdfunc.transforms.jit import jit
from tdfunc.transforms.map import combine, map, map_with_path, partition
from tdfunc.transforms.scan import scan
from tdfunc.transforms.vmap import vmap
from tdfunc.tree.base import TensorDictBase, Tree
from tdfunc.tree.base import restore_tree as _restore_tree  # noqa: F401
from tdfunc.tree.diff import diff
from tdfunc.tree.frozen import FrozenTensorDict, freeze
from tdfunc.tree.reading import Spec, spec
from tdfunc.tree.registration import Context as _Context  # noqa: F401
from tdfunc.tree.registration import _Rows  # noqa: F401

__version__ = "0.1.0"

from_modules = TensorDict.from_modules

#: optree's API, bound to the namespace "tdfunc".
pytree = _optree_pytree.reexport(namespace="tdfunc", module="tdfunc.pytree")

__all__ = [
    "CheckError",
    "FrozenTensorDict",
    "KeyMismatchError",
    "LazyStackedTensorDict",
    "MemoryMappedTensor",
    "MetaData",
    "MismatchError",
    "NestedKey",
    "NonTensorData",
    "NonTensorStack",
    "Ragged",
    "Spec",
    "StoreError",
    "TensorClass",
    "TensorDict",
    "TensorDictBase",
    "Tree",
    "UnbatchedTensor",
    "Writer",
    "allocate",
    "at",
    "cat",
    "checkpoint",
    "column",
    "combine",
    "cond",
    "custom_vjp",
    "default_is_leaf",
    "diff",
    "eval_shape",
    "export",
    "field",
    "freeze",
    "from_any",
    "from_dataclass",
    "from_dict",
    "from_module",
    "from_modules",
    "from_namedtuple",
    "fromkeys",
    "grad",
    "is_leaf_nontensor",
    "is_non_tensor",
    "is_tensor_collection",
    "is_tensorclass",
    "jit",
    "lazy_stack",
    "load",
    "load_memmap",
    "make_tensordict",
    "map",
    "map_with_path",
    "matching",
    "maybe_dense_stack",
    "memmap",
    "merge_tensordicts",
    "pack",
    "pad",
    "pad_sequence",
    "partition",
    "pytree",
    "ragged",
    "ravel",
    "save",
    "scan",
    "spec",
    "split",
    "stack",
    "switch",
    "tensorclass",
    "unbind",
    "unravel_key",
    "unravel_key_list",
    "update_store",
    "value_and_grad",
    "vdot",
    "verify_store",
    "vmap",
    "where",
    "while_loop",
    "writer",
]

_publish(globals(), __all__)
# Pickles name these.
_publish(globals(), ["_BadKeyError", "_Context", "_NotWritableError", "_Rows"])
_publish(globals(), ["_restore_column", "_restore_ragged", "_restore_tree"])
_install_legacy_paths()

if _TYPE_CHECKING:
    from tdfunc import compat, debug, distributed, nn, optim, random, testing  # noqa: F401
else:

    def __getattr__(name: str) -> _Any:
        if name in ("compat", "debug", "distributed", "nn", "optim", "random", "testing"):
            return _importlib.import_module(f"tdfunc.{name}")
        raise AttributeError(f"module 'tdfunc' has no attribute {name!r}")
