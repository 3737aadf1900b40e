"""A mutable tree that is also a module, so that the module that holds it finds its tensors."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, Self

import torch
from torch import Tensor, no_grad
from torch.nn import Module, Parameter

from tdfunc._torch import BUFFERS, MODULES, PARAMETERS
from tdfunc.core.construct import admit
from tdfunc.core.crossing import Copier, crossed
from tdfunc.core.edit import find
from tdfunc.core.node import Node, SequenceNode, as_sequence, sequence_kind
from tdfunc.core.traverse import by_key, replace_leaves, walk
from tdfunc.errors import show
from tdfunc.mutable.assignment import Source
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.typing import Names, Shape


class _Tables(MutableMapping[str, Any]):
    """A module's parameters, buffers and children, seen as the one dict of a node."""

    def __init__(self, owner: "TensorDictParams") -> None:
        self.owner = owner
        self.tables = [owner.__dict__[name] for name in (PARAMETERS, BUFFERS, MODULES)]

    def copy(self) -> dict[str, Any]:
        return {key: value for table in self.tables for key, value in table.items()}

    def items(self) -> Any:
        return self.copy().items()

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __getitem__(self, key: str) -> Any:
        for table in self.tables:
            if key in table:
                return table[key]
        raise KeyError(key)

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(value, (Tensor, TensorDictParams)):
            value = self.owner._registered(value, {})
        home = self.tables[2 if isinstance(value, Node) else 0 if isinstance(value, Parameter) else 1]
        if key not in home:
            self.pop(key, None)
        home[key] = value

    def __delitem__(self, key: str) -> None:
        for table in self.tables:
            table.pop(key, None)


class TensorDictParams(TensorDict, Module):  # type: ignore[misc]
    """A `TensorDict` that is a module too: assign it to an attribute, and its tensors are parameters and buffers.

    >>> owner = torch.nn.Module()
    >>> owner.table = tdfunc.nn.TensorDictParams({"layer": {"w": torch.zeros(2)}, "steps": 0})
    >>> [name for name, _ in owner.named_parameters()], list(owner.state_dict())
    (['table.layer.w'], ['table.steps', 'table.layer.w'])

    It follows the `to`, `state_dict` and `deepcopy` of the module that holds it. Its own pure methods, `to` and `clone`
    among them, give a plain `TensorDict`. `update_`, `copy_`, `set_`, `set_at_`, `update_at_`, `fill_`, `zero_` and
    `apply_` write outside autograd, as `load_state_dict` does.

    Args:
        parameters: A tree or mapping of tensors, whose memory is shared unless the tree is frozen. Floating-point ones
            become parameters, and the others buffers.
        no_convert: Make a buffer of every tensor that is not a `Parameter` already.
        lock: Lock the keys.
        fields: More arguments of `TensorDict`, such as `batch_size` and `device`.
    """

    __hash__ = Module.__hash__
    __setstate__ = Module.__setstate__
    state_dict = Module.state_dict  # type: ignore[assignment]
    zero_grad = TensorDict.zero_grad  # type: ignore[assignment]
    load_state_dict = Module.load_state_dict

    update_ = no_grad()(TensorDict.update_)
    set_at_ = no_grad()(TensorDict.set_at_)
    update_at_ = no_grad()(TensorDict.update_at_)
    fill_ = no_grad()(TensorDict.fill_)
    zero_ = no_grad()(TensorDict.zero_)  # type: ignore[assignment]
    apply_ = no_grad()(TensorDict.apply_)

    def __init__(
        self, parameters: "Source | None" = None, *, no_convert: bool = False, lock: bool = False, **fields: Any
    ) -> None:
        Module.__init__(self)
        self._no_convert, self._device = no_convert, None
        self._fill(TensorDict(**fields) if parameters is None else TensorDict(parameters, **fields), {})
        if lock:
            self.lock_()

    def _fill(self, source: Node, made: dict[int, Tensor]) -> None:
        self._batch, self._names, self._device = source._batch, source._names, source._device
        self._data.update(by_key(source._data, lambda entry: self._registered(entry, made)))

    def _registered(self, entry: Any, made: dict[int, Tensor]) -> Any:
        """An entry in the form in which a module holds it. `made` keeps ties."""
        if isinstance(entry, Node):
            child = _CHILD_TYPES.get(sequence_kind(entry), TensorDictParams)(no_convert=self._no_convert)
            child._fill(crossed(entry, self), made)
            return child
        if not isinstance(entry, Tensor):
            raise TypeError(f"TensorDictParams holds only tensors, not a {type(entry).__name__}. Exclude this key.")
        if self._no_convert or isinstance(entry, Parameter) or not (entry.is_floating_point() or entry.is_complex()):
            return entry
        return made.setdefault(id(entry), Parameter(entry.detach()))

    @property
    def _data(self) -> _Tables:
        return _Tables(self)

    @_data.setter
    def _data(self, entries: Mapping[str, Any]) -> None:
        after = TensorDict._make(dict(entries), ())
        for path, old in walk(self):
            if isinstance(old, Parameter) and not isinstance(find(after, path), (Parameter, type(None))):
                raise RuntimeError(
                    f"at {show(path)}: this would replace a parameter that an optimizer may hold. Drop inplace=True, "
                    "or call to() on the module that holds this tree."
                )
        self._data.clear()
        self._data.update(entries)

    @property
    def _device(self) -> torch.device | None:
        """The owner's `to` moves the tensors without a word to this tree, so a declared device is read off them."""
        declared = self.__dict__["_device"]
        if declared is None:
            return None
        return next((x.device for _, x in walk(self)), declared)

    @_device.setter
    def _device(self, device: torch.device | None) -> None:
        self.__dict__["_device"] = device

    def clone(self, recurse: bool = True) -> Self:
        """Copy the tensors. A weight that is under several keys is copied once, and stays tied.

        Args:
            recurse: With `False`, copy only the nesting.

        Returns:
            A plain `TensorDict`.
        """
        return self._map(Copier(torch.clone)) if recurse else self._copy()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Convert the tensors. A weight that is under several keys stays tied.

        Args:
            args: Those of `TensorDict.to`.
            kwargs: Those of `TensorDict.to`.

        Returns:
            A plain `TensorDict`, or this tree if nothing changes.
        """
        result = super().to(*args, **kwargs)
        if result is self:
            return self
        tied: dict[int, Tensor] = {}
        leaves = {path: tied.setdefault(id(x), find(result, path)) for path, x in walk(self)}
        return result._become(replace_leaves(result, leaves))

    def _accept(self, key: str, value: Any) -> Any:
        return self._registered(admit(self, value, 1), {})

    def _fits(self, key: Any, value: Any) -> bool:
        return False

    @classmethod
    def _make(cls, *args: Any, **kwargs: Any) -> Any:
        return TensorDict._make(*args, **kwargs)

    def _like(self, data: Any, batch: Shape, names: Names | None) -> Any:
        return self._make(data, batch, names, self._device)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), {**self.__dict__, "_on_exit": None, "_exits": ()}


class _ParamsSequence(SequenceNode, TensorDictParams):  # type: ignore[misc]
    """A tuple or a list inside `TensorDictParams`."""

    @classmethod
    def _make(cls, *args: Any, **kwargs: Any) -> Any:
        return as_sequence(TensorDict._make(*args, **kwargs), cls._kind)

    def _accept(self, key: str, value: Any) -> Any:
        return TensorDictParams._accept(self, key, super()._accept(key, value))


class ParamsTuple(_ParamsSequence):
    """Pickles name this class."""

    _kind = tuple


class ParamsList(_ParamsSequence):
    """Pickles name this class."""

    _kind = list


_CHILD_TYPES: dict[type | None, type[TensorDictParams]] = {tuple: ParamsTuple, list: ParamsList}
