"""Integer tensors that torch would read into Python: the `i` of `x[i]` if it has no dims, and the classes of `one_hot`.

torch avoids that for a tensor that it knows to be mapped or traced, but does not see through the wrapper of `grad`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tdfunc import _torch
from tdfunc.transforms.rerouting import Rerouted

aten = torch.ops.aten


def _is_position(item: object) -> bool:
    return isinstance(item, Tensor) and not item.ndim and item.dtype not in (torch.bool, torch.uint8)


def _dims_taken(items: Sequence[object]) -> int:
    """How many dims these items of an index consume."""
    items = [item for item in items if item is not None and item is not Ellipsis and not isinstance(item, bool)]
    return sum([item.ndim if isinstance(item, Tensor) and item.dtype == torch.bool else 1 for item in items])


def split_index(x: Tensor, index: object) -> tuple[list[Tensor | None], tuple[object, ...]] | None:
    """The first such tensor in `index`, as an index of its own for `aten.index`; and the rest of `index`."""
    items = index if isinstance(index, tuple) else (index,)
    at = next((i for i, item in enumerate(items) if _is_position(item)), None)
    if at is None:
        return None
    after_dots = any(item is Ellipsis for item in items[:at])
    dim = x.ndim - _dims_taken(items[at:]) if after_dots else _dims_taken(items[:at])
    return [*[None] * dim, items[at].to(torch.int64, copy=True)], items[:at] + items[at + 1 :]


def set_item(x: Tensor, index: Any, value: Any) -> None:
    """`x[index] = value`."""
    if (parts := split_index(x, index)) is None:
        x[index] = value
        return
    rows = aten.index(x, parts[0])
    set_item(rows, parts[1], value)
    aten.index_put_(x, parts[0], rows)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """`functional.one_hot`. As under torch's vmap, a class that is out of range gives zeros."""
    if num_classes < 1 or tensor.dtype != torch.int64:  # torch counts the classes, or raises
        return functional.one_hot(tensor, num_classes)
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


def _has_mapped_position(index: object) -> bool:
    items: Any = index if isinstance(index, tuple) else (index,)
    return any([_is_position(item) and _torch.is_vmapped(item) for item in items])


def _mapped_get_item(x: Tensor, index: Any) -> Tensor:
    while _has_mapped_position(index) and (parts := split_index(x, index)) is not None:
        x, index = aten.index(x, parts[0]), parts[1]
    return x[index]


def _mapped_set_item(x: Tensor, index: Any, value: Any) -> None:
    (set_item if _has_mapped_position(index) else Tensor.__setitem__)(x, index, value)


def _mapped_one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    return (one_hot if _torch.is_vmapped(tensor) else functional.one_hot)(tensor, num_classes)


#: The function mode for a `grad` inside a `vmap`.
MAPPED_POSITIONS = Rerouted(
    {Tensor.__getitem__: _mapped_get_item, Tensor.__setitem__: _mapped_set_item, functional.one_hot: _mapped_one_hot}
)
