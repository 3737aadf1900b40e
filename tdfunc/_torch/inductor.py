"""Private names: handing inductor a function of tensors, without dynamo. They are imported on use."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tdfunc._torch.lookup import private


def as_fx_graph(fn: Callable[..., object], tensors: Sequence[Tensor]) -> Any:
    """The operators that `fn` calls for tensors like these, as a `GraphModule`. Nothing is computed."""
    make_fx = private("torch.fx.experimental.proxy_tensor:make_fx", 'backend="inductor"')
    return make_fx(lambda *inputs: fn(*inputs), tracing_mode="fake")(*tensors)


def compile_with_inductor(module: Any, tensors: Sequence[Tensor]) -> Callable[..., object]:
    """The compiled form of such a module. It rounds where eager kernels do, and makes no CUDA graph of its own."""
    options = {"emulate_precision_casts": True, "triton.cudagraphs": False}
    return private("torch._inductor:compile", 'backend="inductor"')(module, list(tensors), options)
