"""The progress bar of a `scan`, which a compiled loop updates from time to time."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tdfunc._extras import require
from tdfunc.graph.operations import Effect
from tdfunc.graph.steps import Loop, Step, bodies_of
from tdfunc.tracing import context
from tdfunc.tracing.checks import emit
from tdfunc.tracing.refusals import user_line

#: A compiled loop computes about this many elements between two calls of Python, which takes milliseconds at least.
_WORK_BETWEEN_UPDATES = 1 << 24


def _work(steps: Sequence[Step]) -> int:
    """Roughly how many elements these steps compute. A `while_loop` counts as a hundred steps."""
    total = 0
    for step in steps:
        repeats = (step.length or 100) if isinstance(step, Loop) else 1
        total += 16 + sum([math.prod(result.shape) for result in step.results])
        total += repeats * sum(map(_work, bodies_of(step)))
    return total


class ProgressBar:
    """A bar for each run of one loop."""

    def __init__(self, length: int, reverse: bool) -> None:
        self._tqdm, self._length, self._reverse = require("tqdm.auto", "progress").tqdm, length, reverse
        self._bar: Any = None

    def after_step(self) -> None:
        """Called at the end of the loop's body."""
        step, tracer = context.current.steps[-1], context.current.tracer
        done = self._length - step if self._reverse else step + 1
        if tracer is None:
            self._show(done)
        elif isinstance(done, Tensor):
            # A power of two, so that the test is a mask and no division.
            every = 1 << max(0, (_WORK_BETWEEN_UPDATES // (64 + _work(tracer.steps))).bit_length() - 1)
            is_due = (((done - 1) & (every - 1)) == 0) | (done == self._length)
            emit(Effect("progress", self._show), [tracer.plain_view(done)], user_line(), is_due)
        else:  # the loop is traced step by step
            emit(Effect("progress", lambda: self._show(done)), [], user_line())

    def _show(self, steps_done: Tensor | int) -> None:
        done, bar = int(steps_done), self._bar
        if done == 1 or bar is None:
            if bar is not None:  # an error ended the last run
                bar.close()
            bar = self._bar = self._tqdm(total=self._length, unit="step")
        bar.update(done - bar.n)
        if done == self._length:
            bar.close()
