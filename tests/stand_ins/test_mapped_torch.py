"""torch's functions under `tdfunc.vmap`, wherever they are called, beside a loop over torch's own."""

import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import tdfunc
from tdfunc import grad, nn, random, vmap


def replayed(fn):
    return tdfunc.jit(fn, compile=False)


everywhere = pytest.mark.parametrize("wrap", [lambda fn: fn, replayed], ids=["eager", "jit"])


def by_rows(fn, *args):
    return torch.stack([fn(*row) for row in zip(*args, strict=True)])


def assert_like_a_loop(fn, wrap, x, *rest):
    """In values, and in the gradients of `x` by plain autograd around `vmap` and by `grad` inside it."""
    x = x.clone().requires_grad_()
    want, got = by_rows(fn, x, *rest), wrap(vmap(fn))(x, *rest)
    assert_close(got, want)
    (slope,) = torch.autograd.grad(want.sin().sum(), x)
    assert_close(torch.autograd.grad(got.sin().sum(), x)[0], slope)
    assert_close(wrap(vmap(grad(lambda *row: fn(*row).sin().sum())))(x.detach(), *rest), slope)


ALL = slice(None)
PLACES = {
    "columns": lambda i: (ALL, i),
    "after dots": lambda i: (..., i),
    "two adjacent": lambda i: (ALL, i, i),
    "two apart": lambda i: (i, ALL, i),
    "fixed, apart": lambda i: ([0, 1], ALL, np.array([1, 0])),
    "a grid": lambda i: (slice(1), i[:, None], i),
    "beside a number": lambda i: (0, None, ALL, i),
    "beside a position": lambda i: (i[0], ALL, i),
}


@everywhere
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_writes_at_mapped_positions(place, wrap):
    def put(x, i):
        y, z = x.clone(), x.clone()
        shape = y[place(i)].shape
        y[place(i)] = x.flatten()[: shape.numel()].view(shape) * 2
        z[place(i)] = x[0, 0, : shape[-1]]
        return y + z * 3

    assert_like_a_loop(put, wrap, torch.randn(2, 2, 2, 2), torch.tensor([[0, 1], [1, 0]]))


def _through_two_indices(y, i):
    y[i][1] = 5


def _through_a_method(y, i):
    y[i, 1:].mul_(3)
    functional.relu(y.select(-1, i), inplace=True)


def _through_a_window(y, i):
    y.narrow(1, i, 2).add_(y[:, :2].sin())


def _into_the_source(y, i):
    row = y[i]
    y += 1
    y[2] = row * 2


@everywhere
@pytest.mark.parametrize("write", [_through_two_indices, _through_a_method, _through_a_window, _into_the_source])
def test_a_row_at_a_mapped_position_acts_as_a_view(write, wrap):
    def run(x, i):
        write(y := x.clone(), i)
        return y

    x, rows = torch.randn(2, 3, 3), torch.tensor([1, 0])
    assert_close(wrap(vmap(run))(x, rows), by_rows(run, x, rows))
    assert_close(wrap(run)(x[0], rows[0]), run(x[0], rows[0]))


def test_a_write_that_cannot_reach_its_source_raises():
    with pytest.raises(RuntimeError, match="cannot reach"):
        vmap(lambda x, i: x.clone()[i].view(-1).zero_())(torch.ones(2, 2, 2), torch.arange(2))


@everywhere
def test_narrow(wrap):
    assert_like_a_loop(lambda x, i: torch.narrow(x, -1, i, 2), wrap, torch.randn(3, 2, 5), torch.tensor([3, 0, -2]))
    for start in (4, -1, -6):
        with pytest.raises(IndexError, match="no room"):
            wrap(vmap(lambda x, i: x.narrow(0, i, 2)))(torch.ones(2, 5), torch.tensor([0, start]))


@everywhere
@pytest.mark.parametrize("options", [{"padding_idx": -3}, {"scale_grad_by_freq": True}])
def test_embeddings_outside_any_module(options, wrap):
    ids = torch.tensor([[0, 1, 1], [0, 2, 1]])
    assert_like_a_loop(lambda table, ids: functional.embedding(ids, table, **options), wrap, torch.randn(2, 3, 2), ids)


@everywhere
@pytest.mark.parametrize("bad", [[[3], [0]], [[0], [-1]]])
def test_no_member_reads_out_of_range(bad, wrap):
    with pytest.raises(IndexError, match="out of range"):
        wrap(vmap(functional.embedding))(torch.tensor(bad), torch.ones(2, 3, 2))
    with pytest.raises(RuntimeError, match="class values"):
        wrap(vmap(lambda ids: functional.one_hot(ids, 3)))(torch.tensor(bad))


@everywhere
def test_guarded_hooks_run(wrap):
    def reversed_gradient(h):
        if h.requires_grad:
            h.register_hook(lambda g: -g / g.norm())
        return h * 2

    x = torch.randn(2, 3, requires_grad=True)
    want = torch.autograd.grad(by_rows(reversed_gradient, x).square().sum(), x)[0]
    for _ in range(2):  # no hook stays behind
        assert_close(torch.autograd.grad(wrap(vmap(reversed_gradient))(x).square().sum(), x)[0], want)
    assert_close(wrap(grad(lambda x: vmap(reversed_gradient)(x).square().sum()))(x.detach()), want)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_what_a_member_knows_of_autograd(needs_gradient):
    def ask(x):
        answers = [(y.requires_grad, y.is_leaf, y.grad_fn is None) for y in (x, x * 2, x.detach(), x.data)]
        return torch.tensor(answers)

    x = torch.ones(2, 2, 3, requires_grad=needs_gradient)
    assert_close(vmap(vmap(ask))(x), by_rows(lambda rows: by_rows(ask, rows), x))


@everywhere
def test_a_list_of_tensors_keeps_its_gradient(wrap):
    def energy(s):
        return (s + torch.tensor([s[1], -s[0].sin()]) + s.new_tensor([1, s[0]])).sum()

    x = torch.randn(2, 2)
    want = torch.stack([2 - x[:, 0].cos(), torch.full((2,), 2.0)], 1)
    assert_close(wrap(vmap(grad(energy)))(x), want)
    assert_close(wrap(grad(energy))(x[0]), want[0])


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: functional.layer_norm(x, (4,), w),
        lambda x, w: torch.batch_norm(x, w, None, None, None, True, 0.1, 1e-5, False),
        lambda x, w: torch.instance_norm(x[None], None, None, None, None, True, 0.1, 1e-5, False),
    ],
)
def test_second_derivatives_of_a_norm_outside_any_module(norm):
    def loss(w, x):
        return (norm(x * w, w) * torch.arange(4.0)).sin().sum()

    w, xs = torch.randn(4, dtype=torch.float64, requires_grad=True), torch.randn(2, 3, 4, dtype=torch.float64)
    penalty = sum(torch.autograd.grad(loss(w, x), w, create_graph=True)[0].square().sum() for x in xs)
    got = grad(lambda w: vmap(grad(loss), (None, 0))(w, xs).square().sum())(w.detach())
    assert_close(got, torch.autograd.grad(penalty, w)[0])


class _Sine(torch.autograd.Function):
    """Its backward pass uses a transform, and writes at mapped positions."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, order):
        return x.sin()[:, order]

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        x, order = ctx.saved_tensors
        unsorted = torch.zeros_like(gradient)
        unsorted[:, order] = gradient
        return torch.func.vjp(torch.sin, x)[1](unsorted)[0], None


@everywhere
def test_a_custom_backward_pass(wrap):
    x, order = torch.randn(2, 2, 2), torch.tensor([[1, 0], [0, 1]])
    want = by_rows(torch.func.grad(lambda x, order: x.sin()[:, order].exp().sum()), x, order)
    assert_close(wrap(vmap(grad(lambda x, order: _Sine.apply(x, order).exp().sum())))(x, order), want)


@everywhere
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.3}, {"attn_mask": torch.eye(4, 5).flip(0) > 0}])
def test_attention_does_not_loop_over_the_members(options, wrap):
    def attend(x):
        return functional.scaled_dot_product_attention(x[..., :4, :], x * 2, x.cos(), **options)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "There is a performance drop")
        assert_like_a_loop(attend, wrap, torch.randn(3, 1, 2, 5, 8))


def test_another_thread_meets_no_stand_in():
    errors = []

    def in_another_thread():
        try:
            torch.func.grad(lambda x: checkpoint(torch.sin, x, use_reentrant=True))(torch.ones(()))
        except RuntimeError as error:
            errors.append(error)

    def member(x):
        thread = threading.Thread(target=in_another_thread)
        thread.start(), thread.join()
        return grad(lambda x: checkpoint(torch.sin, x, use_reentrant=True))(x)

    with random.use(random.key(0)):
        assert_close(vmap(member)(torch.zeros(2)), torch.ones(2))
    assert len(errors) == 1 and "apply" not in vars(CheckpointFunction)


@everywhere
def test_a_module_that_reaches_itself_through_a_global(wrap):
    script = {"torch": torch}
    source = """
class Net(torch.nn.Linear):
    def forward(self, x, anchor):
        return helper(x) + anchor
def helper(x):
    return x * torch.cat([STATE["net"].weight])[0]
STATE = {"net": Net(1, 1)}
"""
    exec(source, script)
    net = script["STATE"]["net"].requires_grad_(False)
    run = wrap(vmap(tdfunc.value_and_grad(lambda w: nn.call(net, {"weight": w}, torch.full((1,), 2.0), net.bias)[0])))
    values, slopes = run(torch.tensor([[[5.0]], [[7.0]]]))
    assert_close(values, torch.tensor([10.0, 14.0]) + net.bias)
    assert slopes.flatten().tolist() == [2, 2]
    assert_close(
        nn.call(net, {"weight": torch.ones(1, 1), "bias": torch.ones(1)}, torch.ones(1), net.bias), 1 + net.bias
    )


def test_rows_at_mapped_positions_are_not_kept():
    def run(x, i):
        y = x * 1
        y[0] = y[i].square()  # the source now leads to the copy, which autograd saved
        return y

    x = torch.ones(2, 2, 3, requires_grad=True)
    vmap(run)(x, torch.arange(2))
    alive = weakref.ref(x)
    del x
    assert alive() is None


def test_giving_a_member_other_memory_raises_inside_jit():
    with pytest.raises(RuntimeError, match="set_"):
        tdfunc.jit(tdfunc.vmap(lambda x: x.clone().set_(x * 2)))(torch.ones(2, 2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("equal_nan", [False, True])
def test_isclose_needs_no_loop(equal_nan):
    values = torch.tensor([0.0, 1e-9, 1.0, 1.000001, 1.1, torch.inf, -torch.inf, torch.nan])
    found = tdfunc.vmap(lambda x: torch.isclose(x, values, equal_nan=equal_nan))(values)
    assert torch.equal(found, torch.isclose(values[:, None].expand(8, 8), values, equal_nan=equal_nan))


def test_narrow_at_a_start_that_all_members_share():
    x = torch.arange(8.0).view(2, 4)
    assert torch.equal(tdfunc.vmap(lambda row: row.narrow(0, torch.tensor(1), 2))(x), x[:, 1:3])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_mean_squared_error_and_its_gradients(reduction):
    both = tdfunc.value_and_grad(lambda x, y: torch.nn.functional.mse_loss(x, y, reduction=reduction), (0, 1))
    x, y = torch.randn(2, 3, 4, 2)
    torch.testing.assert_close(tdfunc.vmap(both)(x, y), tdfunc.stack([both(*row) for row in zip(x, y, strict=True)]))
