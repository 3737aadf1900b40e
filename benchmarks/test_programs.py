"""The whole programs of whole_programs.py, compiled, beside JAX."""

import pytest
from whole_programs import PROGRAMS, library

SIDES = {"tdfunc": "tdfunc", "JAX": "jax"}


def compiled(program, side):
    if side == "jax":
        pytest.importorskip("jax")
    fn, arguments = program(side)
    jitted = library(side).jit(fn)
    return lambda: float(jitted(*arguments))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_whole_programs(measure, wanted, device, same_cores, program):
    if device.type != "cpu":
        pytest.skip("these programs run on the CPU")
    sides = {name: compiled(program, SIDES[name]) for name in wanted(SIDES)}
    results = [run() for run in sides.values()]
    assert max(results) == pytest.approx(min(results), rel=0.01)
    measure(sides, "whole programs", program.__name__.replace("_", " "))
