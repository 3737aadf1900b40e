"""Every private name of torch and optree that tdfunc uses. The tests have a check of each."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import optree.registry
import torch
import torch.utils._pytree as torch_pytree
from torch import Tensor, _decomp
from torch._C import _functorch
from torch._functorch import eager_transforms as _grad
from torch._functorch import pyfunctorch
from torch._functorch import vmap as _vmap
from torch._ops import HigherOrderOperator
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = [
    "OPTREE_GLOBAL_NAMESPACE",
    "HigherOrderOperator",
    "TorchDispatchMode",
    "add_batch_dim",
    "default_collate_fn_map",
    "is_vmapped",
    "load_vmap_rules",
    "remove_batch_dim",
    "torch_pytree",
    "transform_level",
    "vmap_level",
]

F = TypeVar("F", bound=Callable[..., Any])
V = TypeVar("V")

OPTREE_GLOBAL_NAMESPACE: Any = vars(optree.registry)["__GLOBAL_NAMESPACE"]

# What `torch.vmap` is made of. Its Python pytree handling costs more than a small ensemble's kernels.
vmap_level = _vmap.vmap_increment_nesting
add_batch_dim = _vmap._add_batch_dim
remove_batch_dim = _vmap._remove_batch_dim
load_vmap_rules = _vmap.lazy_load_decompositions
#: The two at a third of the cost, which torch.export cannot follow. Dims must not be negative.
add_batch_dim_eagerly, remove_batch_dim_eagerly = _functorch._add_batch_dim, _functorch._remove_batch_dim

# What `torch.func.vjp` is made of, for the same reason.
grad_level = _grad.grad_increment_nesting
unwrap_for_grad = _grad._unwrap_for_grad
autograd_grad = _grad._autograd_grad


def require_grad(tensor: Tensor) -> Tensor:
    """`tensor.requires_grad_()`, which transforms forbid."""
    with _grad.enable_inplace_requires_grad(True):
        return _grad._set_tensor_requires_grad(tensor)


def track_for_grad(tensor: Tensor, level: int) -> Tensor:
    """`tensor` as an input of the gradient transform at `level`."""
    return require_grad(_grad._wrap_for_grad(tensor, level))


#: Whether this code runs inside a `torch.func` transform. Unlike `transform_level`, it can be compiled.
is_transformed = torch._C._are_functorch_transforms_active
#: Whether a vmap is the innermost transform that a tensor has passed through.
is_batched = _functorch.is_batchedtensor
#: `(tensor, level)` gives the tensor as it is outside that vmap, and its mapped dim or `None`.
unwrap_batched = _functorch._unwrap_batched


def transform_level() -> int | None:
    """How deep inside `torch.func` transforms this code runs, or `None` outside them."""
    return _functorch.maybe_current_level()


def is_vmapped(tensor: Tensor) -> bool:
    """Whether `tensor` stands for many values at once, so that Python cannot read it."""
    if torch.compiler.is_compiling():
        return _functorch.is_batchedtensor(tensor)
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return _functorch.is_batchedtensor(tensor)


def is_mapped_at(tensor: Tensor, level: int) -> bool:
    """Whether `tensor` varies along the dim of the vmap at `level`."""
    return _functorch._unwrap_batched(tensor, level)[1] is not None


is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are views of one storage. Unlike comparing addresses, this works under transforms."""
    return not torch.compiler.is_compiling() and is_alias(a, b)


# Where a `torch.nn.Module` keeps things in its `__dict__`.
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"
FORWARD_HOOKS, FORWARD_PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"
BACKWARD_HOOKS, BACKWARD_PRE_HOOKS = "_backward_hooks", "_backward_pre_hooks"
TRANSIENT_BUFFERS = "_non_persistent_buffers_set"
#: What `module.compile()` adds, and the child in which `torch.compile(module)` keeps the module.
COMPILED_CALL, COMPILED_CHILD = "_compiled_call_impl", "_orig_mod"
#: What `nested_compile_region` puts on a function. Older versions of torch do not.
REGION_OPTIONS = "__marked_compile_region_config__"
#: The name under which attention layers have their `reset_parameters`.
RESET_PARAMETERS = "_reset_parameters"

BatchNorm, InstanceNorm, SpectralNorm = _BatchNorm, _InstanceNorm, _SpectralNorm


def check_batch_norm_input(layer: _BatchNorm, x: Tensor) -> None:
    """Raise if `x` has the wrong number of dims for `layer`."""
    layer._check_input_dim(x)


def uncompiled(fn: Any) -> Any:
    """The function from which `torch.compile` made `fn`, or else `fn`."""
    # `functools.wraps` copies the attribute to other wrappers, which have other globals.
    is_wrapper = getattr(fn, "__globals__", {}).get("__name__") == "torch._dynamo.eval_frame"
    return getattr(fn, "_torchdynamo_orig_callable", fn) if is_wrapper else fn


def untraced(fn: F) -> F:
    """`torch.compiler.assume_constant_result`, without loading the compiler."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


@untraced
def derivative_levels() -> int:
    """How many of the transforms around this code differentiate, in either mode."""
    kinds = (_functorch.TransformType.Grad, _functorch.TransformType.Jvp)
    return sum([level.key() in kinds for level in _functorch.get_interpreter_stack() or ()])


def caches_parametrizations() -> bool:
    """Whether a `parametrize.cached()` block is open."""
    return parametrize._cache_enabled > 0


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether a hook waits for the gradient of `tensor`."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def was_written(tensor: Tensor) -> bool:
    """Whether an in-place operation has ever touched `tensor`, or a view of the same base."""
    return tensor._version > 0


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor of which this one is a view, if it is one."""
    return tensor._base


def fused_adam_(param: Tensor, grad: Tensor, slots: list[Tensor], step: Tensor, options: dict[str, Any]) -> None:
    """The kernel of `torch.optim.Adam(fused=True)` for one parameter. It is silently wrong unless all strides agree."""
    torch._fused_adam_([param], [grad], slots[:1], slots[1:2], slots[2:], [step], amsgrad=len(slots) > 2, **options)


def same_view(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one storage are the same elements."""
    return a is b or (a.storage_offset(), a.shape, a.stride(), a.dtype) == (
        b.storage_offset(),
        b.shape,
        b.stride(),
        b.dtype,
    )


# What `jit` is made of. It records operations with a dispatch mode, and runs them on fake tensors.

#: The level of the transform that made a wrapper. It is negative if that has ended, or for a plain tensor.
level_of = _functorch.maybe_get_level
mapped_dim_of = _functorch.maybe_get_bdim
wrap_for_grad = _grad._wrap_for_grad
# Blocks in which one of torch's ways to intercept operations is off, or on again.
without_transforms = torch._C._DisableFuncTorch
without_function_modes = torch._C.DisableTorchFunction
with_function_modes = torch._C._EnableTorchFunction
without_autocast = torch._C._DisableAutocast
#: The attributes that every module has.
MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))


def running_transforms() -> list[tuple[int, str, int | None]]:
    """The level and name of each transform around this code, outermost first, with its size if it is a vmap."""
    return [
        (
            each.level(),
            each.key().name,
            _functorch.CVmapInterpreterPtr(each).batchSize() if each.key().name == "Vmap" else None,
        )
        for each in _functorch.get_interpreter_stack() or ()
    ]


def is_intercepted() -> bool:
    """Whether something must see each of torch's operations here: a transform, a tracer or a dispatch mode."""
    if is_transformed() or forward_ad._current_level >= 0 or torch._C._is_tracing():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and not all(
        getattr(mode, "transparent_to_jit", False) for mode in _python_dispatch._get_current_dispatch_mode_stack()
    )


def global_modes() -> tuple[object, ...]:
    """The settings of torch that change what the same code computes."""
    modes: tuple[object, ...] = torch.is_grad_enabled(), torch.get_default_dtype()
    if torch._C._is_any_autocast_enabled():
        kinds = [kind for kind in ("cpu", "cuda", "mps", "xpu") if torch.is_autocast_enabled(kind)]
        modes += tuple([(kind, torch.get_autocast_dtype(kind)) for kind in kinds])
    if torch._C._len_torch_function_stack():
        modes += (torch.get_default_device(), *map(type, torch.overrides._get_current_function_mode_stack()))
    return modes


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """A block whose operations go straight to their kernels, unseen by autograd, autocast and any mode."""
    with without_function_modes(), without_autocast(), torch.no_grad(), _python_dispatch._disable_current_modes():
        yield


@contextlib.contextmanager
def saving_with(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> Iterator[None]:
    """`saved_tensors_hooks`, even inside `grad`, which forbids them because most know nothing of its wrappers."""
    refusal = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    torch._C._autograd._saved_tensors_hooks_enable()
    ignored = torch._C._autograd._saved_tensors_hooks_set_tracing(False)  # see `ignoring_new_saved_tensors_hooks`
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(ignored)
        if refusal is not None:
            torch._C._autograd._saved_tensors_hooks_disable(refusal, False)


def as_saved(tensor: Tensor) -> Tensor:
    """`tensor` inside the wrapper of a `grad` that has ended. Autograd cannot take a bare mapped tensor from a hook."""
    with grad_level() as level:
        return wrap_for_grad(tensor, level)


#: The check behind `torch.distributions`, which `jit` puts off until there are values.
is_all_true = torch._is_all_true
#: Whether a tensor stands for zeros and has no memory, as some gradients do.
is_zero_tensor = Tensor._is_zerotensor


def schema_of(op: Any) -> Any:
    """The declared arguments and results of one of torch's operations."""
    return op._schema


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether an operation is only a short way to call others. A mode sees these when autograd is off."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def version_of(tensor: Tensor) -> int:
    """How often `tensor` has been written in place."""
    return tensor._version


def is_fake(tensor: Tensor) -> bool:
    """Whether a tensor has a shape but no values, since it belongs to a trace."""
    return isinstance(tensor, fake_tensor.FakeTensor)


class Faker:
    """Makes fake tensors, and runs operations on them."""

    def __init__(self) -> None:
        self._mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False)

    def empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        with without_transforms(), without_function_modes(), torch._C._DisableTorchDispatch():
            return fake_tensor.FakeTensor(
                self._mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), device
            )

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`op(*args, **kwargs)`. An error is only raised, where torch would also log it."""
        disabled, fake_tensor.log.disabled = fake_tensor.log.disabled, True
        try:
            with self._mode:
                return op(*args, **kwargs)
        finally:
            fake_tensor.log.disabled = disabled


#: `torch.empty_strided(shape, strides, dtype)` on the CPU, at a third of the cost.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test of whether other tensors have just the types, layouts, devices and flags that these have."""
    sizes: Any = [list(x.shape) for x in tensors]
    strides: Any = [list(x.stride()) for x in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def decompositions_of(ops: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    """torch's way to compute each overload of these operations with simpler ones."""
    return _decomp.get_decompositions(ops)


def cpp_compiler() -> str:
    """The C++ compiler that `torch.compile` would use. The variable `CXX` sets it."""
    from torch._inductor import config

    return str(config.cpp.cxx if isinstance(config.cpp.cxx, str) else config.cpp.cxx[-1])


def compiler_cache_folder() -> str:
    """Where `torch.compile` keeps what it has built. The variable `TORCHINDUCTOR_CACHE_DIR` sets it."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


# What keyed random numbers, and the stand-ins for layers, need.

#: The samplers behind `torch.distributions.Gamma` and `Dirichlet`, and the derivative of a gamma sample by its shape.
standard_gamma, sample_dirichlet = torch._standard_gamma, torch._sample_dirichlet
standard_gamma_grad = torch._standard_gamma_grad
#: The `autograd.Function` with which `torch.distributions.Dirichlet` samples, and the derivative that it uses.
DirichletFunction, dirichlet_grad = torch.distributions.dirichlet._Dirichlet, torch._dirichlet_grad
#: The argument through which fractional pooling takes its random numbers.
POOLING_SAMPLES = "_random_samples"
#: `(weight, mode)` gives the fan that Kaiming's initialization divides by.
kaiming_fan = torch.nn.init._calculate_correct_fan


@contextlib.contextmanager
def in_this_thread(mode: TorchDispatchMode) -> Iterator[None]:
    """`with mode`, except that it sets none of torch's process-wide flags, which overlapping threads would corrupt."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """A block that computes with real tensors, unseen by the transforms and tracers around it."""
    with contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.enter_context(_python_dispatch._disable_current_modes())
        stack.enter_context(pyfunctorch.temporarily_clear_interpreter_stack())
        # An operator's kernel runs with autograd and function modes switched off.
        nothing = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
        autocast = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)
        default = nothing.add(torch._C.DispatchKey.BackendSelect).add(torch._C.DispatchKey.ADInplaceOrView)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch._C._ForceDispatchKeyGuard(default, autocast))
        stack.enter_context(torch._C._EnableTorchFunction())
        yield


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of a call of an operator, defaults included, by name."""
    declared = op._schema.arguments
    given = {argument.name: value for argument, value in zip(declared, args, strict=False)}
    return {argument.name: argument.default_value for argument in declared} | given | kwargs


_CHECKPOINT_RUNNERS = ("checkpoint", "_checkpoint_impl")  # up to torch 2.13, and after it


def running_checkpoints() -> list[tuple[Any, str]]:
    """For each running `torch.utils.checkpoint`, the object and attribute that hold what backward runs again."""
    module, frame, found = sys.modules.get("torch.utils.checkpoint"), sys._getframe(), []
    while module and frame.f_back:
        frame = frame.f_back
        if frame.f_code is module.CheckpointFunction.forward.__code__:
            found.append((frame.f_locals["ctx"], "run_function"))
        elif (
            frame.f_globals is vars(module) and frame.f_code.co_name in _CHECKPOINT_RUNNERS and "gen" in frame.f_locals
        ):
            found.append((frame.f_locals["gen"].gi_frame.f_locals["new_frame"], "recompute_fn"))
    return found


def teach_inductor(op: Any, element: Callable[..., Any], dtype: torch.dtype) -> None:
    """If inductor is loaded, have it compute each element of the pointwise `op` as `element(its ops, *operands)`.

    Call this from the operator's fake kernel, which runs before each compilation.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is None or op in lowering.lowerings:
        return

    @lowering.register_lowering(op, broadcast=True, type_promotion_kind=None)
    def lower(*operands: Any) -> Any:
        pointwise = lowering.make_pointwise(functools.partial(element, lowering.ops), override_return_dtype=dtype)
        result = pointwise(*operands)
        result.realize()  # or each reader would compute it again
        return result


@contextlib.contextmanager
def suspended(mode: TorchDispatchMode) -> Iterator[None]:
    """A block that a dispatch mode does not slow down, provided that no other was opened after it."""
    is_innermost = _python_dispatch._get_current_dispatch_mode() is mode
    with _python_dispatch._pop_mode_temporarily() if is_innermost else contextlib.nullcontext():
        yield


def call_without(mode: torch.overrides.TorchFunctionMode, fn: Callable[..., V], /, *args: Any, **kwargs: Any) -> V:
    """Call `fn` so that a function mode does not slow it down, provided that no other was opened after that."""
    if torch.overrides._get_current_function_mode() is not mode:
        return fn(*args, **kwargs)
    torch._C._pop_torch_function_stack()
    try:
        return fn(*args, **kwargs)
    finally:
        torch._C._push_on_torch_function_stack(mode)


#: The `autograd.Function` in `torch.utils.checkpoint` with which older versions of torch save a checkpoint's inputs.
CHECKPOINT_INPUT_SAVER = "_NoopSaveInputs"
#: What both of torch's `weight_norm` compute a weight with.
weight_norm = torch._weight_norm


@contextlib.contextmanager
def ignoring_new_saved_tensors_hooks() -> Iterator[None]:
    """A block in which saved-tensor hooks may be opened, even inside `grad`, and never run. Outer ones still do."""
    autograd = torch._C._autograd
    if autograd._top_saved_tensors_default_hooks(True) is not None:
        yield
        return
    refusal = autograd._saved_tensors_hooks_get_disabled_error_message()
    autograd._saved_tensors_hooks_enable()
    ignored = autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        autograd._saved_tensors_hooks_set_tracing(ignored)
        if refusal is not None:
            autograd._saved_tensors_hooks_disable(refusal)
