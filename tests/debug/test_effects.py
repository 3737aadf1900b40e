"""Callbacks, prints, checks, NaNs and progress bars: eagerly, replayed and compiled."""

import inspect
import sys

import pytest
import torch
import torch.nn.functional as F
from jit_checks import replayed

import tdfunc
from tdfunc import debug

everywhere = pytest.mark.parametrize("wrap", [lambda f: f, replayed, tdfunc.jit], ids=["eager", "replayed", "compiled"])
eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, replayed], ids=["eager", "jit"])


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return f"line {first + next(i for i, line in enumerate(lines) if text in line)}"


@everywhere
def test_a_callback_runs_once_for_each_step_and_each_member_that_is_there(wrap):
    seen = []

    def halve(x):
        debug.callback(lambda tree, word: seen.append((word, tree["x"].tolist())), tdfunc.freeze({"x": x}), "at")
        return x / 2

    def f(x):
        x = tdfunc.while_loop(lambda x: x > 1, tdfunc.checkpoint(halve), x, max_steps=9)
        return tdfunc.cond(x < 1, halve, torch.neg, x)

    run = wrap(tdfunc.vmap(tdfunc.grad(f)))
    for _ in range(2):
        seen.clear()
        assert run(torch.tensor([4.0, 0.5, 2.0])).tolist() == [-0.25, 0.5, -0.5]
        assert seen == [("at", x) for x in (4, 2, 2, 0.5)]


@eager_and_jit
def test_backward_and_forward_mode_repeat_no_callback(wrap):
    seen = []

    def f(x):
        return tdfunc.scan(lambda c, _: (debug.callback(seen.append, 1) or c * x, None), x, length=2)[0].sum()

    wrap(f)(torch.ones(3, requires_grad=True)).backward()
    wrap(torch.func.jacrev(f))(torch.ones(3))
    assert len(seen) == 4


@eager_and_jit
def test_a_callback_is_ordinary_code_with_tensors_of_its_own(wrap):
    def spoil(x):
        seen.append(tdfunc.grad(lambda y: (y * x).sum())(x).tolist() if x.sum() > 0 else None)
        x.zero_()

    seen = []
    assert wrap(tdfunc.vmap(lambda x: debug.callback(spoil, x) or x + 0))(torch.eye(2)).tolist() == seen


@eager_and_jit
def test_print(wrap, capsys):
    def f(x):
        debug.print("{} {x:.1f} {x[1]} {tree[a]} {word!r}", x.sum() / 10, x=x, tree={"a": x[0].long()}, word="{}")
        return x

    wrap(f)(torch.tensor([1.0, 2.0]))
    assert capsys.readouterr().out == "0.3 [1.0, 2.0] 2 1 '{}'\n"


@everywhere
def test_a_check_names_its_values_line_member_and_step(wrap):
    def step(x, _):
        debug.check(x < 5, "{x:.0f} is too much", x=x)
        return x + 1, None

    def f(x):
        return tdfunc.scan(lambda x, _: tdfunc.scan(step, x, length=2), x, length=2, reverse=True)[0]

    run = wrap(tdfunc.vmap(tdfunc.vmap(f)))
    assert run(torch.zeros(2, 3, 1)).eq(4).all()
    with pytest.raises(tdfunc.CheckError, match=r"\[5\] is too much, in member \(1, 2\), step \(0, 1\)") as caught:
        run(torch.tensor([[0.0, 0, 0], [1, 0, 2]])[..., None])
    assert line_of(step, "check") in str(caught.value)


def test_a_member_of_a_later_chunk_has_its_own_number():
    with pytest.raises(tdfunc.CheckError, match="member 3"):
        tdfunc.vmap(lambda x: debug.check(x < 3, "no") or x, chunk_size=2)(torch.arange(5))


@pytest.mark.parametrize(
    "call", [lambda: debug.check(torch.ones(1), "x"), lambda: debug.print(3), lambda: debug.callback(3)]
)
def test_bad_arguments(call):
    with pytest.raises(TypeError, match="debug"):
        call()


def shrinking(x):
    def step(x, _):
        x = x - 1
        return x, x.sqrt()

    return tdfunc.scan(step, x, length=4)[1].sum()


def distance(x):
    def step(x, _):
        x = x - 1
        return x, (x * x).sqrt()

    return tdfunc.scan(step, x, length=4)[1].sum()


@everywhere
def test_the_first_nan(wrap):
    run, x = wrap(tdfunc.vmap(shrinking)), torch.tensor([9.0, 2.5])
    with debug.nans():
        assert run(x + 9).isfinite().all()
        with pytest.raises(FloatingPointError, match="sqrt made a NaN, in member 1, step 2") as caught:
            run(x)
    assert line_of(shrinking, "sqrt") in str(caught.value) and run(x)[1].isnan()


@eager_and_jit
@pytest.mark.parametrize(
    "gradient",
    [
        lambda wrap, x: wrap(tdfunc.vmap(tdfunc.grad(distance)))(x),
        lambda wrap, x: wrap(tdfunc.grad(lambda x: tdfunc.vmap(distance)(x).sum()))(x),
        lambda wrap, x: wrap(tdfunc.vmap(distance))(x.requires_grad_()).sum().backward(),
    ],
    ids=["vmap of grad", "grad of vmap", "backward"],
)
def test_the_first_nan_of_a_backward_pass(wrap, gradient):
    with debug.nans(), pytest.raises(FloatingPointError, match="gradient of mul .* member 1, step 2") as caught:
        gradient(wrap, torch.tensor([9.0, 3.0]))
    assert line_of(distance, "sqrt") in str(caught.value)


@eager_and_jit
def test_gaps_in_data_and_idle_members_make_no_nan(wrap):
    def f(x):
        y = torch.empty_like(x).copy_(x * 2).nan_to_num(-1.0)
        return tdfunc.cond(y > 0, torch.sqrt, torch.neg, y)

    x = torch.tensor([2.0, -1.0, torch.nan])
    with debug.nans():
        assert wrap(tdfunc.vmap(tdfunc.grad(f)))(x).tolist() == [0.5, -2, 0]
        assert wrap(tdfunc.grad(lambda x: tdfunc.vmap(f)(x).sum()))(x).tolist() == [0.5, -2, 0]


def test_torchs_anomaly_mode_finds_nans_inside_jit():
    slope = replayed(tdfunc.grad(lambda x: (x * x).sqrt()))
    assert slope(torch.tensor(0.0)).isnan()
    with pytest.warns(UserWarning), torch.autograd.detect_anomaly():
        assert slope(torch.tensor(2.0)) == 1
        with pytest.raises(RuntimeError, match="returned nan"):
            slope(torch.tensor(0.0))


TABLE = torch.arange(8.0).view(4, 2)
LOOK_UPS = {
    "index": lambda i: TABLE[i],
    "gather": lambda i: TABLE[:, 0].gather(0, i[None]),
    "embedding": lambda i: F.embedding(i, TABLE),
    "scatter": lambda i: TABLE.index_add(0, i[None], TABLE[:1]),
    "loss": lambda i: F.cross_entropy(TABLE[:, 0], i),
}


@pytest.mark.parametrize("name", LOOK_UPS)
def test_a_bad_index_names_its_line_member_and_step(name):
    def f(i):
        return tdfunc.scan(lambda i, _: (debug.callback(seen.append, i) or i + 1, LOOK_UPS[name](i)), i, length=3)[1]

    seen = []
    with pytest.raises(IndexError, match="member 1, step 2") as caught:
        tdfunc.jit(tdfunc.vmap(f), compile=name == "index")(torch.tensor([0, 2]))
    assert line_of(LOOK_UPS[name], "lambda") in str(caught.value) and len(seen) <= 6


@everywhere
def test_a_progress_bar_for_each_call(wrap, capfd):
    run = wrap(
        tdfunc.vmap(tdfunc.grad(lambda x: tdfunc.scan(lambda c, _: (c + x, None), x, length=77, progress=True)[0]))
    )
    for _ in range(2):
        assert run(torch.ones(2)).tolist() == [78, 78]
        assert capfd.readouterr().err.rstrip().rpartition("\r")[2].count("77/77") == 1


def test_progress_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[progress\]"):
        tdfunc.scan(lambda c, _: (c, None), 0, length=1, progress=True)


def test_a_callback_and_a_check_see_the_strings_of_each_call():
    seen = []

    def visit(row):
        debug.callback(lambda own: seen.append(own["name"]), row)
        debug.check(row["x"] > 0, "{row[name]} has {row[x]:.1f}", row=row)
        return row["x"]

    jitted = tdfunc.jit(tdfunc.vmap(visit))
    for names, x in [("ab", [1.0, 2.0]), ("cd", [1.0, 2.0])]:
        jitted(tdfunc.freeze({"x": x, "name": tdfunc.column(list(names))}, [2]))
    assert seen == list("abcd")
    with pytest.raises(tdfunc.CheckError, match="f has -2.0"):
        jitted(tdfunc.freeze({"x": [1.0, -2.0], "name": tdfunc.column(["e", "f"])}, [2]))


def test_a_format_applies_to_the_leaves_of_a_tree(capsys):
    debug.print("{0:.1f} {0[a]:.2f}", tdfunc.freeze({"a": 1.0, "b": {"c": [2.0, 3.0]}}))
    assert capsys.readouterr().out == "{a: 1.0, b: {c: [2.0, 3.0]}} 1.00\n"


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_torchs_checkpoint_repeats_no_callback(use_reentrant):
    from torch.utils.checkpoint import checkpoint

    seen, x = [], torch.ones(2, requires_grad=True)
    block = lambda x: debug.callback(seen.append, x) or x.sin().sin()  # noqa: E731
    checkpoint(block, x, use_reentrant=use_reentrant).sum().backward()
    assert len(seen) == 1


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: tdfunc.jit(f, compile=False)], ids=["eager", "jit"])
def test_the_rejected_candidates_of_a_sampler_are_no_nans(wrap):
    def draws(a, key):
        counts = tdfunc.random.poisson(key, torch.tensor([0.0, 3.0, 50.0]))
        return (
            tdfunc.random.gamma(key, a, (50, 2)).sum() + tdfunc.random.dirichlet(key, a).square().sum() + counts.sum()
        )

    args = torch.tensor([0.05, 2.0]), tdfunc.random.key(0)
    with debug.nans():
        found = wrap(tdfunc.grad(draws))(*args)
    torch.testing.assert_close(found, tdfunc.grad(draws)(*args))
