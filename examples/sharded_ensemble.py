"""Train an ensemble whose members are divided among the ranks, each member with its own key and learning rate.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded_ensemble.py --checkpoint ensemble

`shard` gives each rank some of the members, and gathers them once they are trained. A member's initial weights,
training points and dropout masks all come from its key, so the result is the same for any number of ranks.
"""

import argparse

import torch
import torch.distributed as dist

import tdfunc
from tdfunc import nn, optim, random
from tdfunc.distributed import save_checkpoint, shard


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Dropout(0.02), torch.nn.Linear(32, 1))


def make_members(count):
    """One row for each member: its key, and its learning rate."""
    return tdfunc.freeze({"key": random.split(random.key(0), count), "lr": torch.logspace(-3, -1.5, count)}, [count])


def train(members, steps, device="cpu"):
    """Fit a sine wave. Nothing here knows about ranks."""
    model, opt = make_model().to(device), optim.adam(lr=members["lr"])

    def loss(params, x):
        return torch.nn.functional.mse_loss(nn.call(model, params, x), x.sin())

    def noisy_loss(params, key):
        with random.use(key):  # for the points, and for the model's dropout
            return loss(params, 6 * torch.rand(64, 1, device=device) - 3)

    init_keys, train_keys = random.split(members["key"]).unbind(1)
    params = nn.init(make_model, init_keys).to(device)
    state = opt.init(params)
    for step in range(steps):
        grads = tdfunc.vmap(tdfunc.grad(noisy_loss))(params, random.fold_in(train_keys, step))
        params, state = opt.step(params, grads, state)

    model.eval()
    losses = tdfunc.vmap(loss, (0, None))(params, torch.linspace(-3, 3, 64, device=device)[:, None])
    return members.update({"params": params, "state": state, "loss": losses})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--members", type=int, default=7)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--checkpoint", help="a folder for the trained members and their optimizer state")
    args = parser.parse_args()

    if args.device == "cuda":
        torch.cuda.set_device(dist.get_node_local_rank())
    dist.init_process_group(dist.get_default_backend_for_device(args.device))

    def train_here(mine):
        return train(mine, args.steps, args.device), torch.full([len(mine)], dist.get_rank())

    members, ranks = shard(train_here)(make_members(args.members).to(args.device))
    if args.checkpoint:
        save_checkpoint({"members": members}, args.checkpoint)
    if dist.get_rank() == 0:
        for i, member in enumerate(members):
            print(f"member {i} on rank {ranks[i]}: lr {member['lr']:.4f}, loss {member['loss']:.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
