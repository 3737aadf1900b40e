"""Empty files beside a leaf's own, which say that it may have been written in place since its checksum was taken.

No write through a mapping can be seen coming. So `3.npy` gets the mark `3.written-TOKEN` when it is mapped for writing.
When that mapping ends, the mark goes if the leaf was never touched, and otherwise becomes `3.written`.
"""

import contextlib
import os
import secrets
import weakref
from typing import Any

from tdfunc.storage import files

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
