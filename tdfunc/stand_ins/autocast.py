"""Stand-ins that give `torch.autocast` its usual dtypes under vmap.

vmap takes an operation apart before autocast sees it. A Linear's product is then cast down, but its bias is added in
float32, and the rules for norms refuse an input that is narrower than the weights. So these cast first.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tdfunc.tracing.stand_in_table import Function, look_inside, mapped, stand_in

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


def is_autocasting() -> bool:
    """Whether an autocast block is open."""
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def autocast() -> bool:
    """Under both `vmap` and autocast."""
    return is_autocasting() and mapped()


def _is_cast(x: object) -> bool:
    if not isinstance(x, Tensor) or x.dtype not in _CASTABLE:
        return False
    return x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type)


def _in_dtype(dtype: torch.dtype | None, fn: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `fn` with its arguments in `dtype`. `None` is autocast's low precision."""

    def cast(x: Any) -> Any:
        return x.to(dtype or torch.get_autocast_dtype(x.device.type)) if _is_cast(x) else x

    return fn(*[cast(x) for x in args], **{name: x if name == "out" else cast(x) for name, x in kwargs.items()})


@stand_in(
    *(functional.linear, functional.prelu, functional.scaled_dot_product_attention),
    *(torch.conv1d, torch.conv2d, torch.conv3d, torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
    *(torch.addmm, torch.addbmm, torch.baddbmm, Tensor.addmm, Tensor.addbmm, Tensor.baddbmm),
    when=autocast,
)
def _in_low_precision(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _in_dtype(None, original, args, kwargs)


@stand_in(
    *(functional.cross_entropy, functional.nll_loss, functional.binary_cross_entropy_with_logits, functional.kl_div),
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
    when=autocast,
)
def _in_full_precision(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _in_dtype(torch.float32, original, args, kwargs)


@stand_in(torch.batch_norm, torch.instance_norm, when=autocast)
def _norm(original: Function, /, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Normalize in float32, as torch's kernels do inside when the weights have that dtype."""
    others = [x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if not _is_cast(input) or torch.float32 not in others:
        return original(input, *args, **kwargs)
    return original(input.float(), *args, **kwargs).to(input.dtype)


@stand_in(torch.layer_norm, torch.group_norm, when=autocast)
def _norm_that_a_gpu_widens(original: Function, /, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _norm(original, input.float() if input.is_cuda and _is_cast(input) else input, *args, **kwargs)


look_inside(functional.layer_norm, functional.group_norm, when=autocast)
look_inside(functional.batch_norm, functional.instance_norm, when=autocast)
