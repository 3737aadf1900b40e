"""Keyed draws beside JAX's, which give the same numbers, and beside torch's global generator."""

import pytest
import torch

import tdfunc


def keyed(library, key, wait):
    random = library.random
    keys = random.split(key, 64)

    def compiled(sampler):
        run = library.jit(lambda keys: library.vmap(lambda key: sampler(key, (1024,)))(keys).mean())
        return lambda: float(run(keys))

    return {
        "split": lambda: wait(random.split(key)),
        "16 normals": lambda: wait(random.normal(key, (16,))),
        "100,000 normals": lambda: wait(random.normal(key, (100_000,))),
        "64 x 1,024 uniform, compiled": compiled(random.uniform),
        "64 x 1,024 normals, compiled": compiled(random.normal),
    }


def with_jax(device):
    jax = pytest.importorskip("jax")
    return keyed(jax, jax.random.key(7), jax.block_until_ready)


SIDES = {"tdfunc": lambda device: keyed(tdfunc, tdfunc.random.key(7, device=device), lambda x: x), "JAX": with_jax}
DRAWS = ["split", "16 normals", "100,000 normals", "64 x 1,024 uniform, compiled", "64 x 1,024 normals, compiled"]


@pytest.mark.parametrize("draw", DRAWS)
def test_draws(measure, wanted, device, draw):
    measure({side: SIDES[side](device)[draw] for side in wanted(SIDES)}, "random numbers", draw)


def test_a_layer_with_dropout(measure, wanted, device):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, device=device)
    key, x = tdfunc.random.key(7, device=device), torch.randn(32, 8, 64, device=device)

    def with_key():
        with tdfunc.random.use(key):
            return layer(x)

    sides = {"tdfunc": with_key, "torch's generator": lambda: layer(x)}
    measure({side: sides[side] for side in wanted(sides)}, "random.use", "encoder layer, forward")
