"""Hypothesis strategies for trees and for their indices."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tdfunc._extras import require
from tdfunc.leaves.column import Column
from tdfunc.leaves.ragged import Ragged
from tdfunc.tree.frozen import freeze
from tdfunc.typing import Shape

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

Draw = Callable[..., Any]
_KINDS = ("tensor", "constant", "column", "ragged")


def _st() -> Any:
    return require("hypothesis.strategies", "testing")


def batch_sizes(
    min_batch_dims: int = 0, max_batch_dims: int = 3, min_side: int = 0, max_side: int = 4
) -> "SearchStrategy[tuple[int, ...]]":
    """Batch sizes, with this many dims of these sizes."""
    st = _st()
    usual = st.integers(min(max(min_side, 1), max_side), max_side)  # an empty dim hides all that the others would show
    sides = st.one_of(usual, st.integers(min_side, max_side))
    return st.lists(sides, min_size=min_batch_dims, max_size=max(min_batch_dims, max_batch_dims)).map(tuple)


def _tensor(draw: Draw, shape: Shape, dtype: torch.dtype) -> Tensor:
    """Small multiples of 1/4, so that sums and products are exact. They come from a seed, since only shapes shrink."""
    generator = torch.Generator().manual_seed(draw(_st().integers(0, 1000)))
    whole = torch.randint(0 if dtype == torch.uint8 else -32, 33, shape, generator=generator)
    if dtype == torch.bool:
        return whole > 0
    return (whole / 4 if dtype.is_floating_point or dtype.is_complex else whole).to(dtype)


def _leaf(draw: Draw, batch: Shape, kinds: Sequence[str], dtypes: Sequence[torch.dtype]) -> Any:
    st = _st()
    kind, rows, words = draw(st.sampled_from(kinds)), math.prod(batch), st.sampled_from(["a", "b", "", "é", "xyz"])
    if kind == "constant":
        return draw(words)
    if kind == "column":
        return Column._from_flat(draw(st.lists(words, min_size=rows, max_size=rows)), batch)
    features, dtype = draw(batch_sizes(0, 2, 1, 3)), draw(st.sampled_from(dtypes))
    if kind == "tensor" or not batch:
        return _tensor(draw, batch + features, dtype)
    lengths = draw(st.lists(st.integers(0, 3), min_size=rows, max_size=rows))
    pieces = _tensor(draw, (sum(lengths), *features), dtype).split(lengths) if rows else []
    return Ragged._from_rows(pieces, batch)


def trees(
    *,
    batch_size: Sequence[int] | None = None,
    min_batch_dims: int = 0,
    max_batch_dims: int = 3,
    min_side: int = 0,
    max_side: int = 4,
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.float64, torch.int64),
    kinds: Sequence[str] = ("tensor",),
    min_keys: int = 0,
    max_keys: int = 3,
    max_depth: int = 2,
    finer: bool = True,
    names: bool = False,
    cls: Any = None,
) -> "SearchStrategy[Any]":
    """Trees of any structure, which are frozen unless `cls` says otherwise.

    >>> from hypothesis import given
    >>> @given(tree=tdfunc.testing.trees(min_batch_dims=1, min_side=1))
    ... def test_stack_undoes_unbind(tree):
    ...     tdfunc.testing.assert_close(tdfunc.stack(tdfunc.unbind(tree)), tree)
    >>> test_stack_undoes_unbind()

    Args:
        batch_size: A fixed batch size. Otherwise it is drawn within the next four bounds.
        min_batch_dims: The fewest batch dims.
        max_batch_dims: The most batch dims.
        min_side: The least size of a batch dim.
        max_side: The greatest size of a batch dim.
        dtypes: The dtypes of tensors. Their values are finite and small.
        kinds: The kinds of leaf, out of `"tensor"`, `"constant"`, `"column"` and `"ragged"`.
        min_keys: The fewest keys in a node.
        max_keys: The most keys in a node.
        max_depth: How deep children nest. 0 gives flat trees.
        finer: Let children have more batch dims than their parents.
        names: Name some batch dims.
        cls: `TensorDict` or a subclass, or a tensorclass, whose fields are then the top-level keys.
    """
    st = _st()
    if not kinds or set(kinds) - set(_KINDS):
        raise ValueError(f"kinds are some of {_KINDS}, not {kinds!r}.")
    any_keys = st.lists(
        st.text("abcxyz", min_size=1, max_size=2), min_size=min_keys, max_size=max(min_keys, max_keys), unique=True
    )
    fields = getattr(cls, "_fields", None)

    def node(draw: Draw, batch: Shape, depth: int, keys: Sequence[str]) -> dict[str, Any]:
        data = {}
        for key in keys:
            if depth < max_depth and draw(st.integers(0, 2)) == 2:
                own = batch + (draw(batch_sizes(0, 1, 1, 3)) if finer else ())
                data[key] = freeze(node(draw, own, depth + 1, draw(any_keys)), own)
            else:
                data[key] = _leaf(draw, batch, kinds, dtypes)
        return data

    def tree(draw: Draw) -> Any:
        sizes = batch_sizes(min_batch_dims, max_batch_dims, min_side, max_side)
        batch = draw(sizes) if batch_size is None else tuple(batch_size)
        labels = [draw(st.sampled_from([None, f"dim{i}"])) for i in range(len(batch))] if names else None
        frozen = freeze(node(draw, batch, 0, draw(any_keys) if fields is None else list(fields)), batch, names=labels)
        return frozen if cls is None else cls(frozen) if fields is None else cls.from_tensordict(frozen)

    return st.composite(tree)()


def indices(batch_size: Sequence[int], *, advanced: bool = True) -> "SearchStrategy[Any]":
    """Indices that are valid for a tree, or a tensor, of this batch size.

    They mix ints, slices, `None` and an ellipsis, and if `advanced`, lists, ranges, arrays, index tensors and masks.
    """
    st, batch = _st(), tuple(batch_size)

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
