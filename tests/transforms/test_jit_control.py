"""`scan`, `cond`, `while_loop` and `checkpoint`: against Python's own control flow, and inside `jit`."""

import gc

import pytest
import torch
from jit_checks import check, counted, replayed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

import tdfunc
from tdfunc import freeze, nn, optim
from tdfunc.backends import choice
from tdfunc.testing import assert_close

eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, replayed], ids=["eager", "jit"])


@pytest.mark.parametrize("dim, reverse", [(0, False), (1, True), (-1, False)])
def test_scan_over_trees(dim, reverse):
    words = tdfunc.column([["a", "b", "c"], ["d", "e", "f"]], [2, 3])
    xs = freeze({"x": torch.randn(2, 3, 4), "word": words, "unit": "m"}, [2, 3], names=["env", "time"])

    def step(carry, row):
        total, count, tag, last = carry
        total = total + row["x"].sum()
        return (total, count + 1, tag, last * 0.5), {"row": row, "total": total, "count": count, "one": 1, "tag": tag}

    last = tdfunc.pack(freeze({"a": torch.ones(2), "b": 1.0}))
    carry, ys = replayed(lambda xs: tdfunc.scan(step, (0.0, 0, "tag", last), xs, dim, reverse))(xs)
    want_carry, want_ys = tdfunc.scan(step, (0.0, 0, "tag", last), xs, dim, reverse)
    assert_close((carry[0], carry[1].item(), *carry[2:]), want_carry)
    assert_close(ys, want_ys)


def test_buffers_that_nested_loops_update_in_place():
    def fill(buffer, values):
        def write(buffer, value):
            return buffer.index_put((value.long() % 5,), buffer.sum() + value), buffer[0]

        inner = tdfunc.scan(write, buffer, values)
        return inner[0], (inner[1], inner[0][1])

    def f(buffer, values):
        return tdfunc.scan(fill, buffer, values), tdfunc.scan(lambda b, v: (fill(b, v)[0], b), buffer * 2, values)

    check(f, torch.randn(5), torch.rand(3, 4) * 9, compile=True)


def test_a_gradient_through_a_body_that_assigns_to_a_slice():
    def step(carry, x):
        carry = carry.clone()
        carry[0] = x
        return carry.sin(), None

    check(tdfunc.grad(lambda w: tdfunc.scan(step, w, w)[0].sum()), torch.randn(3))


def test_a_number_takes_the_type_of_the_body():
    xs = torch.ones(3, 2, dtype=torch.float64)
    check(lambda xs: tdfunc.scan(lambda c, x: (c + x, c), 0.1, xs), xs)
    check(lambda xs: tdfunc.scan(lambda c, x: (c + x, c), 0, xs.float()), xs)


@eager_and_jit
def test_a_mutable_carry_may_be_written_into(wrap):
    def step(carry, i):
        carry["seen"][i] = carry["last"]
        carry["last"] += 1
        return carry, carry["last"]

    init = tdfunc.TensorDict(seen=torch.zeros(3), last=5.0)
    carry, ys = wrap(lambda init: tdfunc.scan(step, init, torch.arange(3)))(init)
    assert (carry["seen"].tolist(), ys.tolist(), init["last"]) == ([5, 6, 7], [6, 7, 8], 5)


def test_an_eager_scan_copies_a_mutable_carry_once_and_never_writes_into_its_rows():
    def step(carry, x):
        addresses.append(carry["buffer"].data_ptr())
        carry["row"] += 1
        return carry.set("row", x), None

    addresses, xs = [], torch.zeros(4, 2)
    tdfunc.scan(step, tdfunc.TensorDict(buffer=torch.zeros(9), row=torch.zeros(2)), xs)
    assert len(set(addresses)) == 1 and not xs.any()


def test_the_backward_pass_does_not_depend_on_variables_that_have_moved_on():
    def loss(weights):
        h = weights[0]
        for i, w in enumerate(weights):
            h = tdfunc.scan(lambda c, _: ((c * w + i).sin(), None), h, length=2)[0]  # noqa: B023
            h = tdfunc.checkpoint(lambda x: (x * w * i).cos())(h)  # noqa: B023
        return h.sum()

    def plain(weights):
        h = weights[0]
        for i, w in enumerate(weights):
            h = (((h * w + i).sin() * w + i).sin() * w * i).cos()
        return h.sum()

    weights = torch.randn(3, 2)
    assert_close(check(tdfunc.grad(loss), weights), tdfunc.grad(plain)(weights))


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev, lambda f: torch.func.jacrev(tdfunc.grad(f))])
def test_torch_func_differentiates_a_traced_scan(transform):
    def loss(w):
        return tdfunc.scan(lambda c, x: ((c * w + x).tanh(), c.sum()), w, torch.ones(4, 2))[1].square().sum()

    check(transform(loss), torch.randn(2))
    check(tdfunc.grad(lambda w: tdfunc.grad(lambda w: tdfunc.grad(loss)(w).sin().sum())(w).sum()), torch.randn(2))


def test_a_loop_that_cannot_be_traced_once_is_unrolled_with_a_warning():
    def cube(w):
        return tdfunc.scan(lambda c, _: (torch.vmap(torch.mul)(c, w), None), w, length=2)[0].sum()

    with pytest.warns(UserWarning, match="step by step"):
        assert replayed(tdfunc.grad(cube))(torch.tensor([2.0])) == 12


class Attending(torch.nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(4, 2, 8, dropout=0.0)


MODULES = {
    "batch norm": lambda: torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.BatchNorm1d(3)),
    "dropout": lambda: torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5)),
    "convolution": lambda: torch.nn.Sequential(
        torch.nn.Conv1d(3, 4, 2), torch.nn.GroupNorm(2, 4), torch.nn.MaxPool1d(2)
    ),
    "attention": Attending,
    "gru": lambda: torch.nn.GRU(4, 3),
    "lstm": lambda: torch.nn.LSTM(4, 3),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_population_of_ordinary_modules_trains_in_a_compiled_scan(name):
    model, opt, xs = MODULES[name](), optim.sgd(0.1, momentum=0.9), torch.randn(3, 2, 3, 4)

    def loss(params, buffers, x):
        out, buffers = nn.call_with_state(model, params, buffers, x)
        return (out[0] if isinstance(out, tuple) else out).sin().mean(), buffers

    def train(params, key):
        def step(carry, x):
            params, state, buffers = carry
            (value, buffers), grads = tdfunc.value_and_grad(loss, has_aux=True)(params, buffers, x)
            return (*opt.step(params, grads, state), buffers), value

        with tdfunc.random.use(key):
            return tdfunc.scan(step, (params, opt.init(params), nn.buffers(model)), xs)

    keys = tdfunc.random.split(tdfunc.random.key(0))
    check(tdfunc.vmap(train), nn.init(MODULES[name], keys), keys, compile=True, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("training", [False, True])
def test_modules_called_directly(name, training):
    model, x, seen = MODULES[name]().train(training), torch.randn(2, 3, 4), []
    for run in (model, replayed(model)):
        torch.manual_seed(0)
        out = run(x)
        out = out[0] if isinstance(out, tuple) else out
        seen.append((out, torch.autograd.grad(out.sin().sum(), list(model.parameters()))))
    assert_close(*seen, rtol=1e-4, atol=1e-5)


def test_the_graph_of_a_scan_does_not_grow_with_its_length(monkeypatch):
    graphs, body = [], counted(lambda c, x: ((c * x).sin(), c))
    monkeypatch.setattr(choice, "compiled", lambda graph: graphs.append(graph) or choice.ReplayedProgram(graph))
    for length in (3, 300):
        tdfunc.jit(tdfunc.grad(lambda xs: tdfunc.scan(body, 1.0, xs)[1].sum()))(torch.ones(length))
    assert len(graphs[0].steps) == len(graphs[1].steps) and body.calls <= 6


@pytest.mark.parametrize(
    "step, message",
    [
        (lambda c, _: (c.set("x", c["x"].double()), None), "'x'.*float32.*float64"),
        (lambda c, _: (c.set("new", c["x"]), None), "'new'.*nothing"),
        (lambda c, _: (c.set("tag", "b"), None), "'tag'"),
        (lambda c, _: (c.unsqueeze(0), None), "batch size"),
        (lambda c, _: (c.set("missed", c["x"]), None), "optim.groups"),
    ],
)
def test_a_carry_that_changes_is_named(step, message):
    with pytest.raises(tdfunc.MismatchError, match=message):
        replayed(lambda c: tdfunc.scan(step, c, length=2))(freeze({"x": 1.0, "tag": "a"}))


@pytest.mark.parametrize("compile", [False, True])
def test_only_the_chosen_branch_runs(compile):
    def f(x, i):
        return tdfunc.cond(i < 2, lambda: (x[i].sqrt(), 1), lambda: (-x[0], 2))

    jitted = tdfunc.jit(tdfunc.value_and_grad(f, has_aux=True), compile=compile)
    for x, i, want in [([4.0, 4.0], 1, ((2, 1), [0, 0.25])), ([-4.0, -4.0], 9, ((4, 2), [-1, 0]))]:
        values, gradient = jitted(torch.tensor(x), torch.tensor(i))
        assert (tuple(map(float, values)), gradient.tolist()) == want


@eager_and_jit
def test_members_branch_and_stop_as_they_would_alone(wrap):
    def collatz(start):
        def step(t):
            n = tdfunc.cond(t["n"] % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, t["n"])
            return t.update(n=n, steps=t["steps"] + 1)

        return tdfunc.while_loop(lambda t: t["n"] != 1, step, freeze({"n": start, "steps": 0, "name": "run"}))

    steps = wrap(tdfunc.vmap(tdfunc.vmap(collatz)))(torch.tensor([[1, 6], [7, 8]]))["steps"]
    assert steps.tolist() == [[0, 8], [16, 3]]


def test_gradients_through_while_loop():
    root = tdfunc.vmap(tdfunc.grad(lambda x: tdfunc.while_loop(lambda x: x > 2, lambda x: (x - 2).sqrt(), x)))
    assert root(torch.tensor([1.0, 6.0])).tolist() == [1, 0.25]
    with pytest.raises(RuntimeError, match="max_steps"):
        replayed(root)(torch.tensor([1.0, 6.0]))


@eager_and_jit
@pytest.mark.parametrize(
    "fn, message",
    [
        (lambda x: tdfunc.cond(x > 0, lambda: x, lambda: x.double()), "float32.*float64"),
        (lambda x: tdfunc.cond(x > 0, lambda: {"a": x}, lambda: {"b": x}), "'a'"),
        (lambda x: tdfunc.cond(x.expand(2) > 0, lambda: x, lambda: x), "one element"),
        (lambda x: tdfunc.while_loop(lambda c: c.sum() < 2, lambda c: c.expand(2), x), r"\[2\]"),
        (lambda x: tdfunc.scan(lambda c, i: (c, i), x, range(3)), "torch.arange"),
        (lambda x: tdfunc.scan(lambda c, i: (c, i), x), "length="),
        (lambda x: tdfunc.scan(lambda c, i: (c, i), x, x[None], length=2), "length=2"),
    ],
)
def test_bad_control_flow(wrap, fn, message):
    with pytest.raises(ValueError, match=message):
        wrap(tdfunc.vmap(fn))(torch.ones(3))


GRADIENTS = {
    "backward": lambda f, w: torch.autograd.grad(f(w := w.clone().requires_grad_()), w)[0],
    "vmap of grad": lambda f, w: tdfunc.vmap(tdfunc.grad(f), randomness="different")(w),
    "grad of vmap": lambda f, w: tdfunc.grad(lambda w: tdfunc.vmap(f, randomness="different")(w).sum())(w),
    "torch.func": lambda f, w: torch.func.grad(f)(w),
    "second order": lambda f, w: tdfunc.grad(lambda w: tdfunc.grad(f)(w).sin().sum())(w),
}


@pytest.mark.parametrize("how", GRADIENTS)
def test_checkpoint_changes_no_gradient_and_no_draw(how):
    def gradient(around):
        def loss(w):
            def block(x):
                inner = around(lambda x: torch.nn.functional.dropout(x * w, 0.3).exp())(x)
                return (inner + tdfunc.grad(lambda y: (y * y * w).sum())(x)).relu_().mul(w).sin()

            return around(block)(around(block)(w.cos())).sum()

        torch.manual_seed(0)
        return GRADIENTS[how](loss, torch.randn(3, 5)), torch.rand(1)

    assert_close(gradient(tdfunc.checkpoint), gradient(lambda f: f))


class Storages(TorchDispatchMode):
    """Notes the storages that operations make, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.alive = WeakIdKeyDictionary()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor):
            self.alive[out.untyped_storage()] = True
        return out


@pytest.mark.parametrize("how", ["backward", "vmap of grad", "grad of vmap"])
def test_checkpoint_keeps_only_inputs(how):
    def kept(around):
        def loss(x):
            with Storages() as storages:
                for _ in range(4):
                    x = around(lambda x: x.sin().exp().sin().exp().sin())(x)
            counts.append(len(storages.alive))
            return x.sum()

        counts = []
        GRADIENTS[how](loss, torch.ones(2, 3))
        return counts[0]

    gc.disable()
    try:
        assert kept(tdfunc.checkpoint) <= 5 and kept(lambda f: f) >= 12
    finally:
        gc.enable()


def test_checkpoint_notices_a_changed_input_and_updates_statistics_once():
    norm, x = torch.nn.BatchNorm1d(2), torch.randn(4, 2)
    tdfunc.checkpoint(lambda x: norm(x).exp())(x).sum().backward()
    assert_close(norm.running_mean, x.mean(0) / 10)
    loss = tdfunc.checkpoint(lambda: (norm.weight + x).exp().sum())()
    x.add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()
