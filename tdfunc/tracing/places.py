"""Places in which Python keeps state. Each remembers what it held, notices a change, and can take that back."""

import collections
import contextvars
import copy
import gc
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from tdfunc.core.contents import ATOMS
from tdfunc.tracing.attribute_spies import without_spies
from tdfunc.tracing.flattening import static_key

#: What a place holds when there is no such key, attribute or variable.
ABSENT: Any = object()
#: What Python itself adds to a class when it is first asked for.
_CLASS_CACHES = ("__slotnames__", "__annotations__", "__annotations_cache__", "__annotate_func__")
BUILT_IN_CONTAINERS = (dict, collections.OrderedDict, list, set, collections.deque)
#: What reading an empty slot, cell or context variable raises.
_EMPTY = (AttributeError, ValueError, LookupError)
_joined = itertools.chain.from_iterable


def _is_plain_value(value: object) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and all(map(_is_plain_value, value)))


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and _is_plain_value(a) and static_key(a) == static_key(b))


def _are_identical(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


class Place:
    """Anything that Python code can change.

    Attributes:
        name: How the user would spell it.
        seen: What it held when it was first looked at.
        size: What comparing it costs, in values.
    """

    size = 1

    def __init__(self, name: str) -> None:
        self.name, self.seen = name, self.now()

    def now(self) -> Any:
        """What it holds."""
        raise NotImplementedError

    def has_changed(self) -> bool:
        return not _same(self.now(), self.seen)

    def changed_part(self) -> str:
        """The name of what has changed, as closely as that is known."""
        return self.name

    def new_values(self) -> list[Any]:
        """What it holds now, and did not hold before."""
        return [self.now()]

    def was_only_filled(self) -> bool:
        """Whether its change is of the kind that a cache makes: a value where there was none."""
        return self.seen is ABSENT or self.seen is None

    def restore(self) -> None:
        """Make it hold what it did."""
        raise NotImplementedError


class Variable(Place):
    """One reference, which `read(*arguments)` gives and `write(value)` sets."""

    def __init__(self, name: str, write: Callable[[Any], object], read: Callable[..., Any], *arguments: Any) -> None:
        self.write, self.call = write, (read, *arguments)
        super().__init__(name)

    def now(self) -> Any:
        try:
            return operator.call(*self.call)
        except _EMPTY:
            return ABSENT

    def call_raises(self) -> bool:
        """Whether `call` raises at present, as it does for an empty slot or cell."""
        return self.seen is ABSENT and self.call[-1] is not ABSENT

    def restore(self) -> None:
        self.write(self.seen)


class Copied(Variable):
    """State that is not made of Python objects, as an array's or a generator's is. `read` gives a copy of it."""

    def has_changed(self) -> bool:
        return self.now() != self.seen


def item_of(table: dict[Any, Any], key: object, name: str) -> Variable:
    """One key of a dict, which may be absent."""

    def write(value: object) -> None:
        if value is ABSENT:
            table.pop(key, None)
        else:
            table[key] = value

    return Variable(name, write, dict.get, table, key, ABSENT)


def attribute_of(holder: object, descriptor: Any, name: str) -> Variable:
    """What a descriptor that is written in C reads: a slot, the contents of a cell, a function's code."""

    def write(value: object) -> None:
        if value is ABSENT:
            descriptor.__delete__(holder)
        else:
            descriptor.__set__(holder, value)

    return Variable(name, write, descriptor.__get__, holder)


def value_of(variable: contextvars.ContextVar[Any], name: str) -> Variable:
    """What a context variable gives. Once it is set, it cannot be emptied again."""
    return Variable(name, lambda value: value is ABSENT or variable.set(value), contextvars.ContextVar.get, variable)


class Items(Place):
    """All that a list, a deque or a set holds."""

    def __init__(self, container: Any, name: str) -> None:
        self.container = container
        super().__init__(name)
        self.size = 1 + len(container)

    def blank(self) -> Self:
        """The same place, without the memory of what it held."""
        place = copy.copy(self)
        place.seen = []
        return place

    def afresh(self) -> Self:
        """The same place, with what it holds now."""
        place = self.blank()
        place.seen = place.now()
        return place

    def views(self) -> list[Iterable[Any]]:
        """Whatever it holds at the time that these are iterated."""
        return [self.container]

    def now(self) -> list[Any]:
        return list(_joined(self.views()))

    def has_changed(self) -> bool:
        now = self.now()
        return not _are_identical(now, self.seen) and (
            len(now) != len(self.seen) or not all(map(_same, now, self.seen))
        )

    def new_values(self) -> list[Any]:
        old = set(map(id, self.seen))
        return [value for value in self.now() if id(value) not in old]

    def restore(self) -> None:
        self.container.clear()
        (self.container.update if isinstance(self.container, set) else self.container.extend)(self.seen)


class Entries(Items):
    """All keys and values of a dict, in their order. Those of an object's `__dict__` are spelled as attributes."""

    def __init__(self, container: Any, name: str, are_attributes: bool = False) -> None:
        self._are_attributes = are_attributes
        self._kind: Any = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
        super().__init__(container, name)

    def views(self) -> list[Iterable[Any]]:
        return [self._kind.keys(self.container), self._kind.values(self.container)]

    def name_of(self, key: object) -> str:
        return f"{self.name}.{key}" if self._are_attributes else f"{self.name}[{key if type(key) in ATOMS else ...!r}]"

    def pairs(self, held: list[Any]) -> list[tuple[Any, Any]]:
        """`seen` or `now()` as keys with their values."""
        return list(zip(held[: len(held) // 2], held[len(held) // 2 :], strict=True))

    def _changes(self) -> dict[Any, tuple[Any, Any]]:
        old, new = dict(self.pairs(self.seen)), dict(self.pairs(self.now()))
        both = {key: (old.get(key, ABSENT), new.get(key, ABSENT)) for key in old | new}
        return {key: values for key, values in both.items() if not _same(*values)}

    def changed_part(self) -> str:
        return next(map(self.name_of, self._changes()), self.name)

    def was_only_filled(self) -> bool:
        return all(old is ABSENT or old is None for old, _ in self._changes().values())

    def restore(self) -> None:
        old = dict(self.pairs(self.seen))
        for key in [key for key in self._kind.keys(self.container) if key not in old]:
            self._kind.__delitem__(self.container, key)
        if list(self._kind.keys(self.container)) != list(old):
            self._kind.clear(self.container)
        for key, value in old.items():
            self._kind.__setitem__(self.container, key, value)


class Members(Entries):
    """The attributes and methods of one class."""

    def __init__(self, kind: type) -> None:
        self._class = kind
        super().__init__(vars(kind), kind.__name__, are_attributes=True)

    def views(self) -> list[Iterable[Any]]:
        return [self.container.keys(), self.container.values()]

    def now(self) -> list[Any]:
        members = without_spies(self._class)
        return [*members, *members.values()]

    def has_changed(self) -> bool:
        return super().has_changed() and bool(self._changes())

    def _changes(self) -> dict[Any, tuple[Any, Any]]:
        return {name: values for name, values in super()._changes().items() if name not in _CLASS_CACHES}

    def restore(self) -> None:
        for name, (old, _) in self._changes().items():
            if old is ABSENT:
                type.__delattr__(self._class, name)
            else:
                type.__setattr__(self._class, name, old)


class Memo(Place):
    """What a `functools.lru_cache` remembers. More entries change no result, so only the loss of one counts."""

    def __init__(self, function: Any, name: str) -> None:
        self._function = function
        self._cache = [
            part for part in gc.get_referents(function) if type(part) is dict and part is not vars(function)
        ][-1]
        super().__init__(f"the cache of {name}")
        self._held, self.size = self.held(), 1 + len(self._cache)

    def held(self) -> list[Any]:
        """Its results and keys, among other things. Those of a bounded cache are not in its dict."""
        parts = [part for part in gc.get_referents(self._function) if part is not self._cache]
        return [*parts, *self._cache.values()]

    def now(self) -> list[Any]:
        return list(self._cache.values())

    def has_changed(self) -> bool:
        return len(self._cache) < len(self.seen) or not all(map(operator.is_, self._cache.values(), self.seen))

    def new_values(self) -> list[Any]:
        old = set(map(id, self._held))
        return [value for value in self.held() if id(value) not in old]

    def was_only_filled(self) -> bool:
        return True

    def restore(self) -> None:
        old = set(map(id, self.seen))
        for key in [key for key, value in self._cache.items() if id(value) not in old]:
            del self._cache[key]


class QuickCheck:
    """Whether many places still hold the very objects that they did. It runs on every call, without Python for each."""

    def __init__(self, places: Sequence[Place]) -> None:
        variables: dict[Any, list[Variable]] = {}
        self._empty: list[Any] = []
        self._filled: list[Any] = []
        self._lengths: list[int] = []
        self._key_views: list[Iterable[str]] = []
        self._expected_names: list[str] = []
        self._views: list[Iterable[Any]] = []
        self._expected: list[Any] = []
        #: The places that are compared one by one.
        self._others: list[Place] = []
        for place in places:
            if type(place) is Variable and place.now() is place.seen and not place.call_raises():
                variables.setdefault(place.call[0], []).append(place)
            elif isinstance(place, Items) and _are_identical(list(_joined(place.views())), place.seen):
                self._add_container(place)
            else:
                self._others.append(place)
        self._reads = [
            (read, list(zip(*[place.call[1:] for place in group], strict=True)), [place.seen for place in group])
            for read, group in variables.items()
        ]

    def _add_container(self, place: Items) -> None:
        if not place.seen and type(place.container) in BUILT_IN_CONTAINERS:
            self._empty.append(place.container)
            return
        views, held = place.views(), place.seen
        length = len(held) // len(views)
        self._filled.append(place.container)
        self._lengths.append(length)
        if isinstance(place, Entries) and {str}.issuperset(map(type, held[:length])):  # `==` is quicker than `is`
            self._key_views.append(views.pop(0))
            self._expected_names += held[:length]
            held = held[length:]
        self._views += views
        self._expected += held

    def __call__(self) -> bool:
        try:
            for read, arguments, expected in self._reads:
                if not all(map(operator.is_, map(read, *arguments), expected)):
                    return False
            if self._filled and not (
                list(map(len, self._filled)) == self._lengths
                and list(_joined(self._key_views)) == self._expected_names
                and all(map(operator.is_, _joined(self._views), self._expected))
            ):
                return False
        except (*_EMPTY, RuntimeError):  # a slot was emptied, or another thread is changing a dict
            return False
        return not any(self._empty) and not (self._others and any(place.has_changed() for place in self._others))
