"""Law 3 for what code can ask of a tensor besides its values: attributes, history, hooks and memory."""

import pytest
import torch
from jit_checks import check, replayed

import tdfunc
from tdfunc.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error:tdfunc.jit")


def test_an_argument_keeps_its_attributes_and_its_class():
    def step(weight):
        return weight * getattr(weight, "gains", [1])[0] * (2 if isinstance(weight, torch.nn.Parameter) else 3)

    jitted, weight = replayed(step), torch.nn.Parameter(torch.ones(2))
    for change in ("", "weight.gains = [5]", "weight.gains[0] = 7", "del weight.gains"):
        exec(change)
        assert_close(jitted(weight), step(weight))
    assert_close(jitted(weight.data), step(weight.data))


def test_a_function_that_returns_its_tensor_does_so_for_a_closed_over_one():
    table = torch.ones(2)
    table.gain = 2
    check(lambda x: x * getattr(table.contiguous(), "gain", 1), torch.ones(2))


def test_setting_an_attribute_of_an_argument_lands():
    def count(x):
        x.calls = getattr(x, "calls", 0) + 1
        return x * x.calls

    jitted, x = replayed(count), torch.ones(())
    with pytest.warns(UserWarning, match="sets an attribute"):
        assert [jitted(x).item() for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize(
    "question", ["x.is_leaf", "x.grad_fn is None", "x.storage_offset()", "x._base is None", "x.data_ptr() > 0"]
)
def test_what_a_trace_cannot_know_is_answered_by_plain_python(question):
    f = eval(f"lambda x: x * ({question})")
    x = (torch.ones(3, requires_grad=True) * 2)[1:]
    with pytest.warns(UserWarning, match="a trace cannot know"):
        assert_close(replayed(f)(x), f(x))


def test_the_gradient_that_an_argument_has_is_not_taken_for_none():
    x = torch.ones(2, requires_grad=True)
    x.sum().backward()
    with pytest.raises(RuntimeError, match="tdfunc.grad"):
        replayed(lambda x: x if x.grad is None else x - x.grad)(x)


def slope(w, h):
    return torch.autograd.grad((w * h).sum(), w, retain_graph=True)[0]


def test_a_gradient_for_an_argument_follows_its_history_outside():
    jitted, w, other = replayed(slope), torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    assert_close(jitted(w * 2, other * 3), slope(w * 2, other * 3))
    assert_close(jitted(w, other * 3), slope(w, other * 3))
    with pytest.warns(UserWarning, match="from which another such tensor was computed"):
        assert_close(jitted(w, w * 3), slope(w, w * 3))
    w.register_hook(lambda gradient: gradient * 5)
    assert_close(jitted(w, other), slope(w, other))


@pytest.mark.parametrize("link", ["closure", "carry", "branch"])
def test_a_gradient_in_a_body_follows_history_outside_it(link):
    def f(x):
        w = x.clone().requires_grad_()
        h = w * 3
        if link == "branch":
            return tdfunc.cond(x[0] > 0, lambda: slope(w, h), lambda: x * 0)
        if link == "closure":
            return tdfunc.scan(lambda c, _: (c, slope(w, h)), x, length=2)[1]
        return tdfunc.scan(lambda c, _: (c * w, slope(w, c)), x, length=3)[1]

    with pytest.warns(UserWarning, match="step by step") if link != "branch" else torch.enable_grad():
        assert_close(replayed(f)(torch.full((2,), 2.0)), f(torch.full((2,), 2.0)))


def test_a_gradient_for_a_carry_alone_stays_a_loop():
    def descend(x):
        w = x.clone().requires_grad_()
        return tdfunc.scan(lambda c, _: (c - 0.1 * slope(c, c * w), None), x.clone().requires_grad_(), length=3)[0]

    check(descend, torch.ones(2))


@pytest.mark.parametrize("gain", ["gains.get(p, 1)", "2 if p is a else 3", "2 + (p in {a})", "by_id[id(p) == id(b)]"])
def test_an_argument_is_recognized_as_a_tensor_that_the_function_knows(gain):
    a, b = torch.ones(2), torch.ones(2)
    f = eval(f"lambda p: p * ({gain})", {"a": a, "b": b, "gains": {a: 2, b: 3}, "by_id": (4, 5)})
    jitted = replayed(f)
    for p in (torch.zeros(2) + 7, a, b, torch.ones(2), a, b):
        assert_close(jitted(p.add_(1)), f(p))
