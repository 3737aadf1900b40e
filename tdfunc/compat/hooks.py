"""The methods that torchrl calls and tdfunc's own API leaves out. `attach` copies each class here onto one of ours."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributions import Distribution

from tdfunc import nn
from tdfunc.compat import lacking
from tdfunc.compat.names import AGGREGATE
from tdfunc.core.traverse import entries_of, walk, with_entries
from tdfunc.familiar import LazyStackedTensorDict
from tdfunc.keys import NestedKey
from tdfunc.leaves.ragged import Ragged
from tdfunc.mutable.blocks import Blocks
from tdfunc.mutable.facade import Mutable
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.nn.distributions import draw, statistic
from tdfunc.nn.routed import suffixed
from tdfunc.nn.sequential import Step, sequence_keys
from tdfunc.records.tensorclass import TensorClass
from tdfunc.tree.base import Tree
from tdfunc.tree.reading import MISSING
from tdfunc.typing import BatchSize, Device, DimNames


def _as_asked(
    entry: Any,
    as_list: bool = False,
    as_padded_tensor: bool = False,
    as_nested_tensor: bool = False,
    padding_side: str = "right",
    padding_value: float = 0.0,
    layout: torch.layout | None = None,
) -> Any:
    """Ragged rows in the form that the options of tensordict's `get` ask for."""
    if not isinstance(entry, Ragged) or not (as_list or as_padded_tensor or as_nested_tensor):
        return entry
    if as_list:
        return entry.tolist()
    if as_nested_tensor:
        return torch.nested.as_nested_tensor(entry.tolist(), layout=layout)
    if padding_side == "right":
        return TensorDict({"rows": entry}, entry.batch_size).to_padded_tensor(padding_value)["rows"]
    return torch.nn.utils.rnn.pad_sequence(entry.tolist(), True, padding_value, padding_side)


_apply = Mutable.apply


class _TreeHooks:
    def get(self: Any, key: NestedKey, default: object = None, **options: Any) -> Any:
        """`get` with tensordict's options for ragged rows, which raises if its default is `NO_DEFAULT`."""
        entry = Tree.get(self, key, default)
        if entry is MISSING:
            return self[key]
        return _as_asked(entry, **options) if options else entry

    def _get_str(self: Any, key: str, default: object = MISSING) -> Any:
        entry = entries_of(self).get(key)
        if entry is None:
            return self[key] if default is MISSING else default
        return entry if type(entry) is Tensor else self._expose(entry)

    def _set_str(
        self: Any,
        key: str,
        value: object,
        *,
        inplace: bool = False,
        validated: bool = False,
        non_blocking: bool = False,
    ) -> Any:
        return self.set(key, value, inplace=inplace)

    @functools.wraps(_apply)
    def apply(self: Any, *args: Any, named: bool = False, nested_keys: bool = False, **options: Any) -> Any:
        if named:
            return self.named_apply(*args, nested_keys=nested_keys, **options)
        return _apply(self, *args, **options)

    def _fast_apply(self: Any, *args: Any, filter_empty: bool | None = False, **options: Any) -> Any:
        """`apply`, where `device=None` clears the device and a result with no leaves may be `None`."""
        result = self.apply(*args, filter_empty=filter_empty, **options)
        if options.get("out") is not None or options.get("inplace"):
            return result
        if filter_empty and result.is_empty():
            return None
        return result.clear_device_() if options.get("device", MISSING) is None else result

    def contiguous(self: Any, *, canonical: bool = False, inplace: bool = False) -> Any:
        """With `canonical`, even dims of size 1 get the strides of a new tensor, as some recurrent kernels require."""
        if not canonical:
            return Blocks.contiguous(self, inplace=inplace)
        result = self.apply(lambda x: x.contiguous().view(-1).view(x.shape), filter_empty=False)
        return self.update(result) if inplace else result

    def _has_names(self: Any) -> bool:
        return any(self.names)

    def _stack_onto_(self: Any, rows: Sequence[Tree], dim: int) -> Any:
        return self.update_(TensorDict.lazy_stack(rows, dim))

    def to_lazystack(self: Any, dim: int = 0) -> Any:
        """Every tree takes ragged rows as it is, so this copies only the nesting."""
        return self.copy()

    def clear_refs_for_compile_(self: Any) -> Any:
        """Forget what a `with` block on this tree would undo."""
        self._on_exit = None
        return self

    def record_stream(self: Any, stream: torch.Stream) -> Any:
        """`Tensor.record_stream` on every tensor that is on a GPU."""
        for _, leaf in walk(self):
            if isinstance(leaf, Tensor) and leaf.is_cuda:
                leaf.record_stream(stream)
        return self


class _TensorDictHooks:
    #: Ragged rows have no dim of their own, and any will do for taking the tree apart.
    stack_dim = 0
    _get_sub_tensordict = TensorDict.get_sub_tensordict

    @classmethod
    def _new_unsafe(
        cls: Any,
        source: Any = None,
        batch_size: BatchSize | None = None,
        device: Device | None = None,
        names: DimNames | None = None,
        non_blocking: bool | None = None,
        lock: bool = False,
        nested: bool = True,
        **entries: object,
    ) -> Any:
        return cls(source, batch_size, device, names, lock=lock, **entries)

    @property
    def tensordicts(self: Any) -> list[TensorDict]:
        """The rows of a tree with ragged leaves. They are locked, since a new key would not reach this tree."""
        if not isinstance(self, LazyStackedTensorDict):
            raise AttributeError("only a tree with ragged leaves has tensordicts. Use unbind().")
        return [row.lock_() for row in TensorDict.unbind(cast(TensorDict, self))]

    @property
    def _has_exclusive_keys(self: Any) -> bool:
        return len({frozenset(row.keys(True, True)) for row in self.unbind()}) > 1


class _RecordHooks:
    def __getattr__(self: Any, name: str) -> Any:
        """torchrl wraps this method. Fields are properties here, so it has nothing to find."""
        return object.__getattribute__(self, name)

    @property
    def _tensordict(self: Any) -> Tree:
        """A plain tree over the record's own dict of entries, so that a change to one shows in the other."""
        return with_entries(self._rekeyed(), cast(dict[str, Any], entries_of(self)))

    @classmethod
    def _from_tensordict(
        cls: Any, tensordict: Tree, non_tensordict: Mapping[str, object] | None = None, safe: bool = True
    ) -> Any:
        return cls.from_tensordict(tensordict, non_tensordict)


class _SequenceHooks:
    @staticmethod
    def _compute_in_and_out_keys(steps: Sequence[Step]) -> tuple[list[NestedKey], list[NestedKey]]:
        return sequence_keys(steps)


def _dist_sample(module: Any, dist: Distribution, interaction_type: nn.InteractionType | None = None) -> Any:
    kind = interaction_type or nn.interaction_type() or module.default_interaction_type
    if kind is nn.InteractionType.RANDOM:
        return draw(dist, module.num_samples or ())
    return statistic(dist, kind, getattr(module, "n_empirical_estimate", 1000))


def _summed_in_blocks(method: Callable[..., Any]) -> Callable[..., Any]:
    """Inside `with set_composite_lp_aggregate(True):`, a tree of log-probabilities or entropies is added up."""

    @functools.wraps(method)
    def summed(*args: object, **kwargs: object) -> Any:
        with AGGREGATE.move(False):
            result = method(*args, **kwargs)
        return result.sum("feature", reduce=True) if AGGREGATE.read() and isinstance(result, Tree) else result

    return summed


_init_sampler = nn.ProbabilisticTensorDictModule.__init__


class _SamplerHooks:
    _composite_lp_aggreate_at_init = False  # tensordict's spelling
    _CHANGE_IN_C_LP_A = "{}: " + lacking("sampling inside set_composite_lp_aggregate(True)")
    _dist_sample = _dist_sample
    log_prob = _summed_in_blocks(nn.ProbabilisticTensorDictModule.log_prob)

    @functools.wraps(_init_sampler)  # type: ignore[misc]
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if AGGREGATE.read():
            raise NotImplementedError(lacking("building a module inside set_composite_lp_aggregate(True)"))
        _init_sampler(self, *args, **kwargs)

    def forward(self: Any, *args: Any, _requires_sample: bool = True, **kwargs: Any) -> Any:
        if not _requires_sample:
            raise NotImplementedError(lacking("_requires_sample=False"))
        return nn.TensorDictModuleBase.forward(self, *args, **kwargs)

    def _update_td_lp(self: Any, log_probs: TensorDict) -> None:
        """Move each part's log-probability to the key that this module has for it."""
        for key, wanted in zip(self.dist_sample_keys, self.log_prob_keys, strict=True):
            log_probs.rename_key_(suffixed(key, "_log_prob"), wanted)


class _ProbabilisticSequenceHooks:
    _follows_tensordict = True
    _dist_sample = _dist_sample
    log_prob = _summed_in_blocks(nn.ProbabilisticTensorDictSequential.log_prob)


class _CompositeHooks:
    log_prob = _summed_in_blocks(nn.CompositeDistribution.log_prob)
    entropy = _summed_in_blocks(nn.CompositeDistribution.entropy)


class _ModuleHooks:
    strict = False


def attach() -> None:
    """Give tdfunc's classes the attributes above."""
    for target, hooks in [
        (Mutable, _TreeHooks),
        (TensorDict, _TensorDictHooks),
        (TensorClass, _RecordHooks),
        (nn.TensorDictModule, _ModuleHooks),
        (nn.TensorDictSequential, _SequenceHooks),
        (nn.ProbabilisticTensorDictModule, _SamplerHooks),
        (nn.ProbabilisticTensorDictSequential, _ProbabilisticSequenceHooks),
        (nn.CompositeDistribution, _CompositeHooks),
    ]:
        for name, value in vars(hooks).items():
            if name in ("__init__", "__getattr__") or not name.startswith("__"):
                setattr(target, name, value)
