import pickle

import hypothesis
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import tdfunc
from tdfunc import optim
from tdfunc.testing import assert_close

MEMBERS = 3
PEERS = {
    optim.sgd: torch.optim.SGD,
    optim.adam: torch.optim.Adam,
    optim.adamw: torch.optim.AdamW,
    optim.rmsprop: torch.optim.RMSprop,
    optim.adagrad: torch.optim.Adagrad,
    optim.radam: torch.optim.RAdam,
}


MATRIX_PEERS = {optim.adafactor: torch.optim.Adafactor, optim.muon: torch.optim.Muon}


def random_params(dtype=torch.float64):
    finer = tdfunc.freeze({"w": torch.randn(MEMBERS, 2, 3, dtype=dtype)}, [MEMBERS, 2])
    return tdfunc.freeze(
        {"s": torch.randn(MEMBERS, dtype=dtype), "n": finer, "v": torch.randn(MEMBERS, 3, dtype=dtype)}, [MEMBERS]
    )


def hyper(*choices):
    one = st.sampled_from(choices)
    return one | st.lists(one, min_size=MEMBERS, max_size=MEMBERS).map(lambda v: torch.tensor(v, dtype=torch.float64))


def options(**fields):
    common = {"lr": hyper(0.1, 0.01, 0.0), "weight_decay": hyper(0.0, 0.1), "maximize": st.booleans()}
    return st.fixed_dictionaries({}, optional=common | fields)


ADAM = options(betas=st.tuples(hyper(0.9, 0.0), hyper(0.99, 0.5)), eps=hyper(1e-8, 0.1), amsgrad=st.booleans())
SETTINGS = st.one_of(
    st.tuples(st.just(optim.sgd), options(momentum=hyper(0.9, 0.0), dampening=hyper(0.0, 0.3))),
    st.tuples(st.just(optim.sgd), st.builds(dict, momentum=hyper(0.9, 0.5), nesterov=st.just(True))),
    st.tuples(st.sampled_from([optim.adam, optim.adamw]), ADAM),
    st.tuples(st.just(optim.adagrad), options(lr_decay=hyper(0.0, 0.5), initial_accumulator_value=hyper(0.0, 0.3))),
    st.tuples(
        st.just(optim.radam),
        options(betas=st.tuples(hyper(0.9, 0.0), hyper(0.99, 0.6, 0.0)), decoupled_weight_decay=st.booleans()),
    ),
    st.tuples(
        st.just(optim.adafactor),
        options(
            beta2_decay=hyper(-0.8, 0.0),
            d=hyper(1.0, 2.0),
            eps=st.tuples(st.none() | hyper(1e-3, 0.9), hyper(1e-3, 2.0)),
        ),
    ),
    st.tuples(
        st.just(optim.rmsprop), options(alpha=hyper(0.99, 0.5), momentum=hyper(0.9, 0.0), centered=st.booleans())
    ),
)


def of_member(value, i):
    if isinstance(value, tuple):
        return tuple(of_member(part, i) for part in value)
    return value[i].item() if isinstance(value, torch.Tensor) else value


def with_torch(make, settings, params, gradients):
    members = []
    for i in range(MEMBERS):
        leaves = params[i].clone()
        peer = (PEERS | MATRIX_PEERS)[make](
            list(leaves.values(True, True)), **{k: of_member(v, i) for k, v in settings.items()}
        )
        for grads in gradients:
            for key, leaf in leaves.items(True, True):
                leaf.grad = grads[key][i].clone() if key in grads else None
            peer.step()
        members.append(leaves)
    return tdfunc.stack(members)


def run(opt, params, gradients, state=None):
    state = opt.init(params) if state is None else state
    for grads in gradients:
        params, state = opt.step(params, grads, state)
    return params, state


@given(SETTINGS, st.lists(st.sampled_from([(), (), ("s",), ("n",)]), min_size=1, max_size=8), st.booleans())
@hypothesis.settings(max_examples=2 * hypothesis.settings().max_examples)
@example((optim.radam, {"lr": 0.1}), [()] * 8, False)
@example((optim.radam, {"betas": (0.9, torch.tensor([0.99, 0.6, 0.9]).double())}), [()] * 8, True)
@example((optim.sgd, {"lr": 0.1, "dampening": 0.3, "momentum": torch.full([3], 0.9).double()}), [(), ()], False)
def test_every_member_follows_torch_optim_even_when_gradients_come_and_go(setting, gaps, packed):
    make, settings = setting
    form = tdfunc.pack if packed else tdfunc.freeze
    params, gradients = form(random_params()), [form(random_params().exclude(*gap)) for gap in gaps]
    before = params.clone()
    got, state = run(make(**settings), params, gradients)
    assert_close(got, with_torch(make, settings, params, gradients), rtol=1e-9, atol=1e-11)
    assert_close(params, before, rtol=0, atol=0)
    assert state["step"].tolist() == [len(gaps)] * MEMBERS
    assert (tdfunc.pack(got) is got) == packed


@pytest.mark.parametrize("make", PEERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128])
def test_other_dtypes(make, dtype):
    params, gradients = random_params(dtype), [random_params(dtype) for _ in range(3)]
    settings = {"lr": torch.tensor([0.1, 0.01, 0.001], dtype=torch.float64)}
    tolerance = {"rtol": 0.03, "atol": 0.03} if dtype == torch.bfloat16 else {}
    assert_close(
        run(make(**settings), params, gradients)[0], with_torch(make, settings, params, gradients), **tolerance
    )


@pytest.mark.parametrize("make", [*PEERS, optim.adafactor, optim.lion])
@pytest.mark.parametrize("form", [tdfunc.freeze, tdfunc.pack])
def test_inside_vmap_equals_outside(make, form):
    params, gradients, rates = form(random_params()), [form(random_params()) for _ in range(2)], torch.rand(MEMBERS)
    inside = tdfunc.vmap(lambda lr, p, gs: run(make(lr), p, gs))(rates, params, gradients)
    assert_close(inside, run(make(rates), params, gradients))


def test_indexing_the_state_selects_members():
    opt, params, gradients, best = optim.adam(0.1), random_params(), [random_params() for _ in range(4)], [2, 2, 0]
    half, state = run(opt, params, gradients[:2])
    later = [grads[best] for grads in gradients[2:]]
    assert_close(run(opt, half[best], later, state[best])[0], run(opt, params, gradients)[0][best])


@pytest.mark.parametrize("form", [tdfunc.freeze, tdfunc.pack])
def test_a_saved_run_resumes_exactly(form, tmp_path):
    opt = optim.adamw(optim.linear_warmup(torch.tensor([0.1, 0.2, 0.3]), 3))
    params, gradients = form(random_params()), [form(random_params()) for _ in range(4)]
    half, state = run(opt, params, gradients[:2])
    tdfunc.save(tdfunc.freeze({"params": half, "state": state}, [MEMBERS]), tmp_path)
    loaded = tdfunc.load(tmp_path)
    resumed = run(pickle.loads(pickle.dumps(opt)), form(loaded["params"]), gradients[2:], loaded["state"])
    assert_close(resumed, run(opt, params, gradients), rtol=0, atol=0)


@pytest.mark.parametrize("make", PEERS)
def test_gradients_flow_through_steps(make):
    def adapted(w, lr):
        params = tdfunc.freeze({"w": w, "unused": w * 2})
        opt = make(lr)
        state = opt.init(params)
        for _ in range(2):
            params, state = opt.step(params, tdfunc.grad(lambda p: p["w"].sin().sum())(params), state)
        return params["w"] + params["unused"]

    inputs = torch.rand(3, dtype=torch.float64), torch.tensor(0.1, dtype=torch.float64)
    assert torch.autograd.gradcheck(adapted, [x.requires_grad_() for x in inputs])


def test_leaves_without_gradients_and_the_tree_type_stay():
    params = tdfunc.TensorDict({"w": torch.ones(2), "n": {"count": torch.tensor(3), "note": "x"}})
    opt = optim.adam(0.5)
    new, _ = opt.step(params, tdfunc.grad(lambda p: p["w"].sum())(params), opt.init(params))
    assert type(new) is tdfunc.TensorDict and new["n"] is not params["n"]
    assert_close(new, params.copy().set("w", torch.full((2,), 0.5)))


def test_schedules_follow_torch():
    weight = torch.zeros(1, requires_grad=True)
    peer, lr = torch.optim.SGD([weight], 0.3), torch.optim.lr_scheduler
    phases = [lr.LinearLR(peer, 1 / 4, total_iters=3), lr.CosineAnnealingLR(peer, 10, eta_min=0.05)]
    scheduler, ours = lr.SequentialLR(peer, phases, [4]), optim.linear_warmup(optim.cosine_decay(0.3, 10, 0.05), 4)
    for step in range(15):
        assert float(ours(step)) == pytest.approx(scheduler.get_last_lr()[0])
        peer.step(), scheduler.step()
    assert float(ours(1000)) == pytest.approx(0.05)


def test_a_schedule_may_differ_by_member():
    opt = optim.sgd(optim.linear_warmup(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 2, 4])))
    params = tdfunc.freeze({"w": torch.zeros(3)}, [3])
    assert run(opt, params, [params - 1] * 2)[0]["w"].tolist() == [1 + 1, 1 + 2, 1 + 2]


@given(hyper(0.1, 2.0, 100.0), st.sampled_from([tdfunc.freeze, tdfunc.pack]))
def test_clipping_follows_torch_for_each_member(max_norm, form):
    grads = form(random_params())
    clipped = optim.clip_by_global_norm(grads, max_norm)
    for i, member in enumerate(grads):
        leaves = [torch.zeros_like(grad) for grad in member.values(True, True)]
        for leaf, grad in zip(leaves, member.values(True, True), strict=True):
            leaf.grad = grad.clone()
        torch.nn.utils.clip_grad_norm_(leaves, of_member(max_norm, i))
        assert_close(list(clipped[i].values(True, True)), [leaf.grad for leaf in leaves])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda opt, p, s: opt.step(p, p.set(("n", "typo"), p["n", "w"]), s), "'n'.*typo"),
        (lambda opt, p, s: opt.step(p, p.set("v", p["v"][:, :1]), s), "'v'.*shape"),
        (lambda opt, p, s: opt.step(p, p, opt.init(p.exclude("v"))), "'v'.*no state"),
        (lambda opt, p, s: opt.step(p, s, p), r"step\(params, grads, state\)"),
        (lambda opt, p, s: opt.step(p[:2], p[:2], s), "batch size"),
        (lambda opt, p, s: optim.adam(torch.ones(2)).step(p, p, s), "lr has the shape"),
        (lambda opt, p, s: optim.adam(torch.tensor([1.0, -1.0])), "lr must be"),
        (lambda opt, p, s: optim.adam(betas=(0.9, 1.0)), "beta2"),
        (lambda opt, p, s: optim.sgd(nesterov=True), "momentum"),
        (lambda opt, p, s: optim.adagrad().step(p, p, s), "exp_avg.*adagrad.*sum"),
        (lambda opt, p, s: optim.adafactor(beta2_decay=0.5), "beta2_decay"),
        (lambda opt, p, s: optim.adafactor(d=0.5), "d must be at least 1"),
        (lambda opt, p, s: optim.muon().init(p), "'s'.*matrices.*groups"),
        (lambda opt, p, s: optim.muon(adjust_lr_fn="typo"), "adjust_lr_fn"),
        (
            lambda opt, p, s: optim.sgd(optim.cosine_decay(torch.ones(2), 5)).step(p, p, s.select("step")),
            "has the shape",
        ),
    ],
)
def test_bad_input(call, message):
    opt, params = optim.adam(), random_params()
    with pytest.raises(ValueError, match=message):
        call(opt, params, opt.init(params))


def test_adam_in_half_precision_keeps_small_averages():
    params = tdfunc.freeze({"w": torch.ones(2, dtype=torch.float16)})
    assert run(optim.adam(0.125), params, [params * 1e-3] * 16)[0]["w"].tolist() == [-1, -1]


@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}])
@pytest.mark.parametrize("form", [tdfunc.freeze, tdfunc.pack])
def test_muon_follows_torch(settings, form):
    def matrices():
        return form(tdfunc.freeze({"tall": torch.randn(MEMBERS, 8, 4), "wide": torch.randn(MEMBERS, 3, 6)}, [MEMBERS]))

    params, gradients, rates = matrices(), [matrices() for _ in range(3)], torch.tensor([0.1, 0.2, 0.3])
    want = with_torch(optim.muon, settings | {"lr": rates}, params, gradients)
    inside = tdfunc.vmap(lambda lr, p, gs: run(optim.muon(lr, **settings), p, gs)[0])(rates, params, gradients)
    for got in (run(optim.muon(rates, **settings), params, gradients)[0], inside):
        assert_close(got, want, rtol=0, atol=5e-3)  # one rounding of bfloat16 may go the other way


LION_GRADIENTS = [[1.0, -2.0, 0.0], [-0.05, 3.0, 0.0], [-0.2, -0.01, 4.0]]


def lion_result():
    opt = optim.lion(0.1, betas=(0.8, 0.9), weight_decay=0.5)
    return run(opt, torch.tensor([1.0, 2.0, 3.0]), torch.tensor(LION_GRADIENTS))[0]


def test_lion():
    # The signs of 0.8 * momentum + 0.2 * gradient, worked out by hand.
    want = torch.tensor([1.0, 2.0, 3.0])
    for signs in [[1, -1, 0], [1, 1, 0], [1, 1, 1]]:
        want = 0.95 * want - 0.1 * torch.tensor(signs)
    assert_close(lion_result(), want)
    assert run(optim.lion(), torch.ones(1), [torch.tensor([torch.nan])])[0].isnan().all()


def test_lion_follows_optax():
    optax, jnp = pytest.importorskip("optax"), pytest.importorskip("jax.numpy")
    peer, want = optax.lion(0.1, 0.8, 0.9, weight_decay=0.5), jnp.array([1.0, 2.0, 3.0])
    state = peer.init(want)
    for grad in LION_GRADIENTS:
        update, state = peer.update(jnp.array(grad), state, want)
        want = want + update
    assert_close(lion_result(), torch.tensor(want.tolist()))


def test_repr_shows_what_is_switched_on():
    assert repr(optim.sgd(0.1, 0.9, nesterov=True, maximize=True)).endswith("nesterov=True, maximize=True)")
    assert repr(optim.adamw(optim.cosine_decay(0.1, 5), amsgrad=True)).startswith("adamw(lr=cosine_decay(0.1, 5, 0.0),")
    assert "amsgrad" in repr(optim.adam(amsgrad=True)) and "True" not in repr(optim.adam())


@pytest.mark.parametrize("step", [0, torch.tensor(0), torch.zeros(3, dtype=torch.int64)])
def test_a_schedule_can_be_logged(step):
    rates = torch.tensor([0.1, 0.2, 0.3])
    for inner in (rates, optim.cosine_decay(rates, 1000), lambda step: rates / (1 + step)):
        assert_close(optim.linear_warmup(inner, 100)(step), rates / 100)  # in float32


def test_a_schedule_can_be_plotted_and_keeps_double_precision_in_an_optimizer():
    assert optim.cosine_decay(torch.ones(3), 10)(torch.arange(5)[:, None]).shape == (5, 3)
    w = torch.zeros(1, dtype=torch.float64)
    assert run(optim.sgd(optim.linear_warmup(0.1, 3)), w, [w - 1])[0].item() == pytest.approx(0.1 / 3, rel=1e-15)


class HostCopies(TorchDispatchMode):
    """Counts the tensors that are copied from the CPU to the meta device."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.count += func is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta
        return result


def test_a_hyperparameter_is_copied_to_the_device_only_when_it_changes():
    rates, limits = torch.tensor([0.1, 0.2, 0.3]), torch.ones(3)
    rule = optim.adamw(optim.linear_warmup(optim.cosine_decay(rates, 9), torch.tensor([1, 2, 3])), eps=limits)
    opt = optim.ema(optim.chain(lambda g: optim.clip_by_global_norm(g, limits), rule), rates)
    params = random_params().to("meta")
    run(opt, params, [params])
    with HostCopies() as copies:
        run(opt, params, [params] * 3)
        assert copies.count == 0
        rates.mul_(2)
        run(opt, params, [params] * 3)
        assert copies.count == 1
