"""Stand-ins for those of torch's layers that draw inside a kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tdfunc import _torch
from tdfunc.random.arguments import require
from tdfunc.random.keyed_samplers import fractions
from tdfunc.random.redirect import KeyStream, draw_with, keyed, stream_in_use
from tdfunc.random.samplers import unit_interval
from tdfunc.stand_ins.attention import plain_attention
from tdfunc.tracing.stand_in_table import Function, look_inside, stand_in

#: What SELU tends to for very negative inputs. Alpha dropout puts it in the place of a dropped value.
_SELU_LIMIT = -1.7580993408473766


def _kept(stream: KeyStream, input: Tensor, p: float, channels: bool = False) -> Tensor:
    """Which elements, or whole channels, dropout keeps."""
    require(0 <= p <= 1, f"dropout needs a probability from 0 to 1, not {p}.")
    require(input.ndim >= 2 or not channels, "dropout of whole channels needs an input with at least 2 dims.")
    require(not input.is_nested, "random.use has no dropout for a nested tensor. Apply it to the values().")
    shape = (*input.shape[:2], *[1] * (input.ndim - 2)) if channels else tuple(input.shape)
    return unit_interval(stream.next_key(input.device), shape, torch.float32) >= p


def _dropout(
    stream: KeyStream, input: Tensor, p: float, train: bool, channels: bool = False, alpha: bool = False
) -> Tensor:
    if not train or p == 0:
        return input
    kept = _kept(stream, input, p, channels)
    if p == 1 or not alpha:
        return input * kept * (0 if p == 1 else 1 / (1 - p))
    scale = ((1 - p) * (1 + p * _SELU_LIMIT**2)) ** -0.5  # restores a mean of 0 and a variance of 1
    return (torch.where(kept, input, _SELU_LIMIT) - p * _SELU_LIMIT) * scale


def _native_dropout(stream: KeyStream, input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return torch.native_dropout(input, p, train)
    kept = _kept(stream, input, p)
    return input * kept * (0 if p == 1 else 1 / (1 - p)), kept


def _rrelu(
    stream: KeyStream, input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Tensor:
    require(lower <= upper, f"rrelu needs lower <= upper, not {lower} and {upper}.")
    if not training:
        return functional.leaky_relu(input, (lower + upper) / 2)
    slopes = fractions(stream.next_key(input.device), input) * (upper - lower) + lower
    return input * torch.where(input > 0, 1, slopes).to(input.dtype)


def _in_place(layer: Callable[..., Tensor], stream: KeyStream, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    old = input.clone()  # the backward pass may need these values
    output = layer(stream, old, *args, **kwargs)
    return input if output is old else stream.write(input, output)


@stand_in(functional.scaled_dot_product_attention, when=keyed)
def _attention(original: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    has_dropout = args[4] if len(args) > 4 else kwargs.get("dropout_p")
    return (plain_attention if has_dropout else original)(*args, **kwargs)


@stand_in(torch.rnn_tanh, torch.rnn_relu, torch.gru, torch.lstm, when=keyed)
def _recurrent(kernel: Function, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Runs one layer at a time, with dropout between them."""
    packed = not isinstance(args[2], bool)
    sizes, (hidden, weights, biased, depth, p, train, both_ways, *batch_first) = args[:packed], args[packed:]
    if not train or not p:
        return kernel(x, *args)
    ways, count, finals = 1 + both_ways, len(weights) // depth, []
    # Masks are drawn with time first, so that they match those of the step-by-step layers that run under vmap.
    x = x.transpose(0, 1) if any(batch_first) else x
    for layer in range(depth):
        rows = slice(layer * ways, (layer + 1) * ways)
        state = hidden[rows] if isinstance(hidden, Tensor) else [part[rows] for part in hidden]
        options = (biased, 1, 0.0, train, both_ways, *[False for _ in batch_first])
        x = _dropout(stream_in_use(), x, p, layer > 0)
        x, *final = kernel(x, *sizes, state, weights[layer * count : (layer + 1) * count], *options)
        finals.append(final)
    return x.transpose(0, 1) if any(batch_first) else x, *[torch.cat(parts) for parts in zip(*finals, strict=True)]


def _fractional_pool(
    pool: Callable[..., Any], dims: int, stream: KeyStream, x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get(_torch.POOLING_SAMPLES) is None:
        shape = (x.shape[0] if x.ndim == dims + 2 else 1, x.shape[-dims - 1], dims)
        kwargs[_torch.POOLING_SAMPLES] = unit_interval(stream.next_key(x.device), shape, x.dtype)
    return pool(x, *args, **kwargs)


_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "dropout": _dropout,
    "feature_dropout": functools.partial(_dropout, channels=True),
    "alpha_dropout": functools.partial(_dropout, alpha=True),
    "feature_alpha_dropout": functools.partial(_dropout, channels=True, alpha=True),
    "rrelu": _rrelu,
}

for _name, _layer in _ELEMENTWISE.items():
    draw_with(_layer, getattr(torch, _name))
    draw_with(functools.partial(_in_place, _layer), getattr(torch, f"{_name}_"))
for _dims in (2, 3):
    for _pool in [getattr(functional, f"fractional_max_pool{_dims}d{suffix}") for suffix in ("", "_with_indices")]:
        draw_with(functools.partial(_fractional_pool, _pool, _dims), _pool)
draw_with(_native_dropout, torch.native_dropout)
look_inside(functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d, when=keyed)
look_inside(functional.alpha_dropout, functional.feature_alpha_dropout, functional.rrelu, when=keyed)
look_inside(functional.multi_head_attention_forward, when=keyed)
