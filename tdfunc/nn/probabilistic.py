"""Key-routed modules that build a distribution and draw from it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from tdfunc.keys import NestedKey, as_path, unravel_key
from tdfunc.nn.routed import TensorDictModuleBase, as_keys, write
from tdfunc.nn.sequential import TensorDictSequential
from tdfunc.nn.settings import IGNORED, InteractionType, interaction_type, skip_existing

_SCALE_MAPPINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softplus": torch.nn.functional.softplus,
    "exp": torch.exp,
    "expln": lambda x: torch.where(x <= 0, x.clamp_max(0).exp(), x.clamp_min(0).log1p() + 1),
    "relu": torch.relu,
    "none": lambda x: x,
}


class NormalParamExtractor(torch.nn.Module):
    """Splits the last dim of a tensor in two: a location, and a scale that is made positive.

    >>> tdfunc.nn.NormalParamExtractor()(torch.tensor([3.0, 0.0]))
    (tensor([3.]), tensor([1.]))

    Args:
        scale_mapping: `"softplus"`, `"exp"`, `"expln"`, `"relu"`, `"none"`, or `"biased_softplus_B_M"`: a softplus
            that is `B` at zero and never below `M`. Left out, `B` is 1 and `M` is 0.01.
        scale_lb: The least scale.
    """

    def __init__(self, scale_mapping: str = "biased_softplus_1.0", scale_lb: float = 1e-4) -> None:
        super().__init__()
        self.scale_mapping, self.scale_lb = scale_mapping, scale_lb
        if scale_mapping.startswith("biased_softplus"):
            numbers = [float(part) for part in scale_mapping.split("_")[2:]]
            at_zero, self._floor = numbers + [1.0, 0.01][len(numbers) :]
            self._shift = at_zero - self._floor + math.log(-math.expm1(self._floor - at_zero))
        elif scale_mapping not in _SCALE_MAPPINGS:
            raise ValueError(f"scale_mapping is one of {[*_SCALE_MAPPINGS, 'biased_softplus']}, not {scale_mapping!r}.")

    def forward(self, tensor: Tensor, *others: Any) -> tuple[Any, ...]:
        """`(loc, scale, *others)`."""
        if tensor.shape[-1] % 2:
            raise ValueError(f"the last dim of {list(tensor.shape)} is odd, so it does not split into loc and scale.")
        loc, scale = tensor.chunk(2, -1)
        if self.scale_mapping in _SCALE_MAPPINGS:
            scale = _SCALE_MAPPINGS[self.scale_mapping](scale)
        else:
            scale = torch.nn.functional.softplus(scale + self._shift) + self._floor
        return loc, scale.clamp_min(self.scale_lb), *others


class ProbabilisticTensorDictModule(TensorDictModuleBase):
    """Builds a distribution from the entries of a tree, and writes a value of it.

    >>> policy = tdfunc.nn.ProbabilisticTensorDictModule(
    ...     ["loc"], ["action"], distribution_class=torch.distributions.Normal, distribution_kwargs={"scale": 1.0},
    ...     return_log_prob=True,
    ... )
    >>> policy(tdfunc.freeze({"loc": 2.0})).to_dict()
    {'loc': tensor(2.), 'action': tensor(2.), 'action_log_prob': tensor(-0.9189)}

    Args:
        in_keys: A dict from the distribution's keywords to keys, or keys whose last parts are those keywords.
        out_keys: The key of the value.
        distribution_class: Makes the distribution.
        distribution_kwargs: More keyword arguments for it.
        default_interaction_type: Which value to take outside any `set_interaction_type`.
        return_log_prob: Also write the value's log-probability.
        log_prob_key: Where. By default, the value's key with `_log_prob` appended.
        n_empirical_estimate: How many samples stand in for a mean that the distribution does not have.
    """

    def __init__(
        self,
        in_keys: Any,
        out_keys: Any = None,
        *,
        distribution_class: Callable[..., Any],
        distribution_kwargs: Mapping[str, Any] | None = None,
        default_interaction_type: InteractionType | str = InteractionType.DETERMINISTIC,
        return_log_prob: bool = False,
        log_prob_key: NestedKey | None = None,
        n_empirical_estimate: int = 1000,
    ) -> None:
        super().__init__()
        keys = as_keys(IGNORED if out_keys is None else out_keys)
        if len(keys) != 1:
            raise ValueError(f"a distribution gives one value, but out_keys is {keys}. Use a module for each.")
        named = isinstance(in_keys, Mapping)
        self.in_keys = as_keys(list(in_keys.values()) if named else in_keys)
        self.dist_keys = list(in_keys) if named else [as_path(key)[-1] for key in self.in_keys]
        if len(set(self.dist_keys)) != len(self.dist_keys):
            raise ValueError(f"the in_keys {self.in_keys} end alike. Give a dict from keyword to key.")
        *parents, name = as_path(keys[0])
        self.log_prob_key = unravel_key(log_prob_key or (*parents, f"{name}_log_prob"))
        self.out_keys = [keys[0], self.log_prob_key] if return_log_prob else keys
        self.distribution_class, self.distribution_kwargs = distribution_class, dict(distribution_kwargs or {})
        self.default_interaction_type = InteractionType(default_interaction_type)
        self.return_log_prob, self.n_empirical_estimate = return_log_prob, n_empirical_estimate

    def get_dist(self, tensordict: Any) -> Distribution:
        """The distribution that the entries of a tree describe."""
        given = {name: self._read(tensordict, key) for name, key in zip(self.dist_keys, self.in_keys, strict=True)}
        return self.distribution_class(**given, **self.distribution_kwargs)

    def log_prob(self, tensordict: Any) -> Tensor:
        """The log-probability of the value that a tree already holds."""
        return self.get_dist(tensordict).log_prob(self._read(tensordict, self._out_keys[0]))

    def _draw(self, dist: Any) -> Tensor:
        kind = interaction_type() or self.default_interaction_type
        sample = dist.rsample if dist.has_rsample else dist.sample
        if kind is InteractionType.RANDOM:
            return sample()
        if kind is InteractionType.DETERMINISTIC:
            if hasattr(dist, "deterministic_sample"):
                return dist.deterministic_sample
            base = dist
            while isinstance(base, torch.distributions.Independent):
                base = base.base_dist
            kind = InteractionType.MODE if base.has_enumerate_support else InteractionType.MEAN
        try:
            return getattr(dist, kind.value)
        except (AttributeError, NotImplementedError):
            if kind is InteractionType.MEAN:
                return sample((self.n_empirical_estimate,)).mean(0)
            raise NotImplementedError(
                f"{type(dist).__name__} has no {kind.value}. Choose another kind with set_interaction_type."
            ) from None

    def _step(self, tree: Any, kept: list[NestedKey]) -> Any:
        dist, key = self.get_dist(tree), self._out_keys[0]
        value = (
            tree[key]
            if key in kept or (skip_existing() is True and key in tree and key not in self.in_keys)
            else self._draw(dist)
        )
        log_prob = [(self.log_prob_key, dist.log_prob(value))] if self.return_log_prob else []
        return write(tree, [(key, value), *log_prob], kept)


def _is_probabilistic(steps: list[Any]) -> bool:
    return bool(steps) and isinstance(steps[-1], (ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential))


class ProbabilisticTensorDictSequential(TensorDictSequential):
    """A `TensorDictSequential` whose last step is probabilistic. It takes the same arguments.

    >>> from torch.distributions import Normal
    >>> policy = tdfunc.nn.ProbabilisticTensorDictSequential(
    ...     tdfunc.nn.TensorDictModule(tdfunc.nn.NormalParamExtractor(), ["h"], ["loc", "scale"]),
    ...     tdfunc.nn.ProbabilisticTensorDictModule(["loc", "scale"], "a", distribution_class=Normal),
    ... )
    >>> policy.get_dist(tdfunc.freeze({"h": [3.0, 0.0]})).mean
    tensor([3.])
    """

    def __init__(self, *modules: Any, **options: Any) -> None:
        super().__init__(*modules, **options)
        if not _is_probabilistic(self._steps()):
            raise TypeError(
                "the last step must be a ProbabilisticTensorDictModule. Otherwise use TensorDictSequential."
            )

    def _kind(self, steps: list[Any]) -> type[TensorDictSequential]:
        return ProbabilisticTensorDictSequential if _is_probabilistic(steps) else TensorDictSequential

    def get_dist_params(self, tensordict: Any) -> Any:
        """A new tree with the outputs of all steps but the last."""
        result = self._through(self._steps()[:-1], tensordict.thaw())
        return result.freeze() if tensordict._frozen else result

    def get_dist(self, tensordict: Any) -> Distribution:
        """The distribution of the last step. The tree is left as it is."""
        return self[-1].get_dist(self.get_dist_params(tensordict))

    def log_prob(self, tensordict: Any) -> Tensor:
        """The log-probability of the value that a tree already holds, under the current parameters."""
        return self[-1].log_prob(self.get_dist_params(tensordict))
