"""The one table of stand-ins for torch's functions, and the function mode that calls them.

A row has a function, its stand-in, and a condition that says when the stand-in applies. `vmap`, `grad`, `jit`,
`nn.call` and `random.use` all open the same mode, so a function is treated alike wherever it is called. The rows are
in `tdfunc.stand_ins`, and in the higher layers whose tools they need.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from tdfunc import _torch
from tdfunc.tracing.context import is_tracing
from tdfunc.tree.base import Tree

Function: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Function)

# The conditions that several families share.


def transformed() -> bool:
    """Under `vmap`, `grad` or any other transform of `torch.func`."""
    return _torch.is_transformed()


def mapped() -> bool:
    """Under `vmap`."""
    return _torch.vmap_levels() > 0


def traced() -> bool:
    """Inside `jit`."""
    return not torch.compiler.is_compiling() and is_tracing()


def unreadable() -> bool:
    """Where Python may be unable to read a tensor: inside `jit`, or under a transform outside `torch.compile`."""
    return not torch.compiler.is_compiling() and (is_tracing() or _torch.is_transformed())


# The table.


class Row(NamedTuple):
    stand_in: Function
    when: Callable[[], bool]


#: The rows for each function. Where several apply, the last is called, and its `original` leads to the one before.
_TABLE: list[list[Row]] = []
#: Where in the table each function has its rows.
_positions: dict[Any, int] = {}
#: For each `autograd.Function` that has rows, which are under its `forward`, the `apply` that looks them up.
_patched_apply: dict[Any, Any] = {}


def stand_in(*functions: Any, when: Callable[[], bool]) -> Callable[[F], F]:
    """A decorator that adds a row for each function. The stand-in takes the original, and then the call's arguments.

    A function is one that function modes see, an `autograd.Function`, or the `forward` of a layer. A stand-in's own
    calls go straight to torch, unless it opens `standing_in()`.
    """

    def add(replacement: F) -> F:
        for function in functions:
            key = function
            if isinstance(function, type) and issubclass(function, torch.autograd.Function):
                key, _patched_apply[function] = function.forward, classmethod(functools.partial(_apply, function))
            if key not in _positions:
                _positions[key] = len(_TABLE)
                _TABLE.append([])
            _TABLE[_positions[key]].append(Row(replacement, when))
        return replacement

    return add


@_torch.untraced
def has_stand_in(function: object) -> bool:
    """Whether a function is in the table."""
    return function in _positions


@_torch.untraced
def _position_of(function: object) -> int:
    """`torch.compile` takes this for a constant. In a dict it would look at every key, and cannot compare some."""
    return _positions[function]


def resolved(function: Any, original: Function | None = None) -> Function:
    """What to call here and now for a function of the table."""
    found = original or function
    for row in _TABLE[_position_of(function)]:
        if row.when():
            found = functools.partial(row.stand_in, found)
    return found


def _no_override(*args: object) -> bool:
    return False


def _run_body(body: Function, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with standing_in():
        return body(*args, **kwargs)


def look_inside(*functions: Any, when: Callable[[], bool]) -> None:
    """Add rows that let the stand-ins apply to the calls inside some of torch's Python functions.

    A mode is off inside a function that it intercepts. So this opens it again, and runs a copy that does not ask it.
    """
    for fn in functions:
        checks = {name: _no_override for name in fn.__globals__ if name.startswith("has_torch_function")}
        body = FunctionType(fn.__code__, fn.__globals__ | checks, fn.__name__, fn.__defaults__, fn.__closure__)
        body.__kwdefaults__ = fn.__kwdefaults__
        stand_in(fn, when=when)(functools.partial(_run_body, body))


# Putting the table in place.

#: The functions of `torch.nn.init` as they were at first. transformers swaps them for wrappers with the same names.
INITIALIZERS = {name: fn for name, fn in vars(torch.nn.init).items() if type(fn) is FunctionType}


class _Patches:
    """Gives the table's `autograd.Function`s another `apply` while any thread has the mode open.

    They raise under transforms before a mode is asked. In all other threads, that `apply` is torch's own.
    """

    def __init__(self) -> None:
        self._lock, self._threads = threading.Lock(), 0

    def add(self, change: int) -> None:
        with self._lock:
            self._threads += change
            if self._threads == 0:
                for kind in _patched_apply:
                    if "apply" in vars(kind):
                        del kind.apply
            elif self._threads == change:
                for kind, apply in _patched_apply.items():
                    kind.apply = apply


def _apply(kind: Any, cls: Any, *args: Any) -> Any:
    parent: Any = super(kind, cls)
    return (resolved(kind.forward, parent.apply) if _torch.is_open(StandInMode) else parent.apply)(*args)


class _Local(threading.local):
    def __init__(self) -> None:
        self.open_modes = 0
        #: What stand-ins keep from one call to the next, by a name of their own, until the outermost mode closes.
        self.notes: dict[str, Any] = {}


_patches, this_thread = _Patches(), _Local()


class _TableLookup(TorchFunctionMode):
    """Calls the stand-ins that apply. `torch.compile` gets just this, since a graph break may part enter from exit."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        key = func
        if type(func) is FunctionType:
            if func.__name__ in INITIALIZERS and func is getattr(torch.nn.init, func.__name__):
                key = INITIALIZERS[func.__name__]
            elif func.__name__ == "unflatten" and torch.compiler.is_compiling():  # it cannot follow the method here
                func = torch.unflatten
            elif torch.compiler.is_compiling() and any([isinstance(arg, Tree) for arg in args]):  # nor `tree / x`
                return Tree.__torch_function__(func, types, args, kwargs)
        if not has_stand_in(key):
            return func(*args, **kwargs) if kwargs else func(*args)
        for kind in types:
            if issubclass(kind, Tree):
                with self:  # a tree calls the function again for each leaf
                    return kind.__torch_function__(func, types, args, kwargs)
        return resolved(key, func)(*args, **(kwargs or {}))


class StandInMode(_TableLookup):
    """Also has the table's `autograd.Function`s looked up, and drops the stand-ins' notes at its end."""

    def __enter__(self) -> "StandInMode":
        this_thread.open_modes += 1
        if this_thread.open_modes == 1:
            _patches.add(1)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        this_thread.open_modes -= 1
        if this_thread.open_modes == 0:
            _patches.add(-1)
            this_thread.notes.clear()


_MODE, _NOTHING = StandInMode(), contextlib.nullcontext()


def standing_in() -> contextlib.AbstractContextManager[object]:
    """A block in which this thread calls the stand-ins that apply."""
    if torch.compiler.is_compiling():
        is_needed = _torch.COMPILER_FOLLOWS_FUNCTION_MODES and not _torch.is_open(_TableLookup)
        return _TableLookup() if is_needed else contextlib.nullcontext()
    return _NOTHING if _torch.is_open(StandInMode) else _MODE


def call_directly(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call code that needs no stand-in, so that the mode does not slow each of its calls of torch."""
    return fn(*args, **kwargs) if torch.compiler.is_compiling() else _torch.call_without(_MODE, fn, *args, **kwargs)
