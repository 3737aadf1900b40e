"""The methods that set entries and rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, cast

from torch import Tensor

from tdfunc.core.batch import rebatch
from tdfunc.core.crossing import crossed
from tdfunc.core.edit import Edit, find, lookup
from tdfunc.core.node import N, Node
from tdfunc.core.rows import as_precise_as
from tdfunc.core.traverse import walk
from tdfunc.keys import NestedKey, Path, as_path, is_key
from tdfunc.leaves.constant import UnbatchedTensor
from tdfunc.leaves.ragged import is_dense
from tdfunc.mutable.row_writes import write_rows
from tdfunc.mutable.writable import Writable
from tdfunc.storage.regions import check_current
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.typing import Index

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

#: Entries to write: a tree, a mapping, a dataclass or a named tuple.
Source: TypeAlias = "Tree | Mapping[Any, object] | DataclassInstance | tuple[object, ...]"


def _resized_for(kept: N, source: Node) -> N:
    """`kept`, in which each node whose batch size does not lead that of its counterpart in `source` takes that one."""
    if kept._batch[: len(source._batch)] != source._batch:
        kept = rebatch(kept, source._batch)
    for key, child in source._data.items():
        if isinstance(child, Node) and isinstance(kept._data.get(key), Node):
            kept._data[key] = _resized_for(kept._data[key], child)
    return kept


def _differs_in_batch_size(tree: Node, source: Node) -> bool:
    children = [(tree._data.get(key), child) for key, child in source._data.items() if isinstance(child, Node)]
    return tree._batch != source._batch or any(
        [isinstance(a, Node) and _differs_in_batch_size(a, b) for a, b in children]
    )


def _is_replaced(entry: object, is_leaf: Callable[[type], bool] | None) -> bool:
    return not isinstance(entry, Node) or (is_leaf is not None and is_leaf(type(entry)))


class RowMutation(Writable):
    """Assignment. A method whose name ends in `_` writes into the tensors that are there, and so into their views."""

    def _owns(self, path: Path) -> bool:
        """Whether the tensor at `path` may be written as it is read: it is neither frozen nor a copy of some rows."""
        return not self._frozen and not lookup(self, path[:-1])._frozen and lookup(self, path) is lookup(self, path)

    def _as_tree(
        self, source: Any, entries: Mapping[str, Any], keys: Sequence[NestedKey] | None, in_place: bool
    ) -> Any:
        """The arguments of `update` as one tree, checked against this one's batch size."""
        if not isinstance(source, Node) or entries:
            with Edit(self._like({}, self._batch, self._names)) as edit:
                for given in ({} if source is None else source, entries):
                    edit.merge(as_precise_as(given, self) if in_place else given)
            source = edit.tree
        return source if keys is None else source.select(*keys, strict=False)

    def __setitem__(self, index: NestedKey | Index, value: object) -> None:
        """Set the entry at a key, or write into the rows at an index. Rows of keys that are missing start as zeros."""
        if self._frozen:
            raise self._frozen_error()
        if is_key(index):
            self.set(cast(NestedKey, index), value)
        else:
            self._write(cast(Index, index), value, allocate=True)

    def set(self, key: NestedKey, item: object, inplace: bool = False, *, non_blocking: bool = False) -> Self:
        """Bind a key to a value.

        Args:
            key: The key. Missing children on the way are made.
            item: The value, which is converted as in the constructor.
            inplace: Write into the entry if there is one, as `set_` does.
            non_blocking: Has no effect, since a write is checked whole before it is made.

        Returns:
            This tree. A frozen record gives a new one.
        """
        if inplace and key in self:
            return self.set_(key, item)
        old = self._data.get(key) if type(key) is str else find(self, as_path(key))
        if (
            old is not None
            and (old is item or (type(old) is UnbatchedTensor and old.data is item))
            and not self._frozen
        ):
            check_current(item)  # `td[key] += 1` has written past our checks
            return self
        if self._fits(key, item) and not self._locked and not self._frozen:
            self._data[key] = item
            return self
        return super().set(key, item)

    def replace(self, *args: Any, **entries: Any) -> Self:
        """A copy of the nesting, updated with these entries.

        Args:
            args: A mapping or tree.
            entries: More entries.

        Returns:
            The new tree, which shares the other tensors with this one.
        """
        return self.copy().update(*args, **entries)

    def set_(self, key: NestedKey, item: object, *, non_blocking: bool = False) -> Self:
        """Write `item` into the entry at `key`, which must exist.

        Args:
            key: The key.
            item: A value of the entry's shape.
            non_blocking: Has no effect, since a write is checked whole before it is made.

        Returns:
            This tree.
        """
        if isinstance(lookup(self, as_path(key)), UnbatchedTensor) and isinstance(item, Tensor):
            item = UnbatchedTensor(item)
        return self.update_({key: item})

    def update(
        self,
        input_dict_or_td: "Source | None" = None,
        clone: bool = False,
        inplace: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[NestedKey] | None = None,
        is_leaf: Callable[[type], bool] | None = None,
        update_batch_size: bool = False,
        **entries: object,
    ) -> Self:
        """Set every entry of a mapping or tree, all or none. Children that both have are merged.

        Args:
            input_dict_or_td: The entries.
            clone: Store copies of the tensors.
            inplace: Write into the entries that exist, as `update_` does.
            non_blocking: Has no effect, since a write is checked whole before it is made.
            keys_to_update: Take only these keys.
            is_leaf: Tells by its class whether a child replaces this tree's, and is not merged with it.
            update_batch_size: Take the batch size of the given tree. Entries that it lacks must fit that too.
            entries: More entries.

        Returns:
            This tree. A frozen record gives a new one.
        """
        if entries.pop("ignore_lock", None):
            raise TypeError("update does not take tensordict's ignore_lock. Update inside `with td.unlock_():`.")
        if not (clone or inplace or update_batch_size or is_leaf is not None or keys_to_update is not None):
            return super().update(input_dict_or_td, **entries)
        source = self._as_tree(input_dict_or_td, entries, keys_to_update, inplace)
        source = source.clone() if clone else source
        update_batch_size = update_batch_size and _differs_in_batch_size(self, source)
        if inplace and update_batch_size:
            raise TypeError("a write in place cannot change the batch size. Drop inplace or update_batch_size.")
        if update_batch_size or (is_leaf is not None and not inplace):
            whole = [path for path, v in walk(source, branches=True) if _is_replaced(v, is_leaf)]
            kept = self.copy().exclude(*whole)
            if update_batch_size:
                kept = _resized_for(kept, source)
            updated = kept.update(source)
            return updated if self._frozen else self._become(updated)
        if not inplace:
            return super().update(source)
        present = [path for path, _ in walk(source) if find(self, path) is not None]
        with Edit(self, in_place=True) as edit:
            for path, entry in walk(crossed(source.exclude(*present), self), branches=True):
                if find(self, path) is None or not isinstance(entry, Node):
                    edit.put(path, entry)
            return self.update_(source.select(*present))

    def update_(
        self,
        input_dict_or_td: "Source | None" = None,
        clone: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[NestedKey] | None = None,
        **entries: object,
    ) -> Self:
        """Write a mapping or tree into the entries with the same keys, all or none. Every key must exist.

        Args:
            input_dict_or_td: The values.
            clone: Makes no difference, since the values are copied anyway.
            non_blocking: Has no effect, since a write is checked whole before it is made.
            keys_to_update: Take only these keys.
            entries: More values.

        Returns:
            This tree.
        """
        source = self._as_tree(input_dict_or_td, entries, keys_to_update, in_place=True)
        return self._write((), source, allocate=False)

    def copy_(self, tensordict: Source, non_blocking: bool = False) -> Self:
        """Write a tree into the entries with the same keys, as `update_` does.

        Args:
            tensordict: The values.
            non_blocking: Has no effect, since a write is checked whole before it is made.

        Returns:
            This tree.
        """
        return self.update_(tensordict)

    def set_at_(self, key: NestedKey, value: object, index: Index, *, non_blocking: bool = False) -> Self:
        """`td[key][index] = value`, for any kind of entry.

        Args:
            key: The key, which must exist.
            value: What to write.
            index: Where. For a tensor, it may reach into the feature dims.
            non_blocking: Has no effect, since a write is checked whole before it is made.

        Returns:
            This tree.
        """
        entry = lookup(self, as_path(key))
        if is_dense(entry) and self._owns(as_path(key)):  # the index may reach into this leaf's feature dims
            name = ".".join(as_path(key))
            write_rows(self._plain()._make({name: entry}, tuple(entry.shape)), index, {name: value}, allocate=False)
            return self
        return self._write(index, {key: value}, allocate=False)

    def update_at_(
        self,
        input_dict_or_td: Source,
        idx: Index,
        clone: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[NestedKey] | None = None,
    ) -> Self:
        """`td[idx] = input_dict_or_td`, where every key must exist.

        Args:
            input_dict_or_td: The rows.
            idx: Where they go.
            clone: Makes no difference, since the values are copied anyway.
            non_blocking: Has no effect, since a write is checked whole before it is made.
            keys_to_update: Take only these keys.

        Returns:
            This tree.
        """
        if keys_to_update is not None:
            given = as_precise_as(input_dict_or_td, self)
            rows = given if isinstance(given, Tree) else FrozenTensorDict(given)
            input_dict_or_td = rows.select(*keys_to_update, strict=False)
        return self._write(idx, input_dict_or_td, allocate=False)

    def masked_fill_(self, mask: Tensor, value: complex | Tensor) -> Self:
        """Write a number into the rows where `mask` is true.

        Args:
            mask: Covers the leading batch dims.
            value: The number.

        Returns:
            This tree.
        """
        return self._write(mask, value, allocate=False)

    def fill_(self, key: NestedKey, value: float) -> Self:
        """Fill the tensor at `key`, or all tensors under it, with a number.

        Args:
            key: The key, which must exist.
            value: The number.

        Returns:
            This tree.
        """
        return self.update_(self.select(key)._map(lambda x: x.new_full((), value).expand(x.shape)))
