"""Shallow copies of a module that hold other tensors, with all that it holds pointed at the copy."""

import contextlib
import copy
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.utils.parametrize import is_parametrized

from tdfunc import _torch
from tdfunc._torch import (
    BUFFERS,
    COMPILED_CALL,
    COMPILED_CHILD,
    HOOKS,
    MODULE_ATTRIBUTES,
    MODULES,
    PARAMETERS,
    TRANSIENT_BUFFERS,
    caches_parametrizations,
)
from tdfunc.core.contents import ATOMS, attributes_of, held_by, search, set_attributes
from tdfunc.keys import Path
from tdfunc.modules.parameters import LAZY, module_tensors
from tdfunc.tracing.bytecode import globals_read_by, sets_globals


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
    scope, names = fn.__globals__, globals_read_by(fn.__code__)
    return {name: scope[name] for name in names if isinstance(scope.get(name), (Module, Tensor))}


def _held_or_named(value: Any) -> list[Any]:
    is_function = type(value) is FunctionType and _torch.uncompiled(value) is value
    return [*held_by(value), *_named_globals(value).values()] if is_function else held_by(value)


@_torch.untraced
def _reaches(value: Any, targets: Container[int], clean: dict[int, Any] | None, *sources: Tensor) -> bool:
    """Whether `value` leads to an id in `targets`, or a view of `sources`. `clean` gathers what does not, by id."""
    passed = {}
    for item in search(value, lambda item: id(item) in (clean or ()), _held_or_named):
        if id(item) in targets or (issubclass(type(item), Tensor) and any(_torch.is_alias(item, x) for x in sources)):
            return True
        passed[id(item)] = item
    if clean is not None:
        clean |= passed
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
    """Whether all that `value` holds is in its attributes."""
    kind: Any = type(value)
    has_attributes = kind not in weakref.ProxyTypes and (hasattr(value, "__dict__") or hasattr(kind, "__slots__"))
    return has_attributes and kind.__new__ is object.__new__


@_torch.untraced
def _holds_derived(value: Any, *sources: Tensor) -> bool:
    """Whether containers and plain objects lead to a derived tensor. Functions, such as hooks, are not searched."""

    def skip(item: Any) -> bool:
        is_searched = type(item) in (list, tuple, dict) or issubclass(type(item), Tensor) or _is_plain_object(item)
        return not is_searched or isinstance(item, Module)

    return any(isinstance(x, Tensor) and x.grad_fn and is_derived(x, *sources) for x in search(value, skip))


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
        self.clean: dict[int, Any] = {}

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
        if kind is list and not torch.compiler.is_compiling() and ATOMS.issuperset(map(type, value)):
            return value.copy()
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
        if torch.compiler.is_compiling():
            copy.__dict__.update({key: each(x, name) for key, x in value.__dict__.items()})
        else:
            set_attributes(copy, {key: each(x, name) for key, x in attributes_of(value).items()})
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
        if scope and sets_globals(fn.__code__):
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


M = TypeVar("M", bound=Module)

#: Whether torch.compile can read a module's `__dict__`. If not, it runs the call uncompiled, or raises.
COMPILER_COPIES_MODULES = torch.__version__ >= "2.13"


def _is_sizes(value: object) -> bool:
    """Whether `value` is a tuple of ints, such as a kernel size, which cannot refer to the module."""
    return type(value) is tuple and all([type(x) is int for x in value])


def _contents(holder: Any) -> list[Any] | None:
    """What a list, dict or plain object holds just now, or `None` for anything that code cannot store into."""
    if isinstance(holder, (list, dict)):
        return list(holder.values() if isinstance(holder, dict) else holder)
    return list(attributes_of(holder).values()) if _is_plain_object(holder) else None


def _lost_results(holder: object, verb: str) -> RuntimeError:
    return RuntimeError(
        f"a hook {verb} a {type(holder).__name__} that also refers to the module, and so is copied with it for each "
        "call. The results would be lost. Collect them in a list or dict of their own, which holds no layer or weight."
    )


def _separate_parametrized_classes(layers: list[Any]) -> None:
    """Give each parametrized copy a class of its own. With the original's, they would share cached weights."""
    for layer in filter(is_parametrized, layers):
        kind, state = type(layer), dict(vars(type(layer)))
        for name in layer.parametrizations:
            state[name] = state[name].getter(lambda self, name=name: self.parametrizations[name]())
        layer.__class__ = type(kind.__name__, kind.__bases__, state)


class Binding:
    """One copy of a module and its descendants. What its `forward` assigns, writes or registers stays in the copy.

    Attributes:
        replaced: What stands in for each tensor and module of the original, by id.
        layers: The copies of all modules.
        module: The copy of the root.
    """

    def __init__(
        self, module: Module, replaced: dict[int, Any], clone_buffers: bool = True, clone_parameters: bool = False
    ) -> None:
        if not COMPILER_COPIES_MODULES and torch.compiler.is_compiling():
            raise RuntimeError(
                "torch.compile needs torch 2.13 to trace nn.call or an Ensemble. Use tdfunc.jit instead."
            )
        self.replaced, self.clone_buffers, self.clone_parameters = replaced, clone_buffers, clone_parameters
        self.layers: list[Module] = []
        self._cloned: set[int] = set()
        self._to_rebind: list[tuple[Module, list[str]]] = []
        #: The copies that only hooks lead to, each with the name of those hooks' table and with its `_contents`.
        self.held_by_hooks: list[tuple[str, Any, list[Any]]] = []
        given = set(replaced)
        self.module = self._copy(module)
        if caches_parametrizations():
            _separate_parametrized_classes(self.layers)
        if self._to_rebind:
            tensors = module_tensors(module).values()
            replaced.update({id(x): x for x in tensors if id(x) not in replaced})
            sources = [x for x in tensors if id(x) in given]
            if torch.compiler.is_compiling():  # a buffer may be a traced value, which cannot be inspected
                sources = [x for x in sources if isinstance(x, Parameter)]
            rebinder = Rebinder(replaced, sources)
            for layer, names in self._to_rebind:
                self._rebind(layer, names, rebinder)

    def shared_parameters(self) -> dict[Path, Tensor]:
        """The parameters of the copy that are the caller's or the original's own memory."""
        private = {id(self.replaced[key]) for key in self._cloned}
        found = module_tensors(self.module, (PARAMETERS,), allow_lazy=True)
        return {path: x for path, x in found.items() if id(x) not in private and not isinstance(x, LAZY)}

    def _writable(self, x: Any) -> Any:
        """The replacement for a tensor that `forward` may write into."""
        if x is None:
            return None
        if self.clone_buffers and id(x) not in self._cloned:
            self._cloned.add(id(x))
            self.replaced[id(x)] = self.replaced.get(id(x), x).clone()
        return self.replaced.get(id(x), x)

    def _copy(self, module: Module) -> Module:
        replaced, state = self.replaced, module.__dict__.copy()
        parameters, buffers, children = state[PARAMETERS], state[BUFFERS], state[MODULES]
        if not isinstance(parameters, dict):
            raise TypeError(f"a {type(module).__name__} keeps its tensors outside Python. Use the unscripted module.")
        layer = replaced[id(module)] = object.__new__(type(module))
        self.layers.append(layer)
        names = []
        for name in state:
            if name not in MODULE_ATTRIBUTES and type(value := state[name]) not in ATOMS and not _is_sizes(value):
                names.append(name)
        for name in HOOKS:
            if state[name]:
                names.append(name)
            state[name] = state[name].copy() if state[name] else OrderedDict()
        if names:
            self._to_rebind.append((layer, names))
        if state.get("max_norm") is not None:  # embeddings then rescale their rows in place
            self._writable(parameters.get("weight"))
        state[PARAMETERS], state[BUFFERS], state[MODULES] = new_parameters, new_buffers, new_children = {}, {}, {}
        for key, x in parameters.items():
            new_parameters[key] = self._writable(x) if self.clone_parameters else replaced.get(id(x), x)
        for key, x in buffers.items():
            new_buffers[key] = x if isinstance(x, LAZY) else self._writable(x)
        for key, x in children.items():
            new_children[key] = None if x is None else replaced[id(x)] if id(x) in replaced else self._copy(x)
        state[TRANSIENT_BUFFERS] = state[TRANSIENT_BUFFERS].copy()
        layer.__dict__.update(state)
        return layer

    def _rebind(self, layer: Module, names: list[str], rebinder: Rebinder) -> None:
        state = layer.__dict__
        if COMPILED_CHILD in state[MODULES]:  # the copy runs uncompiled
            state["forward"] = state[MODULES][COMPILED_CHILD].__call__
            names = [name for name in names if name in HOOKS]
        for name in names:
            value, known = state[name], len(rebinder.copies)
            state[name] = None if name == COMPILED_CALL else rebinder.attribute(value, f"{type(layer).__name__}.{name}")
            if isinstance(value, Tensor) and state[name] is value:
                state[name] = self._writable(value)
            if name in HOOKS and not torch.compiler.is_compiling():
                for holder in list(rebinder.copies.values())[known:]:
                    if holder is not state[name] and (contents := _contents(holder)) is not None:
                        self.held_by_hooks.append((name, holder, contents))

    @contextlib.contextmanager
    def checking_hooks(self) -> Iterator[None]:
        """A block that raises if a hook stores into a copy, which nobody will see again."""
        for name, holder, _ in self.held_by_hooks:
            if name in (_torch.BACKWARD_HOOKS, _torch.BACKWARD_PRE_HOOKS) and torch.is_grad_enabled():
                raise _lost_results(holder, "for the backward pass could store into")
        yield
        for _, holder, before in self.held_by_hooks:
            if list(map(id, _contents(holder) or ())) != list(map(id, before)):
                raise _lost_results(holder, "has stored into")


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy, or `value` itself if it has none, like a lock, a file or an activation."""
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)  # a temporary memo would leave its own id behind, to be reused later
    except (TypeError, RuntimeError):
        for key in list(memo)[known:]:  # forget the parts that were only half copied
            del memo[key]
        return value


def independent_copy(module: M, replaced: dict[int, Tensor], memo: dict[int, Any] | None = None) -> M:
    """A copy with other tensors that may outlive a call. With a deep copy's `memo`, attributes are copied too."""
    binding = Binding(module, replaced, clone_buffers=False)
    _separate_parametrized_classes(binding.layers)
    if memo is not None:
        memo.update(replaced | {id(x): x for x in replaced.values()})
    for layer in binding.layers:
        state = layer.__dict__
        state.update(
            {name: state[name].copy() for name in MODULE_ATTRIBUTES if isinstance(state.get(name), OrderedDict)}
        )
        if memo is not None and COMPILED_CHILD not in state[MODULES]:
            for name in [name for name in state.keys() - MODULE_ATTRIBUTES if type(state[name]) not in ATOMS]:
                state[name] = _copied(state[name], memo)
    return binding.module  # type: ignore[return-value]
