"""pandas, Arrow, Hugging Face datasets and h5py as sources of trees, with each library as its own oracle."""

import datetime
import decimal
import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from pyarrow import parquet

import tdfunc
from tdfunc import NonTensorStack, Ragged, TensorDict, freeze
from tdfunc.testing import assert_close, trees

MOMENT = datetime.datetime(2026, 1, 2, 3, 4, 5, 6)
ARRAYS = {
    "int": (pa.array([1, 2**63 - 1, 3]), torch.Tensor),
    "unsigned": (pa.array([1, 2**64 - 1, 3], pa.uint64()), torch.Tensor),
    "half": (pa.array(np.array([0.5, 1, 2], np.float16)), torch.Tensor),
    "bool": (pa.array([True, False, True]), torch.Tensor),
    "gaps": (pa.array([None, 2**62 + 1, None]), NonTensorStack),
    "text": (pa.array(["é", "", "c\0"]), NonTensorStack),
    "large text": (pa.array(["a", "bb", ""], pa.large_string()), NonTensorStack),
    "category": (pa.array(["x", "y", "x"]).dictionary_encode(), NonTensorStack),
    "bytes": (pa.array([b"\xff", b"", b"c"]), NonTensorStack),
    "time": (pa.array([MOMENT] * 3, pa.timestamp("us", "Asia/Tokyo")), NonTensorStack),
    "nanoseconds": (pa.array([1, 2, 10**18 + 1], pa.timestamp("ns")), NonTensorStack),
    "decimal": (pa.array([decimal.Decimal("0.10")] * 3), NonTensorStack),
    "list": (pa.array([[0.1], [], [0.2, 0.3]]), Ragged),
    "even list": (pa.array([[1], [2], [3]], pa.large_list(pa.int8())), Ragged),
    "list of pairs": (pa.array([[[1, 2]], [], [[3, 4], [5, 6]]], pa.list_(pa.list_(pa.int16(), 2))), Ragged),
    "list with gaps": (pa.array([[1], [None], None]), NonTensorStack),
    "list of text": (pa.array([["a"], [], ["b", "c"]]), NonTensorStack),
    "fixed": (pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int32(), 2)), torch.Tensor),
    "struct": (pa.array([{"x": i, "y": {"s": str(i)}} for i in range(3)]), tdfunc.FrozenTensorDict),
    "missing list": (pa.array([[1], None, []]), Ragged),
    "text with gaps": (pa.array([None, "ÿ", None]), NonTensorStack),
    "time of day": (pa.array([MOMENT.time(), None, datetime.time()]), NonTensorStack),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_arrow_column_follows_its_rows_and_loses_nothing(name, tmp_path):
    array, kind = ARRAYS[name]
    assert isinstance(freeze({"c": array}, [3])["c"], kind)
    for column in (array, array[1:], pa.chunked_array([array[2:], array[:0], array[:2]])):
        tree, values = freeze(pa.table({"c": column})), column.to_pylist()
        tdfunc.save(tree, tmp_path / "s")
        tdfunc.export(tree, tmp_path / "t.parquet")
        for back in (tree, tdfunc.load(tmp_path / "s"), tdfunc.load(tmp_path / "t.parquet"), freeze(tree.to_pandas())):
            assert back[[1, 0]].to_arrow()["c"].to_pylist() == [values[1], values[0]]
        assert parquet.read_table(tmp_path / "t.parquet")["c"].to_pylist() == values
    assert freeze(pa.table({"c": array[:0]})).to_arrow().num_rows == 0


@given(tree=trees(kinds=("tensor", "column", "ragged"), min_batch_dims=1, min_side=1))
def test_freeze_undoes_to_arrow_and_to_pandas(tree):
    for table in (tree.to_arrow(), tree.to_pandas()) if len(tree.keys()) else ():
        assert_close(freeze(table, tree.batch_size).flatten_keys(), tree.flatten_keys(), rtol=0, atol=0)


def test_a_write_into_a_tree_reaches_neither_its_table_nor_another_column():
    values = np.arange(2)
    for source in (pa.table({"x": values, "y": values}), pd.DataFrame({"x": values, "y": values}, copy=False)):
        tree = TensorDict(source)
        tree["x"].add_(1)
        assert tree["y"].tolist() == values.tolist() == [0, 1]


def test_a_missing_struct_or_list_of_fixed_size_has_gaps_in_all_its_parts():
    fixed = pa.array([None, [1, 2], None], pa.list_(pa.int8(), 2))
    tree = freeze(pa.table({"s": [None, {"n": 1, "x": 0.5}, None], "fixed": fixed}).slice(1))
    assert tree["s", "n"].tolist() == [1, None] and tree["s", "x"].isnan().tolist() == [False, True]
    assert tree["fixed"].tolist() == [[1, 2], [None, None]]


def test_arrows_own_tensors_keep_their_shape():
    values = np.arange(24).reshape(2, 3, 4).transpose(0, 2, 1)
    assert freeze({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)})["x"].tolist() == values.tolist()


def test_a_frame_is_read_by_position():
    frame = pd.DataFrame(
        {
            0: [0.1, np.nan, 3],
            "nullable": pd.array([2**62 + 1, None, 1], "Int64"),
            "text": ["a", None, "c"],
            "category": pd.Categorical(["u", "v", "u"]),
            "when": pd.to_datetime(["2026-01-01", None, "2026-01-03"]),
            "mixed": [1, "b", 2.5],
            "wide": [2**70, 1, 2],
            "ids": [[1, 2], [], [3]],
            "arrays": [np.ones((n, 2)) for n in (1, 2, 3)],
            "bin": pd.cut([1, 2, 5], 2),
            "period": pd.period_range("2026-01", periods=3, freq="M"),
        },
        index=pd.Index([7, 5, 6], name="id"),
    )
    row = freeze(frame.iloc[::-1])[2].to_dict()
    assert row.pop("ids").tolist() == [1, 2] and row.pop("arrays").shape == (1, 2)
    assert row == {
        str(key): value for key, value in frame.reset_index().iloc[0].items() if key not in ("ids", "arrays")
    }
    gaps = freeze(frame)[1]
    assert gaps["0"].isnan() and [gaps[key] for key in ("nullable", "text", "when")] == [None] * 3


def test_levels_of_columns_nest_and_names_must_differ():
    frame = pd.DataFrame([[1, 2, 3]], columns=pd.MultiIndex.from_tuples([("a", "x"), ("a", "y"), ("b", "")]))
    assert list(freeze(frame).keys(True, True)) == [("a", "x"), ("a", "y"), "b"]
    assert list(freeze(frame).to_pandas(separator=".").columns) == ["a.x", "a.y", "b"]
    for twice in (pd.DataFrame([[1, 2]], columns=[0, "0"]), pa.table([[1], [2]], names=["0", "0"])):
        with pytest.raises(KeyError, match="two columns are named '0'"):
            freeze(twice)


def test_a_hugging_face_dataset_is_read_in_its_present_order():
    datasets = pytest.importorskip("datasets")
    features = {"ids": datasets.List(datasets.Value("int32")), "grid": datasets.Array2D((1, 2), "int8")}
    features["meta"] = {"n": datasets.Value("int64")}
    columns = {"ids": [[1], [], [2, 3]], "grid": [[[i, -i]] for i in range(3)], "meta": [{"n": i} for i in range(3)]}
    data = datasets.Dataset.from_dict(columns, datasets.Features(features)).select([2, 0]).with_format("torch")
    assert freeze(data).to_arrow().to_pydict() == {key: [values[2], values[0]] for key, values in columns.items()}
    tree = freeze({"ids": data["ids"], "n": data["meta"]["n"]}, [2])
    assert tree["ids"].lengths().tolist() == [2, 1] and tree["n"].tolist() == [2, 0]


def test_an_hdf5_group_is_read_with_its_strings_records_and_rows(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("obs/x", data=np.arange(4, dtype=">i4").reshape(2, 2), compression="gzip")
        file["text"], file["fixed"] = ["é", "b"], np.array([b"ab", b"\xff"])
        file["record"] = np.array([(1, b"p"), (2, b"q")], [("n", "i2"), ("s", "S1")])
        file.create_dataset("rows", (2,), h5py.vlen_dtype("u1"))[0] = [7, 8]
        file["note"] = "one for all"
        trees = [freeze(file, [2]), TensorDict(file, [2])]
    expected = {"obs": {"x": torch.arange(4).int().view(2, 2)}, "text": ["é", "b"], "fixed": ["ab", b"\xff"]}
    expected |= {"record": {"n": torch.tensor([1, 2]).short(), "s": ["p", "q"]}, "note": "one for all"}
    expected |= {"rows": tdfunc.ragged([[7, 8], []], torch.uint8)}
    for tree in (
        *trees,
        freeze(tdfunc.load(tmp_path / "f.h5"), [2]),
        TensorDict.from_h5(tmp_path / "f.h5", batch_dims=1),
    ):
        assert_close(tree, freeze(expected, [2]))


def test_tables_go_into_a_writer_and_an_update(tmp_path):
    with tdfunc.writer(tmp_path) as out:
        out.append(pd.DataFrame({"n": [1, 2], "s": ["a", "b"]}))
        out.append(pa.record_batch({"s": pa.array([None], pa.string()), "n": [3]}))
    tdfunc.update_store(tmp_path, pd.DataFrame({"x": [0.1, 0.2, 0.3]}))
    assert tdfunc.load(tmp_path).to_arrow().to_pydict() == {"n": [1, 2, 3], "s": ["a", "b", None], "x": [0.1, 0.2, 0.3]}


@pytest.mark.parametrize(
    "leaf", [torch.ones(2) * 1j, tdfunc.column([1, "a"]), ["\ud800", "a"], [torch.ones(1, 2), torch.ones(2, 1)]]
)
def test_what_arrow_cannot_hold_is_refused_by_key(leaf):
    with pytest.raises(TypeError, match=r"at \('n', 'bad'\)"):
        freeze({"n": {"bad": leaf}}, [2]).to_arrow()


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    for name in ("pyarrow", "pyarrow.parquet", "h5py", "pandas"):
        monkeypatch.setitem(sys.modules, name, None)
    tree = freeze({"x": [1]}, [1])
    acts = {"arrow": tree.to_arrow, "pandas": tree.to_pandas, "hdf5": lambda: tdfunc.export(tree, tmp_path / "t.h5")}
    for extra, act in acts.items():
        with pytest.raises(ModuleNotFoundError, match=rf"\[{extra}\]"):
            act()
    assert not list(tmp_path.iterdir())


def test_tensordicts_names_for_tables(tmp_path):
    td = TensorDict({"obs": {"x": [0.5, 1.5]}, "word": ["a", "b"]}, [2])
    assert_close(TensorDict.from_pandas(td.to_pandas(separator="."), separator="."), td)
    td.to_parquet(tmp_path / "t", separator="/", compression="gzip")
    assert_close(TensorDict.from_parquet(tmp_path / "t", separator="/"), td)
    part = TensorDict.from_parquet(tmp_path / "t", columns=["obs/x"], filters=[("word", "=", "b")], dtype=torch.float64)
    assert_close(part, TensorDict({"obs/x": torch.tensor([1.5]).double()}, [1]))
    assert_close(td.to_h5(tmp_path / "h", compression="gzip"), TensorDict.from_h5(tmp_path / "h"))
    with pytest.raises(ValueError, match="to_h5"):
        TensorDict.from_h5(tmp_path / "h", mode="r+")
