"""`jit` beside JAX: the cost of a call, loops, the time to compile, and the memory of gradients."""

import sys
import time

import pytest
import torch
from processes import forget_peak, in_new_process, resident

import tdfunc

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def in_both(program, arguments, device):
    """`program(numpy, scan, vmap, grad)`, compiled by each library, as functions that return when it has finished."""
    import jax

    ours = tdfunc.jit(program(torch, tdfunc.scan, tdfunc.vmap, tdfunc.grad))
    theirs = jax.jit(program(jax.numpy, jax.lax.scan, jax.vmap, jax.grad))
    tree = tdfunc.freeze(arguments, device=device)
    arrays = jax.tree.map(lambda x: jax.numpy.asarray(x.numpy()), arguments)
    got, want = tdfunc.pytree.leaves(ours(tree)), jax.tree.leaves(theirs(arrays))
    torch.testing.assert_close([x.cpu() for x in got], [torch.tensor(x.tolist()) for x in want], rtol=1e-3, atol=1e-4)
    return {"tdfunc": lambda: ours(tree), "JAX": lambda: jax.block_until_ready(theirs(arrays))}, lambda: theirs(arrays)


@pytest.mark.parametrize("leaves", [3, 30])
def test_call(measure, device, leaves):
    def program(numpy, *_):
        return lambda tree: tree * 2 if numpy is torch else {key: x * 2 for key, x in tree.items()}

    sides, without_waiting = in_both(program, {f"x{i:02}": torch.ones(4) for i in range(leaves)}, device)
    measure(sides | {"JAX, not waiting": without_waiting}, "jit", f"a call with {leaves} small leaves")


@pytest.mark.parametrize("name", ["a model of 300 modules", "1,000 settings", "1,000 settings in OmegaConf"])
def test_call_with_python_state(measure, device, name):
    """Each call compares the Python state that the function closes over."""
    blocks = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()) for _ in range(100)]
    model, x = torch.nn.Sequential(*blocks).to(device).requires_grad_(False), torch.ones(1, 4, device=device)
    settings = {f"group{i}": {f"rate{j}": 2.0 for j in range(20)} for i in range(50)}
    if "OmegaConf" in name:
        settings = pytest.importorskip("omegaconf").OmegaConf.create(settings)
    fn = model if "model" in name else lambda x: x * settings["group1"]["rate1"]
    jitted = tdfunc.jit(fn)
    measure({"tdfunc": lambda: jitted(x), "eager": lambda: fn(x)}, "jit", f"a call that closes over {name}")


def recurrent_loss(numpy, scan, weight, xs):
    def step(h, x):
        h = numpy.tanh(numpy.tanh(h @ weight + x) @ weight)
        return h, (h * x).mean()

    return scan(step, numpy.zeros_like(xs[0]), xs)[1].mean()


@pytest.mark.parametrize("name", ["200 recurrent steps", "their gradient"])
def test_loops(measure, device, name):
    def program(numpy, scan, vmap, grad):
        def loss(weight, xs):
            return recurrent_loss(numpy, scan, weight, xs)

        return lambda tree: vmap(grad(loss) if name == "their gradient" else loss)(tree["weight"], tree["xs"])

    arguments = {"weight": torch.randn(8, 32, 32) / 8, "xs": torch.randn(8, 200, 16, 32)}
    measure(in_both(program, arguments, device)[0], "jit", name)


def gradient_through_time():
    return tdfunc.jit(tdfunc.grad(lambda weight, xs: recurrent_loss(torch, tdfunc.scan, weight, xs)))


def seconds_to_first_result(length):
    weight, xs, start = torch.randn(32, 32), torch.randn(length, 16, 32), time.perf_counter()
    gradient_through_time()(weight, xs)
    return time.perf_counter() - start


def test_compile_time(benchmark, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def run():
        for name, length in [("10 steps", 10), ("10,000 steps", 10_000), ("10,000 steps, second process", 10_000)]:
            benchmark.extra_info[f"seconds, {name}"] = in_new_process(seconds_to_first_result, length)

    benchmark.pedantic(run, rounds=1)


def peak_megabytes(name):
    """What a gradient adds to a process that has run it once on few rows, and so has loaded all code."""
    torch.set_num_threads(1)

    def block(x, weight):
        for _ in range(4):
            x = (x @ weight).tanh()
        return x

    def deep(weight, xs):
        h = xs[0]
        for x in xs:
            h = (tdfunc.checkpoint(block) if "checkpoint" in name else block)(h + x, weight)
        return h.mean()

    def scanned(weight, xs):
        return tdfunc.scan(lambda h, x: (block(h + x, weight), None), xs[0], xs)[0].mean()

    run, weight, xs = (
        tdfunc.grad(scanned if "scan" in name else deep),
        torch.randn(256, 256) / 16,
        torch.randn(50, 1024, 256),
    )
    run = tdfunc.jit(run) if "jit" in name else run
    run(weight, xs[:, :2])
    forget_peak()
    before = resident("VmRSS")
    run(weight, xs)
    return (resident("VmHWM") - before) / 1e6


@on_linux
def test_memory_of_gradients(benchmark, monkeypatch):
    """50 blocks of four layers. The 50 carries between them take 52 MB."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that freed tensors leave the process

    def run():
        for name in ["eager", "eager, checkpoint", "jit", "jit, checkpoint", "jit, scan"]:
            benchmark.extra_info[f"peak MB, {name}"] = in_new_process(peak_megabytes, name)

    benchmark.pedantic(run, rounds=1)
