"""Python values, constants and nodes as JSON, for every format that keeps a tree's structure."""

import base64
import datetime
import decimal
import itertools
import json
import math
import uuid
import zoneinfo
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tdfunc._extras import require
from tdfunc.core.node import Node
from tdfunc.core.packed import is_packed, pack_node
from tdfunc.core.sequence import SEQUENCE_KINDS, as_sequence, sequence_kind
from tdfunc.core.traverse import batch_of, entries_of, with_entries
from tdfunc.keys import MAX_DEPTH, Path
from tdfunc.leaves.constant import Constant, MetaData
from tdfunc.storage.codec.checks import UnsupportedError, check_node, field, sizes
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.typing import Names, Shape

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
