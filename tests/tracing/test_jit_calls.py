"""Signatures, staleness, aliasing and errors: what `jit` does around a graph."""

import copy
import dataclasses
import functools
import gc
import pickle
import subprocess
import sys
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from jit_checks import check, counted, replayed

import tdfunc
from tdfunc import freeze, nn
from tdfunc.testing import assert_close

both_backends = pytest.mark.parametrize("compile", [False, True], ids=["replayed", "compiled"])


class Record(tdfunc.TensorClass):
    x: torch.Tensor
    unit: str = "m"


@dataclasses.dataclass
class Plain:
    x: torch.Tensor
    scale: float = 2.0


def test_every_kind_of_tree_and_container_goes_in_and_out():
    tree = freeze({"a": torch.randn(3, 2), "s": (torch.ones(3), {"b": torch.arange(3)}), "w": ["x", "y", "z"]}, [3])
    values = [tree.rename("row"), tree.thaw(), tdfunc.pack(tree), Record(torch.ones(3), batch_size=[3])]
    got = check(lambda trees, more: ([t.flip(0) for t in trees], more), values, {"k": (None, "text", 1.5)})
    assert list(map(type, got[0])) == list(map(type, values))
    check(copy.deepcopy, tree.exclude("w"))
    plain = replayed(lambda p: Plain(p.x * p.scale))
    assert [plain(Plain(torch.ones(1), scale)).x.item() for scale in (2.0, 3.0)] == [2, 3]


@pytest.mark.parametrize(
    "first, second",
    [(1, 1.0), (1, True), (0.0, -0.0), ((1,), (1.0,)), (np.float32(1), np.float64(1)), (np.ones(2), np.zeros(2))],
)
def test_values_that_compare_equal_are_different_signatures(first, second):
    describe = replayed(lambda value, tree: repr(value) + repr(tree["c"]))
    for value in (first, second):
        assert describe(value, freeze({"c": tdfunc.NonTensorData(first)})) == repr(value) + repr(first)
        assert describe(first, freeze({"c": tdfunc.NonTensorData(value)})) == repr(first) + repr(value)


def test_other_values_are_no_new_signature():
    body, x = counted(lambda x, nan: x * 2), torch.randn(3, 3)
    f = tdfunc.jit(body)
    for given in (x, x + 1, torch.randn(7, 3)[4:], torch.complex(x, x).conj().imag):
        assert_close(f(given, float("nan")), given * 2)
    assert body.calls == 1


def test_modes_are_part_of_the_signature():
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    f = replayed(lambda x: (layer(x), torch.ones(1)))
    assert f(x)[0].requires_grad
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu", torch.bfloat16), torch.device("meta")):
        with mode:
            got, want = f(x), f.__wrapped__(x)
        assert_close(got, want)
        assert got[0].requires_grad == want[0].requires_grad


@pytest.mark.parametrize("functional", [False, True])
def test_the_mode_of_a_module_that_is_found_only_while_running_is_followed(functional):
    get = functools.cache(lambda: torch.nn.Dropout(0.5))
    body = counted(lambda x: nn.call(get(), {}, x) if functional else get()(x))
    f, x = replayed(body), torch.ones(100)
    for training in (True, False, True, False):
        get().train(training)
        assert torch.equal(f(x), x) != training
    assert body.calls == 2


def test_a_changing_variable_is_named_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr("tdfunc.transforms.jit.MAX_SIGNATURES", 3)
    step, body = 0, counted(lambda x, size: x[:size] * step)
    f = replayed(body)
    with pytest.warns(UserWarning, match="because step keeps"):
        for step in range(10):
            assert f(torch.ones(9), 1) == step
    with pytest.warns(UserWarning, match="argument size"):
        for size in [*range(2, 10), 1]:
            f(torch.ones(9), size)
    assert body.calls == 19


@both_backends
def test_results_are_fresh(compile):
    f, x = tdfunc.jit(lambda x: (torch.tensor([1.0, 2.0]), torch.zeros(2), x.clone()), compile=compile), torch.zeros(2)
    for result in f(x):
        result += 10
    assert_close(f(x), f.__wrapped__(torch.zeros(2)))


@both_backends
def test_writes_into_closed_over_tensors_land(compile):
    ours, theirs = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    f = tdfunc.jit(ours, compile=compile)
    for x in torch.randn(3, 5, 2):
        for module in (f, theirs):
            (module(x) * x).sum().backward()
    assert_close([ours.state_dict(), ours.weight.grad], [theirs.state_dict(), theirs.weight.grad])


@both_backends
def test_the_global_generator_gives_the_eager_draws_and_gradients(compile):
    def f(x):
        torch.rand(3)
        noisy = tdfunc.scan(lambda c, row: (torch.nn.functional.dropout(c + row, 0.5).sin(), None), x[0], x)[0]
        return (noisy * torch.randn(8)).sum()

    x, seen = torch.randn(4, 8, requires_grad=True), []
    for run in (f, tdfunc.jit(f, compile=compile)):
        torch.manual_seed(1)
        seen.append([(loss := run(x), torch.autograd.grad(loss, x)) for _ in range(2)] + [torch.rand(1)])
    assert_close(*seen)


def test_backward_is_the_eager_one():
    class Flipped(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x.clone()), staticmethod(lambda ctx, g: -g)

    leaf = torch.tensor([0.0, 2.0], dtype=torch.float64, requires_grad=True)
    leaf.register_hook(lambda g: g * 2)

    def gradients(wrap):
        derived = leaf * 3
        first, _ = wrap(lambda x: (Flipped.apply(x * derived * leaf + x).sum(), x.sqrt()))(leaf)
        return torch.autograd.grad(first, leaf)  # the unused root has an infinite slope

    assert_close(gradients(replayed), gradients(lambda f: f))
    looped = replayed(lambda x: tdfunc.scan(lambda c, row: ((c * row).sin(), c), x, x.expand(3, 2))[1])
    assert torch.autograd.gradgradcheck(looped, torch.randn(2, dtype=torch.float64, requires_grad=True))


def test_threads_share_one_trace():
    body = counted(lambda x: tdfunc.scan(lambda c, _: ((c + x).sort()[0], None), x, length=50)[0])
    f, xs = tdfunc.jit(body), torch.randn(40, 16)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(f, xs))
    assert body.calls == 1
    assert_close(results, [body(x) for x in xs])


def test_it_runs_inline_under_other_transforms():
    f, x = tdfunc.jit(lambda x: x.sin().sum()), torch.randn(3)
    assert_close(torch.compile(f, backend="eager", fullgraph=True)(x), x.sin().sum())
    assert_close(torch.func.jacfwd(f)(x), x.cos())
    check(tdfunc.vmap(tdfunc.grad(f)), x)


def store_gradient(x):
    (x * 2).sum().backward()
    return x


@pytest.mark.parametrize(
    "fn, error, message",
    [
        (lambda x: x if x.sum() > 0 else -x, RuntimeError, r"x if x\.sum\(\) > 0(.|\n)*tdfunc\.cond"),
        (lambda x: x * CLOSED.item(), RuntimeError, "no values"),
        (lambda x: x * CLOSED.tolist()[0], RuntimeError, "no values"),
        (lambda x: x * np.asarray(CLOSED)[0], RuntimeError, "no values"),
        (lambda x: f"{x.sum():.2f}", RuntimeError, "no values"),
        (lambda x: x[x > 0], RuntimeError, r"x\[x > 0\](.|\n)*torch\.where"),
        (lambda x: x @ torch.ones(3), RuntimeError, "size|shape"),
        (lambda x: types.SimpleNamespace(y=x + 1), TypeError, "SimpleNamespace"),
        (lambda x: lambda: x, TypeError, "function that holds tensors"),
        (store_gradient, RuntimeError, "tdfunc.grad"),
        (lambda x: x - CLOSED.grad, RuntimeError, r"\.grad"),
        (lambda x: tdfunc.scan(lambda c, _: (c, CLOSED.add_(1)), x, length=2), RuntimeError, "writes into"),
    ],
)
def test_what_a_graph_cannot_do_is_refused(fn, error, message):
    with pytest.raises(error, match=message) as caught:
        replayed(fn)(torch.ones(2, requires_grad=True))
    assert len(caught.traceback) <= 6
    assert CLOSED.tolist() == [1]


CLOSED = torch.ones(1)


def test_strings_are_moved_but_not_read():
    flip = counted(lambda t: tdfunc.cat([t.flip(0), t[:1]]))
    f = replayed(flip)
    for words in (["a", "b"], ["c", "d"]):
        assert f(freeze({"w": words}, [2]))["w"].tolist() == [*words[::-1], words[0]]
    assert flip.calls == 1
    for read in (lambda t: t["w"] == "a", lambda t: t[0]["w"], lambda t: tdfunc.cat([t, freeze({"w": ["z"]}, [1])])):
        with pytest.raises(RuntimeError, match="inside tdfunc.jit"):
            replayed(read)(freeze({"w": ["a", "b"]}, [2]))


def collects(x):
    seen = []
    tdfunc.scan(lambda c, row: (seen.append(c + row) or seen[-1], None), x[0], x)
    return torch.stack(seen)


@pytest.mark.parametrize(
    "fn, argument",
    [
        (lambda t: t * 2, tdfunc.lazy_stack([{"r": torch.ones(n)} for n in (1, 2)])),
        (lambda x: x * 2, torch.eye(2).to_sparse()),
        (lambda x: x.as_strided([2], [1]) + 0, torch.arange(6.0)[::2]),
        (collects, torch.ones(3, 2)),
        (lambda x: torch.manual_seed(0) and torch.rand(3), None),
        (lambda x: torch.rand(3, generator=torch.Generator().manual_seed(1)), None),
        (lambda x: tdfunc.vmap(torch.rand_like, randomness="same", chunk_size=1)(x).diff(), torch.ones(2)),
    ],
)
def test_what_cannot_be_traced_runs_as_it_is_after_one_warning(fn, argument):
    f = replayed(fn)
    with pytest.warns(UserWarning, match="plain Python") as caught:
        f(argument)
        assert_close(f(argument), fn(argument))
    assert len(caught) == 1


def test_without_a_compiler_it_warns_once_and_runs(tmp_path):
    from torch._inductor import config

    with config.patch({"cpp.cxx": (None, str(tmp_path / "none"))}), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [tdfunc.jit(lambda x, n=n: x + n)(torch.zeros(())) for n in (1, 2)] == [1, 2]
    assert ["compiler" in str(each.message) for each in caught] == [True]


def test_a_second_process_finds_the_library_and_importing_loads_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    program = """
import sys, torch, tdfunc
assert not {"torch._dynamo", "torch._inductor"} & set(sys.modules)
assert tdfunc.jit(lambda x: tdfunc.scan(lambda c, _: ((c @ c).tanh() + x, c), x, length=9)[1].sum())(torch.eye(8)) > 0
"""
    stamps = []
    for _ in range(2):
        subprocess.run([sys.executable, "-c", program], check=True)
        stamps.append({path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.so")})
    assert stamps[0] == stamps[1] and len(stamps[0]) == 1


def test_an_endless_loop_can_be_interrupted():
    program = """
import signal, torch, tdfunc
f = tdfunc.jit(lambda x: tdfunc.while_loop(lambda x: x > 0, lambda x: x * 2, x))
f(torch.zeros(()))
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.1)
f(torch.ones(()))
"""
    assert (
        b"KeyboardInterrupt" in subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=100).stderr
    )


def test_values_that_follow_from_constants_can_be_read():
    def f(x):
        positions = torch.arange(len(x)) * torch.tensor(2)
        steps = [int(positions.diff().unique()[0]), *torch.arange(2).tolist()]
        return tdfunc.scan(lambda c, _: (c * steps[0] if (positions >= 0).all() else -c, None), x, length=2)[0].sum()

    check(tdfunc.vmap(f), torch.ones(2, 3))
    check(tdfunc.grad(lambda x: x[: int(torch.arange(3).sum() - 1)].sum()), torch.ones(3))
    with pytest.raises(RuntimeError, match="no values"):
        replayed(lambda x: x * torch.rand(()).item())(torch.ones(3))


@both_backends
def test_a_row_at_a_traced_position_is_a_view(compile):
    def f(table, i, j):
        table = table * 2
        row, corner = table[i], table[j][i]
        table[i][j] += 1
        table[:, j].mul_(3)
        row[:2].sub_(5)
        table[j] += table[i]
        return table, row, corner

    arguments = torch.randn(3, 3), torch.tensor(0), torch.tensor(-1)
    check(f, *arguments, compile=compile)
    check(tdfunc.grad(lambda *args: sum(x.sum() for x in f(*args))), *arguments, compile=compile)


def test_gradients_that_are_zeros_without_memory():
    w = torch.tensor([1.0, -2.0], requires_grad=True)
    assert not torch.autograd.grad(tdfunc.jit(torch.sin)(w).sgn().sum(), w)[0].any()


def test_constants_keep_their_values():
    def f(x):
        scratch, parts = np.zeros(300), []
        for i in range(3):
            scratch[:] = i
            parts.append(torch.tensor(scratch))
        grown = torch.full((2,), 0.1)
        for _ in range(30):
            grown = grown + 0.1 * grown * (1 - grown)
        return parts, grown, x / 2**63, torch.tensor([x, 0.1]), x.new_tensor([x, 0.1])

    got = check(f, torch.tensor(1e19, dtype=torch.float64), compile=True)
    assert got[3][1] == 0.1


@pytest.mark.parametrize("fn", [lambda x: x.to(torch.uint8) % 256, lambda x: torch.nn.functional.one_hot(x, 2)])
def test_values_that_torch_refuses_are_refused(fn):
    with pytest.raises((RuntimeError, ValueError)):
        tdfunc.jit(fn)(torch.tensor([2]))


@both_backends
def test_hessians_for_each_member(compile):
    def hessians(w):
        functions = [lambda x: (w * x).tanh().sum(), lambda x: (w.outer(w) @ x * 2).sin().sum() + x.prod()]
        return [torch.func.hessian(fn)(w.cos()) for fn in functions]

    check(tdfunc.vmap(hessians), torch.randn(3, 4, dtype=torch.float64), compile=compile)


@both_backends
def test_a_constant_has_no_tangent_even_beside_infinity(compile):
    def tangent(x, constant):
        return torch.func.jvp(lambda x: x * constant, (x,), (torch.ones(2),))[1]

    got = tdfunc.jit(tangent, compile=compile)(torch.tensor([1.0, torch.inf]), torch.tensor([2.0, 3.0]))
    assert got.tolist() == [2.0, 3.0]


def test_constants_can_be_read_after_loops_that_check_values():
    def log_prob(x):
        return torch.distributions.Normal(x, 1.0, validate_args=True).log_prob(x * 2)

    def f(x):
        x = tdfunc.scan(lambda c, _: (log_prob(c), None), x, length=2)[0]
        return log_prob(tdfunc.while_loop(lambda c: c.sum() < 0, torch.abs, x))

    check(f, torch.ones(2))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.bound = replayed(self.scale)

    def scale(self, x):
        return x * self.weight

    @replayed
    def forward(self, x):
        return self.bound(x)


@replayed
def decorated(x):
    return x + 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_module_with_jitted_methods_uses_its_own_weights(duplicate):
    net, x = Net(), torch.ones(())
    assert net(x) == net.bound(x) == 1
    other = duplicate(net)
    other.weight.data.fill_(5)
    assert [other(x), other.bound(x), duplicate(other.bound)(x), net(x)] == [5, 5, 5, 1]
    assert nn.call(net.scale, {"weight": x * 3}, x) == nn.call(net, {"weight": x * 3}, x) == 3
    assert nn.Ensemble([net, other])(x).tolist() == [1, 5]
    assert duplicate(decorated) is decorated and duplicate(replayed(torch.neg))(x) == -1


def test_a_decorated_function_of_a_script_goes_by_name_or_by_value(monkeypatch):
    cloudpickle = pytest.importorskip("cloudpickle")
    script = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    exec("import tdfunc\nK = 2\n@tdfunc.jit(compile=False)\ndef f(x): return x * K", vars(script))
    assert script.f(torch.ones(())) == 2
    assert all(pickle.loads(pickle.dumps(script.f, protocol)) is script.f for protocol in (2, 5))
    by_value = cloudpickle.dumps(script.f)
    del script.f, script.K
    assert pickle.loads(by_value)(torch.ones(())) == 2


def test_a_back_end_is_chosen_by_name():
    assert tdfunc.jit(backend="replay")(torch.neg)(torch.ones(())) == -1
    for options in ({"backend": "fast"}, {"backend": "native", "compile": False}):
        with pytest.raises(ValueError, match="backend"):
            tdfunc.jit(torch.neg, **options)


def test_traces_that_are_dropped_free_their_tensors(monkeypatch):
    monkeypatch.setattr("tdfunc.transforms.jit.MAX_SIGNATURES", 2)
    f, held = replayed(lambda holder: holder.x + 1), []
    for _ in range(6):
        holder = types.SimpleNamespace(x=torch.ones(1))
        held.append(weakref.ref(holder.x))
        f(holder)
    gc.collect()
    assert [ref() is None for ref in held] == [True] * 4 + [False] * 2
