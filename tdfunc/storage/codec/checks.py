"""Reading descriptions that may be damaged: the limits, typed fields, and errors that name the file."""

import contextlib
import gc
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tdfunc.core.batch import as_names, lead_shape
from tdfunc.errors import StoreError, blame, misfit
from tdfunc.typing import Names, Shape

MAX_MANIFEST_BYTES = 32 << 20
#: Linux allows a process 65,530 mappings by default.
MAX_FILES = 50_000
MAX_DIMS = 64
_BYTES_PER_CONTAINER = 16
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
#: That version had no limit on lists and objects.
_VERSION_1 = b'{"format":"tdfunc","version":1,'
_MISREADINGS = (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError)


class UnsupportedError(ValueError):
    """A file may be sound, but passes a limit or holds something that cannot be read here."""


def damaged(file: str, problem: str) -> StoreError:
    """The error for a file that is not as it was written."""
    return StoreError(f"{file} is damaged: {problem.rstrip('.')}. Restore it from a copy, or save the tree again.")


def unreadable(file: str, problem: str) -> StoreError:
    """The error for another program's file, whose library does not tell damage from a form that it does not know."""
    return StoreError(f"{file} cannot be read: {problem[:500].rstrip('.')}.")


@contextlib.contextmanager
def converting(file: str) -> Iterator[None]:
    """A block that turns what was read from a sound file into a tree, which may have no place for some of it."""
    try:
        yield
    except StoreError:
        raise
    except _MISREADINGS as error:
        raise unreadable(file, str(error)) from error


class reading:
    """A block that blames `file` for whatever goes wrong while its contents are interpreted."""

    def __init__(self, file: str) -> None:
        self.file = file

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RecursionError):
            raise damaged(self.file, "it nests too deeply") from None
        if isinstance(error, UnsupportedError):
            raise unreadable(self.file, str(error)) from None
        if isinstance(error, _MISREADINGS) and not isinstance(error, StoreError):
            raise damaged(self.file, str(error)[:500]) from error


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) != len(pairs):
        raise ValueError("a key is listed twice")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_distinct)


def check_containers(text: bytes, limit: int) -> None:
    """Refuse JSON with so many lists and objects that parsing it would take memory out of proportion to `limit`."""

    def is_over(part: bytes) -> bool:
        return part.count(b"[") + part.count(b"{") > most

    most = limit // _BYTES_PER_CONTAINER
    if len(text) > most and is_over(text) and is_over(_STRING.sub(b"", text)):
        raise UnsupportedError(f"it has more lists and objects than the limit of {most}")


def read_json(read: Callable[[int], bytes], size: int, file: str, limit: int = MAX_MANIFEST_BYTES) -> dict[str, Any]:
    """The JSON object in the `size` bytes that `read` gives."""
    # JSON has no cycles, and looking for them among millions of new lists takes ten times as long as making the lists.
    pause = size > 1 << 20 and gc.isenabled()
    with reading(file):
        if size > limit:
            raise UnsupportedError(f"it describes its tree in {size} bytes, and the limit is {limit}")
        if not (text := read(size)).startswith(_VERSION_1):
            check_containers(text, limit)
        try:
            if pause:
                gc.disable()
            found = _DECODER.decode(text.decode("utf-8-sig", "surrogatepass"))
        finally:
            if pause:
                gc.enable()
    if type(found) is not dict:
        raise damaged(file, "it holds no JSON object")
    return found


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


def check_node(data: Mapping[str, Any], batch: Shape, names: Any) -> Names | None:
    """Check that entries and dim names fit a batch size, and give the names as a node stores them."""
    for key, entry in data.items():
        shape = lead_shape(entry)
        if shape is not None and shape[: len(batch)] != batch:
            blame(error := misfit(shape, batch), key)
            raise error
    return as_names(names, batch)
