"""One trace of a function, for one signature, and calling what it gave."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.backends import choice
from tdfunc.backends.cpu.decompositions import decompositions
from tdfunc.errors import warn
from tdfunc.graph.replay import ReplayedProgram
from tdfunc.leaves.coded import Table
from tdfunc.tracing import context
from tdfunc.tracing.differentiable import Differentiable, as_input
from tdfunc.tracing.flattening import Flat, SealedTable, form_of, rebuilder
from tdfunc.tracing.history import warn_if_history_grows
from tdfunc.tracing.python_state import Watch, leads_to_traced
from tdfunc.tracing.tracer import Tracer
from tdfunc.tracing.wrappers import Kind


class Trace:
    """`fn`, traced for arguments like these.

    Args:
        fn: The function.
        call: Its positional arguments, its keywords, and the values of the hidden states.
        signature: Those, taken apart.
        watch: What `fn` reads besides.
        compile: Whether to compile the graph, or to replay it.
    """

    def __init__(self, fn: Callable[..., Any], call: Any, signature: Flat, watch: Watch, compile: bool) -> None:
        tracer = Tracer(decompositions() if compile else {}, watch)
        tables = [SealedTable() for _ in signature.tables]
        is_grad_enabled = torch.is_grad_enabled()
        with watch.tracing(), torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            placeholders = _placeholders(tracer, signature.tensors)
            args, kwargs, hidden = rebuilder(call, signature.tables)(iter(placeholders), tables)
            with tracer.running():
                result = context.call_with_hidden(hidden, lambda: fn(*args, **kwargs))
                result = result if hidden else result[0]
                returned = Flat(result)
                outputs = [tracer.root.capture(x) for x in returned.tensors]
            self._rebuild = rebuilder(result, tables)
            _check_results(tracer, returned, outputs)
        if watch.undone:
            warn(
                f"tdfunc.jit: the function stores a tensor in {watch.undone[0]}, which a graph cannot do, so that is "
                "left as it was. Return the tensor instead."
            )
        self._link(tracer, placeholders, outputs, choice.compiled if compile else ReplayedProgram)

    def _link(self, tracer: Tracer, placeholders: list[Tensor], outputs: list[Tensor], backend: Any) -> None:
        """Decide where each input comes from and where each output goes, and compile what lies between."""
        inputs = {buffer: placeholder for buffer, (placeholder, _) in tracer.inputs.items()}
        first = {id(x): i for i, x in reversed(list(enumerate(placeholders)))}
        #: The positions of the arguments' distinct tensors, if some are given twice.
        self._distinct = None if len(first) == len(placeholders) else sorted(first.values())
        self._closed = [real for _, real in tracer.inputs.values() if real is not None]
        self._closed_were = list(map(form_of, self._closed))
        self._written = [i for i, (buffer, x) in enumerate(inputs.items()) if tracer.buffer_of(x) is not buffer]
        if any(i < len(first) for i in self._written):
            warn(
                "tdfunc.jit: the function writes into a tensor of its arguments. That happens to a copy, and the "
                "argument stays as it was. Return the new value, and write into a clone() to silence this."
            )
        self._written_back = [i for i in self._written if i >= len(first)]
        all_inputs = list(inputs.values())
        passed = {id(x): i for i, x in enumerate(all_inputs) if i not in self._written}
        computed = {id(x): x for x in outputs if id(x) not in passed}
        places = passed | {key: len(inputs) + i for i, key in enumerate(computed)}
        #: For each tensor of the result, its position among the inputs followed by the computed outputs.
        self._places = None if len(computed) == len(outputs) else [places[id(x)] for x in outputs]
        results = [*computed.values(), *[all_inputs[i].detach() for i in self._written_back]]
        self._function = Differentiable(tracer, [], dict(inputs), results, backend)
        self._guard: Callable[..., bool] | None = None

    def closed_over_tensors_fit(self) -> bool:
        """Whether they still have their shapes and types, which `module.double()` changes in place."""
        return not self._closed or list(map(form_of, self._closed)) == self._closed_were

    def call_if_ready(self, tensors: list[Tensor], tables: Sequence[Table]) -> Any:
        """The quickest way to call, if the tensors are like those of an earlier call, or else `NotImplemented`."""
        inputs = tensors + self._closed
        if self._guard is None or not self._guard(*inputs):
            return NotImplemented
        outputs = self._function.program(inputs)
        return self._rebuild(iter(self._placed(inputs, outputs)), tables)

    def _placed(self, inputs: list[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return outputs if self._places is None else list(map([*inputs, *outputs].__getitem__, self._places))

    def __call__(self, tensors: list[Tensor], tables: Sequence[Table]) -> Any:
        """The result for arguments with these tensors and tables. With hidden states, a pair of it and their values."""
        inputs = (tensors if self._distinct is None else [tensors[i] for i in self._distinct]) + self._closed
        outputs = self._run_and_write_back(inputs) if self._written else self._function(inputs)
        if self._function.is_tracked:
            warn_if_history_grows(inputs, outputs)
        elif not (self._guard or self._distinct or self._written) and all(as_input(x) is x for x in inputs):
            self._guard = _torch.tensor_guard(inputs)
        return self._rebuild(iter(self._placed(inputs, outputs)), tables)

    def _run_and_write_back(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        for i in self._written:
            if any(j != i and _overlap(inputs[i], other) for j, other in enumerate(inputs)):
                raise RuntimeError(
                    "tdfunc.jit: the function writes into a tensor that shares its memory with another that it uses, "
                    "and a graph takes them for separate ones. Write into a clone(), or pass clones."
                )
        outputs = self._function([x.clone() if i in self._written_back else x for i, x in enumerate(inputs)])
        count = len(outputs) - len(self._written_back)
        with torch.no_grad():
            for i, value in zip(self._written_back, outputs[count:], strict=True):
                inputs[i].copy_(value)
        return outputs[:count]


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the stretches of memory that two tensors span have a byte in common."""

    def end(x: Tensor) -> int:
        return x.data_ptr() + x.itemsize * (
            1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        )

    return _torch.is_alias(a, b) and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _placeholders(tracer: Tracer, tensors: list[Tensor]) -> list[Tensor]:
    """One for each tensor of the arguments. A tensor that is given twice gets the same one."""
    made: dict[int, Tensor] = {}
    for x in tensors:
        if id(x) not in made:
            tracer.check_plain(x)
            made[id(x)] = tracer.root.placeholder(x, Kind(tracked=frozenset([0] if x.requires_grad else [])))
            tracer.note_input(made[id(x)])
    return [made[id(x)] for x in tensors]


def _check_results(tracer: Tracer, returned: Flat, outputs: list[Tensor]) -> None:
    for value in returned.objects:
        if leads_to_traced(value):
            raise TypeError(
                f"tdfunc.jit: the function returns a {type(value).__name__} that holds tensors, and cannot be made "
                "again around new ones. Return the tensors, or register the class with tdfunc.pytree.register_node."
            )
    if any(x.is_leaf and x.grad is not None for x, _ in tracer.inputs.values()):
        raise RuntimeError(
            "tdfunc.jit: the function calls backward(), and a graph cannot fill the .grad of its arguments or of "
            "closed-over tensors. Take gradients with tdfunc.grad, or call backward() on what the function returns."
        )
    tracer.root.check_gradients_stay_inside(outputs)
