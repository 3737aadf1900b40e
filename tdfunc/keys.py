"""Keys and key paths."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from tdfunc.errors import BadKeyError

if TYPE_CHECKING:
    NestedKey: TypeAlias = str | tuple[Any, ...]
else:

    class _KeyTest(type):
        def __instancecheck__(cls, key):
            if isinstance(key, tuple):
                return len(key) > 0 and all([isinstance(part, cls) for part in key])
            return isinstance(key, str)

    class NestedKey(metaclass=_KeyTest):
        """The type of keys, for annotations and for `isinstance`: a string, or a tuple of keys."""


Path: TypeAlias = tuple[str, ...]

MAX_DEPTH = 100


def is_key(key: object) -> bool:
    """Whether a subscript is meant as a key, rather than as an index into the batch."""
    while isinstance(key, tuple) and key:
        key = key[0]
    return isinstance(key, str)


def as_path(key: object) -> Path:
    """The strings of a key, in a flat tuple."""
    if isinstance(key, str):
        return (key,)
    if not isinstance(key, tuple) or not key:
        raise BadKeyError(f"a key is a string or a non-empty tuple of strings, not {key!r}. Convert it with str().")
    for part in key:
        if not isinstance(part, (str, tuple)):
            raise BadKeyError(f"a key holds only strings, not {part!r}. For rows of an entry, use tree[key][index].")
        if not isinstance(part, str):
            return tuple([name for part in key for name in as_path(part)])
    return key


def unravel_key(key: NestedKey) -> NestedKey:
    """The plainest spelling of a key: a string, or a flat tuple of two or more.

    >>> tdfunc.unravel_key(("a", ("b", "c"))), tdfunc.unravel_key(("a",))
    (('a', 'b', 'c'), 'a')

    Args:
        key: A string, or tuples of strings nested to any depth.

    Returns:
        A string, or a flat tuple of two or more.
    """
    path = as_path(key)
    return path[0] if len(path) == 1 else path


def unravel_key_list(keys: Iterable[NestedKey]) -> list[NestedKey]:
    """Apply `unravel_key` to several keys.

    >>> tdfunc.unravel_key_list([("a",), ("b", ("c",))])
    ['a', ('b', 'c')]

    Args:
        keys: Strings, and tuples of them nested to any depth.

    Returns:
        The plainest spelling of each.
    """
    return [unravel_key(key) for key in keys]


def check_depth(depth: int) -> None:
    """Refuse to nest past `MAX_DEPTH`, which is also how a mapping that contains itself is caught."""
    if depth > MAX_DEPTH:
        raise ValueError(
            f"the value contains itself or nests deeper than {MAX_DEPTH} levels. Break the cycle, or flatten the keys."
        )
