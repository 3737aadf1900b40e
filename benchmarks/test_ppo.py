"""One update of examples/cartpole_ppo.py for all its seeds: compiled, eager, and in JAX."""

import pathlib

import pytest
import torch

import tdfunc

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def in_tdfunc(example, agents, keys, transform):
    update = transform(tdfunc.vmap(example.update))

    def run():
        (params, _, _), returns = update(agents, keys)
        return returns, params["actor", "2", "bias"]

    return run


def in_jax(agents, keys):
    import jax
    import ppo_in_jax

    update, agents = jax.jit(jax.vmap(ppo_in_jax.update)), ppo_in_jax.from_tdfunc(agents)
    keys = jax.random.wrap_key_data(jax.numpy.asarray(keys.numpy().astype("uint32")))

    def run():
        (params, _, _), returns = jax.block_until_ready(update(agents, keys))
        return returns, params["actor"]["2"]["bias"]

    return run


def test_update(measure, wanted, device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("the example runs on the CPU")
    monkeypatch.syspath_prepend(EXAMPLES)
    import cartpole_ppo as example

    start_keys, keys = tdfunc.random.split(tdfunc.random.key(0), (2, example.SEEDS))
    agents = tdfunc.vmap(example.start)(start_keys)
    makers = {
        "tdfunc, jit": lambda: in_tdfunc(example, agents, keys, tdfunc.jit),
        "tdfunc, eager": lambda: in_tdfunc(example, agents, keys, lambda fn: fn),
        "JAX, jit": lambda: in_jax(agents, keys),
    }
    sides, reference = {side: makers[side]() for side in wanted(makers)}, makers["tdfunc, eager"]()()
    for side, run in sides.items():  # every side must play the same episodes, and learn the same from them
        results = [torch.tensor(result.tolist()) for result in run()]
        torch.testing.assert_close(
            results, list(reference), rtol=1e-3, atol=1e-3, msg=lambda text, side=side: f"{side}: {text}"
        )
    measure(sides, "PPO", f"an update of {example.SEEDS * example.CARTS * example.STEPS:,} steps")
