"""Matching a value with the rows that it is to be written into."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdfunc.core.batch import lead_shape
from tdfunc.core.construct import admit
from tdfunc.core.contents import fields_of, is_record
from tdfunc.core.edit import find
from tdfunc.core.join import check_classes
from tdfunc.core.node import Node, by_position, sequence_kind
from tdfunc.core.numbers import category, numbers_for
from tdfunc.core.traverse import numeric_leaves, to_python
from tdfunc.errors import MismatchError, blame, misfit, missing
from tdfunc.keys import Path, as_path, check_depth
from tdfunc.leaves.column import Column, as_rows
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Entry, inserted, is_python_value, move, with_ndim
from tdfunc.leaves.ragged import Ragged, is_dense, is_jagged
from tdfunc.typing import Shape


def expand_to(entry: Any, old: Shape, new: Shape) -> Any:
    """Broadcast the leading dims `old` of an entry to `new`."""
    n = len(old)
    if old == new:
        return entry
    if isinstance(entry, Node):
        return entry._move(lambda x: x.expand(new + x.shape[n:]), old, new, inserted(0, len(new) - n))
    return move(entry, lambda x: x.expand(new + x.shape[n:]), old, new)


def broadcasts(shape: Shape, target: Shape) -> bool:
    """Whether `shape` can be expanded to `target`."""
    return len(shape) <= len(target) and all([a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False)])


def filler(entry: Any, old: Shape, new: Shape, value: Any = 0, **options: Any) -> Any:
    """An entry like this one with the leading dims `new`: tensors hold `value`, columns `None`, ragged rows nothing.

    With `value=None`, tensors are left uninitialised.
    """
    n = len(old)
    if isinstance(entry, Node):
        data = {key: filler(v, old, new, value, **options) for key, v in entry._data.items()}
        return entry._like(data, *entry._led_by(old, new, None if len(new) == n else lambda _: (None,) * len(new)))
    if isinstance(entry, Constant):
        return entry._fresh()
    shape = new + (lead_shape(entry) or ())[n:]
    if isinstance(entry, Column):
        return entry._blank(shape)
    if isinstance(entry, Ragged) or is_jagged(entry):
        return Ragged._from_rows([None], ())._move(lambda x: x.expand(shape).clone(), (), shape) if shape else None
    return entry.new_empty(shape, **options) if value is None else entry.new_full(shape, value, **options)


def _as_keyed(value: Any, entry: Any) -> Any:
    """A record that is written into a child, or a tuple or list that is written into a sequence, as a mapping."""
    if not isinstance(entry, Node) or isinstance(value, Node):
        return value
    if sequence_kind(entry) is not None and isinstance(value, (tuple, list)):
        return by_position(value)
    return fields_of(value) if is_record(value) else value


def as_precise_as(value: Any, entry: Any, cast: bool = True) -> Any:
    """The Python numbers in `value` as tensors that suit their leaves in `entry`. `admit` would round to float32."""
    if isinstance(entry, Node):
        value = _as_keyed(value, entry)
        if isinstance(value, Node) or not isinstance(value, Mapping):
            return value
        return {key: as_precise_as(part, find(entry, as_path(key)), cast) for key, part in value.items()}
    if not isinstance(value, (int, float, complex, list, tuple, range)):
        return value
    if isinstance(entry, Ragged) and entry.dtype is not None:  # a new row may have a dtype of its own
        wide = numbers_for(value, entry.dtype, cast=False)
        fits = isinstance(wide, Tensor) and (category(wide.dtype) <= category(entry.dtype) or not wide.numel())
        return numbers_for(value, entry.dtype) if fits else value
    return numbers_for(value, entry.dtype, cast) if isinstance(entry, Tensor) else value


class Write(NamedTuple):
    """Rows for one leaf. A dense `source` has just the shape of the rows that it replaces."""

    path: Path
    holder: Node
    target: Any
    source: Any
    #: The batch size of the indexed holder.
    lead: Shape


class Plan:
    """The checked `writes` of `tree[index] = value`, and the `new` entries that must exist first. It changes nothing.

    The batch size of a tree or tensor `value` broadcasts to the indexed one. The leaves of a mapping, or of a tree with
    no batch dims, broadcast as in `leaf[index] = value`. Python numbers take their leaf's dtype if `cast`, as for a
    write; otherwise they stay wide, as operands.
    """

    def __init__(self, tree: Node, lead: Shape, value: Any, allocate: bool, cast: bool = True) -> None:
        self.old, self.lead, self.allocate, self.cast = tree._batch, lead, allocate, cast
        self.writes: list[Write] = []
        self.new: list[tuple[Path, Any]] = []
        if isinstance(value, Node) and value._batch and value._batch[: len(lead)] != lead:
            if broadcasts(value._batch, lead):
                value = expand_to(value, value._batch, lead)
            elif lead[: len(value._batch)] != value._batch:
                raise self._unfit("a tree with the batch size", value._batch, lead)
        if isinstance(value, (Node, Mapping)) or is_record(value):
            self._pair(tree, value, (), min(len(lead), len(value._batch)) if isinstance(value, Node) else 0)
        else:
            self._spread(tree, value)

    @staticmethod
    def _unfit(what: str, shape: Any, target: Any) -> MismatchError:
        return MismatchError(f"cannot write {what} {list(shape)} into rows of shape {list(target)}. Reshape the value.")

    def _lead(self, holder: Node) -> Shape:
        return self.lead + holder._batch[len(self.old) :]

    def _spread(self, tree: Node, value: Any) -> None:
        """One number or tensor for every tensor leaf."""
        given = value
        if not isinstance(value, (int, float, complex)):
            value = numbers_for(value, torch.complex128)  # only its shape is used, if it is made of numbers
            value = admit(tree._plain()._make({}, ()), value, 0)
            if not isinstance(value, Tensor):
                raise TypeError("rows are set from a tree, a mapping, a tensor or a number. Give this value a key.")
            if not broadcasts(tuple(value.shape), self.lead):
                raise self._unfit("a tensor of shape", value.shape, self.lead)
        for path, leaf in numeric_leaves(tree).items():
            if is_dense(leaf):
                shape = self.lead + leaf.shape[len(self.old) :]
                try:
                    source = self._for_leaf(given, value, leaf)
                except Exception as error:
                    blame(error, *path)
                    raise
                source = with_ndim(source.expand(self.lead), len(shape))
                self.writes.append(Write(path, tree, leaf, source.expand(shape), self.lead))
            else:
                raise TypeError(f"the ragged rows at {path} are set from a tree or a mapping, not from one value.")

    def _for_leaf(self, given: Any, admitted: Any, leaf: Tensor) -> Tensor:
        """The one value of `_spread` as a tensor for this leaf."""
        if self.cast and not isinstance(admitted, Tensor):
            return leaf.new_full((), given)
        exact = numbers_for(given, leaf.dtype, self.cast)
        return exact if isinstance(exact, Tensor) else torch.as_tensor(admitted)

    def _pair(self, holder: Node, value: Any, prefix: Path, known: int) -> None:
        """`known` counts the leading dims of the value's leaves that are known to be batch dims."""
        check_depth(len(prefix))
        if isinstance(value, Node):
            check_classes([holder, value])
        lead = self._lead(holder)
        for key, source in fields_of(value).items():
            if type(key) is not str:
                key, *rest = as_path(key)
                for part in reversed(rest):
                    source = {part: source}
            target, path = holder._data.get(key), (*prefix, key)
            if target is None and not self.allocate:
                raise missing(path, list(holder._data))
            try:
                source = _as_keyed(source, target)
                if not (isinstance(target, Node) and isinstance(source, (Node, Mapping))):
                    unset = isinstance(target, Constant) and target.data is None
                    takes_values = is_python_value(target) and not unset
                    if takes_values and isinstance(source, (int, float)):
                        source = Constant(source)
                    elif isinstance(target, Column) and isinstance(source, list):
                        source = self._as_values(source, lead)
                    elif not isinstance(value, Node):
                        source = holder._accept(key, as_precise_as(source, target, self.cast))
                        source = self._admit(holder, source, lead)
                    if takes_values and sequence_kind(source) is not None:
                        source = self._as_values(to_python(source), lead)
                    if target is None or (unset and not is_python_value(source)):
                        target, source = self._allocate(holder, path, source, lead)
                if isinstance(target, Node) and isinstance(source, (Node, Mapping)):
                    inner = known if isinstance(source, Node) else 0
                    self._pair(target, source, path, inner)
                else:
                    source = self._fit(target, source, lead, known)
                    if holder._device is not None and not is_dense(target):  # such rows are stored as they come
                        source = source.to(holder._device)
                    self.writes.append(Write(path, holder, target, source, lead))
            except Exception as error:
                blame(error, key)
                raise

    @staticmethod
    def _admit(holder: Node, value: Any, lead: Shape) -> Any:
        entry = admit(holder._plain()._make({}, ()), value, 0)
        if isinstance(value, list) and (isinstance(entry, Constant) or sequence_kind(entry) is list):
            return admit(holder._plain()._make({}, lead), value, 0)
        return entry

    @staticmethod
    def _as_values(value: Any, lead: Shape) -> Column | Constant:
        """A tuple or list that goes into a column: a value for each row if it has that many, or else one for all."""
        rows = as_rows(value, lead) if isinstance(value, list) else None
        return Constant(value) if rows is None else rows

    def _allocate(self, holder: Node, path: Path, source: Any, lead: Shape) -> tuple[Any, Any]:
        holder._accept(path[-1], source)
        source = admit(
            holder._plain()._make({}, lead),
            source._map(torch.clone) if isinstance(source, Entry) else source,
            len(path),
        )
        options = {} if holder._device is None else {"device": holder._device}
        target = admit(holder, filler(source, lead, holder._batch, **options), len(path))
        self.new.append((path, target))
        return target, source

    def _fit(self, target: Any, source: Any, lead: Shape, known: int) -> Any:
        if is_dense(target) and isinstance(source, Ragged):
            source = source._dense()
        if is_dense(target) and is_dense(source):
            shape = self.lead + target.shape[len(self.old) :]
            if source.shape == shape:
                return source
            given = source.shape
            while source.ndim > len(shape) and source.shape[0] == 1:
                source = source[0]
            source = with_ndim(source, len(shape), known)
            if not broadcasts(tuple(source.shape), shape):
                raise self._unfit("a tensor of shape", given, shape)
            return source.expand(shape)
        if is_python_value(target) and is_python_value(source):
            return expand_to(source, (), lead) if lead_shape(source) == () else self._led(source, lead)
        if isinstance(target, Ragged) or is_jagged(target):
            return self._led(source, lead)
        if is_python_value(target) and is_dense(source) and not source.ndim:
            return Constant(source.item())  # a record without batch dims holds its numbers as tensors
        kinds = ["a Python value" if is_python_value(e) else f"a {type(e).__name__}" for e in (source, target)]
        raise TypeError(f"cannot write {kinds[0]} into the rows of {kinds[1]}. Replace the whole entry with set.")

    @staticmethod
    def _led(source: Any, lead: Shape) -> Any:
        shape = lead_shape(source)
        if shape is not None and shape[: len(lead)] != lead:
            raise misfit(shape, lead)
        return source
