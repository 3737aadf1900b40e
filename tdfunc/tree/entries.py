"""The methods that change keys and return a new tree."""

from collections.abc import Callable, Iterable
from typing import Any, Self, TypeAlias

from torch import Tensor

from tdfunc.core.batch import as_batch, as_device, as_names, relabel
from tdfunc.core.construct import fill, group
from tdfunc.core.crossing import crossed, loose_leaves
from tdfunc.core.edit import Edit, chosen_paths, find, lookup, pick, refuse_misspelled
from tdfunc.core.node import Node
from tdfunc.core.traverse import divide, walk
from tdfunc.errors import KeyMismatchError, blame, show
from tdfunc.keys import Matching, NestedKey, Path, as_path
from tdfunc.leaves.constant import Constant, UnbatchedTensor
from tdfunc.leaves.entry import is_python_value
from tdfunc.tree.reading import MISSING
from tdfunc.typing import BatchSize, Device, DimNames

#: A key, or a predicate of a path and a leaf.
Selector: TypeAlias = NestedKey | Callable[[Path, Any], object]


def _renamed(node: Node, new_paths: dict[Path, Path], prefix: Path = ()) -> list[tuple[Path, Any]]:
    """Each entry with its new path. A child whose leaves move together stays whole, and so keeps its kind and dims."""
    pairs = []
    for key, entry in node._data.items():
        path = (*prefix, key)
        if not isinstance(entry, Node):
            pairs.append((new_paths[path], entry))
            continue
        moves = [(below, new_paths[path + below]) for below, _ in walk(entry)]
        homes = {new[: -len(below)] if new[-len(below) :] == below else () for below, new in moves}
        if len(homes) == 1 and () not in homes:
            pairs.append((homes.pop(), entry._copy()))
        else:
            pairs += _renamed(crossed(entry, node), new_paths, path)
    return pairs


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

    def set(self, key: NestedKey, item: object) -> Self:
        """A tree with `item` at `key`. Missing children on the way are made.

        >>> t = tdfunc.freeze({"a": {"x": [1, 2]}, "b": {"y": [3, 4]}}, [2])
        >>> u = t.set(("a", "z"), [5, 6])
        >>> ("a", "z") in u, ("a", "z") in t, u["b"] is t["b"]
        (True, False, True)

        Args:
            key: A string, or a tuple of strings.
            item: Any value that `tdfunc.freeze` takes. It must fit the batch size.

        Returns:
            A new tree. A mutable tree changes itself instead, and returns itself.
        """
        if self._frozen and self._fits(key, item):
            data = self._data.copy()
            data[key] = item
            return self._like(data, self._batch, self._names)
        with self._edit() as edit:
            edit.put(as_path(key), item)
        return edit.tree

    def set_non_tensor(self, key: NestedKey, value: object) -> Self:
        """Set a constant, even if the value is a number or a list.

        Args:
            key: A string, or a tuple of strings.
            value: The value for all rows.

        Returns:
            What `set` returns.
        """
        return self.set(key, Constant(value))

    def update(self, source: Any = None, /, **entries: Any) -> Self:
        """Set several entries. Children that both sides have are merged.

        >>> tdfunc.freeze({"n": {"a": "x"}}).update({"n": {"b": "y"}}, c="z").to_dict()
        {'n': {'a': 'x', 'b': 'y'}, 'c': 'z'}

        Args:
            source: A mapping, a tree, a dataclass or a named tuple.
            entries: More entries.

        Returns:
            A new tree.
        """
        with self._edit() as edit:
            edit.merge({} if source is None else source)
            edit.merge(entries)
        return edit.tree

    def select(self, *keys: Selector, strict: bool = True) -> Self:
        """Keep some keys.

        >>> list(tdfunc.freeze({"a": 1, "b": 2, "c": 3}).select("c", "a").keys())
        ['c', 'a']

        Args:
            keys: Strings, tuples of strings, or predicates of a path and a leaf, such as `tdfunc.matching` gives.
            strict: Raise for a key that is missing or a pattern that matches nothing, rather than pass over it.

        Returns:
            A tree with only these keys, in this order. It shares the leaves.
        """
        data, top = self._data, {}
        for key in keys:
            if type(key) is not str or key not in data:
                break
            top[key] = data[key]
        else:
            return self._like(top, self._batch, self._names)
        return pick(self, self._paths(keys, strict, strict))

    def _paths(self, keys: Iterable[Selector], strict: bool, strict_patterns: bool) -> list[Path]:
        """The paths that `keys` choose. If `strict`, each key must exist, and likewise each pattern must match."""
        found = []
        for key in keys:
            if isinstance(key, Matching) and strict_patterns:
                key.check([path for path, _ in walk(self)])
            if callable(key):
                found += chosen_paths(self, key)
            elif find(self, path := as_path(key)) is not None:
                found.append(path)
            else:
                refuse_misspelled(self, path)
                if strict:
                    lookup(self, path)
        return found

    def exclude(self, *keys: Selector) -> Self:
        """Drop some keys.

        Args:
            keys: Strings, tuples of strings, or predicates of a path and a leaf, such as `tdfunc.matching` gives. A
                missing key is passed over, unless it is another spelling of one that exists, as `"0.weight"` is.

        Returns:
            A tree with the other keys. It shares the leaves.
        """
        with Edit(self) as edit:
            edit.remove(self._paths(keys, strict=False, strict_patterns=True))
        return edit.tree

    def split_keys(self, *key_sets: Iterable[NestedKey], strict: bool = True) -> tuple[Self, ...]:
        """Deal the entries out to several trees.

        >>> [list(part.keys()) for part in tdfunc.freeze({"a": 1, "b": 2, "c": 3}).split_keys(["c"], ["a"])]
        [['c'], ['a'], ['b']]

        Args:
            key_sets: The keys of each tree.
            strict: Raise for a key that is missing, rather than pass over it.

        Returns:
            A tree for each set of keys, and then one with the rest. Children that lose all their keys are dropped.
        """
        groups = [[keys] if isinstance(keys, str) else list(keys) for keys in key_sets]
        taken = {as_path(key) for keys in groups for key in keys}
        rest = divide(self, lambda path, _: any([path[:n] in taken for n in range(1, len(path) + 1)]))[1]
        return (*[self.select(*keys, strict=strict) for keys in groups], rest.exclude(*taken))

    def filter_non_tensor_data(self) -> Self:
        """Drop the constants and columns, at every depth.

        Returns:
            A tree with the other leaves. Children that lose all their keys are dropped.
        """
        return divide(self, lambda _, leaf: is_python_value(leaf) and not isinstance(leaf, UnbatchedTensor))[1]

    def rename_key(self, old_key: NestedKey, new_key: NestedKey) -> Self:
        """Move an entry to another key.

        Args:
            old_key: A key that exists.
            new_key: A key that does not.

        Returns:
            A new tree.
        """
        with Edit(self) as edit:
            edit.rename(as_path(old_key), as_path(new_key), safe=True)
        return edit.tree

    def map_keys(self, fn: Callable[[Path], NestedKey]) -> Self:
        """Move each leaf to the key that a function gives for its path.

        >>> params = tdfunc.freeze({"encoder": {"gamma": 1.0}, "head": {"weight": 2.0}})
        >>> renamed = params.map_keys(lambda path: ("model", *[key.replace("gamma", "weight") for key in path]))
        >>> list(renamed.flatten_keys().keys())
        ['model.encoder.weight', 'model.head.weight']

        Args:
            fn: Takes a tuple of strings, and gives a string or a tuple of strings.

        Returns:
            A tree that shares the leaves. Keys that collide raise, and children without leaves are dropped.
        """
        sources: dict[Path, Path] = {}
        for path, _ in walk(self):
            try:
                new = as_path(fn(path))
            except Exception as error:
                blame(error, *path)
                raise
            if sources.setdefault(new, path) != path:
                raise KeyMismatchError(f"map_keys: {show(sources[new])} and {show(path)} collide as {show(new)}.")
        return fill(self._rekeyed(), group(_renamed(self, {path: new for new, path in sources.items()}), self))

    def _rekeyed(self) -> Any:
        """An empty tree to take keys that are spelled differently."""
        return self._like({}, self._batch, self._names)

    def flatten_keys(self, separator: str = ".") -> Self:
        """A tree with no children, whose keys are the leaves' paths joined by `separator`.

        >>> list(tdfunc.freeze({"a": {"b": 1, "c": 2}}).flatten_keys().keys())
        ['a.b', 'a.c']

        Args:
            separator: What goes between the parts of a path.

        Returns:
            A flat tree that shares the leaves. Keys that collide raise.
        """
        flat = self._rekeyed()
        paths: dict[str, Path] = {}
        for path, leaf in loose_leaves(self):
            key = separator.join(path)
            if key in paths:
                raise KeyMismatchError(
                    f"flatten_keys: {show(paths[key])} and {show(path)} collide as {key!r}. Use another separator."
                )
            paths[key], flat._data[key] = path, leaf
        return flat

    def unflatten_keys(self, separator: str = ".") -> Self:
        """Undo `flatten_keys`.

        Args:
            separator: Where to split the top-level keys.

        Returns:
            A nested tree that shares the leaves. Branches merge, and leaves that collide raise.
        """
        pairs = [(tuple(key.split(separator)), value) for key, value in self._data.items()]
        return fill(self._rekeyed(), group(pairs, self))

    def empty(
        self,
        recurse: bool = False,
        *,
        batch_size: BatchSize | None = None,
        device: Device | None = MISSING,
        names: DimNames | None = MISSING,
    ) -> Self:
        """Make a tree with no leaves.

        Args:
            recurse: Keep the children, emptied too.
            batch_size: The batch size of the result, if not this tree's.
            device: Its device, or `None` for none, if not this tree's.
            names: Its dim names, if not this tree's.

        Returns:
            A tree of the same type.
        """
        batch = self._batch if batch_size is None else as_batch(batch_size)
        children = self._data.items() if recurse else []
        data = {key: v.empty(True, batch_size=batch_size) for key, v in children if isinstance(v, Editing)}
        tree = self._like(data, batch, self._names if batch == self._batch else None)
        if device is MISSING and names is MISSING:
            return tree
        labels = None if names is MISSING else as_names(names, batch) or (None,) * len(batch)
        return relabel(tree, labels, self._device if device is MISSING else as_device(device))
