"""One Adam step of an MLP ensemble, in each way that people write it.

Each side takes the members and the data, and returns a function that steps and gives every member's loss.
"""

import functools
import importlib

import torch
from torch import nn
from torch.nn.functional import mse_loss

import tdfunc

#: Members, width and rows.
SIZES = {"64 small": (64, 32, 32), "16 medium": (16, 128, 128), "5 large": (5, 512, 256)}
RATE = 1e-3


def problem(size, device):
    members, width, rows = SIZES[size]
    torch.manual_seed(0)

    def mlp():
        return nn.Sequential(nn.Linear(16, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    return [mlp().to(device) for _ in range(members)], torch.randn(rows, 16).to(device), torch.randn(rows, 1).to(device)


def with_fused_adam(parameters, losses, compiled=False):
    optimizer = torch.optim.Adam(parameters, RATE, fused=True)
    losses = torch.compile(losses) if compiled else losses

    def step():
        optimizer.zero_grad()
        out = losses()
        out.sum().backward()
        optimizer.step()
        return out

    return step


def loop(members, x, y):
    parameters = [p for member in members for p in member.parameters()]
    return with_fused_adam(parameters, lambda: torch.stack([mse_loss(member(x), y) for member in members]))


def torch_func(members, x, y):
    params, _ = torch.func.stack_module_state(members)
    losses = torch.vmap(lambda p: mse_loss(torch.func.functional_call(members[0], p, x), y))
    return with_fused_adam(params.values(), lambda: losses(params))


def stacked_layers(members):
    """Weights `[members, in, out]` and biases `[members, 1, out]`."""
    layers = [[member[i] for member in members] for i in (0, 2, 4)]
    return [
        (torch.stack([m.weight.T for m in ms]).detach(), torch.stack([m.bias[None] for m in ms]).detach())
        for ms in layers
    ]


def baddbmm(members, x, y):
    layers = stacked_layers(members)

    def losses():
        h = x.expand(len(members), -1, -1)
        for i, (weight, bias) in enumerate(layers):
            h = torch.baddbmm(bias, h.relu() if i else h, weight)
        return (h - y).square().mean((1, 2))

    return with_fused_adam([p.requires_grad_() for layer in layers for p in layer], losses)


def tensordict(members, x, y, compiled=False):
    params = importlib.import_module("tensordict").from_modules(*members)

    def loss(p):
        with p.to_module(members[0]):
            return mse_loss(members[0](x), y)

    return with_fused_adam(list(params.values(True, True)), lambda: torch.vmap(loss)(params), compiled)


def module(members, x, y):
    ensemble = tdfunc.nn.Ensemble(members)
    return with_fused_adam(ensemble.parameters(), lambda: (ensemble(x) - y).square().mean((1, 2)))


def carried(step, *carry):
    state = list(carry)

    def run():
        *state[:], losses = step(*state)
        return losses

    return run


def pure(members, x, y, transform=lambda step: step, form=tdfunc.freeze):
    opt, params = tdfunc.optim.adam(RATE), form(tdfunc.stack(map(tdfunc.nn.parameters, members)))
    gradient = tdfunc.vmap(tdfunc.value_and_grad(lambda p: mse_loss(tdfunc.nn.call(members[0], p, x), y)))

    def step(params, state):
        losses, grads = gradient(params)
        return *opt.step(params, grads, state), losses

    return carried(transform(step), params, opt.init(params))


def jax_optax(members, x, y):
    jax, optax = importlib.import_module("jax"), importlib.import_module("optax")
    device = jax.devices("cpu" if x.is_cpu else None)[0]
    params, x, y = jax.tree.map(lambda t: jax.device_put(t.cpu().numpy(), device), (stacked_layers(members), x, y))
    opt = optax.adam(RATE)

    def loss(layers):
        h = x
        for i, (weight, bias) in enumerate(layers):
            h = (jax.nn.relu(h) if i else h) @ weight + bias
        return ((h - y) ** 2).mean()

    @jax.jit
    def step(params, state):
        losses, grads = jax.vmap(jax.value_and_grad(loss))(params)
        updates, state = opt.update(grads, state)
        return optax.apply_updates(params, updates), state, losses

    return carried(lambda *carry: jax.block_until_ready(step(*carry)), params, opt.init(params))


SIDES = {
    "Python loop": loop,
    "torch.func recipe": torch_func,
    "hand-written baddbmm": baddbmm,
    "tensordict": tensordict,
    "tensordict, compiled": functools.partial(tensordict, compiled=True),
    "JAX and optax, jit": jax_optax,
    "tdfunc, Ensemble": module,
    "tdfunc, pure": pure,
    "tdfunc, pure, packed": functools.partial(pure, form=tdfunc.pack),
    "tdfunc, torch.compile": functools.partial(pure, transform=functools.partial(torch.compile, fullgraph=True)),
    "tdfunc, jit": functools.partial(pure, transform=lambda step: tdfunc.jit(step)),
}
