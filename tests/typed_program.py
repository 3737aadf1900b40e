"""A program that `make lint` checks with `mypy --strict`. Each ignored line is a mistake that types must catch."""

from typing import assert_type

import torch
from torch import Tensor

import tdfunc
from tdfunc import FrozenTensorDict, TensorDict, nn, optim, random


class Weights(tdfunc.TensorClass, frozen=True):
    matrix: Tensor


def error(weights: Weights, x: Tensor, *, scale: float = 1.0) -> Tensor:
    return (weights.matrix @ x).sum() * scale


def error_and_name(weights: Weights) -> tuple[Tensor, str]:
    return weights.matrix.sum(), "total"


def trees(tree: FrozenTensorDict, weights: Weights, mask: Tensor) -> None:
    assert_type(tree.thaw().freeze(), FrozenTensorDict)
    assert_type(tree.thaw().reshape(2, -1), TensorDict)
    assert_type(tdfunc.pack(weights), Weights)
    assert_type(tdfunc.stack([weights, weights]), Weights)
    assert_type(tdfunc.stack([{"mask": mask}]), FrozenTensorDict)
    assert_type(tdfunc.map(torch.neg, [weights]), list[Weights])
    assert_type(tdfunc.where(mask, tree, 0), FrozenTensorDict)
    assert_type(tdfunc.load("weights", cls=Weights), Weights)
    assert_type(tree.sum(reduce=True), Tensor)

    tdfunc.freeze({}, batch_size=1.5)  # type: ignore[arg-type]
    tdfunc.load("weights", mode="a")  # type: ignore[call-overload]
    tree.flatten(0.5)  # type: ignore[arg-type]


def transforms(weights: Weights, x: Tensor) -> None:
    assert_type(tdfunc.jit(tdfunc.vmap(tdfunc.grad(error)))(weights, x, scale=2.0), Weights)
    assert_type(tdfunc.value_and_grad(error_and_name, has_aux=True)(weights), tuple[tuple[Tensor, str], Weights])
    assert_type(tdfunc.scan(lambda carry, row: (carry, row), weights, x)[0], Weights)
    assert_type(tdfunc.checkpoint(error)(weights, x), Tensor)
    assert_type(optim.adam().step(weights, weights, optim.adam().init(weights))[0], Weights)
    assert_type(nn.init(lambda: torch.nn.Linear(2, 2), random.key(0)), FrozenTensorDict)

    tdfunc.jit(error)(weights)  # type: ignore[call-arg]
    tdfunc.grad(error)(x, x)  # type: ignore[arg-type]
    tdfunc.vmap(error, randomness="each")  # type: ignore[arg-type]
