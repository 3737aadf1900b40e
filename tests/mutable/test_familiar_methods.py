"""The methods and options that tensordict's users expect, against values worked out with plain torch."""

import collections
import dataclasses
import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from oracle import same

import tdfunc
from tdfunc import TensorDict
from tdfunc.testing import exact, trees


@pytest.fixture
def td():
    x = torch.arange(24.0).reshape(2, 3, 4)
    return TensorDict({"x": x, "n": {"y": -x[..., 0]}, "word": [list("abc"), list("def")], "unit": "m"}, [2, 3])


BLOCKS = [
    lambda t: t.flatten(),
    lambda t: t.reshape(3, 2),
    lambda t: t.view(6),
    lambda t: t.unsqueeze(1),
    lambda t: t.squeeze(),
    lambda t: t.unflatten(1, (3, 1)),
    lambda t: t.permute(1, 0),
    lambda t: t.transpose(0, 1),
    lambda t: t.movedim(0, -1),
    lambda t: t.swapaxes(0, 1),
    lambda t: t.flip(1),
    lambda t: t.roll(1, 1),
    lambda t: t.roll(2),
    lambda t: t.to(torch.float64),
    lambda t: t.flatten_keys(),
    lambda t: t.unflatten_keys(),
]


@pytest.mark.parametrize("locked", [False, True])
@pytest.mark.parametrize("block", BLOCKS)
def test_what_a_block_does_comes_back_in_the_old_shape(td, block, locked):
    want = td.clone()
    want["x"] += 1
    with block(td.lock_() if locked else td) as inside:
        inside["x"] += 1
        if not locked:
            inside["new"], want["new"] = inside["x"].sum(-1).float(), want["x"].sum(-1)
    same(td, want)


def test_a_block_keeps_the_leaves_it_only_viewed_and_a_failed_one_writes_no_keys(td):
    x, child = td["x"], td["n"]
    with td.permute(1, 0) as inside:
        inside["n", "z"] = inside["x"]
    with pytest.raises(ZeroDivisionError), td.flatten() as inside:
        inside["lost"] = inside["x"]
        raise ZeroDivisionError
    assert td["x"] is x and td["n"] is child and torch.equal(child["z"], x) and "lost" not in td
    with pytest.raises(TypeError, match="`with` block"), td.repeat(1, 2):
        pass


def test_a_reshaped_tree_does_not_keep_its_source_alive(td):
    source = td.clone()
    flipped, watcher = source.flip(0), weakref.ref(source)
    del source
    gc.collect()
    assert watcher() is None and flipped.shape == (2, 3)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("flatten", ()),
        ("unflatten", (0, (1, 2))),
        ("roll", (1, 0)),
        ("repeat", (2, 1)),
        ("repeat_interleave", (2, 0)),
        ("gather", (1, torch.tensor([[2], [0]]))),
        ("masked_select", (torch.tensor([True, False]),)),
        ("pad", ([0, 1],)),
        ("contiguous", ()),
        ("to", (torch.float64,)),
        ("to", ("meta",)),
    ],
)
def test_inplace_gives_the_tree_the_result(td, name, args):
    want = getattr(td.freeze(), name)(*args)
    with td.lock_(), pytest.raises(RuntimeError, match="locked"):
        getattr(td, name)(*args, inplace=True)
    assert getattr(td, name)(*args, inplace=True) is td and td.device == want.device == td["n"].device
    assert tdfunc.spec(td.freeze()) == tdfunc.spec(want)
    if not td["x"].is_meta:
        same(td.freeze(), want)


@pytest.mark.parametrize("name", "acos asin atan cosh erf erfc frac lgamma log10 log2 sinh tan square relu".split())
def test_more_in_place_functions(name):
    x = torch.rand(3)
    assert torch.equal(getattr(TensorDict(x=x.clone()), f"{name}_")()["x"], getattr(x, name)())


def test_maximum_and_minimum_in_place():
    a, b = torch.tensor([1.0, 5.0, torch.nan]), torch.tensor([2.0, torch.nan, 0.0])
    for name in ("maximum", "minimum"):
        got = getattr(TensorDict(x=a.clone()), f"{name}_")(TensorDict(x=b))["x"]
        torch.testing.assert_close(got, getattr(torch, name)(a, b), equal_nan=True)


def test_removing_keys(td):
    assert td.popitem()[0] == "unit" and "unit" not in td
    with pytest.raises(KeyError, match="typo"):
        td.separates("x", "typo")
    taken = td.separates(("n", "y"), "absent", strict=False)
    assert list(td.keys()) == ["x", "word"] and taken["absent"] is None and taken["n", "y"].shape == (2, 3)
    first, rest = td.split_keys(["x"], inplace=True)
    assert rest is td and list(first.keys()) == ["x"] and list(td.keys()) == ["word"]
    assert list(td.set(("a", "b"), {}).filter_empty_().keys(True)) == ["word"]


def test_naming_dims_in_place(td):
    assert td.refine_names(..., "time") is td and td["n"].names == [None, "time"]
    assert td.rename_(time="step").names == [None, "step"] and td.rename_(None)["n"].names == [None, None]
    assert td.auto_device_()["n"].device == torch.device("cpu")


def test_apply_with_defaults_children_and_strings(td):
    summed = td.apply(torch.add, td.select("n"), default=100)
    assert torch.equal(summed["x"], td["x"] + 100) and torch.equal(summed["n", "y"], 2 * td["n", "y"])
    assert summed["unit"] == "m" and summed["word"] == td["word"]
    seen = []
    td.named_apply(lambda key, v: seen.append((key, type(v))), call_on_nested=True)
    assert seen == [
        ("x", torch.Tensor),
        ("n", TensorDict),
        ("word", tdfunc.NonTensorStack),
        ("unit", tdfunc.NonTensorData),
    ]
    only_text = td.apply(lambda v: v if tdfunc.is_non_tensor(v) else None, is_leaf=tdfunc.is_leaf_nontensor)
    assert list(only_text.keys()) == ["word", "unit"]
    with pytest.raises(KeyError, match="default="):
        td.apply(lambda a, b: a, td.select("n"), call_on_nested=True)
    out = TensorDict(own=torch.ones(2, 3), batch_size=[2, 3])
    assert td.apply(torch.neg, out=out) is out and "own" in out and torch.equal(out["x"], -td["x"])
    assert td.lock_().apply(torch.neg, propagate_lock=True).is_locked and not td.apply(torch.neg).is_locked


@given(trees(elements=exact, cls=TensorDict, kinds=("tensor", "constant", "column", "ragged"), dtypes=[torch.float32]))
def test_apply_is_the_same_with_a_default_that_is_not_needed(tree):
    same(tree.apply(torch.add, tree, default=0), tree.apply(torch.add, tree))


def test_update_can_take_the_batch_size_or_replace_children(td):
    longer, before = torch.cat([td, td]), td.clone()
    with pytest.raises(RuntimeError, match="'x'"):
        td.update(longer.exclude("x"), update_batch_size=True)
    same(td, before)
    same(td.update(longer, update_batch_size=True), longer)
    td.update({"n": {"z": td["x"]}}, is_leaf=lambda cls: True)
    assert list(td["n"].keys()) == ["z"]


def test_joins_write_into_out(td):
    out = torch.zeros_like(torch.cat([td, td]))
    x = out["x"]
    assert TensorDict.cat([td, td], out=out) is out and torch.equal(x, torch.cat([td["x"], td["x"]]))
    with pytest.raises(ValueError, match="batch size"):
        TensorDict.stack([td], out=torch.stack([td, td]))


def test_lazy_stacks_are_trees_with_ragged_leaves():
    rows = [TensorDict(x=torch.ones(2, n), batch_size=2) for n in (1, 2, 2)]
    ragged = tdfunc.LazyStackedTensorDict(*rows, stack_dim=1, stack_dim_name="agent")
    assert isinstance(ragged, tdfunc.LazyStackedTensorDict) and ragged.names == [None, "agent"]
    assert ragged[0, 1]["x"].shape == (2,)
    assert not isinstance(tdfunc.maybe_dense_stack(rows[1:]), tdfunc.LazyStackedTensorDict)


def test_autograd_methods():
    w, v = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    outputs = TensorDict(a=3 * w * v, n={"b": w[:1]}, count=1)
    with pytest.raises(ValueError, match="'a'.*several elements"):
        outputs.backward()
    outputs.backward(TensorDict(a=[1.0, 2.0], n={"b": [10.0]}), inputs=TensorDict(w=w))
    assert w.grad.tolist() == [13, 6] and v.grad is None
    assert not TensorDict(w=w).zero_grad(set_to_none=False)["w"].grad.any()
    assert TensorDict(w=w).zero_grad()["w"].grad is None
    assert not outputs.detach_().requires_grad and w.requires_grad


def test_constructors_from_other_containers():
    Pair, Box = collections.namedtuple("Pair", "a b"), dataclasses.make_dataclass("Box", ["pair", "size"])
    box = Box(Pair(torch.ones(3, 2), np.zeros(3)), torch.arange(3))
    tree = tdfunc.from_any(box, auto_batch_size=True)
    assert tree.shape == (3,) and list(tree.keys(True, True)) == [("pair", "a"), ("pair", "b"), "size"]
    same(TensorDict.from_dataclass(box, batch_size=3), tree)
    assert tdfunc.from_namedtuple(box.pair).to_namedtuple(Pair).a is box.pair.a
    assert tdfunc.from_any([1, 2]).tolist() == [1, 2] and tdfunc.from_any(["a", "b"]).tolist() == ["a", "b"]
    assert tdfunc.make_tensordict({"a": 1}, a=2, b=3).tolist(convert_tensors=True) == {"a": 1, "b": 3}
    assert [row["size"] for row in tree.tolist(convert_tensors=True)] == [0, 1, 2]
    with pytest.raises(TypeError, match="named tuple"):
        tdfunc.from_namedtuple((1, 2))


@pytest.mark.parametrize("storage", [None, "shared", "memmap"])
def test_from_schema(storage):
    tree = TensorDict.from_schema(
        {"x": ([2], torch.int8), ("n", "y"): ([], torch.float64)}, batch_size=3, storage=storage
    )
    tree[1] = 1
    assert tree["x"].tolist() == [[0, 0], [1, 1], [0, 0]] and tree["n", "y"].dtype == torch.float64
    assert tree.is_memmap() == (storage == "memmap") and tree.is_locked == (storage is not None)


def test_merging_leaves_its_inputs_alone():
    a, b = TensorDict(x=1, n={"y": 1}, leaf=1), TensorDict(x=2, n={"y": 2, "z": 2}, leaf={"k": 2}, m={"w": 2})
    merged = tdfunc.merge_tensordicts(a, b, callback_exist={("n", "y"): torch.add})
    assert merged.tolist(convert_tensors=True) == {"x": 1, "n": {"y": 3, "z": 2}, "leaf": 1, "m": {"w": 2}}
    assert "z" not in a["n"] and merged["m"] is not b["m"]


def test_is_consolidated(td):
    assert td.consolidate().is_consolidated() and not td.is_consolidated() and not td.clone().lock_().is_consolidated()
    assert td.consolidate(inplace=True, share_memory=True) is td and td.is_consolidated() and td.is_shared()


@pytest.mark.parametrize("flatten", [True, False])
def test_an_empty_tree_takes_a_whole_state(td, flatten, tmp_path):
    td["pair"] = (td["x"], {"y": td["x"]})
    td["finer"] = TensorDict(z=td["x"], batch_size=[2, 3, 4])
    torch.save(td.state_dict(flatten=flatten), tmp_path / "state.pt")
    same(TensorDict().load_state_dict(torch.load(tmp_path / "state.pt"), strict=False), td)


def test_where_into_out(td):
    rows, child = torch.tensor([True, False]), td["n"]
    assert td.where(rows, td.replace(new=td["x"]) * 0 + 1, pad=5, out=td, update_batch_size=True) is td
    assert td["n"] is child and child["y"][1].tolist() == [1, 1, 1] and td["new"][:, 0, 0].tolist() == [5, 1]
