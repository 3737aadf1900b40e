"""Compiled operations give torch's results. Each test compiles one function that returns many."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from jit_checks import check

import tdfunc
from tdfunc.backends.cpu import program

FLOATS = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    3.5,
    1e-20,
    7.25,
    -88.0,
    100.0,
    1e30,
    math.inf,
    -math.inf,
    math.nan,
    0.3,
    2.0,
]
INTEGERS = [0, 1, -1, 2, -7, 5, 31, 64, 127, -128, 100, 3]
UNARY = """abs acos asin atan ceil cos cosh erf erfc exp expm1 floor log log10 log1p log2 sigmoid sign sin sinh sqrt tan
    tanh trunc neg reciprocal relu rsqrt round isnan isinf isfinite logical_not square nan_to_num""".split()
BINARY = "add sub mul div maximum minimum eq ne lt le gt ge logical_and logical_or logical_xor atan2".split()


@pytest.fixture
def all_native(monkeypatch):
    """Fails a test in which compiled code hands an operation to torch, which would make the comparison empty."""

    def refuse(step, addresses):
        raise AssertionError(f"{step.op} was not compiled")

    monkeypatch.setattr(program, "_run_in_torch", refuse)


def pairs(values, dtype):
    return torch.tensor(list(itertools.product(values, values))).to(dtype).T.contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_floats_and_their_special_values(dtype, all_native):
    def everything(a, b):
        results = {name: getattr(torch, name)(a) for name in UNARY} | {n: getattr(torch, n)(a, b) for n in BINARY}
        results |= {f"power {p}": a**p for p in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)}
        small, other = a.nan_to_num().clamp(-200, 200), b.nan_to_num().clamp(-200, 200)
        return results | {
            "clamps": (a.clamp(-1, 2), a.clamp(min=b), a.clamp(max=0.5)),
            "where": (torch.where(a > b, a, 2.0), a.masked_fill(b > 0, -3)),
            "mixed": (2 - a, 2**small, torch.add(a, b, alpha=3), torch.addcmul(a, small, other, value=0.5)),
            "finite": (small.lerp(other, 0.25), small.lerp(other, 0.75), small % other, small // (other.abs() + 0.1)),
            "casts": (small.long(), small.int(), a.bool(), a.double(), a.float()),
        }

    check(everything, *pairs(FLOATS, dtype), compile=True)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8])
def test_integers_wrap_and_round_as_in_torch(dtype, all_native):
    def everything(a, b):
        divisor = torch.where(b == 0, 3, b)
        return {name: getattr(torch, name)(a, b) for name in BINARY} | {
            "bits": (a & b, a | b, a ^ b, ~a, a << b, a >> b, a << 3, a >> 1),
            "division": (a // divisor, a % divisor, a // 3, a % 5, a / 2),
            "others": (a.abs(), a.sign(), -a, a**2, a * 1.5, a > 1.5, a.sin(), a.clamp(0, 5), a.floor()),
            "reduced": (a.sum(), a.amax(), a.amin(), a.argmax(), a.any(), a.all(), a[:5].prod()),
            "booleans": ((a > 0) + (b > 0), (a > 0) * (b > 0), ~(a > 0), (a > 0).sum(), (a > b).amax()),
        }

    check(everything, *pairs(INTEGERS, dtype), compile=True)


def test_inlined_functions_are_within_three_ulp():
    functions = [torch.exp, torch.tanh, torch.erf, lambda x: x.abs().log(), lambda x: x.clamp(min=-0.96875).log1p()]
    x = torch.logspace(-42, 1.94, 100_000)
    x = torch.cat([x, -x, torch.linspace(-10, 10, 100_000)])
    for f, ours in zip(functions, tdfunc.jit(lambda x: [g(x) for g in functions])(x), strict=True):
        exact = f(x.double())
        ulp = torch.nextafter(exact.float().abs(), torch.tensor(math.inf)) - exact.float().abs()
        assert ((ours.double() - exact).abs() / ulp).max() <= 3


def test_reductions_over_every_choice_of_dims(all_native):
    def everything(x, long):
        results = {"long": (long.sum(), long.mean(0), long.view(-1, 300).sum(0), long.view(300, -1).amax(1))}
        for dims, keep in [((0,), False), ((1,), True), ((2,), False), ((0, 2), True), ((1, 2), False), (None, False)]:
            for name, y in [("plain", x), ("turned", x.permute(2, 0, 1))]:
                results[f"{name} {dims}"] = y.sum(dims, keep), y.var(dims, keepdim=keep), y.amin(dims or (), keep)
        with_nan = x.masked_fill(x > 1.5, math.nan)
        return results | {
            "extremes": (*with_nan.max(1), *x.round().min(0), x.argmin(2, True), with_nan.amax(2), x.norm())
        }

    check(everything, torch.randn(3, 5, 17), torch.rand(300_000), compile=True, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype, threads", [(torch.float32, 2), (torch.float64, 1)])
def test_matrix_products_of_awkward_sizes_and_layouts(dtype, threads, all_native):
    sizes = [(2, 1, 9, 5), (3, 7, 1, 4), (1, 5, 3, 1), (2, 2, 2, 3), (2, 13, 19, 7), (1, 33, 4, 20), (1, 150, 135, 301)]
    factors = [(torch.randn(b, m, k, dtype=dtype), torch.randn(b, k, n, dtype=dtype)) for b, m, n, k in sizes]
    turned = [(a.mT.contiguous(), b.mT.contiguous()) for a, b in factors]

    def everything(factors, turned):
        return [
            (a @ b, c.mT @ b, (a @ d.mT).mT + 1, c[0].mT @ d.mT) for (a, b), (c, d) in zip(factors, turned, strict=True)
        ]

    torch.set_num_threads(threads)
    try:
        check(everything, factors, turned, compile=True, rtol=1e-4, atol=1e-4)
    finally:
        torch.set_num_threads(1)


def test_indexing_and_writes(all_native):
    def everything(x, rows, i):
        def written(write):
            y = x.clone()
            write(y)
            return y

        index = rows.abs().view(2, 2, 1).expand(2, 2, 3) % 3
        return {
            "read": (
                x[rows],
                x[:, rows],
                x[rows, :, rows],
                x[rows[:, None], rows],
                x[i],
                x[..., i],
                x[1:, i, None, rows],
            ),
            "gather": (x.gather(1, index), x.index_select(2, rows.abs()), F.embedding(rows.abs(), x[0])),
            "scatter": (
                x.scatter(1, index[:, :1], 7.0),
                x.scatter_add(0, index, x),
                x.index_add(0, rows.abs(), x, alpha=2),
            ),
            "put": (x.index_put((rows,), x[0], accumulate=True), x.index_put((i,), x[1])),
            "moves": (x.flip(0, 2), x.repeat(2, 1, 1, 2), torch.cat([x, x[:, :0], x[:, 1:].long()], 1), x[0].tril()),
            "views": (
                x.diagonal(0, 1, 2) + 1,
                (x * 2).flatten()[3:50:4],
                x.mT.reshape(-1, 10) + 1,
                x.unfold(2, 3, 2) * 2,
            ),
            "bits": (x.view(torch.int32) >> 3).view(torch.float32),
            "made": (torch.arange(2, 20, 3), torch.arange(0, 1, 0.25), torch.tensor([i, 2]), F.one_hot(rows.abs(), 4)),
            "writes": [
                written(lambda y: y[1].mul_(y[2])),
                written(lambda y: y.mT[:, ::2].zero_()),
                written(lambda y: y.__setitem__((slice(None), i, 2), 5.0)),
                written(lambda y: y.add_(1).t_() if y.ndim == 2 else y.add_(1).transpose_(0, 1)),
            ],
        }

    check(everything, torch.randn(4, 5, 6), torch.tensor([2, -1, 0, 2]), torch.tensor(-2), compile=True)


def test_activations_and_losses_with_their_gradients(all_native):
    labels = torch.tensor([1, 0, 6, -100])
    functions = [F.gelu, F.silu, F.elu, F.leaky_relu, F.softplus, F.hardtanh, F.logsigmoid, F.relu, torch.sigmoid]
    functions += [lambda x: x.softmax(0), lambda x: x.log_softmax(1), lambda x: x.logsumexp(1), lambda x: x[1:, 2]]
    functions += [lambda x: F.layer_norm(x, [7], x[0], x[1]), lambda x: F.cross_entropy(x, labels), torch.std]
    losses = [F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits]
    functions += [lambda x, loss=loss: loss(x, x.detach().flip(0).sigmoid()) for loss in losses]

    def everything(x):
        return [tdfunc.value_and_grad(lambda x, f=f: f(x).sin().sum())(x) for f in functions]

    check(everything, torch.randn(4, 7) * 2, compile=True, rtol=1e-4, atol=1e-5)


def test_what_is_not_compiled_runs_in_torch_between_the_rest():
    def everything(x, empty):
        z = torch.view_as_complex(x.view(4, 3, 2) * 2)
        return {
            "kernels": (
                *(x + 1).mT.sort(),
                x.cumsum(1) * 2,
                F.conv1d(x[None], x[None, :, :3]),
                torch.linalg.inv(x[:, :4]),
            ),
            "dtypes": ((x.half() * 2).float(), x.bfloat16().mT.contiguous(), (z.conj() * z).real, z.conj().imag),
            "empty": (empty + 1, empty.sum(0), empty.mT @ empty, torch.cat([empty, x]), x[:0, :0].sum()),
            "out": torch.add(x, 1, out=torch.empty(0)),
            "mask": x.clone().index_put_((x > 0,), x.new_zeros(())),
        }

    check(everything, torch.randn(4, 6), torch.ones(0, 6), compile=True)


@pytest.mark.parametrize("compile", [False, True])
def test_errors_in_values_name_the_line(compile):
    def f(x, i, scale):
        picked = x[i]
        return torch.distributions.Normal(picked // i, scale, validate_args=True).log_prob(picked)

    jitted, x = tdfunc.jit(f, compile=compile), torch.arange(3)
    for i, scale, error, line in [
        (3, 1.0, IndexError, "x[i]"),
        (0, 1.0, RuntimeError, "// i"),
        (1, -1.0, ValueError, "Normal"),
    ]:
        with pytest.raises(error) as caught:
            jitted(x, torch.tensor(i), torch.tensor(scale))
        assert line in str(caught.value) + "".join(getattr(caught.value, "__notes__", []))
    assert jitted(x, torch.tensor(2), torch.tensor(1.0)) == pytest.approx(f(x, torch.tensor(2), torch.tensor(1.0)))


def test_an_index_that_is_a_comparison(all_native):
    ways = [lambda m: m.long(), lambda m: m.int(), lambda m: m.long() * 1, lambda m: torch.where(m, 1, 0)]

    def look_up(x, table):
        """Each has another length, and so a vectorized loop of its own."""
        cases = enumerate(itertools.product(ways, [table, table.double()]))
        return [own[way(x[: 16 + i] > 0)] for i, (way, own) in cases]

    check(look_up, torch.randn(41), torch.arange(1.0, 10), compile=True)
