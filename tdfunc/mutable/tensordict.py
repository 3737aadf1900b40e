"""The mutable tree with free keys, and its write-through row view."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from torch import Tensor

from tdfunc.core.construct import construct, fields_of
from tdfunc.core.index import index_node, indexed_batch, normalize
from tdfunc.core.node import Node
from tdfunc.core.traverse import from_paths
from tdfunc.keys import NestedKey, Path
from tdfunc.modules.members import stack_tensors
from tdfunc.modules.state import module_tensors
from tdfunc.mutable import swapping
from tdfunc.mutable.base import Mutable
from tdfunc.mutable.writable import WITH_VIEWS
from tdfunc.transforms import batching
from tdfunc.tree.base import TensorDictBase, Tree
from tdfunc.typing import Names, Shape


class TensorDict(Mutable, TensorDictBase):
    """A mutable tree of tensors that share batch dims, with tensordict's API. `freeze()` gives an immutable snapshot.

    >>> td = tdfunc.TensorDict(obs=torch.zeros(3, 2), batch_size=3)
    >>> td["next", "reward"] = torch.ones(3)
    >>> td[0] = td[1] + 1
    >>> td["next"]["reward"]
    tensor([2., 1., 1.])

    Args:
        source: The entries, as for `tdfunc.freeze`. A `TensorDict` among them is held by reference.
        batch_size: An int, a sequence of ints, or `"auto"`. By default there are no batch dims.
        device: Where to move the tensors, now and when more are set.
        names: A name or `None` for each batch dim.
        non_blocking: Accepted for tensordict's sake. Copies always block.
        lock: Lock the new tree.
        entries: More entries.
    """

    def __init__(
        self,
        source: Any = None,
        batch_size: Any = None,
        device: Any = None,
        names: Sequence[str | None] | None = None,
        non_blocking: bool | None = None,
        lock: bool = False,
        **entries: Any,
    ) -> None:
        if entries:
            batch_size = source._batch if batch_size is None and isinstance(source, Node) else batch_size
            source = entries if source is None else {**dict(fields_of(source).items()), **entries}
        construct(self, source, batch_size, names, device)
        if lock:
            self.lock_()

    def _plain(self) -> type[Node]:
        return TensorDict

    def _like(self, data: Any, batch: Shape, names: Names | None) -> Self:
        """`Node._like` is written out, since a call to it would slow every operation."""
        node = object.__new__(type(self))
        node._data, node._batch, node._names = data, batch, names
        node._device = self._device
        return self._locked_if_view(node) if self._locked == WITH_VIEWS else node

    @classmethod
    def from_dict(
        cls,
        input_dict: Mapping[Any, Any],
        *,
        auto_batch_size: bool | None = None,
        batch_size: Any = None,
        device: Any = None,
        batch_dims: int | None = None,
        names: Sequence[str | None] | None = None,
    ) -> Self:
        """A tree from nested dicts. With `auto_batch_size` or `batch_dims`, it gets `auto_batch_size_(batch_dims)`."""
        if batch_size is not None or not (auto_batch_size or batch_dims is not None):
            return cls(input_dict, batch_size, device, names)
        batch = TensorDict(input_dict, "auto").batch_size[:batch_dims]
        tree = cls(input_dict, batch, device).copy().auto_batch_size_(batch_dims)
        tree.names = names
        return tree

    @staticmethod
    def stack(input: Iterable[Any], dim: int = 0) -> Any:
        """The same as `tdfunc.stack`."""
        return batching.stack(input, dim)

    @staticmethod
    def lazy_stack(input: Iterable[Any], dim: int = 0) -> Any:
        """The same as `tdfunc.lazy_stack`."""
        return batching.lazy_stack(input, dim)

    @staticmethod
    def cat(input: Iterable[Any], dim: int = 0) -> Any:
        """The same as `tdfunc.cat`."""
        return batching.cat(input, dim)

    @staticmethod
    def from_module(module: Any, as_module: bool = False, lock: bool = False) -> "TensorDict":
        """A module's own parameters and buffers. A tied weight is under each of its keys.

        >>> net = torch.nn.Linear(2, 3)
        >>> tdfunc.TensorDict.from_module(net)["weight"] is net.weight
        True

        Args:
            module: Any module.
            as_module: Give an `nn.TensorDictParams`, which another module can hold.
            lock: Lock the keys.
        """
        return _of_tensors(module_tensors(module), (), as_module, lock)

    @staticmethod
    def from_modules(*modules: Any, as_module: bool = False, lock: bool = True) -> "TensorDict":
        """Stacked copies of the tensors of several modules. Parameters are new ones, tied and frozen as before.

        >>> tdfunc.from_modules(torch.nn.Linear(2, 3), torch.nn.Linear(2, 3))["weight"].shape
        torch.Size([2, 3, 2])

        Args:
            modules: Modules with the same keys and shapes.
            as_module: Give an `nn.TensorDictParams`, which another module can hold.
            lock: Lock the keys.
        """
        return _of_tensors(stack_tensors(modules), (len(modules),), as_module, lock)

    def to_module(self, module: Any, *, inplace: bool = False) -> "TensorDict":
        """Put these tensors into a module, and return those it had. In a `with` statement, only for that block.

        >>> net = torch.nn.Linear(1, 1)
        >>> with tdfunc.TensorDict(weight=[[2.0]], bias=[1.0]).to_module(net):
        ...     net(torch.ones(1)).item()
        3.0

        This changes the module, so threads cannot share it meanwhile; `nn.call` does not.

        Args:
            module: It shares the tensors' memory. Its parameters stay parameters, tied and frozen as they were.
            inplace: Copy the values into the module's own tensors instead.
        """
        return swapping.to_module(self, module, inplace)

    def get_sub_tensordict(self, index: Any) -> "TensorDict":
        """A live view of the rows at `index`. Its `set`, `update` and in-place methods write into this tree.

        That holds for tensor indices too, for which `td[index]` is a copy. Tensors read from it are still copies then.
        """
        return SubTensorDict(self, index)


def _of_tensors(tensors: dict[Path, Tensor], batch: Shape, as_module: bool, lock: bool) -> TensorDict:
    tree = from_paths(TensorDict, tensors, batch)
    if as_module:
        from tdfunc.mutable.params import TensorDictParams  # a subclass of TensorDict, so it imports this file

        tree = TensorDictParams(tree, no_convert=True)
    return tree.lock_() if lock else tree


class SubTensorDict(TensorDict):
    """Some rows of another tree, read anew at each use. Every pure method gives a plain `TensorDict`."""

    def __init__(self, parent: Any = None, index: Any = None, **fields: Any) -> None:
        if fields:  # `dataclasses.replace`, whose result stands alone
            parent, index = TensorDict(**fields), ()
        self._parent, self._index = parent, normalize(index, parent._batch)
        self._batch, self._device = indexed_batch(self._index, parent._batch), parent._device
        self._names = index_node(parent.empty(), self._index)._names

    @property
    def _data(self) -> dict[str, Any]:
        entries = self._parent._data
        children = {key: SubTensorDict(v, self._index) for key, v in entries.items() if isinstance(v, TensorDict)}
        rows = index_node(self._parent.exclude(*children), self._index)._data | children
        return {key: rows[key] for key in entries if key in rows}

    @classmethod
    def _make(cls, *args: Any, **kwargs: Any) -> Any:
        return TensorDict._make(*args, **kwargs)

    def _like(self, data: Any, batch: Shape, names: Names | None) -> Any:
        return TensorDict._make(data, batch, names, self._device)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.copy().__reduce__()

    def _check_unlocked(self) -> None:
        raise RuntimeError("a view of some rows cannot remove or rename keys. Do that on the whole tree.")

    def _write(self, index: Any, value: Any, allocate: bool) -> Self:
        if not (isinstance(index, tuple) and not index):
            value = self.clone()._write(index, value, allocate)
        self._parent._write(self._index, value, allocate)
        return self

    def _in_place(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Self:
        return self._through_copy(name, args, kwargs)

    def set(self, key: NestedKey, item: Any, inplace: bool = False, *, non_blocking: bool = False) -> Self:
        """Write `item` into these rows of the parent. If the key is new, its other rows are zeros."""
        return self.update({key: item})

    def update(
        self,
        input_dict_or_td: Any = None,
        clone: bool = False,
        inplace: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Any = None,
        **entries: Any,
    ) -> Self:
        """`set` for every entry, all or none."""
        return self._write((), self._as_tree(input_dict_or_td, entries, keys_to_update), allocate=True)


def is_tensor_collection(value: Any) -> bool:
    """Whether `value` is a tree of any kind, or the class of one."""
    return issubclass(value if isinstance(value, type) else type(value), Tree)


def from_module(module: Any, as_module: bool = False, lock: bool = True) -> TensorDict:
    """`TensorDict.from_module`, but locked by default, as in tensordict."""
    return TensorDict.from_module(module, as_module, lock)
