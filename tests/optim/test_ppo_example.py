"""examples/cartpole_ppo.py, cut down to a few short updates."""

import pathlib

import pytest
import torch

import tdfunc
from tdfunc.testing import assert_close


@pytest.fixture
def ppo(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[2] / "examples")
    import cartpole_ppo

    for name, value in {"UPDATES": 2, "CARTS": 4, "STEPS": 32, "EPOCHS": 2, "LOG_EVERY": 2}.items():
        monkeypatch.setattr(cartpole_ppo, name, value)
    return cartpole_ppo


def test_the_mapped_and_jitted_experiment_equals_a_loop_over_seeds(ppo, capsys):
    keys = tdfunc.random.split(tdfunc.random.key(0), 2)
    params, returns = tdfunc.jit(tdfunc.vmap(ppo.train), compile=False)(keys, torch.arange(2))
    assert capsys.readouterr().out == "".join(f"update   2, seed {i}: return {returns[i, -1]:.0f}\n" for i in (0, 1))
    for i, key in enumerate(keys):
        assert_close((params[i], returns[i]), ppo.train(key), rtol=1e-3, atol=1e-4)
    assert returns[:, -1].min() > 8 and not torch.equal(*returns)
