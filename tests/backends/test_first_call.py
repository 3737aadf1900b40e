"""What keeps a first call short."""

import subprocess
import sys

import pytest
import torch
from jit_checks import check

import tdfunc
from tdfunc import _torch
from tdfunc.backends.cpu import building

aten = torch.ops.aten

PROGRAM = """
import sys, torch, tdfunc

def loss(w, xs):
    return tdfunc.scan(lambda h, x: (torch.nn.functional.gelu(h @ w + x).softmax(0), None), xs[0], xs)[0][0]

tdfunc.debug.explain(tdfunc.vmap(tdfunc.grad(loss)), torch.ones(2, 3, 3).mT, torch.ones(2, 4, 3))
print(sorted({"torch._dynamo", "sympy"} & sys.modules.keys()))
"""


def test_a_trace_imports_neither_torchs_compiler_nor_sympy():
    assert subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize(
    "op, arguments",
    [
        (aten.add.Tensor, lambda x: (x, x)),
        (aten.add_.Tensor, lambda x: (x, 1)),
        (aten.max.dim, lambda x: (x, 0)),
        (aten.select.int, lambda x: (x, 1, 2)),
        (aten.unsafe_split.Tensor, lambda x: (x, 2, 1)),
        (aten.squeeze_.dim, lambda x: (x, 2)),
        (aten.floor_divide.default, lambda x: (x, x)),
    ],
)
def test_fake_results_lie_as_real_ones_do(op, arguments):
    def described(x, results):
        results = [results] if isinstance(results, torch.Tensor) else results
        shared = [(y is x, y.untyped_storage() is x.untyped_storage()) for y in results]
        return shared, [(y.shape, y.stride(), y.storage_offset(), y.dtype, y.device) for y in results]

    faker, real = _torch.Faker(), torch.ones(1, 3, 2, dtype=torch.int32).permute(2, 1, 0)
    fake = faker.empty(real.shape, real.stride(), real.dtype, real.device)
    assert described(fake, faker.run(op, arguments(fake), {})) == described(real, op(*arguments(real)))


def test_huge_results_are_never_made():
    faker = _torch.Faker()
    column = faker.empty((1 << 20, 1), (1, 1), torch.float32, torch.device("cpu"))
    row = faker.run(aten.t.default, (column,), {})
    calls = [
        (aten.mul.Tensor, column, row),
        (aten.mm.default, column, row),
        (aten.repeat.default, column, [1, 1 << 20]),
    ]
    calls += [(aten.zeros.default, [1 << 20, 1 << 20]), (aten.eye.default, 1 << 20)]
    for op, *args in calls:
        assert faker.run(op, args, {}).shape == (1 << 20, 1 << 20)
    assert not faker._trials


def test_a_long_compile_says_that_it_is_working(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(building, "_PATIENCE", 0.001)
    assert building.library(lambda _: ['extern "C" int answer() { return 42; }']).answer() == 42
    assert "still compiling" in capsys.readouterr().err


def test_an_operator_that_runs_the_users_code_is_not_tried():
    def make():
        layer = torch.nn.Linear(4, 4)
        torch.nn.init.trunc_normal_(layer.weight)
        return layer

    check(lambda key: tdfunc.nn.init(make, key), tdfunc.random.key(0))
