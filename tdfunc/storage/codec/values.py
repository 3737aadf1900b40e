"""Python values as JSON. What comes back is equal and has the same types, but for the scalars of NumPy and pandas."""

import base64
import datetime
import decimal
import itertools
import json
import math
import zoneinfo
from typing import Any

import numpy as np

from tdfunc._extras import require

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
