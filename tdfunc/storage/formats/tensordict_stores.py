"""Reading the directories and `.tdz` archives that tensordict writes."""

import contextlib
import itertools
import math
import os
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import torch
from torch import Tensor

from tdfunc.core.join import stack_nodes
from tdfunc.core.node import Node, names_or_none
from tdfunc.core.traverse import batch_of, entries_of
from tdfunc.errors import StoreError
from tdfunc.keys import Path
from tdfunc.leaves.column import column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.ragged import Ragged
from tdfunc.storage.arrays import dtype_named
from tdfunc.storage.decode import READ_ONLY, BlockTable, Pack, Request
from tdfunc.storage.descriptions import (
    Build,
    Record,
    check_node,
    check_stored_depth,
    damaged,
    describe_node,
    field,
    read_json,
    reading,
    sizes,
)
from tdfunc.storage.files import check_folder, open_file
from tdfunc.storage.mapped_tensor import OpenFile, map_tensor
from tdfunc.storage.regions import Region
from tdfunc.typing import Shape

META = "meta.json"


class NotWritableError(StoreError):
    """What this path holds can be opened only for reading."""


class Folder:
    """The files of a directory, by the parts of their relative paths."""

    def __init__(self, root: str, shared: bool = False, follow: bool = False) -> None:
        self.root, self.shared, self.follow = root, shared, follow

    def path(self, name: Path) -> str:
        return os.path.join(self.root, *name)

    def exists(self, name: Path) -> bool:
        return os.path.exists(self.path(name))

    @contextlib.contextmanager
    def open(self, name: Path) -> Iterator[tuple[IO[bytes], int]]:
        """A file and its size. Every folder is entered by its `meta.json`, so that all parts of a path get checked."""
        if name[:-1]:
            check_folder(self.path(name[:-1]), self.follow)
        fd, found = open_file(self.path(name), follow=self.follow)
        with open(fd, "rb") as file:
            yield file, found.st_size

    def tensor(self, name: Path, dtype: torch.dtype, shape: Shape, size: int) -> Tensor:
        return map_tensor(Region(self.path(name), 0, size, self.shared, self.follow), dtype, shape)


class Archive(Folder):
    """The same files in a zip archive. Those that are compressed are read into memory."""

    def __init__(self, source: OpenFile, archive: zipfile.ZipFile) -> None:
        super().__init__(source.path)
        self.source = source
        self.archive, self.members = archive, {tuple(info.filename.split("/")): info for info in archive.infolist()}

    def exists(self, name: Path) -> bool:
        return name in self.members

    @contextlib.contextmanager
    def open(self, name: Path) -> Iterator[tuple[IO[bytes], int]]:
        if name not in self.members:
            raise damaged(self.root, f"{'/'.join(name)} is missing")
        try:
            with self.archive.open(self.members[name]) as file:
                yield file, self.members[name].file_size
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
            raise damaged(self.path(name), str(error)) from error

    def tensor(self, name: Path, dtype: torch.dtype, shape: Shape, size: int) -> Tensor:
        with self.open(name) as (file, length):
            info = self.members[name]
            if length < size:
                raise damaged(self.path(name), f"it has {length} bytes and should have {size}")
            if info.compress_type != zipfile.ZIP_STORED:
                return torch.frombuffer(bytearray(file.read(size)), dtype=dtype).view(shape)
        self.source.file.seek(info.header_offset)
        name_and_padding = sum(struct.unpack("<26xHH", self.source.file.read(30)))
        return self.source.tensor(info.header_offset + 30 + name_and_padding, dtype, shape)


def _escaped(key: str) -> str:
    if key in ("", ".", ".."):
        return "%2E" * len(key) or "%"
    return re.sub(r'[/\\<>:"|?*% \x00-\x1f\x7f]', lambda match: f"%{ord(match[0]):02X}", key)


def _verbatim(key: str) -> str:
    """Older releases used the key itself, which is followed only if it stays in its folder."""
    return _escaped(key) if key in ("", ".", "..") or os.path.basename(key) != key or "\0" in key else key


class Reader:
    """Builds a tree from tensordict's files."""

    def __init__(self, files: Folder, build: Build, allow_pickle: bool) -> None:
        self.files, self.build, self.allow_pickle = files, build, allow_pickle

    def entry(self, at: Path, batch: Shape | None) -> Any:
        """What the folder `at` holds, in a node of this batch size, or as the root if that is `None`."""
        with reading(path := self.files.path((*at, META))):
            meta = self._meta(at)
            module, _, kind = field(meta, "_type", str).removeprefix("<class '").removesuffix("'>").rpartition(".")
            if "_format_version" in meta and meta["_format_version"] != 1:
                raise StoreError(f"{path} has tensordict's format {meta['_format_version']}, not 1. Upgrade tdfunc.")
            if module.partition(".")[0] == "tensordict":
                if kind == "TensorDict":
                    return self._node(at, meta, batch is None)
                if kind == "LazyStackedTensorDict":
                    return self._stack(at, meta, batch)
                if kind in ("NonTensorData", "MetaData") and batch is not None:
                    return Constant((meta if "data" in meta else self._unpickle((*at, "other.pickle")))["data"])
                if kind == "NonTensorStack" and batch is not None:
                    rows = self._unpickle((*at, "pickle.pkl")) if meta["data"] == "pickle.pkl" else meta["data"]
                    leaf = column(rows, batch or None)
                    leaf._read_only = READ_ONLY
                    return leaf
            return self._record(at, meta, kind, batch is None)

    def _meta(self, at: Path) -> dict[str, Any]:
        check_stored_depth(len(at) + 1)
        with self.files.open((*at, META)) as (file, size):
            return read_json(file.read, size, self.files.path((*at, META)))

    def _unpickle(self, name: Path) -> Any:
        with self.files.open(name) as (file, _):
            if not self.allow_pickle:
                raise StoreError(
                    f"{self.files.path(name)} is a pickle, and reading one can run any code. If you trust whoever "
                    "wrote it, pass allow_pickle=True."
                )
            try:
                return pickle.load(file)
            except (pickle.UnpicklingError, EOFError) as error:
                raise damaged(self.files.path(name), str(error)) from error

    def _record(self, at: Path, meta: dict[str, Any], name: str, root: bool) -> Node:
        inner = (*at, "_tensordict")
        if not self.files.exists((*inner, META)):
            raise StoreError(
                f"{self.files.path((*at, META))} describes a {name}, and there is no tree for it that tdfunc can "
                "read. Load it with tensordict, and save it as a TensorDict."
            )
        if self.files.exists((*at, "other.pickle")):
            meta |= self._unpickle((*at, "other.pickle"))
        plain = {key: Constant(value) for key, value in meta.items() if key[:1] != "_" and value is not None}
        node = self.entry(inner, ())
        if not isinstance(node, Node):
            raise ValueError(f"a {name} holds no tree")
        names = names_or_none(describe_node(node)["names"] or ())
        return self.build({**entries_of(node), **plain}, batch_of(node), names, Record(name, None), root)

    def _node(self, at: Path, meta: dict[str, Any], root: bool) -> Node:
        batch, entries = sizes(meta, "shape"), {key: found for key, found in meta.items() if type(found) is dict}

        def files_found(spell: Any) -> int:
            names = [(spell(k), META) if "type" in entries[k] else (spell(k) + ".memmap",) for k in entries]
            return sum([self.files.exists(at + name) for name in names])

        alike = all(_escaped(key) == _verbatim(key) for key in entries)
        spell = _escaped if alike else max(_escaped, _verbatim, key=files_found)
        data = {
            key: self.entry((*at, spell(key)), batch) if "type" in found else self._tensor(at, spell(key), found)
            for key, found in entries.items()
        }
        for key in ("shape", "device", "_type"):
            if key not in data and (self.files.exists((*at, f"{key}.memmap")) or self.files.exists((*at, key, META))):
                name = f"{key}.memmap" if self.files.exists((*at, f"{key}.memmap")) else key
                raise StoreError(
                    f"tensordict did not record the dtype and shape of the key {key!r}, whose name it uses itself. "
                    f"Save the tree again with that key renamed. To open the rest, move {self.files.path((*at, name))} "
                    "out of the store."
                )
        return self.build(data, batch, check_node(data, batch, meta.get("_names")), None, root)

    def _array(self, name: Path, dtype: torch.dtype, shape: Shape) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        return self.files.tensor(name, dtype, shape, size) if size else torch.empty(shape, dtype=dtype, device="cpu")

    def _tensor(self, at: Path, name: str, found: dict[str, Any]) -> Any:
        dtype, shape = dtype_named(field(found, "dtype", str).removeprefix("torch.")), sizes(found, "shape")
        if not found.get("is_nested"):
            return self._array((*at, f"{name}.memmap"), dtype, shape)
        shapes = self._array((*at, f"{name}.shape.memmap"), torch.int64, shape)
        if shapes.ndim != 2 or not shapes.numel() or shapes.min() < 0:
            raise ValueError(f"the rows of {name!r} have impossible shapes")
        counts = shapes.prod(1)
        values = self._array((*at, f"{name}.memmap"), dtype, (int(counts.sum()),))
        table = BlockTable([Pack(values, counts.cumsum(0) - counts, shapes, lead=0)], [], None, self.files.path(at))
        leaf = Ragged._of(torch.arange(len(shapes), device="cpu") << Ragged._shift, table)
        leaf._read_only = READ_ONLY
        return leaf

    def _stack(self, at: Path, meta: dict[str, Any], batch: Shape | None) -> Node:
        if self.files.shared:
            raise NotWritableError(
                f"{self.files.path(at)} is a lazy stack, whose members are joined in memory, so writes cannot reach "
                "its files. Load it for reading, and convert it with tdfunc.save."
            )
        count = next(i for i in itertools.count() if not self.files.exists((*at, str(i), META)))
        if not count or self.files.exists((*at, str(count))) or self.files.exists((*at, str(count + 1), META)):
            raise ValueError(f"member {count} of the lazy stack is missing")
        members = [self.entry((*at, str(i)), batch and ()) for i in range(count)]
        dim = field(meta, "stack_dim", int)
        node = stack_nodes(members, dim, lazy=True)
        names: list[Any] = list(node.names)
        names[dim] = meta.get("stack_dim_name")
        return node.rename(*names)


def open_folder(path: str, request: Request) -> Node:
    """The tree in one of tensordict's directories."""
    return Reader(Folder(path, request.shared, request.follow), request.build, request.allow_pickle).entry((), None)


def open_archive(path: str, request: Request) -> Node:
    """The tree in one of tensordict's archives."""
    try:
        with OpenFile(path) as source, reading(path), zipfile.ZipFile(source.file) as archive:
            return Reader(Archive(source, archive), request.build, request.allow_pickle).entry((), None)
    except zipfile.BadZipFile as error:
        raise damaged(path, str(error)) from error
