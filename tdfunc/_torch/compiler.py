"""Private names: `torch.compile`, dynamo and inductor."""

import contextlib
import ctypes
import functools
import getpass
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tdfunc._torch.lookup import private

F = TypeVar("F", bound=Callable[..., Any])
#: What `nested_compile_region` puts on a function. Older versions of torch do not.
REGION_OPTIONS = "__marked_compile_region_config__"


def uncompiled(fn: Any) -> Any:
    """The function from which `torch.compile` made `fn`, or else `fn`."""
    # `functools.wraps` copies the attribute to other wrappers, which have other globals.
    is_wrapper = getattr(fn, "__globals__", {}).get("__name__") == "torch._dynamo.eval_frame"
    return getattr(fn, "_torchdynamo_orig_callable", fn) if is_wrapper else fn


def untraced(fn: F) -> F:
    """`torch.compiler.assume_constant_result`, without loading the compiler."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


#: `torch.empty_strided(shape, strides, dtype)` on the CPU, at a third of the cost.
empty_on_cpu = private("torch._C:_dynamo.guards._empty_strided_cpu", "tdfunc.jit")
_decompositions = private("torch._decomp:get_decompositions", "tdfunc.jit")


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test of whether other tensors have just the types, layouts, devices and flags that these have."""
    sizes: Any = [list(x.shape) for x in tensors]
    strides: Any = [list(x.stride()) for x in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def decompositions_of(ops: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    """torch's way to compute each overload of these operations with simpler ones."""
    return _decompositions(ops)


def cpp_compiler() -> str:
    """The C++ compiler that `torch.compile` would use. The variable `CXX` sets it, or inductor's own setting."""
    config = sys.modules.get("torch._inductor.config")
    named = os.environ.get("CXX", "g++") if config is None else config.cpp.cxx
    return str(named if isinstance(named, str) else named[-1])


def compiler_cache_folder() -> str:
    """Where `torch.compile` keeps what it has built. Asking torch would import its whole compiler."""
    user = str(os.getuid()) if hasattr(os, "getuid") else ""
    with contextlib.suppress(KeyError, OSError):
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    return os.environ.get("TORCHINDUCTOR_CACHE_DIR") or os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")


@functools.cache
def torch_library() -> ctypes.CDLL:
    """torch's own shared library, through which those that it depends on are found, such as OpenMP."""
    return ctypes.CDLL(torch._C.__file__)


def as_fx_graph(fn: Callable[..., object], tensors: Sequence[Tensor]) -> Any:
    """The operators that `fn` calls for tensors like these, as a `GraphModule`. Nothing is computed."""
    make_fx = private("torch.fx.experimental.proxy_tensor:make_fx", 'backend="inductor"')
    return make_fx(lambda *inputs: fn(*inputs), tracing_mode="fake")(*tensors)


def compile_with_inductor(module: Any, tensors: Sequence[Tensor]) -> Callable[..., object]:
    """The compiled form of such a module. It rounds where eager kernels do, and makes no CUDA graph of its own."""
    options = {"emulate_precision_casts": True, "triton.cudagraphs": False}
    return private("torch._inductor:compile", 'backend="inductor"')(module, list(tensors), options)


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
