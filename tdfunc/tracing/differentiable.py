"""A traced graph as a function that `.backward()` passes through.

The trace's autograd graph, which holds only fake tensors, is kept. When a gradient is first asked for, its backward
pass is traced too. That computes again what it needs from the inputs, so a call keeps no intermediate values.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.graph.steps import Backend, Buffer, Graph, Step, View, pruned, without_draws
from tdfunc.graph.verifier import checked
from tdfunc.tracing.refusals import CannotTrace
from tdfunc.tracing.tracer import Tracer
from tdfunc.tracing.wrappers import Kind

_tracing_backward = threading.RLock()


def as_input(x: Tensor) -> Tensor:
    """`x` as a program takes it: contiguous, and with its values as they are in memory."""
    if _torch.is_zero_tensor(x):
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    if x.is_contiguous() and not x.is_conj() and not x.is_neg():
        return x
    return x.detach().resolve_conj().resolve_neg().contiguous()


class Differentiable:
    """Some steps of a trace, compiled.

    Args:
        tracer: The trace.
        steps: The steps.
        inputs: The buffers that they read, each with its placeholder if it has one.
        outputs: The fake tensors to compute.
        backend: Compiles the steps, and those of each backward pass.
    """

    def __init__(
        self,
        tracer: Tracer,
        steps: list[Step],
        inputs: dict[Buffer, Tensor | None],
        outputs: list[Tensor],
        backend: Backend,
    ) -> None:
        self.tracer, self.inputs, self.outputs, self.backend = tracer, inputs, outputs, backend
        views = [tracer.view(x) for x in outputs]
        steps = steps + tracer.take_steps()
        self.is_tracked = any(x.requires_grad for x in outputs)
        self.repeatable, self.draws = without_draws(steps) if self.is_tracked else ([], [])
        self.program = backend(_graph(list(inputs), steps, views + [draw.whole for draw in self.draws]))
        self._backward_passes: dict[tuple[bool, ...], _BackwardPass] = {}

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return _Run.apply(self, *inputs) if self.is_tracked else self.program(list(map(as_input, inputs)))

    def backward_pass(self, is_given: tuple[bool, ...], create_graph: bool) -> "_BackwardPass":
        """The program for when just these outputs have a gradient."""
        with _tracing_backward:
            if (*is_given, create_graph) not in self._backward_passes:
                try:
                    self._backward_passes[*is_given, create_graph] = _BackwardPass(self, is_given, create_graph)
                except CannotTrace as reason:
                    message = (
                        f"tdfunc.jit cannot trace this function's backward pass, since {reason}. Call it without jit."
                    )
                    raise RuntimeError(message) from None
            return self._backward_passes[*is_given, create_graph]


def _graph(inputs: list[Buffer], steps: list[Step], outputs: list[View]) -> Graph:
    steps, needed = pruned(steps, outputs)
    if needed - set(inputs) - {result for step in steps for result in step.results}:
        raise CannotTrace(
            "a tensor that was made in the body of a loop or branch is used outside it. Return it instead"
        )
    return checked(Graph(inputs, steps, outputs), after="tracing")


class _BackwardPass:
    """Takes the inputs and random draws of a forward call and its outputs' gradients, and gives those of the inputs."""

    def __init__(self, forward: Differentiable, is_given: tuple[bool, ...], create_graph: bool) -> None:
        tracer = forward.tracer
        outputs = [x for x, given in zip(forward.outputs, is_given, strict=True) if given]
        tracked = {i: x for i, x in enumerate(forward.inputs.values()) if x is not None and x.requires_grad}
        kind = Kind(tracked=frozenset([0] if create_graph else []))
        gradients = [tracer.root.placeholder(x, kind) for x in outputs]
        inputs = forward.inputs | dict.fromkeys(forward.draws) | {tracer.view(x).buffer: x for x in gradients}
        with tracer.running(), _torch.without_autocast():
            found = torch.autograd.grad(
                outputs, list(tracked.values()), gradients, True, create_graph, allow_unused=True
            )
            results = {i: x.clone() for i, x in zip(tracked, found, strict=True) if x is not None}
        closed = {buffer: real for buffer, (_, real) in tracer.inputs.items() if buffer not in inputs}
        self.positions, self.closed = list(results), [real for real in closed.values() if real is not None]
        inputs |= dict.fromkeys(closed)
        self.function = Differentiable(tracer, forward.repeatable, inputs, list(results.values()), forward.backend)


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Differentiable, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, count = function.program(list(map(as_input, inputs))), len(function.outputs)
        ctx.function = function
        ctx.save_for_backward(*inputs, *results[count:])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[x for x, fake in zip(results, function.outputs, strict=False) if not fake.requires_grad]
        )
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        is_given = tuple([gradient is not None for gradient in gradients])
        results: dict[int, Tensor] = {}
        if any(is_given):
            backward = ctx.function.backward_pass(is_given, torch.is_grad_enabled())
            given = [gradient for gradient in gradients if gradient is not None]
            found = backward.function([*ctx.saved_tensors, *given, *backward.closed])
            results = dict(zip(backward.positions, found, strict=True))
        return None, *[results.get(i) for i in range(len(ctx.function.inputs))]
