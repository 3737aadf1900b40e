"""The joins, which tensordict also has as static methods."""

from collections.abc import Iterable
from typing import TypeVar

from tdfunc.mutable.writable import Writable
from tdfunc.transforms import batching
from tdfunc.tree.base import Tree

T = TypeVar("T", bound=Tree)


class Joining(Writable):
    """Each calls the function of its name."""

    @staticmethod
    def stack(input: Iterable[T], dim: int = 0, *, out: T | None = None) -> T:
        """Join trees with equal keys and shapes along a new batch dim.

        Args:
            input: The trees.
            dim: The dim to join them along.
            out: A tree of the result's batch size, to write the result into.

        Returns:
            The joined tree, or `out`.
        """
        return batching.stack(input, dim, out=out)

    @staticmethod
    def lazy_stack(input: Iterable[T], dim: int = 0, *, out: T | None = None) -> T:
        """Join trees along a new batch dim. Entries that differ become ragged rows, and the others are stacked.

        Args:
            input: The trees.
            dim: The dim to join them along.
            out: A tree of the result's batch size, to write the result into.

        Returns:
            The joined tree, or `out`.
        """
        return batching.lazy_stack(input, dim, out=out)

    maybe_dense_stack = lazy_stack

    @staticmethod
    def cat(input: Iterable[T], dim: int = 0, *, out: T | None = None) -> T:
        """Join trees along a batch dim that they have.

        Args:
            input: The trees.
            dim: The dim to join them along.
            out: A tree of the result's batch size, to write the result into.

        Returns:
            The joined tree, or `out`.
        """
        return batching.cat(input, dim, out=out)
