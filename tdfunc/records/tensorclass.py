"""Typed records over the same node: `TensorClass`, and the `@tensorclass` decorator."""

import copy
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform, overload

from torch import Tensor

from tdfunc.core.construct import construct
from tdfunc.core.contents import fields_of
from tdfunc.core.crossing import crossed
from tdfunc.core.join import stack_nodes
from tdfunc.core.node import Node
from tdfunc.core.traverse import with_entries
from tdfunc.errors import KeyMismatchError
from tdfunc.keys import as_path
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Entry, unwrap
from tdfunc.mutable.facade import Mutable, Sizing
from tdfunc.mutable.locks import WITH_VIEWS
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.records.fields import (
    Casting,
    FieldRule,
    annotations_of,
    differing_static_field,
    field,
)
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.typing import Device, Index, Names, Shape

T = TypeVar("T")


# Reading the declaration of a tensorclass, when the class is made.

_CASTINGS = ("autocast", "nocast", "tensor_only")
_TREE_ARGUMENTS = ("batch_size", "device", "names")
_HOOKS = ("__init_subclass__", "__new__")
#: A field hides the method of its name. But a record cannot be built or assigned to without these,
_NEEDED_NAMES = frozenset([*_TREE_ARGUMENTS, "set"])
#: and other operations are written with these, so only a class with `shadow` can hide them.
_BASIC_NAMES = frozenset("clone copy detach exclude lock_ select shape to unlock_ update update_".split())
_INSTANCE_NAMES = frozenset(["_data", "_batch", "_names", "_device", "_init_vars", "_arguments", "_fields"])

# `dataclasses.replace` passes these back to the constructor, while `dataclasses.fields` does not list them.
_HIDDEN: Any = dataclasses.make_dataclass(
    "Hidden",
    [(name, dataclasses.InitVar, None) for name in (*_TREE_ARGUMENTS, "_original")],
    kw_only=True,
)


def _note_init_vars(self: Any, *values: Any) -> None:
    self._init_vars = values


def _plain_dataclass(cls: type, kw_only: bool) -> Any:
    """An ordinary dataclass with the fields of `cls`. It binds the constructor's arguments and supplies defaults."""
    annotations, defaults = {}, {}
    for base in reversed(cls.__mro__[1:]):
        for name, inherited in vars(base).get("__dataclass_fields__", {}).items():
            if name not in _HIDDEN.__dataclass_fields__:
                annotations[name], defaults[name] = inherited.type, copy.copy(inherited)
    for name, annotation in annotations_of(cls).items():
        annotations[name] = annotation
        defaults.pop(name, None)
        if name in vars(cls):
            defaults[name] = vars(cls)[name]
    namespace = {"__annotations__": annotations, "__module__": cls.__module__, "__post_init__": _note_init_vars}
    return dataclasses.dataclass(type(cls.__name__, (), namespace | defaults), eq=False, repr=False, kw_only=kw_only)


def _constructor_for(cls: Any, init: Callable[..., None]) -> Callable[..., None]:
    """`init` under a signature with the fields of `cls`, which editors show and `jaxtyped` checks."""

    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)

    # Type checkers look up annotations that are strings among a function's globals.
    names = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    made: Any = types.FunctionType(__init__.__code__, names, "__init__", None, __init__.__closure__)
    parameters = list(inspect.signature(cls._arguments.__init__).parameters.values())
    parameters += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _TREE_ARGUMENTS]
    parameters.append(inspect.Parameter("_options", inspect.Parameter.VAR_KEYWORD))
    made.__signature__, made.__qualname__ = inspect.Signature(parameters), f"{cls.__qualname__}.__init__"
    made.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    made.calls = init
    return made


def _names_around(cls: type) -> dict[str, object]:
    """The names that the annotations of a class being defined can see, apart from its module's."""
    frame = inspect.currentframe()
    while frame is not None and (frame.f_globals.get("__name__") != cls.__module__ or frame.f_code.co_name in _HOOKS):
        frame = frame.f_back
    around = {} if frame is None or frame.f_locals is frame.f_globals else dict(frame.f_locals)
    inside = {name: value for name, value in vars(cls).items() if isinstance(value, type)}
    return around | inside | {cls.__name__: cls}


def _check_name(cls: type, name: str, shadow: bool) -> None:
    """Refuse a field that would hide something that trees need."""
    bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "tdfunc"]
    private = name.startswith("_") and (name in _INSTANCE_NAMES or any([name in vars(base) for base in bases]))
    if private or name in _NEEDED_NAMES or (name in _BASIC_NAMES and not shadow):
        raise AttributeError(
            f"{cls.__name__} cannot have a field named {name!r}, since a tree needs that attribute. Rename the field."
        )


def _casting_of(cls: Any, options: Mapping[str, bool]) -> Any:
    """The one of `_CASTINGS` that is on in `options`, or else the inherited one."""
    chosen = [name for name in _CASTINGS if options.get(name)]
    if len(chosen) > 1:
        raise ValueError(f"{cls.__name__} can have only one of the options {chosen}.")
    return chosen[0] if chosen else cls._casting


def _rules_of(cls: Any, fields: Sequence["dataclasses.Field[Any]"]) -> dict[str, FieldRule]:
    """An inherited field's annotation is read where it was written."""
    inherited = {
        name: rule for base in reversed(cls.__mro__[1:]) for name, rule in vars(base).get("_fields", {}).items()
    }
    own, around, rules = annotations_of(cls), _names_around(cls), {}
    for declared in fields:
        name = declared.name
        if name in inherited and name not in own:
            rules[name] = inherited[name].with_casting(cls._casting)
        else:
            home = next((base for base in cls.__mro__ if name in annotations_of(base)), cls)
            rules[name] = FieldRule(declared, cls._casting, home.__module__, around)
        if cls._casting == "tensor_only" and not (rules[name].expects_tensors or hasattr(rules[name].kind, "_fields")):
            raise TypeError(f"{cls.__name__} is tensor_only, but {name} is annotated as {declared.type}.")
    return rules


@functools.cache
def _base_with(base: type, options: frozenset[str]) -> type:
    """The class `base["frozen", ...]`."""
    if unknown := options - {"frozen", "kw_only", "shadow", *_CASTINGS}:
        raise ValueError(
            f'the options of a tensorclass are "frozen", "kw_only", "shadow" and {_CASTINGS}, not {set(unknown)}.'
        )
    name, namespace = "_".join([base.__name__, *sorted(options)]), {"__module__": base.__module__}
    made = types.new_class(name, (base,), dict.fromkeys(options, True), lambda body: body.update(namespace))
    made._kw_only = "kw_only" in options  # type: ignore[attr-defined]
    return made


def _field_property(name: str) -> property:
    def get(self: Any) -> Any:
        entry = self._data.get(name)
        if self._on_read is not None:
            self._on_read(entry)
        return unwrap(entry)

    def set(self: Any, value: Any) -> None:
        if self._frozen:
            raise dataclasses.FrozenInstanceError(*self._frozen_error().args)
        self.set(name, value)

    return property(get, set, doc=f"The field `{name}`.")


# The base class.


def _as_class_of(target: object, value: Any) -> Any:
    """Rows that are a record of another class with the same fields, as plain trees, which pair with any record."""
    if not (isinstance(target, Node) and isinstance(value, Node)):
        return value
    if isinstance(target, TensorClass) and isinstance(value, TensorClass) and type(target) is not type(value):
        if target._fields.keys() == value._fields.keys():
            entries = {key: _as_class_of(target._data.get(key), entry) for key, entry in value._data.items()}
            return value._plain()._make(entries, value._batch, value._names)
    return value


if TYPE_CHECKING:

    @dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field, field))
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

    Options go in the class statement, as in `class Step(TensorClass, frozen=True)` or `TensorClass["frozen"]`:

    - `frozen`: `set` and `update` return a new record, and nothing else can change it.
    - `kw_only`: the constructor takes the fields by name only.
    - `autocast`: a value is converted to the annotated class.
    - `nocast`: numbers and NumPy arrays stay constants, and do not become tensors.
    - `tensor_only`: every field must be annotated as a tensor or a tree.
    - `shadow`: a field may hide even a method that other operations use, such as `clone` or `update`.
    """

    if TYPE_CHECKING:
        _arguments: ClassVar[Any]
        _fields: ClassVar[dict[str, FieldRule]]
        _casting: ClassVar[Casting]
        _shadow: ClassVar[bool]
        _kw_only: ClassVar[bool]
        batch_size: Any = dataclasses.field(default=None, kw_only=True)
        device: Any = dataclasses.field(default=None, kw_only=True)
        names: Any = dataclasses.field(default=None, kw_only=True)
    else:
        _casting, _shadow, _kw_only = None, False, False

    def __init_subclass__(
        cls,
        frozen: bool | None = None,
        kw_only: bool = False,
        *,
        autocast: bool = False,
        nocast: bool = False,
        tensor_only: bool = False,
        shadow: bool = False,
        **kwargs: Any,
    ) -> None:
        cls._casting = _casting_of(cls, {"autocast": autocast, "nocast": nocast, "tensor_only": tensor_only})
        cls._shadow = shadow or cls._shadow
        arguments = _plain_dataclass(cls, kw_only or cls._kw_only)
        fields = dataclasses.fields(arguments)
        cls._arguments, cls._fields = arguments, _rules_of(cls, fields)
        for name in cls._fields:
            _check_name(cls, name, cls._shadow)
            setattr(cls, name, _field_property(name))
        cls._static = frozenset([name for name, rule in cls._fields.items() if rule.static])
        cls.__dataclass_fields__ = arguments.__dataclass_fields__ | _HIDDEN.__dataclass_fields__
        cls.__dataclass_params__, cls.__match_args__ = arguments.__dataclass_params__, arguments.__match_args__  # type: ignore[attr-defined,misc]
        if frozen is not None:
            cls._frozen = frozen
        if getattr(cls.__init__, "calls", cls.__init__) is TensorClass.__init__:  # the user has written none
            cls.__init__ = _constructor_for(cls, TensorClass.__init__)  # type: ignore[method-assign]
        super().__init_subclass__(**kwargs)

    def __class_getitem__(cls, item: Any) -> Any:
        options = item if isinstance(item, tuple) else (item,)
        if getattr(cls, "__parameters__", ()):
            return super().__class_getitem__(item)  # type: ignore[misc]
        return _base_with(cls, frozenset(options))

    def __init__(
        self,
        *args: Any,
        batch_size: Any = None,
        device: Device | None = None,
        names: Any = None,
        _original: Any = None,
        **kwargs: Any,
    ) -> None:
        lock = "lock" not in self._arguments.__dataclass_fields__ and kwargs.pop("lock", False)
        given = self._arguments(*args, **kwargs)
        values: dict[str, Any] = {name: getattr(given, name, None) for name in self._fields}
        if _original is not None:
            if _original._frozen != self._frozen:  # it lies in a frozen tree, whose tensors the result shares
                self._frozen = _original._frozen
            for name, value in values.items():
                entry = _original._data.get(name)
                if name not in kwargs or (isinstance(entry, Constant) and entry.data is value):
                    values[name] = entry
            names = names if len(names) == len(batch_size if hasattr(batch_size, "__len__") else [0]) else None
        entries = self._with_tensors_converted(values)
        if _original is not None or not hasattr(self, "__post_init__"):
            construct(self, entries, batch_size, names, device)
        else:
            frozen, self._frozen = self._frozen, False
            construct(self, entries, batch_size, names, device)
            self.__post_init__(*given._init_vars)
            if frozen:
                self._frozen = True
                self._data = {key: crossed(entry, self) for key, entry in self._data.items()}
        if lock:
            self.lock_()

    @classmethod
    def _with_tensors_converted(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """A constructor takes a tensor that fits without asking `_accept`, so such fields are seen to beforehand."""
        if not cls._static and cls._casting != "autocast":
            return values
        rules = {key: cls._fields[key] for key, x in values.items() if isinstance(x, Tensor) and key in cls._fields}
        return {**values} | {key: rule.convert(values[key], ()) for key, rule in rules.items() if rule.converts_tensors}

    @property
    def _original(self) -> Self:
        """Tells the constructor that `dataclasses.replace` is calling it."""
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] != "_" and name not in self._fields:
            held = getattr(type(self), name, None)
            if not hasattr(type(self), name) or (callable(held) and held == getattr(TensorClass, name, None)):
                raise AttributeError(self._unknown(name))
        object.__setattr__(self, name, value)

    def _unknown(self, name: str) -> str:
        return f"{type(self).__name__} has no field {name!r}, only {list(self._fields)}. Declare it, or use thaw()."

    def _accept(self, key: str, value: Any) -> Any:
        if key not in self._fields:
            raise KeyError(self._unknown(key))
        return self._fields[key].convert(value, self._batch)

    def _fits(self, key: Any, value: Any) -> bool:
        return super()._fits(key, value) and key in self._fields and not self._fields[key].converts_tensors

    def _write(self, index: Index, value: object, allocate: bool) -> Self:
        return super()._write(index, _as_class_of(self, value), allocate)

    def _declared_keys(self) -> list[str]:
        return list(self._fields)

    @classmethod
    def _thawed_type(cls) -> type[Node]:
        return TensorDict

    def _plain(self) -> type[Node]:
        return FrozenTensorDict if self._frozen else TensorDict

    def _like(self, data: Any, batch: Shape, names: Names | None) -> Self:
        record = self._make(data, batch, names, self._device)
        for name in self._static if type(data) is dict else ():
            if isinstance(data.get(name), Entry) and not isinstance(data[name], Constant):
                raise differing_static_field(name)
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
    def from_rows(cls, rows: Iterable[object]) -> Self:
        """Stack rows that have this class's fields. Their strings make a column, even if all are equal.

        Args:
            rows: Records, dataclass instances, named tuples or dicts.

        Returns:
            A record with one batch dim.
        """
        return stack_nodes([row if type(row) is cls else cls(**fields_of(row)) for row in rows], separate_rows=True)

    @classmethod
    def from_tensordict(cls, tensordict: Tree, non_tensordict: Mapping[str, object] | None = None) -> Self:
        """Take a tree's entries as they are, without defaults or `__post_init__`.

        Args:
            tensordict: A tree whose keys are all fields of this class.
            non_tensordict: More fields, as constants.

        Returns:
            A record with the tree's batch size. It shares the tensors, unless just one of the two is frozen.
        """
        if unknown := [key for key in fields_of(tensordict) if as_path(key)[0] not in cls._fields]:
            raise KeyMismatchError(f"{cls.__name__} has no fields {unknown}, only {list(cls._fields)}. Exclude them.")
        entries = cls._with_tensors_converted(fields_of(tensordict))
        constants = {key: Constant(value) for key, value in (non_tensordict or {}).items()}
        source = (
            with_entries(tensordict._rekeyed(), {**dict(entries.items()), **constants})
            if isinstance(tensordict, Node)
            else entries
        )
        record = object.__new__(cls)
        construct(record, source, None, None, None)
        return record

    @classmethod
    def _from_entries(cls, entries: Mapping[Any, Any], **options: Any) -> Self:
        return cls(**entries, **options)

    @classmethod
    def from_dict(cls, input_dict: Mapping[Any, object], **options: Any) -> Self:
        """Build a record from a dict of its fields.

        Args:
            input_dict: The fields.
            options: Those of `TensorDict.from_dict`, and more fields.

        Returns:
            The record.
        """
        sizing = {
            name: options.pop(name) for name in Sizing.__annotations__ if name in options and name not in cls._fields
        }
        return super().from_dict({**fields_of(crossed(input_dict, cls._make({}, ()))), **options}, **sizing)


def is_tensorclass(value: object) -> bool:
    """Test for a tensorclass.

    >>> class Point(tdfunc.TensorClass):
    ...     x: torch.Tensor
    >>> tdfunc.is_tensorclass(Point), tdfunc.is_tensorclass(tdfunc.TensorDict())
    (True, False)

    Args:
        value: Anything.

    Returns:
        Whether it is a tensorclass, or an instance of one.
    """
    return issubclass(value if isinstance(value, type) else type(value), TensorClass)


# The `@tensorclass` decorator.


def _decorate(cls: Any, frozen: bool | None, options: Mapping[str, bool]) -> Any:
    if issubclass(cls, TensorClass):  # it is a tensorclass by inheritance already
        cls._frozen = cls._frozen if frozen is None else frozen
        chosen = {name: on for name, on in options.items() if on and name in _CASTINGS}
        if chosen:
            cls._casting = _casting_of(cls, chosen)
            cls._fields = {name: rule.with_casting(cls._casting) for name, rule in cls._fields.items()}
        return cls
    # A subclass, rather than a rebuilt class, so that `super()` in the user's methods keeps working.
    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    if dataclasses.is_dataclass(cls):  # its generated methods know nothing of trees
        generated = ("__init__", "__eq__", "__hash__", "__repr__", "__setattr__", "__delattr__")
        namespace |= {name: getattr(TensorClass, name) for name in generated}
    if "__dataclass_fields__" not in vars(cls):
        annotations = annotations_of(cls)
        namespace |= {name: vars(cls)[name] for name in annotations if name in vars(cls)} | {
            "__annotations__": annotations
        }
    base = cls[cls.__parameters__] if getattr(cls, "__parameters__", ()) else cls
    return types.new_class(
        cls.__name__, (base, TensorClass), {"frozen": frozen, **options}, lambda body: body.update(namespace)
    )


@overload
def tensorclass(
    cls: type[T],
    /,
    *,
    frozen: bool | None = None,
    kw_only: bool = False,
    autocast: bool = False,
    nocast: bool = False,
    tensor_only: bool = False,
    shadow: bool = False,
) -> type[T]: ...
@overload
def tensorclass(
    *,
    frozen: bool | None = None,
    kw_only: bool = False,
    autocast: bool = False,
    nocast: bool = False,
    tensor_only: bool = False,
    shadow: bool = False,
) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field, field))
def tensorclass(
    cls: Any = None,
    /,
    *,
    frozen: bool | None = None,
    kw_only: bool = False,
    autocast: bool = False,
    nocast: bool = False,
    tensor_only: bool = False,
    shadow: bool = False,
) -> Any:
    """Make a class a `TensorClass`.

    >>> @tdfunc.tensorclass(frozen=True)
    ... class Point:
    ...     x: torch.Tensor
    >>> Point(torch.arange(3), batch_size=[3]).flip(0).x
    tensor([2, 1, 0])

    A decorator cannot tell a type checker about methods that it adds. For those, and for `batch_size=`, inherit from
    `TensorClass` instead.

    Args:
        cls: A class with annotated fields, or a dataclass.
        frozen: Make `set` and `update` return a new record, and refuse every other change.
        kw_only: Take the fields by name only.
        autocast: Convert each value to its field's annotated class.
        nocast: Keep numbers and NumPy arrays as constants.
        tensor_only: Refuse fields that are not annotated as tensors or trees.
        shadow: Let a field hide even a method that other operations use, such as `clone` or `update`.

    Returns:
        The tensorclass, or without `cls` a decorator that makes one.
    """
    options = {"kw_only": kw_only, "autocast": autocast, "nocast": nocast, "tensor_only": tensor_only, "shadow": shadow}
    return _decorate(cls, frozen, options) if cls is not None else lambda cls: _decorate(cls, frozen, options)
