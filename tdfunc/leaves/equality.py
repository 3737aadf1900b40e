"""The two ways in which Python values are compared: as a filter does, and as a join must."""

import datetime
import decimal
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from tdfunc.keys import MAX_DEPTH

#: Equal values of these types can still differ, as 0.0 and -0.0 do, and then they print differently.
_TOLD_BY_REPR = (float, complex, decimal.Decimal, datetime.datetime, datetime.time, range, np.generic)


def equal_value(a: Any, b: Any) -> bool:
    """`a == b` as Python has it, so that 1 equals 1.0 and `"a"` equals `np.str_("a")`. Arrays compare as a whole."""
    if type(a) is str and type(b) is str:
        return a == b
    try:
        if any([isinstance(value, (Tensor, np.ndarray)) and value.ndim > 0 for value in (a, b)]):
            return a is b or (np.shape(a) == np.shape(b) and bool((a == b).all()))
        return bool(a == b)
    except (ValueError, RuntimeError, TypeError, AttributeError):  # such as lists of arrays, which have no one answer
        return a is b


def same_value(a: Any, b: Any) -> bool:
    """Whether one value can stand in for the other: equal, and of the same types throughout. In doubt, it cannot."""
    if a is b:
        return True
    try:
        if type(a) is not type(b):
            return False
        if isinstance(a, (Tensor, np.ndarray, np.generic)):
            return a.dtype == b.dtype and a.shape == b.shape and bool((a == b).all())
        return (a == b) is True and (isinstance(a, (str, int)) or _alike(a, b, 0))
    except (ValueError, RuntimeError):
        return False


def _alike(a: Any, b: Any, depth: int) -> bool:
    """Whether two equal values also agree in what `==` overlooks."""
    if a is b or depth > MAX_DEPTH:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, _TOLD_BY_REPR):
        return repr(a) == repr(b)
    if isinstance(a, (tuple, list)):
        pairs = list(zip(a, b, strict=True))
    elif isinstance(a, (Mapping, set, frozenset)):
        keys = {key: key for key in b}
        pairs = [(key, keys[key]) for key in a] + ([(a[key], b[key]) for key in a] if isinstance(a, Mapping) else [])
    else:
        names = getattr(a, "__dataclass_fields__", None) or getattr(a, "__dict__", ())
        pairs = [(getattr(a, name, None), getattr(b, name, None)) for name in names]
        pairs = [(x, y) for x, y in pairs if equal_value(x, y)]  # the others are no part of the value, like a cache
    return all([_alike(x, y, depth + 1) for x, y in pairs])
