"""No write into a mutable tree or a module changes a frozen tree that it was made from, or that was made from it."""

import dataclasses

import pytest
import torch

import tdfunc
from tdfunc import TensorClass, TensorDict, UnbatchedTensor, freeze, nn, optim
from tdfunc.testing import assert_close


class Pair(TensorClass):
    x: torch.Tensor
    n: tdfunc.Tree


class Fixed(TensorClass, frozen=True):
    x: torch.Tensor
    n: tdfunc.Tree


class Checked(Fixed):
    def __post_init__(self):
        assert self.x.ndim


def entries():
    return {"x": torch.zeros(2), "n": {"y": torch.zeros(2, 3), "u": UnbatchedTensor(torch.zeros(1))}}


def is_zero(tree):
    found = []
    tdfunc.map(lambda x: found.append(not x.any()), tree.thaw())
    return len(found) > 0 and all(found)


def written(td, value):
    td[:] = value
    return td


def state_after(optimizer, grads):
    params = freeze(grads)
    return optimizer.step(params, grads, optimizer.init(params))[1]


PASS_ON = nn.TensorDictModule(torch.nn.Identity(), ["x"], ["z"])
SAMPLE = nn.ProbabilisticTensorDictModule({"param": "z"}, ["a"])
SWAP = optim.custom(lambda params: {"kept": params}, lambda params, grads, state: (state["kept"], {"kept": grads}))

TO_MUTABLE = {
    "thaw": lambda f: f.thaw(),
    "packed": lambda f: tdfunc.pack(f).thaw(),
    "constructor": lambda f: TensorDict(f),
    "constructor with more": lambda f: TensorDict(f, z=torch.zeros(2)),
    "child": lambda f: TensorDict(c=f),
    "merged child": lambda f: TensorDict({"c": f, ("c", "z"): torch.zeros(2)}),
    "tuple": lambda f: TensorDict(c=(f, f)),
    "set": lambda f: TensorDict().set(("a", "b"), f),
    "update": lambda f: TensorDict().update(f),
    "update a child": lambda f: TensorDict(c={}).update(c=f),
    "update in place": lambda f: TensorDict().update(f, inplace=True),
    "update some": lambda f: TensorDict().update(f, keys_to_update=["x"]),
    "replace": lambda f: TensorDict().replace(f),
    "new rows": lambda f: written(TensorDict(batch_size=[2]), f["n"]),
    "from_dict": lambda f: TensorDict.from_dict(f, auto_batch_size=True),
    "make_tensordict": lambda f: tdfunc.make_tensordict(f),
    "from_dataclass": lambda f: TensorDict.from_dataclass(Fixed.from_tensordict(f)),
    "dataclass to record": lambda f: tdfunc.from_dataclass(Fixed.from_tensordict(f), dest_cls=Pair),
    "load_state_dict": lambda f: TensorDict(x=torch.zeros(2)).load_state_dict(f, strict=False, assign=True),
    "record": lambda f: Pair(torch.zeros(2), f),
    "from_tensordict": lambda f: Pair.from_tensordict(f),
    "record from_dict": lambda f: Pair.from_dict(f),
    "frozen record": lambda f: TensorDict(r=Fixed.from_tensordict(f)).flatten_keys(),
    "combine": lambda f: tdfunc.combine(TensorDict(batch_size=[2]), f),
    "merge": lambda f: tdfunc.merge_tensordicts(TensorDict(x=torch.zeros(2)), f, callback_exist=lambda a, b: b),
    "lazy_stack": lambda f: tdfunc.lazy_stack([TensorDict(x=torch.zeros(2, 1), batch_size=[2]), f.select("x")])[1],
    "map": lambda f: tdfunc.map(lambda a, b: b[:], TensorDict(x=torch.zeros(2), batch_size=[2]), f.select("x")),
    "apply": lambda f: TensorDict(x=torch.zeros(2)).apply(lambda a, b: b, f, default=None),
    "params": lambda f: nn.TensorDictParams(f.select("x")).data,
    "map of all leaves": lambda f: tdfunc.map(lambda a, b: b, f.thaw(), f),
    "apply to all leaves": lambda f: f.thaw().apply(lambda a, b: b, f, default=None),
    "nested state": lambda f: TensorDict(c={"x": torch.ones(2)}).load_state_dict({"c": f.select("x")}, assign=True),
    "tensordict_out": lambda f: PASS_ON(f, tensordict_out=TensorDict()),
    "get_dist_params": lambda f: nn.ProbabilisticTensorDictSequential(PASS_ON, SAMPLE).get_dist_params(f, TensorDict()),
    "a module's result": lambda f: nn.TensorDictModule(lambda: f, [], ["x"])(TensorDict()),
    "a rule's state": lambda f: SWAP.step(
        *[f.select("x").thaw()] * 2, freeze({"step": [0, 0], "kept": f.select("x")}, [2])
    )[0],
}


@pytest.mark.parametrize("cross", TO_MUTABLE.values(), ids=TO_MUTABLE)
def test_a_write_does_not_reach_the_frozen_source(cross):
    frozen = freeze(entries(), [2])
    mutable = cross(frozen)
    mutable += 1
    assert is_zero(frozen) and not is_zero(mutable)


TO_FROZEN = {
    "method": lambda m: m.freeze(),
    "function": freeze,
    "constructor": tdfunc.FrozenTensorDict,
    "child": lambda m: freeze({"c": m}),
    "list": lambda m: freeze({"c": [m, m["n"]]}),
    "set": lambda m: freeze({}).set("c", m),
    "update": lambda m: freeze({}).update(m),
    "mutable record": lambda m: freeze({"r": Pair.from_tensordict(m)}),
    "frozen record": lambda m: Fixed(torch.zeros(2), m),
    "after __post_init__": lambda m: Checked(torch.zeros(2), m),
    "from_tensordict": Fixed.from_tensordict,
    "combine": lambda m: tdfunc.combine(freeze({}, [2]), m),
    "lazy_stack": lambda m: tdfunc.lazy_stack([freeze({}, [2]), m]),
    "pack": tdfunc.pack,
    "map": lambda m: tdfunc.map(lambda a, b: b, freeze(m), m),
    "tensordict_out": lambda m: PASS_ON(m, tensordict_out=freeze({})),
    "a rule's state": lambda m: state_after(SWAP, m.select("x"))["kept"],
    "no momentum": lambda m: state_after(optim.sgd(momentum=lambda _: 0.0), m.select("x"))["momentum_buffer"],
}


@pytest.mark.parametrize("cross", TO_FROZEN.values(), ids=TO_FROZEN)
def test_a_snapshot_does_not_see_later_writes(cross):
    mutable = TensorDict(entries(), [2])
    frozen = cross(mutable)
    mutable += 1
    assert is_zero(frozen)


def test_a_record_from_a_frozen_tree_stays_frozen_when_it_is_replaced():
    record = freeze({"r": Pair(**entries())})["r"]
    with pytest.raises(TypeError, match="frozen"):
        dataclasses.replace(record, x=torch.ones(2)).zero_()


def test_columns_and_ragged_rows_are_copied_too():
    frozen = freeze({"word": ["a", "b"], "ids": tdfunc.ragged([[1], [2, 3]])}, [2])
    td = frozen.thaw()
    td[1]["ids"].zero_()
    td[0] = {"word": "c", "ids": [7, 7]}
    assert frozen["word"].tolist() == ["a", "b"] and [row.tolist() for row in frozen["ids"]] == [[1], [2, 3]]


def test_sharing_on_request():
    x = torch.zeros(2)
    frozen, td = freeze({"n": {"x": x}}), TensorDict(n={"x": x})
    for tree in (
        frozen.thaw(copy=False),
        td.freeze(copy=False),
        TensorDict(frozen, copy=False),
        freeze(td, copy=False),
    ):
        assert tree["n", "x"] is x
    assert freeze({"c": (td,)}, copy=False)["c", "0", "n", "x"] is TensorDict(c=frozen, copy=False)["c", "n", "x"] is x
    assert freeze({"x": x}, copy=True)["x"] is not x and TensorDict(x=x, copy=True)["x"] is not x
    with pytest.raises(TypeError, match="pass a dict"):
        TensorDict(copy=x)


def test_copies_keep_gradients_and_ties():
    w, v = torch.ones(2, requires_grad=True), torch.ones(2)
    td = TensorDict(freeze({"a": {"w": w, "v": v}, "b": {"w": w, "v": v.detach()}}).thaw().freeze())
    assert td["a", "w"] is td["b", "w"] and td["a", "v"] is td["b", "v"]
    (td * 3).sum(reduce=True).backward()
    assert w.grad.tolist() == [6, 6]


@pytest.mark.parametrize(
    "transform", [tdfunc.vmap, tdfunc.jit, lambda f: torch.compile(f, backend="eager", fullgraph=True)]
)
def test_crossing_under_a_transform(transform):
    def step(tree):
        td = tree.thaw()
        td += 1
        return td.freeze() + tree

    tree = freeze({"x": torch.zeros(2), "y": torch.ones(2)}, [2])
    assert_close(transform(step)(tree), freeze({"x": torch.ones(2), "y": torch.full((2,), 3.0)}, [2]))


def test_a_mapped_leaf_stays_mapped(tmp_path):
    tdfunc.save(freeze({"x": torch.zeros(1 << 21)}, [1 << 21]), tmp_path / "s")
    frozen = tdfunc.load(tmp_path / "s")
    td = frozen.thaw()
    td[0] = 1
    live = tdfunc.load(tmp_path / "s", mode="r+")
    snapshot = live.freeze()
    assert td.is_memmap() and isinstance(snapshot["x"], tdfunc.MemoryMappedTensor) and frozen["x"][0] == 0
    live[1] = 1
    assert not snapshot["x"].any()


def test_a_modules_parameters_and_buffers_are_snapshots():
    net = torch.nn.BatchNorm1d(2)
    copies, shared = (
        (nn.parameters(net), nn.buffers(net)),
        (nn.parameters(net, copy=False), nn.buffers(net, copy=False)),
    )
    net(torch.ones(3, 2)).sum().backward()
    torch.optim.SGD(net.parameters(), lr=1).step()
    assert not copies[0]["bias"].any() and not copies[1]["running_mean"].any()
    assert shared[0]["bias"].all() and shared[1]["running_mean"].all()


def test_an_ensembles_own_parameters_are_a_mutable_tree():
    ensemble = nn.Ensemble([torch.nn.Linear(2, 1) for _ in range(2)])
    live, before = ensemble.params, freeze(ensemble.params)
    with torch.no_grad():
        ensemble.stacked.weight.zero_()
    assert type(live) is TensorDict and live.is_locked and not live["weight"].any() and before["weight"].all()
