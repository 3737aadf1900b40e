"""Type aliases for what tdfunc's functions take, for use in your own annotations."""

import os
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Literal, SupportsIndex, TypeAlias

import numpy as np
import torch

__all__ = ["BatchSize", "BatchSizeOrAuto", "Device", "Dim", "DimNames", "FilePath", "Index"]

#: One size, or a size for each batch dim.
BatchSize: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | np.ndarray[Any, Any]
#: What a constructor takes: `"auto"` is the longest batch size that fits the leaves.
BatchSizeOrAuto: TypeAlias = BatchSize | Literal["auto"]
Device: TypeAlias = torch.device | str | int
#: A batch dim: its position, counted from either end, or its name.
Dim: TypeAlias = int | str
#: A name or `None` for each batch dim.
DimNames: TypeAlias = Sequence[str | None]
FilePath: TypeAlias = str | os.PathLike[str]

_IndexItem: TypeAlias = (
    SupportsIndex | slice | EllipsisType | torch.Tensor | np.ndarray[Any, Any] | list[Any] | range | None
)
#: Whatever torch takes as an index.
Index: TypeAlias = _IndexItem | tuple[_IndexItem | tuple[int, ...], ...]

# The forms in which a node keeps its batch size and its dim names.
Shape: TypeAlias = tuple[int, ...]
Names: TypeAlias = tuple[str | None, ...]
