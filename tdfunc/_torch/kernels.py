"""Private names: single kernels of layers, samplers and optimizers."""

from typing import Any

import torch
from torch import Tensor

from tdfunc._torch.lookup import private


def fused_adam_(param: Tensor, grad: Tensor, slots: list[Tensor], step: Tensor, options: dict[str, Any]) -> None:
    """The kernel of `torch.optim.Adam(fused=True)` for one parameter. It is silently wrong unless all strides agree."""
    torch._fused_adam_([param], [grad], slots[:1], slots[1:2], slots[2:], [step], amsgrad=len(slots) > 2, **options)


#: The check behind `torch.distributions`, which `jit` puts off until there are values.
is_all_true = private("torch:_is_all_true", "checking traced values")


#: The samplers behind `torch.distributions.Gamma` and `Dirichlet`, and the `autograd.Function` around the second.
standard_gamma = private("torch:_standard_gamma", "random.use")
sample_dirichlet = private("torch:_sample_dirichlet", "random.use")
DirichletFunction = private("torch.distributions.dirichlet:_Dirichlet", "random.use")
#: The argument through which fractional pooling takes its random numbers.
POOLING_SAMPLES = "_random_samples"
#: `(weight, mode)` gives the fan that Kaiming's initialization divides by.
kaiming_fan = private("torch.nn.init:_calculate_correct_fan", "nn.init")
#: What both of torch's `weight_norm` compute a weight with.
weight_norm = private("torch:_weight_norm", "weight norm in nn.call")
