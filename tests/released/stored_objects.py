"""One of everything that users can pickle or `torch.save`, and how to tell that a loaded one is whole.

`python tests/released/stored_objects.py COMMIT` writes the fixtures of a release, with that release checked out.
"""

import importlib
import pickle
import sys
from pathlib import Path

import torch
import torch.utils._pytree as torch_pytree

import tdfunc
from tdfunc import nn, optim

X = torch.arange(15.0).reshape(5, 3) / 7


class Step(tdfunc.TensorClass):
    obs: torch.Tensor
    env: str = "maze"


class Doubling(nn.TensorDictModuleBase):
    in_keys, out_keys = ["x"], ["y", "spare"]

    def forward(self, tree):
        return tree.update({"y": tree["x"] * 2, "spare": tree["x"]})


class Exported(torch.nn.Module):
    def forward(self, tree):
        return (tree * 2).set("total", tree["x"].sum(1))


def add_one(tree):
    return tree.set("y", tree["y"] + 1)


def trees():
    plain = {"x": X, "child": {"n": torch.arange(5)}, "unit": "m"}
    return {
        "frozen": tdfunc.freeze(plain, [5], names=["row"], device="cpu"),
        "mutable": tdfunc.TensorDict(plain, [5]),
        "packed": tdfunc.pack(tdfunc.freeze(plain, [5])),
        "column": tdfunc.freeze({"word": tdfunc.column(["a", "", "日本"]), "any": tdfunc.column([None, 1, 2.5])}, [3]),
        "ragged": tdfunc.lazy_stack([{"ids": torch.arange(n)} for n in (3, 1, 2)]),
        "record": Step(X, batch_size=[5]),
    }


def values():
    """Objects that compare with `==`."""
    tree = trees()["frozen"]
    return {
        "constant": tdfunc.NonTensorData("m"),
        "bare column": tdfunc.column(["a", "b"]),
        "spec": tdfunc.spec(tree),
        "structure": torch_pytree.tree_structure(tree),
        "interaction": nn.InteractionType.MODE,
    }


def errors():
    found = []
    for other in ({"x": torch.ones(3)}, {"y": torch.ones(2)}, {1: torch.ones(2)}):
        try:
            tdfunc.stack([{"x": torch.ones(2)}, other])
        except (ValueError, KeyError) as error:
            found.append(error)
    return found


def modules():
    def net():
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))

    head = nn.TensorDictModule(torch.nn.Sequential(net(), nn.NormalParamExtractor()), ["x"], ["loc", "scale"])
    draw = nn.ProbabilisticTensorDictModule(["loc", "scale"], ["y"], distribution_class=torch.distributions.Normal)
    return {
        "ensemble": nn.Ensemble([net(), net()]),
        "recurrent ensemble": nn.Ensemble([torch.nn.GRU(3, 2) for _ in range(2)]),
        "sequence": nn.TensorDictSequential(nn.TensorDictModule(net(), ["x"], ["y"]), add_one),
        "selected": Doubling().select_out_keys("y"),
        "routed ensemble": nn.EnsembleModule(nn.TensorDictModule(net(), ["x"], ["y"]), 2),
        "actor": nn.ProbabilisticTensorDictSequential(head, draw),
        "params": nn.TensorDictParams({"layer": {"w": torch.randn(2)}, "steps": 3}),
    }


def output(module):
    if isinstance(module, nn.TensorDictParams):
        return module.to_dict()
    if isinstance(module, nn.Ensemble):
        return module.eval()(X)
    return module.eval()(tdfunc.TensorDict({"x": X}, [5])).to_dict()


def optimizers():
    rates = torch.tensor([0.1, 0.2])
    schedule = optim.linear_warmup(optim.cosine_decay(rates, steps=5), steps=2)
    return {
        "sgd": optim.sgd(rates, momentum=0.9, nesterov=True, maximize=True),
        "adam": optim.adam(schedule, amsgrad=True),
        "adamw": optim.adamw(optim.cosine_decay(0.1, steps=5, final=0.01)),
        "rmsprop": optim.rmsprop(0.1, momentum=0.5, centered=True),
    }


def train(optimizer, params, state, steps):
    """The bias misses a gradient in step 1, which the state then records."""
    for step in steps:
        grads = params.sin()
        params, state = optimizer.step(params, grads.exclude("b") if step == 1 else grads, state)
    return params, state


def public_names():
    """Every public function and class, by its module and name. A module or a partial that holds one pickles it."""
    found = {}
    for module in ("tdfunc", "tdfunc.nn", "tdfunc.optim", "tdfunc.distributed"):
        for name in importlib.import_module(module).__all__:
            value = getattr(sys.modules[module], name)
            if getattr(value, "__name__", None) == name and callable(value):
                found[module, name] = pickle.dumps(value)
    return found


def write(folder):
    folder.mkdir()
    (folder / "names.pkl").write_bytes(pickle.dumps(public_names()))
    runs = {}
    for name, optimizer in optimizers().items():
        params = tdfunc.freeze({"w": X[:2], "b": X[:2, 0]}, [2])
        midway = train(optimizer, params, optimizer.init(params), range(3))
        runs[name] = optimizer, midway, train(optimizer, *midway, range(3, 6))[0].to_dict()
    torch.save(trees(), folder / "trees.pt")
    torch.save({name: (module, output(module)) for name, module in modules().items()}, folder / "modules.pt")
    torch.save(runs, folder / "optimizers.pt")
    (folder / "objects.pkl").write_bytes(pickle.dumps({"trees": trees(), "values": values(), "errors": errors()}))
    program = torch.export.export(Exported(), (trees()["frozen"],))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has the path of the checkout
    torch.export.save(program, folder / "program.pt2")


if __name__ == "__main__":
    import stored_objects  # so that pickles name this module, and not __main__

    stored_objects.write(Path(__file__).with_name(sys.argv[1]))
