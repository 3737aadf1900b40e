"""Stand-ins for torch's functions that read a tensor into Python, which `vmap` and `jit` forbid."""

import inspect
from collections.abc import Sequence
from traceback import walk_stack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tdfunc import _torch
from tdfunc.graph.steps import tensors_among
from tdfunc.stand_ins.second_order import differentiated
from tdfunc.tracing import refusals
from tdfunc.tracing.context import current
from tdfunc.tracing.effects import require
from tdfunc.tracing.stand_in_table import Function, look_inside, mapped, stand_in, traced, unreadable
from tdfunc.tracing.wrappers import at_level


@stand_in(functional.one_hot, when=unreadable)
def _one_hot(original: Function, /, tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 1 or tensor.dtype != torch.int64:  # torch counts the classes, or raises
        return original(tensor, num_classes)
    message = f"one_hot needs class values from 0 to {num_classes - 1}."
    require((tensor >= 0) & (tensor < num_classes), RuntimeError, message)
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


#: The functions that read a tensor only to check their input: the value that passes, and what to say otherwise.
_CHECKS = {
    "torch.nn.functional.gaussian_nll_loss": (False, "gaussian_nll_loss needs variances that are not negative."),
    **{
        f"torch.distributions.constraints.{name}.check": (True, "a distribution needs a square, symmetric matrix.")
        for name in ("_Symmetric", "_PositiveDefinite", "_PositiveSemidefinite")
    },
}
#: The functions that read a tensor only to ask whether they may take a shortcut, such as leaving out a mask of ones.
_SHORTCUTS = {
    "transformers.masking_utils._ignore_causal_mask_sdpa",
    "transformers.masking_utils._ignore_bidirectional_mask_sdpa",
    "transformers.masking_utils.create_recurrent_attention_mask",
    "transformers.masking_utils.find_packed_sequence_indices",
    *[
        f"transformers.{module}.{name}"
        for module in ("masking_utils", "modeling_attn_mask_utils")
        for name in ("_prepare_4d_attention_mask_for_sdpa", "AttentionMaskConverter._ignore_causal_mask_sdpa")
    ],
    "transformers.modeling_utils.PreTrainedModel.warn_if_padding_and_no_attention_mask",
}


@stand_in(Tensor.__bool__, Tensor.__contains__, when=unreadable)
def _truth(original: Function, x: Tensor, *args: Any) -> bool:
    if traced() or _torch.is_vmapped(x):
        for frame, _ in walk_stack(inspect.currentframe()):
            caller = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
            if caller in _SHORTCUTS:
                return False
            if caller in _CHECKS:
                passing, message = _CHECKS[caller]
                require(x == passing, ValueError, message)
                return passing
    return original(x, *args)


look_inside(functional.gaussian_nll_loss, when=unreadable)


@stand_in(Tensor.clamp_, when=mapped)
def _clamp(original: Function, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """vmap has rules only for the other names, and would loop."""
    if min is None and max is None:
        return original(x)
    x = x if min is None else x.clamp_min_(min)
    return x if max is None else x.clamp_max_(max)


@stand_in(torch.isclose, Tensor.isclose, when=mapped)
def _is_close(
    original: Function, /, input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """vmap would loop. Distributions check with this that a matrix is symmetric."""
    if not input.is_floating_point() or input.dtype != other.dtype or min(rtol, atol) < 0:
        return original(input, other, rtol, atol, equal_nan)
    distance = (input - other).abs()
    is_close = (input == other) | (distance.isfinite() & (distance <= atol + (rtol * other).abs()))
    return is_close | (input.isnan() & other.isnan()) if equal_nan else is_close


@stand_in(torch.tensor, torch.as_tensor, torch.asarray, when=unreadable)
def _from_lists(original: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """torch would read each element, which also hides it from `grad`."""
    if not _holds_tensors(args):
        return original(*args, **kwargs)
    options = dict(zip(("dtype", "device"), args[1:], strict=False)) | kwargs
    stacked = _stacked(args[0], options.get("dtype")).to(options.get("device"), options.get("dtype"))
    return stacked if differentiated() else stacked.detach()


@stand_in(Tensor.new_tensor, when=unreadable)
def _new_from_lists(original: Function, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    if not _holds_tensors(args):
        return original(x, *args, **kwargs)
    return _from_lists(torch.tensor, *args, **{"dtype": x.dtype, "device": x.device} | kwargs)


def _holds_tensors(args: Sequence[object]) -> bool:
    return bool(args) and isinstance(args[0], (list, tuple)) and any(True for _ in tensors_among(args[0]))


def _stacked(values: Any, dtype: torch.dtype | None) -> Tensor:
    """`torch.tensor` of nested lists that hold tensors with one element."""
    if not isinstance(values, (list, tuple)):
        return values.reshape(()) if isinstance(values, Tensor) else torch.tensor(values, dtype=dtype)
    dtype = dtype or (torch.float64 if any(x.dtype == torch.float64 for x in tensors_among(values)) else None)
    items = [_stacked(value, dtype) for value in values]
    device = next((x.device for x in items if not x.is_cpu), None)
    return torch.stack([x.to(device) for x in items])


@stand_in(Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, when=traced)
def _read_constant(original: Function, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """A trace can read the values that follow from constants alone."""
    values = None if _torch.is_vmapped(x) or current.tracer is None else current.tracer.known_values(x)
    if values is None:
        raise RuntimeError(*refusals.value_was_read().args)
    with _torch.plain_kernels(), _torch.without_transforms():
        result = original(values, *args, **kwargs)
    if isinstance(result, np.ndarray):
        result.flags.writeable = False  # it is a copy, so a write would not reach the tensor
    return result


@stand_in(Tensor.__format__, when=unreadable)
def _format(original: Function, x: Tensor, spec: str) -> str:
    if not spec and _torch.is_vmapped(x):  # as in the error of a distribution, which shows what all members have
        with _torch.without_transforms():
            return str(at_level(x, 0))
    return _read_constant(original, x, spec) if spec and traced() else original(x, spec)


@stand_in(Tensor.__deepcopy__, when=traced)
def _deep_copy(_: Function, x: Tensor, memo: object) -> Tensor:
    return x.detach().clone().requires_grad_() if x.requires_grad else x.clone()


@stand_in(torch.as_strided, Tensor.as_strided, Tensor.as_strided_, when=traced)
def _as_strided(original: Function, /, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if current.tracer is not None and current.tracer.root.is_input(at_level(input, 0)):
        raise refusals.CannotTrace("as_strided depends on how an input lies in memory. Call it on a clone")
    return original(input, *args, **kwargs)
