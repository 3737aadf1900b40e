"""The samplers that loop until they accept a draw, which no transform can follow. NumPy runs them, key by key.

torch has the derivatives of their samples, but no rules for those under vmap and jit. So they are an operator too.
"""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.random.threefry import WORD


def _draw(sampler: str, key: Tensor, parameters: list[Tensor]) -> Tensor:
    keys, like = key.reshape(-1, 2).tolist(), parameters[0]
    arrays = [x.cpu().double().numpy(force=True).reshape(len(keys), -1) for x in parameters if keys]
    drawn = np.empty((len(keys), like.numel() // max(len(keys), 1)))
    for row, (high, low) in enumerate(keys):
        generator = np.random.Generator(np.random.PCG64((high & WORD) << 32 | low & WORD))
        first, *rest = [x[row] for x in arrays]
        drawn[row] = getattr(generator, sampler)(first.astype(np.int64) if sampler == "binomial" else first, *rest)
    return torch.from_numpy(drawn).view(like.shape).to(like.dtype).to(like.device)


def _members_first(x: Tensor, dim: int | None, size: int) -> Tensor:
    """An argument of a vmap rule with the members' dim first, whether it had one or not."""
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


def _draw_members(info: Any, in_dims: Any, sampler: str, key: Tensor, parameters: list[Tensor]) -> Any:
    parameters = [_members_first(x, dim, info.batch_size) for x, dim in zip(parameters, in_dims[2], strict=True)]
    return torch.ops.tdfunc.draw_on_host(sampler, _members_first(key, in_dims[1], info.batch_size), parameters), 0


def _slope(sampler: str, arguments: list[Tensor]) -> Tensor:
    kernel: Any = _torch.dirichlet_grad if sampler == "dirichlet" else _torch.standard_gamma_grad
    return kernel(*[x.contiguous() for x in arguments])


def _slope_members(info: Any, in_dims: Any, sampler: Any, arguments: list[Tensor]) -> Any:
    arguments = [_members_first(x, dim, info.batch_size) for x, dim in zip(arguments, in_dims[1], strict=True)]
    return sample_slope(sampler, *arguments), 0


_library = torch.library.Library("tdfunc", "FRAGMENT")
_library.define("draw_on_host(str sampler, Tensor key, Tensor[] parameters) -> Tensor")
_library.impl("draw_on_host", _draw, "CompositeExplicitAutograd")
torch.library.register_fake("tdfunc::draw_on_host", lambda _, key, xs: xs[0].new_empty(xs[0].shape), lib=_library)
torch.library.register_vmap("tdfunc::draw_on_host", _draw_members, lib=_library)
_library.define("sample_slope(str sampler, Tensor[] arguments) -> Tensor")
_library.impl("sample_slope", _slope, "CompositeExplicitAutograd")
torch.library.register_fake("tdfunc::sample_slope", lambda _, xs: xs[0].new_empty(xs[0].shape), lib=_library)
torch.library.register_vmap("tdfunc::sample_slope", _slope_members, lib=_library)


def draw_on_host(sampler: str, key: Tensor, *parameters: Tensor) -> Tensor:
    """What the method `sampler` of a NumPy generator draws for each element of the parameters, in the first's dtype."""
    return torch.ops.tdfunc.draw_on_host(sampler, key, [x.detach() for x in torch.broadcast_tensors(*parameters)])


def sample_slope(sampler: Literal["standard_gamma", "dirichlet"], *arguments: Tensor) -> Tensor:
    """The derivative of each sample by its concentration, from the arguments of torch's kernel, all of one shape."""
    return torch.ops.tdfunc.sample_slope(sampler, list(arguments))
