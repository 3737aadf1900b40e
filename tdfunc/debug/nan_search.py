"""Finding the operation that makes the first NaN.

Each call of one of torch's functions is checked where the user makes it, above `vmap`, so that the member is known. Its
autograd nodes get hooks that check the gradients which leave them.
"""

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tdfunc import _torch
from tdfunc.graph.steps import Origin, tensors_among
from tdfunc.tracing import context
from tdfunc.tracing.effects import Place, fail_if
from tdfunc.tracing.reach import is_library
from tdfunc.tracing.refusals import user_line
from tdfunc.tracing.wrappers import Kind, Transforms, at_level, kind_of, layers_of

#: Functions whose results hold whatever was in memory, or that compute nothing of their own.
_UNCHECKED = frozenset(
    "empty_like new_empty new_empty_strided resize_ grad backward requires_grad_ __get__ __set__".split()
)
_SAMPLERS = frozenset({"tdfunc.random.samplers", "tdfunc.random.rejection"})


def _floats_among(value: object) -> list[Tensor]:
    tensors = tensors_among(value)
    return [x for x in tensors if (x.is_floating_point() or x.is_complex()) and x.layout == torch.strided]


def _has_nan(tensors: Sequence[Tensor]) -> Tensor:
    found = tensors[0].detach().isnan().any()
    for x in tensors[1:]:
        found = found | x.detach().isnan().any()
    return found


def _raise_if(is_bad: Tensor, what: str, origin: Origin) -> None:
    def error(place: Place, _: object) -> FloatingPointError:
        return FloatingPointError(f"{what} made a NaN, {place}")

    fail_if(is_bad, error, origin=origin)


def _is_sampling() -> bool:
    """Whether one of tdfunc's samplers makes this call. They check their parameters, and reject candidates with NaN."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in walk_stack(inspect.currentframe()))
    return not _SAMPLERS.isdisjoint(itertools.takewhile(is_library, modules))


class _NaNSearch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_open = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "a function").partition(".")[0]
        inputs = _floats_among([args, kwargs])
        is_given_nan = any([isinstance(x, float) and math.isnan(x) for x in (*args, *kwargs.values())])
        has_tensors = any(True for _ in tensors_among([args, kwargs]))
        if name in _UNCHECKED or is_given_nan or not has_tensors or _is_sampling():
            return func(*args, **kwargs)
        is_write = name == "__setitem__" or "out" in kwargs or kwargs.get("inplace") or _is_in_place(name)
        had_nan = _has_nan(inputs) if inputs and is_write else None
        edges = [(level, layer, layer.grad_fn, layer.output_nr, x) for x in inputs for level, layer in layers_of(x)]
        first_node = _torch.next_node_number()
        result = func(*args, **kwargs)
        outputs = _floats_among(args[0] if result is None and is_write else result)
        if not is_write:
            outputs = [y for y in outputs if not any([_torch.is_alias(at_level(y, 0), at_level(x, 0)) for x in inputs])]
        if outputs:
            origin = user_line()
            had_nan = _has_nan(inputs) if inputs and had_nan is None else had_nan
            _raise_if(_has_nan(outputs) if had_nan is None else _has_nan(outputs) & ~had_nan, name.strip("_"), origin)
            for node in _new_nodes(outputs, first_node):
                self._watch(node, edges, f"the gradient of {name.strip('_')}", origin._replace(is_backward=True))
        return result

    def _watch(self, node: Any, edges: list[Any], what: str, origin: Origin) -> None:
        """Check each gradient that goes from one of a call's nodes to one of its inputs."""
        for position, (parent, number) in enumerate(node.next_functions):
            for level, layer, grad_fn, output_nr, x in edges:
                is_this = getattr(parent, "variable", None) is layer or (parent is grad_fn and number == output_nr)
                if parent is not None and is_this:
                    node.register_hook(_GradientCheck(self, position, x, level, what, origin))
                    break


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and (
        not name.endswith("__") or (name.startswith("__i") and name[3:5] not in ("nv", "nt"))
    )


def _new_nodes(outputs: Sequence[Tensor], first_number: int) -> set[Any]:
    found, nodes = set(), [layer.grad_fn for x in outputs for _, layer in layers_of(x)]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in found and not hasattr(node, "variable"):
            if _torch.node_number(node) >= first_number:
                found.add(node)
                nodes += [parent for parent, _ in node.next_functions]
    return found


class _GradientCheck:
    """A hook for the gradient of `x` at one level. The `vmap`s inside that level will have ended by then."""

    def __init__(self, search: _NaNSearch, position: int, x: Tensor, level: int, what: str, origin: Origin) -> None:
        self.search, self.position, self.what, self.origin = search, position, what, origin
        self.steps, self.is_traced = context.current.steps, context.is_tracing()
        inner = [(own, layer) for own, layer in layers_of(x) if own > level and _torch.is_batched(layer)]
        #: Where those `vmap`s have their dims, outermost first. Each is counted without the ones before it.
        self.member_dims = [_torch.mapped_dim_of(layer) for _, layer in reversed(inner)]
        self.is_present, present = None, context.present_members()
        if present is not None:
            transforms, own_levels = Transforms(level), frozenset([own for own, _ in inner])
            if all([own in own_levels for own in kind_of(present).mapped if own > level]):
                self.is_present = transforms.unwrap([present], [Kind(own_levels)])[level][0]

    def __call__(self, gradients: Sequence[Tensor | None], _: object) -> None:
        gradient = gradients[self.position]
        if gradient is None or not (self.search.is_open or self.is_traced):
            return
        is_nan = gradient.detach().isnan()
        for count, dim in enumerate(self.member_dims):
            is_nan = is_nan.movedim(count + dim, count)
        is_bad = is_nan.reshape(*is_nan.shape[: len(self.member_dims)], -1).any(-1)
        with context.setting("steps", context.current.steps if self.is_traced else self.steps):
            _raise_if(is_bad if self.is_present is None else is_bad & self.is_present, self.what, self.origin)


@contextlib.contextmanager
def nans() -> Iterator[None]:
    """A block in which the first operation that makes a NaN, forward or backward, raises `FloatingPointError`.

    >>> with tdfunc.debug.nans():
    ...     tdfunc.vmap(torch.log)(torch.tensor([1.0, -1.0]))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    FloatingPointError: log made a NaN, in member 1, at...

    The error gives the operation, its line, the member and the step. A jitted function is traced again for the block,
    with the checks compiled in. An operation that is given a NaN has not made one, so data with gaps can be masked.

    Returns:
        A context manager, for this thread.
    """
    search = _NaNSearch()
    try:
        with search:
            yield
    finally:
        search.is_open = False
