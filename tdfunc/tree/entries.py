"""The methods that change keys and return a new tree."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from tdfunc.core.construct import fill, group
from tdfunc.core.edit import Edit, find, lookup, pick
from tdfunc.core.node import Node
from tdfunc.core.traverse import walk
from tdfunc.errors import KeyMismatchError, show
from tdfunc.keys import NestedKey, Path, as_path
from tdfunc.leaves.constant import Constant


class Editing(Node):
    """Persistent edits. Children that an edit does not touch are shared with its result."""

    def _edit(self) -> Edit[Self]:
        """The edit behind `set` and `update`, which a mutable tree makes in place."""
        return Edit(self)

    def _fits(self, key: Any, value: Any) -> bool:
        """Whether this is the common case of `set`, in which there is nothing to convert."""
        return (
            type(key) is str
            and type(value) is Tensor
            and self._device is None
            and not value.is_nested
            and value.shape[: len(self._batch)] == self._batch
        )

    def set(self, key: NestedKey, item: Any) -> Self:
        """A tree with `item` at `key`. Missing children on the way are made.

        >>> t = tdfunc.freeze({"a": {"x": [1, 2]}, "b": {"y": [3, 4]}}, [2])
        >>> u = t.set(("a", "z"), [5, 6])
        >>> ("a", "z") in u, ("a", "z") in t, u["b"] is t["b"]
        (True, False, True)
        """
        if self._frozen and self._fits(key, item):
            data = self._data.copy()
            data[key] = item
            return self._like(data, self._batch, self._names)
        with self._edit() as edit:
            edit.put(as_path(key), item)
        return edit.tree

    def set_non_tensor(self, key: NestedKey, value: Any) -> Self:
        """As `set`, with `value` as a constant even if it is a number or a list."""
        return self.set(key, Constant(value))

    def update(self, source: Any = None, /, **entries: Any) -> Self:
        """A tree with the entries of `source`, a mapping or a tree. Children that both have are merged."""
        with self._edit() as edit:
            edit.merge({} if source is None else source)
            edit.merge(entries)
        return edit.tree

    def select(self, *keys: NestedKey, strict: bool = True) -> Self:
        """A tree with only these keys, in this order. Unless `strict`, missing keys are passed over."""
        data, top = self._data, {}
        for key in keys:
            if type(key) is not str or key not in data:
                break
            top[key] = data[key]
        else:
            return self._like(top, self._batch, self._names)
        paths = [as_path(key) for key in keys]
        found = [path for path in paths if (lookup if strict else find)(self, path) is not None]
        return pick(self, found)

    def exclude(self, *keys: NestedKey) -> Self:
        """A tree without these keys. Missing keys are passed over."""
        with Edit(self) as edit:
            edit.remove([as_path(key) for key in keys])
        return edit.tree

    def rename_key(self, old_key: NestedKey, new_key: NestedKey) -> Self:
        """A tree with the entry at `old_key` moved to `new_key`, which must be free."""
        with Edit(self) as edit:
            edit.rename(as_path(old_key), as_path(new_key), safe=True)
        return edit.tree

    def _rekeyed(self) -> Any:
        """An empty tree to take keys that are spelled differently."""
        return self._like({}, self._batch, self._names)

    def flatten_keys(self, separator: str = ".") -> Self:
        """A tree with no children, whose keys are the leaves' paths joined by `separator`.

        >>> list(tdfunc.freeze({"a": {"b": 1, "c": 2}}).flatten_keys().keys())
        ['a.b', 'a.c']
        """
        flat = self._rekeyed()
        paths: dict[str, Path] = {}
        for path, leaf in walk(self):
            key = separator.join(path)
            if key in paths:
                raise KeyMismatchError(
                    f"flatten_keys: {show(paths[key])} and {show(path)} collide as {key!r}. Use another separator."
                )
            paths[key], flat._data[key] = path, leaf
        return flat

    def unflatten_keys(self, separator: str = ".") -> Self:
        """The inverse of `flatten_keys`: split top-level keys at `separator`. Branches merge; a collision raises."""
        pairs = [(tuple(key.split(separator)), value) for key, value in self._data.items()]
        return fill(self._rekeyed(), group(pairs))

    def empty(self, recurse: bool = False, *, batch_size: Sequence[int] | None = None) -> Self:
        """A tree with no leaves. With `recurse` it keeps its children, emptied too."""
        batch = self._batch if batch_size is None else tuple(batch_size)
        children = self._data.items() if recurse else []
        data = {key: v.empty(True, batch_size=batch_size) for key, v in children if isinstance(v, Editing)}
        return self._like(data, batch, self._names if batch == self._batch else None)
