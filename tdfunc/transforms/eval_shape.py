"""The shapes of a function's results, without computing them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.core.node import Node
from tdfunc.tracing import context
from tdfunc.tracing.flattening import Flat, SealedTable, rebuilder
from tdfunc.tracing.python_state import Watch
from tdfunc.tracing.refusals import CannotTrace
from tdfunc.tracing.scope import Scope
from tdfunc.tracing.trace import Call, Trace, name_of
from tdfunc.tree.pytrees import PyTree, map_structure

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
