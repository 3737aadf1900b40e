"""Following the Python state that a trace read, so that its graph is never stale, and noticing what it changed."""

import contextlib
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.core.contents import Opaque, search
from tdfunc.tracing import attribute_spies as spies
from tdfunc.tracing.flattening import Flat
from tdfunc.tracing.places import Copied, Items, Memo, Place, QuickCheck
from tdfunc.tracing.reach import Reach, is_library, use_of
from tdfunc.tracing.refusals import CannotTrace

_DRAWS = "it draws from a torch.Generator, or from one that it seeds or rewinds. Use a key from tdfunc.random instead"
#: What runs below a function of these modules is no part of the traced function, whoever wrote it.
_ASIDE = frozenset({"importlib", "importlib._bootstrap", "logging", "warnings", "_py_warnings"})


class ChangesState(CannotTrace):
    """The function changed Python state in a way that its graph cannot stand for. All changes have been undone.

    Attributes:
        may_settle: Whether it only filled what was empty, as a function that fills a cache does.
    """

    def __init__(self, subject: str, places: list[Place]) -> None:
        self.may_settle = all(place.was_only_filled() for place in places)
        culprit = next((place for place in places if not place.was_only_filled()), places[0])
        super().__init__(f"{subject} changes {culprit.changed_part()}. Pass that in, and return its new value")


def leads_to_traced(value: object) -> bool:
    """Whether `value` holds a traced tensor, at any depth."""
    tensors = [item for item in search(value, skip=lambda _: False) if issubclass(type(item), Tensor)]
    with _torch.without_function_modes():
        return any(_torch.is_fake(torch.func.debug_unwrap(x)) for x in tensors)


def _changed(reach: Reach) -> tuple[list[Place], bool]:
    """The places that a run has changed, and whether it left a traced tensor in one."""
    places = reach.places.values()
    leaks = [place for place in places if isinstance(place, Memo) and leads_to_traced(place.new_values())]
    changed = [place for place in places if place not in leaks and place.has_changed()]
    return changed + leaks, bool(leaks) or any(leads_to_traced(place.new_values()) for place in changed)


def _undo(places: list[Place]) -> None:
    for place in reversed(places):  # where two overlap, the earlier one has the older value
        if isinstance(place, Memo) or place.has_changed():
            place.restore()


class Watch(Opaque):
    """The places that a function could read while it was traced, with what they held.

    Args:
        is_trial: Whether the trace is only looked at, so that all its changes are undone.

    Attributes:
        change: If the trace changed state, the reason to give. Those changes stay, since a call makes them too, so the
            graph is right for one call.
    """

    def __init__(self, *, is_trial: bool = False) -> None:
        self._is_trial = is_trial
        self.change: ChangesState | None = None
        self._places: list[Place] = []
        self._is_as_it_was: Callable[[], bool] = lambda: False
        #: All places as they were before a trace that changed some.
        self._before: list[Place] = []
        self._containers: list[Items] = []
        #: While tracing: the reach of the function, and then that of each body inside it that is being traced.
        self._reaches: list[Reach] = []
        self._is_paused = False
        #: The frames whose end is awaited, innermost last, each with what to do with its result.
        self._awaited: list[tuple[FrameType, Callable[[Any], None]]] = []
        self._refusal: BaseException | None = None
        self._has_drawn = self._has_rewound = False

    # After the trace.

    @property
    def size(self) -> int:
        """How many values `is_current` compares."""
        return sum(place.size for place in self._places)

    def is_current(self) -> bool:
        """Whether all is as it was."""
        return self._is_as_it_was() or self.first_change() is None

    def first_change(self) -> str | None:
        """The name of something that has changed since the trace, or `None`."""
        check = None
        if not any(place.has_changed() for place in self._places):  # a number may have been replaced by its equal
            check = QuickCheck(self._places)
        if (changed := next((place for place in self._places if place.has_changed()), None)) is not None:
            return changed.changed_part()
        self._is_as_it_was = check or self._is_as_it_was
        return None

    def undo(self) -> None:
        """Take back what the trace changed, since its graph will not be run."""
        _undo(self._before)

    # During the trace.

    @contextlib.contextmanager
    def tracing(self, roots: Sequence[tuple[str, object]], forward: "Watch | None" = None) -> Iterator[None]:
        with _without_collector(), self._tracing(roots, forward):
            yield

    @contextlib.contextmanager
    def _tracing(self, roots: Sequence[tuple[str, object]], forward: "Watch | None" = None) -> Iterator[None]:
        """A block around a trace of code that starts from `roots`, which are given by name.

        For a backward pass, `forward` is the watch of its forward pass.

        Raises:
            CannotTrace: If the block does, or leaves a traced tensor behind. All that it changed is then undone.
        """
        reach, profiler, listener = (
            Reach("it", takes_arguments=forward is not None),
            sys.getprofile(),
            spies.this_thread.listener,
        )
        self._reaches, self._hook = [reach], self._new_hook()
        try:
            try:
                for name, value in roots:
                    reach.add(value, name)
                for place in forward._containers if forward else ():  # a hook such as `found.append` runs no Python
                    reach.note(id(place.container), place.afresh, is_readable=False)
                spies.this_thread.listener = self._attribute_is_used
                sys.setprofile(self._hook)
                yield
                if self._refusal is None and sys.getprofile() is not self._hook:
                    raise CannotTrace("it starts a profiler, which hides from jit what runs")
            finally:
                _set_profiler(profiler)
                spies.this_thread.listener = listener
                self._reaches, self._awaited, self._places = [], [], reach.close()
                if (refusal := self._refusal) is not None:  # even if the function has caught it
                    self._refusal = None
                    raise refusal
            if self._has_rewound and self._has_drawn:
                raise CannotTrace(_DRAWS)
            changed, has_leaked = _changed(reach)
            self.change = ChangesState("it", changed) if changed else None
            if self._is_trial:
                _undo(list(reach.places.values()))
            elif self.change is not None and (has_leaked or (forward is not None and not self.change.may_settle)):
                raise self.change
            self._containers = [place for place in reach.places.values() if isinstance(place, Items)]
            self._before = list(reach.places.values()) if changed else []
        except BaseException as error:
            # Any other error would end an eager call at the same point.
            if self._is_trial or not isinstance(error, Exception) or _changed(reach)[1]:
                _undo(list(reach.places.values()))
            raise
        finally:
            for place in self._places:
                if isinstance(place, Memo):
                    place.seen = place.now()

    def has_met(self, value: object) -> bool:
        """Whether `value` is known to be older than the trace."""
        return self._reaches[0].has_met(value)

    def add_module(self, module: torch.nn.Module) -> None:
        """Not needed any more."""

    @contextlib.contextmanager
    def unchanged_by(self, what: str, fn: Callable[..., Any], *values: Any) -> Iterator[None]:
        """A block around one trace of the body `fn` of a loop or branch, which the graph may run any number of times.

        Raises:
            ChangesState: If the block changes what `fn`, or an object among the pytrees `values`, leads to.
        """
        reach = Reach(what)
        try:
            with self.paused():
                reach.add(fn, getattr(fn, "__name__", "self"))
                for value in Flat(values).objects:
                    reach.add(value, f"the {type(value).__name__}")
                self._reaches.append(reach)
            yield
        finally:
            with self.paused():
                self._reaches = [each for each in self._reaches if each is not reach]
                reach.close()
        with self.paused():
            if changed := _changed(reach)[0]:
                self._refusal = ChangesState(what, changed)
                raise self._refusal

    def note_draw(self, generator: torch.Generator | None) -> None:
        """Called for each random operation, with the generator that it was given."""
        self._has_drawn = True
        if generator is not None or self._has_rewound:
            raise CannotTrace(_DRAWS)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block that runs none of the user's code, and is not slowed down by looking for it."""
        was_paused, listener, profiler = self._is_paused, spies.this_thread.listener, sys.getprofile()
        unhooks = sys.version_info < (3, 12) and profiler is self._hook  # later, that would make Python reload all code
        self._is_paused, spies.this_thread.listener = True, None
        if unhooks:
            sys.setprofile(None)
        try:
            yield
        finally:
            if unhooks:
                sys.setprofile(profiler)
            self._is_paused, spies.this_thread.listener = was_paused, listener

    def _new_hook(self) -> Callable[[FrameType, str, Any], None]:
        """The function that Python calls at each call and return. Most are inside torch, and must be quick."""
        uneventful: dict[int, object] = {}

        def hook(frame: FrameType, event: str, argument: Any) -> None:
            if event == "call":
                if id(frame.f_code) not in uneventful and not self._is_paused:
                    module = frame.f_globals.get("__name__")
                    if is_library(module) and module not in _ASIDE:
                        uneventful[id(frame.f_code)] = frame.f_code
                    else:
                        self._handle(self._code_starts, frame)
            elif event == "c_call":
                if (type(argument.__self__) is torch.Generator or argument is os.urandom) and not self._is_paused:
                    self._handle(self._generator_is_used, argument)
            elif event == "return" and self._awaited and self._awaited[-1][0] is frame:
                self._handle(self._awaited.pop()[1], argument)

        return hook

    def _handle(self, action: Callable[..., None], *arguments: Any) -> None:
        """React to something that the traced code does, unseen by spies."""
        listener, spies.this_thread.listener = spies.this_thread.listener, None
        try:
            action(*arguments)
        except (Exception, CannotTrace) as error:
            self._refusal = error
            raise
        finally:
            spies.this_thread.listener = listener

    def _code_starts(self, frame: FrameType) -> None:
        if frame.f_globals.get("__name__") in _ASIDE:
            self._is_paused = True
            self._awaited.append((frame, functools.partial(self._resume, frame.f_back)))
            return
        for reach in self._reaches:
            reach.code_starts(frame)
            if (name := reach.memoized.get(id(frame.f_code))) is not None:  # its result outlives the trace
                self._awaited.append((frame, functools.partial(reach.add, name=name)))

    def _resume(self, caller: FrameType | None, result: object) -> None:
        self._is_paused = False
        if isinstance(result, type(sys)) and caller and not is_library(caller.f_globals.get("__name__")):
            for reach in self._reaches:
                reach.add(result, result.__name__)

    def _attribute_is_used(self, value: object, name: str, frame: FrameType) -> None:
        if not self._is_paused and (use := use_of(value, name, frame)) is not None:
            for reach in self._reaches:
                if reach.is_news(type(value), use):
                    with self.paused():
                        self._handle(reach.attribute_is_used, type(value), use)

    def _generator_is_used(self, method: Any) -> None:
        """Traced draws are fake and move no generator, so one that is set would give the graph other numbers."""
        generator = method.__self__
        if method is os.urandom:
            raise CannotTrace("it draws from the system's entropy. Use a key from tdfunc.random instead")
        if method.__name__ in ("manual_seed", "seed") or (method.__name__ == "set_state" and self._has_drawn):
            raise CannotTrace(_DRAWS)
        if method.__name__ == "initial_seed":
            self._reaches[0].note(method, lambda: Copied("torch's seed", lambda _: None, method))
        elif method.__name__ == "set_state":
            self._has_rewound = True
            place = functools.partial(Copied, "torch's generator", _state_setter(generator), _state_of, generator)
            self._reaches[0].note(id(generator), place, is_readable=False)


def _state_of(generator: torch.Generator) -> bytes:
    with _torch.plain_kernels(), _torch.without_transforms():
        return generator.get_state().numpy().tobytes()


def _state_setter(generator: torch.Generator) -> Callable[[bytes], object]:
    return lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


#: For each running trace, whether the garbage collector was on before the first of them.
_collector_was_on: list[bool] = []
_collector_lock = threading.Lock()


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """The collector runs finalizers and callbacks at any moment, which would be taken for the traced code."""
    with _collector_lock:
        _collector_was_on.append(_collector_was_on[0] if _collector_was_on else gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _collector_lock:
            if _collector_was_on.pop() and not _collector_was_on:
                gc.enable()


def _set_profiler(profiler: Any) -> None:
    """Put back what `sys.getprofile` gave. Python 3.11's `cProfile` is no function, and must be asked to."""
    if profiler is None or callable(profiler):
        sys.setprofile(profiler)
    else:
        sys.setprofile(None)
        profiler.enable()
