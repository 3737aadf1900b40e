"""Functions that read values, which torch's own transforms refuse, beside a loop over torch's autograd."""

import pytest
import torch
from torch.distributions import Bernoulli, Categorical, kl_divergence
from torch.nn.functional import gaussian_nll_loss, one_hot

import tdfunc
from tdfunc import grad, jit, vmap


def written(x, i):
    y = x.clone()
    y[i, 1:] = x[0, :-1] * 2
    y[..., i] += 1
    return y


def masked(x, i):
    y = x.clone()
    y[x > 0.5] = 2
    y[x[0] < 0] = x[1, 1]
    return y


PROGRAMS = {
    "a row": lambda x, i: x[i],
    "two positions": lambda x, i: x[i, -i],
    "among others": lambda x, i: x[None, 1:, ..., i],
    "beside a list": lambda x, i: x[[2, 0], i],
    "computed": lambda x, i: x[x[0].argmax()],
    "of a constant": lambda x, i: torch.arange(3.0)[i] * x,
    "of a tree": lambda x, i: tdfunc.freeze({"x": x}, [3])[i]["x"],
    "a row of a tree replaced": lambda x, i: tdfunc.freeze({"x": x}, [3]).at[i].set({"x": x[0] * 2})["x"],
    "written": written,
    "masked": masked,
    "categorical KL": lambda x, i: kl_divergence(Categorical(logits=x), Categorical(logits=x.T)),
    "Bernoulli KL": lambda x, i: kl_divergence(Bernoulli(logits=x), Bernoulli(logits=x.T)),
    "Gaussian loss": lambda x, i: gaussian_nll_loss(x, x.T, x.exp(), eps=0.5, full=True, reduction="none"),
    "one_hot": lambda x, i: x * one_hot(i, 3),
    "one_hot of many": lambda x, i: x * one_hot(x.argmax(1), num_classes=3),
}
TRANSFORMS = {
    "vmap": lambda fn: vmap(grad(fn)),
    "vmap, with another inside": lambda fn: vmap(grad(lambda x, i: vmap(fn, (0, None))(x[None], i)[0])),
    "jit": lambda fn: lambda xs, rows: torch.stack(list(map(jit(grad(fn), compile=False), xs, rows))),
    "jit and vmap": lambda fn: jit(vmap(grad(fn)), compile=False),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_gradients_are_those_of_a_loop(program, transform):
    def loss(x, i):
        return program(x, i).sin().sum()

    xs, rows = torch.randn(4, 3, 3), torch.tensor([2, 0, 1, 2])
    leaf = xs.clone().requires_grad_()
    sum(map(loss, leaf, rows)).backward()
    torch.testing.assert_close(transform(loss)(xs, rows), leaf.grad)


def test_a_class_out_of_range_is_refused_in_a_compiled_gradient():
    with pytest.raises((RuntimeError, ValueError)):
        jit(grad(lambda x, i: (x * one_hot(i, 2)).sum()), compile=False)(torch.ones(2), torch.tensor(2))


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_negative_variance_is_refused(transform):
    run, xs = transform(lambda x, i: gaussian_nll_loss(x, x * 2, x)), torch.ones(2, 3)
    run(xs, torch.arange(2))
    xs[1, 2] = -1
    with pytest.raises(ValueError):
        run(xs, torch.arange(2))


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_covariance_matrix_is_checked_without_being_read(transform):
    def log_prob(matrix, _):
        return torch.distributions.MultivariateNormal(torch.zeros(2), matrix).log_prob(torch.ones(2))

    run, matrices = transform(log_prob), torch.tensor([[[2.0, 1.0], [1.0, 3.0]], [[1.0, 0.0], [0.0, 4.0]]])
    want = torch.stack([torch.func.grad(log_prob)(matrix, None) for matrix in matrices])
    torch.testing.assert_close(run(matrices, torch.arange(2)), want)
    matrices[1, 0, 1] = 0.5
    with pytest.raises(ValueError):
        run(matrices, torch.arange(2))


@pytest.mark.parametrize("kind", ["GPT2", "Bert"])
def test_a_model_of_transformers_takes_a_mapped_padding_mask(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "vocab_size": 11}
    model = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**sizes)).eval()
    ids, masks = torch.randint(1, 11, (2, 1, 4)), torch.tensor([[[1, 1, 1, 1]], [[1, 0, 1, 0]]])

    def loss(params, ids, mask):
        return tdfunc.nn.call(model, params, ids, attention_mask=mask)[0].sin().sum()

    for got, row, mask in zip(
        vmap(grad(loss), (None, 0, 0))(tdfunc.nn.parameters(model), ids, masks), ids, masks, strict=True
    ):
        own = dict(model.named_parameters())
        want = torch.autograd.grad(
            model(row, attention_mask=mask)[0].sin().sum(), [*own.values()], materialize_grads=True
        )
        torch.testing.assert_close(
            got.flatten_keys().to_dict(), dict(zip(own, want, strict=True)), rtol=1e-3, atol=1e-4
        )
