"""Key-routed modules that build a distribution and draw from it, alone or in a sequence."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor
from torch.distributions import Distribution

from tdfunc.core.batch import as_batch
from tdfunc.errors import MismatchError
from tdfunc.keys import NestedKey, as_path
from tdfunc.leaves.constant import Constant
from tdfunc.mutable.facade import Mutable
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.nn.distributions import CompositeDistribution, Delta, renamed, statistic
from tdfunc.nn.distributions import NormalParamExtractor as NormalParamExtractor  # older pickles name it here
from tdfunc.nn.routed import Keys, TensorDictModuleBase, as_keys, suffixed, write
from tdfunc.nn.sequential import Step, TensorDictSequential
from tdfunc.nn.settings import IGNORED, InteractionType, interaction_type, set_skip_existing, skip_existing
from tdfunc.tree.base import Tree

# The key-routed module that builds a distribution and draws from it.


@contextlib.contextmanager
def drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    """Lend the state of `generator` to the global one, since torch's distributions take no generator."""
    if generator is None:
        yield
        return
    device = generator.device
    rng: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    where = () if device.type == "cpu" else (device,)
    before = rng.get_rng_state(*where)
    rng.set_rng_state(generator.get_state(), *where)
    try:
        yield
    finally:
        generator.set_state(rng.get_rng_state(*where))
        rng.set_rng_state(before, *where)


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
        out_keys: The key of the value. A `CompositeDistribution` has several, by default those of its parts.
        distribution_class: Makes the distribution. The default, `Delta`, copies the input.
        distribution_kwargs: More keyword arguments for it.
        default_interaction_type: Which value to take outside any `set_interaction_type`.
        return_log_prob: Also write the value's log-probability.
        log_prob_key: Where. By default, the value's key with `_log_prob` appended.
        log_prob_keys: The same for several values, in the order of `out_keys`.
        n_empirical_estimate: How many samples stand in for a mean that the distribution does not have.
        num_samples: Draw several values for each row. The result is then a new tree, with these dims in front.
        generator: What to draw from in place of the global generator: a generator, a seed, or the key of either. A
            seed in the tree is replaced with the next one. Other threads must not draw meanwhile.
        cache_dist: Has no effect, here as in tensordict.
    """

    # The defaults are here too, for instances from older pickles.
    num_samples: torch.Size | None = None
    generator: torch.Generator | NestedKey | None = None
    _log_prob_keys: list[NestedKey] | None = None

    def __init__(
        self,
        in_keys: Keys | Mapping[str, NestedKey],
        out_keys: Keys | None = None,
        *,
        distribution_class: Callable[..., Any] = Delta,
        distribution_kwargs: Mapping[str, Any] | None = None,
        default_interaction_type: InteractionType | str = InteractionType.DETERMINISTIC,
        return_log_prob: bool = False,
        log_prob_key: NestedKey | None = None,
        log_prob_keys: Sequence[NestedKey] | None = None,
        n_empirical_estimate: int = 1000,
        num_samples: int | Sequence[int] | None = None,
        generator: torch.Generator | int | NestedKey | None = None,
        cache_dist: bool = False,
    ) -> None:
        super().__init__()
        self.distribution_class = distribution_class
        options = {} if distribution_kwargs is None else distribution_kwargs
        self.distribution_kwargs = options if isinstance(options, torch.nn.Module) else dict(options.items())
        if out_keys is None and "distribution_map" in options:
            out_keys = renamed(options["distribution_map"], options.get("name_map"))
        keys = as_keys(IGNORED if out_keys is None else out_keys)
        self.in_keys = as_keys(list(in_keys.values()) if isinstance(in_keys, Mapping) else in_keys)
        self.dist_keys = list(in_keys) if isinstance(in_keys, Mapping) else [as_path(key)[-1] for key in self.in_keys]
        if len(set(self.dist_keys)) != len(self.dist_keys):
            raise ValueError(f"the in_keys {self.in_keys} end alike. Give a dict from keyword to key.")
        if log_prob_key is not None and log_prob_keys is not None:
            raise TypeError("give log_prob_key or log_prob_keys, not both.")
        scores = as_keys(log_prob_key or list(log_prob_keys or [suffixed(key, "_log_prob") for key in keys]))
        if len(scores) != len(keys) or set(scores) & set(keys):
            raise ValueError(f"each of {keys} needs a key of its own for its log-probability, but those are {scores}.")
        if len(keys) == 1:
            self.log_prob_key = scores[0]
        else:
            self._log_prob_keys = scores
        self.out_keys = keys + scores if return_log_prob else keys
        self.default_interaction_type = InteractionType(default_interaction_type)
        self.return_log_prob, self.n_empirical_estimate = return_log_prob, n_empirical_estimate
        self.num_samples = None if num_samples is None else torch.Size(as_batch(num_samples))
        self.generator = torch.Generator().manual_seed(generator) if isinstance(generator, int) else generator

    @property
    def log_prob_keys(self) -> list[NestedKey]:
        """The key of each value's log-probability."""
        return self._log_prob_keys or [self.log_prob_key]

    @property
    def dist_params_keys(self) -> list[NestedKey]:
        """The keys of the distribution's arguments."""
        return list(self.in_keys)

    @property
    def dist_sample_keys(self) -> list[NestedKey]:
        """The keys of the values."""
        return [key for key in self._out_keys if key not in self.log_prob_keys]

    def get_dist(self, tensordict: Tree) -> Distribution:
        """Build the distribution.

        Args:
            tensordict: Has the `in_keys`.

        Returns:
            An instance of `distribution_class`.
        """
        given = {name: self._read(tensordict, key) for name, key in zip(self.dist_keys, self.in_keys, strict=True)}
        return self.distribution_class(**given, **self.distribution_kwargs)

    build_dist_from_params = get_dist

    def log_prob(self, tensordict: Tree, *, dist: Distribution | None = None) -> Any:
        """Score the value that a tree already holds.

        Args:
            tensordict: Has the value, and the `in_keys` unless `dist` is given.
            dist: The distribution, if it is already built.

        Returns:
            The log-probability: a tensor, or for a `CompositeDistribution` a tree with the `log_prob_keys`.
        """
        dist = self.get_dist(tensordict) if dist is None else dist
        if not isinstance(dist, CompositeDistribution):
            return dist.log_prob(self._read(tensordict, self._out_keys[0]))
        names = dict(zip(self.dist_sample_keys, self.log_prob_keys, strict=True))
        scores = {
            names.get(key, suffixed(key, "_log_prob")): part.log_prob(self._read(tensordict, key))
            for key, part in dist.items()
        }
        return TensorDict(scores, tensordict.batch_size)

    def _resolve_generator(self, tree: Any) -> tuple[torch.Generator | None, Callable[[Any], object] | None]:
        """The generator to draw from, and what to call with it afterwards if its seed came from `tree`."""
        key = self.generator
        if key is None or isinstance(key, torch.Generator):
            return key, None
        source = self._read(tree, key)
        if isinstance(source, torch.Generator):
            return source, None
        if isinstance(source, Tensor) and source.numel() != 1:
            raise MismatchError(
                f"the seed at {key!r} has the shape {list(source.shape)}. Give one number for all rows."
            )
        devices = [x.device for x in tree.select(*self.in_keys).values(True, True) if isinstance(x, Tensor)]

        def store_next_seed(generator: torch.Generator) -> None:
            seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))
            tree.set(key, source.new_full(source.shape, seed).long() if isinstance(source, Tensor) else Constant(seed))

        if isinstance(source, Tensor):
            source = source.long()
        return torch.Generator(devices[0] if devices else "cpu").manual_seed(int(source)), store_next_seed

    def _draw(self, dist: Distribution, existing: Any, with_gradients: bool) -> tuple[Any, Any]:
        """One part's value, unless it is `existing`, and its log-probability if that is wanted."""
        kind, shape = interaction_type() or self.default_interaction_type, self.num_samples or torch.Size()
        if existing is None and kind is InteractionType.RANDOM:
            # A distribution that squashes its samples cannot always score them afterwards, so it may do both at once.
            joint = getattr(dist, "rsample_and_log_prob" if with_gradients else "sample_and_log_prob", None)
            if joint is not None and self.return_log_prob:
                return joint(shape)
            value = dist.rsample(shape) if with_gradients else dist.sample(shape)
        else:
            value = statistic(dist, kind, self.n_empirical_estimate) if existing is None else existing
            value = value.expand(shape + value.shape) if shape else value
        return value, dist.log_prob(value) if self.return_log_prob else None

    def _parts(self, dist: Distribution) -> Mapping[NestedKey, Distribution]:
        """The distribution of each value."""
        keys = self.dist_sample_keys
        parts = dist.dists if isinstance(dist, CompositeDistribution) else {keys[0]: dist}
        if keys != [IGNORED] and any([key not in parts for key in keys]):
            raise MismatchError(
                f"the distribution gives values for {list(parts)}, but out_keys is {keys}. For several values use a "
                "CompositeDistribution, and name them with its name_map."
            )
        return parts

    def _step(self, tree: Mutable, kept: list[NestedKey]) -> Mutable:
        dist, outputs = self.get_dist(tree), []
        parts = self._parts(dist)
        names = dict(zip(self.dist_sample_keys, self.log_prob_keys, strict=True))
        generator, after = self._resolve_generator(tree)
        with drawing_from(generator):
            for key, part in parts.items():
                stays = key in kept or (skip_existing() is True and key in tree and key not in self.in_keys)
                value, score = self._draw(part, tree[key] if stays else None, dist.has_rsample)
                outputs.append((key, value))
                if self.return_log_prob:
                    outputs.append((names.get(key, suffixed(key, "_log_prob")), score))
        if after is not None:
            after(generator)
        return write(tree.expand(self.num_samples + tree.batch_size) if self.num_samples else tree, outputs, kept)


# Sequences of key-routed modules that give a distribution.

T = TypeVar("T", bound=Tree)


def _is_probabilistic(step: Step) -> bool:
    return isinstance(step, (ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential))


class ProbabilisticTensorDictSequential(TensorDictSequential):
    """A `TensorDictSequential` with probabilistic steps, which can give their distribution.

    >>> from torch.distributions import Normal
    >>> policy = tdfunc.nn.ProbabilisticTensorDictSequential(
    ...     tdfunc.nn.TensorDictModule(tdfunc.nn.NormalParamExtractor(), ["h"], ["loc", "scale"]),
    ...     tdfunc.nn.ProbabilisticTensorDictModule(["loc", "scale"], "a", distribution_class=Normal),
    ... )
    >>> policy.get_dist(tdfunc.freeze({"h": [3.0, 0.0]})).mean
    tensor([3.])

    Args:
        modules: The steps, or one list or dict of them.
        return_composite: Make `get_dist` and `log_prob` cover every probabilistic step, and not only the last. That is
            the default if the last step is not probabilistic.
        options: `partial_tolerant`, `selected_out_keys` and `inplace`, as `TensorDictSequential` takes them.
    """

    return_composite = False
    #: Set by `tdfunc.compat.install()`, since code written for tensordict counts on two things: `get_dist` leaves the
    #: outputs of the earlier steps in its input, and several probabilistic steps make a composite by default.
    _follows_tensordict: ClassVar[bool] = False

    def __init__(
        self, *modules: Step | list[Any] | Mapping[str, Step], return_composite: bool | None = None, **options: Any
    ) -> None:
        super().__init__(*modules, **options)
        found = [_is_probabilistic(step) for step in self]
        if not any(found) or (return_composite is False and not found[-1]):
            raise TypeError(
                "the last step must be a ProbabilisticTensorDictModule, or with return_composite any step. Otherwise "
                "use TensorDictSequential."
            )
        by_default = not found[-1] or (self._follows_tensordict and sum(found) > 1)
        self.return_composite = by_default if return_composite is None else return_composite

    def _kind(self, steps: list[Any]) -> Callable[..., TensorDictSequential]:
        if self.return_composite and any(map(_is_probabilistic, steps)):
            return functools.partial(ProbabilisticTensorDictSequential, return_composite=True)
        if steps and _is_probabilistic(steps[-1]):
            return functools.partial(ProbabilisticTensorDictSequential, return_composite=False)
        return TensorDictSequential

    def _samplers(self) -> list[Any]:
        return [step for step in self if _is_probabilistic(step)]

    @property
    def log_prob_keys(self) -> list[NestedKey]:
        """The keys of the log-probabilities of all probabilistic steps."""
        return [key for step in self._samplers() for key in step.log_prob_keys]

    @property
    def log_prob_key(self) -> NestedKey:
        """The key of the last probabilistic step's log-probability."""
        return self._samplers()[-1].log_prob_key

    @property
    def dist_params_keys(self) -> list[NestedKey]:
        """The keys of the arguments of all distributions."""
        return [key for step in self._samplers() for key in step.dist_params_keys]

    @property
    def dist_sample_keys(self) -> list[NestedKey]:
        """The keys of the values of all distributions."""
        return [key for step in self._samplers() for key in step.dist_sample_keys]

    @property
    def num_samples(self) -> torch.Size:
        """The dims that a call puts in front of the batch size."""
        return torch.Size([size for step in reversed(self._samplers()) for size in step.num_samples or ()])

    @property
    def default_interaction_type(self) -> InteractionType:
        """That of the last probabilistic step."""
        return self._samplers()[-1].default_interaction_type

    def get_dist_params(self, tensordict: T, tensordict_out: Tree | None = None) -> T:
        """Run all steps but the last.

        Args:
            tensordict: The input.
            tensordict_out: A tree to update with the result.

        Returns:
            A new tree with the input's entries and those outputs, or the updated `tensordict_out`.
        """
        in_place = self._follows_tensordict and tensordict_out is None and not getattr(tensordict, "is_locked", True)
        working = tensordict if in_place else self._working_copy(tensordict, tensordict_out)
        result = self._through(self._steps()[:-1], working)
        if tensordict_out is not None:
            return cast(T, tensordict_out.update(result))
        return result.freeze(copy=False) if tensordict._frozen else result

    def build_dist_from_params(self, tensordict: Tree) -> Distribution:
        """The distribution of the last probabilistic step, without running the steps before it.

        Args:
            tensordict: What `get_dist_params` gave.

        Returns:
            The distribution.
        """
        return self._samplers()[-1].build_dist_from_params(tensordict)

    def _composite(self, tensordict: Tree, keep_values: bool) -> CompositeDistribution:
        """Each distribution depends on the earlier values: new draws, or with `keep_values` those in the input."""
        tree, parts, last = self._working_copy(tensordict), {}, self._samplers()[-1]
        for step in self:
            if not _is_probabilistic(step):
                tree = self._through([step], tree)
                continue
            if isinstance(step, ProbabilisticTensorDictSequential) and step.return_composite:
                dist = step._composite(tree, keep_values)
            else:
                dist = step.get_dist(tree)
            parts.update(dist.dists if isinstance(dist, CompositeDistribution) else {step.dist_sample_keys[-1]: dist})
            if step is last:
                break
            with set_skip_existing(step.dist_sample_keys if keep_values else None):
                tree = self._through([step], tree)
        return CompositeDistribution.from_distributions(tree, parts)

    def get_dist(self, tensordict: Tree, tensordict_out: Tree | None = None) -> Distribution:
        """Build the distribution that a call would draw from.

        Args:
            tensordict: The input, which is left as it is.
            tensordict_out: A tree to update with the outputs of the earlier steps, unless `return_composite`.

        Returns:
            The distribution of the last step, or with `return_composite` a `CompositeDistribution` of all. Each of
            those is conditional on a new draw from the ones before it.
        """
        if self.return_composite:
            return self._composite(tensordict, keep_values=False)
        return self[-1].get_dist(self.get_dist_params(tensordict, tensordict_out))

    def log_prob(self, tensordict: Tree, *, dist: Distribution | None = None) -> Any:
        """Score the values that a tree already holds, under the current parameters.

        Args:
            tensordict: The input and the values.
            dist: The distribution, if it is already built.

        Returns:
            The log-probability: a tensor, or for a composite distribution a tree with the `log_prob_keys`. Each is
            conditional on the earlier values in `tensordict`.
        """
        if not self.return_composite:
            if dist is None:
                return self[-1].log_prob(self.get_dist_params(tensordict))
            return self[-1].log_prob(tensordict, dist=dist)
        parts: Any = self._composite(tensordict, keep_values=True) if dist is None else dist
        names = dict(zip(self.dist_sample_keys, self.log_prob_keys, strict=True))
        scores = {names[key]: part.log_prob(tensordict[key]) for key, part in parts.items()}
        return TensorDict(scores, tensordict.batch_size)
