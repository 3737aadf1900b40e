"""Saving and opening a path, whichever format it has."""

import os
import stat
from typing import Any

from tdfunc.core.node import Node
from tdfunc.storage.codec.checks import Build
from tdfunc.storage.codec.encode import Encoder
from tdfunc.storage.formats import tensordict as tensordict_layout
from tdfunc.storage.formats.safetensors import open_safetensors, write_safetensors
from tdfunc.storage.formats.tensordict import META, NotWritableError
from tdfunc.storage.store import MANIFEST, open_store, temporary_store, write_store
from tdfunc.tree.frozen import freeze
from tdfunc.typing import FilePath

FILE_SUFFIXES = (".safetensors", ".tdz")


def absolute(path: FilePath) -> str:
    """A path that means the same in another process. `abspath` alone is quick, but misreads `..` after a link."""
    if not (path := os.fspath(path)):
        raise ValueError('the path is empty. For the current folder, write ".".')
    return os.path.realpath(path) if ".." in path else os.path.abspath(path)


def _store_folder(path: FilePath) -> str:
    if os.fspath(path).endswith(FILE_SUFFIXES):
        raise ValueError(f"{path} names a single file, and a store is a folder. Drop the suffix.")
    return absolute(path)


def save(tree: Any, path: FilePath, progress: bool = False) -> None:
    """Write a tree to a store, all or nothing: until it is complete, `path` keeps the tree that it had.

    >>> tdfunc.save(tdfunc.freeze({"x": torch.arange(3), "word": ["a", "b", "c"]}, [3]), "words")
    >>> tdfunc.load("words")[2]["word"]
    'c'

    It streams, so the tree may be larger than memory, or a view of the very store that it replaces. Nothing is
    pickled: a value that would need it is refused before anything is written.

    Args:
        tree: Any tree, or what `tdfunc.freeze` takes.
        path: A folder, which is made if need be. A name that ends in `.safetensors` exports to that format instead.
        progress: Show a progress bar while a store is written. It needs the extra `progress`.
    """
    tree = tree if isinstance(tree, Node) else freeze(tree)
    if os.fspath(path).endswith(".safetensors"):
        write_safetensors(tree, os.path.realpath(path))
    else:
        write_store(Encoder(tree), _store_folder(path), progress=progress)


def create(tree: Node, path: FilePath | None, build: Build, blank: bool = False, sparse: bool = False) -> Node:
    """A new writable store, temporary if there is no `path`, that holds `tree` or, if `blank`, zeros like it."""
    if path is None:
        return temporary_store(Encoder(tree, blank), build, sparse)
    return write_store(Encoder(tree, blank), _store_folder(path), build, sparse)


def is_store(path: FilePath) -> bool:
    """Whether a folder holds a store of ours or of tensordict's."""
    return any(os.path.lexists(os.path.join(path, name)) for name in (MANIFEST, META))


def open_path(path: FilePath, shared: bool, build: Build, allow_pickle: bool) -> Node:
    """The tree at `path`. Writes reach its files if `shared`."""
    real = absolute(path)
    if os.access(real + os.sep + MANIFEST, os.F_OK):
        return open_store(real, shared, build)
    if os.path.lexists(os.path.join(real, META)):
        return tensordict_layout.open_folder(real, shared, build, allow_pickle)
    if not stat.S_ISREG(os.stat(real).st_mode):
        os.listdir(real)  # raises if the folder is closed to us, which is the better message then
        raise FileNotFoundError(f"there is no store at {path}: {os.path.join(real, MANIFEST)} does not exist.")
    if not os.fspath(path).endswith(FILE_SUFFIXES):
        raise ValueError(f"{path} is no store. Give a store's folder, a .tdz archive or a .safetensors file.")
    if shared:
        raise NotWritableError(f"{path} is a single file, which opens for reading only. Convert it with tdfunc.save.")
    if os.fspath(path).endswith(".safetensors"):
        return open_safetensors(real, build)
    return tensordict_layout.open_archive(real, build, allow_pickle)
