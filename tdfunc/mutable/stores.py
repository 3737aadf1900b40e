"""Opening a store, and making an empty one."""

from collections.abc import Sequence
from typing import Any

from tdfunc.core.batch import as_batch
from tdfunc.core.node import Node
from tdfunc.core.rows import expand_to
from tdfunc.mutable.builder import Builder, classes_in
from tdfunc.mutable.tensorclass import is_tensorclass
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.storage import formats
from tdfunc.storage.mapping.tensor import is_writing
from tdfunc.tree.frozen import FrozenTensorDict, freeze
from tdfunc.typing import FilePath


def load(path: FilePath, mode: str = "r", cls: Any = None, *, allow_pickle: bool = False) -> Any:
    """Map a store, without reading its data.

    >>> tdfunc.save(tdfunc.freeze({"x": torch.zeros(3)}, [3]), "zeros")
    >>> tdfunc.load("zeros", mode="r+")[1] = {"x": 5.0}
    >>> tdfunc.load("zeros")["x"].tolist()
    [0.0, 5.0, 0.0]

    Args:
        path: A store, one of tensordict's directories or `.tdz` archives, or a `.safetensors` file.
        mode: `"r"` gives a frozen tree, and never changes the files. `"r+"` gives a locked `TensorDict`, or
            tensorclass, whose in-place writes reach them.
        cls: The type of the result: a tensorclass, `TensorDict` or `FrozenTensorDict`. By default a stored tensorclass
            becomes the one class that is defined with its name and fields, or else a plain tree, with a warning.
        allow_pickle: Read the pickled values in one of tensordict's stores, which can run any code.
    """
    shared = is_writing(mode)
    plain: Any = TensorDict if shared else FrozenTensorDict
    if cls is not None and not (isinstance(cls, type) and issubclass(cls, Node)):
        raise TypeError(f"cls is a tensorclass, TensorDict or FrozenTensorDict, not {cls!r}.")
    if cls is not None and not is_tensorclass(cls):
        plain = FrozenTensorDict if cls._frozen else TensorDict
    tree: Any = formats.open_path(
        path, shared, Builder(plain, cls, writable=shared and not (cls and cls._frozen)), allow_pickle
    )
    return tree if tree._frozen else tree.lock_()


def allocate(path: FilePath | None, like: Any, batch_size: int | Sequence[int], *, sparse: bool = False) -> Any:
    """A zeroed store for many rows, as a locked `TensorDict` or tensorclass whose in-place writes reach the files.

    >>> buffer = tdfunc.allocate("buffer", like={"obs": torch.ones(4), "reward": 1.0}, batch_size=[1000])
    >>> buffer[7] = {"obs": torch.ones(4), "reward": 2.0}
    >>> tdfunc.load("buffer")["reward"][6:9]
    tensor([0., 2., 0.])

    Args:
        path: A folder, as for `tdfunc.save`. A store that it holds is replaced. `None` makes a temporary store.
        like: One row, as a tree or as what `tdfunc.freeze` takes. Its constants are kept. Columns and ragged rows are
            refused, since they cannot be written in place.
        batch_size: The dims to put in front of those of `like`.
        sparse: Take disk space only as rows are written. If the disk is full then, the process dies of `SIGBUS`.
    """
    row = like if isinstance(like, Node) else freeze(like)
    rows = expand_to(row, row._batch, as_batch(batch_size) + row._batch)
    build = Builder(TensorDict, known=classes_in(row), writable=True)
    tree: Any = formats.create(rows, path, build, blank=True, sparse=sparse)
    return tree.lock_()
