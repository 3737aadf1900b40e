"""Hypothesis strategies for tensors, trees and their indices."""

import dataclasses
import functools
import itertools
import math
import re
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tdfunc._extras import require
from tdfunc.core.node import Node, as_sequence
from tdfunc.core.packed import packed_as
from tdfunc.core.traverse import entries_of, walk, with_entries
from tdfunc.errors import show
from tdfunc.keys import Path, as_path
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Entry, take
from tdfunc.leaves.ragged import Ragged, is_jagged
from tdfunc.tree.as_code import MAX_PERIOD, as_code
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import freeze
from tdfunc.tree.pytrees import leaves_of, open_container, zip_structures
from tdfunc.typing import Index, Shape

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


class _Exact:
    def __repr__(self) -> str:
        return "tdfunc.testing.exact"


#: For `elements=`: multiples of 1/4 up to 8, and integers up to 32, whose sums and products are exact.
exact = _Exact()

#: A strategy for single numbers, `exact`, or `None` for the default.
Elements: TypeAlias = "SearchStrategy[Any] | _Exact | None"
#: The dtype in which the values of a dtype that NumPy lacks are drawn.
_DRAWN_AS = {torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
#: About how many numbers of an example are drawn one by one, and the largest tensor that gets some of those.
_ROOM, _MAX_FREE = 100, 1024


def _exact_tensor(draw: Draw, shape: Shape, dtype: torch.dtype) -> Tensor:
    """The values come from a seed, so they do not shrink."""
    generator = torch.Generator().manual_seed(draw(hypothesis_strategies().integers(0, 1000)))
    whole = torch.randint(
        -32 if dtype.is_signed or dtype == torch.bool else 0, 33, shape, generator=generator, device="cpu"
    )
    if dtype == torch.bool:
        return whole > 0
    return (whole / 4 if dtype.is_floating_point or dtype.is_complex else whole).to(dtype)


def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    is_8_bit_float = dtype.is_floating_point and dtype.itemsize == 1
    return (
        torch.empty(0, dtype=torch.float32 if is_8_bit_float else _DRAWN_AS.get(dtype, dtype), device="cpu")
        .numpy()
        .dtype
    )


@functools.cache
def _any_number(dtype: torch.dtype) -> "SearchStrategy[Any]":
    """Finite numbers of every magnitude. Hypothesis favours extremes, so ordinary ones get a share of their own."""
    st = hypothesis_strategies()
    if dtype == torch.bool:
        return st.booleans()
    if dtype.is_complex:
        return st.builds(complex, *[_any_number(dtype.to_real())] * 2)
    if not dtype.is_floating_point:
        return st.integers(torch.iinfo(dtype).min, torch.iinfo(dtype).max) | st.integers(-8 * dtype.is_signed, 8)
    most, width = torch.finfo(dtype).max, 8 * _numpy_dtype(dtype).itemsize
    return st.floats(-most, most, width=width) | st.floats(-8, 8, width=width) | st.integers(-8, 8).map(float)


def _rounded(dtype: torch.dtype, number: Any) -> Any:
    """A user's number as a tensor of this dtype holds it, or `None` if it is to be passed over.

    That is one which is out of range, or a fraction that would round to a whole number, which may be an open bound.
    """
    if np.ndim(number) or isinstance(number, str):
        raise TypeError(f"elements draws single numbers, as st.floats(0, 1) does, but it gave {number!r}.")
    if dtype == torch.bool:
        return bool(number)
    if dtype.is_complex:
        return complex(_numpy_dtype(dtype).type(number))
    if not dtype.is_floating_point:
        return round(number) if torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max else None
    held = torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
    if held == number or number != number:
        return held
    return None if not math.isfinite(held) or (held % 1 == 0 and abs(held) < 2) else held


def _numbers(dtype: torch.dtype, elements: Any) -> "SearchStrategy[Any]":
    if elements is None:
        return _any_number(dtype)
    if not isinstance(elements, hypothesis_strategies().SearchStrategy):
        raise TypeError(f"elements is a hypothesis strategy or testing.exact, not {elements!r}. Try st.just.")
    return elements.map(functools.partial(_rounded, dtype)).filter(lambda number: number is not None)


class _Values:
    """Draws the values of one example.

    Hypothesis has room for a few hundred numbers in an example. So a large tensor, and every tensor once that room is
    used up, repeats a short run of numbers, which is drawn once for the example.
    """

    def __init__(self, draw: Draw) -> None:
        self.draw, self._room = draw, _ROOM
        self._runs: dict[tuple[Any, int], list[Any]] = {}

    def tensor(self, shape: Shape, dtype: torch.dtype, elements: Any) -> Tensor:
        if elements is exact:
            return _exact_tensor(self.draw, shape, dtype)
        count, numbers, drawn_as = math.prod(shape), _numbers(dtype, elements), _numpy_dtype(dtype)
        if count <= _MAX_FREE and self._room > 0:
            self._room -= math.isqrt(count) + 2  # about as many as `arrays` draws, before it fills in the rest
            arrays = require("hypothesis.extra.numpy", "testing").arrays
            values = self.draw(arrays(drawn_as, shape, elements=numbers, fill=numbers))
            return torch.tensor(values, device="cpu").to(dtype)
        key = (dtype, id(elements))
        run = self._runs.get(key) or self.run(numbers)
        self._runs[key] = run[1:] + run[:1]  # the next tensor starts at another place
        return torch.tensor(np.resize(np.array(run, drawn_as), shape), device="cpu").to(dtype)

    def run(self, values: "SearchStrategy[Any]") -> list[Any]:
        return self.draw(hypothesis_strategies().lists(values, min_size=1, max_size=MAX_PERIOD))

    def rows(self, count: int, values: "SearchStrategy[Any]") -> list[Any]:
        """A Python value for each row of a column."""
        drawn = [self.draw(values) for _ in range(count)] if count <= MAX_PERIOD else self.run(values)
        return list(itertools.islice(itertools.cycle(drawn), count))


@functools.cache
def _print_tensors_as_code() -> None:
    """A tensor's own text rounds its values and leaves some out, so a failing example could not be run again."""
    register = require("hypothesis.vendor.pretty", "testing").for_type_by_name
    register("torch", "Tensor", lambda x, printer, cycle: printer.text(as_code(x)))


def _print_named_tuples_as_code(value: object) -> None:
    """Hypothesis prints a named tuple by its own text, which has that of the tensors in it."""

    def show_call(record: Any, printer: Any, cycle: bool) -> None:
        printer.repr_call(type(record).__name__, [], record._asdict())

    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        register = require("hypothesis.vendor.pretty", "testing").for_type_by_name
        register(type(value).__module__, type(value).__name__, show_call)
    if (container := open_container(value)) is not None:
        for item in container.items:
            _print_named_tuples_as_code(item)


def tensors(
    shape: "int | Sequence[int | SearchStrategy[int]] | SearchStrategy[Any]",
    dtype: "torch.dtype | SearchStrategy[torch.dtype]" = torch.float32,
    elements: Elements = None,
) -> "SearchStrategy[Tensor]":
    """Tensors on the CPU, whose values shrink.

    >>> from hypothesis import find
    >>> find(tdfunc.testing.tensors((2,)), lambda x: x.exp().isinf().all())
    tensor([89., 89.])

    Args:
        shape: A shape. It may be a strategy, such as `batch_sizes()`, and so may each of its sizes.
        dtype: The dtype, or a strategy for it.
        elements: A strategy for the numbers, which are rounded to `dtype`, or `exact`. By default they are finite and
            of every magnitude, with zeros and repeats.

    Returns:
        A hypothesis strategy.
    """
    st = hypothesis_strategies()
    _print_tensors_as_code()

    def tensor(draw: Draw) -> Tensor:
        def drawn(value: Any) -> Any:
            return draw(value) if isinstance(value, st.SearchStrategy) else value

        sizes, kind = drawn(shape), drawn(dtype)
        if not isinstance(kind, torch.dtype):
            raise TypeError(f"dtype is one of torch's, such as torch.float32, not {kind!r}.")
        return _Values(draw).tensor((sizes,) if isinstance(sizes, int) else tuple(map(drawn, sizes)), kind, elements)

    return st.composite(tensor)()


class _ElementsByKey:
    """The `elements` of `trees`. What a mapping has for a child holds for all its leaves."""

    def __init__(self, elements: Any) -> None:
        self.by_path = dict(self._flattened(elements, ()))

    def _flattened(self, elements: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        if not isinstance(elements, Mapping):
            yield path, elements
            return
        for key, inner in elements.items():
            yield from self._flattened(inner, path + as_path(str(key) if isinstance(key, int) else key))

    def at(self, path: Path) -> Any:
        return next((self.by_path[path[:n]] for n in range(len(path), -1, -1) if path[:n] in self.by_path), None)

    def check_found(self, paths: Sequence[Path]) -> None:
        """Refuse a key that leads to none of these leaves, since its values would silently be the default ones."""
        for key in self.by_path:
            if key and not any([path[: len(key)] == key for path in paths]):
                known = ", ".join([show(path) for path in paths[:20]]) or "drawn at random. Give like= or cls="
                raise KeyError(f"elements has the key {show(key)}, and the keys of the examples are {known}.")


def _shaped_like(values: _Values, entry: Any, path: Path, elements: _ElementsByKey) -> Any:
    """An entry with the same structure, shapes, dtypes and devices, and new values."""
    if isinstance(entry, Node):
        drawn = {key: _shaped_like(values, e, (*path, key), elements) for key, e in entries_of(entry).items()}
        return packed_as(entry, with_entries(entry, drawn))
    if isinstance(entry, Column):
        st, given, rows = hypothesis_strategies(), elements.by_path.get(path) if path else None, entry.shape.numel()
        if isinstance(given, st.SearchStrategy):
            return entry._fitted(Column._from_flat(values.rows(rows, given), entry.shape))
        chosen = torch.tensor(values.rows(rows, st.integers(0, max(rows - 1, 0))), dtype=torch.int64)
        return take(entry, tuple(entry.shape), chosen.view(entry.shape))
    if isinstance(entry, Entry):
        return entry._map(lambda x: _shaped_like(values, x, path, elements))
    if is_jagged(entry):
        jagged = torch.empty_like(entry)
        jagged.values().copy_(_shaped_like(values, entry.values(), path, elements))
        return jagged
    if isinstance(entry, Tensor):
        return values.tensor(tuple(entry.shape), entry.dtype, elements.at(path)).to(entry.device)
    if isinstance(entry, np.ndarray):
        raise TypeError("like takes no NumPy array. Convert it with torch.from_numpy, or use hypothesis.extra.numpy.")
    return entry


def _trees_like(like: object, batch_size: Sequence[int] | None, elements: _ElementsByKey) -> "SearchStrategy[Any]":
    if not leaves_of(like):
        raise TypeError(f"like takes a tree or a pytree of tensors, not {like!r}.")
    if batch_size is not None:
        if not isinstance(like, Tree) or not like.numel():
            raise TypeError("with batch_size, like must be a tree that has at least one row.")
        rows = torch.arange(math.prod(batch_size)).reshape(tuple(batch_size)) % like.numel()
        like = take(like.rename(None), tuple(like.batch_size), rows)
    paths: list[Path] = []

    def note(path: Path, leaf: Any) -> Any:
        paths.extend([below for below, _ in walk(leaf, path)] if isinstance(leaf, Node) else [path])
        return leaf

    zip_structures(note, [like])
    elements.check_found(paths)
    _print_named_tuples_as_code(like)

    def example(draw: Draw) -> Any:
        values = _Values(draw)
        return zip_structures(lambda path, x: _shaped_like(values, x, path, elements), [like])

    return hypothesis_strategies().composite(example)()


def _annotation(rule: Any) -> Any:
    """A field's annotation without `| None`, and evaluated if it is text. `None` if it offers a choice."""
    hint = rule.declared.type
    if isinstance(hint, str):
        try:
            hint = eval(hint, dict(vars(sys.modules[rule.module])), dict(rule.local_names))
        except (NameError, SyntaxError):  # annotations may hold any text
            return None
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else [hint]
    options = [option for option in options if option is not type(None)]
    return options[0] if len(options) == 1 else None


def _is_subclass(hint: Any, cls: type) -> bool:
    return isinstance(hint, type) and issubclass(hint, cls)


def _dims(hint: Any) -> list[str] | None:
    """The dims of a jaxtyping annotation, without the marks that only widen what it accepts."""
    if not isinstance(text := getattr(hint, "dim_str", None), str):
        return None
    return [re.sub(r"^(\w+=)?[#?]*(\*?)[#?]*", r"\2", dim).replace("...", "*_") for dim in text.split()]


def _shared_dims(cls: Any) -> int | None:
    """How many named dims lead all the annotations of a tensorclass, or `None` if they leave room for any number."""
    shapes = [dims for rule in cls._fields.values() if (dims := _dims(_annotation(rule))) is not None]
    fixed = [dims for dims in shapes if not dims or not dims[0].startswith("*")]
    shared = [len(set(names)) == 1 and names[0].isidentifier() for names in zip(*fixed, strict=False)]
    return [*shared, False].index(False) if fixed else None


def _field_paths(cls: Any, seen: tuple[Any, ...] = ()) -> list[Path]:
    paths: list[Path] = []
    for name, rule in cls._fields.items():
        is_nested = hasattr(hint := _annotation(rule), "from_tensordict") and hint not in (cls, *seen)
        paths += [(name, *path) for path in _field_paths(hint, (cls, *seen))] if is_nested else [(name,)]
    return paths


@dataclasses.dataclass
class _Example:
    """Draws one tree, with the options of `trees`."""

    draw: Draw
    values: _Values
    elements: _ElementsByKey
    dtypes: Sequence[torch.dtype]
    kinds: Sequence[str]
    min_keys: int
    max_keys: int
    max_depth: int
    max_side: int
    finer: bool
    #: The sizes that the names in annotations stand for, and the dtype for each set of dtypes that they allow.
    settled: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def entries(self, batch: Shape, path: Path, keys: Sequence[str] | None = None) -> dict[str, Any]:
        st = hypothesis_strategies()
        if keys is None:
            key, most = st.text("abcxyz", min_size=1, max_size=2), max(self.min_keys, self.max_keys)
            keys = self.draw(st.lists(key, min_size=self.min_keys, max_size=most, unique=True))
        return {key: self._entry(batch, (*path, key)) for key in keys}

    def _entry(self, batch: Shape, path: Path) -> Any:
        st, draw, may_nest = hypothesis_strategies(), self.draw, len(path) <= self.max_depth
        if "sequence" in self.kinds and may_nest and draw(st.integers(0, 2)) == 2:
            positions = [str(i) for i in range(draw(st.integers(1, max(self.max_keys, 1))))]
            return as_sequence(
                freeze(self.entries(batch, path, positions), batch), draw(st.sampled_from([tuple, list]))
            )
        if may_nest and draw(st.integers(0, 2)) == 2:
            own = batch + (draw(batch_sizes(0, 1, 1, 3)) if self.finer else ())
            return freeze(self.entries(own, path), own)
        kinds = [kind for kind in self.kinds if kind != "sequence"] or ["tensor"]
        return self._leaf(batch, path, draw(st.sampled_from(kinds)))

    def _leaf(self, batch: Shape, path: Path, kind: str) -> Any:
        st, draw, rows = hypothesis_strategies(), self.draw, math.prod(batch)
        words = st.sampled_from(["a", "b", "", "é", "xyz"])
        if kind == "constant":
            return draw(words)
        if kind == "column":
            return Column._from_flat(draw(st.lists(words, min_size=rows, max_size=rows)), batch)
        features, dtype = draw(batch_sizes(0, 2, 1, 3)), draw(st.sampled_from(self.dtypes))
        if kind == "tensor" or not batch:
            return self.values.tensor(batch + features, dtype, self.elements.at(path))
        lengths = draw(st.lists(st.integers(0, 3), min_size=rows, max_size=rows))
        pieces = (
            self.values.tensor((sum(lengths), *features), dtype, self.elements.at(path)).split(lengths) if rows else []
        )
        return Ragged._from_rows(pieces, batch)

    def fields(self, cls: Any, batch: Shape, path: Path, within: tuple[Any, ...] = ()) -> dict[str, Any]:
        """The entries of a tensorclass, which lies `within` records of other classes."""
        hints = {name: _annotation(rule) for name, rule in cls._fields.items()}
        shapes = {name: self._after_batch(dims, batch) for name, h in hints.items() if (dims := _dims(h)) is not None}
        for dim in itertools.chain(*shapes.values()):  # before any size that is worked out from the named ones
            if dim.lstrip("*").isidentifier():
                self._sizes(dim)
        data: dict[str, Any] = {}
        for name, hint in hints.items():
            at, rule = (*path, name), cls._fields[name]
            if name in shapes:
                shape = batch + tuple([size for dim in shapes[name] for size in self._sizes(dim)])
                data[name] = self.values.tensor(shape, self._dtype(hint.dtypes), self.elements.at(at))
            elif hasattr(hint, "from_tensordict"):
                if hint not in (cls, *within):
                    data[name] = hint.from_tensordict(freeze(self.fields(hint, batch, at, (cls, *within)), batch))
            elif hint in (None, Any, object) and not rule.static:
                data[name] = self._entry(batch, at)
            elif _is_subclass(hint, Tensor) and not rule.static:
                data[name] = self._leaf(batch, at, "tensor")
            elif _is_subclass(hint, Tree):
                data[name] = freeze(self.entries(batch, at), batch)
            else:
                data[name] = self._python_value(hint, rule, batch, at)
        return data

    def _python_value(self, hint: Any, rule: Any, batch: Shape, path: Path) -> Entry:
        """A field that holds no tensor. With rows, a `list[str]` has a string for each."""
        st, given = hypothesis_strategies(), self.elements.by_path.get(path)
        given = None if given is exact else given
        if hint == list[str] and batch and not rule.static:
            return Column._from_flat(self.values.rows(math.prod(batch), st.text() if given is None else given), batch)
        if given is None and rule.declared.default is not dataclasses.MISSING:
            return Constant(rule.declared.default)
        if given is None and rule.declared.default_factory is not dataclasses.MISSING:
            return Constant(rule.declared.default_factory())
        return Constant(self.draw(st.from_type(hint) if given is None else given))

    def _after_batch(self, dims: list[str], batch: Shape) -> list[str]:
        """The dims that follow the batch dims. An annotation that has no room for those describes one row."""
        if dims and dims[0].startswith("*"):
            self.settled[dims[0]] = batch
            return dims[1:]
        settled = dict(self.settled)
        for dim, size in zip(dims, batch, strict=False):
            if dim != str(size) and not (
                dim.isidentifier() and (dim[0] == "_" or settled.setdefault(dim, size) == size)
            ):
                return dims
        if len(dims) < len(batch):
            return dims
        self.settled = settled
        return dims[len(batch) :]

    def _sizes(self, dim: str) -> Shape:
        """What one dim of an annotation stands for: a number, a name, `*name`, or an expression such as `time+1`."""
        if not dim.lstrip("*").isidentifier():
            return (eval(dim, {}, self.settled),)
        if dim not in self.settled or dim.lstrip("*")[0] == "_":
            sides = (
                batch_sizes(0, 2, 1, 3) if dim[0] == "*" else hypothesis_strategies().integers(1, max(self.max_side, 1))
            )
            self.settled[dim] = self.draw(sides)
        return self.settled[dim] if dim[0] == "*" else (self.settled[dim],)

    def _dtype(self, allowed: Any) -> torch.dtype:
        """Fields that allow the same dtypes get the same one, so that they can be multiplied."""
        if allowed not in self.settled:
            options = list(self.dtypes)
            if isinstance(allowed, tuple):
                named = [getattr(torch, name) for name in allowed if isinstance(name, str) and hasattr(torch, name)]
                usual = [dtype for dtype in (torch.uint8, torch.complex64) if dtype in named]
                options = [dtype for dtype in options if dtype in named] or usual or named[-1:]
            self.settled[allowed] = self.draw(hypothesis_strategies().sampled_from(options))
        return self.settled[allowed]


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
    elements: "Elements | Mapping[Any, Any]" = None,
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
        dtypes: The dtypes of tensors.
        kinds: The kinds of leaf, out of `"tensor"`, `"constant"`, `"column"` and `"ragged"`. With `"sequence"`, some
            children are tuples and lists.
        min_keys: The fewest keys in a node.
        max_keys: The most keys in a node.
        max_depth: How deep children nest. 0 gives flat trees.
        finer: Let children have more batch dims than their parents.
        names: Name some batch dims.
        cls: `TensorDict` or a subclass, or a tensorclass, whose fields are then the top-level keys. They follow
            their jaxtyping annotations: dtypes, fixed sizes, and named sizes that agree across the fields.
        like: A tree, or any pytree, whose types, keys, shapes, dtypes, devices and constants every example has. Only
            the values are drawn, those of a column from its own. `batch_size` gives a tree other batch dims, and of
            the other options only `elements` applies.
        elements: The values of the tensors, as for `tensors`. With `like` or `cls` it may be a mapping from keys to
            strategies, and the other keys get the default.

    Returns:
        A hypothesis strategy. A failing example prints as code that rebuilds it.
    """
    st = hypothesis_strategies()
    if not kinds or set(kinds) - set(_KINDS):
        raise ValueError(f"kinds are some of {_KINDS}, not {kinds!r}.")
    if cls is not None and not _is_subclass(cls, Tree):
        raise TypeError(
            f"cls is TensorDict or a tensorclass, not {cls!r}. For anything else, give an example as like=."
        )
    _print_tensors_as_code()
    by_key, is_record = _ElementsByKey(elements), hasattr(cls, "_fields")
    if like is not None:
        return _trees_like(like, batch_size, by_key)
    by_key.check_found(_field_paths(cls) if is_record else [])
    if is_record and (room := _shared_dims(cls)) is not None:
        max_batch_dims = min(max_batch_dims, room)

    def tree(draw: Draw) -> Any:
        sizes = batch_sizes(min_batch_dims, max_batch_dims, min_side, max_side)
        batch = draw(sizes) if batch_size is None else tuple(batch_size)
        labels = [draw(st.sampled_from([None, f"dim{i}"])) for i in range(len(batch))] if names else None
        example = _Example(draw, _Values(draw), by_key, dtypes, kinds, min_keys, max_keys, max_depth, max_side, finer)
        frozen = freeze(
            example.fields(cls, batch, ()) if is_record else example.entries(batch, ()), batch, names=labels
        )
        return frozen if cls is None else cls.from_tensordict(frozen) if is_record else cls(frozen)  # type: ignore[attr-defined,call-arg]

    return st.composite(tree)()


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
