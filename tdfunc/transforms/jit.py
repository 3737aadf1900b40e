"""`jit` itself: finding the trace that fits a call, or making one."""

import collections
import contextlib
import dataclasses
import functools
import reprlib
import sys
import threading
import traceback
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, NoReturn, ParamSpec, SupportsIndex, TypeVar, overload

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.backends import choice
from tdfunc.core.contents import ATOMS, Opaque
from tdfunc.errors import show, warn
from tdfunc.graph.operations import Effect
from tdfunc.graph.steps import Loop, all_steps
from tdfunc.keys import Path
from tdfunc.leaves.constant import Constant, same_value
from tdfunc.tracing import context
from tdfunc.tracing.diagnosis import diagnosing
from tdfunc.tracing.flattening import Flat, form_of, leaves_by_path
from tdfunc.tracing.layouts import strides_of
from tdfunc.tracing.python_state import ChangesState, Watch
from tdfunc.tracing.refusals import CannotTrace, without_tracer_frames
from tdfunc.tracing.trace import Call, Trace, name_of
from tdfunc.tree.pytrees import named_after, protected

P = ParamSpec("P")
R = TypeVar("R")

#: How many signatures a function remembers, and how many traces for each, such as one for each `training` mode.
MAX_SIGNATURES, MAX_TRACES_EACH = 64, 4
#: One argument or variable that has caused this many traces is named in a warning.
MANY_TRACES = 8
#: What a running graph raises for a bad index, divisor or value.
_FAILURES = (IndexError, RuntimeError, ValueError)


class _Local(threading.local):
    #: Whether jitted functions run as plain Python, as they do inside `debug.eager`.
    is_off = False


this_thread = _Local()


class _Untraceable(NamedTuple):
    """Stands where a trace could not be made, for as long as the state that led to that stays as it is."""

    watch: Watch

    def is_current(self, tensors: list[Tensor]) -> bool:
        return self.watch.is_current()


@dataclasses.dataclass
class _Signature:
    """What is known about the calls with one signature."""

    traces: list[Trace | _Untraceable] = dataclasses.field(default_factory=list)
    #: How many traces in a row have changed state. One may have filled a cache. After two, no more are made.
    changes: int = 0

    def current_trace(self, tensors: list[Tensor]) -> Trace | _Untraceable | None:
        return next((trace for trace in self.traces if trace.is_current(tensors)), None)

    def add(self, trace: Trace | _Untraceable) -> None:
        self.traces = [trace, *self.traces][:MAX_TRACES_EACH]


_OTHER_CAUSES = "grad mode, autocast, another setting, or which of its tensors are the same one"


class _Argument(NamedTuple):
    """What a trace takes for granted about an argument: as a key, and in words for each leaf."""

    key: list[object]
    leaves: dict[Path, str]

    @staticmethod
    def of(value: object) -> "_Argument":
        flat = Flat(value)
        key = [*flat.key, *map(form_of, flat.tensors), *map(strides_of, flat.tensors)]
        return _Argument(key, {path: _in_words(leaf) for path, leaf in leaves_by_path(value).items()})

    def change_to(self, other: "_Argument") -> str:
        """Words for the first leaf that differs, if any does."""
        for path in self.leaves | other.leaves:
            old, new = self.leaves.get(path, "nothing"), other.leaves.get(path, "nothing")
            if old != new:
                return f"{f' at {show(path)}' if path else ''} from {old} to {new}"
        return ""


_ABSENT = _Argument([], {})


def _in_words(leaf: object) -> str:
    if isinstance(leaf, Tensor):
        notes = [f"strides {strides_of(leaf)}"] * bool(strides_of(leaf)) + ["requires_grad"] * leaf.requires_grad
        return " with ".join([f"{leaf.dtype}{list(leaf.shape)}".removeprefix("torch."), *notes])
    leaf = leaf.data if isinstance(leaf, Constant) else leaf
    return reprlib.repr(leaf) if type(leaf) in ATOMS else f"a {type(leaf).__name__}"


class Traces(Opaque):
    """The traces of one function.

    Attributes:
        causes: For each trace so far, why it was made.
    """

    def __init__(self, fn: Callable[..., Any], backend: choice.NamedBackend) -> None:
        self.fn, self.backend, self._name = fn, backend, name_of(fn)
        self.causes: list[str] = []
        self._signatures: dict[object, _Signature] = {}
        self._last: tuple[list[object], Trace | None] = [], None
        self._lock = threading.RLock()
        self._counts = collections.Counter[str]()
        self._last_arguments: dict[str, _Argument] | None = None
        self._reasons_given: set[str] = set()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden = context.hidden_values() if context.current.hidden else []
        flat = Flat((args, kwargs, hidden) if kwargs or hidden else args)
        static, tensors = flat.key, flat.tensors
        if len(set(map(id, tensors))) != len(tensors):  # which tensors are the same one is static too
            static.append(tuple(map(list(map(id, tensors)).index, map(id, tensors))))
        static += len(kwargs), len(hidden), _torch.global_modes()
        for setting in context.SETTINGS:
            static.append(setting())

        last_static, trace = self._last
        result, generator_state = NotImplemented, None
        if trace is not None and static == last_static:
            try:
                generator_state = torch.get_rng_state() if trace.draws else None
                result = trace.call_if_ready(tensors, flat.tables)
            except _FAILURES as error:
                self._raise_with_its_place(error, trace, Call(args, kwargs, hidden), generator_state)
        if result is NotImplemented:
            result = self._find_and_call(flat, Call(args, kwargs, hidden))
        if result is NotImplemented:
            return self.fn(*protected(args), **protected(kwargs))
        if hidden:
            result, hidden = result
            context.set_hidden_values(hidden)
        return result

    def _find_and_call(self, flat: Flat, call: Call) -> Any:
        """The result of the trace for this call, or `NotImplemented` if the function must run as it is."""
        key = (*flat.key, *map(form_of, flat.tensors), *map(strides_of, flat.tensors))
        signature = self._signatures.get(key)
        trace = (signature and signature.current_trace(flat.tensors)) or self._new_trace(key, call, flat.tensors)
        if not isinstance(trace, Trace):
            return NotImplemented
        if trace.watch.change is None:
            self._last = flat.key, trace
        generator_state = torch.get_rng_state() if trace.draws else None
        try:
            result = trace(flat.tensors, flat.tables)
        except CannotTrace as reason:
            trace.watch.undo()
            self._say_why(reason)
            return NotImplemented
        except _FAILURES as error:
            self._raise_with_its_place(error, trace, call, generator_state)
        if trace.has_callbacks and trace.watch.change is None and not trace.watch.is_current():
            self._require_unaffected(trace, call)
        return result

    def _trial(self, call: Call, around: Any = contextlib.nullcontext) -> Trace | None:
        """One more trace, which is not kept and changes nothing."""
        with contextlib.suppress(CannotTrace, Exception):
            return Trace(self.fn, call, Watch(is_trial=True), self.backend.decompositions(), around)
        return None

    def _raise_with_its_place(self, error: Exception, trace: Trace, call: Call, generator_state: Any) -> NoReturn:
        """A graph knows only the line of a failure. Run the call again with checks that find its member and step."""
        is_placed = any(frame.f_code is Effect.__call__.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))
        if is_placed or trace.watch.change is not None or (again := self._trial(call, diagnosing)) is None:
            raise error
        graph = again.function.graph
        has_loops = any(isinstance(step, Loop) for step in all_steps(graph.steps))
        program = (self.backend if has_loops else choice.BACKENDS["replay"]).build(graph)
        with torch.random.fork_rng([], enabled=generator_state is not None):
            if generator_state is not None:
                torch.set_rng_state(generator_state)
            try:
                program(again.function.as_inputs(again.inputs_for(Flat(tuple(call)).tensors)))
            except _FAILURES as placed:
                raise placed from None
        raise error

    def _require_unaffected(self, trace: Trace, call: Call) -> None:
        """A callback has changed state that the function can read. Raise if that mattered to the rest of the call."""
        culprit, again = trace.watch.first_change(), self._trial(call)
        if again is not None:
            (ours, our_tensors), (theirs, their_tensors) = trace.from_first_callback(), again.from_first_callback()
            if (
                ours == theirs
                and len(our_tensors) == len(their_tensors)
                and all(map(same_value, our_tensors, their_tensors))
            ):
                return
        raise RuntimeError(
            f"tdfunc.jit: a callback changed {culprit}, and the rest of {self._name} depends on that, but was compiled "
            "for its old value. Keep it in a tensor that the function computes, or change it between calls."
        )

    def _new_trace(self, key: object, call: Call, tensors: list[Tensor]) -> Trace | _Untraceable | None:
        with self._lock:
            signature = self._signatures.setdefault(key, _Signature())
            if len(self._signatures) > MAX_SIGNATURES:
                del self._signatures[next(iter(self._signatures))]
            found = signature.current_trace(tensors)  # another thread may have been first
            if found is not None or signature.changes > 1:
                return found
            self._note_cause(signature, call)
            watch = Watch()
            try:
                trace = Trace(self.fn, call, watch, self.backend.decompositions())
                if recognized := trace.recognized_among(tensors):
                    watch.undo()
                    watch = Watch()
                    trace = Trace(self.fn, call, watch, self.backend.decompositions(), recognized=recognized)
            except ChangesState as change:
                signature.changes += 1
                if signature.changes > 1 or not change.may_settle:
                    self._say_why(change)
                return None
            except CannotTrace as reason:
                self._say_why(reason)
                signature.add(_Untraceable(watch))
                return None
            signature.changes = 0 if watch.change is None else signature.changes + 1
            if signature.changes > 1:
                self._say_why(watch.change)
            trace.function.build((choice.BACKENDS["replay"] if signature.changes > 1 else self.backend).build)
            if watch.change is None:
                signature.add(trace)
            return trace

    def _say_why(self, reason: object) -> None:
        if str(reason) not in self._reasons_given:
            warn(f"tdfunc.jit: {self._name} runs as plain Python, since {reason}.")
            self._reasons_given.add(str(reason))

    def _note_cause(self, signature: _Signature, call: Call) -> None:
        """Find out what differs from the last trace, and warn if that keeps happening."""
        arguments = {name: _Argument.of(value) for name, value in call.by_name(self.fn).items()}
        last, self._last_arguments = self._last_arguments, arguments
        if last is None or signature.changes:
            self.causes.append("the first call" if last is None else "the last trace changed Python state")
            return
        if signature.traces:
            culprits = {signature.traces[0].watch.first_change() or "a tensor that it closes over": ""}
        else:
            pairs = {name: (last.get(name, _ABSENT), arguments.get(name, _ABSENT)) for name in arguments | last}
            culprits = {f"the argument {name}": a.change_to(b) for name, (a, b) in pairs.items() if a.key != b.key}
        causes = [f"{culprit} changed{how}" for culprit, how in (culprits or {_OTHER_CAUSES: ""}).items()]
        self.causes.append(", and ".join(causes))
        self._counts.update(list(culprits))
        for culprit in culprits:
            if self._counts[culprit] == MANY_TRACES:
                warn(
                    f"tdfunc.jit: {self._name} has been traced {MANY_TRACES} times because {culprit} keeps changing. "
                    "Pass what changes as a tensor argument, and keep its shape and dtype the same."
                )


class _LeftBehind(list[Any]):
    """A list that is empty after it has been pickled."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return list, ()


class Jitted:
    """What `jit` returns. It binds, copies and pickles as its function does, and leaves its traces behind."""

    __wrapped__: Callable[..., Any]
    __qualname__: str

    def __init__(self, fn: Callable[..., Any], options: dict[str, Any], backend: choice.NamedBackend) -> None:
        self._options, self.traces = options, Traces(fn, backend)
        named_after(fn, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fn = self.__wrapped__
        if torch.compiler.is_compiling() or context.current.tracer is not None or _torch.is_intercepted():
            return fn(*protected(args), **protected(kwargs))
        if this_thread.is_off or fn is not self.traces.fn:  # `nn.call` points a copy at other tensors, for one call
            return fn(*protected(args), **protected(kwargs))
        try:
            return self.traces.call(args, kwargs)
        except Exception as error:
            error.__traceback__ = without_tracer_frames(error.__traceback__)
            raise

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"tdfunc.jit({name_of(self.__wrapped__)})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        path = getattr(self, "__qualname__", "").split(".")
        if functools.reduce(lambda x, name: getattr(x, name, None), path, sys.modules.get(self.__module__)) is not self:
            return functools.partial(jit, **self._options), (self.__wrapped__,)
        return (self._unpickle, ()) if int(protocol) >= 4 else self.__qualname__

    @functools.cached_property
    def _unpickle(self) -> Callable[[], Callable[..., Any]]:
        """Stands in for a decorated function, whose name is taken. pickle stores its name, and cloudpickle its code."""
        itself, fn, options = _LeftBehind([self]), self.__wrapped__, self._options

        def unpickle() -> Callable[..., Any]:
            return itself[0] if itself else jit(fn, **options)

        unpickle.__module__, unpickle.__qualname__ = self.__module__, f"{self.__qualname__}._unpickle"
        return unpickle


def backend_for(compile: bool, backend: str | None) -> choice.NamedBackend:
    """The back end that these arguments of `jit` ask for."""
    if backend is None:
        return (
            choice.NamedBackend(choice.compiled, choice.BACKENDS["native"].decompositions)
            if compile
            else choice.BACKENDS["replay"]
        )
    if backend not in choice.BACKENDS:
        raise ValueError(f"backend is one of {list(choice.BACKENDS)} or None, not {backend!r}.")
    if not compile:
        raise ValueError(f"compile=False replays the graph, so it cannot go with backend={backend!r}. Leave one out.")
    return choice.BACKENDS[backend]


@overload
def jit(fn: Callable[P, R], *, compile: bool = True, backend: str | None = None) -> Callable[P, R]: ...
@overload
def jit(*, compile: bool = True, backend: str | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def jit(
    fn: Callable[..., Any] | None = None, *, compile: bool = True, backend: str | None = None
) -> Callable[..., Any]:
    """Trace `fn` once for each signature, and compile it, loops and branches included.

    >>> @tdfunc.jit
    ... def returns(rewards):
    ...     return tdfunc.scan(lambda total, reward: (reward + total / 2,) * 2, 0.0, rewards, reverse=True)[1]
    >>> returns(torch.tensor([1.0, 0.0, 4.0]))
    tensor([2., 2., 4.])

    Each call gives what `fn` would. Tensors are traced, whether they are passed or closed over. Everything else is
    static: another structure, shape, dtype or Python value means another trace. A function that changes Python state
    runs as it is, with a warning. Under `vmap`, `grad`, another `jit` or `torch.compile`, `fn` runs inline.

    Args:
        fn: Takes and returns any pytrees. Without it, `jit` returns a decorator.
        compile: With `False`, replay the traced graph with torch's own kernels, which needs no compiler.
        backend: `"native"` is tdfunc's compiler for the CPU, and `"inductor"` is torch's. By default, the device of the
            tensors decides.

    Returns:
        A function with the arguments and results of `fn`. `.backward()` passes through it, threads may share it, and it
        can be copied and pickled if `fn` can.
    """
    if fn is None:
        return functools.partial(jit, compile=compile, backend=backend)
    if not callable(fn):
        raise TypeError(f"jit takes a function or a module, not a {type(fn).__name__}. Pass options by keyword.")
    if torch.compiler.is_compiling():
        return fn
    return Jitted(fn, {"compile": compile, "backend": backend}, backend_for(compile, backend))
