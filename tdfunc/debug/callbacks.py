"""Python code that sees the real values of a running program: callbacks, prints and checks."""

import builtins
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.errors import CheckError
from tdfunc.tracing import context
from tdfunc.tracing.effects import Place, fail_if, for_each_member, require
from tdfunc.tracing.flattening import unsealed
from tdfunc.transforms.traced_loops import tensors_like, with_tensors
from tdfunc.tree.base import Tree
from tdfunc.tree.pytrees import PyTree, describe, map_structure, protected


class _Shown:
    """A tensor or a tree in a format. A tensor without dims is a number, and a format applies to each element."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __format__(self, spec: str) -> str:
        x = self._value
        if isinstance(x, Tree):
            return f"{{{', '.join(f'{key}: {_shown(x[key]):{spec}}' for key in x.keys())}}}" if spec else str(x)
        if not x.ndim:
            return format(x.item(), spec or (".6g" if x.is_floating_point() else ""))
        return f"[{', '.join(format(_Shown(row), spec) for row in x)}]" if spec else str(x)

    def __repr__(self) -> str:
        return format(self)

    def __getitem__(self, index: Any) -> object:
        return _shown(self._value[index])

    def __getattr__(self, name: str) -> object:
        return _shown(getattr(self._value, name))


def _shown(value: object) -> object:
    return _Shown(value) if isinstance(value, (Tensor, Tree)) else value


def _formatted(text: str, *args: PyTree, **kwargs: PyTree) -> str:
    args, kwargs = map_structure(_shown, (args, kwargs))
    return text.format(*args, **kwargs)


def _require_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f'{what} is a string with fields, as in "loss {{}}", not {describe(text)}.')


def callback(fn: Callable[..., object], *args: PyTree) -> None:
    """Call `fn` with the real values of `args` each time that this line runs, also inside `jit`.

    >>> totals = []
    >>> def step(total, x):
    ...     tdfunc.debug.callback(totals.append, total + x)
    ...     return total + x, None
    >>> _ = tdfunc.jit(lambda xs: tdfunc.scan(step, xs[0] * 0, xs), compile=False)(torch.ones(3))
    >>> totals
    [tensor(1.), tensor(2.), tensor(3.)]

    Calls come in order: once for each step of a loop, and for each member of a `vmap` that has come this way. A
    backward pass repeats none. What `fn` raises comes out of the call.

    Args:
        fn: Ordinary Python code. It may keep its tensors, which are copies, and change any state.
        args: Any pytrees.

    Returns:
        Nothing. What `fn` returns is dropped.
    """
    if not callable(fn):
        raise TypeError(f"debug.callback takes a function and then its arguments, not {describe(fn)}.")
    if torch.compiler.is_compiling():
        return torch.compiler.disable(callback)(fn, *args)
    if context.current.is_diagnosing or _torch.is_recomputing():  # it has been called already
        return
    args = protected(args)  # the caller may go on to change its mutable trees and dicts
    for_each_member("callback", lambda _, own: fn(*unsealed(with_tensors(args, own))), tensors_like(args, args))


def print(format: str, *args: PyTree, **kwargs: PyTree) -> None:
    """Print `format.format(*args, **kwargs)` with real values, each time that this line runs, also inside `jit`.

    >>> def halved(x):
    ...     tdfunc.debug.print("half of {} is {half:.2f}", x, half=x / 2)
    ...     return x / 2
    >>> _ = tdfunc.vmap(halved)(torch.tensor([1, 3]))
    half of 1 is 0.50
    half of 3 is 1.50

    Args:
        format: As for `str.format`. It must not be an f-string, which would read the values too early.
        args: Any pytrees. A format such as `:.2f` applies to each element of a tensor.
        kwargs: Likewise, by name.

    Returns:
        Nothing.
    """
    _require_text(format, "debug.print's first argument")
    callback(lambda args, kwargs: builtins.print(_formatted(format, *args, **kwargs)), args, kwargs)


def check(condition: Tensor | bool, message: str, /, **values: PyTree) -> None:
    """Raise `tdfunc.CheckError` if an element of `condition` is false. Inside `jit`, the test is compiled.

    >>> def root(x):
    ...     tdfunc.debug.check(x >= 0, "{x} has no root", x=x)
    ...     return x.sqrt()
    >>> tdfunc.vmap(root)(torch.tensor([4.0, -1.0]))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    tdfunc.CheckError: -1 has no root, in member 1, at...

    Args:
        condition: A bool, or a boolean tensor of any shape.
        message: A format for `values`. The error adds the line, the member and the step.
        values: Any pytrees. The message gets those of the first member that fails.

    Returns:
        Nothing.
    """
    _require_text(message, "debug.check's message")
    valid = torch.as_tensor(condition)
    if valid.dtype != torch.bool:
        raise TypeError(f"debug.check takes a boolean condition, not {describe(condition)}. Compare it, as in x > 0.")
    if torch.compiler.is_compiling():
        return require(valid, CheckError, message)
    values = protected(values)

    def error(place: Place, own: list[Tensor]) -> CheckError:
        text = _formatted(message, **unsealed(with_tensors(values, own))) if values else message
        return CheckError(f"{text}, {place}")

    fail_if(~valid.all(), error, tensors_like(values, values))
