"""The values behind a coded leaf."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_NO_TEXT = np.zeros(0, np.uint8), np.zeros(1, np.int64)


class Table:
    """Values by id. Every leaf derived from another shares its table, so an id in use never changes meaning.

    The first ids are strings, in UTF-8 `text` cut at `offsets`, which forked workers share. The rest are `objects`.
    """

    def __init__(self, objects: Sequence[Any] = (), strings: tuple[np.ndarray, np.ndarray] = _NO_TEXT) -> None:
        self.text, self.offsets = strings
        #: How many ids come before the objects. `_read` gives their values.
        self.fixed = len(self.offsets) - 1
        self.objects = list(objects)
        #: The leaves that use this table, or `None` once compiled code has made some that cannot be tracked.
        self.users: weakref.WeakValueDictionary[int, Any] | None = None
        if not torch.compiler.is_compiling():
            self.users = weakref.WeakValueDictionary()
        self._free: list[int] = []
        self._collect_at = 0

    @staticmethod
    def of(values: Sequence[Any]) -> "Table":
        """A table in which `values[i]` has the id `i`."""
        if not values or not all(type(value) is str for value in values):
            return Table(values)
        encoded = [value.encode("utf-8", "surrogatepass") for value in values]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        return Table((), (np.frombuffer(b"".join(encoded), np.uint8), offsets))

    def __len__(self) -> int:
        return self.fixed + len(self.objects)

    def get(self, ids: Sequence[int]) -> list[Any]:
        """The values with these ids."""
        fixed = self.fixed
        if not fixed:
            return [self.objects[i] for i in ids]
        if not self.objects:
            return self._read(ids)
        read = iter(self._read([i for i in ids if i < fixed]))
        return [next(read) if i < fixed else self.objects[i - fixed] for i in ids]

    def _read(self, ids: Sequence[int]) -> list[Any]:
        text, at = self.text.data, self.offsets.data
        return [str(text[at[i] : at[i + 1]], "utf-8", "surrogatepass") for i in ids]

    def add(self, values: Sequence[Any]) -> list[int]:
        """Store `values` for a write in place, and return their ids."""
        if len(self._free) < len(values) and len(self.objects) >= self._collect_at:
            self._collect()
        slots = []
        for value in values:
            if not self._free:
                self._free.append(len(self.objects))
                self.objects.append(None)
            slots.append(self._free.pop())
            self.objects[slots[-1]] = value
        return [self.fixed + slot for slot in slots]

    def _collect(self) -> None:
        """Free the objects that no live leaf refers to, seldom enough that a write costs O(1) on average."""
        if self.users is None:
            return
        ids = torch.cat([leaf._ids().flatten() for leaf in list(self.users.values())])
        used = set((ids[ids >= self.fixed] - self.fixed).tolist())
        self._free = [slot for slot in range(len(self.objects)) if slot not in used]
        for slot in self._free:
            self.objects[slot] = None
        self._collect_at = 2 * len(used) + len(ids) // 16 + 16
