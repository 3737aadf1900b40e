"""A loop that carries state along a batch dim."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.core.packed import may_be_differentiated
from tdfunc.errors import MismatchError, warn
from tdfunc.tracing.context import is_tracing
from tdfunc.tracing.refusals import CannotLoop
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
    tensors_of,
)

Carry = TypeVar("Carry")


class _WritableCarry:
    """Lets a step write into the mutable trees of its carry, without changing the loop's inputs or earlier outputs.

    A tensor is copied when it enters such a tree, and belongs to the loop from then on. So a large buffer in the carry
    is copied once, not at every step.
    """

    def __init__(self) -> None:
        self._owned: list[Tensor] = []

    def prepare(self, carry: PyTree, last_output: PyTree) -> tuple[PyTree, PyTree]:
        """The carry for the next step, and the last step's `y` in a form that the next cannot change."""
        if not any([is_mutable(leaf) for leaf in leaves_of(carry)]):
            return carry, last_output
        if torch.compiler.is_compiling() or any(map(may_be_differentiated, tensors_of((carry, last_output)))):
            self._owned = []  # autograd may have saved them as they are
        earlier, self._owned = self._owned, []
        unclaimed = {id(x) for x in earlier}

        def claim(x: Tensor) -> Tensor:
            self._owned.append(x if id(x) in unclaimed else x.clone())
            unclaimed.discard(id(x))
            return self._owned[-1]

        def set_apart(x: Tensor) -> Tensor:
            return x.clone() if any([_torch.shares_memory(x, own) for own in earlier]) else x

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


def _take_step(fn: Callable[[Any, Any], Any], carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
    out = fn(carry, cloned_if_mutable(x))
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

    Returns:
        The last carry, and the stacked `y`.
    """
    size = _count_steps(xs, dim, length)
    if not torch.compiler.is_compiling() and is_tracing():
        try:
            return traced_loops.scan(functools.partial(_take_step, fn), init, xs, size, dim, reverse)
        except CannotLoop as reason:
            warn(f"tdfunc.jit: this scan is traced step by step, which is slow to compile, since {reason}.")
    rows = unbind(xs, dim) if leaves_of(xs) else [xs] * size
    writable, carry, y, ys = _WritableCarry(), init, None, []
    for x in reversed(rows) if reverse else rows:
        carry, y = writable.prepare(carry, y)
        ys.append(y)
        carry, y = _take_step(fn, carry, x)
    ys = [*ys[1:], y]
    return carry, stack_outputs(ys[::-1] if reverse else ys, dim, clamp=True)
