"""Derivatives of any order and mode through control flow. The oracle uses Python's `if` and `for`."""

import pytest
import torch
from jit_checks import check, replayed
from torch.func import hessian, jacfwd, jacrev, jvp

import tdfunc
from tdfunc.testing import assert_close

eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, replayed], ids=["eager", "jit"])


def program(w):
    def step(carry, x):
        h, n = carry
        h = tdfunc.switch(n % 3, [lambda h: (h * w).sin(), lambda h: h, lambda h: h * x + w.sum()], h)
        h = tdfunc.while_loop(lambda h: h.square().sum() > 0.5, lambda h: h * w.cos() * 0.7, h, max_steps=20)
        return (h, n + 1), tdfunc.cond(h[0] > 0, lambda: h * w, lambda: x.exp())

    (h, _), ys = tdfunc.scan(step, (w * 2, torch.tensor(0)), torch.stack([w, w * w, -w, w + 1]), reverse=True)
    return h.sum() + ys.square().sum()


def in_plain_python(w):
    h, total = w * 2, 0
    for n, x in enumerate([w + 1, -w, w * w, w]):
        h = [(h * w).sin(), h, h * x + w.sum()][n % 3]
        while h.square().sum() > 0.5:
            h = h * w.cos() * 0.7
        total = total + (h * w if h[0] > 0 else x.exp()).square().sum()
    return h.sum() + total


def directional(f):
    return lambda w: jvp(f, (w,), (w.cos(),))[1]


DERIVATIVES = {
    "grad": tdfunc.grad,
    "jvp": directional,
    "jacfwd": jacfwd,
    "hessian": hessian,
    "jacrev twice": lambda f: jacrev(jacrev(f)),
    "jacfwd twice": lambda f: jacfwd(jacfwd(f)),
    "grad of jvp": lambda f: tdfunc.grad(directional(f)),
    "jvp of grad": lambda f: directional(tdfunc.grad(f)),
}
POINTS = torch.tensor([[0.7, -0.4], [-0.9, 0.3]], dtype=torch.float64)


@pytest.mark.filterwarnings("error:tdfunc.jit")
@pytest.mark.parametrize("how", DERIVATIVES)
def test_nested_control_flow_is_traced_once(how):
    derivative = DERIVATIVES[how]
    expected = torch.stack([derivative(in_plain_python)(w) for w in POINTS])
    assert_close(replayed(derivative(program))(POINTS[0]), expected[0])
    if how in ("grad", "jacfwd", "jvp of grad"):
        assert_close(tdfunc.vmap(derivative(program))(POINTS), expected)
        assert_close(tdfunc.jit(tdfunc.vmap(derivative(program)), compile=how == "grad")(POINTS), expected)


def test_backward_passes_through_a_call_twice():
    slopes = []
    for f in (in_plain_python, replayed(program), replayed(directional(program)), directional(in_plain_python)):
        w = POINTS[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(f(w), w, create_graph=len(slopes) < 2)
        slopes.append(torch.autograd.grad(slope.sum(), w) if slope.requires_grad else slope)
    assert_close(slopes[1], slopes[0])
    assert_close(slopes[2], slopes[3])


@pytest.mark.parametrize("compile", [False, True])
def test_a_generous_bound_is_only_room(compile):
    grow = tdfunc.grad(lambda x: tdfunc.while_loop(lambda y: y < 100, lambda y: y * x, x, max_steps=10**7))
    jitted = tdfunc.jit(grow, compile=compile)
    assert [float(jitted(torch.tensor(x))) for x in (2.0, 200.0)] == [7 * 2**6, 1]


@eager_and_jit
def test_a_bound_may_be_reached_but_not_passed(wrap):
    count = wrap(lambda n: tdfunc.while_loop(lambda i: i < n, lambda i: i + 1, n * 0, max_steps=3))
    assert count(torch.tensor(3)) == 3
    with pytest.raises(RuntimeError, match="max_steps=3"):
        count(torch.tensor(4))


@eager_and_jit
@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_out_of_range_is_named(wrap, index):
    with pytest.raises(IndexError, match=f"2 branches, but its index is {index}"):
        wrap(lambda i: tdfunc.switch(i, [torch.sin, torch.cos], i * 1.0))(torch.tensor(index))


@eager_and_jit
def test_branches_may_give_numbers_and_words(wrap):
    def f(i):
        cases = [
            lambda word=word, n=n: (tdfunc.freeze({"word": word}), n) for word, n in [("a", 1), ("b", 1), ("c", 2)]
        ]
        return tdfunc.switch(i, cases)[1]

    assert wrap(tdfunc.vmap(f))(torch.tensor([2, 0, 1])).tolist() == [2, 1, 1]


def test_a_draw_in_a_branch_is_the_same_in_the_backward_pass():
    def f(x):
        return tdfunc.cond(x[0] > 0, lambda: (x * torch.rand(3)).sum(), lambda: (x * torch.randn(3)).sum())

    for x in (torch.ones(3), -torch.ones(3)):
        value, slope = replayed(tdfunc.value_and_grad(f))(x)
        assert_close(value, slope @ x)


def test_results_and_operands_may_be_written_into_afterwards():
    def f(x):
        y = x * 2
        last, ys = tdfunc.scan(lambda c, r: (c + r, c - r), y[0], y)
        y += 1
        ys[:2] *= 2
        return (last + y + ys.sin()).sum()

    check(tdfunc.vmap(tdfunc.grad(f)), torch.randn(2, 4, 3))


def test_the_gradient_of_a_write_when_the_members_are_not_outermost_in_memory():
    def f(x):
        y = x + x.sum()
        y[1:] = y[:-1].clone()
        return (y * y).sum()

    x = torch.randn(2, 3, 7).permute(1, 2, 0)
    assert_close(check(tdfunc.vmap(tdfunc.grad(f)), x), torch.stack(list(map(tdfunc.grad(f), x))))


def test_a_write_into_what_a_branch_handed_on_is_refused():
    def f(x):
        y = x * 2
        tdfunc.cond(x > 0, lambda y: y, torch.sin, y).add_(1)
        return y

    assert f(torch.tensor(1.0)) == 3
    with pytest.raises(RuntimeError, match="clone"):
        replayed(f)(torch.tensor(1.0))


def test_so_is_one_into_a_frozen_carry_that_took_no_step():
    def f(x):
        tree = tdfunc.freeze({"a": x * 1})
        tdfunc.while_loop(lambda t: t["a"] > 9, lambda t: t - 1, tree)["a"].add_(1)
        return tree["a"]

    with pytest.raises(RuntimeError, match="clone"):
        replayed(f)(torch.ones(()))


def test_an_eager_step_may_add_into_its_carry():
    def step(total, x):
        total += x
        return total, total

    assert tdfunc.scan(step, start := torch.zeros(()), torch.ones(3))[1].tolist() == [1, 2, 3] and start == 0


@pytest.mark.parametrize("kind", [dict, tdfunc.freeze])
def test_a_carry_keeps_the_order_of_its_keys(kind):
    def step(carry):
        first, second = carry.values()
        return kind({"b": first * 2, "a": second + 1})

    def f(x):
        init = kind({"a": x, "b": x + 5})
        return tdfunc.scan(lambda c, _: (step(c), None), init, length=3), tdfunc.while_loop(
            lambda c: c["a"] < 20, step, init
        )

    check(f, torch.ones(()))
    with pytest.raises(tdfunc.MismatchError, match="order"):
        replayed(lambda x: tdfunc.cond(x > 0, lambda: {"a": x, "b": x}, lambda: {"b": x, "a": x}))(torch.ones(()))


def test_a_hessian_through_a_checkpoint():
    def f(x):
        return (2 * x).sin().sum()

    x = torch.tensor([0.5, 1.0])
    torch.testing.assert_close(torch.func.hessian(tdfunc.checkpoint(f))(x), torch.func.hessian(f)(x))
