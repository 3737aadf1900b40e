"""Ragged rows as a node of torch's pytrees, so that `tree_map` hands its function each row's tensor."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from tdfunc._torch import is_vmapped, torch_pytree
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.ragged import Ragged
from tdfunc.typing import Shape


class _Rows(NamedTuple):
    """All of a ragged leaf but its children."""

    batch: Shape
    #: The rows that are absent (`None`) or constants, by position. The others are the children.
    kept: dict[int, Constant | None]
    is_mapped: bool


def _any_mapped(rows: Iterable[Any]) -> bool:
    return any([isinstance(row, Tensor) and is_vmapped(row) for row in rows])


def _flatten(leaf: Ragged) -> tuple[list[Any], _Rows]:
    rows = leaf._rows()
    kept = {i: row for i, row in enumerate(rows) if row is None or isinstance(row, Constant)}
    return [row for i, row in enumerate(rows) if i not in kept], _Rows(tuple(leaf.batch_size), kept, _any_mapped(rows))


def _flatten_with_keys(leaf: Ragged) -> tuple[list[tuple[Any, Any]], _Rows]:
    children, context = _flatten(leaf)
    positions = [i for i in range(leaf.batch_size.numel()) if i not in context.kept]
    return [(torch_pytree.SequenceKey(i), row) for i, row in zip(positions, children, strict=True)], context


def _unflatten(children: Iterable[Any], context: _Rows) -> Ragged:
    rows = list(children)
    if _any_mapped(rows) and not context.is_mapped:
        raise ValueError("torch.vmap would map over the inside of each ragged row. Use tdfunc.vmap, or pad the rows.")
    for position, row in context.kept.items():
        rows.insert(position, row)
    return Ragged._from_rows(rows, context.batch)


def register() -> None:
    """Make `Ragged` known to torch's pytree library."""
    torch_pytree.register_pytree_node(Ragged, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys)
