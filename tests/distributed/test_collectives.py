"""Each rank can build every rank's input, so the oracle is the same operation in one process."""

import contextlib
import doctest
import pathlib
import pickle
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from rank_pool import on_ranks

import tdfunc
from tdfunc import NonTensorData, TensorDict, freeze
from tdfunc.core.packed import is_packed
from tdfunc.distributed import all_gather, all_reduce, broadcast, recv, scatter, send
from tdfunc.testing import assert_close


class Step(tdfunc.TensorClass):
    obs: torch.Tensor
    env: str = "maze"
    count: int = 3


@tdfunc.tensorclass(frozen=True)
class Doubled:
    x: torch.Tensor

    def __post_init__(self):
        self.x = self.x * 2


def samples(n):
    """Trees of every kind, with every kind of leaf and `n` rows. They are equal on all ranks."""
    torch.manual_seed(n)
    dense = {
        "transposed": torch.randn(4, n).t(),
        "strided": torch.randn(n, 6)[:, ::2],
        "expanded": torch.randn(2).expand(n, 2),
        "conjugate": torch.randn(n, dtype=torch.complex64).conj(),
        "negated": torch.randn(n, dtype=torch.complex64).conj().imag,
        "none": torch.zeros(n, 0, dtype=torch.float64),
        "short": torch.arange(n, dtype=torch.int16),
        "flag": torch.rand(n) > 0.5,
        "": {"a.b": torch.arange(n), "empty": {}},
    }
    finer = freeze({"x": torch.randn(n, 2, 3), "tag": tdfunc.column(np.full((n, 2), "t")), "unit": "m"}, [n, 2])
    values = {
        "word": tdfunc.column([f"é{i}\ud83d\ude00" * i for i in range(n)]),
        "object": tdfunc.column([{"id": i, 1: (None, b"\xff", [2.5])} for i in range(n)]),
        "path": "x.png",
        "finer": finer,
    }
    rows = [freeze({"x": torch.randn(i % 3, 2), "n": {"y": i}} | ({"odd": i} if i % 2 else {})) for i in range(n + 2)]
    jagged = torch.nested.nested_tensor([torch.randn(i % 3 + 1, 2) for i in range(n + 1)], layout=torch.jagged)
    step = Step(torch.randn(n, 2), batch_size=[n])
    return {
        "frozen": freeze(dense | values, [n], names=["row"], device="cpu"),
        "mutable": TensorDict(dense | values | {"step": step.clone()}, [n]),
        "packed": tdfunc.pack(freeze(dense | values, [n])),
        "record": step,
        "frozen record": Doubled(torch.randn(n), batch_size=[n]),
        "record in a frozen tree": freeze({"step": step}, [n]),
        "ragged": tdfunc.lazy_stack(rows)[2:],
        "jagged": freeze({"x": jagged}, [n + 1])[1:],
        "sequences": freeze({"layers": ({"w": torch.randn(n, 2)}, (torch.randn(n), "relu"))}, [n]),
        "mutable sequences": TensorDict({"pair": (torch.randn(n), torch.randn(n, 2))}, [n]),
        "flat ragged": freeze({"x": tdfunc.ragged([torch.randn(i % 3) for i in range(n + 1)])}, [n + 1])[1:],
        "no leaves": freeze({}, [n, 2]),
    }


def assert_intact(got, want):
    assert_close(got, want, rtol=0, atol=0)
    assert got.device == want.device
    assert list(got.keys(True)) == list(want.keys(True))
    assert is_packed(got) == is_packed(want)
    nodes = [(got, want)] + [(got[k], want[k]) for k in want.keys(True) if isinstance(want[k], tdfunc.Tree)]
    assert all(type(a) is type(b) and a._frozen == b._frozen for a, b in nodes)


def only(rank, value):
    return value if dist.get_rank() == rank else None


def across(tree):
    """Send from rank 0 to rank 1."""
    return recv(0) if dist.get_rank() else send(tree, 1)


@on_ranks(3)
def test_broadcast_keeps_every_kind():
    for tree in [*samples(5).values(), *samples(0).values(), samples(3)["frozen"][1], samples(3)["ragged"][1]]:
        assert_intact(broadcast(only(1, tree), src=1), tree)


@on_ranks(2)
def test_send_keeps_every_kind():
    for tree in samples(4).values():
        if dist.get_rank():
            send(tree, 0)
        else:
            assert_intact(recv(1), tree)


@pytest.mark.parametrize("sizes", [(3, 2, 2), (2, 2, 2), (1, 1, 0), (0, 0, 0)])
@on_ranks(3)
def test_scatter_and_gather_any_row_count(sizes):
    start = sum(sizes[: dist.get_rank()])
    for tree in samples(sum(sizes)).values():
        share = scatter(only(2, tree), src=2)
        assert_intact(share, tree[start : start + sizes[dist.get_rank()]])
        assert_intact(all_gather(share), tree if len(tree) else tdfunc.cat([tree] * 3))


@on_ranks(2)
def test_inner_dim_by_number_or_name():
    x = torch.randn(2, 5, 3)
    tree = freeze({"x": x}, [2, 5], names=["env", "time"])
    for dim in (1, -1, "time"):
        share = scatter(only(0, tree), dim=dim)
        assert_close(share["x"], x.tensor_split(2, 1)[dist.get_rank()])
        assert_intact(all_gather(share, dim=dim), tree)


@on_ranks(2)
def test_every_dtype_arrives_bit_for_bit():
    warnings.simplefilter("ignore")  # complex32 is experimental
    dtypes = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype) and "q" not in str(d)}, key=str)
    raw = {d: torch.randint(2 if d is torch.bool else 256, (3, 4 * d.itemsize), dtype=torch.uint8) for d in dtypes}
    tree = freeze({str(d): raw[d].view(d)[:, ::2] for d in dtypes}, [3])
    plain = tree.exclude(*[key for key in tree.keys() if key[-2] == "t" and key[-1] in "1234567" and "bits" not in key])
    for got in (broadcast(only(0, tree)), all_gather(scatter(only(0, plain)))):
        assert len(got.keys()) > 20
        for d in (d for d in dtypes if str(d) in got):
            assert got[str(d)].dtype == d
            assert torch.equal(got[str(d)].view(torch.uint8), raw[d].view(3, 4, -1)[:, ::2].flatten(1)), d


@on_ranks(2)
def test_python_values_keep_their_types():
    values = [None, True, 1, 2**70, 1.0, float("inf"), "", b"", (), [[]], ["bytes", "00"], {(1,): {}}]
    tree = freeze({f"c{i}": NonTensorData(v) for i, v in enumerate(values)} | {"all": tdfunc.column(values)})
    got = broadcast(only(0, tree))
    for arrived in ([got[f"c{i}"] for i in range(len(values))], got["all"].tolist()):
        assert [type(value) for value in arrived] == [type(value) for value in values]
    assert_close(got, tree)


@on_ranks(2)
def test_jagged_with_holes_and_a_row_view():
    values, offsets, lengths = torch.randn(9, 2), torch.tensor([1, 4, 9]), torch.tensor([2, 3])
    holes = torch.nested.nested_tensor_from_jagged(values, offsets, lengths)
    assert_close(broadcast(freeze({"x": holes}, [2]))["x"].unbind(), (values[1:3], values[4:7]))
    rows = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 4, 9]))
    got = broadcast(freeze({"a": rows, "b": rows * 2}, [2]))
    assert_close((got["a"] + got["b"]).values(), values * 3)
    parent = TensorDict({"n": {"x": torch.arange(4)}}, [4])
    assert_intact(broadcast(parent.get_sub_tensordict(torch.tensor([3, 1]))), parent[[3, 1]])


@on_ranks(2)
def test_gather_joins_constants_and_keeps_own_type():
    rank = dist.get_rank()
    entries = [("x", torch.full((rank + 1,), rank)), ("y", -torch.ones(rank + 1)), ("host", f"h{rank}"), ("job", "j")]
    mine = TensorDict(dict(entries[::-1]), [2]) if rank else freeze(dict(entries), [1])
    got = all_gather(mine)
    assert type(got) is type(mine)
    assert_close(got, freeze({"x": [0, 1, 1], "y": [-1.0] * 3, "host": ["h0", "h1", "h1"], "job": "j"}, [3]))


@pytest.mark.parametrize("op", ["sum", "mean", "prod", "min", "max"])
@on_ranks(3)
def test_all_reduce_matches_a_stack(op):
    warnings.simplefilter("ignore")
    dtypes = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
    if op != "mean":
        dtypes += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32]
    dtypes += {"sum": [torch.uint64, torch.complex64], "mean": [torch.complex128, torch.complex32]}.get(op, [])
    dtypes += [torch.bool] if op in ("min", "max") else []
    numbers = {str(d): torch.randint(5, (3, 4, 2)).double() for d in dtypes}
    reduce = getattr(torch, {"min": "amin", "max": "amax"}.get(op, op))
    mine = {str(d): numbers[str(d)][dist.get_rank()].to(d).t() for d in dtypes[:: -1 if dist.get_rank() else 1]}
    got = all_reduce(freeze(mine, [2]), op)
    assert list(got.keys()) == list(mine)
    for d in dtypes:
        assert got[str(d)].dtype == d
        want = reduce(numbers[str(d)], 0).t().to(d)
        assert_close(got[str(d)].to(torch.complex128), want.to(torch.complex128), rtol=1e-6, atol=0)


@on_ranks(2)
def test_all_reduce_keeps_every_dense_kind():
    for name, tree in samples(3).items():
        if name not in ("ragged", "flat ragged", "jagged"):
            tree = tree.exclude("flag") if "flag" in tree else tree
            assert_intact(all_reduce(tree), tree + tree)


@on_ranks(2)
def test_all_reduce_pairs_by_key_however_ranks_pack():
    a, b = torch.tensor([1.0, 2.0]), torch.tensor([10.0, 20.0])
    one, other = freeze({"a": a, "b": b, "n": {"c": 1}}), freeze({"n": {"c": 1}, "b": b, "a": a})
    packed = tdfunc.pack(one)
    for trees in [(packed, packed), (packed, other), (packed, tdfunc.pack(other)), (one.thaw(), other)]:
        mine = trees[dist.get_rank()]
        assert_intact(all_reduce(mine), mine * 2)
    assert_close(packed, one)
    for odd in (one.rename_key("b", "odd"), one.set("b", b[None]), one.set("n", {"odd": 1})):
        with pytest.raises(ValueError, match="'b'|'c'|'odd'"):
            all_reduce(tdfunc.pack(odd) if dist.get_rank() else packed)
    with pytest.raises(TypeError, match=r"at \('n', 'c'\)"):
        all_reduce(packed, "mean")


@on_ranks(2)
def test_half_precision_mean_does_not_overflow():
    tree = freeze({"x": torch.tensor(60000.0).half()})
    assert_close(all_reduce(tree, "mean"), tree)


@on_ranks(2)
def test_results_are_detached_copies():
    x = torch.ones(2, requires_grad=True)
    tree = freeze({"x": x, "large": torch.ones(2, 50_000)}, [2])
    for collective in (broadcast, scatter, all_gather, all_reduce):
        got = collective(tree)
        assert not got.requires_grad
        assert len(pickle.dumps(got["x"])) < 2000
        got["x"].add_(x[0])
        got["large"].zero_()
        assert (tree == 1).all()


@on_ranks(2)
def test_message_count_does_not_grow_with_the_leaves():
    def messages(collective, leaves):
        tree = freeze(
            {f"{d}{i}": torch.ones(2, dtype=d) for d in (torch.float32, torch.int64) for i in range(leaves)}, 2
        )
        with contextlib.ExitStack() as stack:
            names = ("broadcast", "all_reduce", "all_gather_single", "all_gather_into_tensor", "send", "recv")
            names = [name for name in names if hasattr(dist, name)]
            spies = [stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name))) for name in names]
            collective(tree)
        return sum(spy.call_count for spy in spies)

    for collective in (broadcast, scatter, all_gather, all_reduce, across):
        assert 2 <= messages(collective, 1) == messages(collective, 50)
    assert messages(all_reduce, 50) == 3


@on_ranks(3)
def test_a_subgroup_uses_global_ranks():
    group, rank = dist.new_group([1, 2]), dist.get_rank()
    tree = freeze({"x": [rank] * 3}, [3])
    if rank == 0:
        with pytest.raises(ValueError, match="rank 0 is not in this group"):
            all_reduce(tree, group=group)
        return
    assert all_reduce(tree, group=group)["x"].tolist() == [3, 3, 3]
    assert broadcast(tree, 2, group=group)["x"].tolist() == [2, 2, 2]
    assert scatter(tree, 2, group=group)["x"].tolist() == [2] * (3 - rank)
    assert all_gather(tree[:1], group=group)["x"].tolist() == [1, 2]
    assert send(tree, 2, group=group) is None if rank == 1 else recv(1, group=group)["x"].tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match=r"rank 0 is not among the group's global ranks, \[1, 2\]"):
        broadcast(tree, group=group)


@on_ranks(3)
def test_trees_that_differ_raise_everywhere():
    usual = {"odd": torch.zeros(2, 3)}
    for odd in [
        {"odd": torch.zeros(2, 4)},
        {"odd": torch.zeros(2, 1, 3)},
        {"odd": torch.zeros(2, 3).double()},
        {"odd": "text"},
        {"odd": {"x": torch.zeros(2, 3)}},
        {"odder": torch.zeros(2, 3)},
        {"odder": torch.zeros(2, 3), **usual},
        {},
    ]:
        for collective in (all_reduce, all_gather):
            with pytest.raises(RuntimeError, match="odd"):
                collective(freeze({"n": odd if dist.get_rank() == 2 else usual}, [2]))
    with pytest.raises(ValueError, match=r"at 'tag': rank 1 has Python values"):
        all_reduce(freeze({"tag": str(dist.get_rank())}))
    with pytest.raises(ValueError, match=r"rank 1 has a tree with the batch size \[2\]"):
        all_reduce(freeze(usual, [2, 3][: dist.get_rank()]))


@on_ranks(2)
def test_calls_that_differ_raise_everywhere():
    tree, rank = freeze({"x": torch.zeros(2, 2)}, [2, 2]), dist.get_rank()
    for call in [
        lambda: (all_reduce, broadcast)[rank](tree),
        lambda: all_reduce(tree, ("sum", "max")[rank]),
        lambda: broadcast(tree, rank),
        lambda: all_gather(tree, dim=rank),
        lambda: send(tree, 1 - rank),
        lambda: recv(1 - rank),
    ]:
        with pytest.raises(ValueError, match="rank 1 called .*, but rank 0 called"):
            call()


@on_ranks(2)
def test_one_rank_refuses_and_all_raise():
    warnings.simplefilter("ignore")
    good = freeze({"n": {"x": torch.zeros(2)}}, [2])
    quantized = torch.quantize_per_tensor(torch.zeros(2), 1.0, 0, torch.qint8)
    for collective in (broadcast, scatter, all_gather, all_reduce, across):
        for leaf in (pathlib.Path("a"), torch.zeros(2).to_sparse(), torch.zeros(2, device="meta"), quantized):
            if collective is scatter and getattr(leaf, "is_sparse", False):
                continue  # torch refuses to split it
            with pytest.raises(TypeError, match=r"at \('n', 'x'\): .*xclude this key"):
                collective(good if dist.get_rank() else good.set(("n", "x"), leaf))
        with pytest.raises(TypeError, match="takes a tree, not a dict"):
            collective(good if dist.get_rank() else {})
    for collective in (scatter, all_gather):
        with pytest.raises(IndexError, match="out of range"):
            collective(good if dist.get_rank() else good[0])


@on_ranks(2)
def test_all_reduce_refuses_what_it_cannot_mean():
    kinds = samples(3)
    for tree, op in [
        (freeze({"x": 1}), "mean"),
        (freeze({"x": True}), "sum"),
        (freeze({"x": 1j}), "max"),
        (kinds["ragged"].select("x"), "sum"),
        (kinds["jagged"], "sum"),
    ]:
        with pytest.raises(TypeError, match="at 'x'"):
            all_reduce(tree, op)
    with pytest.raises(ValueError, match="op is one of"):
        all_reduce(freeze({}), dist.ReduceOp.SUM if dist.get_rank() else "sum")
    for transform in (tdfunc.vmap, tdfunc.grad):
        with pytest.raises(RuntimeError, match="inside vmap or grad"):
            transform(lambda t: all_reduce(t)["x"].sum())(freeze({"x": [1.0]}, [1]))


@on_ranks(2)
def test_a_class_that_one_rank_lacks_is_refused_on_both():
    tree = None
    if dist.get_rank() == 0:

        class Private(tdfunc.TensorClass):
            x: torch.Tensor

        tree = freeze({"n": Private(torch.zeros(2), batch_size=[2])}, [2])
    for collective in (broadcast, scatter, across):
        with pytest.raises(TypeError, match="at 'n': this process has 0 classes named .*Private"):
            collective(tree)


@on_ranks(2)
def test_a_class_defined_twice_is_not_guessed():
    def define():
        class Twice(tdfunc.TensorClass):
            x: torch.Tensor

        return Twice

    for cls in (define(), define()):
        record = cls(torch.zeros(2), batch_size=[2])
        assert type(all_gather(record)) is type(broadcast(record)) is cls
    with pytest.raises(TypeError, match="2 classes"):
        broadcast(only(0, record))


@on_ranks(2)
def test_all_reduce_in_a_compiled_step():
    step = torch.compile(lambda tree: all_reduce(tree * 2) + 1, backend="eager")
    for i in range(2):
        assert step(freeze({"x": [dist.get_rank() + i]}))["x"].tolist() == [3 + 4 * i]


@on_ranks(2)
def test_all_reduce_takes_any_pytree():
    def grads(x):
        return [{"w": torch.ones(2) * x, "unit": "m"}, (torch.tensor(x), tdfunc.pack(freeze({"b": [x, 2 * x]}, [2])))]

    got = all_reduce(grads(dist.get_rank() + 1.0))
    assert_close(got, grads(3.0))
    assert type(got) is list and type(got[1]) is tuple and all_reduce(torch.ones(1)) == 2
    with pytest.raises(TypeError, match="Python number 3"):
        all_reduce({"loss": torch.ones(()), "count": 3})


@on_ranks(2)
def test_the_examples_of_send_and_recv():
    scope = {"tdfunc": tdfunc, "send": send, "recv": recv}
    for example in doctest.DocTestParser().get_examples(send.__doc__ + recv.__doc__):
        exec(example.source, scope)
    assert scope[f"on_rank_{dist.get_rank()}"]() == only(1, 1)
