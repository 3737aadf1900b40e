"""Functions whose gradient the user gives.

The user's `forward` runs in place, under the running transforms, on inputs that are constant to the innermost level of
differentiation. Its results then get `backward` as their backward pass at that level. Outer levels differentiate both
functions as they do any code.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.errors import MismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.entry import unwrap
from tdfunc.tracing import context
from tdfunc.tracing.flattening import leaves_by_path
from tdfunc.tracing.idle_members import OnlySomeMembers
from tdfunc.tracing.wrappers import Kind, Transforms, at_level, kind_of, layers_of
from tdfunc.transforms.grad import has_gradient
from tdfunc.transforms.traced_loops import tensors_by_path, tensors_like, with_tensors
from tdfunc.transforms.vmap import vmap
from tdfunc.tree.pytrees import PyTree, describe, map_tensors, protected, tensors_of

P = ParamSpec("P")
R = TypeVar("R")


class CustomVJP(Generic[P, R]):
    """What `custom_vjp` returns."""

    def __init__(self, fn: Callable[P, R]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._name = fn, getattr(fn, "__name__", type(fn).__name__)
        self._rule: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, forward: Callable[P, tuple[R, Any]], backward: Callable[[Any, R], Sequence[Any]]) -> None:
        """Give the function its gradient.

        Args:
            forward: Takes the function's arguments. Returns its result, and any pytree of residuals.
            backward: Takes the residuals and the result's gradient. Returns a tuple with the gradient of each argument,
                in that argument's structure. `None` stands for zeros, and for what is no floating-point tensor.
        """
        if not (callable(forward) and callable(backward)):
            raise TypeError("defvjp takes two functions, forward and backward.")
        self._rule = forward, backward

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():  # it cannot follow what is done to the transforms below
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if self._rule is None:
            raise RuntimeError(f"{self._name} has no gradient yet. Call {self._name}.defvjp(forward, backward) first.")
        given = _positional(self._fn, args, kwargs) if kwargs else args
        kinds = [kind_of(x) for x in tensors_of(given)]
        tracked = _tracked_levels(kinds)
        if max([level for kind in kinds for level, _ in kind.tangents], default=-1) > max(tracked, default=-1):
            raise TypeError(
                f"forward mode cannot pass through {self._name}, which custom_vjp has given only a backward pass. Use "
                "tdfunc.grad or torch.func.jacrev."
            )
        if not tracked:
            result = self._fn(*protected(given))  # type: ignore[call-arg]
            self._refuse_closed_over(tensors_of(result), frozenset())
            return result
        return self._with_backward(given, tracked)

    def _refuse_closed_over(self, results: list[Tensor], allowed: frozenset[int]) -> None:
        if _tracked_levels(list(map(kind_of, results))) - allowed:
            raise RuntimeError(
                f"{self._name} has a custom_vjp, but closes over a tensor that needs a gradient, for which its "
                "backward gives none. Pass that tensor as an argument, or detach it."
            )

    def _with_backward(self, args: tuple[Any, ...], tracked: frozenset[int]) -> Any:
        assert self._rule is not None
        (forward, backward), level = self._rule, max(tracked)
        inner = Transforms(floor=level)
        inputs = list(map(context.captured, tensors_like(args, args)))
        input_kinds = [_mapped_in(inner, [x]) for x in inputs]
        operands = inner.unwrap(inputs, input_kinds)[level]
        constants = inner.wrap([_constant_at(x, level) for x in operands], input_kinds)
        pair = forward(*with_tensors(args, constants))
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise TypeError(f"the forward of {self._name} returns (result, residuals), not {describe(pair)}.")
        result, residuals = pair
        outputs, kept = [
            list(map(context.captured, each)) for each in (tensors_like(result, result), tensors_of(residuals))
        ]
        self._refuse_closed_over(outputs + kept, tracked - {level})
        present = context.present_members()
        kept += [] if present is None else [present]
        # Each member has a gradient of its own, also for a result that they all share.
        output_kinds = [Kind(frozenset(inner.sizes))] * len(outputs)
        kept_kinds = [_mapped_in(inner, [x]) for x in kept]
        layouts = [(x.shape, x.dtype, x.device) for x in outputs]
        # Only their forms are needed later, and the tensors must not be kept alive.
        result_form, residuals, args = map_tensors(_form, (result, residuals, args))
        has_idle_members = present is not None

        def for_one_member(*tensors: Tensor) -> list[Tensor]:
            gradients, own = tensors[: len(layouts)], iter(tensors[len(layouts) :])
            tracer = context.current.tracer
            with contextlib.nullcontext() if tracer is None else tracer.users_code():
                with OnlySomeMembers(tensors[-1]).running() if has_idle_members else contextlib.nullcontext():
                    found = backward(
                        map_tensors(lambda _: next(own), residuals), with_tensors(result_form, gradients, False)
                    )
                    return _checked_gradients(self._name, found, args)

        def backward_pass(saved: Sequence[Tensor], needed: Sequence[bool], given: Sequence[Tensor | None]) -> Any:
            if any([x is not None for x in given[len(layouts) :]]):
                raise RuntimeError(
                    f"autograd cannot differentiate the gradient of {self._name} again, since it has a custom_vjp. "
                    "Nest tdfunc.grad for higher derivatives."
                )
            sizes = inner.mapped_sizes(output_kinds[0])
            gradients = [
                torch.zeros([*sizes, *shape], dtype=dtype, device=device) if x is None else x
                for x, (shape, dtype, device) in zip(given, layouts, strict=False)
            ]
            run, levels = for_one_member, sorted(output_kinds[0].mapped)
            for own in reversed(levels):
                run = vmap(run, tuple([0 if own in kind.mapped else None for kind in output_kinds + kept_kinds]))
            found = run(*[next(layers_of(x))[1] for x in (*gradients, *saved)])  # without ended transforms' wrappers
            shared_dims = [[i for i, own in enumerate(levels) if own not in kind.mapped] for kind in input_kinds]
            totals = [x.sum(dims) if dims else x for x, dims in zip(found, shared_dims, strict=True)]
            return [x if is_needed else None for x, is_needed in zip(totals, needed, strict=True)]

        parts = inner.unwrap(outputs + kept, output_kinds + kept_kinds)[level]
        with _torch.only_up_to(level):
            parts = [x.clone() for x in parts]
            is_tracked = list(map(has_gradient, parts))
            parts = _torch.attach_backward(operands, parts, is_tracked, parts[len(outputs) :], backward_pass)
        return with_tensors(
            result, inner.wrap(parts[: len(outputs)], output_kinds, track=lambda _, parts, kinds: parts)
        )


def _positional(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    bound = inspect.signature(fn).bind(*args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise TypeError(f"a function with a custom_vjp takes no keyword-only arguments, but got {list(bound.kwargs)}.")
    return bound.args


def _tracked_levels(kinds: Sequence[Kind]) -> frozenset[int]:
    return frozenset().union(*[kind.tracked for kind in kinds]) if torch.is_grad_enabled() else frozenset()


def _mapped_in(transforms: Transforms, tensors: Sequence[Tensor]) -> Kind:
    return Kind(frozenset([level for x in tensors for level in kind_of(x).mapped if level in transforms.sizes]))


def _constant_at(x: Tensor, level: int) -> Tensor:
    """`x` without its history at one level of differentiation, its innermost."""
    with _torch.only_up_to(0) if level == 0 else _torch.without_transforms():
        return x.detach() if level == 0 else _torch.wrap_for_grad(at_level(x, level - 1), level)


def _form(x: Tensor) -> Tensor:
    """A tensor with the shape and dtype of `x`, and no memory."""
    with _torch.outside_modes():
        return torch.zeros((), dtype=x.dtype, device=x.device).expand(x.shape)


def _checked_gradients(name: str, found: PyTree, args: tuple[Any, ...]) -> list[Tensor]:
    """A gradient for each of the arguments' tensors, from what `backward` has returned."""
    count = len(args)
    if not isinstance(found, (tuple, list)) or len(found) != count:
        raise MismatchError(
            f"the backward of {name} must return a tuple with a gradient for each of its {count} arguments, not "
            f"{describe(found)}. Give None for one that has none, and (g,) for a single one."
        )
    given, own_leaves = leaves_by_path(tuple(found)), leaves_by_path(args)
    nones = [path for path, leaf in given.items() if unwrap(leaf) is None]

    def refuse(path: Path, problem: str) -> MismatchError:
        place = f"argument {path[0]}" + (f" at {show(path[1:])}" if path[1:] else "")
        return MismatchError(f"the backward of {name} gives {place} {problem}. Match the argument, or give None.")

    for path in given.keys() - own_leaves.keys():
        if not any([own[: len(path)] == path for own in own_leaves if path in nones]):
            raise refuse(path, "a gradient, but the argument has no tensor there")
    gradients = []
    for path, x in tensors_by_path(args).items():
        gradient = given.get(path)
        if not has_gradient(x) or any([path[: len(own)] == own for own in nones]):
            gradient = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
        if not isinstance(gradient, Tensor) or gradient.shape != x.shape:
            raise refuse(path, f"{describe(gradient) if path in given else 'no gradient'}, where it has {describe(x)}")
        gradients.append(gradient.to(x.dtype))
    return gradients


def custom_vjp(fn: Callable[P, R]) -> CustomVJP[P, R]:
    """Give `fn` a gradient of your own, as for an implicit layer or a straight-through estimator.

    >>> rounded = tdfunc.custom_vjp(torch.round)
    >>> rounded.defvjp(lambda x: (x.round(), None), lambda residuals, g: (g,))
    >>> tdfunc.value_and_grad(lambda x: 3 * rounded(x))(torch.tensor(1.4))
    (tensor(3.), tensor(3.))

    `fn` runs where no gradient is needed, and `forward` where one is. Both, and `backward`, may use transforms and
    loops. A tensor that needs a gradient must be an argument: closing over one raises.

    Args:
        fn: Takes and returns any pytrees. Values that are no tensors pass through.

    Returns:
        A function like `fn`. Call its `defvjp(forward, backward)` before you use it.
    """
    if not callable(fn):
        raise TypeError(f"custom_vjp takes a function, not {describe(fn)}.")
    return CustomVJP(fn)
