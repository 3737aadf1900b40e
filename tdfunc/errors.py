"""Error types, and the key path that an error gains on its way up a tree."""

import inspect
import warnings
from collections.abc import Sequence


class MismatchError(ValueError, RuntimeError):
    """Two things that must agree do not. Code written for torch or tensordict catches it as `RuntimeError`."""


class KeyMismatchError(MismatchError, KeyError):
    """Trees that are paired by key have different keys, or two keys collide."""

    __str__ = ValueError.__str__


class BadKeyError(KeyError, TypeError):
    """A key is not a string or a tuple of strings."""

    __str__ = TypeError.__str__


def show(path: Sequence[object]) -> str:
    """Spell a key path as it is typed, with the middle of a very long one left out."""
    if len(path) > 12:
        return f"({', '.join(map(repr, path[:6]))}, ..., {path[-1]!r})"
    return repr(path[0]) if len(path) == 1 else repr(tuple(path))


def blame(error: Exception, *keys: str) -> None:
    """Put `keys` in front of the path in the message of `error`, which the caller then re-raises.

    Walks call this from an `except` clause, so that they carry no path until something fails.
    """
    if not keys:
        return
    if len(error.args) != 1 or not isinstance(error.args[0], str) or type(error) is KeyError:
        error.add_note(f"under key {show(keys)}")
        return
    path, message = vars(error).get("_blamed", ((), error.args[0]))
    vars(error)["_blamed"] = (keys + path, message)
    error.args = (f"at {show(keys + path)}: {message}",)


def missing(path: Sequence[str], present: Sequence[str]) -> KeyError:
    """The error for a key that is absent, where `present` are the keys beside it."""
    listed = ", ".join(map(repr, present[:20])) + (", ..." if len(present) > 20 else "")
    return KeyError(f"key {show(path)} not found; the keys there are [{listed}]")


def misfit(shape: Sequence[object], batch: Sequence[int]) -> RuntimeError:
    """The error for a value whose shape does not start with the batch size."""
    return RuntimeError(
        f"batch dimension mismatch: shape {list(shape)} does not start with the batch size {list(batch)}. "
        "Reshape or expand the value, or use a shorter batch size."
    )


class CheckError(ValueError):
    """The condition of a `tdfunc.debug.check` was false."""


class StoreError(ValueError):
    """A file cannot be read as what it should be. The message names it."""


def warn(message: str) -> None:
    """Give a `UserWarning` that points at the user's line, however deep in tdfunc it arises."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("tdfunc", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
