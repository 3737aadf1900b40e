"""Choosing the types of the nodes that come out of a store."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from tdfunc.core.node import Node
from tdfunc.core.traverse import walk
from tdfunc.errors import StoreError, warn
from tdfunc.storage.codec.descriptions import Record
from tdfunc.tree.base import Tree
from tdfunc.typing import Names, Shape


def _tensorclasses(base: Any = Tree) -> list[Any]:
    """Every tensorclass that is defined. Of those with one base, the later come later."""
    found = []
    for cls in base.__subclasses__():
        found += [cls] * hasattr(cls, "_fields") + _tensorclasses(cls)
    return found


def classes_in(tree: Node) -> list[Any]:
    """The tensorclasses of a tree and its children."""
    return [type(node) for _, node in [((), tree), *walk(tree, branches=True)] if hasattr(node, "_fields")]


@dataclasses.dataclass
class Builder:
    """A storage `Build`. Nodes are `plain`, the root is `cls` if that is given, and `known` classes are tried first."""

    plain: type[Node]
    cls: Any = None
    known: Sequence[Any] = ()
    device: torch.device | None = None
    #: Whether a stored class that is frozen gives way to `plain`, so that its rows can be written.
    writable: bool = False
    _found: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, data: dict[str, Any], batch: Shape, names: Names | None, record: Any, root: bool) -> Node:
        cls = self.cls if root and self.cls else record and self._class_of(record, data)
        if self.writable and cls and cls._frozen and not (root and self.cls):
            cls = None
        if not hasattr(cls, "_fields"):
            return (cls or self.plain)._make(data, batch, names, self.device)
        if extra := [key for key in data if key not in cls._fields]:
            raise StoreError(f"the store has the keys {extra}, which {cls.__name__} lacks. Add them, or drop `cls`.")
        return cls._make(data, batch, names, self.device)._recast(self.plain)

    def _class_of(self, record: Record, data: dict[str, Any]) -> Any:
        def fits(cls: Any) -> bool:
            fields = cls._fields.keys()
            return cls.__name__ == record.name and (
                data.keys() <= fields if record.fields is None else fields == set(record.fields)
            )

        key = repr((record, list(data)))
        if key not in self._found:
            classes = list(filter(fits, self.known)) or filter(fits, _tensorclasses())
            latest = list({(cls.__module__, cls.__qualname__): cls for cls in classes}.values())  # a cell run again
            self._found[key] = latest[0] if len(latest) == 1 else None
            if len(latest) != 1:
                warn(
                    f"the store holds a tensorclass {record.name} with the fields {record.fields or list(data)}, and "
                    f"{len(latest)} such classes are defined, so it is loaded as a plain tree. Define or import "
                    "the class first, or pass cls=."
                )
        return self._found[key]
