"""A write in place lands whole, or raises and changes nothing."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tdfunc
from tdfunc import TensorDict
from tdfunc.nn import TensorDictParams


@given(st.lists(st.tuples(st.integers(-3, 2), st.integers(-2, 1)), min_size=1, max_size=8), st.booleans())
def test_the_last_of_repeated_indices_wins_in_every_kind_of_leaf(positions, both_dims):
    def rows(ids):
        return tdfunc.lazy_stack([TensorDict(x=[i, i], word=str(i), ragged=torch.ones(i + 1)) for i in ids])

    td, want = rows(range(6)).reshape(3, 2), [[0, 1], [2, 3], [4, 5]]
    first, second = zip(*[(i, j if both_dims else 0) for i, j in positions], strict=True)
    td[list(first), list(second) if both_dims else 0] = rows(range(10, 10 + len(positions)))
    for k, (i, j) in enumerate(zip(first, second, strict=True)):
        want[i][j] = 10 + k
    for row, i in zip(td.reshape(-1), [i for pair in want for i in pair], strict=True):
        assert (row["x"].tolist(), row["word"], len(row["ragged"])) == ([i, i], str(i), i + 1)


def test_repeated_indices_with_several_threads():
    ids, index = torch.arange(4000.0), torch.randint(500, (4000,))
    td = TensorDict(a=torch.zeros(500), b=torch.zeros(500, 4), batch_size=500)
    torch.set_num_threads(2)
    try:
        td[index] = {"a": ids, "b": ids[:, None]}
    finally:
        torch.set_num_threads(1)
    last = dict(zip(index.tolist(), ids.tolist(), strict=True))
    assert td["a"].tolist() == td["b"][:, 3].tolist() == [last.get(i, 0) for i in range(500)]


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
@pytest.mark.parametrize("index", [1, slice(1, 2), [1], [1, 1], torch.tensor([False, True, False])], ids=str)
def test_unsigned_leaves_take_every_index(dtype, index):
    td = TensorDict(x=torch.zeros(3, dtype=dtype), batch_size=3)
    td[index] = {"x": 65535}
    assert td["x"].tolist() == [0, 65535, 0]
    assert td.set_at_("x", 7, index).update_at_({"x": 40000}, 0)["x"].tolist() == [40000, 7, 0]


@pytest.mark.parametrize(
    ("dtype", "number"), [(torch.int64, 1700000001.0), (torch.float64, 0.1), (torch.int64, 2**53 + 1)]
)
@pytest.mark.parametrize(
    "write",
    [
        lambda td, v: td.__setitem__(0, {"x": v}),
        lambda td, v: td.__setitem__(0, v),
        lambda td, v: td.__setitem__(slice(None), [v, v]),
        lambda td, v: td.set_("x", [v, v]),
        lambda td, v: td.set("x", [v, v], inplace=True),
        lambda td, v: td.update_(x=[v, v]),
        lambda td, v: td.update({"x": [v, v]}, inplace=True),
        lambda td, v: td.set_at_("x", v, 0),
        lambda td, v: td.update_at_({"x": v, "other": 0}, 0, keys_to_update=["x"]),
        lambda td, v: td.fill_("x", v),
        lambda td, v: td.masked_fill_(torch.tensor([True, False]), v),
        lambda td, v: td.get_sub_tensordict(0).set("x", v),
        lambda td, v: td.load_state_dict({"x": [v, v]}),
    ],
)
def test_python_numbers_are_stored_as_torch_would_store_them(write, dtype, number):
    td = TensorDict(x=torch.zeros(2, dtype=dtype), batch_size=2)
    write(td, number)
    assert td["x"][0].item() == number


@pytest.mark.parametrize(
    "write", [lambda t: t.add_(1), lambda t: t.__setitem__(..., 1), lambda t: t.apply_(torch.ones_like)]
)
@pytest.mark.parametrize(
    "index", [(0,), (0, slice(None), slice(2)), (0, slice(None), 1), (slice(None), 0), (1, 1, 2)], ids=str
)
def test_a_write_through_a_view_of_ragged_rows_is_never_lost(write, index):
    td = tdfunc.lazy_stack([TensorDict(x=torch.zeros(2, 3), r=torch.zeros(2, 3, k), batch_size=[2, 3]) for k in (1, 2)])
    want = torch.zeros(2, 2, 3)
    try:
        write(td[index])
        want[index] = 1
    except (RuntimeError, TypeError):
        pass
    assert torch.equal(td["x"], want) and torch.equal(td.to_padded_tensor()["r"][..., 0], want)


@pytest.mark.parametrize(
    "program",
    [
        "td['x'] += 1",
        "td['n', 'y'] += 1",
        "td['n']['y'] += 1",
        "td += 1",
        "td[0] = 1",
        "td[0].zero_()",
        "td.fill_('x', 1)",
    ],
)
def test_a_write_to_a_store_that_was_saved_over_raises(tmp_path, program):
    td = tdfunc.allocate(tmp_path / "s", like={"x": 0.0, "n": {"y": 0.0}}, batch_size=[2])
    tdfunc.save(td, tmp_path / "s")
    with pytest.raises(RuntimeError):
        exec(program, {"td": td})
    assert not tdfunc.load(tmp_path / "s").any()


def test_threads_write_strings_into_their_own_rows():
    td = TensorDict(word=tdfunc.column(["-"] * 40), batch_size=40)

    def work(thread):
        for i in range(300):
            td[thread * 10 + i % 10] = {"word": f"{thread}:{i}"}

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert td["word"].tolist() == [f"{thread}:{i}" for thread in range(4) for i in range(290, 300)]


def test_writes_under_a_default_device():
    td = TensorDict(x=torch.zeros(3), word=["a", "b", "c"], r=[torch.zeros(n) for n in (1, 2, 3)], batch_size=3)
    row, mask = td[2].clone(), torch.tensor([False, True, False])
    with torch.device("meta"):
        td[0] = row
        td[[1, 1]] = td[[0, 2]]
        td.set_at_("word", "z", 2).select("x").masked_fill_(mask, 5).add_(1)
        td[2] = {"x": 7.0}
        td.select("x").update_(x=[1.0, 6.0, 8.0]).fill_("x", 2)
    assert td["x"].tolist() == [2, 2, 2] and td["word"].tolist() == ["c", "c", "z"]
    assert [len(row["r"]) for row in td] == [3, 3, 3]


def test_ragged_rows_move_to_the_trees_device():
    td = TensorDict(r=[torch.zeros(n) for n in (1, 2)], batch_size=2).to("meta")
    td[0] = TensorDict(r=torch.zeros(5))
    assert td[0]["r"].is_meta


def test_writes_reach_the_items_of_a_sequence():
    td = TensorDict(state=(torch.zeros(3), {"c": torch.zeros(3)}), batch_size=3)
    td[0] = {"state": (1.0, {"c": 2.0})}
    td.get_sub_tensordict([1])["state"][1].set("c", [3.0])
    td.add_(1).set_(("state", "0"), td["state"][0] * 2)
    h, rest = td.get("state")
    assert (h.tolist(), rest["c"].tolist()) == ([4, 2, 2], [3, 4, 1])
    assert type(td.get_sub_tensordict([1]).clone()["state"]) is tuple
    for flatten in (True, False):
        assert torch.zeros_like(td).load_state_dict(td.state_dict(flatten=flatten))["state"][0].tolist() == [4, 2, 2]
    assert td.update_(state=(h * 0, rest * 0)).pop("state")[0] is h and not h.any()


def test_params_hold_sequences():
    owner = torch.nn.Module()
    owner.table = TensorDictParams(
        {"layers": [{"w": torch.ones(2)}, {"w": torch.ones(3)}], "pair": (torch.ones(1),) * 2}
    )
    assert [name for name, _ in owner.named_parameters()] == ["table.layers.0.w", "table.layers.1.w", "table.pair.0"]
    for table in (owner.table, pickle.loads(pickle.dumps(owner)).table, owner.table * 2, owner.table.freeze()):
        assert [len(layer["w"]) for layer in table["layers"]] == [2, 3] and type(table["pair"]) is tuple
    owner.table["layers"] = [*owner.table["layers"], {"w": torch.ones(4)}]
    assert owner.double().table["layers"][2]["w"] is owner.get_parameter("table.layers.2.w")


@pytest.mark.parametrize(
    "program",
    [
        "td += 1",
        "td['table'] += 1",
        "td.set_('table', torch.ones(3))",
        "td.update_(td + 1)",
        "td.apply_(torch.add, td.select('x'), default=1)",
        "td.load_state_dict((td + 1).state_dict())",
        "td.copy_(type(td)().load_state_dict((td + 1).state_dict(), strict=False))",
    ],
)
def test_writes_reach_an_unbatched_tensor(program):
    table = torch.zeros(3)
    td = TensorDict(x=torch.zeros(3), table=tdfunc.UnbatchedTensor(table), batch_size=3)
    exec(program, {"td": td, "torch": torch})
    assert td[0]["table"] is table and table.tolist() == [1, 1, 1]


def test_blocks_write_through_to_files_and_to_the_source_of_a_row_view():
    td = TensorDict(x=torch.zeros(2, 3), batch_size=[2, 3])
    mapped = td.memmap()
    with mapped.flip(0) as flipped:
        flipped["x"][0] += 1
    with td.get_sub_tensordict(0).unsqueeze(0) as row:
        row["new"] = row["x"] + 1
    assert mapped.is_memmap() and mapped["x"][:, 0].tolist() == [0, 1] and td["new"][:, 0].tolist() == [1, 0]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("transform", [lambda fn: tdfunc.jit(fn, compile=False), tdfunc.vmap], ids=["jit", "vmap"])
@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.update_({"a": t["b"], "b": t["a"]}),
        lambda t: t.add_({"a": t["b"], "b": t["a"]}),
        lambda t: t.update_at_(t[:-1], slice(1, None)),
        lambda t: t.replace(tied=t["a"]).add_(1),
        lambda t: t.lock_().mul_(2),
    ],
)
def test_writes_under_a_transform_read_their_operands_first(transform, write):
    td = TensorDict(a=torch.rand(2, 3), b=torch.rand(2, 3), batch_size=[2, 3])
    got = transform(lambda t: write(t.clone()))(td if transform is tdfunc.vmap else td[0])
    want = torch.stack([write(row.clone()) for row in td])
    tdfunc.testing.assert_close(got, want if transform is tdfunc.vmap else want[0])
