"""Asking what a trace makes of a function, without running it; and switching `jit` off."""

import collections
import contextlib
import dataclasses
import html
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.backends import choice
from tdfunc.backends.cpu import program
from tdfunc.core.node import Node
from tdfunc.graph.printer import describe_step
from tdfunc.graph.steps import Loop, all_steps
from tdfunc.tracing import context
from tdfunc.tracing.flattening import Flat, SealedTable, rebuilder
from tdfunc.tracing.python_state import Watch
from tdfunc.tracing.refusals import CannotTrace
from tdfunc.tracing.scope import Scope
from tdfunc.tracing.trace import Call, Trace, name_of
from tdfunc.transforms import jit
from tdfunc.tree.pytrees import PyTree, map_structure

_MOST_LISTED = 10


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """A block in which jitted functions run as plain Python in this thread, for `pdb` and `print`.

    >>> with tdfunc.debug.eager():
    ...     tdfunc.jit(lambda x: x.item())(torch.tensor(3))
    3

    Returns:
        A context manager.
    """
    was_off, jit.this_thread.is_off = jit.this_thread.is_off, True
    try:
        yield
    finally:
        jit.this_thread.is_off = was_off


def traces(jitted: Callable[..., Any]) -> list[str]:
    """Why a jitted function was traced, each time so far.

    >>> f = tdfunc.jit(lambda x, gain: x * gain, compile=False)
    >>> _ = f(torch.ones(2), 1), f(torch.zeros(2), 1), f(torch.ones(2), 2)
    >>> tdfunc.debug.traces(f)
    ['the first call', 'the argument gain changed from 1 to 2']

    Args:
        jitted: What `tdfunc.jit` returned, or a method that it decorates.

    Returns:
        A string for each trace, oldest first.
    """
    function = jitted.__func__ if isinstance(jitted, MethodType) else jitted
    if not isinstance(function, jit.Jitted):
        raise TypeError(f"debug.traces takes a function from tdfunc.jit, and {name_of(jitted)} is none.")
    return list(function.traces.causes)


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. It prints as a short report.

    Attributes:
        name: The function's name.
        graph: The traced operations with the user's lines, as text.
        source: The C++, for a graph on the CPU.
        fallbacks: A string for each operation that is left to torch, with its line.
        kernels: The number of loop nests and matrix products in the C++.
        workspace_bytes: The memory that a call needs beside its arguments and results.
        notes: Anything else that makes calls slow, such as a reason to run as plain Python.
    """

    name: str
    graph: str = ""
    source: str = ""
    fallbacks: tuple[str, ...] = ()
    kernels: int = 0
    workspace_bytes: int = 0
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        kernels = f"{self.kernels} kernel{'s' * (self.kernels != 1)}"
        summary = f" {kernels} and a workspace of {_in_units(self.workspace_bytes)}" if self.source else ""
        lines = [f"{self.name} under tdfunc.jit:{summary}", *self.notes]
        if self.fallbacks:
            counts = collections.Counter(self.fallbacks)
            lines.append("Left to torch, at the cost of a call of Python each time:")
            lines += [f"  {text}{f' ({n} times)' * (n > 1)}" for text, n in list(counts.items())[:_MOST_LISTED]]
            lines += [f"  and {len(counts) - _MOST_LISTED} more in .fallbacks"] * (len(counts) > _MOST_LISTED)
        elif self.source:
            lines.append("Nothing is left to torch.")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [(title, text) for title, text in [("graph", self.graph), ("source", self.source)] if text]
        folded = [
            f"<details><summary>{title}</summary><pre>{html.escape(text)}</pre></details>" for title, text in parts
        ]
        return f"<pre>{html.escape(repr(self))}</pre>{''.join(folded)}"


def _in_units(count: int) -> str:
    power = min(3, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.3g} {['bytes', 'kB', 'MB', 'GB'][power]}"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """What `jit` makes of a call. The function is traced, but nothing is compiled, run or changed.

    >>> tdfunc.debug.explain(lambda x: (x.sin() * 2).relu(), torch.ones(64)).kernels
    1

    Args:
        fn: A function, jitted or not.
        args: Its arguments.
        kwargs: Its keyword arguments.

    Returns:
        An object that prints as a short report. It has `.graph` and `.source` as text, `.fallbacks` with a string for
        each operation that is left to torch, `.kernels`, `.workspace_bytes`, and `.notes` on what else is slow.
    """
    if context.is_tracing():
        raise RuntimeError("debug.explain traces a whole call, so it cannot be inside tdfunc.jit. Call it outside.")
    name, watch = name_of(fn), Watch(is_trial=True)
    try:
        trace = Trace(
            fn, Call(args, kwargs, context.hidden_values()), watch, choice.BACKENDS["native"].decompositions()
        )
    except CannotTrace as reason:
        return Explanation(name, notes=(f"It runs as plain Python, since {reason}.",))
    graph, notes = trace.function.graph, []
    if watch.change is not None:
        notes.append(f"Unless it only fills a cache, it runs as plain Python, since {watch.change}.")
    if watch.size > 1000:
        notes.append(f"Each call compares {watch.size:,} Python values that the function can read.")
    buffers = [*graph.inputs, *[result for step in all_steps(graph.steps) for result in step.results]]
    if any(buffer.device.type != "cpu" for buffer in buffers):
        notes.append("Its tensors are not all on the CPU, so torch's own compiler decides on its kernels.")
        return Explanation(name, str(graph), notes=tuple(notes))
    found = program.explain(graph)
    looped = {step.origin for loop in all_steps(graph.steps) if isinstance(loop, Loop) for step in all_steps(loop.body)}
    fallbacks = [describe_step(step) + ", in a loop" * (step.origin in looped) for step in found.fallbacks]
    return Explanation(
        name, str(graph), found.source, tuple(fallbacks), found.kernels, found.workspace_bytes, tuple(notes)
    )


P = ParamSpec("P")
R = TypeVar("R")


def _empty(like: Tensor, device: torch.device | str) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=device)


def _moved(value: PyTree, old: str | None, new: torch.device | str) -> PyTree:
    """Trees that have a device of their own keep it in step with their leaves."""

    def move(leaf: Any) -> Any:
        device = leaf.device if isinstance(leaf, Node) else None  # type: ignore[attr-defined]
        return leaf.to(new) if device is not None and old in (None, device.type) else leaf

    return map_structure(move, value)


@contextlib.contextmanager
def _outside_transforms() -> Iterator[None]:
    with _torch.outside_modes() if _torch.is_transformed() else contextlib.nullcontext():
        with context.setting("only_some", None), context.setting("vmaps", ()):
            yield


def eval_shape(fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """The result of a call with tensors on the `meta` device. No arithmetic is done, and nothing changes.

    >>> tdfunc.eval_shape(lambda x: {"outer": x.outer(x)}, torch.ones(1).expand(10**6))
    {'outer': tensor(..., device='meta', size=(1000000, 1000000))}

    Args:
        fn: Any function that `jit` can trace.
        args: Its arguments. A tensor on the `meta` device stands for one on the default device, so one result of
            `eval_shape` can be the argument of the next.
        kwargs: Its keyword arguments.

    Returns:
        What `fn` would, with the right structure, batch sizes, shapes and dtypes, but no values.
    """
    given, default = Flat((args, kwargs)), torch.get_default_device()
    devices = [default if x.is_meta else x.device for x in given.tensors]

    def run(value: PyTree) -> PyTree:
        flat = Flat(value)
        with context.setting("wants_only_shapes", True):
            blanks = [_empty(x, device) for x, device in zip(flat.tensors, devices, strict=True)]
            args, kwargs = _moved(flat.with_tensors(blanks), "meta", default)
            return fn(*args, **kwargs)

    hidden = context.hidden_values()
    if (tracer := context.current.tracer) is not None:  # the steps go into a scope that no graph gets
        with tracer.inside(Scope(tracer, tracer.scope)):
            result = Flat(context.call_with_hidden(hidden, run, given.value)[0])
        return _moved(result.with_tensors([_empty(x, "meta") for x in result.tensors]), None, "meta")
    sealed = [SealedTable() for _ in given.tables]  # the columns have no values either
    try:
        with _outside_transforms():
            rebuild = rebuilder(given.value, given.tables)
            stand_ins = rebuild(iter([_empty(x, "meta") for x in given.tensors]), sealed)
            keys = [_empty(x, x.device) for x in hidden]
            trace = Trace(run, Call((stand_ins,), {}, keys), Watch(is_trial=True), {})
            shapes = trace.rebuild(iter([_empty(x, "meta") for x in trace.outputs]), sealed)
    except CannotTrace as reason:
        raise RuntimeError(f"tdfunc.eval_shape cannot trace {name_of(fn)}, since {reason}.") from None
    return _moved(shapes[0] if hidden else shapes, None, "meta")
