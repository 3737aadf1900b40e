"""Python values as JSON, so that nothing a peer sends is ever unpickled."""

import json
from typing import Any

import numpy as np

_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, dict)}


def dumps(value: Any) -> bytes:
    """JSON that keeps lone surrogates, which file names can have."""
    return json.dumps(value, ensure_ascii=False).encode("utf-8", "surrogatepass")


def encode_value(value: Any) -> Any:
    """JSON's scalars as they are, and anything else as a list that starts with its kind."""
    kind = type(value)
    if value is None or kind in (str, bool, int, float):
        return value
    if kind in _CONTAINERS.values():
        items = [encode_value(item) for item in (value.items() if kind is dict else value)]
        return [kind.__name__, sorted(items, key=repr) if kind in (set, frozenset) else items]
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind is complex:
        return ["complex", value.real, value.imag]
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUmM":
        array = np.asarray(value)
        return ["array" if kind is np.ndarray else "scalar", array.dtype.str, array.shape, array.tobytes().hex()]
    raise TypeError(
        f"a {kind.__name__} cannot go to another rank, since nothing is pickled. Exclude this key, or convert the "
        "value to strings, numbers, bytes, NumPy arrays, or lists, tuples, sets and dicts of those."
    )


def decode_value(encoded: Any) -> Any:
    """The inverse of `encode_value`."""
    match encoded:
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["complex", real, imag]:
            return complex(real, imag)
        case ["array" | "scalar" as kind, dtype, shape, digits]:
            array = np.frombuffer(bytearray.fromhex(digits), dtype).reshape(shape)
            return array if kind == "array" else array[()]
        case [kind, items]:
            return _CONTAINERS[kind](map(decode_value, items))
    return encoded
