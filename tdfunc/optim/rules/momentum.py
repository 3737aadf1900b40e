"""Rules that keep at most a running average of the gradient: SGD and Lion."""

import torch
from torch import Tensor

from tdfunc.optim.hyper import Hyper, Value, is_zero
from tdfunc.optim.optimizer import Optimizer
from tdfunc.optim.update import Rule, Terms, add_scaled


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
            slots = [add_scaled(add_scaled(grad, terms["dampening"], grad), terms["momentum"], slots[0])]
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
