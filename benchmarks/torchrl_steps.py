"""Times torchrl's collector and a PPO update on tdfunc and on tensordict.

    pip install --no-deps torchrl==0.15.0 hoptorch
    python benchmarks/torchrl_steps.py

Each library has a process of its own, and they take turns. The figure is the least CPU time of a call.
"""

import argparse
import json
import logging
import subprocess
import sys
import time
import warnings

import torch

SIDES = ("tdfunc", "tensordict")
ROUNDS = 30


def cases(side):
    """Functions that each do one step of work, and return a number that depends on all of it."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if side == "tdfunc":
        import tdfunc.compat

        tdfunc.compat.install()
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl import collectors, envs, modules, objectives

    torch.manual_seed(0)
    keys = ["th", "thdot"]

    class Net(torch.nn.Sequential):
        def forward(self, *inputs):
            return super().forward(torch.stack(inputs, -1))

    def net(*last):
        return Net(torch.nn.Linear(2, 64), torch.nn.Tanh(), *last)

    actor = modules.ProbabilisticActor(
        TensorDictModule(net(torch.nn.Linear(64, 2), NormalParamExtractor()), keys, ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=modules.TanhNormal,
        return_log_prob=True,
    )
    critic = modules.ValueOperator(net(torch.nn.Linear(64, 1)), in_keys=keys)
    collector = collectors.Collector(envs.PendulumEnv(), actor, frames_per_batch=100, total_frames=-1)
    collector.set_seed(0)
    batches = iter(collector)
    batch = next(batches).clone()
    with torch.no_grad():
        objectives.value.GAE(gamma=0.9, lmbda=0.9, value_network=critic)(batch)
    loss = objectives.ClipPPOLoss(actor, critic)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-4)

    def update():
        parts = loss(batch)
        total = parts["loss_objective"] + parts["loss_critic"] + parts["loss_entropy"]
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        return total.item()

    return {"collect 100 frames": lambda: next(batches)["next", "reward"].sum().item(), "PPO update": update}


def serve(side):
    """Time one round of every case for each line of input."""
    work = cases(side)
    for _ in sys.stdin:
        seconds = {}
        for name, step in work.items():
            step()
            start = time.process_time()
            step()
            seconds[name] = time.process_time() - start
        print(json.dumps(seconds), flush=True)


def compare():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, __file__, "--serve", side], **pipes) for side in SIDES]
    rounds = [[], []]
    for _ in range(ROUNDS):
        for worker, times in zip(workers, rounds, strict=True):
            print(file=worker.stdin, flush=True)
            times.append(json.loads(worker.stdout.readline()))
    for worker in workers:
        worker.communicate()
    for name in rounds[0][0]:
        ours, theirs = [min(seconds[name] for seconds in times) * 1e3 for times in rounds]
        print(f"{name}: tdfunc {ours:.2f} ms, tensordict {theirs:.2f} ms, {theirs / ours:.2f}x as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", choices=SIDES, help="be one library's process")
    parser.add_argument("--results", choices=SIDES, help="print the numbers that a few steps give")
    args = parser.parse_args()
    if args.results:
        work = cases(args.results)
        print(json.dumps([step() for _ in range(3) for step in work.values()]))
    elif args.serve:
        serve(args.serve)
    else:
        compare()
