"""Optimizers that update each parameter on its own, and the walk that applies their rule to each leaf or buffer."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.core.packed import is_packed, packed_alike, packed_as, parts_of, with_parts
from tdfunc.core.traverse import batch_of, entries_of, walk, with_entries
from tdfunc.errors import KeyMismatchError, MismatchError, blame
from tdfunc.leaves.entry import with_ndim
from tdfunc.optim.hyper import Hyper, Value, at_step, checked, is_zero, precise
from tdfunc.optim.members import (
    ForRows,
    common_value,
    densified,
    is_absent,
    is_ragged,
    map_rows,
    mismatch,
    wide_zeros,
    widened,
)
from tdfunc.optim.optimizer import Optimizer, Restore, State, dict_of, new_counter, trained_part
from tdfunc.transforms.grad import has_gradient
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict

#: Coefficients by name. They are worked out once for each member, and not for each element.
Terms: TypeAlias = dict[str, Value]
_COMPUTED_IN = (torch.float32, torch.float64)
_UPPER_LIMITS = {"beta1": 1, "beta2": 1}


class Rule(Optimizer):
    """An optimizer with a formula for one parameter. A slot is a tensor of state that it keeps for each parameter.

    Pickles name the attributes of instances.
    """

    _name: ClassVar[str]
    #: Whether the formula treats each element alone, so that it can run on a whole buffer of a packed tree.
    _elementwise: ClassVar[bool] = True

    def __init__(self, hyper: dict[str, Hyper], slots: dict[str, bool], maximize: bool = False) -> None:
        hyper = {name: checked(name, value, below=_UPPER_LIMITS.get(name, torch.inf)) for name, value in hyper.items()}
        super().__init__(hyper, [slot for slot, wanted in slots.items() if wanted])
        self._maximize = maximize

    def _terms(self, hyper: Terms, count: Value) -> Terms:
        """The coefficients of `_rule` for a parameter's `count`-th update, counted from 1."""
        raise NotImplementedError

    def _rule(self, param: Tensor, grad: Tensor, slots: list[Tensor], terms: Terms, batch_dims: int) -> list[Tensor]:
        """The new parameter, followed by its new slots. The first `batch_dims` dims count members."""
        raise NotImplementedError

    def _slot_shape(self, param: Tensor, batch_dims: int) -> Sequence[int]:
        """The shape of a parameter's slots. Rules that are not elementwise may refuse a parameter here."""
        return param.shape

    def _options(self) -> dict[str, object]:
        """The settings other than hyperparameters. `repr` shows those that are switched on."""
        return {"maximize": self._maximize}

    def __repr__(self) -> str:
        shown = self._hyper | {name: value for name, value in self._options().items() if value}
        return f"{self._name}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def _direction(self, param: Tensor, grad: Tensor, decay: Value) -> Tensor:
        """The gradient to descend along, with weight decay added to it."""
        return add_scaled(-grad if self._maximize else grad, decay, param)

    def _zeros(self, entry: Any, batch_dims: int) -> Any:
        """One slot for a tree or leaf, before the first step."""
        if self._elementwise:
            return entry._map(wide_zeros)
        if is_ragged(entry):
            return map_rows(lambda rows, _: [self._zeros(rows[0], 1)], [entry], 1)[0]
        if not isinstance(entry, Node):
            return entry.new_zeros(self._slot_shape(entry, batch_dims), dtype=widened(entry.dtype))
        zeros = {}
        for key, child in entries_of(entry).items():
            try:
                zeros[key] = self._zeros(child, batch_dims)
            except Exception as error:
                blame(error, key)
                raise
        return with_entries(entry, zeros)

    def _init(self, params: Tree, restore: Restore) -> State:
        trained, batch_dims = trained_part(params), len(batch_of(params))
        slots = {slot: packed_as(params, self._zeros(trained, batch_dims)) for slot in self._slots}
        return {"step": new_counter(trained), **slots}

    def _step(self, params: Tree, grads: Tree, state: State, restore: Restore) -> tuple[Tree, State]:
        if state.keys() - {"missed"} != {"step", *self._slots}:
            raise self._foreign_state(state, ["step", *self._slots])
        taken, nodes, packed = state["step"], [params, *[state[slot] for slot in self._slots]], is_packed(params)
        hyper = {name: at_step(name, value, taken) for name, value in self._hyper.items()}
        update = _Update(self, hyper, taken + 1)
        by_buffer = packed and self._elementwise
        if by_buffer and not packed_alike([*nodes, grads]):  # or rounding would depend on how the others were stored
            nodes = [packed_as(params, node) for node in nodes]
            grads = packed_as(params, grads) if grads._frozen else grads
            by_buffer = packed_alike([*nodes, grads])
        if by_buffer and "missed" not in state and (stepped := update.buffers(nodes, grads)):
            nodes, missed = stepped, None
        else:
            nodes, missed = update.nodes(nodes, grads, state.get("missed"))
            nodes = [packed_as(params, node) for node in nodes] if packed else nodes
        entries = dict(zip(("step", *self._slots), (update.count, *nodes[1:]), strict=True))
        return nodes[0], entries if missed is None else entries | {"missed": missed}


def add_scaled(x: Tensor, scale: Value, y: Tensor, **out: Any) -> Tensor:
    """`x + scale * y`, in one pass."""
    if isinstance(scale, Tensor):
        return torch.addcmul(x, scale, y, **out)
    return x if is_zero(scale) else torch.add(x, y, alpha=scale, **out)


class _Update:
    """One step of one rule. `count` is each member's number of steps, this one included."""

    def __init__(self, rule: Rule, hyper: Terms, count: Tensor) -> None:
        self.rule, self.hyper, self.count = rule, hyper, count
        shared = common_value(count)  # as a Python number, it saves a dozen tiny kernels
        self.terms = rule._terms(hyper, precise(count) if shared is None else shared)
        self.names = [name for name, term in self.terms.items() if isinstance(term, Tensor)]
        # A compiler keeps a stack in memory. It would work separate tensors out again for each element.
        self.stacked = torch.stack([self.terms[name] for name in self.names]) if self.names else None  # type: ignore[misc]
        self.fitted: dict[tuple[torch.dtype, torch.device, int], Terms] = {}

    def buffers(self, nodes: list[Any], grads: Node) -> list[Any] | None:
        """Step trees that are packed alike, buffer by buffer. Gives `None` unless all their parts hold floats."""
        tables, given = [parts_of(node).copy() for node in nodes], parts_of(grads)  # type: ignore[attr-defined]
        for key, grad in given.items():
            entries = [table[key] for table in tables]
            if not has_gradient(grad) or not has_gradient(entries[0]):
                return None
            for table, result in zip(tables, self._leaf(entries, grad), strict=True):
                table[key] = result
        return [with_parts(node, table) for node, table in zip(nodes, tables, strict=True)]

    def nodes(self, nodes: list[Any], grads: Node | None, missed: Node | None) -> tuple[list[Any], Node | None]:
        """Step `nodes`, which are the parameters and then each slot, and count the leaves that have no gradient."""
        tables = [dict_of(node) for node in nodes]
        given = {} if grads is None else entries_of(grads)
        counts = {} if missed is None else dict_of(missed)
        unknown = [key for key in given.keys() if key not in tables[0]]
        if unknown:
            raise KeyMismatchError(f"there are gradients for {unknown}, but no such parameters. Exclude them.")
        for key in list(tables[0]):
            try:
                self._entry(key, tables, given.get(key), counts)
            except Exception as error:
                blame(error, key)
                raise
        new = [with_entries(node, table) for node, table in zip(nodes, tables, strict=True)]
        return new, FrozenTensorDict._make(counts, tuple(self.count.shape)) if counts else None

    def _entry(self, key: str, tables: list[dict[str, Any]], grad: Any, counts: dict[str, Any]) -> None:
        """Replace the entries under `key` in `tables` and `counts`, which are copies."""
        entries: list[Any] = [table.get(key) for table in tables]
        if type(grad) is not Tensor and is_absent(grad, entries[0]):
            grad = None
        results: list[Any]
        if type(grad) is Tensor and key not in counts and self._is_simple(entries, grad):
            results = self._apply(entries, grad)
        elif any([entry is None for entry in entries]):
            leaves = [leaf for _, leaf in walk(grad)] if isinstance(grad, Node) else [grad]
            if any([isinstance(leaf, Tensor) or is_ragged(leaf) for leaf in leaves]):
                raise KeyMismatchError("this parameter has a gradient but no state. Call init with all parameters.")
            results = [entries[0]._copy()] if isinstance(entries[0], Node) else entries[:1]
        elif all([isinstance(entry, Node) for entry in entries]) and (grad is None or isinstance(grad, Node)):
            results, below = self.nodes(entries, grad, counts.get(key))
            if below is not None:
                counts[key] = below
        elif grad is None:
            results = entries
            if len(tables) > 1:
                counts[key] = counts[key] + 1 if key in counts else torch.ones_like(self.count)
        else:
            update = _Update(self.rule, self.hyper, self.count - counts[key]) if key in counts else self
            results = update._leaf(entries, grad)
        for table, result in zip(tables, results, strict=False):
            table[key] = result

    def _is_simple(self, entries: list[Any], grad: Tensor) -> bool:
        """Whether the rule can take a parameter, its slots and its gradient as they are."""
        dtype, shape = grad.dtype, grad.shape
        for x in entries:
            if not isinstance(x, Tensor) or x.dtype is not dtype or x.shape != shape:
                return False
        return dtype in _COMPUTED_IN and grad.layout is torch.strided and self.rule._elementwise

    def _apply(self, entries: list[Tensor], grad: Tensor) -> list[Tensor]:
        param = entries[0]
        grad = grad.contiguous() if param.is_contiguous() else grad  # copy a transposed gradient once, not at each use
        return self.rule._rule(param, grad, entries[1:], self._terms_for(param), self.count.ndim)

    def _terms_for(self, param: Tensor) -> Terms:
        """The coefficients with the dtype, device and number of dims of `param`."""
        if self.stacked is None:
            return self.terms
        kind = (param.dtype, param.device, param.ndim)
        if kind not in self.fitted:
            tensors = with_ndim(self.stacked.to(param.device, param.dtype), param.ndim + 1).unbind()
            self.fitted[kind] = self.terms | dict(zip(self.names, tensors, strict=True))
        return self.fitted[kind]

    def _leaf(self, entries: list[Any], grad: Any) -> list[Any]:
        """The new parameter and slots, for those in `entries`, of any kind of leaf."""
        if isinstance(grad, Tensor) and self._is_simple(entries, grad):
            return self._apply(entries, grad)
        param, grad = entries[0], densified(grad)
        for other in (*entries, grad):
            if not has_gradient(other):
                raise MismatchError(mismatch(param, other))
        if any([is_ragged(x) for x in (*entries, grad)]):
            return map_rows(self._rows, [*entries, grad], len(entries))
        slot_shape = tuple(self.rule._slot_shape(param, self.count.ndim))
        for other, shape in [(grad, param.shape), *[(slot, slot_shape) for slot in entries[1:]]]:
            if other.shape != shape or other.is_complex() != param.is_complex():
                raise MismatchError(mismatch(param, other))
        if param.is_complex():
            results = self._leaf([torch.view_as_real(x) for x in entries], torch.view_as_real(grad.resolve_conj()))
            return [torch.view_as_complex(x.contiguous()) for x in results]
        dtype = widened(param.dtype)
        results = self._apply([x.to(dtype) for x in entries], grad.to(dtype))
        return [x.to(old.dtype) for x, old in zip(results, entries, strict=True)]

    def _rows(self, rows: list[Any], for_rows: ForRows) -> list[Tensor]:
        """Step a group of ragged rows, as if each row were a member."""
        hyper = {name: for_rows(value) if isinstance(value, Tensor) else value for name, value in self.hyper.items()}
        return _Update(self.rule, hyper, for_rows(self.count))._leaf(rows[:-1], rows[-1])
