"""The joins, which tensordict also has as static methods."""

from collections.abc import Iterable
from typing import Any, TypeVar

from tdfunc.errors import MismatchError
from tdfunc.mutable.writable import Writable
from tdfunc.transforms import batching
from tdfunc.tree.base import Tree

T = TypeVar("T", bound=Tree)


def _into(out: Any, result: T) -> T:
    if out is None:
        return result
    if out.batch_size != result.batch_size:
        raise MismatchError(f"out has the batch size {list(out.shape)}, and the result {list(result.shape)}.")
    out[()] = result
    return out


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
        return _into(out, batching.stack(input, dim))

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
        return _into(out, batching.lazy_stack(input, dim))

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
        return _into(out, batching.cat(input, dim))
