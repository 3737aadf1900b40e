"""The private names of torch that `jit` uses, each by itself, so that a new torch points at the one that changed."""

import os

import pytest
import torch

from tdfunc import _torch

aten = torch.ops.aten


def test_wrappers_and_levels():
    def inside(x):
        (outer, *vmap), (inner, *grad) = _torch.running_transforms()
        assert (vmap, grad) == (["Vmap", 3], ["Grad", None]) and _torch.is_intercepted()
        mapped = torch.func.debug_unwrap(x, recurse=False)
        assert (_torch.level_of(x), _torch.level_of(mapped), _torch.mapped_dim_of(mapped)) == (inner, outer, 1)
        with _torch.without_transforms():
            plain = torch.ones(1)
        assert _torch.level_of(plain) < 0 and _torch.level_of(_torch.wrap_for_grad(plain, inner)) == inner
        assert _torch.require_grad(plain).requires_grad and _torch.level_of(_torch.as_saved(mapped)) < 0
        return x.sum()

    torch.vmap(torch.func.grad(inside), 1)(torch.ones(2, 3))
    assert not _torch.is_intercepted()


def test_modes():
    seen, plain = [], _torch.global_modes()

    class Seeing(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs)

    with Seeing(), torch.device("meta"), torch.autocast("cpu"):
        assert _torch.is_intercepted() and len(_torch.global_modes()) > len(plain) + 1
        with _torch.plain_kernels():
            product = torch.ones(1, 1) @ torch.ones(1, 1)
            with _torch.with_function_modes():
                assert torch.ones(1).is_meta
    assert set(seen) <= {torch.ops.aten.lift_fresh.default} and product.dtype == torch.float32 and product.is_cpu


def test_fake_tensors_and_operations():
    faker = _torch.Faker()
    x = faker.empty((2, 3), (1, 2), torch.float64, torch.device("cpu"))
    total = faker.run(aten.sum.dim_IntList, (x, [0]), {})
    assert _torch.is_fake(total) and total.is_cpu and total.shape == (3,) and not _torch.is_fake(torch.ones(1))
    assert _torch.schema_of(aten.add_.Tensor).is_mutable and "_buffers" in _torch.MODULE_ATTRIBUTES
    assert _torch.is_composite(aten.matmul.default) and not _torch.is_composite(aten.mm.default)
    silu = _torch.decompositions_of([aten.silu])[aten.silu.default]
    torch.testing.assert_close(silu(torch.ones(1)), torch.ones(1).sigmoid())


def test_saved_tensor_hooks_open_inside_grad():
    def loss(x):
        with _torch.saving_with(lambda saved: None, lambda _: torch.zeros(())):
            y = x.sin()
        with pytest.raises(RuntimeError), torch.autograd.graph.save_on_cpu():
            pass
        return y

    assert torch.func.grad(loss)(torch.tensor(2.0)) == 1


def test_allocating_and_guarding():
    x = _torch.empty_on_cpu((2, 3), (3, 1), torch.float32).zero_()
    guard = _torch.tensor_guard([x])
    others = [x.double(), x[:1], x.T.contiguous().T, x.to("meta"), x.clone().requires_grad_(), torch._neg_view(x)]
    assert guard(torch.ones(2, 3)) and not any(map(guard, others)) and _torch.version_of(x) == 1


def test_the_compiler_and_its_cache(monkeypatch, tmp_path):
    from torch._inductor import config

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with config.patch({"cpp.cxx": (None, "other++")}):
        assert _torch.cpp_compiler() == "other++" and os.path.samefile(_torch.compiler_cache_folder(), tmp_path)
