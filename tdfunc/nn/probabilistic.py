"""Sequences of key-routed modules that give a distribution."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch.distributions import Distribution

from tdfunc.keys import NestedKey
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.nn.composite import CompositeDistribution
from tdfunc.nn.sampling import ProbabilisticTensorDictModule
from tdfunc.nn.scales import NormalParamExtractor as NormalParamExtractor  # older pickles name it here
from tdfunc.nn.sequential import Step, TensorDictSequential
from tdfunc.nn.settings import InteractionType, set_skip_existing
from tdfunc.tree.base import Tree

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
        result = self._through(self._steps()[:-1], tensordict if in_place else tensordict.thaw())
        if tensordict_out is not None:
            return cast(T, tensordict_out.update(result))
        return result.freeze() if tensordict._frozen else result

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
        tree, parts, last = tensordict.thaw(), {}, self._samplers()[-1]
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
