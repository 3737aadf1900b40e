import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import ALL_KINDS, check_rows, leaves, row_ids, same

import tdfunc
from tdfunc import TensorDict
from tdfunc.testing import exact, indices, trees


@pytest.fixture
def td():
    agents = TensorDict({"obs": torch.randn(3, 2, 4)}, [3, 2])
    return TensorDict({"x": torch.randn(3, 2), "agents": agents, "count": torch.arange(3)}, [3])


def test_constructors():
    source = {"x": torch.ones(3, 2), "n": {"y": torch.ones(3, 2, 5)}}
    same(TensorDict(batch_size=3, **source), TensorDict(source=source, batch_size=[3]))
    assert TensorDict().shape == TensorDict(source).shape == TensorDict.from_dict(source).shape == ()
    sized = TensorDict.from_dict(source, auto_batch_size=True)
    assert (sized.shape, sized["n"].shape) == ((3, 2), (3, 2, 5))
    assert TensorDict(source).auto_batch_size_(1)["n"].shape == (3,)
    assert TensorDict.cat([sized, sized]).shape == (6, 2) and TensorDict.stack([sized], 1).shape == (3, 1, 2)
    assert isinstance(sized, tdfunc.TensorDictBase) and tdfunc.is_tensor_collection(TensorDict)
    assert not tdfunc.is_tensor_collection(source)


def test_batch_size_names_and_device_reach_held_children(td):
    child = td["agents"]
    td.names = ["env"]
    assert child.names == ["env", None]
    td.exclude("count", inplace=True).batch_size = [3, 2]
    td.batch_size = []
    assert td["agents"] is child and child.shape == (3, 2)
    holder = TensorDict({"child": child}, [3], device="cpu")
    assert holder["child"] is child and child.device == torch.device("cpu")
    assert holder.clear_device_()["child"].device is None
    assert TensorDict(device="meta").set("x", torch.ones(1))["x"].is_meta


def test_a_child_whose_batch_size_no_longer_fits_is_noticed(td):
    td["agents"].masked_select_(torch.tensor([True, False, True]))
    for use in (lambda: td[1], lambda: td + 1, lambda: torch.cat([td, td]), td.freeze):
        with pytest.raises(RuntimeError, match="'agents'.*parent"):
            use()


def test_shrinking_a_selection_leaves_its_source_whole(td):
    before = td.clone()
    same(td.exclude("x").masked_select_(torch.tensor([True, False, True])), td[::2].exclude("x"))
    same(td, before)


def test_python_floats_reach_doubles_unrounded():
    td = TensorDict({"n": {"x": torch.zeros(4, dtype=torch.float64)}}, [4])
    td.set_(("n", "x"), [0.1, 0, 0, 1e300]).set_at_(("n", "x"), 0.1, 1)[2] = {"n": {"x": 0.1}}
    assert td["n", "x"].tolist() == [0.1, 0.1, 0.1, 1e300]
    assert (td - {"n": {"x": [0.1] * 4}}).at[3].set({("n", "x"): 0.3})["n", "x"].tolist() == [0, 0, 0, 0.3]


def test_a_cast_never_gives_the_same_mutable_tree(td):
    floats = td.exclude("count").to("cpu")
    assert floats.to("cpu") is floats and floats.float() is not floats
    assert td.to(floats.double()).dtype == torch.float64


def test_a_refused_update_leaves_the_inserted_child_alone(td):
    child = TensorDict({}, [3], names=["own"])
    with pytest.raises(RuntimeError, match="'bad'"):
        td.rename("row").update({"child": child, "bad": torch.ones(4)})
    assert child.names == ["own"]


@pytest.mark.parametrize("make", [lambda td: tdfunc.pack(td).thaw(), TensorDict.consolidate])
def test_leaves_of_one_buffer_change_independently(make):
    td, weight = make(TensorDict(x=torch.ones(2), y=torch.ones(2))), torch.ones(2, requires_grad=True)
    loss = (weight * td["x"]).sum()
    td["y"].add_(weight)
    assert torch.autograd.grad(loss + td["y"].sum(), weight)[0].tolist() == [2, 2]


def test_the_gradients_of_a_mutable_tree_can_be_written():
    grads = tdfunc.grad(lambda p: (p["a"] + p["b"]).sum())(TensorDict(a=torch.ones(2), b=torch.ones(2)))
    grads["a"].zero_()
    assert grads["b"].tolist() == [1, 1]


@given(trees(elements=exact, kinds=ALL_KINDS, cls=TensorDict, min_batch_dims=1, finer=False), st.data())
def test_row_assignment_follows_torch(tree, data):
    index, before, other = data.draw(indices(tree.shape)), tree.clone(), pickle.loads(pickle.dumps(tree.flip(0) * 2))
    tensors = {key: x for key, x in leaves(tree).items() if isinstance(x, torch.Tensor)}
    ids = row_ids(tree)
    ids[index] = row_ids(tree, tree.numel())[index]
    tree[index] = other[index]
    check_rows(tree, [before, other], ids)
    assert all(tree[key] is x for key, x in tensors.items())


@given(trees(elements=exact, kinds=("tensor", "constant", "column"), cls=TensorDict, min_batch_dims=1, min_side=1))
def test_an_empty_buffer_fills_row_by_row(tree):
    buffer = TensorDict({}, tree.shape)
    for i, row in enumerate(tree):
        buffer[i] = row
    same(buffer, tree)


def test_overlapping_rows_are_read_before_they_are_written():
    td = TensorDict({"a": torch.arange(4), "b": -torch.arange(4)}, [4])
    td[1:] = td[:-1]
    td.update_({"a": td["b"], "b": td["a"]})
    assert (td["a"].tolist(), td["b"].tolist()) == ([0, 0, -1, -2], [0, 0, 1, 2])
    td += TensorDict({"a": td["b"], "b": td["a"]}, [4])
    assert not td.any()


def test_row_methods(td):
    want = td.clone()
    td.set_at_("x", torch.ones(2), 0).update_at_({"count": [7, 8]}, slice(1, None))
    td.masked_fill_(torch.tensor([False, False, True]), 5).fill_("agents", 2)
    want["x"][0], want["count"][1], want["x"][2], want["count"][2] = 1, 7, 5, 5
    same(td, want.set(("agents", "obs"), torch.full((3, 2, 4), 2.0)))
    assert td.set_at_("x", 4.0, (1, 0))["x"][1, 0] == 4
    assert torch.stack([want[2], want[1], want[0]], out=td) is td and td["count"].tolist() == [5, 7, 0]
    assert td.get_at("count", 1) == 7 and td.get_at("absent", 1) is None


def test_defaults(td):
    assert td.setdefault(("n", "a"), [1, 2, 3]).tolist() == td.set_default(("n", "a"), [0, 0, 0]).tolist() == [1, 2, 3]
    assert td.sorted_keys == ["agents", "count", "n", "x"] and td["agents"].ndimension() == 2


def test_update_options(td):
    x, new = td["x"], torch.ones(3, 2)
    td.update({"x": new, "y": new, "z": new}, inplace=True, keys_to_update=["x", "y"])
    assert td["x"] is x and x.sum() == 6 and td["y"] is new and "z" not in td
    assert td.update(y=new, clone=True)["y"] is not new and td.set("x", new * 2, inplace=True)["x"] is x
    assert td.create_nested(("p", "q"))["p", "q"].shape == (3,) and td["p"].is_empty() and td.clear().is_empty()


@pytest.mark.parametrize("index", [1, slice(1, None), torch.tensor([2, 0]), torch.tensor([True, False, True])], ids=str)
def test_a_sub_tensordict_writes_through(td, index):
    want, sub = td.clone(), td.get_sub_tensordict(index)
    assert repr(sub).replace("SubTensorDict", "TensorDict") == repr(td[index])
    sub["agents"].zero_()
    sub.set("new", torch.ones(sub.shape))
    sub *= 3
    sub[...] = {"count": 9}
    want["new"] = torch.zeros(3)
    want["agents", "obs"][index], want["new"][index], want["count"][index] = 0, 3, 9
    want["x"][index] *= 3
    same(td, want)
    same(pickle.loads(pickle.dumps(sub)), want[index])
    with pytest.raises(RuntimeError, match="whole tree"):
        del sub["x"]


@pytest.mark.parametrize("name", "add sub mul div pow lerp addcmul clamp_max".split())
@given(tree=trees(elements=exact, cls=TensorDict, dtypes=[torch.float64], kinds=("tensor", "column")))
def test_in_place_methods_equal_their_pure_forms(name, tree):
    args = {"lerp": (tree * 3, 0.25), "addcmul": (tree + 1, tree), "pow": (2,)}.get(name, (tree.abs() + 1,))
    want, snapshot = getattr(tree, name)(*args), tree.freeze(copy=False)
    assert getattr(tree, f"{name}_")(*args) is tree
    same(snapshot, want)


def test_a_tied_tensor_is_updated_once():
    weight = torch.ones(2)
    td = TensorDict(a=weight, b=weight.detach())
    td.lerp_(td.clone() * 3, 0.5)
    assert weight.tolist() == [2, 2]
    with pytest.raises(ValueError, match="'b'.*same tensor"):
        td += TensorDict(a=weight * 1, b=weight * 2)


def test_apply(td):
    same(td.apply(torch.sub, td.copy().set("more", td["x"])), td * 0)
    assert list(td.apply(lambda x: x if x.ndim == 1 else None, filter_empty=False).keys(True)) == ["agents", "count"]
    assert list(td.apply(lambda x: x if x.ndim == 1 else None).keys(True)) == ["count"]
    seen = []
    td.named_apply(lambda key, x: seen.append(key)), td.named_apply(lambda key, x: seen.append(key), nested_keys=True)
    assert seen == ["x", "obs", "count", "x", ("agents", "obs"), "count"]
    x = td["x"]
    assert td.apply_(torch.ones_like)["x"] is x and x.sum() == 6
    assert td.apply(lambda x: x[0], batch_size=[])["agents"].shape == (2,)


def test_autograd_attributes(td):
    assert td.requires_grad_().grad is None and td.requires_grad and not td.data.requires_grad
    (td["x"] * 2).sum().backward()
    same(td.grad, TensorDict({"x": torch.full((3, 2), 2.0)}, [3]))
    td.data.zero_()
    assert not td.any()


def test_new_trees_like_this_one(td):
    same(td.new_zeros(2, 5), torch.zeros_like(td[0].expand(2, 5)))
    assert (torch.full_like(td, 3) == torch.ones_like(td) * 3).all()
    assert td.clone(False)["x"] is td["x"] and td.to_tensordict()["x"] is not td["x"]


@pytest.mark.parametrize("flatten", [True, False])
@given(tree=trees(elements=exact, cls=TensorDict, kinds=("tensor", "constant", "column"), finer=False))
def test_state_dict_round_trip(flatten, tree):
    blank = tree.new_zeros(tree.shape)
    same(blank.load_state_dict(tree.state_dict(flatten=flatten)), tree)


@given(trees(elements=exact, cls=TensorDict, kinds=ALL_KINDS, dtypes=[torch.float32], names=True))
def test_consolidate(tree):
    out = tree.consolidate()
    same(out, tree)
    tensors = [x for x in leaves(out).values() if isinstance(x, torch.Tensor)]
    assert out.is_locked and all(x.is_contiguous() for x in tensors)
    assert len({x.untyped_storage().data_ptr() for x in tensors}) <= 1


def test_locking(td):
    with td.lock_():
        td.set_("count", torch.ones(3)).add_(1)
        for change in (
            lambda: td["agents"].pop("obs"),
            lambda: td.set("x", td["x"].clone()),
            lambda: td.__setitem__(0, {"y": 1}),
        ):
            with pytest.raises(RuntimeError, match="locked"):
                change()
        assert not td.clone().is_locked and not pickle.loads(pickle.dumps(td)).is_locked
        with td.unlock_():
            td["agents", "new"] = torch.ones(3, 2)
        assert td["agents"].is_locked
    assert not td.is_locked and td["count"].tolist() == [2, 2, 2]


def test_shared_memory_reaches_another_process(td):
    td.set("word", ["a", "b", "c"]).share_memory_()
    worker = torch.multiprocessing.get_context("fork").Process(target=td.__setitem__, args=(1, {"count": 50}))
    worker.start(), worker.join(30)
    assert td["count"].tolist() == [0, 50, 2] and td.is_shared() and td.is_locked
    with pytest.raises(RuntimeError, match="'word'.*read-only"):
        td[1:][0] = {"word": "lost"}
    assert td.clone().update_at_({"word": "kept"}, 0)["word"][0] == "kept"


GOOD = torch.full((3, 2), 9.0)


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda t: t.update({"x": GOOD, ("p", "q"): GOOD, "bad": torch.ones(4)}), RuntimeError, "'bad'"),
        (lambda t: t.update({"x": GOOD, "new": GOOD, "count": GOOD}, inplace=True), ValueError, "'count'"),
        (lambda t: t.update_({"x": GOOD, "typo": GOOD}), KeyError, "typo"),
        (lambda t: t.set(("p", "q"), torch.ones(4)), RuntimeError, r"\('p', 'q'\)"),
        (lambda t: t.set_("x", torch.ones(2)), RuntimeError, "'x'"),
        (lambda t: t.__setitem__(0, {"x": GOOD[0], "new": 1, "count": GOOD}), ValueError, "'count'"),
        (lambda t: t.__setitem__(0, {"x": GOOD[0], "count": "text"}), TypeError, "'count'"),
        (lambda t: t.__setitem__([0, 7], t[:2] * 0), IndexError, "7"),
        (lambda t: t.__setitem__(slice(2), t * 0), ValueError, "batch size"),
        (lambda t: t.mul_(0.5), RuntimeError, "'count'"),
        (lambda t: t.add_(t.clone().set("count", GOOD.long())), ValueError, "'count'"),
        (lambda t: t.add_(t.exclude("count")), KeyError, "count"),
        (lambda t: t.replace(w=GOOD.clone().requires_grad_()[:]).add_(1), RuntimeError, "'w'.*no_grad"),
        (lambda t: t.update(TensorDict(x=GOOD[:2], batch_size=2), update_batch_size=True), RuntimeError, "agents"),
        (lambda t: t.replace(**{"agents.obs": GOOD}).load_state_dict({"x": GOOD}, False), KeyError, "collide"),
        (lambda t: t.copy().set("w", GOOD.clone().requires_grad_()).zero_(), RuntimeError, "'w'.*no_grad"),
        (lambda t: t.copy().set("e", torch.ones(1).expand(3)).__setitem__(0, 1), RuntimeError, "'e'.*clone"),
        (lambda t: t["agents"].set(("a", "b"), {"up": t}), (ValueError, RuntimeError), "contain itself|batch"),
        (lambda t: t.set(("p", "q"), {"up": t}), ValueError, "contain itself"),
        (lambda t: t.rename_key_("x", "count", safe=True), KeyError, "exists"),
        (lambda t: t.rename_key_("count", ("agents", "count")), RuntimeError, "count"),
        (lambda t: setattr(t, "batch_size", [3, 2]), RuntimeError, "'count'"),
        (lambda t: setattr(t, "names", ["a", "b"]), ValueError, "name"),
        (lambda t: t.load_state_dict({"x": GOOD}), KeyError, "count"),
        (lambda t: t.load_state_dict({"x": GOOD[:, :1]}, strict=False), ValueError, "'x'"),
        (lambda t: t.select("x", "typo", inplace=True), KeyError, "typo"),
        (lambda t: t.del_("typo"), KeyError, "typo"),
    ],
)
def test_a_refused_write_changes_nothing(td, write, error, message):
    before = td.clone()
    with pytest.raises(error, match=message):
        write(td)
    same(td, before)
    assert list(td.keys(True)) == list(before.keys(True))


def test_a_subclass_keeps_its_type(td):
    class Rollout(TensorDict):
        pass

    rollout = Rollout(td)
    for out in (
        rollout[0],
        rollout + 1,
        torch.cat([rollout, td]),
        tdfunc.vmap(torch.neg)(rollout),
        rollout.select("x"),
    ):
        assert type(out) is Rollout
