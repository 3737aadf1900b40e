"""The `@tensorclass` decorator."""

import dataclasses
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, dataclass_transform, overload

from tdfunc.mutable.declaration import CASTINGS, casting_of
from tdfunc.mutable.fields import annotations_of, field
from tdfunc.mutable.tensorclass import TensorClass

T = TypeVar("T")


def _decorate(cls: Any, frozen: bool | None, options: Mapping[str, bool]) -> Any:
    if issubclass(cls, TensorClass):  # it is a tensorclass by inheritance already
        cls._frozen = cls._frozen if frozen is None else frozen
        chosen = {name: on for name, on in options.items() if on and name in CASTINGS}
        if chosen:
            cls._casting = casting_of(cls, chosen)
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
        shadow: Allow fields with the names of a tree's methods.

    Returns:
        The tensorclass, or without `cls` a decorator that makes one.
    """
    options = {"kw_only": kw_only, "autocast": autocast, "nocast": nocast, "tensor_only": tensor_only, "shadow": shadow}
    return _decorate(cls, frozen, options) if cls is not None else lambda cls: _decorate(cls, frozen, options)
