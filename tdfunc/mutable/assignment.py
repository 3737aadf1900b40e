"""The methods that set entries and rows."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import Tensor

from tdfunc.core.edit import Edit, find, lookup
from tdfunc.core.node import Node
from tdfunc.core.rows import as_precise_as
from tdfunc.core.traverse import walk
from tdfunc.keys import NestedKey, as_path, is_key
from tdfunc.leaves.ragged import is_dense
from tdfunc.mutable.row_writes import write_rows
from tdfunc.mutable.writable import Writable


class RowMutation(Writable):
    """Assignment. A method whose name ends in `_` writes into the tensors that are there, and so into their views."""

    def _owns(self, path: tuple[str, ...]) -> bool:
        """Whether the tensor at `path` may be written as it is read: it is neither frozen nor a copy of some rows."""
        return not self._frozen and not lookup(self, path[:-1])._frozen and lookup(self, path) is lookup(self, path)

    def _as_tree(self, source: Any, entries: Mapping[str, Any], keys: Sequence[NestedKey] | None) -> Any:
        """The arguments of `update` as one tree, checked against this one's batch size."""
        if not isinstance(source, Node) or entries:
            with Edit(self._like({}, self._batch, self._names)) as edit:
                edit.merge({} if source is None else source)
                edit.merge(entries)
            source = edit.tree
        return source if keys is None else source.select(*keys, strict=False)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Set the entry at a key, or write into the rows at an index. Rows of keys that are missing start as zeros."""
        if self._frozen:
            raise self._frozen_error()
        if is_key(index):
            self.set(index, value)
        else:
            self._write(index, value, allocate=True)

    def set(self, key: NestedKey, item: Any, inplace: bool = False, *, non_blocking: bool = False) -> Self:
        """Bind `key` to `item` and return this tree. With `inplace`, write into the entry if there is one."""
        if inplace and key in self:
            return self.set_(key, item)
        if self._fits(key, item) and not self._locked and not self._frozen:
            self._data[key] = item
            return self
        return super().set(key, item)

    def replace(self, *args: Any, **entries: Any) -> Self:
        """A copy of the nesting, updated with these entries."""
        return self.copy().update(*args, **entries)

    def set_(self, key: NestedKey, item: Any, *, non_blocking: bool = False) -> Self:
        """Write `item` into the entry at `key`, which must exist."""
        lookup(self, as_path(key))
        return self.update_({key: item})

    def update(
        self,
        input_dict_or_td: Any = None,
        clone: bool = False,
        inplace: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[NestedKey] | None = None,
        **entries: Any,
    ) -> Self:
        """Set every entry of a mapping or tree, all or none, and return this tree. Children that both have are merged.

        Args:
            input_dict_or_td: The entries.
            clone: Store copies of the tensors.
            inplace: Write into the entries that exist, as `update_` does.
            non_blocking: Accepted for tensordict's sake, here and elsewhere. Copies always block.
            keys_to_update: Take only these keys.
            entries: More entries.
        """
        for option in ("update_batch_size", "ignore_lock", "is_leaf"):
            if entries.pop(option, None):
                raise TypeError(f"update does not take tensordict's {option}. See docs/migration.md in tdfunc.")
        if not (clone or inplace or keys_to_update is not None):
            return super().update(input_dict_or_td, **entries)
        source = self._as_tree(input_dict_or_td, entries, keys_to_update)
        source = source.clone() if clone else source
        if not inplace:
            return super().update(source)
        present = [path for path, _ in walk(source) if find(self, path) is not None]
        with Edit(self, in_place=True) as edit:
            for path, entry in walk(source.exclude(*present), branches=True):
                if find(self, path) is None or not isinstance(entry, Node):
                    edit.put(path, entry)
            return self.update_(source.select(*present))

    def update_(
        self,
        input_dict_or_td: Any = None,
        clone: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Sequence[NestedKey] | None = None,
        **entries: Any,
    ) -> Self:
        """Write a mapping or tree into the entries with the same keys, all or none. Every key must exist."""
        source = self._as_tree(as_precise_as(input_dict_or_td, self), as_precise_as(entries, self), keys_to_update)
        return self._write((), source, allocate=False)

    def copy_(self, tensordict: Any, non_blocking: bool = False) -> Self:
        """The same as `update_`."""
        return self.update_(tensordict)

    def set_at_(self, key: NestedKey, value: Any, index: Any, *, non_blocking: bool = False) -> Self:
        """`td[key][index] = value`, for any kind of entry."""
        entry = lookup(self, as_path(key))
        if is_dense(entry) and self._owns(as_path(key)):  # the index may reach into this leaf's feature dims
            name = ".".join(as_path(key))
            write_rows(self._plain()._make({name: entry}, tuple(entry.shape)), index, {name: value}, allocate=False)
            return self
        return self._write(index, {key: value}, allocate=False)

    def update_at_(self, input_dict_or_td: Any, idx: Any, clone: bool = False, *, non_blocking: bool = False) -> Self:
        """`td[idx] = input_dict_or_td`, where every key must exist."""
        return self._write(idx, input_dict_or_td, allocate=False)

    def masked_fill_(self, mask: Tensor, value: Any) -> Self:
        """Write a number into the rows where `mask` is true."""
        return self._write(mask, value, allocate=False)

    def fill_(self, key: NestedKey, value: float) -> Self:
        """Fill the tensor at `key`, or all tensors under it, with a number."""
        return self.update_(self.select(key)._map(lambda x: x.new_full((), value).expand(x.shape)))
