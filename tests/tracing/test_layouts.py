"""Law 3 for memory: strides, views and writes are under `jit` what they are eagerly."""

import pytest
import torch
from jit_checks import replayed
from torch.testing import assert_close

import tdfunc

LAYOUTS = {
    "contiguous": lambda x: x[:2, :3, :4].contiguous(),
    "permuted": lambda x: x[:4, :2, :3].contiguous().permute(1, 2, 0),
    "sliced": lambda x: x[1:3, :3, 1::2],
    "expanded": lambda x: x[0, :1, :4].expand(2, 3, 4),
    "overlapping": lambda x: x.flatten()[3:].as_strided((2, 3, 4), (2, 1, 1)),
}


def flatten_then_write(x):
    y = x + 0
    flat = y.flatten(1)
    y.relu_()
    return flat, y


def views_of_one_result(x):
    y = x * 2
    return y[0], y.mT, y[1, :, 1], y.detach(), y.sum(0, keepdim=True).expand(5, 3, 4)


FUNCTIONS = {
    "flatten": flatten_then_write,
    "views of the argument": lambda x: (x, x[1], x.mT, x.contiguous(), x.reshape(-1), x[:0]),
    "views of one result": views_of_one_result,
    "lone views": lambda x: ((x + 1)[:, 1, ::2], (x + 2).mT, (x + 3)[1], x.clone()),
}


def after_writes(fn, layout):
    """The results with their strides, and what a write into each does to the others and to the argument's memory."""
    memory = torch.randn(4, 4, 8, generator=torch.Generator().manual_seed(0))
    x = LAYOUTS[layout](memory)
    results, seen = fn(x), []
    for result in results:
        seen.append(
            [
                result.clone(),
                [step for step, size in zip(result.stride(), result.shape, strict=True) if size > 1 and result.numel()],
            ]
        )
        if result.numel():
            result[(-1,) * result.ndim] += 100
    return seen, results, x, memory


@pytest.mark.filterwarnings("error:tdfunc.jit")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_strides_and_aliases(name, layout):
    f = tdfunc.jit(FUNCTIONS[name], compile=(name, layout) == ("views of one result", "sliced"))
    for _ in range(2):  # the second call takes a quicker way
        got, want = after_writes(f, layout), after_writes(FUNCTIONS[name], layout)
        assert_close(got, want)


@pytest.mark.filterwarnings("error:tdfunc.jit")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_of_any_layout_passed_or_closed_over(layout):
    x = LAYOUTS[layout](torch.randn(4, 4, 8)).detach().requires_grad_()
    closed = x.detach().requires_grad_()

    def gradients(wrap):
        row, product = wrap(lambda x: (x[1], (x * closed).mT.sin()))(x)
        return torch.autograd.grad(row.square().sum() + product.mul_(2)[0].sum(), [x, closed])

    assert_close(gradients(replayed), gradients(lambda f: f))


@pytest.mark.filterwarnings("error:tdfunc.jit")
@pytest.mark.parametrize("layout", ["contiguous", "permuted", "sliced"])
@pytest.mark.parametrize("compile", [False, True], ids=["replayed", "compiled"])
def test_a_write_into_an_argument_lands(layout, compile):
    def f(x):
        before = x * 1
        x[1, :, 2].add_(5)
        return x, x[1], before

    assert_close(after_writes(tdfunc.jit(f, compile=compile), layout), after_writes(f, layout))


def test_a_write_into_a_tree_lands_and_a_new_key_stays_inside():
    def f(tree):
        tree["x"] += 1
        tree["new"] = tree["x"] * 2

    tree = tdfunc.TensorDict(x=torch.zeros(2))
    replayed(f)(tree)
    assert list(tree.keys()) == ["x"] and tree["x"].tolist() == [1, 1]


def with_history(fn):
    w = torch.tensor([1.0, -2.0], requires_grad=True)
    h, kept = w * 3, torch.zeros(2)
    result = fn(h, kept)
    return result, h, kept, torch.autograd.grad((result + h * h + kept).sum(), w)


@pytest.mark.parametrize(
    "fn, use",
    [
        (lambda a, b: a.add_(1) + b, lambda f: (f((x := torch.zeros(3))[:2], x[1:]), x)),
        (lambda h, kept: h.relu_() * 2, with_history),
        (lambda h, kept: kept.copy_(h) * 2, with_history),
        (lambda x: x.unsqueeze_(0) + 1, lambda f: (f(x := torch.zeros(2)), x)),
    ],
    ids=["overlap", "into a gradient's path", "of a gradient's path", "of a shape"],
)
def test_a_write_that_no_graph_can_make_runs_as_plain_python(fn, use):
    with pytest.warns(UserWarning, match="plain Python"):
        assert_close(use(replayed(fn)), use(fn))


def test_a_write_into_results_that_share_memory_and_gradients_is_refused():
    whole, _ = replayed(lambda x: (y := x * 2, y[0]))(torch.ones(2, requires_grad=True))
    with pytest.raises(RuntimeError, match="view"):
        whole.add_(1)


@pytest.mark.filterwarnings("error:tdfunc.jit")
def test_requires_grad_is_set_on_an_argument():
    def residual(x):
        (slope,) = torch.autograd.grad((x.requires_grad_() ** 3 * w).sum(), x, create_graph=True)
        return slope.sum()

    w, f = torch.tensor(2.0, requires_grad=True), replayed(residual)
    for _ in range(2):
        x = torch.ones(2)
        assert_close(torch.autograd.grad(f(x), [w, x]), (torch.tensor(6.0), torch.full((2,), 12.0)))
