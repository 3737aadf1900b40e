"""Stand-ins for torch's functions that read a tensor into Python without need, which `vmap` and `jit` forbid.

They are `x[i]` where `i` has no dims, `x[mask] = number`, and the checks in `one_hot` and `gaussian_nll_loss`. torch
avoids some of those reads for a tensor that it knows to be mapped or traced, but not once `grad` has wrapped it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tdfunc import _torch
from tdfunc.leaves.entry import with_ndim
from tdfunc.stand_ins.table import Rerouted, body_of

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


def _is_mask(x: Tensor, index: object) -> bool:
    if not isinstance(index, Tensor) or index.dtype != torch.bool:
        return False
    return index.shape == x.shape[: index.ndim] and index.device == x.device


def set_item(x: Tensor, index: Any, value: Any) -> None:
    """`x[index] = value`."""
    if (parts := split_index(x, index)) is not None:
        rows = aten.index(x, parts[0])
        set_item(rows, parts[1], value)
        aten.index_put_(x, parts[0], rows)
    elif _is_mask(x, index) and isinstance(value, (int, float, complex)):
        x.masked_fill_(with_ndim(index, x.ndim), value)
    elif _is_mask(x, index) and isinstance(value, Tensor) and not value.ndim:
        x.copy_(torch.where(with_ndim(index, x.ndim), value.to(x.dtype), x))
    else:
        x[index] = value


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """`functional.one_hot`. As under torch's vmap, a class that is out of range gives zeros."""
    if num_classes < 1 or tensor.dtype != torch.int64:  # torch counts the classes, or raises
        return functional.one_hot(tensor, num_classes)
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


_gaussian_nll_loss_body = body_of(functional.gaussian_nll_loss)
_INSIDE_GAUSSIAN_NLL_LOSS = Rerouted(
    {
        torch.any: lambda is_negative: ~_torch.is_all_true(~is_negative),
        Tensor.clamp_: lambda variance, min: variance.clamp_min_(min),  # vmap has a rule only for the second name
    }
)


def gaussian_nll_loss(*args: Any, **kwargs: Any) -> Any:
    """`functional.gaussian_nll_loss`, which checks its variances in the way of `torch.distributions`."""
    with _INSIDE_GAUSSIAN_NLL_LOSS:
        return _gaussian_nll_loss_body(*args, **kwargs)


def _has_mapped_position(index: object) -> bool:
    items: Any = index if isinstance(index, tuple) else (index,)
    return any([_is_position(item) and _torch.is_vmapped(item) for item in items])


def _mapped_get_item(x: Tensor, index: Any) -> Tensor:
    while _has_mapped_position(index) and (parts := split_index(x, index)) is not None:
        x, index = aten.index(x, parts[0]), parts[1]
    return x[index]


def _mapped_set_item(x: Tensor, index: Any, value: Any) -> None:
    if _has_mapped_position(index) or (_is_mask(x, index) and _torch.is_vmapped(index)):
        set_item(x, index, value)
    else:
        x[index] = value


def _mapped_one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    return (one_hot if _torch.is_vmapped(tensor) else functional.one_hot)(tensor, num_classes)


#: The function mode for a `grad` inside a `vmap`.
MAPPED_READS = Rerouted(
    {
        Tensor.__getitem__: _mapped_get_item,
        Tensor.__setitem__: _mapped_set_item,
        functional.one_hot: _mapped_one_hot,
        functional.gaussian_nll_loss: gaussian_nll_loss,
    }
)
