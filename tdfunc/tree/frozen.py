"""The immutable tree."""

from typing import Any, NoReturn

from tdfunc.core.construct import construct
from tdfunc.core.crossing import Copier, shared
from tdfunc.core.node import Node
from tdfunc.tree.base import TensorDictBase
from tdfunc.typing import BatchSizeOrAuto, Device, DimNames


class FrozenTensorDict(TensorDictBase):
    """An immutable tree of tensors that share batch dims. `tdfunc.freeze` makes one.

    No method changes it or writes into a leaf. Edits return a new tree that shares what they did not touch.

    Args:
        source: The entries, as for `tdfunc.freeze`.
        batch_size: The dims that lead every leaf, or `"auto"`.
        device: Where to move the tensors, now and when more are set.
        names: A name or `None` for each batch dim.
    """

    def _plain(self) -> type[Node]:
        return FrozenTensorDict

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise self._frozen_error()

    def __delitem__(self, key: object) -> NoReturn:
        raise self._frozen_error()


def freeze(
    source: object,
    batch_size: BatchSizeOrAuto | None = None,
    *,
    names: DimNames | None = None,
    device: Device | None = None,
    copy: bool | None = None,
) -> FrozenTensorDict:
    """Make an immutable tree.

    >>> tdfunc.freeze({"obs": {"pixels": torch.zeros(4, 8, 8)}, "reward": [0.0, 1.0, 0.0, 2.0], "env": "maze"}, [4])
    FrozenTensorDict(batch_size=[4], fields={
        obs: {
            pixels: float32[4, 8, 8],
        },
        reward: float32[4] = [0., 1., 0., 2.],
        env: 'maze',
    })

    Args:
        source: A mapping (tuple keys nest), a tree, a dataclass, a named tuple, or a table of pandas, Arrow, Hugging
            Face datasets or h5py, which brings its batch size. Numbers, lists of numbers and NumPy arrays become
            tensors, and a tuple of tensors or of dicts of them becomes a sequence. A list of other values that is as
            long as the batch becomes a column, and anything else a constant.
        batch_size: The dims that lead every leaf. `"auto"` takes the longest that do. By default a tree keeps its
            own, and anything else has none.
        names: A name or `None` for each batch dim.
        device: Where to move the tensors, now and when more are set.
        copy: By default the tensors of mutable trees are copied, and bare tensors are shared, as `torch.as_tensor`
            shares them. `True` copies all, and `False` none.

    Returns:
        A `FrozenTensorDict`, which is `source` itself if that is one and nothing else is given.
    """
    tree: Any = source
    if type(source) is not FrozenTensorDict or batch_size is not None or names is not None or device is not None:
        tree = object.__new__(FrozenTensorDict)
        construct(tree, source if copy is None else shared(source, FrozenTensorDict), batch_size, names, device)
    return tree._map(Copier()) if copy else tree
