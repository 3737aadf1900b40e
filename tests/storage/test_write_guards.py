"""Writes that could be lost or could destroy data: through views, second mappings and failed saves."""

import json
import pickle
import shutil
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from store_tools import in_child

import tdfunc
from tdfunc import MemoryMappedTensor, TensorDict
from tdfunc.storage import change
from tdfunc.testing import assert_close


class Cell(tdfunc.TensorClass):
    y: torch.Tensor


class FixedCell(tdfunc.TensorClass, frozen=True):
    y: torch.Tensor


def sample():
    entries = {"x": torch.arange(4.0), "n": {"r": Cell(torch.zeros(4), batch_size=[4])}, "meta": {"c": "same"}}
    return TensorDict(entries, [4])


def jagged():
    return torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)


@pytest.mark.parametrize("named", [True, False])
def test_a_write_from_a_second_mapping_reads_the_old_values(named, tmp_path):
    x = torch.arange(100_000.0)
    td = TensorDict(x=x, batch_size=x.shape).memmap(tmp_path if named else None)
    other = tdfunc.load(tmp_path) if named else pickle.loads(ForkingPickler.dumps(td))
    td[torch.arange(len(x)).flip(0)] = other
    assert torch.equal(td["x"], x.flip(0))
    td[1:].add_(other[:-1])
    assert torch.equal(td["x"][1:], x.flip(0)[1:] + x.flip(0)[:-1])


OUTSIDE = [TensorDict.memmap, TensorDict.share_memory_, lambda td: td.memmap().unlock_().lock_()]
VIEWS = [
    lambda td: td[1],
    lambda td: td[1:][::2],
    lambda td: td[:],
    lambda td: td.reshape(2, 2).permute(1, 0),
    lambda td: td.unbind()[0],
    lambda td: td.split(2)[1],
    lambda td: next(iter(td)),
    lambda td: td.detach(),
]


@pytest.mark.parametrize("place", OUTSIDE)
@pytest.mark.parametrize("take", VIEWS)
def test_a_view_of_a_mapped_or_shared_tree_refuses_key_changes(place, take):
    td = place(sample())
    view = take(td)
    for key in ("x", "new", ("n", "new"), ("n", "r", "y"), ("meta", "c")):
        with pytest.raises(RuntimeError, match="locked"):
            view[key] = view["x"] + 1
    assert_close(view, take(sample()))
    view.set_("x", torch.full_like(view["x"], 9))
    assert 9 in td["x"] and view.is_locked is True


@pytest.mark.parametrize("place", OUTSIDE)
def test_copies_and_views_of_other_trees_are_free(place):
    td = place(sample())
    free = [td[[1, 2]], td[td["x"] > 1], td.flip(0), td.clone(), td[1:].copy(), td + 1, sample().lock_()[1]]
    for tree in [*free, td.unlock_()[1]]:
        tree["new"] = tree["n", "r", "y"] = tree["x"] + 1
        assert not tree.is_locked


def test_augmented_assignment_passes_on_a_locked_tree(tmp_path):
    td = sample().memmap(tmp_path)
    td["x"] += 1
    td[1:]["x"] *= 2
    td["n", "r", "y"] += 1
    td["n", "r"].y += 1
    assert tdfunc.load(tmp_path)["x"].tolist() == [1, 4, 6, 8] and tdfunc.load(tmp_path)["n", "r", "y"].eq(2).all()
    with pytest.raises(RuntimeError, match="locked"):
        td["absent"] = None


def test_a_failed_save_keeps_the_files_of_a_missing_manifest(tmp_path, monkeypatch):
    tdfunc.save(sample(), tmp_path)
    (tmp_path / "manifest.json").rename(tmp_path / "manifest.bak")
    before = sorted(tmp_path.rglob("*"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(change, "write_array", lambda *args: 1 / 0)
        tdfunc.save(sample(), tmp_path)
    assert sorted(tmp_path.rglob("*")) == before
    tdfunc.save(sample(), tmp_path)
    assert len(list(tmp_path.glob("tdfunc-*"))) == 1


@pytest.mark.parametrize("key, file", [("b", "0.npy"), ("a", "2.npy"), ("c", "2.npy")])
def test_a_file_that_is_named_twice_is_refused(key, file, tmp_path):
    x = torch.arange(3)
    tdfunc.save({"a": x, "b": x + 1, "j": jagged(), "c": x + 2}, tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["tree"]["entries"][key]["file"] = file
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=f"manifest.json is damaged: it names {file} twice"):
        tdfunc.load(tmp_path)


@pytest.mark.parametrize("nest", [lambda record: record, lambda record: TensorDict(n=record)])
def test_a_store_for_frozen_records_is_writable(nest, tmp_path):
    row = nest(FixedCell(torch.ones(2)))
    tdfunc.allocate(tmp_path, row, [3])[0] = row
    tdfunc.load(tmp_path, "r+")[1] = row
    TensorDict.load_memmap(tmp_path)[2] = row
    assert_close(tdfunc.load(tmp_path), tdfunc.stack([row] * 3) if type(row) is FixedCell else row.expand(3).freeze())
    blank = row.expand(3).memmap_like()
    blank[1] = row
    assert blank.sum(reduce=True) == 2


def test_numpy_scalars_are_stored_as_python_values(tmp_path):
    meta = tdfunc.NonTensorData([np.int8(1), np.bool_(True), np.float32(0.5), np.bytes_(b"x")])
    tdfunc.save(tdfunc.freeze({"w": list(np.array(["a", "b"])), "meta": meta}, [2]), tmp_path)
    tree = tdfunc.load(tmp_path)
    assert repr((tree["w"].tolist(), tree["meta"])) == repr((["a", "b"], [1, True, 0.5, b"x"]))


@pytest.mark.skipif(sys.platform == "win32", reason="has no modes")
@pytest.mark.parametrize("name", ["store", "m.safetensors", "raw"])
def test_new_files_follow_the_umask_and_replacements_keep_the_mode(name, tmp_path):
    def saved():
        if name == "raw":
            MemoryMappedTensor.ones(2, filename=tmp_path / name, existsok=True)
        else:
            (tdfunc.export if "." in name else tdfunc.save)({"x": torch.ones(2)}, tmp_path / name)
        return [path for path in tmp_path.rglob("*") if path.is_file()]

    (tmp_path / "usual").touch()
    assert len({path.stat().st_mode for path in saved()}) == 1
    for path in saved():
        path.chmod(0o640)
    assert {path.stat().st_mode & 0o777 for path in saved()} == {0o640}


def test_refusals_give_their_own_reason():
    with pytest.raises(RuntimeError, match="TensorDictParams cannot be mapped in place.*Use memmap"):
        tdfunc.nn.TensorDictParams({"w": torch.ones(2)}).memmap_()
    td = TensorDict(x=torch.zeros(2), j=jagged(), batch_size=[2]).memmap()
    with pytest.raises(RuntimeError, match="at 'j'.*jagged tensor is replaced.*Exclude it"):
        td[0] = {"x": 1.0, "j": torch.zeros(2)}
    assert not td["x"].any() and td["j"].values().all()


def test_filled_tensors():
    like = torch.ones(2, 3, dtype=torch.int8)
    for made, expected in [
        (MemoryMappedTensor.ones(2, 3), like.float()),
        (MemoryMappedTensor.ones((2, 3), dtype=torch.int8), like),
        (MemoryMappedTensor.full((2, 3), fill_value=7), like.long() * 7),
        (MemoryMappedTensor.ones(shape=[2, 3]), like.float()),
        (MemoryMappedTensor.empty(shape=like.shape, dtype=torch.int8), like * 0),
        (MemoryMappedTensor.zeros_like(like), like * 0),
        (MemoryMappedTensor.empty_like(like), like * 0),
    ]:
        assert isinstance(made, MemoryMappedTensor) and made.dtype == expected.dtype and made.equal(expected)


@pytest.mark.parametrize("act", [lambda path: tdfunc.save({"x": torch.ones(2)}, path), shutil.rmtree])
def test_a_leaf_refuses_writes_once_another_process_has_taken_its_file(act, tmp_path):
    buffer = tdfunc.allocate(tmp_path / "s", {"x": 0.0}, 2)
    buffer["x"].add_(1)
    assert in_child(act, tmp_path / "s") == 0
    with pytest.raises(RuntimeError, match="would be lost"):
        buffer["x"][0].add_(1)
    assert buffer["x"].tolist() == [1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, only torch's own writes are noticed")
def test_a_private_change_through_numpy_reaches_a_worker(tmp_path):
    tdfunc.save({"x": torch.zeros(2)}, tmp_path)
    leaf = tdfunc.load(tmp_path)["x"]
    leaf.numpy()[0] = 1
    assert ForkingPickler.loads(ForkingPickler.dumps(leaf)).tolist() == [1, 0]
