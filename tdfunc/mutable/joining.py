"""Joins that can write their result into `out`."""

from collections.abc import Iterable
from typing import Self, TypeVar

from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.mutable.writable import Writable
from tdfunc.transforms import batching
from tdfunc.tree.base import Tree

T = TypeVar("T", bound=Tree)


class Joining(Writable):
    """`where`, and the joins that tensordict also has as static methods."""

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

    def where(
        self,
        condition: Tensor | Node | bool,
        other: object,
        *,
        pad: complex | None = None,
        out: Self | None = None,
        update_batch_size: bool = False,
    ) -> Self:
        """Choose each row from this tree or from another.

        Args:
            condition: A mask that lines up with the leading batch dims, or a tree with a mask for each leaf.
            other: A tree, a mapping, a tensor or a number.
            pad: The value of a leaf that only one of the two trees has, on the other side.
            out: A tree to update with the result. A locked one is written in place.
            update_batch_size: Let `out` take the result's batch size.

        Returns:
            The rows of this tree where `condition` holds and those of `other` elsewhere, in a new tree or in `out`.
        """
        result = super().where(condition, other, pad=pad)
        if out is None:
            return result
        if out.is_locked:
            return out._write((), result, allocate=False)
        return out.update(result, update_batch_size=update_batch_size)
