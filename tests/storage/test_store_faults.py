"""Kills, rivals, full disks and damage."""

import errno
import functools
import json
import operator
import os
import resource
import shutil
import sys
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from store_tools import FORK, files, in_child, killed_at, on_call

import tdfunc
from tdfunc import freeze
from tdfunc.storage import reader
from tdfunc.testing import assert_close


def version(n, rows=50):
    return freeze({"a": torch.full((rows,), n), "b": {"c": torch.full((rows, 2), n)}, "n": str(n)}, [rows])


def whole(folder):
    """The number of the version that a store holds, which must be all of one piece."""
    tree = tdfunc.load(folder)
    assert_close(tree, version(int(tree["n"]), len(tree)))
    return int(tree["n"])


def test_a_kill_before_any_call_of_a_save_leaves_the_old_or_the_new_tree(tmp_path):
    seen = []
    while True:
        tdfunc.save(version(1), tmp_path)
        assert len(files(tmp_path)) == 4, "a save clears away what a killed one left"
        if not killed_at(len(seen), lambda: tdfunc.save(version(2), tmp_path)):
            break
        seen.append(whole(tmp_path))
    assert seen == sorted(seen) and seen.count(1) > 10 and seen.count(2) > 3


def test_an_interrupt_before_any_call_of_a_save_leaves_the_old_or_the_new_tree(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    seen = []
    while True:
        tdfunc.save(version(1), tmp_path)
        on_call(len(seen), interrupt)
        try:
            tdfunc.save(version(2), tmp_path)
            break
        except KeyboardInterrupt:
            seen.append(whole(tmp_path))
        finally:
            sys.setprofile(None)
    assert set(seen) == {1, 2}


def test_a_reader_starts_again_if_a_save_lands_while_it_opens(tmp_path, monkeypatch):
    tdfunc.save(version(1), tmp_path)
    map_tensor = reader.map_tensor

    def overtaken(*args):
        leaf = map_tensor(*args)
        monkeypatch.undo()
        tdfunc.save(version(2), tmp_path)
        return leaf

    monkeypatch.setattr(reader, "map_tensor", overtaken)
    assert whole(tmp_path) == 2


@pytest.mark.parametrize("worker", [FORK.Process, threading.Thread])
def test_two_writers_and_a_reader(worker, tmp_path):
    def write(n):
        for _ in range(15):
            tdfunc.save(version(n, 1000 * n), tmp_path)
        (tmp_path / f"done{n}").touch()

    tdfunc.save(version(0), tmp_path)
    early, writers = tdfunc.load(tmp_path), [worker(target=write, args=(n,)) for n in (1, 2)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        whole(tmp_path)
    assert whole(tmp_path) in (1, 2) and len(files(tmp_path)) == 6
    assert_close(early, version(0))


@pytest.mark.parametrize(
    "act", [tdfunc.save, lambda tree, path: tdfunc.allocate(path, tree[0], len(tree), exists="replace")]
)
def test_running_out_of_room_raises_and_keeps_the_old_tree(act, tmp_path):
    def cramped():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with pytest.raises(OSError, match=r"1\.npy"):
            act(version(2, 10_000), tmp_path)

    tdfunc.save(version(1), tmp_path)
    before = files(tmp_path)
    assert in_child(cramped) == 0
    assert files(tmp_path) == before


def test_what_cannot_fit_is_refused_at_once(tmp_path):
    tdfunc.save(version(1), tmp_path)
    with pytest.raises(OSError, match=str(tmp_path)) as caught:
        tdfunc.allocate(tmp_path, {"x": 1}, shutil.disk_usage(tmp_path).total, exists="replace")
    assert caught.value.errno == errno.ENOSPC and whole(tmp_path) == 1


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_view_saved_over_its_own_store(mode, tmp_path):
    tree = freeze({"x": torch.arange(12).reshape(4, 3), "s": list("abcd")}, [4])
    tdfunc.save(tree, tmp_path)
    tdfunc.save(tdfunc.load(tmp_path, mode)[1::2], tmp_path)
    assert_close(tdfunc.load(tmp_path), tree[1::2])


def test_save_deletes_only_its_own_files(tmp_path):
    tdfunc.save(version(1), tmp_path)
    (old,) = [path.name for path in tmp_path.iterdir() if path.is_dir()]
    theirs = ["0.npy", f"{old}/notes.txt", f"{old}/2.npy", f"{old}.bak/0.npy", "tdfunc-data/0.npy"]
    for name in theirs:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / f"tdfunc-{'0' * 16}-1").symlink_to("tdfunc-data")
    tdfunc.save(version(2), tmp_path)
    assert [(tmp_path / name).read_text() for name in theirs] == theirs
    assert not (tmp_path / old / "0.npy").exists()


@pytest.mark.parametrize("text", ['{"name": "my app"}', "notes", '{"format": "tdfunc", "version": 99}'])
def test_save_does_not_replace_a_manifest_that_it_does_not_know(text, tmp_path):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(FileExistsError, match="manifest.json"):
        tdfunc.save(version(1), tmp_path)
    assert (tmp_path / "manifest.json").read_text() == text


def link_away(path):
    path.rename(path.parents[2] / "elsewhere")
    path.symlink_to(path.parents[2] / "elsewhere")


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize(
    "damage",
    [
        os.unlink,
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, path.stat().st_size - 1),
        lambda path: os.truncate(path, path.stat().st_size + 1),
        lambda path: path.write_bytes(path.read_bytes().replace(b"<i8", b"<f8")),
        lambda path: (path.unlink(), os.mkfifo(path)),
        link_away,
    ],
)
def test_a_damaged_leaf_is_named_and_left_as_it_is(damage, mode, tmp_path):
    tdfunc.save(version(1), tmp_path / "store")
    (leaf,) = tmp_path.rglob("1.npy")
    damage(leaf)
    before = files(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=str(leaf)):
        tdfunc.load(tmp_path / "store", mode)
    assert files(tmp_path) == before


def deep(levels):
    node = {"kind": "tree", "batch_size": [], "names": None, "entries": {}}
    return node | {"entries": {"k": deep(levels - 1)}} if levels > 1 else node


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda text: text[:-5], "damaged"),
        (lambda text: "[]", "no JSON object"),
        (lambda text: "[" * 100_000, "nests too deeply"),
        (lambda text: text + " " * (32 << 20), "limit is 33554432"),
        (lambda text: text.replace('"1"', "[" + "[]," * (2 << 20) + "1]"), "cannot be read.*limit of 2097152"),
        (lambda text: json.dumps(json.loads(text) | {"tree": deep(101)}), "limit of 100 levels"),
        (lambda text: text.replace('"version":3', '"version":99'), "version 99.* Upgrade"),
        (lambda text: text.replace('"generation":"', '"generation":"../'), "outside"),
        (lambda text: text.replace('"0.npy"', '"../0.npy"'), "outside"),
        (lambda text: text.replace('"0.npy"', '"/0.npy"'), "outside"),
        (lambda text: text.replace('"b":', '"a":'), "twice"),
        (lambda text: text.replace('"batch_size":[50]', '"batch_size":[49]'), "batch dimension"),
        (lambda text: text.replace('"int64"', '"load"'), "no dtype"),
    ],
)
def test_a_bad_manifest_is_named(edit, message, tmp_path):
    tdfunc.save(version(1), tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(edit(manifest.read_text()))
    with pytest.raises(ValueError, match=f"{manifest}.*{message}"):
        tdfunc.load(tmp_path)


def test_what_is_no_store_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="manifest.json does not exist"):
        tdfunc.load(tmp_path)
    (tmp_path / "model.txt").touch()
    with pytest.raises(ValueError, match="model.txt is no store"):
        tdfunc.load(tmp_path / "model.txt")
    with pytest.raises(ValueError, match="mode is"):
        tdfunc.load(tmp_path, "w")


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [found for key, item in items for found in [(*path, key), *places(item, (*path, key))]]


JUNK = st.sampled_from(
    [None, True, -1, 0, 1, 2, 2**70, 1.5, "", "tree", "1.npy", "float64", [], [3], [[]], {}, {"": 1}]
)


@pytest.fixture(scope="module")
def copied(tmp_path_factory):
    folder = shutil.copytree(os.path.join(os.path.dirname(__file__), "version1"), tmp_path_factory.mktemp("v") / "1")
    return folder, (folder / "manifest.json").read_bytes()


@pytest.mark.filterwarnings("ignore:the store holds a tensorclass")
@settings(max_examples=max(500, settings().max_examples))
@given(data=st.data())
def test_any_damage_to_a_manifest_gives_a_valid_tree_or_names_a_file(copied, data):
    folder, text = copied
    if data.draw(st.integers(0, 3)) == 3:
        at = data.draw(st.integers(0, len(text)))
        text = text[:at] + data.draw(st.binary(max_size=2)) + text[at + data.draw(st.integers(0, 3)) :]
    else:
        manifest = json.loads(text)
        *path, last = data.draw(st.sampled_from(places(manifest)))
        owner = functools.reduce(operator.getitem, path, manifest)
        owner[last] = data.draw(JUNK)
        if data.draw(st.integers(0, 4)) == 4:
            del owner[last]
        text = json.dumps(manifest).encode()
    (folder / "manifest.json").write_bytes(text)
    try:
        tree = tdfunc.load(folder)
    except (ValueError, FileNotFoundError) as error:
        assert str(folder) in str(error)
    else:
        freeze(tree, tree.batch_size, names=tree.names)  # which checks it anew
