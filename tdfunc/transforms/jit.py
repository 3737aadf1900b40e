"""`jit` itself: finding the trace that fits a call, or making one."""

import collections
import inspect
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

import torch

from tdfunc import _torch
from tdfunc.errors import warn
from tdfunc.tracing import context
from tdfunc.tracing.flattening import Flat, form_of
from tdfunc.tracing.python_state import Watch
from tdfunc.tracing.refusals import CannotTrace, without_tracer_frames
from tdfunc.tracing.trace import Trace
from tdfunc.tree.pytrees import named_after, protected

P = ParamSpec("P")
R = TypeVar("R")

#: How many signatures a function remembers, and how many traces for each, such as one for each `training` mode.
MAX_SIGNATURES, MAX_TRACES_EACH = 64, 4
#: One argument or variable that has caused this many traces is named in a warning.
MANY_TRACES = 8


class _Entry(NamedTuple):
    watch: Watch
    #: `None` if the function cannot be traced, and runs as it is.
    trace: Trace | None

    def is_current(self) -> bool:
        return self.watch.first_change() is None and (self.trace is None or self.trace.closed_over_tensors_fit())


class _Cache:
    """The traces of one function."""

    def __init__(self, fn: Callable[..., Any], compile: bool) -> None:
        self.fn, self.compile, self.name = fn, compile, getattr(fn, "__name__", type(fn).__name__)
        self.entries: dict[object, list[_Entry]] = {}
        self._last: tuple[list[object], _Entry] = [], _Entry(Watch(), None)
        self._lock = threading.RLock()
        self._causes = collections.Counter[str]()
        self._last_arguments: dict[str, list[object]] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden = context.hidden_values() if context.current.hidden else []
        signature = Flat((args, kwargs, hidden))
        static, tensors = signature.key, signature.tensors
        if len(set(map(id, tensors))) != len(tensors):  # which tensors are the same one is static too
            static.append(tuple(map(list(map(id, tensors)).index, map(id, tensors))))
        static.append(_torch.global_modes())
        for setting in context.SETTINGS:
            static.append(setting())

        last_static, entry = self._last
        result = NotImplemented
        if static == last_static and entry.trace is not None and entry.watch.first_change() is None:
            result = entry.trace.call_if_ready(tensors, signature.tables)
        if result is NotImplemented:
            key = (*static, *map(form_of, tensors))
            found = next(filter(_Entry.is_current, self.entries.get(key, ())), None)
            entry = found or self._add_entry(key, signature, (args, kwargs, hidden))
            self._last = static, entry
            if entry.trace is None:
                return self.fn(*protected(args), **protected(kwargs))
            result = entry.trace(tensors, signature.tables)
        if hidden:
            result, hidden = result
            context.set_hidden_values(hidden)
        return result

    def _add_entry(self, key: object, signature: Flat, call: Any) -> _Entry:
        with self._lock:
            earlier = self.entries.get(key, [])
            if (entry := next(filter(_Entry.is_current, earlier), None)) is not None:  # another thread was first
                return entry
            self._count_cause(earlier, *call[:2])
            watch = Watch()
            watch.add(self.fn, self.name)
            for value in signature.objects:
                watch.add(value, type(value).__name__)
            for kind in _classes_among(signature.key):  # for the methods of tensorclasses and the like
                watch.add(kind, kind.__name__)
            try:
                entry = _Entry(watch, Trace(self.fn, call, signature, watch, self.compile))
            except CannotTrace as reason:
                warn(f"tdfunc.jit: {self.name} runs as plain Python, since {reason}.")
                entry = _Entry(watch, None)
            self.entries[key] = [entry, *earlier][:MAX_TRACES_EACH]
            if len(self.entries) > MAX_SIGNATURES:
                del self.entries[next(iter(self.entries))]
            return entry

    def _count_cause(self, earlier: list[_Entry], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Find out what differs from the last trace, and warn if that keeps happening."""
        arguments = {name: _key_of(value) for name, value in _by_name(self.fn, args, kwargs).items()}
        causes = [
            f"the argument {name}" for name, key in arguments.items() if self._last_arguments.get(name, key) != key
        ]
        if earlier:
            causes = [earlier[0].watch.first_change() or "a tensor that it closes over"]
        self._last_arguments = arguments
        self._causes.update(causes)
        for cause in causes:
            if self._causes[cause] == MANY_TRACES:
                warn(
                    f"tdfunc.jit: {self.name} has been traced {MANY_TRACES} times because {cause} keeps changing. "
                    "Pass what changes as a tensor argument, and keep its shape and dtype the same."
                )


def _classes_among(key: object) -> list[type]:
    if isinstance(key, (list, tuple)):
        return [kind for part in key for kind in _classes_among(part)]
    return [key] if isinstance(key, type) else []


def _key_of(value: object) -> list[object]:
    signature = Flat(value)
    return [*signature.key, *map(form_of, signature.tensors)]


def _by_name(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(fn).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):  # it has no signature, or the call itself will say what is wrong
        return {str(i): value for i, value in enumerate(args)} | kwargs


@overload
def jit(fn: Callable[P, R], *, compile: bool = True) -> Callable[P, R]: ...
@overload
def jit(*, compile: bool = True) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def jit(fn: Callable[..., Any] | None = None, *, compile: bool = True) -> Callable[..., Any]:
    """Trace `fn` once for each signature, and compile it, loops and branches included.

    >>> @tdfunc.jit
    ... def returns(rewards):
    ...     return tdfunc.scan(lambda total, reward: (reward + total / 2,) * 2, 0.0, rewards, reverse=True)[1]
    >>> returns(torch.tensor([1.0, 0.0, 4.0]))
    tensor([2., 2., 4.])

    Tensors are traced, whether they are passed or closed over. Everything else is static: another structure, shape,
    dtype or Python value means another trace. Under `vmap`, `grad`, another `jit` or `torch.compile`, `fn` runs inline.

    Args:
        fn: Takes and returns any pytrees. Without it, `jit` returns a decorator.
        compile: With `False`, replay the traced graph with torch's own kernels, which needs no compiler.

    Returns:
        A function with the arguments and results of `fn`. `.backward()` passes through it, and threads may share it.
    """
    if fn is None:
        return lambda fn: jit(fn, compile=compile)
    if not callable(fn):
        raise TypeError(f"jit takes a function or a module, not a {type(fn).__name__}. Pass options by keyword.")
    if torch.compiler.is_compiling():
        return fn
    cache = _Cache(fn, compile)

    def jitted(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or context.current.tracer is not None or _torch.is_intercepted():
            return fn(*protected(args), **protected(kwargs))
        try:
            return cache.call(args, kwargs)
        except Exception as error:
            error.__traceback__ = without_tracer_frames(error.__traceback__)
            raise

    return named_after(fn, jitted)
