"""What goes wrong while tracing, told in terms of the user's code."""

import sys
from types import TracebackType

from tdfunc.graph.steps import Origin

_LIBRARIES = frozenset({"torch", "tdfunc", "optree", "contextlib", "copy", "functools"})
_TRACER_MODULES = (
    *[f"tdfunc.{name}" for name in ("graph", "backends", "tracing", "transforms.jit", "transforms.traced_loops")],
    *[f"torch.{name}" for name in ("_compile", "_dynamo", "_decomp", "_refs", "_prims", "_ops", "_subclasses")],
)


class CannotTrace(BaseException):
    """The function is sound, but no graph can stand for it, so the caller runs it as plain Python instead.

    It is no `Exception`, so that it passes the `except` clauses of the code in between.
    """


class CannotLoop(CannotTrace):
    """A body cannot be traced as a loop of its own, though it can be as part of the code around it."""


class NeedsValues(RuntimeError):
    """An operation cannot run on fake tensors."""


def user_line() -> Origin:
    """The innermost running line outside torch and tdfunc."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno)


def without_tracer_frames(traceback: TracebackType | None) -> TracebackType | None:
    """A traceback without the frames of `jit` itself, so that it ends at the user's line."""
    kept = []
    while traceback is not None:
        if not traceback.tb_frame.f_globals.get("__name__", "").startswith(_TRACER_MODULES):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def value_was_read() -> NeedsValues:
    """The error for Python code that needs the values of a traced tensor."""
    return NeedsValues(
        f"inside tdfunc.jit a tensor has no values that Python could read, but this line needs them:\n  {user_line()}\n"
        "For a branch use tdfunc.cond or torch.where, and for a loop tdfunc.while_loop or tdfunc.scan. To print or "
        "convert a tensor, return it. For x[i : i + n], use x.narrow(0, i, n). To use a value as a size or a "
        "setting, pass it as a Python number."
    )


def shape_depends_on_values() -> NeedsValues:
    """The error for an operation such as `x[mask]`."""
    return NeedsValues(
        f"inside tdfunc.jit all shapes must be known, but here one depends on the values:\n  {user_line()}\n"
        "Keep the shape and mask with torch.where, give the size (as in output_size= or num_classes=), or do this "
        "outside jit."
    )


def refusal(problem: str, remedy: str) -> RuntimeError:
    """The error for anything else that a graph cannot repeat."""
    return RuntimeError(f"inside tdfunc.jit, {problem}:\n  {user_line()}\n{remedy}")
