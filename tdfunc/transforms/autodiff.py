"""Gradients with respect to trees."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.core.packed import Packed
from tdfunc.core.ragged import Ragged
from tdfunc.transforms.partition import divide
from tdfunc.transforms.structure import map_tensors, over, protected


def has_gradient(leaf: Any) -> bool:
    """Whether a leaf holds floating-point or complex numbers."""
    if isinstance(leaf, Ragged):
        return any([has_gradient(entry) for entry, _ in leaf._samples()])
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _prepared(value: Any) -> Any:
    """A packed tree stays packed only if its gradient will have the same layout."""
    if isinstance(value, Node) and type(value._data) is Packed:
        return value if all([has_gradient(part) for part in value._data.parts.values()]) else value._copy()
    return value


def differentiable(value: Any) -> Any:
    """The part of a tree that has gradients. Anything else without one becomes `None`."""
    if isinstance(value := _prepared(value), Node):
        return value if type(value._data) is Packed else divide(value, lambda _, leaf: has_gradient(leaf))[0]
    return value if has_gradient(value) else None


def collect(value: Any, wanted: Callable[[Tensor], bool]) -> list[Tensor]:
    """The `wanted` tensors, or buffers, in `value`."""
    found = []

    def note(x: Tensor) -> Tensor:
        if wanted(x):
            found.append(x)
        return x

    map_tensors(note, value)
    return found


def _replace(value: Any, wanted: Callable[[Tensor], bool], tensors: list[Tensor]) -> Any:
    """The inverse of `collect`."""
    remaining = iter(tensors)
    return map_tensors(lambda x: next(remaining) if wanted(x) else x, value)


def value_and_grad(
    fn: Callable[..., Any], argnums: int | tuple[int, ...] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns `(value, grads)` of `fn`, or `((value, aux), grads)`.

    >>> params = tdfunc.freeze({"w": [1.0, 2.0], "steps": 7})
    >>> value, grads = tdfunc.value_and_grad(lambda p: p["w"].square().sum())(params)
    >>> value, grads.to_dict()
    (tensor(5.), {'w': tensor([2., 4.])})

    Args:
        fn: Returns a scalar tensor, or with `has_aux` a pair of that and anything else.
        argnums: Which arguments to differentiate. `grads` is shaped like that argument, or is a tuple if this is one.
            Leaves that have no gradient, such as integers and strings, are left out of it.
        has_aux: Whether `fn` returns a pair.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        given = (argnums,) if isinstance(argnums, int) else argnums
        positions = [i + len(args) if i < 0 else i for i in given]
        if not all([0 <= i < len(args) for i in positions]) or len(set(positions)) != len(positions):
            raise ValueError(
                f"argnums={argnums} must name distinct positional arguments, of which there are {len(args)}."
            )
        chosen = over(_prepared, tuple([args[i] for i in positions]))
        inputs = collect(chosen, has_gradient)
        if not inputs:
            raise ValueError(
                f"argument {argnums} holds no floating-point tensor to differentiate. Convert it with float()."
            )
        auxes = []

        def flat(tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            replaced = dict(zip(positions, _replace(chosen, has_gradient, tensors), strict=True))
            out = fn(
                *[replaced[i] if i in replaced else protected(arg) for i, arg in enumerate(args)],
                **(protected(kwargs) if kwargs else kwargs),
            )
            if not has_aux:
                return out, []
            if not isinstance(out, tuple) or len(out) != 2:
                raise TypeError(f"with has_aux=True the function returns (value, aux), not a {type(out).__name__}.")
            auxes.append(out[1])
            return out[0], collect(out[1], lambda _: True)

        gradients, (value, extras) = torch.func.grad_and_value(flat, has_aux=True)(inputs)
        grads = _replace(over(differentiable, chosen), has_gradient, gradients)
        if has_aux:
            value = value, _replace(auxes[0], lambda _: True, extras)
        return value, grads[0] if isinstance(argnums, int) else grads

    return run


def grad(fn: Callable[..., Any], argnums: int | tuple[int, ...] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that returns the gradients of `fn`, or `(grads, aux)`. The arguments are those of `value_and_grad`."""
    both = value_and_grad(fn, argnums, has_aux)

    def run(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return run
