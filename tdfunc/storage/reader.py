"""Opening a store, checking its bytes, and noticing that it has changed under a writable tree."""

import contextlib
import copy
import dataclasses
import functools
import os
import secrets
import weakref
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.errors import StoreError, show
from tdfunc.keys import NestedKey, Path, unravel_key
from tdfunc.storage import arrays, files
from tdfunc.storage.arrays import Stored
from tdfunc.storage.decode import Decoder, stored_array
from tdfunc.storage.descriptions import Build, Description, arrays_in, build_frozen, damaged, dumps, entry_at, reading
from tdfunc.storage.files import absolute, check_folder, open_file
from tdfunc.storage.manifest import MANIFEST, Manifest, Stamp, stamp_of
from tdfunc.storage.mapped_tensor import map_tensor
from tdfunc.storage.regions import Region, watch
from tdfunc.typing import FilePath

# Marks are empty files beside a leaf's own, which say that it may have been written in place since its checksum was
# taken. No write through a mapping can be seen coming. So `3.npy` gets the mark `3.written-TOKEN` when it is mapped for
# writing. When that mapping ends, the mark goes if the leaf was never touched, and otherwise becomes `3.written`.

#: The one mark for all files of a generation, in format version 2.
WHOLE_GENERATION = "written"
_SUFFIX = ".written"

#: How often this process has forked. A child has its parent's mappings, and its writes cannot be seen from here.
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


def marked_file(name: str) -> str | None:
    """The name of the file that `name` is a mark for, if it is one."""
    stem, suffix, _ = name.partition(_SUFFIX)
    return stem + ".npy" if suffix else None


def marks_in(generation: str) -> set[str | None]:
    """The names of the marked files in a generation's folder, and `WHOLE_GENERATION` if that is there."""
    return {name if name == WHOLE_GENERATION else marked_file(name) for name in os.listdir(generation)}


def mark_while_mapped(path: str, owner: object, buffer: Any, address: int, size: int) -> None:
    """Mark the file `path`, which `buffer` maps at `address`, at least for as long as `owner` lives."""
    lasting = path.removesuffix(".npy") + _SUFFIX
    if os.path.exists(lasting):
        return
    with contextlib.suppress(OSError):  # the files may be writable although their folder is not
        modified, forks = os.stat(path).st_mtime_ns, _forks
        open(mark := f"{lasting}-{secrets.token_hex(8)}", "xb").close()

        def settle(still_mapped: Any) -> None:
            with contextlib.suppress(OSError):
                # A page that was written and has left the memory since has changed the file's time.
                if forks == _forks and files.is_untouched(address, size) and os.stat(path).st_mtime_ns == modified:
                    os.unlink(mark)
                else:
                    os.replace(mark, lasting)

        weakref.finalize(owner, settle, buffer)


# Mapping the files of a commit.

T = TypeVar("T")


@functools.lru_cache(8)
def _writable_places(folder: str, stamp: Stamp) -> set[tuple[str, str]]:
    manifest = Manifest.read(folder)
    return manifest.places() - set(map(manifest.place, manifest.leaving))


@dataclasses.dataclass(eq=False)
class StoreRegion(Region):
    """A region whose file is part of a store for as long as the `manifest` there names it."""

    manifest: str = ""
    #: The stamp of the last manifest that was found to name the file.
    stamp: Stamp | None = None
    has_checksum: bool = False

    def _before_writes(self, buffer: Any, address: int) -> None:
        if self.has_checksum:
            mark_while_mapped(str(self.file), self, buffer, address, self.size)

    def check_current(self, address: int) -> None:
        try:
            if stamp_of(os.stat(self.manifest)) == self.stamp:
                return
        except OSError:
            pass
        if (path := self.current_path(address)) is not None:
            inner, name = os.path.split(path)
            folder, generation = os.path.split(inner)
            with contextlib.suppress(OSError, StoreError):
                stamp = stamp_of(os.stat(manifest := os.path.join(folder, MANIFEST)))
                if (generation, name) in _writable_places(folder, stamp):
                    self.file, self.manifest, self.stamp = path, manifest, stamp
                    return
        raise RuntimeError(
            f"{os.path.dirname(self.manifest)} was saved again, moved or deleted since this tree was opened, or a "
            "writer is copying this leaf, so a write would be lost. Load it again once no writer is open, or write "
            "into a clone()."
        )


def _check_file(manifest: Manifest, stored: Stored, fd: int, size: int) -> None:
    """A growing file may be longer than its last commit, and then its header may tell of any number of rows."""
    header = stored.header[: stored.header.index(b"(")] if manifest.growing else stored.header
    if size < stored.end or (size > stored.end and not manifest.growing):
        raise damaged(manifest.locate(stored.file), f"it has {size} bytes and should have {stored.end}")
    if os.read(fd, len(header)) != header:
        raise damaged(manifest.locate(stored.file), f"its dtype or shape is not the one in {manifest.path}")


class Mapper:
    """Maps the files of one commit. Writes reach them if `shared`, and links are followed if `follow`."""

    def __init__(self, manifest: Manifest, shared: bool = False, follow: bool = False) -> None:
        self.manifest, self.shared, self.follow = manifest, shared, follow
        self.folders: set[str] = set()

    def checked_path(self, stored: Stored) -> str:
        """The path of an array, whose folder is no link."""
        path = self.manifest.locate(stored.file)
        if (inner := path.rpartition(os.sep)[0]) not in self.folders:
            check_folder(inner, self.follow)
            self.folders.add(inner)
        return path

    def fetch(self, stored: Stored) -> Tensor:
        manifest, path = self.manifest, self.checked_path(stored)
        fields = len(stored.header), stored.nbytes, self.shared, self.follow, None
        stamp = None if manifest.leaving else manifest.stamp
        region = StoreRegion(path, *fields, manifest.path, stamp, stored.file in manifest.checksums)
        leaf = map_tensor(region, stored.dtype, stored.shape, functools.partial(_check_file, manifest, stored))
        if self.shared:
            watch(leaf, manifest.folder, path)
        return leaf

    def _decoder(self, build: Build) -> Decoder:
        return Decoder(self.fetch, build, self.manifest.folder, self.manifest.checksums)

    def tree(self, build: Build) -> Node:
        """The whole tree. This uses up the manifest's description, whose lists become those of the constants."""
        with reading(self.manifest.path):
            return self._decoder(build).tree(self.manifest.tree, pack=not self.shared)

    def entry(self, found: Description) -> Any:
        """One entry, frozen and not packed."""
        with reading(self.manifest.path):
            return self._decoder(build_frozen).entry(copy.deepcopy(found), 0)


def _on_one_commit(folder: str, follow: bool, read: Callable[[Manifest], T]) -> T:
    """Readers take no lock. If `read` fails and a writer has committed meanwhile, it starts again with that commit."""
    manifest = Manifest.read(folder, follow)
    while True:
        try:
            return read(manifest)
        except (FileNotFoundError, StoreError):
            old, manifest = manifest, Manifest.read(folder, follow)
            if manifest.stamp == old.stamp:
                raise


def open_store(folder: str, shared: bool, build: Build, follow: bool = False) -> Node:
    """Map every leaf of the last commit."""
    return _on_one_commit(folder, follow, lambda manifest: Mapper(manifest, shared, follow).tree(build))


def _checksum(mapper: Mapper, stored: Stored) -> int:
    """The file is read, not mapped, so that a bad disk raises rather than kill the process."""
    fd, found = open_file(mapper.checked_path(stored), follow=mapper.follow)
    try:
        _check_file(mapper.manifest, stored, fd, found.st_size)
        os.lseek(fd, len(stored.header), os.SEEK_SET)
        checksum = 0
        for done in range(0, stored.nbytes, arrays.PIECE_BYTES):
            checksum = zlib.crc32(os.read(fd, min(arrays.PIECE_BYTES, stored.nbytes - done)), checksum)
        return checksum
    finally:
        os.close(fd)


def _verify(manifest: Manifest, follow: bool) -> list[NestedKey]:
    mapper = Mapper(manifest, follow=follow)
    if manifest.checksums.get("tree", checksum := zlib.crc32(dumps(manifest.tree))) != checksum:
        raise damaged(manifest.path, "its keys, shapes or constants differ from those that were written")
    unchecked: dict[Path, None] = {}
    problems = []
    with reading(manifest.path):
        found = [(path, stored_array(array)) for path, array in arrays_in(manifest.tree)]
    for path, stored in found:
        file = manifest.locate(stored.file)
        try:
            checksum = _checksum(mapper, stored)
        except (StoreError, FileNotFoundError) as error:
            problems.append(f"at {show(path)}: {error}")
            continue
        if stored.file not in manifest.checksums:
            unchecked[path] = None
        elif checksum != manifest.checksums[stored.file]:
            kind = (entry_at(manifest.tree, path) or {}).get("kind")
            is_column = kind in ("column", "typed")  # which is never written in place
            if not is_column and marks_in(os.path.dirname(file)) & {WHOLE_GENERATION, os.path.basename(file)}:
                unchecked[path] = None
            else:
                problems.append(f"at {show(path)}: {damaged(file, 'its bytes differ from those that were written')}")
    if problems:
        raise StoreError("\n".join(problems))
    mapper.entry(manifest.tree)
    return [unravel_key(path) for path in unchecked]


def verify_store(path: FilePath, *, follow_links: bool = False) -> list[NestedKey]:
    """Read a whole store, and compare its bytes with the checksums that were taken when they were written.

    >>> tdfunc.save({"x": torch.arange(3)}, "checked")
    >>> tdfunc.verify_store("checked")
    []
    >>> tdfunc.load("checked", mode="r+")["x"] += 1
    >>> tdfunc.verify_store("checked")
    ['x']

    Args:
        path: The store's folder.
        follow_links: Read a store whose files are links.

    Returns:
        The keys that could not be checked: of leaves that were written in place, or that never had a checksum.

    Raises:
        StoreError: If a file is missing or differs. The message names each such key.
    """
    return _on_one_commit(absolute(path), follow_links, lambda manifest: _verify(manifest, follow_links))
