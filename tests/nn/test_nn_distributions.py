"""The distributions, and the modules that draw from them, against torch's own and against quadrature."""

import math

import pytest
import torch
from torch.distributions import Categorical, Normal
from torch.testing import assert_close

import tdfunc
from tdfunc import TensorDict, nn
from tdfunc.nn import ProbabilisticTensorDictModule as Sampler
from tdfunc.nn import ProbabilisticTensorDictSequential, TensorDictModule, set_interaction_type

BOUNDS = [(-1, 2), (0.4, 0.6), (-math.inf, 0), (1, math.inf), (-math.inf, math.inf), (12, 13), (-61, -60)]


@pytest.mark.parametrize(("a", "b"), BOUNDS)
def test_truncated_normal_against_quadrature(a, b):
    loc, scale = torch.tensor([0.5, 2.0], dtype=torch.float64)
    dist = nn.TruncatedNormal(loc, scale, a, b)
    x = torch.linspace(max(a, -20) if a == -math.inf else a, 20 if b == math.inf else b, 40001, dtype=torch.float64)
    density = Normal(loc, scale).log_prob(x).softmax(0)
    density = density / torch.trapezoid(density, x)
    mean, cdf = torch.trapezoid(x * density, x), torch.cumulative_trapezoid(density, x)
    want = [mean, torch.trapezoid((x - mean) ** 2 * density, x), -torch.trapezoid(density * density.log(), x)]
    assert_close([dist.mean, dist.variance, dist.entropy()], want, atol=1e-5, rtol=1e-4)
    assert_close([dist.log_prob(x), dist.cdf(x[1:])], [density.log(), cdf], atol=1e-5, rtol=1e-4)
    shares = torch.linspace(0.01, 0.99, 9, dtype=torch.float64)
    assert_close(dist.cdf(dist.icdf(shares)), shares, atol=1e-6, rtol=0)
    assert dist.log_prob(x[-1] + 1).isinf() == (b != math.inf)


@pytest.mark.parametrize(("a", "b"), BOUNDS)
def test_truncated_normal_samples_in_single_precision(a, b):
    loc, scale = torch.tensor(0.5, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    samples = nn.TruncatedNormal(loc, scale, a, b).rsample((4000,))
    exact = nn.TruncatedNormal(loc.double(), scale.double(), a, b)
    assert a <= samples.min() and samples.max() <= b
    assert abs(samples.mean() - exact.mean) < 0.1 * exact.stddev
    got, want = [torch.autograd.grad(mean, [loc, scale]) for mean in (samples.mean(), exact.mean)]
    assert_close(got, want, atol=0.05, rtol=0)


def test_truncated_normal_refuses_an_empty_interval():
    with pytest.raises(ValueError, match="lower bound"):
        nn.TruncatedNormal(0.0, 1.0, 1.0, 1.0)


def test_one_hot_categorical():
    logits = torch.randn(5, 3, requires_grad=True)
    dist, torchs = nn.OneHotCategorical(logits), torch.distributions.OneHotCategorical(logits=logits)
    value, relaxed = dist.sample((2,)), dist.rsample()
    assert_close([dist.log_prob(value), dist.mode], [torchs.log_prob(value), torchs.mode.long()])
    assert value.dtype == torch.int64 and relaxed.sort().values.tolist() == [[0, 0, 1]] * 5
    assert torch.autograd.grad(relaxed[:, 0].sum(), logits)[0].any()


def test_delta_is_the_default_distribution():
    x = torch.randn(2, 3, requires_grad=True)
    with set_interaction_type("random"):
        out = Sampler("param", "a", return_log_prob=True)(TensorDict(param=x))
    assert torch.equal(out["a"], x) and out["a"].requires_grad and out["a_log_prob"].tolist() == [math.inf] * 2
    assert nn.Delta(x, batch_shape=[2, 3]).log_prob(x + 1).tolist() == [[-math.inf] * 3] * 2


def test_a_state_independent_scale():
    layer = nn.AddStateIndependentNormalScale(2, init_value=1.0)
    assert_close(layer(torch.zeros(3, 2))[1], torch.full((3, 2), math.e))
    assert list(dict(layer.named_parameters())) == ["state_independent_scale"]
    with pytest.raises(ValueError, match="scale_shape"):
        layer(torch.zeros(2, 3))


PARTS = {"distribution_map": {"move": Normal, ("n", "pick"): Categorical}, "name_map": {"move": ("act", "move")}}


@pytest.fixture
def params():
    move = {"loc": torch.randn(4, 2, requires_grad=True), "scale": torch.ones(4, 2)}
    return TensorDict(move=move, n={"pick": {"logits": torch.randn(4, 3)}}, batch_size=4)


def test_a_composite_is_its_parts(params):
    dist, move, pick = (
        nn.CompositeDistribution(params, **PARTS),
        Normal(**params["move"]),
        Categorical(**params["n", "pick"]),
    )
    value = dist.rsample((5,))
    scores = move.log_prob(value["act", "move"]), pick.log_prob(value["n", "pick"])
    want = {"act": {"move_log_prob": scores[0]}, "n": {"pick_log_prob": scores[1]}}
    assert value.shape == (5, 4) and value["act", "move"].requires_grad and not dist.sample().requires_grad
    assert_close(dist.log_prob(value).to_dict(), want)
    assert_close(dist.log_prob_composite(value, include_sum=True)["sample_log_prob"], scores[0].sum(-1) + scores[1])
    assert_close(dist.entropy(include_sum=True)["entropy"], move.entropy().sum(-1) + pick.entropy())
    assert_close(dist.deterministic_sample.to_dict(), {"act": {"move": move.mean}, "n": {"pick": pick.mode}})
    alone = nn.CompositeDistribution.from_distributions(params, {"move": dist["act", "move"]})
    assert_close(alone.icdf(alone.cdf(alone.mean + 1))["move_icdf"], move.mean + 1)


def test_a_module_with_a_composite(params):
    options = {"distribution_class": nn.CompositeDistribution, "distribution_kwargs": PARTS, "return_log_prob": True}
    module = Sampler("params", log_prob_keys=["a", "b"], default_interaction_type="random", **options)
    out = module(tdfunc.freeze({"params": params}, [4]))
    assert module.out_keys == [("act", "move"), ("n", "pick"), "a", "b"]
    assert_close(out["b"], Categorical(**params["n", "pick"]).log_prob(out["n", "pick"]))
    assert_close(module.log_prob(out).to_dict(), out.select("a", "b").to_dict())
    with pytest.raises(ValueError, match="name_map"):
        Sampler("params", ["x", "y"], **options)(out)


def normal(source, target, **options):
    return Sampler({"loc": source}, target, distribution_class=Normal, distribution_kwargs={"scale": 1.0}, **options)


@set_interaction_type("random")
def test_generators_leave_the_global_one_alone():
    want, before = torch.randn(2, 3, generator=torch.Generator().manual_seed(5)), torch.get_rng_state()
    for generator in (5, torch.Generator().manual_seed(5)):
        module = normal("x", "a", generator=generator)
        assert_close(torch.stack([module(torch.zeros(3)), module(torch.zeros(3))]), want)
    for seed in (5, tdfunc.NonTensorData(5)):
        module, tree = normal("x", "a", generator="seed"), TensorDict(x=torch.zeros(3), seed=seed)
        assert torch.equal(module(tree)["a"], want[0]) and not torch.equal(module(tree)["a"], want[0])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("kind", ["random", "mean"])
@pytest.mark.parametrize("make", [TensorDict, tdfunc.freeze])
def test_several_samples(kind, make):
    out = normal("x", "a", num_samples=5, return_log_prob=True, default_interaction_type=kind)(
        make({"x": [0.0, 9.0]}, [2])
    )
    assert out.shape == (5, 2) and len(out["a"].unique()) == (10 if kind == "random" else 2)
    assert_close(out["a_log_prob"], Normal(out["x"], 1.0).log_prob(out["a"]))


@set_interaction_type("random")
def test_a_chain_of_distributions_scores_the_values_that_it_is_given():
    steps = [
        normal("x", "a", return_log_prob=True),
        TensorDictModule(torch.neg, "a", "h"),
        normal("h", "b", return_log_prob=True),
    ]
    chain = ProbabilisticTensorDictSequential(steps, return_composite=True)
    out = chain(tdfunc.freeze({"x": torch.zeros(3)}, [3]))
    assert_close(chain.log_prob(out.select("x", "a", "b")).to_dict(), out.select(*chain.log_prob_keys).to_dict())
    assert list(chain.get_dist(out)) == ["a", "b"] and list(chain[:2].get_dist(out)) == ["a"]
    assert isinstance(ProbabilisticTensorDictSequential(steps).get_dist(out), Normal)
    with pytest.raises(TypeError, match="last step"):
        ProbabilisticTensorDictSequential(steps[:2], return_composite=False)


def test_jit_follows_the_interaction_type():
    module = Sampler("rate", "a", distribution_class=lambda rate: torch.distributions.Exponential(rate, False))
    run = tdfunc.jit(lambda rate: [module(rate), nn.TruncatedNormal(rate, 1.0, 0.0, 4.0, False).mean], compile=False)
    for kind, want in [("mean", 0.5), ("mode", 0.0)]:
        with set_interaction_type(kind):
            assert_close(run(torch.tensor(2.0)), [torch.tensor(want), torch.tensor(2.0)])
