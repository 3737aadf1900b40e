"""Small steps that several rules share."""

import torch
from torch import Tensor

from tdfunc._torch import is_transformed
from tdfunc.optim.hyper import Value
from tdfunc.transforms.context import is_recording


def is_plain_eager(*values: Value) -> bool:
    """Whether no autograd graph, transform or compiler records these, so that temporaries may be written over."""
    if is_recording() or is_transformed():
        return False
    for x in values:
        if x.requires_grad if type(x) is Tensor else isinstance(x, Tensor):
            return False
    return True


def root(x: Tensor, plain_eager: bool) -> Tensor:
    """The square root. Its slope is infinite at 0, which would make a gradient through the step NaN."""
    return (x if plain_eager else x.clamp_min(torch.finfo(x.dtype).tiny)).sqrt()
