"""Changing the keys, batch size and names of a tree in place."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from tdfunc.core.batch import as_batch, as_device, as_names, leaf_shapes, longest_batch, rebatch, relabel_
from tdfunc.core.edit import Edit, find, lookup
from tdfunc.core.node import Node
from tdfunc.keys import NestedKey, as_path
from tdfunc.mutable.writable import Writable
from tdfunc.tree.reading import MISSING


def _auto_sized(node: Node, batch_dims: int | None) -> Node:
    """Each node with the longest batch size that its own leaves allow."""
    sized = rebatch(
        node, (longest_batch(node) if leaf_shapes(node) else node._batch or longest_batch(node))[:batch_dims]
    )
    for key, value in sized._data.items():
        if isinstance(value, Node) and leaf_shapes(value):
            sized._data[key] = _auto_sized(value, batch_dims)
    return sized


class KeyMutation(Writable):
    """The methods that rebind keys. Aliasing is a dict's: children are held by reference."""

    def __delitem__(self, key: NestedKey) -> None:
        self.del_(key)

    def del_(self, key: NestedKey) -> Self:
        """Remove a key, which must exist."""
        self.pop(key)
        return self

    def pop(self, key: NestedKey, default: Any = MISSING) -> Any:
        """Remove a key and return its entry. Without `default`, the key must exist."""
        path = as_path(key)
        if default is not MISSING and find(self, path) is None:
            return default
        entry = lookup(self, path)
        Edit(self, in_place=True).remove([path])
        return self._expose(entry)

    def clear(self) -> Self:
        """Remove all keys."""
        self._check_unlocked()
        self._data.clear()
        return self

    def setdefault(self, key: NestedKey, default: Any) -> Any:
        """The entry at `key`, which is first set to `default` if it is missing."""
        if key not in self:
            self[key] = default  # type: ignore[index]
        return self.get(key)

    set_default = setdefault

    def create_nested(self, key: NestedKey) -> Self:
        """Set `key` to an empty child."""
        return self.set(key, {})

    def rename_key_(self, old_key: NestedKey, new_key: NestedKey, safe: bool = False) -> Self:
        """Move an entry to another key. With `safe`, that key must be free."""
        with Edit(self, in_place=True) as edit:
            edit.rename(as_path(old_key), as_path(new_key), safe)
        return self

    def select(self, *keys: NestedKey, inplace: bool = False, strict: bool = True) -> Self:
        """Only these keys: in a new tree, or with `inplace` in this one. Unless `strict`, they may be missing."""
        result = super().select(*keys, strict=strict)
        return self._become(result) if inplace else result

    def exclude(self, *keys: NestedKey, inplace: bool = False) -> Self:
        """All but these keys: in a new tree, or with `inplace` in this one."""
        if not inplace:
            return super().exclude(*keys)
        Edit(self, in_place=True).remove([as_path(key) for key in keys])
        return self

    def flatten_keys(self, separator: str = ".", inplace: bool = False) -> Self:
        """Join each leaf's path into one key: in a new tree, or with `inplace` in this one."""
        result = super().flatten_keys(separator)
        return self._become(result) if inplace else result

    def unflatten_keys(self, separator: str = ".", inplace: bool = False) -> Self:
        """Split keys into paths: in a new tree, or with `inplace` in this one."""
        result = super().unflatten_keys(separator)
        return self._become(result) if inplace else result

    def masked_select_(self, mask: torch.Tensor) -> Self:
        """Keep only the rows where `mask` is true. The children are replaced, since other trees may share them."""
        self._check_unlocked()
        kept = self.masked_select(mask)
        return self.clear()._become(kept)

    @property
    def batch_size(self) -> torch.Size:
        """The dims that lead the shape of every leaf. Assign any other that does."""
        return torch.Size(self._batch)

    @batch_size.setter
    def batch_size(self, batch_size: Sequence[int] | int) -> None:
        self._become(rebatch(self, as_batch(batch_size)))

    def auto_batch_size_(self, batch_dims: int | None = None) -> Self:
        """Give this tree and each child the longest batch size that fits, of at most `batch_dims` dims."""
        return self._become(_auto_sized(self, batch_dims))

    @property
    def names(self) -> list[str | None]:
        """A name or `None` for each batch dim. Assign a list, or `None` to drop them."""
        return super().names

    @names.setter
    def names(self, names: Sequence[str | None] | None) -> None:
        if self._frozen:
            raise self._frozen_error()
        relabel_(self, as_names(names, self._batch) or (None,) * len(self._batch), self._device)

    @property
    def device(self) -> torch.device | None:
        """The device given to the constructor or to `to`, to which new entries move. `None` if none was given."""
        return self._device

    @device.setter
    def device(self, device: Any) -> None:  # Lightning assigns every field of a dataclass, changed or not
        if as_device(device) != self._device:
            raise RuntimeError("a tree's device cannot be assigned. Use tree.to(device), or clear_device_().")

    def clear_device_(self) -> Self:
        """Forget `device`, so that new entries stay where they are."""
        if self._frozen:
            raise self._frozen_error()
        relabel_(self, None, None)
        return self
