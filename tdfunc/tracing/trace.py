"""One trace of a function, for one signature, and calling what it gave."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.core.contents import attributes_of, search
from tdfunc.graph.operations import Effect
from tdfunc.graph.steps import Graph, Step, all_steps
from tdfunc.leaves.coded import Table
from tdfunc.tracing import context
from tdfunc.tracing.differentiable import ClosedOver, Differentiable
from tdfunc.tracing.flattening import Flat, SealedTable, is_open_dataclass, rebuilder
from tdfunc.tracing.history import warn_if_history_grows
from tdfunc.tracing.layouts import any_overlap, as_input, input_placeholder, strides_of
from tdfunc.tracing.python_state import Watch, leads_to_traced
from tdfunc.tracing.refusals import CannotTrace
from tdfunc.tracing.scope import HIDDEN_HISTORY, hides_history
from tdfunc.tracing.tracer import Tracer
from tdfunc.tree.pytrees import map_structure

_WRITES_WITH_GRADIENT = "a write into a tensor that it is given or closes over needs a gradient. Write into a clone()"


class Call(NamedTuple):
    """What a function is called with."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The values of the open hidden states.
    hidden: list[Tensor]

    def by_name(self, fn: Callable[..., Any]) -> dict[str, Any]:
        """The arguments, under the names that `fn` has for them."""
        try:
            return dict(inspect.signature(fn).bind(*self.args, **self.kwargs).arguments)
        except (TypeError, ValueError):  # it has no signature, or the call itself will say what is wrong
            return {str(i): value for i, value in enumerate(self.args)} | self.kwargs


def name_of(fn: Callable[..., Any]) -> str:
    """What to call a function, or any other callable, in a message."""
    return getattr(fn, "__name__", type(fn).__name__)


class Trace:
    """`fn`, traced for arguments like these. Call `function.build` before calling it.

    Args:
        fn: The function.
        call: Its arguments.
        watch: Is filled with the state that `fn` reads besides.
        decompositions: For some operations, a function to record in their place.
        around: Makes a block in which `fn` runs.
        recognized: By position, the ids of the arguments' tensors that `fn` gets as they are, since it could recognize
            them. They count as closed over.

    Raises:
        CannotTrace: If no graph can stand for this call.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        call: Call,
        watch: Watch,
        decompositions: Mapping[Any, Callable[..., Any]],
        around: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
        recognized: Mapping[int, int] = {},
    ) -> None:
        self._recognized = recognized
        self.watch, tracer, given = watch, Tracer(decompositions, watch), Flat(tuple(call))
        tables, is_grad_enabled = [SealedTable() for _ in given.tables], torch.is_grad_enabled()
        self._sealed = tables
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            placeholders = _placeholders(tracer, given.tensors, recognized.values())
            args, kwargs, hidden = rebuilder(given.value, given.tables)(iter(placeholders), tables)
            copies = _Copies((args, kwargs), placeholders)
            with watch.tracing(_roots(fn, call)):
                with tracer.running(), around():
                    result = context.call_with_hidden(hidden, functools.partial(_call, fn, args, kwargs))
                    returned = Flat(result if hidden else result[0])
                    #: The fake tensors of the result.
                    self.outputs = [tracer.root.capture(x) for x in returned.tensors]
                with watch.paused():
                    copies.require_unchanged()
                    _check_results(tracer, returned, self.outputs)
                    self.rebuild = rebuilder(returned.value, tables, _copier(returned.objects, watch))
                    self._static_result = returned.key
                    self._link(tracer, placeholders, given.tensors)

    def _link(self, tracer: Tracer, placeholders: list[Tensor], tensors: list[Tensor]) -> None:
        """Decide where each input comes from and where each output goes."""
        inputs = {buffer: placeholder for buffer, (placeholder, _) in tracer.inputs.items()}
        first = {id(x): i for i, x in reversed(list(enumerate(placeholders))) if i not in self._recognized}
        #: The positions of the arguments' distinct tensors, unless that is all of them.
        self._distinct = None if len(first) == len(placeholders) else sorted(first.values())
        self._closed = ClosedOver([real for _, real in tracer.inputs.values() if real is not None])
        written = [i for i, (buffer, x) in enumerate(inputs.items()) if tracer.buffer_of(x) is not buffer]
        if any(not x.is_leaf for x in inputs.values()):
            raise CannotTrace(_WRITES_WITH_GRADIENT)
        pairs = list(zip(inputs.values(), self.inputs_for(tensors), strict=True))
        if any((x.shape, strides_of(x)) != (real.shape, strides_of(real)) for x, real in pairs):
            raise CannotTrace("it changes the shape of a tensor that it is given or closes over. Take a view instead")
        #: What the function has set `requires_grad` to, for the inputs on which it changed that.
        self._flags = {i: x.requires_grad for i, (x, real) in enumerate(pairs) if x.requires_grad != real.requires_grad}
        targets = {id(x) for x in tracer.root.differentiated}
        #: The positions of the inputs with respect to which the function calls `torch.autograd.grad`.
        self._differentiated = [i for i, x in enumerate(inputs.values()) if id(x) in targets]
        passed = {id(x): i for i, x in enumerate(inputs.values())}
        computed = {id(x): x for x in self.outputs if id(x) not in passed}
        places = passed | {key: len(inputs) + i for i, key in enumerate(computed)}
        #: For each tensor of the result, its position among the inputs followed by the computed outputs.
        self._places = None if len(computed) == len(self.outputs) else [places[id(x)] for x in self.outputs]
        self.function = Differentiable(tracer, [], dict(inputs), list(computed.values()), written)
        self._guard: Callable[..., bool] | None = None
        steps = self.function.graph.steps
        #: The position of the first step that is a callback or holds one. Those may change any state.
        self._first_callback = next(
            (i for i, step in enumerate(steps) if any(map(_is_callback, all_steps([step])))), None
        )
        has_effects = any(isinstance(getattr(step, "op", None), Effect) for step in all_steps(steps))
        self._sealed = self._sealed if has_effects else []
        self._needs_preparing = self._distinct is not None or bool(self._flags or self._differentiated or self._sealed)
        self.has_callbacks, self.draws = self._first_callback is not None, any(step.is_random for step in steps)

    def recognized_among(self, tensors: list[Tensor]) -> dict[int, int]:
        """By position, the ids of those tensors of the arguments that the function could recognize."""
        known = self.watch.recognizable
        if not known or known.keys().isdisjoint(map(id, tensors)):
            return {}
        return {i: id(x) for i, x in enumerate(tensors) if id(x) in known}

    def is_current(self, tensors: list[Tensor]) -> bool:
        """Whether all that the function read besides the values of its arguments is as it was."""
        is_same = self.recognized_among(tensors) == self._recognized
        return is_same and self.watch.is_current() and self._closed.still_fit()

    def from_first_callback(self) -> tuple[object, list[Tensor]]:
        """What a call does from its first callback on: a value to compare, and the closed-over tensors it reads."""
        graph = self.function.graph
        steps = graph.steps[self._first_callback :]
        closed = dict(zip(reversed(graph.inputs), reversed(self._closed.tensors), strict=False))
        reads = [view.buffer for step in steps for view in step.reads()] + [view.buffer for view in graph.outputs]
        return (str(Graph([], steps, graph.outputs)), self._static_result), [closed[x] for x in reads if x in closed]

    def call_if_ready(self, tensors: list[Tensor], tables: Sequence[Table]) -> Any:
        """The quickest way to call, if the tensors are like those of an earlier call, or else `NotImplemented`."""
        inputs = tensors + self._closed.tensors
        if self._guard is None or not self._guard(*inputs) or not self.watch.is_current():
            return NotImplemented
        if self.watch.recognizable and self.recognized_among(tensors):
            return NotImplemented
        outputs = self.function.program(inputs) if self.function.is_direct else self.function(inputs)
        return self.rebuild(iter(self._placed(inputs, outputs)), tables)

    def __call__(self, tensors: list[Tensor], tables: Sequence[Table]) -> Any:
        """The result for arguments with these tensors and tables. With hidden states, a pair of it and their values.

        Raises:
            CannotTrace: Before anything has run, if the graph is not right for the memory or history of these tensors.
        """
        inputs = self.inputs_for(tensors)
        function = self.function
        if function.written and any_overlap(inputs, function.written):
            raise CannotTrace("it writes into a tensor that shares its memory with another that it uses. Pass clones")
        if self._differentiated and hides_history(inputs, [inputs[i] for i in self._differentiated]):
            raise CannotTrace(HIDDEN_HISTORY)
        for i, flag in self._flags.items():
            inputs[i].requires_grad_(flag)
        for sealed, table in zip(self._sealed, tables, strict=False):
            sealed.last_call.table = table
        outputs = function(inputs)
        if function.is_tracked:
            warn_if_history_grows(inputs, outputs)
        elif not (self._needs_preparing or function.written or self.has_callbacks):
            if not function.is_direct or all(as_input(x, None) is x for x in inputs):
                self._guard = _torch.tensor_guard(inputs)
        return self.rebuild(iter(self._placed(inputs, outputs)), tables)

    def inputs_for(self, tensors: list[Tensor]) -> list[Tensor]:
        """What `function` takes, for arguments with these tensors."""
        return (tensors if self._distinct is None else [tensors[i] for i in self._distinct]) + self._closed.tensors

    def _placed(self, inputs: list[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return outputs if self._places is None else list(map([*inputs, *outputs].__getitem__, self._places))


def _is_callback(step: Step) -> bool:
    return isinstance(effect := getattr(step, "op", None), Effect) and effect.kind == "callback"


def _call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    modes = _torch.global_modes()
    try:
        result = fn(*args, **kwargs)
    except RuntimeError as error:
        if "leaf Variable that requires grad" in str(error):  # a placeholder is a leaf, and its tensor may be none
            raise CannotTrace(_WRITES_WITH_GRADIENT) from None
        raise
    if _torch.global_modes() != modes:
        raise CannotTrace("it changes grad mode, the default dtype or another setting of torch. Use a with block")
    return result


def _roots(fn: Callable[..., Any], call: Call) -> list[tuple[str, object]]:
    """What the traced code starts from, by name: the function, and the objects and classes among its arguments."""
    roots: list[tuple[str, object]] = [(name_of(fn), fn)]
    for name, value in call.by_name(fn).items():
        flat = Flat(value)
        roots += [(name, each) for each in (*flat.objects, *_classes_among(flat.key))]
    return roots


def _classes_among(key: object) -> list[type]:
    if isinstance(key, (list, tuple)):
        return [kind for part in key for kind in _classes_among(part)]
    return [key] if isinstance(key, type) else []


def _placeholders(tracer: Tracer, tensors: list[Tensor], kept_ids: Collection[int]) -> list[Tensor]:
    """One for each tensor of the arguments that is not kept. A tensor that is given twice gets the same one."""
    made = {id(x): x for x in tensors if id(x) in kept_ids}
    for x in tensors:
        if id(x) not in made:
            tracer.check_plain(x)
            made[id(x)] = input_placeholder(tracer.root, x)
            vars(made[id(x)]).update(vars(x))
            tracer.note_input(made[id(x)])
    return [made[id(x)] for x in tensors]


def _attributes(x: Tensor) -> dict[str, int]:
    """The identity of each attribute of a placeholder. Those with an underscore may be torch's bookkeeping."""
    return {name: id(value) for name, value in vars(x).items() if not name.startswith("_")}


class _Copies:
    """The dataclasses and tensors among the traced arguments. A change to one would not reach the caller's."""

    def __init__(self, arguments: Any, placeholders: list[Tensor]) -> None:
        self._placeholders, self._attributes = placeholders, list(map(_attributes, placeholders))
        self._before: list[Flat] = []
        map_structure(lambda leaf: self._before.append(Flat(leaf)) if is_open_dataclass(leaf) else None, arguments)

    def require_unchanged(self) -> None:
        if list(map(_attributes, self._placeholders)) != self._attributes:
            raise CannotTrace("it sets an attribute of a tensor that it is given. Return the value")
        for before in self._before:
            after = Flat(before.value)
            if (before.key, list(map(id, before.tensors))) != (after.key, list(map(id, after.tensors))):
                kind = type(before.value).__name__
                raise CannotTrace(f"it changes a field of the {kind} that it is given. Return a new one")


def _copier(objects: list[object], watch: Watch) -> Callable[[Any], Any]:
    """Makes a static part of the result again. What the function built, a caller may change, so each gets its own."""
    made = {
        id(value): {id(part): part for part in search(value, skip=lambda _: False) if watch.has_met(part)}
        for value in objects
        if isinstance(value, (np.ndarray, set, bytearray)) or attributes_of(value)
        if not watch.has_met(value)
    }
    return lambda value: copy.deepcopy(value, made[id(value)].copy()) if id(value) in made else value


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
