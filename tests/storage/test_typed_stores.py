"""Format version 3, and stores in whose codes, offsets or sizes a bit has flipped."""

import contextlib
import datetime
import json
import pathlib

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

import tdfunc
from tdfunc.storage import decode
from tdfunc.storage.descriptions import arrays_in


def version_3_frame():
    """What `version3/` holds: the first two rows were saved, and the last appended. Every release must open it."""
    when = pd.to_datetime(["2026-01-02 03:04:05", None, "1960-07-01 00:00:00"])
    columns = {
        "count": pd.array([-(2**63), None, 7], "Int64"),
        "flag": pd.array([True, False, None], "boolean"),
        "when": when.as_unit("ns").tz_localize("Europe/Paris"),
        "lasted": pd.to_timedelta([1, None, -3], "s").as_unit("ms"),
        "day": [datetime.date(2026, 1, 2), None, datetime.date(1, 1, 1)],
        "month": pd.PeriodIndex(["2026-01", None, "1999-12"], freq="M"),
        "size": pd.Categorical(["small", None, "large"], ["small", "medium", "large"], ordered=True),
        "bin": pd.cut([1, 2, 9], [0, 5, 10]),
        "text": pd.array(["é", None, ""], "string").to_numpy(object, na_value=None),
    }
    return pd.DataFrame(columns, index=[5, 0, 2])


def test_a_version_3_store_opens():
    folder = pathlib.Path(__file__).with_name("version3")
    assert_frame_equal(tdfunc.load(folder).to_pandas(), version_3_frame(), check_exact=True)
    assert tdfunc.verify_store(folder) == []


def test_typed_columns_go_to_a_store_and_back_without_becoming_python_values(tmp_path, monkeypatch):
    frame = version_3_frame().drop(columns=["bin", "size"])
    for family in ("coded.Table", "column.Times", "column.Integers"):
        monkeypatch.setattr(f"tdfunc.leaves.{family}._read", None)
    with tdfunc.writer(tmp_path) as out:
        out.append(frame)
        out.append(frame)
    tdfunc.save(tdfunc.load(tmp_path), tmp_path, rows=[3, 1, 5])
    assert_frame_equal(tdfunc.load(tmp_path).to_pandas(), frame)


LEAVES = {
    "rows": tdfunc.ragged([[1], [2, 3], [4]]),
    "text": tdfunc.column(["a", "bb", "c"]),
    "json": tdfunc.column([1, "b", 2.5]),
    "blocks": tdfunc.lazy_stack([{"x": torch.ones(n, n)} for n in (1, 2, 3)])["x"],
    "jagged": torch.nested.nested_tensor([torch.ones(n) for n in (1, 2, 3)], layout=torch.jagged),
    "categories": pd.Categorical(["a", "b", "a"]),
}
READS = [
    lambda tree, _: tree.to_padded_tensor(0).to_dict(),
    lambda tree, _: [row["x"] for row in tree[[2, 1, 0]]],
    lambda tree, _: tdfunc.cat([tree, tree.clone()]).numpy(),
    lambda tree, folder: (tdfunc.save(tree, folder), tdfunc.load(folder).numpy()),
]


def flips(folder, bits):
    """Flip each of these bits in turn, in the second number of each array of codes, offsets or sizes."""
    manifest = json.loads((folder / "manifest.json").read_bytes())
    for _, array in arrays_in(manifest["tree"]):
        if array["dtype"] == "int64" and array is not manifest["tree"]["entries"]["x"].get("values"):
            numbers = np.load(folder / manifest["generation"] / array["file"], "r+").reshape(-1)
            for bit in bits:
                numbers[1] ^= np.int64(1) << bit
                yield
                numbers[1] ^= np.int64(1) << bit


@pytest.mark.parametrize("name", LEAVES)
def test_a_small_store_with_a_flipped_bit_does_not_open(name, tmp_path):
    tdfunc.save(tdfunc.freeze({"x": LEAVES[name]}, [3]), tmp_path)
    for _ in flips(tmp_path, [0, 30, 63]):
        with pytest.raises(tdfunc.StoreError, match="is damaged"):
            tdfunc.load(tmp_path)


@pytest.mark.parametrize("name", LEAVES)
def test_a_large_store_refuses_impossible_numbers_as_it_reads_them(name, tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "_CHECKED_BYTES", 0)
    tdfunc.save(tdfunc.freeze({"x": LEAVES[name]}, [3]), folder := tmp_path / "store")
    for read in READS:
        sound = repr(read(tdfunc.load(folder), tmp_path / "copy"))
        for _ in flips(folder, [40, 63]):
            with contextlib.suppress(tdfunc.StoreError):  # a read that needs no codes gives the right rows
                assert repr(read(tdfunc.load(folder), tmp_path / "copy")) == sound
