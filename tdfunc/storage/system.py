"""The calls that depend on the operating system, each with a portable way beside it."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, BinaryIO

LINUX = sys.platform == "linux"
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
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
    if not LINUX:
        access = mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY
        return mmap.mmap(fd, size + skip, access=access, offset=offset - skip), skip
    libc, flags = _libc(), mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE | _NO_RESERVE
    address = libc.mmap(None, size + skip, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset - skip)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages = _Pages.from_address(address)
    pages.unmap, pages.size = libc.munmap, size + skip
    return pages, skip


def open_raw(path: str, writing: bool, follow: bool) -> int:
    """A descriptor, without waiting if `path` is a pipe. Unless `follow`, a link raises `ELOOP`."""
    flags = os.O_RDWR if writing else os.O_RDONLY
    if LINUX:
        return os.open(path, flags | os.O_NONBLOCK | (0 if follow else os.O_NOFOLLOW))
    if not follow and os.path.islink(path):
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))


def append_zeros(file: BinaryIO, size: int, sparse: bool) -> None:
    """Lengthen a file. Unless `sparse`, take the disk space now: a mapped write that finds none kills the process."""
    file.flush()
    start = file.tell()
    if sparse or not size:
        file.truncate(start + size)
    elif LINUX:
        os.posix_fallocate(file.fileno(), start, size)
    else:
        for done in range(0, size, 1 << 24):
            file.write(bytes(min(1 << 24, size - done)))
    file.seek(start + size)


def sync_folder(path: str) -> None:
    """Make the names in a folder durable. Windows has no such call."""
    if sys.platform != "win32":
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Wait for the lock on the file `path`, and hold it. It excludes threads too, and goes when its holder dies."""
    with open(path, "ab") as file:
        if sys.platform == "win32":
            import msvcrt

            while True:
                with contextlib.suppress(PermissionError):
                    msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                    break
                time.sleep(0.05)
            yield
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if a process was forked meanwhile
