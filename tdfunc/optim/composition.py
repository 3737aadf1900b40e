"""Optimizers that are made of others: chains, groups, and wrappers that add to the state."""

import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from tdfunc.core.packed import is_packed, packed_as
from tdfunc.core.traverse import batch_of, divide, entries_of, walk, with_entries
from tdfunc.errors import KeyMismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.ragged import Ragged
from tdfunc.optim.hyper import Hyper, Value, at_step, checked, for_members
from tdfunc.optim.optimizer import (
    Optimizer,
    Restore,
    State,
    check_made_for,
    choose,
    common_value,
    completed,
    densified,
    dict_of,
    frozen,
    gradient_tree,
    gradients_by_path,
    largest_magnitude,
    map_leaves,
    map_members,
    new_counter,
    owned_by,
    reduce_members,
    require_optimizer,
    trained_part,
    tree_like,
    wide_zeros,
    widened,
    with_leaves,
    zero_unless,
)
from tdfunc.transforms.grad import has_gradient
from tdfunc.tree.base import Tree
from tdfunc.tree.pytrees import as_tree, protected
from tdfunc.tree.reductions import vector_norm

# Changing the gradients before an optimizer sees them.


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


# The norm of each member's gradients, and clipping by it.

G = TypeVar("G")


def _norm(rows: Tensor) -> Tensor:
    # Given `dim=-1`, torch 2.10 traces a wrong shape if that dim has size 1.
    return vector_norm(rows, dim=[rows.ndim - 1], dtype=widened(rows.dtype))


def global_norm(tree: object) -> Tensor:
    """The 2-norm of all floating-point leaves together, for each member.

    >>> tdfunc.optim.global_norm(tdfunc.freeze({"a": [3.0, 0.3], "b": [4.0, 0.4]}, [2]))
    tensor([5.0000, 0.5000])

    Args:
        tree: A tree whose batch dims count the members, or any other pytree.

    Returns:
        A tensor shaped like the batch size, in at least single precision.
    """
    node = as_tree(tree)[0]
    norm = reduce_members(_norm, node, batch_of(node))
    return torch.zeros(batch_of(node), device=node.device) if norm is None else norm


def _scaled(scale: Tensor, x: Tensor) -> Tensor:
    return (densified(x) * scale.to(x.device)).to(x.dtype) if has_gradient(x) else x


def clip_by_global_norm(grads: G, max_norm: Value) -> G:
    """Scale each member's gradients down to a joint 2-norm of at most `max_norm`, as `clip_grad_norm_` does.

    >>> grads = tdfunc.freeze({"a": [3.0, 0.3], "b": [4.0, 0.4]}, [2])
    >>> tdfunc.optim.clip_by_global_norm(grads, 1.0)["a"]
    tensor([0.6000, 0.3000])

    Args:
        grads: A tree whose batch dims count the members, or any other pytree.
        max_norm: A number, or a tensor shaped like the batch size.

    Returns:
        Gradients with the structure and dtypes of `grads`. Sparse ones come back dense.
    """
    tree, restore = as_tree(grads)
    norm = global_norm(tree)
    limit = for_members("max_norm", checked("max_norm", max_norm), batch_of(tree), norm.device)
    scale = (limit / (norm + 1e-6)).clamp_max(1).to(norm.dtype)
    return restore(map_members(_scaled, scale, tree))


# A different optimizer for each group of parameters.


def _one_member(leaf: Any, batch_dims: int) -> Tensor:
    """The first member's tensor. For ragged rows, it is the first row that holds floats."""
    if isinstance(leaf, Ragged):
        leaf, batch_dims = next(sample for sample in leaf._samples() if has_gradient(sample[0]))
    elif leaf.is_nested:
        return leaf.unbind()[0]
    return leaf.new_empty(leaf.shape[batch_dims:]) if 0 in leaf.shape else leaf[(0,) * batch_dims]


def _part(tree: Tree, paths: Collection[Path]) -> Tree:
    return divide(tree, lambda path, _: path in paths)[0]


def _unchanged(tree: Tree) -> Tree:
    return tree


class Groups(Optimizer):
    def __init__(self, optimizers: dict[str, Optimizer | None], label: Callable[[Path, Tensor], str]) -> None:
        self._optimizers, self._label = optimizers, label

    def __repr__(self) -> str:
        return f"groups({self._optimizers!r}, {getattr(self._label, '__name__', self._label)})"

    def _groups(self, params: Tree) -> dict[str, tuple[Optimizer, set[Path]]]:
        """Each group that is trained and not empty, with its optimizer and the paths of its parameters."""
        paths: dict[str, set[Path]] = {name: set() for name in self._optimizers}
        for path, leaf in walk(params):
            if has_gradient(leaf):
                name = self._label(path, _one_member(leaf, len(batch_of(params))))
                if not isinstance(name, str) or name not in paths:
                    raise KeyMismatchError(
                        f"label gave {name!r} for {show(path)}, but the groups are {list(paths)}. Add that group, "
                        "with None as its optimizer to freeze it."
                    )
                paths[name].add(path)
        return {name: (opt, paths[name]) for name, opt in self._optimizers.items() if opt is not None and paths[name]}

    def _init(self, params: Tree, restore: Restore) -> State:
        states = {
            name: tree_like(params, optimizer._init(packed_as(params, _part(params, paths)), _unchanged))
            for name, (optimizer, paths) in self._groups(params).items()
        }
        return {"step": new_counter(params), "groups": tree_like(params, states)}

    def _step(self, params: Tree, grads: Tree, state: State, restore: Restore) -> tuple[Tree, State]:
        if sorted(state.keys()) != ["groups", "step"]:
            raise self._foreign_state(state, ["step", "groups"])
        groups, states = self._groups(params), dict_of(state["groups"])
        if sorted(states.keys()) != sorted(groups.keys()):
            raise self._foreign_state(states, groups)
        gradients_by_path(params, grads)  # raises for a gradient that would land in no group
        leaves = {}
        for name, (optimizer, paths) in groups.items():
            try:
                own = packed_as(params, _part(params, paths))
                new, entries = optimizer._step(own, _part(grads, paths), dict_of(states[name]), _unchanged)
            except Exception as error:
                error.add_note(f"in the group {name!r}")
                raise
            states[name] = tree_like(params, entries)
            leaves.update(dict(walk(new)))
        return with_leaves(params, leaves), {"step": state["step"] + 1, "groups": tree_like(params, states)}


def groups(optimizers: Mapping[str, Optimizer | None], label: Callable[[Path, Tensor], str]) -> Optimizer:
    """Train each group of parameters with its own optimizer, or freeze it.

    >>> from tdfunc import optim
    >>> params = tdfunc.freeze({"body": {"w": [1.0]}, "head": {"w": [1.0]}})
    >>> opt = optim.groups({"head": optim.sgd(0.5), "body": None}, lambda path, leaf: path[0])
    >>> opt.step(params, params, opt.init(params))[0].to_dict()
    {'body': {'w': tensor([1.])}, 'head': {'w': tensor([0.5000])}}

    Args:
        optimizers: An optimizer for each group's name. `None` freezes a group, which then needs no gradients.
        label: Takes the path of a floating-point leaf, as a tuple of strings, and the leaf without its batch dims, and
            returns the name of its group. It runs at every step, so decide by path, shape or dtype, and not by value.

    Returns:
        An optimizer whose state has each group's own under `("groups", name)`.
    """
    if not isinstance(optimizers, Mapping) or not callable(label):
        raise TypeError("groups takes a dict from names to optimizers, and a function label(path, leaf).")
    for name, optimizer in optimizers.items():
        if not isinstance(name, str):
            raise TypeError(f"the name of a group is a string, not {name!r}.")
        if optimizer is not None:
            require_optimizer(optimizer, f"the group {name!r}")
    return Groups(dict(optimizers), label)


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


def _chosen_at(mask: Tensor, paths: Collection[Path], tree: Tree, other: Tree) -> Tree:
    """`tree`, whose leaves at `paths` are those of `other` for the members where `mask` does not hold."""
    return with_leaves(tree, dict(walk(choose(mask, _part(tree, paths), _part(other, paths))))) if paths else tree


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
        means = map_members(_mean, count, total)
        new, stepped = self._step_where(due, params, means, inner, restore)
        if missing:  # a parameter that has gathered no gradient takes its part of a step without one
            present = divide(means, lambda path, _: path not in missing)[0]
            idle = tree_like(params, self._step_where(due, params, present, inner, restore)[1])
            after = _with_new_counts(tree_like(params, stepped), idle)
            for path in missing:
                if (largest := largest_magnitude(_part(total, [path]), batch_of(total))) is not None:
                    new = _chosen_at(largest != 0, [path], new, params)
                    after = _chosen_at(largest != 0, owned_by(after, params, path), after, idle)
            stepped = dict_of(after)
        return new, self._joined(stepped, torch.where(due, 0, count), zero_unless(~due, total))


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
            is missing counts as zero, and a parameter that has gathered none sits that step out.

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
