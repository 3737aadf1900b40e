"""Rules that look at a parameter's rows and columns, and not only at its elements: Adafactor and Muon."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from tdfunc.errors import MismatchError
from tdfunc.leaves.base import with_ndim
from tdfunc.optim.hyper import Hyper, Value, checked
from tdfunc.optim.optimizer import Optimizer
from tdfunc.optim.update import Rule, Terms, add_scaled


def _require_real(name: str, param: Tensor) -> None:
    if param.is_complex():
        raise TypeError(f"{name} takes no complex parameters. Give this one to another optimizer with optim.groups.")


def _root_mean_square(x: Tensor, batch_dims: int) -> Tensor:
    """One number for each member, with as many dims as `x`."""
    size = math.prod(x.shape[batch_dims:])
    norm = torch.linalg.vector_norm(x.reshape((*x.shape[:batch_dims], size)), dim=batch_dims)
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
        x = rounded(x / rounded(torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True)).clamp_min(eps))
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
