"""Rules that keep running averages of the gradient and of its square: Adam, AdamW and RAdam."""

from typing import Any

import torch
from torch import Tensor

from tdfunc._torch import fused_adam_
from tdfunc.optim.hyper import Hyper, Value
from tdfunc.optim.optimizer import Optimizer
from tdfunc.optim.rules.arithmetic import is_plain_eager, root
from tdfunc.optim.update import Rule, Terms, add_scaled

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
