"""An ensemble of freshly initialized copies of a key-routed module."""

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch.nn import Module, Parameter

from tdfunc.keys import NestedKey
from tdfunc.modules.copy import independent_copy
from tdfunc.modules.ensemble import Ensemble
from tdfunc.modules.members import refuse_gradient_hooks
from tdfunc.modules.state import distinct, module_tensors
from tdfunc.mutable.base import Mutable
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.nn.base import TensorDictModuleBase, reset_layer


def _fresh(module: Module) -> Module:
    """A copy whose trainable parameters are drawn anew."""
    originals, copies = distinct(module_tensors(module)).values(), {}
    for x in originals:
        copies[id(x)] = Parameter(x.detach().clone(), x.requires_grad) if isinstance(x, Parameter) else x.clone()
    member = independent_copy(module, dict(copies)).apply(reset_layer)
    for x in originals:
        if isinstance(x, Parameter) and not x.requires_grad:
            copies[id(x)].copy_(x)
    return member


class EnsembleModule(TensorDictModuleBase):
    """An `Ensemble` of copies of a key-routed module, each initialized anew by its layers' `reset_parameters`.

    >>> critic = tdfunc.nn.TensorDictModule(torch.nn.Linear(4, 1), ["obs"], ["q"])
    >>> tdfunc.nn.EnsembleModule(critic, 3)(tdfunc.TensorDict(obs=torch.ones(5, 4), batch_size=5)).batch_size
    torch.Size([3, 5])

    It returns a new tree, whose first batch dim goes over the copies. Frozen parameters keep their values. A warning
    names any trainable ones that were random once, and that no layer draws again.

    Args:
        module: The key-routed module, which is left as it is.
        num_copies: The number of members.
        expand_input: Whether all share the input. Otherwise its first batch dim goes over them.
        chunk_size: As for `Ensemble`.
        vectorize: As for `Ensemble`.

    Attributes:
        ensemble: The `Ensemble`.
    """

    def __init__(
        self,
        module: Module,
        num_copies: int,
        expand_input: bool = True,
        *,
        chunk_size: int | None = None,
        vectorize: bool = True,
    ) -> None:
        super().__init__()
        if not hasattr(module, "in_keys"):
            raise TypeError(f"a {type(module).__name__} has no in_keys. Wrap it in TensorDictModule, or use Ensemble.")
        self.in_keys, self.out_keys = list(module.in_keys), list(module.out_keys)  # type: ignore[arg-type]
        refuse_gradient_hooks(module)
        members = [_fresh(module) for _ in range(num_copies)]
        in_dims = None if expand_input else 0
        self.ensemble = Ensemble(members, in_dims=in_dims, chunk_size=chunk_size, vectorize=vectorize)
        self.training = module.training
        alike = [
            name
            for name, x in self.ensemble.stacked.named_parameters()
            if num_copies > 1
            and x.requires_grad
            and not x.is_meta
            and torch.equal(x[0], x[1])
            and len(x[0].unique()) > 2
        ]
        if alike:
            warnings.warn(
                f"all members start with the same {alike}, which no reset_parameters draws anew. Define that method, "
                "or build the members yourself for nn.Ensemble.",
                stacklevel=2,
            )

    def _gather(self, args: Sequence[object], kwargs: Mapping[str, object]) -> TensorDict:
        tree = super()._gather(args, kwargs)
        if self.ensemble.in_dims == 0:
            tree.batch_size = [len(self.ensemble)]
        return tree

    def _step(self, tree: Mutable, kept: list[NestedKey]) -> Mutable:
        return self.ensemble(tree)
