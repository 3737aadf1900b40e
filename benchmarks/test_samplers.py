"""Compiled samplers that loop, and the first weights of a population, beside JAX's."""

import itertools

import pytest
import torch

import tdfunc

SIZES = (16, 64, 64, 4)


def draws(library, key, wait, array):
    random, keys = library.random, library.random.split(key, 64)

    def compiled(fn, value):
        run, value = library.jit(library.vmap(fn, (0, None))), array(value)
        return lambda: wait(run(keys, value))

    return {
        "gamma(0.5)": compiled(lambda key, a: random.gamma(key, a, (1024,)), 0.5),
        "gamma(5)": compiled(lambda key, a: random.gamma(key, a, (1024,)), 5.0),
        "gamma(5), gradient": compiled(library.grad(lambda key, a: random.gamma(key, a, (1024,)).mean(), 1), 5.0),
        "beta(2, 2)": compiled(lambda key, a: random.beta(key, a, a, (1024,)), 2.0),
        "poisson(3)": compiled(lambda key, rate: random.poisson(key, rate, (1024,)), 3.0),
        "poisson(50)": compiled(lambda key, rate: random.poisson(key, rate, (1024,)), 50.0),
    }


def with_tdfunc(device):
    def make():
        return torch.nn.Sequential(*[torch.nn.Linear(*sizes, device=device) for sizes in itertools.pairwise(SIZES)])

    key = tdfunc.random.key(7, device=device)
    init, keys = tdfunc.jit(tdfunc.vmap(lambda key: tdfunc.nn.init(make, key))), tdfunc.random.split(key, 256)
    return draws(tdfunc, key, lambda x: x, lambda x: torch.tensor(x, device=device)) | {"init": lambda: init(keys)}


def with_jax(device):
    jax = pytest.importorskip("jax")

    def make(key):
        params = []
        for inputs, outputs in itertools.pairwise(SIZES):
            for shape in ((outputs, inputs), (outputs,)):
                key, own_key = jax.random.split(key)
                params.append(jax.random.uniform(own_key, shape, minval=-(inputs**-0.5), maxval=inputs**-0.5))
        return params

    key, wait = jax.random.key(7), jax.block_until_ready
    init, keys = jax.jit(jax.vmap(make)), jax.random.split(key, 256)
    return draws(jax, key, wait, jax.numpy.float32) | {"init": lambda: wait(init(keys))}


SIDES = {"tdfunc": with_tdfunc, "JAX": with_jax}


@pytest.mark.parametrize(
    "draw", ["gamma(0.5)", "gamma(5)", "gamma(5), gradient", "beta(2, 2)", "poisson(3)", "poisson(50)"]
)
def test_draws_that_loop(measure, wanted, device, draw):
    measure(
        {side: SIDES[side](device)[draw] for side in wanted(SIDES)}, "random numbers", f"64 x 1,024 {draw}, compiled"
    )


def test_the_first_weights_of_256_seeds(measure, wanted, device):
    sides = {side: SIDES[side](device)["init"] for side in wanted(SIDES)}
    measure(sides, "random numbers", "nn.init of 256 MLPs, compiled")
