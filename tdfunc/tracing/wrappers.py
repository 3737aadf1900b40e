"""The wrappers that transforms put around a tensor: looking through them, taking them off and putting them on.

Each running transform has a *level*, from 1 for the outermost. Level 0 is ordinary autograd. Below a level of forward
mode a tensor has two *parts*, its value and its tangent, each with wrappers of its own.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.weak import WeakIdKeyDictionary

from tdfunc import _torch
from tdfunc.tracing.refusals import CannotLoop

#: For each wrapper that `Transforms.wrap` has given a tangent, the very value and tangent. torch returns only views.
_duals = WeakIdKeyDictionary()


class Kind(NamedTuple):
    """The levels at which a tensor is mapped, those at which it requires a gradient, and those with a tangent."""

    mapped: frozenset[int] = frozenset()
    tracked: frozenset[int] = frozenset()
    #: Each such level, with the kind that the tangent has below it.
    tangents: frozenset[tuple[int, "Kind"]] = frozenset()

    @property
    def is_tracked(self) -> bool:
        return bool(self.tracked) or any(kind.is_tracked for _, kind in self.tangents)

    def union(self, other: "Kind") -> "Kind":
        tangents = dict(self.tangents)
        for level, kind in other.tangents:
            tangents[level] = kind.union(tangents.get(level, kind))
        return Kind(self.mapped | other.mapped, self.tracked | other.tracked, frozenset(tangents.items()))

    def parts_below(self, level: int) -> list["Kind"]:
        """This kind, followed by that of the tangent if there is one at `level`."""
        above = Kind(frozenset([own for own in self.mapped if own > level]))
        return [self, *[kind.union(above) for own, kind in self.tangents if own == level]]


def layers_of(x: Tensor) -> Iterator[tuple[int, Tensor]]:
    """`x` and each tensor inside it, with its level. Wrappers of transforms that have ended are passed over."""
    while (inner := torch.func.debug_unwrap(x, recurse=False)) is not x:
        if (level := _torch.level_of(x)) > 0:
            yield level, x
        x = inner
    yield 0, x


def at_level(x: Tensor, level: int) -> Tensor:
    """`x` as the transform at `level` sees it: without the wrappers of the transforms inside that one."""
    return next(layer for own, layer in layers_of(x) if own <= level)


def _value_and_tangent(x: Tensor, level: int) -> tuple[Tensor, Tensor | None]:
    """The parts of `x` below a level of forward mode."""
    layer = at_level(x, level)
    if layer in _duals and not _torch.was_written(layer):
        return _duals[layer]
    if _torch.level_of(layer) != level:
        return layer, None
    with _torch.without_function_modes(), _torch.only_up_to(level):
        tangent = forward_ad.unpack_dual(layer).tangent
    return at_level(layer, level - 1), None if tangent is None else at_level(tangent, level - 1)


def kind_of(x: Tensor) -> Kind:
    layers = list(layers_of(x))
    mapped = frozenset([level for level, layer in layers if _torch.is_batched(layer)])
    tracked = frozenset([level for level, layer in layers if level not in mapped and layer.requires_grad])
    if len(layers) == 1 or not _torch.is_forward_mode():
        return Kind(mapped, tracked)
    levels = [level for level, name, _ in _torch.running_transforms() if name == "Jvp"]
    tangents = {level: _value_and_tangent(x, level)[1] for level in levels}
    return Kind(mapped, tracked, frozenset([(level, kind_of(t)) for level, t in tangents.items() if t is not None]))


#: Is given a level of reverse mode, the parts of some tensors at that level, and their kinds. Returns the parts.
Track = Callable[[int, list[Tensor], list[Kind]], list[Tensor]]


def as_leaves(level: int, parts: list[Tensor], kinds: list[Kind]) -> list[Tensor]:
    """The `Track` that makes each part a leaf at the levels at which it is tracked."""
    with _torch.without_transforms():
        return [_torch.require_grad(x) if level in kind.tracked else x for x, kind in zip(parts, kinds, strict=True)]


class Transforms:
    """The transforms that were running when this was made, above the level of reverse mode `floor`."""

    def __init__(self, floor: int = 0) -> None:
        running = [each for each in _torch.running_transforms() if each[0] > floor]
        self.floor = floor
        self._types = {level: name for level, name, _ in running}
        #: The size of each `vmap`, by level.
        self.sizes = {level: size for level, _, size in running if size is not None}
        self.top = max(self._types, default=floor)

    def require_traceable(self) -> None:
        """Give up on tracing a body by itself, if its tensors cannot be taken apart here."""
        if others := set(self._types.values()) - {"Vmap", "Grad", "Jvp"}:
            raise CannotLoop(f"it runs under torch.func's {others.pop().lower()}")
        if _torch.is_forward_mode() and "Jvp" not in self._types.values():
            raise CannotLoop("it runs under torch.autograd.forward_ad. Use torch.func.jvp")

    def mapped_sizes(self, kind: Kind) -> list[int]:
        """The dims that the `vmap`s add to a plain part of this kind."""
        return [size for level, size in self.sizes.items() if level in kind.mapped]

    def plain_kinds(self, kind: Kind) -> list[Kind]:
        """The kind of each part that a tensor has at the floor."""
        kinds = [kind]
        for level in reversed(self._types):
            kinds = [part for each in kinds for part in each.parts_below(level)]
        return kinds

    def unwrap(self, tensors: Sequence[Tensor], kinds: Sequence[Kind], dim: int = 0) -> dict[int, list[Tensor]]:
        """The parts of these tensors at the floor, and at each higher level of reverse mode.

        Each tensor is widened to its kind. The dims of the `vmap`s go at `dim`, outermost first.
        """
        found, parts = {}, list(zip(tensors, kinds, strict=True))
        for level, name in reversed(self._types.items()):
            if name == "Grad":
                found[level] = [_as_seen_at(x, level) for x, _ in parts]
            with _torch.without_function_modes(), _torch.only_up_to(level - 1):
                below = [self._below(x, kind, level, dim) for x, kind in parts if name != "Jvp"]
            if name == "Jvp":
                parts = [part for x, kind in parts for part in _split(x, kind, level)]
            else:
                parts = [(x, kind) for x, (_, kind) in zip(below, parts, strict=True)]
        return found | {self.floor: [_as_seen_at(x, self.floor) for x, _ in parts]}

    def _below(self, x: Tensor, kind: Kind, level: int, dim: int) -> Tensor:
        layer, inner = at_level(x, level), at_level(x, level - 1)
        if level not in kind.mapped:
            return inner
        if layer is inner:
            return inner.unsqueeze(dim).expand(*inner.shape[:dim], self.sizes[level], *inner.shape[dim:])
        return inner if _torch.mapped_dim_of(layer) == dim else inner.movedim(_torch.mapped_dim_of(layer), dim)

    def wrap(
        self, plains: Sequence[Tensor], kinds: Sequence[Kind], dims: Sequence[int] = (), track: Track = as_leaves
    ) -> list[Tensor]:
        """The inverse of `unwrap`, from the parts at the floor. `dims` has its `dim` for each tensor, if not 0."""
        forms, forms_at = list(zip(kinds, dims or [0] * len(kinds), strict=True)), {}
        for level in reversed(self._types):
            forms_at[level] = forms
            forms = [(part, dim) for kind, dim in forms for part in kind.parts_below(level)]
        parts = track(self.floor, list(plains), [kind for kind, _ in forms])
        for level, name in self._types.items():
            below, forms = iter(parts), forms_at[level]
            if name == "Jvp":
                parts = [_joined(level, *[next(below) for _ in kind.parts_below(level)]) for kind, _ in forms]
                continue
            with _torch.without_transforms():
                if name == "Vmap":
                    pairs = zip(below, forms, strict=True)
                    parts = [_torch.add_batch_dim(x, dim, level) if level in k.mapped else x for x, (k, dim) in pairs]
                    continue
                parts = [_torch.wrap_for_grad(x, level) for x in below]
            parts = track(level, parts, [kind for kind, _ in forms])
        return parts


def _as_seen_at(x: Tensor, level: int) -> Tensor:
    """`at_level`, always with a wrapper of that level, so that `requires_grad` speaks of that one."""
    layer = at_level(x, level)
    if not level or _torch.level_of(layer) == level:
        return layer
    with _torch.without_transforms():
        return _torch.wrap_for_grad(layer, level)


def _split(x: Tensor, kind: Kind, level: int) -> Iterator[tuple[Tensor, Kind]]:
    """The value of `x` below a level of forward mode, and a tangent if its kind has one."""
    kinds = kind.parts_below(level)
    value, tangent = _value_and_tangent(x, level) if len(kinds) > 1 else (at_level(x, level - 1), None)
    yield value, kind
    if len(kinds) > 1:
        with _torch.without_function_modes(), _torch.only_up_to(0):
            tangent = torch.zeros(value.shape, dtype=value.dtype, device=value.device) if tangent is None else tangent
        yield tangent, kinds[1]


def _joined(level: int, value: Tensor, tangent: Tensor | None = None) -> Tensor:
    if tangent is None:
        return value
    with _torch.without_function_modes(), _torch.only_up_to(level), torch.enable_grad():
        dual = forward_ad.make_dual(_torch.wrap_for_grad(value, level), _torch.wrap_for_grad(tangent, level))
    _duals[dual] = value, tangent
    return dual


def _nodes_behind(outputs: Iterable[Tensor]) -> Iterator[Any]:
    seen, nodes = set(), [x.grad_fn for x in outputs]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            nodes += [parent for parent, _ in node.next_functions]


def leaves_behind(outputs: Iterable[Tensor]) -> Iterator[Tensor]:
    """The leaves of the autograd graph that made `outputs`."""
    return (node.variable for node in _nodes_behind(outputs) if hasattr(node, "variable"))


def is_any_made_from(tensors: Iterable[Tensor], sources: Iterable[Tensor]) -> bool:
    """Whether one of `tensors` was computed from one of `sources`, as autograd sees it."""
    wanted = {(id(x), 0) if x.is_leaf else (x.grad_fn, x.output_nr) for x in sources}
    edges = (edge for node in _nodes_behind(tensors) for edge in node.next_functions)
    return any((id(node.variable) if hasattr(node, "variable") else node, number) in wanted for node, number in edges)
