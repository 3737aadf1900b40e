"""Seeing which attributes of the user's objects a trace uses.

Without this, a method of a trainer would depend on all that the trainer keeps, such as its count of steps. For the
length of a trace, a class has a `__getattribute__` and a `__setattr__` that report to the tracing thread, and otherwise
do what its own did.
"""

import sys
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any, TypeAlias

import torch

#: Is told the object, the name of the attribute, and the frame that uses it.
Listener: TypeAlias = Callable[[Any, str, FrameType], None]

#: The flag of a class that cannot be changed, as most that are written in C.
IMMUTABLE_TYPE = 1 << 8
_SPIED_METHODS = ("__getattribute__", "__setattr__")
_lock = threading.RLock()


class _Local(threading.local):
    listener: Listener | None = None


this_thread = _Local()


class _SpiedModule(ModuleType):
    """The class of a Python module while it is spied on."""


#: For each class or module, how many traces spy on it, and the methods of its own that have made way.
_spied: dict[int, tuple[int, dict[str, Any]]] = {}


def type_of(value: object) -> type:
    """The type that `value` has when nothing spies on it."""
    return ModuleType if type(value) is _SpiedModule else type(value)


def without_spies(kind: type) -> dict[str, Any]:
    """`vars(kind)` as it is when nothing spies on it."""
    with _lock:
        if id(kind) not in _spied:
            return dict(vars(kind))
        own = _spied[id(kind)][1]
        return {name: own.get(name, x) for name, x in vars(kind).items() if name in own or name not in _SPIED_METHODS}


def lookup(kind: type, name: str) -> Any:
    """What a class or its bases define under `name`, apart from spies, or `None`."""
    for base in kind.__mro__:
        members = without_spies(base) if name in _SPIED_METHODS and id(base) in _spied else vars(base)
        if name in members:
            return members[name]
    return None


def _is_written_in_c(kind: type) -> bool:
    return bool(kind.__flags__ & IMMUTABLE_TYPE) or isinstance(vars(kind).get("__new__"), BuiltinFunctionType)


def can_spy_on(kind: type) -> bool:
    """Whether all that an instance holds is in its attributes, and each read of one must pass a spy."""
    if kind is object or any(map(_is_written_in_c, kind.__mro__[:-1])):
        return False
    is_plain = lookup(kind, "__getattribute__") is object.__getattribute__
    return is_plain and lookup(kind, "__getattr__") in (None, torch.nn.Module.__getattr__)


def _spy_for(kind: type, method: str, own: Any) -> Callable[..., Any]:
    def spy(self: Any, name: str, /, *value: Any) -> Any:
        if (listener := this_thread.listener) is not None:
            listener(self, name, sys._getframe(1))
        return own(self, name, *value) if own else getattr(super(kind, self), method)(name, *value)

    return spy


def _install(kind: type) -> dict[str, Any]:
    own = {method: vars(kind)[method] for method in _SPIED_METHODS if method in vars(kind)}
    for method in _SPIED_METHODS:
        type.__setattr__(kind, method, _spy_for(kind, method, own.get(method)))
    return own


_install(_SpiedModule)


def start_spying(target: Any) -> None:
    """Report the attributes that are used of a plain Python module, or of the instances of a class."""
    with _lock:
        count, own = _spied.get(id(target), (0, {}))
        if not count and isinstance(target, type):
            own = _install(target)
        elif not count:
            target.__class__ = _SpiedModule
        _spied[id(target)] = count + 1, own


def stop_spying(target: Any) -> None:
    """The inverse of `start_spying`."""
    with _lock:
        count, own = _spied.pop(id(target))
        if count > 1:
            _spied[id(target)] = count - 1, own
        elif type(target) is _SpiedModule:
            ModuleType.__setattr__(target, "__class__", ModuleType)
        elif isinstance(target, type):
            for method in _SPIED_METHODS:
                if method in own:
                    type.__setattr__(target, method, own[method])
                else:
                    type.__delattr__(target, method)
