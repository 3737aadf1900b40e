"""Stores that grow: what they hold, what they refuse, and what they survive."""

import json
import os
import pathlib
import pickle
import resource
import shutil
import sys
import tempfile
import threading
import tracemalloc
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from store_tools import FORK, documents, files, in_child, killed_at, on_call, whole_rows
from test_store_round_trip import KINDS, version_1_tree

import tdfunc
from tdfunc import freeze, ragged
from tdfunc.storage import arrays
from tdfunc.storage.writer import _finish_writers
from tdfunc.testing import assert_close, trees


def written(path, batches, exists="error"):
    with tdfunc.writer(path, exists) as out:
        for batch in batches:
            out.append(batch)
    return tdfunc.load(path)


def assert_same_rows(tree, batches):
    assert_close(list(tree), [row for batch in batches for row in batch], rtol=0, atol=0)


@settings(max_examples=settings().max_examples // 2)
@given(tree=trees(kinds=KINDS, min_batch_dims=1, min_side=1, names=True), data=st.data())
def test_a_store_holds_its_batches_in_turn(tree, data):
    batches = [
        tree[rows] for rows in data.draw(st.lists(st.lists(st.integers(0, len(tree) - 1), max_size=3), max_size=3))
    ]
    with tempfile.TemporaryDirectory() as folder:
        tdfunc.save(tree, folder)
        assert_close(written(folder, batches, "open"), tdfunc.cat([tree, *batches]))
        assert tdfunc.verify_store(folder) == []
        assert_close(written(folder, [*batches, tree], "replace"), tdfunc.cat([*batches, tree]))


@given(tree=trees(kinds=KINDS, min_batch_dims=1, min_side=1, names=True), data=st.data())
def test_saving_rows_is_saving_the_indexed_tree(tree, data):
    n = len(tree)
    rows = st.lists(st.integers(-n, n - 1), max_size=5) | st.lists(st.booleans(), min_size=n, max_size=n)
    rows = data.draw(rows | st.slices(n).filter(lambda cut: (cut.step or 1) > 0))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "PIECE_BYTES", data.draw(st.sampled_from([8, 50, 1 << 20])))
        tdfunc.save(tree, folder, rows=rows)
        assert_close(tdfunc.load(folder), tree[rows])


@pytest.mark.parametrize("rows", [[3], [-4], [True], torch.tensor([[0]]), 1, [0.5]])
def test_rows_that_the_tree_lacks_are_refused(rows, tmp_path):
    with pytest.raises(IndexError):
        tdfunc.save(documents(range(3)), tmp_path / "s", rows=rows)
    assert not list(tmp_path.iterdir())


def test_a_version_1_store_is_shuffled_appended_to_and_updated(tmp_path):
    folder, tree = shutil.copytree(pathlib.Path(__file__).with_name("version1"), tmp_path / "s"), version_1_tree()
    tdfunc.save(tdfunc.load(folder), tmp_path / "shuffled", rows=[2, 0, 2])
    assert_same_rows(tdfunc.load(tmp_path / "shuffled"), [tree[[2, 0, 2]]])
    assert_same_rows(written(folder, [tree[[2, 0]], tree], "open"), [tree, tree[[2, 0]], tree])
    tdfunc.update_store(folder, {"new": torch.arange(8)})
    unchecked = tdfunc.verify_store(folder)
    assert "float" in unchecked and "new" not in unchecked


def test_readers_see_commits_and_keep_what_they_opened(tmp_path):
    tdfunc.save(documents(range(9)), tmp_path)
    with tdfunc.writer(tmp_path, "replace") as out:
        out.append(documents(range(3)))
        assert (len(out), whole_rows(tmp_path)) == (3, 9)
        out.commit()
        early = tdfunc.load(tmp_path)
        out.append(documents(range(3, 5)))
        assert (len(out), whole_rows(tmp_path), tdfunc.verify_store(tmp_path)) == (5, 3, [])
    assert whole_rows(tmp_path) == 5
    assert_close(pickle.loads(ForkingPickler.dumps(early)), documents(range(3)))


def test_an_exception_leaves_the_last_commit_and_numpy_reads_each_leaf(tmp_path):
    wide = (1,) * 13  # so many dims that a longer first one would not fit the shortest header
    with pytest.raises(ZeroDivisionError), tdfunc.writer(tmp_path) as out:
        for rows in (1, 2, 10_000):
            out.commit()
            out.append({"x": torch.arange(rows).view(rows, *wide)})
        raise ZeroDivisionError
    assert written(tmp_path, [{"x": torch.ones(1000, *wide).long()}], "open")["x"].sum() == 1001
    manifest = json.loads((tmp_path / "manifest.json").read_bytes())
    leaf = np.load(tmp_path / manifest["generation"] / manifest["tree"]["entries"]["x"]["file"])
    assert leaf.ravel().tolist() == [0, 0, 1] + [1] * 1000 and len(list(tmp_path.rglob("*.npy"))) == 1
    with pytest.raises(ValueError, match="closed"):
        out.append({"x": [1]})


def test_exists(tmp_path):
    assert written(tmp_path, [], "open").batch_size == (0,)
    assert list(written(tmp_path, [documents([])], "open").keys()) == ["n", "ids", "meta"]
    with pytest.raises(FileExistsError, match="exists="):
        tdfunc.writer(tmp_path)
    with pytest.raises(ValueError, match="exists is"):
        tdfunc.writer(tmp_path, "append")
    assert len(written(tmp_path, [documents(range(2))], "open")) == 2
    tdfunc.save({"x": torch.ones(2)}, tmp_path)
    with pytest.raises(ValueError, match="no batch dim"):
        tdfunc.writer(tmp_path, "open")


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda t: t.exclude(("meta", "title")), "at 'meta'.*lacks.*title"),
        (lambda t: t.set("more", t["n"]), "also has.*more"),
        (lambda t: t.set("n", t["n"].float()), "at 'n'.*float32.*int64"),
        (lambda t: t.set("n", t["n"][:, None]), r"at 'n'.*feature shape \[1\]"),
        (lambda t: t.set("n", ["a", "b"]), "at 'n'.*Python values.*a tensor"),
        (lambda t: t.set("n", {"x": t["n"]}), "at 'n'.*a tree"),
        (lambda t: t.set("ids", ragged([[1], [2, 3]])), "at 'ids'.*int64.*int32"),
        (lambda t: t.set("ids", torch.ones(2, 3, 4).int()), "at 'ids'.*feature shape"),
        (lambda t: t.set("ids", tdfunc.column([[2**40], []])), "at 'ids'.*do not fit"),
        (lambda t: t.set("meta", t["n"]), "at 'meta'.*a tensor.*a tree"),
        (lambda t: t.set(("meta", "title"), torch.ones(2, 2)), "'title'.*a tensor"),
        (lambda t: t.set(("meta", "title"), [{1}, {2}]), "'title'.*without pickle"),
        (lambda t: t.set(("meta", "split"), t["n"]), "'split'.*a tensor"),
        (lambda t: t[:, None], "batch size"),
        (lambda t: t[0], "no batch dim"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused_by_key_and_the_writer_goes_on(spoil, message, tmp_path):
    with tdfunc.writer(tmp_path) as out:
        out.append(documents(range(2)))
        with pytest.raises((ValueError, TypeError), match=message):
            out.append(spoil(documents([7, 9])))
        out.append(documents([2]))
    assert whole_rows(tmp_path) == 3 and tdfunc.verify_store(tmp_path) == []


def test_a_leaf_changes_its_form_where_cat_would(tmp_path):
    batches = [
        {"ids": [[1, 2], [3, 4]], "split": "a", "note": ["x", "y"], "late": [[], []], "t": [1.0, 0.5]},
        {"ids": [[5], []], "split": "b", "note": [None, 3], "late": [[], [7]], "t": [0.1, 1766738202.5]},
        {"ids": [[6, 7, 8]], "split": "b", "note": ["z"], "late": [[]], "t": [2]},
    ]
    tree = written(tmp_path, batches)
    assert [row.tolist() for row in tree["ids"]] == [[1, 2], [3, 4], [5], [], [6, 7, 8]]
    assert tree["split"].tolist() == list("aabbb") and tree["note"].tolist() == ["x", "y", None, 3, "z"]
    assert tree["late"].dtype == torch.int64 and tree["late"].lengths().tolist() == [0, 0, 0, 1, 0]
    assert tree["t"].tolist() == [1, 0.5, 0.1, 1766738202.5, 2] and tdfunc.verify_store(tmp_path) == []


def test_rows_that_differ_in_every_dim_or_are_absent(tmp_path):
    def images(*sizes):
        return tdfunc.lazy_stack([{"n": 0} | ({"x": torch.rand(size)} if size else {}) for size in sizes])

    batches = [images((2, 3), (3, 2), None), images((1, 1), (1, 1)), images(None, None, (4, 1))]
    assert_same_rows(written(tmp_path, batches), batches)
    with pytest.raises(ValueError, match="at 'x'.*float64"):
        written(tmp_path, [batches[0].double().set("n", batches[0]["n"])], "open")


def test_jagged_tensors_grow_and_still_combine(tmp_path):
    def batch(*lengths):
        x = torch.nested.nested_tensor([torch.rand(n, 2) for n in lengths], layout=torch.jagged)
        return freeze({"x": x, "twice": x * 2}, [len(lengths)])

    batches = [batch(2, 1), batch(0, 5, 1)]
    assert_same_rows(tree := written(tmp_path, batches), batches)
    assert (tree["x"] + tree["twice"]).to_padded_tensor(0).shape == (5, 5, 2)
    with pytest.raises(ValueError, match="at 'twice'.*lengths differ"):
        written(tmp_path, [batch(1).set("twice", batch(2)["x"])], "open")


def test_a_copy_made_of_hard_links_is_left_alone(tmp_path):
    tdfunc.save(documents(range(3)), tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=os.link)
    before = files(tmp_path / "b")
    written(tmp_path / "a", [documents([3]), documents([4])], "open")
    assert whole_rows(tmp_path / "a") == 5 and files(tmp_path / "b") == before


def grow(folder, exists):
    with tdfunc.writer(folder, exists) as out:
        out.append(documents(range(len(out), 4)))
        out.commit()
        out.append(documents(range(4, 6)))


@pytest.mark.parametrize("exists", ["open", "replace"])
def test_a_kill_before_any_call_of_a_writer_leaves_a_commit_from_which_it_resumes(exists, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", os.fstat)  # a kill loses nothing that is in the page cache
    seen = []
    while True:
        tdfunc.save(documents(range(2)), tmp_path)
        if not killed_at(len(seen), lambda: grow(tmp_path, exists)):
            break
        seen.append(whole_rows(tmp_path))
        written(tmp_path, [documents(range(seen[-1], 7))], "open")
        assert whole_rows(tmp_path) == 7 and tdfunc.verify_store(tmp_path) == []
        assert len(files(tmp_path)) == 9 and all(len(np.load(file)) for file in tmp_path.rglob("*.npy"))
    assert seen == sorted(seen) and set(seen) == {2, 4, 6} and len(seen) > 75


def test_an_interrupt_before_any_call_of_a_writer_leaves_a_commit(tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", os.fstat)
    seen = []
    while True:
        tdfunc.save(documents(range(2)), tmp_path)
        on_call(len(seen), interrupt)
        try:
            grow(tmp_path, "open")
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        seen.append(whole_rows(tmp_path))
    assert set(seen) == {2, 4, 6}


def test_a_full_disk_refuses_a_batch_and_the_writer_goes_on(tmp_path):
    def cramped():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with tdfunc.writer(tmp_path) as out:
            out.append(documents(range(2)))
            out.commit()
            with pytest.raises(OSError, match="npy"):
                out.append(documents(range(7000)))
            out.append(documents([2]))

    assert in_child(cramped) == 0
    assert whole_rows(tmp_path) == 3 and tdfunc.verify_store(tmp_path) == []


@pytest.mark.parametrize("worker", [FORK.Process, threading.Thread])
def test_two_writers_take_turns_beside_a_reader(worker, tmp_path):
    def write():
        for _ in range(10):
            with tdfunc.writer(tmp_path, "open") as out:
                for _ in range(2):
                    out.append(documents([len(out)]))
                    out.commit()

    tdfunc.save(documents([0]), tmp_path)
    writers, seen = [worker(target=write) for _ in range(2)], []
    for each in writers:
        each.start()
    while any(each.is_alive() for each in writers):
        seen.append(whole_rows(tmp_path))
        assert tdfunc.verify_store(tmp_path) == []
    assert seen == sorted(seen) and whole_rows(tmp_path) == 41


def test_a_writer_is_neither_waited_for_by_its_own_thread_nor_used_by_a_child(tmp_path):
    def use():
        with pytest.raises(RuntimeError, match="belongs to the process"), out:
            out.append(documents([5]))

    with tdfunc.writer(tmp_path) as out:
        out.append(documents([0]))
        with pytest.raises(RuntimeError, match="writer open"):
            tdfunc.save(documents([5]), tmp_path)
        assert in_child(use) == 0
    assert whole_rows(tmp_path) == 1


def test_a_writer_that_is_never_closed_keeps_its_rows_but_replaces_no_store(tmp_path, monkeypatch):
    tdfunc.writer(tmp_path).append(documents([0]))
    kept = tdfunc.writer(tmp_path, "open")
    kept.append(documents([1]))
    _finish_writers()  # as at the end of the program
    assert whole_rows(tmp_path) == 2
    monkeypatch.setattr(sys, "unraisablehook", lambda raised: told.append(str(raised.exc_value)))
    told = []
    tdfunc.writer(tmp_path, "replace").append(documents([0]))
    assert whole_rows(tmp_path) == 2 and "never closed" in told[0]


def test_an_append_writes_the_batch_and_no_more(tmp_path):
    tdfunc.save(documents(range(2000)), tmp_path)
    before = {path.stat().st_ino: path.stat().st_size for path in tmp_path.rglob("*.npy")}
    written(tmp_path, [documents([2000])], "open")
    growth = [path.stat().st_size - before[path.stat().st_ino] for path in tmp_path.rglob("*.npy")]
    assert len(growth) == len(before) and max(growth) == 8


def test_shuffling_and_merging_copy_a_piece_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "PIECE_BYTES", 1 << 16)
    rows = torch.rand(200, 4000)
    tdfunc.save(freeze({"x": rows, "r": ragged(rows), "s": ["a" * 16_000] * 200}, [200]), tmp_path / "a")
    tracemalloc.start()  # it sees NumPy's copies and Python's
    try:
        tdfunc.save(tdfunc.load(tmp_path / "a"), tmp_path / "b", rows=torch.randperm(200))
        written(tmp_path / "a", [tdfunc.load(tmp_path / "b")], "open")
        assert 1 << 16 < tracemalloc.get_traced_memory()[1] < rows.nbytes / 4
    finally:
        tracemalloc.stop()
