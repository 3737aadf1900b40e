"""Shallow copies of a module that hold other tensors."""

import copy
from collections import OrderedDict
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.utils.parametrize import is_parametrized

from tdfunc._torch import (
    BACKWARD_HOOKS,
    BACKWARD_PRE_HOOKS,
    BUFFERS,
    COMPILED_CALL,
    COMPILED_CHILD,
    FORWARD_HOOKS,
    FORWARD_PRE_HOOKS,
    MODULES,
    PARAMETERS,
    TRANSIENT_BUFFERS,
    caches_parametrizations,
)
from tdfunc.modules.references import ATOMS, Rebinder
from tdfunc.modules.state import LAZY, module_tensors

M = TypeVar("M", bound=Module)

#: Whether torch.compile can read a module's `__dict__`. If not, it runs the call uncompiled, or raises.
COMPILER_COPIES_MODULES = torch.__version__ >= "2.13"
#: The attributes that every module has.
STANDARD = frozenset(vars(Module()))
HOOKS = (FORWARD_PRE_HOOKS, FORWARD_HOOKS, BACKWARD_PRE_HOOKS, BACKWARD_HOOKS)


def _is_sizes(value: object) -> bool:
    """Whether `value` is a tuple of ints, such as a kernel size, which cannot refer to the module."""
    return type(value) is tuple and all([type(x) is int for x in value])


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

    def __init__(self, module: Module, replaced: dict[int, Any], clone_buffers: bool = True) -> None:
        if not COMPILER_COPIES_MODULES and torch.compiler.is_compiling():
            raise RuntimeError(
                "torch.compile needs torch 2.13 to trace nn.call or an Ensemble. Use tdfunc.jit instead."
            )
        self.replaced, self.clone_buffers = replaced, clone_buffers
        self.layers: list[Module] = []
        self._cloned: set[int] = set()
        self._to_rebind: list[tuple[Module, list[str]]] = []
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
            if name not in STANDARD and type(value := state[name]) not in ATOMS and not _is_sizes(value):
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
            new_parameters[key] = replaced.get(id(x), x)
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
            value = state[name]
            state[name] = None if name == COMPILED_CALL else rebinder.attribute(value, f"{type(layer).__name__}.{name}")
            if isinstance(value, Tensor) and state[name] is value:
                state[name] = self._writable(value)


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
        state.update({name: state[name].copy() for name in STANDARD if isinstance(state.get(name), OrderedDict)})
        if memo is not None and COMPILED_CHILD not in state[MODULES]:
            for name in [name for name in state.keys() - STANDARD if type(state[name]) not in ATOMS]:
                state[name] = _copied(state[name], memo)
    return binding.module  # type: ignore[return-value]
