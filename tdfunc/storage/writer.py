"""Appending rows to a store."""

import atexit
import contextlib
import functools
import math
import os
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from tdfunc.core.batch import lead_shape
from tdfunc.core.contents import data_in
from tdfunc.core.foreign import is_foreign
from tdfunc.core.node import Node
from tdfunc.core.numbers import from_numbers
from tdfunc.core.tables import UNNAMED_INDEX
from tdfunc.core.traverse import batch_of, entries_of, walk
from tdfunc.errors import KeyMismatchError, MismatchError, blame
from tdfunc.keys import as_path
from tdfunc.leaves.column import Categories, Column, TypedColumn, as_type, column, in_one_type, listed_numbers
from tdfunc.leaves.constant import Constant, UnbatchedTensor, same_value
from tdfunc.leaves.flat_rows import absent_rows, cast_exactly, even_rows, flat_kind, is_whole_numbers, listed_rows
from tdfunc.leaves.ragged import Ragged, as_ragged, is_dense, is_jagged, jagged_to_ragged
from tdfunc.storage.arrays import Stored, array_of, dtype_name, dtype_named, roomy_start
from tdfunc.storage.change import Change, check_limits
from tdfunc.storage.descriptions import Description, arrays_in, describe_node, dumps, entry_at, to_json
from tdfunc.storage.encode import Encoder, RaggedSegments, TextSegments
from tdfunc.storage.reader import Mapper
from tdfunc.storage.saving import Exists, taken
from tdfunc.tree.frozen import freeze
from tdfunc.typing import Shape

# Fitting a batch to the rows that a store has, so that the store holds what `cat` of the two would.

_STORED_KINDS = {
    "tree": "a tree",
    "tensor": "a tensor",
    "constant": "a Python value",
    "column": "Python values",
    "typed": "a column of numbers, times or categories",
}


def _unfit(given: str, stored: str, remedy: str = "Convert it") -> MismatchError:
    return MismatchError(f"the batch has {given}, and the store has {stored}. {remedy}.")


def _other_kind(entry: Any, old: Description) -> MismatchError:
    kinds = [(Node, "a tree"), (Ragged, "ragged rows"), ((Column, Constant), "Python values")]
    given = next((name for cls, name in kinds if isinstance(entry, cls)), "a tensor")  # type: ignore[arg-type]
    given = f"a column of {entry._type}" if isinstance(entry, TypedColumn) else given
    stored = _STORED_KINDS.get(old["kind"], "ragged rows")
    if "Python values" in (given, stored):
        return _unfit(given, stored, "Convert it, or give this key as tdfunc.column in every batch")
    return _unfit(given, stored)


def _check_items(dtype: Any, shape: Shape, stored_dtype: str, stored_shape: list[int], remedy: str) -> None:
    if dtype_name(dtype) != stored_dtype:
        raise _unfit(f"the dtype {dtype_name(dtype)}", stored_dtype, "Convert it with to()")
    if list(shape) != stored_shape:
        raise _unfit(f"the feature shape {list(shape)}", str(stored_shape), remedy)


def _spread(constant: Constant, shape: Shape) -> Column:
    """A constant as a column that takes no memory for its rows."""
    cell = Column._filled(constant.data, ())
    return cell._with(cell._codes.expand(shape))


class Appender(Encoder):
    """Continues stored entries. One that cannot take the batch in its present form is first written anew, once.

    Args:
        files: The number of the first new file.
        decode: Maps the leaf with a description.
        fixed: The files that must not grow.
    """

    exact = False

    def __init__(self, files: int, decode: Callable[[Description], Any], fixed: Collection[str]) -> None:
        super().__init__(files=files)
        self.decode, self.fixed = decode, fixed

    def extend(self, node: Any, old: Description, depth: int = 1) -> Description:
        """The description of the rows of `old`, and then those of `node`."""
        if not isinstance(node, Node):
            raise _other_kind(node, old)
        found, entries, stored = describe_node(node), entries_of(node), tuple(old["batch_size"])
        if batch_of(node)[1:] != stored[1:]:
            raise _unfit(f"the batch size {list(batch_of(node))}", str(list(stored)), "Only the first dim may differ")
        if entries.keys() != old["entries"].keys():
            if all(map(UNNAMED_INDEX.fullmatch, entries.keys() ^ old["entries"].keys())):
                raise KeyMismatchError(
                    "of the batch and the store, only one has a pandas index that is more than a range. Call "
                    "reset_index(drop=True) on every frame, or give every index a name."
                )
            sides = [("lacks", old["entries"], entries), ("also has", entries, old["entries"])]
            told = [f"{verb} {keys[:10]}" for verb, a, b in sides if (keys := [key for key in a if key not in b])]
            raise KeyMismatchError(
                f"compared with the store, the batch {' and '.join(told)}. Give it the same keys, or change the "
                "store's with tdfunc.update_store."
            )
        for key, before in old["entries"].items():
            try:
                if before["kind"] == "tree":
                    found["entries"][key] = self.extend(entries[key], before, depth + 1)
                else:
                    found["entries"][key] = self._leaf(entries[key], before, batch_of(node), stored, depth + 1)
            except Exception as error:
                blame(error, key)
                raise
        kept = {name: value for name, value in old.items() if name != "packed"}  # a packed store is read into memory
        return kept | {"batch_size": [stored[0] + batch_of(node)[0], *stored[1:]], "entries": found["entries"]}

    def _leaf(self, entry: Any, old: Description, lead: Shape, stored: Shape, depth: int) -> Description:
        if old["kind"] == "unbatched" or isinstance(entry, UnbatchedTensor):
            is_same = old["kind"] == "unbatched" and isinstance(entry, UnbatchedTensor)
            if not (is_same and same_value(entry.data.cpu(), self.decode(old).data)):
                raise MismatchError("an UnbatchedTensor must be the same in the store and in every batch.")
            return old
        if old["kind"] == "constant":
            if isinstance(entry, Constant) and dumps(to_json(entry.data)) == dumps(old["value"]):
                return old
            if not isinstance(entry, (Constant, Column)):
                raise _other_kind(entry, old)
            return self._values_onto(entry, old, lead, stored)
        if old["kind"] == "column" and not stored[0]:  # an empty list tells nothing of what is to come
            return self.entry(entry, None, depth)
        if old["kind"] == "tensor" and isinstance(entry, Column):
            numbers = listed_numbers(entry, dtype_named(old["dtype"]))
            entry = entry if numbers is None else numbers
        if old["kind"] in ("rows", "ragged") and (absent := absent_rows(entry)) is not None:
            entry = absent
        if old["kind"] == "typed":
            return self._typed_onto(entry, self.decode(old), lead, None if self._is_fixed(old) else old)
        if (before := self._with_room_for_gaps(entry, old)) is not None:
            if isinstance(before, TypedColumn):
                return self._typed_onto(entry, before, lead, None)
            old = self.entry(before)
        if old["kind"] == "column" and isinstance(entry, (Constant, Column)):
            return self._values_onto(entry, old, lead, tuple(old["codes"]["shape"]))
        if old["kind"] == "tensor" and is_dense(entry):
            remedy = "For rows of unequal length, use tdfunc.ragged"
            _check_items(entry.dtype, entry.shape[len(lead) :], old["dtype"], old["shape"][len(lead) :], remedy)
            old = self.entry(self.decode(old)) if self._is_fixed(old) else old
            return self._array(array_of(entry), old)
        if old["kind"] in ("tensor", "column"):
            old = self._as_rows(entry, old, stored)
        elif self._is_fixed(old) or (old["kind"] == "ragged" and "order" not in old) or self._has_gap(old):
            old = self.entry(self.decode(old), None, depth)
        if old["kind"] == "rows" and isinstance(entry, Ragged) and any([row is None for row, _ in entry._samples()]):
            old = self._blocks(self.decode(old), depth)  # one buffer has no place for an absent row
        if old["kind"] == "ragged":
            return self._blocks_onto(entry, old, lead, depth)
        return self._rows_onto(entry, old, lead)

    def _is_fixed(self, old: Description) -> bool:
        return bool(self.fixed) and any([array["file"] in self.fixed for _, array in arrays_in(old)])

    def _has_gap(self, old: Description) -> bool:
        """Whether the values of a jagged tensor go on after its last row, as version 1 allows."""
        return old["kind"] == "jagged" and int(self.decode(old).offsets()[-1]) != old["values"]["shape"][old["dim"] - 1]

    def _with_room_for_gaps(self, entry: Any, old: Description) -> Tensor | Column | Ragged | None:
        """The stored rows in another kind, if only gaps set them apart from the batch."""
        if old["kind"] == "tensor" and isinstance(entry, TypedColumn) and entry._has_numbers:
            before = self.decode(old)
            return TypedColumn._from_numbers(before) if is_whole_numbers(before) else None
        if old["kind"] == "column" and is_dense(entry):
            return listed_numbers(self.decode(old), entry.dtype)
        if old["kind"] == "column" and isinstance(entry, Ragged):
            return absent_rows(self.decode(old))
        if old["kind"] == "column" and isinstance(entry, TypedColumn):
            shape = tuple(old["codes"]["shape"])
            may_be_gaps = old["text"]["shape"][0] == math.prod(shape)  # each takes one byte
            return entry._blank(shape) if may_be_gaps and self.decode(old).isna().all() else None
        return None

    def _typed_onto(self, entry: Any, before: TypedColumn, lead: Shape, old: Description | None) -> Description:
        """Continue the rows `before`, which are written anew if they have no `old` files, or their codes change."""
        if isinstance(entry, Constant):
            entry = _spread(entry, lead + before.shape[len(lead) :])
        elif is_whole_numbers(entry):
            entry = TypedColumn._from_numbers(entry)
        if not isinstance(entry, Column):
            raise _other_kind(entry, {"kind": "typed"})
        if entry.shape[1:] != before.shape[1:]:
            raise _unfit(f"a column of shape {list(entry.shape)}", str(list(before.shape)), "Reshape it")
        try:
            batch = as_type(entry, before._type)
        except MismatchError:
            batch = in_one_type([before[:0] if before._is(Categories) else before, entry])[1]
        if old is None or batch._type != before._type:
            if old is not None and batch._is(Categories) and not batch._type.ordered:  # the new ones come last
                known = len(before._type.labels)
                added = batch._type.labels[known:]
                old = old | {"categories": self._leaf(added, old["categories"], (len(added),), (known,), 1)}
            else:
                old = self.entry(as_type(before, batch._type))
        return old | {"codes": self._array(array_of(batch._readable()), old, "codes")}

    def _values_onto(self, entry: Any, old: Description, lead: Shape, stored: Shape) -> Description:
        """A stored constant first becomes a column, and stored strings become JSON when other values arrive."""
        column = _spread(entry, lead + stored[len(lead) :]) if isinstance(entry, Constant) else entry
        if column.shape[1:] != stored[1:]:
            raise _unfit(f"a column of shape {list(column.shape)}", str(list(stored)), "Reshape it")
        texts = TextSegments(column, None, old.get("encoding") == "json")
        if old["kind"] == "constant" or self._is_fixed(old) or texts.is_json != (old["encoding"] == "json"):
            before = self.decode(old)
            before = _spread(before, stored) if isinstance(before, Constant) else before
            old = self._column(TextSegments(before, None, texts.is_json))
            texts = TextSegments(column, None, old["encoding"] == "json")
        return self._column(texts, old)

    def _as_rows(self, entry: Any, old: Description, stored: Shape) -> Description:
        """Store a tensor, or a column of lists, as ragged rows: its lists may only have happened to be even, or not."""
        leaf = self.decode(old)
        if isinstance(leaf, Column):
            rows = listed_rows(leaf, getattr(entry, "dtype", None))
        else:
            rows = even_rows(leaf, stored) if leaf.ndim > len(stored) else None
        if rows is None:
            raise _other_kind(entry, old)
        return self.entry(rows)

    def _rows_onto(self, entry: Any, old: Description, lead: Shape) -> Description:
        if old.get("dim", 1) != 1:
            raise ValueError("a jagged tensor grows only if its rows differ in their first dim. Store it transposed.")
        values = old["values"]
        dtype, is_settled = dtype_named(values["dtype"]), values["shape"][0] > 0
        leaf = jagged_to_ragged(entry, lead)
        if is_dense(leaf) and leaf.ndim > len(lead):
            leaf = even_rows(leaf, lead)
        elif isinstance(leaf, Column) and (leaf := listed_rows(leaf, dtype)) is not None and is_settled:
            leaf = leaf._map(lambda x: cast_exactly(x, dtype))
        if not isinstance(leaf, Ragged):
            raise _other_kind(entry, old)
        stored = tuple(old["codes"]["shape"][1:]) if "codes" in old else ()
        if (kind := flat_kind(leaf, exact=False)) is None or (lead_shape(leaf) or ())[1:] != stored:
            raise _unfit(f"{leaf!r}", "rows of one dtype that differ in their first dim only", "Convert or pad them")
        if is_settled and leaf.lengths().any():
            _check_items(*kind, values["dtype"], values["shape"][1:], "Rows may differ in their first dim only")
        segments = RaggedSegments(leaf, None, *kind)
        return self._rows(segments, old) if old["kind"] == "rows" else self._jagged(segments, entry, old)

    def _blocks_onto(self, entry: Any, old: Description, lead: Shape, depth: int) -> Description:
        """Rows that differ in many ways take any more, except that those with one dtype and rank keep them."""
        stored = tuple(old["codes"]["shape"][1:])
        has_only_tensors = len(old["packs"]) == 1 and all([block["entry"] is None for block in old["blocks"]])
        if has_only_tensors and (rows := listed_rows(entry)) is not None:
            entry = rows._map(lambda x: cast_exactly(x, dtype_named(old["packs"][0]["values"]["dtype"])))
        leaf = as_ragged(entry, (lead[0], *stored))
        if leaf.batch_size[1:] != stored or not (is_jagged(entry) or isinstance(entry, (Ragged, Constant))):
            if (shape := lead_shape(entry) or ())[1 : len(stored) + 1] != stored or isinstance(entry, Ragged):
                raise _unfit(f"the shape {list(shape)}", f"rows of the shape {list(stored)}", "Reshape it")
        if has_only_tensors:
            dtype, ndim = old["packs"][0]["values"]["dtype"], old["packs"][0]["shapes"]["shape"][1] - 1
            for sample, n in [found for found in leaf._samples() if found[0] is not None]:
                if not is_dense(sample):
                    raise _other_kind(sample, old)
                if sample.numel() and (given := (dtype_name(sample.dtype), sample.ndim - n)) != (dtype, ndim):
                    raise _unfit("rows of {} with {} dims".format(*given), f"{dtype} with {ndim}")
        return self._blocks(leaf, depth, old)


# The writer.

_NO_ROWS: Description = {"kind": "tree", "batch_size": [0], "names": None, "entries": {}}
_WRITERS: "weakref.WeakSet[Writer]" = weakref.WeakSet()


@atexit.register
def _finish_writers() -> None:
    """By the time that Python drops the last objects, too little of it is left to commit."""
    with contextlib.ExitStack() as stack:  # which goes on after an error
        for writer in list(_WRITERS):
            stack.callback(writer._finish)


def _from_list(values: list[Any], stored: Description | None) -> Any:
    """A list with an item for each row. Numbers get the stored dtype, or else float64, so that later ones fit too."""
    if data_in(values):
        return values
    rows: Ragged | Tensor | None = None
    has_values = stored and (
        stored["kind"] in ("constant", "typed") or (stored["kind"] == "column" and stored["codes"]["shape"][0])
    )
    if values and not has_values:
        if (rows := from_numbers(values)) is None:
            rows = listed_rows(column(values), torch.float64)
        elif rows.is_floating_point():
            rows = torch.tensor(values, dtype=torch.float64)
    if rows is None:
        dtype = torch.float64 if float in map(type, values) else None
        with_gaps = listed_numbers(column(values), dtype) if values and stored is None else None
        return column(values) if with_gaps is None else with_gaps
    array = stored and stored.get("values", stored)
    if not array or "dtype" not in array or not all(array["shape"]):
        return rows
    cast = functools.partial(cast_exactly, dtype=dtype_named(array["dtype"]))
    return cast(rows) if isinstance(rows, Tensor) else rows._map(cast)


def _with_lists_converted(batch: Mapping[Any, Any], stored: Description | None) -> dict[Any, Any]:
    converted = {}
    for key, value in batch.items():
        old = stored and entry_at(stored, as_path(key))
        try:
            if isinstance(value, Mapping) and not isinstance(value, Node) and not is_foreign(value):
                value = _with_lists_converted(value, old)
            is_rows = isinstance(value, list) or (type(value) is tuple and not data_in(value))  # as `zip` gives
            converted[key] = _from_list(list(value), old) if is_rows else value
        except Exception as error:
            blame(error, *as_path(key))
            raise
    return converted


def _as_batch(batch: Any, stored: Description | None) -> Node:
    """What a user appends, as a tree. Anything but a tree gets as many batch dims as the store has, or one."""
    if not isinstance(batch, Node):
        is_plain = isinstance(batch, Mapping) and not is_foreign(batch)
        loose = freeze(_with_lists_converted(batch, stored) if is_plain else batch, copy=False)
        first = next(filter(None, [lead_shape(leaf) for _, leaf in walk(loose)]), ())
        batch = freeze(loose, batch_of(loose) or first[: len(stored["batch_size"]) if stored else 1])
    if not batch_of(batch):
        raise ValueError(
            "append takes a batch of rows, and this has no batch dim. Give every leaf the same first dim and the tree "
            "a batch size. For a single row, use row[None]."
        )
    return batch


class Writer:
    """Appends batches to a store, which it keeps locked until it is closed. `tdfunc.writer` makes one.

    Readers see the rows up to the last `commit`, and so does a writer that resumes after a kill. `len(writer)` counts
    all rows, committed or not.
    """

    _is_open = False

    def __init__(self, folder: str, exists: Exists) -> None:
        self._change = change = Change(folder)
        self._process, self._is_open = os.getpid(), True
        #: The rows so far, and whether they are all committed.
        self._tree: Description | None = None
        self._is_committed = False
        #: A batch with no rows, which gives the store its keys if no other comes.
        self._empty: Node | None = None
        self._files = 0
        self._fixed: set[str] = set()
        try:
            if change.last is not None and exists == "error":
                raise taken(folder)
            if change.last is not None and exists == "open":
                self._resume(change.go_on())
        except BaseException:
            self._is_open = False
            change.close()
            raise
        self._goes_on, change.growing = self._tree is not None, True
        self._replaced = change.last if exists == "replace" else None
        _WRITERS.add(self)

    def _resume(self, tree: Description) -> None:
        if not tree["batch_size"]:
            raise ValueError(f"{self._change.folder} has no batch dim to append along. Save it with a batch size.")
        self._tree, self._is_committed = None if tree == _NO_ROWS else tree, True
        for _, array in arrays_in(tree):  # another store may share a file, and version 1 left no room in long headers
            stored, status = Stored.described(array), os.stat(self._change.draft(tree).locate(array["file"]))
            if status.st_nlink > 1 or len(stored.header) < roomy_start(stored.dtype, stored.shape):
                self._fixed.add(stored.file)

    def _check_open(self) -> None:
        if not self._is_open:
            raise ValueError('this writer is closed. Go on with tdfunc.writer(path, exists="open").')
        if os.getpid() != self._process:
            raise RuntimeError("a writer belongs to the process that opened it. Give each process a store of its own.")

    def __len__(self) -> int:
        return self._tree["batch_size"][0] if self._tree else 0

    def __bool__(self) -> bool:
        return True

    def append(self, batch: object) -> None:
        """Write rows at the end of the store. A batch that does not fit, or a full disk, raises and adds nothing.

        Args:
            batch: A tree, a table, or a mapping whose leaves share their first dim. Its keys, dtypes and feature shapes
                must be those of the store. Lists of numbers take the stored dtype, or int64 or float64 in the first
                batch, and uneven ones are ragged rows.

        Returns:
            Nothing. The rows are not safe from a kill, nor seen by readers, before the next `commit`.
        """
        self._check_open()
        tree = _as_batch(batch, self._tree)
        if batch_of(tree)[0]:
            self._write(tree)
        else:
            self._empty = tree

    def _write(self, batch: Node) -> None:
        change = self._change
        appender = Appender(self._files, Mapper(change.draft({})).entry, self._fixed)
        # The copy is not packed. A packed store would be read into memory.
        tree = appender.entry(batch._copy()) if self._tree is None else appender.extend(batch, self._tree)
        has_new_files = any([write.is_new for write in appender.writes])
        if has_new_files or self._tree is None:
            check_limits(tree)
        self._files = appender.files
        if self._goes_on:
            change.announce_growth(tree if has_new_files else None)
        checksums = change.checksums
        try:
            change.write(appender.writes)
            self._tree, self._is_committed = tree, False
        except BaseException:
            if self._tree is not tree:
                change.checksums = checksums
            raise

    def commit(self) -> None:
        """Put the rows so far on the disk, and show them to readers, all at once.

        Returns:
            Nothing. If it raises, the writer is closed, and the store has this commit or the one before.
        """
        self._check_open()
        try:
            if self._tree is None and self._empty is not None:
                self._write(self._empty)
            if not self._is_committed:
                self._change.commit(self._tree or _NO_ROWS)
                self._is_committed = True
        except BaseException:
            self._release()  # after a failed sync, the system may have dropped what was written
            raise

    def close(self) -> None:
        """Commit, and give up the lock. Closing a closed writer does nothing.

        Returns:
            Nothing. NumPy can then read each leaf's file.
        """
        if self._is_open:
            self.commit()
            self._release()

    def _release(self) -> None:
        if self._is_open and os.getpid() == self._process:
            self._is_open = False
            with self._change, contextlib.suppress(OSError):  # a store that stays marked as growing is whole too
                last = self._change.last
                if self._goes_on or (last is not None and last.generation == self._change.generation):
                    self._change.end_growth()

    def _finish(self) -> None:
        """A writer that nobody closed keeps its rows, as a file does. An error may be why, so it replaces no store."""
        if not self._is_open or os.getpid() != self._process:
            return
        is_replacing = self._replaced is not None and self._change.last is self._replaced
        if self._tree is not None and not is_replacing:
            return self.close()
        self._release()
        if self._tree is not None:
            raise RuntimeError(
                f"a writer on {self._change.folder} was never closed, so the store that it was to replace stays. Use a "
                "with block."
            )

    __del__ = _finish

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind is None:
            self.close()
        else:
            self._release()
