"""What every group of mutable methods stands on: the lock, `with` blocks, and the two ways to change a tree."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias

from torch import Tensor

from tdfunc.core.edit import Edit
from tdfunc.core.node import Node
from tdfunc.core.traverse import walk
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant, UnbatchedTensor
from tdfunc.leaves.entry import unwrap
from tdfunc.mutable.writes import is_seen_outside, write_rows
from tdfunc.tracing.context import is_recording
from tdfunc.tree.base import Tree
from tdfunc.typing import Index

#: The value of `_locked` in a tree with leaves in files or in shared memory. Its views are locked too.
WITH_VIEWS = 2


#: Ends a `with` block. It takes the tree, and whether the block raised.
OnExit: TypeAlias = Callable[[Any, bool], object]


def _lock(tree: Node, locked: bool = True) -> None:
    entries = [tree] + [entry for _, entry in walk(tree, branches=True)]
    outside = locked and not is_recording() and any(map(is_seen_outside, entries))
    for node in entries:
        if isinstance(node, Writable):
            node._locked = WITH_VIEWS if outside else locked


def _lock_again(tree: Node, failed: bool) -> None:
    _lock(tree)


def _unlock_again(tree: Node, failed: bool) -> None:
    _lock(tree, False)


class Writable(Tree):
    """The one base of the mixins that make up `Mutable`. Keys change through `_edit`, and tensors through `_write`."""

    _frozen = False
    _locked: int = False
    #: Whether changes to this tree's keys reach another tree, so that they matter even if nobody holds this one.
    _writes_through = False
    #: Set by the call that returned this tree, in case a `with` block is opened on it. Open blocks move it to `_exits`.
    _on_exit: OnExit | None = None
    _exits: tuple[OnExit, ...] = ()
    _transient: ClassVar[tuple[str, ...]] = ("_locked", "_on_exit", "_exits")

    @classmethod
    def _thawed_type(cls) -> type[Node]:
        """`TensorDict`, for the mixins that it is made of and that so cannot import it."""
        raise NotImplementedError

    def _write(self, index: Index, value: object, allocate: bool) -> Self:
        """Every write into rows passes through here."""
        if self._frozen:
            raise self._frozen_error()
        write_rows(self, index, value, allocate)
        return self

    def _check_unlocked(self) -> None:
        if self._frozen:
            raise self._frozen_error()
        if self._locked == WITH_VIEWS:
            raise RuntimeError(
                "cannot change the keys of a locked tree or view whose leaves lie in files or in shared memory, since "
                "the change would not reach them. Write in place with set_ or td[index] = value, or change a copy()."
            )
        if self._locked:
            raise RuntimeError("cannot change the keys of a locked tree. Write in place with set_, or call unlock_().")

    def _locked_if_view(self, result: Self) -> Self:
        """Lock a tree made from this one if it has new views of its leaves. A copy of the nesting has the same ones."""
        for key, entry in result._data.items():
            if entry is not self._data.get(key) and (getattr(entry, "_locked", False) or is_seen_outside(entry)):
                _lock(result)
                break
        return result

    def _edit(self) -> Edit[Self]:
        return Edit(self, in_place=not self._frozen)

    def _expose(self, entry: Any) -> Any:
        if self._on_read is not None:
            self._on_read(entry)
        if type(entry) is Tensor:
            return entry
        if isinstance(entry, Column):
            return entry._wrapped()
        if isinstance(entry, Constant) and not isinstance(entry, UnbatchedTensor):
            return type(entry)(entry, self._batch)
        return unwrap(entry)

    def _become(self, other: Node) -> Self:
        """Take on the contents of `other`. Children stay the same objects, since others may hold them."""
        changes: list[tuple[Node, Node, dict[str, Any]]] = []

        def plan(old: Node, new: Node) -> Node:
            old._check_unlocked()
            data = new._data.copy()
            for key, child in data.items():
                held = old._data.get(key)
                if isinstance(child, Node) and held is not child and type(held) is type(child) and not child._frozen:
                    data[key] = plan(held, child)
            changes.append((old, new, data))
            return old

        plan(self, other)
        for old, new, data in changes:
            old._data, old._batch, old._names = data, new._batch, new._names
        return self

    def _replace_rows(self, other: Node) -> Self:
        """`_become` for a tree with other rows. The children are replaced, since other trees may share them."""
        self._check_unlocked()
        data = other._copy()._data
        self._data, self._batch, self._names = data, other._batch, other._names
        return self

    @property
    def is_locked(self) -> bool:
        """Whether keys can no longer be added, removed or rebound. Writes into tensors still work."""
        return bool(self._locked or self._frozen)

    @is_locked.setter
    def is_locked(self, locked: bool) -> None:
        self._set_locked(locked)

    def lock_(self) -> Self:
        """Lock this tree and its children. As `with td.lock_():`, only for that block.

        Returns:
            This tree.
        """
        return self._set_locked(True)

    def unlock_(self) -> Self:
        """Unlock this tree and its children. As `with td.unlock_():`, only for that block.

        Returns:
            This tree.
        """
        return self._set_locked(False)

    def _set_locked(self, locked: bool) -> Self:
        self._on_exit = _lock_again if self._locked else _unlock_again
        _lock(self, locked)
        return self

    def __enter__(self) -> Self:
        if self._on_exit is None:
            raise TypeError(
                "a `with` block opens on the result of lock_(), unlock_() or to_module(). Outside compiled code, it "
                "also opens on that of to(), flatten_keys(), or a shape operation that can be undone."
            )
        self._exits = (*self._exits, self._on_exit)
        self._on_exit = None
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        undo, self._exits = self._exits[-1], self._exits[:-1]
        undo(self, kind is not None)
