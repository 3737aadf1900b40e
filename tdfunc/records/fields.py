"""The fields of a tensorclass: how they are declared, and what their annotations say."""

import ast
import builtins
import collections
import contextlib
import dataclasses
import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from tdfunc._torch import untraced
from tdfunc.core.construct import as_constant
from tdfunc.core.contents import holds_tensors
from tdfunc.core.node import Node
from tdfunc.errors import MismatchError
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Entry
from tdfunc.typing import Shape

T = TypeVar("T")
#: How a class treats values that are not what a field's annotation says. See `TensorClass`.
Casting: TypeAlias = Literal["autocast", "nocast", "tensor_only"] | None

_STATIC = "tdfunc.static"
_DOTTED_NAME = (ast.Name, ast.Attribute)


@overload
def field(*, default: T, static: bool = False, **options: Any) -> T: ...
@overload
def field(*, default_factory: Callable[[], T], static: bool = False, **options: Any) -> T: ...
@overload
def field(*, static: bool = False, **options: Any) -> Any: ...
def field(*, static: bool = False, **options: Any) -> Any:
    """Declare a field of a tensorclass, as `dataclasses.field` does.

    >>> class Layer(tdfunc.TensorClass):
    ...     weight: torch.Tensor
    ...     scale: float = tdfunc.field(default=2.0, static=True)
    >>> (Layer(torch.ones(2)) * 10).scale
    2.0

    Args:
        static: Keep the value as it is given, as a constant: it never becomes a tensor or gets a gradient, and is the
            same for all rows. Records whose static fields differ cannot be joined.
        options: Those of `dataclasses.field`, such as `default` and `default_factory`.

    Returns:
        What to assign to the field's name in the class body.
    """
    metadata = {**(options.pop("metadata", None) or {}), _STATIC: static}
    return dataclasses.field(metadata=metadata, **options)


def differing_static_field(name: str) -> MismatchError:
    """The error for rows that have several values in a static field."""
    return MismatchError(
        f"the field {name!r} is static, so it has one value for all rows, but these rows differ in it. Make them "
        "equal, or declare the field without static=True."
    )


def annotations_of(cls: type) -> dict[str, Any]:
    """A class's own annotations. Names that are not defined yet do not raise."""
    if sys.version_info >= (3, 14):
        import annotationlib

        values = annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
        # A forward reference that is part of an expression hides the other parts, which the source text still has.
        texts = annotationlib.get_annotations(cls, format=annotationlib.Format.STRING)
        return {name: texts[name] if "ForwardRef(" in repr(value) else value for name, value in values.items()}
    return inspect.get_annotations(cls)


class _Resolver:
    """Finds the types in an annotation. A name that cannot be looked up stays a string."""

    def __init__(self, scope: Mapping[str, object]) -> None:
        self.scope = scope
        #: The types that a value may have, and those of what it may contain.
        self.options: list[object] = []
        self.contents: list[object] = []
        self.complete = True
        self._seen: list[object] = []

    def add(self, hint: Any, found: list[object]) -> None:
        origin, args = typing.get_origin(hint), typing.get_args(hint)
        if isinstance(hint, (str, typing.ForwardRef)):
            self._add_text(hint if isinstance(hint, str) else hint.__forward_arg__, found)
        elif origin in (typing.Union, types.UnionType):
            for arg in args:
                self.add(arg, found)
        elif origin in (typing.Annotated, typing.Final):
            self.add(args[0], found)
        elif origin is not None:
            self.add(origin, found)
            for arg in () if origin is Literal else args:
                self.add(arg, self.contents)
        elif hint not in (None, type(None)) and not self._add_alias(hint, found):
            found.append(hint)

    def _add_alias(self, hint: object, found: list[object]) -> bool:
        """Follow a `type` statement, a `NewType`, or the bound of a `TypeVar`."""
        for attribute in () if isinstance(hint, type) else ("__value__", "__supertype__", "__bound__"):
            try:
                target = getattr(hint, attribute, None)
            except NameError:
                self.complete = False
                return False
            if target is not None:
                if hint not in self._seen:  # an alias may refer to itself
                    self._seen.append(hint)
                    self.add(target, found)
                return True
        return False

    def _add_text(self, text: str, found: list[object]) -> None:
        if text not in self._seen:
            self._seen.append(text)
            with contextlib.suppress(SyntaxError):  # annotations may hold any text, such as a shape
                self._add_syntax(ast.parse(text.strip(), mode="eval").body, found)

    def _add_syntax(self, node: ast.AST, found: list[object]) -> None:
        """Each name is looked up by itself, so that one which is missing does not hide the others."""
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            self._add_text(node.value, found)
        elif isinstance(node, _DOTTED_NAME):
            if (hint := self._lookup(node)) is node:
                found.append(ast.unparse(node))
            else:
                self.add(hint, found)
        elif isinstance(node, ast.Subscript):
            generic = self._lookup(node.value)
            args = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            if generic in (typing.Union, typing.Optional, typing.Annotated, typing.Final):
                for arg in args if generic is typing.Union else args[:1]:
                    self._add_syntax(arg, found)
            elif generic is not Literal:
                self._add_syntax(node.value, found)
                self._add_syntax(node.slice, self.contents)
        else:
            for child in ast.iter_child_nodes(node):
                self._add_syntax(child, found)

    def _lookup(self, node: ast.AST) -> object:
        """The object that a dotted name stands for, or else `node` itself."""
        first, *rest = ast.unparse(node).split(".")
        try:
            return functools.reduce(getattr, rest, self.scope[first])
        except (KeyError, AttributeError):
            self.complete = False
            return node


def _means_tensors(hint: object) -> bool:
    if isinstance(hint, type) and issubclass(hint, (Tensor, np.ndarray)):
        return True
    name = hint if isinstance(hint, str) else getattr(hint, "__name__", str(hint))
    return any(word in name for word in ("Tensor", "Any", "ndarray", "NDArray"))


def _has_rows(value: object, batch: Shape) -> bool:
    """Whether a value in a field that is not annotated as a tensor is still data, and not a setting."""
    if isinstance(value, dict):
        return holds_tensors(value) or _holds_entries(value)
    if isinstance(value, list):
        return not batch or len(value) == batch[0] or holds_tensors(value)
    if type(value) is tuple:
        return holds_tensors(value)
    return not batch or not isinstance(value, (int, float, complex))


def _holds_entries(values: dict[Any, object]) -> bool:
    kinds = (np.ndarray, Entry)
    return any([isinstance(v, kinds) or (isinstance(v, dict) and _holds_entries(v)) for v in values.values()])


class FieldRule:
    """What one field of a tensorclass does with the values that it is given.

    Args:
        declared: The field.
        casting: The class's option.
        module: The name of the module that declares the field.
        local_names: What else its annotation can refer to.
    """

    def __init__(
        self, declared: "dataclasses.Field[Any]", casting: Casting, module: str, local_names: Mapping[str, object]
    ) -> None:
        self.declared, self.casting, self.module = declared, casting, module
        self.static: bool = declared.metadata.get(_STATIC, False)
        words = set(re.findall(r"\w+", str(declared.type)))
        self.local_names = {name: value for name, value in local_names.items() if name in words}
        self._resolve()

    def _resolve(self) -> None:
        module_names = getattr(sys.modules.get(self.module), "__dict__", {})
        types_in = _Resolver(collections.ChainMap(self.local_names, module_names, vars(builtins)))
        types_in.add(self.declared.type, types_in.options)
        #: Whether every name was found. If not, the first value brings another try, when the module has run to its end.
        self._resolved = types_in.complete
        self.expects_tensors = any(map(_means_tensors, types_in.options + types_in.contents))
        #: The one class that the annotation allows apart from `None`, if there is just one.
        self.kind: Any = None
        if len(types_in.options) == 1 and isinstance(types_in.options[0], type):
            self.kind = types_in.options[0]

    def with_casting(self, casting: Casting) -> "FieldRule":
        """The rule for this field in a class with another option."""
        return FieldRule(self.declared, casting, self.module, self.local_names)

    @untraced
    def finish(self) -> None:
        """Look up the names that were not defined when the class was."""
        if not self._resolved:
            self._resolve()
            self._resolved = True

    @property
    def converts_tensors(self) -> bool:
        """Whether even a tensor that fits has to pass through `convert`."""
        return self.static or (self.casting == "autocast" and self.kind in (int, float, complex, bool, np.ndarray))

    def convert(self, value: Any, batch: Shape) -> Any:
        """`value`, as a `Constant` if it is to stay a Python value, or as the annotated class if it is to be one."""
        if not self._resolved:
            self.finish()
        if self.static:
            if isinstance(value, Column):
                raise differing_static_field(self.declared.name)
            return value if isinstance(value, Constant) else Constant(value)
        is_record_class = self.kind is not None and issubclass(self.kind, Node) and hasattr(self.kind, "_fields")
        if is_record_class and isinstance(value, dict) and value:
            return self.kind(**value, batch_size=batch)
        if self.casting == "autocast" and self.kind is not None and value is not None:
            if is_record_class and isinstance(value, Node) and not isinstance(value, self.kind):
                return self.kind.from_tensordict(value)
            if not isinstance(value, Entry) and not (isinstance(value, list) and self.kind is str):
                value = self._cast(value)
        if self.casting == "nocast" and isinstance(value, (int, float, complex, np.ndarray, np.generic, dict)):
            return value if isinstance(value, dict) and holds_tensors(value) else as_constant(value)
        return value if self.expects_tensors or _has_rows(value, batch) else as_constant(value)

    def _cast(self, value: Any) -> Any:
        if issubclass(self.kind, Tensor):
            return torch.as_tensor(value)
        if self.kind is np.ndarray:
            return Constant(value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value))
        return Constant(self.kind(value)) if self.kind in (int, float, complex, bool, str) else value
