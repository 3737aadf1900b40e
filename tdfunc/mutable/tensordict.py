"""The mutable tree with free keys, and its write-through row view."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch.nn import Module

from tdfunc.core.construct import construct
from tdfunc.core.contents import fields_of
from tdfunc.core.crossing import Copier, crossed, shared
from tdfunc.core.index import index_node, indexed_batch, normalize
from tdfunc.core.node import Node, as_sequence, sequence_kind
from tdfunc.core.traverse import from_paths
from tdfunc.keys import NestedKey
from tdfunc.leaves.entry import unwrap
from tdfunc.modules import swapping
from tdfunc.mutable.assignment import Source
from tdfunc.mutable.facade import Mutable
from tdfunc.mutable.locks import WITH_VIEWS
from tdfunc.tree.base import TensorDictBase
from tdfunc.typing import BatchSizeOrAuto, Device, DimNames, Index, Names, Shape


class TensorDict(Mutable, TensorDictBase):
    """A mutable tree of tensors that share batch dims, with tensordict's API. `freeze()` gives an immutable snapshot.

    >>> td = tdfunc.TensorDict(obs=torch.zeros(3, 2), batch_size=3)
    >>> td["next", "reward"] = torch.ones(3)
    >>> td[0] = td[1] + 1
    >>> td["next"]["reward"]
    tensor([2., 1., 1.])

    Args:
        source: A mapping, tree, dataclass or named tuple, whose values are converted as in `tdfunc.freeze`. A
            `TensorDict` among them is held by reference.
        batch_size: An int, a sequence of ints, or `"auto"`. By default there are no batch dims.
        device: Where to move the tensors, now and when more are set.
        names: A name or `None` for each batch dim.
        non_blocking: Has no effect. Copies always block.
        lock: Lock the new tree.
        copy: By default the tensors of frozen trees are copied, and all others are shared. `True` copies all, and
            `False` none.
        entries: More entries.
    """

    def __init__(
        self,
        source: "Source | None" = None,
        batch_size: BatchSizeOrAuto | None = None,
        device: Device | None = None,
        names: DimNames | None = None,
        non_blocking: bool | None = None,
        lock: bool = False,
        *,
        copy: bool | None = None,
        **entries: Any,
    ) -> None:
        if copy is not None:
            if not isinstance(copy, bool):
                raise TypeError('copy is True or False. For an entry of that name, pass a dict: {"copy": value}.')
            source, entries = shared(source, TensorDict), shared(entries, TensorDict)
        if entries:
            batch_size = source._batch if batch_size is None and isinstance(source, Node) else batch_size
            source = entries if source is None else {**dict(fields_of(crossed(source, self)).items()), **entries}
        construct(self, source, batch_size, names, device)
        if copy:
            self._data = self._map(Copier())._data
        if lock:
            self.lock_()

    @classmethod
    def _thawed_type(cls) -> type[Node]:
        return TensorDict

    def _plain(self) -> type[Node]:
        return TensorDict

    def _like(self, data: Any, batch: Shape, names: Names | None) -> Self:
        """`Node._like` is written out, since a call to it would slow every operation."""
        node = object.__new__(type(self))
        node._data, node._batch, node._names = data, batch, names
        node._device = self._device
        return self._locked_if_view(node) if self._locked == WITH_VIEWS else node

    @staticmethod
    def from_module(
        module: Module,
        as_module: bool = False,
        lock: bool = False,
        use_state_dict: bool = False,
        filter_empty: bool = True,
    ) -> "TensorDict":
        """A module's own parameters and buffers. A tied weight is under each of its keys.

        >>> net = torch.nn.Linear(2, 3)
        >>> tdfunc.TensorDict.from_module(net)["weight"] is net.weight
        True

        Args:
            module: Any module.
            as_module: Give an `nn.TensorDictParams`, which another module can hold.
            lock: Lock the keys.
            use_state_dict: Take the values of `module.state_dict()`, so that its hooks run. They are detached.
            filter_empty: Leave out the submodules that have no tensors.

        Returns:
            A tree with a child for each submodule, and no batch dims.
        """
        tree = from_paths(TensorDict, swapping.tensors_of(module, use_state_dict))
        for name, _ in [] if filter_empty else module.named_modules(remove_duplicate=False):
            if name:
                tree.setdefault(tuple(name.split(".")), {})
        return _finished(tree, as_module, lock)

    @staticmethod
    def from_modules(
        *modules: Module,
        as_module: bool = False,
        lock: bool = True,
        use_state_dict: bool = False,
        lazy_stack: bool = False,
        expand_identical: bool = False,
    ) -> "TensorDict":
        """Stacked copies of the tensors of several modules. Parameters are new ones, tied and frozen as before.

        >>> tdfunc.from_modules(torch.nn.Linear(2, 3), torch.nn.Linear(2, 3))["weight"].shape
        torch.Size([2, 3, 2])

        Args:
            modules: Modules with the same keys and shapes.
            as_module: Give an `nn.TensorDictParams`, which another module can hold.
            lock: Lock the keys.
            use_state_dict: Stack the values of each `state_dict()`, so that its hooks run. They are detached.
            lazy_stack: Is refused, since a stack does not follow the tensors that it was made from.
            expand_identical: Expand a tensor that all the modules share, rather than copy it.

        Returns:
            A tree with a row for each module.
        """
        if lazy_stack:
            raise NotImplementedError(
                "a stack does not follow the modules' own parameters. To train those, call "
                "torch.stack([from_module(m) for m in modules]) in every step."
            )
        stacked = swapping.stacked_tensors(modules, use_state_dict, expand_identical)
        return _finished(from_paths(TensorDict, stacked, (len(modules),)), as_module, lock)

    def to_module(
        self,
        module: Module,
        *,
        inplace: bool | None = False,
        return_swap: bool = True,
        swap_dest: "TensorDict | None" = None,
        use_state_dict: bool = False,
        non_blocking: bool = False,
        preserve_module_state: bool = True,
    ) -> "TensorDict":
        """Put these tensors into a module, and return those it had. In a `with` statement, only for that block.

        >>> net = torch.nn.Linear(1, 1)
        >>> with tdfunc.TensorDict(weight=[[2.0]], bias=[1.0]).to_module(net):
        ...     net(torch.ones(1)).item()
        3.0

        This changes the module, so threads cannot share it meanwhile; `nn.call` does not.

        Args:
            module: It shares the tensors' memory. Its parameters stay parameters, tied and frozen as they were.
            inplace: Copy the values into the module's own tensors instead.
            return_swap: With `False`, return `None`.
            swap_dest: A tree to update with the old tensors, and to return.
            use_state_dict: Go through `module.load_state_dict`, so that its hooks run.
            non_blocking: Has no effect. Copies always block.
            preserve_module_state: With `False`, a plain tensor that replaces a parameter becomes a plain attribute.

        Returns:
            The tensors that the module had under these keys.
        """
        tensors, undo = swapping.swap(self, module, bool(inplace), use_state_dict, preserve_module_state)
        old = from_paths(TensorDict, tensors)
        old = old if swap_dest is None else swap_dest.update(old)
        old._on_exit = lambda tree, failed: undo()
        return old if return_swap else None  # type: ignore[return-value]

    def get_sub_tensordict(self, index: Index) -> "TensorDict":
        """A live view of the rows at `index`. Its `set`, `update` and in-place methods write into this tree.

        That holds for tensor indices too, for which `td[index]` is a copy. Tensors read from it are still copies then.

        Args:
            index: Any index into the batch dims.

        Returns:
            The view.
        """
        return SubTensorDict(self, index)


def _finished(tree: TensorDict, as_module: bool, lock: bool) -> TensorDict:
    if as_module:
        from tdfunc.mutable.params import TensorDictParams  # a subclass of TensorDict, so it imports this file

        tree = TensorDictParams(tree, no_convert=True)
    return tree.lock_() if lock else tree


class SubTensorDict(TensorDict):
    """Some rows of another tree, read anew at each use. Every pure method gives a plain `TensorDict`."""

    _writes_through = True

    def __init__(self, parent: Any = None, index: Any = None, **fields: Any) -> None:
        if fields:  # `dataclasses.replace` is calling, and its result is a view of nothing else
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
        node, kind = TensorDict._make(data, batch, names, self._device), sequence_kind(self._parent)
        return node if kind is None else as_sequence(node, kind)

    def _recast(self, plain: type[Node]) -> Node:
        return self._copy()._recast(plain)

    def _container(self, values: Mapping[str, Any]) -> Any:
        return self._parent._container(values)

    def _unwrapped(self) -> Any:
        if sequence_kind(self._parent) is None:
            return self
        return self._container({key: unwrap(entry) for key, entry in self._data.items()})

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
        is_leaf: Any = None,
        update_batch_size: bool = False,
        **entries: Any,
    ) -> Self:
        """`set` for every entry, all or none."""
        if update_batch_size:
            raise TypeError("a view of some rows cannot change its batch size. Update the whole tree.")
        return self._write((), self._as_tree(input_dict_or_td, entries, keys_to_update, in_place=True), allocate=True)
