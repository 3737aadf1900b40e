"""The table of formats, and saving and opening a path whichever format it has."""

import os
import pathlib
from collections.abc import Callable
from typing import NamedTuple

from tdfunc.core.node import Node
from tdfunc.storage.decode import Request
from tdfunc.storage.files import absolute, replacing
from tdfunc.storage.formats import arrow, named_arrays, safetensors, tensordict_stores, torch_save
from tdfunc.storage.formats.tensordict_stores import META, NotWritableError
from tdfunc.storage.manifest import MANIFEST
from tdfunc.storage.reader import open_store
from tdfunc.storage.saving import Exists, as_stored, check_exists, row_numbers, taken, write_store
from tdfunc.storage.writer import Writer
from tdfunc.typing import FilePath, Index


class Format(NamedTuple):
    """One kind of path. `write` is given the name of a draft, which then takes the path's place."""

    open: Callable[[str, Request], Node]
    suffixes: tuple[str, ...] = ()
    write: Callable[..., None] | None = None
    #: Recognises a format that has no suffix.
    test: Callable[[str], bool] | None = None
    #: Whether writes in place can reach its files.
    is_writable: bool = False

    def matches(self, path: str) -> bool:
        return self.test(path) if self.test else path.lower().endswith(self.suffixes)


def _holds(name: str) -> Callable[[str], bool]:
    return lambda folder: os.path.lexists(folder + os.sep + name)


def _open_store(folder: str, request: Request) -> Node:
    return open_store(folder, request.shared, request.build, request.follow)


STORE = Format(_open_store, test=_holds(MANIFEST), is_writable=True)
TENSORDICT = Format(tensordict_stores.open_folder, test=_holds(META), is_writable=True)
ARCHIVE = Format(tensordict_stores.open_archive, (".tdz",))
SAFETENSORS = Format(safetensors.open_safetensors, (safetensors.SUFFIX,), safetensors.write_safetensors)
PARQUET = Format(arrow.open_parquet, arrow.SUFFIXES, arrow.write_parquet)
HDF5 = Format(named_arrays.open_hdf5, (".h5", ".hdf5"), named_arrays.write_hdf5)

#: The first that matches a path counts.
FORMATS = (
    STORE,
    TENSORDICT,
    Format(safetensors.open_checkpoint, test=safetensors.is_checkpoint),
    Format(arrow.open_parquet, test=arrow.is_parquet_folder),
    ARCHIVE,
    SAFETENSORS,
    PARQUET,
    HDF5,
    Format(arrow.open_arrow, (".arrow", ".feather")),
    Format(named_arrays.open_npz, (".npz",), named_arrays.write_npz),
    Format(torch_save.open_torch, (".pt", ".pth", ".ckpt", ".bin")),
)
#: How to read the tables that `load` leaves to pandas.
_RECIPES = {
    ".csv": "pandas.read_csv(path)",
    ".tsv": 'pandas.read_csv(path, sep="\\t")',
    ".json": "pandas.read_json(path)",
    **dict.fromkeys((".jsonl", ".ndjson"), "pandas.read_json(path, lines=True)"),
}


def _suffixes(written: bool) -> str:
    return ", ".join([suffix for each in FORMATS if each.write or not written for suffix in each.suffixes])


def format_of(path: str) -> Format:
    """The format of what is at an absolute path."""
    if STORE.matches(path):
        return STORE
    os.stat(path)  # raises if there is nothing
    for each in FORMATS:
        if each.matches(path) and (each.test or not os.path.isdir(path)):
            return each
    if _holds("dataset_info.json")(path) or _holds("dataset_dict.json")(path):
        raise ValueError(f"{path} is a Hugging Face dataset. Use tdfunc.freeze(datasets.load_from_disk(path)).")
    for suffix in pathlib.PurePath(path.lower()).suffixes[-2:]:  # the last one may be that of a compression
        if suffix in _RECIPES and not os.path.isdir(path):
            raise ValueError(f"{path} is text, which does not tell its types. Use tdfunc.freeze({_RECIPES[suffix]}).")
    if os.path.isdir(path):
        raise FileNotFoundError(f"there is no store at {path}: {os.path.join(path, MANIFEST)} does not exist.")
    raise ValueError(f"{path} is no store. Give a store's folder, or a file that ends in one of {_suffixes(False)}.")


def open_path(path: str, found: Format, request: Request) -> Node:
    """The tree at an absolute path that has this format."""
    if request.shared and not found.is_writable:
        raise NotWritableError(f"{path} opens for reading only. Convert it to a store with tdfunc.save.")
    return found.open(path, request)


def store_folder(path: FilePath, must_be_new: bool = False) -> str:
    """The absolute path at which to write a store."""
    folder = absolute(path)
    is_there = STORE.matches(folder) or TENSORDICT.matches(folder)
    suffixes = (*[suffix for each in FORMATS for suffix in each.suffixes], *_RECIPES, ".npy", ".pkl")
    if not is_there and folder.lower().endswith(suffixes):
        raise ValueError(
            f"{path} names a single file, and a store is a folder. Drop the suffix, or write one of "
            f"{_suffixes(True)} with tdfunc.export."
        )
    if must_be_new and TENSORDICT.matches(folder):
        raise taken(folder)
    return folder


def folder_for(path: FilePath, exists: Exists) -> str:
    """`store_folder` for a call that takes `exists`. tensordict's directories count as stores."""
    check_exists(exists)
    folder = store_folder(path, must_be_new=exists == "error")
    if exists == "open" and TENSORDICT.matches(folder) and not STORE.matches(folder):
        raise ValueError(f"{folder} is in tensordict's format. Convert it with tdfunc.save(tdfunc.load(path), path).")
    return folder


def write_file(tree: Node, path: FilePath, chosen: Format, **options: object) -> None:
    """Write a single file in this format, all or nothing."""
    assert chosen.write is not None
    if os.path.isdir(path := absolute(path)):
        raise IsADirectoryError(f"{path} is a folder. Remove it, or choose another name.")
    with replacing(path) as draft:
        chosen.write(tree, draft, **options)


def save(tree: object, path: FilePath, progress: bool = False, *, rows: Index = None) -> None:
    """Write a tree to a store, all or nothing: until it is complete, `path` keeps the tree that it had.

    >>> tdfunc.save(tdfunc.freeze({"x": torch.arange(3), "word": ["a", "b", "c"]}, [3]), "words")
    >>> tdfunc.save(tdfunc.load("words"), "words", rows=[2, 0])
    >>> tdfunc.load("words")["word"].tolist()
    ['c', 'a']

    It streams, so the tree may be larger than memory, or a view of the very store that it replaces. Nothing is
    pickled: a value that would need it is refused before anything is written.

    Args:
        tree: Any tree or pytree, such as `(params, state)`. A mapping or a table is read as `tdfunc.freeze` reads it.
            Inside a tuple or a list, lists stay lists, and other containers become trees or tuples. Python floats that
            float32 would round are stored as float64.
        path: A folder, which is made if need be. For a file of another format, use `tdfunc.export`.
        progress: Show a progress bar while a store is written. It needs the extra `progress`.
        rows: Save `tree[rows]`, gathered a piece at a time: positions along the first batch dim, a mask or a slice.

    Returns:
        Nothing. `tdfunc.load` opens the store.
    """
    node, folder = as_stored(tree), store_folder(path)
    write_store(node, folder, None if rows is None else row_numbers(node, rows), progress)


def export(tree: object, path: FilePath) -> None:
    """Write a tree to one file in another program's format, all or nothing.

    >>> tdfunc.export(tdfunc.freeze({"obs": {"x": torch.arange(3)}}, [3]), "steps.npz")
    >>> import numpy
    >>> numpy.load("steps.npz")["obs/x"], tdfunc.load("steps.npz").batch_size
    (array([0, 1, 2]), torch.Size([3]))

    Args:
        tree: Anything that `tdfunc.save` takes.
        path: A name that ends in `.parquet` (the extra `arrow`), `.h5` or `.hdf5` (the extra `hdf5`), `.npz` or
            `.safetensors`.

    Returns:
        Nothing. `tdfunc.load` gives the tree back, since what the format lacks is kept in the file's metadata.
    """
    for each in FORMATS:
        if each.write and each.matches(absolute(path)):
            return write_file(as_stored(tree), path, each)
    raise ValueError(f"export chooses the format by the suffix, and {path} has none of {_suffixes(True)}.")


def writer(path: FilePath, exists: Exists = "error") -> Writer:
    """Open a store for appending rows along its first batch dim.

    >>> with tdfunc.writer("corpus") as out:
    ...     out.append({"ids": tdfunc.ragged([[1, 2], [3]]), "title": ["a", "b"]})
    ...     out.commit()
    ...     out.append({"ids": tdfunc.ragged([[]]), "title": ["c"]})
    >>> tdfunc.load("corpus")["ids"].lengths()
    tensor([2, 1, 0])

    Args:
        path: A folder, which is made if need be. If another writer has it open, this one waits.
        exists: What to do if it holds a store: raise an `"error"`, `"open"` it and go on from its last commit, or
            `"replace"` it at the first commit.

    Returns:
        A context manager with `append(batch)`, `commit()`, `close()` and `len`. Leaving its block commits, unless by
        an exception.
    """
    return Writer(folder_for(path, exists), exists)
