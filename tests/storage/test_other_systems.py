"""The code for macOS, Windows and cluster file systems, run here against stand-ins for their calls."""

import errno
import fcntl
import gc
import os
import resource
import stat
import sys
import types

import pytest
import torch
from store_tools import FORK, documents, in_child, whole_rows

import tdfunc
from tdfunc.storage import files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins are made of Linux's calls")


def use_every_writer(folder):
    tdfunc.save(documents(range(2)), folder / "s")
    with tdfunc.writer(folder / "s", "open") as out:
        out.append(documents([2]))
    tdfunc.update_store(folder / "s", {"n": torch.arange(3)})
    tdfunc.allocate(folder / "b", {"x": torch.ones(2)}, 3)[1] = {"x": 4.0}
    tdfunc.load(folder / "b")["x"].add_(1)
    tdfunc.export(tdfunc.load(folder / "b"), folder / "b.safetensors")
    tdfunc.MemoryMappedTensor.ones(2, filename=folder / "raw")
    assert whole_rows(folder / "s") == 3 and tdfunc.load(folder / "b.safetensors")["x"].sum() == 8


def refuse(number):
    def call(*args):
        raise OSError(number, os.strerror(number))

    return call


def test_a_file_system_that_lacks_calls_saves(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refuse(errno.ENOSYS))
    monkeypatch.setattr(os, "posix_fallocate", refuse(errno.EOPNOTSUPP))
    monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    monkeypatch.setattr(os, "fsync", lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode) and refuse(errno.EINVAL)())
    syncs = []
    monkeypatch.setattr(files._libc(), "syncfs", syncs.append)
    use_every_writer(tmp_path)
    assert syncs and not list(tmp_path.rglob("*.held"))


def test_without_locks_writers_take_turns_and_outlive_a_killed_one(tmp_path, monkeypatch):
    def append(kill):
        with tdfunc.writer(tmp_path, "open") as out:
            out.append(documents([len(out)]))
            if kill:
                os._exit(1)

    def refused():
        with pytest.raises(BlockingIOError, match="another writer"):
            append(False)

    monkeypatch.setattr(fcntl, "flock", refuse(errno.ENOSYS))
    assert in_child(append, True) == 1
    children = [FORK.Process(target=append, args=(False,)) for _ in range(4)]
    for step in ("start", "join"):
        for child in children:
            getattr(child, step)()
    assert whole_rows(tmp_path) == 4
    monkeypatch.setattr(files, "_PATIENCE_SECONDS", 0)
    with tdfunc.writer(tmp_path, "open"):
        assert in_child(refused) == 0


def test_a_failing_disk_is_not_mistaken_for_a_missing_call(tmp_path, monkeypatch):
    tdfunc.save(documents(range(2)), tmp_path)
    with pytest.raises(OSError, match="Input/output"), tdfunc.writer(tmp_path, "open") as out:
        out.append(documents([2]))
        monkeypatch.setattr(os, "fsync", refuse(errno.EIO))
    assert whole_rows(tmp_path) == 2


def test_macos_keeps_no_descriptors_and_flushes_the_drive_before_a_commit(tmp_path, monkeypatch):
    def cramped():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        tdfunc.save({str(i): i for i in range(400)}, tmp_path / "wide")
        assert tdfunc.load(tmp_path / "wide").sum(reduce=True) == 399 * 200

    calls, replace = [], os.replace
    monkeypatch.setattr("tdfunc.storage.files.PLATFORM", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda fd, command: calls.append(command))
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append("fsync"))
    monkeypatch.setattr(os, "replace", lambda *paths: (calls.append("replace"), replace(*paths)))
    monkeypatch.delattr(os, "posix_fallocate")
    use_every_writer(tmp_path)
    assert {(calls[i - 1], calls[i + 1]) for i, call in enumerate(calls) if call == "replace"} == {(51, 51)}
    assert in_child(cramped) == 0


@pytest.fixture
def windows(monkeypatch):
    """Its lock, and its refusal to delete or replace a file that is mapped."""

    def unless_mapped(call):
        def guarded(*paths):
            with open("/proc/self/maps") as mappings:
                if f"{paths[-1]}\n" in mappings.read():
                    refuse(errno.EACCES)()
            call(*paths)

        return guarded

    modes = {"LK_NBLCK": fcntl.LOCK_EX | fcntl.LOCK_NB, "LK_UNLCK": fcntl.LOCK_UN}
    msvcrt = types.SimpleNamespace(locking=lambda fd, mode, size: fcntl.flock(fd, mode), **modes)
    monkeypatch.setitem(sys.modules, "msvcrt", msvcrt)
    monkeypatch.setattr("tdfunc.storage.files.PLATFORM", "win32")
    monkeypatch.setattr("tdfunc.storage.files._libc", None)
    for name in ("unlink", "replace"):
        monkeypatch.setattr(os, name, unless_mapped(getattr(os, name)))


def test_windows_writes_and_replaces_a_safetensors_file_that_is_in_use(windows, tmp_path):
    use_every_writer(tmp_path)
    old = tdfunc.load(path := tmp_path / "b.safetensors")
    tdfunc.export(old + 1, path)
    assert (old["x"].sum(), tdfunc.load(path)["x"].sum()) == (8, 14)


def test_windows_notices_a_save_although_the_old_files_stay(windows, tmp_path):
    buffer = tdfunc.allocate(tmp_path, {"x": 0.0}, 2)
    tdfunc.save(buffer, tmp_path)
    assert os.path.exists(buffer["x"].filename)
    with pytest.raises(RuntimeError, match="saved again") as caught:
        buffer[0] = {"x": 1.0}
    del buffer, caught
    gc.collect()
    tdfunc.save({"x": torch.ones(1)}, tmp_path)
    assert len(list(tmp_path.rglob("*.npy"))) == 1
