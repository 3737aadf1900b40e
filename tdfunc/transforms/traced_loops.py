"""`scan`, `while_loop`, `cond` and `checkpoint` inside `jit`: from pytrees to the flat tensors of `jit/loop.py`."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tdfunc.keys import Path
from tdfunc.leaves.column import Column
from tdfunc.transforms import context
from tdfunc.transforms.carry import Leaves
from tdfunc.transforms.jit.layers import any_member
from tdfunc.transforms.jit.loop import Schedule, trace_loop
from tdfunc.transforms.stacking import NUMBERS, clamped_dim, stack_outputs
from tdfunc.transforms.structure import PyTree, cloned_if_mutable, map_structure
from tdfunc.transforms.vmap import has_rows, mapped_dim

#: Takes a carry and a row, and gives the next carry and a value to stack.
Step: TypeAlias = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]


class _Retyped(BaseException):
    """Ends a first look at a body, which has shown what shapes and dtypes the numbers in its carry take."""

    def __init__(self, models: dict[Path, Tensor]) -> None:
        self.models = models


def _on_dims(fn: Callable[[Any], Any], value: PyTree) -> PyTree:
    """Apply an operation that trees and tensors both have to each of those in `value`, and to bare columns."""

    def apply(leaf: Any) -> Any:
        if isinstance(leaf, Column):
            return leaf._with(fn(leaf._codes))
        return fn(leaf) if has_rows(leaf) else leaf

    return map_structure(apply, value)


def _run(step: Step, init: PyTree, xs: PyTree, schedule: Schedule, verb: str) -> tuple[PyTree, Leaves, list[Tensor]]:
    """Record a loop over the first dim of `xs`. Gives the last carry, one step's `y`, and its tensors stacked."""
    tracer, first, hidden = context.current.tracer, Leaves(init), context.hidden_values()
    assert tracer is not None
    rows, row = Leaves(xs), Leaves(_on_dims(lambda leaf: leaf[0], xs))
    ys: list[Leaves] = []

    def body(carries: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        carry = cloned_if_mutable(first.with_tensors(carries[:count], repack=False))
        (carry, y), next_hidden = context.call_with_hidden(
            carries[count:], step, carry, row.with_tensors(x, repack=False)
        )
        after = Leaves(carry)
        if models := first.numbers_as_tensors(after):
            raise _Retyped(models)
        after = Leaves(after.rebuild(after.numbers_as_tensors(first), repack=False))
        first.check_same_form(after, (f"inside jit, {verb}'s first carry", "the next"), same_values=True)
        ys.append(Leaves(y))
        return after.tensors(first) + next_hidden, ys[-1].tensors()

    while True:
        count = len(first.tensors())
        try:
            finals, stacks = trace_loop(tracer, body, first.tensors() + hidden, rows.tensors(), schedule)
            break
        except _Retyped as retyped:  # those tensors were made inside the body, so make them again out here
            numbers = {
                path: torch.full(model.shape, first.by_path[path], dtype=model.dtype, device=model.device)
                for path, model in retyped.models.items()
            }
            first = Leaves(first.rebuild(numbers))
    context.set_hidden_values(finals[count:])
    return first.with_tensors(finals[:count]), ys[-1], stacks


def scan(step: Step, init: PyTree, xs: PyTree, length: int, dim: int, reverse: bool) -> tuple[PyTree, PyTree]:
    """`tdfunc.scan` as one loop in the graph."""

    def step_with_numbers_as_tensors(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        carry, y = step(carry, x)
        return carry, map_structure(lambda leaf: torch.tensor(leaf) if isinstance(leaf, NUMBERS) else leaf, y)

    xs = _on_dims(lambda leaf: leaf.movedim(mapped_dim(leaf, dim)[1], 0), xs)
    carry, y, stacks = _run(step_with_numbers_as_tensors, init, xs, Schedule(length, reverse), "scan")
    # Stacking `y` as the eager loop would tells the structure, batch sizes and names. Its values are not used.
    model = _on_dims(lambda leaf: leaf.unsqueeze(0).expand(length, *leaf.shape), y.with_tensors([x[0] for x in stacks]))
    ys = Leaves(model).with_tensors(stacks)
    ys = map_structure(lambda leaf: leaf if leaf is None or has_rows(leaf) else stack_outputs([leaf] * length), ys)
    return carry, _on_dims(lambda leaf: leaf.movedim(0, clamped_dim(dim, leaf.ndim - 1)), ys)


def while_loop(step: Callable[[Tensor, PyTree], tuple[Any, PyTree]], flag: Tensor, init: PyTree) -> PyTree:
    """Repeat `flag, carry = step(flag, carry)` for as long as `flag` is true for any member."""

    def body(carry: dict[str, Any], _: None) -> tuple[PyTree, None]:
        flag, value = step(carry["flag"], carry["carry"])
        flag = torch.as_tensor(flag)
        return {"any": any_member(flag), "flag": flag, "carry": value}, None

    first = {"any": any_member(flag), "flag": flag, "carry": init}
    return _run(body, first, None, Schedule(None), "while_loop")[0]["carry"]


def once(fn: Callable[[], PyTree], gate: Tensor | None = None) -> PyTree:
    """`fn()` as a loop of one step, so that a backward pass computes it again. If `gate` is false, it gives zeros."""
    assert context.current.tracer is not None
    schedule = Schedule(1, gate=None if gate is None else context.current.tracer.plain_view(gate))
    _, result, stacks = _run(lambda carry, _: (None, fn()), None, None, schedule, "cond")
    return result.with_tensors([x[0] for x in stacks])
