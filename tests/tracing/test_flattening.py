"""Taking pytrees apart, and saying where two differ."""

import dataclasses

import pytest
import torch

import tdfunc
from tdfunc.testing import assert_close
from tdfunc.tracing.flattening import Flat, first_difference, leaves_by_path, unpacked, with_leaves


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    note: str = "text"


def test_flat_and_paths_agree_and_rebuild():
    packed = tdfunc.pack(tdfunc.freeze({"b": torch.randn(2), "a": {"c": torch.randn(2, 3)}}, [2]))
    value = {"packed": packed, "rest": (torch.ones(1), 1.5, tdfunc.freeze({"w": ["x", "y"]}, [2]))}
    flat, loose = Flat(value), Flat(unpacked(value))
    assert (len(flat.tensors), len(loose.tensors)) == (3, 4)
    assert list(leaves_by_path(value)) == [
        ("packed", "b"),
        ("packed", "a", "c"),
        ("rest", 0),
        ("rest", 1),
        ("rest", 2, "w"),
    ]
    assert_close(flat.with_tensors([x.flip(0) for x in flat.tensors])["packed"], packed.flip(0))
    changed = with_leaves(value, {("packed", "b"): torch.zeros(2)}, repack=True)
    assert len(Flat(changed).tensors) == 3 and not changed["packed"]["b"].any()
    assert first_difference(value, loose.value) is None


@pytest.mark.parametrize(
    "ours, theirs, path, words",
    [
        ({"a": 1}, {"a": 1, "b": 2}, ("b",), "nothing"),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, (), "order"),
        ([torch.ones(2)], [torch.ones(3)], (0,), "[2]"),
        (Pair(torch.ones(1)), Pair(torch.ones(1), "other"), ("note",), "str"),
        ((tdfunc.freeze({}, [2]),), (tdfunc.freeze({}, [3]),), (0,), "batch size"),
    ],
)
def test_a_difference_has_its_path(ours, theirs, path, words):
    found = first_difference(ours, theirs)
    assert found.path == path and words in found.ours
    assert first_difference(ours, ours) is None
