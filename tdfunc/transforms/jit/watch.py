"""Noticing when the Python state that a trace read has changed, so that its graph is never stale."""

import contextlib
import functools
import operator
import os
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from tdfunc import _torch
from tdfunc.core.node import Node
from tdfunc.core.traverse import entries_of
from tdfunc.leaves.base import Entry
from tdfunc.leaves.constant import Constant
from tdfunc.transforms.jit.signature import ATOMS, static_key

#: A list or dict with more items is data, such as a vocabulary, and costs too much to look through on every call.
MAX_ITEMS = 256
MAX_DEPTH = 12
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_OWN_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_TABLES = (_torch.PARAMETERS, _torch.BUFFERS, _torch.MODULES, _torch.FORWARD_HOOKS, _torch.FORWARD_PRE_HOOKS)
_GONE = object()


class Slot(NamedTuple):
    """`read(holder, key)` gave `value`."""

    read: Callable[[Any, Any], Any]
    holder: Any
    key: Any
    value: Any
    #: How the user would spell it.
    name: str

    def now(self) -> Any:
        try:
            return self.read(self.holder, self.key)
        except (LookupError, ValueError):  # a deleted key, or an emptied cell
            return _GONE

    def holds(self) -> bool:
        now = self.now()
        if now is self.value:
            return True
        return type(now) is type(self.value) and _is_plain_value(now) and static_key(now) == static_key(self.value)


def _is_plain_value(value: object) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and all(map(_is_plain_value, value)))


def _length(holder: Any, key: None) -> int:
    return len(holder)


def _contents(array: np.ndarray, key: None) -> bytes:
    return array.tobytes()


def _entry(tree: Node, key: str) -> Any:
    return entries_of(tree)[key]


def _key_count(tree: Node, key: None) -> int:
    return len(entries_of(tree))


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that a function's code may read."""
    return frozenset(code.co_names).union(*[_names_in(inner) for inner in code.co_consts if type(inner) is CodeType])


def _is_users(file: str | None) -> bool:
    return file is not None and not file.startswith((*_INSTALLED, _OWN_PACKAGE))


class Watch:
    """The variables, attributes and items that a function can reach, with their values when it was traced.

    It follows closures, the globals and methods of the user's own code, modules, containers and plain objects.
    """

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        #: The places in which the trace stored tensors, and which have their old contents again.
        self.undone: list[str] = []
        self._visited: dict[int, object] = {}
        self._checks: list[tuple[Callable[[Any, Any], Any], list[Any], list[Any], list[Any]]] = []

    def _note(self, read: Callable[[Any, Any], Any], holder: Any, key: Any, name: str, depth: int) -> None:
        slot = Slot(read, holder, key, None, name)
        self.slots.append(slot._replace(value=slot.now()))
        self.add(self.slots[-1].value, name, depth + 1)

    def add(self, value: Any, name: str, depth: int = 0) -> None:
        """Watch all that `value` leads to."""
        if type(value) in ATOMS or isinstance(value, Tensor) or depth > MAX_DEPTH or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, FunctionType):
            self._add_function(value, depth)
        elif isinstance(value, MethodType):
            self.add((value.__func__, value.__self__), name, depth)
        elif isinstance(value, functools.partial):
            self.add((value.func, value.args, value.keywords), name, depth)
        elif isinstance(value, Module):
            self._add_module(value, name)
        elif isinstance(value, (Node, Entry)):
            self._add_tree(value, name, depth)
        elif isinstance(value, (list, tuple, dict)):
            self._add_container(value, name, depth)
        elif isinstance(value, np.ndarray):
            if value.size <= MAX_ITEMS and not value.dtype.hasobject:
                self._note(_contents, value, None, name, depth)
        elif isinstance(value, type):
            self._add_class(value, depth)
        elif not isinstance(value, ModuleType):
            self._add_object(value, name, depth)

    def _add_function(self, fn: FunctionType, depth: int) -> None:
        is_users = _is_users(fn.__code__.co_filename)
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            if is_users:
                self._note(getattr, cell, "cell_contents", name, depth)
            else:  # a wrapper such as that of `vmap`, whose variables stay as they are
                self.add(Slot(getattr, cell, "cell_contents", None, name).now(), name, depth)
        if is_users:
            self.add((fn.__defaults__, fn.__kwdefaults__), fn.__name__, depth)
            names = _names_in(fn.__code__)
            for name in sorted(names & fn.__globals__.keys()):
                value = fn.__globals__[name]
                if not isinstance(value, ModuleType):
                    self._note(operator.getitem, fn.__globals__, name, name, depth)
                elif _is_users(getattr(value, "__file__", None)):  # as in `config.rate`
                    for key in sorted(names & vars(value).keys()):
                        self._note(operator.getitem, vars(value), key, f"{name}.{key}", depth)

    def _add_class(self, cls: type, depth: int) -> None:
        for base in cls.__mro__:
            if base.__module__ == "__main__" or _is_users(getattr(sys.modules.get(base.__module__), "__file__", None)):
                for key, value in vars(base).items():
                    if type(value) in (bool, int, float) and not key.startswith("_"):
                        self._note(operator.getitem, vars(base), key, f"{base.__name__}.{key}", depth)
                    elif isinstance(value, (FunctionType, staticmethod, classmethod)):
                        self.add(getattr(value, "__func__", value), key, depth + 1)

    def _add_container(self, value: Any, name: str, depth: int) -> None:
        if len(value) > MAX_ITEMS:
            return
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        if isinstance(value, tuple):
            for key, item in items:
                self.add(item, f"{name}[{key}]", depth + 1)
            return
        self._note(_length, value, None, f"the length of {name}", depth)
        for key, _ in items:
            self._note(operator.getitem, value, key, f"{name}[{key!r}]", depth)

    def _add_tree(self, value: Entry, name: str, depth: int) -> None:
        if isinstance(value, Node) and not value._frozen and type(entries_of(value)) is dict:
            self._note(_key_count, value, None, f"the keys of {name}", depth)
            for key in entries_of(value):
                self._note(_entry, value, key, f"{name}[{key!r}]", depth)
        elif isinstance(value, Constant):
            self.add(value.data, name, depth + 1)

    def _add_object(self, value: object, name: str, depth: int) -> None:
        package = type(value).__module__.partition(".")[0]
        is_ours = type(value).__module__.startswith(__package__ or "")  # the traces of another jitted function
        if package in ("types", "argparse") or not (is_ours or package in sys.stdlib_module_names):
            self.add(type(value), name, depth)
            for key in list(getattr(value, "__dict__", ()))[:MAX_ITEMS]:
                self._note(operator.getitem, vars(value), key, f"{name}.{key}", depth + 2)

    def _add_module(self, module: Module, name: str) -> None:
        state = vars(module)
        self.add(type(module), name)
        for key, value in list(state.items()):
            if key in _TABLES and isinstance(value, dict):
                self._note(_length, value, None, f"the parts of {name}", 0)
                for part in value:
                    self._note(operator.getitem, value, part, f"{name}.{part}", 0)
            elif key == "training" or key not in _torch.MODULE_ATTRIBUTES:
                self._note(operator.getitem, state, key, f"{name}.{key}", MAX_DEPTH - 4)

    def add_module(self, module: Module) -> None:
        """Watch a module that the trace ran."""
        self.add(module, type(module).__name__)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """A block around a trace. Afterwards, the modules that ran in it are watched, and what it changed is not."""
        thread, ran = threading.current_thread(), weakref.WeakValueDictionary[int, Module]()

        def note(module: Module, args: object) -> None:
            if threading.current_thread() is thread:
                ran[id(module)] = module

        try:
            with torch.nn.modules.module.register_module_forward_pre_hook(note):
                yield
        finally:
            changed = [slot for slot in self.slots if not slot.holds()]
            self.slots = [slot for slot in self.slots if slot.holds()]
            leaks = [slot for slot in changed if _holds_traced(slot.holder if slot.read is _length else slot.now())]
            for slot in reversed(leaks):
                _restore(slot)
            self.undone = [slot.name.removeprefix("the length of ") for slot in leaks]
        for module in list(ran.values()):  # the copies that `nn.call` made are gone by now
            self.add_module(module)
        self._visited.clear()
        for read in {slot.read for slot in self.slots}:
            _, *columns, _ = map(list, zip(*[slot for slot in self.slots if slot.read is read], strict=True))
            self._checks.append((read, *columns))  # type: ignore[arg-type]

    def first_change(self) -> str | None:
        """The name of something that has changed since the trace, or `None`."""
        try:
            for read, holders, keys, values in self._checks:
                if not all(map(operator.is_, map(read, holders, keys), values)):
                    break
            else:
                return None
        except (LookupError, ValueError):
            pass
        return next((slot.name for slot in self.slots if not slot.holds()), None)


def _holds_traced(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)) and len(value) <= MAX_ITEMS:
        return any(map(_holds_traced, value.values() if isinstance(value, dict) else value))
    if isinstance(value, Node):
        return _holds_traced(dict(entries_of(value).items()))
    return isinstance(value, Tensor) and _torch.is_fake(torch.func.debug_unwrap(value))


def leads_to_traced(value: object) -> bool:
    """Whether a traced tensor can be reached from `value`."""
    watch = Watch()
    watch.add([value], "")
    return any(_holds_traced(slot.value) for slot in watch.slots)


def _restore(slot: Slot) -> None:
    """Undo the assignment or the append that put a traced tensor into a slot."""
    if isinstance(slot.holder, CellType):
        slot.holder.cell_contents = slot.value
    elif slot.read is not _length:
        slot.holder[slot.key] = slot.value
    elif isinstance(slot.holder, list):
        del slot.holder[slot.value :]
    else:
        for key in list(slot.holder)[slot.value :]:
            del slot.holder[key]
