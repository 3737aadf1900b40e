"""Typed records over the same node."""

import copy
import dataclasses
import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform, overload

import numpy as np
from torch import Tensor

from tdfunc.core.construct import construct, fields_of
from tdfunc.core.join import stack_nodes
from tdfunc.core.node import Node
from tdfunc.leaves.base import Entry
from tdfunc.leaves.column import unwrap
from tdfunc.leaves.constant import Constant
from tdfunc.mutable.base import Mutable
from tdfunc.mutable.reserved import RESERVED_NAMES
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.mutable.writable import WITH_VIEWS
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.typing import Names, Shape

T = TypeVar("T")

# `dataclasses.replace` passes these back to the constructor, while `dataclasses.fields` does not list them.
_HIDDEN: Any = dataclasses.make_dataclass(
    "Hidden",
    [(name, dataclasses.InitVar, None) for name in ("batch_size", "device", "names", "_original")],
    kw_only=True,
)


def _holds_rows(value: Any, batch: Shape) -> bool:
    """Whether a value in a field that is not annotated as a tensor still has an entry for each row."""
    if isinstance(value, dict):
        return any(
            [
                isinstance(part, (Tensor, np.ndarray, Entry)) or (isinstance(part, dict) and _holds_rows(part, batch))
                for part in value.values()
            ]
        )
    if isinstance(value, list):
        return not batch or len(value) == batch[0]
    return not batch if isinstance(value, (int, float, complex)) else type(value) is not tuple


def _note_init_vars(self: Any, *values: Any) -> None:
    self._init_vars = values


def _plain_dataclass(cls: type, kw_only: bool) -> Any:
    """An ordinary dataclass with the fields of `cls`. It binds the constructor's arguments and supplies defaults."""
    annotations, defaults = {}, {}
    for base in reversed(cls.__mro__[1:]):
        for name, field in vars(base).get("__dataclass_fields__", {}).items():
            if name not in _HIDDEN.__dataclass_fields__:
                annotations[name], defaults[name] = field.type, copy.copy(field)
    for name, annotation in inspect.get_annotations(cls).items():
        annotations[name] = annotation
        defaults.pop(name, None)
        if name in vars(cls):
            defaults[name] = vars(cls)[name]
    namespace = {"__annotations__": annotations, "__module__": cls.__module__, "__post_init__": _note_init_vars}
    return dataclasses.dataclass(type(cls.__name__, (), namespace | defaults), eq=False, repr=False, kw_only=kw_only)


def _field_property(name: str) -> property:
    def get(self: Any) -> Any:
        return unwrap(self._data.get(name))

    def set(self: Any, value: Any) -> None:
        if self._frozen:
            raise dataclasses.FrozenInstanceError(*self._frozen_error().args)
        self.set(name, value)

    return property(get, set, doc=f"The field `{name}`.")


if TYPE_CHECKING:

    @dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
    class _Meta(type): ...

else:
    _Meta = type


class TensorClass(Mutable, metaclass=_Meta):
    """A typed record whose fields share batch dims. Subclass it, and declare fields as in a dataclass.

    >>> class Step(tdfunc.TensorClass):
    ...     obs: torch.Tensor
    ...     env: str = "maze"
    >>> steps = Step(torch.zeros(4, 2), batch_size=[4])
    >>> steps[1:].obs.shape, steps[0].env
    (torch.Size([3, 2]), 'maze')

    The constructor also takes `batch_size`, `device` and `names`. Every batch operation and transform returns the same
    class. `__post_init__` runs at construction only, not for slices or for `dataclasses.replace`. Unless a field is
    annotated as a tensor or as `Any`, a value in it that has no rows is a constant. An absent field reads as `None`.

    With `class Step(TensorClass, frozen=True)`, `set` and `update` return a new record and nothing else can change it.
    """

    if TYPE_CHECKING:
        _arguments: ClassVar[Any]
        #: For each field, whether its annotation allows Python values that look like tensors or children.
        _fields: ClassVar[dict[str, bool]]
        batch_size: Any = dataclasses.field(default=None, kw_only=True)
        device: Any = dataclasses.field(default=None, kw_only=True)
        names: Any = dataclasses.field(default=None, kw_only=True)

    def __init_subclass__(cls, frozen: bool | None = None, kw_only: bool = False, **kwargs: Any) -> None:
        arguments = _plain_dataclass(cls, kw_only)
        fields = dataclasses.fields(arguments)
        for field in fields:
            if field.name in RESERVED_NAMES or field.name.startswith("_"):
                raise AttributeError(
                    f"{cls.__name__} cannot have a field named {field.name!r}: trees have an attribute of that name, "
                    "or it starts with an underscore. Rename the field."
                )
            setattr(cls, field.name, _field_property(field.name))
        cls._arguments = arguments
        cls._fields = {f.name: not any(word in str(f.type) for word in ("Tensor", "Any", "ndarray")) for f in fields}
        cls.__dataclass_fields__ = arguments.__dataclass_fields__ | _HIDDEN.__dataclass_fields__
        cls.__dataclass_params__, cls.__match_args__ = arguments.__dataclass_params__, arguments.__match_args__  # type: ignore[attr-defined,misc]
        if frozen is not None:
            cls._frozen = frozen
        super().__init_subclass__(**kwargs)

    def __init__(
        self,
        *args: Any,
        batch_size: Any = None,
        device: Any = None,
        names: Any = None,
        _original: Any = None,
        **kwargs: Any,
    ) -> None:
        given = self._arguments(*args, **kwargs)
        values = {name: getattr(given, name, None) for name in self._fields}
        if _original is not None:
            for name, value in values.items():
                entry = _original._data.get(name)
                if name not in kwargs or (isinstance(entry, Constant) and entry.data is value):
                    values[name] = entry
            names = names if len(names) == len(batch_size if hasattr(batch_size, "__len__") else [0]) else None
        if _original is not None or not hasattr(self, "__post_init__"):
            construct(self, values, batch_size, names, device)
            return
        frozen, self._frozen = self._frozen, False
        construct(self, values, batch_size, names, device)
        self.__post_init__(*given._init_vars)
        if frozen:
            self._data, self._frozen = self._recast(FrozenTensorDict)._data, True

    @property
    def _original(self) -> Self:
        """Tells the constructor that `dataclasses.replace` is calling it."""
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] != "_" and not hasattr(type(self), name):
            raise AttributeError(self._unknown(name))
        object.__setattr__(self, name, value)

    def _unknown(self, name: str) -> str:
        return f"{type(self).__name__} has no field {name!r}, only {list(self._fields)}. Declare it, or use thaw()."

    def _accept(self, key: str, value: Any) -> Any:
        if key not in self._fields:
            raise KeyError(self._unknown(key))
        declared = self.__dataclass_fields__[key].type if isinstance(value, dict) and value else None
        if isinstance(declared, type) and issubclass(declared, TensorClass):
            return declared(**value, batch_size=self._batch)
        return Constant(value) if self._fields[key] and not _holds_rows(value, self._batch) else value

    def _fits(self, key: Any, value: Any) -> bool:
        return super()._fits(key, value) and key in self._fields

    def _plain(self) -> type[Node]:
        return FrozenTensorDict if self._frozen else TensorDict

    def _like(self, data: Any, batch: Shape, names: Names | None) -> Self:
        record = self._make(data, batch, names, self._device)
        if self._frozen != record._frozen:
            record._frozen = self._frozen
        return self._locked_if_view(record) if self._locked == WITH_VIEWS else record

    def _recast(self, plain: type[Node]) -> Node:
        """A record keeps its class. Inside a frozen tree, this one instance is frozen too."""
        plain = FrozenTensorDict if type(self)._frozen else plain
        record = self._like(Node._recast(self, plain)._data, self._batch, self._names)
        record._frozen = plain._frozen
        return record

    def _rekeyed(self) -> Any:
        return self._plain()._make({}, self._batch, self._names, self._device)

    @classmethod
    def from_rows(cls, rows: Iterable[Any]) -> Self:
        """A record with one batch dim, from dataclass instances, named tuples or dicts that have its fields."""
        return stack_nodes([row if type(row) is cls else cls(**fields_of(row)) for row in rows])

    @classmethod
    def from_tensordict(cls, tensordict: Any) -> Self:
        """A tree's entries as a record, with its batch size. They are taken as they are, without `__post_init__`."""
        record = object.__new__(cls)
        construct(record, tensordict, None, None, None)
        return record

    @classmethod
    def from_dict(cls, input_dict: Mapping[str, Any], **options: Any) -> Self:
        """The same as `cls(**input_dict, **options)`."""
        return cls(**input_dict, **options)


def _decorate(cls: Any, frozen: bool | None, kw_only: bool) -> Any:
    if issubclass(cls, TensorClass):
        if frozen is not None:
            cls._frozen = frozen
        return cls
    # A subclass, rather than a rebuilt class, so that `super()` in the user's methods keeps working.
    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    if dataclasses.is_dataclass(cls):  # its generated methods know nothing of trees
        generated = ("__init__", "__eq__", "__hash__", "__repr__", "__setattr__", "__delattr__")
        namespace |= {name: getattr(TensorClass, name) for name in generated}
    if "__dataclass_fields__" not in vars(cls):
        annotations = inspect.get_annotations(cls)
        namespace |= {name: vars(cls)[name] for name in annotations if name in vars(cls)} | {
            "__annotations__": annotations
        }
    options = {"frozen": frozen, "kw_only": kw_only}
    base = cls[cls.__parameters__] if getattr(cls, "__parameters__", ()) else cls
    return types.new_class(cls.__name__, (base, TensorClass), options, lambda body: body.update(namespace))


@overload
def tensorclass(cls: type[T], /) -> type[T]: ...
@overload
def tensorclass(*, frozen: bool | None = None, kw_only: bool = False) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
def tensorclass(cls: Any = None, /, *, frozen: bool | None = None, kw_only: bool = False) -> Any:
    """Make a class a `TensorClass`.

    >>> @tdfunc.tensorclass(frozen=True)
    ... class Point:
    ...     x: torch.Tensor
    >>> Point(torch.arange(3), batch_size=[3]).flip(0).x
    tensor([2, 1, 0])

    A decorator cannot tell a type checker about methods that it adds. For those, and for `batch_size=`, inherit from
    `TensorClass` instead.
    """
    return _decorate(cls, frozen, kw_only) if cls is not None else lambda cls: _decorate(cls, frozen, kw_only)


def is_tensorclass(value: Any) -> bool:
    """Whether `value` is a tensorclass, or an instance of one."""
    return issubclass(value if isinstance(value, type) else type(value), TensorClass)
