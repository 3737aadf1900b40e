"""A loop that carries state along a batch dim."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc._extras import require
from tdfunc.core.node import Node
from tdfunc.core.packed import is_packed
from tdfunc.core.traverse import entries_of, with_entries
from tdfunc.errors import MismatchError, warn
from tdfunc.graph.operations import Effect
from tdfunc.graph.steps import Loop, Step, bodies_of
from tdfunc.leaves.plain import may_be_differentiated
from tdfunc.tracing import context
from tdfunc.tracing.effects import emit
from tdfunc.tracing.refusals import CannotLoop, user_line
from tdfunc.transforms import traced_loops
from tdfunc.transforms.batching import unbind
from tdfunc.transforms.stacking import stack_outputs
from tdfunc.transforms.vmap import has_rows, mapped_size
from tdfunc.tree.pytrees import (
    PyTree,
    cloned_if_mutable,
    describe,
    is_mutable,
    leaves_of,
    map_structure,
    map_tensors,
    open_container,
    tensors_of,
)

Carry = TypeVar("Carry")


def _apart_from(others: list[Tensor], x: Tensor) -> Tensor:
    return x.clone() if any([_torch.shares_memory(x, other) for other in others]) else x


def own_tensors(init: PyTree) -> PyTree:
    """A first carry whose tensors, apart from those in trees, a step may write into."""
    return map_structure(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, init)


def in_order_of(first: PyTree, carry: PyTree) -> PyTree:
    """`carry` with the keys of its dicts and trees in the order that the first carry has, as in a compiled loop."""
    if isinstance(carry, Tensor) or type(carry) is not type(first):
        return carry
    if isinstance(carry, Node):
        if is_packed(carry) or entries_of(carry).keys() != entries_of(first).keys():
            return carry
        ordered = in_order_of(dict(entries_of(first)), entries := dict(entries_of(carry)))
        return carry if ordered is entries else with_entries(carry, ordered)
    ours, theirs = open_container(first), open_container(carry)
    if ours is None or theirs is None or set(ours.keys) != set(theirs.keys):
        return carry
    by_key = dict(zip(theirs.keys, theirs.items, strict=True))
    items = [in_order_of(model, by_key[key]) for key, model in zip(ours.keys, ours.items, strict=True)]
    if list(ours.keys) != list(theirs.keys):
        return ours.rebuild(items)
    return carry if all([a is b for a, b in zip(items, theirs.items, strict=True)]) else theirs.rebuild(items)


class _WritableCarry:
    """Lets a step write into its carry, without changing the loop's inputs or earlier outputs.

    A tensor is copied when it enters a mutable tree of the carry, and belongs to the loop from then on. So a large
    buffer there is copied once, not at every step.
    """

    def __init__(self) -> None:
        self._owned: list[Tensor] = []

    def prepare(self, carry: PyTree, last_output: PyTree) -> tuple[PyTree, PyTree]:
        """The carry for the next step, and the last step's `y` in a form that the next cannot change."""
        leaves = leaves_of(carry)
        if last_output is not None and (bare := [leaf for leaf in leaves if isinstance(leaf, Tensor)]):
            last_output = map_tensors(functools.partial(_apart_from, bare), last_output)
        if not any([is_mutable(leaf) for leaf in leaves]):
            return carry, last_output
        if torch.compiler.is_compiling() or any(map(may_be_differentiated, tensors_of((carry, last_output)))):
            self._owned = []  # autograd may have saved them as they are
        earlier, self._owned = self._owned, []
        unclaimed = {id(x) for x in earlier}

        def claim(x: Tensor) -> Tensor:
            self._owned.append(x if id(x) in unclaimed else x.clone())
            unclaimed.discard(id(x))
            return self._owned[-1]

        set_apart = functools.partial(_apart_from, earlier)
        carry = map_structure(lambda leaf: map_tensors(claim if is_mutable(leaf) else set_apart, leaf), carry)
        return carry, map_tensors(set_apart, last_output)


def _count_steps(xs: PyTree, dim: int, length: int | None) -> int:
    def check(leaf: object) -> None:
        if leaf is not None and not has_rows(leaf):
            raise ValueError(
                f"scan goes over the rows of trees and tensors, and xs holds {describe(leaf)}. Use torch.arange or "
                "torch.tensor for values that change with the step, length= for a plain count, and a closure for "
                "what all steps share."
            )

    if not isinstance(dim, int):
        raise TypeError(f"scan takes the position of a dim, not {dim!r}. Use tree.names.index(name).")
    map_structure(check, xs)
    if length is None and not leaves_of(xs):
        raise ValueError("scan needs to know how many steps to take. Give it xs, or length=.")
    size = mapped_size(xs, dim) if leaves_of(xs) else operator.index(length)  # type: ignore[arg-type]
    if length is not None and size != length:
        raise MismatchError(f"scan was given length={length}, but xs has {size} rows. Leave out length.")
    if size < 1:
        raise ValueError("scan needs at least one row, since only a call of fn tells what y holds.")
    return size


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


def _take_step(
    fn: Callable[[Any, Any], Any], bar: ProgressBar | None, carry: PyTree, x: PyTree
) -> tuple[PyTree, PyTree]:
    out = fn(carry, cloned_if_mutable(x))
    if bar is not None:
        bar.after_step()
    if not isinstance(out, tuple) or len(out) != 2:
        raise TypeError(f"scan's function returns (carry, y), not a {type(out).__name__}. For no y, give None.")
    return out


def scan(
    fn: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: PyTree = None,
    dim: int = 0,
    reverse: bool = False,
    *,
    length: int | None = None,
    progress: bool = False,
) -> tuple[Carry, PyTree]:
    """Run `carry, y = fn(carry, x)` for each row `x` of `xs`.

    >>> steps = tdfunc.freeze({"reward": [1.0, 0.0, 4.0]}, [3])
    >>> tdfunc.scan(lambda total, step: (step["reward"] + total / 2,) * 2, 0.0, steps, reverse=True)[1]
    tensor([2., 2., 4.])

    Inside `tdfunc.jit`, `fn` is traced a few times whatever the length, and the carry must keep its structure, shapes
    and dtypes. Elsewhere this is a Python loop, which `torch.compile` unrolls.

    Args:
        fn: One step. `y` is any pytree, or `None`. Its `x` is `None` if there are no `xs`.
        init: The first carry. A Python number in it takes the type that `fn` gives it.
        xs: Trees and tensors, alone or in any pytree.
        dim: The batch dim to go along. The `y` are stacked in it too, or last if they have fewer dims.
        reverse: Start at the last row. Each `y` still lands at the position of its row.
        length: The number of steps, if there are no `xs`.
        progress: Show a tqdm bar, also while a compiled loop runs.

    Returns:
        The last carry, and the stacked `y`.
    """
    size = _count_steps(xs, dim, length)
    if torch.compiler.is_compiling():
        return _python_loop(functools.partial(_take_step, fn, None), init, xs, size, dim, reverse, None)
    bar = ProgressBar(size, reverse) if progress else None
    if context.is_tracing():
        body = traced_loops.keeping_state("the body of a scan", fn)

        def traced_step(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
            after, y = _take_step(body, bar, carry, x)
            return in_order_of(init, after), y

        try:
            return traced_loops.scan(traced_step, init, xs, size, dim, reverse)
        except CannotLoop as reason:
            warn(f"tdfunc.jit: this scan is traced step by step, which is slow to compile, since {reason}.")
    outer_steps = context.current.steps

    def count(step: int) -> None:
        context.current.steps = (*outer_steps, step)

    with context.setting("steps", outer_steps):
        return _python_loop(functools.partial(_take_step, fn, bar), init, xs, size, dim, reverse, count)


def _python_loop(
    step: traced_loops.Step,
    init: PyTree,
    xs: PyTree,
    size: int,
    dim: int,
    reverse: bool,
    count: Callable[[int], None] | None,
) -> tuple[Any, PyTree]:
    rows = unbind(xs, dim) if leaves_of(xs) else [xs] * size
    writable, carry, y, ys = _WritableCarry(), own_tensors(init), None, []
    for i in reversed(range(size)) if reverse else range(size):
        carry, y = writable.prepare(carry, y)
        ys.append(y)
        if count is not None:
            count(i)
        carry, y = step(carry, rows[i])
        carry = in_order_of(init, carry)
    ys = [*ys[1:], y]
    return carry, stack_outputs(ys[::-1] if reverse else ys, dim, clamp=True)
