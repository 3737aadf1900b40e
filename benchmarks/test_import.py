"""What `import tdfunc` adds to `import torch`, both timed in one new process."""

import statistics
import subprocess
import sys

import pytest

SCRIPT = """
import gc, time
start = time.perf_counter()
import torch
first = time.perf_counter() - start
gc.collect()  # or a full collection of torch's objects, which is due, may land in the next import
start = time.perf_counter()
import {}
print((time.perf_counter() - start) / first)
"""


@pytest.mark.parametrize("modules", ["tdfunc", "tdfunc.nn, tdfunc.optim", "tensordict"])
def test_import(benchmark, modules, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # an installed package has its bytecode
    shares = []
    command = [sys.executable, "-c", SCRIPT.format(modules)]
    benchmark.pedantic(lambda: shares.append(float(subprocess.check_output(command))), rounds=5, warmup_rounds=1)
    benchmark.group = "import, torch included"
    benchmark.extra_info["share_of_import_torch"] = statistics.median(shares)
