"""A change to a store, all or nothing. Saving, updating and appending are all made of these steps."""

import contextlib
import os
import secrets
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Self

from tdfunc.errors import StoreError
from tdfunc.storage import descriptions
from tdfunc.storage.arrays import Stored, write_array
from tdfunc.storage.decode import GENERATION, NUMBERED
from tdfunc.storage.descriptions import Description, UnsupportedError, arrays_in, check_containers, dumps
from tdfunc.storage.encode import Write
from tdfunc.storage.files import check_space, copy_mode, locked, naming, sync_file, sync_folder, sync_path
from tdfunc.storage.manifest import MANIFEST, VERSION, Manifest
from tdfunc.storage.reader import WHOLE_GENERATION, Mapper, marked_file
from tdfunc.storage.regions import mark_orphans

_DRAFT, _LOCK = "manifest.draft", "tdfunc.lock"
#: Room in a manifest for its fields, and for the checksum of each file.
_OVERHEAD_BYTES, _BYTES_PER_FILE = 200, 64


def check_limits(tree: Description) -> None:
    """Refuse a description that `load` would refuse."""
    files = len({array["file"] for _, array in arrays_in(tree)})
    if files > descriptions.MAX_FILES:
        raise ValueError(
            f"a store holds at most {descriptions.MAX_FILES} arrays. Stack leaves that are alike, or split it."
        )
    remedy = "Store large values as tensors or with tdfunc.column."
    if (size := len(text := dumps(tree)) + _OVERHEAD_BYTES + _BYTES_PER_FILE * files) > descriptions.MAX_MANIFEST_BYTES:
        raise ValueError(
            f"the keys and constants need a manifest of {size} bytes, and the limit is "
            f"{descriptions.MAX_MANIFEST_BYTES}. {remedy}"
        )
    try:
        check_containers(text + b"{{", descriptions.MAX_MANIFEST_BYTES)  # with the manifest itself and its checksums
    except UnsupportedError as error:
        raise ValueError(f"the constants do not fit a manifest, since {error}. {remedy}") from None


class Change:
    """Holds a store's lock, and a generation of its own for new files. What is not committed goes when it closes.

    Args:
        folder: The store, which is made if need be.
        files: How many files the change will make, if that is known.
    """

    def __init__(self, folder: str, files: int | None = None) -> None:
        self.folder = folder
        self.generation = f"tdfunc-{secrets.token_hex(8)}" + ("" if files is None else f"-{files}")
        #: The checksums of the files as they are now, committed or not.
        self.checksums: dict[str, int] = {}
        #: Whether the next commit has files that may go on past their ends.
        self.growing = False
        self._unsynced: set[str] = set()
        self._has_new_names = True
        os.makedirs(folder, exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.enter_context(locked(os.path.join(folder, _LOCK)))
            self._lock_status = os.stat(os.path.join(folder, _LOCK))
            try:
                #: The last commit, if there is one.
                self.last = self._read()
            except StoreError as error:
                raise FileExistsError(
                    f"{os.path.join(folder, MANIFEST)} is not a manifest that this tdfunc can read, so it is not "
                    f"replaced. Remove it, or use another folder. ({error})"
                ) from error
            self._sweep(self.last)
            self._unlock = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Delete the files that the last commit does not use, and give up the lock."""
        with self._unlock:
            if self._holds_folder():
                self._sweep(self._read())  # not `last`: an interrupt may have come right after a commit

    def _holds_folder(self) -> bool:
        """Whether our lock still guards the folder. If that was moved or deleted, another writer may own the path."""
        try:
            return os.path.samestat(self._lock_status, os.stat(os.path.join(self.folder, _LOCK)))
        except FileNotFoundError:
            return False

    def _check_folder(self) -> None:
        if not self._holds_folder():
            raise FileNotFoundError(f"{self.folder} was moved or deleted while it was being written. Open it again.")

    def _read(self) -> Manifest | None:
        return Manifest.read(self.folder) if os.path.lexists(os.path.join(self.folder, MANIFEST)) else None

    def _sweep(self, last: Manifest | None) -> None:
        """With no manifest, any generation but our own may be the only copy of a tree. A later change tries again."""
        used = last.places() if last else set()
        alive = {generation for generation, _ in used} | {last and last.generation}
        for generation in os.listdir(self.folder):
            match, inner = GENERATION.fullmatch(generation), os.path.join(self.folder, generation)
            if not match or os.path.islink(inner) or not os.path.isdir(inner):
                continue
            if last is None and generation != self.generation:
                continue
            for name in os.listdir(inner) if os.access(inner, os.R_OK) else ():
                number = NUMBERED.fullmatch(file := marked_file(name) or name)
                ours = number and (match[1] is None or int(number[1]) < int(match[1]))
                unused = (
                    generation not in alive if name == WHOLE_GENERATION else ours and (generation, file) not in used
                )
                if unused or name == _DRAFT:
                    with contextlib.suppress(OSError):
                        os.unlink(os.path.join(inner, name))
            if generation not in alive:
                with contextlib.suppress(OSError):
                    os.rmdir(inner)

    def draft(self, tree: Description) -> Manifest:
        """The manifest that a commit of `tree` would make."""
        return Manifest(self.folder, self.generation, tree, self.checksums, self.growing)

    def go_on(self) -> Description:
        """The description of the last commit, whose files this change may then keep. It raises if any is damaged."""
        assert self.last is not None
        Mapper(self.last).entry(self.last.tree)
        check_limits((kept := self.last.seen_from(self.generation)).tree)
        self.checksums, self.growing = kept.checksums, kept.growing
        return kept.tree

    def write(
        self, writes: Sequence[Write], sparse: bool = False, checksums: bool = True, advance: Callable[[int], Any] = int
    ) -> None:
        """Write arrays. If that fails, the next write goes over what it left."""
        self._check_folder()
        if not sparse:
            check_space(self.folder, sum([write.array.nbytes for write in writes]))
        os.makedirs(os.path.join(self.folder, self.generation), exist_ok=True)
        draft, sums = self.draft({}), self.checksums.copy()
        for array, stored, is_new in writes:
            if is_new and checksums and array.pieces is not None:
                sums[stored.file] = 0

            def seen(piece: Any, file: str = stored.file) -> None:
                if file in sums:
                    sums[file] = zlib.crc32(piece, sums[file])
                advance(len(piece))

            with naming(path := draft.locate(stored.file)), open(path, "wb" if is_new else "r+b") as file:
                self._unsynced.add(path)
                if is_new:
                    self._has_new_names = True
                    copy_mode(draft.path, path)
                    file.write(stored.header)
                else:
                    file.seek(stored.end - array.nbytes)
                write_array(file, array, sparse, seen)
        self.checksums = sums

    def commit(self, tree: Description) -> None:
        """Make `tree` the store's, once all that was written is on the disk."""
        for path in sorted(self._unsynced):
            sync_path(path, last=False)
        self._unsynced.clear()
        replaces_files = self._has_new_names
        self._publish(manifest := self.draft(tree))
        if replaces_files:
            self._sweep(self.last)
            mark_orphans(self.folder, {manifest.locate(array["file"]) for _, array in arrays_in(tree)})

    def _publish(self, manifest: Manifest) -> None:
        self._check_folder()
        files = [array["file"] for _, array in arrays_in(manifest.tree)]
        sums = {file: manifest.checksums[file] for file in files if file in manifest.checksums}
        found = {"format": "tdfunc", "version": VERSION, "generation": manifest.generation, "tree": manifest.tree}
        found["checksums"] = {"tree": zlib.crc32(dumps(manifest.tree)), **sums}
        found |= {name: value for name in ("growing", "leaving") if (value := getattr(manifest, name))}
        os.makedirs(inner := os.path.join(self.folder, self.generation), exist_ok=True)
        with naming(draft := os.path.join(inner, _DRAFT)), open(draft, "wb") as file:
            copy_mode(manifest.path, draft)
            file.write(dumps(found))
            file.flush()
            with contextlib.suppress(OSError):  # the kernel's own clock is too coarse to tell quick commits apart
                os.utime(draft, ns=(time.time_ns(),) * 2)
            sync_file(file.fileno())
        for path in (inner, self.folder, os.path.dirname(self.folder)) if self._has_new_names else ():
            with contextlib.suppress(PermissionError):  # the parent need not be ours to read
                sync_folder(path)
        self._has_new_names = False
        os.replace(draft, manifest.path)
        self.last = manifest
        sync_folder(self.folder)

    def announce_growth(self, tree: Description | None) -> None:
        """Tell readers, before it happens, that files may go on past their ends, and which ones `tree` will replace.

        Without `tree`, no more are replaced than were announced before.
        """
        last = self.last
        assert last is not None
        leaving = last.leaving
        if tree is not None:
            kept = self.draft(tree).places()
            names = {array["file"] for _, array in arrays_in(last.tree)}
            leaving = tuple(sorted([name for name in names if last.place(name) not in kept]))
            mark_orphans(self.folder, {last.locate(name) for name in names.difference(leaving)})
        if not last.growing or leaving != last.leaving:
            self._publish(last._replace(growing=True, leaving=leaving))

    def end_growth(self) -> None:
        """Cut each file to its last commit, and give it the header for that length, so that NumPy reads it."""
        if not self._holds_folder() or (last := self._read()) is None or not last.growing:
            return
        growing = False
        for _, array in arrays_in(last.tree):
            stored, path = Stored.described(array), last.locate(array["file"])
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                if status.st_size == stored.end and file.read(len(stored.header)) == stored.header:
                    continue
            if status.st_nlink > 1:  # the store that shares this file may have committed more of it
                growing = True
                continue
            with open(path, "r+b") as writable:
                writable.write(stored.header)
                if status.st_size != stored.end:
                    writable.truncate(stored.end)
            sync_path(path, last=False)
        if last.leaving or not growing:
            self._publish(last._replace(growing=growing, leaving=()))
