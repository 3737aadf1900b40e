"""Comparing trees."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.core.sequence import SequenceNode, sequence_kind
from tdfunc.errors import show
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.ragged import Ragged, is_jagged


def _expect(what: str, actual: Any, expected: Any, path: tuple[Any, ...]) -> None:
    if actual != expected:
        raise AssertionError(f"{_place(path)}{what} {actual!r}, expected {expected!r}")


def _place(path: tuple[Any, ...]) -> str:
    return f"at {show(path)}: " if path else ""


def _kind(value: Any) -> str:
    if isinstance(value, Node) and sequence_kind(value) is None:
        return "a tree" if isinstance(value, value._plain()) else f"a {type(value).__qualname__}"
    kinds = [
        (SequenceNode, "a sequence"),
        (Column, "a column"),
        (Ragged, "ragged rows"),
        (Mapping, "a mapping"),
        ((list, tuple), "a sequence"),
    ]
    if isinstance(value, Tensor):
        return "a jagged tensor" if is_jagged(value) else "a tensor"
    return next((name for cls, name in kinds if isinstance(value, cls)), "a Python value")  # type: ignore[arg-type]


def _compare(actual: Any, expected: Any, path: tuple[Any, ...], options: dict[str, Any]) -> None:
    actual, expected = (value.data if isinstance(value, Constant) else value for value in (actual, expected))
    _expect("got", _kind(actual), _kind(expected), path)
    if isinstance(actual, Node):
        _expect("batch size", list(actual._batch), list(expected._batch), path)
        _expect("dim names", actual.names, expected.names, path)  # type: ignore[attr-defined]
        actual, expected = actual._data.copy(), expected._data.copy()
    elif isinstance(actual, (Column, Ragged)):
        _expect("batch size", list(actual.batch_size), list(expected.batch_size), path)
        return _compare(actual.tolist(), expected.tolist(), path, options)
    elif is_jagged(actual):
        actual, expected = actual.unbind(), expected.unbind()
    if isinstance(actual, Mapping):
        _expect("keys", sorted(actual.keys(), key=repr), sorted(expected.keys(), key=repr), path)
        for key in actual.keys():
            _compare(actual[key], expected[key], (*path, key), options)
    elif isinstance(actual, (list, tuple)):
        _expect("length", len(actual), len(expected), path)
        for i, pair in enumerate(zip(actual, expected, strict=True)):
            _compare(*pair, (*path, i), options)
    elif isinstance(actual, Tensor) or (isinstance(actual, float) and isinstance(expected, float)):
        torch.testing.assert_close(actual, expected, msg=lambda text: _place(path) + text, **options)
    elif isinstance(actual, np.ndarray) or isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, err_msg=_place(path), strict=True)
    else:
        _expect("got", actual, expected, path)


def assert_close(actual: Any, expected: Any, **options: Any) -> None:
    """Raise an `AssertionError` that names the first path at which two trees differ.

    >>> tdfunc.testing.assert_close(tdfunc.freeze({"n": {"word": "a"}}), tdfunc.freeze({"n": {"word": "b"}}))
    Traceback (most recent call last):
    AssertionError: at ('n', 'word'): got 'a', expected 'b'

    It compares keys (in any order), batch sizes, dim names, record classes, kinds of leaf, shapes, dtypes, devices and
    values. Whether a tree is frozen, mutable or packed does not count.

    Args:
        actual: Trees and tensors, alone or in tuples, lists and dicts.
        expected: What they should be.
        options: `rtol`, `atol`, `equal_nan` and the other keywords of `torch.testing.assert_close`.
    """
    _compare(actual, expected, (), options)
