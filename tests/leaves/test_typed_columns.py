"""Times, categories and numbers with gaps, with pandas and Arrow as the oracles."""

import datetime
import io
import operator
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pandas.testing import assert_frame_equal

import tdfunc
from tdfunc import freeze

WHEN = ["2024-03-31 00:30", None, "1960-01-01 12:00", "2024-10-27 05:00"]
COLUMNS = {
    "Int64": pd.array([-(2**63), None, 2**63 - 1, 5], "Int64"),
    "UInt64": pd.array([2**63, None, 2**64 - 1, 0], "UInt64"),
    "Int8": pd.array([1, 2, -128, 4], "Int8"),
    "boolean": pd.array([True, None, False, True], "boolean"),
    "arrow": pd.array([1, None, 3, 4], "int16[pyarrow]"),
    "seconds": pd.to_datetime(WHEN).as_unit("s"),
    "nanoseconds": pd.to_datetime([1, None, -(10**18) - 1, 0]).as_unit("ns"),
    "zone": pd.to_datetime(WHEN).tz_localize("Europe/Paris"),
    "offset": pd.to_datetime(WHEN).tz_localize("-03:30"),
    "duration": pd.to_timedelta([1, None, -(10**15), 0]),
    "date": [datetime.date(1, 1, 1), None, datetime.date(9999, 12, 31), datetime.date(2024, 2, 29)],
    "period": pd.PeriodIndex(["2024-01", None, "1900-12", "2024-02"], freq="M"),
    "category": pd.Categorical(["b", None, "a", "b"], ["unused", "b", "a"]),
    "ordered": pd.Categorical(["small", None, "large", "small"], ["small", "medium", "large"], ordered=True),
    "numbered": pd.Categorical(np.array([7, 3, 7, 1], np.int32)),
    "bins": pd.cut([1, np.nan, 5, 9], 3),
    "text": pd.Series(["é", None, "", "\xff"]),
}
FRAME = pd.DataFrame(COLUMNS)


def same(tree, frame):
    assert_frame_equal(tree.to_pandas(), frame.reset_index(drop=True), check_exact=True)


def written(path, *batches):
    for batch in batches:
        with tdfunc.writer(path, exists="open") as out:
            out.append(batch)
    assert tdfunc.verify_store(path) == []
    return tdfunc.load(path)


@pytest.mark.parametrize("name", COLUMNS)
def test_the_values_are_those_of_pandas(name):
    column, series = freeze(FRAME[[name]])[name], FRAME[name]
    assert column.tolist() == [None if gap else x for x, gap in zip(series.astype(object), series.isna(), strict=True)]
    assert column.isna().tolist() == series.isna().tolist()
    assert type(freeze(FRAME[2:])[name]) is type(column)
    is_ordered = name not in ("category", "numbered", "period", "date")
    for compare in [operator.eq] + [operator.lt, operator.le, operator.gt, operator.ge] * is_ordered:
        for value in series.dropna().astype(object):
            assert compare(column, value).tolist() == compare(series, value).fillna(False).tolist()


@pytest.mark.parametrize("suffix", ["", ".parquet", ".npz", ".h5"])
def test_a_frame_comes_back_from_a_file(suffix, tmp_path):
    (tdfunc.export if suffix else tdfunc.save)(freeze(FRAME), tmp_path / f"t{suffix}")
    same(tdfunc.load(tmp_path / f"t{suffix}"), FRAME)


def test_operations_on_rows_keep_the_types(tmp_path):
    tree, order = freeze(FRAME), [3, 1, 0]
    same(tree[order], FRAME.iloc[order])
    same(tdfunc.stack(tree.unbind(0)), FRAME)
    same(tdfunc.cat([freeze(FRAME[1:]), freeze(FRAME[:1])]), FRAME.iloc[[1, 2, 3, 0]])
    same(tree.where(torch.tensor([True, False, True, False]), tree.flip(0)), FRAME.iloc[[0, 2, 2, 0]])
    same(tree.at[0].set(tree[3]), FRAME.iloc[[3, 1, 2, 3]])
    same(tree.reshape(2, 2).transpose(0, 1).reshape(4).clone().to("cpu"), FRAME.iloc[[0, 2, 1, 3]])
    same(pickle.loads(pickle.dumps(tree[1:])), FRAME[1:])
    torch.save(tree.exclude("bins"), file := io.BytesIO())
    same(torch.load(io.BytesIO(file.getvalue()), weights_only=True), FRAME.drop(columns="bins"))
    same(tdfunc.vmap(lambda row: row)(tree), FRAME)
    same(written(tmp_path / "s", FRAME[1:], FRAME[:1], FRAME[1:2]), FRAME.iloc[[1, 2, 3, 0, 1]])
    mutable = tree.thaw()
    mutable[:2] = tree[2:]
    same(mutable, FRAME.iloc[[2, 3, 2, 3]])
    same(tree, FRAME)
    assert (tree == tree.clone()).all() and not (tree == tree.flip(0)).all()


def test_comparing_with_an_array_goes_row_by_row():
    tree = freeze(FRAME)
    assert (tree["arrow"] == np.array([1, 2, 0, 4])).tolist() == [True, False, False, True]
    assert (tree["arrow"] < torch.full([4], 3.5)).tolist() == [True, False, True, False]
    assert (tree["category"] == np.array(["b", "b", "b", "z"])).tolist() == [True, False, False, False]
    assert (tree["numbered"] == torch.tensor([7, 7, 7, 1])).tolist() == [True, False, True, True]
    assert (np.datetime64("2024-06") < tree["seconds"]).tolist() == [False, False, False, True]


@pytest.mark.parametrize("number", [1, True, -(2**63), 2**70])
def test_a_list_of_integers_with_a_gap_stays_exact(number):
    assert freeze({"n": [number, None]}, [2])["n"].tolist() == [number, None]


def test_a_transform_can_compare_and_fill():
    def f(t):
        return torch.where((t["zone"] > "2000-01-01") & (t["category"] == "b"), t["arrow"].to_tensor(gap=9), 0)

    tree = freeze(FRAME)
    for run in (f, tdfunc.vmap(f), tdfunc.jit(f, compile=False)):
        assert run(tree).tolist() == run(tree.thaw()).tolist() == [1, 0, 0, 4]


@pytest.mark.parametrize(
    "compute",
    [
        lambda t: t * 2,
        lambda t: t + t,
        lambda t: t.sum(),
        lambda t: t.mean(0),
        lambda t: t.sum("feature", reduce=True),
        lambda t: t.cummax(0),
        lambda t: t.norm(),
        lambda t: t.thaw().add_(1),
        lambda t: t.thaw().zero_(),
        lambda t: t.at[0].add(1),
        lambda t: t.masked_fill(torch.tensor([True, False]), 0),
        lambda t: tdfunc.map(torch.neg, t),
        lambda t: tdfunc.vdot(t, t),
        tdfunc.ravel,
        tdfunc.jit(lambda t: t * 2, compile=False),
        tdfunc.vmap(lambda t: t * 2),
    ],
)
def test_nothing_computes_around_integers_with_gaps(compute):
    with pytest.raises(TypeError, match="at 'n'.*may have gaps"):
        compute(freeze(pa.table({"x": [1.0, 2.0], "n": [1, None]})))


def test_conversions_and_unary_functions_keep_the_gaps():
    tree = freeze(pa.table({"n": [2**60 + 1, None]}))
    assert (-tree)["n"].tolist() == [-(2**60) - 1, None] and tree.bool()["n"].tolist() == [True, None]
    assert tree.double()["n"].isnan().tolist() == [False, True]
    assert tree["n"].to_tensor(gap=-1).tolist() == [2**60 + 1, -1] and (tree["n"] > float(2**60)).tolist()[0]
    with pytest.raises(ValueError, match="has gaps"):
        tree["n"].to_tensor()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "parts",
    [
        [pa.array([1, 2], "int32"), pa.array([None, 3], "int32")],
        [pa.array([True]), pa.array([None, False])],
        [pa.array([0.5]), pa.array([None])],
        [pa.array([2**62 + 1]), pa.array([None])],
        [pa.array([1], pa.timestamp("s")), pa.array([None])],
        [pa.array([1], pa.timestamp("s")), pa.array([1, None], pa.timestamp("ns"))],
        [pa.array([-(2**63)]), pa.array([None, 1])],
        [pa.array(["a", "b"]).dictionary_encode(), pa.array(["c", None, "a"]).dictionary_encode()],
        [pa.array(["a"]), pa.array([None, "b"])],
        [pa.array([[1], [2, 3]]), pa.array([None, [4]])],
    ],
)
def test_the_parts_of_a_table_join_and_append(parts, order, tmp_path):
    tables = [pa.table({"c": part}) for part in parts[::order] * 2]
    expected = [value for table in tables for value in table["c"].to_pylist()]
    for tree in (written(tmp_path, *tables), tdfunc.cat([freeze(table) for table in tables])):
        assert [None if x != x else x for x in tree.to_arrow()["c"].to_pylist()] == expected


@pytest.mark.parametrize(
    "a, b",
    [
        (COLUMNS["zone"], COLUMNS["seconds"]),
        (COLUMNS["seconds"], COLUMNS["duration"]),
        (COLUMNS["Int64"], COLUMNS["UInt64"]),
        (COLUMNS["ordered"], COLUMNS["ordered"].reorder_categories(["large", "medium", "small"])),
        (COLUMNS["ordered"], ["tiny"]),
        (COLUMNS["Int8"], ["text"]),
        (np.array(["9999-01-01"], "M8[s]"), COLUMNS["nanoseconds"]),
    ],
)
def test_columns_that_no_one_type_holds_are_refused(a, b, tmp_path):
    frames = pd.DataFrame({"c": a}), pd.DataFrame({"c": b})
    for act in (lambda: tdfunc.cat([freeze(frame) for frame in frames]), lambda: written(tmp_path, *frames)):
        with pytest.raises(tdfunc.MismatchError, match="at 'c'"):
            act()
    same(tdfunc.load(tmp_path), frames[0])


def test_a_write_that_a_column_cannot_hold_changes_nothing():
    tree = tdfunc.TensorDict(FRAME[["ordered"]].assign(x=0.0)[["x", "ordered"]])
    with pytest.raises(tdfunc.MismatchError, match="at 'ordered'"):
        tree[0] = {"x": 1.0, "ordered": "tiny"}
    assert tree["x"].tolist() == [0] * 4
    tree[0] = {"x": 1.0, "ordered": "medium"}
    assert tree["ordered"].to_tensor(gap=-1).tolist() == [1, -1, 2, 0]


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([5, 0, 2]),
        pd.Index(["a", "b", "c"]),
        pd.Index([0.5, 1.0, 2.0]),
        pd.DatetimeIndex(["2024-01-01", "2024-01-05", "2024-01-06"], tz="UTC"),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    ],
)
def test_an_index_without_a_name_comes_back_and_is_no_feature(index, tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0]}, index)
    frame.to_parquet(tmp_path / "t.parquet")
    for tree in (freeze(frame), freeze(pa.table(frame)), tdfunc.load(tmp_path / "t.parquet")):
        assert_frame_equal((tree * 2).to_pandas(), frame * 2)
        assert tdfunc.ravel(tree)[0].shape == (3, 1)


def test_what_is_masked_becomes_a_gap():
    arrays = {kind: np.ma.array(np.array([1, 9]).astype(kind), mask=[0, 1]) for kind in (">f4", "u8", "U1", "M8[s]")}
    tree = freeze(arrays, [2])
    assert [tree[kind].tolist()[1] for kind in ("u8", "U1", "M8[s]")] == [None] * 3 and tree[">f4"][1].isnan()
    with pytest.raises(TypeError, match="no mask"):
        tdfunc.ragged([arrays["u8"]])
