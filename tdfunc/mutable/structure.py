"""Changing the keys, batch size and names of a tree in place, and locking them."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from tdfunc.core.batch import as_batch, as_device, as_names, leaf_shapes, longest_batch, rebatch, relabel_
from tdfunc.core.edit import Edit, find, lookup
from tdfunc.core.node import Node
from tdfunc.core.traverse import walk
from tdfunc.keys import NestedKey, as_path
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.mutable.guards import is_seen_outside
from tdfunc.tree.base import Tree
from tdfunc.tree.reading import MISSING

#: The value of `_locked` in a tree with leaves in files or in shared memory. Its views are locked too.
WITH_VIEWS = 2


def _auto_sized(node: Node, batch_dims: int | None) -> Node:
    """Each node with the longest batch size that its own leaves allow."""
    sized = rebatch(
        node, (longest_batch(node) if leaf_shapes(node) else node._batch or longest_batch(node))[:batch_dims]
    )
    for key, value in sized._data.items():
        if isinstance(value, Node) and leaf_shapes(value):
            sized._data[key] = _auto_sized(value, batch_dims)
    return sized


def _lock(tree: Node, locked: bool = True) -> None:
    entries = [tree] + [entry for _, entry in walk(tree, branches=True)]
    outside = locked and not torch.compiler.is_compiling() and any(map(is_seen_outside, entries))
    for node in entries:
        if isinstance(node, KeyMutation):
            node._locked = WITH_VIEWS if outside else locked


def _unlock(tree: Node) -> None:
    _lock(tree, False)


class KeyMutation(Tree):
    """The methods that rebind keys. Aliasing is a dict's: children are held by reference."""

    _locked: int = False
    #: Undoes the call that returned this tree, if a `with` block is opened on it. Open blocks keep theirs in `_exits`.
    _on_exit: Callable[[Any], Any] | None = None
    _exits: tuple[Callable[[Any], Any], ...] = ()

    def _check_unlocked(self) -> None:
        if self._frozen:
            raise self._frozen_error()
        if self._locked == WITH_VIEWS:
            raise RuntimeError(
                "cannot change the keys of a locked tree or view whose leaves lie in files or in shared memory, since "
                "the change would not reach them. Write in place with set_ or td[index] = value, or change a copy()."
            )
        if self._locked:
            raise RuntimeError("cannot change the keys of a locked tree. Write in place with set_, or call unlock_().")

    def _locked_if_view(self, result: Self) -> Self:
        """Lock a tree made from this one if it has new views of its leaves. A copy of the nesting has the same ones."""
        for key, entry in result._data.items():
            if entry is not self._data.get(key) and (getattr(entry, "_locked", False) or is_seen_outside(entry)):
                _lock(result)
                break
        return result

    def _edit(self) -> Edit[Self]:
        return Edit(self, in_place=not self._frozen)

    def _expose(self, entry: Any) -> Any:
        if isinstance(entry, Column):
            return entry._wrapped()
        return Constant(entry, self._batch) if isinstance(entry, Constant) else entry

    def _become(self, other: Node) -> Self:
        """Take on the contents of `other`. Children stay the same objects, since others may hold them."""
        changes: list[tuple[Node, Node, dict[str, Any]]] = []

        def plan(old: Node, new: Node) -> Node:
            old._check_unlocked()
            data = new._data.copy()
            for key, child in data.items():
                held = old._data.get(key)
                if isinstance(child, Node) and held is not child and type(held) is type(child) and not child._frozen:
                    data[key] = plan(held, child)
            changes.append((old, new, data))
            return old

        plan(self, other)
        for old, new, data in changes:
            old._data, old._batch, old._names = data, new._batch, new._names
        return self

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

    @property
    def is_locked(self) -> bool:
        """Whether keys can no longer be added, removed or rebound. Writes into tensors still work."""
        return bool(self._locked or self._frozen)

    @is_locked.setter
    def is_locked(self, locked: bool) -> None:
        self._set_locked(locked)

    def lock_(self) -> Self:
        """Lock this tree and its children. As `with td.lock_():`, only for that block."""
        return self._set_locked(True)

    def unlock_(self) -> Self:
        """Unlock this tree and its children. As `with td.unlock_():`, only for that block."""
        return self._set_locked(False)

    def _set_locked(self, locked: bool) -> Self:
        self._on_exit = _lock if self._locked else _unlock
        (_lock if locked else _unlock)(self)
        return self

    def __enter__(self) -> Self:
        if self._on_exit is None:
            raise TypeError("only the result of lock_(), unlock_() or to_module() can open a `with` block.")
        self._exits = (*self._exits, self._on_exit)
        self._on_exit = None
        return self

    def __exit__(self, *exception: Any) -> None:
        undo, self._exits = self._exits[-1], self._exits[:-1]
        undo(self)
