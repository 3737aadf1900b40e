"""What a check and a progress bar add to a compiled loop of microsecond steps."""

import contextlib
import io

import torch

import tdfunc
from tdfunc import debug


def test_checks_and_progress(measure, device):
    def loop(checks=False, progress=False):
        def step(h, _):
            h = (h @ weight).tanh() + 0.1
            if checks:
                debug.check(h.abs() < 10, "the state has blown up")
            return h, None

        jitted = tdfunc.jit(lambda h: tdfunc.scan(step, h, length=200_000, progress=progress)[0])
        assert not debug.explain(jitted, start).fallbacks
        return lambda: jitted(start)

    weight, start = torch.randn(32, 32, device=device) / 8, torch.ones(16, 32, device=device)
    sides = {"plain": loop(), "with a check": loop(checks=True), "with a progress bar": loop(progress=True)}
    with contextlib.redirect_stderr(io.StringIO()):
        measure(sides, "debugging", "200,000 small steps")
