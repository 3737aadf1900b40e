"""What an object holds, and the errors for tensors that would be passed over in one."""

import collections
import dataclasses
import functools
import logging
import types
import weakref

import numpy as np
import pytest
import torch

import tdfunc
from tdfunc.core.contents import attributes_of, hides_tensors, set_attributes
from tdfunc.leaves.plain import is_plain_tensor

GLOBAL = torch.ones(1)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Box:
    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value


HOLDERS = {
    "attribute": Box,
    "attribute of an attribute": lambda x: Box(Box({"k": [x]})),
    "slot": Slotted,
    "namespace": lambda x: types.SimpleNamespace(x=x),
    "closure": lambda x: lambda: x,
    "default": lambda x: lambda y=x: y,
    "partial": lambda x: functools.partial(max, key=x),
    "method": lambda x: Box(x).get,
    "deque in an object": lambda x: Box(collections.deque([x])),
    "array of objects": lambda x: Box(np.array([Box(x)])),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_tensor_is_found_wherever_it_is_held(hold):
    assert hides_tensors(hold(torch.ones(1))) and not hides_tensors(hold(1.5))
    with pytest.raises(TypeError, match="passed over"):
        tdfunc.grad(lambda p: p["x"].sum())({"x": torch.ones(1), "held": hold(torch.ones(1))})


def test_what_is_only_referred_to_is_not_held():
    class WithClassAttribute:
        table = GLOBAL

    cycle = Box(None)
    cycle.value = [
        cycle,
        torch,
        logging.getLogger(),
        lambda: GLOBAL,
        WithClassAttribute(),
        tdfunc.NonTensorData(GLOBAL),
    ]
    assert not hides_tensors(cycle) and not hides_tensors(torch.nn.ReLU())
    assert hides_tensors(weakref.ref(GLOBAL))


@pytest.mark.parametrize(
    "use",
    [tdfunc.grad(lambda p: p["x"].sum()), tdfunc.optim.sgd(0.1).init, tdfunc.ravel, lambda p: tdfunc.map(abs, p)],
    ids=["grad", "optimizer", "ravel", "map"],
)
def test_a_module_in_a_pytree_names_the_remedy(use):
    with pytest.raises(TypeError, match=r"Linear.*nn\.parameters"):
        use({"net": torch.nn.Linear(1, 1), "x": torch.ones(1)})


def test_attributes_include_slots():
    class Both(Slotted):
        pass

    empty = object.__new__(Both)
    assert attributes_of(empty) == {}
    set_attributes(empty, {"value": 1, "other": 2})
    assert (empty.value, vars(empty), attributes_of(empty)) == (1, {"other": 2}, {"value": 1, "other": 2})


def test_plain_tensors():
    x = torch.eye(2)
    assert is_plain_tensor(x) and is_plain_tensor(torch.nn.Parameter(x))
    others = [
        x.to_sparse(),
        x.as_subclass(type("Sub", (torch.Tensor,), {})),
        torch.nested.nested_tensor([x], layout=torch.jagged),
        1,
    ]
    assert not any(map(is_plain_tensor, others))
