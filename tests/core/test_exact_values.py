"""Values that must not change on their way: numbers, equality, repeated indices, unsigned dtypes and strings."""

import datetime
import decimal
import pickle
import sys
import threading
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import same
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import ConcatDataset, DataLoader

import tdfunc
from tdfunc import NonTensorData, TensorDict, freeze
from tdfunc.core.numbers import exact_numbers
from tdfunc.leaves.coded import Table
from tdfunc.testing import indices

NUMBERS = [
    (torch.int64, 1700000001.0),
    (torch.int64, 2**60 + 1),
    (torch.float64, 0.1),
    (torch.float64, 1e300),
    (torch.float64, 2**24 + 1),
    (torch.complex128, 0.1 + 0.2j),
    (torch.uint64, 2**63 + 1),
    (torch.float16, 0.1),
    (torch.bool, 1e-60),
]


@pytest.mark.parametrize(("dtype", "number"), NUMBERS)
def test_a_number_is_stored_as_torch_stores_it(dtype, number):
    want = torch.tensor([number, number], dtype=dtype)
    tree = freeze({"n": {"x": torch.zeros(2, dtype=dtype)}}, [2])
    for value in (number, [number] * 2, {"n": {"x": number}}, {("n", "x"): (number, number)}, [want[0], number]):
        td = tree.thaw(copy=True)
        td[[0, 1]] = value
        assert td["n", "x"].tolist() == tree.at[:].set(value)["n", "x"].tolist() == want.tolist()


def test_a_number_that_does_not_fit_is_refused():
    tree = freeze({"x": torch.zeros(2, dtype=torch.uint8)}, [2])
    for value in (300, [1, 300], {"x": 300}, {"x": [1, 300]}):
        with pytest.raises((RuntimeError, ValueError), match="'x'"):
            tree.at[:].set(value)


def test_operands_of_row_updates_are_not_rounded_first():
    tree = freeze({"double": torch.ones(2, dtype=torch.float64), "half": torch.full((2,), 1e-3).half()}, [2])
    for value in (1e5 + 0.1, [1e5 + 0.1] * 2, dict.fromkeys(tree.keys(), 1e5 + 0.1)):
        same(tree.at[:].mul(value), tree * (1e5 + 0.1))


def test_numbers_reach_ragged_rows_unrounded():
    td = TensorDict({"r": [torch.zeros(n, dtype=torch.float64) for n in (1, 2)]}, [2])
    td[0] = {"r": [0.1, 0.2, 0.3]}
    assert td[0]["r"].tolist() == [0.1, 0.2, 0.3]


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16, torch.float32, torch.uint16])
def test_pooled_reductions_hold_every_leaf(narrow):
    tree = freeze({"a": torch.ones(1).to(narrow), "n": torch.tensor([2**30 + 1])}, [1])
    assert [tree.sum(dim, reduce=True).item() for dim in (None, 0, "feature")] == [2**30 + 2] * 3


def test_an_empty_list_has_no_say_in_the_dtype():
    empty, ids = freeze({"ids": []}, [0]), freeze({"ids": [2**24 + 1]}, [1])
    same(tdfunc.cat([empty, ids, empty]), ids)
    assert tdfunc.lazy_stack([{"ids": []}, {"ids": [5]}])["ids"].dtype == torch.int64


@given(st.recursive(st.floats(allow_nan=False) | st.integers(), lambda inner: st.lists(inner, max_size=2)))
def test_exact_numbers_survive_freezing(value):
    assert freeze(exact_numbers({"n": {"v": value}})).to_dict(convert_tensors=True) == {"n": {"v": value}}


VALUES = ["a", np.str_("a"), 1, 1.0, True, np.int64(1), np.float32(1), None, (1,), (1.0,), b"a", float("nan")]


@pytest.mark.parametrize("wanted", VALUES, ids=repr)
def test_filters_compare_as_python_does(wanted):
    values = [value for value in VALUES if not isinstance(value, tuple)] if isinstance(wanted, np.generic) else VALUES
    values = [value for value in values if not isinstance(value, np.generic)] if isinstance(wanted, tuple) else values
    tree, want = freeze({"v": tdfunc.column(values)}, [len(values)]), [bool(value == wanted) for value in values]
    assert (tree["v"] == wanted).tolist() == (tree == tree.set("v", NonTensorData(wanted)))["v"].tolist() == want


NOON = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)


@pytest.mark.parametrize(
    "pair",
    [
        ({"n": 1}, {"n": 1.0}),
        ({1: "a"}, {True: "a"}),
        ([(0,)], [(False,)]),
        ({1}, {1.0}),
        (0.0, -0.0),
        (decimal.Decimal("1.0"), decimal.Decimal("1.00")),
        (NOON, NOON.astimezone(datetime.timezone(datetime.timedelta(hours=1)))),
        (types.SimpleNamespace(n=1), types.SimpleNamespace(n=1.0)),
    ],
    ids=repr,
)
def test_joins_and_writes_keep_each_rows_own_value(pair):
    a, b = (freeze({"v": NonTensorData(value)}, [1]) for value in pair)
    td = tdfunc.cat([a, a]).thaw()
    td[1:] = b
    for joined in (tdfunc.cat([a, b]), tdfunc.cat([a, a]).at[1:].set(b), td):
        assert [repr(row["v"]) for row in joined] == list(map(repr, pair))
    assert repr(tdfunc.cat([a, pickle.loads(pickle.dumps(a))])["v"]) == repr(pair[0])


@given(st.lists(st.tuples(st.integers(-2, 1), st.integers(-3, 2)), min_size=1, max_size=8))
def test_the_last_repeated_index_wins_in_every_leaf(places):
    count, index = len(places), tuple(torch.tensor(places).T)
    tree = freeze({"x": torch.full((2, 3, 4), -1.0), "w": tdfunc.column([["-1"] * 3] * 2, [2, 3])}, [2, 3])
    rows = freeze({"x": torch.arange(count)[:, None].repeat(1, 4).float(), "w": list(map(str, range(count)))}, [count])
    want = np.full((2, 3), -1)
    for i, place in enumerate(places):
        want[place] = i
    td = tree.thaw(copy=True)
    td[index] = rows
    for result in (tree.at[index].set(rows), td):
        assert (result["x"].numpy() == want[..., None]).all() and result["w"].tolist() == want.astype(str).tolist()


def test_repeats_are_found_in_a_large_batch():
    rows, columns = torch.randint(-3, 3, (2, 500))
    want = torch.zeros(100, 100, dtype=torch.int64)
    for i, place in enumerate(zip(rows, columns, strict=True)):
        want[place] = i
    td = TensorDict({"x": torch.zeros_like(want)}, [100, 100])
    td[rows, columns] = {"x": torch.arange(500)}
    same(td["x"], want)


def test_a_repeated_index_when_values_cannot_be_read():
    def written(index, x):
        return freeze({"x": torch.zeros(3)}, [3]).at[index].set({"x": x})["x"]

    index, x = torch.tensor([2, 0, -1]), torch.tensor([1.0, 2.0, 3.0])
    traced = make_fx(written, tracing_mode="fake")(torch.arange(3), x)
    compiled = torch.compile(written, backend="eager", fullgraph=True)
    for result in (traced(index, x), compiled(index, x), torch.vmap(written)(index[None], x[None])[0]):
        assert result.tolist() == [2, 0, 3]
    assert tdfunc.grad(lambda x: written(index, x).sum())(x).tolist() == [0, 1, 1]


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn])
@given(index=indices([4]))
def test_dtypes_with_few_kernels_work_in_every_index_form(dtype, index):
    plain, rows = freeze({"x": torch.arange(4), "y": torch.arange(8).view(4, 2)}, [4]), torch.tensor([3, 0, 0])
    for op in (
        lambda t: t[index],
        lambda t: t.at[index].set(t.flip(0)[index]),
        lambda t: t.thaw(copy=True).update_at_(t.roll(1)[index], index),
        lambda t: t.gather(0, rows).repeat_interleave(2),
        lambda t: t[rows.to(torch.uint16)].masked_fill(rows > 0, 7),
    ):
        same(op(plain.to(dtype)).long(), op(plain))


def test_rows_of_an_unsigned_leaf_can_be_added_to():
    assert freeze({"x": np.array([1, 40000], np.uint16)}, [2]).at[[1, 1]].add(2)["x"].tolist() == [1, 40004]


def test_threads_write_and_sample_strings():
    td, wrong = TensorDict({"w": [f"{row}:" for row in range(40)]}, [40]), []

    def work(first):
        for i in range(400):
            row = first + i % 10
            td[row] = {"w": f"{row}:{i}"}
            words = td[list(range(40))]["w"].tolist()
            if words[row] != f"{row}:{i}" or any(not str(word).startswith(f"{j}:") for j, word in enumerate(words)):
                wrong.append(words)

    interval, threads = sys.getswitchinterval(), [threading.Thread(target=work, args=(k,)) for k in (0, 10, 20, 30)]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert not wrong and td[39]["w"] == "39:399"


def test_long_columns_are_edited_and_joined_without_decoding(monkeypatch):
    words = [f"wörd {i}" for i in range(3000)]
    a, b = (freeze({"w": part}, [len(part)]) for part in (words, words[::-1]))
    read, decoded = Table._read, []
    monkeypatch.setattr(Table, "_read", lambda table, ids: decoded.extend(ids) or read(table, ids))
    edited = a.at[5].set({"w": "new"}).at[6].set({"w": None})
    joined = tdfunc.cat([a.at[5].set({"w": "new"})[::2], b, a[1:2]])
    assert len(decoded) < 10
    assert edited["w"].tolist() == [*words[:5], "new", None, *words[7:]] and a["w"].tolist() == words
    assert joined["w"].tolist() == words[::2] + words[::-1] + words[1:2]
    assert tdfunc.cat([edited, b])["w"].tolist() == edited["w"].tolist() + words[::-1]


def test_many_edits_do_not_grow_a_columns_table():
    tree = freeze({"w": ["-"] * 300}, [300])
    for i in range(700):
        tree = tree.at[i % 300].set({"w": str(i)})
    assert len(tree["w"]._table) < 400 and tree[99]["w"] == "699"


@pytest.mark.parametrize("make", [freeze, TensorDict, lambda row: tdfunc.pack(freeze(row))])
@pytest.mark.parametrize("size", [1, 2])
def test_collated_strings_always_make_a_column(make, size):
    row = {"x": 1, "n": {"label": "cat"}, "words": ("a", "b"), "none": None, "unit": tdfunc.MetaData("m")}
    batch = next(iter(DataLoader([make(row), make(row)], size)))
    assert list(batch["n", "label"]) == ["cat"] * size and list(batch["words"]) == [("a", "b")] * size
    assert batch["none"] is None and batch["unit"] == "m"


def test_a_loader_without_a_batch_size_takes_freeze_as_its_collate_fn():
    tree = freeze({"x": [1, 2], "w": ["a", "b"]}, [2])
    same(list(DataLoader([tree, tree], None, collate_fn=pickle.loads(pickle.dumps(freeze)))), [tree, tree])


def test_the_constants_of_a_dataset_stay_constants():
    tree = freeze({"x": [1, 2], "split": "train"}, [2])
    for dataset in (tree, list(tree), ConcatDataset([tree, tree]), [row.float() for row in tree.unbind()]):
        assert {batch["split"] for batch in DataLoader(dataset, 3)} == {"train"}


def test_repr_says_what_ragged_rows_hold():
    def shown(*values):
        return repr(tdfunc.lazy_stack([{} if value is ... else {"r": value} for value in values]))

    assert "r: ragged(None | float32 | str)[3]" in shown(1.5, None, "n/a")
    assert "r: ragged(absent | float32)[2]" in shown(1.5, ...)
    assert "r: ragged(float32 | int64)[2]" in shown(1.5, 1)
    assert "r: float32[2, *]" in shown([1.0], [1.0, 2.0])


def test_an_outer_product_of_equal_leaves_is_refused_unless_it_is_spelled_out():
    tree = freeze({"n": {"x": torch.ones(3, 2)}}, [3])
    assert (tree - tree[0]).shape == (3,)
    with pytest.raises(ValueError, match=r"batch sizes \[3\] and \[\].*expand"):
        tree - TensorDict(tree.to_dict())
    with pytest.raises(ValueError, match="equal shapes"):
        freeze({"n": tree}) - freeze({"n": tree.to_dict()})
    assert (tree - freeze(tree.to_dict()).expand(3))["n", "x"].shape == (3, 3, 2)


@pytest.mark.parametrize("prepare", [lambda tree: tree, tdfunc.pack])
def test_the_norm_of_millions_of_elements(prepare):
    tree = prepare(freeze({"a": torch.full((1, 3_000_000), 0.01), "b": torch.full((1, 1_000_000), 0.01)}, [1]))
    for norm in (tree.norm(reduce=True), tree.norm(dim="feature", reduce=True), tree.norm()["b"] * 2):
        assert norm.dtype == torch.float32 and norm.item() == pytest.approx(20, rel=1e-6)


def test_a_key_in_another_spelling_is_not_passed_over():
    nested = freeze({"0": {"weight": 1.0}})
    for tree, key in [(nested, "0.weight"), (nested, "*.weight"), (nested.flatten_keys(), ("0", "weight"))]:
        with pytest.raises(KeyError, match="not found, but"):
            tree.exclude(key)
        with pytest.raises(KeyError, match="not found, but"):
            tree.thaw().select(key, strict=False)
    assert ("0", "weight") in nested.exclude("0.bias")
