"""Paths, locks, and files that appear whole or not at all, on any operating system."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import re
import secrets
import shutil
import socket
import stat
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from tdfunc.errors import StoreError, warn
from tdfunc.typing import FilePath

# Every call that depends on the operating system or the file system.

#: Tests change this to run the code for other systems.
PLATFORM: str = sys.platform
#: What a file system answers to a call that it does not have.
_NOT_SUPPORTED = (errno.ENOSYS, errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK)
_FAILED = ctypes.c_void_p(-1).value


@functools.cache
def _libc() -> Any:
    libc, number = ctypes.CDLL(None, use_errno=True), ctypes.c_int
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, number, number, number, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class _Pages(ctypes.c_char * (sys.maxsize // 2)):  # type: ignore[misc]
    """A mapping made by libc. Unlike Python's, it keeps no descriptor, and a private one may exceed the memory.

    One type of nominal length serves for all sizes, since making a ctypes type costs more than mapping a file.
    """

    def __del__(self) -> None:
        self.unmap(self, self.size)


def map_bytes(fd: int, offset: int, size: int, shared: bool) -> tuple[Any, int]:
    """A buffer that maps `size` bytes of a file while it lives, and their place in it. Writes are kept if `shared`."""
    skip = offset % mmap.ALLOCATIONGRANULARITY
    if PLATFORM == "win32":
        access = mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY
        return mmap.mmap(fd, size + skip, access=access, offset=offset - skip), skip
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000) if PLATFORM == "linux" else 0
    libc, flags = _libc(), mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE | no_reserve
    address = libc.mmap(None, size + skip, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset - skip)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages = _Pages.from_address(address)
    pages.unmap, pages.size = libc.munmap, size + skip
    return pages, skip


def can_replace_mapped_files() -> bool:
    """Windows lets nobody delete, replace or shorten a file while it is mapped."""
    return PLATFORM != "win32"


def mapped_path(address: int) -> str | None:
    """Where the file that is mapped at `address` is now, or `None` if it is deleted or the system does not tell."""
    if PLATFORM != "linux":
        return None
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            span, *fields = line.rstrip(b"\n").split(None, 5)
            start, end = (int(number, 16) for number in span.split(b"-"))
            if start <= address < end and not fields[-1].endswith(b" (deleted)"):
                return os.fsdecode(fields[-1])
    return None


def _page_states(address: int, size: int) -> Iterator[tuple[int, np.ndarray]]:
    """Runs of the pages under some bytes: the first one's address, and three bits for each, from Linux's page map.

    From the highest down, the bits tell that a page is in memory, that it is swapped out, and that it is a file's.
    """
    if PLATFORM != "linux":
        raise OSError(errno.ENOSYS, "only Linux has a page map")
    first, end, at_once = address // mmap.PAGESIZE, -(-(address + size) // mmap.PAGESIZE), 1 << 16
    with open("/proc/self/pagemap", "rb", buffering=0) as pages:
        for page in range(first, end, at_once):
            entries = os.pread(pages.fileno(), 8 * min(at_once, end - page), 8 * page)
            yield page * mmap.PAGESIZE, np.frombuffer(entries, np.uint64) >> 61


def changed_spans(address: int, size: int) -> list[tuple[int, int]] | None:
    """The parts of a private mapping that were written by any means, as ranges of addresses. `None` if unknown."""
    spans = []
    try:
        for first, states in _page_states(address, size):
            if (is_own := (states != 0) & (states & 1 == 0)).any():
                edges = np.flatnonzero(np.diff(is_own, prepend=False, append=False)) * mmap.PAGESIZE + first
                spans += [(start, end) for start, end in edges.clip(address, address + size).reshape(-1, 2).tolist()]
    except OSError:
        return None
    return spans


def is_untouched(address: int, size: int) -> bool:
    """Whether it is certain that no page of a mapping is in use in this process."""
    try:
        return not any(states.any() for _, states in _page_states(address, size))
    except OSError:
        return False


def _read_at(fd: int, position: int, size: int) -> bytes:
    """Other threads and processes may share the descriptor, and so its position."""
    if PLATFORM != "win32":
        return os.pread(fd, size, position)
    os.lseek(fd, position, os.SEEK_SET)
    return os.read(fd, size)


def copy_bytes(source: int, offset: int, size: int, target: BinaryIO) -> None:
    """Fill an empty file from a part of an open one. Holes stay holes, and the data passes through no tensor."""
    target.truncate(size)
    position, end = offset, offset + size
    while position < end:
        if PLATFORM == "linux":
            try:
                position = os.lseek(source, position, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:  # only a hole is left
                    break
        if not (piece := _read_at(source, position, max(min(1 << 20, end - position), 0))):
            break
        target.seek(position - offset)
        position += target.write(piece)
    target.flush()


def open_raw(path: str, writing: bool, follow: bool) -> int:
    """A descriptor, without waiting if `path` is a pipe. Unless `follow`, a link raises `ELOOP`."""
    flags = os.O_RDWR if writing else os.O_RDONLY
    if PLATFORM != "win32":
        return os.open(path, flags | os.O_NONBLOCK | (0 if follow else os.O_NOFOLLOW))
    if not follow and os.path.islink(path):
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
    return os.open(path, flags | getattr(os, "O_BINARY", 0))


def _reserve(fd: int, start: int, size: int) -> bool:
    if PLATFORM != "linux":
        return False
    try:
        os.posix_fallocate(fd, start, size)
    except OSError as error:
        if error.errno not in _NOT_SUPPORTED:
            raise
        return False
    return True


def append_zeros(file: BinaryIO, size: int, sparse: bool) -> None:
    """Lengthen a file. Unless `sparse`, take the disk space now: a mapped write that finds none kills the process."""
    file.flush()
    start = file.tell()
    if sparse or not size:
        file.truncate(start + size)
    elif not _reserve(file.fileno(), start, size):
        for done in range(0, size, 1 << 24):
            file.write(bytes(min(1 << 24, size - done)))
    file.seek(start + size)


def sync_file(fd: int, last: bool = True) -> None:
    """Put a file on the disk. macOS leaves it in the drive's cache, until the `last` of a group flushes that."""
    if PLATFORM == "darwin" and last:
        import fcntl

        with contextlib.suppress(OSError):  # network file systems have only the plain call
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined]
            return
    os.fsync(fd)


def sync_folder(path: str) -> None:
    """Make the names in a folder durable. Windows has no such call."""
    if PLATFORM == "win32":
        return
    fd = os.open(path, os.O_RDONLY)
    try:
        sync_file(fd)
    except OSError as error:
        if error.errno not in _NOT_SUPPORTED:
            raise
        if PLATFORM == "linux":  # this file system cannot sync one folder, so it syncs all that it holds
            _libc().syncfs(fd)
        else:
            os.sync()
    finally:
        os.close(fd)


def try_lock(fd: int) -> bool | None:
    """Take the lock on an open file if it is free, and say whether it was. `None` if the file system has no locks.

    The lock excludes threads too, and goes when its holder dies.
    """
    try:
        if PLATFORM == "win32":
            import msvcrt

            os.lseek(fd, 0, os.SEEK_SET)
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)  # type: ignore[attr-defined]
        else:
            import fcntl

            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in _NOT_SUPPORTED:
            raise
        return None
    return True


def unlock(fd: int) -> None:
    """Give up a lock. Closing the file is not enough if a process was forked meanwhile."""
    if PLATFORM == "win32":
        import msvcrt

        msvcrt.locking(fd, msvcrt.LK_UNLCK, 1)  # type: ignore[attr-defined]
    else:
        import fcntl

        fcntl.flock(fd, fcntl.LOCK_UN)


# What is built on those calls, and is the same everywhere.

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
        fd = open_raw(path, writing, follow)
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
        sync_file(file.fileno(), last)


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Wait for the lock on the file `path`, and hold it."""
    with open(path, "ab") as file:
        found, me, deadline = os.fstat(file.fileno()), (os.getpid(), threading.get_ident()), time.monotonic()
        key, deadline = (found.st_dev, found.st_ino), deadline + _PATIENCE_SECONDS
        if _HOLDERS.get(key) == me:
            raise RuntimeError(f"this thread has a writer open on {os.path.dirname(path)}. Close that writer first.")
        release: Callable[[], None] = functools.partial(unlock, file.fileno())
        while (taken := try_lock(file.fileno())) is False:
            if time.monotonic() > deadline:
                warn(f"waiting for another writer to finish with {os.path.dirname(path)}.")
                deadline = float("inf")
            time.sleep(0.01)
        if taken is None:
            release = _lock_by_creating(path + ".held", deadline)
        try:
            _HOLDERS[key] = me
            yield
        finally:
            if os.getpid() == me[0]:  # a forked child must leave its parent's lock alone
                _HOLDERS.pop(key, None)
                release()


def _lock_by_creating(path: str, deadline: float) -> Callable[[], None]:
    """For a file system without locks: whoever creates `path` holds the lock. Returns the function that gives it up."""
    holder = f"{_host()} {os.getpid()} {secrets.token_hex(8)}"
    while not _create_with(path, holder):
        if _has_died(other := _text_in(path)):
            # Of all who find this holder dead, one at a time may look again and clear its file away.
            if _create_with(turn := f"{path}.{other.split()[2]}", holder):
                if _text_in(path) == other:
                    os.unlink(path)
                os.unlink(turn)
                continue
        if time.monotonic() > deadline:
            raise BlockingIOError(
                f"another writer has {os.path.dirname(path)}, whose file system has no locks to wait on. Try again "
                f"once it is done. If it was killed, delete {path}."
            )
        time.sleep(0.01)
    return lambda: os.unlink(path) if _text_in(path) == holder else None


def _create_with(path: str, text: str) -> bool:
    try:
        with open(path, "x") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True


def _text_in(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read(100)
    except FileNotFoundError:
        return ""


def _has_died(holder: str) -> bool:
    """Whether a lock's holder was a process of this machine that is gone. Windows has no harmless way to ask."""
    if PLATFORM != "win32" and (match := re.fullmatch(_host() + r" ([0-9]{1,9}) [0-9a-f]{16}", holder)):
        try:
            os.kill(int(match[1]), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False


def _host() -> str:
    """A name for this machine. Containers that cannot see each other's processes count as different ones."""
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        name += os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(name.encode()):08x}"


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
                free = try_lock(lock.fileno())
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
            if try_lock(lock.fileno()) is not False and os.path.exists(lock.name):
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
    sync_folder(folder)


def _publish(draft: str, path: str, overwrite: bool) -> None:
    if not overwrite:
        try:
            return os.link(draft, path)
        except OSError:  # it exists, or the file system has no hard links
            if os.path.lexists(path):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path) from None
    os.replace(draft, path)
