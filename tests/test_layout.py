"""The seams of docs/architecture.md, and the public paths. `lint-imports` checks the order of the layers."""

import ast
import importlib
import inspect
import pickle
import re
from pathlib import Path

import pytest
import torch

import tdfunc

ROOT = Path(tdfunc.__file__).parent
AREAS = sorted({path.relative_to(ROOT).parts[0] for path in ROOT.rglob("*.py")})


def uses(area, names):
    """Where the code in a folder or file reads one of `names`, as an attribute or by importing it."""
    return [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in ROOT.rglob("*.py")
        if path.relative_to(ROOT).parts[0] == area
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if (isinstance(node, ast.Attribute) and node.attr in names)
        or (isinstance(node, ast.alias) and node.name in names)
    ]


DEFINING_TREES = ("leaves", "core", "tree", "mutable", "records", "familiar.py", "stores.py")


@pytest.mark.parametrize("area", [area for area in AREAS if area not in DEFINING_TREES])
def test_a_nodes_fields_stay_in_the_layers_that_define_trees(area):
    assert uses(area, {"_data", "_batch", "_names", "_device"}) == []


@pytest.mark.parametrize("area", [area for area in AREAS if area != "core"])
def test_only_the_core_knows_how_trees_are_packed(area):
    assert uses(area, {"Packed", "Buffered", "Layout", "_repacked"}) == []


@pytest.mark.parametrize(
    "name",
    ["tdfunc", "tdfunc.debug", "tdfunc.nn", "tdfunc.optim", "tdfunc.random", "tdfunc.distributed", "tdfunc.testing"],
)
def test_exported_objects_show_their_public_path(name):
    module = importlib.import_module(name)
    for export in module.__all__:
        value = getattr(module, export)
        if inspect.isclass(value) or inspect.isfunction(value):
            assert value.__module__ == name and pickle.loads(pickle.dumps(value)) is value


def test_new_pickles_name_no_file_of_the_package():
    tree = tdfunc.lazy_stack([{"x": torch.ones(n), "word": str(n), "unit": "m"} for n in (1, 2)])
    text = pickle.dumps([tree, tree.thaw(), tdfunc.spec(tree), tdfunc.MismatchError("why")], protocol=0)
    assert set(re.findall(rb"tdfunc[\w.]*", text)) == {b"tdfunc"}
