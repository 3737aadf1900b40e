"""The samplers against JAX, against their distributions, and on bad arguments."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import tdfunc
from tdfunc import random
from tdfunc.random import threefry

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
KEY = random.key(7)
TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)
WEIGHTS = np.array([0.1, 0.0, 0.5, 0.4], dtype=np.float32)

#: Calls that are spelled alike for tdfunc.random and jax.random. `a` turns a NumPy array into that library's.
EXACT = {
    "uniform": lambda r, k, a: r.uniform(k, (3, 5)),
    "one uniform": lambda r, k, a: r.uniform(k),
    "many uniform": lambda r, k, a: r.uniform(k, (40_000,)),
    "bounds": lambda r, k, a: r.uniform(k, (200,), minval=-0.3, maxval=1.7123),
    "tensor bounds": lambda r, k, a: r.uniform(k, (5, 3, 4), minval=a(-TABLE / 7), maxval=a(WEIGHTS)),
    "bernoulli": lambda r, k, a: r.bernoulli(k, 0.3, (40,)),
    "tensor p": lambda r, k, a: r.bernoulli(k, a(TABLE / 11)),
    "randint": lambda r, k, a: r.randint(k, (40,), -3, 1000),
    "wide randint": lambda r, k, a: r.randint(k, (40,), -(2**31), 2**31 - 1),
    "middling randint": lambda r, k, a: r.randint(k, (40,), 5, 70_000),
    "tensor randint": lambda r, k, a: r.randint(k, (9, 3), -1, a(np.array([1, 50, 2**30], dtype=np.int32))),
    "permutation": lambda r, k, a: r.permutation(k, 50),
    "two rounds": lambda r, k, a: r.permutation(k, 2000),
    "one item": lambda r, k, a: r.permutation(k, 1),
    "columns": lambda r, k, a: r.permutation(k, a(TABLE), 1),
    "each row": lambda r, k, a: r.permutation(k, a(TABLE), 1, True),
    "categorical": lambda r, k, a: r.categorical(k, a(TABLE / 5)),
    "categorical axis": lambda r, k, a: r.categorical(k, a(TABLE / 5), 0, (6, 4)),
    "categorical broadcast": lambda r, k, a: r.categorical(k, a(TABLE[:1] / 5), -1, (2, 9)),
    "choice": lambda r, k, a: r.choice(k, 10, (2, 3)),
    "one choice": lambda r, k, a: r.choice(k, a(TABLE), axis=1),
    "distinct": lambda r, k, a: r.choice(k, a(TABLE), (2,), False),
    "weighted": lambda r, k, a: r.choice(k, a(TABLE), (5, 6), True, a(WEIGHTS), 1),
    "one weighted": lambda r, k, a: r.choice(k, 4, p=a(WEIGHTS)),
    "distinct weighted": lambda r, k, a: r.choice(k, 4, (3,), False, a(WEIGHTS)),
}
ROUNDED = {
    "normal": lambda r, k, a: r.normal(k, (1000,)),
    "truncated": lambda r, k, a: r.truncated_normal(k, -2.0, 1.0, (300,)),
    "truncated above": lambda r, k, a: r.truncated_normal(k, a(WEIGHTS), 2.0, (50, 4)),
}
CALLS = EXACT | ROUNDED


@pytest.mark.parametrize("name", CALLS)
def test_the_same_numbers_as_jax(name):
    jax = pytest.importorskip("jax")
    for seed in (0, -5, 2**31 - 1):
        ours, theirs = [r.fold_in(r.split(r.key(seed), (2, 3))[1, 2], 2**32 - 9) for r in (random, jax.random)]
        got, want = CALLS[name](random, ours, torch.from_numpy), CALLS[name](jax.random, theirs, jax.numpy.asarray)
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, *((0, 0) if name in EXACT else (1e-4, 1e-5)))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float64"])
def test_other_dtypes_and_wide_integers_as_in_jax(name):
    jax, dtype = pytest.importorskip("jax"), getattr(torch, name)
    with jax.enable_x64():
        ours, theirs = random.key(2**40 + 3), jax.random.key(2**40 + 3)
        assert random.uniform(ours, (300,), dtype).tolist() == jax.random.uniform(theirs, (300,), name).tolist()
        for bounds in [(-5, 2**62), (2**40, 2**40 + 1000), (-(2**33), -(2**32) - 7), (5, 2**32 + 5)]:
            assert random.randint(ours, (9,), *bounds).tolist() == jax.random.randint(theirs, (9,), *bounds).tolist()
        want = torch.tensor(jax.random.normal(theirs, (300,), name).tolist(), dtype=dtype)
    assert_close(random.normal(ours, (300,), dtype), want, rtol=max(2 * torch.finfo(dtype).eps, 1e-9), atol=0)


def test_numbers_that_jax_0_10_gave():
    key = random.fold_in(random.split(random.key(42), 3)[2], 5)
    assert key.tolist() == [1286073187, 1180874379]
    assert random.uniform(key, (2,)).tolist() == [0.0863494873046875, 0.6186009645462036]
    assert random.uniform(key, (40_000,))[-1].item() == 0.5804733037948608
    assert random.uniform(key, (2,), torch.bfloat16).tolist() == [0.7578125, 0.03125]
    assert random.uniform(key, (2,), torch.float16).tolist() == [0.0029296875, 0.6328125]
    assert random.bernoulli(key, 0.6, (8,)).int().tolist() == [1, 0, 1, 0, 1, 0, 1, 1]
    assert random.randint(key, (4,), -3, 1000).tolist() == [930, 169, 557, 264]
    assert random.permutation(key, 2000)[:4].tolist() == [1809, 1292, 593, 689]
    assert random.categorical(key, torch.arange(4) / 4, shape=(8,)).tolist() == [3, 1, 3, 1, 0, 2, 1, 2]
    assert random.choice(key, 9, (4,), replace=False).tolist() == [3, 2, 5, 6]
    assert_close(random.normal(key, (2,)), torch.tensor([-1.363583, 0.301809]))
    assert_close(random.truncated_normal(key, 0, 2, (2,)), torch.tensor([0.103483, 0.824694]))


@given(st.integers(0, 2**64 - 1), st.integers(0, 256), st.booleans())
def test_every_kernel_gives_the_same_bits(seed, count, wide):
    key, counters = random.key(seed), torch.arange(count, dtype=torch.int32)
    want = threefry._hash_with_torch(wide, *key, counters)
    assert torch.equal(threefry.random_bits(key, (count,), wide), want)
    assert torch.equal(torch.tensor(threefry.few_bits(key, (count,), wide)).to(want.dtype), want)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CALLS)
def test_a_member_draws_the_same_under_vmap(name):
    keys, draw = random.split(KEY, (2, 3)), lambda key: CALLS[name](random, key, torch.from_numpy)
    alone = torch.stack([draw(key) for key in keys.flatten(0, 1)]).unflatten(0, (2, 3))
    assert torch.equal(tdfunc.vmap(tdfunc.vmap(draw, chunk_size=2))(keys), alone)
    assert torch.equal(torch.vmap(draw, 1)(keys[0].T), alone[0])


@pytest.mark.parametrize("name", CALLS)
def test_a_draw_lies_on_its_keys_device(name):
    drawn = CALLS[name](random, random.key(0, device="meta"), lambda x: torch.from_numpy(x).to("meta"))
    with torch.device("meta"):
        on_cpu = CALLS[name](random, KEY, torch.from_numpy)
    assert drawn.is_meta and on_cpu.is_cpu and (drawn.shape, drawn.dtype) == (on_cpu.shape, on_cpu.dtype)


def test_torch_compile_fuses_the_hash_and_gives_the_same_numbers():
    def draw(key):
        first, second = random.split(key)
        return random.uniform(first, (37,)), random.fold_in(second, 3), random.normal(random.key(2**31 - 1), (20,))

    from torch._inductor.utils import run_and_get_code

    torch.compiler.reset()
    keys = random.split(KEY, 5)
    got, (code,) = run_and_get_code(torch.compile(tdfunc.vmap(draw), fullgraph=True), keys)
    assert_close(got[:2], tdfunc.vmap(draw)(keys)[:2], rtol=0, atol=0)
    assert_close(got[2], tdfunc.vmap(draw)(keys)[2])
    assert "= torch.ops.tdfunc" not in code


def test_batches_of_seeds_keys_and_numbers():
    keys = random.key(torch.tensor([3, -1, 2**40]))
    assert torch.equal(keys, torch.stack([random.key(seed) for seed in (3, -1, 2**40)]))
    assert torch.equal(keys, tdfunc.vmap(random.key)(torch.tensor([3, -1, 2**40])))
    assert torch.equal(random.fold_in(KEY, torch.arange(4)), random.split(KEY, 4))
    assert torch.equal(tdfunc.vmap(random.fold_in, (None, 0))(KEY, torch.arange(4)), random.split(KEY, 4))
    for name in ("uniform", "bounds", "bernoulli", "randint", "two rounds", "normal", "truncated"):
        assert torch.equal(CALLS[name](random, keys, None)[1], CALLS[name](random, keys[1], None))
    assert random.split(keys[:0], 4).shape == (0, 4, 2) and random.normal(KEY, (0, 3)).shape == (0, 3)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32])
def test_a_key_may_have_32_bits(dtype):
    key = random.split(KEY)[0]
    assert torch.equal(random.uniform(key.to(dtype), 5), random.uniform(key, 5))


def gap(sample, cdf):
    """The largest distance between the sample's distribution function and `cdf`."""
    ordered = sample.double().flatten().sort().values
    return (cdf(ordered) - (torch.arange(len(ordered)) + 0.5) / len(ordered)).abs().max()


def truncated_cdf(low, high):
    tail = lambda x: torch.erfc(torch.as_tensor(x, dtype=torch.float64) / math.sqrt(2))  # noqa: E731
    return lambda x: (tail(low) - tail(x)) / (tail(low) - tail(high))


@pytest.mark.parametrize("dtype", FLOATS)
def test_distributions(dtype):
    n, eps = 20_000, torch.finfo(dtype).eps
    limit = 1.95 / math.sqrt(n) + eps  # Kolmogorov's 0.1% level, plus the dtype's step
    uniform, normal = random.uniform(KEY, n, dtype), random.normal(KEY, n, dtype)
    assert uniform.dtype == normal.dtype == dtype and uniform.max() < 1 and normal.isfinite().all()
    assert gap(uniform, lambda x: x) < limit and gap(normal, torch.special.ndtr) < limit
    assert gap(random.uniform(KEY, n, dtype, -2, 6), lambda x: (x + 2) / 8) < limit
    for low, high in [(-1, 2), (-math.inf, 0), (0.5, math.inf), (6, 7)]:
        drawn = random.truncated_normal(KEY, low, high, n, dtype)
        assert drawn.dtype == dtype and low < drawn.min() and drawn.max() < high and drawn.abs().max() < 7
        assert gap(drawn, truncated_cdf(low, high)) < limit + (30 if low == 6 else 1) * eps
    p = torch.tensor([0.125, 0.0, 0.5, 0.375], dtype=dtype)
    for drawn in (random.categorical(KEY, p.log(), shape=n), random.choice(KEY, 4, n, p=p)):
        assert_close(drawn.bincount() / n, p.float(), rtol=0.05, atol=0)
    assert_close(random.bernoulli(KEY, p, (n, 4)).float().mean(0), p.float(), rtol=0.05, atol=0)


def test_integers_and_orders_are_even():
    for low, high in [(-3, 9), (2**40, 2**40 + 12), (-(2**62), 2**62 - 1)]:
        drawn = random.randint(KEY, 12_000, low, high)
        assert_close(((drawn - low) // -((low - high) // 12)).bincount(), torch.full([12], 1000), rtol=0.12, atol=0)
    _, counts = random.permutation(random.split(KEY, 6000), 3).unique(dim=0, return_counts=True)
    assert_close(counts, torch.full([6], 1000), rtol=0.1, atol=0)


def test_gradients_reach_the_bounds():
    bounds = torch.tensor([-1.0, 0.5], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda b: random.uniform(KEY, 3, torch.float64, *b), bounds)
    assert torch.autograd.gradcheck(lambda b: random.truncated_normal(KEY, *b, 3, torch.float64), bounds)


def test_the_rows_of_a_tree():
    tree = tdfunc.freeze({"x": torch.arange(5), "word": list("abcde")}, [5])
    order = random.permutation(KEY, 5)
    assert random.permutation(KEY, tree)["word"].tolist() == ["abcde"[i] for i in order]
    assert random.choice(KEY, tree)["word"] == "abcde"[random.choice(KEY, 5)]
    mapped = tdfunc.vmap(lambda key: random.choice(key, tree, 2))(KEY[None])
    assert mapped.batch_size == (1, 2) and torch.equal(mapped["x"][0], random.choice(KEY, 5, 2))


@pytest.mark.parametrize("like", [random.normal_like, random.uniform_like])
def test_noise_depends_on_the_path_alone(like):
    tree = tdfunc.freeze({"a": {"b": torch.zeros(2, 3)}, "a.b": torch.zeros(2, 3), "c": torch.zeros(2).double()}, [2])
    noise = like(KEY, tree.set("unit", "m"))
    assert noise["unit"] == "m" and noise["c"].dtype == torch.float64 and (noise["a", "b"] != noise["a.b"]).all()
    for other in (tree.select("c", "a"), tdfunc.pack(tree), tree.thaw(), tree.to_dict()):
        assert torch.equal(like(KEY, other)["a"]["b"], noise["a", "b"])
    keys = random.split(KEY)
    tdfunc.testing.assert_close(like(keys, tree), tdfunc.vmap(like)(keys, tree), rtol=0, atol=0)
    for whole in (tree.to_dict(), tdfunc.freeze(tree.to_dict()), tdfunc.pack(tdfunc.freeze(tree.to_dict())), tree["c"]):
        each = tdfunc.vmap(like, (0, None))(keys, whole)
        tdfunc.testing.assert_close(like(keys, whole), each, rtol=0, atol=0)
    first, second = like(KEY, (torch.zeros(3), torch.zeros(3)))
    rows = like(KEY, tdfunc.freeze({"r": [torch.zeros(3), torch.zeros(4)]}, [2]))
    assert (first != second).all() and (rows[0]["r"] != rows[1]["r"][:3]).all()


def test_noise_is_the_same_in_every_release():
    assert random.uniform_like(KEY, {"w": torch.zeros(2)})["w"].tolist() == [0.12251222133636475, 0.9974080324172974]


NO_KEYS = [0, None, [0, 1], torch.zeros(2), torch.arange(3), torch.tensor(1), torch.ones(2).bool(), torch.Generator()]


@pytest.mark.parametrize("wrong", NO_KEYS)
def test_what_is_no_key_is_refused(wrong):
    others = [random.split, lambda k: random.fold_in(k, 1), lambda k: random.normal_like(k, torch.ones(1))]
    for call in [*others, *[lambda k, draw=draw: draw(random, k, torch.from_numpy) for draw in CALLS.values()]]:
        with pytest.raises((TypeError, ValueError), match=r"a key is .* tdfunc\.random\.key"):
            call(wrong)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random.key(1.5), "seed is an int"),
        (lambda: random.key(2**64), "64 bits"),
        (lambda: random.split(KEY, -1), "num cannot"),
        (lambda: random.fold_in(KEY, 2**32), "32 bits"),
        (lambda: random.fold_in(KEY, torch.tensor([2**32])), "32 bits"),
        (lambda: random.fold_in(KEY, "step"), "data is an int"),
        (lambda: random.fold_in(random.split(KEY), torch.arange(3)), "broadcast"),
        (lambda: random.normal(KEY, (2.5,)), "shape is a whole number"),
        (lambda: random.normal(KEY, (2**16, 2**16)), "Split it"),
        (lambda: random.normal(KEY, 2, torch.int64), "dtype is one of"),
        (lambda: random.uniform(KEY, 2, 0.0, 1.0), "dtype is one of"),
        (lambda: random.uniform(KEY, 2, minval=2), "minval <= maxval"),
        (lambda: random.uniform(KEY, 2, maxval=math.nan), "minval <= maxval"),
        (lambda: random.uniform(KEY, 2, torch.float16, maxval=1e6), "finite"),
        (lambda: random.uniform(KEY, 2, maxval=torch.ones(3)), "do not broadcast"),
        (lambda: random.truncated_normal(KEY, 1, 1), "lower < upper"),
        (lambda: random.bernoulli(KEY, 1.5), "from 0 to 1"),
        (lambda: tdfunc.vmap(random.bernoulli, (None, 0))(KEY, torch.tensor([0.5, -1])), "from 0 to 1"),
        (lambda: random.bernoulli(random.split(KEY), torch.ones(2)), "one key here"),
        (lambda: random.randint(KEY, 2, 3, 3), "minval < maxval"),
        (lambda: random.randint(KEY, 2, 3, torch.tensor([4, 2])), "minval < maxval"),
        (lambda: random.randint(KEY, 2, 0, 2.5), "maxval is an int"),
        (lambda: random.permutation(KEY, -1), "negative"),
        (lambda: random.permutation(KEY, torch.tensor(3)), "has rows"),
        (lambda: random.categorical(KEY, torch.tensor([0, math.nan])), "without NaN"),
        (lambda: random.categorical(KEY, torch.ones(0)), "at least one category"),
        (lambda: random.categorical(KEY, torch.ones(2, 3), shape=3), "do not broadcast"),
        (lambda: random.choice(KEY, 0), "from nothing"),
        (lambda: random.choice(KEY, 2, 3, replace=False), "3 of 2"),
        (lambda: random.choice(KEY, 2, p=torch.ones(3)), "one weight for each"),
        (lambda: random.choice(KEY, 2, p=torch.tensor([-1, 2.0])), "not negative"),
        (lambda: random.choice(KEY, 2, 2, False, torch.tensor([0, 1.0])), "fewer than 2"),
        (lambda: random.normal_like(KEY, tdfunc.freeze({"step": 1})), "'step'.*cannot hold noise"),
        (lambda: random.normal_like(random.split(KEY), tdfunc.freeze({"w": torch.ones(3)}, [3])), "starts with it"),
    ],
)
def test_senseless_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_large_draws_continue_small_ones(dtype):
    """The large ones are hashed by compiled code, and the small ones by NumPy."""
    keys = tdfunc.random.split(tdfunc.random.key(3), (2, 3)).transpose(0, 1)
    for key in (keys, keys[1, 1]):
        large, small = [tdfunc.random.uniform(key, (rows, 7), dtype) for rows in (4801, 700)]
        assert torch.equal(large[..., :700, :], small)
        assert torch.equal(large, tdfunc.jit(tdfunc.random.uniform, compile=False)(key, (4801, 7), dtype))
