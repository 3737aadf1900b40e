"""Stand-ins for torch's recurrent kernels, which transforms have no rules for. Each layer is a `scan`."""

import functools
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from tdfunc.tracing.stand_in_table import Function, resolved, stand_in, standing_in, traced, transformed
from tdfunc.transforms.scan import scan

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


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """With its stand-in for autocast."""
    return resolved(functional.linear)(x, weight, bias)


def _as_state(hidden: Any) -> State:
    return (hidden,) if isinstance(hidden, Tensor) else tuple(hidden)


def _cell(
    gate: Gate, _: Function, x: Tensor, hidden: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    state = _as_state(hidden)
    if any(part.shape != (len(x), w_hh.shape[1]) for part in state):
        raise RuntimeError(f"the hidden state must have the shape {[len(x), w_hh.shape[1]]}, to match the input.")
    state = gate(_linear(x, w_ih, b_ih), _linear(state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


def _sweep(
    gate: Gate, x: Tensor, live: Tensor | None, state: State, weights: Sequence[Tensor], biased: bool, backward: bool
) -> tuple[State, Tensor]:
    """One direction of one layer, with time first. `live` marks the steps that lie within each sequence."""
    w_ih, w_hh, *rest = weights
    b_ih, b_hh, *projection = rest if biased else [None, None, *rest]

    def step(state: State, inputs: tuple[Tensor, ...]) -> tuple[State, Tensor]:
        new = gate(inputs[0], _linear(state[0], w_hh, b_hh), state)
        if projection:
            new = (_linear(new[0], *projection), *new[1:])
        if live is not None:
            new = tuple([torch.where(inputs[1], after, before) for after, before in zip(new, state, strict=True)])
        return new, new[0]

    x = _linear(x, w_ih, b_ih)
    if projection or gate in (_tanh, _relu):  # under autocast, these go on with a narrower hidden state
        state = (state[0].to(x.dtype), *state[1:])
    return scan(step, state, (x,) if live is None else (x, live), reverse=backward)


def _layers(gate: Gate, _: Function, x: Tensor, *args: Any) -> State:
    packed, live = not isinstance(args[2], bool), None
    if packed:
        sizes, hidden, weights, biased, depth, rate, training, both_ways = args
        live = (torch.arange(_as_state(hidden)[0].shape[1]) < sizes[:, None]).to(x.device)
        rows = (live.flatten().cumsum(0) - 1).view(live.shape)  # of the packed input, for each step and sequence
        places = (~live).flatten().byte().argsort(stable=True)[: len(x)]  # of the packed rows, among all those
        live = live.unsqueeze(-1)
    else:
        hidden, weights, biased, depth, rate, training, both_ways, batch_first = args
        x = x.transpose(0, 1) if batch_first else x
    ways, finals = 1 + both_ways, []
    count = len(weights) // (depth * ways)
    for layer in range(depth):
        if layer and rate:
            with standing_in():
                x = torch.dropout(x, rate, training)
        steps, outputs = x[rows] if packed else x, []
        for i in range(layer * ways, (layer + 1) * ways):
            state, own = tuple([part[i] for part in _as_state(hidden)]), weights[i * count : (i + 1) * count]
            state, output = _sweep(gate, steps, live, state, own, biased, backward=i % ways == 1)
            outputs.append(output)
            finals.append(state)
        x = torch.cat(outputs, -1).flatten(0, 1)[places] if packed else torch.cat(outputs, -1)
    x = x.transpose(0, 1) if not packed and batch_first else x
    return x, *[torch.stack(parts) for parts in zip(*finals, strict=True)]


for _name, _gate in [("rnn_tanh", _tanh), ("rnn_relu", _relu), ("gru", _gru), ("lstm", _lstm)]:
    for _kernel, _run in [(getattr(torch, _name), _layers), (getattr(torch, f"{_name}_cell"), _cell)]:
        stand_in(_kernel, when=lambda: transformed() or traced())(functools.partial(_run, _gate))


def keep_unflattened(layer: torch.nn.Module, keep: bool = True) -> None:
    """Stop a recurrent layer from moving its weights into one buffer for cuDNN, since they are not its own."""
    if isinstance(layer, torch.nn.RNNBase):
        layer.__dict__["flatten_parameters"] = NoneType  # calling this does nothing, and it can be pickled
        if not keep:
            del layer.flatten_parameters
