"""Appending rows to a store."""

import atexit
import contextlib
import functools
import os
import weakref
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from tdfunc.core.batch import lead_shape
from tdfunc.core.contents import data_in
from tdfunc.core.foreign import is_foreign
from tdfunc.core.node import Node
from tdfunc.core.numbers import from_numbers
from tdfunc.core.traverse import batch_of, walk
from tdfunc.errors import blame
from tdfunc.keys import as_path
from tdfunc.leaves.column import column, listed_numbers
from tdfunc.leaves.flat_rows import cast_exactly, listed_rows
from tdfunc.leaves.ragged import Ragged
from tdfunc.storage.codec.append import Appender
from tdfunc.storage.codec.arrays import Stored, dtype_named, roomy_start
from tdfunc.storage.codec.descriptions import Description, arrays_in, entry_at
from tdfunc.storage.store.change import Change, check_limits
from tdfunc.storage.store.reader import Mapper
from tdfunc.storage.store.saving import Exists, taken
from tdfunc.tree.frozen import freeze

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
