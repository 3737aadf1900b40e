"""Pointing what a copied module holds (methods, closures, lists, helper objects) at the copy."""

import functools
import gc
import logging
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from tdfunc import _torch
from tdfunc.transforms.bytecode import names_used_by

#: Types whose values hold nothing.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
#: Where a search for references stops.
_NOT_SEARCHED = (Tensor, type, ModuleType, CodeType, logging.Logger)


class Refused:
    """Takes the place of an attribute that would lead to the old weights. Any use raises."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(self._message)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(x for x in _torch.torch_pytree.tree_leaves((args, kwargs)) if isinstance(x, cls))._refuse()

    __call__ = __getitem__ = __iter__ = __len__ = __bool__ = __float__ = __neg__ = __pow__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse


def _named_globals(fn: FunctionType) -> dict[str, Any]:
    """The modules and tensors that a function reads from its globals."""
    scope, names = fn.__globals__, names_used_by(fn.__code__, "LOAD_GLOBAL")
    return {name: scope[name] for name in names if isinstance(scope.get(name), (Module, Tensor))}


def _referents(value: Any) -> list[Any]:
    """The objects to which `value` refers directly."""
    if type(value) is FunctionType:
        if (inner := _torch.uncompiled(value)) is not value:
            return [inner]
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *_named_globals(value).values()]
    if type(value) in weakref.ProxyTypes:
        return [getattr(value.__repr__, "__self__", None)]
    if isinstance(value, weakref.ref):
        return [value()]
    return [] if isinstance(value, _NOT_SEARCHED) else gc.get_referents(value)


@_torch.untraced
def _reaches(value: Any, targets: Container[int], clean: set[int] | None, *sources: Tensor) -> bool:
    """Whether `value` leads to an id in `targets`, or a view of `sources`. `clean` gathers the ids that do not."""
    seen, stack = set(), [value]
    while stack:
        value = stack.pop()
        if type(value) in ATOMS or id(value) in seen or id(value) in (clean or ()):
            continue
        if id(value) in targets or (isinstance(value, Tensor) and any(_torch.is_alias(value, x) for x in sources)):
            return True
        seen.add(id(value))
        stack += _referents(value)
    if clean is not None:
        clean |= seen
    return False


@_torch.untraced
def is_derived(tensor: Tensor, *sources: Tensor) -> bool:
    """Whether `tensor` shares memory with one of `sources`, or autograd knows that it was computed from one."""
    ids, seen, stack = {id(x) for x in sources}, set(), [tensor.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            if id(getattr(node, "variable", None)) in ids:
                return True
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return any(_torch.is_alias(tensor, x) for x in sources)


def _is_plain_object(value: Any) -> bool:
    """Whether all that `value` holds is in its `__dict__`."""
    kind: Any = type(value)
    plain = kind.__new__ is object.__new__ and kind not in weakref.ProxyTypes and not getattr(kind, "__slots__", ())
    return plain and hasattr(value, "__dict__")


@_torch.untraced
def _holds_derived(value: Any, *sources: Tensor) -> bool:
    """Whether containers and plain objects lead to a derived tensor. Functions, such as hooks, are not searched."""
    seen, stack = set(), [value]
    while stack:
        value = stack.pop()
        if type(value) in ATOMS or id(value) in seen or isinstance(value, Module):
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            if value.grad_fn is not None and is_derived(value, *sources):
                return True
        elif type(value) in (list, tuple, dict):
            stack += value.values() if type(value) is dict else value
        elif _is_plain_object(value):
            stack += vars(value).values()
    return False


def _has_identity(value: Any) -> bool:
    """Whether `id(value)` can be asked, which the compiler allows only for instances of the user's classes."""
    return not torch.compiler.is_compiling() or type(value).__module__ not in ("builtins", "collections", "functools")


class Rebinder:
    """Copies just those values that lead to a replaced module or tensor. All others stay shared.

    Attributes:
        replaced: What stands in for each module and tensor, by id.
        sources: The tensors whose values were replaced. Views of them are refused.
    """

    def __init__(self, replaced: dict[int, Any], sources: list[Tensor]) -> None:
        self.replaced, self.sources = replaced, sources
        self.copies: dict[int, Any] = {}
        self.clean: set[int] = set()

    def leads_back(self, value: Any) -> bool:
        """Whether `value` leads to something replaced. While compiling, containers are opened in traced code."""
        kind = type(value)
        if kind in ATOMS:
            return False
        if isinstance(value, (Tensor, Module)) and id(value) in self.replaced:
            return True
        if not torch.compiler.is_compiling():
            return _reaches(value, self.replaced, self.clean, *self.sources)
        if kind in (tuple, list, dict, OrderedDict):
            return any([self.leads_back(x) for x in (value.values() if isinstance(value, dict) else value)])
        if isinstance(value, MethodType):
            return self.leads_back(value.__self__) or self.leads_back(value.__func__)
        if isinstance(value, functools.partial):
            return self.leads_back([value.func, value.args, value.keywords])
        return _reaches(value, tuple(self.replaced), None, *self.sources)

    def rebind(self, value: Any, name: str) -> Any:
        """`value`, or a copy that leads to the replacements. `name` says where the module holds it."""
        if not self.leads_back(value):
            return value
        if isinstance(value, (Tensor, Module)) and id(value) in self.replaced:
            return self.replaced[id(value)]
        if not _has_identity(value):
            return self._copy(value, name)
        if id(value) not in self.copies:
            self.copies[id(value)] = self._copy(value, name)
        return self.copies[id(value)]

    def attribute(self, value: Any, name: str) -> Any:
        """`rebind` for what a module holds directly. It may have cached results there, and may write there."""
        kind = type(value)
        if isinstance(value, Tensor) and id(value) not in self.replaced and is_derived(value, *self.sources):
            return Refused(
                f"{name} is a view of the module's own tensors or was computed from them, so it would not follow other "
                "ones. Compute it in forward, or detach and clone it."
            )
        if kind is dict and any([self._may_be_stale(x) for x in value.values()]):
            return {self.rebind(key, name): self.attribute(x, name) for key, x in value.items()}
        if kind in (list, tuple) and any([self._may_be_stale(x) for x in value]):
            return kind([self.attribute(x, name) for x in value])
        if not isinstance(value, Tensor) and kind not in (list, tuple, dict) and self._may_be_stale(value):
            return (
                self.copies[id(value)] if id(value) in self.copies else self._copy_object(value, name, self.attribute)
            )
        if self.leads_back(value):
            return self.rebind(value, name)
        return value.copy() if kind in (list, dict, set) else value

    def _may_be_stale(self, value: Any) -> bool:
        """Whether `value` is a tensor, or holds one that was computed from the old weights."""
        if isinstance(value, (Tensor, Module)) or type(value) in ATOMS or not _has_identity(value):
            return isinstance(value, Tensor)
        return _holds_derived(value, *self.sources)

    def _copy_object(self, value: Any, name: str, each: Callable[[Any, str], Any]) -> Any:
        copy = self._remember(value, object.__new__(type(value)))
        copy.__dict__.update({key: each(x, name) for key, x in value.__dict__.items()})
        return copy

    def _remember(self, value: Any, empty_copy: Any) -> Any:
        """Note a copy before it is filled, since its parts may lead back to it."""
        if _has_identity(value):
            self.copies[id(value)] = empty_copy
        return empty_copy

    def _copy(self, value: Any, name: str) -> Any:
        kind = type(value)
        if kind in (tuple, set, frozenset):
            return kind([self.rebind(x, name) for x in value])
        if kind is list:
            copy = self._remember(value, [])
            copy.extend([self.rebind(x, name) for x in value])
            return copy
        if kind in (dict, OrderedDict):
            copy = self._remember(value, kind())
            copy.update({self.rebind(key, name): self.rebind(x, name) for key, x in value.items()})
            return copy
        if kind is MethodType:
            return self.rebind(value.__func__, name).__get__(self.rebind(value.__self__, name))
        if kind is functools.partial:
            fn, args, keywords = [self.rebind(part, name) for part in (value.func, value.args, value.keywords)]
            return functools.partial(fn, *args, **keywords)
        if kind is FunctionType and not torch.compiler.is_compiling():
            return self._copy_function(value, name)
        if kind is weakref.ref:
            return weakref.ref(self.rebind(value(), name))
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return kind._make([self.rebind(x, name) for x in value])
        return self._copy_object(value, name, self.rebind) if _is_plain_object(value) else _refusal(value, name)

    def _copy_function(self, fn: FunctionType, name: str) -> Any:
        if (inner := _torch.uncompiled(fn)) is not fn:
            return self.rebind(inner, name)
        scope = {key: self.rebind(x, name) for key, x in _named_globals(fn).items() if self.leads_back(x)}
        if scope and names_used_by(fn.__code__, "STORE_GLOBAL"):
            return _refusal(fn, name)
        old = fn.__closure__ or ()
        new = [self.copies.setdefault(id(cell), CellType()) if self.leads_back(cell) else cell for cell in old]
        scope = fn.__globals__ | scope if scope else fn.__globals__
        copy = self._remember(fn, FunctionType(fn.__code__, scope, fn.__name__, None, tuple(new)))
        for cell, new_cell in zip(old, new, strict=True):
            if new_cell is not cell:
                new_cell.cell_contents = self.rebind(cell.cell_contents, name)
        copy.__defaults__, copy.__kwdefaults__ = (
            self.rebind(fn.__defaults__, name),
            self.rebind(fn.__kwdefaults__, name),
        )
        copy.__dict__.update({key: self.rebind(x, name) for key, x in fn.__dict__.items()})
        return copy


def _refusal(value: Any, name: str) -> Refused:
    return Refused(
        f"{name} holds a {type(value).__name__} that refers to the module or its tensors, and cannot be pointed at "
        "other tensors. Under torch.compile, that goes for all closures that capture the module. "
        "Use a method, or a hook's `module` argument, instead."
    )
