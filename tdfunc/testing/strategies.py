"""Hypothesis strategies for trees and their indices."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from tdfunc._extras import require
from tdfunc.core.node import Node
from tdfunc.core.packed import packed_as
from tdfunc.core.sequence import as_sequence
from tdfunc.core.traverse import entries_of, with_entries
from tdfunc.leaves.column import Column
from tdfunc.leaves.entry import Entry, take
from tdfunc.leaves.ragged import Ragged, is_jagged
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import freeze
from tdfunc.tree.pytrees import leaves_of, map_structure
from tdfunc.typing import Index, Shape

# Hypothesis strategies for trees.

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

Draw = Callable[..., Any]
_KINDS = ("tensor", "constant", "column", "ragged", "sequence")


def hypothesis_strategies() -> Any:
    """The module `hypothesis.strategies`, imported on first use."""
    return require("hypothesis.strategies", "testing")


def batch_sizes(
    min_batch_dims: int = 0, max_batch_dims: int = 3, min_side: int = 0, max_side: int = 4
) -> "SearchStrategy[tuple[int, ...]]":
    """Batch sizes.

    >>> from hypothesis import find
    >>> find(tdfunc.testing.batch_sizes(min_batch_dims=2, min_side=3), lambda batch: True)
    (3, 3)

    Args:
        min_batch_dims: The fewest dims.
        max_batch_dims: The most dims.
        min_side: The least size of a dim.
        max_side: The greatest size of a dim.

    Returns:
        A hypothesis strategy for tuples of ints.
    """
    st = hypothesis_strategies()
    usual = st.integers(min(max(min_side, 1), max_side), max_side)  # an empty dim hides all that the others would show
    sides = st.one_of(usual, st.integers(min_side, max_side))
    return st.lists(sides, min_size=min_batch_dims, max_size=max(min_batch_dims, max_batch_dims)).map(tuple)


def _tensor(draw: Draw, shape: Shape, dtype: torch.dtype) -> Tensor:
    """Small multiples of 1/4, so that sums and products are exact. They come from a seed, since only shapes shrink."""
    generator = torch.Generator().manual_seed(draw(hypothesis_strategies().integers(0, 1000)))
    whole = torch.randint(
        -32 if dtype.is_signed or dtype == torch.bool else 0, 33, shape, generator=generator, device="cpu"
    )
    if dtype == torch.bool:
        return whole > 0
    return (whole / 4 if dtype.is_floating_point or dtype.is_complex else whole).to(dtype)


def _leaf(draw: Draw, batch: Shape, kinds: Sequence[str], dtypes: Sequence[torch.dtype]) -> Any:
    st = hypothesis_strategies()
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


def _shaped_like(draw: Draw, entry: Any) -> Any:
    """An entry with the same structure, shapes, dtypes and devices, and new values."""
    if isinstance(entry, Node):
        return packed_as(entry, with_entries(entry, {k: _shaped_like(draw, v) for k, v in entries_of(entry).items()}))
    if isinstance(entry, Column):
        values = entry._flat()
        return Column._from_flat([draw(hypothesis_strategies().sampled_from(values)) for _ in values], entry.shape)
    if isinstance(entry, Entry):
        return entry._map(lambda x: _shaped_like(draw, x))
    if is_jagged(entry):
        drawn = torch.empty_like(entry)
        drawn.values().copy_(_shaped_like(draw, entry.values()))
        return drawn
    return _tensor(draw, tuple(entry.shape), entry.dtype).to(entry.device) if isinstance(entry, Tensor) else entry


def _trees_like(like: object, batch_size: Sequence[int] | None) -> "SearchStrategy[Any]":
    if not leaves_of(like):
        raise TypeError(f"like takes a tree or a pytree of tensors, not {like!r}.")
    if batch_size is not None:
        if not isinstance(like, Tree) or not like.numel():
            raise TypeError("with batch_size, like must be a tree that has at least one row.")
        rows = torch.arange(math.prod(batch_size)).reshape(tuple(batch_size)) % like.numel()
        like = take(like.rename(None), tuple(like.batch_size), rows)
    return hypothesis_strategies().composite(lambda draw: map_structure(lambda x: _shaped_like(draw, x), like))()


def trees(
    *,
    batch_size: Sequence[int] | None = None,
    min_batch_dims: int = 0,
    max_batch_dims: int = 3,
    min_side: int = 0,
    max_side: int = 4,
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.float64, torch.int64),
    kinds: Sequence[Literal["tensor", "constant", "column", "ragged", "sequence"]] = ("tensor",),
    min_keys: int = 0,
    max_keys: int = 3,
    max_depth: int = 2,
    finer: bool = True,
    names: bool = False,
    cls: type[Tree] | None = None,
    like: object = None,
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
        kinds: The kinds of leaf, out of `"tensor"`, `"constant"`, `"column"` and `"ragged"`. With `"sequence"`, some
            children are tuples and lists.
        min_keys: The fewest keys in a node.
        max_keys: The most keys in a node.
        max_depth: How deep children nest. 0 gives flat trees.
        finer: Let children have more batch dims than their parents.
        names: Name some batch dims.
        cls: `TensorDict` or a subclass, or a tensorclass, whose fields are then the top-level keys.
        like: A tree, or any pytree, whose types, keys, shapes, dtypes, devices and constants every example has. Only
            the values are drawn, those of a column from its own. `batch_size` gives a tree other batch dims, and the
            other options do not apply.

    Returns:
        A hypothesis strategy.
    """
    st = hypothesis_strategies()
    if not kinds or set(kinds) - set(_KINDS):
        raise ValueError(f"kinds are some of {_KINDS}, not {kinds!r}.")
    if like is not None:
        return _trees_like(like, batch_size)
    leaf_kinds = [kind for kind in kinds if kind != "sequence"] or ["tensor"]
    any_keys = st.lists(
        st.text("abcxyz", min_size=1, max_size=2), min_size=min_keys, max_size=max(min_keys, max_keys), unique=True
    )
    fields = getattr(cls, "_fields", None)

    def node(draw: Draw, batch: Shape, depth: int, keys: Sequence[str]) -> dict[str, Any]:
        data = {}
        for key in keys:
            if "sequence" in kinds and depth < max_depth and draw(st.integers(0, 2)) == 2:
                positions = [str(i) for i in range(draw(st.integers(1, max(max_keys, 1))))]
                items = freeze(node(draw, batch, depth + 1, positions), batch)
                data[key] = as_sequence(items, draw(st.sampled_from([tuple, list])))
            elif depth < max_depth and draw(st.integers(0, 2)) == 2:
                own = batch + (draw(batch_sizes(0, 1, 1, 3)) if finer else ())
                data[key] = freeze(node(draw, own, depth + 1, draw(any_keys)), own)
            else:
                data[key] = _leaf(draw, batch, leaf_kinds, dtypes)
        return data

    def tree(draw: Draw) -> Any:
        sizes = batch_sizes(min_batch_dims, max_batch_dims, min_side, max_side)
        batch = draw(sizes) if batch_size is None else tuple(batch_size)
        labels = [draw(st.sampled_from([None, f"dim{i}"])) for i in range(len(batch))] if names else None
        frozen = freeze(node(draw, batch, 0, draw(any_keys) if fields is None else list(fields)), batch, names=labels)
        return frozen if cls is None else cls(frozen) if fields is None else cls.from_tensordict(frozen)  # type: ignore[attr-defined,call-arg]

    return st.composite(tree)()


# The hypothesis strategy for indices.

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
