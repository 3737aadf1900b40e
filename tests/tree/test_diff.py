"""`tdfunc.diff`."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import given

import tdfunc
from tdfunc import diff, freeze
from tdfunc.testing import trees


@given(trees())
def test_a_copy_does_not_differ(tree):
    assert diff(tree, tree.thaw()) == {}


@pytest.mark.parametrize(
    "a, b, text",
    [
        ([1.0, 2.0, 3.0], [1.5, 2.0, 1.0], "2 of 3 values differ, by up to 2 at [2]: 3 and 1"),
        (
            [math.nan, math.inf, 9.0],
            [math.nan, math.inf, math.nan],
            "1 of 3 values differ, with a NaN at [2]: 9 and nan",
        ),
        (2**62, 2**62 + 1, f"1 of 1 values differ, by up to 1: {2**62} and {2**62 + 1}"),
        (1.0, 1.0000001, "1 of 1 values differ, by up to 1.19e-07: 1 and 1.0000001"),
        ([1], [1.0], "dtypes int64 and float32"),
        ([1], [[1]], "shapes [1] and [1, 1]"),
        ("a", "b", "'a' and 'b'"),
        (1, {"y": 1}, "a tensor and a tree"),
        (tdfunc.column(["a", "b"]), tdfunc.column(["a", "c"]), "1 of 2 rows differ, first at [1]: 'b' and 'c'"),
        (
            tdfunc.ragged([[1], [2]]),
            tdfunc.ragged([[1], [2, 3]]),
            "1 of 2 rows differ, first at [1]: shapes [1] and [2]",
        ),
    ],
)
def test_each_kind_of_difference(a, b, text):
    assert diff(freeze({"n": {"x": a}}), freeze({"n": {"x": b}})) == {("n", "x"): text}


def test_keys_batch_sizes_and_tolerances():
    a = freeze({"x": [1.0], "n": {"y": [2], "z": [3]}}, [1])
    assert diff(a, freeze({"x": [1.01], "<b>": 0}), rtol=0.1) == {
        (): "batch sizes [1] and []",
        ("n", "y"): "only in the first",
        ("n", "z"): "only in the first",
        ("<b>",): "only in the second",
    }
    assert "<b>" not in diff(freeze({}), freeze({"<b>": 0}))._repr_html_() and "x" in diff(a, a + 1, atol=0.5)


def test_settings_without_tensors():
    assert diff({"lr": 0.1, "same": [1]}, {"lr": 0.2, "same": [1]}) == {("lr",): "0.1 and 0.2"} and not diff({}, {})


def test_large_tensors_in_pytrees():
    x = torch.zeros(3, 700_000)
    found = diff({"w": [x]}, {"w": [x.index_put((torch.tensor([0, 2]), torch.tensor([5, 7])), torch.tensor([1.0, 3]))]})
    assert repr(found) == "w.0  2 of 2,100,000 values differ, by up to 3 at [2, 7]: 0 and 3"


def test_arrays_dataclasses_and_tables_are_opened():
    pandas = pytest.importorskip("pandas")
    Run = dataclasses.make_dataclass("Run", ["lr", "curve", "table"])
    a, b = [Run(x, np.array([0.0, x]), pandas.DataFrame({"n": [1], "word": [str(x)]})) for x in (1.0, 2.0)]
    assert diff([a], [b]) == {
        ("0", "lr"): "1.0 and 2.0",
        ("0", "curve"): "1 of 2 values differ, by up to 1 at [1]: 1 and 2",
        ("0", "table", "word"): "1 of 1 rows differ, first at [0]: '1.0' and '2.0'",
    }
    assert list(diff(a, b, atol=1)) == [("table", "word")] and not diff(a.table, a.table)


def test_a_report_shows_what_differs_and_stays_short():
    assert "'xxxxay' and 'xxxxby'" in diff({"s": "x" * 50 + "ay"}, {"s": "x" * 50 + "by"})["s"]
    assert "unflatten_keys" in diff({"a.b": torch.ones(1)}, {"a": {"b": torch.ones(1)}})["a.b"]
    many = diff(list(range(150)), [-1] * 150)
    assert len(many) == 150 and repr(many).splitlines()[100:] == ["...  50 more"]
