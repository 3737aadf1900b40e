"""Removing and renaming keys in place."""

from collections.abc import Iterable
from typing import Any, Self

from tdfunc.core.edit import Edit, find, lookup
from tdfunc.core.node import Node
from tdfunc.core.traverse import walk
from tdfunc.keys import NestedKey, as_path
from tdfunc.mutable.writable import Writable
from tdfunc.tree.reading import MISSING


def is_hollow(entry: object) -> bool:
    """Whether an entry is a child with no leaf at any depth."""
    return isinstance(entry, Node) and not walk(entry)


class KeyMutation(Writable):
    """The methods that rebind keys. Aliasing is a dict's: children are held by reference."""

    def __delitem__(self, key: NestedKey) -> None:
        self.del_(key)

    def del_(self, key: NestedKey) -> Self:
        """Remove a key, which must exist.

        Args:
            key: The key.

        Returns:
            This tree.
        """
        self.pop(key)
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
        return key, self.pop(key)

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
            self[key] = default  # type: ignore[index]
        return self.get(key)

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

    def select(self, *keys: NestedKey, inplace: bool = False, strict: bool = True) -> Self:
        """Keep only some keys.

        Args:
            keys: The keys, in the order that they will have.
            inplace: Change this tree, and make no new one.
            strict: Raise if one is missing.

        Returns:
            The new tree, or this one.
        """
        result = super().select(*keys, strict=strict)
        return self._become(result) if inplace else result

    def exclude(self, *keys: NestedKey, inplace: bool = False) -> Self:
        """Leave out some keys.

        Args:
            keys: The keys. Missing ones are passed over.
            inplace: Change this tree, and make no new one.

        Returns:
            The new tree, or this one.
        """
        if not inplace:
            return super().exclude(*keys)
        Edit(self, in_place=True).remove(self._paths(keys, strict=False))
        return self
