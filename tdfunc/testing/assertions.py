"""Comparing trees."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.contents import fields_of, holds_tensors, is_record
from tdfunc.core.node import sequence_kind
from tdfunc.core.traverse import entries_of
from tdfunc.errors import show
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import unwrap
from tdfunc.leaves.ragged import Ragged, is_jagged
from tdfunc.tree.base import Tree
from tdfunc.tree.pytrees import open_container

_KINDS: list[tuple[Any, str]] = [
    (Column, "a column"),
    (Ragged, "ragged rows"),
    (Mapping, "a mapping"),
    ((list, tuple), "a sequence"),
]


class Relative(NamedTuple):
    """An `atol` that grows with a tensor's typical size, as the rounding of a sum that happens to cancel does."""

    share: float

    def for_values(self, x: Tensor) -> float:
        if not x.is_floating_point() and not x.is_complex():
            return 0.0
        sizes = x.detach().to_dense().abs().double()
        return self.share * max(1.0, float(sizes[sizes.isfinite()].median().nan_to_num()))


def _expect(what: str, actual: object, expected: object, path: tuple[Any, ...]) -> None:
    if actual != expected:
        raise AssertionError(f"{_place(path)}{what} {actual!r}, expected {expected!r}")


def _place(path: tuple[Any, ...]) -> str:
    return f"at {show(path)}: " if path else ""


def _kind(value: object) -> str:
    """All that must agree before the contents of two values can be compared."""
    if isinstance(value, Tree):
        if sequence_kind(value) is not None:
            return "a sequence in a tree"
        return "a tree" if isinstance(value, value._plain()) else f"a {type(value).__qualname__}"
    if isinstance(value, Tensor):
        return "a jagged tensor" if is_jagged(value) else "a tensor"
    for cls, name in _KINDS:
        if isinstance(value, cls):
            return name
    return f"a {type(value).__qualname__}" if is_record(value) or open_container(value) else "a Python value"


def _compare(actual: Any, expected: Any, path: tuple[Any, ...], options: dict[str, Any]) -> None:
    actual, expected = (unwrap(value) if isinstance(value, Constant) else value for value in (actual, expected))
    _expect("got", _kind(actual), _kind(expected), path)
    if isinstance(actual, Tree):
        _expect("batch size", list(actual.batch_size), list(expected.batch_size), path)
        _expect("dim names", actual.names, expected.names, path)
        actual, expected = dict(entries_of(actual).items()), dict(entries_of(expected).items())
    elif isinstance(actual, (Column, Ragged)):
        _expect("batch size", list(actual.batch_size), list(expected.batch_size), path)
        return _compare(actual.tolist(), expected.tolist(), path, options)
    elif is_jagged(actual):
        actual, expected = actual.unbind(), expected.unbind()
    elif not isinstance(actual, (Mapping, list, tuple)):
        actual, expected = _opened(actual, expected, path)
    if isinstance(actual, Mapping):
        _expect("keys", sorted(actual.keys(), key=repr), sorted(expected.keys(), key=repr), path)
        for key in actual.keys():
            _compare(actual[key], expected[key], (*path, key), options)
    elif isinstance(actual, (list, tuple)):
        _expect("length", len(actual), len(expected), path)
        for i, pair in enumerate(zip(actual, expected, strict=True)):
            _compare(*pair, (*path, i), options)
    elif isinstance(actual, Tensor) or (isinstance(actual, float) and isinstance(expected, float)):
        if isinstance(atol := options.get("atol"), Relative):
            options = options | {"atol": atol.for_values(torch.as_tensor(expected))}
        torch.testing.assert_close(actual, expected, msg=lambda text: _place(path) + text, **options)
    elif _is_numpy_numbers(actual) and _is_numpy_numbers(expected):
        tensors = [torch.from_numpy(np.array(x, x.dtype.newbyteorder("="), order="C")) for x in (actual, expected)]
        _compare(tensors[0], tensors[1], path, {"equal_nan": True} | options)
    elif isinstance(actual, np.ndarray) or isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, err_msg=_place(path), strict=True)
    else:
        _expect("got", actual, expected, path)


def _is_numpy_numbers(value: Any) -> bool:
    return (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.char in "?bhilqBHILQefdFD"


def _opened(actual: object, expected: object, path: tuple[Any, ...]) -> tuple[Any, Any]:
    """The contents of two dataclasses or instances of a registered class, as dicts. Other values pass."""
    ours, theirs = open_container(actual), open_container(expected)
    if ours is not None and theirs is not None:
        _expect("static data", ours.metadata, theirs.metadata, path)
        return dict(zip(ours.keys, ours.items, strict=True)), dict(zip(theirs.keys, theirs.items, strict=True))
    if is_record(actual) and holds_tensors(actual):
        return fields_of(actual), fields_of(expected)
    return actual, expected


def assert_close(
    actual: object, expected: object, *, msg: str | Callable[[str], str] | None = None, **options: Any
) -> None:
    """Raise an `AssertionError` that names the first path at which two trees or pytrees differ.

    >>> tdfunc.testing.assert_close(tdfunc.freeze({"n": {"word": "a"}}), tdfunc.freeze({"n": {"word": "b"}}))
    Traceback (most recent call last):
    AssertionError: at ('n', 'word'): got 'a', expected 'b'

    It compares keys (in any order), batch sizes, dim names, record classes, kinds of leaf, shapes, dtypes, devices and
    values. Whether a tree is frozen, mutable or packed does not count, nor whether a sequence is a tuple or a list.

    Args:
        actual: Trees and tensors, alone or in tuples, lists, dicts, dataclasses and classes registered as pytrees.
        expected: What they should be.
        msg: Text to put before the message, or a function that makes another message from it.
        options: `rtol`, `atol`, `equal_nan` and the other keywords of `torch.testing.assert_close`. They apply to
            tensors, floats and NumPy's numbers. In NumPy's, NaN equals NaN by default.
    """
    try:
        _compare(actual, expected, (), options)
    except AssertionError as error:
        if msg is None:
            raise
        raise AssertionError(msg(str(error)) if callable(msg) else f"{msg}: {error}") from None
