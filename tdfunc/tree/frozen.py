"""The immutable tree."""

from collections.abc import Sequence
from typing import Any, NoReturn

from tdfunc.core.construct import construct
from tdfunc.core.node import Node
from tdfunc.tree.base import TensorDictBase


class FrozenTensorDict(TensorDictBase):
    """An immutable tree of tensors that share batch dims. `tdfunc.freeze` makes one.

    No method changes it or writes into a leaf. Edits return a new tree that shares what they did not touch.
    """

    def _plain(self) -> type[Node]:
        return FrozenTensorDict

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise self._frozen_error()

    def __delitem__(self, key: Any) -> NoReturn:
        raise self._frozen_error()


def freeze(
    source: Any,
    batch_size: Any = None,
    *,
    names: Sequence[str | None] | None = None,
    device: Any = None,
    copy: bool = False,
) -> FrozenTensorDict:
    """Make an immutable tree.

    >>> tdfunc.freeze({"obs": {"pixels": torch.zeros(4, 8, 8)}, "reward": [0.0, 1.0, 0.0, 2.0], "env": "maze"}, [4])
    FrozenTensorDict(batch_size=[4], fields={
        obs: {
            pixels: float32[4, 8, 8],
        },
        reward: float32[4],
        env: 'maze',
    })

    Args:
        source: A mapping (tuple keys nest), a tree, a dataclass or a named tuple. Numbers, lists of numbers and NumPy
            arrays become tensors. A list of other values that is as long as the batch becomes a column, and anything
            else a constant.
        batch_size: The dims that lead every leaf. `"auto"` takes the longest that do. By default a tree keeps its
            own, and anything else has none.
        names: A name or `None` for each batch dim.
        device: Where to move the tensors, now and when more are set.
        copy: Clone the tensors, so that nobody else can write into them.
    """
    tree = source
    if type(source) is not FrozenTensorDict or batch_size is not None or names is not None or device is not None:
        tree = object.__new__(FrozenTensorDict)
        construct(tree, source, batch_size, names, device)
    return tree.clone() if copy else tree
