"""Every call that depends on the operating system or the file system."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import sys
from typing import Any, BinaryIO

from tdfunc.errors import warn

#: Tests change this to run the code for other systems.
PLATFORM: str = sys.platform
#: What a file system answers to a call that it does not have.
_NOT_SUPPORTED = (errno.ENOSYS, errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK)
_FAILED = ctypes.c_void_p(-1).value


@functools.cache
def warn_once(message: str) -> None:
    """Tell of a guarantee that this file system cannot give, the first time that it matters."""
    warn(message)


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
        warn_once("this file system cannot sync folders. A save survives a kill, but may not survive a power loss.")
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
