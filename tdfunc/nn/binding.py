"""Shallow copies of a module that hold other tensors."""

from collections import OrderedDict
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from tdfunc.core.private import (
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
)
from tdfunc.nn.references import ATOMS, Rebinder, Refused, is_derived
from tdfunc.nn.state import LAZY, held

M = TypeVar("M", bound=Module)

#: The attributes that every module has.
STANDARD = frozenset(vars(Module()))
HOOKS = (FORWARD_PRE_HOOKS, FORWARD_HOOKS, BACKWARD_PRE_HOOKS, BACKWARD_HOOKS)


class Binding:
    """One copy of a module and its descendants. What its `forward` assigns or registers stays in the copy.

    Attributes:
        replaced: What stands in for each tensor and module of the original, by id. Buffers are always cloned.
        twins: The copies of all modules.
        module: The copy of the root.
    """

    def __init__(self, module: Module, replaced: dict[int, Any], clone_buffers: bool = True) -> None:
        self.replaced, self.clone_buffers = replaced, clone_buffers
        self.twins: list[Module] = []
        self._cloned: set[int] = set()
        self._holders: list[tuple[Module, list[str]]] = []
        self._original, self._given = module, list(replaced)
        self.module = self._copy(module)
        if self._holders:
            rebinder = Rebinder(replaced)
            for twin, names in self._holders:
                self._rebind(twin, names, rebinder)

    def _writable(self, x: Any) -> Any:
        """The replacement for a tensor that `forward` may write into."""
        if x is None:
            return None
        if self.clone_buffers and id(x) not in self._cloned:
            self._cloned.add(id(x))
            self.replaced[id(x)] = self.replaced.get(id(x), x).clone()
        return self.replaced.get(id(x), x)

    def _copy(self, module: Module) -> Module:
        replaced, state = self.replaced, dict(module.__dict__)
        own, kept, children = state[PARAMETERS], state[BUFFERS], state[MODULES]
        if not isinstance(own, dict):
            raise TypeError(f"a {type(module).__name__} keeps its tensors outside Python. Use the unscripted module.")
        twin = replaced[id(module)] = object.__new__(type(module))
        self.twins.append(twin)
        names = [name for name in state.keys() - STANDARD if type(state[name]) not in ATOMS]
        for name in HOOKS:
            if state[name]:
                names.append(name)
        if names:
            if any([isinstance(x, LAZY) for x in (*own.values(), *kept.values())]):
                held(self._original)  # raises, with the key
            self._holders.append((twin, names))
        if "max_norm" in state and state["max_norm"] is not None:  # embeddings then rescale their rows in place
            self._writable(own.get("weight"))
        state[PARAMETERS] = {key: replaced.get(id(x), x) for key, x in own.items()} if own else {}
        state[BUFFERS] = {key: self._writable(x) for key, x in kept.items()} if kept else {}
        state[MODULES] = copies = {}
        for key, child in children.items():
            copies[key] = None if child is None else replaced[id(child)] if id(child) in replaced else self._copy(child)
        state[TRANSIENT_BUFFERS] = state[TRANSIENT_BUFFERS].copy()
        state[FORWARD_HOOKS] = state[FORWARD_HOOKS].copy()
        state[FORWARD_PRE_HOOKS] = state[FORWARD_PRE_HOOKS].copy()
        twin.__dict__.update(state)
        return twin

    def _rebind(self, twin: Module, names: list[str], rebinder: Rebinder) -> None:
        state = twin.__dict__
        if COMPILED_CHILD in state[MODULES]:  # the copy runs uncompiled
            state["forward"] = state[MODULES][COMPILED_CHILD].__call__
            names = [name for name in names if name in HOOKS]
        for name in names:
            value, label = state[name], f"{type(twin).__name__}.{name}"
            if name == COMPILED_CALL:
                state[name] = None
            elif isinstance(value, Tensor) and id(value) not in self.replaced:
                state[name] = self._plain_tensor(value, label)
            elif type(value) is not tuple or not all([type(x) in ATOMS for x in value]):
                if rebinder.leads_back(value):
                    state[name] = rebinder.rebind(value, label)
                elif type(value) in (list, dict, set):
                    state[name] = value.copy()

    def _plain_tensor(self, value: Tensor, label: str) -> Any:
        """A tensor that is neither a parameter nor a buffer."""
        sources = [x for x in held(self._original).values() if id(x) in self._given]
        if torch.compiler.is_compiling():  # the others are values in the graph
            sources = [x for x in sources if isinstance(x, Parameter)]
        if not is_derived(value, *sources):
            return self._writable(value)
        return Refused(
            f"{label} is a view of the module's own tensors or was computed from them, so it would not follow other "
            "ones. Compute it in forward, or detach and clone it."
        )


def standalone(module: M, replaced: dict[int, Tensor]) -> M:
    """A copy with other tensors that is fit to be kept: it shares no table of hooks with `module`."""
    binding = Binding(module, replaced, clone_buffers=False)
    for twin in binding.twins:
        state = twin.__dict__
        state.update({name: state[name].copy() for name in STANDARD if isinstance(state[name], OrderedDict)})
    return binding.module  # type: ignore[return-value]
