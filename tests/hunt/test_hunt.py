"""A quick share of the hunt for wrong values, which `make hunt` runs whole."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hunt_programs import fault, generate, reduced
from hunt_state import try_stateful
from hunt_trials import Hunt, eager

import tdfunc

pytestmark = pytest.mark.filterwarnings("ignore")


def test_generated_programs():
    hunt = Hunt()
    for seed in range(16):
        program, wanted = generate(seed)
        hunt.add(program.trial(), wanted)
    hunt.finish()
    assert not hunt.wrong and hunt.counts["compiled", "right"] >= 14


def test_programs_with_python_state():
    hunt = Hunt()
    for seed in range(30):
        try_stateful(hunt, seed)
    assert not hunt.wrong and hunt.counts["with state", "right"] >= 25


def test_operators():
    pytest.importorskip("expecttest")
    command = [sys.executable, Path(__file__).with_name("hunt.py"), "operators", "--samples=1"]
    command.append("--operators=^(addmm|amax|cumsum|gather|index_add|remainder|sort|where)$")
    environment = os.environ | {"PYTHONPATH": str(Path(tdfunc.__file__).parents[1])}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0 and " right, 0 refused, 0 wrong" in done.stdout, done.stdout + done.stderr


def test_a_planted_fault_is_found_and_reduced(monkeypatch):
    lines = [
        "v1 = x0.sin()",
        "v2 = cond(i > 200, torch.neg, torch.abs, v1)",
        "results.append(v1)",
        "results.append(v2)",
    ]
    program = dataclasses.replace(generate(0)[0], lines=lines)
    assert fault(program, eager) is None
    monkeypatch.setitem(sys.modules["hunt_programs"].OURS, "cond", lambda p, yes, no, x: no(x) * 1.01)
    assert reduced(program, eager).lines == ["v2 = cond(i > 200, torch.neg, torch.abs, x0)", "results.append(v2)"]
