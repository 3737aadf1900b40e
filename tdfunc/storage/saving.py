"""Writing a whole store, and changing some of its leaves."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tdfunc._extras import require
from tdfunc.core.contents import hides_tensors, holds_tensors
from tdfunc.core.index import normalize
from tdfunc.core.node import Node, are_positions, as_sequence, by_position, sequence_kind
from tdfunc.core.numbers import exact_numbers
from tdfunc.core.packed import parts_of
from tdfunc.core.traverse import batch_of, entries_of, walk
from tdfunc.errors import MismatchError, blame, missing, show
from tdfunc.keys import NestedKey, Path, as_path, is_key
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Entry, unwrap
from tdfunc.storage.change import Change, check_limits
from tdfunc.storage.decode import Decoder
from tdfunc.storage.descriptions import Build, Description, arrays_in, describe_node, entry_at
from tdfunc.storage.encode import Encoder
from tdfunc.storage.files import absolute
from tdfunc.storage.manifest import MANIFEST, Manifest
from tdfunc.storage.mapped_tensor import map_tensor
from tdfunc.storage.reader import Mapper, open_store
from tdfunc.storage.regions import scratch_regions
from tdfunc.tree.frozen import freeze
from tdfunc.tree.pytrees import open_container
from tdfunc.typing import FilePath, Index

#: What to do if there is a store already.
Exists: TypeAlias = Literal["error", "open", "replace"]
#: The only key of a store that was saved from a single tensor or column.
_BARE = "tdfunc:value"


def check_exists(exists: str) -> None:
    """Refuse a value that is no `Exists`."""
    if exists not in ("error", "open", "replace"):
        raise ValueError(f'exists is "error", "open" or "replace", not {exists!r}.')


def taken(folder: str) -> FileExistsError:
    """The error for `exists="error"`."""
    return FileExistsError(f'{folder} already holds a store. Pass exists="open" to keep it, or exists="replace".')


def _opened(value: Any, keeps_lists: bool) -> Any:
    """`value`, with trees in place of the containers of tensors that `freeze` would refuse or, as lists, stack."""
    if (container := open_container(value)) is None or not (holds_tensors(value) or hides_tensors(value)):
        return value
    keys = list(container.keys)
    if type(value) not in (dict, list, tuple):
        if container.metadata is not None:
            raise TypeError(
                f"a {type(value).__name__} has parts besides its tensors, which a store would lose. Save what it is "
                "made from, in a dict or a tuple."
            )
        items = tuple(container.items)
        named = dict(zip(map(str, keys), items, strict=True))
        return _opened(exact_numbers(items if keys == list(range(len(items))) else named), keeps_lists)
    opened = container.rebuild([_opened(item, keeps_lists) for item in container.items])
    if type(value) is not dict:
        return as_sequence(freeze(by_position(opened), copy=False), type(value)) if keeps_lists else opened
    if are_positions(keys):
        return as_sequence(freeze({str(key): item for key, item in opened.items()}, copy=False), dict)
    return opened


def as_stored(value: object) -> Node:
    """Any pytree as the tree that a store holds for it. `as_given` is the inverse."""
    value = exact_numbers(value)
    value = _opened(value, keeps_lists=type(value) is not dict)  # in a mapping, a list holds the rows of an entry
    if isinstance(value, Node):
        return value
    is_array = isinstance(value, np.ndarray) and value.dtype.names is None  # one with fields is a table
    return freeze({_BARE: value} if is_array or isinstance(value, (tuple, list, Tensor, Entry)) else value, copy=False)


def as_given(tree: Node) -> Any:
    """What was saved: a tree, or the tuple, list or single leaf that it stands for."""
    if sequence_kind(tree) in (tuple, list):
        return unwrap(tree)
    return unwrap(entries[_BARE]) if len(entries := parts_of(tree)) == 1 and _BARE in entries else tree


def row_numbers(tree: Node, rows: Index) -> Tensor:
    """An index into the first batch dim, as positions on the CPU."""
    batch = batch_of(tree)
    (index,) = items if len(items := normalize(rows, batch[:1])) == 1 else (None,)
    if isinstance(index, slice):
        span = range(batch[0])[index]
        return torch.arange(len(span), device="cpu") * span.step + span.start
    if not isinstance(index, Tensor) or index.ndim != 1:
        raise IndexError("rows is a slice, or one dim of positions or booleans. For any other index, save tree[index].")
    if index.dtype == torch.bool:
        if len(index) != batch[0]:
            raise IndexError(f"rows has {len(index)} booleans, and the tree has {batch[0]} rows.")
        return index.cpu().nonzero().squeeze(1)
    index = index.to("cpu", torch.int64)
    if len(index) and not -batch[0] <= index.min() <= index.max() < batch[0]:
        raise IndexError(f"rows has positions from {int(index.min())} to {int(index.max())}, of {batch[0]} rows.")
    return index % batch[0] if len(index) and index.min() < 0 else index


@contextlib.contextmanager
def _bar(total: int, shown: bool) -> Iterator[Callable[[int], Any]]:
    if shown:
        with require("tqdm.auto", "progress").tqdm(total=total, unit="B", unit_scale=True, desc="save") as bar:
            yield bar.update
    else:
        yield int


def write_store(tree: Node, folder: str, rows: Tensor | None = None, progress: bool = False) -> None:
    """Replace the store in `folder`, all or nothing."""
    check_limits(found := (encoder := Encoder()).entry(tree, rows))
    with _bar(sum([write.array.nbytes for write in encoder.writes]), progress) as advance:
        with Change(folder, encoder.files) as change:
            change.write(encoder.writes, advance=advance)
            change.commit(found)


def _summary(entry: Description) -> str:
    """All of a leaf's description but where its values lie."""
    if "file" in entry:
        return f"{entry['dtype']}{entry['shape']}"
    return f"the constant {entry['value']!r}" if "value" in entry else entry.get("kind", "nothing")


def _layout(tree: Description, path: Path = ()) -> dict[Path, Any]:
    """What must agree, under each key, for a store to serve in the place of another."""
    found: dict[Path, Any] = {path: f"the batch size {tree['batch_size']}"}
    for key, entry in tree["entries"].items():
        if entry["kind"] == "tree":
            found |= _layout(entry, (*path, key))
        elif entry["kind"] != "constant":
            found[(*path, key)] = _summary(entry)
    return found


def _check_layout(wanted: Description, stored: Description, folder: str) -> None:
    ours, theirs = _layout(wanted), _layout(stored)
    for path in ours | theirs:
        if ours.get(path) != theirs.get(path):
            error = MismatchError(
                f"{folder} has {theirs.get(path, 'nothing')}, and {ours.get(path, 'nothing')} is asked for. Open it "
                'with tdfunc.load, or pass exists="replace".'
            )
            blame(error, *path)
            raise error


def _keep_leaves(wanted: Description, stored: Description, folder: str, path: Path = ()) -> None:
    """Let `wanted` take each leaf of `stored`. It raises if that would drop one, or if one is not as is asked for."""
    for key, old in stored["entries"].items():
        entry = wanted["entries"].get(key, {})
        if old["kind"] == entry.get("kind") == "tree":
            _keep_leaves(entry, old, folder, (*path, key))
        elif _summary(entry) == _summary(old):
            wanted["entries"][key] = old
        else:
            raise MismatchError(
                f"at {show((*path, key))}: {folder} has {_summary(old)}, and {_summary(entry)} is asked for, so that "
                'would be lost. Use another folder, tdfunc.update_store, or tdfunc.allocate with exists="replace".'
            )


def create_store(
    tree: Node,
    folder: str | None,
    build: Build,
    exists: Exists | Literal["keep"] = "replace",
    blank: bool = False,
    sparse: bool = False,
) -> Node:
    """A writable store, temporary if there is no `folder`, that holds `tree` or, if `blank`, zeros like it.

    With `exists="keep"`, the store that is there keeps its leaves, and gains those that only `tree` has.
    """
    found = (encoder := Encoder(blank)).entry(tree)
    if folder is None:
        arrays, files = [write.array for write in encoder.writes], [write.stored.file for write in encoder.writes]
        regions = dict(zip(files, scratch_regions(arrays, sparse), strict=True))
        decoder = Decoder(lambda stored: map_tensor(regions[stored.file], stored.dtype, stored.shape), build)
        return decoder.tree(found, pack=False)
    check_limits(found)
    with Change(folder, encoder.files) as change:
        if change.last is not None and exists == "error":
            raise taken(folder)
        if change.last is not None and exists == "open":
            _check_layout(found, change.go_on(), folder)
        else:
            stored = change.go_on() if change.last is not None and exists == "keep" else None
            if stored is not None:
                _keep_leaves(found, stored, folder)
            if found != stored:
                new = {array["file"] for _, array in arrays_in(found)}
                change.write([write for write in encoder.writes if write.stored.file in new], sparse, checksums=False)
                change.commit(found)
        return open_store(folder, True, build)  # before another writer can replace it


# Adding, replacing and removing some of a store's leaves.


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
            raise MismatchError(
                f"at {show(path)}: a list of {len(leaf.data)} does not fit the batch size {list(batch_of(after))}. "
                "Give an item for each row, or wrap it in tdfunc.NonTensorData for one value that all rows share."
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
        entries = {} if entries is None else freeze(entries, copy=False)
    with _changing(absolute(path)) as change:
        stored = change.go_on()
        for key in _paths(remove, stored):
            _remove(stored, key)
        _update(change, stored, exact_numbers(entries))
