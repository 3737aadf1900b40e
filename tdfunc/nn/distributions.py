"""Distributions that torch lacks, over tensors and over trees, and layers that make their parameters."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, RelaxedOneHotCategorical, constraints
from torch.distributions.utils import broadcast_all
from torch.special import log_ndtr, ndtri

from tdfunc._torch import is_vmapped
from tdfunc.core.batch import as_batch
from tdfunc.errors import KeyMismatchError, MismatchError
from tdfunc.keys import NestedKey, unravel_key
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.nn.routed import suffixed
from tdfunc.nn.settings import InteractionType
from tdfunc.tracing.context import is_recording
from tdfunc.tree.base import Tree
from tdfunc.typing import Device

# Distributions that policies need and torch lacks. Their methods are those of `torch.distributions`.

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Delta(Distribution):
    """All mass on one value. Its log-probability is `inf` there, and `-inf` elsewhere.

    >>> tdfunc.nn.Delta(torch.tensor([1.0, 2.0])).sample((2,))
    tensor([[1., 2.],
            [1., 2.]])

    Args:
        param: The value.
        atol: The absolute tolerance within which another value counts as this one.
        rtol: The relative tolerance.
        batch_shape: The leading dims of `param`. By default, all that `event_shape` leaves.
        event_shape: The dims of one value. By default those that `batch_shape` leaves, or else the last.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    has_rsample = True

    def __init__(
        self,
        param: Tensor,
        atol: float = 1e-6,
        rtol: float = 1e-6,
        batch_shape: Sequence[int] | None = None,
        event_shape: Sequence[int] | None = None,
    ) -> None:
        self.param, self.atol, self.rtol = param, atol, rtol
        cut = len(batch_shape) if batch_shape else param.ndim - len(event_shape) if event_shape else -1
        super().__init__(param.shape[:cut], param.shape[cut:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.param

    mode = deterministic_sample = mean

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.param.expand((*sample_shape, *self.param.shape))

    def log_prob(self, value: Tensor) -> Tensor:
        close = (value - self.param).abs() <= self.atol + self.rtol * self.param.abs()
        for _ in self.event_shape:
            close = close.all(-1)
        return torch.where(close, math.inf, -math.inf).to(torch.result_type(self.param, 1.0))


class OneHotCategorical(Categorical):
    """A categorical distribution whose values are one-hot integer tensors.

    >>> tdfunc.nn.OneHotCategorical(logits=torch.tensor([0.0, 2.0, 1.0])).mode
    tensor([0, 1, 0])

    `rsample` gives one-hot floats, with the gradient of a relaxed sample at temperature 1.

    Args:
        logits: Unnormalized log-probabilities, with the categories in the last dim.
        probs: Probabilities, in place of `logits`.
        validate_args: Whether torch checks the arguments.
    """

    def __init__(
        self, logits: Tensor | None = None, probs: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(probs, logits, validate_args)

    def _one_hot(self, index: Tensor) -> Tensor:
        return torch.nn.functional.one_hot(index, self.param_shape[-1])

    @property
    def mode(self) -> Tensor:
        return self._one_hot(self.logits.argmax(-1))

    deterministic_sample = mode

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._one_hot(super().sample(torch.Size(sample_shape)))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        relaxed = RelaxedOneHotCategorical(self.logits.new_ones(()), logits=self.logits)
        soft = relaxed.rsample(torch.Size(sample_shape))
        return self._one_hot(soft.argmax(-1)) + (soft - soft.detach())

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value.to(self.logits.dtype).argmax(-1))


def _log_density(z: Tensor) -> Tensor:
    return -0.5 * z.square() - _LOG_SQRT_2PI


def _normal_quantile(log_p: Tensor) -> Tensor:
    """The standard normal quantile of `exp(log_p)`, also where that probability would underflow."""
    least = math.log(torch.finfo(log_p.dtype).tiny) / 2
    tail = log_p.clamp_max(least)
    z = -(-2 * tail).sqrt()
    for _ in range(3):  # Newton's method; far out, the slope of log_ndtr is close to -z - 1 / z
        z = z + (log_ndtr(z) - tail) / (z + 1 / z)
    return torch.where(log_p < least, z, ndtri(log_p.clamp(least, -torch.finfo(log_p.dtype).eps).exp()))


class TruncatedNormal(Distribution):
    """A normal distribution that is restricted to an interval.

    >>> tdfunc.nn.TruncatedNormal(0.0, 1.0, 0.0, torch.inf).mean
    tensor(0.7979)

    Args:
        loc: The mean before truncation.
        scale: The standard deviation before truncation.
        a: The lower bound, which may be `-inf`.
        b: The upper bound, which may be `inf`.
        validate_args: Whether to check the arguments.
    """

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    has_rsample = True

    def __init__(
        self,
        loc: Tensor | float,
        scale: Tensor | float,
        a: Tensor | float,
        b: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        self.loc, self.scale, self.a, self.b = broadcast_all(loc, scale, a, b)
        super().__init__(self.loc.shape, validate_args=validate_args)
        if validate_args is not False and not is_recording() and not is_vmapped(self.a - self.b):
            if (self.a >= self.b).any():
                raise ValueError("the lower bound a must be less than the upper bound b everywhere.")
        # An infinite bound would make gradients NaN, so one with no mass beyond it stands in.
        far, mode = 40 * self.scale.detach(), self.mode.detach()
        low = (torch.where(self.a.isinf(), mode - far, self.a) - self.loc) / self.scale
        high = (torch.where(self.b.isinf(), mode + far, self.b) - self.loc) / self.scale
        # Small probabilities are precise only in the left tail, so an interval on the right is mirrored.
        self._mirrored = low + high > 0
        self._low, self._high = torch.where(self._mirrored, -high, low), torch.where(self._mirrored, -low, high)
        self._unit = torch.where(self._mirrored, -self.scale, self.scale)
        self._log_mass = log_ndtr(self._high) + (-(log_ndtr(self._low) - log_ndtr(self._high)).expm1()).log()

    @property
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.a, self.b)

    def _edge_terms(self) -> tuple[Tensor, Tensor]:
        """By how much truncation moves the first and the second moment of a standard normal."""
        at_low, at_high = [(_log_density(z) - self._log_mass).exp() for z in (self._low, self._high)]
        return at_low - at_high, self._low * at_low - self._high * at_high

    @property
    def mode(self) -> Tensor:
        return self.loc.clamp(self.a, self.b)

    @property
    def mean(self) -> Tensor:
        return (self.loc + self._unit * self._edge_terms()[0]).clamp(self.a, self.b)

    @property
    def variance(self) -> Tensor:
        first, second = self._edge_terms()
        return self.scale.square() * (1 + second - first.square()).clamp_min(0)

    def entropy(self) -> Tensor:
        return _LOG_SQRT_2PI + 0.5 + self.scale.log() + self._log_mass + self._edge_terms()[1] / 2

    def log_prob(self, value: Tensor) -> Tensor:
        inside = _log_density((value - self.loc) / self.scale) - self._log_mass - self.scale.log()
        return inside.masked_fill((value < self.a) | (value > self.b), -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        z = ((value - self.loc) / self._unit).clamp(self._low, self._high)
        share = (log_ndtr(z) - self._log_mass).exp() - (log_ndtr(self._low) - self._log_mass).exp()
        return torch.where(self._mirrored, 1 - share, share).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        share = torch.where(self._mirrored, 1 - value, value).clamp_min(torch.finfo(value.dtype).tiny)
        z = _normal_quantile(torch.logaddexp(log_ndtr(self._low), share.log() + self._log_mass))
        return (self.loc + self._unit * z).clamp(self.a, self.b)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        uniform = torch.rand((*sample_shape, *self.batch_shape), dtype=self.loc.dtype, device=self.loc.device)
        margin = torch.finfo(uniform.dtype).eps / 2
        return self.icdf(uniform.clamp(margin, 1 - margin))


# Layers that give a normal distribution its location and its positive scale.

_SCALE_MAPPINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softplus": torch.nn.functional.softplus,
    "exp": torch.exp,
    "expln": lambda x: torch.where(x <= 0, x.clamp_max(0).exp(), x.clamp_min(0).log1p() + 1),
    "relu": torch.relu,
    "none": lambda x: x,
}


def _biased_softplus(name: str) -> tuple[float, float]:
    """The shift and the floor that the name `"biased_softplus_B_M"` stands for."""
    numbers = [float(part) for part in name.split("_")[2:]]
    at_zero, floor = numbers + [1.0, 0.01][len(numbers) :]
    return at_zero - floor + math.log(-math.expm1(floor - at_zero)), floor


class PositiveScale(torch.nn.Module):
    """What the two layers share: a function, chosen by name, that makes a scale positive."""

    def __init__(self, scale_mapping: str, scale_lb: float) -> None:
        super().__init__()
        self.scale_mapping, self.scale_lb = scale_mapping, scale_lb
        if scale_mapping.startswith("biased_softplus"):
            self._shift, self._floor = _biased_softplus(scale_mapping)
        elif scale_mapping not in _SCALE_MAPPINGS:
            raise ValueError(f"scale_mapping is one of {[*_SCALE_MAPPINGS, 'biased_softplus']}, not {scale_mapping!r}.")

    def _positive(self, scale: Tensor) -> Tensor:
        if self.scale_mapping in _SCALE_MAPPINGS:
            scale = _SCALE_MAPPINGS[self.scale_mapping](scale)
        else:
            scale = torch.nn.functional.softplus(scale + self._shift) + self._floor
        return scale.clamp_min(self.scale_lb)


class NormalParamExtractor(PositiveScale):
    """Splits the last dim of a tensor in two: a location, and a scale that is made positive.

    >>> tdfunc.nn.NormalParamExtractor()(torch.tensor([3.0, 0.0]))
    (tensor([3.]), tensor([1.]))

    Args:
        scale_mapping: `"softplus"`, `"exp"`, `"expln"`, `"relu"`, `"none"`, or `"biased_softplus_B_M"`: a softplus
            that is `B` at zero and never below `M`. Left out, `B` is 1 and `M` is 0.01.
        scale_lb: The least scale.
    """

    def __init__(self, scale_mapping: str = "biased_softplus_1.0", scale_lb: float = 1e-4) -> None:
        super().__init__(scale_mapping, scale_lb)

    def forward(self, tensor: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """Split `tensor`.

        Args:
            tensor: Has a last dim of even size.
            others: Passed through.

        Returns:
            `(loc, scale, *others)`.
        """
        if tensor.shape[-1] % 2:
            raise ValueError(f"the last dim of {list(tensor.shape)} is odd, so it does not split into loc and scale.")
        loc, scale = tensor.chunk(2, -1)
        return loc, self._positive(scale), *others


class AddStateIndependentNormalScale(PositiveScale):
    """Takes a location, and adds a learned scale that does not depend on it.

    >>> tdfunc.nn.AddStateIndependentNormalScale(2, make_param=False)(torch.tensor([3.0, 4.0]))
    (tensor([3., 4.]), tensor([1., 1.]))

    Args:
        scale_shape: The last dims of the location. By default all elements share one scale.
        scale_mapping: The name of the function that makes the scale positive; see `NormalParamExtractor`.
        scale_lb: The least scale.
        device: Where to keep the scale.
        make_param: With `False`, the scale is a buffer and is not learned.
        init_value: Its first value, before `scale_mapping`.
    """

    def __init__(
        self,
        scale_shape: int | Sequence[int] | None = None,
        *,
        scale_mapping: str = "exp",
        scale_lb: float = 1e-4,
        device: Device | None = None,
        make_param: bool = True,
        init_value: float = 0.0,
    ) -> None:
        super().__init__(scale_mapping, scale_lb)
        self.scale_shape = torch.Size(() if scale_shape is None else as_batch(scale_shape))
        scale = torch.full(self.scale_shape, float(init_value), device=device)
        self.state_independent_scale = torch.nn.Parameter(scale) if make_param else torch.nn.Buffer(scale)

    def forward(self, loc: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """Add the scale.

        Args:
            loc: The location, whose shape ends in `scale_shape`.
            others: Passed through.

        Returns:
            `(loc, scale, *others)`, where the scale has the location's shape.
        """
        if loc.shape[loc.ndim - len(self.scale_shape) :] != self.scale_shape:
            raise MismatchError(f"the shape {list(loc.shape)} does not end in scale_shape, {list(self.scale_shape)}.")
        return loc, self._positive(self.state_independent_scale.expand_as(loc)), *others


# A distribution over trees.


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
