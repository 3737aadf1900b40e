"""`custom_vjp`, against autograd through the same function, or a derivative that is known."""

import pytest
import torch
from jit_checks import replayed
from torch.func import hessian, jacfwd, jacrev

import tdfunc
from tdfunc.testing import assert_close

eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, replayed], ids=["eager", "jit"])


def plain(p, x, power=2):
    return {"y": (p["w"] * x).sin() ** power, "count": (x > 0).sum(), "name": "wave"}


custom = tdfunc.custom_vjp(plain)


def forward(p, x, power):
    return custom(p, x, power), (p, x, power * (p["w"] * x).sin() ** (power - 1) * (p["w"] * x).cos(), "unused")


def backward(residuals, g):
    p, x, slope, _ = residuals
    return p.set("w", g["y"] * slope * x).exclude("steps").set("steps", None), g["y"] * slope * p["w"], None


custom.defvjp(forward, backward)
XS = torch.linspace(-1, 2, 6, dtype=torch.float64).view(3, 2)


def looped(f):
    return lambda w: tdfunc.scan(lambda c, x: (tdfunc.cond(x[0] > 0, f, lambda c, x: c, c, x), None), w, XS)[0].sum()


USES = {
    "grad": lambda f: tdfunc.grad(lambda w: f(w, XS[0]).sum()),
    "vmap of grad": lambda f: lambda w: tdfunc.vmap(tdfunc.grad(lambda w, x: f(w, x).sum(), (0, 1)), (None, 0))(w, XS),
    "grad of vmap": lambda f: tdfunc.grad(lambda w: tdfunc.vmap(f, (None, 1))(w, XS.T).square().sum()),
    "grad of two vmaps": lambda f: tdfunc.grad(
        lambda w: tdfunc.vmap(lambda v: tdfunc.vmap(f, (None, 0))(v * w, XS))(XS[:2]).square().sum()
    ),
    "grad of a mapped cond": lambda f: tdfunc.grad(
        lambda w: tdfunc.vmap(lambda x: tdfunc.cond(x[0] > 0, lambda: f(w, x.sqrt()), lambda: w))(XS).sum()
    ),
    "jacrev": lambda f: jacrev(lambda w: f(w, w)),
    "second order": lambda f: tdfunc.grad(lambda w: tdfunc.grad(lambda w: f(w, w).sum())(w).square().sum()),
    "in loops": lambda f: tdfunc.grad(looped(f)),
    "second order in loops": lambda f: jacrev(tdfunc.grad(looped(f))),
}


@eager_and_jit
@pytest.mark.parametrize("use", USES)
def test_a_right_rule_changes_nothing(wrap, use):
    def of_tensors(fn):
        return lambda w, x: fn(tdfunc.freeze({"w": w, "steps": 3}), x, power=3)["y"]

    w = torch.tensor([0.5, -1.5], dtype=torch.float64)
    assert_close(wrap(USES[use](of_tensors(custom)))(w), USES[use](of_tensors(plain))(w))


@tdfunc.custom_vjp
def fixed_point(a):
    return tdfunc.while_loop(lambda x: (x - a.cos() * x.tanh() - a).abs() > 1e-12, lambda x: a.cos() * x.tanh() + a, a)


def adjoint(residuals, g):
    pull_back = torch.func.vjp(lambda a, x: a.cos() * x.tanh() + a, *residuals)[1]
    v = tdfunc.while_loop(lambda v: (v - g - pull_back(v)[1]).abs() > 1e-12, lambda v: g + pull_back(v)[1], g)
    return (pull_back(v)[0],)


fixed_point.defvjp(lambda a: (x := fixed_point(a), (a, x)), adjoint)


@eager_and_jit
def test_an_implicit_layer_with_a_loop_in_each_pass(wrap):
    a = torch.tensor([0.5, 1.0, 2.0], dtype=torch.float64)
    slopes = (tdfunc.vmap(fixed_point)(a + 1e-5) - tdfunc.vmap(fixed_point)(a - 1e-5)) / 2e-5
    assert_close(wrap(tdfunc.vmap(tdfunc.grad(fixed_point)))(a), slopes, rtol=1e-5, atol=1e-6)
    total = wrap(lambda a: tdfunc.vmap(fixed_point)(a).sum())
    assert_close(torch.autograd.grad(total(a.requires_grad_()), a)[0], slopes, rtol=1e-5, atol=1e-6)


def with_rule(backward, fn=torch.sin):
    f = tdfunc.custom_vjp(fn)
    f.defvjp(lambda x: (fn(x), x), backward)
    return f


@eager_and_jit
def test_forward_mode_goes_over_the_rule_but_not_through_it(wrap):
    f, x = with_rule(lambda x, g: (g * x**3,)), torch.tensor(2.0)
    assert wrap(hessian(f))(x) == 12
    with pytest.raises(TypeError, match="forward mode"):
        wrap(jacfwd(f))(x)


@eager_and_jit
@pytest.mark.parametrize(
    "rule, message",
    [
        (lambda x, g: g, "tuple with a gradient for each of its 1"),
        (lambda x, g: (g, g), "each of its 1"),
        (lambda x, g: (g.sum(),), r"argument 0 a tensor of torch.float32\[\]"),
        (lambda x, g: ({"a": g},), "argument 0 at 'a'"),
    ],
)
def test_a_gradient_of_the_wrong_form_is_named(wrap, rule, message):
    with pytest.raises(tdfunc.MismatchError, match=message):
        wrap(tdfunc.grad(lambda x: with_rule(rule)(x).sum()))(torch.ones(2))


@eager_and_jit
@pytest.mark.parametrize("argument", [lambda w: w, lambda w: w.detach()])
def test_closing_over_what_needs_a_gradient_raises(wrap, argument):
    with pytest.raises(RuntimeError, match="closes over"):
        wrap(tdfunc.grad(lambda w: with_rule(lambda x, g: (g,), lambda x: x * w)(argument(w))))(torch.ones(()))


def test_autograd_does_not_take_residuals_for_constants():
    x = torch.tensor(2.0, requires_grad=True)
    (slope,) = torch.autograd.grad(with_rule(lambda x, g: (g * x.cos(),))(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"Nest tdfunc\.grad"):
        slope.backward()


def test_a_rule_must_be_given():
    with pytest.raises(RuntimeError, match="defvjp"):
        tdfunc.custom_vjp(torch.sin)(torch.ones(1))


def test_the_backward_of_a_shared_argument_runs_for_each_member():
    clipped = tdfunc.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (g.clamp(-1, 1),))
    xs, weight = torch.tensor([5.0, 5.0, -0.5]), torch.tensor(1.0)
    mapped = tdfunc.grad(lambda w: tdfunc.vmap(lambda x: clipped(w) * x)(xs).sum())
    assert mapped(weight) == tdfunc.jit(mapped, compile=False)(weight) == 1.5
