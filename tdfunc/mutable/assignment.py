"""Assignment: setting, removing and renaming entries, writing rows, and changing what describes the batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Self, TypeAlias, cast

import torch
from torch import Tensor

from tdfunc.core.batch import (
    as_batch,
    as_device,
    as_names,
    auto_sized,
    differs_in_batch_size,
    rebatch,
    relabel_,
    resized_for,
    stated_batch,
)
from tdfunc.core.crossing import crossed
from tdfunc.core.edit import Edit, find, lookup
from tdfunc.core.node import Node
from tdfunc.core.rows import as_precise_as
from tdfunc.core.traverse import is_hollow, walk
from tdfunc.keys import NestedKey, Path, as_path, is_key
from tdfunc.leaves.constant import UnbatchedTensor
from tdfunc.leaves.ragged import is_dense
from tdfunc.mutable.locks import Writable
from tdfunc.mutable.writes import write_rows
from tdfunc.storage.regions import check_current
from tdfunc.tree.base import Tree
from tdfunc.tree.entries import Selector
from tdfunc.tree.frozen import freeze
from tdfunc.tree.reading import MISSING
from tdfunc.typing import BatchSize, Device, DimNames, Index

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

#: Entries to write: a tree, a mapping, a dataclass or a named tuple.
Source: TypeAlias = "Tree | Mapping[Any, object] | DataclassInstance | tuple[object, ...]"


def _is_replaced(entry: object, is_leaf: Callable[[type], bool] | None) -> bool:
    return not isinstance(entry, Node) or (is_leaf is not None and is_leaf(type(entry)))


class Assignment(Writable):
    """Children are held by reference, as in a dict. `set_` and its kin write into the tensors that are there."""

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
        update_batch_size = update_batch_size and differs_in_batch_size(self, source)
        if inplace and update_batch_size:
            raise TypeError("a write in place cannot change the batch size. Drop inplace or update_batch_size.")
        if update_batch_size or (is_leaf is not None and not inplace):
            whole = [path for path, v in walk(source, branches=True) if _is_replaced(v, is_leaf)]
            kept = self.copy().exclude(*whole)
            if update_batch_size:
                kept = resized_for(kept, source)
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
            rows = given if isinstance(given, Tree) else freeze(given, copy=False)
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

    # Removing and renaming keys.

    def __delitem__(self, key: NestedKey) -> None:
        self.del_(key)

    def del_(self, key: NestedKey) -> Self:
        """Remove a key, which must exist.

        Args:
            key: The key.

        Returns:
            This tree.
        """
        Assignment.pop(self, key)
        return self

    def pop(self, key: NestedKey, default: object = MISSING) -> Any:
        """Remove a key.

        Args:
            key: The key.
            default: What to return if it is missing. Without one, that raises.

        Returns:
            Its entry, as `get` gives it.
        """
        path = as_path(key)
        if default is not MISSING and find(self, path) is None:
            return default
        entry = lookup(self, path)
        Edit(self, in_place=True).remove([path])
        return self._expose(entry)

    def popitem(self) -> tuple[str, Any]:
        """Remove the top-level key that was added last.

        Returns:
            The key and its entry.
        """
        if not self._data:
            raise KeyError("popitem: the tree has no keys.")
        key = list(self._data)[-1]
        return key, Assignment.pop(self, key)

    def separates(
        self, *keys: NestedKey, default: object = MISSING, strict: bool = True, filter_empty: bool = True
    ) -> Self:
        """Move some entries out of this tree, into a new one.

        Args:
            keys: Their keys.
            default: What the new tree has in place of a missing entry.
            strict: Raise for a missing key, unless there is a `default`. Otherwise the default is `None`.
            filter_empty: Also remove the children that are left with no leaf.

        Returns:
            The new tree.
        """
        taken = self.select(*keys, strict=strict and default is MISSING)
        taken.update({key: None if default is MISSING else default for key in keys if key not in self})
        paths = [as_path(key) for key in keys if key in self]
        rest = walk(self.exclude(*paths), branches=True) if filter_empty else []
        Edit(self, in_place=True).remove(paths + [path for path, entry in rest if is_hollow(entry)])
        return taken

    def split_keys(
        self, *key_sets: Iterable[NestedKey], inplace: bool = False, strict: bool = True
    ) -> tuple[Self, ...]:
        """Divide the entries among several trees.

        Args:
            key_sets: The keys of each tree.
            inplace: Remove those entries from this tree, which is then the last of the results.
            strict: Raise if a key is missing.

        Returns:
            A tree for each set of keys, and one with the other entries.
        """
        *parts, rest = super().split_keys(*key_sets, strict=strict)
        return (*parts, self._become(rest) if inplace else rest)

    def filter_empty_(self) -> Self:
        """Remove the children that have no leaf at any depth.

        Returns:
            This tree.
        """
        Edit(self, in_place=True).remove([path for path, entry in walk(self, branches=True) if is_hollow(entry)])
        return self

    def clear(self) -> Self:
        """Remove all keys.

        Returns:
            This tree.
        """
        self._check_unlocked()
        self._data.clear()
        return self

    def setdefault(self, key: NestedKey, default: object, inplace: bool = False) -> Any:
        """Set a key unless it exists.

        Args:
            key: The key.
            default: Its value if it is missing.
            inplace: Makes no difference, since an entry that exists is never written.

        Returns:
            Its entry, as `get` gives it.
        """
        if key not in self:
            self[key] = default
        return Tree.get(self, key)

    set_default = setdefault

    def create_nested(self, key: NestedKey) -> Self:
        """Set `key` to an empty child.

        Args:
            key: The key.

        Returns:
            This tree.
        """
        return self.set(key, {})

    def rename_key_(self, old_key: NestedKey, new_key: NestedKey, safe: bool = False) -> Self:
        """Move an entry to another key.

        Args:
            old_key: Its key, which must exist.
            new_key: Its new key.
            safe: Raise if that key exists, rather than replace its entry.

        Returns:
            This tree.
        """
        with Edit(self, in_place=True) as edit:
            edit.rename(as_path(old_key), as_path(new_key), safe)
        return self

    def select(self, *keys: Selector, inplace: bool = False, strict: bool = True) -> Self:
        """Keep only some keys.

        Args:
            keys: The keys, in the order that they will have, or predicates such as `tdfunc.matching` gives.
            inplace: Change this tree, and make no new one.
            strict: Raise if one is missing.

        Returns:
            The new tree, or this one.
        """
        result = super().select(*keys, strict=strict)
        return self._become(result) if inplace else result

    def exclude(self, *keys: Selector, inplace: bool = False) -> Self:
        """Leave out some keys.

        Args:
            keys: The keys, or predicates such as `tdfunc.matching` gives. Missing keys are passed over.
            inplace: Change this tree, and make no new one.

        Returns:
            The new tree, or this one.
        """
        if not inplace:
            return super().exclude(*keys)
        Edit(self, in_place=True).remove(self._paths(keys, strict=False, strict_patterns=True))
        return self

    # The batch size, dim names and device. No leaf changes.

    @property
    def batch_size(self) -> torch.Size:
        """The dims that lead the shape of every leaf. Assign any other that does."""
        return torch.Size(stated_batch(self))

    @batch_size.setter
    def batch_size(self, batch_size: BatchSize) -> None:
        self._become(rebatch(self, as_batch(batch_size)))

    def auto_batch_size_(self, batch_dims: int | None = None) -> Self:
        """Give this tree and each child the longest batch size that fits.

        Args:
            batch_dims: The most dims that a batch size may have.

        Returns:
            This tree.
        """
        return self._become(auto_sized(self, batch_dims))

    @property
    def names(self) -> list[str | None]:
        """A name or `None` for each batch dim. Assign a list, or `None` to drop them."""
        return super().names

    @names.setter
    def names(self, names: DimNames | None) -> None:
        if self._frozen:
            raise self._frozen_error()
        relabel_(self, as_names(names, self._batch) or (None,) * len(self._batch), self._device)

    def rename_(self, *names: str | None, **renames: str | None) -> Self:
        """Name the batch dims in place.

        Args:
            names: A name or `None` for each dim, or just `None` to drop all names.
            renames: The new name for each old one.

        Returns:
            This tree.
        """
        self.names = Tree.rename(Tree.empty(self), *names, **renames).names
        return self

    def refine_names(self, *names: str | EllipsisType | None) -> Self:
        """Name the unnamed batch dims, in place as in tensordict. A frozen record gives a new one.

        Args:
            names: A name or `None` for each dim. An ellipsis stands for several dims.

        Returns:
            This tree.
        """
        if self._frozen:
            return super().refine_names(*names)
        self.names = Tree.refine_names(Tree.empty(self), *names).names
        return self

    @property
    def device(self) -> torch.device | None:
        """The device given to the constructor or to `to`, to which new entries move. `None` if none was given."""
        return self._device

    @device.setter
    def device(self, device: Device | None) -> None:  # Lightning assigns every field of a dataclass, changed or not
        if as_device(device) != self._device:
            raise RuntimeError("a tree's device cannot be assigned. Use tree.to(device), or clear_device_().")

    def clear_device_(self) -> Self:
        """Forget `device`, so that new entries stay where they are.

        Returns:
            This tree.
        """
        if self._frozen:
            raise self._frozen_error()
        relabel_(self, None, None)
        return self

    def auto_device_(self) -> Self:
        """Set `device` to where the tensors are, or to `None` if they are in several places.

        Returns:
            This tree.
        """
        devices = {leaf.device for _, leaf in walk(self) if isinstance(leaf, Tensor)}
        relabel_(self.clear_device_(), None, devices.pop() if len(devices) == 1 else None)
        return self
