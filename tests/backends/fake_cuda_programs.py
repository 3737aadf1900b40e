"""Traces programs with fake CUDA tensors, and launches their pieces on fake tensors, which checks shapes and devices.

It needs a CUDA build of torch, and changes its process-wide settings, so
 `test_device.py` runs it in a process of its own.
"""

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import tdfunc
from tdfunc import debug, nn, optim, random
from tdfunc.backends import choice
from tdfunc.backends.device.schedule import Launches, OnHost, Repeat, Schedule

GPU = torch.device("cuda", 0)


def trained(model, x, key):
    opt = optim.adam(1e-2)

    def loss(params, buffers, x, key):
        with random.use(key):
            out, buffers = nn.call_with_state(model, params, buffers, x)
        return (out[0] if isinstance(out, tuple) else out).square().mean(), buffers

    def step(carry, key):
        params, state, buffers = carry
        value, buffers = loss(params, buffers, x, key)
        grads = params * value  # autograd's engine would need a real GPU
        debug.check(value.isfinite(), "lost")
        params, state = tdfunc.cond(random.bernoulli(key), opt.step, lambda p, g, s: (p, s), params, grads, state)
        return (params, state, buffers), value + random.uniform(key) + torch.tensor(1.0)

    params, buffers = [tree.to(GPU) for tree in (nn.parameters(model), nn.buffers(model))]
    return tdfunc.scan(step, (params, opt.init(params), buffers), random.split(key, 100))[1]


class Resampling(torch.nn.Linear):
    def forward(self, x):
        return F.grid_sample(x[None], super().forward(x[None]), align_corners=False)


class Cell(torch.nn.GRUCell):
    def forward(self, x):
        return super().forward(x[0])


MODULES = [
    lambda: torch.nn.Sequential(torch.nn.Conv1d(3, 4, 2), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.1)),
    lambda: torch.nn.GRU(8, 4),
    lambda: Cell(8, 4),
    lambda: Resampling(8, 2),
    lambda: torch.nn.TransformerEncoderLayer(8, 1, 8, dropout=0.0),
]


def launch_on_fakes(instructions, memory):
    for instruction in instructions:
        assert not isinstance(instruction, OnHost), f"the host would wait for {instruction.step.op}"
        if isinstance(instruction, Launches):
            for piece in instruction.pieces:
                piece.launch(memory, compiles=False)
        else:
            for body in [instruction.body] if isinstance(instruction, Repeat) else instruction.cases:
                launch_on_fakes(body, memory)


class Traced(Exception):
    pass


def check(graph):
    schedule = Schedule(graph, GPU)
    with FakeTensorMode():
        buffers = [*schedule.buffers, *schedule.inputs]
        launch_on_fakes(schedule.instructions, {b: torch.empty(b.shape, dtype=b.dtype, device=GPU) for b in buffers})
    raise Traced


def main():
    torch.cuda._lazy_init = lambda: None
    with FakeTensorMode():  # opening one gives torch a device guard for CUDA
        pass
    choice.BACKENDS["inductor"] = choice.BACKENDS["inductor"]._replace(build=check)
    for make in MODULES:
        model = make()
        run = tdfunc.jit(lambda x, key, model=model: trained(model, x.to(GPU), key.to(GPU)), backend="inductor")
        try:
            run(torch.ones(2, 3, 8), random.key(0))
        except Traced:
            print("traced")


if __name__ == "__main__":
    main()
