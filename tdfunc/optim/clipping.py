"""Gradient clipping."""

import math
from typing import TypeVar

import torch
from torch import Tensor

from tdfunc.core.construct import require_tree
from tdfunc.core.traverse import batch_of
from tdfunc.leaves.base import with_ndim
from tdfunc.optim.hyper import Value, check_range, for_members
from tdfunc.transforms.grad import collect, has_gradient
from tdfunc.tree.base import Tree

T = TypeVar("T", bound=Tree)


def clip_by_global_norm(grads: T, max_norm: Value) -> T:
    """Scale each member's gradients down to a joint 2-norm of at most `max_norm`, as `clip_grad_norm_` does.

    >>> grads = tdfunc.freeze({"a": [3.0, 0.3], "b": [4.0, 0.4]}, [2])
    >>> tdfunc.optim.clip_by_global_norm(grads, 1.0)["a"]
    tensor([0.6000, 0.3000])

    Args:
        grads: A tree whose batch dims count the members.
        max_norm: A number, or a tensor shaped like the batch size.
    """
    require_tree(grads, "clip_by_global_norm")
    check_range("max_norm", max_norm)
    batch, norms = batch_of(grads), []
    for x in collect(grads, has_gradient):
        rows = x.reshape((*batch, math.prod(x.shape[len(batch) :])))
        norms.append(torch.linalg.vector_norm(rows, dim=-1, dtype=torch.promote_types(x.dtype, torch.float32)))
    if not norms:
        return grads._copy()
    norm = torch.linalg.vector_norm(torch.stack([x.to(norms[0].device) for x in norms]), dim=0)
    scale = (for_members("max_norm", max_norm, batch, norm.device) / (norm + 1e-6)).clamp_max(1).to(norm.dtype)

    def scaled(x: Tensor) -> Tensor:
        return (x * with_ndim(scale.to(x.device), x.ndim)).to(x.dtype) if has_gradient(x) else x

    return grads._map(scaled)
