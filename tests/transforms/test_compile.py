import io
import operator
from itertools import permutations

import pytest
import torch
from oracle import Pair
from torch._dynamo.testing import CompileCounter
from torch.utils import _pytree

import tdfunc
from tdfunc import TensorDict, freeze, nn, optim
from tdfunc.testing import assert_close


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def sample(form, rows=4):
    left, right = torch.randn(rows, 3), freeze({"y": torch.randn(rows, 2, 3), "z": torch.randn(rows, 2)}, [rows, 2])
    if form == "record":
        return Pair(left, right, batch_size=[rows])
    tree = freeze({"left": left, "right": right, "tag": "t"}, [rows], names=["row"])
    return {"frozen": freeze, "mutable": TensorDict, "packed": tdfunc.pack}[form](tree)


def loss(t):
    return (t["left"].sum() * t["right", "y"]).sin().sum()


OPERATORS = [getattr(operator, name) for name in "add sub mul truediv floordiv mod pow lt ge eq".split()]
PROGRAMS = {
    "index": lambda t: (t[0], t[1:], t[..., None], t[torch.tensor([1, -1])], t[[0, 1]]),
    "shape": lambda t: (
        t.reshape(-1, 1).squeeze(1),
        t.unsqueeze(0).transpose(0, 1),
        t.expand(2, -1),
        t.flip(0).repeat(2),
    ),
    "join": lambda t: (
        torch.stack([t, t], 1),
        tdfunc.cat([t, t]),
        torch.cat([t, t]),
        t.split([1, len(t) - 1]),
        tdfunc.pad(t, [1, 0]),
    ),
    "arithmetic": lambda t: (
        2 * t - t.exp() / t["left"][:, 0],
        t.lerp(t * t, 0.5),
        t.sum(0),
        t.mean("feature"),
        t.norm(reduce=True),
    ),
    "where": lambda t: (tdfunc.where(t["left"][:, 0] > 0, t, -t), torch.zeros_like(t), t.at[0].add(1)),
    "edit": lambda t: (
        t.copy().set(("right", "z"), t["right", "z"] + 1).exclude("left"),
        t.flatten_keys().unflatten_keys(),
        t.select(("right", "y")),
    ),
    "convert": lambda t: (
        t.double(),
        t.clone().detach(),
        t.to("cpu"),
        t.thaw().freeze(),
        t.to_dict(),
        [x for _, x in t["right"].items()],
    ),
    "construct": lambda t: (
        freeze({"a": {"b": t["left"]}}, [len(t)]),
        TensorDict(x=t["left"], batch_size=t.batch_size),
        Pair(t["left"], t["left"]),
    ),
    "chunk": lambda t: (t.chunk(2), t == t, freeze({"x": t["left"]}, "auto"), freeze({"x": [1.0, 2.0]}, [2])),
    "map": lambda t: (tdfunc.map(lambda a, b: a * b, t, t), _pytree.tree_map(torch.sin, t)),
    "tree_map of two": lambda t: _pytree.tree_map(torch.mul, t, t[:1]),
    "operators": lambda t: [op(a, b) for op in OPERATORS for a, b in permutations([t.abs(), t["left"][:, 0].abs()])],
    "vmap": lambda t: (tdfunc.vmap(lambda row: row * 2)(t), torch.vmap(lambda row: row * 2)(t)),
    "grad": lambda t: tdfunc.vmap(tdfunc.value_and_grad(lambda row: (loss(row), row), has_aux=True))(t),
    "flat": lambda t: (
        tdfunc.ravel(t)[1](tdfunc.ravel(t)[0] * 2),
        tdfunc.combine(*tdfunc.partition(t, lambda path, _: len(path) > 1)),
    ),
}


@pytest.mark.parametrize("form", ["frozen", "mutable", "record", "packed"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_one_graph_and_one_more_for_all_other_batch_sizes(form, name):
    if name == "tree_map of two" and torch.__version__ < "2.10":
        pytest.skip("this compiler cannot compare two classes that define ==")
    counter = CompileCounter()
    compiled = torch.compile(PROGRAMS[name], fullgraph=True, backend=counter)
    for rows in (4, 4, 5, 7):
        tree = sample(form, rows)
        assert_close(compiled(tree), PROGRAMS[name](tree))
    assert counter.frame_count <= 2


def test_scan_unbind_and_pack():
    def program(t):
        return tdfunc.scan(lambda c, x: (c + x, c * x), t[0], t), t.unbind(0), tdfunc.pack(t) * 2

    tree = sample("frozen")
    assert_close(torch.compile(program, fullgraph=True, backend="eager")(tree), program(tree))


@pytest.mark.parametrize("form", ["mutable", "record"])
def test_mutating_an_argument(form):
    def program(t):
        t["left"] = t["left"] + 1
        t["right"].update({"new": t["right", "z"] * 2})
        t.set(("right", "deep", "x"), t["right"].pop("y"))
        t[0] = t[1]
        t *= 2

    got = sample(form)
    want, child = got.clone(), got["right"]
    torch.compile(program, fullgraph=True, backend="aot_eager")(got), program(want)
    assert_close((got, child), (want, want["right"]))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch.compile cannot trace nn.call")
@pytest.mark.parametrize(("backend", "form"), [("inductor", freeze), ("aot_eager", tdfunc.pack)])
def test_a_training_loop_compiles_once(backend, form):
    nets = [torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)) for _ in range(3)]
    opt = optim.adamw(optim.linear_warmup(optim.cosine_decay(torch.tensor([0.1, 0.01, 0.03]), 5), 2))

    def step(params, state, batch):
        gradient = tdfunc.grad(lambda p: (nn.call(nets[0], p, batch["x"]) - batch["y"]).square().mean())
        return opt.step(params, optim.clip_by_global_norm(tdfunc.vmap(gradient)(params), 1.0), state)

    params, compiled = (
        form(tdfunc.stack(map(nn.parameters, nets))),
        torch.compile(step, fullgraph=True, backend=backend),
    )
    got = want = params, opt.init(params)
    for i in range(4):
        batch = freeze({"x": torch.randn(5, 2), "y": torch.randn(5, 1)}, [5])
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            got = compiled(*got, batch)
        want = step(*want, batch)
    assert_close(got, want)


@pytest.mark.parametrize("form", ["frozen", "mutable", "record"])
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["set", "sizes"])
def test_an_exported_program_takes_any_batch_size_after_saving(form, strict, name):
    if strict and torch.__version__ < "2.10":
        pytest.skip("this export fixes the batch size of an input, or writes guards that it cannot run")

    class Net(torch.nn.Module):
        def forward(self, t):
            if name == "set":
                return (t * 2).set("left", t["right", "y"].sum(1))
            sizes = [t.batch_size[0], t.shape[0], t.size(0), t.numel(), *([len(t)] if strict else [])]
            return [t["left"].sum(0) / size for size in sizes]

    shapes, tree, file = torch.export.ShapesCollection(), sample(form), io.BytesIO()
    rows = torch.export.Dim("rows")
    for leaf in tdfunc.pytree.leaves(tree):
        shapes[leaf] = {0: rows}
    torch.export.save(torch.export.export(Net(), (tree,), dynamic_shapes=shapes, strict=strict), file)
    other = sample(form, 7)
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(other), Net()(other))


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.div_(t["a"]),
        lambda t: t.update_({"a": t["b"], "b": t["a"]}),
        lambda t: t.__setitem__(slice(1, None), t[:-1]),
        lambda t: t.replace(tied=t["a"]).add_(1),
    ],
)
def test_compiled_writes_read_their_operands_first(write):
    got = TensorDict({"a": torch.rand(3), "b": torch.rand(3)}, [3])
    want = got.clone()
    torch.compile(write, fullgraph=True, backend="aot_eager")(got), write(want)
    assert_close(got, want)


def test_replacing_a_field():
    record = sample("record")
    out = torch.compile(lambda r: r.replace(left=-r.left), fullgraph=True, backend="eager")(record)
    assert_close(out, Pair(-record.left, record.right, batch_size=[4]))


def test_operators_between_a_tree_and_a_tensor_compile_under_vmap():
    def f(t, s):
        return [t / s, s / t, t // s, t**s, s**t, t % s, t - s, s - t, torch.split(t, 2)[1]]

    tree, s = tdfunc.freeze({"a": torch.arange(1.0, 9).view(2, 4)}, [2, 4]), torch.tensor([2.0, 3.0])
    compiled = torch.compile(tdfunc.vmap(f), fullgraph=True, backend="eager")
    assert_close(compiled(tree, s), tdfunc.stack([f(*row) for row in zip(tree, s, strict=True)]))
