"""tdfunc agrees with the real tensordict, and the manual's list of what it lacks is true."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(importlib.util.find_spec("tensordict") is None, reason="needs tensordict")
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def report():
    done = subprocess.run([sys.executable, HERE / "beside_tensordict.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    if report["version"] != "0.15.7":
        pytest.skip("tdfunc follows tensordict 0.15.7")
    return report


def test_random_programs_give_the_same_results(report):
    assert report["differences"] == []
    assert {name: count for name, count in report["agreed"].items() if count < 5} == {}


def test_the_manual_lists_what_is_missing(report):
    page = (HERE.parents[1] / "docs" / "migration.md").read_text(encoding="utf-8")
    assert report["missing"] in page, "run: python tests/mutable/beside_tensordict.py --write"
