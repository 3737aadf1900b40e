"""tensordict's two special kinds of constant."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from tdfunc.leaves.base import LeafFn, Rename, SplitFn
from tdfunc.leaves.constant import Constant
from tdfunc.typing import BatchSize, Shape


class MetaData(Constant):
    """A constant that describes a whole dataset. Unlike a plain string, it stays a constant when rows are collated.

    >>> rows = [tdfunc.freeze({"unit": tdfunc.MetaData("m"), "label": "cat"})] * 2
    >>> batch = torch.utils.data.default_collate(rows)
    >>> batch["unit"], batch["label"].tolist()
    ('m', ['cat', 'cat'])

    Args:
        data: The value.
        batch_size: As for `NonTensorData`.
        device: Accepted for tensordict's sake.
    """

    _describes_all_rows = True

    def __class_getitem__(cls, kind: object) -> type[Self]:
        """`MetaData[str]` is for annotations."""
        return cls


class UnbatchedTensor(Constant):
    """A tensor with no batch dims, which all rows share, such as a lookup table.

    >>> t = tdfunc.freeze({"x": torch.ones(3), "table": tdfunc.UnbatchedTensor(torch.arange(2.0))}, [3])
    >>> (t[0] + 1).double()["table"]
    tensor([1., 2.], dtype=torch.float64)

    Conversions, arithmetic and `tdfunc.map` apply to it. Everything else treats it as a constant.

    Args:
        data: The tensor, which `tree[key]` gives back.
        batch_size: As for `NonTensorData`.
    """

    def __init__(self, data: "Tensor | UnbatchedTensor", batch_size: BatchSize | None = None) -> None:
        super().__init__(data, batch_size)
        if not isinstance(self._value, Tensor):
            raise TypeError(f"UnbatchedTensor takes a tensor, not a {type(self._value).__name__}. Use NonTensorData.")

    def _move(self, fn: LeafFn, old: Shape, new: Shape, rename: Rename = None) -> Self:
        return self

    def _split(self, fn: SplitFn, old: Shape, news: Sequence[Shape], rename: Rename = None) -> Sequence[Any]:
        return [self] * len(news)

    def _map(self, fn: LeafFn) -> Self:
        return type(self)(fn(self._value))

    def __repr__(self) -> str:
        return f"UnbatchedTensor({str(self._value.dtype).removeprefix('torch.')}{list(self._value.shape)})"
