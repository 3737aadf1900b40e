"""What a tensorclass makes of its fields' annotations and of its options."""

import copy
import dataclasses
import inspect
import pickle
import sys
import types
from typing import Any

import numpy as np
import pytest
import torch

import tdfunc
from tdfunc import TensorClass, tensorclass

PRELUDE = """
from typing import *
import numpy.typing as npt
import torch, tdfunc
Observation, Image = torch.Tensor, NewType("Image", torch.Tensor)
Bounded = TypeVar("Bounded", bound=torch.Tensor)
class Inner(tdfunc.TensorClass):
    a: torch.Tensor
MaybeInner = Inner | None
"""
FUTURE = pytest.mark.parametrize("future", ["", "from __future__ import annotations"], ids=["plain", "future"])


@pytest.fixture
def define(monkeypatch):
    def run(source):
        module = types.ModuleType("users_module")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(source, vars(module))
        return module

    return run


@FUTURE
@pytest.mark.parametrize(
    ("annotation", "is_tensor"),
    [
        *[
            (text, True)
            for text in ("Observation", "Observation | None", "Optional['Observation']", "Image", "Bounded")
        ],
        *[(text, True) for text in ("Annotated[Observation, 'b c']", "torch.nn.Parameter", "npt.NDArray", "Any")],
        *[(text, False) for text in ("tuple[float, float]", "Literal['Tensor']", "Annotated[tuple, 'Tensor']")],
    ],
)
def test_a_tensor_annotation_is_seen_however_it_is_spelled(define, future, annotation, is_tensor):
    module = define(f"{future}{PRELUDE}class Row(tdfunc.TensorClass):\n    x: {annotation}")
    assert isinstance(module.Row((1.0, 2.0)).x, torch.Tensor) == is_tensor


@FUTURE
@pytest.mark.parametrize("header", ["class Outer(tdfunc.TensorClass):", "@tdfunc.tensorclass\nclass Outer:"])
@pytest.mark.parametrize("annotation", ["Inner", "Inner | None", "Optional[Inner]", "MaybeInner", "'Later | None'"])
def test_a_dict_becomes_the_annotated_record(define, future, header, annotation):
    module = define(f"{future}{PRELUDE}{header}\n    inner: {annotation}\n    n: ClassVar[int] = 1\nLater = Inner")

    class Child(module.Outer):  # in another module, which has none of these names
        pass

    for cls in (module.Outer, Child):
        assert type(cls({"a": torch.ones(2)}, batch_size=[2]).inner) is module.Inner


LOCAL = """
if TYPE_CHECKING:
    from somewhere import Absent, Tensor
def make():
    class Part(tdfunc.TensorClass):
        a: Observation | Absent
    class Whole(tdfunc.TensorClass):
        part: Part
        next: Whole | None = None
        b: Tensor = (3.0,)
        c: Absent = (4.0,)
    return Part, Whole
"""
UNQUOTED = pytest.param("", marks=pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated"))


@pytest.mark.parametrize("future", ["from __future__ import annotations", UNQUOTED])
def test_local_classes_forward_references_and_names_for_type_checkers(define, future):
    Part, Whole = define(future + PRELUDE + LOCAL).make()
    whole = Whole({"a": (1.0, 2.0)}, {"part": {"a": 0.0}})
    assert (type(whole.part), type(whole.next)) == (Part, Whole)
    assert (whole.part.a.tolist(), whole.b.tolist(), whole.c) == ([1, 2], [3], (4.0,))


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the type statement is newer")
def test_type_statements(define):
    module = define(f"{PRELUDE}type Nest = Observation | list[Nest]\nclass Row(tdfunc.TensorClass):\n    x: Nest")
    assert module.Row((1.0, 2.0)).x.tolist() == [1, 2]


class Layer(TensorClass):
    w: torch.Tensor
    scale: Any = tdfunc.field(default=2.0, static=True)
    name: str = tdfunc.field(default="dense", static=True)
    label: str = "cat"


@pytest.mark.parametrize("value", [2.0, [1, 2], {"k": 1}, np.float32(2), torch.ones(2)], ids=type)
def test_a_static_field_is_always_a_constant(value):
    made, assigned = Layer(torch.ones(2), value, batch_size=2), Layer(torch.ones(2), batch_size=2)
    assigned.scale = value
    converted = Layer.from_tensordict(tdfunc.TensorDict(w=torch.ones(2), batch_size=2), {"scale": value})
    for layer in (made, assigned, converted, dataclasses.replace(made, scale=value)):
        for out in (layer[0], layer * 3, torch.stack([layer, layer]), tdfunc.pack(layer).flip(0)):
            assert out.scale is value


def test_rows_cannot_differ_in_a_static_field():
    a, b = Layer(torch.ones(2), 1.0, batch_size=2), Layer(torch.zeros(2), 2.0, batch_size=2)
    for mix in (lambda: torch.stack([a, b]), lambda: a.at[0].set(b[0]), lambda: a.__setitem__(0, b[0])):
        with pytest.raises(ValueError, match="'scale' is static"):
            mix()
    assert a.scale == 1.0 and a.w.all()


def test_strings_from_rows_make_a_column_unless_static():
    layers = Layer.from_rows([{"w": 1.0}, {"w": 2.0}])
    assert layers.label.tolist() == ["cat", "cat"] and layers.name == "dense"


def test_tensors_in_containers_never_hide_in_a_constant():
    class Net(TensorClass):
        layers: list
        state: tuple
        options: dict

    net = Net([{"w": torch.ones(2, n)} for n in (1, 2, 3)], (torch.ones(2), 1), {"k": (torch.ones(2),)}, batch_size=2)
    row = (net * 2)[0]
    assert (row.layers[2]["w"].tolist(), row.state, row.options["k"]) == ([2, 2, 2], (2, 1), (2,))


NEEDED = "batch_size clone copy detach device exclude lock_ names select set shape to unlock_ update update_".split()


def test_a_field_wins_over_every_method_but_the_few_that_trees_need():
    for name in [name for name in dir(TensorClass) if name[0] != "_" and name not in NEEDED]:
        cls = type("Row", (TensorClass,), {"__annotations__": {name: torch.Tensor}})
        record = cls(torch.arange(4.0), batch_size=4)
        record[0] = record[3]
        record += 1
        with TensorClass.reshape(record, 2, 2) as inside:
            setattr(inside, name, getattr(inside, name) + 1)
        mapped = tdfunc.vmap(lambda row: tdfunc.map(torch.neg, row))(record.to("cpu"))
        out = torch.cat(tdfunc.split(tdfunc.pad(tdfunc.stack(tdfunc.unbind(mapped)), [0, 1]), 2))
        out = copy.deepcopy(torch.flip(torch.reshape(out, [5]), [0]))
        assert getattr(out, name).tolist() == [0, -5, -4, -3, -5] and name in repr(out), name


def test_assigning_to_a_method_is_refused():
    with pytest.raises(AttributeError, match="no field 'max'"):
        Layer(torch.ones(1)).max = 3


class Frozen(TensorClass["frozen", "nocast"]):
    x: torch.Tensor
    step: Any = 0


def test_options_in_brackets():
    record = pickle.loads(pickle.dumps(Frozen(torch.ones(2), np.zeros(3), batch_size=2)))
    assert record[0].step.shape == (3,) and type(record.set("step", 3).step) is int
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.step = 1
    assert TensorClass["nocast", "frozen"] is TensorClass["frozen", "nocast"]
    for options in ("typo", ("nocast", "autocast")):
        with pytest.raises(ValueError, match="typo|only one"):
            TensorClass[options]


def test_autocast():
    @tensorclass(autocast=True)
    class Cast:
        x: torch.Tensor
        count: int
        array: np.ndarray
        layer: Layer

    record = Cast([1, 2], torch.tensor(2.5), [3], tdfunc.TensorDict(w=1.0), lock=True)
    assert (record.x.tolist(), type(record.array), type(record.layer)) == ([1, 2], np.ndarray, Layer)
    assert record.is_locked and record.count == 2 and type(record.unlock_().set("count", torch.ones(())).count) is int


def test_tensor_only_and_shadow():
    with pytest.raises(TypeError, match="tensor_only, but name"):
        tensorclass(type("Bad", (), {"__annotations__": {"name": str}}), tensor_only=True)

    class Stats(TensorClass, shadow=True, tensor_only=True):
        mean: torch.Tensor

    assert Stats(torch.arange(3), batch_size=3)[1:].mean.tolist() == [1, 2]
    with pytest.raises(AttributeError, match="batch_size"):
        tensorclass(type("Bad", (), {"__annotations__": {"batch_size": int}}), shadow=True)


def test_from_dataclass_makes_one_class_and_does_not_initialize_again():
    @dataclasses.dataclass
    class Step:
        x: torch.Tensor
        gain: float = 0.5

        def __post_init__(self):
            self.x = self.x + 1

    steps = torch.stack([tdfunc.from_dataclass(Step(torch.zeros(2)), auto_batch_size=True) for _ in range(3)])
    assert type(steps) is tdfunc.from_dataclass(Step) and steps.shape == (3, 2) and steps.gain == 0.5
    assert steps.x.eq(1).all()


def test_the_constructor_has_the_fields_in_its_signature_and_jaxtyped_checks_them():
    jaxtyping, beartype = pytest.importorskip("jaxtyping"), pytest.importorskip("beartype")

    @jaxtyping.jaxtyped(typechecker=beartype.beartype)
    class Checked(TensorClass):
        obs: jaxtyping.Float[torch.Tensor, "time 3"]  # noqa: F722
        action: jaxtyping.Int[torch.Tensor, "time"]  # noqa: F821
        tags: list = dataclasses.field(default_factory=list)

    class Longer(Checked):
        done: "torch.Tensor | None" = None

    assert list(inspect.signature(Longer).parameters)[:5] == ["obs", "action", "tags", "done", "batch_size"]
    good = Checked(torch.ones(2, 3), torch.arange(2), batch_size=[2])
    assert good[0].obs.shape == (3,) and Longer(good.obs, good.action, done=torch.ones(2), lock=True).is_locked
    for action in (torch.arange(5), torch.ones(2)):
        with pytest.raises(TypeError, match="action"):
            dataclasses.replace(good, action=action)
