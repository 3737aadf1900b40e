"""Checking that modules differ only in the values of their tensors, and stacking those."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from tdfunc._torch import COMPILED_CALL, COMPILED_CHILD, MODULES, has_gradient_hooks, uncompiled
from tdfunc.errors import KeyMismatchError, MismatchError, show
from tdfunc.keys import Path
from tdfunc.modules.copy import HOOKS, STANDARD
from tdfunc.modules.references import ATOMS, is_derived
from tdfunc.modules.state import distinct, module_tensors

_MISSING = "nothing"


def _describe(tensors: dict[Path, Tensor]) -> dict[Path, str]:
    first = {id(x): path for path, x in distinct(tensors).items()}
    return {
        path: f"a tie to {show(first[id(x)])}"
        if first[id(x)] != path
        else f"a {type(x).__name__} of {x.dtype}{list(x.shape)} on {x.device} with requires_grad={x.requires_grad}"
        for path, x in tensors.items()
    }


def _compare(first: Mapping[Path, Any], other: Mapping[Path, Any], position: int, remedy: str) -> None:
    for path in [*first, *other]:
        ours, theirs = first.get(path, _MISSING), other.get(path, _MISSING)
        if ours is not theirs and ours != theirs:
            raise (MismatchError if path in first and path in other else KeyMismatchError)(
                f"member {position} differs from member 0 at {show(path)}: it has {str(theirs)[:200]}, against "
                f"{str(ours)[:200]}. {remedy}"
            )


def stack_tensors(members: Sequence[Module]) -> dict[Path, Tensor]:
    """The members' parameters and buffers, stacked. A tied one is one tensor under each of its keys."""
    if not members:
        raise ValueError("there are no members. Give at least one module.")
    tensors = [module_tensors(member) for member in members]
    first = _describe(tensors[0])
    for i, other in enumerate(tensors[1:], 1):
        _compare(first, _describe(other), i, "Build all members alike.")
    stacked: dict[int, Tensor] = {}
    for path, x in distinct(tensors[0]).items():
        values = torch.stack([each[path].detach() for each in tensors]).contiguous()
        stacked[id(x)] = Parameter(values, x.requires_grad) if isinstance(x, Parameter) else values
    return {path: stacked[id(x)] for path, x in tensors[0].items()}


class _ByValue:
    """A tensor that compares by value."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: Any) -> bool:
        a, b = self.tensor, getattr(other, "tensor", None)
        return a is b or (isinstance(b, Tensor) and (a.is_meta or torch.equal(a, b)))

    def __repr__(self) -> str:
        return repr(self.tensor)


class _Settings:
    """All that a module holds besides parameters and buffers, in a form that compares across members."""

    def __init__(self, module: Module, common: set[type]) -> None:
        layers = {tuple(name.split(".")) if name else (): x for name, x in module.named_modules(remove_duplicate=False)}
        tensors = module_tensors(module)
        self.tensors = list(tensors.values())
        self.seen: dict[int, Any] = {id(x): f"its {'.'.join(path)}" for path, x in (layers | tensors).items()}
        self.alive: list[Any] = []  # so that the ids in `seen` are not reused
        self.found: dict[Path, Any] = {}
        for path, layer in layers.items():
            state = vars(layer) | {"training": layer.training}
            self.found[(*path, "__class__")] = type(layer).__qualname__
            for kind in [kind for kind in type(layer).__mro__ if kind not in common]:  # classes can share a name
                own = {name: x for name, x in vars(kind).items() if name == "__call__" or not name.startswith("__")}
                self.found |= {(*path, f"{kind.__name__}.{name}"): self.summary(x) for name, x in own.items()}
            names = [] if COMPILED_CHILD in state[MODULES] else sorted(state.keys() - STANDARD - {COMPILED_CALL})
            for name in (*names, "training", *HOOKS):
                self.found[(*path, name)] = self.summary(list(state[name].values()) if name in HOOKS else state[name])

    def summary(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return repr(value)
        if id(value) not in self.seen:
            self.alive.append(value)
            self.seen[id(value)] = "itself"
            self.seen[id(value)] = self._summarize(value)
        return self.seen[id(value)]

    def _summarize(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return "a derived tensor" if is_derived(value, *self.tensors) else _ByValue(value)
        if isinstance(value, (list, tuple)):
            return [self.summary(x) for x in value]
        if isinstance(value, (set, frozenset)):
            return sorted(str(self.summary(x)) for x in value)
        if isinstance(value, dict):
            return self.summary(list(value.items()))
        if isinstance(value, MethodType):
            return self.summary([value.__func__, value.__self__])
        if isinstance(value, functools.partial):
            return self.summary([value.func, value.args, value.keywords])
        if isinstance(value, FunctionType):
            cells = [] if uncompiled(value) is not value else [c.cell_contents for c in value.__closure__ or ()]
            return value.__code__, self.summary([cells, value.__defaults__, value.__kwdefaults__])
        if isinstance(value, (staticmethod, classmethod)):
            return self.summary(value.__func__)
        if hasattr(value, "__name__"):  # a class or a builtin
            return value.__name__
        if hasattr(value, "tolist"):  # NumPy
            return repr(value.tolist())
        state = getattr(value, "__dict__", None)
        if state is None:  # a slice, a range, an object with slots: what pickle would keep of it
            with contextlib.suppress(TypeError, RuntimeError):
                state = [list(x) if isinstance(x, Iterator) else x for x in value.__reduce_ex__(2)[1:]]
        return type(value).__qualname__, self.summary(state)


def refuse_gradient_hooks(module: Module) -> None:
    """Refuse a module whose tensors have hooks, since copies of them would not."""
    for path, x in module_tensors(module).items():
        if has_gradient_hooks(x):
            raise ValueError(
                f"{show(path)} has a gradient hook, which an ensemble would lose. Remove it, and register one on the "
                "stacked parameter in ensemble.params."
            )


def check_settings(members: Sequence[Module]) -> None:
    """Refuse members that would compute differently with equal tensors, since all will run as the first does."""
    for member in members:
        refuse_gradient_hooks(member)
    common = set.intersection(*[{kind for x in member.modules() for kind in type(x).__mro__} for member in members])
    first = _Settings(members[0], common).found
    for i, member in enumerate(members[1:], 1):
        remedy = "All members run the code of the first. Make them alike, or keep the difference in a buffer."
        _compare(first, _Settings(member, common).found, i, remedy)
