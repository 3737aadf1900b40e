"""The checks pass right functions, and name the place where a wrong one goes wrong."""

import numpy as np
import pytest
import torch

import tdfunc
from tdfunc.testing import assert_close, check_grads, check_jit, check_vmap

TREE = tdfunc.freeze(
    {"x": [[0.0, -2.0], [1e-3, 300.0]], "n": {"y": [0.5, 4.0]}, "i": [1, 0], "word": ["a", "b"]}, [2], names=["row"]
)


def scaled(forward, backward, mapped=None):
    """Multiplies by one factor, its gradient by another, and under vmap by a third."""

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x * forward

        setup_context = staticmethod(lambda ctx, inputs, output: None)
        vmap = staticmethod(lambda info, dims, x: (x * mapped, dims[0]))

    Scaled.backward = staticmethod(lambda ctx, g: g * backward)
    return Scaled.apply


@pytest.mark.parametrize(
    "fn",
    [
        lambda t: t,
        lambda t: (t["x"].relu().sum() * t["n", "y"], {"i": t["i"] + 1}),
        lambda t: t["x"].abs(),
        lambda t: t["x"].masked_fill(t["x"] < 0, -torch.inf),
        lambda t: 1 / (t["x"] + 1e-7) + 1e12,
    ],
)
@pytest.mark.parametrize("tree", [TREE, tdfunc.pack(TREE), TREE.thaw()])
def test_right_functions_pass_and_leave_their_arguments(fn, tree):
    before = tree.clone()
    check_vmap(fn, tree)
    check_jit(fn, tree, compile=False)
    check_grads(fn, tree, order=2)
    assert_close(tree, before)


def test_complex_numbers_large_tensors_and_shared_arguments():
    check_grads(lambda z: z.conj() * z.exp(), torch.tensor([1 + 2j]))
    check_grads(lambda w: w.tanh().sum(0), torch.linspace(-1, 1, 600).view(20, 30).T)
    check_grads(lambda x: x.mul_(2).sin(), torch.ones(2))
    check_vmap(lambda x, p: x @ p["w"], torch.ones(3, 4), {"w": torch.ones(3)}, in_dims=(1, None))


def test_check_vmap_finds_a_wrong_rule():
    with pytest.raises(AssertionError, match="vmap differs from a loop: at 'out'"):
        check_vmap(lambda t: {"out": scaled(2, 2, 3)(t["x"])}, TREE)
    with pytest.raises(AssertionError, match="gradient of argument 0 at 'x'"):
        check_vmap(lambda t: scaled(2, 5, 2)(t["x"]), TREE)


def test_check_jit_finds_what_a_trace_cannot_see():
    draws = np.random.default_rng(0).random
    with pytest.raises(AssertionError, match="jit differs from plain Python.*at 'noisy'"):
        check_jit(lambda x: {"noisy": x + draws()}, torch.ones(2), compile=False)


@pytest.mark.parametrize(
    "fn, order, message",
    [
        (lambda t: t["x"].sum() + scaled(2, 2.01)(t["n", "y"]), 1, r"argument 0 at \('n', 'y'\) is wrong"),
        (lambda t: t["x"] * t["x"].detach(), 1, "at 'x' is wrong in element 1"),
        (lambda t: t["x"].square().sqrt(), 1, "at 'x' is not finite"),
        (lambda t: {"log": t["x"].log()}, 1, "the result at 'log' has NaN"),
        (lambda t: 2 * t["x"] * t["x"].detach() - t["x"].detach() ** 2, 2, "order 2 of argument 0 at 'x'"),
    ],
)
def test_check_grads_finds_wrong_gradients(fn, order, message):
    with pytest.raises(AssertionError, match=message):
        check_grads(fn, TREE, order=order)


def test_check_grads_widens_what_was_written_for_float32():
    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 2))
    x, mix = torch.randn(5, 3), torch.randn(2, 2)

    def loss(head, x, last=lambda y: y):
        y = tdfunc.checkpoint(lambda y: y.tanh() @ mix)(tdfunc.nn.call(net, head, x))
        return last(y.float().softmax(-1, dtype=torch.float32))

    head = tdfunc.nn.parameters(net).select("3")
    check_grads(lambda head: loss(head, x), head)
    check_grads(tdfunc.jit(loss), head, x[:3])
    with pytest.raises(AssertionError, match="is wrong"):
        check_grads(lambda head: loss(head, x, scaled(2, 2.01)), head)
    assert torch.equal(net[1].running_mean, torch.zeros(4))


def test_right_functions_are_not_blamed_for_draws_keys_or_rounding():
    check_jit(torch.nn.functional.dropout, torch.ones(20), compile=False)
    check_jit(lambda t: t.set("new", t["x"] * 2), TREE.thaw(), compile=False)
    check_vmap(torch.matmul, 100 * torch.randn(8, 500), 100 * torch.randn(500, 500), in_dims=(0, None))
    check_jit(
        lambda x: tdfunc.while_loop(lambda c: c < 3, lambda c: c + 1, x), torch.ones(()), grads=False, compile=False
    )


def test_a_check_that_could_not_fail_is_refused():
    with pytest.raises(TypeError, match="floating-point"):
        check_grads(lambda t: t["i"], TREE)
    with pytest.raises(TypeError, match="too coarse"):
        check_grads(lambda t: torch.zeros(2, 2).add_(t["x"]), TREE)
    with pytest.raises(AssertionError, match="two calls"):
        check_grads(lambda t: t["x"] * np.random.default_rng().random(), TREE)
    with pytest.raises(ValueError, match="at least one row"):
        check_vmap(lambda t: t, TREE[:0])


def test_assert_close_takes_a_message_and_tolerances_for_numpy():
    a, b = {"a": np.ones(2), "s": np.float32(1)}, {"a": np.ones(2) + 1e-3, "s": np.float32(1.001)}
    assert_close(a, b, rtol=0, atol=1e-2)
    with pytest.raises(AssertionError, match="^after one step: at 'a'"):
        assert_close(a, b, msg="after one step")
    with pytest.raises(AssertionError, match="^KEYS"):
        assert_close(a, {}, msg=str.upper)
