"""The time and the peak memory of an ensemble's training step."""

import sys

import pytest
import torch
from ensemble_steps import SIDES, SIZES, loop, problem
from processes import forget_peak, in_new_process, resident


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


def peak_bytes(side, device):
    """What training the large ensemble adds to a new process, once the small one has loaded all code."""
    torch.set_num_threads(1)
    SIDES[side](*problem("64 small", device))()
    torch.compiler.reset()
    data = problem("5 large", device)
    before = resident("VmRSS") if device.type == "cpu" else torch.accelerator.memory_allocated(device)
    step = SIDES[side](*data)
    step()
    forget_peak()  # which may be the compiler's so far
    for _ in range(10):
        step()
    return (resident("VmHWM") if device.type == "cpu" else torch.accelerator.max_memory_allocated(device)) - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("side", SIDES)
def test_peak_memory(benchmark, device, side, monkeypatch):
    if device.type != "cpu" and "JAX" in side:
        pytest.skip("torch cannot see JAX's allocations")
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that freed tensors leave the process
    peak = benchmark.pedantic(lambda: in_new_process(peak_bytes, side, device), rounds=1)
    benchmark.group = "peak memory (see the report; these times mean nothing)"
    benchmark.extra_info.update(table="ensembles", row="peak MB, 5 large", cells={side: peak / 1e6})
