"""Nesting values that come with whole paths as their keys, as in `{("obs", "pixels"): x}`."""

from collections.abc import Iterable, Mapping
from typing import Any

from tdfunc.core.contents import fields_of
from tdfunc.core.node import Node
from tdfunc.errors import KeyMismatchError, blame
from tdfunc.keys import Path, as_path


class Branch:
    """Entries gathered from several keys for one child, which takes its batch size from the tree `like`."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Path, Any]] = []
        self.like: Node | None = None

    def absorb(self, value: Any) -> None:
        if isinstance(value, Node):
            self.like = value
        elif not isinstance(value, Mapping):
            raise KeyMismatchError("two keys collide here. Rename one of them, or use another separator.")
        self.pairs += [(as_path(key), entry) for key, entry in fields_of(value).items()]


def group(pairs: Iterable[tuple[Path, Any]]) -> dict[str, Any]:
    """Sort values by the first part of their paths. Branches merge, and a leaf collides with anything."""
    data: dict[str, Any] = {}
    for path, value in pairs:
        head = path[0]
        if len(path) == 1 and head not in data:
            data[head] = value
            continue
        try:
            if not isinstance(data.get(head), Branch):
                branch = Branch()
                if head in data:
                    branch.absorb(data[head])
                data[head] = branch
            if len(path) == 1:
                data[head].absorb(value)
            else:
                data[head].pairs.append((path[1:], value))
        except Exception as error:
            blame(error, head)
            raise
    return data
