"""Attention in plain operations, for where torch's fused kernels hide their dropout or lack a derivative."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def plain_attention(
    dropout: Callable[[Tensor, float], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` of the other arguments, with `dropout(weights, dropout_p)` as its dropout."""
    if enable_gqa:
        key, value = [x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value)]
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(), -math.inf)
    if attn_mask is not None:
        scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    attends = (scores != -math.inf).any(-1, keepdim=True)  # torch gives zeros for a query that is masked entirely
    weights = scores.where(attends, 0).softmax(-1) * attends
    return dropout(weights, dropout_p).to(value.dtype) @ value
