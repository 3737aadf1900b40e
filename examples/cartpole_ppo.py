"""PPO on cart-pole, written for one seed with ordinary modules, and then mapped over eight seeds and compiled.

The environment, the rollouts, the advantages, the epochs and the minibatches are all pure functions of a key. The
physics is that of Barto, Sutton and Anderson (1983), and an episode's return is its length, up to 500.
"""

import argparse
import math
import time

import torch
from matplotlib import figure
from tqdm import tqdm

import tdfunc
from tdfunc import debug, nn, optim, random

SEEDS, UPDATES, LOG_EVERY = 8, 50, 10
CARTS, STEPS, LONGEST_EPISODE = 16, 128, 500  # each update plays this many carts for this many steps
EPOCHS, MINIBATCHES, LEARNING_RATE = 4, 4, 2e-3
DISCOUNT, TRACE_DECAY, CLIP, ENTROPY_BONUS = 0.99, 0.95, 0.2, 0.01


def mlp(outputs):
    layers = [torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(64, outputs))


def make_networks():
    return torch.nn.ModuleDict({"actor": mlp(2), "critic": mlp(1)})


networks = make_networks()
optimizer = optim.chain(
    lambda grads: optim.clip_by_global_norm(grads, 0.5),
    optim.adam(optim.cosine_decay(LEARNING_RATE, steps=UPDATES * EPOCHS * MINIBATCHES), eps=1e-5),
)


def policy(params, observation):
    return nn.call(networks["actor"], params["actor"], observation).log_softmax(-1)


def value(params, observation):
    return 10 * nn.call(networks["critic"], params["critic"], observation).squeeze(-1)  # values reach 100


def reset(key):
    return random.uniform(key, (4,), minval=-0.05, maxval=0.05)


def push(observation, action):
    """The position, speed, angle and spin 20 ms after a push left (0) or right (1), and whether the cart failed."""
    _, speed, angle, spin = observation.unbind(-1)
    drive = (20.0 * action - 10 + 0.05 * spin**2 * angle.sin()) / 1.1
    turn = (9.8 * angle.sin() - angle.cos() * drive) / (0.5 * (4 / 3 - 0.1 * angle.cos() ** 2 / 1.1))
    after = observation + 0.02 * torch.stack([speed, drive - 0.05 * turn * angle.cos() / 1.1, spin, turn], -1)
    return after, (after[0].abs() > 2.4) | (after[2].abs() > math.radians(12))


def rollout(params, cart, key):
    """Play one cart. Returns the cart as it ends up, and a tree with a row for each step."""

    def step(cart, keys):
        log_probs = policy(params, cart["observation"])
        action = random.categorical(keys[0], log_probs)
        after, failed = push(cart["observation"], action)
        age = cart["age"] + 1
        ended = failed | (age >= LONGEST_EPISODE)
        row = {"observation": cart["observation"], "action": action, "log_probs": log_probs, "after": after}
        restarted = tdfunc.freeze({"observation": reset(keys[1]), "age": 0, "last_return": age})
        cart = tdfunc.where(ended, restarted, cart.update({"observation": after, "age": age}))
        return cart, tdfunc.freeze(row | {"failed": failed, "ended": ended})

    cart, rows = tdfunc.scan(step, cart, random.split(key, (STEPS, 2)))
    return cart, with_advantages(params, rows)


def with_advantages(params, rows):
    """Generalized advantage estimation. Every step has a reward of 1."""
    values = value(params, rows["observation"])
    surprises = 1 + DISCOUNT * value(params, rows["after"]) * ~rows["failed"] - values

    def step_back(later, row):
        surprise, ended = row
        advantage = surprise + DISCOUNT * TRACE_DECAY * later * ~ended
        return advantage, advantage

    _, advantages = tdfunc.scan(step_back, 0.0, (surprises, rows["ended"]), reverse=True)
    return rows.select("observation", "action", "log_probs").update(
        {"advantage": advantages, "target": advantages + values}
    )


def loss(params, batch):
    log_probs = policy(params, batch["observation"])
    ratio = (log_probs - batch["log_probs"]).gather(-1, batch["action"][:, None]).squeeze(-1).exp()
    advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    error = (value(params, batch["observation"]) - batch["target"]) / 10
    return (0.5 * error**2 - gain - ENTROPY_BONUS * entropy).mean()


def start(key):
    """An agent before training: its parameters, its optimizer's state, and its carts."""
    network_key, cart_key = random.split(key)
    params = nn.init(make_networks, network_key)
    new_cart = tdfunc.vmap(lambda key: tdfunc.freeze({"observation": reset(key), "age": 0, "last_return": 0}))
    return params, optimizer.init(params), new_cart(random.split(cart_key, CARTS))


def update(agent, key):
    """Play, and then learn from what happened. Returns the new agent, and the mean return of its latest episodes."""
    params, state, carts = agent
    play_key, shuffle_key = random.split(key)
    carts, rows = tdfunc.vmap(rollout, in_dims=(None, 0, 0))(params, carts, random.split(play_key, CARTS))

    def learn(carry, batch):
        params, state = carry
        return optimizer.step(params, tdfunc.grad(loss)(params, batch), state), None

    def epoch(carry, key):
        return tdfunc.scan(learn, carry, random.permutation(key, rows.flatten()).reshape(MINIBATCHES, -1))

    (params, state), _ = tdfunc.scan(epoch, (params, state), random.split(shuffle_key, EPOCHS))
    return (params, state, carts), carts["last_return"].float().mean()


def log(seed, number, mean_return):
    if (number + 1) % LOG_EVERY == 0:
        tqdm.write(f"update {number + 1:3}, seed {seed}: return {mean_return:.0f}")


def train(key, seed=None):
    """The whole experiment for one seed. Returns the trained parameters, and the return after each update.

    Given the seed's number, it shows a progress bar and logs its returns while it runs.
    """

    def step(agent, row):
        key, number = row
        agent, mean_return = update(agent, key)
        if seed is not None:
            debug.callback(log, seed, number, mean_return)
        return agent, mean_return

    start_key, update_key = random.split(key)
    rows = random.split(update_key, UPDATES), torch.arange(UPDATES)
    (params, _, _), returns = tdfunc.scan(step, start(start_key), rows, progress=seed is not None)
    return params, returns


def plot(returns, path):
    chart = figure.Figure(figsize=(7, 4), layout="constrained")
    axes, steps = chart.subplots(), CARTS * STEPS * torch.arange(1, UPDATES + 1)
    axes.plot(steps, returns.T, linewidth=0.8, alpha=0.6)
    axes.plot(steps, returns.quantile(0.5, dim=0), "k", linewidth=2, label="median")
    axes.set(xlabel="steps for each seed", ylabel="mean return of the latest episodes", title=f"PPO, {SEEDS} seeds")
    axes.legend()
    chart.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="cartpole_ppo.png", metavar="PATH", help="where to save the learning curves")
    parser.add_argument("--seed", type=int, default=0, help="the seed from which those of the agents are made")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads; several are slow on busy cores")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    keys, began = random.split(random.key(args.seed), SEEDS), time.perf_counter()
    _, returns = tdfunc.jit(tdfunc.vmap(train))(keys, torch.arange(SEEDS))
    print(f"{SEEDS * UPDATES * CARTS * STEPS:,} steps in {time.perf_counter() - began:.0f} s, compiling included")
    plot(returns, args.plot)
    print(f"learning curves: {args.plot}")
    print(f"median return: {returns[:, -1].quantile(0.5):.0f}")


if __name__ == "__main__":
    main()
