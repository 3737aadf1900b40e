"""Indices: from any form that torch takes to a read or a write of batch dims alone."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.node import N, Node
from tdfunc.core.traverse import walk
from tdfunc.errors import blame
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.entry import Entry, Placed, move, on_device_of, take, with_ndim
from tdfunc.leaves.plain import as_bits, is_readable, is_untracked
from tdfunc.typing import Names, Shape

# Reading rows.

ITERATION = (
    "Iteration goes over rows; for keys, use keys() or items(). A DataLoader with batch_size=None iterates for keys "
    "unless it is given a collate_fn, such as tdfunc.freeze."
)


def probe(batch: Shape, device: torch.device | str = "cpu") -> Tensor:
    """A tensor shaped like the batch, with no memory. An operation on it checks arguments and gives the new size."""
    return torch.empty((), dtype=torch.bool, device=device).expand(batch)


def _device_of(rows: Any) -> torch.device | str:
    """Where a list of positions goes: to the CPU, whatever the default device, unless it lists tensors."""
    return rows[0].device if isinstance(rows, (list, tuple)) and rows and isinstance(rows[0], Tensor) else "cpu"


def _item(item: Any) -> Any:
    """One position of an index, with sequences made tensors."""
    if item is None or item is Ellipsis or isinstance(item, (int, slice, torch.SymInt)) or is_dim(item):
        return item
    if isinstance(item, np.generic):
        return item.item()
    if isinstance(item, list) and item and isinstance(item[0], str):
        raise IndexError(f"a list indexes rows. For several keys, use tree.select(*{item}).")
    if isinstance(item, (list, tuple, range, np.ndarray)):
        item = torch.as_tensor(item.copy() if isinstance(item, np.ndarray) else item, device=_device_of(item))
        item = item if item.numel() or item.dtype == torch.bool else item.long()
    if isinstance(item, Tensor):
        if item.is_floating_point():
            raise IndexError(f"an index tensor holds integers or booleans, not {item.dtype}. Convert it with long().")
        if item.dtype in (torch.int64, torch.int32, torch.bool):
            return item
        return item.bool() if item.dtype == torch.uint8 else item.long()
    if isinstance(item, Node):
        raise IndexError(f"a tree cannot index a tree. {ITERATION}")
    if not hasattr(item, "__index__"):
        raise IndexError(f"{item!r} is neither a key (a string, or a tuple of strings) nor an index that torch takes.")
    return operator.index(item)


def width(item: Any) -> int:
    """How many dims one position of an index consumes."""
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.ndim if isinstance(item, Tensor) and item.dtype == torch.bool else 1


def _is_tuple_in_disguise(index: list[Any]) -> bool:
    """torch reads a short list of sequences, tensors or slices as a tuple."""
    kinds = (list, tuple, range, slice, Tensor, np.ndarray, type(None), type(Ellipsis))
    return len(index) < 32 and any([isinstance(item, kinds) for item in index])


def normalize(index: Any, batch: Shape) -> tuple[Any, ...]:
    """An index with no ellipsis, which touches batch dims only when it is applied to a leaf."""
    many = isinstance(index, tuple) or (isinstance(index, list) and _is_tuple_in_disguise(index))
    items = [_item(item) for item in index] if many else [_item(index)]
    spare = len(batch) - sum([width(item) for item in items])
    if spare < 0:
        raise IndexError(
            f"too many indices for the batch size {list(batch)}. An index acts on batch dims only; "
            "for feature dims, index a leaf or use tdfunc.map."
        )
    dots = [i for i, item in enumerate(items) if item is Ellipsis]
    if len(dots) > 1:
        raise IndexError("an index can have only one ellipsis.")
    if dots:
        items[dots[0] : dots[0] + 1] = [slice(None)] * spare
    return tuple(items)


def on_device(items: tuple[Any, ...], x: Tensor) -> tuple[Any, ...]:
    """An index whose tensors are where `x` can use them."""
    return tuple([on_device_of(item, x) if isinstance(item, Tensor) and not item.is_cpu else item for item in items])


class PlacedIndex:
    """A normalized index that many leaves need. Its tensors are copied once to each of their devices."""

    def __init__(self, items: tuple[Any, ...]) -> None:
        self._items, self._is_on_cpu = items, index_device(items) is None
        self._placed: list[Any] | None = None

    def on_device_of(self, x: Tensor) -> tuple[Any, ...]:
        """The index, with its tensors where `x` is."""
        if self._is_on_cpu and x.is_cpu:
            return self._items
        if self._placed is None:
            self._placed = []
            for item in self._items:
                if not isinstance(item, Tensor) or not item.ndim:
                    self._placed.append(item)
                elif item.dtype == torch.bool and is_untracked(item):  # or each leaf would wait for the mask's count
                    self._placed += [Placed(rows) for rows in item.nonzero(as_tuple=True)]
                else:
                    self._placed.append(Placed(item))
        return tuple([item.on_device_of(x) if isinstance(item, Placed) else item for item in self._placed])


def index_device(items: tuple[Any, ...]) -> torch.device | None:
    """The accelerator that holds part of an index, if any."""
    for item in items:
        if isinstance(item, Tensor) and not item.is_cpu:
            return item.device
    return None


def indexed_batch(items: tuple[Any, ...], batch: Shape) -> Shape:
    """The batch size after a normalized index."""
    try:
        return tuple(probe(batch, index_device(items) or "cpu")[items].shape)
    except IndexError as error:
        raise IndexError(f"bad index for the batch size {list(batch)}: {error}") from None


def _indexed_names(names: Names, items: Sequence[Any], ndim: int) -> Names:
    """Names follow slices, and a lone one-dimensional index. The dims that other tensor indices make have none."""
    out: list[str | None] = []
    advanced = []
    position = 0
    for item in items:
        if item is None or isinstance(item, slice):
            out.append(None if item is None else names[position])
        elif isinstance(item, bool) or (isinstance(item, Tensor) and (item.ndim or item.dtype == torch.bool)):
            lone = isinstance(item, Tensor) and item.ndim == 1
            advanced.append((len(out), names[position] if lone else None))
        position += width(item)
    out += names[position:]
    if advanced:
        at = advanced[0][0] if advanced[0][0] == advanced[-1][0] else 0
        out[at:at] = [advanced[0][1] if len(advanced) == 1 else None] * (ndim - len(out))
    return tuple(out)


def _gather(node: N, rows: Tensor) -> N | None:
    """Rows by `index_select`, many times faster than indexing. `None` if it refuses, as for a negative index."""
    batch = node._batch
    try:
        if rows.dtype == torch.bool:
            if len(rows) != batch[0]:
                return None
            rows = rows.nonzero().squeeze(1)
        else:
            probe(batch[:1]).index_select(0, rows)
    except (IndexError, RuntimeError):
        return None
    placed = Placed(rows)

    def gather(x: Tensor) -> Tensor:
        try:
            return x.index_select(0, rows) if x.is_cpu else x[placed.on_device_of(x)]
        except NotImplementedError:
            return as_bits(lambda bits: bits[placed.on_device_of(bits)])(x)

    return node._move(gather, batch, (rows.shape[0], *batch[1:]))


def index_node(node: N, index: Any) -> N:
    """`node[index]`."""
    batch = node._batch
    if batch and type(index) is int:
        if not -batch[0] <= index < batch[0]:
            raise IndexError(f"index {index} is out of range for the batch size {list(batch)}.")
        return node._move(lambda x: x[index], batch, batch[1:], lambda names: names[1:])
    if batch and type(index) is slice:
        if torch.compiler.is_compiling() or index.step is not None or type(batch[0]) is not int:
            new = tuple(probe(batch)[index].shape)
        else:  # a probe costs more than slicing a packed tree does
            new = (len(range(batch[0])[index]), *batch[1:])
        return node._move(lambda x: x[index], batch, new)
    items = (index,) if batch and type(index) is Tensor and index.dtype is torch.int64 else normalize(index, batch)
    if len(items) == 1 and type(items[0]) is Tensor and items[0].ndim == 1 and items[0].is_cpu:
        gathered = None if torch.compiler.is_compiling() else _gather(node, items[0])
        if gathered is not None:
            return gathered
    if any([is_dim(item) for item in items]):
        refuse_coded(node)
        node = node._copy()
    new = indexed_batch(items, batch)
    placed = PlacedIndex(items)
    return node._move(
        as_bits(lambda x: x[placed.on_device_of(x)]), batch, new, lambda names: _indexed_names(names, items, len(new))
    )


# Writes whose index names a row twice. In torch either value may land; here the last one does, in every leaf.

#: Up to this many positions, a set finds a repeat sooner than sorting does.
_FEW = 64
#: Up to this many rows, numbering them all is quicker than working out the numbers of the indexed ones.
_SMALL_BATCH = 4096


def flat_positions(items: tuple[Any, ...], batch: Shape) -> Tensor:
    """The rows that a normalized index names, numbered as if the batch were flattened."""
    if len(items) == len(batch) == 1 and isinstance(items[0], Tensor) and items[0].dtype == torch.int64:
        rows = items[0].flatten()  # those that are out of range stay so, since under a trace only the write checks them
        return torch.where((rows < 0) & (rows >= -batch[0]), rows + batch[0], rows)
    device = index_device(items) or "cpu"
    if torch.compiler.is_compiling() or math.prod(batch) <= _SMALL_BATCH:
        return torch.arange(math.prod(batch), device=device).view(batch)[items].flatten()
    positions = torch.zeros((), dtype=torch.int64, device=device).expand(batch)[items]
    for dim, size in enumerate(batch):
        coordinates = with_ndim(torch.arange(size, device=device), len(batch) - dim).expand(batch)
        positions = positions * size + coordinates[items]
    return positions.flatten()


def may_repeat(items: tuple[Any, ...], batch: Shape) -> bool:
    """Whether a normalized index names a row twice, or might for all that can be read of it."""
    if len(items) == 1 and is_readable(rows := items[0]) and rows.dtype is torch.int64 and rows.ndim == 1:
        if rows.shape[0] <= _FEW:
            return len({row % batch[0] for row in rows.tolist()}) < rows.shape[0]
    tensors = [item for item in items if isinstance(item, Tensor)]
    if not any([item.ndim > 0 and item.dtype != torch.bool for item in tensors]):
        return False
    if not all([is_readable(item) for item in tensors]):
        return True
    positions = flat_positions(items, batch).numpy()
    ordered = np.sort(positions)
    return bool((ordered[1:] == ordered[:-1]).any())


def last_writers(positions: Tensor) -> Tensor:
    """For each of `positions`, where its value occurs last."""
    ordered, order = positions.sort(stable=True)
    return order[torch.searchsorted(ordered, positions, right=True) - 1]


def copy_from_last(source: Tensor, last: Tensor) -> Tensor:
    """Rows in which all writers of one position hold the last one's value. Only that one gets a gradient."""
    if not source.is_floating_point() and not source.is_complex():
        return source[last]
    is_last = last == torch.arange(last.shape[0], device=last.device)
    return torch.where(with_ndim(is_last, source.ndim), source, source.detach()[last])


def without_repeats(items: tuple[Any, ...], batch: Shape, lead: Shape) -> tuple[tuple[Any, ...], Callable[[Any], Any]]:
    """Make `leaf[items] = source` deterministic.

    Args:
        items: A normalized index that is known to be in range.
        batch: The batch size that it indexes.
        lead: The batch size of the indexed rows.

    Returns:
        The index to write with, and a function that turns each source, a tensor or a coded leaf, into rows for it.
    """
    if not may_repeat(items, batch):
        return items, lambda source: source
    positions = flat_positions(items, batch)
    last = last_writers(positions)
    if is_readable(positions):
        kept = last.unique()
        return torch.unravel_index(positions[kept], batch), lambda source: take(source, lead, kept)
    placed, count = Placed(last), math.prod(lead)

    def agreed(x: Tensor) -> Tensor:
        return copy_from_last(x.reshape((count, *x.shape[len(lead) :])), placed.on_device_of(x)).reshape(x.shape)

    return items, lambda source: move(source, agreed, lead, lead)


# First-class dims from `functorch.dim`. A bound dim leaves the batch size until it is ordered back.


def _is_instance(value: Any, name: str) -> bool:
    # Whoever holds a dim has imported the module, and nobody else should pay for that import.
    if torch.compiler.is_compiling() or not type(value).__module__.startswith("functorch"):
        return False
    return isinstance(value, vars(sys.modules["functorch.dim"])[name])


def is_dim(value: Any) -> bool:
    """Whether `value` is a dim, or a tuple or list of dims that share one position."""
    if isinstance(value, (tuple, list)):
        return len(value) > 0 and _is_instance(value[0], "Dim")
    return _is_instance(value, "Dim")


def is_dim_tensor(value: Any) -> bool:
    """Whether `value` is a tensor with bound dims."""
    return _is_instance(value, "Tensor")


def refuse_coded(node: Node) -> None:
    """Dims cannot be bound on columns or ragged rows."""
    for path, leaf in walk(node):
        if isinstance(leaf, Coded):
            error = TypeError("first-class dims work on tensors only. Exclude this leaf, or use tdfunc.vmap.")
            blame(error, *path)
            raise error


def _dims_of(item: Any) -> Sequence[Any]:
    return item if isinstance(item, (tuple, list)) else [item]


def bind_batch(node: Node, batch_size: Sequence[Any]) -> tuple[dict[str, Any], Shape]:
    """The entries and batch size for a constructor whose `batch_size` has dims, which each leaf binds if it has not."""
    refuse_coded(node)
    index = tuple(size if is_dim(size) else slice(None) for size in batch_size)
    batch = tuple(size for size in batch_size if not is_dim(size))

    def bind(parent: Node) -> dict[str, Any]:
        return {
            key: bind(v) if isinstance(v, Node) else v if isinstance(v, Entry) or is_dim_tensor(v) else v[index]
            for key, v in parent._data.items()
        }

    return bind(node), batch


def order_dims(node: N, groups: Sequence[Any]) -> N:
    """Make bound dims the leading batch dims again."""
    if not all(is_dim(group) for group in groups):
        raise TypeError("order takes dims from functorch.dim, or tuples of them. For positions, use permute.")
    refuse_coded(node)

    def place(x: Any) -> Any:
        for dim in [dim for group in groups for dim in _dims_of(group)]:
            if not any(dim is bound for bound in getattr(x, "dims", ())):
                x = x[None].expand(dim.size, *x.shape)[dim]
        return x.order(*groups)

    sizes = tuple(math.prod(dim.size for dim in _dims_of(group)) for group in groups)
    return node._copy()._move(place, (), sizes, lambda _: (None,) * len(sizes))
