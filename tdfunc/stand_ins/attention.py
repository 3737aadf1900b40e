"""Attention in plain operations, for where torch's fused kernels lack a rule for `vmap` or a second derivative."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tdfunc import _torch
from tdfunc.stand_ins.second_order import may_be_second_order
from tdfunc.tracing.stand_in_table import Function, look_inside, mapped, stand_in, standing_in, traced, transformed

#: With more scores than this for each head, vmap's loop over the CPU's fused kernel is quicker, and needs less memory.
#: `jit` fuses the plain operations, so there they win for longer.
_MANY_SCORES, _MANY_SCORES_IN_JIT = 96 * 96, 512 * 512


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`."""
    dtype = query.dtype
    if key.dtype != dtype or value.dtype != dtype:
        if not torch.is_autocast_enabled(query.device.type):
            raise RuntimeError(f"attention needs one dtype, not {dtype}, {key.dtype} and {value.dtype}.")
    if attn_mask is not None and attn_mask.dtype != torch.bool and not attn_mask.is_floating_point():
        raise RuntimeError(f"attention needs a boolean or floating-point mask, not one of {attn_mask.dtype}.")
    if torch.is_autocast_enabled(query.device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(query.device.type)
    query, key, value = [x.to(torch.promote_types(dtype, torch.float32)) for x in (query, key, value)]
    if enable_gqa:
        key, value = [x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value)]
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(), -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        attends = (scores != -math.inf).any(-1, keepdim=True)  # torch gives zeros for a query that is masked entirely
        weights = scores.where(attends, 0).softmax(-1) * attends
    if dropout_p:
        with standing_in():
            weights = torch.dropout(weights, dropout_p, True)
    return (weights.to(value.dtype) @ value).to(dtype)


@stand_in(functional.scaled_dot_product_attention, when=transformed)
def _attention(original: Function, /, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    tensors = [x for x in (query, key, value, *args, *kwargs.values()) if isinstance(x, Tensor)]
    would_loop = query.is_cpu and mapped() and (torch.compiler.is_compiling() or any(map(_torch.is_vmapped, tensors)))
    limit = _MANY_SCORES_IN_JIT if traced() else _MANY_SCORES
    is_plain = may_be_second_order(tensors) or (would_loop and query.shape[-2] * key.shape[-2] <= limit)
    return (plain_attention if is_plain else original)(query, key, value, *args, **kwargs)


look_inside(functional.multi_head_attention_forward, when=transformed)
