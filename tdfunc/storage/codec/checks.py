"""Reading descriptions that may be damaged: the limits, typed fields, and errors that name the file."""

import errno
import json
import os
import stat
from collections.abc import Callable
from typing import Any, NamedTuple

from tdfunc.core.batch import as_names, lead_shape
from tdfunc.core.node import Node
from tdfunc.errors import StoreError, blame, misfit
from tdfunc.storage import system
from tdfunc.typing import Names, Shape

MAX_MANIFEST_BYTES = 32 << 20
#: Linux allows a process 65,530 mappings by default.
MAX_FILES = 50_000
MAX_DIMS = 64
_MISREADINGS = (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError)


class Record(NamedTuple):
    """What a file says about a tensorclass. tensordict records no `fields`."""

    name: str
    fields: list[str] | None


#: Makes a node from its entries, batch size, names and record, and whether it is the root.
Build = Callable[[dict[str, Any], Shape, Names | None, Record | None, bool], Node]


def damaged(file: str, problem: str) -> StoreError:
    """The error for a file that is not as it was written."""
    return StoreError(f"{file} is damaged: {problem.rstrip('.')}. Restore it from a copy, or save the tree again.")


class reading:
    """A block that blames `file` for whatever goes wrong while its contents are interpreted."""

    def __init__(self, file: str) -> None:
        self.file = file

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if isinstance(error, RecursionError):
            raise damaged(self.file, "it nests too deeply") from None
        if isinstance(error, _MISREADINGS) and not isinstance(error, StoreError):
            raise damaged(self.file, str(error)[:500]) from error


def _outside(path: str) -> StoreError:
    return StoreError(f"{path} is a link or a special file, so it points outside its store. Put a copy there.")


def check_folder(path: str) -> None:
    """Refuse a folder of a store that is a link."""
    if os.path.islink(path):
        raise _outside(path)


def open_file(path: str, writing: bool = False, follow: bool = False) -> tuple[int, os.stat_result]:
    """The descriptor and status of an ordinary file. A link to one is refused unless `follow`."""
    try:
        fd = system.open_raw(path, writing, follow)
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise _outside(path) from None
        raise
    if not stat.S_ISREG((found := os.fstat(fd)).st_mode):
        os.close(fd)
        raise _outside(path)
    return fd, found


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) != len(pairs):
        raise ValueError("a key is listed twice")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_distinct)


def read_json(read: Callable[[int], bytes], size: int, file: str) -> dict[str, Any]:
    """The JSON object in the `size` bytes that `read` gives."""
    if size > MAX_MANIFEST_BYTES:
        raise damaged(file, f"it describes its tree in {size} bytes, and the limit is {MAX_MANIFEST_BYTES}")
    with reading(file):
        found = _DECODER.decode(read(size).decode("utf-8", "surrogatepass"))
    if type(found) is not dict:
        raise damaged(file, "it holds no JSON object")
    return found


def load_json(path: str) -> dict[str, Any]:
    """The JSON object in a file of a store."""
    fd, found = open_file(path)
    try:
        return read_json(lambda size: os.read(fd, size), found.st_size, path)
    finally:
        os.close(fd)


def field(owner: Any, name: str, kind: type) -> Any:
    """`owner[name]`, which must have just this type."""
    if type(owner) is not dict or type(owner.get(name)) is not kind:
        raise ValueError(f"the field {name!r} is missing, or is no {kind.__name__}")
    return owner[name]


def sizes(owner: Any, name: str) -> Shape:
    """A field that holds a shape."""
    shape = field(owner, name, list)
    if len(shape) > MAX_DIMS or not all([type(size) is int and 0 <= size < 1 << 63 for size in shape]):
        raise ValueError(f"the field {name!r} is not a list of at most {MAX_DIMS} sizes")
    return tuple(shape)


def check_node(data: Any, batch: Shape, names: Any) -> Names | None:
    """Check that entries and dim names fit a batch size, and give the names as a node stores them."""
    for key, entry in data.items():
        shape = lead_shape(entry)
        if shape is not None and shape[: len(batch)] != batch:
            blame(error := misfit(shape, batch), key)
            raise error
    return as_names(names, batch)
