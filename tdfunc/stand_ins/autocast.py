"""Stand-ins that give `torch.autocast` its usual dtypes under vmap.

vmap takes an operation apart before autocast sees it. A Linear's product is then cast down, but its bias is added in
float32, and the rules for norms refuse an input that is narrower than the weights. So these cast first.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tdfunc.stand_ins.table import StandIns

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


def is_autocasting() -> bool:
    """Whether an autocast block is open."""
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def _is_cast(x: object) -> bool:
    if not isinstance(x, Tensor) or x.dtype not in _CASTABLE:
        return False
    return x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type)


def _in_dtype(dtype: torch.dtype | None, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn` with its arguments in `dtype`. `None` is autocast's low precision."""

    def cast(x: Any) -> Any:
        return x.to(dtype or torch.get_autocast_dtype(x.device.type)) if _is_cast(x) else x

    return fn(*[cast(x) for x in args], **{name: x if name == "out" else cast(x) for name, x in kwargs.items()})


def _norm(norm: Callable[..., Tensor], wide_on_gpu: bool, /, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Normalize in float32, as torch's kernels do inside when the weights have that dtype."""
    others = [x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if not _is_cast(input) or torch.float32 not in others:
        return norm(input, *args, **kwargs)
    output = norm(input.float(), *args, **kwargs)
    return output if wide_on_gpu and input.is_cuda else output.to(input.dtype)


_LOW_PRECISION = (
    *(functional.linear, functional.prelu, functional.scaled_dot_product_attention),
    *(torch.conv1d, torch.conv2d, torch.conv3d, torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
    *(torch.addmm, torch.addbmm, torch.baddbmm, Tensor.addmm, Tensor.addbmm, Tensor.baddbmm),
)
_FULL_PRECISION = (
    *(functional.cross_entropy, functional.nll_loss, functional.binary_cross_entropy_with_logits, functional.kl_div),
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
)
#: Each with whether autocast on a GPU gives its result in float32.
_NORMS: dict[Any, bool] = {
    **dict.fromkeys((functional.layer_norm, torch.layer_norm, functional.group_norm, torch.group_norm), True),
    **dict.fromkeys((functional.batch_norm, functional.instance_norm), False),
}

AUTOCAST: StandIns = {
    **{fn: functools.partial(_in_dtype, None, fn) for fn in _LOW_PRECISION},
    **{fn: functools.partial(_in_dtype, torch.float32, fn) for fn in _FULL_PRECISION},
    **{norm: functools.partial(_norm, norm, wide_on_gpu) for norm, wide_on_gpu in _NORMS.items()},
}
