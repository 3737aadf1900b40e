"""Checks that come before a write into tensors, so that a refused write changes nothing."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tdfunc._torch import view_base
from tdfunc.leaves.ragged import is_jagged
from tdfunc.storage.regions import check_current, region_of
from tdfunc.tracing.context import is_recording


def _is_view_of_a_leaf(tensor: Tensor) -> bool:
    base = None if torch.compiler.is_compiling() else view_base(tensor)
    return base is not None and base.is_leaf and base.requires_grad


def _stands_for_a_view(tensor: Tensor) -> bool:
    """Whether indexing had to copy these rows of a ragged leaf, where it gives views of the tensors beside them."""
    base = None if torch.compiler.is_compiling() else view_base(tensor)
    return getattr(tensor, "stands_for_a_view", False) or getattr(base, "stands_for_a_view", False)


def check_writable(target: Tensor) -> None:
    """Raise now if torch would refuse to write into `target`, or if the write would be lost or hit other rows."""
    check_current(target)
    if _stands_for_a_view(target):
        raise RuntimeError(
            "this slice of ragged rows is a copy, so the write would not reach its source. Write through the source, "
            "as in td[index] = value, or clone() the slice."
        )
    if target.requires_grad and torch.is_grad_enabled() and (target.is_leaf or _is_view_of_a_leaf(target)):
        raise RuntimeError("this leaf requires grad, so it cannot be written in place. Use torch.no_grad(), or .data.")
    if torch.compiler.is_compiling() or not isinstance(target, Tensor) or target.layout != torch.strided:
        return
    if 0 in target.stride() and any(n > 1 and not step for n, step in zip(target.shape, target.stride(), strict=True)):
        if target.numel():
            raise RuntimeError("this leaf was expanded, so its rows share memory. Call clone() on the tree first.")
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("this leaf was made in inference mode, and can be written only there. Clone it first.")


def memory_of(tensor: Any) -> int:
    """A number that is equal for tensors that share their storage or map one file, or 0 if that cannot be told."""
    if is_recording() or not isinstance(tensor, Tensor):
        return 0
    try:
        region = getattr(storage := tensor.untyped_storage(), "tdfunc_region", None)
        return region.place() if region else storage.data_ptr()
    except RuntimeError:  # wrappers, as under vmap, have no storage
        return 0


def is_seen_outside(leaf: Any) -> bool:
    """Whether `leaf` lies in a file or in shared memory, where others see its values but not the keys of its tree."""
    if not isinstance(leaf, Tensor):
        return bool(getattr(leaf, "_read_only", None))
    if is_lazy(leaf):
        return False
    leaf = leaf.values() if is_jagged(leaf) else leaf
    return bool(region_of(leaf) or (memory_of(leaf) and leaf.is_cpu and leaf.is_shared()))


def memories_of(tensors: Iterable[Any]) -> set[int]:
    """The known `memory_of` each tensor."""
    return {memory_of(tensor) for tensor in tensors} - {0}


def may_overlap(tensor: Any, written: set[int]) -> bool:
    """Whether `tensor` may lie in one of the `written` memories. In a trace or under vmap, it always may."""
    return isinstance(tensor, Tensor) and (not (memory := memory_of(tensor)) or memory in written)
