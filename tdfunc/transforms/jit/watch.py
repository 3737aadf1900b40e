"""Noticing when the Python state that a trace read has changed, so that its graph is never stale."""

import collections
import contextlib
import operator
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tdfunc import _torch
from tdfunc.core.node import Node
from tdfunc.core.traverse import entries_of
from tdfunc.transforms.jit.reachable import MAX_ITEMS, Reachable, Slot, attribute_count, length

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
