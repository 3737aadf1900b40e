"""What `import tdfunc` adds to `import torch`, both timed in one new process."""

import statistics
import subprocess
import sys

import pytest

SCRIPT = """
import time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import {}
print((time.perf_counter() - middle) / (middle - start))
"""


@pytest.mark.parametrize("modules", ["tdfunc", "tdfunc.nn, tdfunc.optim", "tensordict"])
def test_import(benchmark, modules, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # an installed package has its bytecode
    shares = []
    command = [sys.executable, "-c", SCRIPT.format(modules)]
    benchmark.pedantic(lambda: shares.append(float(subprocess.check_output(command))), rounds=5, warmup_rounds=1)
    benchmark.group = "import, torch included"
    benchmark.extra_info["share_of_import_torch"] = statistics.median(shares)
