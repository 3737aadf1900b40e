"""The hypothesis strategy for indices."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from tdfunc.testing.strategies import Draw, hypothesis_strategies
from tdfunc.typing import Index, Shape

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


def indices(batch_size: Sequence[int], *, advanced: bool = True) -> "SearchStrategy[Index]":
    """Indices that are valid for a tree, or a tensor, of this batch size.

    >>> from hypothesis import given
    >>> tree = tdfunc.freeze({"x": torch.arange(6).reshape(2, 3)}, [2, 3])
    >>> @given(index=tdfunc.testing.indices(tree.batch_size))
    ... def test_rows_and_keys_commute(index):
    ...     assert torch.equal(tree[index]["x"], tree["x"][index])
    >>> test_rows_and_keys_commute()

    Args:
        batch_size: The dims to index.
        advanced: Draw lists, ranges, arrays, index tensors and masks, besides ints, slices, `None` and an ellipsis.

    Returns:
        A hypothesis strategy.
    """
    st, batch = hypothesis_strategies(), tuple(batch_size)

    def item(draw: Draw, sizes: Shape, count: int) -> tuple[Any, int]:
        """One position and the dims it takes. Each advanced one picks `count` rows, so that they broadcast."""
        size = sizes[0]
        forms = ["slice"] + ["int"] * (size > 0) + ["rows", "mask"] * (advanced and (size > 0 or not count))
        form, row = draw(st.sampled_from(forms)), st.integers(-size, max(size - 1, 0))
        if form == "int":
            return draw(row), 1
        if form == "slice":
            bound = st.none() | st.integers(-size - 1, size + 1)
            return slice(draw(bound), draw(bound), draw(st.none() | st.integers(1, 3))), 1
        shape = sizes[: draw(st.integers(1, min(2, len(sizes))))]
        if form == "mask" and count <= math.prod(shape):
            chosen = torch.tensor(draw(st.permutations(range(math.prod(shape)))), dtype=torch.int64) < count
            return chosen.view(shape), len(shape)
        rows = torch.tensor(draw(st.lists(row, min_size=count, max_size=count)), dtype=torch.int64)
        return draw(st.sampled_from([rows, rows.tolist(), rows.numpy(), rows[None], range(min(1, size))])), 1

    def index(draw: Draw) -> Any:
        count, dim, dots = draw(st.sampled_from([2, 1, 3, 0])), 0, False
        items: list[Any] = []
        while dim < len(batch) and (dots or draw(st.integers(0, 4)) < 4):
            if draw(st.integers(0, 5)) == 5:
                items.append(None)
            if not dots and draw(st.integers(0, 5)) == 5:
                items.append(...)
                dim, dots = draw(st.integers(dim, len(batch))), True
                continue
            position, width = item(draw, batch[dim:], count)
            items.append(position)
            dim += width
        items += [None] * (draw(st.integers(0, 5)) == 5)
        return items[0] if len(items) == 1 and draw(st.booleans()) else tuple(items)

    return st.composite(index)()
