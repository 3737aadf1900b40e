"""Private names: what a `torch.nn.Module` and a distribution keep inside."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from tdfunc._torch.lookup import private

# Where a `torch.nn.Module` keeps things in its `__dict__`.
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"
FORWARD_HOOKS, FORWARD_PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"
BACKWARD_HOOKS, BACKWARD_PRE_HOOKS = "_backward_hooks", "_backward_pre_hooks"
HOOKS = (FORWARD_PRE_HOOKS, FORWARD_HOOKS, BACKWARD_PRE_HOOKS, BACKWARD_HOOKS)
TRANSIENT_BUFFERS = "_non_persistent_buffers_set"
#: The attributes that every module has.
MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
#: The tables of the hooks that apply to every module.
GLOBAL_MODULE_HOOKS = tuple([private(f"torch.nn.modules.module:_global{name}", "tdfunc.jit") for name in HOOKS])
#: What `module.compile()` adds, and the child in which `torch.compile(module)` keeps the module.
COMPILED_CALL, COMPILED_CHILD = "_compiled_call_impl", "_orig_mod"
#: The name under which attention layers have their `reset_parameters`.
RESET_PARAMETERS = "_reset_parameters"

BatchNorm = private("torch.nn.modules.batchnorm:_BatchNorm", "batch norm under vmap")
InstanceNorm = private("torch.nn.modules.instancenorm:_InstanceNorm", "instance norm under vmap")
SpectralNorm = private("torch.nn.utils.parametrizations:_SpectralNorm", "spectral norm under vmap")


def check_batch_norm_input(layer: Any, x: Tensor) -> None:
    """Raise if `x` has the wrong number of dims for a batch norm."""
    layer._check_input_dim(x)


def caches_parametrizations() -> bool:
    """Whether a `parametrize.cached()` block is open."""
    return parametrize._cache_enabled > 0


#: The global in which `register_kl` keeps what it is given.
KL_DIVERGENCES = "_KL_REGISTRY"
#: Where a transform of `torch.distributions` remembers its inverse.
INVERSE_TRANSFORM = "_inv"
#: Where it remembers its last argument and result.
TRANSFORM_CACHE = "_cached_x_y"
#: Where a distribution keeps its batch shape, and a Wishart the positions of those dims, counted from the end.
BATCH_SHAPE, WISHART_BATCH_DIMS = "_batch_shape", "_batch_dims"
#: The tensors that distributions keep without their batch dims, with the number of their other dims.
UNBROADCAST_EVENT_DIMS = {
    "_unbroadcasted_scale_tril": 2,
    "_unbroadcasted_cov_factor": 2,
    "_unbroadcasted_cov_diag": 1,
    "_capacitance_tril": 2,
}
#: Whether it checks values; and another name for whichever of `probs` and `logits` it was given.
VALIDATES, PROBS_OR_LOGITS = "_validate_args", "_param"
