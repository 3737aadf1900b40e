"""Copies of mapped tensors, which share no write with their source and are not read into memory."""

import shutil
import sys

import pytest
import torch

import tdfunc
from tdfunc.storage import regions

VIEWS = {
    "whole": lambda x: x,
    "rows": lambda x: x[3:],
    "strided": lambda x: x.T[1::2],
    "expanded": lambda x: x[None].expand(2, -1, -1),
}


def copied(leaf):
    return regions.region_of(leaf).copy_of(leaf)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("history", ["fresh", "written", "moved", "saved over", "no page map"])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_copy_has_the_values_and_shares_no_write(tmp_path, monkeypatch, mode, history, view):
    monkeypatch.setattr(regions, "SMALL_BYTES", 64)
    values = torch.arange(9000.0).view(9, 1000)
    tdfunc.save({"x": values}, tmp_path / "s")
    leaf = tdfunc.load(tmp_path / "s", mode)["x"]
    array = leaf.numpy()
    if history == "written":
        array[4, 1] = array[8, 999] = values[4, 1] = values[8, 999] = -1
    elif history == "moved":
        shutil.move(tmp_path / "s", tmp_path / "t")
    elif history == "saved over":
        tdfunc.save({"x": -values}, tmp_path / "s")
    elif history == "no page map":
        monkeypatch.setattr("tdfunc.storage.files.PLATFORM", "darwin")
        leaf[5] = values[5] = -1
    if history == "written" and sys.platform != "linux":
        leaf[0, 0] = 0  # elsewhere, only torch's own writes are noticed
    first = copied(VIEWS[view](leaf))
    second = copied(first) if regions.region_of(first) else first.clone()
    first += 1
    assert torch.equal(leaf, values)
    array[:] = 0
    assert torch.equal(first, VIEWS[view](values) + 1) and torch.equal(second, VIEWS[view](values))
    assert (regions.region_of(first) is None) == (view == "expanded")


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_copy_of_a_huge_sparse_leaf_takes_no_room(tmp_path, mode):
    tdfunc.allocate(tmp_path / "s", {"x": torch.ones(1024)}, [10_000_000], sparse=True)
    leaf = tdfunc.load(tmp_path / "s", mode)["x"]
    leaf[7_000_000] = 2
    copy = copied(leaf)
    leaf[7_000_000] = leaf[5] = 3
    assert isinstance(copy, tdfunc.MemoryMappedTensor) and copy[[5, 7_000_000], 0].tolist() == [0, 2]
