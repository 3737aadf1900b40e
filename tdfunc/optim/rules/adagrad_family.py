"""Rules that divide the gradient by the root of its past squares: Adagrad and RMSprop."""

import torch
from torch import Tensor

from tdfunc.optim.hyper import Hyper, Value, at_step, is_zero
from tdfunc.optim.members import map_members
from tdfunc.optim.optimizer import Optimizer, Restore, State
from tdfunc.optim.rules.arithmetic import is_plain_eager, root
from tdfunc.optim.update import Rule, Terms, add_scaled
from tdfunc.tree.base import Tree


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
