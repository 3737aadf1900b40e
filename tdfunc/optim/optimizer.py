"""What all optimizers share: their state, and the walk that applies a rule to each leaf or buffer."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tdfunc._torch import is_transformed
from tdfunc.core.construct import require_tree
from tdfunc.core.node import Node, names_or_none
from tdfunc.core.packed import is_packed, packed_alike, packed_as, parts_of, with_parts
from tdfunc.core.traverse import batch_of, entries_of, walk, with_entries
from tdfunc.errors import KeyMismatchError, MismatchError, blame
from tdfunc.leaves.base import Entry, with_ndim
from tdfunc.leaves.constant import Constant
from tdfunc.optim.hyper import Hyper, Value, at_step, precise
from tdfunc.transforms.grad import differentiable, has_gradient
from tdfunc.tree.base import Tree, as_plain
from tdfunc.tree.frozen import FrozenTensorDict

T = TypeVar("T", bound=Tree)
Terms = dict[str, Value]


def _zeros(x: Tensor) -> Tensor:
    """In half precision, an average of squared gradients would underflow, or stall."""
    return torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32), memory_format=torch.contiguous_format)


def _tree_like(params: Tree, entries: Any) -> FrozenTensorDict:
    """A frozen tree with the batch size, names and device of `params`."""
    return FrozenTensorDict._make(entries, batch_of(params), names_or_none(params.names), params.device)


class Optimizer:
    """What `sgd`, `adam`, `adamw` and `rmsprop` return. It holds hyperparameters only, and never changes.

    The state is a frozen tree with the batch size of the parameters, so `state[best]` selects members. It has `"step"`,
    the number of steps taken, and a child shaped like the parameters for each running average, named as in
    `torch.optim`. Once a parameter has gone without a gradient, `"missed"` counts how often.
    """

    def __init__(self, hyper: dict[str, Hyper], slots: Sequence[str]) -> None:
        self._hyper, self._slots = hyper, tuple(slots)

    def _terms(self, hyper: Terms, count: Value) -> Terms:
        """The coefficients of `_rule` for a parameter's `count`-th update, counted from 1."""
        raise NotImplementedError

    def _rule(self, param: Tensor, grad: Tensor, slots: list[Tensor], terms: Terms) -> list[Tensor]:
        """The new parameter, followed by its new slots."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__.lstrip('_').lower()}({', '.join(f'{name}={value}' for name, value in self._hyper.items())})"

    def init(self, params: Tree) -> FrozenTensorDict:
        """The state before the first step. Packed parameters get packed averages."""
        require_tree(params, "init")
        trained = differentiable(params)
        if is_packed(trained):
            trained = _tree_like(params, entries_of(trained))
        else:
            trained = as_plain(trained, FrozenTensorDict)
        devices = [leaf.device for _, leaf in walk(trained) if isinstance(leaf, Tensor)]
        data = {"step": torch.zeros(batch_of(params), dtype=torch.int64, device=devices[0] if devices else None)}
        for slot in self._slots:
            data[slot] = trained._map(_zeros)
        return _tree_like(params, data)

    def step(self, params: T, grads: Tree, state: Tree) -> tuple[T, FrozenTensorDict]:
        """The new parameters and state. A parameter that `grads` lacks stays as it is.

        Gradients flow through the step if its inputs require them. Otherwise detach the parameters first, or each step
        keeps all earlier ones alive.
        """
        for tree in (params, grads, state):
            require_tree(tree, "step")
        known = [key for key in entries_of(state).keys() if key != "missed"]
        if sorted(known) != sorted(["step", *self._slots]):
            raise KeyMismatchError(
                f"the state has {known}, so it is not one of {self!r}. Call step(params, grads, state)."
            )
        if batch_of(state) != batch_of(params):
            raise MismatchError(
                f"the state has the batch size {list(batch_of(state))}, and the parameters {list(batch_of(params))}. "
                "Index or stack both alike."
            )
        state = state if state._frozen else as_plain(state, FrozenTensorDict)
        taken = entries_of(state)["step"]
        update = _Update(self, {name: at_step(name, value, taken) for name, value in self._hyper.items()}, taken + 1)
        nodes, missed = update.nodes(
            [params, *[entries_of(state)[slot] for slot in self._slots]], grads, entries_of(state).get("missed")
        )
        nodes = [packed_as(params, node) for node in nodes]
        data = {"step": update.count} | dict(zip(self._slots, nodes[1:], strict=True))
        if missed is not None:
            data["missed"] = missed
        return nodes[0], _tree_like(params, data)


class _Update:
    """One step of one optimizer."""

    def __init__(self, optimizer: Optimizer, hyper: Terms, count: Tensor) -> None:
        self.optimizer, self.hyper, self.count = optimizer, hyper, count
        self.terms = optimizer._terms(hyper, _as_number(count))
        self.fitted: dict[tuple[Any, ...], Terms] = {}

    def nodes(self, nodes: list[Any], grads: Node | None, missed: Node | None) -> tuple[list[Any], Node | None]:
        """Step `nodes`, which are the parameters and then each slot, and count the leaves that have no gradient."""
        packed = grads is not None and missed is None and packed_alike([*nodes, grads])
        packed = packed and all([has_gradient(part) for part in parts_of(nodes[0]).values()])
        datas = [(parts_of(node) if packed else entries_of(node)).copy() for node in nodes]
        given = {} if grads is None else parts_of(grads) if packed else entries_of(grads)
        counts = {} if missed is None else entries_of(missed).copy()
        strangers = [key for key in given.keys() if key not in datas[0]]
        if strangers:
            raise KeyMismatchError(f"there are gradients for {strangers}, but no such parameters. Exclude them.")
        for key in list(datas[0]):
            try:
                self._entry(key, datas, given.get(key), counts)
            except Exception as error:
                blame(error, key)
                raise
        built = [(with_parts if packed else with_entries)(n, d) for n, d in zip(nodes, datas, strict=True)]
        return built, FrozenTensorDict._make(counts, tuple(self.count.shape)) if counts else None

    def _entry(self, key: str, datas: list[dict[str, Any]], grad: Any, counts: dict[str, Any]) -> None:
        """Replace the entries under `key` in `datas` and `counts`, which are copies."""
        entries: list[Any] = [data.get(key) for data in datas]
        if isinstance(grad, Constant) and grad.data is None:
            grad = None
        if any([entry is None for entry in entries]):
            if grad is not None and not (isinstance(grad, Node) and not walk(grad)):
                raise KeyMismatchError("this parameter has a gradient but no state. Call init with all parameters.")
            results = [entries[0]._copy()] if isinstance(entries[0], Node) else entries[:1]
        elif all([isinstance(entry, Node) for entry in entries]) and (grad is None or isinstance(grad, Node)):
            results, below = self.nodes(entries, grad, counts.get(key))
            if below is not None:
                counts[key] = below
        elif grad is None:
            results = entries
            if len(datas) > 1:
                counts[key] = counts[key] + 1 if key in counts else torch.ones_like(self.count)
        else:
            results = self._leaf(entries, grad, counts.get(key))
        for data, result in zip(datas, results, strict=False):
            data[key] = result

    def _leaf(self, entries: list[Any], grad: Any, missed: Tensor | None) -> list[Tensor]:
        param = entries[0]
        dtype, shape = getattr(param, "dtype", None), getattr(param, "shape", None)
        alike = [isinstance(x, Tensor) and x.dtype is dtype and x.shape == shape for x in (*entries, grad)]
        if not all(alike) or (dtype is not torch.float32 and dtype is not torch.float64):
            return self._converted(entries, grad, missed)
        kind = (dtype, param.device, param.ndim)
        if missed is not None:
            terms = _fit(self.optimizer._terms(self.hyper, precise(self.count - missed)), param)
        elif kind in self.fitted:
            terms = self.fitted[kind]
        else:
            terms = self.fitted[kind] = _fit(self.terms, param)
        grad = grad.contiguous() if param.is_contiguous() else grad  # one transposition, not one for each use
        return self.optimizer._rule(param, grad, entries[1:], terms)

    def _converted(self, entries: list[Any], grad: Any, missed: Tensor | None) -> list[Tensor]:
        """`_leaf` for complex, half-precision or mixed tensors, and the error for anything else."""
        param = entries[0]
        for other in (*entries, grad):
            if isinstance(other, Entry) or not has_gradient(other) or other.shape != param.shape:
                got = [(x.dtype, list(x.shape)) if isinstance(x, Tensor) else type(x).__name__ for x in (param, other)]
                raise MismatchError(
                    f"a parameter, its gradient and state are float tensors of one shape, not {got[0]} and {got[1]}."
                )
        if param.is_complex():
            results = self._leaf(
                [torch.view_as_real(x) for x in entries], torch.view_as_real(grad.resolve_conj()), missed
            )
            return [torch.view_as_complex(x.contiguous()) for x in results]
        dtype = torch.promote_types(param.dtype, torch.float32)
        results = self._leaf([x.to(dtype) for x in entries], grad.to(dtype), missed)
        return [x.to(old.dtype) for x, old in zip(results, entries, strict=True)]


def _as_number(count: Tensor) -> Value:
    """The members' one count as a float where that is free to read, which spares a dozen tiny kernels."""
    readable = type(count) is Tensor and count.is_cpu and not torch.compiler.is_compiling() and not is_transformed()
    counts = set(count.flatten().tolist()) if readable and count.numel() <= 1024 else ()
    return float(*counts) if len(counts) == 1 else precise(count)


def _fit(terms: Terms, param: Tensor) -> Terms:
    """Terms that broadcast against `param`. Stacking them keeps a compiler from working them out for each element."""
    tensors = {name: term for name, term in terms.items() if isinstance(term, Tensor)}
    if not tensors:
        return terms
    stacked = torch.stack(list(tensors.values())).to(param.device, param.dtype)
    return terms | dict(zip(tensors, with_ndim(stacked, param.ndim + 1).unbind(), strict=True))
