"""The update rules. Arguments, defaults and results are those of `torch.optim`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc._torch import fused_adam_, is_transformed
from tdfunc.optim.hyper import Hyper, Value, check_range, is_zero
from tdfunc.optim.optimizer import Optimizer, Terms

_ALREADY_APPLIED = {"weight_decay": 0.0, "maximize": False}


def _add(x: Tensor, scale: Value, y: Tensor, **out: Any) -> Tensor:
    """`x + scale * y`, in one pass."""
    if isinstance(scale, Tensor):
        return torch.addcmul(x, scale, y, **out)
    return x if is_zero(scale) else torch.add(x, y, alpha=scale, **out)


def _is_unseen(*values: Value) -> bool:
    """Whether neither autograd, a transform nor a compiler sees these, so that temporaries may be written over."""
    if torch.compiler.is_compiling() or is_transformed():
        return False
    return not any([isinstance(x, Tensor) and (x.requires_grad or type(x) is not Tensor) for x in values])


def _root(x: Tensor, unseen: bool) -> Tensor:
    """The square root. Its slope is infinite at 0, which would make a gradient through the step NaN."""
    return (x if unseen else x.clamp_min(torch.finfo(x.dtype).tiny)).sqrt()


class _Rule(Optimizer):
    def __init__(self, hyper: dict[str, Hyper], slots: dict[str, bool], maximize: bool) -> None:
        hyper = {name: value.item() if isinstance(value, np.generic) else value for name, value in hyper.items()}
        for name, value in hyper.items():
            check_range(name, value, 1 if name.startswith("beta") else float("inf"))
        super().__init__(hyper, [slot for slot, wanted in slots.items() if wanted])
        self._maximize = maximize

    def _direction(self, param: Tensor, grad: Tensor, decay: Value) -> Tensor:
        return _add(-grad if self._maximize else grad, decay, param)


class SGD(_Rule):
    _nesterov = False

    def _terms(self, hyper: Terms, count: Value) -> Terms:
        terms = hyper | {"rate": -hyper["lr"]}
        if not is_zero(hyper["dampening"]):  # it spares the first step, and members with no momentum
            zero = 0 * (count + hyper["momentum"])  # in double precision, if either is a tensor
            terms["dampening"] = (zero - hyper["dampening"]) * (count > 1) * (hyper["momentum"] != 0)
        return terms

    def _rule(self, param: Tensor, grad: Tensor, slots: list[Tensor], terms: Terms) -> list[Tensor]:
        grad = self._direction(param, grad, terms["weight_decay"])
        if slots:
            slots = [_add(_add(grad, terms["dampening"], grad), terms["momentum"], slots[0])]
            grad = _add(grad, terms["momentum"], slots[0]) if self._nesterov else slots[0]
        return [_add(param, terms["rate"], grad), *slots]


class Adam(_Rule):
    def _terms(self, hyper: Terms, count: Value) -> Terms:
        spread = (1 - hyper["beta2"] ** count) ** 0.5
        terms: dict[str, Any] = {
            "mix1": 1 - hyper["beta1"],
            "mix2": 1 - hyper["beta2"],
            "eps": spread * hyper["eps"],
            "rate": spread * hyper["lr"] / (hyper["beta1"] ** count - 1),
            "weight_decay": hyper["weight_decay"],
        }
        if not any([isinstance(value, Tensor) for value in (count, *hyper.values())]):
            terms["shared"] = torch.scalar_tensor(count, dtype=torch.float32, device="cpu"), hyper | _ALREADY_APPLIED  # type: ignore[arg-type]
        return terms

    def _rule(self, param: Tensor, grad: Tensor, slots: list[Tensor], terms: Terms) -> list[Tensor]:
        grad = self._direction(param, grad, terms["weight_decay"])
        unseen = _is_unseen(param, grad, *slots, *terms.values())
        if unseen and "shared" in terms and param.is_cpu and grad.is_contiguous() and param.numel():
            # With the same numbers for all members, this is torch's own kernel, on copies. Only rounding differs.
            new = [x.clone(memory_format=torch.contiguous_format) for x in (param, *slots)]
            fused_adam_(new[0], grad, new[1:], *terms["shared"])  # type: ignore[misc]
            return new

        def into(temporary: Tensor) -> dict[str, Any]:  # fresh memory costs more than the arithmetic
            return {"out": temporary} if unseen else {}

        mean, square = slots[0].lerp(grad, terms["mix1"]), grad * grad
        new = [mean, torch.lerp(slots[1], square, terms["mix2"], **into(square))]
        if len(slots) > 2:
            new.append(torch.maximum(slots[2], new[1]))
        size = _root(new[-1], unseen)
        size = torch.add(size, terms["eps"], **into(size))
        change = torch.div(mean, size, **into(size))
        return [_add(param, terms["rate"], change, **into(change)), *new]


class AdamW(Adam):
    def _terms(self, hyper: Terms, count: Value) -> Terms:
        return super()._terms(hyper, count) | {"weight_decay": 0, "shrink": -hyper["lr"] * hyper["weight_decay"]}

    def _rule(self, param: Tensor, grad: Tensor, slots: list[Tensor], terms: Terms) -> list[Tensor]:
        return super()._rule(_add(param, terms["shrink"], param), grad, slots, terms)


class RMSprop(_Rule):
    def _terms(self, hyper: Terms, count: Value) -> Terms:
        return hyper | {"rate": -hyper["lr"], "mix": 1 - hyper["alpha"]}

    def _rule(self, param: Tensor, grad: Tensor, slots: list[Tensor], terms: Terms) -> list[Tensor]:
        grad = self._direction(param, grad, terms["weight_decay"])
        new = [slots[0].lerp(grad * grad, terms["mix"])]
        variance = new[0]
        if "grad_avg" in self._slots:
            new.append(slots[1].lerp(grad, terms["mix"]))
            variance = variance - new[1] * new[1]
        change = grad / (_root(variance, _is_unseen(variance)) + terms["eps"])
        if "momentum_buffer" in self._slots:
            change = _add(change, terms["momentum"], slots[-1])
            new.append(change)
        return [_add(param, terms["rate"], change), *new]


def sgd(
    lr: Hyper = 1e-3,
    momentum: Hyper = 0,
    dampening: Hyper = 0,
    weight_decay: Hyper = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Optimizer:
    """Stochastic gradient descent, as `torch.optim.SGD`.

    >>> params = tdfunc.freeze({"w": [1.0, 1.0]}, [2])
    >>> opt = tdfunc.optim.sgd(lr=torch.tensor([0.1, 0.5]))
    >>> params, state = opt.step(params, params, opt.init(params))
    >>> params["w"]
    tensor([0.9000, 0.5000])

    In every optimizer, a hyperparameter is a number, a tensor shaped like the batch size, or a function that gives one
    of those for a tensor of the steps taken so far.
    """
    if nesterov and (is_zero(momentum) or not is_zero(dampening)):
        raise ValueError("nesterov=True needs a momentum, and no dampening.")
    hyper = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
    optimizer = SGD(hyper, {"momentum_buffer": not is_zero(momentum)}, maximize)
    optimizer._nesterov = nesterov
    return optimizer


def _adam(
    cls: type[Adam], lr: Hyper, betas: tuple[Hyper, Hyper], eps: Hyper, decay: Hyper, amsgrad: bool, maximize: bool
) -> Adam:
    beta1, beta2 = betas
    hyper = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": decay}
    return cls(hyper, {"exp_avg": True, "exp_avg_sq": True, "max_exp_avg_sq": amsgrad}, maximize)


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
    """Adam, as `torch.optim.Adam`. Hyperparameters are given as for `sgd`."""
    return _adam(AdamW if decoupled_weight_decay else Adam, lr, betas, eps, weight_decay, amsgrad, maximize)


def adamw(
    lr: Hyper = 1e-3,
    betas: tuple[Hyper, Hyper] = (0.9, 0.999),
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> Optimizer:
    """Adam with decoupled weight decay, as `torch.optim.AdamW`. Hyperparameters are given as for `sgd`."""
    return _adam(AdamW, lr, betas, eps, weight_decay, amsgrad, maximize)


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
    """RMSprop, as `torch.optim.RMSprop`. Hyperparameters are given as for `sgd`."""
    hyper = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
    return RMSprop(
        hyper, {"square_avg": True, "grad_avg": centered, "momentum_buffer": not is_zero(momentum)}, maximize
    )
