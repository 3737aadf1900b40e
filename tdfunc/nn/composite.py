"""A distribution over several keys, and the values that any distribution can give."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent

from tdfunc.errors import KeyMismatchError
from tdfunc.keys import NestedKey, unravel_key
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.nn.routed import suffixed
from tdfunc.nn.settings import InteractionType
from tdfunc.tree.base import Tree


def draw(dist: Distribution, shape: Sequence[int] = ()) -> Any:
    """A sample, through which gradients pass if the distribution allows it."""
    return (dist.rsample if dist.has_rsample else dist.sample)(torch.Size(shape))


def statistic(dist: Distribution, kind: InteractionType, samples_for_mean: int = 1000) -> Any:
    """The mean, mode, median or deterministic value. A mean that has no formula is estimated from samples."""
    if isinstance(dist, CompositeDistribution):
        return dist._gathered(lambda part: statistic(part, kind, samples_for_mean))
    if kind is InteractionType.DETERMINISTIC:
        if hasattr(dist, "deterministic_sample"):
            return dist.deterministic_sample
        base = dist
        while isinstance(base, Independent):
            base = base.base_dist
        kind = InteractionType.MODE if base.has_enumerate_support else InteractionType.MEAN
    try:
        return getattr(dist, kind.value)
    except (AttributeError, NotImplementedError):
        if kind is InteractionType.MEAN:
            return draw(dist, (samples_for_mean,)).mean(0)
        raise NotImplementedError(
            f"{type(dist).__name__} has no {kind.value}. Choose another kind with set_interaction_type."
        ) from None


def renamed(names: Iterable[NestedKey], name_map: Mapping[Any, NestedKey] | None) -> list[NestedKey]:
    """The keys of a composite distribution's values."""
    new = {unravel_key(name): unravel_key(key) for name, key in (name_map or {}).items()}
    keys = [new.get(name, name) for name in map(unravel_key, names)]
    if len(set(keys)) != len(keys):
        raise KeyMismatchError(f"two parts of the distribution have one key, in {keys}. Change name_map.")
    return keys


class CompositeDistribution(Distribution, Mapping[NestedKey, Distribution]):
    """Independent distributions under several keys. Its values, log-probabilities and entropies are trees.

    >>> from torch.distributions import Bernoulli, Normal
    >>> params = tdfunc.TensorDict(move={"loc": 0.0, "scale": 1.0}, fire={"probs": 0.5})
    >>> dist = tdfunc.nn.CompositeDistribution(params, {"move": Normal, "fire": Bernoulli})
    >>> dist.log_prob(dist.mean.set("fire", 1.0)).to_dict()
    {'move_log_prob': tensor(-0.9189), 'fire_log_prob': tensor(-0.6931)}

    It is also a mapping from each key to its distribution. As in tensordict, `has_rsample` is false, so a probabilistic
    module draws without gradients. `rsample` gives them for the parts that allow it.

    Args:
        params: For each name, a child with the keyword arguments of its distribution. Its batch size is the
            `batch_shape`.
        distribution_map: The class of each name's distribution.
        name_map: The key of a name's value, where it is not the name itself.
        extra_kwargs: More keyword arguments, by name.
        log_prob_key: Where `include_sum` puts the total log-probability.
        entropy_key: Where `include_sum` puts the total entropy.
    """

    arg_constraints: dict[str, Any] = {}
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self,
        params: Tree,
        distribution_map: Mapping[Any, Callable[..., Distribution]],
        *,
        name_map: Mapping[Any, NestedKey] | None = None,
        extra_kwargs: Mapping[Any, Mapping[str, object]] | None = None,
        log_prob_key: NestedKey | None = None,
        entropy_key: NestedKey | None = None,
    ) -> None:
        super().__init__(params.batch_size, validate_args=False)
        extra = {unravel_key(name): options for name, options in (extra_kwargs or {}).items()}
        parts = [make(**params[name], **extra.get(unravel_key(name), {})) for name, make in distribution_map.items()]
        self.dists = dict(zip(renamed(distribution_map, name_map), parts, strict=True))
        self.log_prob_key, self.entropy_key = log_prob_key or "sample_log_prob", entropy_key or "entropy"

    @classmethod
    def from_distributions(
        cls,
        params: Tree,
        distributions: Mapping[Any, Distribution],
        *,
        name_map: Mapping[Any, NestedKey] | None = None,
        log_prob_key: NestedKey | None = None,
        entropy_key: NestedKey | None = None,
    ) -> Self:
        """Join distributions that exist.

        Args:
            params: Gives the `batch_shape`. Its entries are not read.
            distributions: The distribution of each name.
            name_map: The key of a name's value, where it is not the name itself.
            log_prob_key: Where `include_sum` puts the total log-probability.
            entropy_key: Where `include_sum` puts the total entropy.

        Returns:
            The composite distribution.
        """
        composite = cls(params, {}, log_prob_key=log_prob_key, entropy_key=entropy_key)
        composite.dists = dict(zip(renamed(distributions, name_map), distributions.values(), strict=True))
        return composite

    def __getitem__(self, key: NestedKey) -> Distribution:
        return self.dists[unravel_key(key)]

    def __iter__(self) -> Iterator[NestedKey]:
        return iter(self.dists)

    def __len__(self) -> int:
        return len(self.dists)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dists})"

    def _gathered(self, value_of: Callable[[Distribution], Tensor], shape: Sequence[int] = ()) -> TensorDict:
        return TensorDict({key: value_of(part) for key, part in self.dists.items()}, (*shape, *self.batch_shape))

    def _applied(self, method: str, values: Tree) -> TensorDict:
        results = {suffixed(key, f"_{method}"): getattr(part, method)(values[key]) for key, part in self.dists.items()}
        return TensorDict(results, values.batch_size)

    def sample(self, sample_shape: Sequence[int] = ()) -> TensorDict:  # type: ignore[override]
        """Draw from every part.

        Args:
            sample_shape: The dims to put before `batch_shape`.

        Returns:
            The value of each key.
        """
        return self._gathered(lambda part: part.sample(torch.Size(sample_shape)), sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> TensorDict:  # type: ignore[override]
        """Draw from every part, with gradients for those that allow it.

        Args:
            sample_shape: The dims to put before `batch_shape`.

        Returns:
            The value of each key.
        """
        return self._gathered(lambda part: draw(part, sample_shape), sample_shape)

    @property
    def mode(self) -> TensorDict:  # type: ignore[override]
        """The mode of each part."""
        return self._gathered(lambda part: part.mode)

    @property
    def mean(self) -> TensorDict:  # type: ignore[override]
        """The mean of each part."""
        return self._gathered(lambda part: part.mean)

    @property
    def deterministic_sample(self) -> TensorDict:
        """The value of each part under `InteractionType.DETERMINISTIC`."""
        return statistic(self, InteractionType.DETERMINISTIC)

    def log_prob(self, sample: Tree) -> TensorDict:  # type: ignore[override]
        """The log-probability of each part's value.

        Args:
            sample: The value of each key.

        Returns:
            A new tree, with `_log_prob` appended to each key. `sum("feature", reduce=True)` gives the total.
        """
        return self._applied("log_prob", sample)

    def log_prob_composite(self, sample: Tree, *, include_sum: bool | None = None) -> TensorDict:
        """The log-probability of each part's value, and optionally their total.

        Args:
            sample: The value of each key.
            include_sum: Add the total for each row, under `log_prob_key`.

        Returns:
            A new tree, with `_log_prob` appended to each key.
        """
        parts = self._applied("log_prob", sample)
        return parts.set(self.log_prob_key, parts.sum("feature", reduce=True)) if include_sum else parts

    def entropy(self, samples_mc: int = 1, *, include_sum: bool | None = None) -> TensorDict:  # type: ignore[override]
        """The entropy of each part.

        Args:
            samples_mc: From how many samples to estimate an entropy that has no formula.
            include_sum: Add the total for each row, under `entropy_key`.

        Returns:
            A new tree, with `_entropy` appended to each key.
        """
        parts = TensorDict({}, self.batch_shape)
        for key, part in self.dists.items():
            try:
                entropy = part.entropy()
            except NotImplementedError:
                entropy = -part.log_prob(draw(part, (samples_mc,))).mean(0)
            parts[suffixed(key, "_entropy")] = entropy
        return parts.set(self.entropy_key, parts.sum("feature", reduce=True)) if include_sum else parts

    entropy_composite = entropy

    def cdf(self, sample: TensorDict) -> TensorDict:  # type: ignore[override]
        """The cumulative probability of each part's value.

        Args:
            sample: The value of each key.

        Returns:
            `sample`, updated with `_cdf` appended to each key.
        """
        return sample.update(self._applied("cdf", sample))

    def icdf(self, sample: TensorDict) -> TensorDict:  # type: ignore[override]
        """The quantile of each part.

        Args:
            sample: A probability under each key with `_cdf` appended, or else under the key itself.

        Returns:
            `sample`, updated with `_icdf` appended to each key.
        """
        given = {key: sample[suffixed(key, "_cdf") if suffixed(key, "_cdf") in sample else key] for key in self.dists}
        return sample.update(self._applied("icdf", TensorDict(given, sample.batch_size)))
