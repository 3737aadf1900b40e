"""The base of optimizers that wrap another. Each keeps the other's state keys, and adds its own beside them."""

from typing import Any, ClassVar

from torch import Tensor

from tdfunc.core.packed import is_packed
from tdfunc.core.traverse import entries_of, with_entries
from tdfunc.optim.members import choose, common_value
from tdfunc.optim.optimizer import Optimizer, Restore, State, dict_of, require_optimizer, tree_like
from tdfunc.tree.base import Tree

#: Goes before the keys of a wrapper that lies inside another of its kind, as in `ema(ema(...))`.
_INNER = "inner_"


class Wrapper(Optimizer):
    """An optimizer around another. Pickles name the attributes of instances."""

    #: The keys that this wrapper adds to the state.
    _keys: ClassVar[tuple[str, ...]]

    def __init__(self, optimizer: Optimizer) -> None:
        self._inner = require_optimizer(optimizer, "optimizer")

    def _clashes(self, key: str) -> bool:
        return key.replace(_INNER, "") in self._keys

    def _joined(self, inner: State, *own: Any) -> State:
        """The whole state, from the inner optimizer's and an entry for each of `_keys`."""
        renamed = {_INNER + key if self._clashes(key) else key: entry for key, entry in inner.items()}
        return renamed | dict(zip(self._keys, own, strict=True))

    def _split(self, state: State) -> tuple[Any, ...]:
        """The inverse of `_joined`."""
        if not all([key in state for key in ("step", *self._keys)]):
            raise self._foreign_state(state, ("step", *self._keys))
        inner = {key: entry for key, entry in state.items() if key not in self._keys}
        inner = {key.removeprefix(_INNER) if self._clashes(key) else key: entry for key, entry in inner.items()}
        return inner, *[state[key] for key in self._keys]

    def _step_where(
        self, mask: Tensor, params: Tree, grads: Tree, state: State, restore: Restore
    ) -> tuple[Tree, State]:
        """A step of the inner optimizer for the members where `mask` holds. The others stay as they are."""
        new, new_state = self._inner._step(params, grads, state, restore)
        if common_value(mask):
            return new, new_state
        after = tree_like(params, new_state)
        return choose(mask, new, params), dict_of(
            choose(mask, after, _with_new_counts(tree_like(params, state), after))
        )


def _with_new_counts(before: Tree, after: Tree) -> Tree:
    """A state with a zero for each count that the step which led to `after` has added under `"missed"`."""
    if is_packed(before):
        return before
    entries = dict_of(before)
    for key, entry in entries_of(after).items():
        if key not in entries:
            entries[key] = entry * 0
        elif isinstance(entry, Tree):
            entries[key] = _with_new_counts(entries[key], entry)
    return with_entries(before, entries)
