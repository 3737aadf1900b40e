"""What users can pickle since the second release, beside the things in `stored_objects.py`.

`python tests/released/later_objects.py COMMIT` adds them to the fixtures of a release, with that release checked out.
"""

import os
import pickle
import sys
import tempfile
from pathlib import Path

import torch
import torch.utils._pytree as torch_pytree
from stored_objects import Step, X, add_one, output, train
from torch.distributions import Categorical, Normal

import tdfunc
from tdfunc import nn, optim, random


@tdfunc.tensorclass(frozen=True)
class Episode:
    first: Step
    note: str


class Routed(nn.TensorDictModuleBase):
    in_keys, out_keys = ["x"], ["y"]

    @nn.dispatch
    def forward(self, tree):
        return tree.set("y", -tree["x"])


def trees():
    with tempfile.TemporaryDirectory() as folder:
        rows = {"x": X, "word": tdfunc.column(list("abcde")), "ids": tdfunc.ragged([[1], [], [2, 3], [4], [5]])}
        tdfunc.save(tdfunc.freeze(rows, [5]), folder)
        stored, writable = tdfunc.load(folder), tdfunc.load(folder, "r+")
        tdfunc.save({"x": X}, folder)  # which leaves `writable` without files
    sequences = {"pair": (X, X + 1), "layers": [{"w": X}, {"w": X[:, :1]}]}
    return {
        "stored": stored,
        "saved over": writable,
        "temporary store": tdfunc.TensorDict({"x": X}, [5]).memmap(),
        "mapped tensor": {"x": tdfunc.MemoryMappedTensor.from_tensor(X)},
        "sequences": tdfunc.freeze(sequences),
        "mutable sequences": tdfunc.TensorDict(sequences),
        "shared values": tdfunc.TensorDict({"meta": tdfunc.MetaData("m"), "all": tdfunc.UnbatchedTensor(X[0])}, [5]),
        "nested record": Episode(Step(X, batch_size=[5]), "n", batch_size=[5]),
        "key": {"key": random.key(3)},
    }


def _described():
    """The trees whose descriptions the release could pickle."""
    return {name: tree for name, tree in trees().items() if type(tree) is not dict and "sequences" not in name}


def values():
    """Objects that compare with `==`."""
    found = {f"spec of {name}": tdfunc.spec(tree) for name, tree in _described().items()}
    return found | {"functions": (tdfunc.stack, random.normal, optim.global_norm, nn.call, tdfunc.load)}


def structures():
    """torch's descriptions of trees, which compare with `==` too."""
    return {name: torch_pytree.tree_structure(tree) for name, tree in _described().items()} | {
        "ragged": torch_pytree.tree_structure(tdfunc.ragged([[1], [2, 3]]))
    }


def errors():
    found = []
    with tempfile.TemporaryDirectory() as folder:
        tdfunc.export({"x": X}, file := Path(folder, "x.npz"))
        Path(folder, "manifest.json").write_text("{")
        for path, mode in ((file, "r+"), (folder, "r")):
            try:
                tdfunc.load(path, mode)
            except Exception as error:
                found.append(error)
    return found


def distributions():
    params = tdfunc.TensorDict({"a": {"loc": X, "scale": X + 1}, "b": {"logits": X}}, [5])
    return {
        "truncated": nn.TruncatedNormal(X, X + 1, -1.0, 1.0),
        "delta": nn.Delta(X),
        "one hot": nn.OneHotCategorical(logits=X),
        "composite": nn.CompositeDistribution(params, {"a": Normal, "b": Categorical}),
    }


def modules():
    def head():
        layers = torch.nn.Sequential(torch.nn.Linear(3, 2), nn.AddStateIndependentNormalScale(2))
        return nn.TensorDictModule(layers, ["x"], ["loc", "scale"])

    def draw(**options):
        return nn.ProbabilisticTensorDictModule(["loc", "scale"], ["y"], distribution_class=Normal, **options)

    return {
        "sequences of params": nn.TensorDictParams({"pair": (torch.randn(2), torch.randn(3)), "list": [X.clone()]}),
        "wrapper": nn.TensorDictModuleWrapper(head()),
        "named steps": nn.TensorDictSequential({"first": Routed(), "then": nn.WrapModule(add_one), "last": add_one}),
        "seeded actor": nn.ProbabilisticTensorDictSequential(head(), draw(generator=3, return_log_prob=True)),
        "ensemble of LSTMs": nn.Ensemble([torch.nn.LSTM(3, 2) for _ in range(2)]),
        "ensemble of norms": nn.Ensemble([torch.nn.LayerNorm(3) for _ in range(2)], chunk_size=1),
        "ensemble of attention": nn.Ensemble([torch.nn.TransformerEncoderLayer(3, 1, 4) for _ in range(2)]),
    }


def _label(path, leaf):
    return path[0]


def _start(params):
    return {"average": params * 0}


def _sign_step(params, grads, state, lr):
    average = state["average"].lerp(grads, 0.1)
    return params - average.sign() * lr, {"average": average}


def optimizers():
    parts = {"w": optim.adafactor(), "b": optim.lion()}
    return {
        "radam": optim.radam(0.1, decoupled_weight_decay=True),
        "adagrad": optim.adagrad(0.1, initial_accumulator_value=0.5),
        "muon": optim.groups({"w": optim.muon(), "b": None}, _label),
        "custom": optim.custom(_start, _sign_step, lr=torch.tensor([0.1, 0.2])),
        "wrapped": optim.ema(optim.skip_nonfinite(optim.accumulate(optim.groups(parts, _label), 2)), 0.9),
        "chain": optim.chain(tdfunc.FrozenTensorDict.neg, optim.sgd(0.1)),
    }


def write(folder):
    runs = {}
    for name, optimizer in optimizers().items():
        params = tdfunc.freeze({"w": X[:4].view(2, 2, 3), "b": X[:2, 0]}, [2])
        midway = train(optimizer, params, optimizer.init(params), range(3))
        runs[name] = optimizer, midway, train(optimizer, *midway, range(3, 6))[0].to_dict()
    torch.save(trees(), folder / "later_trees.pt")
    torch.save({name: (module, output(module)) for name, module in modules().items()}, folder / "later_modules.pt")
    torch.save(runs, folder / "later_optimizers.pt")
    objects = {"trees": trees(), "values": values(), "errors": errors(), "distributions": distributions()}
    (folder / "later_objects.pkl").write_bytes(pickle.dumps(objects | {"structures": structures()}))
    checkpoint = {name: trees()[name] for name in ("stored", "sequences", "shared values")}
    tdfunc.distributed.save_checkpoint(checkpoint, os.path.relpath(folder / "checkpoint"))  # which it records


if __name__ == "__main__":
    import later_objects  # so that pickles name this module, and not __main__

    later_objects.write(Path(__file__).with_name(sys.argv[1]))
