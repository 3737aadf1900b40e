"""Python values as JSON. What comes back is equal and has the same types, but for NumPy's scalars."""

import base64
import json
import math
from typing import Any

import numpy as np

MAX_VALUE_DEPTH = 32


def _check_depth(depth: int) -> None:
    if depth > MAX_VALUE_DEPTH:
        raise ValueError(f"a stored value nests at most {MAX_VALUE_DEPTH} levels deep. Flatten it")


def to_json(value: Any, depth: int = 0) -> Any:
    """Plain JSON stands for itself. An object has one key, which says what it stands for."""
    _check_depth(depth)
    if isinstance(value, np.generic) and value.dtype.kind in "biufSU":
        value = value.item()
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": str(value)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is list or kind is tuple:
        items = [to_json(item, depth + 1) for item in value]
        return items if kind is list else {"tuple": items}
    if kind is dict:
        return {"dict": [[to_json(key, depth + 1), to_json(item, depth + 1)] for key, item in value.items()]}
    raise TypeError(
        f"a {kind.__name__} cannot be stored without pickle. Convert it to a tensor, or to strings, bytes, numbers, "
        "lists, tuples and dicts, or exclude this key."
    )


def from_json(value: Any, depth: int = 0) -> Any:
    """The inverse of `to_json`."""
    _check_depth(depth)
    match value:
        case list():
            return [from_json(item, depth + 1) for item in value]
        case {"float": str(text)}:
            return float(text)
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"tuple": list(items)}:
            return tuple(from_json(items, depth))
        case {"dict": list(pairs)}:
            return {from_json(key, depth + 1): from_json(item, depth + 1) for key, item in pairs}
        case dict():
            raise ValueError(f"a value has the unknown form {list(value)[:3]}")
    return value


def dumps(description: Any) -> bytes:
    """JSON as UTF-8, in which any Python string survives."""
    return json.dumps(description, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "surrogatepass")
