"""Branches and loops that depend on the values of tensors."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.errors import MismatchError
from tdfunc.tracing import context
from tdfunc.tracing.effects import any_member, only_present, require
from tdfunc.tracing.flattening import first_difference, with_leaves
from tdfunc.tracing.idle_members import OnlySomeMembers
from tdfunc.tracing.refusals import CannotLoop, CannotTrace
from tdfunc.transforms import traced_loops
from tdfunc.transforms.batching import where
from tdfunc.transforms.grad import has_gradient
from tdfunc.transforms.scan import in_order_of, own_tensors
from tdfunc.transforms.stacking import NUMBERS
from tdfunc.transforms.traced_loops import (
    Outcome,
    finished,
    numbers_as_tensors,
    outcome_of,
    require_same_form,
    tensors_like,
    with_tensors,
)
from tdfunc.tree.pytrees import PyTree, cloned_if_mutable, describe, map_structure, map_tensors

R = TypeVar("R")
Carry = TypeVar("Carry")


def _as_flag(value: object, what: str) -> Tensor | bool:
    """A condition as a Python bool, or as a boolean tensor with no dims."""
    if isinstance(value, NUMBERS):
        return bool(value)
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise MismatchError(
            f"{what} must be a bool or a tensor with one element, not {describe(value)}. Reduce it with any() or "
            "all(), or use tdfunc.vmap or tdfunc.where to choose for each row."
        )
    return value.reshape(()).bool()


def _is_readable(flag: Tensor | bool) -> bool:
    if isinstance(flag, bool):
        return True
    return not (context.is_recording() or _torch.is_vmapped(flag))


def _for_some(is_present: Tensor, fn: Callable[..., R], *operands: PyTree) -> R:
    """`fn(*operands)`, for the members whose `is_present` is true. The caller drops what it gives the others."""
    if torch.compiler.is_compiling():  # it cannot trace the block below
        guarded = map_tensors(lambda x: torch.where(is_present, x, x.detach()) if has_gradient(x) else x, operands)
        return fn(*cloned_if_mutable(guarded))
    with OnlySomeMembers(only_present(is_present)).running():
        return fn(*cloned_if_mutable(operands))


def _made_alike(outcomes: Sequence[Outcome], names: Sequence[str]) -> list[Outcome]:
    """Outcomes whose Python numbers are tensors wherever they differ. Raises unless they then have one form."""
    results = [outcome.result for outcome in outcomes]
    pairs = [(i, j) for i in range(len(results)) for j in range(len(results)) if i != j]
    for i, j in pairs * (1 + (len(results) > 2)):  # a number may become a tensor only once another has
        if changes := numbers_as_tensors(results[i], results[j]):
            results[i] = with_leaves(results[i], changes, repack=True)
    for result, name in zip(results[1:], names[1:], strict=True):
        require_same_form(results[0], result, (names[0], name), values=False)
    return [Outcome(result, outcome.hidden) for result, outcome in zip(results, outcomes, strict=True)]


def _choose(flag: Tensor, if_true: Outcome, if_false: Outcome) -> Outcome:
    """For each member, one of two outcomes that have the same form."""
    if first_difference(if_true.result, if_false.result) is not None:  # in Python values, which become a column
        hidden = [torch.where(flag, a, b) for a, b in zip(if_true.hidden, if_false.hidden, strict=True)]
        return Outcome(where(flag, if_true.result, if_false.result), hidden)
    pairs = zip(tensors_like(if_true, if_true), tensors_like(if_true, if_false), strict=True)
    return with_tensors(if_true, [a if a is b else torch.where(flag, a, b) for a, b in pairs])


def _choose_among(is_taken: Sequence[Tensor], outcomes: Sequence[Outcome]) -> Outcome:
    chosen = outcomes[0]
    for flag, outcome in zip(is_taken[1:], outcomes[1:], strict=True):
        chosen = _choose(flag, outcome, chosen)
    return chosen


def _branch(index: Tensor, cases: Sequence[Callable[..., Any]], names: Sequence[str], operands: PyTree) -> Any:
    """`cases[index](*operands)`, for an index that is in range and that Python cannot read."""
    cases = [traced_loops.keeping_state("a branch", fn) for fn in cases]
    is_taken = [~index, index] if index.dtype == torch.bool else [index == i for i in range(len(cases))]
    for_takers = [functools.partial(_for_some, flag, fn, *operands) for flag, fn in zip(is_taken, cases, strict=True)]
    if not torch.compiler.is_compiling() and context.is_tracing():
        is_mapped = _torch.is_vmapped(index)
        for_all = [lambda fn=fn: fn(*cloned_if_mutable(operands)) for fn in cases]
        with contextlib.suppress(CannotLoop):  # running all cases is right too
            scopes, traced = zip(*map(traced_loops.trace_case, for_takers if is_mapped else for_all), strict=True)
            alike = _made_alike(traced, names)
            if not is_mapped and not any([first_difference(alike[0].result, each.result) for each in alike[1:]]):
                return finished(traced_loops.one_of(index, scopes, alike))
            each_alone = map(traced_loops.only_if, map(only_present, is_taken), scopes, alike)
            return finished(_choose_among(is_taken, list(each_alone)))
    outcomes: dict[int, Outcome] = {}
    for i, run in enumerate(for_takers):
        try:
            outcomes[i] = outcome_of(run)
        except Exception:  # a case that nobody takes runs only so that the result's form does not depend on values
            is_last_chance = not outcomes and i == len(cases) - 1
            if context.is_recording() or is_last_chance or any_member(only_present(is_taken[i])):
                raise
    if len(outcomes) < 2 <= len(cases):
        (only,) = outcomes.values()
        value = map_structure(lambda leaf: torch.tensor(leaf) if isinstance(leaf, NUMBERS) else leaf, only.result)
        return finished(Outcome(value, only.hidden))
    alike = _made_alike(list(outcomes.values()), [names[i] for i in outcomes])
    return finished(_choose_among([is_taken[i] for i in outcomes], alike))


def cond(pred: Tensor | bool, true_fn: Callable[..., R], false_fn: Callable[..., R], *operands: Any) -> R:
    """`true_fn(*operands) if pred else false_fn(*operands)`, in a form that `vmap` and `jit` can follow.

    >>> safe_root = lambda x: tdfunc.cond(x > 0, torch.sqrt, torch.zeros_like, x)
    >>> tdfunc.vmap(tdfunc.grad(safe_root))(torch.tensor([4.0, -1.0]))
    tensor([0.2500, 0.0000])

    Under `vmap`, both functions run and each member keeps the result of its own. The other one has no effect on its
    values, gradients or errors. Inside `jit`, a function runs only if some member takes it.

    Args:
        pred: A bool, or a tensor with one element.
        true_fn: Takes the operands, and returns any pytree.
        false_fn: Likewise. Under `vmap` and `jit`, both results must have the same structure, shapes and dtypes.
        operands: Any pytrees.

    Returns:
        The result of the chosen function.
    """
    flag: Any = _as_flag(pred, "cond's pred")
    if _is_readable(flag):
        return (true_fn if flag else false_fn)(*cloned_if_mutable(operands))
    return _branch(~flag, [true_fn, false_fn], ["the result of cond's true_fn", "that of false_fn"], operands)


def switch(index: Tensor | int, branches: Sequence[Callable[..., R]], *operands: Any) -> R:
    """`branches[index](*operands)`, in a form that `vmap` and `jit` can follow. It is `cond` with many branches.

    >>> activate = lambda kind, x: tdfunc.switch(kind, [torch.relu, torch.abs, torch.square], x)
    >>> tdfunc.vmap(activate)(torch.tensor([0, 1, 2]), torch.full((3,), -3.0))
    tensor([0., 3., 9.])

    Args:
        index: An int, or an integer tensor with one element. One that is negative or too large raises `IndexError`.
        branches: Functions that take the operands and return any pytree. Under `vmap` and `jit`, all results must have
            the same structure, shapes and dtypes.
        operands: Any pytrees.

    Returns:
        The result of the chosen function.
    """
    if not isinstance(branches, (list, tuple)) or not branches or not all(map(callable, branches)):
        raise TypeError(f"switch takes a list with at least one function, not {describe(branches)}.")
    is_tensor = isinstance(index, Tensor) and index.numel() == 1 and not has_gradient(index)
    if not is_tensor and (isinstance(index, Tensor) or not hasattr(index, "__index__")):
        raise MismatchError(
            f"switch's index must be an int or an integer tensor with one element, not {describe(index)}. Use "
            "tdfunc.vmap to choose for each row."
        )
    out_of_range = f"switch has {len(branches)} branches, but its index is {{index}}. Clamp it, or add a branch."
    if isinstance(index, Tensor) and not _is_readable(index):
        index = index.reshape(()).long()
        require((index >= 0) & (index < len(branches)), IndexError, out_of_range, index=index)
        names = [f"the result of switch's branch {i}" for i in range(len(branches))]
        return _branch(index.clamp(0, len(branches) - 1), branches, names, operands)
    if not 0 <= int(index) < len(branches):
        raise IndexError(out_of_range.format(index=int(index)))
    return branches[int(index)](*cloned_if_mutable(operands))


def while_loop(
    cond_fn: Callable[[Carry], Tensor | bool],
    body_fn: Callable[[Carry], Carry],
    init: Carry,
    *,
    max_steps: int | None = None,
) -> Carry:
    """Repeat `carry = body_fn(carry)` for as long as `cond_fn(carry)`, in a form that `vmap` and `jit` can follow.

    >>> def halvings(x):
    ...     return tdfunc.while_loop(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))[1]
    >>> tdfunc.vmap(halvings)(torch.tensor([1.0, 8.0, 100.0]))
    tensor([0, 3, 7])

    Under `vmap`, each member stops in its own time.

    Args:
        cond_fn: Takes the carry, and returns a bool or a tensor with one element.
        body_fn: Takes the carry, and returns the next. Under `vmap` and `jit`, that keeps its structure, shapes and
            dtypes.
        init: The first carry: any pytree.
        max_steps: Raise a `RuntimeError` if `cond_fn` is still true after this many steps. Inside `jit`, a gradient
            needs it: it sets aside room for that many carries, but takes time only for the steps that ran.

    Returns:
        The first carry for which `cond_fn` is false.
    """
    if max_steps is not None and (max_steps := operator.index(max_steps)) < 1:
        raise ValueError(f"max_steps is None or at least 1, not {max_steps}.")

    cond_fn = traced_loops.keeping_state("the condition of a while_loop", cond_fn)
    body_fn = traced_loops.keeping_state("the body of a while_loop", body_fn)

    def test(carry: PyTree) -> Any:
        flag = _as_flag(cond_fn(carry), "the result of while_loop's cond_fn")
        if torch.compiler.is_compiling() or (present := context.present_members()) is None:
            return flag
        is_mapped = isinstance(flag, Tensor) and _torch.is_vmapped(flag)
        return (present if is_mapped else any_member(present)) & flag

    def advance(carry: PyTree) -> tuple[Any, PyTree]:
        carry = in_order_of(init, body_fn(carry))
        return test(carry), carry

    def step(flag: Any, carry: PyTree) -> tuple[Any, PyTree]:
        """One step for the members whose `flag` is true."""
        if isinstance(flag, bool) or not _torch.is_vmapped(flag):
            return advance(carry)
        before = Outcome(carry, context.hidden_values())
        (next_flag, after), hidden = context.call_with_hidden(before.hidden, _for_some, flag, advance, carry)
        outcomes = _made_alike([Outcome(after, hidden), before], ["while_loop's next carry", "the last"])
        return flag & next_flag, finished(_choose(flag, *outcomes))

    carry = cloned_if_mutable(init)
    flag = test(carry)
    if torch.compiler.is_compiling():
        flag, carry = _python_loop(step, flag, carry, max_steps)
    elif context.is_tracing():
        try:
            flag, carry = traced_loops.while_loop(step, torch.as_tensor(flag), carry, max_steps)
        except CannotLoop as reason:
            raise CannotTrace(f"a while_loop cannot be traced: {reason}") from None
    else:
        outer_steps, numbers = context.current.steps, itertools.count()

        def counted_step(flag: Any, carry: PyTree) -> tuple[Any, PyTree]:
            with context.setting("steps", (*outer_steps, next(numbers))):
                return step(flag, carry)

        flag, carry = _python_loop(counted_step, flag, own_tensors(carry), max_steps)
    if max_steps is not None:
        message = f"while_loop's condition still holds after max_steps={max_steps} steps. Raise max_steps."
        require(~torch.as_tensor(flag), RuntimeError, message)
    return carry


def _python_loop(step: Callable[[Any, PyTree], Any], flag: Any, carry: PyTree, max_steps: int | None) -> Any:
    taken = 0
    while taken != max_steps and (flag if _is_readable(flag) else any_member(flag)):
        flag, carry = step(flag, carry)
        taken += 1
    return flag, carry
