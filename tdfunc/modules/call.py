"""Running a module with other tensors."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.utils.parametrize import ParametrizationList
from torch.overrides import TorchFunctionMode

from tdfunc import _torch
from tdfunc._torch import same_view
from tdfunc.core.node import Node
from tdfunc.core.packed import packed_as
from tdfunc.core.traverse import from_paths
from tdfunc.errors import MismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.plain import may_be_differentiated, written_by
from tdfunc.modules.copies import Binding, independent_copy, is_derived
from tdfunc.modules.parameters import ModuleTensors, Place, distinct, locate, module_tensors, require_module
from tdfunc.modules.recurrent import keep_unflattened
from tdfunc.stand_ins.autocast import is_autocasting
from tdfunc.stand_ins.second_order import is_recorded, recorded_by_autograd
from tdfunc.tracing.context import is_recording
from tdfunc.tracing.stand_in_table import Function, call_directly, has_stand_in, resolved, standing_in
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.tree.pytrees import tensors_of

M = TypeVar("M", bound=Module)
#: Makes a context manager.
Block: TypeAlias = Callable[[], contextlib.AbstractContextManager[object]]

_ATTENTION = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)
_SET_DATA = vars(Tensor.__base__)["data"].__set__
#: Layers whose calls of torch need no stand-in, unless autocast is on.
_PLAIN = {torch.nn.Sequential, torch.nn.Linear, torch.nn.ReLU, torch.nn.Tanh, torch.nn.GELU, torch.nn.Flatten}


def same_tensor(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are the same elements of the same memory, seen through any transforms."""
    if a is b or torch.compiler.is_compiling():
        return a is b
    a, b = torch.func.debug_unwrap(a), torch.func.debug_unwrap(b)
    return _torch.is_alias(a, b) and same_view(a, b)


@_torch.untraced
def _has_hooks(parameter: Tensor) -> bool:
    return _torch.has_gradient_hooks(parameter)


def _bypasses(new: Tensor, old: Tensor) -> bool:
    """Whether a gradient may reach `new`, and not go on to `old`."""
    return may_be_differentiated(new) and (new.grad_fn is None or not is_derived(new, old))


def _replacements(places: list[Place]) -> dict[int, Tensor]:
    """The given tensors, by the id of the module's tensor that each stands in for."""
    if torch.compiler.is_compiling():
        return _checked_replacements(places)
    with _torch.without_function_modes():  # they would slow each read of a shape
        return _checked_replacements(places)


def _checked_replacements(places: list[Place]) -> dict[int, Tensor]:
    replaced: dict[int, Tensor] = {}
    for path, table, is_parameter, new in places:
        old = table[path[-1]]
        if old is None:
            raise KeyError(f"the module's {show(path)} is None, so it takes no tensor. Exclude that key.")
        if is_parameter and new.shape != old.shape:
            raise MismatchError(
                f"{show(path)} has the shape {list(new.shape)}, and the module's is {list(old.shape)}. "
                "For stacked parameters, call under tdfunc.vmap, or index one member."
            )
        if is_parameter and new is not old and _has_hooks(old) and _bypasses(new, old):
            raise ValueError(
                f"the module's {show(path)} has a gradient hook, which the tensor given in its place would not run. "
                "Remove it, and register it on that tensor or apply it to the gradients."
            )
        if id(old) not in replaced:
            replaced[id(old)] = new
        elif not same_tensor(replaced[id(old)], new):
            first = next(other for other, other_table, _, _ in places if other_table[other[-1]] is old)
            raise MismatchError(
                f"{show(first)} and {show(path)} are one tensor in the module, but got two. Exclude one of them."
            )
    return replaced


def is_plain(layer: Module) -> bool:
    """Whether this is one of torch's simplest layers."""
    return type(layer) in _PLAIN


def _runs_other_code(layer: Module) -> bool:
    """Whether calling a layer may run code that is not torch's."""
    state = layer.__dict__
    is_changed = "forward" in state or any([state[hooks] for hooks in _torch.HOOKS])
    return is_changed or not type(layer).__module__.startswith("torch.nn.modules")


def _has_other_code(module: Module) -> bool:
    return any([_runs_other_code(layer) for layer in module.modules()])


def _may_use_weight_norm(layer: Module) -> bool:
    return type(layer) is ParametrizationList or bool(layer.__dict__[_torch.FORWARD_PRE_HOOKS])


def _memory(x: Tensor) -> int:
    """A number that is equal for a tensor, its views and its `.data`, through any transforms."""
    inner = torch.func.debug_unwrap(x)
    return id(inner.untyped_storage() if inner.layout == torch.strided else inner)


class _GivenTensors(TorchFunctionMode):
    """Hands torch the given tensors where code has reached the module's own, as through a global variable.

    It also refuses a write into one of `read_only`, which are parameters by their paths.
    """

    def __init__(self, replaced: dict[int, Any], read_only: Callable[[], dict[Path, Tensor]]) -> None:
        super().__init__()
        self.replaced, self.read_only = replaced, read_only

    @functools.cached_property
    def _paths_by_memory(self) -> dict[int, Path]:
        return {_memory(x): path for path, x in self.read_only().items()}

    def _refuse_write(self, target: Tensor) -> None:
        if (path := self._paths_by_memory.get(_memory(target))) is not None:
            raise RuntimeError(
                f"the module writes into a parameter such as {show(path)} as it runs, which would change the tree "
                "that was given, or the module. Compute with a changed copy, as in weight.clamp(...), or make it a "
                "buffer and use nn.call_with_state."
            )

    def _swapped(self, values: Any) -> Any:
        new = [self._swapped(x) if type(x) in (list, tuple) else self.replaced.get(id(x), x) for x in values]
        return type(values)(new)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = self._swapped(args)
        kwargs = dict(zip(kwargs, self._swapped(list(kwargs.values())), strict=True)) if kwargs else {}
        for target in args[:1] if func == _SET_DATA else written_by(func, args, kwargs):
            self._refuse_write(target)
        return func(*args, **kwargs)


def _call_with_layer(forward: Function, layer: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(layer(), *args, **kwargs)


def _replace_forward(layer: Module, forward: Function) -> None:
    if torch.compiler.is_compiling():
        layer.__dict__["forward"] = functools.partial(forward, layer)
    else:  # a cycle would keep the weights alive until the next garbage collection
        layer.__dict__["forward"] = functools.partial(_call_with_layer, forward, weakref.ref(layer))


def _run_inside(blocks: list[Block], entry: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not blocks:
        return entry(*args, **kwargs)
    with blocks[0]():
        return _run_inside(blocks[1:], entry, *args, **kwargs)


def _following_globals(binding: Binding, inputs: list[Tensor], is_pure: bool) -> list[Block]:
    """The block for code that may reach the module's own tensors. One that is also given, or an input, is meant."""
    new = {key: x for key, x in binding.replaced.items() if isinstance(x, Tensor)}
    meant = {id(x) for x in (*new.values(), *inputs)}
    read_only = binding.shared_parameters if is_pure else dict
    mode = _GivenTensors({key: x for key, x in new.items() if key not in meant}, read_only)
    for layer in binding.layers:  # these take their fused kernels only where no mode is open
        if type(layer) in _ATTENTION and "forward" not in layer.__dict__:
            _replace_forward(layer, functools.partial(_torch.call_without, mode, type(layer).forward))
    return [lambda: mode]


def _under_a_transform(layers: list[Module], inputs: list[Tensor]) -> list[Block]:
    """The blocks that the stand-ins for torch's checkpoints and for second derivatives rely on."""
    own = [x for layer in layers for x in layer.__dict__[_torch.PARAMETERS].values() if x is not None]
    with _torch.without_function_modes():
        has_history = any(map(is_recorded, own + inputs))
    return [_torch.ignoring_new_saved_tensors_hooks, *([recorded_by_autograd] if has_history else [])]


def _adapted(binding: Binding, inputs: Any, entry: Function, is_pure: bool) -> Function:
    """Give the copies of the layers their stand-ins, and return what to call in place of `entry`."""
    layers, compiling, transformed = binding.layers, torch.compiler.is_compiling(), _torch.is_transformed()
    runs_other_code = entry is not binding.module or any([_runs_other_code(layer) for layer in layers])
    for layer in layers:
        keep_unflattened(layer)
        if transformed and has_stand_in(type(layer).forward) and "forward" not in layer.__dict__:
            _replace_forward(layer, resolved(type(layer).forward))
    if not runs_other_code and all([is_plain(layer) for layer in layers]) and not is_autocasting():
        return functools.partial(call_directly, entry) if transformed else entry
    blocks: list[Block] = [binding.checking_hooks] if binding.held_by_hooks else []
    if transformed or (not compiling and torch.is_grad_enabled() and any(map(_may_use_weight_norm, layers))):
        blocks.append(standing_in)
    if not compiling and (transformed or runs_other_code):
        tensors = tensors_of(inputs)
        blocks += _under_a_transform(layers, tensors) if transformed else []
        blocks += _following_globals(binding, tensors, is_pure) if runs_other_code else []
    return functools.partial(_run_inside, blocks, entry)


def bind(
    module: Module, replaced: dict[int, Tensor], inputs: Any, method: MethodType | None = None, *, is_pure: bool = True
) -> tuple[Module, Callable[..., Any]]:
    """A copy of `module` for one call with `inputs`, and the function that runs it, or that runs its `method`.

    If it `is_pure`, the call may not write into the parameters.
    """
    unwatched = is_pure and torch.compiler.is_compiling()  # no mode sees a write coming there, so it goes to a clone
    binding = Binding(module, replaced, clone_parameters=unwatched and (method is not None or _has_other_code(module)))
    entry = binding.module if method is None else functools.partial(_run_method, binding.module, method)
    return binding.module, _adapted(binding, inputs, entry, is_pure)


def _run_method(copy: Module, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    # The copy's attribute may have been adapted, or pointed at the copy. A base class's method has no such attribute.
    is_attribute = getattr(method.__self__, method.__name__, None) == method
    return (getattr(copy, method.__name__) if is_attribute else method.__func__.__get__(copy))(*args, **kwargs)


def _module_and_method(target: object) -> tuple[Module, MethodType | None]:
    if isinstance(target, Module):
        return target, None
    if isinstance(target, MethodType) and isinstance(target.__self__, Module):
        return target.__self__, target
    raise TypeError(f"expected a torch.nn.Module or one of its methods, not a {type(target).__name__}.")


def call(module: Module | Callable[..., Any], params: ModuleTensors, /, *args: Any, **kwargs: Any) -> Any:
    """The output of `module` with `params` in place of its own tensors. The module never changes.

    >>> net = torch.nn.Linear(2, 1)
    >>> tdfunc.nn.call(net, tdfunc.freeze({"weight": [[1.0, 2.0]], "bias": [0.5]}), torch.ones(2))
    tensor([3.5000])

    Args:
        module: Any module, or a method of one, such as `model.encode`. A shallow copy of the module runs, so threads
            may share it. Updates to buffers are dropped.
        params: A tree or mapping of parameters, and of buffers if you like. A missing entry falls back to the module's
            own, and an unknown key raises. A tied weight needs only one of its keys.
        args: The module's arguments.
        kwargs: Its keyword arguments.

    Returns:
        What the module returns.
    """
    module, method = _module_and_method(module)
    _, run = bind(module, _replacements(locate(module, params, [])), (args, kwargs), method)
    return run(*args, **kwargs)


def call_with_state(
    module: Module | Callable[..., Any], params: ModuleTensors, buffers: ModuleTensors, /, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    """Run `module` with the given parameters and buffers, and return its updated buffers too.

    >>> net = torch.nn.BatchNorm1d(1)
    >>> params, buffers = tdfunc.nn.parameters(net), tdfunc.nn.buffers(net)
    >>> _, new = tdfunc.nn.call_with_state(net, params, buffers, torch.tensor([[1.0], [3.0]]))
    >>> buffers["running_mean"], new["running_mean"]
    (tensor([0.]), tensor([0.2000]))

    Args:
        module: Any module, or a method of one. The module never changes.
        params: A tree or mapping of parameters. A missing entry falls back to the module's own.
        buffers: A tree or mapping of buffers, which is not written. A missing entry falls back to the module's own.
        args: The module's arguments.
        kwargs: Its keyword arguments.

    Returns:
        The module's output, and a tree of all its buffers after the call. That tree is frozen, mutable or packed as
        `buffers` is.
    """
    module, method = _module_and_method(module)
    copy, run = bind(module, _replacements(locate(module, buffers, locate(module, params, []))), (args, kwargs), method)
    output = run(*args, **kwargs)
    kind = buffers._plain() if isinstance(buffers, Node) else FrozenTensorDict
    new = from_paths(kind, distinct(module_tensors(copy, (_torch.BUFFERS,))))
    return output, packed_as(buffers, new) if isinstance(buffers, Node) else new


def with_parameters(module: M, params: ModuleTensors, buffers: ModuleTensors | None = None) -> M:
    """A standalone copy of `module` with other values, ready for `torch.save` or `save_pretrained`.

    >>> net = torch.nn.Linear(2, 1)
    >>> trained = tdfunc.nn.with_parameters(net, {"weight": torch.ones(1, 2), "bias": torch.zeros(1)})
    >>> trained(torch.tensor([3.0, 4.0])).item()
    7.0

    Args:
        module: Any module. It does not change.
        params: A tree or mapping of parameters, as `nn.call` takes. A missing entry is copied from the module.
        buffers: The same for its buffers.

    Returns:
        A module that shares no parameter or buffer with `module` or the trees. Tied weights stay tied, and frozen ones
        stay frozen.
    """
    require_module(module)
    if _torch.is_transformed() or is_recording():
        raise RuntimeError("nn.with_parameters makes a module that outlives the call. Under a transform, use nn.call.")
    given = _replacements(locate(module, {} if buffers is None else buffers, locate(module, params, [])))
    copies = {}
    for path, old in distinct(module_tensors(module)).items():
        new = given.get(id(old), old).detach().clone()
        if new.ndim > old.ndim and old.numel():  # a buffer may have grown, as a cache does, but not gained dims
            raise MismatchError(
                f"{show(path)} has the shape {list(new.shape)}, and the module's is {list(old.shape)}. For stacked "
                "buffers, index one member."
            )
        copies[id(old)] = Parameter(new, old.requires_grad) if isinstance(old, Parameter) else new
    return independent_copy(module, copies, {})
