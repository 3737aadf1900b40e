"""Cutting a tree along a batch dim into views."""

from collections.abc import Sequence
from typing import Self

from torch import Tensor

from tdfunc.core.batch import as_sizes
from tdfunc.core.index import probe
from tdfunc.core.node import Node
from tdfunc.errors import MismatchError
from tdfunc.leaves.base import removed
from tdfunc.typing import Dim


class Splitting(Node):
    """Each method is the tensor's of that name, applied to a batch dim of every leaf."""

    def split(self, split_size: int | Sequence[int], dim: Dim = 0) -> tuple[Self, ...]:
        """Cut the batch along `dim` into views of one size (the last may be smaller), or of the listed sizes."""
        at = self._dim(dim)
        total, sizes = self._batch[at], as_sizes([split_size])
        if not isinstance(split_size, (list, tuple)) and (sizes[0] > 0 or not total):
            step = max(sizes[0], 1)
            whole = [step for _ in range((total - 1) // step)]  # compiled, this fixes the count but not the sizes
            sizes = (*whole, total - step * len(whole))
        if sum(sizes) != total or (sizes and min(sizes) < 0):
            raise MismatchError(f"split: the sizes {list(sizes)} do not add up to {total}, the size of dim {at}.")
        before, after = self._batch[:at], self._batch[at + 1 :]
        news = [(*before, size, *after) for size in sizes]
        return tuple(self._split(lambda x: x.split_with_sizes(sizes, at), self._batch, news))

    def chunk(self, chunks: int, dim: Dim = 0) -> tuple[Self, ...]:
        """Cut the batch along `dim` into at most `chunks` views, as `torch.chunk` does."""
        total = self._batch[self._dim(dim)]
        if chunks < 1:
            raise ValueError(f"chunk needs at least one chunk, not {chunks}.")
        return self.split((total + chunks - 1) // chunks if total else [0] * chunks, dim)

    def unbind(self, dim: Dim = 0) -> tuple[Self, ...]:
        """The rows along `dim`, as views. `tdfunc.stack` is the inverse."""
        at, old = self._dim(dim), self._batch
        return tuple(self._split(lambda x: x.unbind(at), old, [old[:at] + old[at + 1 :]] * old[at], removed(at)))

    def tensor_split(self, indices_or_sections: int | Sequence[int] | Tensor, dim: Dim = 0) -> tuple[Self, ...]:
        """Cut the batch along `dim` into this many views of nearly equal size, or at these positions."""
        at = self._dim(dim)
        cuts = indices_or_sections.tolist() if isinstance(indices_or_sections, Tensor) else indices_or_sections
        news = [tuple(piece.shape) for piece in probe(self._batch).tensor_split(cuts, at)]
        return tuple(self._split(lambda x: x.tensor_split(cuts, at), self._batch, news))
