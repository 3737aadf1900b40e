"""Stand-ins for what code can ask about a tensor's history and memory.

The wrapper that `vmap` puts around a tensor knows nothing of autograd, which follows the tensor inside it. These give
the answers that each member would have in a loop. What a traced tensor cannot know makes `jit` run plain Python.
"""

import functools
import inspect
from collections.abc import Callable
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.tracing.context import current
from tdfunc.tracing.reach import is_library
from tdfunc.tracing.refusals import CannotTrace
from tdfunc.tracing.stand_in_table import Function, look_inside, stand_in, standing_in, traced, transformed
from tdfunc.tracing.wrappers import at_level

#: The functions that a mode is given when code reads these attributes.
_REQUIRES_GRAD, _IS_LEAF, _GRAD_FN, _DATA = [
    getattr(Tensor, name).__get__ for name in ("requires_grad", "is_leaf", "grad_fn", "data")
]


def _eagerly_transformed() -> bool:
    return not torch.compiler.is_compiling() and transformed()


def _all_members(x: Tensor) -> Tensor:
    """`x` without the wrappers of the innermost `vmap`s."""
    while _torch.is_batched(x):
        x = torch.func.debug_unwrap(x, recurse=False)
    return x


def _is_followed(x: Tensor) -> bool:
    """Whether `x` is mapped, and autograd follows the tensor inside it."""
    return _torch.is_batched(x) and _all_members(x).requires_grad


@stand_in(_REQUIRES_GRAD, when=_eagerly_transformed)
def _requires_grad(original: Function, x: Tensor) -> bool:
    return original(x) or _is_followed(x)


@stand_in(_IS_LEAF, when=_eagerly_transformed)
def _is_leaf(original: Function, x: Tensor) -> bool:
    return original(x) and not _is_followed(x)


@stand_in(_GRAD_FN, when=_eagerly_transformed)
def _grad_fn(original: Function, x: Tensor) -> object:
    if not _is_followed(x):
        return original(x)
    with torch.enable_grad(), _torch.without_transforms():
        return (inner := _all_members(x)).grad_fn or inner.view_as(inner).grad_fn


@stand_in(_DATA, when=_eagerly_transformed)
def _data(original: Function, x: Tensor) -> Tensor:
    return x.detach() if _torch.is_vmapped(x) else original(x)


@stand_in(_DATA.__self__.__set__, when=_eagerly_transformed)
def _set_data(original: Function, x: Tensor, value: Tensor) -> None:
    """`Module.to` assigns each parameter to itself, if it is where it should be."""
    if value is not x:
        original(x, value)


@stand_in(_torch.can_take_data_of, when=_eagerly_transformed)
def _can_take_data_of(original: Function, x: Tensor, value: Tensor) -> bool:
    return value is x or original(x, value)


@stand_in(Tensor.requires_grad_, when=_eagerly_transformed)
def _set_requires_grad(_: Function, x: Tensor, requires_grad: bool = True) -> Tensor:
    """Transforms refuse the method. transformers calls it along with its checkpoints."""
    if _is_followed(x) and not requires_grad:
        raise RuntimeError("only a leaf can stop requiring a gradient. Use detach().")
    if x.requires_grad != requires_grad and not _is_followed(x):
        x.requires_grad = requires_grad
    return x


@stand_in(Tensor.retain_grad, when=_eagerly_transformed)
def _retain_grad(original: Function, x: Tensor) -> None:
    if _is_followed(x):
        raise RuntimeError(
            "under tdfunc.vmap, a member's tensor is gone before its .grad could be read. Add zeros to it that you "
            "pass in, and take their gradient."
        )
    original(x)


@stand_in(Tensor.register_hook, when=_eagerly_transformed)
def _register_hook(original: Function, x: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
    """The hook is mapped over the members' gradients."""
    if not _is_followed(x):
        return original(x, hook)
    while _torch.is_batched(x):
        hook = functools.partial(_run_for_members, hook, _torch.mapped_dim_of(x))
        x = torch.func.debug_unwrap(x, recurse=False)
    if type(x) is torch.nn.Parameter:
        raise RuntimeError(
            "under tdfunc.vmap, a gradient hook on a mapped Parameter would stay on it after the call. Register it "
            "outside vmap, or on weight.view_as(weight)."
        )
    with _torch.without_transforms():
        return original(x, hook)


def _run_for_members(hook: Callable[[Tensor], Tensor | None], dim: int, gradient: Tensor) -> Tensor:
    def run(row: Tensor) -> Tensor:
        with standing_in():
            return row if (changed := hook(row)) is None else changed

    return torch.vmap(run, dim, dim)(gradient)


def _refuse_if_the_user_asks(question: str) -> None:
    """torch and tdfunc ask such things too, but only to choose among ways that give one result."""
    frames = (frame for frame, _ in walk_stack(inspect.currentframe()) if frame.f_globals is not globals())
    asker = next(frame for frame in frames if "torch_function" not in frame.f_code.co_name)
    if not is_library(asker.f_globals.get("__name__")):
        raise CannotTrace(f"it asks {question}, which a trace cannot know. Ask outside, and pass in the answer")


def _stands_for_outside(x: Tensor) -> bool:
    plain = at_level(x, 0)
    return current.tracer is not None and _torch.is_fake(plain) and current.tracer.root.is_input(plain)


@stand_in(_IS_LEAF, _GRAD_FN, when=traced)
def _history_of_an_input(original: Function, x: Tensor) -> object:
    if not transformed() and x.requires_grad and _stands_for_outside(x):
        _refuse_if_the_user_asks("how an argument was computed")
    return original(x)


@stand_in(Tensor.storage_offset, Tensor.is_shared, *_torch.READS_OF_HISTORY, when=traced)
def _memory_of_an_input(original: Function, x: Tensor) -> object:
    if _stands_for_outside(x) or not _torch.is_fake(at_level(x, 0)):
        _refuse_if_the_user_asks("about the memory of a tensor from outside")
    return original(x)


@stand_in(Tensor.data_ptr, Tensor.untyped_storage, when=traced)
def _address(original: Function, x: Tensor) -> object:
    _refuse_if_the_user_asks("where a tensor lies in memory")
    return original(x)


# So that the stand-ins apply in the backward pass of a custom `autograd.Function`, and in hooks.
look_inside(torch.autograd.grad, when=_eagerly_transformed)
