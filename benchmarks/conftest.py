"""Benchmarks run on one thread, on the device given by `--device`. Compare figures only within one run."""

import os

import pytest
import torch

os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tensors live, such as cpu or cuda")


def pytest_collection_modifyitems(items):
    # Importing tensordict patches torch.vmap, and JAX starts threads, so everything else is timed first.
    items.sort(key=lambda item: ("JAX" in item.name, "tensordict" in item.name))


def pytest_benchmark_update_machine_info(config, machine_info):
    device = torch.device(config.getoption("--device"))
    machine_info.update(
        torch=torch.__version__, device=torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    )


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def one_core():
    """Keeps JAX's thread pools to the one core that torch uses."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cores)])
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture
def measure(benchmark, device, one_core):
    """`measure(fn, table, row, side)` times `fn`, for one cell of a table in the report."""

    def run(fn, table, row, side):
        def finished():
            fn()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)

        for _ in range(3):
            finished()
        benchmark.group = f"{table}: {row}"
        benchmark.extra_info.update(table=table, row=row, side=side)
        benchmark(finished)

    return run
