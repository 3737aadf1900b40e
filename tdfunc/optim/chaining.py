"""Changing the gradients before an optimizer sees them."""

from collections.abc import Callable
from typing import Any

from tdfunc.core.packed import is_packed
from tdfunc.optim.gradients import gradients_by_path
from tdfunc.optim.optimizer import (
    Optimizer,
    Restore,
    State,
    gradient_tree,
    require_optimizer,
)
from tdfunc.transforms.structure import protected
from tdfunc.tree.base import Tree


class Chain(Optimizer):
    def __init__(self, functions: tuple[Callable[[Any], Any], ...], optimizer: Optimizer) -> None:
        self._functions, self._inner = functions, optimizer

    def __repr__(self) -> str:
        return f"chain({''.join(getattr(fn, '__name__', repr(fn)) + ', ' for fn in self._functions)}{self._inner!r})"

    def _init(self, params: Tree, restore: Restore) -> State:
        return self._inner._init(params, restore)

    def _step(self, params: Tree, grads: Tree, state: State, restore: Restore) -> tuple[Tree, State]:
        if not is_packed(grads):
            gradients_by_path(params, grads)  # `restore` would drop a gradient that has no parameter
        changed = restore(protected(grads))
        for fn in self._functions:
            changed = fn(changed)
            if changed is None:
                raise TypeError(f"chain: {fn!r} returned None. It must return the new gradients.")
        return self._inner._step(params, gradient_tree(params, changed), state, restore)


def chain(*functions: Callable[[Any], Any] | Optimizer, optimizer: Optimizer | None = None) -> Optimizer:
    """Pass the gradients through some functions, and then to an optimizer.

    >>> from tdfunc import optim
    >>> opt, w = optim.chain(lambda g: optim.clip_by_global_norm(g, 1.0), optim.sgd(1.0)), torch.zeros(2)
    >>> opt.step(w, torch.tensor([30.0, 40.0]), opt.init(w))[0]
    tensor([-0.6000, -0.8000])

    Args:
        functions: Functions from gradients to gradients, followed by the optimizer. Each gets the gradients of all
            members at once. Wrap one that is written for a single member in `tdfunc.vmap`.
        optimizer: The optimizer, if it is not the last positional argument.

    Returns:
        An optimizer with the state of the given one.
    """
    *first, last = (*functions, optimizer) if optimizer is not None or not functions else functions
    last = require_optimizer(last, "the last argument of chain")
    for fn in first:
        if not callable(fn):
            raise TypeError(f"chain takes functions of the gradients and then one optimizer, but {fn!r} comes earlier.")
    return Chain(tuple(first), last)  # type: ignore[arg-type]
