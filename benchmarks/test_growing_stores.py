"""A store of tokenized documents: appending does not slow down, and no step needs memory for the whole store."""

import ctypes
import shutil
import statistics
import sys
import threading
import time

import pytest
import torch
from processes import in_new_process
from test_replay_buffer import anonymous_bytes

import tdfunc

ROWS = 1000


def documents(longest):
    """A batch with about `4 * longest` bytes in each row, half of them in ragged rows."""
    ids = tdfunc.ragged([torch.randint(50_000, (n,), dtype=torch.int32) for n in torch.randint(longest, (ROWS,))])
    return tdfunc.freeze({"ids": ids, "x": torch.rand(ROWS, longest // 2), "title": ["a title"] * ROWS}, [ROWS])


def timed_commit(out, batch):
    start = time.perf_counter()
    out.append(batch)
    out.commit()
    return time.perf_counter() - start


def test_appending_at_the_millionth_row(benchmark, tmp_path):
    batch = documents(16)

    def run():
        # The machine's speed drifts, so the long store takes turns with one that has just begun.
        with tdfunc.writer(tmp_path / "long") as long, tdfunc.writer(tmp_path / "short") as short:
            while len(long) < 1_000_000:
                long.append(batch)
            timed_commit(long, batch), timed_commit(short, batch)
            return statistics.median(timed_commit(long, batch) / timed_commit(short, batch) for _ in range(41))

    benchmark.extra_info.update(late_over_early=(ratio := benchmark.pedantic(run, rounds=1)))
    print(benchmark.extra_info)
    shutil.rmtree(tmp_path)
    assert ratio < 1.25


def peak_growth(step):
    """How far the process's own memory rises during `step`, sampled every millisecond."""
    ctypes.CDLL(None).malloc_trim(0)  # or the step could use memory that earlier ones freed, unnoticed
    samples, done = [anonymous_bytes()], threading.Event()

    def watch():
        while not done.wait(0.001):
            samples.append(anonymous_bytes())

    (watcher := threading.Thread(target=watch)).start()
    try:
        step()
    finally:
        done.set()
        watcher.join()
    return max(samples) - samples[0]


def peaks_of_steps(megabytes, tmp_path):
    batch, first, second = documents(500), tmp_path / "first", tmp_path / "second"

    def write():
        with tdfunc.writer(first) as out:
            for _ in range(megabytes // 2):
                out.append(batch)

    def merge():
        with tdfunc.writer(first, exists="replace") as out:
            for half in tdfunc.load(second).chunk(2):
                out.append(half)

    steps = {
        "write": write,
        "shuffle": lambda: tdfunc.save(tdfunc.load(first), second, rows=torch.randperm(ROWS * megabytes // 2)),
        "merge": merge,
        "add a leaf": lambda: tdfunc.update_store(first, {"score": torch.rand(ROWS * megabytes // 2)}),
        "verify": lambda: tdfunc.verify_store(first),
    }
    return {name: peak_growth(step) >> 20 for name, step in steps.items()}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("megabytes", [200, 2000])
def test_memory_for_writing_shuffling_and_merging(benchmark, megabytes, tmp_path):
    # In a new process, since the peak of a shuffle depends on what the process has allocated before.
    peaks = benchmark.pedantic(in_new_process, (peaks_of_steps, megabytes, tmp_path), rounds=1)
    benchmark.extra_info.update(
        {f"{name}, MiB": peak for name, peak in peaks.items()},
        store_mb=sum(f.stat().st_size for f in (tmp_path / "first").rglob("*.npy")) // 10**6,
    )
    print(benchmark.extra_info)
    shutil.rmtree(tmp_path)
    assert max(peaks.values()) < 100
