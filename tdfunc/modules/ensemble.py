"""Many modules of one structure, run as one."""

import contextlib
import copy
import functools
import operator
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from tdfunc import _torch
from tdfunc._torch import COMPILED_CALL, COMPILED_CHILD, HOOKS, MODULE_ATTRIBUTES, MODULES, has_gradient_hooks
from tdfunc.core.contents import ATOMS, Opaque, attributes_of, held_by
from tdfunc.core.node import Node
from tdfunc.core.traverse import entries_of, from_paths
from tdfunc.errors import KeyMismatchError, MismatchError, show
from tdfunc.keys import Path
from tdfunc.modules.call import bind, is_plain
from tdfunc.modules.copies import independent_copy, is_derived
from tdfunc.modules.parameters import distinct, module_tensors
from tdfunc.modules.recurrent import keep_unflattened
from tdfunc.random.keying import split
from tdfunc.random.redirect import key_in_use, use
from tdfunc.transforms.stacking import stack_outputs
from tdfunc.transforms.vmap import Dims, mapped_size, rows_at, vmap
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.tree.pytrees import leaves_of, map_structure, protected
from tdfunc.tree.reading import MISSING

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
            names = (
                [] if COMPILED_CHILD in state[MODULES] else sorted(state.keys() - MODULE_ATTRIBUTES - {COMPILED_CALL})
            )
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
        if isinstance(value, FunctionType):
            return value.__code__, self.summary(held_by(value))
        if isinstance(value, (CellType, MethodType, functools.partial, staticmethod, classmethod)):
            return self.summary(held_by(value))
        if isinstance(value, Opaque):
            return type(value).__name__
        if isinstance(value, (type, ModuleType, BuiltinFunctionType)):
            return value.__name__
        if hasattr(value, "tolist"):  # NumPy
            return repr(value.tolist())
        state: Any = attributes_of(value)
        if not state:  # a slice, a deque: what pickle would keep of it
            with contextlib.suppress(TypeError, RuntimeError):
                state = [list(x) if isinstance(x, Iterator) else x for x in value.__reduce_ex__(2)[1:]]
        return type(value).__qualname__, getattr(value, "__name__", None), self.summary(state)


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


_VMAP_ERRORS = re.compile("vmap|batching rule|functorch|have storage|BatchedTensor", re.IGNORECASE)


def _shared_string(first: Any, stacked: Any) -> Any:
    """vmap passes a string on as it is, since all members run the same code. So does the loop."""
    if not isinstance(first, str):
        return stacked
    if len(set(stacked.tolist())) > 1:
        raise MismatchError(f"the members returned different strings, {stacked.tolist()}. Return a tensor instead.")
    return first


def _refuse_number(value: Any) -> None:
    if isinstance(value, (int, float, complex)):
        raise TypeError(
            f"a member returned the {type(value).__name__} {value}, which cannot be stacked. Return a tensor."
        )


def _cloned(inputs: Any) -> Any:
    """Copies of the tensors and trees in `inputs`. One that is given twice is copied once."""
    copies: dict[int, Any] = {}

    def clone(x: Any) -> Any:
        if isinstance(x, (Tensor, Tree)) and id(x) not in copies:
            copies[id(x)] = x.clone()
        return copies.get(id(x), x)

    return map_structure(clone, inputs)


def _loop(fn: Callable[..., Any], in_dims: Any, *args: Any) -> Any:
    """What `vmap(fn, in_dims)(*args)` gives, row by row."""
    rows = range(mapped_size(args, in_dims))
    outputs = [fn(*protected(map_structure(functools.partial(rows_at, index=i), args, in_dims))) for i in rows]
    return map_structure(_shared_string, outputs[0], stack_outputs(outputs))


def _explain(error: Exception, module: Module) -> None:
    """If vmap caused `error`, raise one that names the innermost layer that was running."""
    if not _VMAP_ERRORS.search(str(error)):
        return
    names = {id(layer): f"layer {name!r} ({type(layer).__name__})" for name, layer in module.named_modules() if name}
    running = [names.get(id(frame.f_locals.get("self"))) for frame, _ in traceback.walk_tb(error.__traceback__)]
    culprit = next(filter(None, reversed(running)), type(module).__name__)
    raise RuntimeError(f"{culprit} cannot run under vmap. Pass vectorize=False to loop over the members. {error}")


def _unchanged(old: Tensor, new: Tensor) -> bool:
    """Whether a buffer kept its values. This is checked only under a transform, which may refuse to write into it."""
    if torch.compiler.is_compiling() or not _torch.is_transformed():
        return False
    old, new = torch.func.debug_unwrap(old), torch.func.debug_unwrap(new)
    return old.shape == new.shape and torch.equal(old, new)


class Ensemble(Module):
    """Modules of one structure as a single module, whose parameters and buffers are theirs, stacked.

    >>> ensemble = tdfunc.nn.Ensemble([torch.nn.Linear(4, 2) for _ in range(3)])
    >>> ensemble(torch.ones(5, 4)).shape, ensemble(torch.ones(3, 5, 4), in_dims=0).shape
    (torch.Size([3, 5, 2]), torch.Size([3, 5, 2]))
    >>> ensemble.params["weight"].shape, ensemble.member(0).weight.shape
    (torch.Size([3, 2, 4]), torch.Size([2, 4]))

    Outputs, gradients and running statistics are those of the members in a loop, and each draws its own random
    numbers: inside `random.use`, from a key of its own. Tied weights stay tied, and frozen ones frozen.

    Args:
        members: Modules that differ only in the values of their parameters and buffers, which are copied.
        in_dims: As for `tdfunc.vmap`, the dim that goes over the members. By default they share all arguments. One
            dim is for all, keyword arguments included. A tuple has one for each positional argument, and keyword
            arguments are then shared. A call may override it.
        chunk_size: Run this many members at a time, to bound memory.
        vectorize: With `False`, loop over the members. That suits any module.

    Attributes:
        stacked: A copy of the first member that holds the stacked tensors. Freeze its layers or set their mode.
    """

    def __init__(
        self, members: Iterable[Module], *, in_dims: Dims = None, chunk_size: int | None = None, vectorize: bool = True
    ) -> None:
        super().__init__()
        if isinstance(members, Module) and not isinstance(members, torch.nn.ModuleList):
            raise TypeError(f"Ensemble takes a list of modules, not one {type(members).__name__}.")
        if chunk_size is not None and chunk_size < 1:
            raise ValueError(f"chunk_size is None or at least 1, not {chunk_size}.")
        members = list(members)
        tensors = stack_tensors(members)
        check_settings(members)
        self.stacked = independent_copy(
            members[0], {id(x): tensors[path] for path, x in module_tensors(members[0]).items()}
        )
        for layer in self.stacked.modules():
            keep_unflattened(layer)
        self.size, self.in_dims, self.chunk_size, self.vectorize = len(members), in_dims, chunk_size, vectorize
        self.training = members[0].training
        self._plain = all(is_plain(x) and not getattr(x, "inplace", False) for x in self.stacked.modules())

    def __len__(self) -> int:
        return self.size

    def extra_repr(self) -> str:
        return f"size={self.size}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Python's own copy would leave the closures that a member holds pointing at this ensemble.
        return independent_copy(self, {id(x): copy.deepcopy(x, memo) for x in module_tensors(self).values()}, memo)

    @property
    def params(self) -> Tree:
        """The stacked parameters themselves, under a member's keys, with a row for each member.

        It is a locked `TensorDict`, which follows training. For a snapshot, call its `freeze()`.
        """
        tensors = distinct(module_tensors(self.stacked, (_torch.PARAMETERS,)))
        return from_paths(FrozenTensorDict, tensors, (self.size,)).thaw(copy=False).lock_()

    def member(self, index: int) -> Module:
        """One member as a module of its own.

        Args:
            index: The member's position, from either end.

        Returns:
            A module with a copy of that member's current tensors.
        """
        if not -self.size <= operator.index(index) < self.size:
            raise IndexError(f"there is no member {index} in an ensemble of {self.size}.")
        rows = {}
        for x in distinct(module_tensors(self.stacked)).values():
            row = x.detach()[index].clone()
            rows[id(x)] = Parameter(row, x.requires_grad) if isinstance(x, Parameter) else row
        module = independent_copy(self.stacked, rows, {})
        for layer in module.modules():
            keep_unflattened(layer, False)
        return module

    def forward(self, *args: Any, in_dims: Any = MISSING, **kwargs: Any) -> Any:
        """Run all members.

        Args:
            args: The members' arguments.
            in_dims: Overrides the constructor's `in_dims` for this call.
            kwargs: Their keyword arguments.

        Returns:
            The members' outputs, stacked along a new first dim.
        """
        in_dims = self.in_dims if in_dims is MISSING else in_dims
        is_one_dim = isinstance(in_dims, (int, str))
        input_dims = in_dims, {name: in_dims if is_one_dim and leaves_of(x) else None for name, x in kwargs.items()}
        if in_dims is not None and (size := mapped_size((args, kwargs), input_dims)) != self.size:
            raise MismatchError(f"in_dims={in_dims} gives {size} inputs to {self.size} members. Use None to share one.")
        tensors = {".".join(path): x for path, x in distinct(module_tensors(self.stacked)).items()}
        buffers = distinct(module_tensors(self.stacked, (_torch.BUFFERS,)))

        def run(row: Node, key: Any, call: tuple[Any, Any] | None = None) -> tuple[Any, Node]:
            call = call or (protected(args), protected(kwargs) if kwargs else {})
            replaced = {id(x): entries_of(row)[name] for name, x in tensors.items()}
            module, member = bind(self.stacked, replaced, call, is_pure=False)
            inputs, keywords = call
            if not self._plain and (self.chunk_size or not self.vectorize):  # a member may write into its input
                inputs, keywords = _cloned((inputs, keywords))
            try:
                with contextlib.nullcontext() if key is None else use(key):
                    output = member(*inputs, **keywords)
            except RuntimeError as error:
                if self.vectorize:
                    _explain(error, module)
                raise
            if not isinstance(output, Tensor):
                map_structure(_refuse_number, output)
            after = module_tensors(module, (_torch.BUFFERS,)) if buffers else {}
            return output, FrozenTensorDict._make({".".join(path): after[path] for path in buffers}, ())

        rows = FrozenTensorDict._make(tensors, (self.size,))
        shared_key = None if torch.compiler.is_compiling() else key_in_use()
        keys = None if shared_key is None else split(shared_key, self.size)
        dims: Any = (0, 0, input_dims)
        if self.vectorize:
            # Inputs that all members share are closed over, which spares vmap a walk over them.
            given, dims = ((rows, keys), 0) if in_dims is None else ((rows, keys, (args, kwargs)), dims)
            output, new = vmap(run, dims, randomness="different", chunk_size=self.chunk_size)(*given)
        else:
            output, new = _loop(run, dims, rows, keys, (args, kwargs))
        for key, value in entries_of(new).items():
            if tensors[key].shape != value.shape:
                raise MismatchError(f"forward changed the shape of the buffer {key!r}. Use nn.call_with_state instead.")
        for key, value in entries_of(new).items():
            if not _unchanged(tensors[key], value):
                tensors[key].detach().copy_(value.detach())
        return output
