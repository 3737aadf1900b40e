"""The back end for GPUs: compiled by inductor on each device that is here, and captured with a stand-in for CUDA."""

import pathlib
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from cuda_stand_in import Cuda
from hypothesis import given
from hypothesis import strategies as st

import tdfunc
from tdfunc import debug, random
from tdfunc.backends import choice
from tdfunc.backends.device import machine, pieces
from tdfunc.graph import operations
from tdfunc.graph.steps import Buffer, View
from tdfunc.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error:tdfunc.jit")
aten = torch.ops.aten
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@pytest.fixture
def cuda(monkeypatch):
    """Makes the back end capture, without Triton."""
    monkeypatch.setattr(machine, "_can_compile_for", lambda device_type: False)
    return Cuda(monkeypatch)


def jit(fn):
    return tdfunc.jit(fn, backend="inductor")


def experiment(key, table, length=70):
    def step(carry, row):
        a, b, buffer, t = carry
        debug.check(a.isfinite().all(), "lost at {t}", t=t)
        a = tdfunc.cond(a.sum() > 0, lambda: a * table[t % 3], lambda: -a) + row
        return (b, a.tanh(), buffer.index_put((t % 5,), a), t + 1), a.sum()

    rows = random.normal(key, (length, 2))
    return tdfunc.scan(step, (rows[0], rows[1], rows[:5] * 0, key[0] * 0), rows, reverse=True)


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_runs_an_experiment_and_survives_a_bad_index(device):
    def f(keys, table, i):
        return tdfunc.vmap(experiment, (0, None))(keys, table[i])

    jitted, keys = jit(f), random.split(random.key(0), 3).to(device)
    table, i = torch.randn(4, device=device), torch.tensor([3, -1, 0], device=device)
    for own in (keys, keys + 1, keys):
        assert_close(jitted(own, table, i), f(own, table, i), rtol=1e-4, atol=1e-5)
    with pytest.raises(IndexError, match=r"table\[i\]"):
        jitted(keys, table, i + 1)
    assert_close(jitted(keys, table, i), f(keys, table, i), rtol=1e-4, atol=1e-5)


@given(st.data())
def test_a_view_is_read_and_written_as_by_strides(data):
    order, shape = data.draw(st.permutations(range(3))), (2, 3, 4)
    x = torch.arange(24.0).view([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(3)])
    sizes = data.draw(st.lists(st.integers(1, 3), max_size=3))
    strides = [data.draw(st.sampled_from([0, 1, 2, 3, 4, 6, 12])) for _ in sizes]
    reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if reach < 24:
        buffer = Buffer(x.dtype, x.device, shape, x.stride())
        place = tuple(sizes), tuple(strides), data.draw(st.integers(0, 23 - reach))
        assert torch.equal(pieces.read({buffer: x.contiguous()}, View(buffer, *place)), x.as_strided(*place))
        if x.as_strided(*place).unique().numel() == x.as_strided(*place).numel():
            value = torch.randn(sizes)
            found = pieces.call_own_operation(operations.overwrite, (x.contiguous(), value, *place), [buffer])
            assert torch.equal(found, operations.overwrite(x, value, *place))


def test_a_loop_of_any_length_is_a_few_captures_and_one_wait(cuda, monkeypatch):
    waits, wait_for = [], machine._Machine._wait_for
    monkeypatch.setattr(machine._Machine, "_wait_for", lambda *args: waits.append(None) or wait_for(*args))
    key, table, captures = random.key(0), torch.randn(3), []
    for length in (70, 198):
        before = cuda.captures
        assert_close(jit(experiment)(key, table, length), experiment(key, table, length))
        captures.append(cuda.captures - before)
    assert captures[0] == captures[1] > 0 and len(waits) == 2 and cuda.current is cuda.default


def test_inputs_are_read_in_place_until_they_move(cuda):
    data = torch.arange(3.0)

    def f(x):
        return tdfunc.scan(lambda c, _: (c * x + data, None), x, length=3)[0]

    jitted, x, results = jit(f), torch.ones(3), []
    for change in [lambda: x] * 3 + [lambda: x.add_(1), lambda: data.numpy().fill(5) or x] + [lambda: x + 1] * 4:
        results.append((jitted(argument := change()), f(argument)))
    assert_close(*zip(*results, strict=True))
    assert cuda.captures == 2


def test_while_loops_large_branches_callbacks_and_backward(cuda):
    def f(x):
        def step(y):
            debug.callback(seen.append, y.sum())
            return tdfunc.cond(y[0] > 4, lambda: tdfunc.scan(lambda c, _: (c * x, None), y, length=2)[0], lambda: y * x)

        return tdfunc.while_loop(lambda y: y[0] < 1000, step, x, max_steps=50).sum()

    found, jitted = [], jit(f)
    for run in (f, jitted, jitted, jitted):
        seen, x = [], torch.tensor([1.5, 1.1], requires_grad=True)
        found.append((torch.autograd.grad(run(x), x), seen))
    assert_close(found[1:], found[:1] * 3)
    assert cuda.replays > 10


def test_draws_from_torchs_generator_are_those_of_an_eager_run(cuda):
    def f(x):
        return tdfunc.scan(lambda c, _: (F.dropout(c, 0.2) + torch.rand(2), c), x, length=40), torch.rand(1)

    found = []
    for run in (f, jit(f)):
        torch.manual_seed(0)
        found.append([run(torch.ones(2)) for _ in range(3)])
    assert_close(*found)


FAILURES = {
    "index": (lambda i: torch.ones(3)[i], IndexError),
    "write": (lambda i: torch.ones(3).index_add(0, i[None], torch.ones(1)), IndexError),
    "embedding": (lambda i: tdfunc.grad(lambda w: F.embedding(i, w).sum())(torch.ones(3, 2)), IndexError),
    "loss": (lambda i: tdfunc.grad(F.cross_entropy)(torch.ones(3), i), IndexError),
    "division": (lambda i: 6 // (3 - i), RuntimeError),
    "distribution": (lambda i: torch.distributions.Normal(0.0, 3.0 - i).entropy(), ValueError),
    "matrix": (lambda i: torch.linalg.cholesky(torch.eye(2) * (3 - i)), torch.linalg.LinAlgError),
    "check": (lambda i: debug.check(i < 3, "{i} is too many", i=i), tdfunc.CheckError),
}


@pytest.mark.parametrize("name", FAILURES)
def test_the_first_failure_is_raised_and_only_where_its_branch_is_taken(cuda, name):
    fail, error = FAILURES[name]

    @jit
    def f(rows, limit):
        def step(_, i):
            return None, tdfunc.cond(i < limit, fail, lambda i: fail(i * 0), i)

        return tdfunc.scan(step, None, rows)[1]

    rows = torch.tensor([0, 1, 2] * 12 + [3, 4])
    good = f(rows, torch.tensor(3))
    with pytest.raises(error, match="3 is too many, in step 36" if name == "check" else None):
        f(rows, torch.tensor(9))
    assert_close(f(rows, torch.tensor(3)), good)


def test_nothing_is_called_back_after_a_failure_and_an_endless_loop_ends(cuda):
    def step(i):
        debug.callback(seen.append, torch.ones(2)[i])
        return i + 1

    seen = []
    with pytest.raises(IndexError):
        jit(lambda i: tdfunc.while_loop(lambda i: i >= 0, step, i))(torch.tensor(0))
    assert len(seen) == 2


@pytest.mark.parametrize(
    "fault, reason", [("waiting_operations", "not permitted"), ("lost_operations", "other values")]
)
def test_a_capture_that_fails_or_differs_is_not_used(cuda, fault, reason):
    def f(x):
        return tdfunc.scan(lambda c, _: (c.sin() + 1, c), x, length=60)

    getattr(cuda, fault).add(aten.sin.default)
    with pytest.warns(UserWarning, match=f"without a CUDA graph.*{reason}"):
        assert_close(jit(f)(torch.ones(2)), f(torch.ones(2)))
    assert cuda.current is cuda.default and cuda.capturing is None


def test_a_call_inside_the_users_capture_starts_no_other(cuda):
    plain, checked = jit(lambda x: x.sin()), jit(lambda x: debug.check(x > 0, "no") or x.sin())
    cuda.capturing = object()
    assert [plain(torch.zeros(())) for _ in range(3)] == [0] * 3 and not cuda.captures
    with pytest.raises(RuntimeError, match="your own CUDA graph capture"):
        checked(torch.ones(()))


def test_a_callback_may_call_the_same_function_in_another_thread(cuda):
    def again(x):
        if x < 2:
            thread = threading.Thread(target=lambda: inner.append(f(x + 1)))
            thread.start(), thread.join()

    f, inner = jit(lambda x: debug.callback(again, x) or x * 10), []
    assert f(torch.tensor(0)) == 0 and inner == [20, 10]


def test_a_progress_bar_does_not_wait_at_each_step(cuda, capfd):
    jit(lambda x: tdfunc.scan(lambda c, _: (c + 1, None), x, length=100, progress=True)[0])(torch.zeros(()))
    assert "100/100" in capfd.readouterr().err and 0 < cuda.replays < 20


def test_without_triton_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(machine.importlib.util, "find_spec", lambda name: None)
    with pytest.warns(UserWarning, match="Install the package triton"):
        assert not machine._can_compile_for.__wrapped__("cuda")


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU build cannot index a fake CUDA tensor")
def test_layers_trace_with_fake_cuda_tensors_and_never_make_the_host_wait():
    script = pathlib.Path(__file__).with_name("fake_cuda_programs.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout.split() == ["traced"] * 5, done.stderr[-2000:]


def test_it_is_the_default_on_cuda():
    assert choice.BACKENDS["inductor"].default_on == "cuda"
