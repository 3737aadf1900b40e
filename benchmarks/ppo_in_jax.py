"""The program of examples/cartpole_ppo.py, line for line in JAX and optax. It draws the same random numbers."""

import math

import jax
import jax.numpy as jnp
import optax
from cartpole_ppo import (
    CARTS,
    CLIP,
    DISCOUNT,
    ENTROPY_BONUS,
    EPOCHS,
    LEARNING_RATE,
    LONGEST_EPISODE,
    MINIBATCHES,
    STEPS,
    TRACE_DECAY,
    UPDATES,
)
from jax import random

optimizer = optax.chain(
    optax.clip_by_global_norm(0.5),
    optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, UPDATES * EPOCHS * MINIBATCHES), eps=1e-5),
)


def from_tdfunc(agents):
    """Untrained agents, as the example's `start` makes them under `vmap`. JAX programs keep weights as [in, out]."""
    params, _, carts = agents
    params = jax.tree.map(lambda x: jnp.asarray((x.mT if x.ndim == 3 else x).numpy()), params.to_dict())
    return params, jax.vmap(optimizer.init)(params), jax.tree.map(lambda x: jnp.asarray(x.numpy()), carts.to_dict())


def mlp(layers, x):
    for i in "024":
        x = (x if i == "0" else jnp.tanh(x)) @ layers[i]["weight"] + layers[i]["bias"]
    return x


def policy(params, observation):
    return jax.nn.log_softmax(mlp(params["actor"], observation))


def value(params, observation):
    return 10 * mlp(params["critic"], observation)[..., 0]


def push(observation, action):
    _, speed, angle, spin = observation
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    drive = (20.0 * action - 10 + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * drive) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    after = observation + 0.02 * jnp.stack([speed, drive - 0.05 * turn * cos / 1.1, spin, turn])
    return after, (abs(after[0]) > 2.4) | (abs(after[2]) > math.radians(12))


def rollout(params, cart, key):
    def step(cart, keys):
        log_probs = policy(params, cart["observation"])
        action = random.categorical(keys[0], log_probs)
        after, failed = push(cart["observation"], action)
        age = cart["age"] + 1
        ended = failed | (age >= LONGEST_EPISODE)
        row = {"observation": cart["observation"], "action": action, "log_probs": log_probs, "after": after}
        fresh = random.uniform(keys[1], (4,), minval=-0.05, maxval=0.05)
        restarted, going = {"observation": fresh, "age": 0, "last_return": age}, {"observation": after, "age": age}
        cart = jax.tree.map(lambda a, b: jnp.where(ended, a, b), restarted, cart | going)
        return cart, row | {"failed": failed, "ended": ended}

    cart, rows = jax.lax.scan(step, cart, random.split(key, (STEPS, 2)))
    return cart, with_advantages(params, rows)


def with_advantages(params, rows):
    values = value(params, rows["observation"])
    surprises = 1 + DISCOUNT * value(params, rows["after"]) * ~rows["failed"] - values

    def step_back(later, row):
        surprise, ended = row
        advantage = surprise + DISCOUNT * TRACE_DECAY * later * ~ended
        return advantage, advantage

    _, advantages = jax.lax.scan(step_back, 0.0, (surprises, rows["ended"]), reverse=True)
    kept = {name: rows[name] for name in ("observation", "action", "log_probs")}
    return kept | {"advantage": advantages, "target": advantages + values}


def loss(params, batch):
    log_probs = policy(params, batch["observation"])
    ratio = jnp.exp(jnp.take_along_axis(log_probs - batch["log_probs"], batch["action"][:, None], -1)[:, 0])
    advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std(ddof=1) + 1e-8)
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
    error = (value(params, batch["observation"]) - batch["target"]) / 10
    return (0.5 * error**2 - gain - ENTROPY_BONUS * entropy).mean()


def update(agent, key):
    params, state, carts = agent
    play_key, shuffle_key = random.split(key)
    carts, rows = jax.vmap(rollout, in_axes=(None, 0, 0))(params, carts, random.split(play_key, CARTS))

    def learn(carry, batch):
        params, state = carry
        changes, state = optimizer.update(jax.grad(loss)(params, batch), state)
        return (optax.apply_updates(params, changes), state), None

    def epoch(carry, key):
        order = random.permutation(key, CARTS * STEPS).reshape(MINIBATCHES, -1)
        return jax.lax.scan(learn, carry, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[order], rows))

    (params, state), _ = jax.lax.scan(epoch, (params, state), random.split(shuffle_key, EPOCHS))
    return (params, state, carts), carts["last_return"].mean()
