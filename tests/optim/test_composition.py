"""Optimizers around optimizers. The oracle is a loop over the members with `torch.optim`."""

import pickle
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tdfunc
from tdfunc import optim
from tdfunc.testing import assert_close

RATES = torch.tensor([0.01, 0.02, 0.03], dtype=torch.float64)
FORMS = [tdfunc.freeze, tdfunc.pack]


def population():
    shapes = {("layer", "weight"): (4, 5), ("layer", "bias"): (4,), "scale": (), "table": (6, 2)}
    return tdfunc.freeze({key: torch.randn(3, *shape, dtype=torch.float64) for key, shape in shapes.items()}, [3])


def spoiled(grads, members, value=torch.nan):
    return grads.set("scale", grads["scale"].index_fill(0, torch.tensor(members, dtype=torch.int64), value))


def run(opt, params, gradients, state=None, step=None):
    state = opt.init(params) if state is None else state
    for grads in gradients:
        params, state = (step or opt.step)(params, grads, state)
    return params, state


def by_kind(path, leaf):
    return "frozen" if path[0] == "table" else "decay" if leaf.ndim > 1 else "plain"


def clip(grads):
    return optim.clip_by_global_norm(grads, 0.5)


def recipe(lr, every):
    parts = {
        "decay": optim.adamw(lr, weight_decay=0.5),
        "plain": optim.sgd(lr, 0.9),
        "frozen": None,
        "unused": optim.lion(),
    }
    return optim.ema(
        optim.skip_nonfinite(optim.accumulate(optim.chain(clip, optim.groups(parts, by_kind)), every)), 0.9
    )


def recipe_by_hand(params, gradients, lr, every):
    """One member's parameters, their average, and the number of skips."""
    own, average, skipped, pending = params.clone(), params.clone(), 0, []
    peers = [
        torch.optim.AdamW([own["layer", "weight"]], lr, weight_decay=0.5),
        torch.optim.SGD([own["layer", "bias"], own["scale"]], lr, 0.9),
    ]
    for grads in gradients:
        if all(grad.isfinite().all() for grad in grads.values(True, True)):
            pending.append(grads)
        else:
            skipped += 1
        if len(pending) == every:
            for key, leaf in own.items(True, True):
                leaf.grad = sum(grads[key] for grads in pending) / every
            torch.nn.utils.clip_grad_norm_(list(own.values(True, True)), 0.5)
            for peer in peers:
                peer.step()
            pending = []
        average = tdfunc.map(lambda a, p: 0.9 * a + 0.1 * p, average, own)
    return own, average, skipped


@given(
    bad=st.lists(st.lists(st.integers(0, 2), max_size=3), min_size=1, max_size=6),
    value=st.sampled_from([torch.nan, torch.inf, -torch.inf]),
    every=st.lists(st.integers(1, 3), min_size=3, max_size=3).map(torch.tensor),
    form=st.sampled_from(FORMS),
    mapped=st.booleans(),
)
def test_a_whole_recipe_equals_a_loop_over_members(bad, value, every, form, mapped):
    params, gradients = form(population()), [form(spoiled(population(), members, value)) for members in bad]

    def train(lr, every, params, gradients):
        return run(recipe(lr, every), params, gradients)

    got, state = (tdfunc.vmap(train) if mapped else train)(RATES, every, params, gradients)
    for i in range(3):
        want = recipe_by_hand(params[i], [grads[i] for grads in gradients], RATES[i].item(), every[i].item())
        assert_close((got[i], state["ema"][i]), want[:2])
        assert state["skipped"][i] == want[2] and state["step"][i] == (len(bad) - want[2]) // every[i]
    assert (tdfunc.pack(got) is got) == (form is tdfunc.pack)


def normalized_init(params):
    return {"velocity": params * 0, "travelled": 0.0}


def normalized_step(params, grads, state, lr):
    """The norm is over all the leaves of one member."""
    velocity = state["velocity"] * 0.5 + grads / optim.global_norm(grads)
    return params - velocity * lr, {"velocity": velocity, "travelled": state["travelled"] + lr}


def normalized(lr):
    return optim.custom(normalized_init, normalized_step, lr=lr)


EVERY_KIND = {
    "chain": lambda lr: optim.chain(clip, optim.adam(lr)),
    "groups": lambda lr: optim.groups({"decay": optim.muon(lr), "plain": normalized(lr), "frozen": None}, by_kind),
    "accumulate": lambda lr: optim.accumulate(optim.adafactor(lr), 2),
    "skip_nonfinite": lambda lr: optim.skip_nonfinite(optim.radam(lr)),
    "ema": lambda lr: optim.ema(optim.ema(optim.adagrad(lr), 0.5), 0.9),
    "custom": lambda lr: normalized(optim.cosine_decay(lr, 10)),
    "recipe": lambda lr: recipe(lr, 2),
}
every_kind = pytest.mark.parametrize("make", EVERY_KIND.values(), ids=EVERY_KIND)


@every_kind
@pytest.mark.parametrize("form", FORMS)
def test_members_are_independent_and_the_state_keeps_its_structure(make, form):
    params, gradients = form(population()), [form(population()) for _ in range(3)]
    opt = make(RATES)
    got, state = run(opt, params, gradients)
    assert_close((got[2], state[2]), run(make(0.03), params[2], [grads[2] for grads in gradients]))
    assert tdfunc.spec(state) == tdfunc.spec(opt.init(params)) and state.batch_size == (3,)


@every_kind
@pytest.mark.parametrize("form", FORMS)
def test_a_saved_run_resumes_exactly(make, form, tmp_path):
    params, gradients = form(population().float()), [form(population().float()) for _ in range(5)]
    opt = make(0.01)
    tdfunc.save(dict(zip(["params", "state"], run(opt, params, gradients[:3]), strict=True)), tmp_path)
    saved, text = tdfunc.load(tmp_path), pickle.dumps(opt, protocol=0)
    resumed = run(pickle.loads(text), saved["params"], gradients[3:], saved["state"])
    assert_close(resumed, run(opt, params, gradients), rtol=0, atol=0)
    assert set(re.findall(rb"tdfunc[\w.]*", text)) == {b"tdfunc.optim"}


@pytest.mark.parametrize("name", [name for name in EVERY_KIND if name != "groups"])
def test_gradients_flow_through_steps(name):
    params, gradients = population()[0], [population()[0] for _ in range(3)]

    def trained(lr, gain):
        scaled = [grads * gain for grads in gradients]
        skipped = [scaled[0] + torch.inf] if name in ("skip_nonfinite", "recipe") else []
        return run(EVERY_KIND[name](lr), params, [scaled[0], *skipped, *scaled[1:]])[0]["layer", "bias"]

    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (0.1, 1.5)]
    assert torch.autograd.gradcheck(trained, inputs, fast_mode=True)


@every_kind
def test_other_leaves_dtypes_names_and_the_tree_type_stay(make):
    extras = {"count": torch.arange(3), "note": "x", "name": tdfunc.column(["a", "b", "c"])}
    params = tdfunc.TensorDict(population().bfloat16().update(extras), [3], names=["member"])
    before, opt = params.clone(), make(RATES)
    got, state = run(opt, params, [population().bfloat16() for _ in range(2)])
    assert type(got) is tdfunc.TensorDict and got.names == state.names == ["member"]
    assert tdfunc.spec(got) == tdfunc.spec(params) and tdfunc.spec(state) == tdfunc.spec(opt.init(params))
    assert_close((got.select(*extras), params), (params.select(*extras), before))
    assert not torch.equal(got["layer", "bias"], params["layer", "bias"])


@every_kind
def test_the_state_stays_on_the_device_of_the_parameters(make):
    params = population().to("meta")
    assert all(x.is_meta for tree in run(make(RATES), params, [params] * 2) for x in tree.values(True, True))


@every_kind
@pytest.mark.parametrize("form", FORMS)
def test_a_jitted_scan_of_steps_equals_the_eager_loop(make, form):
    params, gradients = form(population()), [form(population()) for _ in range(4)]

    def train(lr, params, gradients):
        opt = make(lr)
        carry = params, opt.init(params)
        return tdfunc.scan(lambda c, grads: (opt.step(c[0], grads, c[1]), None), carry, gradients)[0]

    got = tdfunc.jit(train, compile=False)(RATES, params, tdfunc.stack(gradients))
    assert_close(got, run(make(RATES), params, gradients))


def test_a_jitted_step_skips_and_follows_its_hyperparameters():
    rates, params, gradients = RATES.clone(), population(), [spoiled(population(), bad) for bad in ([], [1], [], [])]
    opt = recipe(rates, 2)
    step = tdfunc.jit(opt.step, compile=False)
    for _ in range(2):
        assert_close(run(opt, params, gradients, step=step), run(opt, params, gradients))
        rates.mul_(2)


def test_a_missed_gradient_in_a_jitted_scan_points_to_groups():
    opt, params = optim.adam(), population()

    def train(params):
        carry = params, opt.init(params)
        return tdfunc.scan(lambda c, _: (opt.step(c[0], c[0].exclude("table"), c[1]), None), carry, length=5)

    with pytest.raises(ValueError, match="missed.*groups"):
        tdfunc.jit(train, compile=False)(params)


@pytest.mark.parametrize("name", ["custom", "recipe"])
def test_torch_compile_traces_a_whole_step(name):
    opt, params, gradients = EVERY_KIND[name](RATES), population(), [population()] * 2
    compiled = torch.compile(opt.step, fullgraph=True, backend="eager")
    assert_close(run(opt, params, gradients, step=compiled), run(opt, params, gradients))


@every_kind
def test_a_parameter_without_gradients_stays(make):
    params = population()
    got, _ = run(make(RATES), params, [population().exclude(("layer", "weight")) for _ in range(4)])
    assert torch.equal(got["layer", "weight"], params["layer", "weight"])
    assert not torch.equal(got["layer", "bias"], params["layer", "bias"])


def test_a_gradient_that_is_missing_once_counts_as_zero_in_a_mean():
    params, first, second = population(), population(), population()
    got, _ = run(optim.accumulate(optim.sgd(1.0), 2), params, [first, second.exclude("scale")])
    assert_close(got, params - (first + second.set("scale", second["scale"] * 0)) / 2)


def test_a_member_that_skips_does_not_count_a_missed_gradient():
    params, gradients = population(), [spoiled(population().exclude("table"), [1]), population()]
    got, state = run(optim.skip_nonfinite(optim.adam(RATES)), params, gradients)
    assert state["missed", "table"].tolist() == [1, 0, 1]
    assert_close(got[1], run(optim.adam(RATES), params, gradients[1:])[0][1])


def test_a_large_finite_gradient_is_not_skipped():
    w, opt = torch.zeros(4), optim.skip_nonfinite(optim.sgd(1e-38))
    assert_close(run(opt, w, [torch.full((4,), 3e38)])[0], w - 3)


def test_two_averages_each_keep_their_own():
    _, state = run(optim.ema(optim.ema(optim.sgd(1.0), 0.5), 0.75), torch.zeros(1), [-torch.ones(1)] * 2)
    assert state["ema"].item() == 0.25 * 0.75 + 2 * 0.25 and state["inner_ema"].item() == 0.5 * 0.5 + 2 * 0.5


def test_an_average_is_a_copy_that_does_not_stall_in_half_precision():
    w, opt = torch.ones(1, dtype=torch.bfloat16), optim.ema(optim.sgd(1.0), 0.999)
    assert run(opt, w, [-w])[1]["ema"].item() == pytest.approx(1.001)
    w = torch.ones(1)
    state = opt.init(w)
    assert w.zero_().item() == 0 and state["ema"].item() == 1


def test_a_custom_rule_can_be_adam():
    def step(params, grads, state, lr, betas, style):
        assert style == "plain" and params.batch_size == ()
        mean, square = state["m"].lerp(grads, 1 - betas[0]), state["v"].lerp(grads * grads, 1 - betas[1])
        first, second = [1 - beta ** (state["step"].double() + 1) for beta in betas]
        return params - mean / first / ((square / second).sqrt() + 1e-8) * lr, state.update({"m": mean, "v": square})

    settings = {"lr": optim.linear_warmup(RATES[None], 2), "betas": (0.9, 0.9 + RATES[None])}
    opt = optim.custom(lambda p: {"m": p * 0, "v": p * 0}, step, style="plain", **settings)
    params, *gradients = [tdfunc.stack([population(), population()]) for _ in range(4)]
    assert_close(run(opt, params, gradients)[0], run(optim.adam(**settings), params, gradients)[0])


def test_a_custom_rule_needs_no_state_and_members_draw_their_own_noise():
    opt = optim.custom(lambda p: None, lambda p, g, s: (p + tdfunc.map(torch.randn_like, p), None))
    params = population() * 0
    got, state = run(opt, params, [params])
    assert len(got["scale"].unique()) == 3 and list(state.keys()) == ["step"]


@pytest.mark.parametrize("form", FORMS)
def test_global_norm(form):
    tree = population()
    want = torch.stack([torch.cat([x.flatten() for x in member.values(True, True)]).norm() for member in tree])
    assert_close(optim.global_norm(form(tree.update({"count": torch.arange(3), "none": torch.ones(3, 0)}))), want)
    assert optim.global_norm(torch.full((4,), 60000.0).half()) == 120000


def stepping(step):
    return optim.custom(lambda p: {"n": 0}, step)


@pytest.mark.parametrize(
    ("opt", "error", "message"),
    [
        (lambda: optim.groups({"a": optim.sgd()}, lambda path, _: "typo"), ValueError, "'typo' for.*weight.*'a'"),
        (lambda: optim.groups({"a": optim.sgd}, by_kind), TypeError, "group 'a' must be an optimizer"),
        (lambda: optim.chain(optim.sgd(), clip), TypeError, "last argument"),
        (lambda: optim.chain(optim.sgd(), optim.adam()), TypeError, "one optimizer"),
        (lambda: optim.chain(lambda g: None, optim.adam()), TypeError, "returned None"),
        (lambda: optim.accumulate(optim.sgd(), 0), ValueError, "every must be at least 1"),
        (lambda: optim.accumulate(optim.sgd(), 1.5), TypeError, "every is an int"),
        (lambda: optim.ema(optim.sgd(), 99), ValueError, "decay must be"),
        (lambda: optim.skip_nonfinite(optim.adam), TypeError, "must be an optimizer"),
        (lambda: optim.custom(lambda p: {"step": 0}, normalized_step), ValueError, '"step"'),
        (lambda: stepping(lambda p, g, s: p), TypeError, r"\(params, state\)"),
        (lambda: stepping(lambda p, g, s: (p, {"m": 0})), ValueError, "keys differ"),
        (lambda: stepping(lambda p, g, s: (p, {"n": s["n"] + 0.5})), ValueError, "'n'.*int64.*float"),
        (lambda: stepping(lambda p, g, s: (tdfunc.map(torch.sum, p), s)), ValueError, "weight.*shape"),
    ],
)
def test_bad_input(opt, error, message):
    with pytest.raises(error, match=message):
        run(opt(), population(), [population()])


@every_kind
def test_a_foreign_state_or_gradient_is_named(make):
    opt, params = make(RATES), population()
    with pytest.raises(KeyError, match="square_avg"):
        run(opt, params, [params] * 2, optim.rmsprop().init(params))
    with pytest.raises(KeyError, match="typo"):
        run(opt, params, [params.set("typo", params["scale"])])
    with pytest.raises(ValueError, match="bias"):
        run(opt, params, [params.set(("layer", "bias"), params["layer", "bias"][:, :1])])


def summing_squares():
    def step(params, grads, state):
        total = state["total"] + grads * grads
        return params - grads / total.sqrt() * 0.5, {"total": total, "norm": optim.global_norm(grads) * 2}

    return optim.custom(lambda params: {"total": params * 0, "norm": optim.global_norm(params) * 2}, step)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("batch", [(0,), (2, 0)])
def test_a_custom_rule_takes_an_empty_population(form, batch):
    params = form(tdfunc.freeze({"w": torch.ones(*batch, 4), "scale": torch.ones(batch)}, batch))
    new, state = run(optim.ema(summing_squares(), 0.5), params, [params] * 2)
    assert (new["w"].shape, state["total", "w"].shape, state["norm"].shape) == ((*batch, 4), (*batch, 4), batch)


@pytest.mark.parametrize("form", FORMS)
def test_a_custom_rule_works_in_single_precision(form):
    params = form(tdfunc.freeze({"w": torch.ones(2, 3).half(), "b": torch.ones(2)}, [2]))
    new, state = run(summing_squares(), params, [params * 1e-4])  # the square is 0 in float16
    assert_close(new, params * 0.5)
    assert state["total", "w"].dtype == torch.float32


def test_the_accumulated_mean_is_not_rounded_to_half_precision():
    params, grads = torch.ones(2).half(), torch.full((2,), 1e-9)
    assert_close(run(optim.accumulate(optim.sgd(1e8), 2), params, [grads] * 2)[0], params * 0.9)


@pytest.mark.parametrize(("param", "grad"), [(1.0, 1j), (1j, 1.0)])
def test_real_and_complex_do_not_mix(param, grad):
    with pytest.raises(tdfunc.MismatchError, match="complex64"):
        run(optim.sgd(), torch.tensor([param]), [torch.tensor([grad])])


@pytest.mark.parametrize("result", [None, (1, 2, 3), torch.ones(2)])
def test_a_custom_step_that_returns_no_pair_is_told_so(result):
    with pytest.raises(TypeError, match=r"must return \(params, state\), not (None|a tuple of 3|a tensor)"):
        run(optim.custom(lambda params: None, lambda *_: result), torch.ones(2), [torch.ones(2)])


@pytest.mark.parametrize("make", [optim.adam, optim.adafactor, optim.muon])
def test_a_parameter_may_have_no_elements(make):
    assert run(make(), torch.ones(2, 0), [torch.ones(2, 0)])[0].shape == (2, 0)


def test_the_global_norm_of_ten_million_elements():
    tree = tdfunc.pack(tdfunc.freeze({str(i): torch.full((1_000_000,), 0.01) for i in range(10)}))
    assert optim.global_norm(tree).item() == pytest.approx(0.01 * 1e7**0.5, rel=1e-5)


@pytest.mark.parametrize("make", [optim.sgd, lambda lr: optim.sgd(optim.linear_warmup(lr, 1))])
def test_on_a_grid_a_rate_says_which_dim_it_means(make):
    params, rates = tdfunc.freeze({"w": torch.zeros(2, 2)}, [2, 2]), torch.tensor([0.0, 1.0])
    with pytest.raises(tdfunc.MismatchError, match="not clear which"):
        make(rates).step(params, params + 1, make(rates).init(params))
    opt = make(rates[:, None])
    assert opt.step(params, params + 1, opt.init(params))[0]["w"].tolist() == [[0, 0], [-1, -1]]


@pytest.mark.parametrize(
    "hold", [list, lambda xs: {"layers": tuple(xs)}, lambda xs: tdfunc.freeze({"layers": tuple(xs)})]
)
def test_a_shorter_list_of_gradients_is_refused(hold):
    opt, params = optim.sgd(1.0), hold([torch.ones(2), torch.ones(2), torch.arange(2)])
    with pytest.raises(tdfunc.MismatchError, match="1 gradients for 3 parameters"):
        opt.step(params, hold([torch.ones(2)]), opt.init(params))
    grads = tdfunc.grad(lambda p: torch.utils._pytree.tree_leaves(p)[1].sum())(params)
    stepped = opt.step(params, grads, opt.init(params))[0]
    assert [x.tolist() for x in torch.utils._pytree.tree_leaves(stepped)] == [[1, 1], [0, 0], [0, 1]]


@pytest.mark.parametrize("form", [tdfunc.freeze, tdfunc.pack])
def test_accumulating_passes_over_a_parameter_without_gradients_as_torch_does(form):
    params = form(tdfunc.freeze({"w": torch.ones(2), "head": {"w": torch.ones(2)}}))
    theirs = {key: x.clone().requires_grad_() for key, x in params.items(True, True)}
    opt, reference = optim.accumulate(optim.adamw(0.1), 2), torch.optim.AdamW(theirs.values(), 0.1)
    state = opt.init(params)
    for step, has_gradient in enumerate([1, 1, 0, 0, 1, 0, 0, 0, 0, 1]):
        grads = (params * 0 + step + 1).exclude(*[] if has_gradient else ["w"])
        params, state = opt.step(params, grads, state)
        for key, grad in grads.items(True, True):
            theirs[key].backward(grad / 2)
        if step % 2:
            reference.step()
            reference.zero_grad()
    torch.testing.assert_close(dict(params.items(True, True)), theirs)


def test_a_custom_rule_keeps_the_averages_of_a_parameter_without_a_gradient():
    opt = optim.custom(lambda p: {"mean": p * 0 + 1}, lambda p, g, s: (p - g, {"mean": s["mean"].lerp(g, 0.5)}))
    params = tdfunc.freeze({"w": torch.ones(1), "head": {"w": torch.ones(1)}})
    mean = opt.step(params, (params * 3).exclude("w"), opt.init(params))[1]["mean"]
    assert (mean["w"].item(), mean["head", "w"].item()) == (1, 2)
