"""What each release pickled still opens. Each folder beside this file was written by the commit it is named for."""

import pickle
from pathlib import Path

import pytest
import stored_objects as stored
import torch

from tdfunc.testing import assert_close

RELEASES = ["0025fd2"]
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


def objects_in(folder):
    with open(folder / "objects.pkl", "rb") as file:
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


def test_whole_modules(folder):
    fresh = stored.modules()
    for name, (module, output) in torch.load(folder / "modules.pt", weights_only=False).items():
        fresh[name].load_state_dict(module.state_dict())
        torch.testing.assert_close(stored.output(module), output)
        torch.testing.assert_close(stored.output(fresh[name]), output)


def test_optimizers_resume(folder):
    for name, (optimizer, midway, final) in torch.load(folder / "optimizers.pt", weights_only=False).items():
        for each in (optimizer, stored.optimizers()[name]):
            torch.testing.assert_close(stored.train(each, *midway, range(3, 6))[0].to_dict(), final)


def test_an_exported_program(folder):
    tree = stored.trees()["frozen"] + 1
    assert_close(torch.export.load(folder / "program.pt2").module()(tree), stored.Exported()(tree))
