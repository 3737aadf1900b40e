"""What all optimizers share: `init`, `step`, and the checks of their arguments."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from tdfunc.core.batch import rebatch
from tdfunc.core.node import Node
from tdfunc.core.packed import packed_alike, packed_as
from tdfunc.core.sequence import sequence_kind
from tdfunc.core.traverse import batch_of, entries_of, walk
from tdfunc.errors import KeyMismatchError, MismatchError, show
from tdfunc.keys import Path
from tdfunc.tracing.history import warn_if_history_grows
from tdfunc.transforms.grad import differentiable, has_gradient
from tdfunc.tree.base import Tree, as_plain
from tdfunc.tree.frozen import FrozenTensorDict, freeze
from tdfunc.tree.pytrees import as_tree, tensors_of

P = TypeVar("P")
#: The top-level entries of a state.
State: TypeAlias = dict[str, Any]
#: Turns a tree that has the paths of the parameters into the kind of pytree that the user gave.
Restore: TypeAlias = Callable[[Any], Any]


class Optimizer:
    """A pair of pure functions, `init` and `step`. It holds hyperparameters only, and never changes.

    The functions of `tdfunc.optim` make one, and `custom` makes one from a rule of your own.

    The state is a frozen tree with the batch size of the parameters, so `state[best]` selects members. `state["step"]`
    counts the updates made. Each running average is a child shaped like the parameters, named as in `torch.optim`.
    Once a parameter has gone without a gradient, `"missed"` counts how often.

    Args:
        hyper: The hyperparameters by name. The functions that make optimizers pass these.
        slots: The names of the running averages that the state keeps for each parameter.
    """

    def __init__(self, hyper: Mapping[str, Any], slots: Sequence[str] = ()) -> None:
        self._hyper, self._slots = dict(hyper), tuple(slots)

    def init(self, params: object) -> FrozenTensorDict:
        """The state before the first step.

        >>> list(tdfunc.optim.adam().init({"w": torch.ones(2)}).keys())
        ['step', 'exp_avg', 'exp_avg_sq']

        Args:
            params: A tree whose batch dims count the members, or a tensor or any other pytree.

        Returns:
            A frozen tree with the batch size of `params`. Packed parameters get packed averages.
        """
        if isinstance(params, (torch.nn.Module, Iterator)) and not isinstance(params, Tree):
            raise TypeError(f"init takes tensors, not a {type(params).__name__}. Use tdfunc.nn.parameters(module).")
        tree, restore = as_tree(params)
        return tree_like(tree, self._init(tree, restore))

    def step(self, params: P, grads: object, state: Tree) -> tuple[P, FrozenTensorDict]:
        """Take one step. The arguments stay as they are.

        >>> opt, w = tdfunc.optim.sgd(0.5), torch.ones(2)
        >>> w, state = opt.step(w, torch.tensor([1.0, 2.0]), opt.init(w))
        >>> w, state["step"]
        (tensor([0.5000, 0.0000]), tensor(1))

        If any input requires a gradient, so do the results, and they keep the graphs of all earlier steps alive.

        Args:
            params: Parameters like those that `init` was given.
            grads: Their gradients, under the same keys. A parameter that has none stays as it is.
            state: What `init` or the last step returned.

        Returns:
            The new parameters, with the structure and dtypes of `params`, and the new state.
        """
        if not isinstance(state, Tree):
            raise TypeError(f"the state is a tree, not a {type(state).__name__}. Call step(params, grads, state).")
        tree, restore = as_tree(params)
        if batch_of(state) != batch_of(tree):
            raise MismatchError(
                f"the state has the batch size {list(batch_of(state))}, and the parameters {list(batch_of(tree))}. "
                "Index or stack both alike."
            )
        kept = state if state._frozen else freeze(state)  # the new state may hold some of its tensors
        new, entries = self._step(tree, gradient_tree(tree, grads), dict_of(kept), restore)
        new_state = tree_like(tree, entries)
        warn_if_history_grows((tree, state), (new, new_state))
        return restore(new), new_state

    def _init(self, params: Tree, restore: Restore) -> State:
        """`init` for a tree."""
        raise NotImplementedError

    def _step(self, params: Tree, grads: Tree, state: State, restore: Restore) -> tuple[Tree, State]:
        """`step` for trees of one batch size. It does not write into `state`."""
        raise NotImplementedError

    def _foreign_state(self, keys: Iterable[str], wanted: Iterable[str]) -> KeyMismatchError:
        return KeyMismatchError(
            f"the state has {list(keys)}, but {self!r} needs {list(wanted)}. Make it with this optimizer's init, and "
            "call step(params, grads, state)."
        )


def require_optimizer(value: object, where: str) -> Optimizer:
    """Refuse what is not an optimizer."""
    if not isinstance(value, Optimizer):
        raise TypeError(f"{where} must be an optimizer, such as tdfunc.optim.adam(1e-3), not {value!r}.")
    return value


def dict_of(tree: Node) -> State:
    """A tree's own entries in a new dict."""
    return entries_of(tree).copy()  # type: ignore[attr-defined]


def tree_like(params: Tree, entries: Mapping[str, Any]) -> FrozenTensorDict:
    """A frozen tree of `entries`, with the batch size, names and device of `params`."""
    names = params.names
    return FrozenTensorDict._make(entries, batch_of(params), tuple(names) if any(names) else None, params.device)


def frozen(tree: Tree) -> Any:
    """A tree in the form in which a state can hold it."""
    return tree if tree._frozen else as_plain(tree, FrozenTensorDict)


def trained_part(params: Tree) -> FrozenTensorDict:
    """The leaves of `params` that can have gradients, as a plain frozen tree, which is packed if `params` is."""
    trained = frozen(differentiable(params))
    return packed_as(params, tree_like(params, entries_of(trained)))


def new_counter(params: Tree) -> Tensor:
    """A zero for each member, on the device of the parameters."""
    tensors = tensors_of(params)
    return torch.zeros(batch_of(params), dtype=torch.int64, device=tensors[0].device if tensors else params.device)


def _check_lengths(params: Node, grads: Node, path: Path = ()) -> None:
    """Refuse a list of gradients that is shorter than that of the parameters, since nothing tells which it lacks."""
    if packed_alike([params, grads]):
        return
    ours, given = entries_of(params), entries_of(grads)
    is_short = sequence_kind(grads) in (list, tuple) and len(given) < len(ours)
    if is_short and any([has_gradient(leaf) for at, leaf in walk(params) if at[0] not in given]):
        raise MismatchError(
            f"{f'at {show(path)}: ' if path else ''}there are {len(given)} gradients for {len(ours)} parameters. Put "
            "None in the place of each that is missing."
        )
    for key, grad in given.items():
        if type(grad) is not Tensor and isinstance(grad, Node) and isinstance(param := ours.get(key), Node):
            _check_lengths(param, grad, (*path, key))


def gradient_tree(params: Tree, given: object) -> Tree:
    """The user's gradients as a tree with the batch size of `params`, so that both have the same members."""
    if isinstance(given, dict) and all([grad is None for grad in given.values()]):
        return tree_like(params, {})
    grads = given if isinstance(given, Tree) else as_tree(given)[0]
    _check_lengths(params, grads)
    if batch_of(grads) == batch_of(params):
        return grads
    try:
        return rebatch(grads, batch_of(params))
    except RuntimeError as error:
        raise MismatchError(f"the gradients do not have the shape of the parameters: {error}") from None
