import collections
import dataclasses
import enum
import pickle
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import Pair, same

import tdfunc
from tdfunc import freeze
from tdfunc.testing import assert_close


@pytest.fixture
def tree():
    return freeze({"obs": {"pixels": torch.randn(4, 3), "depth": torch.randn(4)}, "act": {"a": torch.arange(4)}}, [4])


def test_sources():
    Point = collections.namedtuple("Point", "x y")
    Step = dataclasses.make_dataclass("Step", ["point", "reward"])
    want = {"point": {"x": torch.tensor([1, 2]), "y": torch.tensor([0.5, 1.0])}, "reward": torch.tensor([True, False])}
    flat = {("point", "x"): np.array([2, 1])[::-1], "reward": (True, False), "point": {"y": [0.5, 1.0]}}
    for source in (want, flat, Step(Point(range(1, 3), [0.5, 1.0]), np.array([True, False])), freeze(want)):
        out = freeze(source, "auto")
        same(out.to_dict(), want)
        assert out.shape == out["point"].shape == (2,) and list(out.keys()) == ["point", "reward"]


def test_what_is_not_a_number_is_a_constant_or_a_column():
    Mode = enum.IntEnum("Mode", "A")
    values = {
        "none": None,
        "mode": Mode.A,
        "short": ["a"],
        "words": ["a", "b"],
        "lists": [[1], [2, 3]],
        "pair": ("a", "b"),
    }
    row = freeze(values | {"array": np.array(["p", "q"]), "rows": [torch.ones(1), torch.ones(2)]}, 2)[1]
    same(row.to_dict(), values | {"words": "b", "lists": [2, 3], "array": "q", "rows": torch.ones(2)})
    assert freeze({"x": torch.ones(2), "words": ["a", "b"]}, "auto")[0]["words"] == "a"


def test_leaves_are_shared_unless_copied(tree):
    assert freeze(tree) is tree and freeze(tree.to_dict())["act", "a"] is tree["act", "a"]
    assert freeze(tree, copy=True)["act", "a"].data_ptr() != tree["act", "a"].data_ptr()


def test_reading(tree):
    assert isinstance(tree, Mapping) and len(tree) == 4 and len(tree[0]) == 0
    assert list(tree.keys(True)) == ["obs", ("obs", "pixels"), ("obs", "depth"), "act", ("act", "a")]
    assert list(tree.keys(True, True, sort=True)) == [("act", "a"), ("obs", "depth"), ("obs", "pixels")]
    assert tree[("obs", ("pixels",))] is tree.get(("obs", "pixels")) is dict(tree["obs"].items())["pixels"]
    assert tree.get(("obs", "pixels", "deeper"), 7) == 7 and ("act", "b") not in tree
    assert [int(row["act", "a"]) for row in reversed(tree)] == [3, 2, 1, 0]
    assert (tree.ndim, tree.dim(), tree.numel(), tree.size(-1), tree["obs"].dtype) == (1, 1, 4, 4, torch.float32)
    with pytest.raises(AttributeError, match="float32.*int64"):
        _ = tree.dtype


def test_edits_share_what_they_do_not_touch(tree):
    before = tree.clone()
    edits = {
        ("pixels", "depth", "new"): tree.set(("obs", "new"), torch.ones(4)),
        ("pixels", "depth", "deep"): tree.update({"obs": {"deep": {"x": torch.ones(4)}}}),
        ("depth",): tree.exclude(("obs", "pixels"), "absent"),
        ("pixels",): tree.select(("obs", "pixels"), "act", "absent", strict=False),
        ("depth", "image"): tree.rename_key(("obs", "pixels"), ("obs", "image")),
        ("pixels", "depth"): tree.at[0].set({"obs": {"depth": 0.0}}),
    }
    for keys, edited in edits.items():
        assert tuple(edited["obs"].keys()) == keys and edited["act"] is tree["act"]
    same(tree, before)


def test_a_key_can_move_up_or_down_its_own_path(tree):
    assert tree.rename_key("act", ("act", "old"))["act", "old", "a"] is tree["act", "a"]
    assert tree.thaw(copy=False).rename_key_(("act", "a"), "act")["act"] is tree["act", "a"]


def test_a_mutable_tree_or_record_inside_a_frozen_one_cannot_change_it():
    child, record = tdfunc.TensorDict(x=torch.ones(2)), Pair(torch.ones(2), torch.ones(2), batch_size=[2])
    tree = freeze({"child": child, "record": record}, [2])
    child["y"], record.left = torch.ones(2), torch.zeros(2)
    assert "y" not in tree["child"] and tree["record"].left.sum() == 2
    for held in (
        tree,
        tree[:1],
        tdfunc.pytree.map(torch.neg, tree),
        tdfunc.pack(tree),
        pickle.loads(pickle.dumps(tree)),
    ):
        assert type(held["record"]) is Pair
        with pytest.raises(AttributeError, match="frozen"):
            held["record"].left = held["record"].right
    tree.thaw()["record"].left = torch.zeros(2)


@pytest.mark.parametrize(
    ("operation", "names"),
    [
        (lambda t: t[0], ["b", "c"]),
        (lambda t: t[:, None, 1:], ["a", None, "b", "c"]),
        (lambda t: t[:, [0, 0]], ["a", "b", "c"]),
        (lambda t: t[[0], :, [0]], [None, "b"]),
        (lambda t: t[0, :, [0]], ["b", "c"]),
        (lambda t: t[:, torch.ones(3, 1, dtype=torch.bool)], ["a", None]),
        (lambda t: t.permute("c", "a", "b"), ["c", "a", "b"]),
        (lambda t: t.flatten("a", "b"), [None, "c"]),
        (lambda t: t.reshape(2, 3), ["a", "b"]),
        (lambda t: t.reshape(3, 2, 1), [None, None, "c"]),
        (lambda t: t.unflatten("b", (1, 3)), ["a", None, None, "c"]),
        (lambda t: t.squeeze(), ["a", "b"]),
        (lambda t: t.sum("b"), ["a", "c"]),
        (lambda t: t.expand(5, 2, 3, 1), [None, "a", "b", "c"]),
        (lambda t: tdfunc.stack([t.rename(None), t], 1), ["a", None, "b", "c"]),
        (lambda t: t.rename(b="z") * 2, ["a", "z", "c"]),
        (lambda t: tdfunc.vmap(lambda row: row, "b")(t), [None, "a", "c"]),
    ],
)
@pytest.mark.parametrize("form", [freeze, tdfunc.pack])
def test_names_follow_their_dims(operation, names, form):
    child = freeze({"x": torch.ones(2, 3, 1, 5)}, [2, 3, 1, 5], names=[None, None, None, "own"])
    out = operation(form(freeze({"child": child}, [2, 3, 1], names=["a", "b", "c"])))
    assert out.names == names and out["child"].names == [*names, "own"]


def nested(depth, leaf):
    return leaf if not depth else {"k": nested(depth - 1, leaf)}


def cyclic():
    source = {}
    source["a"] = source["b"] = source
    return source


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: freeze({"a": {"b": torch.ones(3)}}, [4]), RuntimeError, r"\('a', 'b'\).*\[3\].*\[4\]"),
        (lambda t: t.set(("obs", "new"), 1.0), RuntimeError, r"\('obs', 'new'\)"),
        (lambda t: t.set("n", freeze({"x": torch.ones(3)}, [3])), RuntimeError, r"\('n', 'x'\)"),
        (lambda t: freeze({"a": {3: 1}}), TypeError, "'a'.*not 3"),
        (lambda t: freeze({"a": 1, ("a", "b"): 2}), KeyError, "'a'.*collide"),
        (lambda t: freeze(cyclic()), ValueError, "contains itself"),
        (lambda t: freeze(nested(101, 1)), ValueError, "100 levels"),
        (lambda t: freeze({"a": freeze(nested(100, 1))}), ValueError, "100 levels"),
        (lambda t: t.set(("k",) * 101, torch.ones(4)), ValueError, "100 levels"),
        (lambda t: freeze([1, 2]), TypeError, "mapping"),
        (lambda t: freeze({"state": (torch.ones(2), torch.ones(3))}, [2]), RuntimeError, "state.*batch size"),
        (lambda t: freeze({}, [-1]), ValueError, "negative"),
        (lambda t: freeze({}, [1.5]), TypeError, "batch size"),
        (lambda t: freeze({}, [1, 2], names=["a", "a"]), ValueError, "distinct"),
        (lambda t: t["obs", "typo"], KeyError, "typo.*pixels"),
        (lambda t: t.set(("act", "a", "b"), torch.ones(4)), KeyError, "is a leaf"),
        (lambda t: t.rename_key("obs", "act"), KeyError, "exists"),
        (lambda t: t.set("act.a", torch.ones(4)).flatten_keys(), KeyError, "collide"),
        (lambda t: t[0, 0], IndexError, "batch dims only"),
        (lambda t: t[4], IndexError, r"\[4\]"),
        (lambda t: t.empty()[[0, 4]], IndexError, r"batch size \[4\]"),
        (lambda t: t[torch.ones(3, dtype=torch.bool)], IndexError, r"batch size \[4\]"),
        (lambda t: t[["obs"]], IndexError, "select"),
        (lambda t: t[None].rename("a", None) + t[None].rename(None, "a"), ValueError, "distinct"),
        (lambda t: t[1.5], IndexError, "neither a key"),
        (lambda t: t["obs"].squeeze(1), IndexError, "batch dims only"),
        (lambda t: t.reshape(3, -1), RuntimeError, "4 rows"),
        (lambda t: t.split([1, 1]), RuntimeError, "add up to 4"),
        (lambda t: t.split(0), RuntimeError, "add up to 4"),
        (lambda t: t + t.exclude(("obs", "depth")), KeyError, "'obs'.*lacks.*depth"),
        (lambda t: t + torch.ones(3), ValueError, "tdfunc.map"),
        (lambda t: t.mean(), RuntimeError, r"\('act', 'a'\)"),
        (
            lambda t: torch.stack([t, t.set(("obs", "pixels"), torch.ones(4, 2))]),
            ValueError,
            "pixels.*tree 1.*lazy_stack",
        ),
        (lambda t: torch.cat([t, t.set("more", torch.ones(4))]), KeyError, "also has.*more"),
        (lambda t: torch.stack([t, t[:2]]), ValueError, "batch size"),
        (lambda t: torch.stack([t, t.set("act", torch.ones(4))]), ValueError, "'act'"),
        (lambda t: torch.cat([t.rename("a"), t.rename("b")]), ValueError, "names"),
        (lambda t: t.at[0].set({"obs": {"typo": 1}}), KeyError, "typo"),
        (lambda t: t.at[0].set({"obs": {"pixels": torch.ones(2)}}), ValueError, "pixels"),
        (lambda t: t.at[0].add(0.5), TypeError, r"\('act', 'a'\)"),
        (lambda t: t.__setitem__("x", 1), TypeError, "set.*at.*thaw"),
        (lambda t: t.__delitem__("obs"), TypeError, "frozen"),
        (lambda t: setattr(t, "batch_size", []), AttributeError, "batch_size"),
        (bool, RuntimeError, "truth"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(tree, call, error, message):
    before = tree.clone()
    with pytest.raises(error, match=message):
        call(tree)
    same(tree, before)


def test_the_deepest_tree_still_works():
    deep = freeze(nested(100, torch.ones(2)), [2])
    out = tdfunc.vmap(lambda row: tdfunc.pytree.map(torch.neg, row + row))(tdfunc.pack(torch.cat([deep, deep])))
    assert pickle.loads(pickle.dumps(out))[("k",) * 100].tolist() == [-2] * 4


def test_repr_is_short_and_reads_no_data():
    huge = freeze({f"key {i}": torch.empty(10**6, 10**6, device="meta") for i in range(10_000)}, [10**6])
    lines = repr(huge).splitlines()
    assert len(lines) < 40 and "'key 0': float32[1000000, 1000000] on meta" in lines[1] and "9970 more" in lines[-2]


def test_spec_tells_structures_apart(tree):
    others = [tree[:2], tree.double(), tree.to("meta"), tree.exclude("act"), freeze(tree, []), tree.set("s", "x")]
    assert len({tdfunc.spec(t) for t in [tree, tree * 2, tree.thaw(), tree.select("act", "obs"), *others]}) == 7


@pytest.mark.parametrize("cls", [tdfunc.FrozenTensorDict, tdfunc.TensorDict])
def test_a_tree_is_a_dataclass_that_rebuilds_itself(cls):
    tree = cls({"n": {"x": torch.ones(2)}, "tags": tdfunc.NonTensorData(["a", "b"])}, [2], "cpu", ["row"])
    twin = dataclasses.replace(tree, **{field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)})
    same(twin, tree)
    assert type(twin) is cls and twin.device == tree.device


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda t: t.at[0].add({"obs": {"depth": 1}}), r"\('obs', 'depth'\)"),
        (lambda t: t.exclude(("act", "a")), "'act'.*keys"),
        (lambda t: freeze(t, []), "batch size"),
        (lambda t: t.rename("row"), "names"),
        (lambda t: t.double(), "dtype"),
        (lambda t: t.set(("act", "a"), "text"), r"\('act', 'a'\)"),
    ],
)
def test_assert_close_names_the_difference(tree, other, message):
    with pytest.raises(AssertionError, match=message):
        assert_close(other(tree), tree)


def test_the_first_releases_pickle_still_loads():
    tree = torch.load(Path(__file__).with_name("first_release.pt"), weights_only=True)
    assert tree.names == ["row"] and tree["tag"] == "t" and tree["word"].tolist() == ["a", "é"]
    assert type(tree["pair"]) is Pair and tree["pair"].left.tolist() == [1, 2]
    assert [row.tolist() for row in tree["ragged"].tolist()] == [[0], [0, 1]]
