"""A member that sits out a branch or a step has no effect. The oracle is a Python loop over the members."""

import pytest
import torch
import torch.nn.functional as F
from jit_checks import replayed
from torch import distributions as D

import tdfunc
from tdfunc.testing import assert_close

eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, replayed], ids=["eager", "jit"])
TABLE = torch.arange(6.0).view(3, 2)


def by_rows(fn, *args):
    return tdfunc.stack([fn(*row) for row in zip(*args, strict=True)])


def written(i):
    x = i.new_zeros(3, dtype=torch.float32)
    x[i] = 1.0
    return x.sum()


#: Each is sound for 1 and 2, and raises or never ends for 0 or for 7.
PARTIAL = {
    "index": lambda i: TABLE[i].sum(),
    "select": lambda i: TABLE.select(0, i).sum(),
    "matrix power": lambda i: (torch.eye(2) * i).matrix_power(-1).sum(),
    "write": written,
    "gather": lambda i: TABLE[:, 0].gather(0, i[None])[0],
    "keywords": lambda i: torch.gather(input=TABLE[:, 0], dim=0, index=i[None])[0],
    "embedding": lambda i: F.embedding(i, TABLE).sum(),
    "cross entropy": lambda i: F.cross_entropy(TABLE[:, 0], i),
    "division": lambda i: (6 // i + 7 % i + torch.div(i + 1, i, rounding_mode="floor")).float(),
    "cholesky": lambda i: torch.linalg.cholesky(torch.eye(2) * i * (3 - i)).sum(),
    "inverse": lambda i: torch.linalg.inv(torch.eye(2) * i).sum(),
    "distribution": lambda i: D.Normal(0.0, i * 1.0).entropy(),
    "check": lambda i: tdfunc.debug.check((i > 0) & (i < 3), "no") or i * 1.0,
    "loop": lambda i: tdfunc.while_loop(lambda x: x < 9, lambda x: x * 2, i * 1.0),
    "bounded loop": lambda i: tdfunc.while_loop(lambda x: x < 9, lambda x: x * 2, i * 1.0, max_steps=5),
    "scan": lambda i: tdfunc.scan(lambda c, _: (c + TABLE[i, 0], None), 0.0, length=2)[0],
    "switch": lambda i: tdfunc.switch(i, [torch.sin, torch.cos, torch.exp], i * 1.0),
    "inner vmap": lambda i: tdfunc.vmap(lambda column: column[i], 1)(TABLE).sum(),
}


@eager_and_jit
@pytest.mark.parametrize("name", PARTIAL)
def test_what_would_fail_for_an_idle_member_does_not(wrap, name):
    def f(i):
        return tdfunc.cond((i > 0) & (i < 3), lambda: PARTIAL[name](i), lambda: i * -1.0)

    mapped = wrap(tdfunc.vmap(f))
    for members in map(torch.tensor, ([0, 1, 7, 2], [0, 7, 7, 0])):
        assert_close(mapped(members), by_rows(f, members))
    grid = torch.tensor([[0, 7], [2, 0]])
    assert_close(wrap(tdfunc.vmap(tdfunc.vmap(f)))(grid), by_rows(f, grid.flatten()).view(2, 2))


@eager_and_jit
def test_a_member_that_takes_the_branch_still_fails(wrap):
    with pytest.raises(IndexError):
        wrap(tdfunc.vmap(lambda i: tdfunc.cond(i > 0, lambda: TABLE[i], lambda: TABLE[0])))(torch.tensor([0, 7]))


@eager_and_jit
def test_a_shared_index_in_a_branch_that_nobody_takes(wrap):
    f = tdfunc.vmap(lambda x, t: tdfunc.cond(x > 0, lambda: TABLE[t, 0], lambda: x), (0, None))
    assert wrap(f)(-torch.ones(2), torch.tensor(9)).tolist() == [-1, -1]


class Root(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sqrt()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, g):
        return g / (2 * ctx.saved_tensors[0])


UNSAFE = {
    "cond": lambda w, x: tdfunc.cond(x > 0, lambda: (x * w).sqrt(), lambda: x * w),
    "operand": lambda w, x: tdfunc.cond(x > 0, torch.sqrt, torch.neg, x * w),
    "while": lambda w, x: tdfunc.while_loop(lambda c: c > 2, lambda c: ((c - 2) * w).sqrt(), x * w, max_steps=9),
    "scan": lambda w, x: tdfunc.cond(
        x > 0, lambda: tdfunc.scan(lambda c, _: ((c * x * w).sqrt(), None), w, length=2)[0], lambda: w
    ),
    "nested": lambda w, x: tdfunc.cond(
        x > 0, lambda: tdfunc.cond(x > 2, lambda: ((x - 2) * w).sqrt(), lambda: (x * w).log()), lambda: w * w
    ),
    "inner grad": lambda w, x: tdfunc.cond(x > 0, lambda: tdfunc.grad(lambda v: (v * x).sqrt())(w), lambda: w),
    "function": lambda w, x: (lambda y: tdfunc.cond(x > 0, lambda: Root.apply(y), lambda: y))(x * w),
}


@eager_and_jit
@pytest.mark.parametrize("name", UNSAFE)
def test_no_nan_reaches_a_gradient(wrap, name):
    f, w, xs = UNSAFE[name], torch.tensor(1.5), torch.tensor([-1.0, 1.0, 9.0])
    slopes = by_rows(lambda x: tdfunc.grad(f, (0, 1))(w, x), xs)
    assert_close(wrap(tdfunc.vmap(tdfunc.grad(f, (0, 1)), (None, 0)))(w, xs), slopes)

    def total(w):
        return tdfunc.vmap(f, (None, 0))(w, xs).sum()

    assert_close(wrap(tdfunc.grad(total))(w), slopes[0].sum())
    assert_close(torch.autograd.grad(wrap(total)(leaf := w.clone().requires_grad_()), leaf)[0], slopes[0].sum())
    curvature = by_rows(lambda x: tdfunc.grad(tdfunc.grad(f))(w, x), xs).sum()
    assert_close(wrap(tdfunc.grad(tdfunc.grad(total)))(w), curvature)


@eager_and_jit
def test_a_write_that_idle_members_would_share_is_refused(wrap):
    def f(x):
        total = x * 0
        tdfunc.cond(x > 0, lambda: total.add_(1), lambda: total)
        return total

    with pytest.raises(RuntimeError, match="writes into a tensor"):
        wrap(tdfunc.vmap(f))(torch.tensor([1.0, -1.0]))


@eager_and_jit
def test_a_mutable_carry_is_left_alone_once_its_member_has_stopped(wrap):
    def count(start):
        def step(t):
            t["n"] += 1
            t["steps"] += 1
            return t

        return tdfunc.while_loop(lambda t: t["n"] < 3, step, tdfunc.TensorDict(n=start, steps=start * 0))["steps"]

    assert wrap(tdfunc.vmap(count))(torch.tensor([0, 2, 5])).tolist() == [3, 1, 0]


@eager_and_jit
def test_what_a_branch_caches_does_not_cut_the_gradients_of_idle_members(wrap):
    def f(a):
        packed, coin = tdfunc.pack(tdfunc.freeze({"a": a, "b": a * 2})), D.Bernoulli(logits=a)
        chosen = tdfunc.cond(a > 0, lambda: (packed.sqrt(), coin.probs), lambda: (packed, a))
        return chosen[0]["b"] + chosen[1] + packed["a"] + coin.probs

    a = torch.tensor([-1.0, 2.0])
    assert_close(wrap(tdfunc.vmap(tdfunc.grad(f)))(a), by_rows(tdfunc.grad(f), a))
