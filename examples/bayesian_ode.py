"""Fit the rates of an epidemic by Hamiltonian Monte Carlo, with many chains in one compiled call.

The model is an SIR equation, solved with adaptive steps by the method of Bogacki and Shampine (1989). The gradient goes
back through just the steps that each chain's solver took. For a model of your own, change `slope`, `START` and the
priors.
"""

import argparse
import time

import torch
from matplotlib import figure
from torch import distributions

import tdfunc
from tdfunc import random

NAMES = ("infection rate", "recovery rate", "noise")
TRUTH = torch.tensor([0.9, 0.25, 0.1])
PRIOR_SHAPE, PRIOR_RATE = torch.tensor([4.0, 4.0, 2.0]), torch.tensor([4.0, 12.0, 10.0])
START = torch.tensor([0.99, 0.01])  # the susceptible and the infected share of a population
DAYS = torch.arange(0.0, 26.0, 2.0)
TOLERANCE, MAX_STEPS = 1e-4, 64  # of the solver, between two days
LEAPS, TARGET_ACCEPTANCE = 8, 0.8


def slope(state, rates):
    susceptible, infected = state.unbind()
    infections = rates[0] * susceptible * infected
    return torch.stack([-infections, infections - rates[1] * infected])


def attempt(state, rates, step):
    """The state one step later, and that step's error as a multiple of what is tolerated."""
    k1 = slope(state, rates)
    k2 = slope(state + step / 2 * k1, rates)
    k3 = slope(state + 3 * step / 4 * k2, rates)
    after = state + step * (2 * k1 + 3 * k2 + 4 * k3) / 9
    error = step * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * slope(after, rates)) / 72
    return after, (error.abs() / (TOLERANCE * (state.abs() + 1e-3))).max().detach()


def solve(rates, days):
    """The infected share on each day but the first. It is NaN for rates so extreme that the solver gives up."""

    def until(solver, day):
        def advance(solver):
            step = torch.minimum(solver["step"], day - solver["time"])
            after, error = attempt(solver["state"], rates, step)
            moved = tdfunc.where(error <= 1, solver.update(state=after, time=solver["time"] + step), solver)
            growth = (0.9 * error ** (-1 / 3)).nan_to_num(0.2).clamp(0.2, 5)
            return moved.update(step=(step * growth).clamp(min=1e-2), attempts=solver["attempts"] + 1)

        def is_early(solver):
            return solver["time"] < day - 1e-4

        solver = tdfunc.while_loop(
            lambda solver: is_early(solver) & (solver["attempts"] < MAX_STEPS),
            advance,
            solver.set("attempts", 0),
            max_steps=MAX_STEPS,
        )
        return solver, torch.where(is_early(solver), torch.nan, solver["state"][1])

    solver = tdfunc.freeze({"state": START, "time": days[0], "step": 0.5, "attempts": 0})
    return tdfunc.scan(until, solver, days[1:])[1]


def log_posterior(logs, observed):
    """Of the parameters' logarithms, which may take any value. Observations are off by a log-normal factor."""
    parameters = logs.clamp(-20, 20).exp()
    prior = distributions.Gamma(PRIOR_SHAPE, PRIOR_RATE).log_prob(parameters).sum() + logs.sum()
    residuals = (observed.log() - solve(parameters[:2], DAYS).log()) / parameters[2]
    return prior - (residuals.square() / 2 + logs[2]).sum()


def point_at(logs, observed):
    value, force = tdfunc.value_and_grad(log_posterior)(logs, observed)
    return tdfunc.freeze({"logs": logs, "value": value, "force": force.nan_to_num(0, 0, 0)})


def transition(point, step_sizes, observed, key):
    """One step of a chain. Returns the next point, and the probability with which the proposal was accepted."""
    momentum_key, length_key, accept_key = random.split(key, 3)
    step_sizes = step_sizes * random.uniform(length_key, minval=0.5, maxval=1.5)

    def leap(carry, _):
        point, momentum = carry
        momentum = momentum + step_sizes * point["force"] / 2
        point = point_at((point["logs"] + step_sizes * momentum).nan_to_num(0), observed)
        return (point, momentum + step_sizes * point["force"] / 2), None

    def energy(point, momentum):
        return momentum.square().sum() / 2 - point["value"]

    first = point, random.normal(momentum_key, point["logs"].shape)
    last, _ = tdfunc.scan(leap, first, length=LEAPS)
    acceptance = (energy(*first) - energy(*last)).clamp(max=0).exp().nan_to_num(0)
    return tdfunc.where(random.uniform(accept_key) < acceptance, last[0], point), acceptance


def chain(key, observed, warm_up, draws, progress):
    """Start from a draw of the prior. Returns the parameters after each step past the warm-up, and their acceptance."""
    prior_key, steps_key = random.split(key)
    scales = torch.tensor([1.0, 1.0, 8.0])  # the noise is much less certain than the rates

    def step(carry, row):
        (point, step_size), (key, is_warming_up) = carry, row
        point, acceptance = transition(point, step_size * scales, observed, key)
        step_size = step_size * (0.3 * is_warming_up * (acceptance - TARGET_ACCEPTANCE)).exp()
        return (point, step_size), (point["logs"].exp(), acceptance)

    first = point_at((random.gamma(prior_key, PRIOR_SHAPE) / PRIOR_RATE).log(), observed), 0.005
    rows = random.split(steps_key, warm_up + draws), torch.arange(warm_up + draws) < warm_up
    _, (parameters, acceptance) = tdfunc.scan(step, first, rows, progress=progress)
    return parameters[warm_up:], acceptance[warm_up:]


def plot(draws, observed, path):
    chart = figure.Figure(figsize=(12, 3), layout="constrained")
    fit, *panels = chart.subplots(1, 1 + len(NAMES))
    days, some = torch.linspace(0, float(DAYS[-1]), 50), draws[:: max(1, len(draws) // 30)]
    fit.plot(days[1:], tdfunc.vmap(solve, (0, None))(some[:, :2], days).T, "tab:blue", alpha=0.2, linewidth=0.8)
    fit.plot(DAYS[1:], observed, "k.")
    fit.set(xlabel="day", ylabel="infected share", title="data and posterior curves")
    for axes, name, values, truth in zip(panels, NAMES, draws.T, TRUTH, strict=True):
        axes.hist(values, bins=50, density=True)
        axes.axvline(truth, color="k", label="true value")
        axes.set(title=name, yticks=[])
    panels[-1].legend()
    chart.savefig(path, dpi=120)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="bayesian_ode.png", metavar="PATH", help="where to save the posterior")
    parser.add_argument("--chains", type=int, default=32, help="at least 2")
    parser.add_argument("--warm-up", type=int, default=300, help="steps that find the posterior and tune the step size")
    parser.add_argument("--draws", type=int, default=300, help="for each chain, at least 2")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    if min(args.chains, args.draws) < 2 or args.warm_up < 0:
        parser.error("--chains and --draws must be at least 2, and --warm-up at least 0")

    data_key, chains_key = random.split(random.key(args.seed))
    observed = solve(TRUTH[:2], DAYS) * (TRUTH[2] * random.normal(data_key, (len(DAYS) - 1,))).exp()
    sample = tdfunc.jit(tdfunc.vmap(lambda key: chain(key, observed, args.warm_up, args.draws, progress=True)))
    began = time.perf_counter()
    draws, acceptance = sample(random.split(chains_key, args.chains))
    print(f"{args.chains} chains in {time.perf_counter() - began:.0f} s, compiling included")
    print(f"acceptance: {acceptance.mean():.2f}")

    pooled = draws.flatten(0, 1)
    disagreement = (pooled.var(0) / draws.var(1).mean(0)).sqrt()  # near 1 once the chains have mixed
    low, median, high = pooled.quantile(torch.tensor([0.025, 0.5, 0.975]), dim=0)
    print(f"{'':16}{'true':>7}{'median':>8}{'95% interval':>18}{'R-hat':>7}")
    for i, name in enumerate(NAMES):
        print(f"{name:16}{TRUTH[i]:7.3f}{median[i]:8.3f}{low[i]:9.3f} to {high[i]:.3f}{disagreement[i]:7.2f}")
    plot(pooled, observed, args.plot)
    print(f"posterior: {args.plot}")
    return draws, observed


if __name__ == "__main__":
    main()
