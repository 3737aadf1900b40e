"""`nn.parameters`, `nn.buffers`, `nn.call` and `nn.call_with_state`."""

import collections
import contextlib
import copy
import gc
import threading
import warnings
import weakref

import pytest
import torch
from nn_zoo import LAYERS, REFERENCES, Net, build, flat, hooked, loop, mlp, referring, score, tied
from torch import nn
from torch.testing import assert_close

import tdfunc
from tdfunc.nn import buffers, call, call_with_state, parameters

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_outputs_gradients_and_buffers_match_separate_modules(kind, mapped):
    make, draw = LAYERS[kind]
    template, *members = build(make)
    inputs, before = [draw() for _ in members], copy.deepcopy(template.state_dict())
    params, state = [tdfunc.stack([get(member) for member in members]) for get in (parameters, buffers)]
    given = state.clone()

    def loss(p, b, x):
        output, b = call_with_state(template, p, b, x)
        return score(output), (output, b)

    run = tdfunc.grad(loss, has_aux=True) if not params.is_empty() else lambda p, b, x: (p, loss(p, b, x)[1])
    if mapped:
        grads, (output, new) = tdfunc.vmap(run)(params, state, torch.stack(inputs))
    else:
        output, new = tdfunc.pytree.map(
            lambda *xs: torch.stack(xs), *[loss(*row)[1] for row in zip(params, state, inputs, strict=True)]
        )
        grads = tdfunc.stack([run(*row)[0] for row in zip(params, state, inputs, strict=True)])
    want_output, want_grads, want_buffers = loop(members, inputs)
    assert_close(output, want_output)
    assert_close({key: flat(grads)[key] for key in want_grads}, want_grads)
    assert_close(flat(new), want_buffers)
    assert_close((template.state_dict(), flat(state)), (before, flat(given)), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["conv", "gru", "lstm cell", "encoder, eval", "tied"])
def test_per_sample_gradients(kind):
    make, draw = LAYERS[kind]
    (net,), inputs = build(make, 1), [draw() for _ in range(3)]
    gradient = tdfunc.grad(lambda p, x: score(call(net, p, x)))
    grads = tdfunc.vmap(gradient, in_dims=(None, 0))(parameters(net), torch.stack(inputs))
    assert_close(flat(grads), loop([copy.deepcopy(net) for _ in inputs], inputs)[1])


@pytest.mark.parametrize("in_dims", [(0, None), (0, 0), (0, 1), (1, None), (None, 0)])
def test_linear_layers_under_nested_maps(in_dims):
    members = [build(mlp, 2) for _ in range(2)]
    params, x = tdfunc.stack([tdfunc.stack([parameters(m) for m in row]) for row in members]), torch.randn(2, 2, 2, 4)
    params, x = params[0] if in_dims[0] is None else params, x.double()

    def both(run):
        return tdfunc.vmap(tdfunc.vmap(run, (0, None)), in_dims)(params, x)

    want = both(lambda p, x: torch.func.functional_call(members[0][0], flat(p), x))
    got = both(lambda p, x: call(members[0][0], p, x))
    assert_close(got, want)


def test_trees_are_detached_shared_and_list_ties_once():
    net = tied()
    params = parameters(net, copy=False)
    assert list(flat(params)) == [name for name, _ in net.named_parameters()] == ["0.weight", "1.bias"]
    assert not params.requires_grad and params["0", "weight"].data_ptr() == net[0].weight.data_ptr()


FORMS = {
    "mutable": lambda p: p.thaw(),
    "packed": tdfunc.pack,
    "nested dict": lambda p: p.to_dict(),
    "dotted dict": flat,
    "tuple keys": lambda p: dict(p.items(True, True)),
    "module": tdfunc.nn.TensorDictParams,
}


@pytest.mark.parametrize("form", FORMS)
def test_parameters_come_in_any_form(form):
    net, other, x = mlp(), mlp(), torch.randn(4)
    assert_close(call(net, FORMS[form](parameters(other)), x), other(x))


@pytest.mark.parametrize("form", ["mutable", "packed"])
def test_new_buffers_keep_their_form(form):
    net = nn.BatchNorm1d(2)
    given = FORMS[form](buffers(net))
    _, new = call_with_state(net, {}, given, torch.randn(3, 2))
    assert (type(new), type(new._data), new["num_batches_tracked"]) == (type(given), type(given._data), 1)


def test_missing_entries_are_the_modules_own_and_get_gradients():
    net, x = nn.Linear(2, 1), torch.ones(2)
    call(net, {"bias": torch.zeros(1)}, input=x).backward()
    assert_close(net.weight.grad, x[None])
    assert net.bias.grad is None


def test_a_tie_holds_through_any_of_its_keys():
    net, other, x = tied(), tied(), torch.arange(3)
    assert_close(call(net, {"1": parameters(other[1])}, x), other(x))
    assert_close(call(net, tdfunc.from_module(other).detach(), x), other(x))
    assert_close(tdfunc.vmap(lambda p: call(net, p, x))(tdfunc.from_modules(net, other))[1], other(x))


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"1": {"wieght": torch.ones(1)}}, KeyError, r"\('1', 'wieght'\).*Linear.*'weight', 'bias'"),
        ({"1": torch.ones(1)}, TypeError, "'1' must be a tree"),
        ({"1": {"bias": "zeros"}}, TypeError, r"\('1', 'bias'\) must be a tensor"),
        ({"1.bias": torch.ones(3, 7)}, ValueError, r"\('1', 'bias'\).*\[3, 7\].*vmap"),
        ({"0.weight": torch.ones(7, 4), "1.weight": torch.ones(7, 4)}, ValueError, r"\('0', 'weight'\) and \('1', "),
        (torch.ones(1), TypeError, "nn.parameters"),
    ],
)
def test_bad_parameters_are_named(params, error, message):
    with pytest.raises(error, match=message):
        call(tied(), params, torch.arange(3))


def test_modules_without_python_tensors_are_refused():
    lazy = nn.Sequential(nn.LazyLinear(2))
    for attempt in (lambda: parameters(lazy), lambda: call(lazy, {}, torch.ones(2))):
        with pytest.raises(ValueError, match=r"\('0', 'weight'\).*lazy"):
            attempt()
    if not hasattr(torch.jit, "script"):
        return
    with warnings.catch_warnings(action="ignore"), pytest.raises(TypeError, match="unscripted"):
        call(torch.jit.script(nn.Linear(2, 2)), {}, torch.ones(2))


@pytest.mark.parametrize("kind", REFERENCES)
def test_references_to_itself_follow_the_given_weights(kind):
    (net, other), x = [referring(*REFERENCES[kind]) for _ in range(2)], torch.randn(2, 4)
    with torch.compiler.set_stance("force_eager"):
        before, want = net(x), other(x)
    assert_close(call(net, parameters(other), x), want)
    assert_close(tdfunc.nn.Ensemble([net, other])(x), torch.stack([before, want]))
    with torch.compiler.set_stance("force_eager"):
        assert_close(net(x), before)


def test_a_hook_that_names_the_module_as_a_global():
    scope = {"net": mlp()}
    net, x = scope["net"], torch.randn(4)
    net.register_forward_hook(eval("lambda module, args, out: net[2].bias", scope))
    assert_close(call(net, {"2.bias": x}, x), x)


@pytest.mark.parametrize(
    ("store", "use"),
    [
        (lambda net: net.layer.weight.T, lambda held, x: x @ held),
        (lambda net: net.layer.weight.data, lambda held, x: nn.functional.linear(x, held)),
        (lambda net: net.layer.weight * 2, lambda held, x: held.sum()),
        (lambda net: [net.layer.weight.T], lambda held, x: x @ held[0]),
        (lambda net: {"cached": net.layer.weight * 2}, lambda held, x: x @ held["cached"].T),
        (lambda net: lambda x, w=net.layer.weight.data: x @ w.T, lambda held, x: held(x)),
        (lambda net: collections.deque([net.layer]), lambda held, x: held[0](x)),
        (lambda net: [weakref.proxy(net.layer)], lambda held, x: held[0](x)),
    ],
)
def test_what_cannot_be_rebound_is_refused_by_name(store, use):
    net = referring(store, use)
    with pytest.raises(TypeError, match="Net.held"):
        call(net, parameters(net).clone(), torch.randn(4))


def test_hooks_still_reach_what_they_collect_into():
    net, seen = mlp(), []
    net[0].register_forward_hook(lambda layer, args, out: seen.append(out + net[2].bias.sum()))
    for i in range(2):
        net(torch.ones(4))
        call(net, parameters(net) * i, torch.ones(4))
    assert len(seen) == 4


def test_nothing_that_forward_does_reaches_the_module():
    def run(self, x):
        self.cache["w"] = self.note = self.layer.weight
        self.steps += 1
        self.register_buffer("late", x, persistent=False)
        self.layer.register_forward_hook(lambda *_: 1 / 0)
        self.eval()
        self.table(torch.arange(2))
        return self.layer(x)

    net = Net(run, layer=nn.Linear(2, 2), cache={}, steps=torch.zeros(()), table=nn.Embedding(2, 9, max_norm=0.1))
    before, names = copy.deepcopy(net.state_dict()), dir(net)
    with pytest.raises(ZeroDivisionError):
        call(net, parameters(net), torch.ones(2))
    assert (net.cache, net.steps, net.layer.training, dir(net)) == ({}, 0, True, names)
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    net.layer(torch.ones(2))


def test_threads_and_nested_calls_do_not_meet():
    barrier, results = threading.Barrier(3, timeout=10), {}

    def run(self, x):
        if x.ndim:
            barrier.wait()
            return self.w + call(net, {"w": self.w * 10}, x[0]) + self.w
        return self.w

    net = Net(run, w=nn.Parameter(torch.tensor(0.0)))

    def work(i):
        results[i] = call(net, {"w": torch.tensor(float(i))}, torch.ones(1)).item()

    threads = [threading.Thread(target=work, args=(i,)) for i in (1, 2)]
    for thread in threads:
        thread.start()
    barrier.wait()
    assert net.w == 0
    for thread in threads:
        thread.join()
    assert results == {1: 12, 2: 24}


def test_changes_to_the_module_show_in_the_next_call():
    net, x = mlp(), torch.randn(4)
    call(net, {}, x)
    net[1], net[2] = nn.ReLU(), hooked()[2]
    net.register_forward_hook(lambda *args: -args[2])
    assert_close(call(net, parameters(net), x), net(x))


def test_copies_are_freed_without_the_garbage_collector():
    net, copies = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4), nn.GRUCell(4, 2)), []
    for layer in net:
        layer.register_forward_hook(lambda layer, *_: copies.append(weakref.ref(layer)))
    gc.disable()
    try:
        tdfunc.vmap(lambda p: call(net, p, torch.randn(3, 4)), randomness="same")(parameters(net).expand(2))
        assert [ref() for ref in copies] == [None] * 3
    finally:
        gc.enable()


def _normal(net):
    return torch.distributions.Normal(0.0, net.layer.bias.exp())


@pytest.mark.parametrize(
    ("store", "use"),
    [
        (_normal, lambda held, x: held.log_prob(x[:3])),
        (lambda net: [torch.distributions.Independent(_normal(net), 1)], lambda held, x: held[0].log_prob(x[:3])),
        (lambda net: net.layer.weight.matmul, lambda held, x: held(x)),
    ],
)
def test_objects_that_hold_the_old_weights_are_refused_by_name(store, use):
    net = referring(store, use)
    with pytest.raises(TypeError, match="Net.held"):
        call(net, parameters(net), torch.ones(4))


def test_a_hook_still_reaches_a_list_of_earlier_activations():
    net, seen = mlp(), []
    net[0].register_forward_hook(lambda _, args, out: seen.append(out))
    net(torch.ones(4)), call(net, parameters(net), torch.ones(4))
    assert len(seen) == 2


@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_backward_hooks_that_forward_registers_go_with_the_copy(register):
    def run(self, x):
        getattr(self.layer, register)(lambda *_: seen.append(1))
        return self.layer(x)

    net, seen, x = Net(run, layer=nn.Linear(4, 1)), [], torch.ones(4, requires_grad=True)
    call(net, {}, x).backward()
    assert seen == [1] and not net.layer._backward_hooks and not net.layer._backward_pre_hooks


WRITES = {
    "method": lambda w: w.clamp_(-0.5, 0.5),
    "data": lambda w: w.data[0].zero_(),
    "assigned data": lambda w: setattr(w, "data", w * 0),
    "initializer": nn.init.normal_,
    "out": lambda w: torch.neg(w, out=w),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_forward_that_writes_into_a_parameter_is_refused(write):
    class Clipped(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                write(self.weight)
            return super().forward(x.relu_())

    module, params = Clipped(1, 1), tdfunc.freeze({"weight": torch.ones(1, 1)})
    before = module.weight.item()
    for given in (params, {}):
        with pytest.raises(RuntimeError, match="writes into a parameter such as 'weight'"):
            tdfunc.nn.call(module, given, torch.ones(1))
    with pytest.raises(RuntimeError, match="writes into a parameter"):
        tdfunc.vmap(lambda row: tdfunc.nn.call(module, row, torch.ones(1)))(params[None])
    assert (params["weight"].item(), module.weight.item()) == (1, before)


def test_a_backward_hook_is_not_skipped_under_vmap():
    layer, x = nn.Linear(2, 2), torch.ones(2, 2, requires_grad=True)
    layer.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 0,))
    with pytest.raises(RuntimeError, match="autograd.Function"):
        tdfunc.vmap(lambda row: tdfunc.nn.call(layer, {}, row))(x)


def test_a_compiled_forward_writes_into_a_copy_of_its_parameter():
    class Clipped(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                self.weight.clamp_(-0.5, 0.5)
            return super().forward(x)

    module, params = Clipped(1, 1, bias=False), tdfunc.freeze({"weight": torch.ones(1, 1)})
    run = torch.compile(lambda p: tdfunc.nn.call(module, p, torch.ones(1)), backend="aot_eager")
    with contextlib.suppress(RuntimeError):  # an older torch runs the call uncompiled, which refuses the write
        assert run(params).item() == 0.5
    assert params["weight"].item() == 1


def test_a_gradient_hook_of_the_module_is_not_bypassed():
    layer, x = nn.Linear(1, 1), torch.ones(1)
    layer.weight.register_hook(lambda grad: grad * 0)
    params = tdfunc.nn.parameters(layer)
    assert tdfunc.nn.call(layer, params, x) == layer(x)
    with pytest.raises(ValueError, match="'weight' has a gradient hook"):
        tdfunc.grad(lambda p: tdfunc.nn.call(layer, p, x).sum())(params)
    tdfunc.nn.call(layer, {"weight": layer.weight * 2}, x).backward()
    assert layer.weight.grad.item() == 0


@pytest.mark.parametrize("register", ["register_forward_hook", "register_full_backward_hook"])
def test_what_a_hook_stores_beside_a_layer_is_not_lost(register):
    class Probe:
        def __init__(self, layer):
            self.layer, self.last = layer, None
            getattr(layer, register)(self.keep)

        def keep(self, layer, inputs, output):
            self.last = output

    with pytest.raises(RuntimeError, match="a Probe that also refers to the module"):
        tdfunc.nn.call(Probe(nn.Linear(1, 1)).layer, {}, torch.ones(1))
