"""Optimizers from a rule that a user writes for one member."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tdfunc.core.numbers import category
from tdfunc.core.packed import packed_alike, packed_as, parts_of, with_parts
from tdfunc.core.pairwise import map_nodes, pointwise
from tdfunc.core.traverse import batch_of, walk
from tdfunc.errors import KeyMismatchError, MismatchError
from tdfunc.optim.hyper import evaluated, for_members
from tdfunc.optim.optimizer import (
    Optimizer,
    Restore,
    State,
    as_wide,
    completed,
    dict_of,
    new_counter,
    owned_by,
    trained_part,
    tree_like,
    with_leaves,
)
from tdfunc.transforms.vmap import vmap
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict, freeze
from tdfunc.tree.pytrees import describe, map_structure, protected, tensors_of

#: What a rule keeps for one member: tensors, numbers and trees, by name.
OwnState: TypeAlias = Mapping[str, Any] | Tree | None


def _for_each_member(fn: Callable[..., Any], batch_dims: int) -> Callable[..., Any]:
    for _ in range(batch_dims):
        fn = vmap(fn, randomness="different")
    return fn


def _state_tree(state: object, made_by: str) -> FrozenTensorDict:
    if not isinstance(state, (Mapping, Tree)) and state is not None:
        raise TypeError(f"custom: the state from {made_by} must be a dict or a tree, not a {type(state).__name__}.")
    return freeze({} if state is None else state)


def _in_place_of(old: Tensor, new: Tensor, copy: bool = False) -> Tensor:
    """A result of the rule, with the dtype and device of what it replaces."""
    if new.shape != old.shape or category(new.dtype) > category(old.dtype):
        raise MismatchError(
            f"{old.dtype}{list(old.shape)} became {new.dtype}{list(new.shape)}. Keep each shape, and start a value "
            "as a float if it is to become one."
        )
    return new.to(old.device, old.dtype, copy=copy)


def _replaced(old: Tree, new: Tree, what: str) -> Tree:
    """`new` in the form of `old`. Raises unless they have the same keys and shapes."""
    try:
        if not packed_alike([old, new]):
            new = map_nodes(_in_place_of, [old, new])  # unlike `pointwise`, it does not broadcast
        # A rule may return its arguments, and a write into mutable ones must not reach the state.
        return packed_as(old, pointwise(functools.partial(_in_place_of, copy=True), (old, new)))
    except MismatchError as error:
        error.add_note(f"custom: step must return {what} like those that it was given.")
        raise


class Custom(Optimizer):
    def __init__(self, init: Callable[..., OwnState], step: Callable[..., Any], hyper: dict[str, Any]) -> None:
        super().__init__(hyper)
        self._init_member, self._step_member = init, step

    def __repr__(self) -> str:
        names = [getattr(fn, "__name__", repr(fn)) for fn in (self._init_member, self._step_member)]
        return f"custom({', '.join(names + [f'{name}={value!r}' for name, value in self._hyper.items()])})"

    def _init(self, params: Tree, restore: Restore) -> State:
        trained, batch, step = trained_part(params)._map(as_wide), batch_of(params), new_counter(params)
        if 0 in batch:  # torch's vmap cannot run most operations for no members
            own = _state_tree(self._init_member(trained.sum(tuple(range(len(batch))))), "init").expand(batch)
        else:
            own = _for_each_member(lambda p: _state_tree(self._init_member(p), "init"), len(batch))(trained)

        def copied(x: Tensor) -> Tensor:  # Python numbers have become tensors on the CPU
            return x.to(step.device if x.is_cpu else x.device, copy=True, memory_format=torch.contiguous_format)

        if "step" in dict_of(own):
            raise KeyMismatchError('custom: the state gets its "step" from the library. Rename or drop yours.')
        return {"step": step} | dict_of(freeze(own._map(copied), names=params.names))

    def _values(self, step: Tensor, dtype: torch.dtype) -> dict[str, Any]:
        """The hyperparameters at this step. Tensors have the batch size, and `dtype` if they hold floats."""

        def value_of(name: str, value: Any) -> Any:
            value = for_members(name, evaluated(name, value, step), tuple(step.shape), step.device)
            return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

        return {name: map_structure(functools.partial(value_of, name), value) for name, value in self._hyper.items()}

    def _step(self, params: Tree, grads: Tree, state: State, restore: Restore) -> tuple[Tree, State]:
        if "step" not in state:
            raise self._foreign_state(state, ["step"])
        trained = trained_part(params)
        grads, missing = completed(trained, params, grads)
        if 0 in batch_of(params):
            return protected(params), state
        double = any([x.dtype in (torch.float64, torch.complex128) for x in tensors_of(trained)])
        hyper = self._values(state["step"], torch.float64 if double else torch.float32)

        def step_member(params: Tree, grads: Tree, state: Tree, tensors: list[Tensor]) -> tuple[Tree, Tree]:
            mine = iter(tensors)
            values = map_structure(lambda value: next(mine) if isinstance(value, Tensor) else value, hyper)
            return self._checked_step(params, grads, state, values)

        step = _for_each_member(step_member, len(batch_of(params)))
        new, own = step(trained, grads, tree_like(params, state), tensors_of(hyper))
        if packed_alike([params, new]) and not missing:
            new = with_parts(params, dict(parts_of(new)))
        else:
            new = with_leaves(params, {path: leaf for path, leaf in walk(new) if path not in missing})
            before = tree_like(params, state)
            waiting = {kept for path in missing for kept in owned_by(own, params, path)}
            own = with_leaves(own, {kept: leaf for kept, leaf in walk(before) if kept in waiting})
        return new, {"step": state["step"] + 1} | dict_of(freeze(own, names=params.names))

    def _checked_step(self, params: Tree, grads: Tree, state: Tree, hyper: dict[str, Any]) -> tuple[Tree, Tree]:
        """The user's step for one member."""
        try:
            results = self._step_member(params._map(as_wide), grads._map(as_wide), state, **hyper)
        except KeyError as error:
            error.add_note(f"The state has {list(dict_of(state))}. Was it made by the init of {self!r}?")
            raise
        if not isinstance(results, tuple) or len(results) != 2 or not isinstance(results[0], (Mapping, Tree)):
            raise TypeError(f"custom: step must return (params, state), not {describe(results)}.")
        own = _state_tree(results[1], "step").exclude("step")
        return _replaced(params, freeze(results[0]), "parameters"), _replaced(state.exclude("step"), own, "a state")


def custom(
    init: Callable[[FrozenTensorDict], OwnState], step: Callable[..., tuple[Tree, OwnState]], **hyperparameters: Any
) -> Optimizer:
    """An optimizer from a rule that is written for one member, without batch dims.

    >>> def sign_step(params, grads, state, lr):
    ...     average = state["average"].lerp(grads, 0.1)
    ...     return params - average.sign() * lr, {"average": average}
    >>> opt = tdfunc.optim.custom(lambda params: {"average": params * 0}, sign_step, lr=torch.tensor([0.1, 0.5]))
    >>> params = tdfunc.freeze({"w": [1.0, 1.0]}, [2])
    >>> opt.step(params, params, opt.init(params))[0]["w"]
    tensor([0.9000, 0.5000])

    Both functions get the floating-point parameters as a frozen tree, whatever pytree the optimizer is given, and in
    at least single precision. For a population they run under `vmap`.

    Args:
        init: `init(params)` returns a dict of the tensors and trees to keep, or `None`.
        step: `step(params, grads, state, **hyperparameters)` returns the new parameters and such a dict, with the same
            keys and shapes. `state["step"]` is the number of steps taken. A missing gradient is given as zeros, and
            its parameter stays as it is, and so does what the state's trees have under that parameter's key.
        hyperparameters: A tensor with a value for each member, or a schedule, reaches `step` as this member's value
            at this step, alone or in a tuple. Anything else reaches it as it is.

    Returns:
        An optimizer whose state has `"step"` and the keys from `init`.
    """
    if not callable(init) or not callable(step):
        raise TypeError("custom takes two functions, init(params) and step(params, grads, state, **hyperparameters).")
    return Custom(init, step, hyperparameters)
