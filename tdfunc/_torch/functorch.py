"""Private names: what `torch.vmap` and `torch.func.grad` are made of."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdfunc._torch.compiler import untraced
from tdfunc._torch.lookup import private

_functorch = private("torch._C:_functorch", "tdfunc's transforms")
_grad = private("torch._functorch.eager_transforms", "tdfunc.grad")


def _of_vmap(name: str) -> Any:
    return private(f"torch._functorch.vmap:{name}", "tdfunc.vmap")


def _of_grad(name: str) -> Any:
    return private(f"torch._functorch.eager_transforms:{name}", "tdfunc.grad")


def _of_wrappers(name: str) -> Any:
    return private(f"torch._C:_functorch.{name}", "tdfunc's transforms")


# What `torch.vmap` is made of. Its Python pytree handling costs more than a small ensemble's kernels.
vmap_level = _of_vmap("vmap_increment_nesting")
add_batch_dim = _of_vmap("_add_batch_dim")
remove_batch_dim = _of_vmap("_remove_batch_dim")
load_vmap_rules = _of_vmap("lazy_load_decompositions")
#: The two at a third of the cost, which torch.export cannot follow. Dims must not be negative.
add_batch_dim_eagerly, remove_batch_dim_eagerly = _of_wrappers("_add_batch_dim"), _of_wrappers("_remove_batch_dim")

# What `torch.func.vjp` is made of, for the same reason.
grad_level = _of_grad("grad_increment_nesting")
unwrap_for_grad = _of_grad("_unwrap_for_grad")
_autograd_grad = _of_grad("_autograd_grad")


def autograd_grad(outputs: list[Tensor], inputs: list[Tensor], **options: Any) -> Sequence[Tensor]:
    """The gradients as `torch.func.grad` takes them. That imports `torch.compile`, only to keep it out."""
    if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules or not all(x.requires_grad for x in outputs):
        return _autograd_grad(outputs, inputs, **options)
    found = torch.autograd.grad(outputs, inputs, allow_unused=True, **options)
    return [torch.zeros_like(x) if gradient is None else gradient for x, gradient in zip(inputs, found, strict=True)]


def require_grad(tensor: Tensor) -> Tensor:
    """`tensor.requires_grad_()`, which transforms forbid."""
    with _grad.enable_inplace_requires_grad(True):
        return _grad._set_tensor_requires_grad(tensor)


def track_for_grad(tensor: Tensor, level: int) -> Tensor:
    """`tensor` as an input of the gradient transform at `level`."""
    return require_grad(_grad._wrap_for_grad(tensor, level))


#: Whether `torch.compile` follows a function mode that is opened inside a transform.
COMPILER_FOLLOWS_FUNCTION_MODES = torch.__version__ >= "2.13"
#: Whether this code runs inside a `torch.func` transform. Unlike `transform_level`, it can be compiled.
is_transformed = private("torch._C:_are_functorch_transforms_active", "tdfunc's transforms")
#: Whether a vmap is the innermost transform that a tensor has passed through.
is_batched = _of_wrappers("is_batchedtensor")
#: `(tensor, level)` gives the tensor as it is outside that vmap, and its mapped dim or `None`.
unwrap_batched = _of_wrappers("_unwrap_batched")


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


@untraced
def vmap_levels() -> int:
    """How many `vmap`s are around this code."""
    return [level.key() for level in _functorch.get_interpreter_stack() or ()].count(_functorch.TransformType.Vmap)


@untraced
def derivative_levels() -> int:
    """How many of the transforms around this code differentiate, in either mode."""
    kinds = (_functorch.TransformType.Grad, _functorch.TransformType.Jvp)
    return sum([level.key() in kinds for level in _functorch.get_interpreter_stack() or ()])


#: The level of the transform that made a wrapper. It is negative if that has ended, or for a plain tensor.
level_of = _of_wrappers("maybe_get_level")
mapped_dim_of = _of_wrappers("maybe_get_bdim")
wrap_for_grad = _of_grad("_wrap_for_grad")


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


def as_saved(tensor: Tensor) -> Tensor:
    """`tensor` inside the wrapper of a `grad` that has ended. Autograd cannot take a bare mapped tensor from a hook."""
    with grad_level() as level:
        return wrap_for_grad(tensor, level)
