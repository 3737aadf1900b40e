"""Checkpoints written by some ranks and read by others, or by a process with no group."""

import datetime
import decimal
import fractions
import os
import pickle

import pytest
import torch
import torch.distributed as dist
from rank_pool import on_ranks
from torch.distributed import checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tdfunc
from tdfunc import freeze, optim
from tdfunc.distributed import load_checkpoint, save_checkpoint
from tdfunc.testing import assert_close

MEMBERS = ["params", "state", "notes"]


class Note(tdfunc.TensorClass):
    score: torch.Tensor
    word: object
    history: object
    tokens: torch.Tensor
    task: str


def run(seed=0, steps=2):
    """Five members, whose bias has no gradient, and a tree that is not divided."""
    torch.manual_seed(seed)
    params = freeze({"layer": {"weight": torch.randn(5, 3, 2).mT, "bias": torch.randn(5)}}, [5])
    opt = optim.adam()
    state = opt.init(params)
    for _ in range(steps):
        params, state = opt.step(params, params.exclude(("layer", "bias")), state)
    history = tdfunc.lazy_stack([freeze({"x": torch.randn(i)}) for i in range(5)])["x"]
    tokens = torch.nested.nested_tensor([torch.randn(i + 1) for i in range(5)], layout=torch.jagged)
    notes = Note(torch.randn(5, 0), [f"w{seed}{i}" for i in range(5)], history, tokens, f"t{seed}", batch_size=[5])
    shared = tdfunc.pack(freeze({"mean": torch.randn(3).bfloat16(), "epoch": steps, "name": f"run {seed}"}))
    return {"params": params, "state": state, "notes": notes, "shared": shared}


def share(trees, sizes):
    return {name: tree.split(sizes)[dist.get_rank()] if name in MEMBERS else tree for name, tree in trees.items()}


def save_members(path, sizes):
    save_checkpoint(share(run(), sizes), path, sharded=MEMBERS)


@on_ranks(2)
def save_members_on_two(path, sizes):
    save_members(path, sizes)


@on_ranks(3)
def load_members_on_three(path, sizes):
    like = share(run(1, 0), sizes)
    assert_close(load_checkpoint(path, like, sharded=MEMBERS), share(run(), sizes), rtol=0, atol=0)
    assert_close(like, share(run(1, 0), sizes))


@pytest.mark.parametrize(("saved", "loaded"), [([3, 2], [2, 2, 1]), ([1, 4], [0, 5, 0]), ([0, 5], [1, 1, 3])])
def test_members_saved_on_two_ranks_load_on_one_or_three(tmp_path, saved, loaded):
    save_members_on_two(path=tmp_path, sizes=saved)
    assert "missed" in run()["state"] and "missed" not in run(1, 0)["state"]
    assert_close(load_checkpoint(tmp_path, run(1, 0)), run(), rtol=0, atol=0)
    load_members_on_three(path=tmp_path, sizes=loaded)

    plain = {"params": {"layer": {"weight": torch.empty(5, 2, 3)}}}
    dcp.load(plain, checkpoint_id=tmp_path)
    assert_close(plain["params"]["layer"]["weight"], run()["params"]["layer", "weight"])


@on_ranks(2)
def save_copies(path):
    save_checkpoint(run(), path)


def test_replicated_state_loads_on_one_rank(tmp_path):
    save_copies(path=tmp_path)
    loaded = load_checkpoint(tmp_path, run(1, 0))
    assert_close(loaded, run(), rtol=0, atol=0)
    assert [type(tree) for tree in loaded.values()] == [type(tree) for tree in run().values()]
    assert_close(load_checkpoint(tmp_path, {"params": run(1)["params"].thaw()}), {"params": run()["params"]})


@on_ranks(2)
def round_trip_dtensors(path):
    mesh = init_device_mesh("cpu", (2,))
    params = tdfunc.map(lambda x: distribute_tensor(x, mesh, [Shard(0)]), run()["params"])
    save_checkpoint({"params": params}, path)
    loaded = load_checkpoint(path, {"params": params * 0})["params"]
    assert_close(tdfunc.map(lambda x: x.full_tensor(), loaded), run()["params"])
    with pytest.raises(TypeError, match=r"at \('params', 'layer', 'bias'\): a DTensor knows"):
        save_checkpoint({"params": params}, path, sharded=["params"])


def test_dtensors_load_on_one_rank(tmp_path):
    round_trip_dtensors(path=tmp_path)
    assert_close(load_checkpoint(tmp_path, {"params": run(1)["params"]})["params"], run()["params"])


@on_ranks(2)
def test_members_are_never_taken_for_copies(tmp_path):
    rank = dist.get_rank()
    for tree in (freeze({"x": [rank, 7]}, [2]), freeze({"x": ["a", str(rank)]}, [2])):
        with pytest.raises(ValueError, match=r"at \('members', 'x'\).* name the tree in `sharded`"):
            save_checkpoint({"members": tree}, tmp_path)
    with pytest.raises(ValueError, match=r"at \('members', 'x'\): rank 1 has torch.float32 rows of shape \[2\]"):
        save_checkpoint({"members": freeze({"x": torch.zeros(2, rank + 1)}, [2])}, tmp_path, sharded=["members"])
    with pytest.raises(ValueError, match="rank 1 called"):
        save_checkpoint({"members": tree}, tmp_path, sharded=["members"][:rank])
    assert not list(tmp_path.iterdir())


@on_ranks(2)
def test_a_template_that_does_not_fit_raises_everywhere(tmp_path):
    save_members(tmp_path, [3, 2])
    params, notes = run()["params"], run()["notes"].freeze().select("word")
    for like, sharded, message in [
        ({"params": params[:2]}, [], r"torch.float32\[5, 2, 3\], but `like` asks for torch.float32\[2, 2, 3\]"),
        ({"params": params[:2]}, ["params"], r"asks for torch.float32\[4, 2, 3\]"),
        ({"params": params.double()}, [], r"'weight'\) .* asks for torch.float64"),
        ({"params": params.set("more", torch.zeros(5))}, [], r"'more'\) the checkpoint has nothing"),
        ({"params": params.set("more", "text")}, [], r"'more'\) the checkpoint has nothing"),
        ({"other": params}, [], "the checkpoint has nothing"),
        ({"notes": notes[:2]}, [], r"'word'\) .*batch size \[5\], but .* \[2\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_checkpoint(tmp_path, like, sharded=sharded)
    with pytest.raises(FileNotFoundError):
        load_checkpoint(tmp_path / "absent", {"params": params})


@pytest.mark.parametrize(
    ("trees", "sharded", "message"),
    [
        (freeze({"a": {"x": 1}}), [], "a dict of trees by name"),
        ({"a": {"x": 1}}, [], "takes a tree, not a dict"),
        ({"a": freeze({"x": [1]}, [1])}, "a", "list of names"),
        ({"a": freeze({"x": [1]}, [1])}, ["b"], "list of names"),
        ({"a": freeze({"x": 1})}, ["a"], "out of range"),
        ({"a.b": freeze({"x": 1})}, [], "without '.'"),
        ({"a": freeze({"b.c": 1, "b": {"c": 2}})}, [], "join to one name"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, trees, sharded, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        save_checkpoint(trees, tmp_path, sharded=sharded)
    assert not list(tmp_path.iterdir())


def test_sequences_and_other_pytrees(tmp_path):
    def trees(seed):
        layers = [{"w": torch.full([2], seed)}, (torch.full([3], -seed), f"run {seed}")]
        return {"plain": layers, "tree": freeze({"layers": layers}), "key": tdfunc.random.key(seed)}

    save_checkpoint(trees(1), tmp_path)
    got = load_checkpoint(tmp_path, trees(2))
    assert_close(got, trees(1))
    assert type(got["plain"]) is type(got["tree"]["layers"]) is list and got["tree"]["layers"][1][1] == "run 1"


def _disk_is_full(self, item):
    raise OSError("the disk is full")


@on_ranks(2)
def fail_on_one_rank_while_saving_over(path):
    save_members(path, [3, 2])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="disk is full"):
        if dist.get_rank() == 1:
            patch.setattr(dcp.DefaultSavePlanner, "resolve_data", _disk_is_full)
        save_checkpoint(share(run(1), [3, 2]), path, sharded=MEMBERS)


def test_saving_over_a_checkpoint_is_all_or_nothing(tmp_path):
    dcp.save({"old": torch.ones(1)}, checkpoint_id=tmp_path)
    fail_on_one_rank_while_saving_over(path=tmp_path)
    assert_close(load_checkpoint(tmp_path, run(1, 0)), run())
    save_checkpoint(run(2), tmp_path)
    assert_close(load_checkpoint(tmp_path, run(1, 0)), run(2))
    assert len(list(tmp_path.rglob("*.distcp"))) == 1


class Planted:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_runs_no_foreign_code(tmp_path):
    trees = {"notes": freeze({"x": torch.ones(1), "note": tdfunc.NonTensorData(Planted(tmp_path / "ran"))})}
    save_checkpoint(trees, path := tmp_path / "c")
    with pytest.raises(tdfunc.StoreError, match="allow_pickle"):
        load_checkpoint(path, trees)
    (path / ".metadata").write_bytes(pickle.dumps(Planted(tmp_path / "ran")))
    with pytest.raises(tdfunc.StoreError, match="mkdir"):
        load_checkpoint(path, trees, allow_pickle=True)
    assert not (tmp_path / "ran").exists()


def test_python_values(tmp_path):
    values = [b"", b"\xff", decimal.Decimal("0.1"), datetime.datetime.now(datetime.UTC), {"a": (None, 2**70)}]
    for extra, allow_pickle in ([], False), ([fractions.Fraction(1, 3)], True):
        trees = {"notes": freeze({"values": tdfunc.column(values + extra)})}
        save_checkpoint(trees, tmp_path)
        assert load_checkpoint(tmp_path, trees, allow_pickle=allow_pickle)["notes"]["values"].tolist() == values + extra
