"""Sorts, scans, linear algebra, special functions and layers are compiled, and give torch's values and gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from jit_checks import check
from torch import linalg, special

import tdfunc
from tdfunc import debug


def check_native(fn, *args, **tolerances):
    assert not debug.explain(fn, *args).fallbacks
    check(fn, *args, compile=True, **tolerances)


def with_gradients(*functions):
    return lambda x: [tdfunc.value_and_grad(lambda x, f=f: f(x).sin().sum())(x) for f in functions]


def test_sorts_scans_and_searches_with_ties_and_nan():
    def everything(*rows):
        results = []
        for x in rows:
            results += [x.sort(stable=True, descending=True), x.median(-1), x.cummax(-1), x.cumsum(-1)]
            results += [x.topk(3), x.topk(9, largest=False), x.topk(4, sorted=False), x.kthvalue(2).values]
            results += [torch.searchsorted(x.sort().values, x, right=True), torch.searchsorted(x, x[:, :3].clone())]
        return [tuple(each) if isinstance(each, tuple) else each for each in results]

    def rows(size):
        x = torch.randn(4, size)
        return torch.stack([x[0], x[1].round(), x[2].masked_fill(x[2] > 1, math.nan), x[3] * 0])

    check_native(everything, rows(12), rows(300))


@pytest.mark.parametrize("size, dtype", [(3, torch.float32), (37, torch.float64)])
def test_linear_algebra(size, dtype):
    def spread(x):
        return x @ x.mT / size + torch.eye(size)

    everything = with_gradients(
        lambda x: linalg.solve(spread(x) + x.triu() / size, x),
        lambda x: linalg.inv(spread(x)) + linalg.slogdet(spread(x))[1][:, None, None],
        lambda x: torch.cholesky_solve(x[..., :1], linalg.cholesky(spread(x))),
        lambda x: torch.cholesky_inverse(linalg.cholesky(spread(x), upper=True), upper=True),
        lambda x: linalg.solve_triangular(spread(x), x[:, :2], upper=True, left=False),
    )
    tolerance = torch.finfo(dtype).eps ** 0.6
    check_native(everything, torch.randn(2, size, size, dtype=dtype), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("fn", [linalg.cholesky, linalg.inv, torch.cholesky_inverse])
def test_a_singular_matrix_raises(fn):
    with pytest.raises(linalg.LinAlgError):
        tdfunc.jit(fn)(torch.diag(torch.tensor([1.0, 0.0])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_functions_are_as_exact_as_torchs(dtype):
    sizes = torch.logspace(-30, 3, 4001, dtype=dtype)
    x = torch.cat([sizes, -sizes[:-300], torch.tensor([0, math.inf, -math.inf, math.nan])])
    p = torch.cat([sizes[sizes < 1], torch.linspace(0, 1, 1001), torch.tensor([-1, 2])])
    functions = [torch.lgamma, torch.digamma, torch.expm1, special.erfcx, special.log_ndtr, F.silu, F.softplus, F.elu]

    def everything(x, p):
        return [*[f(x) for f in functions], special.ndtri(p), p.erfinv()]

    assert not debug.explain(everything, x, p).fallbacks
    eps = torch.finfo(dtype).eps
    for i, (ours, exact) in enumerate(
        zip(tdfunc.jit(everything)(x, p), everything(x.double(), p.double()), strict=True)
    ):
        atol = 100 * eps if i < 2 else torch.finfo(dtype).tiny * 1e3  # the first two have zeros
        torch.testing.assert_close(ours, exact.to(dtype), rtol=4 * eps + 3e-13, atol=atol, equal_nan=True)


def test_neighbours_and_whole_powers():
    x = torch.tensor([0.0, -0.0, 1.0, -1.0, 1e-45, math.inf, -math.inf, math.nan])
    n = torch.arange(-3, 9)
    check_native(lambda x, n: (x.nextafter(x[:, None]), n ** n[:, None], 2**n), x, n, rtol=0, atol=0)


def test_layers():
    labels, weights = torch.tensor([[1, 0, 2, -100, 3, 3]] * 2), torch.rand(4)
    everything = with_gradients(
        lambda x: F.conv2d(x, x[..., :3, :2].reshape(4, 2, 3, 2), stride=2, padding=1, groups=2),
        lambda x: F.conv_transpose1d(x[:, :, 0], x[1, :, :2, :3], stride=2),
        lambda x: F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 2) + F.adaptive_max_pool2d(x, 3),
        lambda x: F.pad(x, (2, 1, 0, 3), mode="reflect") + F.pad(x, (1, 2, 3, 0), mode="replicate"),
        lambda x: F.group_norm(x, 2) + F.batch_norm(x, None, None, training=True),
        lambda x: F.scaled_dot_product_attention(x, x * 2, x.cos(), is_causal=True),
        lambda x: F.embedding(labels.clamp(min=0), x[0, 0], padding_idx=1),
        lambda x: F.cross_entropy(x[..., 0], labels, weights),
        lambda x: (
            torch.cdist(x[0], x[1]) + torch.cdist(x[0], x[1], p=1) + torch.cdist(x[0, 0], x.view(-1, 6) + 1)[:, :6]
        ),
        lambda x: F.gelu(x, approximate="tanh") + F.celu(x, 2) + torch.logaddexp(x, -x) + torch.xlogy(x, x.exp()),
    )
    check_native(everything, torch.randn(2, 4, 6, 6), rtol=1e-3, atol=1e-3)


def test_booleans_that_are_stored_and_reduced():
    """g++ 12 takes a true comparison for -1 here, if it may vectorize straight code."""

    def everything(x):
        mask = x > 0
        return (x[:, 0] == x[:, 0]).all(-1).int() + 1, torch.maximum(mask, mask.mT.clone() & (x < 1)), mask * x

    check_native(everything, torch.randn(3, 4, 4))


def test_a_function_of_an_expanded_tensor_is_computed_once():
    x, scale = torch.randn(50, 4), torch.rand(4)
    check_native(fn := lambda x, scale: x + scale.expand(50, 4).log(), x, scale)
    assert debug.explain(fn, x, scale).kernels == 2


def test_a_backward_loop_keeps_what_is_costly_while_memory_lasts():
    def gradient(weights, xs):
        return tdfunc.grad(lambda w: tdfunc.scan(lambda h, x: ((h @ w + x).erf().tanh(), None), xs[0], xs)[0].sum())(
            weights
        )

    weights = torch.randn(8, 8)
    check_native(gradient, weights, torch.randn(5, 3, 8), rtol=1e-4, atol=1e-5)
    short, long = [debug.explain(gradient, weights, torch.empty(steps, 512, 8)).source for steps in (5, 2000)]
    assert short.count("= td::erf(") < long.count("= td::erf(")
