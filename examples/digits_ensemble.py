"""Train an ensemble of MLPs on handwritten digits, all members at once, as one compiled loop over steps.

Each member has its own seed, learning rate and minibatches. The data is scikit-learn's copy of the UCI optical digits
(E. Alpaydin and C. Kaynak).
"""

import argparse
import time

import torch
from matplotlib import colormaps, colors, figure
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from tqdm import tqdm

import tdfunc
from tdfunc import nn, optim

MEMBERS, ROWS, HELD_OUT = 32, 64, 360
STEPS_PER_CALL = 25  # between two updates of the progress bar


def load_data():
    digits = load_digits()
    data = tdfunc.freeze({"x": torch.tensor(digits.data / 16).float(), "y": digits.target}, "auto")
    data = data[torch.randperm(len(data), generator=torch.Generator().manual_seed(0))]
    return data.split([len(data) - HELD_OUT, HELD_OUT])


def make_model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


def finished_at():
    """The time once the device has done all that it was given."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def train_together(models, rates, train, rows, compiled):
    """Returns the stacked parameters, the losses `[steps, members]`, the seconds to compile, and those of a step."""
    params = tdfunc.stack([nn.parameters(model) for model in models])
    opt = optim.adam(lr=rates)

    def loss(p, batch):
        return cross_entropy(nn.call(models[0], p, batch["x"]), batch["y"])

    def step(carry, step_rows):
        params, state = carry
        losses, grads = tdfunc.vmap(tdfunc.value_and_grad(loss))(params, train[step_rows])  # [members, ROWS] rows
        return opt.step(params, grads, state), losses

    def take_steps(carry, rows):
        return tdfunc.scan(step, carry, rows)

    run = tdfunc.jit(take_steps) if compiled else take_steps
    carry, parts = (params, opt.init(params)), rows.split(STEPS_PER_CALL)
    start = finished_at()
    for length in {len(part) for part in parts} if compiled else ():  # a first call compiles; its result is dropped
        run(carry, rows[:length])
    compiling, history, seconds = finished_at() - start, [], []
    with tqdm(total=len(rows), desc=f"{len(models)} members") as bar:
        for part in parts:
            start = finished_at()
            carry, losses = run(carry, part)
            seconds.append((finished_at() - start) / len(part))
            history.append(losses)
            bar.update(len(part))
    return carry[0], torch.cat(history), compiling, seconds


def train_in_a_loop(models, rates, train, rows):
    """The same training with `torch.optim`, model by model. Returns the seconds for each step after the first."""
    optimizers = [torch.optim.Adam(m.parameters(), float(lr), fused=True) for m, lr in zip(models, rates, strict=True)]
    x, y, seconds = train["x"], train["y"], []
    for step_rows in rows:
        start = finished_at()
        for model, optimizer, own in zip(models, optimizers, step_rows, strict=True):
            optimizer.zero_grad()
            cross_entropy(model(x[own]), y[own]).backward()
            optimizer.step()
        seconds.append(finished_at() - start)
    return seconds[1:]


def plot(losses, rates, path):
    chart = figure.Figure(figsize=(7, 4), layout="constrained")
    axes, scale = chart.subplots(), colors.LogNorm(rates.min(), rates.max())
    smooth = losses.T.unfold(1, min(10, len(losses)), 1).mean(-1)
    for curve, rate in zip(smooth, rates.tolist(), strict=True):
        axes.plot(curve, color=colormaps["viridis"](scale(rate)), linewidth=0.8)
    axes.set(
        xlabel="step", ylabel="training loss (mean of 10 steps)", yscale="log", title=f"{len(rates)} MLPs on digits"
    )
    chart.colorbar(axes.scatter([], [], c=[], norm=scale), label="learning rate")
    chart.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="digits_ensemble.png", metavar="PATH", help="where to save the loss curves")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--eager", action="store_true", help="run without tdfunc.jit")
    mode.add_argument("--compile", action="store_true", help="run with tdfunc.jit, which is the default")
    parser.add_argument("--steps", type=int, default=300, help="training steps, at least 2")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2, since the first step is not timed")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    train, test = [part.to(device) for part in load_data()]
    models = [make_model(seed).to(device) for seed in range(MEMBERS)]
    rates = torch.logspace(-3, -1.5, MEMBERS, device=device)
    rows = torch.randint(len(train), (args.steps, MEMBERS, ROWS)).to(device)
    params, losses, compiling, together = train_together(models, rates, train, rows, not args.eager)
    looped = train_in_a_loop(models, rates, train, rows[:30])
    plot(losses.cpu(), rates.cpu(), args.plot)

    votes = tdfunc.vmap(lambda p: nn.call(models[0], p, test["x"]).softmax(-1))(params)
    each = (votes.argmax(-1) == test["y"]).float().mean(1)
    fast, slow = (1e3 * torch.tensor(seconds).median() for seconds in (together, looped))
    print(f"device: {device}")
    print(f"loss curves: {args.plot}")
    if not args.eager:
        print(f"compile time: {compiling:.1f} s")
    print(f"step time: {fast:.2f} ms")
    print(f"speed-up over a Python loop: {slow / fast:.1f}x (its step takes {slow:.2f} ms)")
    print(f"single members: {each.min():.3f} to {each.max():.3f}")
    print(f"ensemble accuracy: {(votes.mean(0).argmax(-1) == test['y']).float().mean():.3f}")


if __name__ == "__main__":
    main()
