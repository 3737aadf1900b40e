"""Reading the declaration of a tensorclass, when the class is made."""

import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any

from tdfunc.leaves.base import unwrap
from tdfunc.mutable.fields import FieldRule, annotations_of
from tdfunc.mutable.reserved import RESERVED_NAMES

CASTINGS = ("autocast", "nocast", "tensor_only")
_HOOKS = ("__init_subclass__", "__new__")
#: The names that no field can have even with `shadow`: the constructor's arguments, and what assignment calls.
_NEEDED_NAMES = frozenset(["batch_size", "device", "names", "set"])
_INSTANCE_NAMES = frozenset(["_data", "_batch", "_names", "_device", "_init_vars", "_arguments", "_fields"])

# `dataclasses.replace` passes these back to the constructor, while `dataclasses.fields` does not list them.
HIDDEN: Any = dataclasses.make_dataclass(
    "Hidden",
    [(name, dataclasses.InitVar, None) for name in ("batch_size", "device", "names", "_original")],
    kw_only=True,
)


def _note_init_vars(self: Any, *values: Any) -> None:
    self._init_vars = values


def plain_dataclass(cls: type, kw_only: bool) -> Any:
    """An ordinary dataclass with the fields of `cls`. It binds the constructor's arguments and supplies defaults."""
    annotations, defaults = {}, {}
    for base in reversed(cls.__mro__[1:]):
        for name, inherited in vars(base).get("__dataclass_fields__", {}).items():
            if name not in HIDDEN.__dataclass_fields__:
                annotations[name], defaults[name] = inherited.type, copy.copy(inherited)
    for name, annotation in annotations_of(cls).items():
        annotations[name] = annotation
        defaults.pop(name, None)
        if name in vars(cls):
            defaults[name] = vars(cls)[name]
    namespace = {"__annotations__": annotations, "__module__": cls.__module__, "__post_init__": _note_init_vars}
    return dataclasses.dataclass(type(cls.__name__, (), namespace | defaults), eq=False, repr=False, kw_only=kw_only)


def _names_around(cls: type) -> dict[str, object]:
    """The names that the annotations of a class being defined can see, apart from its module's."""
    frame = inspect.currentframe()
    while frame is not None and (frame.f_globals.get("__name__") != cls.__module__ or frame.f_code.co_name in _HOOKS):
        frame = frame.f_back
    around = {} if frame is None or frame.f_locals is frame.f_globals else dict(frame.f_locals)
    inside = {name: value for name, value in vars(cls).items() if isinstance(value, type)}
    return around | inside | {cls.__name__: cls}


def check_name(cls: type, name: str, shadow: bool) -> None:
    """Refuse a field that would hide something that trees need."""
    bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "tdfunc"]
    private = name.startswith("_") and (name in _INSTANCE_NAMES or any([name in vars(base) for base in bases]))
    if private or name in (_NEEDED_NAMES if shadow else RESERVED_NAMES):
        raise AttributeError(
            f"{cls.__name__} cannot have a field named {name!r}: trees have such an attribute. Rename the field."
        )


def casting_of(cls: Any, options: Mapping[str, bool]) -> Any:
    """The one of `CASTINGS` that is on in `options`, or else the inherited one."""
    chosen = [name for name in CASTINGS if options.get(name)]
    if len(chosen) > 1:
        raise ValueError(f"{cls.__name__} can have only one of the options {chosen}.")
    return chosen[0] if chosen else cls._casting


def rules_of(cls: Any, fields: Sequence["dataclasses.Field[Any]"]) -> dict[str, FieldRule]:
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
def base_with(base: type, options: frozenset[str]) -> type:
    """The class `base["frozen", ...]`."""
    if unknown := options - {"frozen", "kw_only", "shadow", *CASTINGS}:
        raise ValueError(
            f'the options of a tensorclass are "frozen", "kw_only", "shadow" and {CASTINGS}, not {set(unknown)}.'
        )
    name, namespace = "_".join([base.__name__, *sorted(options)]), {"__module__": base.__module__}
    made = types.new_class(name, (base,), dict.fromkeys(options, True), lambda body: body.update(namespace))
    made._kw_only = "kw_only" in options  # type: ignore[attr-defined]
    return made


def field_property(name: str) -> property:
    def get(self: Any) -> Any:
        return unwrap(self._data.get(name))

    def set(self: Any, value: Any) -> None:
        if self._frozen:
            raise dataclasses.FrozenInstanceError(*self._frozen_error().args)
        self.set(name, value)

    return property(get, set, doc=f"The field `{name}`.")
