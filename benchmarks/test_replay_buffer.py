"""A mapped replay buffer of a million rows neither slows down nor grows as it is used."""

import pathlib
import shutil
import statistics
import sys
import time

import pytest
import torch

import tdfunc

ROWS, STEPS, PUT, GET = 1_000_000, 100_000, 10, 32


def anonymous_bytes():
    """The memory that belongs to this process alone. Mapped pages are the kernel's cache, which it can take back."""
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))


def timed_step(buffer, rows, step):
    start, at = time.perf_counter(), step * PUT % len(buffer)
    buffer[at : at + PUT] = rows
    buffer[torch.randint(at + PUT, (GET,))]
    return time.perf_counter() - start


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_million_rows_over_100_000_puts_and_gets(benchmark, tmp_path):
    row = {"obs": torch.rand(16), "action": torch.rand(4), "next": {"obs": torch.rand(16), "reward": 1.0}}
    rows, buffer = tdfunc.freeze(row).expand(PUT).clone(), tdfunc.allocate(tmp_path, row, ROWS)
    slowness, memory = [], []

    def run():
        # The machine's speed drifts, so each stretch is measured against a small buffer that is new for that stretch.
        for start in range(0, STEPS, 1000):
            fresh, pairs = tdfunc.allocate(None, row, 1000), []
            for step in range(start, start + 1000):
                took = timed_step(buffer, rows, step)
                if step % 10 == 0:
                    pairs.append((took, timed_step(fresh, rows, step)))
            slowness.append(statistics.median(took / reference for took, reference in pairs))
            memory.append(anonymous_bytes())

    benchmark.pedantic(run, rounds=1)
    early, late = statistics.median(slowness[:10]), statistics.median(slowness[-10:])
    benchmark.extra_info.update(late_over_early=late / early, growth_bytes=memory[-1] - memory[9])
    print(benchmark.extra_info)
    assert tdfunc.load(tmp_path)["next", "reward"].sum() == ROWS
    shutil.rmtree(tmp_path)
    assert late / early < 1.25
    assert memory[-1] - memory[9] < 2 << 20
