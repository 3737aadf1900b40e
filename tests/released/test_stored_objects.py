"""What each release pickled still opens. Each folder beside this file was written by the commit it is named for."""

import io
import pickle
import pkgutil
from pathlib import Path

import later_objects as later
import pytest
import stored_objects as stored
import torch

import tdfunc
from tdfunc.testing import assert_close

RELEASES = ["0025fd2", "9297b55"]
READS_STRUCTURES = torch.__version__ >= "2.13"


@pytest.fixture(params=RELEASES)
def folder(request):
    return Path(__file__).with_name(request.param)


class WithoutStructures(pickle.Unpickler):
    """Passes over torch's own `TreeSpec`, whose newer pickled form older versions of torch cannot read."""

    def find_class(self, module, name):
        if module == "torch.utils._pytree":
            return type(name, (), {"__setstate__": lambda self, state: None})
        return super().find_class(module, name)


def objects_in(folder, name="objects.pkl"):
    with open(folder / name, "rb") as file:
        return (pickle.Unpickler if READS_STRUCTURES else WithoutStructures)(file).load()


def test_trees(folder):
    saved = torch.load(folder / "trees.pt", weights_only=True)
    pickled = objects_in(folder)["trees"]
    for loaded in (saved, pickled):
        assert_close(loaded, stored.trees())
        assert list(map(type, loaded.values())) == list(map(type, stored.trees().values()))


def test_values_and_errors(folder):
    loaded = objects_in(folder)
    for name, value in stored.values().items():
        if name != "structure" or READS_STRUCTURES:
            assert loaded["values"][name] == value
    assert list(map(type, loaded["errors"])) == list(map(type, stored.errors()))


#: The release, the script that made the objects, and what the names of its files start with.
SETS = [("0025fd2", stored, ""), ("9297b55", stored, ""), ("9297b55", later, "later_")]
SECOND = Path(__file__).with_name("9297b55")


@pytest.mark.parametrize(("release", "made", "prefix"), SETS)
def test_whole_modules(release, made, prefix):
    fresh, path = made.modules(), Path(__file__).with_name(release) / f"{prefix}modules.pt"
    for name, (module, output) in torch.load(path, weights_only=False).items():
        fresh[name].load_state_dict(module.state_dict())
        torch.testing.assert_close(stored.output(module), output)
        torch.testing.assert_close(stored.output(fresh[name]), output)


@pytest.mark.parametrize(("release", "made", "prefix"), SETS)
def test_optimizers_resume(release, made, prefix):
    path = Path(__file__).with_name(release) / f"{prefix}optimizers.pt"
    for name, (optimizer, midway, final) in torch.load(path, weights_only=False).items():
        for each in (optimizer, made.optimizers()[name]):
            torch.testing.assert_close(stored.train(each, *midway, range(3, 6))[0].to_dict(), final)


def test_later_trees_values_and_errors():
    loaded, trees = objects_in(SECOND, "later_objects.pkl"), later.trees()
    for each in (loaded["trees"], torch.load(SECOND / "later_trees.pt", weights_only=True)):
        assert_close(each, trees)
        assert list(map(type, each.values())) == list(map(type, trees.values()))
    assert loaded["values"] == later.values()
    assert not READS_STRUCTURES or loaded["structures"] == later.structures()
    assert list(map(type, loaded["errors"])) == list(map(type, later.errors()))
    for name, fresh in later.distributions().items():
        value = fresh.sample()
        assert_close(loaded["distributions"][name].log_prob(value), fresh.log_prob(value))


def test_a_distributed_checkpoint():
    trees = {name: later.trees()[name] for name in ("stored", "sequences", "shared values")}
    like = {name: tree * 0 for name, tree in trees.items()}
    assert_close(tdfunc.distributed.load_checkpoint(SECOND / "checkpoint", like), trees)


def test_new_pickles_name_only_public_modules():
    """So files are free to move. Only a method that is pickled apart from its object names the class that has it."""
    modules = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            if name != tdfunc.FrozenTensorDict.neg.__qualname__:
                modules.add(module if module.count(".") < 2 else f"{module}.{name}")
            return super().find_class(module, name)

    makers = [each for made in (stored, later) for each in (made.trees, made.values, made.errors, made.modules)]
    makers += [stored.optimizers, later.optimizers, later.structures, later.distributions]
    Noting(io.BytesIO(pickle.dumps([make() for make in makers]))).load()
    ours = {module for module in modules if module.startswith("tdfunc")}
    assert ours == {"tdfunc", "tdfunc.nn", "tdfunc.optim", "tdfunc.random"}


def test_public_functions_and_classes(folder):
    for (module, name), pickled in pickle.loads((folder / "names.pkl").read_bytes()).items():
        assert pickle.loads(pickled) == pkgutil.resolve_name(f"{module}:{name}")


def test_an_exported_program(folder):
    tree = stored.trees()["frozen"] + 1
    assert_close(torch.export.load(folder / "program.pt2").module()(tree), stored.Exported()(tree))
