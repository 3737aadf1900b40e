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
from tdfunc.tracing.flattening import form_of
from tdfunc.tracing.layouts import Outputs, as_input, strides_of
from tdfunc.tracing.python_state import Watch
from tdfunc.tracing.refusals import CannotTrace
from tdfunc.tracing.tracer import Tracer
from tdfunc.tracing.wrappers import Kind

_tracing_backward = threading.RLock()


class Differentiable:
    """Some steps of a trace, as a function of real tensors. `build` must be called before it is.

    Args:
        tracer: The trace.
        steps: The steps that come before the tracer's present ones.
        inputs: The buffers that they read, each with its placeholder if it has one.
        outputs: The fake tensors to compute.
        written: The positions of the inputs that the steps write into.
    """

    def __init__(
        self,
        tracer: Tracer,
        steps: list[Step],
        inputs: dict[Buffer, Tensor | None],
        outputs: list[Tensor],
        written: Sequence[int] = (),
    ) -> None:
        self.tracer, self.inputs, self.outputs, self.written = tracer, inputs, outputs, written
        self.watch = tracer.watch
        placeholders = list(inputs.values())
        self._strides = [None if x is None else strides_of(x) for x in placeholders]
        self._outputs = Outputs(tracer, outputs, placeholders)
        new_values = [tracer.view(x) for i in written if (x := placeholders[i]) is not None]
        steps = steps + tracer.take_steps()
        self.is_tracked = any(x.requires_grad for x in outputs)
        self.repeatable, self.draws = without_draws(steps) if self.is_tracked else ([], [])
        self.graph = _graph(list(inputs), steps, self._outputs.views + new_values + [draw.whole for draw in self.draws])
        #: Whether the program alone does all that a call must, given plain contiguous tensors.
        self.is_direct = self._outputs.are_plain and not (self.is_tracked or written or any(self._strides))
        self._backward_passes: dict[tuple[bool, ...], _BackwardPass] = {}

    def build(self, backend: Backend) -> None:
        """Compile the steps. The back end is also used for each backward pass."""
        self.backend, self.program = backend, backend(self.graph)

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self.is_tracked:
            return self.run(inputs, inputs)[0]
        kept = list(inputs)
        for i in self.written:  # the backward pass needs the values from before
            kept[i] = inputs[i].clone()
        return _Run.apply(self, tuple(inputs), *kept)

    def run(self, inputs: Sequence[Tensor], originals: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        """The outputs and the random draws. Writes go into `originals`, and outputs may be views of those."""
        taken = self.as_inputs(inputs)
        computed, count = self.program(taken), len(self._outputs.views)
        if self.written:
            with torch.no_grad():
                for i, value in zip(self.written, computed[count:], strict=False):
                    originals[i].copy_(value)
                    taken[i] = as_input(originals[i], self._strides[i])
        return self._outputs(taken, computed[:count]), computed[count + len(self.written) :]

    def as_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The tensors as `program` takes them."""
        return list(map(as_input, inputs, self._strides))

    def backward_pass(self, is_given: tuple[bool, ...], create_graph: bool) -> "_BackwardPass":
        """The program for when just these outputs have a gradient."""
        with _tracing_backward:
            found = self._backward_passes.get((*is_given, create_graph))
            if found is None or not found.is_current():
                try:
                    found = self._backward_passes[*is_given, create_graph] = _BackwardPass(self, is_given, create_graph)
                except CannotTrace as reason:
                    message = f"tdfunc.jit cannot trace this function's backward pass, since {reason}."
                    raise RuntimeError(f"{message} Or call it without jit.") from None
            return found


def _graph(inputs: list[Buffer], steps: list[Step], outputs: list[View]) -> Graph:
    steps, needed = pruned(steps, outputs)
    if needed - set(inputs) - {result for step in steps for result in step.results}:
        raise CannotTrace(
            "a tensor that was made in the body of a loop or branch is used outside it. Return it instead"
        )
    return checked(Graph(inputs, steps, outputs), after="tracing")


class ClosedOver:
    """The real tensors that a graph reads without being passed them."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self._forms = tensors, self._forms_of(tensors)

    @staticmethod
    def _forms_of(tensors: list[Tensor]) -> list[object]:
        return [*map(form_of, tensors), *map(strides_of, tensors)]

    def still_fit(self) -> bool:
        """Whether they have their shapes, types and strides, which `module.double()` changes in place."""
        return not self.tensors or self._forms_of(self.tensors) == self._forms


class _BackwardPass:
    """Takes the inputs and random draws of a forward call and its outputs' gradients, and gives those of the inputs.

    Hooks and custom backward functions run only now, so the state that they read has a watch of its own.
    """

    def __init__(self, forward: Differentiable, is_given: tuple[bool, ...], create_graph: bool) -> None:
        tracer = forward.tracer
        outputs = [x for x, given in zip(forward.outputs, is_given, strict=True) if given]
        tracked = {i: x for i, x in enumerate(forward.inputs.values()) if x is not None and x.requires_grad}
        kind = Kind(tracked=frozenset([0] if create_graph else []))
        gradients = [tracer.root.placeholder(x, kind) for x in outputs]
        inputs = forward.inputs | dict.fromkeys(forward.draws) | {tracer.view(x).buffer: x for x in gradients}
        self._watch = tracer.watch = Watch()
        tracer.take_steps()  # those of an attempt that failed
        with self._watch.tracing([], forward.watch), tracer.running(), _torch.without_autocast():
            found = torch.autograd.grad(
                outputs, list(tracked.values()), gradients, True, create_graph, allow_unused=True
            )
            results = {i: x.clone() for i, x in zip(tracked, found, strict=True) if x is not None}
        closed = {
            buffer: pair for buffer, pair in tracer.inputs.items() if buffer not in inputs and pair[1] is not None
        }
        if any(tracer.buffer_of(x) is not buffer for buffer, (x, _) in closed.items()):
            raise CannotTrace("a hook or a custom backward writes into a tensor that it closes over. Return the value")
        inputs |= {buffer: placeholder.detach() for buffer, (placeholder, _) in closed.items()}
        self.positions, self.closed = list(results), ClosedOver([real for _, real in closed.values()])  # type: ignore[misc]
        self.function = Differentiable(tracer, forward.repeatable, inputs, list(results.values()))
        self.function.build(forward.backend)

    def is_current(self) -> bool:
        return self._watch.change is None and self._watch.is_current() and self.closed.still_fit()


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: Differentiable, originals: tuple[Tensor, ...], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        results, draws = function.run(inputs, originals)
        ctx.function = function
        ctx.save_for_backward(*inputs, *draws)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[x for x, fake in zip(results, function.outputs, strict=True) if not fake.requires_grad]
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        is_given = tuple([gradient is not None for gradient in gradients])
        results: dict[int, Tensor] = {}
        if any(is_given):
            backward = ctx.function.backward_pass(is_given, torch.is_grad_enabled())
            given = [gradient for gradient in gradients if gradient is not None]
            found = backward.function([*ctx.saved_tensors, *given, *backward.closed.tensors])
            results = dict(zip(backward.positions, found, strict=True))
        return None, None, *[results.get(i) for i in range(len(ctx.function.inputs))]
