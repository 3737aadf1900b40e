"""What all optimizers share: `init`, `step`, and computing with a population, whose batch dims count its members."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from tdfunc._torch import is_transformed
from tdfunc.core.batch import rebatch
from tdfunc.core.crossing import as_plain
from tdfunc.core.node import N, Node, sequence_kind
from tdfunc.core.packed import packed_alike, packed_as, parts_of
from tdfunc.core.pairwise import pointwise
from tdfunc.core.traverse import batch_of, entries_of, replace_leaves, walk
from tdfunc.errors import KeyMismatchError, MismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import with_ndim
from tdfunc.leaves.ragged import Ragged, as_ragged, is_jagged
from tdfunc.optim.hyper import Value
from tdfunc.tracing.context import is_recording
from tdfunc.tracing.history import warn_if_history_grows
from tdfunc.transforms.grad import differentiable, has_gradient
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict, freeze
from tdfunc.tree.pytrees import as_tree, tensors_of
from tdfunc.typing import Shape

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


# Computing with the parameters and gradients of a population.

#: Takes a tensor with a value for each member, and gives the value for each row of a group of ragged rows.
ForRows: TypeAlias = Callable[[Tensor], Tensor]
_DENSE = (torch.strided, torch.jagged)


def common_value(values: Tensor) -> float | None:
    """The value that all members share, or `None` if they differ or if reading them is impossible or slow."""
    if is_recording() or type(values) is not Tensor or not values.is_cpu or is_transformed() or values.numel() > 1024:
        return None
    distinct = set(values.flatten().tolist())
    return float(*distinct) if len(distinct) == 1 else None


def widened(dtype: torch.dtype) -> torch.dtype:
    """At least single precision. In half precision, sums and running averages underflow or stall."""
    return torch.promote_types(dtype, torch.float32)


def as_wide(x: Tensor) -> Tensor:
    """A float tensor in at least single precision."""
    return x.to(widened(x.dtype))


def wide_zeros(x: Tensor) -> Tensor:
    """Where a sum or a running average for `x` starts."""
    return torch.zeros_like(x, dtype=widened(x.dtype), memory_format=torch.contiguous_format)


def densified(x: Any) -> Any:
    """A sparse tensor as an ordinary one. Anything else passes."""
    return x.to_dense() if isinstance(x, Tensor) and x.layout not in _DENSE else x


def is_ragged(entry: object) -> bool:
    """Whether an entry has rows of different shapes."""
    return type(entry) is not Tensor and (isinstance(entry, Ragged) or is_jagged(entry))


def _row_shape(leaf: Any) -> Shape:
    """The dims that number the rows of a ragged leaf."""
    return tuple(leaf.batch_size) if isinstance(leaf, Ragged) else (leaf.shape[0],)


def map_rows(fn: Callable[[list[Any], ForRows], Sequence[Any]], leaves: Sequence[Any], count: int) -> list[Any]:
    """Apply `fn` to ragged leaves, once for each group of rows that have one shape.

    Args:
        fn: Takes the group's rows of each leaf, stacked along one new dim. It is not called for absent or integer rows.
        leaves: Leaves with equally many rows, of which at least one is ragged.
        count: How many results `fn` has. They replace the rows of that many leaves, from the first on.
    """
    lead = _row_shape(next(leaf for leaf in leaves if is_ragged(leaf)))
    for leaf in leaves:
        if (found := _row_shape(leaf) if is_ragged(leaf) else tuple(leaf.shape[: len(lead)])) != lead:
            raise MismatchError(f"a parameter, its gradient and state have {list(lead)} rows, not {list(found)}.")

    def for_rows(positions: Tensor, values: Tensor) -> Tensor:
        return with_ndim(values, len(lead)).expand(lead).flatten()[positions]

    ragged = [as_ragged(leaf, lead) for leaf in leaves]
    groups, results = ragged[0]._groups(ragged[1:]), []
    for positions in groups:
        rows = [leaf._group(positions) for leaf in ragged]
        results.append(fn(rows, functools.partial(for_rows, positions)) if has_gradient(rows[0]) else rows)
    new = [leaf._regrouped(groups, [result[i] for result in results]) for i, leaf in enumerate(ragged[:count])]
    return [leaf._settle(leaf._codes) for leaf in new]


def map_leaves(fn: Callable[..., Tensor], first: N, *rest: Node) -> N:
    """A tree of `fn(*leaves)`, which is packed if `first` is. `fn` may get whole buffers, or groups of rows."""

    def apply(*leaves: Tensor) -> Tensor:
        if leaves[0].is_nested:  # torch pairs these only if they share their offsets tensor
            return map_rows(lambda rows, _: [fn(*rows)], leaves, 1)[0]
        return fn(*leaves)

    return packed_as(first, pointwise(apply, (first, *rest))) if rest else first._map(apply)


def map_members(fn: Callable[..., Tensor], value: Value, first: N, *rest: Node) -> N:
    """A tree of `fn(value, *leaves)`, where a tensor `value` is lined up with the batch dims of each leaf."""
    if not isinstance(value, Tensor) or not value.ndim:
        return map_leaves(functools.partial(fn, value), first, *rest)
    trees: list[Node] = [first, *rest]
    if any([is_ragged(part) for tree in trees for part in _parts_below(tree)]):
        return packed_as(first, pointwise(fn, (value, first, *rest)))  # it gives each group of rows its own values
    lined_up: dict[int, Tensor] = {}

    def apply(*leaves: Tensor) -> Tensor:
        if (ndim := leaves[0].ndim) not in lined_up:
            lined_up[ndim] = with_ndim(value, ndim)
        return fn(lined_up[ndim], *leaves)

    return map_leaves(apply, first, *rest)


def _parts_below(node: Node) -> list[Any]:
    """The leaves of a tree, with buffers in the place of those that are packed."""
    found = []
    for part in parts_of(node).values():
        found += _parts_below(part) if isinstance(part, Node) else [part]
    return found


def _where(mask: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return new if new is old else torch.where(mask.to(new.device), new, old)


def choose(mask: Tensor, new: N, old: Node) -> N:
    """The members of `new` where `mask` holds, and those of `old` elsewhere."""
    return map_members(_where, mask, new, old)


def _zero_unless(mask: Tensor, x: Tensor) -> Tensor:
    return torch.where(mask.to(x.device), densified(x), 0) if has_gradient(x) else x


def zero_unless(mask: Tensor, tree: N) -> N:
    """The members of `tree` where `mask` holds, and zeros elsewhere."""
    return map_members(_zero_unless, mask, tree)


def largest_magnitude(entry: Any, batch: Shape) -> Tensor | None:
    """Each member's largest absolute value, which is NaN if any value is, or `None` if there are no floats."""
    return reduce_members(lambda rows: rows.abs().amax(-1), entry, batch)


def reduce_members(reduce: Callable[[Tensor], Tensor], entry: Any, batch: Shape) -> Tensor | None:
    """Reduce all floats in a tree or leaf to one number for each member, or to `None` if there are none.

    `reduce` removes the last dim. It is applied again to its own results, as a norm can be, and zeros do not change it.
    """
    found = []
    for part in _parts_below(entry) if isinstance(entry, Node) else [entry]:
        if has_gradient(part):
            x = _reduce_rows(reduce, as_ragged(part, _row_shape(part))) if is_ragged(part) else densified(part)
            if size := math.prod(x.shape[len(batch) :]):
                found.append(reduce(x.reshape((*batch, size))))
    if len(found) < 2:
        return found[0] if found else None
    return reduce(torch.stack([x.to(found[0].device) for x in found], -1))


def _reduce_rows(reduce: Callable[[Tensor], Tensor], leaf: Ragged) -> Tensor:
    """One number for each row of a ragged leaf."""
    total = None
    for positions in leaf._groups():
        values = reduce_members(reduce, leaf._group(positions), (len(positions),))
        if values is not None:
            placed = values.new_zeros(leaf.batch_size.numel()).index_put((positions,), values)
            total = placed if total is None else total + placed
    return torch.zeros((*leaf.batch_size, 0)) if total is None else total.reshape(leaf.batch_size)


# Matching gradients with parameters, for optimizers that work on whole trees.


def is_absent(grad: object, param: object) -> bool:
    """Whether an entry among the gradients stands for no gradient: it is `None`, or what `map` passed through."""
    if isinstance(grad, Constant):
        return grad.data is None or (isinstance(param, Constant) and grad == param)
    return grad is None or (isinstance(grad, Column) and isinstance(param, Column))


def mismatch(param: Any, other: Any) -> str:
    """The message for a gradient or a piece of state that does not fit its parameter."""
    got = [(x.dtype, list(x.shape)) if isinstance(x, Tensor) else type(x).__name__ for x in (param, other)]
    return f"a parameter, its gradient and state are float tensors of one shape, not {got[0]} and {got[1]}."


def gradients_by_path(params: Tree, grads: Tree) -> dict[Path, Any]:
    """The gradients that are present, as dense tensors or ragged rows. Raises if one fits no parameter."""
    leaves, found = dict(walk(params)), {}
    for path, grad in walk(grads):
        param = leaves.get(path)
        if is_absent(grad, param):
            continue
        if param is None:
            raise KeyMismatchError(f"there is a gradient for {show(path)}, but no such parameter. Exclude it.")
        fits = has_gradient(param) and has_gradient(grad)
        if not fits or not (is_ragged(param) or is_ragged(grad) or grad.shape == param.shape):
            raise MismatchError(f"at {show(path)}: {mismatch(param, grad)}")
        found[path] = densified(grad)
    return found


def completed(trained: FrozenTensorDict, params: Tree, grads: Tree) -> tuple[FrozenTensorDict, list[Path]]:
    """A gradient for every leaf of `trained`, with zeros for those that `grads` lacks, and the paths of those."""
    if packed_alike([trained, grads]) and type(grads) is FrozenTensorDict:
        return grads, []
    found, missing = gradients_by_path(params, grads), []
    for path, leaf in walk(trained):
        if path not in found:
            missing.append(path)
            found[path] = torch.zeros_like(leaf) if isinstance(leaf, Tensor) else leaf._map(torch.zeros_like)
    return packed_as(trained, replace_leaves(trained, found)), missing


def with_leaves(params: Tree, leaves: dict[Path, Any]) -> Tree:
    """`params` with some of its leaves replaced, and packed if it was."""
    return packed_as(params, replace_leaves(params, dict(walk(params)) | leaves))


def check_made_for(params: Tree, kept: Tree, key: str) -> None:
    """Refuse the child of a state under `key` unless it has a leaf of the same shape for each float of `params`."""
    if packed_alike([params, kept]):
        return
    shapes = [
        {path: None if is_ragged(leaf) else leaf.shape for path, leaf in walk(tree) if has_gradient(leaf)}
        for tree in (params, kept)
    ]
    for path in (*shapes[0], *shapes[1]):
        if shapes[0].get(path, "absent") != shapes[1].get(path, "absent"):
            raise KeyMismatchError(
                f"the state's {key!r} and the parameters differ at {show(path)}. Call init with these parameters."
            )


def owned_by(state: Tree, params: Tree, path: Path) -> list[Path]:
    """The leaves of a state that are kept for the parameter at `path`. Theirs end in its path, and in no longer one."""
    paths = [at for at, _ in walk(params)]

    def owner(kept: Path) -> Path:
        return max([at for at in paths if len(at) < len(kept) and kept[-len(at) :] == at], key=len, default=())

    return [kept for kept, _ in walk(state) if kept[-len(path) :] == path and owner(kept) == path]
