"""Writing a whole store, and making a writable one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from tdfunc._extras import require
from tdfunc.core.index import normalize
from tdfunc.core.node import Node
from tdfunc.core.traverse import batch_of
from tdfunc.errors import MismatchError, blame
from tdfunc.keys import Path
from tdfunc.storage.codec.decode import Decoder
from tdfunc.storage.codec.encode import Encoder
from tdfunc.storage.codec.nodes import Build, Description, arrays_in
from tdfunc.storage.mapping.regions import scratch_regions
from tdfunc.storage.mapping.tensor import map_tensor
from tdfunc.storage.store.change import Change, check_limits
from tdfunc.storage.store.reader import open_store
from tdfunc.typing import Index

#: What to do if there is a store already.
Exists: TypeAlias = Literal["error", "open", "replace"]


def check_exists(exists: str) -> None:
    """Refuse a value that is no `Exists`."""
    if exists not in ("error", "open", "replace"):
        raise ValueError(f'exists is "error", "open" or "replace", not {exists!r}.')


def taken(folder: str) -> FileExistsError:
    """The error for `exists="error"`."""
    return FileExistsError(f'{folder} already holds a store. Pass exists="open" to keep it, or exists="replace".')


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


def _layout(tree: Description, path: Path = ()) -> dict[Path, Any]:
    """What must agree, under each key, for a store to serve in the place of another."""
    found: dict[Path, Any] = {path: f"the batch size {tree['batch_size']}"}
    for key, entry in tree["entries"].items():
        if entry["kind"] == "tree":
            found |= _layout(entry, (*path, key))
        elif entry["kind"] != "constant":
            found[(*path, key)] = f"{entry['dtype']}{entry['shape']}" if "file" in entry else entry["kind"]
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


def _keep_tensors(wanted: Description, stored: Description) -> None:
    """Let each tensor of `wanted` take the file of the one in `stored` that has its key, dtype and shape."""
    for key, entry in wanted["entries"].items():
        old = stored["entries"].get(key, {})
        if entry["kind"] == old.get("kind") == "tree":
            _keep_tensors(entry, old)
        elif "file" in entry and all([entry[name] == old.get(name) for name in ("kind", "dtype", "shape")]):
            wanted["entries"][key] = old


def create_store(
    tree: Node,
    folder: str | None,
    build: Build,
    exists: Exists | Literal["keep"] = "replace",
    blank: bool = False,
    sparse: bool = False,
) -> Node:
    """A writable store, temporary if there is no `folder`, that holds `tree` or, if `blank`, zeros like it.

    With `exists="keep"`, the tensors of the store that is there keep their values if their dtype and shape agree.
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
                _keep_tensors(found, stored)
            if found != stored:
                new = {array["file"] for _, array in arrays_in(found)}
                change.write([write for write in encoder.writes if write.stored.file in new], sparse, checksums=False)
                change.commit(found)
        return open_store(folder, True, build)  # before another writer can replace it
