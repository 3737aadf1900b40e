"""Paths, locks, and files that appear whole or not at all."""

import contextlib
import errno
import os
import re
import secrets
import shutil
import socket
import stat
import threading
import time
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from tdfunc.errors import StoreError, warn
from tdfunc.storage import system
from tdfunc.typing import FilePath

#: `pathlib` drops the second slash, and one letter is a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")
_PATIENCE_SECONDS = 10
#: A draft whose lock tells nothing counts as abandoned once it has not changed for this long.
_ABANDONED_SECONDS = 3600
#: The process and thread that hold each lock which was taken here, by the lock file's device and inode.
_HOLDERS: dict[tuple[int, int], tuple[int, int]] = {}


def absolute(path: FilePath) -> str:
    """A user's path in a form that means the same in another process. A link at its end is not resolved."""
    if not (path := os.fspath(path)):
        raise ValueError('the path is empty. For the current folder, write ".".')
    if _URL.match(path):
        raise ValueError(f"{path} is a URL, and tdfunc reads and writes local files only. Mount it, or use a copy.")
    path = os.path.expanduser(path)
    if ".." not in path:
        return os.path.abspath(path)
    folder, name = os.path.split(path)  # `abspath` alone would misread `..` after a link
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def outside(path: str) -> StoreError:
    """The error for a link inside a store."""
    return StoreError(
        f"{path} is a link or a special file, so it points outside its store. If you trust where it leads, read the "
        "store with follow_links=True."
    )


def check_folder(path: str, follow: bool) -> None:
    """Refuse a folder of a store that is a link, unless `follow`."""
    if not follow and os.path.islink(path):
        raise outside(path)


def open_file(path: str, writing: bool = False, follow: bool = False) -> tuple[int, os.stat_result]:
    """The descriptor and status of an ordinary file. A link to one is refused unless `follow`."""
    try:
        fd = system.open_raw(path, writing, follow)
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise outside(path) from None
        raise
    if not stat.S_ISREG((found := os.fstat(fd)).st_mode):
        os.close(fd)
        raise outside(path)
    return fd, found


def check_space(folder: str, needed: int) -> None:
    """Refuse at once what cannot fit, rather than fill the disk first."""
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"{needed} bytes are needed and {free} are free. Make room on the disk of", folder)


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """A block whose `OSError` names `path`, as that of a failed write does not."""
    try:
        yield
    except OSError as error:
        if error.errno is not None:
            error.filename = error.filename or path
        raise


def copy_mode(like: str, path: str) -> None:
    """Let others use `path` as they may `like`."""
    with contextlib.suppress(OSError):  # there is no `like` yet, or the file system has no modes
        os.chmod(path, os.stat(like).st_mode & 0o777 | 0o600)


def sync_path(path: str, last: bool = True) -> None:
    """Put a file that is no longer open on the disk."""
    with naming(path), open(path, "r+b") as file:
        system.sync_file(file.fileno(), last)


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Wait for the lock on the file `path`, and hold it."""
    with open(path, "ab") as file:
        found, me, deadline = os.fstat(file.fileno()), (os.getpid(), threading.get_ident()), time.monotonic()
        key, deadline = (found.st_dev, found.st_ino), deadline + _PATIENCE_SECONDS
        if _HOLDERS.get(key) == me:
            raise RuntimeError(f"this thread has a writer open on {os.path.dirname(path)}. Close that writer first.")
        while (taken := system.try_lock(file.fileno())) is False:
            if time.monotonic() > deadline:
                warn(f"waiting for another writer to finish with {os.path.dirname(path)}.")
                deadline = float("inf")
            time.sleep(0.01)
        if taken is None:
            system.warn_once("this file system has no locks, so two writers of one store at once may damage it.")
        try:
            _HOLDERS[key] = me
            yield
        finally:
            if os.getpid() == me[0]:  # a forked child must leave its parent's lock alone
                _HOLDERS.pop(key, None)
                if taken:
                    system.unlock(file.fileno())


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _discard(draft: str) -> None:
    for path in (draft, draft + ".lock"):
        with contextlib.suppress(OSError):
            os.unlink(path)


def _discard_abandoned(drafts: str, own: str) -> None:
    """Delete what killed processes left. Locks may not reach other machines, so their drafts go by age."""
    for name in {name.removesuffix(".lock") for name in os.listdir(drafts)} - {os.path.basename(own)}:
        draft = os.path.join(drafts, name)
        with contextlib.suppress(OSError):
            with open(draft + ".lock", "r+b") as lock:
                free = system.try_lock(lock.fileno())
                age = time.time() - os.stat(draft if os.path.exists(draft) else lock.name).st_mtime
                if not (free and name.startswith(_host())) and (free is False or age < _ABANDONED_SECONDS):
                    continue
                _discard(draft)
            _discard(draft)  # Windows deletes no file that is open


def _new_draft(drafts: str) -> tuple[str, BinaryIO]:
    """A name for a draft, and its lock. Another save may sweep the folder or the lock away before it is taken."""
    while True:
        draft = os.path.join(drafts, f"{_host()}-{secrets.token_hex(8)}")
        with contextlib.suppress(FileExistsError):
            os.mkdir(drafts)
        with contextlib.suppress(FileNotFoundError):
            lock = open(draft + ".lock", "xb")
            if system.try_lock(lock.fileno()) is not False and os.path.exists(lock.name):
                return draft, lock
            lock.close()


@contextlib.contextmanager
def replacing(path: str, overwrite: bool = True) -> Iterator[str]:
    """The name of an empty draft, which takes the place of `path` if the block succeeds.

    Mappings of the old file survive, and so does the target of a link at `path`. Unless `overwrite`, a file that has
    appeared there meanwhile raises `FileExistsError`.
    """
    os.makedirs(folder := os.path.dirname(path), exist_ok=True)
    drafts = os.path.join(folder, f".tdfunc-drafts-{getattr(os, 'getuid', int)()}")
    draft, lock = _new_draft(drafts)
    try:
        with naming(path), lock:
            _discard_abandoned(drafts, draft)
            open(draft, "xb").close()
            copy_mode(path, draft)
            yield draft
            sync_path(draft)
            _publish(draft, path, overwrite)
    finally:
        _discard(draft)
        with contextlib.suppress(OSError):
            os.rmdir(drafts)
    system.sync_folder(folder)


def _publish(draft: str, path: str, overwrite: bool) -> None:
    if not overwrite:
        try:
            return os.link(draft, path)
        except OSError:  # it exists, or the file system has no hard links
            if os.path.lexists(path):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path) from None
    os.replace(draft, path)
