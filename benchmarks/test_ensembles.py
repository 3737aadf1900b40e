"""The time and the peak memory of an ensemble's training step."""

import concurrent.futures
import multiprocessing
import pathlib
import sys

import pytest
import torch
from ensemble_steps import SIDES, SIZES, loop, problem


@pytest.mark.parametrize("size", SIZES)
def test_step(measure, wanted, device, size):
    torch.compiler.reset()
    steps = {side: SIDES[side](*problem(size, device)) for side in wanted(SIDES)}
    reference = loop(*problem(size, device))
    for _ in range(3):  # every side must do the same training
        losses = reference().tolist()
        for side, step in steps.items():
            assert step().tolist() == pytest.approx(losses, rel=1e-2), side
    measure(steps, "ensembles", size)


def resident(field):
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def peak_bytes(side, device):
    """What training the large ensemble adds to a new process, once the small one has loaded all code."""
    torch.set_num_threads(1)
    SIDES[side](*problem("64 small", device))()
    torch.compiler.reset()
    data = problem("5 large", device)
    before = resident("VmRSS") if device.type == "cpu" else torch.accelerator.memory_allocated(device)
    step = SIDES[side](*data)
    step()
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far, which may be the compiler's
    for _ in range(10):
        step()
    return (resident("VmHWM") if device.type == "cpu" else torch.accelerator.max_memory_allocated(device)) - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("side", SIDES)
def test_peak_memory(benchmark, device, side, monkeypatch):
    if device.type != "cpu" and "JAX" in side:
        pytest.skip("torch cannot see JAX's allocations")
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that freed tensors leave the process
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        peak = benchmark.pedantic(lambda: pool.submit(peak_bytes, side, device).result(), rounds=1)
    benchmark.group = "peak memory (see the report; these times mean nothing)"
    benchmark.extra_info.update(table="ensembles", row="peak MB, 5 large", cells={side: peak / 1e6})
