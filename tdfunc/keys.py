"""Keys and key paths."""

import difflib
import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from tdfunc._torch import untraced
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


class Matching:
    """What `tdfunc.matching` returns: a predicate of a path and a leaf."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = tuple(patterns)

    def __call__(self, path: Path, leaf: object = None) -> bool:
        return any([_fits(".".join(path), pattern) for pattern in self.patterns])

    def __repr__(self) -> str:
        return f"matching({', '.join(map(repr, self.patterns))})"

    def check(self, paths: Iterable[Path]) -> None:
        """Raise if a pattern matches none of these paths, and suggest some."""
        names = [".".join(path) for path in paths]
        for pattern in self.patterns:
            if not any([_fits(name, pattern) for name in names]):
                raise KeyError(f"the pattern {pattern!r} matches no leaf. {_suggestion(pattern, names)}")


@untraced  # compiled code cannot run a regular expression
def _fits(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern)


def _suggestion(pattern: str, names: Sequence[str]) -> str:
    for wider in (f"{pattern}.*", f"*.{pattern}", f"*.{pattern}.*", pattern.replace("*.", "*")):
        if any([_fits(name, wider) for name in names]):
            return f"A pattern covers the whole dotted path, as {wider!r} does."
    wanted = re.sub(r"[*?]", "", pattern)

    def likeness(name: str) -> int:
        return sum([block.size**2 for block in difflib.SequenceMatcher(None, wanted, name).get_matching_blocks()])

    return f"The nearest keys are {sorted(names, key=likeness, reverse=True)[:5]}."


def matching(*patterns: str) -> Matching:
    """Choose leaves by shell patterns over their dotted paths, for `select`, `exclude` and `partition`.

    >>> params = tdfunc.freeze({"body": {"weight": 1.0, "bias": 0.0}, "head": {"weight": 2.0, "bias": 0.0}})
    >>> list(params.select(tdfunc.matching("*.bias", "head.*")).flatten_keys().keys())
    ['body.bias', 'head.weight', 'head.bias']

    Args:
        patterns: Each covers a whole path. `*` is any text, dots included, `?` is one character, and `[01]` is one of
            those listed. In those three functions, a pattern that matches no leaf raises.

    Returns:
        A function of a path and a leaf, which is true if any pattern matches.
    """
    if not patterns or not all([isinstance(pattern, str) for pattern in patterns]):
        raise TypeError(f'matching takes one or more strings, as in matching("*.bias", "head.*"), not {patterns!r}.')
    return Matching(patterns)
