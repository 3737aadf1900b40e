"""Private names: what a `torch.nn.Module` keeps inside."""

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _SpectralNorm

# Where a `torch.nn.Module` keeps things in its `__dict__`.
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"
FORWARD_HOOKS, FORWARD_PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"
BACKWARD_HOOKS, BACKWARD_PRE_HOOKS = "_backward_hooks", "_backward_pre_hooks"
TRANSIENT_BUFFERS = "_non_persistent_buffers_set"
#: What `module.compile()` adds, and the child in which `torch.compile(module)` keeps the module.
COMPILED_CALL, COMPILED_CHILD = "_compiled_call_impl", "_orig_mod"
#: The name under which attention layers have their `reset_parameters`.
RESET_PARAMETERS = "_reset_parameters"

BatchNorm, InstanceNorm, SpectralNorm = _BatchNorm, _InstanceNorm, _SpectralNorm


def check_batch_norm_input(layer: _BatchNorm, x: Tensor) -> None:
    """Raise if `x` has the wrong number of dims for `layer`."""
    layer._check_input_dim(x)


def caches_parametrizations() -> bool:
    """Whether a `parametrize.cached()` block is open."""
    return parametrize._cache_enabled > 0


#: The attributes that every module has.
MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
#: The tables of the hooks that apply to every module.
GLOBAL_MODULE_HOOKS = tuple(
    vars(torch.nn.modules.module)[f"_global{name}"]
    for name in (FORWARD_HOOKS, FORWARD_PRE_HOOKS, BACKWARD_HOOKS, BACKWARD_PRE_HOOKS)
)
#: Where a transform of `torch.distributions` remembers its inverse.
INVERSE_TRANSFORM = "_inv"
