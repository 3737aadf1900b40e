"""Seeing what Python code does while it is traced: which functions start, which attributes and generators it uses."""

import concurrent.futures
import contextlib
import functools
import gc
import importlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

import torch

from tdfunc import _torch
from tdfunc.tracing import attribute_spies as spies
from tdfunc.tracing.places import Copied
from tdfunc.tracing.reach import Reach, is_library, use_of
from tdfunc.tracing.refusals import CannotTrace

_DRAWS = "it draws from a torch.Generator, or from one that it seeds or rewinds. Use a key from tdfunc.random instead"
#: What runs below a function of these modules is no part of the traced function, whoever wrote it.
_ASIDE = frozenset({"importlib", "importlib._bootstrap", "logging", "warnings", "_py_warnings"})
#: The parts of torch in which users and their libraries replace functions.
_PATCHED = ("torch.nn.modules.", "torch.nn.functional", "torch.distributions.")
_STARTS_A_THREAD = {id(fn.__code__) for fn in (threading.Thread.start, concurrent.futures.ThreadPoolExecutor.submit)}
_HASHES_A_TENSOR = torch.Tensor.__hash__.__code__
#: The functions of libraries whose start matters.
_EVENTFUL = {*_STARTS_A_THREAD, id(_HASHES_A_TENSOR)}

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


def _put_back(profiler: Any) -> None:
    """The inverse of `sys.getprofile`. In Python 3.11, that of `cProfile` is no function, and must install itself."""
    if profiler is None or callable(profiler):
        sys.setprofile(profiler)
    else:
        sys.setprofile(None)
        profiler.enable()


def _is_called_by_the_user(frame: FrameType) -> bool:
    """Whether the user's code has made a call, directly or through a container of the standard library."""
    modules = (str(caller.f_globals.get("__name__")) for caller, _ in traceback.walk_stack(frame.f_back))
    return not is_library(next(name for name in modules if name not in ("collections", "weakref", "_weakrefset")))


def _import_ahead(frame: FrameType) -> None:
    """If a frame is about to import a part of torch, do that here in the hook, where it takes half the time."""
    if frame.f_code.co_name in ("_find_and_load", "import_module"):
        name, package = frame.f_locals.get("name"), frame.f_locals.get("package")
        if isinstance(name, str) and (name.startswith("torch.") or package == "torch"):
            with contextlib.suppress(ImportError):  # the frame will raise it
                importlib.import_module(name, package)


def _state_of(generator: torch.Generator) -> bytes:
    with _torch.plain_kernels(), _torch.without_transforms():
        return generator.get_state().numpy().tobytes()


def _set_state(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class Observer:
    """Tells some reaches what the code in this thread does.

    Attributes:
        reaches: That of the traced function, and then that of each body inside it that is being traced.
        refusal: What has been raised into the traced code. It is raised again at the end, in case that has caught it.
    """

    def __init__(self) -> None:
        self.reaches: list[Reach] = []
        self.refusal: BaseException | None = None
        self._is_paused = self._has_drawn = self._has_rewound = False
        #: The frames whose end is awaited, innermost last, each with what to do with its result.
        self._awaited: list[tuple[FrameType, Callable[[Any], None]]] = []
        self._hook: object = None

    @contextlib.contextmanager
    def observing(self, reach: Reach) -> Iterator[None]:
        """A block whose code is the traced function."""
        profiler, listener, hook = sys.getprofile(), spies.this_thread.listener, self._new_hook()
        with _without_collector():
            self.reaches, self._hook, spies.this_thread.listener = [reach], hook, self._attribute_is_used
            try:
                sys.setprofile(hook)
                yield
                if sys.getprofile() is not hook:
                    raise CannotTrace("it starts a profiler, which hides from jit what runs")
            finally:
                _put_back(profiler)
                self.reaches, self._hook, self._awaited, spies.this_thread.listener = [], None, [], listener
                refusal, self.refusal = self.refusal, None
                if refusal is not None:
                    raise refusal

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block that runs none of the user's code, and is not slowed down by looking for it."""
        was_paused, profiler = self._is_paused, sys.getprofile()
        unhooks = profiler is self._hook and sys.version_info < (3, 12)  # later ones would instrument all code anew
        self._is_paused = True
        if unhooks:
            sys.setprofile(None)
        try:
            yield
        finally:
            if unhooks:
                sys.setprofile(profiler)
            self._is_paused = was_paused

    def note_draw(self, generator: torch.Generator | None) -> None:
        """Called for each random operation, with the generator that it was given."""
        self._has_drawn = True
        if generator is not None or self._has_rewound:
            raise CannotTrace(_DRAWS)

    def _new_hook(self) -> Callable[[FrameType, str, Any], None]:
        """The function that Python calls at each call and return. Most are inside torch, and must be quick."""
        uneventful: dict[int, object] = {}

        def hook(frame: FrameType, event: str, argument: Any) -> None:
            if event == "call":
                if id(frame.f_code) not in uneventful and not self._is_paused:
                    module = frame.f_globals.get("__name__")
                    if is_library(module) and module not in _ASIDE and id(frame.f_code) not in _EVENTFUL:
                        uneventful[id(frame.f_code)] = frame.f_code
                        if str(module).startswith(_PATCHED) and module != torch.nn.Module.__module__:
                            self._react(self.reaches[0].torch_code_starts, frame)
                    else:
                        self._react(self._code_starts, frame)
            elif event == "c_call":
                if (type(argument.__self__) is torch.Generator or argument is os.urandom) and not self._is_paused:
                    self._react(self._generator_is_used, argument)
            elif event == "return" and self._awaited and self._awaited[-1][0] is frame:
                self._react(self._awaited.pop()[1], argument)

        return hook

    def _react(self, action: Callable[..., None], *arguments: Any) -> None:
        """Do something about an event, unseen by the spies."""
        listener, spies.this_thread.listener = spies.this_thread.listener, None
        try:
            action(*arguments)
        except (Exception, CannotTrace) as error:
            self.refusal = error
            raise
        finally:
            spies.this_thread.listener = listener

    def _code_starts(self, frame: FrameType) -> None:
        if id(frame.f_code) in _STARTS_A_THREAD:
            raise CannotTrace("it hands work to another thread, where jit cannot see it. Do that outside")
        if frame.f_code is _HASHES_A_TENSOR:
            self.reaches[0].compares_identities |= _is_called_by_the_user(frame)
            return
        if frame.f_globals.get("__name__") in _ASIDE:
            _import_ahead(frame)
            self._is_paused = True
            self._awaited.append((frame, functools.partial(self._resume, frame.f_back)))
            return
        for reach in self.reaches:
            reach.code_starts(frame)
        names = {reach: name for reach in self.reaches if (name := reach.memoized.get(id(frame.f_code)))}
        if names:
            self._awaited.append((frame, functools.partial(self._result_is_kept, names)))

    def _result_is_kept(self, names: dict[Reach, str], result: object) -> None:
        for reach, name in names.items():
            reach.add(result, name)

    def _resume(self, caller: FrameType | None, result: object) -> None:
        self._is_paused = False
        if isinstance(result, ModuleType) and caller and not is_library(caller.f_globals.get("__name__")):
            self._result_is_kept(dict.fromkeys(self.reaches, result.__name__), result)

    def _attribute_is_used(self, value: object, name: str, frame: FrameType) -> None:
        if not self._is_paused:
            self._react(self._note_attribute, value, name, frame)

    def _note_attribute(self, value: object, name: str, frame: FrameType) -> None:
        with self.paused():
            if (use := use_of(value, name, frame)) is not None:
                for reach in self.reaches:
                    reach.attribute_is_used(type(value), use)

    def _generator_is_used(self, method: Any) -> None:
        """Traced draws are fake and move no generator, so one that is set would give the graph other numbers."""
        generator, name = method.__self__, method.__name__
        if method is os.urandom:
            raise CannotTrace("it draws from the system's entropy. Use a key from tdfunc.random instead")
        if name in ("manual_seed", "seed") or (name == "set_state" and self._has_drawn):
            raise CannotTrace(_DRAWS)
        if name == "initial_seed":
            self.reaches[0].note(method, lambda: Copied("torch's seed", lambda _: None, method))
        elif name == "set_state":  # harmless if it only puts back the state that is there, as `fork_rng` does
            self._has_rewound, put = True, functools.partial(_set_state, generator)
            place = functools.partial(Copied, "torch's generator", put, _state_of, generator)
            self.reaches[0].note(id(generator), place, is_readable=False)
