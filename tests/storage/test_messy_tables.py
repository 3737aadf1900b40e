"""Frames, datasets and batches as they really come. No value changes on its way in, or the call says so."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import tdfunc
from tdfunc import freeze

DAY, NOON = datetime.date(2026, 1, 2), datetime.datetime(2026, 1, 2, 12)


def written(path, *batches):
    with tdfunc.writer(path, exists="open") as out:
        for batch in batches:
            out.append(batch)
    return tdfunc.load(path)


@pytest.mark.parametrize(
    "cells",
    [
        [[DAY], [NOON]],
        [["a"], [b"b"]],
        [[NOON], [NOON.replace(tzinfo=datetime.UTC)]],
        [[pd.Timestamp(1)], [pd.Timestamp(2)]],
        [{"x": 1}, {"y": 2}],
        [{"t": DAY}, {"t": NOON}],
    ],
)
def test_the_objects_in_a_frame_are_not_made_alike(cells):
    tree = freeze(pd.DataFrame({"a": pd.Series(cells, dtype=object)}))
    assert [row["a"].to_dict() if hasattr(row["a"], "to_dict") else row["a"] for row in tree] == cells


def test_the_lists_that_pandas_reads_from_parquet_can_be_stored(tmp_path):
    cells = {"words": [["a"], ["b", "c"]], "ids": [[1], None], "spans": [[{"at": [1]}], []]}
    tdfunc.save(freeze(pa.table(cells).to_pandas()), tmp_path)
    assert tdfunc.load(tmp_path).to_arrow().to_pydict() == cells


def test_arrays_of_integers_beside_arrays_of_floats_are_not_rounded():
    tree = freeze(pd.DataFrame({"a": [np.array([2**53 + 1]), np.array([0.5, 1])]}))
    assert tree["a"].tolist() == [[2**53 + 1], [0.5, 1]]


def test_a_parquet_file_of_pandas_opens_as_its_frame_does(tmp_path):
    frame = pd.DataFrame({"month": pd.period_range("2026", periods=2, freq="M")}, pd.RangeIndex(5, 9, 2, name="id"))
    frame.to_parquet(tmp_path / "t.parquet")
    tree = tdfunc.load(tmp_path / "t.parquet")
    assert tree["id"].tolist() == [5, 7] and tree["month"].tolist() == list(frame["month"])


def test_an_index_is_dropped_only_if_it_repeats_its_column():
    frame = pd.DataFrame({"a": [3, 1]}).set_index("a", drop=False)
    assert freeze(frame)["a"].tolist() == [3, 1]
    with pytest.raises(tdfunc.KeyMismatchError, match="two columns are named 'a'"):
        freeze(frame + 1)


def test_a_dataset_gives_the_columns_that_it_shows_and_never_skips_its_transform():
    data = pytest.importorskip("datasets").Dataset.from_dict({"a": [1, 2], "b": [3, 4]})
    assert list(freeze(data.with_format("torch", columns=["b"])).keys()) == ["b"]
    scaled = data.with_transform(lambda batch: {"a": [10 * a for a in batch["a"]]})
    for source in (scaled, {"a": scaled["a"]}):
        with pytest.raises(ValueError, match="has a transform"):
            freeze(source)


def test_ragged_rows_keep_large_integers_or_raise():
    big = 2**63 + 1
    for rows in ([[big], [1]], [np.array([big], np.uint64), np.array([1])]):
        assert [row.item() for row in tdfunc.ragged(rows)] == [big, 1]
    for rows, dtype in [([[big], [-1]], None), ([[big]], torch.int64), ([[1e6]], torch.float16)]:
        with pytest.raises(ValueError, match="values"):
            tdfunc.ragged(rows, dtype)


@pytest.mark.parametrize("order", [1, -1])
def test_a_writer_does_not_turn_a_gap_into_an_empty_row(order, tmp_path):
    parts = [[[1], []], [None, [3]]][::order]
    tree = written(tmp_path, *[pa.table({"a": part}) for part in parts])
    assert tree.to_arrow()["a"].to_pylist() == parts[0] + parts[1]


def test_each_list_or_tuple_in_a_batch_has_an_item_for_each_row(tmp_path):
    assert written(tmp_path / "a", {"n": (1, 2), "s": ("a", "b")})["s"].tolist() == ["a", "b"]
    with pytest.raises(RuntimeError, match="at 's'"):
        written(tmp_path / "b", {"n": [1, 2], "s": ["a", "b", "c"]})


def test_a_store_that_began_with_empty_lists_takes_any_rows(tmp_path):
    assert list(written(tmp_path, {"n": [], "s": []}).keys()) == ["n", "s"]
    tree = written(tmp_path, {"n": [1], "s": ["a"]})
    assert (tree["n"].dtype, tree["s"].tolist(), tdfunc.verify_store(tmp_path)) == (torch.int64, ["a"], [])


def test_an_update_refuses_a_list_with_another_number_of_rows(tmp_path):
    tdfunc.save(freeze({"x": [1, 2]}, [2]), tmp_path)
    with pytest.raises(tdfunc.MismatchError, match="at 'label': a list of 3"):
        tdfunc.update_store(tmp_path, {"label": ["a", "b", "c"]})


def test_removing_a_nested_key_never_takes_other_leaves(tmp_path):
    tdfunc.save({"obs": 1, "next": {"obs": 2, "reward": 3}}, tmp_path)
    with pytest.raises(ValueError, match="one nested key or several"):
        tdfunc.update_store(tmp_path, remove=("next", "obs"))
    tdfunc.update_store(tmp_path, remove=("next", "reward"))
    assert tdfunc.load(tmp_path).to_dict() == {"obs": 1, "next": {"obs": 2}}


def test_padding_leaves_a_list_that_all_rows_share():
    tree = freeze({"ids": tdfunc.ragged([[1], [2, 3]]), "groups": [[1], [2, 3], [4]]}, [2])
    padded = tree.to_padded_tensor(mask_key="real")
    assert padded["groups"] == [[1], [2, 3], [4]] and list(padded["real"].keys()) == ["ids"]


def test_an_array_of_times_does_not_become_integers(tmp_path):
    assert written(tmp_path, {"t": np.array([NOON, "NaT"], "M8[ns]")})["t"].tolist() == [NOON, None]
    assert tdfunc.column(np.array([1], "M8[ns]"))[0] == pd.Timestamp(1)


@pytest.mark.parametrize("rows", [slice(None, None, 2), slice(None, None, -1)])
def test_a_range_that_skips_or_reverses_rows_is_kept(tmp_path, rows):
    frame = pd.DataFrame({"a": [5, 6, 7, 8]}).iloc[rows]
    frame.to_parquet(tmp_path / "t.parquet")
    for tree in (freeze(frame), tdfunc.load(tmp_path / "t.parquet")):
        assert tree.to_pandas()["a"].to_dict() == frame["a"].to_dict()


@pytest.mark.parametrize("cells", [[None, [1, 2], []], [[1, 2], None, [], None, [3]]])
def test_parts_that_have_no_list_join_those_that_have(tmp_path, cells):
    parts = [pa.table({"ids": [cell]}) for cell in cells]
    for tree in (
        tdfunc.cat([freeze(part) for part in parts if part["ids"][0].as_py() != []]),
        written(tmp_path, *parts),
    ):
        assert [cell for cell in tree.to_arrow()["ids"].to_pylist() if cell != []] == [c for c in cells if c != []]
    assert tree["ids"].lengths().tolist() == [len(cell or []) for cell in cells]


def test_an_exported_column_of_floats_keeps_none_apart_from_nan(tmp_path):
    cells = {"flat": [1.5, None, np.nan], "lists": [[None, 2.5], [], None]}
    child = {key: tdfunc.column(values) for key, values in cells.items()}
    tdfunc.export(freeze({**child, "child": child}, [3]), path := tmp_path / "t.parquet")
    assert pq.read_schema(path).field("flat").type == pa.float64()
    assert repr(tdfunc.load(path).to_dict()) == repr({**cells, "child": cells})
