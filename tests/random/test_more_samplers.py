"""The samplers beyond the uniform and the normal, beside SciPy's distributions and JAX's numbers."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.testing import assert_close

import tdfunc
from tdfunc import grad, random, vmap

KEY, N = random.key(3), 20_000


def replayed(fn):
    return tdfunc.jit(fn, compile=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("draw", "law"),
    [
        *[(lambda a=a, **kw: random.gamma(KEY, a, **kw), stats.gamma(a)) for a in (0.1, 1.0, 7.5, 1e6)],
        (lambda **kw: random.beta(KEY, 0.5, 3.0, **kw), stats.beta(0.5, 3)),
        (lambda **kw: random.dirichlet(KEY, torch.tensor([0.3, 2.0, 4.0]), **kw)[:, 0], stats.beta(0.3, 6)),
    ],
)
def test_continuous_distributions(draw, law, dtype):
    drawn = draw(shape=N, dtype=dtype)
    assert drawn.dtype == dtype and stats.kstest(drawn.double().numpy(), law.cdf).pvalue > 1e-3


def _binomial(n, p):
    with random.use(KEY):
        return torch.binomial(torch.full((N,), float(n), dtype=torch.float64), torch.full((N,), p).double())


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        *[(lambda lam=lam: random.poisson(KEY, lam, N), stats.poisson(lam)) for lam in (0.2, 9.9, 10.0, 990.0, 1e14)],
        *[
            (lambda n=n, p=p: _binomial(n, p), stats.binom(n, p))
            for n, p in [(1, 0.5), (30, 0.9), (20, 0.5), (3000, 0.7), (10**12, 0.25)]
        ],
    ],
)
def test_distributions_of_counts(draw, law):
    counts = draw().double().numpy()
    spread = np.random.default_rng(0).random(N)  # makes the cumulative probability of a count uniform
    assert stats.kstest(law.cdf(counts - 1) + spread * law.pmf(counts), "uniform").pvalue > 1e-3


def test_extreme_parameters():
    assert random.poisson(KEY, 0.0, 5).tolist() == [0] * 5 and random.gamma(KEY, 1.0, (0, 2)).shape == (0, 2)
    assert _binomial(7, 1.0).eq(7).all() and not _binomial(7, 0.0).any() and not _binomial(0, 0.5).any()
    shares = random.dirichlet(KEY, torch.full((3,), 1e-30), 100)
    assert_close(shares.sum(-1), torch.ones(100))
    assert ((shares > 0) & (shares < 1)).all() and (random.gamma(KEY, 1e-4, 100) > 0).all()


@pytest.mark.parametrize("name", ["exponential", "gumbel", "laplace", "rademacher", "multivariate_normal"])
def test_the_numbers_of_jax(name):
    jax = pytest.importorskip("jax")
    args = [np.float32([1, -2]), np.float32([[2, 1], [1, 3]])] if name == "multivariate_normal" else []
    want = getattr(jax.random, name)(jax.random.key(3), *args, (50, 2))
    got = getattr(random, name)(KEY, *map(torch.tensor, args), (50, 2))
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("method", ["eigh", "svd"])
def test_a_singular_covariance(method):
    cov = torch.tensor([[1.0, 2.0], [2.0, 4.0]])
    drawn = random.multivariate_normal(KEY, torch.zeros(2), cov, N, method=method)
    assert_close(drawn.T.cov(), cov, rtol=0.05, atol=0)


def test_the_slope_of_a_gamma_draw_keeps_its_quantile():
    a = torch.tensor([0.02, 0.5, 1.0, 2.0, 3.0, 30.0, 1e4], dtype=torch.float64).repeat(40)

    def draw(a):
        return random.gamma(KEY, a, dtype=torch.float64)

    quantiles = special.gammainc(a.numpy(), draw(a).numpy())
    below, at, above = [np.log(special.gammaincinv(a.numpy() * (1 + h), quantiles)) for h in (-1e-3, 0, 1e-3)]
    first = grad(lambda a: draw(a).log().sum())
    np.testing.assert_allclose(first(a) * a, (above - below) / 2e-3, rtol=1e-5)
    second = grad(lambda a: first(a).sum())(a)
    np.testing.assert_allclose(second * a**2, (above - 2 * at + below) / 1e-6, rtol=1e-3, atol=1e-3)
    assert_close(torch.func.jvp(draw, (a,), (torch.ones_like(a),))[1], first(a) * draw(a))


def test_the_gradient_of_a_mean():
    alpha = torch.tensor([0.5, 1.5, 2.0], requires_grad=True)
    random.dirichlet(KEY, alpha, N)[:, 0].mean().backward()
    assert_close(alpha.grad, torch.tensor([3.5, -0.5, -0.5]) / 16, rtol=0.03, atol=0)


def _several(key, a):
    first, second, third = random.split(key, 3)
    with random.use(third):
        rest = torch.distributions.Beta(a, 2.0).rsample((4,))
    return (random.gamma(first, a, 4) + random.poisson(second, a * 6, 4) + rest).sum()


@pytest.mark.parametrize("wrap", [lambda fn: fn, replayed], ids=["eager", "jit"])
def test_members_draw_what_they_draw_alone(wrap):
    keys, a, run = random.split(KEY, 3), torch.tensor([0.4, 1.0, 5.0]), tdfunc.value_and_grad(_several, 1)
    want = tdfunc.stack([run(*row) for row in zip(keys, a, strict=True)])
    assert_close(wrap(vmap(run))(keys, a), want, rtol=1e-4, atol=1e-5)


def test_a_batch_of_keys():
    keys = random.split(KEY, (2, 2))
    for draw in (random.gamma, random.poisson, lambda key, a, n: random.beta(key, a, a, n, torch.float64)):
        assert_close(draw(keys, 12.0, 3)[1, 0], draw(keys[1, 0], 12.0, 3))


@pytest.mark.parametrize("wrap", [vmap, lambda fn: replayed(vmap(fn))], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("draw", "bad", "message"),
    [
        (lambda x: random.gamma(KEY, x), 0.0, "concentration a"),
        (lambda x: random.beta(KEY, 1.0, x), math.nan, "concentration b"),
        (lambda x: random.dirichlet(KEY, x.expand(2)), math.inf, "alpha"),
        (lambda x: random.poisson(KEY, x), math.nan, "rate"),
        (lambda x: random.poisson(KEY, x, dtype=torch.int8), 1000.0, "does not fit"),
        (lambda x: random.multivariate_normal(KEY, torch.zeros(1), x.view(1, 1)), -1.0, "positive definite"),
        (lambda x: random.categorical(KEY, x.expand(2)), math.nan, "without NaN"),
        (lambda x: random.bernoulli(KEY, x), 1.5, "from 0 to 1"),
    ],
)
def test_a_bad_parameter_raises(draw, bad, message, wrap):
    with pytest.raises(ValueError, match=message):
        wrap(draw)(torch.tensor([1.0, bad]))


def test_jit_compiles_init_with_the_same_numbers(monkeypatch):
    def make():
        net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4), torch.nn.GRU(4, 2))
        net.position = torch.nn.Parameter(torch.zeros(5))
        net.position.data.normal_(0, 0.02)
        torch.nn.init.orthogonal_(net[0].weight)
        net[1].requires_grad_(False)
        return net

    def init(keys):
        return tdfunc.nn.init(make, keys, trainable=True)

    cases = [(keys, init(keys)) for keys in (KEY, random.split(KEY, (2, 2)))]
    monkeypatch.delattr("tdfunc.modules.initialize._run_operator")  # which would run Python for each key
    for keys, want in cases:
        tdfunc.testing.assert_close(replayed(init)(keys), want)


def test_second_derivatives_of_gamma_draws_agree_in_every_mode():
    def mean(a):
        return tdfunc.random.gamma(tdfunc.random.key(3), a, (50,), torch.float64).mean()

    a, modes = torch.tensor(2.0, dtype=torch.float64), (torch.func.jacfwd, torch.func.jacrev)
    slope = (tdfunc.grad(mean)(a + 1e-5) - tdfunc.grad(mean)(a - 1e-5)) / 2e-5
    found = [outer(inner(mean))(a) for outer in modes for inner in modes]
    torch.testing.assert_close(found[1:], found[:1] * 3)
    assert abs(found[0] - slope) < 0.05
