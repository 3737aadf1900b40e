"""Training on several ranks gives what one process does."""

import copy
import os
import pathlib
import runpy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from rank_pool import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import tdfunc
from tdfunc import TensorDict, freeze, nn, optim
from tdfunc.distributed import all_gather, all_reduce, broadcast, load_checkpoint, scatter
from tdfunc.testing import assert_close

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "sharded_ensemble.py"


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_example_on_two_ranks_gives_the_members_of_one_process(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run(
        [*launch, EXAMPLE, "--members=5", "--steps=10", f"--checkpoint={tmp_path}"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    assert "member 2 on rank 0" in done.stdout and "member 3 on rank 1" in done.stdout
    example = runpy.run_path(str(EXAMPLE))
    want = example["train"](example["make_members"](5), 10)
    assert_close(load_checkpoint(tmp_path, {"members": want * 0})["members"], want)
    assert_close(example["train"](example["make_members"](5)[3:4], 10), want[3:4])


@on_ranks(2)
def test_a_data_parallel_step_matches_torch_optim_on_the_whole_batch():
    model, data = make_model(), freeze({"x": torch.randn(7, 4), "y": torch.randn(7, 2)}, [7])
    first, opt = dist.get_rank() == 0, optim.sgd(lr=0.1, momentum=0.9)
    params, mine = broadcast(nn.parameters(model) if first else None), scatter(data if first else None)
    state = opt.init(params)

    def loss(params):  # divided by the rows of all ranks, since their shares differ
        return (nn.call(model, params, mine["x"]) - mine["y"]).square().sum() / len(data)

    reference = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        params, state = opt.step(params, all_reduce(tdfunc.grad(loss)(params)), state)
        reference.zero_grad()
        ((model(data["x"]) - data["y"]).square().sum() / len(data)).backward()
        reference.step()
    assert_close(params, nn.parameters(model))


def whole(tree):
    return tdfunc.map(DTensor.full_tensor, tree)


@on_ranks(2)
def test_dtensor_leaves_in_map_and_arithmetic():
    mesh = init_device_mesh("cpu", (2,))
    plain = freeze({"a": torch.randn(5, 4), "n": {"b": torch.randn(5)}, "tag": "t"}, [5])
    spread = tdfunc.map(lambda x: distribute_tensor(x, mesh, [Shard(0)]), plain)
    for tree in (spread, spread.thaw(), tdfunc.pack(spread)):
        for fn in (
            lambda t: (t * t + 1 - t / 2).exp(),
            lambda t: tdfunc.map(torch.maximum, t, -t),
            lambda t: t.clone().double().clamp(min=0),
        ):
            assert fn(tree)["a"].placements == (Shard(0),)
            assert_close(whole(fn(tree)), fn(plain))
        assert_close(whole(tree.sum(0)), plain.sum(0))
    assert "a" in repr(spread) and tdfunc.spec(spread) == tdfunc.spec(plain)
    assert_close(all_gather(tdfunc.map(DTensor.to_local, spread, batch_size=[3 - dist.get_rank()])), plain)
    with pytest.raises(TypeError, match=r"at 'a'.*to_local\(\) or full_tensor\(\)"):
        all_reduce(spread)


@on_ranks(2)
def test_dtensor_parameters_in_call_and_step():
    mesh, model, x = init_device_mesh("cpu", (2,)), make_model(), torch.randn(3, 4)
    params = tdfunc.map(lambda p: distribute_tensor(p, mesh, [Shard(0)]).requires_grad_(), nn.parameters(model))
    out = nn.call(model, params, distribute_tensor(x, mesh, [Replicate()])).full_tensor()
    assert_close(out, model(x))
    out.square().sum().backward()
    model(x).square().sum().backward()
    opt = optim.adam(lr=0.1)
    stepped, _ = opt.step(params.detach(), tdfunc.map(lambda p: p.grad, params), opt.init(params.detach()))
    torch.optim.Adam(model.parameters(), lr=0.1).step()
    assert_close(whole(stepped), nn.parameters(model))


class Sample(tdfunc.TensorClass):
    x: torch.Tensor
    inner: object
    word: object

    def __post_init__(self):
        self.x = self.x + 1  # a rebuild must not run this again


class FrozenSample(Sample, frozen=True):
    pass


KINDS = {
    "frozen": lambda entries: freeze(entries, [3], names=["row"]),
    "packed": lambda entries: tdfunc.pack(freeze(entries, [3])),
    "mutable": lambda entries: TensorDict(entries, [3]),
    "record": lambda entries: Sample(**entries, batch_size=[3]),
    "frozen record": lambda entries: FrozenSample(**entries, batch_size=[3]),
}


def sample(kind, seed):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(seed))
    return KINDS[kind]({"x": x, "inner": {"id": torch.arange(3), "z": -x}, "word": ["a", "b", "c"]})


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = torch.nn.Linear(4, 2), torch.nn.Linear(1, 1)

    def forward(self, batch):
        return batch.copy().set(("inner", "y"), self.used(batch["x"] * batch["inner", "z"]))


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(2)
def test_ddp_finds_the_tensors_in_a_returned_tree(kind):
    model = Head()
    plain = copy.deepcopy(model)
    (sum(plain(sample(kind, rank))["inner", "y"].sum() for rank in range(2)) / 2).backward()
    ddp = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    for _ in range(2):
        ddp.zero_grad()
        out = ddp(sample(kind, dist.get_rank()))
        assert_close(out, plain(sample(kind, dist.get_rank())))
        out["inner", "y"].sum().backward()
        assert_close(model.used.weight.grad, plain.used.weight.grad)
        assert model.unused.weight.grad is None


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(2)
def test_fsdp_casts_the_inputs_in_a_tree(kind):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, batch = Head(), sample(kind, 0)
    plain = copy.deepcopy(model).bfloat16()
    want = plain(tdfunc.map(lambda x: x.bfloat16() if x.is_floating_point() else x, batch))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    out = fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)(batch)
    assert type(out) is type(batch)
    assert_close(out, want)
    assert_close(batch, sample(kind, 0))
    for result in (out, want):
        result["inner", "y"].sum().backward()
    assert_close(model.used.weight.grad.full_tensor().bfloat16(), plain.used.weight.grad)


@on_ranks(3)
def fill_store(path):
    rank, rows = dist.get_rank(), freeze({"x": torch.arange(14.0).view(7, 2), "n": {"id": torch.arange(7)}}, [7])
    if rank == 0:
        tdfunc.allocate(path, like=rows[0], batch_size=[7])
    dist.barrier()
    store = tdfunc.load(path, mode="r+")
    store[rank::3] = rows[rank::3]
    dist.barrier()
    assert_close(store, rows)
    assert_close(all_gather(scatter(store)), rows)


def test_ranks_fill_disjoint_rows_of_one_store(tmp_path):
    fill_store(path=tmp_path / "store")
    want = freeze({"x": torch.arange(14.0).view(7, 2), "n": {"id": torch.arange(7)}}, [7])
    assert_close(tdfunc.load(tmp_path / "store"), want)
