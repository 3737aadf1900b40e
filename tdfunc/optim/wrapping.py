"""Optimizers that wrap another, and add to its state."""

import numbers
from typing import Any, ClassVar

import torch
from torch import Tensor

from tdfunc.core.packed import is_packed, packed_as
from tdfunc.core.traverse import batch_of, divide, entries_of, walk, with_entries
from tdfunc.keys import Path
from tdfunc.optim.hyper import Hyper, Value, at_step, checked, for_members
from tdfunc.optim.members import (
    check_made_for,
    choose,
    common_value,
    completed,
    largest_magnitude,
    map_leaves,
    map_members,
    wide_zeros,
    widened,
    with_leaves,
    zero_unless,
)
from tdfunc.optim.optimizer import (
    Optimizer,
    Restore,
    State,
    dict_of,
    frozen,
    require_optimizer,
    trained_part,
    tree_like,
)
from tdfunc.transforms.grad import has_gradient
from tdfunc.tree.base import Tree
from tdfunc.tree.pytrees import as_tree, protected

# The base of optimizers that wrap another. Each keeps the other's state keys, and adds its own beside them.

#: Goes before the keys of a wrapper that lies inside another of its kind, as in `ema(ema(...))`.
_INNER = "inner_"


class Wrapper(Optimizer):
    """An optimizer around another. Pickles name the attributes of instances."""

    #: The keys that this wrapper adds to the state.
    _keys: ClassVar[tuple[str, ...]]

    def __init__(self, optimizer: Optimizer) -> None:
        self._inner = require_optimizer(optimizer, "optimizer")

    def _clashes(self, key: str) -> bool:
        return key.replace(_INNER, "") in self._keys

    def _joined(self, inner: State, *own: Any) -> State:
        """The whole state, from the inner optimizer's and an entry for each of `_keys`."""
        renamed = {_INNER + key if self._clashes(key) else key: entry for key, entry in inner.items()}
        return renamed | dict(zip(self._keys, own, strict=True))

    def _split(self, state: State) -> tuple[Any, ...]:
        """The inverse of `_joined`."""
        if not all([key in state for key in ("step", *self._keys)]):
            raise self._foreign_state(state, ("step", *self._keys))
        inner = {key: entry for key, entry in state.items() if key not in self._keys}
        inner = {key.removeprefix(_INNER) if self._clashes(key) else key: entry for key, entry in inner.items()}
        return inner, *[state[key] for key in self._keys]

    def _step_where(
        self, mask: Tensor, params: Tree, grads: Tree, state: State, restore: Restore
    ) -> tuple[Tree, State]:
        """A step of the inner optimizer for the members where `mask` holds. The others stay as they are."""
        new, new_state = self._inner._step(params, grads, state, restore)
        if common_value(mask):
            return new, new_state
        after = tree_like(params, new_state)
        return choose(mask, new, params), dict_of(
            choose(mask, after, _with_new_counts(tree_like(params, state), after))
        )


def _with_new_counts(before: Tree, after: Tree) -> Tree:
    """A state with a zero for each count that the step which led to `after` has added under `"missed"`."""
    if is_packed(before):
        return before
    entries = dict_of(before)
    for key, entry in entries_of(after).items():
        if key not in entries:
            entries[key] = entry * 0
        elif isinstance(entry, Tree):
            entries[key] = _with_new_counts(entries[key], entry)
    return with_entries(before, entries)


# Stepping with the mean of several gradients.


def _mean(count: Tensor, total: Tensor) -> Tensor:
    return total / count.to(total.device)


def _unmoved_if_idle(path: Path, total: Tree, new: Tree, old: Tree) -> dict[Path, Any]:
    """The parameter at `path`: its old value for the members that have gathered no gradient for it."""
    total, new, old = [divide(tree, lambda other, _: other == path)[0] for tree in (total, new, old)]
    largest = largest_magnitude(total, batch_of(total))
    return {} if largest is None else dict(walk(choose(largest != 0, new, old)))


class Accumulate(Wrapper):
    _keys = ("accumulated", "grad_sum")

    def __init__(self, optimizer: Optimizer, every: int | Tensor) -> None:
        super().__init__(optimizer)
        self._every = every

    def __repr__(self) -> str:
        return f"accumulate({self._inner!r}, every={self._every})"

    def _init(self, params: Tree, restore: Restore) -> State:
        inner = self._inner._init(params, restore)
        return self._joined(inner, torch.zeros_like(inner["step"]), trained_part(params)._map(wide_zeros))

    def _step(self, params: Tree, grads: Tree, state: State, restore: Restore) -> tuple[Tree, State]:
        inner, count, total = self._split(state)
        trained, count = trained_part(params), count + 1
        check_made_for(trained, total, "grad_sum")
        grads, missing = completed(trained, params, grads)
        total = map_leaves(lambda kept, grad: kept + grad.to(kept.dtype), packed_as(params, total), grads)
        due = count >= for_members("every", self._every, batch_of(params), count.device)
        if common_value(due) == 0:
            return protected(params), self._joined(inner, count, total)
        new, inner = self._step_where(due, params, map_members(_mean, count, total), inner, restore)
        if missing:  # weight decay and momentum must not move a parameter that has had no gradient
            kept = [_unmoved_if_idle(path, total, new, params) for path in missing]
            new = with_leaves(new, {path: leaf for leaves in kept for path, leaf in leaves.items()})
        return new, self._joined(inner, torch.where(due, 0, count), zero_unless(~due, total))


def accumulate(optimizer: Optimizer, every: int | Tensor) -> Optimizer:
    """Gather `every` gradients, and then step with their mean. In between, the parameters stay as they are.

    >>> opt, w = tdfunc.optim.accumulate(tdfunc.optim.sgd(1.0), every=2), torch.zeros(1)
    >>> state = opt.init(w)
    >>> for grad in (1.0, 3.0):
    ...     w, state = opt.step(w, torch.tensor([grad]), state)
    ...     print(w)
    tensor([0.])
    tensor([-2.])

    Args:
        optimizer: Takes the steps. Its schedules, and `state["step"]`, count only those.
        every: How many gradients make a step: an int, or an integer tensor with one for each member. A gradient that
            is missing counts as zero, and a parameter that has gathered none stays as it is.

    Returns:
        An optimizer that adds `"grad_sum"` to the state, and `"accumulated"`, the number of gradients in that sum.
    """
    if isinstance(every, Tensor) and not every.is_floating_point():
        return Accumulate(optimizer, checked("every", every, least=1))
    if not isinstance(every, numbers.Integral):
        raise TypeError(f"every is an int, or an integer tensor with one for each member, not {every!r}.")
    return Accumulate(optimizer, checked("every", int(every), least=1))


# A moving average of the parameters.


def _started(param: Tensor) -> Tensor:
    return param.to(widened(param.dtype) if has_gradient(param) else param.dtype, copy=True)


def _followed(weight: Value, param: Tensor, average: Tensor) -> Tensor:
    if not has_gradient(param):
        return param.clone()
    weight = weight.to(average.device, average.dtype) if isinstance(weight, Tensor) else weight
    return average.lerp(param.to(average.dtype), weight)


def _as_given(average: Tree, restore: Restore) -> Any:
    """The average of a bare tensor is a bare tensor too."""
    restored = restore(average)
    return restored if isinstance(restored, Tensor) else average


class Ema(Wrapper):
    _keys = ("ema",)

    def __init__(self, optimizer: Optimizer, decay: Hyper) -> None:
        super().__init__(optimizer)
        self._decay = checked("decay", decay, below=1)

    def __repr__(self) -> str:
        return f"ema({self._inner!r}, decay={self._decay!r})"

    def _init(self, params: Tree, restore: Restore) -> State:
        return self._joined(self._inner._init(params, restore), _as_given(frozen(params)._map(_started), restore))

    def _step(self, params: Tree, grads: Tree, state: State, restore: Restore) -> tuple[Tree, State]:
        inner, average = self._split(state)
        average, weight = as_tree(average)[0], 1 - at_step("decay", self._decay, inner["step"])
        check_made_for(params, average, "ema")
        new, inner = self._inner._step(params, grads, inner, restore)
        average = map_members(_followed, weight, frozen(new), packed_as(new, average))
        return new, self._joined(inner, _as_given(average, restore))


def ema(optimizer: Optimizer, decay: Hyper) -> Optimizer:
    """Keep an exponential moving average of the parameters, which often evaluates better than they do.

    >>> opt, w = tdfunc.optim.ema(tdfunc.optim.sgd(1.0), decay=0.9), torch.zeros(1)
    >>> w, state = opt.step(w, torch.ones(1), opt.init(w))
    >>> w, state["ema"]
    (tensor([-1.]), tensor([-0.1000]))

    Args:
        optimizer: Takes the steps.
        decay: The share of the average that each call of `step` keeps: a number below 1, a tensor with one for each
            member, or a schedule.

    Returns:
        An optimizer that adds `"ema"` to the state. It starts at the parameters and has all their keys. Floats are
        averaged in at least single precision, and other leaves are copied.
    """
    return Ema(optimizer, decay)


# Skipping the steps whose gradients are not finite.


class SkipNonfinite(Wrapper):
    _keys = ("skipped",)

    def __repr__(self) -> str:
        return f"skip_nonfinite({self._inner!r})"

    def _init(self, params: Tree, restore: Restore) -> State:
        inner = self._inner._init(params, restore)
        return self._joined(inner, torch.zeros_like(inner["step"]))

    def _step(self, params: Tree, grads: Tree, state: State, restore: Restore) -> tuple[Tree, State]:
        inner, skipped = self._split(state)
        largest = largest_magnitude(grads, batch_of(params))
        finite = torch.ones_like(skipped, dtype=torch.bool) if largest is None else largest < torch.inf
        if not common_value(finite):  # a NaN in a discarded result would still reach a gradient through the step
            grads = zero_unless(finite, grads)
        new, inner = self._step_where(finite, params, grads, inner, restore)
        return new, self._joined(inner, skipped + ~finite.to(skipped.device))


def skip_nonfinite(optimizer: Optimizer) -> Optimizer:
    """Let a member whose gradients hold a NaN or an infinity keep its parameters and state. The others step.

    >>> params = tdfunc.freeze({"w": [1.0, 1.0]}, [2])
    >>> opt = tdfunc.optim.skip_nonfinite(tdfunc.optim.sgd(0.5))
    >>> params, state = opt.step(params, tdfunc.freeze({"w": [1.0, torch.nan]}, [2]), opt.init(params))
    >>> params["w"], state["skipped"]
    (tensor([0.5000, 1.0000]), tensor([0, 1]))

    Args:
        optimizer: Takes the steps.

    Returns:
        An optimizer that adds `"skipped"` to the state: how many steps each member has skipped.
    """
    return SkipNonfinite(optimizer)
