"""Following the Python state that a trace read, so that its graph is never stale, and noticing what it changed.

`observer` sees what the traced code does. From that, `reach` finds the `places` that it can have used.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.core.contents import Opaque, search
from tdfunc.tracing.flattening import Flat
from tdfunc.tracing.observer import Observer
from tdfunc.tracing.places import Items, Memo, Place, QuickCheck
from tdfunc.tracing.reach import MAX_VALUES, Reach
from tdfunc.tracing.refusals import CannotTrace


class ChangesState(CannotTrace):
    """Traced code has changed Python state, which its graph would not.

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


def _changed(places: list[Place]) -> list[Place]:
    return [x for x in places if x.has_changed() or (isinstance(x, Memo) and leads_to_traced(x.new_values()))]


def _hold_traced(changed: list[Place]) -> bool:
    return leads_to_traced([place.new_values() for place in changed])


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
        recognizable: By id, the closed-over tensors that the function could recognize among its arguments.
        paused: Makes a block in the trace that runs none of the user's code.
        note_draw: Is called for each random operation in the trace, with the generator that it was given.
    """

    def __init__(self, *, is_trial: bool = False) -> None:
        self._is_trial, self._observer = is_trial, Observer()
        self.paused, self.note_draw = self._observer.paused, self._observer.note_draw
        self.change: ChangesState | None = None
        self.recognizable: dict[int, Tensor] = {}
        self._places: list[Place] = []
        self._is_as_it_was: Callable[[], bool] = lambda: False
        self._last_culprit: list[Place] = []
        #: If the trace changed some places, all of them as they were before.
        self._before: list[Place] = []
        #: The lists and dicts that it came across.
        self._containers: list[Items] = []

    @contextlib.contextmanager
    def tracing(self, roots: Sequence[tuple[str, object]], forward: "Watch | None" = None) -> Iterator[None]:
        """A block around a trace.

        Args:
            roots: The values that the traced code starts from, with their names.
            forward: For a backward pass, the watch of its forward pass.

        Raises:
            CannotTrace: If the block does, or leaves a traced tensor behind. All that it changed is then undone.
        """
        reach = Reach("it", MAX_VALUES, takes_arguments=forward is not None)
        try:
            with contextlib.closing(reach):
                for name, value in roots:
                    reach.add(value, name)
                for place in forward._containers if forward else ():  # a hook such as `found.append` runs no Python
                    reach.note(id(place.container), place.afresh, is_readable=False)
                with self._observer.observing(reach):
                    yield
            self._conclude(list(reach.places.values()), is_backward=forward is not None)
        except BaseException as error:
            places = list(reach.places.values())
            ends_an_eager_call_too = isinstance(error, Exception) and not _hold_traced(_changed(places))
            if self._is_trial or not ends_an_eager_call_too:
                _undo(places)
            raise
        finally:
            self._places = list(reach.readable.values())
            self.recognizable = reach.tensors if reach.compares_identities else {}
            for memo in [place for place in self._places if isinstance(place, Memo)]:
                memo.seen = memo.now()

    def _conclude(self, places: list[Place], is_backward: bool) -> None:
        self._containers = [place.blank() for place in places if isinstance(place, Items)]
        if changed := _changed(places):
            self.change, self._before = ChangesState("it", changed), places
        if self._is_trial:
            _undo(places)
        elif self.change is not None and (_hold_traced(changed) or (is_backward and not self.change.may_settle)):
            raise self.change

    @contextlib.contextmanager
    def unchanged_by(self, what: str, fn: Callable[..., Any], *values: Any) -> Iterator[None]:
        """A block around one trace of the body `fn` of a loop or branch, which the graph may run any number of times.

        Raises:
            ChangesState: If the block changes what `fn`, or an object among the pytrees `values`, leads to.
        """
        reach, observer = Reach(what), self._observer
        try:
            with self.paused():
                reach.add(fn, getattr(fn, "__name__", "self"))
                for value in Flat(values).objects:
                    reach.add(value, f"the {type(value).__name__}")
                observer.reaches.append(reach)
            yield
        finally:
            with self.paused():
                observer.reaches = [each for each in observer.reaches if each is not reach]
                reach.close()
        with self.paused():
            if changed := _changed(list(reach.places.values())):
                observer.refusal = ChangesState(what, changed)
                raise observer.refusal

    def has_met(self, value: object) -> bool:
        """During the trace, whether `value` is known to be older than that."""
        return self._observer.reaches[0].has_met(value)

    @property
    def size(self) -> int:
        """How many values `is_current` compares."""
        return sum(place.size for place in self._places)

    def is_current(self) -> bool:
        """Whether all is as it was when the function was traced."""
        return self._is_as_it_was() or self.first_change() is None

    def first_change(self) -> str | None:
        """The name of something that has changed since the trace, or `None`."""
        for place in (*self._last_culprit, *self._places):
            if place.has_changed():
                self._last_culprit = [place]
                return place.changed_part()
        self._is_as_it_was = QuickCheck(self._places)  # a number may have been replaced by its equal
        return None

    def undo(self) -> None:
        """Take back what the trace changed, since its graph will not be run."""
        _undo(self._before)
