"""One of `torch.distributions`, taken apart into a tree of its tensors whose batch size is its `batch_shape`.

Whatever a transform does to that tree's batch dims then happens to the distribution's.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.distributions import Distribution, transforms
from torch.distributions.utils import lazy_property

from tdfunc import _torch
from tdfunc.core.contents import attributes_of, set_attributes
from tdfunc.core.node import Node
from tdfunc.core.traverse import batch_of, entries_of
from tdfunc.errors import MismatchError
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.typing import Shape

#: Makes one part of a distribution from all its tensors, by name, and its batch size.
_Build: TypeAlias = Callable[[Mapping[str, Any], Shape], Any]
#: Their tensors broadcast against the value that they transform.
_ELEMENTWISE = (transforms.AffineTransform, transforms.PowerTransform)
#: The inverse of a transform is all that one of these holds. Others only remember theirs.
_Inverse = type(transforms.ExpTransform().inv)


def _is_distribution(value: object) -> bool:
    return isinstance(value, Distribution) and hasattr(value, _torch.BATCH_SHAPE) and not torch.compiler.is_compiling()


def _given_attributes(value: object) -> dict[str, Any]:
    """Its attributes without those that it has computed on demand, so that using it does not change its structure."""
    attributes, kind = attributes_of(value), type(value)
    lazy = [name for name in attributes if isinstance(getattr(kind, name, None), lazy_property)]
    if isinstance(value, Distribution):  # a constructor sets `probs` or `logits`, and then the batch shape
        order = list(attributes)
        given = [name for name in lazy if order.index(name) < order.index(_torch.BATCH_SHAPE)]
        given = given or [name for name in lazy if name in _constraints(value)][:1]
        return {name: x for name, x in attributes.items() if name in given or name not in lazy}
    kept = {name: x for name, x in attributes.items() if name not in lazy}
    if not isinstance(value, _Inverse):
        kept[_torch.INVERSE_TRANSFORM] = None
    return kept | {_torch.TRANSFORM_CACHE: (None, None)} if _torch.TRANSFORM_CACHE in kept else kept


def _constraints(distribution: Distribution) -> Mapping[str, Any]:
    with contextlib.suppress(NotImplementedError):
        return distribution.arg_constraints
    return {}


def _broadcast(x: Tensor, batch: Shape, event_dims: int) -> Tensor:
    """`x` with `batch` in front of its last `event_dims` dims, if it broadcasts to that."""
    shape = (*batch, *((1,) * event_dims + tuple(x.shape))[x.ndim :])
    sizes = zip(reversed(x.shape), reversed(shape), strict=False)
    fits = x.ndim <= len(shape) and all(size in (1, wanted) for size, wanted in sizes)
    return x.expand(shape) if fits and x.shape != shape else x


def _without_repeats(x: Tensor, shape: Shape) -> Tensor:
    """The tensor of `shape` that `vmap` has expanded to `x`, as it does with what all members share; or else `x`."""
    dims = [dim for dim in range(x.ndim) if not x.stride(dim) and x.shape[dim] and _without(x.shape, dim) == shape]
    return x.select(dims[0], 0) if dims else x


def _without(shape: Shape, dim: int) -> Shape:
    return (*shape[:dim], *shape[dim + 1 :])


def _may_lack_batch_dims(x: Tensor, owner: Distribution) -> bool:
    """Whether a tensor that its distribution does not declare could as well line up with the last dims of another."""
    others = [y for y in attributes_of(owner).values() if isinstance(y, Tensor) and y.ndim > x.ndim]
    return any(y.shape[y.ndim - x.ndim :] == x.shape for y in others) and x.numel() > 1


@dataclasses.dataclass(frozen=True)
class Outline:
    """The structure of a distribution around anything but tensors, as a walk may give. It opens as that one did."""

    names: Sequence[str]
    items: Sequence[Any]
    rebuild: Callable[[Sequence[Any]], Any]
    static: tuple[tuple[str, object], ...]


class _Parts:
    """A distribution with all distributions and transforms inside it, taken apart.

    Attributes:
        items: A tree of the tensors that have its batch dims, and then those that have not, such as a temperature.
        names: A name for each item.
        static: All else, as pairs of a name and a value.
    """

    def __init__(self, distribution: Distribution) -> None:
        self._kind, self._batch = type(distribution), tuple(distribution.batch_shape)
        self._batched: dict[str, Any] = {}
        self._shared: dict[str, Any] = {}
        self.static: list[tuple[str, object]] = []
        self._build = self._distribution(distribution, "")
        self.items = [FrozenTensorDict._make(self._batched, self._batch), *self._shared.values()]
        self.names = ["parameters", *self._shared]

    def outline(self) -> Outline:
        """Its `rebuild` makes such a distribution from other items, and keeps none of these."""
        kind, build, old_batch = self._kind, self._build, self._batch
        names, static = self.names, tuple(sorted(self.static, key=lambda pair: pair[0]))
        shapes = {name: x.shape for name, x in self._shared.items()}

        def rebuild(items: Sequence[Any]) -> Any:
            tree, shared = items[0], dict(zip(shapes, items[1:], strict=True))
            if not isinstance(tree, Node):
                return Outline(names, items, rebuild, static)
            for name, x in shared.items():
                if isinstance(x, Tensor) and x.ndim > len(shapes[name]):
                    shared[name] = x = _without_repeats(x, shapes[name])
                if x.shape != shapes[name] if isinstance(x, Tensor) else batch_of(tree) != old_batch:
                    raise MismatchError(
                        f"the {name} of a {kind.__name__} is one for its whole batch, so its batch dims cannot change. "
                        "Pass its parameters instead, and make the distribution from them. If it does have the batch "
                        "dims, list it in the class's arg_constraints."
                    )
            return build({**entries_of(tree), **shared}, batch_of(tree))

        return Outline(names, self.items, rebuild, static)

    def _part(self, value: Any, name: str, *, is_shared: bool = False, value_dims: int | None = None) -> _Build:
        """`value_dims` is for a transform: how many dims the value that it is given has beyond the batch dims."""
        if isinstance(value, (Tensor, Node)):
            is_shared = is_shared or tuple(value.shape[: len(self._batch)]) != self._batch  # type: ignore[union-attr]
            (self._shared if is_shared else self._batched)[name] = value
            return lambda tensors, _: tensors.get(name)
        if _is_distribution(value):
            return self._distribution(value, f"{name}.", is_shared)
        if isinstance(value, transforms.Transform):
            return self._transform(value, f"{name}.", value_dims)
        if type(value) in (list, tuple, dict):
            kind, keys = type(value), list(value) if type(value) is dict else range(len(value))
            parts = [
                self._part(value[key], f"{name}.{key}", is_shared=is_shared, value_dims=value_dims) for key in keys
            ]
            self.static.append((name, (kind, *keys)))
            if kind is dict:
                return lambda *given: {key: part(*given) for key, part in zip(keys, parts, strict=True)}
            return lambda *given: kind([part(*given) for part in parts])
        self.static.append((name, value))
        return lambda *_: value

    def _object(self, kind: type, prefix: str, parts: dict[str, _Build]) -> _Build:
        self.static.append((prefix, (kind, *sorted(parts))))

        def build(*given: Any) -> object:
            made: object = object.__new__(kind)
            set_attributes(made, {name: part(*given) for name, part in parts.items()})
            return made

        return build

    def _distribution(self, value: Distribution, prefix: str, is_shared: bool = False) -> _Build:
        count = len(self._batch)
        if not is_shared and tuple(value.batch_shape[:count]) != self._batch:  # the weights of a mixture may broadcast
            with contextlib.suppress(NotImplementedError, RuntimeError):
                value = value.expand(torch.Size(self._batch))
        own_batch = tuple(value.batch_shape)
        is_shared = is_shared or own_batch[:count] != self._batch
        own_dims = own_batch if is_shared else own_batch[count:]
        self.static.append((prefix + "batch_shape", own_dims))

        def batch_shape(_: object, batch: Shape) -> torch.Size:
            return torch.Size(own_dims if is_shared else batch + own_dims)

        parts: dict[str, _Build] = {}
        attributes = _given_attributes(value) | {_torch.VALIDATES: getattr(value, _torch.VALIDATES)}
        for name, x in attributes.items():
            twin = next((other for other in parts if attributes[other] is x), None)
            if name == _torch.PROBS_OR_LOGITS and twin is not None:
                parts[name] = parts[twin]
            elif name == _torch.BATCH_SHAPE:
                parts[name] = batch_shape
            elif name == _torch.WISHART_BATCH_DIMS:
                parts[name] = lambda *given: [-dim - 1 for dim in range(len(batch_shape(*given)))]
            else:
                parts[name] = self._attribute(value, name, x, prefix + name, is_shared)
        return self._object(type(value), prefix, parts)

    def _attribute(self, owner: Distribution, key: str, x: Any, name: str, is_shared: bool) -> _Build:
        event_dims, value_dims = _torch.UNBROADCAST_EVENT_DIMS.get(key), None
        if key == "temperature":  # that of a relaxed categorical must broadcast against batch and event shapes alike
            event_dims, is_shared = 0, is_shared or len(owner.event_shape) > 0
        elif key in _constraints(owner):
            with contextlib.suppress(NotImplementedError):
                event_dims = _constraints(owner)[key].event_dim
        elif key == "transforms" and not is_shared and len(owner.event_shape) == len(owner.base_dist.event_shape):  # type: ignore[attr-defined]
            value_dims = len(owner.batch_shape + owner.event_shape) - len(self._batch)
        if isinstance(x, Tensor) and event_dims is not None and not is_shared:
            x = _broadcast(x, tuple(owner.batch_shape), event_dims)
        elif isinstance(x, Tensor) and self._batch and key not in _constraints(owner):
            is_shared = is_shared or _may_lack_batch_dims(x, owner)
        return self._part(x, name, is_shared=is_shared, value_dims=value_dims)

    def _transform(self, value: transforms.Transform, prefix: str, value_dims: int | None) -> _Build:
        if isinstance(value, transforms.StackTransform):  # its parts get values with fewer dims
            value_dims = None
        parts = {}
        for name, x in _given_attributes(value).items():
            follows = isinstance(x, Tensor) and isinstance(value, _ELEMENTWISE) and value_dims is not None
            x = _broadcast(x, self._batch, value_dims or 0) if follows else x
            parts[name] = self._part(x, prefix + name, is_shared=not follows, value_dims=value_dims)
        return self._object(type(value), prefix, parts)


def outline_of(value: Any) -> Outline | None:
    """A distribution taken apart, or `None` for anything else."""
    if type(value) is Outline:
        return value
    return _Parts(value).outline() if _is_distribution(value) else None
