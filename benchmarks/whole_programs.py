"""Whole programs of the kinds that researchers write, each in tdfunc and in JAX.

A program takes a side, "tdfunc" or "jax", and gives a function and its arguments. The function returns one number.
"""

import math
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import distributions, nn

import tdfunc

SHARED = ("jit", "vmap", "grad", "value_and_grad", "random")


def library(side):
    """What both sides have, under one set of names."""
    if side == "tdfunc":
        own = {
            "scan": tdfunc.scan,
            "cond": tdfunc.cond,
            "map": tdfunc.map,
            "at": tdfunc.at,
            "logsumexp": torch.logsumexp,
        }
        return types.SimpleNamespace(**{name: getattr(tdfunc, name) for name in SHARED}, **own, xp=torch)
    import jax

    own = {"scan": jax.lax.scan, "cond": jax.lax.cond, "map": jax.tree.map, "at": lambda x: x.at}
    own |= {"logsumexp": jax.nn.logsumexp, "nn": jax.nn, "lax": jax.lax, "linalg": jax.scipy.linalg}
    return types.SimpleNamespace(**{name: getattr(jax, name) for name in SHARED}, **own, xp=jax.numpy)


def data(lib, *shape, below=None):
    """Fixed numbers: normal ones, or integers."""
    generator = np.random.default_rng([7, *shape])
    found = generator.normal(size=shape).astype(np.float32) if below is None else generator.integers(below, size=shape)
    return lib.xp.asarray(found)


def over_seeds(lib, run, seeds):
    return lambda keys: lib.vmap(run)(keys).mean(), (lib.random.split(lib.random.key(1), seeds),)


def ensemble(lib, make, members):
    """A module, and the stacked parameters of that many."""
    torch.manual_seed(0)
    modules = [make() for _ in range(members)]
    params = tdfunc.stack([tdfunc.nn.parameters(module) for module in modules])
    if lib.xp is not torch:
        names = [name for name, _ in modules[0].named_parameters()]
        params = {name: lib.xp.asarray(params[tuple(name.split("."))].detach().numpy()) for name in names}
    return modules[0], params


def descent(lib, loss, params, steps=3, rate=0.05):
    """Gradient descent for each member. It gives the mean of their last losses."""

    def step(params, _):
        value, grads = lib.value_and_grad(loss)(params)
        return lib.map(lambda weight, slope: weight - rate * slope, params, grads), value

    return lambda params: lib.vmap(lambda own: lib.scan(step, own, None, length=steps)[1][-1])(params).mean(), (params,)


def linear(p, name, x):
    return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]


def cross_entropy(lib, logits, labels):
    if lib.xp is torch:
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten())
    return -lib.xp.take_along_axis(lib.nn.log_softmax(logits), labels[..., None], -1).mean()


def gibbs_sampler(side):
    """A mixture of three Gaussians, with the distributions of each library."""
    lib = library(side)
    xp, random, points, eye = lib.xp, lib.random, data(lib, 120, 2), lib.xp.eye(2)

    def draw(key, counts, sums, squares):
        shape, covariance = 2 + counts, eye / (1 + counts)[:, None, None]
        rate, centre = 2 + squares / 2, sums / (1 + counts)[:, None]
        if side == "jax":
            a, b, c = random.split(key, 3)
            means = random.multivariate_normal(c, centre, covariance)
            return random.dirichlet(a, 1 + counts), random.gamma(b, shape) / rate, means
        with random.use(key):
            means = distributions.MultivariateNormal(centre, covariance).sample()
            return distributions.Dirichlet(1 + counts).sample(), distributions.Gamma(shape, rate).sample(), means

    def sweep(state, key):
        (weights, precisions, means), (first, second) = state, random.split(key)
        distances = ((points[:, None] - means) ** 2).sum(-1)
        logits = xp.log(weights * precisions) - 0.5 * precisions * distances
        belongs = 1.0 * (random.categorical(first, logits)[:, None] == xp.arange(3))
        state = draw(second, belongs.sum(0), belongs.T @ points, (belongs * distances).sum(0))
        return state, lib.logsumexp(logits, -1).mean()

    start = xp.ones(3) / 3, xp.ones(3), points[:3]
    return over_seeds(lib, lambda key: lib.scan(sweep, start, random.split(key, 60))[1].mean(), 16)


def gaussian_process(side):
    """Fitting a kernel's three numbers to 64 points, from 16 starts."""
    lib = library(side)
    xp, x, eye = lib.xp, data(lib, 64, 3), lib.xp.eye(64)
    y = xp.sin(x.sum(-1, keepdims=True))

    def loss(logs):
        scale, width, noise = xp.exp(logs)
        factor = xp.linalg.cholesky(scale * xp.exp(-((x[:, None] - x) ** 2).sum(-1) / width) + (noise + 0.01) * eye)
        weights = torch.cholesky_solve(y, factor) if side == "tdfunc" else lib.linalg.cho_solve((factor, True), y)
        return (0.5 * (y * weights).sum() + xp.log(xp.diagonal(factor)).sum()) / 64

    return descent(lib, loss, data(lib, 16, 3) / 3, steps=10)


def hidden_markov_model(side):
    """The gradient of the forward algorithm, in logarithms."""
    lib = library(side)
    symbols = data(lib, 100, 8, below=12)

    def loss(p):
        moves, emissions = [p[name] - lib.logsumexp(p[name], -1)[:, None] for name in ("moves", "emissions")]

        def forward(belief, seen):
            return lib.logsumexp(belief[:, :, None] + moves, 1) + emissions.T[seen], None

        return -lib.logsumexp(lib.scan(forward, lib.xp.zeros((8, 10)), symbols)[0], -1).mean() / 100

    return descent(lib, loss, {"moves": data(lib, 16, 10, 10), "emissions": data(lib, 16, 10, 12)})


class Speller(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.gru = nn.Embedding(30, 16), nn.GRU(16, 48)
        self.norm, self.out = nn.LayerNorm(48), nn.Linear(48, 30)

    def forward(self, text):
        return self.out(self.norm(self.gru(self.letters(text))[0]))


def character_gru(side):
    lib = library(side)
    xp, text, (model, params) = lib.xp, data(lib, 41, 12, below=30), ensemble(lib, Speller, 8)

    def in_jax(p, text):
        def cell(h, given):
            (r, z, n), (hr, hz, hn) = (
                xp.split(given, 3, -1),
                xp.split(h @ p["gru.weight_hh_l0"].T + p["gru.bias_hh_l0"], 3, -1),
            )
            keep = lib.nn.sigmoid(z + hz)
            h = (1 - keep) * xp.tanh(n + lib.nn.sigmoid(r + hr) * hn) + keep * h
            return h, h

        given = p["letters.weight"][text] @ p["gru.weight_ih_l0"].T + p["gru.bias_ih_l0"]
        states = lib.nn.standardize(lib.scan(cell, xp.zeros((12, 48)), given)[1])
        return linear(p, "out", states * p["norm.weight"] + p["norm.bias"])

    forward = in_jax if side == "jax" else lambda p, text: tdfunc.nn.call(model, p, text)
    return descent(lib, lambda p: cross_entropy(lib, forward(p, text[:-1]), text[1:]), params)


def beam_search(side):
    """Eight beams through a small recurrent model, for 32 prompts."""
    lib = library(side)
    xp, letters, mix, out = lib.xp, data(lib, 100, 32), data(lib, 32, 32) / 6, data(lib, 32, 100) / 3
    top = torch.topk if side == "tdfunc" else lib.lax.top_k

    def step(beams, _):
        states, scores = beams
        logits = states @ out
        scores, best = top((scores[:, None] + logits - lib.logsumexp(logits, -1)[:, None]).reshape(-1), 8)
        return (xp.tanh(states[best // 100] @ mix + letters[best % 100]), scores), None

    def search(states):
        return lib.scan(step, (states, xp.zeros(8)), None, length=30)[0][1][0]

    return lambda states: lib.vmap(search)(states).mean(), (data(lib, 32, 8, 32),)


def prioritized_replay(side):
    """A linear value function. The buffer passes through the branch that learns, which writes new priorities."""
    lib = library(side)
    xp, random, at, rows = lib.xp, lib.random, lib.at, 2000

    def learn(weights, memory, key):
        totals = xp.cumsum(memory["priority"], 0)
        picked = xp.clip(xp.searchsorted(totals, random.uniform(key, (32,)) * totals[-1]), 0, rows - 1)
        errors = memory["reward"][picked] - memory["state"][picked] @ weights
        priority = at(memory["priority"])[picked].set(xp.abs(errors) + 0.1)
        return weights + 0.01 * errors @ memory["state"][picked], memory | {"priority": priority}

    def step(carry, given):
        (weights, memory), (t, key) = carry, given
        state = random.normal(key, (8,))
        row = {"state": state, "reward": state[0] - state[1], "priority": xp.ones(())}
        memory = {name: at(memory[name])[t].set(row[name]) for name in row}
        carry = lib.cond(t % 8 == 7, learn, lambda *kept: kept[:2], weights, memory, random.fold_in(key, 1))
        return carry, (weights**2).sum()

    def run(key):
        memory = {"state": xp.zeros((rows, 8)), "reward": xp.zeros(rows), "priority": xp.zeros(rows)}
        return lib.scan(step, (xp.zeros(8), memory), (xp.arange(400), random.split(key, 400)))[1].mean()

    return over_seeds(lib, run, 8)


def gravitation(side):
    """Leapfrog steps of 48 bodies, in 16 systems."""
    lib = library(side)

    def step(state, _):
        places, speeds = state
        gaps = places[None] - places[:, None]
        speeds = speeds + 0.001 * (gaps * ((gaps**2).sum(-1, keepdims=True) + 0.1) ** -1.5).sum(1)
        return (places + 0.01 * speeds, speeds), None

    def run(places):
        return (lib.scan(step, (places, 0 * places), None, length=60)[0][1] ** 2).mean()

    return lambda places: lib.vmap(run)(places).mean(), (data(lib, 16, 48, 3),)


def planning(side):
    """The cross-entropy method swings up a pendulum: many short rollouts, of which the best are kept."""
    lib = library(side)
    xp, random = lib.xp, lib.random

    def cost(torques):
        def swing(state, torque):
            speed = xp.clip(state[1] + 0.05 * (15 * xp.sin(state[0]) + 3 * xp.tanh(torque)), -8, 8)
            return (state[0] + 0.05 * speed, speed), 1 - xp.cos(state[0]) + 0.01 * speed**2

        return lib.scan(swing, (xp.ones(()) * math.pi, xp.zeros(())), torques)[1].sum()

    def improve(belief, key):
        plans = belief[0] + belief[1] * random.normal(key, (200, 25))
        costs = lib.vmap(cost)(plans)
        best = plans[xp.argsort(costs)[:20]]
        return (best.mean(0), xp.sqrt(((best - best.mean(0)) ** 2).mean(0))), costs.mean()

    return over_seeds(lib, lambda key: lib.scan(improve, (xp.zeros(25), xp.ones(25)), random.split(key, 10))[1][-1], 8)


PROGRAMS = [
    gibbs_sampler,
    gaussian_process,
    hidden_markov_model,
    character_gru,
    beam_search,
    prioritized_replay,
    gravitation,
    planning,
]
