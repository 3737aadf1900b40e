"""The manifest: reading it, and the names that it gives to files."""

import copy
import os
from typing import Any, NamedTuple, TypeAlias

from tdfunc.errors import StoreError
from tdfunc.storage.decode import GENERATION
from tdfunc.storage.descriptions import Description, arrays_in, field, read_json, reading
from tdfunc.storage.files import open_file

VERSION = 3
MANIFEST = "manifest.json"

#: Differs between any two manifests that a folder has had.
Stamp: TypeAlias = tuple[int, int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    """The stamp of a manifest with this status."""
    return status.st_ino, status.st_mtime_ns, status.st_size


def load_json(path: str, follow: bool = False) -> tuple[dict[str, Any], Stamp]:
    """The JSON object in a file of a store, and that file's stamp."""
    fd, found = open_file(path, follow=follow)
    try:
        return read_json(lambda size: os.read(fd, size), found.st_size, path), stamp_of(found)
    finally:
        os.close(fd)


def check_version(found: dict[str, Any], path: str) -> None:
    """Refuse a description that this release cannot be sure to understand."""
    if found.get("format") != "tdfunc":
        raise StoreError(f"{path} is not the manifest of a tdfunc store.")
    if not 1 <= field(found, "version", int) <= VERSION:
        raise StoreError(
            f"{path} has format version {found['version']}, and this tdfunc reads up to {VERSION}. Upgrade tdfunc."
        )


class Manifest(NamedTuple):
    """One commit of the store in `folder`."""

    folder: str
    #: The folder inside the store from which the names of files start.
    generation: str
    tree: Description
    #: The CRC-32 of the data in each file that has one, and under `"tree"`, that of the description.
    checksums: dict[str, int]
    #: Whether files may go on past what `tree` says, since a writer is at work or was killed.
    growing: bool = False
    stamp: Stamp | None = None
    #: The files of which a writer is making copies for its next commit, so that a write into them would be lost.
    leaving: tuple[str, ...] = ()

    @classmethod
    def read(cls, folder: str, follow: bool = False) -> "Manifest":
        """The last commit. Its description has not been checked."""
        found, stamp = load_json(path := folder + os.sep + MANIFEST, follow)
        with reading(path):
            check_version(found, path)
            if not GENERATION.fullmatch(generation := field(found, "generation", str)):
                raise ValueError(f"it names the folder {generation!r}, which is outside its own generations")
            checksums = field(found, "checksums", dict) if "checksums" in found else {}
            leaving = tuple(map(str, field(found, "leaving", list))) if "leaving" in found else ()
            return cls(folder, generation, field(found, "tree", dict), checksums, "growing" in found, stamp, leaving)

    @property
    def path(self) -> str:
        return self.folder + os.sep + MANIFEST

    def place(self, file: str) -> tuple[str, str]:
        """The generation of a file that the description names, and its name there."""
        before, _, name = file.rpartition("/")
        return before.removeprefix("../") or self.generation, name

    def locate(self, file: str) -> str:
        """The path of a file that the description names."""
        return os.sep.join((self.folder, *self.place(file)))

    def places(self) -> set[tuple[str, str]]:
        """The `place` of every file that this commit uses."""
        return {self.place(array["file"]) for _, array in arrays_in(self.tree)}

    def seen_from(self, generation: str) -> "Manifest":
        """A copy that names the same files from another generation, in which a change can then add its own."""

        def renamed(file: str) -> str:
            return "../{}/{}".format(*self.place(file))

        tree = copy.deepcopy(self.tree)
        for _, array in arrays_in(tree):
            array["file"] = renamed(array["file"])
        checksums = {renamed(file): value for file, value in self.checksums.items() if file != "tree"}
        return self._replace(generation=generation, tree=tree, checksums=checksums, leaving=())
