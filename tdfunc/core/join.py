"""Joins: operations that make one tree from several."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tdfunc.core.batch import as_names, lead_shape
from tdfunc.core.crossing import crossed
from tdfunc.core.node import N, Node, unequal_keys
from tdfunc.core.numbers import with_common_dtype
from tdfunc.core.packed import is_packed, packed_alike, parts_of
from tdfunc.errors import KeyMismatchError, MismatchError, blame
from tdfunc.leaves.column import as_column
from tdfunc.leaves.constant import Constant, same_value
from tdfunc.leaves.entry import Entry, Rename, inserted, is_python_value
from tdfunc.leaves.flat_rows import with_lists_as_rows
from tdfunc.leaves.ragged import Ragged, as_ragged, is_jagged
from tdfunc.typing import Names, Shape

_REMEDY = "tdfunc.lazy_stack keeps rows that differ, and tdfunc.pad_sequence pads them"


class Join:
    """One join: `fn` takes a tensor from each tree, led by `n` batch dims, and gives one led by `new`.

    Args:
        fn: The operation on tensors.
        n: How many batch dims each tree has.
        new: The batch size of the result.
        rename: What becomes of the dim names.
        lazy: Make ragged rows of entries that differ, rather than raise.
        separate_rows: Make a column of strings even where they are equal, as `stack_nodes` describes.
    """

    def __init__(
        self,
        fn: Callable[[Sequence[Tensor]], Tensor],
        n: int,
        new: Shape,
        rename: Rename = None,
        lazy: bool = False,
        separate_rows: bool = False,
    ) -> None:
        self.fn, self.n, self.new, self.rename = fn, n, new, rename
        self.lazy, self.separate_rows = lazy, separate_rows

    def nodes(self, nodes: Sequence[N]) -> N:
        """Join nodes that have the same batch dims after the joined ones."""
        first, packed = nodes[0], not self.lazy and packed_alike(nodes)
        datas = [node._data.parts if packed else node._data for node in nodes]
        keys, leads = datas[0].keys(), [node._batch for node in nodes]
        if all([data.keys() == keys for data in datas]):
            groups = [(key, [data[key] for data in datas]) for key in keys]
        else:
            groups = self._uneven(datas)
        data = {}
        for key, entries in groups:
            try:
                if self.separate_rows and key not in first._static and _are_own_strings(entries):
                    entries = [as_column(entry, lead) for entry, lead in zip(entries, leads, strict=True)]
                data[key] = self.entries(entries, leads)
            except Exception as error:
                if packed:  # try again on the leaves, so that the error names a key
                    return self.nodes([node._copy() for node in nodes])
                blame(error, key)
                raise
        names = shared_names(nodes)
        if names and self.rename is not None:
            names = self.rename(names[: self.n]) + names[self.n :]
        joined = (first._repacked if packed else first._like)(data, self.new + first._batch[self.n :], names)
        if first._device is not None and any(node._device not in (None, first._device) for node in nodes):
            joined._device = None
        return joined

    def _uneven(self, datas: Sequence[Any]) -> list[tuple[str, list[Any]]]:
        """Entries by key, with `None` where a tree lacks one. Only ragged rows may be absent."""
        groups = [(key, [data.get(key) for data in datas]) for key in {key: None for data in datas for key in data}]
        for key, entries in groups:
            if not self.lazy and not any(isinstance(entry, Ragged) for entry in entries):
                for i, data in enumerate(datas):
                    if (key in data) != (key in datas[0]):
                        raise unequal_keys(datas[0], data, i, f"; {_REMEDY}")
        return groups

    def entries(self, entries: Sequence[Any], leads: Sequence[Shape]) -> Any:
        """Join the entries under one key, from nodes whose batch sizes are `leads`."""
        kinds = set(map(type, entries))
        if kinds == {Tensor} and not self.lazy:
            return self._tensors(entries)
        if len(kinds) == 1 and is_python_value(entries[0]):
            return self._values(entries, leads)
        for entry, lead in zip(entries, leads, strict=True):
            if isinstance(entry, Node) and entry._batch != lead:
                entry._check_led_by(lead)
        if len(kinds) == 1 and isinstance(entries[0], Node):
            extra = entries[0]._batch[self.n :]
            if all(entry._batch[self.n :] == extra for entry in entries):
                return self.nodes(entries)
        if len(kinds) > 1 and not self.lazy:
            entries = with_lists_as_rows(entries, leads)
        if any(isinstance(entry, Ragged) or (leads[0] and is_jagged(entry)) for entry in entries):
            return self._ragged(entries, leads)
        if all(map(is_python_value, entries)):
            return self._values(entries, leads)
        if self.lazy:
            entries = with_common_dtype(entries)
            if len({self._describe(entry) for entry in entries}) > 1:
                return self._ragged(entries, leads)
        elif any(isinstance(entry, Entry) for entry in entries):
            self._compare(entries)
        return self.nodes(entries) if isinstance(entries[0], Node) else self._tensors(entries)

    def _tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        try:
            return self.fn(tensors)
        except RuntimeError:
            self._compare(tensors)
            raise

    def _describe(self, entry: Any) -> str:
        """All that must agree for entries to be joined."""
        if isinstance(entry, Node):
            kind = (
                "a tree" if isinstance(entry, entry._plain()) else f"a {type(entry).__qualname__} ({id(type(entry)):x})"
            )
            return f"{kind} with further batch dims {list(entry._batch[self.n :])}"
        if entry is None or isinstance(entry, Entry):
            return "nothing" if entry is None else "a Python value"
        return f"feature shape {list(entry.shape[self.n :])}" + (f" of {entry.dtype}" if self.lazy else "")

    def _compare(self, entries: Sequence[Any]) -> None:
        want = self._describe(entries[0])
        for i, entry in enumerate(entries):
            if (got := self._describe(entry)) != want:
                raise MismatchError(f"tree {i} has {got}, but tree 0 has {want}. {_REMEDY}.") from None

    def _values(self, entries: Sequence[Any], leads: Sequence[Shape]) -> Any:
        if all(isinstance(entry, Constant) and same_value(entry.data, entries[0].data) for entry in entries):
            return entries[0]._fresh()
        finer = longest([(lead_shape(e) or ())[len(lead) :] for e, lead in zip(entries, leads, strict=True)])
        columns = [as_column(entry, lead + finer) for entry, lead in zip(entries, leads, strict=True)]
        return columns[0]._join(columns, self._tensors)

    def _ragged(self, entries: Sequence[Any], leads: Sequence[Shape]) -> Any:
        parts = [as_ragged(entry, lead) for entry, lead in zip(entries, leads, strict=True)]
        joined = parts[0]._join(parts, self._tensors)
        joined._inner = max(0, min(joined._codes.ndim - 1, *[part._inner for part in parts]))
        tensors = all(isinstance(entry, (Tensor, Ragged)) for entry in entries)
        dims = {part._jagged for part, entry in zip(parts, entries, strict=True) if part._jagged or part is entry}
        joined._jagged = dims.pop() if tensors and len(dims) == 1 else 0
        return joined._settle(joined._codes, copied=not self.lazy)


def _is_text(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return len(value) > 0 and all([isinstance(item, (str, bytes)) for item in value])
    return isinstance(value, (str, bytes, os.PathLike))


def _are_own_strings(entries: Sequence[Any]) -> bool:
    """Whether these are string constants, other than one that a tree gave to each of its rows."""
    if not all([isinstance(entry, Constant) and _is_text(entry.data) for entry in entries]):
        return False
    return not all([entry._from_batch or entry._describes_all_rows for entry in entries])


def longest(shapes: Sequence[Shape]) -> Shape:
    """The first of the shapes with the most dims."""
    ndim = max([len(shape) for shape in shapes])
    return next(shape for shape in shapes if len(shape) == ndim)


def check_trees(trees: Sequence[Any], verb: str) -> None:
    """Refuse an empty list, things that are not trees, and records of different classes."""
    if not trees:
        raise ValueError(f"{verb} needs at least one tree.")
    first = trees[0]
    for i, tree in enumerate(trees):
        if not isinstance(tree, Node):
            raise TypeError(f"{verb}: item {i} is a {type(tree).__name__}, not a tree. Convert it with tdfunc.freeze.")
        if type(tree) is not type(first) and not all(isinstance(t, t._plain()) for t in (tree, first)):
            raise TypeError(
                f"{verb}: tree {i} is a {type(tree)} and tree 0 a {type(first)}, which are different classes even if "
                "their names agree. Convert them with tdfunc.freeze."
            )


def check_classes(trees: Sequence[Node]) -> None:
    """Refuse records of different classes. A record may be paired with a plain tree."""
    for tree in trees:
        if type(tree) is not type(trees[0]):
            records = [tree for tree in trees if not isinstance(tree, tree._plain())]
            check_trees(records or trees, "pairing by key")
            return


def shared_names(trees: Sequence[Node]) -> Names | None:
    """The dim names of trees that have equally many batch dims. A dim may be unnamed in some, but not named twice."""
    names = None
    for tree in trees:
        if tree._names and tree._names != names:
            pairs = list(zip(names or tree._names, tree._names, strict=True))
            if any(a is not None and b is not None and a != b for a, b in pairs):
                raise MismatchError(f"the dim names {list(tree._names)} and {list(names or ())} differ. Use rename.")
            names = as_names([b if a is None else a for a, b in pairs], tree._batch)
    return names


def _has_constants(tree: Node) -> bool:
    return any([isinstance(part, Constant) for part in parts_of(tree).values()])


def stack_nodes(trees: Sequence[N], dim: int = 0, lazy: bool = False, separate_rows: bool = False) -> N:
    """Join trees of one batch size along a new batch dim.

    With `separate_rows`, the trees are samples, and their strings make a column whether or not they happen to be equal.
    Static fields stay constants, as does the constant of a tree from which all the samples were taken as rows.
    """
    check_trees(trees, "stack")
    if separate_rows:  # the parts of a packed tree do not tell their keys
        trees = [tree._copy() if is_packed(tree) and _has_constants(tree) else tree for tree in trees]
    if lazy:  # ragged rows are held by reference
        trees = [crossed(tree, trees[0]) for tree in trees]
    batch, dim = trees[0]._batch, trees[0]._dim(dim, 1)
    for i, tree in enumerate(trees):
        if tree._batch != batch:
            raise MismatchError(
                f"stack: tree {i} has the batch size {list(tree._batch)}, but tree 0 has {list(batch)}. Use "
                "tdfunc.cat or tdfunc.pad_sequence, or give them equal batch sizes for tdfunc.lazy_stack."
            )
    new = (*batch[:dim], len(trees), *batch[dim:])
    return Join(lambda xs: torch.stack(xs, dim), len(batch), new, inserted(dim), lazy, separate_rows).nodes(trees)  # type: ignore[arg-type]


def cat_nodes(trees: Sequence[N], dim: int | str = 0) -> N:
    """Join trees along a batch dim that they have."""
    check_trees(trees, "cat")
    batch, at = trees[0]._batch, trees[0]._dim(dim)
    for i, tree in enumerate(trees):
        if len(tree._batch) != len(batch) or tree._batch[:at] + tree._batch[at + 1 :] != batch[:at] + batch[at + 1 :]:
            raise MismatchError(
                f"cat: tree {i} has the batch size {list(tree._batch)}, but tree 0 has {list(batch)}. They may "
                f"differ in dim {at} only; reshape or pad them."
            )
    sizes = [tree._batch[at] for tree in trees]
    new = (*batch[:at], sum(sizes), *batch[at + 1 :])
    if any([type(size) is int and size == 0 for size in sizes]):
        return Join(lambda xs: torch.cat(with_common_dtype(xs), at), len(batch), new).nodes(trees)
    return Join(lambda xs: torch.cat(xs, at), len(batch), new).nodes(trees)  # type: ignore[arg-type]


# Merging trees that have no leaf in common.


def merge_disjoint(nodes: Sequence[N]) -> N:
    """One tree with the leaves of all `nodes`, which have one batch size."""
    groups: dict[str, list[Any]] = {}
    for node in nodes:
        if node._batch != nodes[0]._batch:
            raise MismatchError(
                f"combine: the batch sizes {list(nodes[0]._batch)} and {list(node._batch)} differ. Expand one first."
            )
        for key, value in crossed(node, nodes[0])._data.items():
            groups.setdefault(key, []).append(value)
    merged = nodes[0]._like({}, nodes[0]._batch, shared_names(nodes))
    if any([node._device != merged._device for node in nodes]):
        merged._device = None
    for key, entries in groups.items():
        try:
            merged._accept(key, entries[0])
            if all([isinstance(entry, Node) for entry in entries]):
                merged._data[key] = entries[0] if len(entries) == 1 and entries[0]._frozen else merge_disjoint(entries)
            elif len(entries) == 1:
                merged._data[key] = entries[0]
            else:
                raise KeyMismatchError("combine: several trees have this key. To let the last one win, use update.")
        except Exception as error:
            blame(error, key)
            raise
    return merged
