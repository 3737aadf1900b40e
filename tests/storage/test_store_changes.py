"""Updating and verifying stores, finding them again, and what format version 2 keeps."""

import codecs
import contextlib
import datetime
import decimal
import json
import os
import pathlib
import resource
import shutil
import sys
import tracemalloc
import zoneinfo

import pytest
import torch
from store_tools import FORK, documents, files, in_child, killed_at
from test_store_round_trip import Inner, reloaded, version_1_tree

import tdfunc
from tdfunc import MemoryMappedTensor, NonTensorData, TensorDict, freeze
from tdfunc.core.packed import is_packed
from tdfunc.testing import assert_close

NEW = {"score": torch.rand(3), "meta": {"title": ["a", None, "c"], "n": NonTensorData(4)}}


def updated():
    return documents(range(3)).exclude("ids").update(NEW)


def test_an_update_keeps_the_other_files_and_deletes_those_it_drops(tmp_path):
    tdfunc.save(documents(range(3)), tmp_path)
    before = tdfunc.load(tmp_path)
    tdfunc.update_store(tmp_path, NEW, remove="ids")
    assert_close(tdfunc.load(tmp_path), updated())
    assert_close(before, documents(range(3)))
    assert tdfunc.load(tmp_path)["n"].filename == before["n"].filename and len(list(tmp_path.rglob("*.npy"))) == 5
    tdfunc.update_store(tmp_path, {"meta": (torch.ones(3), {"x": before["n"]})}, remove=["n", ("meta", "split")])
    assert tdfunc.load(tmp_path)["meta"][1]["x"].tolist() == [0, 1, 2] and tdfunc.verify_store(tmp_path) == []


@pytest.mark.parametrize(
    "entries, remove, message",
    [
        ({"ok": torch.ones(3), "bad": torch.ones(4)}, ["n"], "'bad'"),
        ({"ok": torch.ones(3), "bad": [{1}] * 3}, [], "'bad'"),
        ({("n", "below"): torch.ones(3)}, [], "'n' is a leaf"),
        ({("record", "z"): torch.ones(3)}, [], "Inner, which has no field"),
        ({}, ["n", ("meta", "absent")], "'absent'"),
    ],
)
def test_a_refused_update_changes_nothing(entries, remove, message, tmp_path):
    tdfunc.save(documents(range(3)).set("record", Inner(torch.ones(3), batch_size=[3])), tmp_path)
    before = files(tmp_path)
    with pytest.raises((KeyError, TypeError, RuntimeError), match=message):
        tdfunc.update_store(tmp_path, entries, remove)
    assert files(tmp_path) == before
    with pytest.raises(FileNotFoundError, match="no tdfunc store"):
        tdfunc.update_store(tmp_path / "absent", entries)


def test_a_kill_or_a_full_disk_during_an_update_leaves_the_old_or_the_new_tree(tmp_path, monkeypatch):
    def cramped():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        with pytest.raises(OSError):
            tdfunc.update_store(tmp_path, {"n": torch.ones(3, 10_000)})

    monkeypatch.setattr(os, "fsync", os.fstat)
    seen = []
    while True:
        tdfunc.save(documents(range(3)), tmp_path)
        assert len(files(tmp_path)) == 9
        if not killed_at(len(seen), lambda: tdfunc.update_store(tmp_path, NEW, ["ids"])):
            break
        seen.append("score" in (tree := tdfunc.load(tmp_path)))
        assert_close(tree, updated() if seen[-1] else documents(range(3)))
    assert seen == sorted(seen) and seen.count(False) > 20 and seen.count(True) > 5
    before = files(tmp_path)
    assert in_child(cramped) == 0 and files(tmp_path) == before


def test_a_changed_byte_in_any_file_is_found_and_its_key_named(tmp_path):
    with tdfunc.writer(tmp_path) as out:
        out.append(documents(range(3)))
        out.append(documents(range(3, 6)))
    for number, key in enumerate(["n"] + ["ids"] * 3 + ["title"] * 3):
        (file,) = tmp_path.rglob(f"{number}.npy")
        sound = file.read_bytes()
        for spoiled in (sound[:129] + bytes([sound[129] ^ 1]) + sound[130:], sound[:-1]):
            file.write_bytes(spoiled)
            with pytest.raises(tdfunc.StoreError, match=f"'{key}'.*{number}.npy is damaged"):
                tdfunc.verify_store(tmp_path)
        file.write_bytes(sound)
    manifest = tmp_path / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b"train", b"trail"))
    with pytest.raises(tdfunc.StoreError, match="constants differ"):
        tdfunc.verify_store(tmp_path)


def test_leaves_that_were_written_have_no_checksum(tmp_path):
    tdfunc.save(documents(range(3)), tmp_path)
    tdfunc.load(tmp_path, "r+")["n"].add_(1)
    tdfunc.update_store(tmp_path, {"later": torch.ones(3)})
    assert tdfunc.verify_store(tmp_path) == ["n"]


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, nothing tells that a mapping was never touched")
def test_leaves_that_were_only_opened_keep_their_checksums(tmp_path):
    tdfunc.save({"x": torch.ones(2), "y": torch.ones(2)}, tmp_path)
    tree = tdfunc.load_memmap(tmp_path)
    assert tdfunc.verify_store(tmp_path) == []
    tree["x"].numpy()[0] = 5
    assert tdfunc.verify_store(tmp_path) == ["x"]
    del tree
    assert tdfunc.verify_store(tmp_path) == ["x"]
    flip_last_bit(next(tmp_path.rglob("1.npy")))
    with pytest.raises(tdfunc.StoreError, match="at 'y'"):
        tdfunc.verify_store(tmp_path)
    tdfunc.save({"z": torch.ones(1)}, tmp_path)
    assert len(list(tmp_path.glob("*/*"))) == 1


def test_a_forked_child_that_writes_late_is_not_taken_for_damage(tmp_path):
    tdfunc.save({"x": torch.ones(2)}, tmp_path)
    trees, closed = [tdfunc.load_memmap(tmp_path)], FORK.Event()
    (child := FORK.Process(target=lambda: closed.wait() and trees[0].add_(1))).start()
    trees.clear()
    closed.set()
    child.join()
    assert tdfunc.verify_store(tmp_path) == ["x"]


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_write_beside_a_writer_that_copies_a_linked_file_raises(tmp_path, is_committed):
    tdfunc.save(tdfunc.freeze({"a": torch.zeros(4)}, [4]), path := tmp_path / "s")
    shutil.copytree(path, tmp_path / "backup", copy_function=os.link)
    early = tdfunc.load(path, "r+")
    leaf = early["a"]
    with contextlib.suppress(ZeroDivisionError), tdfunc.writer(path, "open") as out:
        out.append({"a": torch.zeros(1)})
        for target in (early, leaf, tdfunc.load(path, "r+")):
            with pytest.raises(RuntimeError, match="would be lost"):
                target.add_(1)
        1 / is_committed
    tdfunc.load(path, "r+").add_(1)
    assert tdfunc.load(path)["a"].tolist() == [1] * (4 + is_committed)


@pytest.mark.parametrize(
    "like", [{"x": torch.ones(2)}, {"x": torch.ones(2, 1), "unit": "m"}, {"x": torch.ones(2), "unit": "s"}]
)
def test_memmap_like_drops_nothing(tmp_path, like):
    stored = {"x": torch.ones(2), "unit": "m"}
    tdfunc.save(tdfunc.freeze(stored, [2]), tmp_path)
    with pytest.raises(tdfunc.MismatchError, match="would be lost"):
        tdfunc.TensorDict(like, [2]).memmap_like(tmp_path)
    tdfunc.TensorDict(stored | {"new": torch.ones(2)}, [2]).memmap_like(tmp_path)
    assert_close(tdfunc.load(tmp_path), tdfunc.freeze(stored | {"new": torch.zeros(2)}, [2]))


def moved_and_saved_over(folder):
    tdfunc.save({"x": torch.ones(1)}, folder.rename(folder.with_name("moved")))


def moved_to_another_disk(folder):
    shutil.copytree(folder, folder.with_name("moved"))
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    "event",
    [
        lambda folder: tdfunc.save(tdfunc.load(folder), folder),
        lambda folder: tdfunc.update_store(folder, {"y": torch.ones(2)}),
        moved_and_saved_over,
        moved_to_another_disk,
    ],
)
def test_a_write_that_would_be_lost_raises_and_changes_nothing(event, tmp_path):
    buffer = tdfunc.allocate(tmp_path / "s", {"x": 0.0, "y": 0.0}, 2)
    event(tmp_path / "s")
    for write in (lambda: buffer.add_(1), lambda: buffer.__setitem__(0, {"x": 1.0, "y": 1.0})):
        with pytest.raises(RuntimeError, match="would be lost"):
            write()
    assert not buffer["x"].any()


def test_a_write_lands_in_a_store_that_has_grown_or_been_renamed(tmp_path):
    buffer = tdfunc.allocate(tmp_path / "a", {"x": 0.0}, 2)
    with tdfunc.writer(tmp_path / "a", "open") as out:
        out.append({"x": [5.0]})
    buffer.add_(1)
    (tmp_path / "a").rename(tmp_path / "b")
    tdfunc.save({"x": torch.ones(1)}, tmp_path / "a")
    buffer.add_(1)
    assert tdfunc.load(tmp_path / "b")["x"].tolist() == [2, 2, 5]


def test_ranks_and_restarts_find_the_same_buffer(tmp_path):
    def rank(i):
        tdfunc.allocate(tmp_path / "a", {"x": 0.0}, 4, exists="open")[i] = {"x": 7.0}
        TensorDict(x=torch.zeros(4), batch_size=4).memmap_like(tmp_path / "b")[i] = {"x": 7.0}
        MemoryMappedTensor.empty(4, filename=tmp_path / "c", existsok=True)[i] = 7

    ranks = [FORK.Process(target=rank, args=(i,)) for i in range(3)]
    for step in (FORK.Process.start, FORK.Process.join):
        list(map(step, ranks))
    raw = MemoryMappedTensor.empty_like(torch.zeros(4), filename=tmp_path / "c", existsok=True)
    assert [tdfunc.load(tmp_path / name)["x"].tolist() for name in "ab"] + [raw.tolist()] == [[7, 7, 7, 0]] * 3
    wider = TensorDict(x=torch.ones(4), y=torch.ones(4), batch_size=4).memmap_like(tmp_path / "b")
    assert wider["x"].sum() == 21 and not wider["y"].any()
    assert not MemoryMappedTensor.zeros_like(raw, filename=tmp_path / "c", existsok=True).any()
    with pytest.raises(RuntimeError, match="replaced"):
        TensorDict(raw=raw).add_(1)


def test_allocate_refuses_a_store_with_another_layout(tmp_path):
    tdfunc.allocate(tmp_path, {"n": {"x": 0.0}}, 2, exists="error")[0] = {"n": {"x": 1.0}}
    with pytest.raises(FileExistsError, match="exists="):
        tdfunc.allocate(tmp_path, {"n": {"x": 0.0}}, 2)
    with pytest.raises(ValueError, match=r"at \('n', 'x'\).*float32\[2\], and int64\[2\]"):
        tdfunc.allocate(tmp_path, {"n": {"x": 0}}, 2, exists="open")
    assert tdfunc.load(tmp_path)["n", "x"].sum() == 1
    assert not tdfunc.allocate(tmp_path, {"n": {"x": 0}}, 2, exists="replace")["n", "x"].any()


def test_a_store_made_of_links_opens_on_request(tmp_path):
    tdfunc.save(documents(range(3)), tmp_path / "real")
    shutil.copytree(tmp_path / "real", tmp_path / "snapshot", copy_function=os.symlink)
    with pytest.raises(tdfunc.StoreError, match="follow_links=True"):
        tdfunc.load(tmp_path / "snapshot")
    with pytest.raises(ValueError, match="for reading"):
        tdfunc.load(tmp_path / "snapshot", "r+", follow_links=True)
    assert_close(tdfunc.load(tmp_path / "snapshot", follow_links=True), documents(range(3)))
    assert tdfunc.verify_store(tmp_path / "snapshot", follow_links=True) == []


WRITERS = {
    "save": lambda path: tdfunc.save(documents([0]), path),
    "writer": lambda path: tdfunc.writer(path).close(),
    "allocate": lambda path: tdfunc.allocate(path, {"x": 0}, 1),
    "memmap": lambda path: TensorDict(x=[1]).memmap(path),
    "export": lambda path: tdfunc.export({"x": 1}, f"{path}.npz"),
    "tensor": lambda path: MemoryMappedTensor.zeros(1, filename=path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_tilde_is_expanded_and_a_url_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for url in ("memory://bucket/run", pathlib.Path("memory://bucket/run")):
        with pytest.raises(ValueError, match="URL"):
            WRITERS[name](url)
    WRITERS[name]("~/run")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_a_manifest_that_an_editor_saved_opens_and_verifies(tmp_path):
    tdfunc.save(documents(range(3)), tmp_path)
    manifest = tmp_path / "manifest.json"
    text = json.dumps(json.loads(manifest.read_bytes()), indent=2).replace("\n", "\r\n")
    manifest.write_bytes(codecs.BOM_UTF8 + text.encode())
    assert_close(tdfunc.load(tmp_path), documents(range(3)))
    assert tdfunc.verify_store(tmp_path) == []


def test_a_large_constant_takes_no_more_memory_than_parsing_it(tmp_path):
    tdfunc.save({"lists": NonTensorData([[]] * 50_000)}, tmp_path)
    peaks = []
    for read in (lambda: json.loads((tmp_path / "manifest.json").read_bytes()), lambda: tdfunc.load(tmp_path)):
        tracemalloc.start()
        read()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_python_numbers_come_back_exactly():
    numbers = {"time": 1766738202.5, "lr": 0.1, "seed": 2**64 + 1, "huge": 7**9000, "losses": [0.1, 0.2], "half": 0.5}
    tree = reloaded({"run": numbers})["run"]
    assert {key: leaf.tolist() if torch.is_tensor(leaf) else leaf for key, leaf in tree.items()} == numbers


def test_times_and_decimals_come_back():
    moment = datetime.datetime(2026, 10, 25, 2, 30, 0, 7, zoneinfo.ZoneInfo("Europe/Paris"), fold=1)
    values = [moment, moment.replace(tzinfo=None, fold=0), moment.date(), datetime.time(1, 2), decimal.Decimal("1.10")]
    values += [datetime.timedelta(-1, 5, 6)]
    assert repr(reloaded({"v": tdfunc.column(values)})["v"].tolist()) == repr(values)


class Run(tdfunc.TensorClass, frozen=True):
    params: tdfunc.FrozenTensorDict
    state: tdfunc.FrozenTensorDict


@pytest.mark.parametrize("name", ["store", "run.safetensors"])
@pytest.mark.parametrize("hold", [dict, Run])
def test_a_packed_run_resumes_bit_for_bit(name, hold, tmp_path):
    def train(params, state):
        for _ in range(5):
            params, state = opt.step(params, (params * 3).sin(), state)
        return params, state

    opt = tdfunc.optim.adamw(0.1)
    params = tdfunc.pack(freeze({"layers": tuple({"w": torch.randn(n, 3)} for n in (5, 7, 11))}))
    params, state = train(params, opt.init(params))
    write = tdfunc.export if "." in name else tdfunc.save
    write(hold(params=params, state=state), tmp_path / name)
    run = tdfunc.load(tmp_path / name)
    assert is_packed(run["params"]) and type(run["params"]["layers"]) is tuple
    assert_close(train(run["params"], run["state"]), train(params, state), rtol=0, atol=0)


def test_a_packed_tree_opens_unpacked_for_writing(tmp_path):
    tdfunc.save(tdfunc.pack(freeze({"a": torch.zeros(2), "b": [{"c": torch.zeros(3)}]})), tmp_path)
    tdfunc.load(tmp_path, "r+")["b"][0]["c"].add_(1)
    assert tdfunc.load(tmp_path)["b"][0]["c"].sum() == 3


def version_2_tree():
    """What `version2/` holds: saved, appended to and updated. Every release must open that folder as it is."""
    more = {
        "rows": tdfunc.ragged([[1, 2], [], [3]], torch.int16),
        "layers": (torch.ones(3), [{"w": torch.zeros(3, 2)}]),
        "when": [datetime.date(2026, 1, day) for day in (1, 2, 3)],
    }
    tree = version_1_tree().update(more)
    return tdfunc.cat([tree, tree[:1]]).set("packed", tdfunc.pack(freeze({"a": torch.arange(4.0)}, [4])))


def test_a_version_2_store_opens():
    folder = pathlib.Path(__file__).with_name("version2")
    assert_close(list(tree := tdfunc.load(folder)), list(version_2_tree()), rtol=0, atol=0)
    assert is_packed(tree["packed"]) and tdfunc.verify_store(folder) == []


def test_tensordicts_names_for_files(tmp_path):
    td = TensorDict(batch_size=[3]).save(tmp_path)
    other = TensorDict.load(tmp_path)
    td.make_memmap(("n", "x"), [3, 2], dtype=torch.int32)[1] = 4
    td["n"].make_memmap_from_tensor("y", torch.arange(3))
    assert td.is_locked and td.is_memmap() and td["n"].saved_path == tmp_path and other.is_empty()
    assert_close(other.memmap_refresh_(), td)
    other.add_(1)
    assert TensorDict(old=1).load_(tmp_path)["n", "x"].sum() == tdfunc.load_memmap(tmp_path)["n", "x"].sum() == 14
    assert tdfunc.memmap(TensorDict(batch_size=[2])).make_memmap("x", [2]).filename is None
    assert TensorDict(x=1).memmap().saved_path is None
    for make, message in [
        (lambda: td.make_memmap(("n", "x"), [3]), "exists"),
        (lambda: td.make_memmap("z", [4]), "batch dimension"),
        (lambda: td.clone().make_memmap("z", [3]), "not mapped"),
        (lambda: TensorDict.load(tmp_path, mode="r").make_memmap("z", [3]), "not mapped"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            make()
