"""Sample rows, and ways to stop a process at a chosen moment."""

import multiprocessing
import os
import signal
import sys

import torch

import tdfunc
from tdfunc.testing import assert_close

FORK = multiprocessing.get_context("fork") if sys.platform != "win32" else None


def documents(numbers):
    numbers = list(numbers)
    entries = {
        "n": torch.tensor(numbers, dtype=torch.int64),
        "ids": tdfunc.ragged([[i] * (i % 4) for i in numbers], torch.int32),
        "meta": {"title": tdfunc.column([f"é {i}" for i in numbers]), "split": "train"},
    }
    return tdfunc.freeze(entries, [len(numbers)])


def whole_rows(folder):
    """How many rows a store has, which must be the first documents with their checksums."""
    tree = tdfunc.load(folder)
    assert_close(tree, documents(range(len(tree))))
    return len(tree)


def in_child(fn, *args):
    child = FORK.Process(target=fn, args=args)
    child.start()
    child.join()
    return child.exitcode


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def on_call(step, action):
    """Run `action` just before the call, of those into the operating system or a file, that has this number."""
    left = [step]

    def watch(frame, event, fn):
        names = ("open", "write", "flush", "fsync", "mkdir", "replace", "unlink", "rmdir", "flock", "truncate")
        if event == "c_call" and fn.__name__ in names and "tdfunc" in frame.f_code.co_filename:
            left[0] -= 1
            if left[0] == -1:
                action()

    sys.setprofile(watch)


def killed_at(step, fn):
    """Whether `fn`, run in a child, got as far as the call with this number, and was killed there."""

    def run():
        on_call(step, lambda: os.kill(os.getpid(), signal.SIGKILL))
        fn()

    code = in_child(run)
    assert code in (0, -signal.SIGKILL)
    return code != 0
