"""Private names: what a tensor knows of its memory and its history."""

import torch
from torch import Tensor

from tdfunc._torch.lookup import private

is_alias = private("torch._C:_is_alias_of", "telling views from copies")


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are views of one storage. Unlike comparing addresses, this works under transforms."""
    return not torch.compiler.is_compiling() and is_alias(a, b)


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether a hook waits for the gradient of `tensor`."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def was_written(tensor: Tensor) -> bool:
    """Whether an in-place operation has ever touched `tensor`, or a view of the same base."""
    return tensor._version > 0


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor of which this one is a view, if it is one."""
    return tensor._base


def same_view(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one storage are the same elements."""
    return a is b or (a.storage_offset(), a.shape, a.stride(), a.dtype) == (
        b.storage_offset(),
        b.shape,
        b.stride(),
        b.dtype,
    )


#: Whether a tensor stands for zeros and has no memory, as some gradients do.
is_zero_tensor = private("torch:Tensor._is_zerotensor", "gradients inside jit")


def version_of(tensor: Tensor) -> int:
    """How often `tensor` has been written in place."""
    return tensor._version


def mark_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, torch.nn.Parameter)` true for a tensor of a subclass."""
    tensor._is_param = True


#: What a function mode is given when code asks for a tensor's base, or for how often it was written.
READS_OF_HISTORY = (private("torch:Tensor._base.__get__", "jit"), private("torch:Tensor._version.__get__", "jit"))
#: What `Module.to` asks before it assigns to a parameter's `data`.
can_take_data_of = private("torch:_has_compatible_shallow_copy_type", "Module.to in nn.init")
