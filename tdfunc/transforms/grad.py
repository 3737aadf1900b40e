"""Gradients with respect to trees, from the parts of `torch.func.vjp`, whose pytree handling outweighs small models."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, overload

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.core.node import Node
from tdfunc.core.packed import is_packed, parts_of
from tdfunc.core.traverse import divide
from tdfunc.errors import MismatchError
from tdfunc.leaves.entry import Viewing
from tdfunc.leaves.plain import may_be_differentiated
from tdfunc.leaves.ragged import Ragged
from tdfunc.stand_ins import standing_in
from tdfunc.tracing.context import captured, current
from tdfunc.tracing.stand_in_table import call_directly
from tdfunc.tree.pytrees import (
    PyTree,
    map_structure,
    map_tensors,
    named_after,
    protected,
    refuse_hidden_tensors,
    tensors_of,
)

P = ParamSpec("P")
V = TypeVar("V")
Aux = TypeVar("Aux")

_NO_HOOKS = (
    "tdfunc.grad cannot run with saved tensor hooks, as torch.utils.checkpoint uses them. Use tdfunc.checkpoint."
)


def _without_foreign_hooks() -> contextlib.AbstractContextManager[None]:
    """Only the saved-tensor hooks of `tdfunc.checkpoint` know of the wrappers that `grad` puts around tensors."""
    if not torch.compiler.is_compiling() and current.is_checkpointing:
        return contextlib.nullcontext()
    return torch.autograd.graph.disable_saved_tensors_hooks(_NO_HOOKS)


def has_gradient(leaf: Any) -> bool:
    """Whether a leaf holds floating-point or complex numbers."""
    if isinstance(leaf, Ragged):
        return any([has_gradient(entry) for entry, _ in leaf._samples()])
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _prepared(value: Any) -> Any:
    """A packed tree stays packed only if its gradient will have the same layout."""
    if isinstance(value, Node) and is_packed(value):
        return value if all([has_gradient(part) for part in parts_of(value).values()]) else value._copy()
    refuse_hidden_tensors(value)
    return value


def differentiable(value: Any) -> Any:
    """The part of a tree that has gradients. Anything else without one becomes `None`."""
    if isinstance(value := _prepared(value), Node):
        return value if is_packed(value) else divide(value, lambda _, leaf: has_gradient(leaf))[0]
    return value if has_gradient(value) else None


def collect(value: PyTree, wanted: Callable[[Tensor], bool]) -> list[Tensor]:
    """The `wanted` tensors, or buffers, in `value`."""
    return [x for x in tensors_of(value) if wanted(x)]


def _loss(out: Any, has_aux: bool) -> Tensor:
    if has_aux and (not isinstance(out, tuple) or len(out) != 2):
        raise TypeError(f"with has_aux=True the function returns (value, aux), not a {type(out).__name__}.")
    loss = out[0] if has_aux else out
    if not isinstance(loss, Tensor) or loss.ndim or not loss.is_floating_point():
        got = f"{loss.dtype} of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise MismatchError(f"a gradient needs a real scalar tensor, not {got}. Reduce it, vmap, or pass has_aux=True.")
    return loss


def _has_custom_backward(loss: Tensor) -> bool:
    """Whether a custom `autograd.Function` helped to make `loss`.

    A backward pass is quicker once the transform has ended, but custom code in it could then use no other transform.
    """
    seen, nodes = set(), [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                return True
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
    return False


def _filled(template: Any, gradients: Iterator[Tensor]) -> Any:
    filled = map_tensors(lambda x: next(gradients) if has_gradient(x) else x, template)
    # autograd may give one tensor, or an expanded one, for several inputs, which a write in place would trip over.
    return filled._map(torch.clone) if isinstance(filled, Node) and not filled._frozen else filled


@overload
def value_and_grad(
    fn: Callable[Concatenate[V, P], Tensor], argnums: Literal[0] = 0, has_aux: Literal[False] = False
) -> Callable[Concatenate[V, P], tuple[Tensor, V]]: ...
@overload
def value_and_grad(
    fn: Callable[Concatenate[V, P], tuple[Tensor, Aux]], argnums: Literal[0] = 0, *, has_aux: Literal[True]
) -> Callable[Concatenate[V, P], tuple[tuple[Tensor, Aux], V]]: ...
@overload
def value_and_grad(
    fn: Callable[..., object], argnums: int | tuple[int, ...] = 0, has_aux: bool = False
) -> Callable[..., PyTree]: ...
def value_and_grad(
    fn: Callable[..., Any], argnums: int | tuple[int, ...] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Turn `fn` into a function that gives its value and its gradients together.

    >>> params = tdfunc.freeze({"w": [1.0, 2.0], "steps": 7})
    >>> value, grads = tdfunc.value_and_grad(lambda p: p["w"].square().sum())(params)
    >>> value, grads.to_dict()
    (tensor(5.), {'w': tensor([2., 4.])})

    Args:
        fn: Returns a scalar tensor, or with `has_aux` a pair of that and anything else.
        argnums: Which arguments to differentiate. `grads` is shaped like that argument, or is a tuple if this is one.
            Leaves that have no gradient, such as integers and strings, are left out of it.
        has_aux: Whether `fn` returns a pair.

    Returns:
        A function with the arguments of `fn` that returns `(value, grads)`, or `((value, aux), grads)`.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        positions = [i + len(args) if i < 0 else i for i in ((argnums,) if isinstance(argnums, int) else argnums)]
        if not all([0 <= i < len(args) for i in positions]) or len(set(positions)) != len(positions):
            raise ValueError(f"argnums={argnums} must name distinct positional arguments, out of {len(args)}.")
        chosen = map_structure(_prepared, tuple([args[i] for i in positions]))
        given = iter(tensors_of(chosen))  # cutting ragged rows out inside the transform would wrap them
        inputs: list[Tensor] = []

        def track(_: Tensor) -> Tensor:
            x = next(given)
            if not has_gradient(x):
                return x
            inputs.append(_torch.track_for_grad(captured(x), level))
            return inputs[-1]

        with _without_foreign_hooks(), _torch.grad_level() as level:
            with torch.enable_grad():
                tracked = dict(zip(positions, map_tensors(track, chosen), strict=True))
                if not inputs:
                    raise ValueError(
                        f"argument {argnums} holds no floating-point tensor. Make one, as with "
                        "torch.tensor(0.1) or tensor.float(), or choose another argument with argnums."
                    )
                args = tuple([tracked[i] if i in tracked else protected(arg) for i, arg in enumerate(args)])
                kwargs = protected(kwargs) if kwargs else kwargs
                with standing_in():
                    out = fn(*args, **kwargs)
            loss = _loss(out, has_aux)
            value = map_tensors(Viewing(lambda x: _torch.unwrap_for_grad(x, level)), out)
            # torch.func.grad always records the backward pass, in case the gradient is differentiated again.
            again = torch.compiler.is_compiling() or may_be_differentiated(value[0] if has_aux else value)
            found = None
            if not torch.compiler.is_compiling() and _has_custom_backward(loss):
                with standing_in():
                    found = _torch.autograd_grad([loss], inputs, retain_graph=again, create_graph=again)
                found = [_torch.unwrap_for_grad(x, level) for x in found]
        gradients = iter(found or _torch.autograd_grad([loss], inputs, retain_graph=again, create_graph=again))
        grads = map_structure(lambda x: _filled(differentiable(x), gradients), chosen)
        return value, grads[0] if isinstance(argnums, int) else grads

    return named_after(fn, lambda *args, **kwargs: call_directly(run, *args, **kwargs))


@overload
def grad(
    fn: Callable[Concatenate[V, P], Tensor], argnums: Literal[0] = 0, has_aux: Literal[False] = False
) -> Callable[Concatenate[V, P], V]: ...
@overload
def grad(
    fn: Callable[Concatenate[V, P], tuple[Tensor, Aux]], argnums: Literal[0] = 0, *, has_aux: Literal[True]
) -> Callable[Concatenate[V, P], tuple[V, Aux]]: ...
@overload
def grad(
    fn: Callable[..., object], argnums: int | tuple[int, ...] = 0, has_aux: bool = False
) -> Callable[..., PyTree]: ...
def grad(fn: Callable[..., Any], argnums: int | tuple[int, ...] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Turn `fn` into a function that gives its gradients.

    >>> tdfunc.grad(lambda p, x: (p["w"] * x).sum())(tdfunc.freeze({"w": [1.0, 1.0]}), torch.tensor([3.0, 4.0]))["w"]
    tensor([3., 4.])

    Args:
        fn: Returns a scalar tensor, or with `has_aux` a pair of that and anything else.
        argnums: Which argument to differentiate, or a tuple of several. It may be a tree, a tensor or any pytree.
        has_aux: Whether `fn` returns a pair.

    Returns:
        A function with the arguments of `fn` that returns `grads`, or `(grads, aux)`. `grads` is shaped like the
        argument, or is a tuple if `argnums` is one. Leaves that have no gradient, such as integers and strings, are
        left out of a tree, and are `None` in other containers.
    """
    both = value_and_grad(fn, argnums, has_aux)

    def run(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return named_after(fn, run)
