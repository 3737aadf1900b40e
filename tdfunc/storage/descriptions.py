"""Descriptions: a tree's structure and Python values as JSON, for every format that keeps them."""

import base64
import contextlib
import datetime
import decimal
import gc
import itertools
import json
import math
import re
import uuid
import zoneinfo
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tdfunc._extras import require
from tdfunc.core.batch import as_names, lead_shape
from tdfunc.core.node import SEQUENCE_KINDS, Node, as_sequence, sequence_kind
from tdfunc.core.packed import is_packed, pack_node
from tdfunc.core.traverse import batch_of, entries_of, with_entries
from tdfunc.errors import StoreError, blame, misfit
from tdfunc.keys import MAX_DEPTH, Path
from tdfunc.leaves.constant import Constant, MetaData
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.typing import Names, Shape

# Reading a description that may be damaged: the limits, typed fields, and errors that name the file.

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


# Python values as JSON. What comes back is equal and has the same types, but for the scalars of NumPy and pandas.

MAX_VALUE_DEPTH = 32
#: Python refuses to write much longer integers in decimal.
_MAX_PLAIN_BITS = 14_000


def _check_depth(depth: int) -> None:
    if depth > MAX_VALUE_DEPTH:
        raise ValueError(f"a stored value nests at most {MAX_VALUE_DEPTH} levels deep. Flatten it")


def _time_to_json(value: Any) -> dict[str, Any] | None:
    """Times as tables hold them. Those of pandas stay its own only if they have nanoseconds."""
    kind, from_pandas = type(value), type(value).__module__.startswith("pandas")
    if kind is datetime.datetime or (from_pandas and kind.__name__ == "Timestamp"):
        zone = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
        return {"timestamp" if getattr(value, "nanosecond", 0) else "datetime": [value.isoformat(), zone]}
    if kind is datetime.timedelta or (from_pandas and kind.__name__ == "Timedelta"):
        return {"timedelta": [value.days, value.seconds, value.microseconds, getattr(value, "nanoseconds", 0)]}
    return {kind.__name__: value.isoformat()} if kind in (datetime.date, datetime.time) else None


def to_json(value: Any, depth: int = 0) -> Any:
    """Plain JSON stands for itself. An object has one key, which says what it stands for."""
    _check_depth(depth)
    if isinstance(value, np.generic) and value.dtype.kind in "biufSU":
        value = value.item()
    kind = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if value.bit_length() <= _MAX_PLAIN_BITS else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": str(value)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is list or kind is tuple:
        items = [to_json(item, depth + 1) for item in value]
        return items if kind is list else {"tuple": items}
    if kind is dict:
        return {"dict": [[to_json(key, depth + 1), to_json(item, depth + 1)] for key, item in value.items()]}
    if kind is decimal.Decimal:
        return {"decimal": str(value)}
    if kind is uuid.UUID:
        return {"uuid": str(value)}
    if kind.__name__ == "Interval" and kind.__module__.startswith("pandas"):
        return {"interval": [to_json(value.left, depth + 1), to_json(value.right, depth + 1), value.closed]}
    if (found := _time_to_json(value)) is not None:
        return found
    raise TypeError(
        f"a {kind.__name__} cannot be stored without pickle. Convert it to a tensor, or to strings, bytes, numbers, "
        "lists, tuples and dicts, or exclude this key."
    )


def _from_object(value: dict[str, Any], depth: int) -> Any:
    match value:
        case {"float": str(text)}:
            return float(text)
        case {"int": str(text)}:
            return int(text, 16)
        case {"decimal": str(text)}:
            return decimal.Decimal(text)
        case {"uuid": str(text)}:
            return uuid.UUID(text)
        case {"interval": [left, right, str(closed)]}:
            return require("pandas", "pandas").Interval(from_json(left, depth + 1), from_json(right, depth + 1), closed)
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"tuple": list(items)}:
            return tuple(from_json(items, depth))
        case {"dict": list(pairs)}:
            return {from_json(key, depth + 1): from_json(item, depth + 1) for key, item in pairs}
        case {"date": str(text)}:
            return datetime.date.fromisoformat(text)
        case {"time": str(text)}:
            return datetime.time.fromisoformat(text)
        case {"datetime": [str(text), zone]} | {"timestamp": [str(text), zone]}:
            parse = datetime.datetime.fromisoformat if "datetime" in value else require("pandas", "pandas").Timestamp
            return parse(text).astimezone(zoneinfo.ZoneInfo(zone)) if zone else parse(text)
        case {"timedelta": [int(days), int(seconds), int(micro), int(nano)]}:
            whole = datetime.timedelta(days, seconds, micro)
            return whole + require("pandas", "pandas").Timedelta(nano, "ns") if nano else whole
    raise ValueError(f"a value has the unknown form {list(value)[:3]}")


def from_json(value: Any, depth: int = 0) -> Any:
    """The inverse of `to_json`. It changes the lists of `value` in place, so that plain JSON is not copied."""
    if type(value) is not list:
        _check_depth(depth)
        return _from_object(value, depth) if type(value) is dict else value
    _check_depth(depth)
    level = [value] if value else []
    while level:
        _check_depth(depth := depth + 1)
        inner = [item for item in itertools.chain.from_iterable(level) if item and type(item) is list]
        if dict in set(map(type, itertools.chain.from_iterable(level))):
            for items in level:
                items[:] = [_from_object(item, depth) if type(item) is dict else item for item in items]
        level = inner
    return value


def dumps(description: Any) -> bytes:
    """JSON as UTF-8, in which any Python string survives."""
    return json.dumps(description, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "surrogatepass")


# What a description says of nodes and constants, for every format that keeps a tree's structure.

#: An entry or an array, as JSON. docs/format.md lists the fields.
Description: TypeAlias = dict[str, Any]


class Record(NamedTuple):
    """What a file says about a tensorclass. tensordict records no `fields`."""

    name: str
    fields: list[str] | None


#: Makes a node from its entries, batch size, names and record, and whether it is the root.
Build: TypeAlias = Callable[[dict[str, Any], Shape, Names | None, Record | None, bool], Node]


def describe_node(node: Any) -> Description:
    """The description of a node, with no entries yet."""
    names = check_node(entries_of(node), batch_of(node), node.names)
    found: Description = {"kind": "tree", "batch_size": list(batch_of(node)), "names": names and list(names)}
    if (kind := sequence_kind(node)) is not None:
        found["sequence"] = kind.__name__
    elif (fields := node._declared_keys()) is not None:
        found["class"] = {"name": type(node).__name__, "fields": fields}
    if is_packed(node):
        found["packed"] = True
    return found | {"entries": {}}


def describe_constant(constant: Constant) -> Description:
    """The description of a constant that is no `UnbatchedTensor`."""
    found = {"kind": "constant", "value": to_json(constant.data)}
    return found | {"metadata": True} if isinstance(constant, MetaData) else found


def build_constant(found: Description) -> Constant:
    """The inverse of `describe_constant`."""
    return (MetaData if "metadata" in found else Constant)(from_json(found["value"]))


def check_stored_depth(depth: int) -> None:
    """Refuse to descend further into a file than a tree may nest."""
    if depth > MAX_DEPTH:
        raise UnsupportedError(f"it nests deeper than the limit of {MAX_DEPTH} levels")


def build_node(found: Description, data: dict[str, Any], build: Build, root: bool) -> Node:
    """The inverse of `describe_node`, given the entries. It leaves packing to `repacked`."""
    batch, record = sizes(found, "batch_size"), None
    if "class" in found:
        record = Record(field(found["class"], "name", str), field(found["class"], "fields", list))
        if not data.keys() <= set(record.fields or ()):
            raise ValueError(f"a {record.name} has a key that is not among its fields")
    node = build(data, batch, check_node(data, batch, found["names"]), record, root)
    if "sequence" not in found:
        return node
    if not all([key.isdecimal() and len(key) < 9 and str(int(key)) == key for key in data]):
        raise ValueError("the keys of a sequence are not positions")
    return as_sequence(node, SEQUENCE_KINDS[field(found, "sequence", str)])


def build_frozen(data: dict[str, Any], batch: Shape, names: Names | None, record: Record | None, root: bool) -> Node:
    """The `Build` of plain frozen trees."""
    return FrozenTensorDict._make(data, batch, names)


def repacked(node: Node, found: Description) -> Node:
    """A frozen tree with those nodes packed that were when it was saved. Packed arithmetic may round differently."""
    if not node._frozen:
        return node
    if found.get("packed"):
        return pack_node(node)
    entries = entries_of(node)
    children = {
        key: repacked(e, found["entries"].get(key, {"entries": {}}))
        for key, e in entries.items()
        if isinstance(e, Node)
    }
    return (
        node if all([entries[key] is e for key, e in children.items()]) else with_entries(node, {**entries, **children})
    )


def entry_at(tree: Description, path: Path) -> Description | None:
    """The description of the entry at `path`, if there is one."""
    found: Any = tree
    for key in path:
        found = found and found.get("entries", {}).get(key)
    return found


def arrays_in(found: Any, path: Path = ()) -> Iterator[tuple[Path, Description]]:
    """Each array in a description, with the key of its leaf. It passes over whatever is malformed."""
    if type(found) is list:
        for item in found:
            yield from arrays_in(item, path)
    elif type(found) is not dict or found.get("kind") == "constant":
        return
    elif type(found.get("file")) is str:
        yield path, found
    elif type(found.get("entries")) is dict:
        for key, entry in found["entries"].items():
            yield from arrays_in(entry, (*path, key))
    else:
        yield from arrays_in([part for part in found.values() if type(part) in (list, dict)], path)
