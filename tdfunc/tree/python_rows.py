"""Giving a tree's rows and entries as plain Python containers."""

import collections
from collections.abc import Callable
from typing import Any, Literal

from tdfunc.core.index import index_node
from tdfunc.tree.reading import Reading


def _as_namedtuple(value: object, cls: Any = None) -> Any:
    if isinstance(value, dict):
        make = cls or collections.namedtuple("GenericDict", list(value))
        return make(**{key: _as_namedtuple(part) for key, part in value.items()})
    return value


class PythonRows(Reading):
    """Exports that go further than `to_dict`."""

    def tolist(self, *, convert_nodes: bool = True, convert_tensors: bool | Literal["numpy"] = False) -> Any:
        """The rows in nested lists, one level for each batch dim.

        >>> tdfunc.freeze({"x": [1, 2], "word": ["a", "b"]}, [2]).tolist(convert_tensors=True)
        [{'x': 1, 'word': 'a'}, {'x': 2, 'word': 'b'}]

        Args:
            convert_nodes: Give each row as nested dicts, and not as a tree.
            convert_tensors: Give the tensors as Python numbers and lists, or with `"numpy"` as arrays.

        Returns:
            The lists, or for a tree with no batch dims its one row.
        """
        if convert_tensors and not convert_nodes:
            raise TypeError("a tree holds tensors, so convert_tensors needs convert_nodes=True.")
        if not self._batch:
            return self.to_dict(convert_tensors=convert_tensors) if convert_nodes else self
        rows = [index_node(self, i) for i in range(self._batch[0])]
        return [PythonRows.tolist(row, convert_nodes=convert_nodes, convert_tensors=convert_tensors) for row in rows]

    def to_namedtuple(self, dest_cls: Callable[..., Any] | None = None) -> Any:
        """The entries in a named tuple, with another for each child. The keys must be valid names.

        >>> tdfunc.freeze({"x": 1, "n": {"y": 2}}).to_namedtuple().n.y
        tensor(2)

        Args:
            dest_cls: The class of the outermost one. By default a new class is made.

        Returns:
            The named tuple, which shares the tensors.
        """
        return _as_namedtuple(self.to_dict(), dest_cls)
