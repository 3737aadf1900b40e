"""Telling that a row which was taken from ragged rows is no longer part of them.

A write into ragged rows puts new rows in place of the old. A view that was taken earlier keeps the old row, while its
dense leaves are still those of the source, so a write through it would land only in part.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tdfunc._torch import view_base
from tdfunc.leaves.blocks import ROW_BITS, Block, FlatTable
from tdfunc.leaves.segments import is_untracked

#: For each row that was made for a view, a function that tells whether the source still holds it.
_IS_CURRENT = WeakTensorKeyDictionary()
#: For each row that was stacked by reference and then handed out itself, its codes and a weak reference to their table.
_LENT = WeakTensorKeyDictionary()
#: How often a write has put another tensor in the place of each jagged tensor.
_REPLACEMENTS = WeakTensorKeyDictionary()
_REPLACED = (
    "the source has replaced a ragged row since this view was taken, so the write would not reach that row. Index the "
    "source again, or clone() the view."
)


def watched_view(block: Block, leaf: Any, jagged: Tensor | None) -> Any:
    """The rows of a ragged `leaf`, which lie in this block and may be part of a `jagged` tensor, for writing."""
    row = block.view(leaf._codes)
    if not is_untracked(row) or leaf._read_only or hasattr(row, "stands_for_a_view"):
        return row
    if row is block.entry and not isinstance(leaf._table, FlatTable):
        _LENT[row] = leaf._codes, weakref.ref(leaf._table)
        return row
    row = row.detach()  # so that its own views name it as their base
    if jagged is not None:
        before = _REPLACEMENTS.get(jagged)
        _IS_CURRENT[row] = lambda: _REPLACEMENTS.get(jagged) == before
    else:
        then = leaf._with(leaf._codes.clone())  # a leaf, so that the table does not give its codes to other rows
        _IS_CURRENT[row] = lambda: torch.equal(leaf._codes, then._codes)
    return row


def note_replaced(jagged: Tensor) -> None:
    """Record that a write has put another tensor in the place of this one."""
    if not torch.compiler.is_compiling():
        _REPLACEMENTS[jagged] = _REPLACEMENTS.get(jagged, 0) + 1


def check_row_is_current(tensor: Tensor) -> None:
    """Refuse a write into a row that was made for a view, or into a part of one, if the source has replaced it."""
    if _IS_CURRENT.data:  # much quicker than asking the weak dict itself
        is_current = _IS_CURRENT.get(tensor if (base := view_base(tensor)) is None else base)
        if is_current is not None and not is_current():
            raise RuntimeError(_REPLACED)


def _was_replaced(row: Tensor) -> bool:
    if (found := _LENT.get(row)) is None or (table := found[1]()) is None:
        return False
    return any([block.entry is not row for block in table.get((found[0] >> ROW_BITS).unique().tolist())])


def check_lent_rows(leaves: Iterable[object]) -> None:
    """Refuse a write into a tree that has both a replaced row which was stacked by reference, and views.

    The tree that was stacked has that very row too, and stays writable: its other leaves are no views of the stack.
    """
    if not torch.compiler.is_compiling() and _LENT:
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if any(map(_was_replaced, tensors)) and any([view_base(x) is not None and x not in _LENT for x in tensors]):
            raise RuntimeError(_REPLACED)
