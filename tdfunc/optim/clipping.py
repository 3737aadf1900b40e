"""The norm of each member's gradients, and clipping by it."""

from typing import TypeVar

import torch
from torch import Tensor

from tdfunc.core.traverse import batch_of
from tdfunc.optim.hyper import Value, checked, for_members
from tdfunc.optim.members import densified, map_members, reduce_members, widened
from tdfunc.transforms.grad import has_gradient
from tdfunc.transforms.structure import as_tree

G = TypeVar("G")


def _norm(rows: Tensor) -> Tensor:
    # Given `dim=-1`, torch 2.10 traces a wrong shape if that dim has size 1.
    return torch.linalg.vector_norm(rows, dim=rows.ndim - 1, dtype=widened(rows.dtype))


def global_norm(tree: object) -> Tensor:
    """The 2-norm of all floating-point leaves together, for each member.

    >>> tdfunc.optim.global_norm(tdfunc.freeze({"a": [3.0, 0.3], "b": [4.0, 0.4]}, [2]))
    tensor([5.0000, 0.5000])

    Args:
        tree: A tree whose batch dims count the members, or any other pytree.

    Returns:
        A tensor shaped like the batch size, in at least single precision.
    """
    node = as_tree(tree)[0]
    norm = reduce_members(_norm, node, batch_of(node))
    return torch.zeros(batch_of(node), device=node.device) if norm is None else norm


def _scaled(scale: Tensor, x: Tensor) -> Tensor:
    return (densified(x) * scale.to(x.device)).to(x.dtype) if has_gradient(x) else x


def clip_by_global_norm(grads: G, max_norm: Value) -> G:
    """Scale each member's gradients down to a joint 2-norm of at most `max_norm`, as `clip_grad_norm_` does.

    >>> grads = tdfunc.freeze({"a": [3.0, 0.3], "b": [4.0, 0.4]}, [2])
    >>> tdfunc.optim.clip_by_global_norm(grads, 1.0)["a"]
    tensor([0.6000, 0.3000])

    Args:
        grads: A tree whose batch dims count the members, or any other pytree.
        max_norm: A number, or a tensor shaped like the batch size.

    Returns:
        Gradients with the structure and dtypes of `grads`. Sparse ones come back dense.
    """
    tree, restore = as_tree(grads)
    norm = global_norm(tree)
    limit = for_members("max_norm", checked("max_norm", max_norm), batch_of(tree), norm.device)
    scale = (limit / (norm + 1e-6)).clamp_max(1).to(norm.dtype)
    return restore(map_members(_scaled, scale, tree))
