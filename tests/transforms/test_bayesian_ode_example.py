"""examples/bayesian_ode.py: its solver against SciPy's, and a short run against the posterior on a grid."""

import pathlib

import pytest
import torch

import tdfunc


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[2] / "examples")
    import bayesian_ode

    return bayesian_ode


def by_scipy(example, infection, recovery):
    def slope(_, y):
        return [-infection * y[0] * y[1], infection * y[0] * y[1] - recovery * y[1]]

    solve_ivp, days = pytest.importorskip("scipy.integrate").solve_ivp, example.DAYS.tolist()
    return torch.tensor(
        solve_ivp(slope, (0, days[-1]), example.START.tolist(), t_eval=days[1:], rtol=1e-8, atol=1e-10).y[1]
    )


def test_the_solver_and_its_gradient(example):
    value, slopes = tdfunc.value_and_grad(lambda rates: example.solve(rates, example.DAYS).sum())(
        torch.tensor([0.9, 0.25])
    )
    expected = (by_scipy(example, 0.9, 0.2501) - by_scipy(example, 0.9, 0.2499)).sum() / 2e-4
    assert value.item() == pytest.approx(by_scipy(example, 0.9, 0.25).sum().item(), rel=2e-3)
    assert slopes[1].item() == pytest.approx(expected.item(), rel=2e-3)


def test_the_chains_find_the_posterior(example, tmp_path, capsys):
    draws, observed = example.main(["--chains", "8", "--draws", "200", "--plot", str(tmp_path / "posterior.png")])
    assert "infection rate" in capsys.readouterr().out and (tmp_path / "posterior.png").stat().st_size > 10_000
    axes = [torch.linspace(*ends, 20).log() for ends in [(0.8, 1.0), (0.22, 0.3), (0.05, 0.35)]]
    grid = torch.cartesian_prod(*axes)
    densities = tdfunc.vmap(example.log_posterior, (0, None))(grid, observed) - grid.sum(1)  # not of the logarithms
    mean = densities.softmax(0) @ grid.exp()
    spread = (densities.softmax(0) @ (grid.exp() - mean).square()).sqrt()
    assert ((draws.mean((0, 1)) - mean).abs() < 0.25 * spread).all()
    torch.testing.assert_close(draws.std((0, 1)), spread, rtol=0.2, atol=0)
