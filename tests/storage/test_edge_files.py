"""Writers that lose their folder, and files and values at the edge of what a format holds."""

import datetime
import shutil
import sys

import pytest
import torch

import tdfunc
from tdfunc import freeze
from tdfunc.testing import assert_close


@pytest.mark.skipif(sys.platform == "win32", reason="deletes no file that is open")
@pytest.mark.parametrize("step", [lambda out: out.append({"n": [0]}), lambda out: out.commit()])
def test_a_writer_whose_store_was_deleted_leaves_its_successor_alone(step, tmp_path):
    with pytest.raises(FileNotFoundError), tdfunc.writer(path := tmp_path / "store") as old:
        old.append({"n": [0]})
        shutil.rmtree(path)
        new = tdfunc.writer(path)
        new.append({"n": [1]})
        new.commit()
        new.append({"n": [2]})
        step(old)
    new.close()
    assert tdfunc.load(path)["n"].tolist() == [1, 2] and tdfunc.verify_store(path) == []


def test_parquet_gives_back_all_that_it_accepts(tmp_path):
    tdfunc.export(tree := freeze({"__index_level_0__": [1, 2]}, [2]), path := tmp_path / "t.parquet")
    with pytest.raises(TypeError, match="at 'x'.*size 0"):
        tdfunc.export(freeze({"x": torch.ones(2, 0)}, [2]), path)
    assert_close(tdfunc.load(path), tree)


@pytest.mark.parametrize("values", [["a", b"b"], [[datetime.date(2026, 1, 1)], [datetime.datetime(2026, 1, 1, 5)]]])
def test_values_that_arrow_would_change_are_refused_or_go_as_json(values, tmp_path):
    tree = freeze({"a": tdfunc.column(values)}, [2])
    with pytest.raises(TypeError, match="at 'a'.*no one type"):
        tree.to_arrow()
    tdfunc.export(tree, tmp_path / "t.parquet")
    assert tdfunc.load(tmp_path / "t.parquet")["a"].tolist() == values


def test_a_safetensors_file_that_another_tool_resized_opens_flat(tmp_path):
    library = pytest.importorskip("safetensors.torch")
    tdfunc.export(freeze({"a": torch.ones(2)}, [2]), path := tmp_path / "m.safetensors")
    library.save_file({"a": torch.ones(3)}, tmp_path / "n.safetensors", library.safe_open(path, "pt").metadata())
    assert_close(tdfunc.load(tmp_path / "n.safetensors"), freeze({"a": torch.ones(3)}))
