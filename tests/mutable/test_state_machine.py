"""The facade beside a model of plain dicts and tensors, with held children and frozen snapshots."""

import copy

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, rule

from tdfunc import TensorDict
from tdfunc.testing import indices

ROWS = 3
PATHS = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map(tuple)


def find(model, path):
    for key in path:
        model = model.get(key) if isinstance(model, dict) else None
    return model


def below(model):
    """Every dict and tensor in a model, itself included."""
    return [model] + [x for value in model.values() for x in below(value)] if isinstance(model, dict) else [model]


def nesting(model):
    return {key: nesting(value) for key, value in model.items()} if isinstance(model, dict) else model


def assert_matches(tree, model):
    assert list(tree.keys()) == list(model) and tree.shape == (ROWS,)
    for key, value in model.items():
        if isinstance(value, dict):
            assert_matches(tree[key], value)
        else:
            assert torch.equal(tree[key], value)


class Facade(RuleBasedStateMachine):
    handles = Bundle("handles")

    def __init__(self):
        super().__init__()
        self.watched, self.count = [], 0

    def fresh(self):
        self.count += 1
        return torch.arange(ROWS) + 10 * self.count

    def watch(self, tree, model):
        self.watched.append((tree, model))
        return tree, model

    def assign(self, handle, path, value, modelled):
        """Sets the key in both, unless the model says that the facade must refuse."""
        tree, model = handle
        way = [find(model, path[:i]) for i in range(len(path))]
        if any(isinstance(node, torch.Tensor) for node in way) or any(a is b for a in way for b in below(modelled)):
            with pytest.raises((KeyError, ValueError)):
                tree[path] = value
            return
        tree[path] = value
        for key in path[:-1]:
            model = model.setdefault(key, {})
        model[path[-1]] = modelled

    @initialize(target=handles)
    def start(self):
        a, c = self.fresh(), self.fresh()
        return self.watch(TensorDict({"a": a.clone(), "b": {"c": c.clone()}}, [ROWS]), {"a": a, "b": {"c": c}})

    @rule(handle=handles, path=PATHS)
    def set_tensor(self, handle, path):
        value = self.fresh()
        self.assign(handle, path, value.clone(), value)

    @rule(handle=handles, path=PATHS, child=handles)
    def insert_child(self, handle, path, child):
        self.assign(handle, path, *child)

    @rule(target=handles, handle=handles, key=st.sampled_from("abc"))
    def hold_child(self, handle, key):
        tree, model = handle
        return self.watch(tree[key], model[key]) if isinstance(model.get(key), dict) else handle

    @rule(handle=handles)
    def snapshot(self, handle):
        self.watch(handle[0].freeze(), copy.deepcopy(nesting(handle[1])))

    @rule(target=handles, handle=handles, thaw=st.booleans())
    def copy(self, handle, thaw):
        if thaw:
            return self.watch(handle[0].freeze().thaw(), copy.deepcopy(nesting(handle[1])))
        return self.watch(handle[0].copy(), nesting(handle[1]))

    @rule(handle=handles, path=PATHS)
    def pop(self, handle, path):
        tree, model = handle
        present = find(model, path) is not None
        assert (tree.pop(path, None) is not None) == present
        if present:
            del find(model, path[:-1])[path[-1]]

    @rule(handle=handles, key=st.sampled_from("abc"))
    def select_in_place(self, handle, key):
        tree, model = handle
        tree.select(key, inplace=True, strict=False)
        for other in set(model) - {key}:
            del model[other]

    @rule(handle=handles, paths=st.lists(PATHS, max_size=3))
    def refused_update(self, handle, paths):
        with pytest.raises((KeyError, RuntimeError)):
            handle[0].update({path: self.fresh() for path in paths} | {"bad": torch.zeros(ROWS + 1)})

    @rule(handle=handles)
    def add_in_place(self, handle):
        handle[0].add_(1)
        for leaf in {id(x): x for x in below(handle[1]) if isinstance(x, torch.Tensor)}.values():
            leaf += 1

    @rule(handle=handles, index=indices([ROWS]), value=st.integers(0, 9))
    def write_rows(self, handle, index, value):
        tree, model = handle
        tree[index] = torch.full_like(tree[index], value)
        for leaf in below(model):
            if isinstance(leaf, torch.Tensor):
                leaf[index] = value

    @invariant()
    def agree(self):
        for tree, model in self.watched:
            assert_matches(tree, model)


TestFacade = Facade.TestCase
TestFacade.settings = settings(stateful_step_count=25)
