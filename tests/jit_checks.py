"""Helpers for the tests of `jit`. The oracle is always the function itself, run eagerly."""

import functools
import tempfile
import warnings
import weakref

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


class Tally:
    """Counts calls in a file, which is no Python state that `jit` would follow."""

    def __init__(self):
        self._file = tempfile.TemporaryFile(buffering=0)
        weakref.finalize(self, self._file.close)

    def add(self):
        self._file.write(b".")

    def __len__(self):
        return self._file.tell()


class counted:
    """`fn`, with the number of times that its Python has run in `calls`."""

    def __init__(self, fn):
        functools.update_wrapper(self, fn, updated=())
        self._tally = Tally()

    def __call__(self, *args, **kwargs):
        self._tally.add()
        return self.__wrapped__(*args, **kwargs)

    @property
    def calls(self):
        return len(self._tally)
