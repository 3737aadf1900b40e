"""Fitting a batch to the rows that a store has, so that the store holds what `cat` of the two would."""

import math
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from tdfunc.core.batch import lead_shape
from tdfunc.core.foreign.arrow_tables import UNNAMED_INDEX
from tdfunc.core.node import Node
from tdfunc.core.traverse import batch_of, entries_of
from tdfunc.errors import KeyMismatchError, MismatchError, blame
from tdfunc.leaves.column import Column, TypedColumn, as_type, in_one_type, listed_numbers
from tdfunc.leaves.column_types import Categories
from tdfunc.leaves.constant import Constant, UnbatchedTensor, same_value
from tdfunc.leaves.flat_rows import cast_exactly, even_rows, flat_kind, is_whole_numbers, listed_rows
from tdfunc.leaves.ragged import Ragged, as_ragged, is_dense, is_jagged, jagged_to_ragged
from tdfunc.storage.codec.arrays import array_of, dtype_name, dtype_named
from tdfunc.storage.codec.descriptions import Description, arrays_in, describe_node, dumps, to_json
from tdfunc.storage.codec.encode import Encoder, RaggedSegments, TextSegments
from tdfunc.typing import Shape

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

    def _with_room_for_gaps(self, entry: Any, old: Description) -> Tensor | Column | None:
        """The stored rows in another kind, if only gaps set them apart from the batch."""
        if old["kind"] == "tensor" and isinstance(entry, TypedColumn) and entry._has_numbers:
            before = self.decode(old)
            return TypedColumn._from_numbers(before) if is_whole_numbers(before) else None
        if old["kind"] == "column" and is_dense(entry):
            return listed_numbers(self.decode(old), entry.dtype)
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
        leaf = as_ragged(entry, (lead[0], *stored))
        if leaf.batch_size[1:] != stored or not (is_jagged(entry) or isinstance(entry, (Ragged, Constant))):
            if (shape := lead_shape(entry) or ())[1 : len(stored) + 1] != stored or isinstance(entry, Ragged):
                raise _unfit(f"the shape {list(shape)}", f"rows of the shape {list(stored)}", "Reshape it")
        if len(old["packs"]) == 1 and all([block["entry"] is None for block in old["blocks"]]):
            dtype, ndim = old["packs"][0]["values"]["dtype"], old["packs"][0]["shapes"]["shape"][1] - 1
            for sample, n in [found for found in leaf._samples() if found[0] is not None]:
                if not is_dense(sample):
                    raise _other_kind(sample, old)
                if sample.numel() and (given := (dtype_name(sample.dtype), sample.ndim - n)) != (dtype, ndim):
                    raise _unfit("rows of {} with {} dims".format(*given), f"{dtype} with {ndim}")
        return self._blocks(leaf, depth, old)
