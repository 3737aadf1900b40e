"""`torch.distributions` as arguments and results of transforms. The oracle is one that is made from a whole batch."""

import pytest
import torch
from jit_checks import counted, replayed
from torch import distributions as D
from torch.testing import assert_close

import tdfunc

pytestmark = pytest.mark.filterwarnings("error:tdfunc.jit")
EYE = torch.eye(3) + 0.1


class Own(D.Distribution):
    arg_constraints = {"rate": D.constraints.positive}

    def __init__(self, x):
        super().__init__(x.shape[:-1], validate_args=False)
        self.rate, self.centre = torch.tensor(2.0), x

    def sample(self):
        return self.centre.sum(-1) + 1

    def log_prob(self, value):
        return -self.rate * (value - self.centre.sum(-1)).abs()


#: Each takes positive numbers whose last dim is 3, as the batch dims are, so that a mix-up of dims has no shape error.
MAKERS = {
    "normal": lambda x: D.Normal(x, 2.0),
    "independent": lambda x: D.Independent(D.Normal(x, x), 1),
    "categorical": lambda x: D.Categorical(logits=x),
    "one-hot": lambda x: D.OneHotCategorical(probs=x),
    "geometric": lambda x: D.Geometric(logits=x),
    "beta": lambda x: D.Beta(x, 2.0),
    "student": lambda x: D.StudentT(x + 2, x),
    "gumbel": lambda x: D.Gumbel(x, x),
    "inverse gamma": lambda x: D.InverseGamma(x, x),
    "relaxed": lambda x: D.RelaxedBernoulli(torch.tensor(2.0), logits=x),
    "multivariate": lambda x: D.MultivariateNormal(x, scale_tril=EYE.tril(), validate_args=False),
    "low rank": lambda x: D.LowRankMultivariateNormal(x, EYE, EYE[0]),
    "wishart": lambda x: D.Wishart(x[..., 0] + 4, scale_tril=EYE.tril(), validate_args=False),
    "mixture": lambda x: D.MixtureSameFamily(D.Categorical(EYE[0]), D.Normal(x, 1.0)),
    "squashed": lambda x: D.TransformedDistribution(
        D.Independent(D.Normal(x, 0.1), 1),
        D.ComposeTransform([D.TanhTransform(cache_size=1), D.AffineTransform(EYE[0], x), D.ExpTransform().inv.inv]),
    ),
    "truncated": lambda x: tdfunc.nn.TruncatedNormal(x, 1.0, 0.0, 3.0),
    "delta": tdfunc.nn.Delta,
    "own": Own,
}


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("dim", [0, 1])
def test_the_batch_shape_follows_vmap(name, dim):
    make, x = MAKERS[name], torch.rand(3, 3, 3, dtype=torch.float32) + 0.5
    whole = make(x)
    value, rows = x[..., 0] if name == "mixture" else whole.sample(), tdfunc.unbind(whole, dim)
    want = whole.log_prob(value)
    assert_close(torch.stack([row.log_prob(v) for row, v in zip(rows, value.unbind(dim), strict=True)], dim), want)
    for found in (tdfunc.vmap(lambda d: d, dim, dim)(whole), tdfunc.stack([make(row) for row in x.unbind(dim)], dim)):
        assert (type(found), found.batch_shape, found.event_shape) == (
            type(whole),
            whole.batch_shape,
            whole.event_shape,
        )
        assert_close(found.log_prob(value), want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["independent", "categorical", "multivariate", "squashed", "truncated"])
def test_into_and_out_of_jit_with_one_trace(name):
    make, x = MAKERS[name], torch.rand(3, 3) + 0.5
    log_prob, made = counted(lambda d, value: d.log_prob(value)), replayed(tdfunc.vmap(make))
    jitted = replayed(tdfunc.vmap(log_prob))
    for each in (x, x + 0.1):
        value = make(each).sample()
        assert_close(jitted(made(each), value), make(each).log_prob(value), atol=1e-4, rtol=1e-4)
    assert log_prob.calls == 1


@pytest.mark.parametrize("wrap", [lambda f: f, replayed], ids=["eager", "jit"])
def test_as_carry_and_branch_whatever_was_computed_on_demand(wrap):
    def step(belief, likelihood):
        new = tdfunc.cond(
            belief.probs[0] < 0.9, lambda: D.Categorical(logits=belief.logits + likelihood), lambda: belief
        )
        new.entropy()
        return new, new

    evidence = torch.tensor([[1.0, 0.0]] * 4)
    last, seen = wrap(lambda d: tdfunc.scan(step, d, evidence))(D.Categorical(logits=torch.zeros(2)))
    assert (last.batch_shape, seen.batch_shape) == ((), (4,))
    assert_close(seen.probs[:, 0], torch.tensor([1.0, 2.0, 3.0, 3.0]).sigmoid())


def test_a_mapped_branch_and_a_gradient():
    def f(x):
        chosen = tdfunc.cond(x > 0, lambda: D.Normal(x, 1.0), lambda: D.Normal(-x, 2.0).expand(()))
        return chosen.log_prob(torch.zeros(()))

    assert_close(tdfunc.vmap(tdfunc.grad(f))(torch.tensor([1.0, -1.0])), torch.tensor([-1.0, 0.25]))
    assert tdfunc.grad(lambda d: d.log_prob(torch.ones(())))(D.Normal(0.0, 1.0)).loc == 1


def test_a_composite():
    def make(x):
        params = tdfunc.TensorDict(a={"loc": x, "scale": x.exp()}, b={"logits": x})
        return tdfunc.nn.CompositeDistribution(params, {"a": D.Normal, "b": D.Bernoulli})

    x = torch.randn(4)
    found = replayed(tdfunc.vmap(make))(x)
    assert found.batch_shape == (4,) and torch.equal(found["b"].logits, x) and found.sample().batch_size == (4,)


def test_what_cannot_have_batch_dims_is_refused():
    def make(x):
        return D.RelaxedOneHotCategorical(torch.tensor(2.0), logits=x)

    with pytest.raises(tdfunc.MismatchError, match="temperature"):
        tdfunc.vmap(lambda x: D.RelaxedOneHotCategorical(x[0], logits=x))(torch.ones(3, 3))
    population = tdfunc.vmap(make)(torch.ones(4, 3))
    assert population.batch_shape == (4,) and population.temperature.shape == ()
    with pytest.raises(IndexError):
        tdfunc.vmap(lambda d: d.probs, in_dims=1)(D.Categorical(torch.ones(3, 3)))
    assert replayed(make)(torch.ones(3, 3)).temperature == 2


def test_an_undeclared_tensor_is_not_taken_for_a_batched_one_because_of_its_length():
    class Returns(D.Categorical):
        def __init__(self, logits, atoms):
            self.atoms = atoms
            super().__init__(logits=logits)

    logits, atoms = torch.randn(3, 3), torch.tensor([-1.0, 0.0, 5.0])
    with pytest.raises(tdfunc.MismatchError, match="atoms"):
        tdfunc.vmap(lambda d: (d.probs * d.atoms).sum())(Returns(logits, atoms))
    population = tdfunc.vmap(lambda x: Returns(x, atoms))(torch.randn(2, 3, 3))
    assert population.batch_shape == (2, 3) and torch.equal(population.atoms, atoms)


def test_a_bad_parameter_under_vmap_gives_the_distributions_own_error():
    with pytest.raises(ValueError, match="scale"):
        tdfunc.vmap(lambda x: D.Normal(x, x).mean)(torch.tensor([1.0, -1.0]))
