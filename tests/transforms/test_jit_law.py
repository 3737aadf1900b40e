"""Law 3, `jit(f)(*args) == f(*args)`, over generated programs."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jit_checks import check

import tdfunc
from tdfunc.testing import assert_close

SIZE = 4


def written(write):
    def operation(a, b, run):
        a = a.clone()
        write(a, b)
        return a

    return operation


def scan_rows(a, b, run, reverse=False):
    def step(carry, row):
        carry = run(carry, b * row).sin()
        return carry, carry[1] * row

    carry, ys = tdfunc.scan(step, a, b, reverse=reverse)
    return carry + ys


def swap_carries(a, b, run):
    (first, second), _ = tdfunc.scan(lambda c, _: ((c[1], run(*c).tanh()), None), (a, b), length=3)
    return first - second


def fill_buffer(a, b, run):
    def step(buffer, i):
        row, buffer = run(buffer, b)[0].tanh(), buffer.clone()
        buffer[i] = row
        return buffer, None

    return tdfunc.scan(step, a, torch.tensor([2, 0]))[0]


def count_down(a, b, run):
    start = (a.detach()[0, 0].abs() * 3 % 3, b.detach())
    return a * tdfunc.while_loop(lambda c: c[0] > 0.77, lambda c: (c[0] - 1, c[1].mT * 0.5), start)[1]


#: Each takes two square matrices and gives one. Those with a body call `run`, which is another program.
PLAIN = {
    "add": lambda a, b, run: a + 2 * b,
    "mul": lambda a, b, run: (a * b).tanh(),
    "first": lambda a, b, run: a,
    "constant": lambda a, b, run: torch.tensor([0.5, -1.0, 2.0, 0.0], dtype=a.dtype).expand(SIZE, SIZE),
    "matmul": lambda a, b, run: (a @ b.mT).sin(),
    "transpose": lambda a, b, run: a.mT,
    "reshape": lambda a, b, run: a.mT.reshape(2, 8).mT.reshape(SIZE, SIZE),
    "row": lambda a, b, run: a[1].expand(SIZE, SIZE),
    "slices": lambda a, b, run: torch.cat([a[:, 1::2], b.flatten()[3:11].view(SIZE, 2)], 1),
    "diagonal": lambda a, b, run: a.diagonal() * b,
    "sum": lambda a, b, run: a.sum(0) - b.mean(1, keepdim=True),
    "softmax": lambda a, b, run: a.softmax(0) * b.amax(),
    "where": lambda a, b, run: torch.where(a > 0.123, a, b),
    "gather": lambda a, b, run: a[torch.tensor([3, 0, 0, 1])],
    "cumsum": lambda a, b, run: a.cumsum(1).flip(0),
    "detach": lambda a, b, run: a.detach() * b.cos(),
    "add in place": lambda a, b, run: (a + b).mT.mul_(0.5).add_(b),
    "assign a row": lambda a, b, run: written(lambda x, y: x.__setitem__(0, y[1] * 2))(a + b, b, run),
    "write a view": lambda a, b, run: written(lambda x, y: x[1:, 2].copy_(y[0, :3]))(a + b, b, run),
}
NESTING = {
    "scan": scan_rows,
    "reversed scan": lambda a, b, run: scan_rows(a, b, run, reverse=True),
    "swap": swap_carries,
    "buffer": lambda a, b, run: fill_buffer(a + b, b, run),
    "cond": lambda a, b, run: tdfunc.cond(a[0, 1] > 0.123, lambda x: run(x, b), torch.cos, a),
    "while": count_down,
    "checkpoint": lambda a, b, run: tdfunc.checkpoint(lambda x: run(x, b))(a),
    "vmap": lambda a, b, run: tdfunc.vmap(lambda row: run(a * row, b))(b[:2]).mean(0),
    "grad": lambda a, b, run: tdfunc.grad(lambda x: (run(x, b) * x).sin().sum())(a).tanh(),
}
OPERATIONS = PLAIN | NESTING


def programs(depth):
    """Lists of an operation, the positions of its operands among the earlier values, and its body."""
    position = st.integers(0, 5)
    step = st.tuples(st.sampled_from(list(PLAIN)), position, position, st.none())
    if depth:
        step = st.tuples(st.sampled_from(list(NESTING)), position, position, programs(depth - 1)) | step
    return st.lists(step, min_size=1, max_size=3)


def as_function(program):
    def run(a, b):
        values = [a, b]
        for name, i, j, body in program:
            values.insert(0, OPERATIONS[name](values[i % len(values)], values[j % len(values)], as_function(body)))
        return values[0] + values[1] if len(program) > 1 else values[0]

    return run


def matrices(seed, *lead):
    return torch.randn(
        2, *lead, SIZE, SIZE, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
    ).unbind()


def check_program(program, seed, form, compile):
    run, (a, b) = as_function(program), matrices(seed)
    options = {"compile": compile, "rtol": 1e-6, "atol": 1e-8}
    if form == "plain":
        check(run, a.mT, b, **options)
    elif form == "aliased":
        check(lambda x, y: (run(x, y), run(y, a)), a, a, **options)
    elif form == "vmap of grad":
        check(tdfunc.vmap(tdfunc.value_and_grad(lambda x: (run(x, b) * x).sum())), matrices(seed, 3)[1], **options)
    elif form == "grad of vmap":
        gradient = tdfunc.grad(lambda xs, y: (tdfunc.vmap(run, (0, None))(xs, y) * y).sum(), (0, 1))
        check(gradient, matrices(seed, 3)[1], b, **options)
    else:
        a, b = a.clone().requires_grad_(), b.clone().requires_grad_()

        def loss(x):
            return (run(x, b) * x * b).sum()

        got, want = [torch.autograd.grad(f(a), (a, b)) for f in (tdfunc.jit(loss, compile=compile), loss)]
        assert_close(got, want, rtol=1e-6, atol=1e-8)


FORMS = st.sampled_from(["plain", "aliased", "vmap of grad", "grad of vmap", "backward"])


@given(programs(2), st.integers(0, 100), FORMS)
def test_a_replayed_program_is_the_program(program, seed, form):
    check_program(program, seed, form, compile=False)


@settings(max_examples=settings().max_examples // 4, phases=[Phase.generate])  # shrinking would compile hundreds
@given(programs(2), st.integers(0, 100), FORMS)
def test_a_compiled_program_is_the_program(program, seed, form):
    check_program(program, seed, form, compile=True)


@pytest.mark.parametrize("name", NESTING)
def test_each_form_of_control_flow_has_second_derivatives(name):
    inner = [("matmul", 0, 1, None), ("mul", 0, 2, None)]
    check_program([("grad", 0, 1, [(name, 0, 1, inner)])], 0, "vmap of grad", compile=False)
