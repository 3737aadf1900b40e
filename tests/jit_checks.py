"""Helpers for the tests of `jit`. The oracle is always the function itself, run eagerly."""

import functools
import warnings

import tdfunc
from tdfunc.testing import assert_close


def replayed(fn):
    return tdfunc.jit(fn, compile=False)


def check(fn, *args, compile=False, **tolerances):
    """Law 3. A warning would mean that the function did not run as a graph, so none is allowed."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tdfunc.jit")
        got = tdfunc.jit(fn, compile=compile)(*args)
    assert_close(got, fn(*args), equal_nan=True, **tolerances)
    return got


def counted(fn):
    @functools.wraps(fn)
    def run(*args, **kwargs):
        run.calls += 1
        return fn(*args, **kwargs)

    run.calls = 0
    return run
