"""Optimizers that update each parameter on its own: the walk over leaves or buffers, and the rules that it applies."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor

from tdfunc._torch import fused_adam_, is_transformed
from tdfunc.core.node import Node
from tdfunc.core.packed import is_packed, packed_alike, packed_as, parts_of, with_parts
from tdfunc.core.traverse import batch_of, by_key, entries_of, walk, with_entries
from tdfunc.errors import KeyMismatchError, MismatchError, blame
from tdfunc.leaves.entry import with_ndim
from tdfunc.optim.hyper import Hyper, Value, at_step, checked, is_zero, precise
from tdfunc.optim.optimizer import (
    ForRows,
    Optimizer,
    Restore,
    State,
    common_value,
    densified,
    dict_of,
    is_absent,
    is_ragged,
    map_members,
    map_rows,
    mismatch,
    new_counter,
    trained_part,
    wide_zeros,
    widened,
)
from tdfunc.tracing.context import is_recording
from tdfunc.transforms.grad import has_gradient
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.tree.reductions import vector_norm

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
        return with_entries(entry, by_key(entries_of(entry), lambda child: self._zeros(child, batch_dims)))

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


# Small steps that several rules share.


def is_plain_eager(*values: Value) -> bool:
    """Whether no autograd graph, transform or compiler records these, so that temporaries may be written over."""
    if is_recording() or is_transformed():
        return False
    for x in values:
        if x.requires_grad if type(x) is Tensor else isinstance(x, Tensor):
            return False
    return True


def root(x: Tensor, plain_eager: bool) -> Tensor:
    """The square root. Its slope is infinite at 0, which would make a gradient through the step NaN."""
    return (x if plain_eager else x.clamp_min(torch.finfo(x.dtype).tiny)).sqrt()


# Rules that keep at most a running average of the gradient: SGD and Lion.


class SGD(Rule):
    _name = "sgd"
    _nesterov = False

    def _options(self) -> dict[str, object]:
        return {"nesterov": self._nesterov} | super()._options()

    def _terms(self, hyper: Terms, count: Value) -> Terms:
        terms = hyper | {"rate": -hyper["lr"]}
        if not is_zero(hyper["dampening"]):  # torch does not dampen the first step, or a member without momentum
            zero = 0 * (count + hyper["momentum"])  # in double precision, if either is a tensor
            terms["dampening"] = (zero - hyper["dampening"]) * (count > 1) * (hyper["momentum"] != 0)
        return terms

    def _rule(self, param: Tensor, grad: Tensor, slots: list[Tensor], terms: Terms, batch_dims: int) -> list[Tensor]:
        grad = self._direction(param, grad, terms["weight_decay"])
        if slots:
            buffer = add_scaled(add_scaled(grad, terms["dampening"], grad), terms["momentum"], slots[0])
            slots = [buffer.clone() if buffer is grad else buffer]  # a schedule may give no momentum
            grad = add_scaled(grad, terms["momentum"], slots[0]) if self._nesterov else slots[0]
        return [add_scaled(param, terms["rate"], grad), *slots]


def sgd(
    lr: Hyper = 1e-3,
    momentum: Hyper = 0,
    dampening: Hyper = 0,
    weight_decay: Hyper = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Optimizer:
    """Stochastic gradient descent, with the results of `torch.optim.SGD`.

    >>> params = tdfunc.freeze({"w": [1.0, 1.0]}, [2])
    >>> opt = tdfunc.optim.sgd(lr=torch.tensor([0.1, 0.5]))
    >>> params, state = opt.step(params, params, opt.init(params))
    >>> params["w"]
    tensor([0.9000, 0.5000])

    Args:
        lr: The learning rate. Like each number below, it may be a tensor with a value for each member, or a schedule.
        momentum: The share of the last direction that is kept.
        dampening: The share of each new gradient that is left out of the momentum.
        weight_decay: Adds this multiple of the parameters to the gradients.
        nesterov: Use Nesterov's momentum.
        maximize: Climb the gradient instead.

    Returns:
        An optimizer. With a momentum, its state has `"momentum_buffer"`.
    """
    if nesterov and (is_zero(momentum) or not is_zero(dampening)):
        raise ValueError("nesterov=True needs a momentum, and no dampening.")
    hyper = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
    optimizer = SGD(hyper, {"momentum_buffer": not is_zero(momentum)}, maximize)
    optimizer._nesterov = nesterov
    return optimizer


class Lion(Rule):
    _name = "lion"

    def _terms(self, hyper: Terms, count: Value) -> Terms:
        mixes = {"mix1": 1 - hyper["beta1"], "mix2": 1 - hyper["beta2"]}
        return mixes | {"rate": -hyper["lr"], "weight_decay": hyper["weight_decay"]}

    def _rule(self, param: Tensor, grad: Tensor, slots: list[Tensor], terms: Terms, batch_dims: int) -> list[Tensor]:
        grad = self._direction(param, grad, 0)
        blend = slots[0].lerp(grad, terms["mix1"])
        sign = torch.where(blend.isnan(), blend, blend.sign())  # torch's sign of NaN is 0, which would hide it
        change = add_scaled(sign, terms["weight_decay"], param)
        return [add_scaled(param, terms["rate"], change), slots[0].lerp(grad, terms["mix2"])]


def lion(
    lr: Hyper = 1e-4, betas: tuple[Hyper, Hyper] = (0.9, 0.99), weight_decay: Hyper = 1e-3, *, maximize: bool = False
) -> Optimizer:
    """Lion, which moves each element by `lr` against the sign of its momentum, with the results of `optax.lion`.

    >>> opt, w = tdfunc.optim.lion(0.1, weight_decay=0), torch.ones(2)
    >>> opt.step(w, torch.tensor([5.0, -0.01]), opt.init(w))[0]
    tensor([0.9000, 1.1000])

    Args:
        lr: The learning rate. Like each number below, it may be a tensor with a value for each member, or a schedule.
        betas: The weight of the old momentum in the direction of this step, and in the new momentum.
        weight_decay: Each step shrinks the parameters by `lr` times this share.
        maximize: Climb the gradient instead.

    Returns:
        An optimizer whose state has `"exp_avg"`.
    """
    beta1, beta2 = betas
    return Lion({"lr": lr, "beta1": beta1, "beta2": beta2, "weight_decay": weight_decay}, {"exp_avg": True}, maximize)


# Rules that divide the gradient by the root of its past squares: Adagrad and RMSprop.


def _starting_at(start: Value, zeros: Tensor) -> Tensor:
    """The real and the imaginary part of a complex parameter each have their own sum."""
    return (zeros + (start * (1 + 1j) if zeros.is_complex() else start)).to(zeros.dtype)


class Adagrad(Rule):
    _name = "adagrad"

    def _init(self, params: Tree, restore: Restore) -> State:
        state, name = super()._init(params, restore), "initial_accumulator_value"
        start = at_step(name, self._hyper[name], state["step"])
        return state if is_zero(start) else state | {"sum": map_members(_starting_at, start, state["sum"])}

    def _terms(self, hyper: Terms, count: Value) -> Terms:
        slowdown = 1 if is_zero(hyper["lr_decay"]) else 1 + (count - 1) * hyper["lr_decay"]
        return hyper | {"rate": -hyper["lr"] / slowdown}

    def _rule(self, param: Tensor, grad: Tensor, slots: list[Tensor], terms: Terms, batch_dims: int) -> list[Tensor]:
        grad = self._direction(param, grad, terms["weight_decay"])
        total = torch.addcmul(slots[0], grad, grad)
        return [add_scaled(param, terms["rate"], grad / (root(total, is_plain_eager(total)) + terms["eps"])), total]


def adagrad(
    lr: Hyper = 1e-2,
    lr_decay: Hyper = 0,
    weight_decay: Hyper = 0,
    initial_accumulator_value: Value = 0,
    eps: Hyper = 1e-10,
    *,
    maximize: bool = False,
) -> Optimizer:
    """Adagrad, with the results of `torch.optim.Adagrad`.

    >>> opt, w = tdfunc.optim.adagrad(0.1), torch.ones(2)
    >>> w, state = opt.step(w, torch.tensor([3.0, -0.5]), opt.init(w))
    >>> w
    tensor([0.9000, 1.1000])

    Args:
        lr: The learning rate. Like each number below, it may be a tensor with a value for each member, or a schedule.
        lr_decay: After `n` steps, the learning rate is divided by `1 + n * lr_decay`.
        weight_decay: Adds this multiple of the parameters to the gradients.
        initial_accumulator_value: Where the sum of squared gradients starts.
        eps: Is added to the denominator.
        maximize: Climb the gradient instead.

    Returns:
        An optimizer whose state has `"sum"`.
    """
    hyper = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
    return Adagrad(hyper | {"initial_accumulator_value": initial_accumulator_value}, {"sum": True}, maximize)


class RMSprop(Rule):
    _name = "rmsprop"

    def _options(self) -> dict[str, object]:
        return {"centered": "grad_avg" in self._slots} | super()._options()

    def _terms(self, hyper: Terms, count: Value) -> Terms:
        return hyper | {"rate": -hyper["lr"], "mix": 1 - hyper["alpha"]}

    def _rule(self, param: Tensor, grad: Tensor, slots: list[Tensor], terms: Terms, batch_dims: int) -> list[Tensor]:
        grad = self._direction(param, grad, terms["weight_decay"])
        new = [slots[0].lerp(grad * grad, terms["mix"])]
        variance = new[0]
        if "grad_avg" in self._slots:
            new.append(slots[1].lerp(grad, terms["mix"]))
            variance = variance - new[1] * new[1]
        change = grad / (root(variance, is_plain_eager(variance)) + terms["eps"])
        if "momentum_buffer" in self._slots:
            change = add_scaled(change, terms["momentum"], slots[-1])
            new.append(change)
        return [add_scaled(param, terms["rate"], change), *new]


def rmsprop(
    lr: Hyper = 1e-2,
    alpha: Hyper = 0.99,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0,
    momentum: Hyper = 0,
    centered: bool = False,
    *,
    maximize: bool = False,
) -> Optimizer:
    """RMSprop, with the results of `torch.optim.RMSprop`.

    >>> opt, w = tdfunc.optim.rmsprop(0.01), torch.ones(2)
    >>> opt.step(w, torch.tensor([3.0, -0.5]), opt.init(w))[0]
    tensor([0.9000, 1.1000])

    Args:
        lr: The learning rate. Like each number below, it may be a tensor with a value for each member, or a schedule.
        alpha: How slowly the average of squared gradients forgets.
        eps: Is added to the denominator.
        weight_decay: Adds this multiple of the parameters to the gradients.
        momentum: The share of the last direction that is kept.
        centered: Divide by the gradient's standard deviation, rather than by its root mean square.
        maximize: Climb the gradient instead.

    Returns:
        An optimizer whose state has `"square_avg"`, and `"grad_avg"` and `"momentum_buffer"` if it needs them.
    """
    hyper = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
    slots = {"square_avg": True, "grad_avg": centered, "momentum_buffer": not is_zero(momentum)}
    return RMSprop(hyper, slots, maximize)


# Rules that keep running averages of the gradient and of its square: Adam, AdamW and RAdam.

#: Options of torch's fused kernel whose effect is already in the gradient that it gets.
_ALREADY_APPLIED = {"weight_decay": 0.0, "maximize": False}


class Adam(Rule):
    _name = "adam"

    def _options(self) -> dict[str, object]:
        return {"amsgrad": "max_exp_avg_sq" in self._slots} | super()._options()

    def _terms(self, hyper: Terms, count: Value) -> Terms:
        correction = (1 - hyper["beta2"] ** count) ** 0.5
        terms: dict[str, Any] = {
            "mix1": 1 - hyper["beta1"],
            "mix2": 1 - hyper["beta2"],
            "eps": correction * hyper["eps"],
            "rate": correction * hyper["lr"] / (hyper["beta1"] ** count - 1),
            "weight_decay": hyper["weight_decay"],
        }
        if not any([isinstance(value, Tensor) for value in (count, *hyper.values())]):
            terms["fused"] = torch.scalar_tensor(count, dtype=torch.float32, device="cpu"), hyper | _ALREADY_APPLIED  # type: ignore[arg-type]
        return terms

    def _rule(self, param: Tensor, grad: Tensor, slots: list[Tensor], terms: Terms, batch_dims: int) -> list[Tensor]:
        grad = self._direction(param, grad, terms["weight_decay"])
        plain_eager = is_plain_eager(param, grad, *slots, *(() if "fused" in terms else terms.values()))
        if plain_eager and "fused" in terms and param.is_cpu and grad.is_contiguous() and param.numel():
            # With the same numbers for all members, run torch's own kernel on copies. Only rounding differs.
            new = [x.clone(memory_format=torch.contiguous_format) for x in (param, *slots)]
            fused_adam_(new[0], grad, new[1:], *terms["fused"])  # type: ignore[misc]
            return new

        def into(temporary: Tensor) -> dict[str, Any]:  # allocating memory costs more than the arithmetic
            return {"out": temporary} if plain_eager else {}

        mean, square = slots[0].lerp(grad, terms["mix1"]), grad * grad
        new = [mean, torch.lerp(slots[1], square, terms["mix2"], **into(square))]
        if len(slots) > 2:
            new.append(torch.maximum(slots[2], new[1]))
        size = root(new[-1], plain_eager)
        size = torch.add(size, terms["eps"], **into(size))
        change = torch.div(mean, size, **into(size))
        return [add_scaled(param, terms["rate"], change, **into(change)), *new]


class AdamW(Adam):
    _name = "adamw"

    def _terms(self, hyper: Terms, count: Value) -> Terms:
        return super()._terms(hyper, count) | {"weight_decay": 0, "shrink": -hyper["lr"] * hyper["weight_decay"]}

    def _rule(self, param: Tensor, grad: Tensor, slots: list[Tensor], terms: Terms, batch_dims: int) -> list[Tensor]:
        return super()._rule(add_scaled(param, terms["shrink"], param), grad, slots, terms, batch_dims)


class RAdam(Rule):
    _name = "radam"
    _decoupled = False

    def _options(self) -> dict[str, object]:
        return {"decoupled_weight_decay": self._decoupled} | super()._options()

    def _terms(self, hyper: Terms, count: Value) -> Terms:
        beta2, decay = hyper["beta2"], hyper["weight_decay"]
        correction, rate = 1 - beta2**count, hyper["lr"] / (hyper["beta1"] ** count - 1)
        # How many gradients the average of squares spans, in the long run and now. Up to 5, it is too noisy to use.
        limit = 2 / (1 - beta2) - 1
        span = limit - 2 * count * beta2**count / correction
        early = 0 * span + (span <= 5)  # 1 or 0, in the precision of `span`
        span, limit = span + 6 * early, limit + 6 * early  # keeps the unused root below real
        rectifier = (correction * limit / span * (span - 2) / (limit - 2) * (span - 4) / (limit - 4)) ** 0.5
        return {
            "mix1": 1 - hyper["beta1"],
            "mix2": 1 - beta2,
            "eps": hyper["eps"] + early,
            "early_rate": early * rate,
            "late_rate": (1 - early) * rate * rectifier,
            "weight_decay": 0 if self._decoupled else decay,
            "shrink": -hyper["lr"] * decay if self._decoupled else 0,
        }

    def _rule(self, param: Tensor, grad: Tensor, slots: list[Tensor], terms: Terms, batch_dims: int) -> list[Tensor]:
        grad = self._direction(param, grad, terms["weight_decay"])
        mean, square = slots[0].lerp(grad, terms["mix1"]), slots[1].lerp(grad * grad, terms["mix2"])
        rate = terms["late_rate"] / (root(square, is_plain_eager(square)) + terms["eps"]) + terms["early_rate"]
        return [torch.addcmul(add_scaled(param, terms["shrink"], param), rate, mean), mean, square]


def _arguments(
    lr: Hyper, betas: tuple[Hyper, Hyper], eps: Hyper, weight_decay: Hyper, amsgrad: bool = False
) -> tuple[dict[str, Hyper], dict[str, bool]]:
    """The hyperparameters and slots of any of these rules."""
    beta1, beta2 = betas
    hyper = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": weight_decay}
    return hyper, {"exp_avg": True, "exp_avg_sq": True, "max_exp_avg_sq": amsgrad}


def adam(
    lr: Hyper = 1e-3,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
) -> Optimizer:
    """Adam, with the results of `torch.optim.Adam`.

    >>> params = tdfunc.freeze({"w": [1.0, 1.0]}, [2])
    >>> opt = tdfunc.optim.adam(lr=torch.tensor([0.1, 0.5]))
    >>> params, state = opt.step(params, params * 7, opt.init(params))
    >>> params["w"]
    tensor([0.9000, 0.5000])

    Args:
        lr: The learning rate. Like each number below, it may be a tensor with a value for each member, or a schedule.
        betas: How slowly the averages of the gradient and of its square forget.
        eps: Is added to the denominator.
        weight_decay: Adds this multiple of the parameters to the gradients.
        amsgrad: Divide by the largest average of squares so far.
        maximize: Climb the gradient instead.
        decoupled_weight_decay: Shrink the parameters directly, as `adamw` does.

    Returns:
        An optimizer whose state has `"exp_avg"` and `"exp_avg_sq"`, and with `amsgrad` also `"max_exp_avg_sq"`.
    """
    return (AdamW if decoupled_weight_decay else Adam)(*_arguments(lr, betas, eps, weight_decay, amsgrad), maximize)


def adamw(
    lr: Hyper = 1e-3,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> Optimizer:
    """Adam with decoupled weight decay, with the results of `torch.optim.AdamW`.

    >>> opt, w = tdfunc.optim.adamw(0.1, weight_decay=0.5), torch.ones(2)
    >>> opt.step(w, torch.tensor([1.0, 0.0]), opt.init(w))[0]
    tensor([0.8500, 0.9500])

    Args:
        lr: The learning rate. Like each number below, it may be a tensor with a value for each member, or a schedule.
        betas: How slowly the averages of the gradient and of its square forget.
        eps: Is added to the denominator.
        weight_decay: Each step shrinks the parameters by `lr` times this share.
        amsgrad: Divide by the largest average of squares so far.
        maximize: Climb the gradient instead.

    Returns:
        An optimizer whose state has `"exp_avg"` and `"exp_avg_sq"`, and with `amsgrad` also `"max_exp_avg_sq"`.
    """
    return AdamW(*_arguments(lr, betas, eps, weight_decay, amsgrad), maximize)


def radam(
    lr: Hyper = 1e-3,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
) -> Optimizer:
    """Rectified Adam, which starts as SGD with momentum, with the results of `torch.optim.RAdam`.

    >>> opt, w = tdfunc.optim.radam(0.1), torch.ones(2)
    >>> opt.step(w, torch.tensor([1.0, 2.0]), opt.init(w))[0]
    tensor([0.9000, 0.8000])

    Args:
        lr: The learning rate. Like each number below, it may be a tensor with a value for each member, or a schedule.
        betas: How slowly the averages of the gradient and of its square forget.
        eps: Is added to the denominator.
        weight_decay: Adds this multiple of the parameters to the gradients.
        decoupled_weight_decay: Shrink the parameters directly, as `adamw` does.
        maximize: Climb the gradient instead.

    Returns:
        An optimizer whose state has `"exp_avg"` and `"exp_avg_sq"`.
    """
    optimizer = RAdam(*_arguments(lr, betas, eps, weight_decay), maximize)
    optimizer._decoupled = decoupled_weight_decay
    return optimizer


# Rules that look at a parameter's rows and columns, and not only at its elements: Adafactor and Muon.


def _require_real(name: str, param: Tensor) -> None:
    if param.is_complex():
        raise TypeError(f"{name} takes no complex parameters. Give this one to another optimizer with optim.groups.")


def _root_mean_square(x: Tensor, batch_dims: int) -> Tensor:
    """One number for each member, with as many dims as `x`."""
    size = math.prod(x.shape[batch_dims:])
    norm = vector_norm(x.reshape((*x.shape[:batch_dims], size)), dim=[batch_dims])
    return with_ndim(norm / math.sqrt(size), x.ndim)


class Adafactor(Rule):
    _name = "adafactor"
    _elementwise = False

    def _slot_shape(self, param: Tensor, batch_dims: int) -> Sequence[int]:
        _require_real(self._name, param)
        return param.shape if param.ndim - batch_dims < 2 else (*param.shape[:-2], param.shape[-2] + param.shape[-1])

    def _terms(self, hyper: Terms, count: Value) -> Terms:
        lr, cap = hyper["lr"], count**-0.5
        rate = lr + (cap - lr) * (cap < lr)  # the smaller of two numbers or tensors
        return hyper | {"rate": rate, "mix": count ** hyper["beta2_decay"], "shrink": -lr * hyper["weight_decay"]}

    def _rule(self, param: Tensor, grad: Tensor, slots: list[Tensor], terms: Terms, batch_dims: int) -> list[Tensor]:
        grad = self._direction(param, grad, 0)
        square, floor = grad * grad, terms.get("eps1", torch.finfo(param.dtype).eps)
        if param.ndim - batch_dims < 2:
            kept = variance = slots[0].lerp(square, terms["mix"])
        else:
            means = torch.cat([square.mean(-1), square.mean(-2)], -1)
            kept = slots[0].unsqueeze(-2).lerp(means.unsqueeze(-2), terms["mix"])  # `terms` have the parameter's dims
            rows, columns = kept.split(param.shape[-2:], -1)
            variance = rows.mT * (columns / rows.mean(-1, keepdim=True).clamp_min(floor))
            kept = kept.squeeze(-2)
        change = grad * variance.clamp_min(floor * floor).rsqrt()
        excess = (_root_mean_square(change, batch_dims) / terms["d"]).clamp_min(1)
        rate = _root_mean_square(param, batch_dims).clamp_min(terms["eps2"]) * terms["rate"] / excess
        return [torch.addcmul(add_scaled(param, terms["shrink"], param), -rate, change), kept]


def adafactor(
    lr: Hyper = 1e-2,
    beta2_decay: Hyper = -0.8,
    eps: tuple[Hyper | None, Hyper] = (None, 1e-3),
    d: Hyper = 1.0,
    weight_decay: Hyper = 0.0,
    *,
    maximize: bool = False,
) -> Optimizer:
    """Adafactor, which keeps one number for each row and column of a matrix, with the results of `torch.optim`'s.

    >>> state = tdfunc.optim.adafactor().init({"weight": torch.ones(100, 30), "bias": torch.ones(100)})
    >>> state["variance", "weight"].shape, state["variance", "bias"].shape
    (torch.Size([130]), torch.Size([100]))

    Args:
        lr: The largest step, relative to the size of a parameter. Like each number below, it may be a tensor with a
            value for each member, or a schedule.
        beta2_decay: At step `n`, the new squared gradient has the weight `n ** beta2_decay` in the average.
        eps: The least size of a gradient, by default the precision of its dtype, and the least size of a parameter.
        d: An update whose root mean square is larger than this is scaled down to it.
        weight_decay: Each step shrinks the parameters by `lr` times this share.
        maximize: Climb the gradient instead.

    Returns:
        An optimizer whose state has `"variance"`. For a matrix, that is torch's `row_var` followed by its `col_var`.
    """
    eps1, eps2 = eps
    hyper = {"lr": lr, "eps2": eps2, "d": checked("d", d, least=1), "weight_decay": weight_decay}
    optimizer = Adafactor(hyper if eps1 is None else hyper | {"eps1": eps1}, {"variance": True}, maximize)
    if not callable(beta2_decay):
        checked("-beta2_decay", -beta2_decay)
    optimizer._hyper["beta2_decay"] = beta2_decay
    return optimizer


class Muon(Rule):
    _name = "muon"
    _elementwise = False
    _nesterov: bool
    _coefficients: tuple[float, float, float]
    _iterations: int
    _adjustment: str | None

    def _options(self) -> dict[str, object]:
        iteration = {"ns_coefficients": self._coefficients, "ns_steps": self._iterations}
        return {"nesterov": self._nesterov, **iteration, "adjust_lr_fn": self._adjustment}

    def _slot_shape(self, param: Tensor, batch_dims: int) -> Sequence[int]:
        _require_real(self._name, param)
        if param.ndim - batch_dims != 2:
            raise MismatchError(
                f"muon trains matrices, but each member's parameter has the shape {list(param.shape[batch_dims:])}. "
                "Give it to another optimizer with optim.groups."
            )
        return param.shape

    def _terms(self, hyper: Terms, count: Value) -> Terms:
        return hyper | {"mix": 1 - hyper["momentum"], "shrink": -hyper["lr"] * hyper["weight_decay"]}

    def _rule(self, param: Tensor, grad: Tensor, slots: list[Tensor], terms: Terms, batch_dims: int) -> list[Tensor]:
        rows, columns = self._slot_shape(param, batch_dims)[-2:]
        mean = slots[0].lerp(grad, terms["mix"])
        change = grad.lerp(mean, terms["momentum"]) if self._nesterov else mean
        if rows > columns:  # the iteration is cheaper on a wide matrix
            change = self._orthogonalized(change.mT, terms["eps"]).mT
        else:
            change = self._orthogonalized(change, terms["eps"])
        if self._adjustment == "match_rms_adamw":
            gain = 0.2 * math.sqrt(max(rows, columns))
        else:
            gain = math.sqrt(max(1, rows / max(columns, 1)))
        shrunk = add_scaled(param, terms["shrink"], param)
        return [add_scaled(shrunk, -gain * terms["lr"], change.to(param.dtype)), mean]

    def _orthogonalized(self, x: Tensor, eps: Value) -> Tensor:
        """Matrices with the singular vectors of `x` and singular values near 1, by Newton-Schulz iteration."""
        # Muon keeps its intermediate values in bfloat16. Most CPUs multiply those fastest in float32.
        dtype = torch.float32 if x.is_cpu else torch.bfloat16

        def rounded(value: Tensor) -> Tensor:
            return value.bfloat16().to(dtype)

        linear, cubic, quintic = self._coefficients
        x = rounded(x)
        x = rounded(x / rounded(vector_norm(x, dim=[-2, -1], keepdim=True)).clamp_min(eps))
        for _ in range(self._iterations):
            gram = rounded(x @ x.mT)
            x = rounded(linear * x + rounded(cubic * gram + quintic * (gram @ gram)) @ x)
        return x


def muon(
    lr: Hyper = 1e-3,
    weight_decay: Hyper = 0.1,
    momentum: Hyper = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: Hyper = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
) -> Optimizer:
    """Muon, which steps along the orthogonalized momentum of each matrix, with the results of `torch.optim.Muon`.

    It trains matrices only, so give the other parameters to another optimizer:

    >>> from tdfunc import optim
    >>> parts = {"matrices": optim.muon(0.02), "others": optim.adamw(1e-3)}
    >>> opt = optim.groups(parts, lambda path, leaf: "matrices" if leaf.ndim == 2 else "others")
    >>> state = opt.init(tdfunc.nn.parameters(torch.nn.Linear(4, 3)))
    >>> list(state["groups", "matrices", "momentum_buffer"].keys())
    ['weight']

    Args:
        lr: The learning rate. Like `weight_decay`, `momentum` and `eps`, it may be a tensor with a value for each
            member, or a schedule.
        weight_decay: Each step shrinks the parameters by `lr` times this share.
        momentum: How slowly the average of the gradient forgets.
        nesterov: Use Nesterov's momentum.
        ns_coefficients: The linear, cubic and quintic coefficients of the Newton-Schulz iteration.
        eps: The least norm by which a matrix is divided before that iteration.
        ns_steps: The number of iterations.
        adjust_lr_fn: How `lr` grows with a matrix's shape: by `sqrt(max(1, rows / columns))` for `"original"` and
            `None`, or by `0.2 * sqrt(max(rows, columns))` for `"match_rms_adamw"`.

    Returns:
        An optimizer whose state has `"momentum_buffer"`.
    """
    if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
        raise ValueError(f'adjust_lr_fn is "original", "match_rms_adamw" or None, not {adjust_lr_fn!r}.')
    if len(ns_coefficients) != 3 or not 0 <= ns_steps < 100:
        raise ValueError(f"muon needs 3 ns_coefficients and 0 to 99 ns_steps, not {ns_coefficients} and {ns_steps}.")
    hyper = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "eps": eps}
    optimizer = Muon(hyper, {"momentum_buffer": True})
    optimizer._nesterov, optimizer._adjustment = nesterov, adjust_lr_fn
    optimizer._coefficients, optimizer._iterations = ns_coefficients, ns_steps
    return optimizer
