"""The key-routed module that builds a distribution and draws from it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from tdfunc.core.batch import as_batch
from tdfunc.errors import MismatchError
from tdfunc.keys import NestedKey, as_path
from tdfunc.leaves.constant import Constant
from tdfunc.mutable.base import Mutable
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.nn.base import Keys, TensorDictModuleBase, as_keys, suffixed, write
from tdfunc.nn.composite import CompositeDistribution, renamed, statistic
from tdfunc.nn.distributions import Delta
from tdfunc.nn.settings import IGNORED, InteractionType, interaction_type, skip_existing
from tdfunc.tree.base import Tree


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
