"""torch's recurrent kernels, which its transforms have no rules for, written with operations that have them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear

State: TypeAlias = tuple[Tensor, ...]
#: Gives the next state from the projected input, the projected hidden state and the last state.
Gate: TypeAlias = Callable[[Tensor, Tensor, State], State]


def _tanh(x: Tensor, h: Tensor, state: State) -> State:
    return ((x + h).tanh(),)


def _relu(x: Tensor, h: Tensor, state: State) -> State:
    return ((x + h).relu(),)


def _gru(x: Tensor, h: Tensor, state: State) -> State:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = x.chunk(3, -1), h.chunk(3, -1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (new + (x_keep + h_keep).sigmoid() * (state[0] - new),)


def _lstm(x: Tensor, h: Tensor, state: State) -> State:
    admit, keep, new, emit = (x + h).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _as_state(hidden: Any) -> State:
    return (hidden,) if isinstance(hidden, Tensor) else tuple(hidden)


def _cell(gate: Gate, x: Tensor, hidden: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    state = _as_state(hidden)
    if any(part.shape != (len(x), w_hh.shape[1]) for part in state):
        raise RuntimeError(f"the hidden state must have the shape {[len(x), w_hh.shape[1]]}, to match the input.")
    state = gate(linear(x, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


def _sweep(
    gate: Gate, x: Tensor, sizes: list[int], state: State, weights: Sequence[Tensor], biased: bool, backward: bool
) -> tuple[Tensor, State]:
    """One direction of one layer. `x` holds the steps one after another, with `sizes` rows in each."""
    w_ih, w_hh, *rest = weights
    b_ih, b_hh, *projection = rest if biased else [None, None, *rest]
    order, outputs = slice(None, None, -1 if backward else 1), []
    for step in linear(x, w_ih, b_ih).split(sizes)[order]:
        n, whole = len(step), len(step) == len(state[0])
        live = state if whole else tuple(part[:n] for part in state)
        new = gate(step, linear(live[0], w_hh, b_hh), live)
        if projection:
            new = (linear(new[0], *projection), *new[1:])
        outputs.append(new[0])
        state = new if whole else tuple(torch.cat([a, b[n:]]) for a, b in zip(new, state, strict=True))
    return torch.cat(outputs[order]), state


def _layers(gate: Gate, x: Tensor, *args: Any) -> State:
    packed = not isinstance(args[2], bool)
    if packed:
        sizes, hidden, weights, biased, depth, rate, training, both_ways = args
        sizes = [int(size) for size in sizes]  # older versions of torch refuse `tolist` under `grad`
    else:
        hidden, weights, biased, depth, rate, training, both_ways, batch_first = args
        x = x.transpose(0, 1) if batch_first else x
        lead, sizes, x = x.shape[:2], [x.shape[1]] * x.shape[0], x.flatten(0, 1)
    ways, finals = 1 + both_ways, []
    count = len(weights) // (depth * ways)
    for layer in range(depth):
        x, outputs = dropout(x, rate, training) if layer and rate else x, []
        for i in range(layer * ways, (layer + 1) * ways):
            state = tuple(part[i] for part in _as_state(hidden))
            output, state = _sweep(gate, x, sizes, state, weights[i * count : (i + 1) * count], biased, i % ways == 1)
            outputs.append(output)
            finals.append(state)
        x = torch.cat(outputs, -1)
    if not packed:
        x = x.unflatten(0, lead).transpose(0, 1) if batch_first else x.unflatten(0, lead)
    return x, *[torch.stack(parts) for parts in zip(*finals, strict=True)]


#: The stand-in for each of torch's kernels.
KERNELS: dict[Any, Callable[..., Any]] = {
    getattr(torch, name + suffix): functools.partial(run, gate)
    for name, gate in [("rnn_tanh", _tanh), ("rnn_relu", _relu), ("gru", _gru), ("lstm", _lstm)]
    for suffix, run in [("", _layers), ("_cell", _cell)]
}
