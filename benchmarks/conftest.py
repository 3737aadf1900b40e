"""Benchmarks run on `--cores` cores, by default one, and on the `--device`. Compare figures only within one run."""

import os
import re
import statistics
import time

import pytest
import torch

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Collecting doctests would import this before its benchmark has put the examples on the path.
collect_ignore = ["ppo_in_jax.py"]


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tensors live, such as cpu or cuda")
    parser.addoption("--sides", default="", help="a regular expression for the sides to time")
    parser.addoption("--cores", type=int, default=1, help="how many cores each side may use")


def pytest_configure(config):
    torch.set_num_threads(cores := config.getoption("--cores"))
    if cores == 1:
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1")


def pytest_benchmark_update_machine_info(config, machine_info):
    device = torch.device(config.getoption("--device"))
    machine_info.update(
        torch=torch.__version__, device=torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    )


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def same_cores(request):
    """Keeps JAX's thread pools to the cores that torch uses."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[-request.config.getoption("--cores") :])
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture
def wanted(request):
    """Keeps those of some sides that `--sides` asks for."""
    return lambda sides: [side for side in sides if re.search(request.config.getoption("--sides"), side)]


@pytest.fixture
def measure(benchmark, device, same_cores):
    """`measure(sides, table, row)` times each function in `sides`. They take turns, since a machine's speed drifts."""

    def seconds(fn, calls):
        start = time.perf_counter()
        for _ in range(calls):
            fn()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return (time.perf_counter() - start) / calls

    def run(sides, table, row):
        once = {side: min(seconds(fn, 1) for _ in range(3)) for side, fn in sides.items()}
        times = {side: [] for side in sides}

        def one_round():
            for side, fn in sides.items():
                seconds(fn, 1)  # to bring its data back into the cache
                times[side].append(1e3 * seconds(fn, max(1, int(0.003 / once[side]))))

        benchmark.pedantic(one_round, rounds=max(7, min(101, int(1.5 / sum(t + 0.003 for t in once.values())))))
        cells = {side: statistics.median(values) for side, values in times.items()}
        benchmark.extra_info.update(table=table, row=row, cells=cells, best={s: min(v) for s, v in times.items()})

    return run
