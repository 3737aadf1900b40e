"""A member's result does not depend on how it is run: alone, in any population, in chunks, traced or compiled."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tdfunc
from tdfunc import cond, grad, jit, random, scan, vmap, while_loop
from tdfunc.nn import call, init

pytestmark = pytest.mark.filterwarnings("error:.*runs as plain Python", "error:There is a performance drop")

KEYS = random.split(random.key(5), 3)


def _scanned(key, x):
    return scan(lambda x, _: (x / 2 + torch.randn_like(x), torch.rand(())), x, length=3)[0]


def _scanned_over_keys(key, x):
    return scan(lambda x, key: (x / 2 + random.normal(key, (4,)), None), x, random.split(key, 3))[0]


def _looped(key, x):
    count = while_loop(lambda s: s[1] < 1, lambda s: (s[0] + 1, s[1] + torch.rand(())), (torch.zeros(()),) * 2)[0]
    return x + count


#: Steps from a key and a vector to a vector, which run inside `random.use`.
STEPS = {
    "normal": lambda key, x: x + random.normal(key, (4,)),
    "uniform": lambda key, x: x * random.uniform(key, (4,), minval=-1, maxval=2),
    "truncated": lambda key, x: x + random.truncated_normal(key, -1, 2, (4,)),
    "randint": lambda key, x: x + random.randint(key, (4,), -3, 3),
    "permutation": lambda key, x: random.permutation(key, x),
    "choice": lambda key, x: x * random.choice(key, x, p=x.detach().softmax(0)).tanh(),
    "categorical": lambda key, x: x + random.categorical(key, x),
    "noise": lambda key, x: x + random.normal_like(key, tdfunc.freeze({"x": x}))["x"],
    "dropout": lambda key, x: functional.dropout(x, 0.3),
    "policy": lambda key, x: torch.distributions.Normal(x, 0.5).rsample(),
    "action": lambda key, x: x + torch.distributions.Categorical(logits=x).sample(),
    "temporary": lambda key, x: x + torch.zeros(4).uniform_(),
    "poisson": lambda key, x: x + torch.poisson(torch.full([4], 2.0)),
    "beta": lambda key, x: torch.distributions.Beta(x.sigmoid() + 1, 2.0).rsample(),
    "gamma": lambda key, x: torch.distributions.Gamma(x.sigmoid() + 1, 2.0).rsample(),
    "scan": _scanned,
    "scan over keys": _scanned_over_keys,
    "cond": lambda key, x: cond(torch.rand(()) < 0.5, lambda x: x * torch.rand(4), lambda x: -x, x),
    "while_loop": _looped,
    "checkpoint": lambda key, x: tdfunc.checkpoint(lambda x: functional.dropout(x.sin(), 0.3) * x.cos())(x),
}


def program(names):
    def loss(x, key):
        first, *rest = random.split(key, len(names) + 1)
        with random.use(first):
            for name, own in zip(names, rest, strict=True):
                x = STEPS[name](own, x)
            return (x * torch.rand(4)).sum()

    return lambda key: tdfunc.value_and_grad(loss)(torch.linspace(-1, 1, 4), key)


@settings(max_examples=settings().max_examples // 3)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=4), st.integers(0, 2**32), st.integers(1, 4))
def test_a_member_gets_the_same_however_it_is_run(names, seed, size):
    run, keys = program(names), random.split(random.key(seed), size)
    alone = tuple(map(torch.stack, zip(*[run(key) for key in keys], strict=True)))
    for way in (vmap(run), vmap(run, chunk_size=2), jit(vmap(run), compile=False)):
        assert_close(way(keys), alone)


@pytest.mark.parametrize("name", STEPS)
def test_each_step_traced_alone_and_mapped(name):
    run = program([name])
    traced, mapped = jit(run, compile=False), jit(vmap(run), compile=False)
    for keys in (KEYS[:2], KEYS[1:]):
        assert_close(traced(keys[0]), run(keys[0]))
        assert_close([x[1] for x in mapped(keys)], list(run(keys[1])))


def test_all_steps_compiled():
    run = program(list(STEPS))
    assert_close([x[2] for x in jit(vmap(run))(KEYS)], list(run(KEYS[2])), rtol=1e-4, atol=1e-4)


def test_compiled_bits_are_exact():
    def draw(key):
        wide = random.uniform(key, (19,), torch.float64), random.randint(key, (19,), 0, 2**40)
        return random.split(key, 3), random.uniform(key, (37,), minval=-0.3, maxval=1.7), *wide

    assert_close(jit(vmap(draw))(KEYS), vmap(draw)(KEYS), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_compiled_inverse_of_erf_is_accurate_from_end_to_end(dtype):
    eps = torch.finfo(dtype).eps
    small = torch.logspace(math.log10(eps), 0, 2000, dtype=dtype)
    x = torch.cat([small, small - 1, small * 1e-20, torch.tensor([0, 1 - eps / 2, 1.5, math.nan], dtype=dtype)])
    near_one = -x.sign() * torch.special.ndtri((1 - x.double().abs()) / 2) / math.sqrt(2)
    want = torch.where(x.abs() < 0.5, x.double().erfinv(), near_one).to(dtype)
    assert_close(jit(lambda x: x.erfinv())(x), want, rtol=5 * eps, atol=0, equal_nan=True)


@pytest.mark.parametrize("compile", [False, True])
def test_a_block_around_a_jitted_function(compile):
    def noisy(x):
        return _scanned(None, functional.dropout(x))

    def twice(fn, key):
        with random.use(key):
            return fn(torch.ones(4)), fn(torch.ones(4)), torch.rand(2)

    fast = jit(noisy, compile=compile)
    fast(torch.ones(4))  # this trace draws from the generator, and must not serve inside a block
    for key in KEYS:
        assert_close(twice(fast, key), twice(noisy, key))


def test_an_experiment_from_initialisation_on():
    def make():
        return nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.2), nn.Linear(8, 1))

    model, opt = make(), tdfunc.optim.sgd(0.1)

    def loss(params, key):
        with random.use(key):
            x = torch.randn(5, 2)
            return (call(model, params, x) - x[:, :1]).square().mean()

    def experiment(key):
        params = init(make, random.fold_in(key, 0))
        step = lambda carry, key: (opt.step(carry[0], grad(loss)(carry[0], key), carry[1]), None)  # noqa: E731
        return scan(step, (params, opt.init(params)), random.split(random.fold_in(key, 1), 4))[0][0]

    fast, state = jit(vmap(experiment)), torch.get_rng_state()
    for keys in (KEYS[:2], KEYS[1:]):
        tdfunc.testing.assert_close(fast(keys)[1], experiment(keys[1]))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_torch_compile_keeps_to_the_key():
    def noisy(x):
        return functional.dropout(x) + torch.rand_like(x)

    def keyed(fn, key):
        with random.use(key):
            return fn(torch.ones(4))

    torch.compiler.reset()
    inner, outer = torch.compile(noisy, backend="aot_eager"), torch.compile(keyed, backend="aot_eager")
    inner(torch.ones(4))
    weights = lambda key: init(lambda: nn.Linear(2, 2), key)["weight"]  # noqa: E731
    assert_close(torch.compile(weights, backend="aot_eager")(KEYS), weights(KEYS))
    for key in KEYS:
        assert_close((keyed(inner, key), outer(noisy, key)), (keyed(noisy, key),) * 2)
