"""Every private name of torch and optree that tdfunc uses. `tests/test_private.py` has a test for each."""

from typing import Any

import optree.registry
import torch
import torch.utils._pytree as torch_pytree
from torch import Tensor
from torch._C import _functorch
from torch._functorch import vmap as _vmap
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = [
    "OPTREE_GLOBAL_NAMESPACE",
    "add_batch_dim",
    "default_collate_fn_map",
    "is_vmapped",
    "load_vmap_rules",
    "remove_batch_dim",
    "torch_pytree",
    "transform_level",
    "vmap_level",
]

OPTREE_GLOBAL_NAMESPACE: Any = vars(optree.registry)["__GLOBAL_NAMESPACE"]

# What `torch.vmap` is made of. Its Python pytree handling costs more than a small ensemble's kernels.
vmap_level = _vmap.vmap_increment_nesting
add_batch_dim = _vmap._add_batch_dim
remove_batch_dim = _vmap._remove_batch_dim
load_vmap_rules = _vmap.lazy_load_decompositions


def transform_level() -> int | None:
    """How deep inside `torch.func` transforms this code runs, or `None` outside them."""
    return _functorch.maybe_current_level()


def is_vmapped(tensor: Tensor) -> bool:
    """Whether `tensor` stands for many values at once, so that Python cannot read it."""
    if torch.compiler.is_compiling():
        return _functorch.is_batchedtensor(tensor)
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return _functorch.is_batchedtensor(tensor)


def is_mapped_at(tensor: Tensor, level: int) -> bool:
    """Whether `tensor` varies along the dim of the vmap at `level`."""
    return _functorch._unwrap_batched(tensor, level)[1] is not None


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are views of one storage. Unlike comparing addresses, this works under transforms."""
    return not torch.compiler.is_compiling() and torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]
