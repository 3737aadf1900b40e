"""torch's own sampling inside `random.use`: its distributions, its purity, and what it refuses."""

import concurrent.futures
import functools
import gc
import math
import subprocess
import sys
import weakref

import pytest
import torch
from torch import distributions as dist
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tdfunc
from tdfunc import random, vmap
from tdfunc.nn import Ensemble, call, init, parameters

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

KEY, N = random.key(11), 4000
KEYS = random.split(KEY, 3)
ONES, RAMP, PROBS = torch.ones(N), torch.linspace(-2, 2, N), torch.tensor([0.1, 0.0, 0.6, 0.3])
CUBE = torch.linspace(-1, 1, 200 * 2 * 3 * 4).view(200, 2, 3, 4).sin()


def keyed(fn):
    def run(key, *args):
        with random.use(key):
            return fn(*args)

    return run


def _filled_by_a_statement():
    noise = torch.empty(N)
    noise.uniform_(-1, 3)
    return noise


def _attend(**options):
    return lambda: functional.scaled_dot_product_attention(CUBE, CUBE[:, :1], CUBE[:, :1] + 1, dropout_p=0.3, **options)


DRAWS = {
    "rand": lambda: torch.rand(N),
    "rand, half": lambda: torch.rand(size=(N,), dtype=torch.bfloat16),
    "randn": lambda: torch.randn(40, 100, dtype=torch.float64),
    "randn, complex": lambda: torch.randn(N, dtype=torch.complex64).abs(),
    "rand_like": lambda: torch.rand_like(ONES, dtype=torch.float16),
    "randn_like": lambda: torch.randn_like(ONES),
    "randint": lambda: torch.randint(7, (N,)),
    "randint, keywords": lambda: torch.randint(low=-2, high=3, size=(N,), dtype=torch.int8),
    "randint, low": lambda: torch.randint(5, high=9, size=(N,)),
    "randint_like": lambda: torch.randint_like(ONES, 2, 5),
    "randperm": lambda: torch.randperm(N, dtype=torch.int32) - torch.arange(N, dtype=torch.int32),
    "normal": lambda: torch.normal(RAMP, 0.5),
    "normal, std": lambda: torch.normal(1.0, RAMP.abs()),
    "normal, size": lambda: torch.normal(2, 3, size=(N,)),
    "bernoulli": lambda: torch.bernoulli(RAMP.sigmoid() / 2),
    "bernoulli, p": lambda: ONES.bernoulli(0.8),
    "multinomial": lambda: torch.multinomial(PROBS, N, True),
    "multinomial, distinct": lambda: PROBS.expand(N, 4).multinomial(2),
    "statement": _filled_by_a_statement,
    "temporary": lambda: torch.zeros_like(ONES).normal_(std=2.0),
    "bernoulli_": lambda: ONES.new_empty(N, dtype=torch.bool).bernoulli_(RAMP.sigmoid()),
    "random_": lambda: torch.empty(N, dtype=torch.int64).random_(),
    "random_, byte": lambda: torch.empty(N, dtype=torch.uint8).random_(),
    "random_, bounds": lambda: torch.empty(N).random_(3, to=8),
    "log_normal_": lambda: torch.empty(N).log_normal_(),
    "geometric_": lambda: torch.empty(N).geometric_(0.2),
    "out": lambda: torch.randn(N, out=torch.empty(N, dtype=torch.float64)),
    "init.kaiming_uniform_": lambda: nn.init.kaiming_uniform_(torch.empty(40, 100), a=2, mode="fan_out"),
    "init.xavier_normal_": lambda: nn.init.xavier_normal_(torch.empty(40, 100)),
    "init.normal_": lambda: nn.init.normal_(torch.empty(N), 1, 2),
    "dropout": lambda: functional.dropout(RAMP, 0.3),
    "dropout, in place": lambda: functional.dropout(torch.rand(N), 0.3, inplace=True),
    "dropout of a shared temporary": lambda: nn.Dropout(inplace=True)((RAMP * 2).relu_()),
    "dropout1d": lambda: functional.dropout1d(ONES.view(-1, 2), 0.2).sum(-1),
    "dropout2d": lambda: functional.dropout2d(ONES.view(-1, 2, 2, 1), 0.2).sum((-1, -2)),
    "alpha dropout": lambda: functional.alpha_dropout(RAMP, 0.2, True).round(decimals=2),
    "feature alpha dropout": lambda: nn.FeatureAlphaDropout(0.2)(ONES.view(-1, 2, 2)).sum(-1).round(decimals=3),
    "native dropout": lambda: torch.native_dropout(RAMP, 0.4, True)[0],
    "rrelu": lambda: nn.RReLU()(RAMP),
    "gumbel_softmax": lambda: functional.gumbel_softmax(PROBS.expand(N, 4), 0.5)[:, 2],
    "hard gumbel_softmax": lambda: functional.gumbel_softmax(PROBS.expand(N, 4), hard=True).argmax(-1),
    "fractional pooling": lambda: functional.fractional_max_pool2d((ONES.cumsum(0) % 25).view(160, 1, 5, 5), 2, 3),
    "attention": lambda: _attend(is_causal=True, enable_gqa=True)().round(decimals=2),
    "masked attention": lambda: _attend(attn_mask=torch.ones(3, 3).tril(-1).bool(), scale=2.0)().round(decimals=2),
    "Normal": lambda: dist.Normal(RAMP, 2.0).sample(),
    "Normal, rsample": lambda: dist.Normal(RAMP, 2.0).rsample(),
    "MultivariateNormal": lambda: dist.MultivariateNormal(torch.ones(2), torch.eye(2) + 1).sample([N]).prod(-1),
    "Uniform": lambda: dist.Uniform(-1, 2).sample([N]),
    "Bernoulli": lambda: dist.Bernoulli(logits=RAMP).sample(),
    "Categorical": lambda: dist.Categorical(PROBS.expand(N, 4)).sample(),
    "OneHotCategorical": lambda: dist.OneHotCategorical(PROBS).sample([N])[:, 2],
    "Exponential": lambda: dist.Exponential(3.0).sample([N]),
    "Laplace": lambda: dist.Laplace(1.0, 2.0).sample([N]),
    "Cauchy": lambda: dist.Cauchy(1.0, 2.0).sample([N]),
    "Gumbel": lambda: dist.Gumbel(1.0, 2.0).sample([N]),
    "Geometric": lambda: dist.Geometric(0.3).sample([N]),
    "Gamma": lambda: dist.Gamma(RAMP.exp(), 2.0).sample(),
    "StudentT": lambda: dist.StudentT(3.0).sample([N]),
    "Poisson": lambda: dist.Poisson((2 * RAMP).exp()).sample(),
    "Binomial": lambda: dist.Binomial(20, RAMP.sigmoid()).sample(),
    "Beta": lambda: dist.Beta(0.5, 2.0).sample([N]),
    "Dirichlet": lambda: dist.Dirichlet(PROBS + 0.5).sample([N])[:, 2],
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_torchs_distribution_and_leaves_its_generator_alone(name):
    want, state = DRAWS[name](), torch.get_rng_state()
    got = keyed(DRAWS[name])(KEY)
    assert torch.equal(torch.get_rng_state(), state) and (got.shape, got.dtype) == (want.shape, want.dtype)
    torch.manual_seed(1)
    assert torch.equal(keyed(DRAWS[name])(KEY), got) and not torch.equal(keyed(DRAWS[name])(KEYS[0]), got)
    ours, theirs = [x.double().flatten().sort().values for x in (got, want)]
    shares = [torch.searchsorted(x, torch.cat([ours, theirs]), right=True) / len(x) for x in (ours, theirs)]
    assert (shares[0] - shares[1]).abs().max() < 1.95 * math.sqrt(2 / len(ours))  # Kolmogorov and Smirnov's 0.1% level


@pytest.mark.parametrize("name", DRAWS)
def test_a_member_draws_the_same_under_vmap(name):
    draw = keyed(DRAWS[name])
    assert_close(vmap(draw)(KEYS), torch.stack([draw(key) for key in KEYS]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_each_dtype_has_its_moments_and_tails(dtype):
    with random.use(KEY):
        uniform, normal = torch.rand(50_000, dtype=dtype), torch.randn(50_000, dtype=dtype).double()
    assert uniform.dtype == dtype and uniform.max() < 1 and abs(uniform.double().mean() - 0.5) < 0.006
    assert abs(normal.mean()) < 0.015 and abs(normal.var() - 1) < 0.02 and normal.max() > 3.5


def test_each_draw_splits_the_key_and_the_innermost_block_counts():
    with random.use(KEY):
        first = torch.rand(3)
        functional.dropout(ONES, 0.5, training=False)
        inner = keyed(torch.rand)(KEYS[2], 3)
        second = torch.randn(3)
    rest, one = random.split(KEY)
    assert torch.equal(first, random.uniform(one, 3)) and torch.equal(second, random.normal(random.split(rest)[1], 3))
    assert torch.equal(inner, keyed(torch.rand)(KEYS[2], 3))


def test_other_threads_and_later_code_use_the_generator():
    want = torch.rand(2), torch.rand(2)
    torch.manual_seed(0)
    with pytest.raises(ZeroDivisionError), random.use(KEY), concurrent.futures.ThreadPoolExecutor() as pool:
        beside = pool.submit(torch.rand, 2).result()
        raise ZeroDivisionError
    assert_close((beside, torch.rand(2)), want)


def test_gradients_of_reparameterized_samples():
    def mean_of(make):
        return keyed(lambda value: make(value).rsample([N]).mean())

    for make, slope in [(lambda x: dist.Normal(3 * x, x), 3.0), (lambda x: dist.Gamma(x, 2.0), 0.5)]:
        slopes = vmap(tdfunc.grad(mean_of(make), 1), (0, None))(KEYS, torch.tensor(1.5))
        assert_close(slopes, torch.full([3], slope), rtol=0.05, atol=0)


def test_a_beta_policy_has_torchs_gradient_under_transforms():
    loss, shapes = keyed(lambda shapes: dist.Beta(*shapes).rsample([3]).square().sum()), torch.tensor([0.7, 2.0])
    got = vmap(tdfunc.grad(loss, 1), (0, None))(KEYS, shapes)
    assert_close(got[1], torch.autograd.grad(loss(KEYS[1], shapes.requires_grad_()), shapes)[0])


class Recurrent(nn.Module):
    def __init__(self, kind, packed=False, **options):
        super().__init__()
        self.layer, self.packed = kind(4, 3, num_layers=3, dropout=0.5, **options), packed

    def forward(self, x):
        if self.packed:
            return self.layer(nn.utils.rnn.PackedSequence(x.flatten(0, 1), torch.tensor([6, 5, 4])))[0].data
        return self.layer(x)[0]


class Checkpointed(nn.Sequential):
    def __init__(self, reentrant):
        super().__init__(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4), nn.Dropout())
        self.reentrant = reentrant

    def forward(self, x):
        hidden = checkpoint(lambda x: self[2](self[1](x)).tanh(), self[1](self[0](x)), use_reentrant=self.reentrant)
        return self[3](hidden)


MODELS = {
    "mlp": lambda: nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 8), nn.RReLU()),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 6, 0.3, batch_first=True),
    "gru": lambda: Recurrent(nn.GRU, batch_first=True, bidirectional=True),
    "lstm": lambda: Recurrent(nn.LSTM, proj_size=2),
    "packed": lambda: Recurrent(nn.RNN, packed=True),
    "checkpoint": lambda: Checkpointed(False),
    "reentrant checkpoint": lambda: Checkpointed(True),
}


@pytest.mark.parametrize("name", MODELS)
def test_mapped_gradients_are_those_of_the_module_alone(name):
    model, x = MODELS[name]().double(), torch.randn(3, 5, 4).double()
    loss = keyed(lambda params: call(model, params, x).sin().sum())
    values, grads = vmap(tdfunc.value_and_grad(loss, 1), (0, None))(KEYS, parameters(model))
    state, alone = torch.get_rng_state(), keyed(model)(KEYS[1], x).sin().sum()
    alone.backward()
    assert_close(values[1], alone)
    assert_close(grads[1].flatten_keys().to_dict(), {key: weight.grad for key, weight in model.named_parameters()})
    assert values[0] != values[1] and torch.equal(torch.get_rng_state(), state)
    assert_close(keyed(model.eval())(KEY, x), model(x))


def test_an_ensemble_gives_each_member_a_key():
    members, x = [MODELS["mlp"]() for _ in range(3)], torch.randn(5, 4)
    keys = random.split(random.split(KEY)[1], 3)
    want = torch.stack([keyed(member)(key, x) for member, key in zip(members, keys, strict=True)])
    for options in ({}, {"chunk_size": 2}, {"vectorize": False}):
        assert_close(keyed(Ensemble(members, **options))(KEY, x), want)


def test_a_probabilistic_module():
    policy = tdfunc.nn.ProbabilisticTensorDictModule(
        ["loc", "scale"], ["action"], distribution_class=dist.Normal, default_interaction_type="random"
    )
    act, rows = keyed(lambda row: policy(row)["action"]), tdfunc.freeze({"loc": RAMP[:3], "scale": ONES[:3]}, [3])
    assert_close(vmap(act)(KEYS, rows), RAMP[:3] + random.normal(random.split(KEYS)[:, 1]))


class NoisyGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: torch.randn_like(grad))


def _fills_a_shared_tensor():
    noise = torch.zeros(3)
    noise.normal_()
    return noise


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: keyed(torch.ops.aten.rand.default)(KEY, [3]), "aten.rand.default draws"),
        (lambda: vmap(keyed(lambda: torch.ops.aten.rand.default([3])))(KEYS), "draws random numbers"),
        (lambda: keyed(lambda: NoisyGradient.apply(torch.ones((), requires_grad=True)).backward())(KEY), "randn_like"),
        (lambda: keyed(lambda: torch.rand(3, generator=torch.default_generator))(KEY), "rand was given a generator"),
        (lambda: keyed(lambda: nn.init.normal_(ONES.clone(), generator=torch.Generator()))(KEY), "normal_ was given"),
        (lambda: keyed(vmap(torch.rand_like))(KEY, ONES), "opened outside"),
        (lambda: keyed(vmap(torch.rand_like, randomness="different"))(KEY, ONES), "opened outside"),
        (lambda: vmap(keyed(_fills_a_shared_tensor))(KEYS), "all members share"),
        (lambda: vmap(keyed(lambda: (x := torch.zeros(3))[1:].normal_() + x[1:]))(KEYS), "all members share"),
        (lambda: vmap(keyed(lambda: ONES.detach().mul_(1).normal_()))(KEYS), "all members share"),
        (lambda: keyed(torch.rand)(KEYS, 3), "one key here"),
        (lambda: keyed(torch.rand)(0, 3), "a key is"),
        (lambda: keyed(torch.multinomial)(KEY, -PROBS, 1), "not negative"),
        (lambda: keyed(torch.normal)(KEY, ONES, RAMP), "std >= 0"),
        (lambda: keyed(lambda: torch.randint(300, (2,), dtype=torch.uint8))(KEY), "do not fit"),
    ],
)
def test_what_cannot_follow_the_key_raises(run, message):
    state = torch.get_rng_state()
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        run()
    assert torch.equal(torch.get_rng_state(), state)


def make_unusual():
    net = nn.Sequential(nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 5), nn.GRU(5, 2), nn.Conv1d(2, 2, 1))
    net[1].weight = net[0].weight
    nn.init.orthogonal_(net[2].weight_hh_l0, 2.0)
    nn.init.trunc_normal_(net[3].weight, a=-0.1, b=0.1)
    net[3].bias.data.normal_()
    net[1].bias.requires_grad_(False)
    return net


def test_init_gives_each_key_the_module_made_with_it():
    state, keys = torch.get_rng_state(), random.split(KEY, (2, 2))
    population, want = init(make_unusual, keys), parameters(keyed(make_unusual)(keys[1, 0]))
    assert population.batch_size == (2, 2) and not population.requires_grad
    assert torch.equal(torch.get_rng_state(), state) and (population[0, 0]["3", "bias"] != want["3", "bias"]).all()
    mapped = vmap(vmap(lambda key: init(make_unusual, key), chunk_size=1), 1, 1)(keys)
    inside_grad = tdfunc.grad(lambda x: (x, init(make_unusual, keys[1, 0])), has_aux=True)(torch.ones(()))[1]
    for got in (population[1, 0], mapped[1, 0], inside_grad, keyed(init)(KEYS[0], make_unusual, keys[1, 0])):
        tdfunc.testing.assert_close(got, want, rtol=0, atol=0)
    assert "1" not in init(make_unusual, KEY, trainable=True) and init(make_unusual, KEYS[:0]).batch_size == (0,)


def test_an_initializer_that_a_library_has_wrapped(monkeypatch):
    want, original = init(lambda: nn.Embedding(3, 2), KEY), nn.init.normal_

    def normal_(*args, **kwargs):
        return original(*args, **kwargs)

    monkeypatch.setattr(nn.init, "normal_", normal_)
    tdfunc.testing.assert_close(init(lambda: nn.Embedding(3, 2), KEY), want)


def test_init_refuses_what_makes_no_population():
    with pytest.raises(TypeError, match="function that makes a module"):
        init(nn.Linear(2, 2), KEY)
    with pytest.raises(TypeError, match="torch.nn.Module"):
        init(lambda: 3, KEY)
    with pytest.raises(tdfunc.MismatchError, match="differ at 'weight'"):
        init(lambda: nn.Linear(int(torch.randint(1, 99, ())), 2), KEYS)

    def scaled(key, scale):
        return init(lambda: nn.ParameterList([torch.randn(2) * scale]), key)

    with pytest.raises(RuntimeError, match="cannot use a mapped or traced tensor"):
        vmap(scaled)(KEYS, torch.ones(3, 1))


def test_a_new_tensor_that_requires_a_gradient():
    def slope(x):
        noise = torch.randn(2, requires_grad=True)
        return torch.autograd.grad((noise * noise * x).sum(), noise, create_graph=True)[0].sum()

    assert_close(keyed(tdfunc.grad(slope))(KEY, torch.ones(2)), 2 * keyed(torch.randn)(KEY, 2))


def test_eager_draws_load_no_compiler():
    program = """if True:
        import sys, torch, tdfunc
        key = tdfunc.random.key(0)
        with tdfunc.random.use(key):
            torch.nn.functional.dropout(tdfunc.random.normal(key, 999))
        tdfunc.nn.init(lambda: torch.nn.Linear(2, 2), key)
        assert "torch._dynamo" not in sys.modules and "torch._inductor" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_sampler_takes_a_tree():
    tree = tdfunc.freeze({"a": torch.zeros(3), "b": torch.zeros(2)})
    expected = keyed(lambda: tdfunc.freeze({"a": torch.randn(3), "b": torch.randn(2)}))
    tdfunc.testing.assert_close(vmap(keyed(lambda: torch.randn_like(tree)))(KEYS), vmap(expected)(KEYS))


def test_integers_from_a_wide_range_are_even():
    drawn = keyed(lambda: torch.randint(-(2**29), 2**30, (N,)))(KEY)
    assert_close(torch.bincount(drawn // 2**29 + 1) / N, torch.full((3,), 1 / 3), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.randperm(500, dtype=torch.int8),
        lambda: torch.randperm(5000, dtype=torch.float16),
        lambda: torch.randint(2**20, (3,), dtype=torch.float16),
    ],
)
def test_integers_that_do_not_fit_their_dtype_are_refused(draw):
    with pytest.raises(ValueError, match="do not fit"):
        keyed(draw)(KEY)


def test_a_dirichlet_with_tiny_concentrations_lands_in_the_corners():
    drawn = keyed(lambda: dist.Dirichlet(torch.tensor([1e-5, 3e-5])).sample((N,)))(KEY)
    assert (drawn.amax(-1) > 0.99).float().mean() > 0.99
    assert_close(drawn.mean(0), torch.tensor([0.25, 0.75]), atol=0.03, rtol=0)


def test_init_may_reset_one_module_again_and_again():
    layer = nn.Linear(2, 2)
    population = init(lambda: layer.apply(nn.Linear.reset_parameters), KEYS)
    tdfunc.testing.assert_close(population, init(lambda: nn.Linear(2, 2), KEYS))


@pytest.mark.filterwarnings("error")
def test_init_raises_if_the_weights_ignore_the_key():
    layer = nn.Linear(2, 2)
    for run in (init, tdfunc.jit(init, compile=False)):
        with pytest.raises(ValueError, match="drew nothing"):
            run(lambda: layer, KEYS)
    assert init(lambda: nn.LayerNorm(2), KEYS)["weight"].eq(1).all()


def test_a_jitted_init_lets_go_of_make_module():
    def make():
        return nn.Linear(2, 2)

    jitted, alive = tdfunc.jit(functools.partial(init, make), compile=False), weakref.ref(make)
    for key in KEYS:
        gc.collect()
        tdfunc.testing.assert_close(jitted(key), init(make, key))
    del jitted, make
    gc.collect(), gc.collect()
    assert alive() is None


def test_nested_tensors_are_refused_with_a_remedy():
    rows = torch.nested.nested_tensor([torch.ones(2, 2), torch.ones(3, 2)], layout=torch.jagged)
    for draw in (keyed(functional.dropout), random.normal_like):
        with pytest.raises((TypeError, ValueError), match=r"values\(\)"):
            draw(KEY, rows)


def test_a_module_that_is_moved_to_where_it_is_stays_compiled():
    def population(keys):
        return tdfunc.nn.init(lambda: torch.nn.Linear(3, 2).to("cpu").float(), keys)

    keys = random.split(random.key(0), 2)
    assert not tdfunc.debug.explain(population, keys).fallbacks
    tdfunc.testing.assert_close(tdfunc.jit(population, compile=False)(keys), population(keys))
