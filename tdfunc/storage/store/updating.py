"""Adding, replacing and removing some of a store's leaves."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.core.numbers import exact_numbers
from tdfunc.core.traverse import batch_of, entries_of, walk
from tdfunc.errors import blame, missing, show, warn
from tdfunc.keys import NestedKey, Path, as_path, is_key
from tdfunc.leaves.constant import Constant
from tdfunc.storage.codec.encode import Encoder
from tdfunc.storage.codec.nodes import Description, describe_node, entry_at
from tdfunc.storage.files import absolute
from tdfunc.storage.store.change import Change, check_limits
from tdfunc.storage.store.manifest import MANIFEST, Manifest
from tdfunc.storage.store.reader import Mapper
from tdfunc.tree.frozen import freeze
from tdfunc.typing import FilePath


def _paths(remove: NestedKey | Iterable[NestedKey], stored: Description) -> list[Path]:
    """The keys to remove. A tuple of strings may be one nested key or several keys, so the store must tell which."""
    if type(remove) is tuple and len(remove) > 1 and is_key(remove) and entry_at(stored, path := as_path(remove)):
        if all([entry_at(stored, as_path(key)) for key in remove]):
            raise ValueError(f"remove={remove} may mean one nested key or several keys. Pass a list of keys.")
        return [path]
    return list(dict.fromkeys(map(as_path, [remove] if isinstance(remove, str) else remove)))


def _remove(tree: Description, path: Path) -> None:
    holder = entry_at(tree, path[:-1]) or {}
    if path[-1] not in holder.get("entries", {}):
        raise missing(path, list(holder.get("entries", ())))
    del holder["entries"][path[-1]]


def _merged(stored: Description, after: Node, encoder: Encoder, kept: dict[Path, Any], at: Path) -> Description:
    """The description of `after`, in which the leaves that are still the `kept` ones are as `stored`."""
    found = {}
    for key, entry in entries_of(after).items():
        path, old = (*at, key), stored["entries"].get(key)
        try:
            if "class" in stored and key not in stored["class"]["fields"]:
                raise KeyError(f"the store holds a {stored['class']['name']}, which has no field {show(path)}.")
            if old is not None and old["kind"] == "tree" and isinstance(entry, Node):
                found[key] = _merged(old, entry, encoder, kept, path)
            elif entry is kept.get(path):
                found[key] = old
            else:
                found[key] = encoder.entry(entry, None, len(path) + 1)
        except Exception as error:
            blame(error, key)
            raise
    return (
        describe_node(after)
        | {name: stored[name] for name in ("class", "packed") if name in stored}
        | {"entries": found}
    )


def _changing(folder: str) -> Change:
    if not os.path.lexists(os.path.join(folder, MANIFEST)):
        raise FileNotFoundError(f"there is no tdfunc store at {folder}. Make one with tdfunc.save or tdfunc.writer.")
    return Change(folder)


def _update(change: Change, stored: Description, entries: Any, blank: bool = False) -> Description:
    encoder, before = Encoder(blank), Mapper(change.draft(stored)).entry(stored)
    after, kept = before.update(entries), dict(walk(before))
    for path, leaf in walk(after):
        if isinstance(leaf, Constant) and leaf._listed and leaf is not kept.get(path) and batch_of(after):
            warn(
                f"at {show(path)}: a list of {len(leaf.data)} does not fit the batch size {list(batch_of(after))}, so "
                "it is stored as one value that all rows share. If that is meant, wrap it in tdfunc.NonTensorData."
            )
    check_limits(found := _merged(stored, after, encoder, kept, ()))
    change.write(encoder.writes)
    change.commit(found)
    return found


def add_tensor(folder: str, path: Path, tensor: Tensor, blank: bool, replace: bool) -> Any:
    """Put a tensor into a store, or if `blank`, zeros like it, and map it for writing."""
    with _changing(folder) as change:
        if entry_at(stored := change.go_on(), path) is not None and not replace:
            raise FileExistsError(f"{folder} already has the key {show(path)}. Call memmap_refresh_() to see it.")
        found = entry_at(_update(change, stored, {path: tensor}, blank), path)
        return Mapper(Manifest.read(folder), shared=True).entry(found or {})


def update_store(path: FilePath, entries: object = None, remove: NestedKey | Iterable[NestedKey] = ()) -> None:
    """Add, replace or remove leaves of a store, all or nothing, without rewriting the others.

    >>> tdfunc.save(tdfunc.freeze({"x": torch.ones(3, 2), "old": [1, 2, 3]}, [3]), "scored")
    >>> tdfunc.update_store("scored", {"meta": {"name": ["a", "b", "c"]}}, remove=["old"])
    >>> list(tdfunc.load("scored").keys(include_nested=True, leaves_only=True))
    ['x', ('meta', 'name')]

    Args:
        path: The store's folder.
        entries: A mapping, a tree or a table, whose leaves fit the store's batch size. Children are merged, as in
            `tree.update`.
        remove: The keys to take out first, which must exist: one key, or a list of them.

    Returns:
        Nothing. Trees that are open keep what they had, so load the store again.
    """
    if not isinstance(entries, (Node, Mapping)):
        entries = {} if entries is None else freeze(entries)
    with _changing(absolute(path)) as change:
        stored = change.go_on()
        for key in _paths(remove, stored):
            _remove(stored, key)
        _update(change, stored, exact_numbers(entries))
