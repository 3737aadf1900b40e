"""The Python state that a run of some code has had within its reach.

It grows as the code runs, and is always one step ahead of it, so that each place is seen before the code can change it.
Code gets at an object that is older than the run in three ways: through a global, through its closure, or through an
object that it has already. When a function starts, the globals and variables that it uses are added. All that those
hold is added with them, except that a function's own state waits until it runs, and an attribute until it is used.
"""

import array
import collections
import contextlib
import contextvars
import functools
import gc
import io
import math
import mmap
import operator
import os
import pickle
import random
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import numpy as np
import numpy.random
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.distributions.utils import lazy_property

from tdfunc import _torch
from tdfunc.core.contents import ATOMS, Opaque, held_by, slots_of
from tdfunc.core.node import Node
from tdfunc.core.packed import parts_of
from tdfunc.leaves.coded import Coded
from tdfunc.tracing import attribute_spies as spies
from tdfunc.tracing.bytecode import ANY_KEY, Route, uses_of, with_inner_code
from tdfunc.tracing.places import (
    ABSENT,
    BUILT_IN_CONTAINERS,
    Copied,
    Entries,
    Items,
    Members,
    Memo,
    Place,
    Variable,
    attribute_of,
    item_of,
    value_of,
)
from tdfunc.tracing.refusals import CannotTrace

P = TypeVar("P", bound=Place)

#: The most values that each call of a jitted function compares. Of an array, this many bytes count as one.
MAX_VALUES, BYTES_PER_VALUE = 250_000, 128

_LIBRARIES = frozenset({"torch", "numpy", "optree", "tdfunc"})
#: Objects of classes from here are the machinery of a trace, or torch's, and no part of the user's state.
_MACHINERY = ("torch._", "tdfunc.tracing", "tdfunc.graph", "tdfunc.backends", "logging", "_abc")
#: Code from here reads a module's `__dict__` only for its tensors, children and hooks, or to make a copy of it.
_KNOWS_MODULES = (torch.nn.Module.__module__, "tdfunc.modules", "tdfunc.stand_ins")
_READ_BY_EVERY_CALL = ("training", _torch.PARAMETERS, _torch.BUFFERS, _torch.MODULES, *_torch.HOOKS)
#: Whoever asks an object for one of these gets all its attributes.
_WHOLE_STATE = frozenset({"__dict__", "__getstate__", "__reduce__", "__reduce_ex__"})
_PLAIN_LOOKUPS = (object.__getattribute__, SimpleNamespace.__getattribute__, ModuleType.__getattribute__)
#: The methods of a list or deque that tell their caller nothing about it.
_WRITE_ONLY = ("append", "appendleft", "extend")
_CELL_CONTENTS = vars(CellType)["cell_contents"]
_CONTEXT_MANAGER = type(contextlib.contextmanager(iter)(()))
_MEMOIZED = type(functools.cache(int))


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether a module is part of torch, NumPy, tdfunc or Python itself. Their own globals are not followed."""
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES or package.startswith("namedtuple_")  # Python's name for their constructors
    file = getattr(sys.modules.get(package), "__file__", None)  # a project may have a `code` or `trace` of its own
    return file is None or file.startswith((sys.base_prefix, sys.base_exec_prefix, os.path.dirname(os.__file__)))


def _array_state(values: np.ndarray) -> tuple[Any, ...]:
    return values.shape, values.dtype, np.ndarray.tobytes(values)


def _is_read_only(values: object) -> bool:
    if not isinstance(values, np.ndarray):
        return values is None or not isinstance(values, (Tensor, bytearray, memoryview))
    return not values.flags.writeable and _is_read_only(values.base)


def _writable_memory(value: Any) -> memoryview | None:
    """The bytes of a C value, such as one that processes share. A mapped file lies outside Python."""
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, (mmap.mmap, np.ndarray)) and not (memory := memoryview(value)).readonly:
            return memory.cast("B")
    return None


def _copied_state(value: Any, name: str) -> Copied | None:
    """The place for an array, a C value or a random generator, which keep their state in C."""
    kind = type(value)
    if issubclass(kind, np.ndarray) and not _is_read_only(value):

        def write(state: tuple[Any, ...]) -> None:
            np.copyto(value, np.frombuffer(state[2], state[1]).reshape(state[0]))

        return Copied(name, write, _array_state, value)
    if issubclass(kind, (bytearray, array.array)):  # unlike other buffers, these can grow
        return Copied(name, functools.partial(value.__setitem__, slice(None)), operator.getitem, value, slice(None))
    if (memory := _writable_memory(value)) is not None:
        return Copied(name, functools.partial(memory.__setitem__, slice(None)), memory.tobytes)
    if issubclass(kind, np.random.SeedSequence):  # it counts the generators that it has spawned
        return Copied(name, lambda x: value.__init__(**pickle.loads(x)), lambda: pickle.dumps(value.state))
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return Copied(f"the random generator of {name}", value.setstate, value.getstate)
    if issubclass(kind, np.random.RandomState):
        get, put = functools.partial(value.get_state, legacy=False), value.set_state
    elif issubclass(kind, np.random.BitGenerator):
        get, put = functools.partial(getattr, value, "state"), functools.partial(setattr, value, "state")
    else:
        return None
    return Copied(f"the random generator of {name}", lambda x: put(pickle.loads(x)), lambda: pickle.dumps(get()))


class Reach:
    """The places that one run of some code can have read or changed.

    Args:
        subject: What to call the code in a refusal.
        limit: The most values that its readable places may have.
        takes_arguments: Whether the arguments with which torch calls the user's functions are older than the run, as
            they are in a backward pass.

    Attributes:
        places: All of them, in the order in which they were found.
        readable: Those that the code can have read. The others only show whether it changed something.
        tensors: By id, the real tensors that it has met.
        compares_identities: Whether the code could tell one of those from another tensor with the same values.
        memoized: By the id of its code, the name of each function whose results a `functools.lru_cache` keeps.
    """

    def __init__(self, subject: str, limit: float = math.inf, *, takes_arguments: bool = False) -> None:
        self._subject, self._limit, self._takes_arguments = subject, limit, takes_arguments
        self.places: dict[Hashable, Place] = {}
        self.memoized: dict[int, str] = {}
        self.readable: dict[Hashable, Place] = {}
        self._pending: collections.deque[tuple[Any, str, Route]] = collections.deque()
        self._visited: dict[Hashable, object] = {}
        #: What has happened: code that ran, and words that it has. What waits for each of those.
        self._happened: dict[Hashable, object] = {}
        self._waiting: dict[Hashable, list[Callable[[], object]]] = collections.defaultdict(list)
        #: The ids of the code whose closures are known: its function was found, or is made during the run.
        self._known_code: set[int] = set()
        #: By class, the instances that are spied on; and the attributes that were used of any, with their routes.
        self._instances: dict[type, list[tuple[Any, str]]] = collections.defaultdict(list)
        self._used: dict[type, dict[tuple[str, Route], None]] = collections.defaultdict(dict)
        self._spied: list[object] = []
        self._distributions: list[tuple[object, dict[str, Any]]] = []
        self.tensors: dict[int, Tensor] = {}
        self.compares_identities = False
        self._size, self._sizes = 0, collections.Counter[str]()

    # What the watch calls.

    def add(self, value: object, name: str, route: Route = ()) -> None:
        """Take in what `value` leads to. `name` is how the user would spell it."""
        self._pending.append((value, name, route))
        self._work()

    def code_starts(self, frame: FrameType) -> None:
        """Take in what the user's function that starts in `frame` can get at."""
        code, scope = frame.f_code, frame.f_globals
        is_known = id(code) in self._known_code
        if self._is_new((id(code), id(scope)), (code, scope)):
            self._known_code.update(map(id, with_inner_code(code)))
            if not is_known and set(code.co_freevars) - {"__class__"}:  # something written in C holds the function
                for function in gc.get_referrers(code):
                    self._follow(function if type(function) is FunctionType else None, code.co_name)
            self._add_globals(code, scope)
            self.compares_identities |= uses_of(code).compares_identities
            for event in (id(code), *uses_of(code).words):
                self._happen(event, code)
            for module in uses_of(code).imports:
                self._add_import(module, scope)
        caller = frame.f_back and frame.f_back.f_globals.get("__name__")
        if not is_known or (self._takes_arguments and is_library(caller)):
            for name in code.co_varnames[: code.co_argcount]:
                self._follow(frame.f_locals.get(name), name)
        self._work()

    def torch_code_starts(self, frame: FrameType) -> None:
        """Take in how one of torch's layers or distributions may have been patched: itself, and what it calls."""
        code, scope = frame.f_code, frame.f_globals
        class_name, _, name = code.co_qualname.partition(".")
        if isinstance(kind := scope.get(class_name), type) and type(vars(kind).get(name)) is FunctionType:
            write = functools.partial(setattr, kind, name)
            self.note((id(kind), name), lambda: Variable(code.co_qualname, write, getattr, kind, name))
        for name, route in uses_of(code).globals:
            if route and type(module := scope.get(name)) is ModuleType:
                table, key = vars(module), route[0][1]
                self.note((id(table), "item", key), functools.partial(item_of, table, key, f"{name}.{key}"))
        if (rules := scope.get(_torch.KL_DIVERGENCES)) is not None:
            self.note(id(rules), lambda: Entries(rules, "the registered KL divergences"))
        if isinstance(kind, type) and issubclass(kind, Distribution):
            setter = Distribution.set_default_validate_args
            self.note(setter, lambda: Variable("validate_args", setter, getattr, Distribution, _torch.VALIDATES))

    def has_met(self, value: object) -> bool:
        """Whether `value` has been taken in."""
        return (id(value), ()) in self._visited

    def attribute_is_used(self, kind: type, use: tuple[str, Route]) -> None:
        """Take in an attribute of all instances of a class. One that is copied is read through its copy."""
        if use not in self._used[kind]:
            self._used[kind][use] = None
            for instance, name in self._instances[kind]:
                self._add_attribute(instance, name, *use)
            self._work()

    def note(self, key: Hashable, make: Callable[[], P], *, is_readable: bool = True) -> P:
        """The place under `key`, which is made when it is first asked for."""
        if key not in self.places:
            self.places[key] = make()
        place = self.places[key]
        if is_readable and key not in self.readable:
            self.readable[key] = place
            self._count(place.name, place.size)
        return place  # type: ignore[return-value]

    def close(self) -> None:
        """End the run."""
        while self._spied:
            spies.stop_spying(self._spied.pop())
        for value, before in self._distributions:  # what these compute on demand is no state
            for name in list(vars(value)):
                if name == _torch.INVERSE_TRANSFORM:
                    vars(value)[name] = before.get(name)
                elif name not in before and isinstance(spies.lookup(type(value), name), lazy_property):
                    del vars(value)[name]

    # Bookkeeping.

    def _follow(self, value: object, name: str, route: Route = ()) -> None:
        if type(value) not in ATOMS and value is not ABSENT:
            self._pending.append((value, name, route))

    def _work(self) -> None:
        while self._pending:
            value, name, route = self._pending.pop()
            if type(value) in ATOMS or not self._is_new((id(value), route), value):
                continue
            if not route:
                self._add_whole(value, name)
            elif not self._take_step(value, name, route):
                self._follow(value, name)

    def _is_new(self, key: Hashable, keep_alive: object) -> bool:
        is_new = key not in self._visited
        self._visited[key] = keep_alive
        return is_new

    def _when(self, event: Hashable, action: Callable[..., object], *arguments: Any) -> None:
        if event in self._happened:
            action(*arguments)
        else:
            self._waiting[event].append(functools.partial(action, *arguments))

    def _happen(self, event: Hashable, keep_alive: object) -> None:
        self._happened[event] = keep_alive
        for action in self._waiting.pop(event, ()):
            action()

    def _count(self, name: str, size: int) -> None:
        self._size += size
        self._sizes[name.partition("[")[0]] += size
        if self._size > self._limit:
            raise RuntimeError(
                f"tdfunc.jit: each call would have to compare over {self._limit:,} Python values, to see that they are "
                f"as they were. Most are in {self._sizes.most_common(1)[0][0]}. Pass what the function needs of that "
                "as an argument, or make it a tensor, a tuple or a read-only array, which cost nothing."
            )

    def _add_item(self, table: dict[Any, Any], key: object, name: str, route: Route = ()) -> None:
        self._follow(self.note((id(table), "item", key), lambda: item_of(table, key, name)).seen, name, route)

    def _add_field(self, holder: object, descriptor: Any, name: str, route: Route = ()) -> None:
        place = self.note((id(holder), descriptor), lambda: attribute_of(holder, descriptor, name))
        self._follow(place.seen, name, route)

    def _add_entries(self, table: Any, name: str, route: Route = (), are_attributes: bool = False) -> None:
        place = self.note(id(table), lambda: Entries(table, name, are_attributes))
        if not ATOMS.issuperset(map(type, place.seen)):
            for key, value in place.pairs(place.seen):
                self._follow(key, f"a key of {name}")
                if type(value) not in ATOMS:
                    self._follow(value, place.name_of(key), route)

    def _add_each(self, values: Iterable[object], name: str, route: Route = ()) -> None:
        if not ATOMS.issuperset(map(type, values)):
            for i, value in enumerate(values):
                self._follow(value, f"{name}[{i}]", route)

    # Code.

    def _add_globals(self, code: CodeType, scope: dict[str, Any]) -> None:
        builtins = scope.get("__builtins__", {})
        builtins = vars(builtins) if isinstance(builtins, ModuleType) else builtins
        for name, route in uses_of(code).globals:
            self._add_item(scope, name, name, route)
            if name == "globals":
                self._follow(scope, "globals()")
            elif name not in scope and not isinstance(builtins.get(name), (type, BuiltinMethodType)):
                self._add_item(builtins, name, name, route)

    def _add_import(self, module: str, scope: dict[str, Any]) -> None:
        """`import a.b` gives `a`, and `from .a import b` reads the package's `a`."""
        package = str(scope.get("__package__") or "").split(".")
        for prefix in [package[:end] for end in range(len(package) + 1)]:
            for name in {".".join(filter(None, [*prefix, part])) for part in (module, module.partition(".")[0])}:
                if name in sys.modules:
                    self._add_item(sys.modules, name, name)

    def _add_function(self, function: FunctionType, name: str) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if function is os.getenv:
            self._follow(os.environ, "os.environ")
        if is_library(function.__globals__.get("__name__")):  # such as the wrapper that `vmap` returns
            for variable, cell in cells.items():
                self._add_field(cell, _CELL_CONTENTS, variable)
            return
        self._add_entries(vars(function), name, are_attributes=True)
        self._when(id(code), self._add_own_state, function)
        for inner in with_inner_code(code):
            self._known_code.add(id(inner))
            self._when(id(inner), self._add_variables, function, cells, inner)

    def _add_own_state(self, function: FunctionType) -> None:
        for field in ("__code__", "__defaults__", "__kwdefaults__"):
            self._add_field(function, vars(FunctionType)[field], f"{function.__name__}.{field}")

    def _add_variables(self, function: FunctionType, cells: dict[str, CellType], code: CodeType) -> None:
        self._add_globals(code, function.__globals__)  # it may have run as a copy with other globals, as in `nn.call`
        for variable, route in uses_of(code).closure:
            if variable in cells:
                self._add_field(cells[variable], _CELL_CONTENTS, variable, route)

    # Values.

    def _take_step(self, value: Any, name: str, route: Route) -> bool:
        """Take in only the part of `value` that the route leads to. Returns whether that is known to be enough."""
        (step, key), rest, kind = route[0], route[1:], spies.type_of(value)
        if step == "item" and key is ANY_KEY and kind in (dict, collections.OrderedDict, collections.defaultdict):
            self._add_entries(value, name, rest)
            self._follow(getattr(value, "default_factory", None), name)
            return True
        if step == "item" and spies.lookup(kind, "__getitem__") is dict.__getitem__ and dict.__contains__(value, key):
            self._add_item(value, key, f"{name}[{key!r}]", rest)
            return True
        if step == "attribute" and kind in (list, collections.deque) and key in _WRITE_ONLY:
            self.note(id(value), lambda: Items(value, name), is_readable=False)
            return True
        if step == "attribute" and spies.lookup(kind, "__getattribute__") in _PLAIN_LOOKUPS:
            if key in (state := _state_of(value) or ()) and spies.lookup(kind, key) is None:
                if kind is ModuleType:
                    self._add_module_item(value, name, key, rest)
                else:
                    self._add_identity(value, name)
                    self._add_item(state, key, f"{name}.{key}", rest)  # type: ignore[arg-type]
                return True
        return False

    def _add_whole(self, value: Any, name: str) -> None:
        kind = spies.type_of(value)
        if kind in (*BUILT_IN_CONTAINERS, tuple, frozenset):
            self._add_items(value, name)
        elif kind is FunctionType:
            self._add_function(value, name)
        elif issubclass(kind, Tensor):  # its values are read on every call
            if not _torch.is_fake(value):
                self.tensors[id(value)] = value
                self._add_entries(vars(value), name, are_attributes=True)
        elif issubclass(kind, type):
            self._add_class(value)
        elif issubclass(kind, ModuleType):
            self._add_python_module(value, name)
        elif issubclass(kind, Node) and value._frozen:
            self._follow(kind, name)
            for key, part in parts_of(value).items():
                self._follow(None if isinstance(part, Tensor) else part, f"{name}[{key!r}]")
        elif kind is MethodType:
            self._follow(value.__func__, name)
            self._follow(value.__self__, "self")
        elif kind in weakref.ProxyTypes:
            self._follow(next(iter(held_by(value)), None), name)
        elif kind is BuiltinMethodType:
            if not isinstance(value.__self__, ModuleType):
                self._follow(value.__self__, name, (("attribute", value.__name__),))
        elif kind is _CONTEXT_MANAGER:  # as a decorator, it starts a new generator for each call
            self._add_each([part for part in vars(value).values() if type(part) is not GeneratorType], name)
        elif kind is _MEMOIZED:
            self.memoized[id(getattr(value.__wrapped__, "__code__", None))] = f"{name}()"
            for part in self.note(id(value), lambda: Memo(value, name)).held():
                self._follow(part, f"{name}()")
        elif kind is contextvars.ContextVar:
            self._follow(self.note(id(value), lambda: value_of(value, name)).seen, name)
            self._add_each(held_by(value), name)
        elif issubclass(kind, torch.nn.Module) or not _is_machinery(kind):
            self._add_object(value, name)

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if not is_library(base.__module__) and self._is_new(("members", id(base)), base):
                place = self.note(id(base), functools.partial(Members, base))
                for key, member in place.pairs(place.seen):
                    if callable(member) or hasattr(type(member), "__get__") or not str(key).startswith("__"):
                        self._follow(member, place.name_of(key))
        if not is_library(kind.__module__):
            self._add_field(kind, vars(type)["__bases__"], f"the bases of {kind.__name__}")
        if not is_library(type(kind).__module__):
            self._follow(type(kind), type(kind).__name__)

    def _add_python_module(self, module: ModuleType, name: str) -> None:
        if is_library(vars(module).get("__name__")):  # too busy for a spy, so only what the user's code mentions
            for key in list(vars(module)):
                self._when(key, self._add_module_item, module, name, key, ())
            if module in (random, np.random):
                self._follow(module.random, name)
        elif spies.type_of(module) is ModuleType:
            self._spy_on(module, module, name)
            self._add_item(vars(module), "__getattr__", f"{name}.__getattr__")
        else:
            self._add_object(module, name)

    def _add_module_item(self, module: ModuleType, name: str, key: str, route: Route) -> None:
        if key not in _WHOLE_STATE and key != "__builtins__":
            self._add_item(vars(module), key, f"{name}.{key}", route)
        if module is np.random and key in ("seed", "ranf", "sample"):  # the others are methods of its generator
            self._follow(np.random.random, name)

    def _add_identity(self, value: object, name: str) -> None:
        """Its class and its `__dict__` can be replaced, and a `threading.local` has one for each thread."""
        if not type(value).__flags__ & spies.IMMUTABLE_TYPE:
            write = _setter(value, "__class__")
            self.note((id(value), type), lambda: Variable(f"the class of {name}", write, type, value))
        if _state_of(value) is not None and not isinstance(value, ModuleType):
            self.note((id(value), vars), lambda: Variable(name, _setter(value, "__dict__"), vars, value))

    def _add_object(self, value: Any, name: str) -> None:
        kind, state = type(value), _state_of(value)
        if hasattr(kind, "__next__") and (is_library(kind.__module__) or not spies.can_spy_on(kind)):
            raise CannotTrace(f"{self._subject} can advance the iterator {name}. Take the next value outside")
        self._follow(kind, name)
        self._add_identity(value, name)
        if issubclass(kind, (Distribution, Transform)):
            self._distributions.append((value, dict(vars(value))))
        if issubclass(kind, torch.nn.Module):
            self._follow(_torch.GLOBAL_MODULE_HOOKS, "the hooks for all modules")
        if str(kind.__module__).partition(".")[0] not in _LIBRARIES and spies.can_spy_on(kind):
            self._spy_on(kind, value, name)
            return
        self._add_all_attributes(value, name)
        self._add_items(value, name)
        if (place := _copied_state(value, name)) is not None:
            place.size += getattr(value, "nbytes", 0) // BYTES_PER_VALUE
            self.note(id(value), lambda: place)
        if kind is np.void:  # a record is a view of its array
            self._follow(value.base, name)
        for part in held_by(value):  # what it holds in C, as a partial or a property does
            is_own = part is state or (issubclass(kind, threading.local) and type(part) is dict)
            self._follow(None if is_own else part, name)

    def _add_items(self, value: Any, name: str) -> None:
        kind = type(value)
        if issubclass(kind, dict):
            self._add_entries(value, name)
        elif issubclass(kind, (list, set, collections.deque)):
            self._add_each(self.note(id(value), lambda: Items(value, name)).seen, name)
        elif kind in (tuple, frozenset):
            self._add_each(value, name)

    def _add_all_attributes(self, value: object, name: str) -> None:
        if (state := _state_of(value)) is not None and state is not value:
            self._add_entries(state, name, are_attributes=True)
        for key, slot in slots_of(type(value)).items():
            self._add_field(value, slot, f"{name}.{key}")

    def _spy_on(self, target: object, value: object, name: str) -> None:
        """Take in the attributes of `value` one by one, as they are used."""
        if self._is_new(("spied", id(target)), target):
            spies.start_spying(target)
            self._spied.append(target)
        if isinstance(target, type):  # `object.__setattr__` goes past a spy
            if (state := _state_of(value)) is not None:
                self.note(id(state), lambda: Entries(state, name, are_attributes=True), is_readable=False)
            for key, slot in slots_of(target).items():
                make = functools.partial(attribute_of, value, slot, f"{name}.{key}")
                self.note((id(value), slot), make, is_readable=False)
            self._when("__getattribute__", self._add_all_attributes, value, name)
        self._instances[type(value)].append((value, name))
        always = [(key, ()) for key in _READ_BY_EVERY_CALL] if isinstance(value, torch.nn.Module) else []
        for use in [*always, *self._used[type(value)]]:
            self._add_attribute(value, name, *use)

    def _add_attribute(self, value: object, name: str, key: str, route: Route) -> None:
        if key in _WHOLE_STATE:
            self._add_all_attributes(value, name)
        elif (slot := slots_of(type(value)).get(key)) is not None:
            self._add_field(value, slot, f"{name}.{key}", route)
        elif (state := _state_of(value)) is not None and key != "__class__":
            self._add_item(state, key, f"{name}.{key}", route if spies.lookup(type(value), key) is None else ())


def use_of(value: object, key: str, frame: FrameType) -> tuple[str, Route] | None:
    """What the code in `frame` does with an attribute, or `None` if that needs no following."""
    module = str(frame.f_globals.get("__name__"))
    if not is_library(module):
        use = uses_of(frame.f_code).attributes.get(frame.f_lasti)
        return use if use is not None and use[0] == key else (key, ())
    is_routine = key == "__dict__" and issubclass(type(value), torch.nn.Module) and module.startswith(_KNOWS_MODULES)
    return None if is_routine else (key, ())


def _is_machinery(kind: type) -> bool:
    holds_no_state = issubclass(kind, (io.IOBase, Coded, CodeType, FrameType, Opaque))  # a file lies outside Python
    return holds_no_state or str(kind.__module__).startswith(_MACHINERY)


def _state_of(value: object) -> dict[str, Any] | None:
    try:
        state = vars(value)
    except TypeError:
        return None
    return state if isinstance(state, dict) else None


def _setter(value: object, name: str) -> Callable[[Any], None]:
    return functools.partial(object.__setattr__, value, name)
