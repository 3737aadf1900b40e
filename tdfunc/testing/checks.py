"""The laws of the transforms, tried on a user's own function."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from tdfunc.core.node import Node
from tdfunc.core.traverse import tensors_in, walk
from tdfunc.debug import eager
from tdfunc.errors import show
from tdfunc.leaves.entry import Entry
from tdfunc.testing.assertions import Relative, assert_close
from tdfunc.testing.precision import KeepDouble
from tdfunc.transforms.jit import jit
from tdfunc.transforms.stacking import stack_outputs
from tdfunc.transforms.vmap import Dims, mapped_size, rows_at, vmap
from tdfunc.tree.pytrees import PyTree, map_structure, map_tensors, protected, zip_structures

#: How many elements of each tensor `check_grads` moves, one at a time.
_ELEMENTS = 32
_STEP = 1e-6


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _floats(value: PyTree) -> list[tuple[tuple[str, ...], Tensor]]:
    """The floating-point and complex tensors in a pytree, with their paths."""
    found = []

    def note(path: tuple[str, ...], leaf: Any) -> Any:
        for below, entry in walk(leaf) if isinstance(leaf, Node) else [((), leaf)]:
            if isinstance(entry, (Tensor, Entry)):
                found.extend([(path + below, x) for x in tensors_in(entry) if _is_inexact(x)])
        return leaf

    zip_structures(note, [value])
    return found


def _with_floats(args: PyTree, floats: Sequence[Tensor]) -> PyTree:
    """A copy of `args` that a function may write into, with copies of `floats` in the places that `_floats` lists."""
    given, unpacked = iter(floats), map_structure(lambda x: x._copy() if isinstance(x, Node) else x, args)
    return map_tensors(lambda x: (next(given) if _is_inexact(x) else x).clone(), unpacked)


def _copied(args: PyTree) -> PyTree:
    return map_tensors(lambda x: x.detach().clone(), args)


def _repeatable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, drawing the same numbers from torch's generators on every call, and leaving those as they were."""

    def call(*args: Any) -> Any:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
            return fn(*args)

    return call


def _argument(path: tuple[str, ...]) -> str:
    return f"argument {path[0]}" + (f" at {show(path[1:])}" if path[1:] else "")


def _elements(x: Tensor) -> Tensor:
    """The real numbers in a tensor, in a flat view of it if it is contiguous."""
    x = x.values() if x.is_nested else x
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).reshape(-1)


def _terms(result: PyTree) -> Tensor:
    """All finite numbers in a result, each times a fixed random weight. Their sum is what gets differentiated."""
    flat = [_elements(x).cpu().double() for _, x in sorted(_floats(result), key=lambda item: item[0])]
    numbers = torch.cat([torch.zeros(0, dtype=torch.float64, device="cpu"), *flat])
    weights = torch.rand(len(numbers), generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
    return numbers.masked_fill(numbers.isinf(), 0) * (weights + 0.5 if len(numbers) > 1 else 1)


@torch.enable_grad()
def _gradients(fn: Callable[..., Any], args: PyTree, create_graph: bool = False) -> list[Tensor]:
    """The gradients of the sum of `_terms`, one for each of `_floats(args)`."""
    inputs = [x if create_graph and x.requires_grad else x.detach().requires_grad_() for _, x in _floats(args)]
    total = _terms(fn(*_with_floats(args, inputs))).sum()
    if not inputs or not total.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    # Given tensors, torch would set `KeepDouble` aside for the backward pass, which may run the user's code too.
    edges, one = [get_gradient_edge(x) for x in inputs], torch.ones_like(total)
    found = torch.autograd.grad([get_gradient_edge(total)], edges, [one], create_graph=create_graph, allow_unused=True)
    return [torch.zeros_like(x) if gradient is None else gradient for x, gradient in zip(inputs, found, strict=True)]


def _tolerances(values: PyTree, options: dict[str, Any]) -> dict[str, Any]:
    """By default, half the digits of the coarsest dtype must agree, since a transform may add in another order."""
    rtol = max([torch.finfo(x.dtype).eps for _, x in _floats(values)], default=0.0) ** 0.5
    return {"rtol": rtol, "atol": Relative(rtol / 10), "equal_nan": True} | options


def _check_same_gradients(
    fn: Callable[..., Any], reference: Callable[..., Any], args: PyTree, problem: str, options: dict[str, Any]
) -> None:
    expected = _gradients(reference, args)
    for (path, _), ours, theirs in zip(_floats(args), _gradients(fn, args), expected, strict=True):
        assert_close(ours, theirs, msg=f"{problem} in the gradient of {_argument(path)}", **options)


def check_vmap(fn: Callable[..., Any], *args: Any, in_dims: Dims = 0, grads: bool = True, **options: Any) -> None:
    """Check that `vmap(fn)` gives the results and gradients of a loop over the rows.

    >>> tree = tdfunc.freeze({"x": torch.randn(4, 3)}, [4])
    >>> tdfunc.testing.check_vmap(lambda row, w: row["x"] @ w, tree, torch.ones(3), in_dims=(0, None))

    Args:
        fn: The function of one row.
        args: Its arguments, with at least one row. They are copied, so `fn` may write into them.
        in_dims: As for `vmap`.
        grads: `False` leaves the gradients out, for a function that has none.
        options: `rtol`, `atol` and the other keywords of `assert_close`. By default half the digits must agree.

    Raises:
        AssertionError: With the path of the first result or gradient that differs.
    """
    if not (size := mapped_size(args, in_dims)):
        raise ValueError("check_vmap needs at least one row to loop over. In a strategy, pass min_side=1.")

    def looped(*args: Any) -> Any:
        rows = [map_structure(lambda x, dim, i=i: rows_at(x, dim, i), args, in_dims) for i in range(size)]
        return stack_outputs([fn(*map_tensors(torch.clone, row)) for row in rows])

    mapped, expected = vmap(fn, in_dims), looped(*_copied(args))
    options = _tolerances((args, expected), options)
    assert_close(mapped(*_copied(args)), expected, msg="vmap differs from a loop", **options)
    if grads:
        _check_same_gradients(mapped, looped, args, "vmap differs from a loop", options)


def check_jit(fn: Callable[..., Any], *args: Any, compile: bool = True, grads: bool = True, **options: Any) -> None:
    """Check that `jit(fn)` gives the results, writes and gradients of `fn`, on the call that traces and on the next.

    >>> tdfunc.testing.check_jit(lambda t: t.exp() * 2, tdfunc.freeze({"x": torch.randn(3)}), compile=False)

    Args:
        fn: The function. It is called several times, so it should change nothing but its arguments.
        args: Its arguments. They are copied, so `fn` may write into them.
        compile: As for `jit`. `False` checks the trace alone, and saves the seconds that each new shape takes.
        grads: `False` leaves the gradients out, for a function that has none.
        options: `rtol`, `atol` and the other keywords of `assert_close`. By default half the digits must agree.

    Raises:
        AssertionError: With the path of the first result, argument or gradient that differs.
    """
    jitted, fn = _repeatable(jit(fn, compile=compile)), _repeatable(fn)
    expected = fn(*protected(written := _copied(args)))  # keys that are set stay inside, as under every transform
    options = _tolerances((args, expected), options)
    for call in ("first", "second"):
        problem = f"jit differs from plain Python on its {call} call"
        assert_close(jitted(*(ours := _copied(args))), expected, msg=problem, **options)
        assert_close(ours, written, msg=f"{problem}, in what it writes into the arguments", **options)
    if grads:
        _check_same_gradients(jitted, fn, args, "jit differs from plain Python", options)


def _places_to_move(gradient: Tensor) -> list[int]:
    """All elements of a small tensor. Of a large one, the steepest and as many at random."""
    if len(gradient) <= _ELEMENTS:
        return list(range(len(gradient)))
    drawn = torch.randperm(len(gradient), generator=torch.Generator().manual_seed(0), device="cpu")
    return gradient.abs().topk(_ELEMENTS // 2).indices.tolist() + drawn[: _ELEMENTS // 2].tolist()


def _slopes(terms_at: Callable[[float], Tensor], x: float, middle: Tensor) -> Iterator[tuple[float, float, float]]:
    """The lesser and the greater slope on the two sides of `x`, and their rounding error, for ever shorter steps."""
    for step in (_STEP * max(abs(x), 1), _STEP * min(abs(x) or 1, 1) / 10, _STEP * min(abs(x) or 1, 1) / 1000):
        sides = [moved for moved in (x - step, x + step) if moved != x]
        slopes = [float((terms_at(moved) - middle).sum()) / (moved - x) for moved in sides]
        if finite := [slope for slope in slopes if abs(slope) < torch.inf]:  # one side may lie outside the domain
            yield min(finite), max(finite), 16 * torch.finfo(torch.float64).eps * float(middle.abs().sum()) / step


def _other_slope(
    slope: float, measured: Iterator[tuple[float, float, float]], rtol: float, atol: float
) -> float | None:
    """What finite differences give, if that refutes `slope`. At a kink, all between the two sides are right."""
    others: list[float] = []
    for least, most, noise in measured:
        margin, other = atol + rtol * abs(slope) + noise, (least + most) / 2
        is_telling = not others or noise < abs(slope) / 100  # or the noise of a short step would excuse anything
        if is_telling and least - margin <= slope <= most + margin:
            return None
        if len(others) == 2 and abs(other) > 50 * max(abs(others[-1]), noise):  # a jump, which has no slope
            return None
        others.append(other)
    return others[0] if others else None


def _check_slopes(fn: Callable[..., Any], args: PyTree, what: str, rtol: float, atol: float) -> None:
    paths, floats = zip(*_floats(args), strict=True)
    middle = _terms(fn(*_with_floats(args, floats))).detach()
    for n, gradient in enumerate(_gradients(fn, args)):
        where, flat = f"the {what} of {_argument(paths[n])}", _elements(gradient)
        if not flat.isfinite().all():
            raise AssertionError(f"{where} is not finite: {gradient}")
        for i in _places_to_move(flat):

            def terms_at(x: float, n: int = n, i: int = i) -> Tensor:
                _elements(moved := floats[n].clone(memory_format=torch.contiguous_format))[i] = x
                return _terms(fn(*_with_floats(args, [*floats[:n], moved, *floats[n + 1 :]]))).detach()

            slope = float(flat[i])
            found = _other_slope(slope, _slopes(terms_at, float(_elements(floats[n])[i]), middle), rtol, atol)
            if found is not None:
                raise AssertionError(f"{where} is wrong in element {i}: it is {slope:.6g}, and the slope {found:.6g}.")


def check_grads(fn: Callable[..., Any], *args: Any, order: int = 1, rtol: float = 1e-4, atol: float = 1e-6) -> None:
    """Check the gradients of `fn` against finite differences, in float64.

    >>> tdfunc.testing.check_grads(lambda t: t["x"].sin(), tdfunc.freeze({"x": [1.0, 2.0]}), order=2)
    >>> tdfunc.testing.check_grads(lambda t: t["x"] * t["x"].detach(), tdfunc.freeze({"x": 3.0}))
    Traceback (most recent call last):
    AssertionError: the gradient of argument 0 at 'x' is wrong in element 0: it is 3, and the slope 6.

    A result with several numbers is summed with fixed random weights. Up to 32 elements of each tensor are moved. At a
    kink, any gradient between the two slopes is right. A gradient that is NaN or infinite is always wrong.

    Args:
        fn: Gives the same pytree of tensors for the same arguments. Each call draws the same numbers from torch's
            generator. Tensors that it closes over are widened where they meet float64, and jitted functions run as
            plain Python.
        args: Its arguments. Their floating-point tensors are converted to float64, and all are checked.
        order: Check derivatives up to this order.
        rtol: How far off a gradient may be, relative to its size, beyond the rounding of the differences.
        atol: The same, in absolute terms.

    Raises:
        AssertionError: With the argument and the path of the first wrong gradient.
    """
    if order < 1:
        raise ValueError(f"order is 1 or more, not {order}.")
    with eager(), KeepDouble():
        _check_derivatives(_repeatable(fn), args, order, rtol, atol)


def _check_derivatives(fn: Callable[..., Any], args: PyTree, order: int, rtol: float, atol: float) -> None:
    wide = [x.detach().to(torch.promote_types(x.dtype, torch.float64)) for _, x in _floats(args)]
    args = _with_floats(args, wide)
    results, again = _floats(fn(*_copied(args))), _floats(fn(*_copied(args)))
    if not wide or not results:
        raise TypeError("check_grads needs floating-point tensors among the arguments, and in the result.")
    if all([_elements(x).dtype != torch.float64 for _, x in results]):
        raise TypeError(f"the result is {results[0][1].dtype}, which is too coarse for finite differences.")
    for path, x in results:
        place = f"the result at {show(path)}" if path else "the result"
        if x.isnan().any():
            raise AssertionError(f"{place} has NaN, and so no gradient: {x}")
    problem = "two calls with the same arguments differ, so there is no slope to measure"
    assert_close(dict(again), dict(results), msg=problem, rtol=1e-10, atol=1e-12)
    names = itertools.chain(["gradient"], (f"derivative of order {n}" for n in itertools.count(2)))
    for what in itertools.islice(names, order):
        _check_slopes(fn, args, what, rtol, atol)
        fn = _differentiated(fn)


def _differentiated(fn: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    return lambda *args: _gradients(fn, args, create_graph=True)
