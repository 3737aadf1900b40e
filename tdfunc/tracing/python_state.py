"""The Python state that a trace read, and noticing when it has changed."""

import argparse
import collections
import contextlib
import dis
import functools
import operator
import os
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from tdfunc import _torch
from tdfunc.core.contents import ATOMS
from tdfunc.core.node import Node
from tdfunc.core.traverse import entries_of
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Entry
from tdfunc.tracing.flattening import static_key

# Which names a function's code uses, its inner functions included.


@functools.lru_cache(maxsize=4096)
def names_used_by(code: CodeType, *instructions: str) -> frozenset[str]:
    """The strings that these instructions, such as `"LOAD_GLOBAL"`, are given."""
    own = [each.argval for each in dis.get_instructions(code) if each.opname in instructions]
    inner = [names_used_by(constant, *instructions) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset([name for name in own if isinstance(name, str)]).union(*inner)


# Finding the Python state that a function can read: variables, attributes and items.

#: A list or dict with more items is data, such as a vocabulary, and costs too much to look through on every call.
MAX_ITEMS = 256
#: How many references to follow. One through a library's object counts for several, since those can lead anywhere.
MAX_DEPTH, _LIBRARY_STEP = 24, 4
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_OWN_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TABLES = (_torch.PARAMETERS, _torch.BUFFERS, _torch.MODULES, _torch.FORWARD_HOOKS, _torch.FORWARD_PRE_HOOKS)
#: A string constant counts, since `getattr` may be given it, and so does an assignment, which may have to be undone.
_READS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_CONST", "IMPORT_FROM", "STORE_ATTR")
_NAMESPACES = (ModuleType, SimpleNamespace, argparse.Namespace, collections.UserDict)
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


def length(holder: Any, key: None) -> int:
    """The `Slot.read` that notices new items."""
    return len(holder)


def attribute_count(state: Mapping[str, object], key: None) -> int:
    """`length` for an object's attributes."""
    return len(state)


def _items(values: Iterable[object], key: None) -> tuple[object, ...]:
    return tuple(values)


def _contents(array: np.ndarray, key: None) -> bytes:
    return array.tobytes()


def _entry(tree: Node, key: str) -> Any:
    return entries_of(tree)[key]


def _key_count(tree: Node, key: None) -> int:
    return len(entries_of(tree))


def _is_users(file: str | None) -> bool:
    return file is not None and not file.startswith((*_INSTALLED, _OWN_PACKAGE))


def _is_users_class(cls: type) -> bool:
    return cls.__module__ == "__main__" or _is_users(getattr(sys.modules.get(cls.__module__), "__file__", None))


def _is_read_by_libraries(cls: type) -> bool:
    """Whether code that is not looked through may read the attributes of an instance."""
    neutral = {"torch.nn.modules.module", *sys.stdlib_module_names}
    return any(not _is_users_class(base) and base.__module__ not in neutral for base in cls.__mro__)


class Reachable:
    """The slots that can be reached from some values, through closures, globals, containers, modules and objects.

    Of the user's own objects, only attributes and methods count whose names the reached code mentions. Otherwise a
    method of a trainer would depend on all that the trainer keeps, such as its count of steps.
    """

    def __init__(self, all_attributes: bool = False) -> None:
        self._all_attributes = all_attributes
        self.slots: list[Slot] = []
        self._visited: dict[int, object] = {}
        self._mentioned = {"forward", "training"}
        #: By name, what to do once some code mentions it.
        self._waiting: dict[str, list[Callable[[], None]]] = collections.defaultdict(list)

    def _note(self, read: Callable[[Any, Any], Any], holder: Any, key: Any, name: str, depth: int) -> None:
        slot = Slot(read, holder, key, None, name)
        self.slots.append(slot._replace(value=slot.now()))
        self.add(self.slots[-1].value, name, depth + 1)

    def _note_attributes(
        self, table: Mapping[str, Any], keys: Iterable[str], name: str, depth: int, always: bool
    ) -> None:
        for key in keys:
            note = functools.partial(self._note, operator.getitem, table, key, f"{name}.{key}", depth)
            if always or self._all_attributes or key in self._mentioned:
                note()
            else:
                self._waiting[key].append(note)

    def add(self, value: Any, name: str, depth: int = 0) -> None:
        """Find all that `value` leads to. `name` is how the user would spell it."""
        if type(value) in ATOMS or isinstance(value, Tensor) or depth > MAX_DEPTH or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, FunctionType):
            self._add_function(value, depth)
        elif isinstance(value, MethodType):
            self.add(value.__func__, name, depth)
            self.add(value.__self__, "self", depth)
        elif isinstance(value, functools.partial):
            self.add((value.func, value.args, value.keywords), name, depth)
        elif isinstance(value, (staticmethod, classmethod, property)):
            self.add(value.fget if isinstance(value, property) else value.__func__, name, depth)
        elif isinstance(value, Module):
            self._add_torch_module(value, name)
        elif isinstance(value, Entry):
            self._add_tree(value, name, depth)
        elif isinstance(value, (list, tuple, dict, collections.deque)):
            self._add_container(value, name, depth)
        elif isinstance(value, set):
            if len(value) <= MAX_ITEMS and all(map(_is_plain_value, value)):
                self._note(_items, value, None, name, depth)
        elif isinstance(value, np.ndarray):
            if value.size <= MAX_ITEMS and not value.dtype.hasobject:
                self._note(_contents, value, None, name, depth)
        elif isinstance(value, type):
            self._add_class(value, depth)
        elif not isinstance(value, ModuleType) or _is_users(getattr(value, "__file__", None)):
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
            for name in sorted(names_used_by(fn.__code__, "LOAD_GLOBAL") & fn.__globals__.keys()):
                if isinstance(value := fn.__globals__[name], ModuleType):
                    self.add(value, name, depth)
                else:
                    self._note(operator.getitem, fn.__globals__, name, name, depth)
            for name in sorted(names_used_by(fn.__code__, *_READS_ATTRIBUTE) - self._mentioned):
                self._mentioned.add(name)
                for note in self._waiting.pop(name, ()):
                    note()

    def _add_class(self, cls: type, depth: int) -> None:
        for base in filter(_is_users_class, cls.__mro__):
            members = vars(base)
            self._note_attributes(members, [key for key in members if key[:2] != "__"], base.__name__, depth, False)
            for key, member in members.items():  # an operator may be used without its name
                if key[:2] == "__" and key not in ("__init__", "__post_init__") and isinstance(member, FunctionType):
                    self.add(member, key, depth + 1)

    def _add_container(self, value: Any, name: str, depth: int) -> None:
        if len(value) > MAX_ITEMS:
            return
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        if isinstance(value, tuple):
            for key, item in items:
                self.add(item, f"{name}[{key}]", depth + 1)
            return
        self._note(length, value, None, f"the length of {name}", depth)
        for key, _ in items:
            self._note(operator.getitem, value, key, f"{name}[{key!r}]", depth)

    def _add_tree(self, value: Entry, name: str, depth: int) -> None:
        if not isinstance(value, (Node, Constant)):
            return
        self.add(type(value), name, depth)
        if isinstance(value, Constant):
            self.add(value.data, name, depth + 1)
        elif not value._frozen and type(entries_of(value)) is dict:
            self._note(_key_count, value, None, f"the keys of {name}", depth)
            for key in entries_of(value):
                self._note(_entry, value, key, f"{name}[{key!r}]", depth)

    def _add_object(self, value: object, name: str, depth: int) -> None:
        cls, state = type(value), getattr(value, "__dict__", {})
        is_ours = cls.__module__.startswith(
            ("tdfunc.tracing", "tdfunc.transforms.jit")
        )  # the traces of another jitted function
        if not is_ours and (cls.__module__.partition(".")[0] not in sys.stdlib_module_names or cls in _NAMESPACES):
            self.add(cls, name, depth)
            if cls is not ModuleType and type(state) is dict:  # a new attribute may hide one of the class
                self._note(attribute_count, state, None, f"the attributes of {name}", depth)
            if _is_read_by_libraries(cls) or isinstance(value, Mapping):
                self._note_attributes(state, list(state)[:MAX_ITEMS], name, depth + _LIBRARY_STEP, True)
            else:
                self._note_attributes(state, list(state), name, depth, False)

    def _add_torch_module(self, module: Module, name: str) -> None:
        state = vars(module)
        self.add(type(module), name)
        for table in [state[key] for key in _TABLES if isinstance(state[key], dict)]:
            self._note(length, table, None, f"the parts of {name}", 0)
            self._note_attributes(table, list(table), name, 0, True)
        own = ["training", *[key for key in state if key not in _torch.MODULE_ATTRIBUTES]]
        self._note(attribute_count, state, None, f"the attributes of {name}", 0)
        self._note_attributes(state, own, name, _LIBRARY_STEP, _is_read_by_libraries(type(module)))


# Noticing when the Python state that a trace read has changed, so that its graph is never stale.

_SIZES = (length, attribute_count)


class Watch:
    """The slots that a function can reach, with the values that they had when it was traced."""

    def __init__(self) -> None:
        #: The places in which the trace stored tensors, and which have their old contents again.
        self.undone: list[str] = []
        self._reachable = Reachable()
        self._slots: list[Slot] = []
        self._checks: list[tuple[Callable[[Any, Any], Any], list[Any], list[Any], list[Any]]] = []

    def add(self, value: object, name: str) -> None:
        """Watch all that `value` leads to."""
        self._reachable.add(value, name)

    def add_module(self, module: Module) -> None:
        """Watch a module that the trace ran."""
        self.add(module, type(module).__name__)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """A block around a trace. Afterwards, the modules that ran in it are watched too.

        A count or a length that the function itself changes is not, or a counter of calls would cause a trace for each.
        """
        thread, ran = threading.current_thread(), weakref.WeakValueDictionary[int, Module]()

        def note(module: Module, args: object) -> None:
            if threading.current_thread() is thread:
                ran[id(module)] = module

        try:
            with torch.nn.modules.module.register_module_forward_pre_hook(note):
                yield
        finally:
            slots = self._reachable.slots
            changed = [slot for slot in slots if not slot.holds()]
            slots[:] = [slot for slot in slots if slot.holds() or not _is_counter(slot)]
            leaks = [slot for slot in changed if _holds_traced(slot.holder if slot.read in _SIZES else slot.now())]
            for slot in reversed(leaks):
                _restore(slot)
            self.undone = [slot.name.removeprefix("the length of ") for slot in leaks]
        for module in list(ran.values()):  # the copies that `nn.call` made are gone by now
            self.add_module(module)
        self._slots, self._reachable = slots, Reachable()  # it holds on to all that it has visited
        for read in {slot.read for slot in self._slots}:
            _, *columns, _ = map(list, zip(*[slot for slot in self._slots if slot.read is read], strict=True))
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
        return next((slot.name for slot in self._slots if not slot.holds()), None)


def _is_counter(slot: Slot) -> bool:
    return type(slot.value) is int and slot.read is not attribute_count


def _holds_traced(value: object) -> bool:
    if isinstance(value, (list, tuple, dict, collections.deque)) and len(value) <= MAX_ITEMS:
        return any(map(_holds_traced, value.values() if isinstance(value, dict) else value))
    if isinstance(value, Node):
        return _holds_traced(dict(entries_of(value).items()))
    return isinstance(value, Tensor) and _torch.is_fake(torch.func.debug_unwrap(value))


def leads_to_traced(value: object) -> bool:
    """Whether a traced tensor can be reached from `value`."""
    reachable = Reachable(all_attributes=True)
    reachable.add([value], "")
    return any(_holds_traced(slot.value) for slot in reachable.slots)


def _restore(slot: Slot) -> None:
    """Undo the assignment or the append that put a traced tensor into a slot."""
    if isinstance(slot.holder, CellType):
        slot.holder.cell_contents = slot.value
    elif slot.read not in _SIZES:
        slot.holder[slot.key] = slot.value
    elif isinstance(slot.holder, (list, collections.deque)):
        while len(slot.holder) > slot.value:
            slot.holder.pop()
    else:
        for key in list(slot.holder)[slot.value :]:
            del slot.holder[key]
