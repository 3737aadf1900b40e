"""Branches and loops that depend on the values of tensors."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.errors import MismatchError
from tdfunc.tracing import context
from tdfunc.tracing.refusals import CannotLoop
from tdfunc.tracing.wrappers import any_member
from tdfunc.transforms import traced_loops
from tdfunc.transforms.batching import where
from tdfunc.transforms.grad import has_gradient
from tdfunc.transforms.stacking import NUMBERS
from tdfunc.transforms.traced_loops import Leaves
from tdfunc.tree.pytrees import PyTree, cloned_if_mutable, describe, map_tensors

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


def _gradient_only_if(flag: Tensor, value: PyTree) -> PyTree:
    """`value`, with no gradient where `flag` is false. So a NaN in a result that is thrown away does no harm."""
    return map_tensors(lambda x: torch.where(flag, x, x.detach()) if has_gradient(x) else x, value)


def _choose(flag: Tensor, if_true: PyTree, if_false: PyTree, sides: tuple[str, str]) -> PyTree:
    """One of two values that have the same form."""
    first, second = Leaves(if_true), Leaves(if_false)
    first, second = [Leaves(a.rebuild(a.numbers_as_tensors(b))) for a, b in [(first, second), (second, first)]]
    first.check_same_form(second, sides, same_values=False)
    return where(flag, first.value, second.value)


def cond(pred: Tensor | bool, true_fn: Callable[..., R], false_fn: Callable[..., R], *operands: Any) -> R:
    """`true_fn(*operands) if pred else false_fn(*operands)`, in a form that `vmap` and `jit` can follow.

    >>> safe_root = lambda x: tdfunc.cond(x > 0, torch.sqrt, torch.zeros_like, x)
    >>> tdfunc.vmap(tdfunc.grad(safe_root))(torch.tensor([4.0, -1.0]))
    tensor([0.2500, 0.0000])

    Under `vmap`, both functions run and each member keeps the result of its own. The other one leaves no NaN in the
    gradient of the operands. Inside `jit`, only the chosen one runs, unless `pred` is mapped.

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

    def run_branch(fn: Callable[..., R], is_taken: Tensor) -> PyTree:
        def with_hidden(given: PyTree) -> PyTree:
            return context.call_with_hidden(context.hidden_values(), fn, *cloned_if_mutable(given))

        if context.is_tracing() and not _torch.is_vmapped(is_taken):
            try:
                return traced_loops.once(lambda: with_hidden(operands), is_taken)
            except CannotLoop:
                pass  # running both branches is right too
        return with_hidden(_gradient_only_if(is_taken, operands))

    (if_true, hidden_if_true), (if_false, hidden_if_false) = run_branch(true_fn, flag), run_branch(false_fn, ~flag)
    context.set_hidden_values([torch.where(flag, a, b) for a, b in zip(hidden_if_true, hidden_if_false, strict=True)])
    return _choose(flag, if_true, if_false, ("the result of cond's true_fn", "that of false_fn"))


def while_loop(cond_fn: Callable[[Carry], Tensor | bool], body_fn: Callable[[Carry], Carry], init: Carry) -> Carry:
    """Repeat `carry = body_fn(carry)` for as long as `cond_fn(carry)`, in a form that `vmap` and `jit` can follow.

    >>> def halvings(x):
    ...     return tdfunc.while_loop(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))[1]
    >>> tdfunc.vmap(halvings)(torch.tensor([1.0, 8.0, 100.0]))
    tensor([0, 3, 7])

    Under `vmap`, each member stops in its own time. Inside `jit` there is no gradient through it; use `scan` for that.

    Args:
        cond_fn: Takes the carry, and returns a bool or a tensor with one element.
        body_fn: Takes the carry, and returns the next. Under `vmap` and `jit`, that keeps its structure, shapes and
            dtypes.
        init: The first carry: any pytree.

    Returns:
        The first carry for which `cond_fn` is false.
    """

    def test(carry: PyTree) -> Any:
        return _as_flag(cond_fn(carry), "the result of while_loop's cond_fn")

    def advance(carry: PyTree) -> tuple[Any, PyTree]:
        carry = body_fn(carry)
        return test(carry), carry

    def step(flag: Any, carry: PyTree) -> tuple[Any, PyTree]:
        """One step for the members whose `flag` is true."""
        if isinstance(flag, bool) or not _torch.is_vmapped(flag):
            return advance(carry)
        hidden = context.hidden_values()
        (next_flag, after), next_hidden = context.call_with_hidden(hidden, advance, _gradient_only_if(flag, carry))
        context.set_hidden_values([torch.where(flag, a, b) for a, b in zip(next_hidden, hidden, strict=True)])
        return flag & next_flag, _choose(flag, after, carry, ("while_loop's next carry", "the last"))

    carry = cloned_if_mutable(init)
    flag = test(carry)
    if context.is_tracing():
        return traced_loops.while_loop(step, torch.as_tensor(flag), carry)
    while flag if _is_readable(flag) else any_member(flag):
        flag, carry = step(flag, carry)
    return carry
