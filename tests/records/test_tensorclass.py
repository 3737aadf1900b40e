import collections
import dataclasses
import pickle
import subprocess
import sys
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import pytest
import torch
from oracle import Pair, same

import tdfunc
from tdfunc import TensorClass, tensorclass


class Greeter:
    def greet(self):
        return "hello"


@tensorclass
class Image(Greeter):
    kind: ClassVar[str] = "image"
    pixels: torch.Tensor
    label: torch.Tensor | None = None
    path: str = "none"
    channels: int = 3
    tags: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.pixels = self.pixels / 2

    @property
    def brightness(self):
        return self.pixels.mean(-1)

    def greet(self):
        return super().greet() + " image"


@tensorclass
class Scene(Image):
    corners: Pair | None = None


@tensorclass(frozen=True)
class Fixed:
    x: torch.Tensor
    extra: dict | None = None

    def __post_init__(self):
        object.__setattr__(self, "x", self.x + 1)


@pytest.fixture
def scene():
    corners = Pair(torch.ones(4), torch.zeros(4), batch_size=[4])
    return Scene(torch.full((4, 2), 8.0), path="a.png", tags=tdfunc.NonTensorData([]), corners=corners, batch_size=[4])


@pytest.mark.parametrize(
    "operation",
    [
        lambda s: s[1:],
        lambda s: s.reshape(2, 2).unbind(1)[0],
        lambda s: torch.stack([s, s]),
        lambda s: s * 1,
        tdfunc.vmap(lambda row: row),
        torch.vmap(lambda row: row),
        lambda s: tdfunc.pytree.map(torch.clone, s),
        lambda s: tdfunc.pack(s)[0],
        lambda s: pickle.loads(pickle.dumps(s)),
        lambda s: dataclasses.replace(s, corners=s.corners),
        lambda s: Scene.from_tensordict(s.to_tensordict()),
    ],
)
def test_operations_keep_the_class_and_do_not_run_post_init_again(scene, operation):
    out = operation(scene)
    assert (type(out), type(out.corners), out.corners.shape) == (Scene, Pair, out.shape)
    assert (out.brightness == 4).all() and out.greet() == "hello image"
    assert (out.label, out.path, out.channels, out.tags, out.kind) == (None, "a.png", 3, [], "image")


def test_fields_are_checked_and_can_be_set(scene):
    assert [field.name for field in dataclasses.fields(scene)] == "pixels label path channels tags corners".split()
    scene[1] = dataclasses.replace(scene[1], label=torch.tensor(7), channels=1)
    assert scene.label.tolist() == [0, 7, 0, 0] and scene.channels.tolist() == [3, 1, 3, 3]
    for error, write in [
        (AttributeError, lambda: setattr(scene, "typo", 1)),
        (KeyError, lambda: scene.set("typo", torch.ones(4))),
        (KeyError, lambda: scene.__setitem__(0, {"typo": 1})),
        (TypeError, lambda: Scene(torch.ones(1), typo=1)),
    ]:
        with pytest.raises(error, match="typo"):
            write()
    with pytest.raises(RuntimeError, match="'label'"):
        scene.label = torch.ones(5)
    with pytest.raises(TypeError, match="pixels"):
        Scene()


@pytest.mark.parametrize("name", ["shape", "batch_size", "update", "_data"])
def test_a_field_may_not_hide_the_tree_api(name):
    with pytest.raises(AttributeError, match=f"{name}.*Rename"):
        tensorclass(type("Bad", (), {"__annotations__": {name: torch.Tensor}}))


def test_a_frozen_record_never_changes():
    record = Fixed(torch.zeros(2), {"y": torch.ones(2)}, batch_size=[2])
    twin = record
    twin += 1
    assert (
        twin.x.tolist() == [2, 2] and record.set("x", twin.x).x is twin.x and record.at[0].add(1).x.tolist() == [2, 1]
    )
    for write in (
        lambda: setattr(record, "x", twin.x),
        lambda: record.__setitem__(0, twin[0]),
        lambda: record.extra.__setitem__("z", twin.x),
        lambda: record.pop("x"),
        lambda: tdfunc.TensorDict(inner=record).zero_(),
        lambda: tdfunc.TensorDict(inner=record).set(("inner", "x"), twin.x),
    ):
        with pytest.raises((TypeError, dataclasses.FrozenInstanceError), match="frozen"):
            write()
    assert record.x.tolist() == [1, 1]


def test_classes_with_one_name_never_mix():
    a, b = (
        type("Twin", (TensorClass,), {"__annotations__": {"x": torch.Tensor}})(torch.ones(2), batch_size=2)
        for _ in "ab"
    )
    nested = [tdfunc.freeze({"n": record}, [2]) for record in (a, b)]
    for mix in (torch.add, lambda *both: torch.stack(both), lambda *both: tdfunc.pytree.map(torch.add, *both)):
        for pair in ((a, b), nested, map(tdfunc.pack, nested)):
            with pytest.raises((TypeError, ValueError), match="Twin"):
                mix(*pair)


def test_rows_come_from_any_class_with_the_same_fields():
    class Twin(TensorClass):
        left: torch.Tensor
        right: torch.Tensor

    pairs = Pair(torch.zeros(2), torch.zeros(2), batch_size=2)
    pairs[1] = Twin(torch.tensor(1.0), torch.tensor(2.0))
    assert (pairs.left.tolist(), pairs.right.tolist()) == ([0, 1], [0, 2])
    with pytest.raises(TypeError, match="Fixed"):
        pairs[0] = Fixed(torch.ones(()))


@pytest.mark.parametrize(
    "Row", [collections.namedtuple("Row", "left right"), dataclasses.make_dataclass("Row", ["left", "right"])]
)
def test_from_rows(Row):
    pairs = Pair.from_rows([Row(torch.full((2,), i), float(i)) for i in range(3)])
    same(pairs[2], Pair(torch.tensor([2, 2]), torch.tensor(2.0)))
    assert tdfunc.is_tensorclass(pairs) and tdfunc.is_tensorclass(Pair) and not tdfunc.is_tensorclass(Row)


def test_an_existing_dataclass_can_be_decorated():
    @tensorclass
    @dataclasses.dataclass(frozen=True)
    class Scaled:
        x: torch.Tensor
        scale: dataclasses.InitVar[int] = 2

        def __post_init__(self, scale):
            self.x = self.x * scale

    assert Scaled(torch.ones(2), 3, batch_size=[2])[0].x == 3 and "batch_size=[]" in repr(Scaled(torch.ones(1)))


SAMPLE = """
import torch, tdfunc
from typing import assert_type

class Step(tdfunc.TensorClass):
    obs: torch.Tensor
    env: str = "maze"

class Fixed(tdfunc.TensorClass, frozen=True):
    x: torch.Tensor

@tdfunc.tensorclass
class Plain:
    x: torch.Tensor

step = Step(torch.ones(2), batch_size=[2])
assert_type(step[0].reshape(1).to("cpu").exp().sum(0).env, str)
assert_type(tdfunc.stack([step + 1, -step]).split(1)[0].at[0].set(step), Step)
assert_type(tdfunc.map(torch.neg, step).sum(reduce=True), torch.Tensor)
assert_type(Plain(x=step.obs).x, torch.Tensor)
Step(obs="text")  # type: ignore[arg-type]
Plain(y=step.obs)  # type: ignore[call-arg]
step.typo  # type: ignore[attr-defined]
Fixed(step.obs).x = step.obs  # type: ignore[misc]
"""


def test_mypy_sees_fields_constructors_and_return_types():
    pytest.importorskip("mypy")
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--warn-unused-ignores",
        "--follow-imports=silent",
        "--config-file=",
        "-c",
        SAMPLE,
    ]
    done = subprocess.run(command, cwd=Path(tdfunc.__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_values_without_rows_are_constants():
    @tensorclass
    class Run(Generic[TypeVar("V")]):
        data: torch.Tensor
        reward: float = 0.5
        sizes: list = dataclasses.field(default_factory=lambda: [64, 64])
        options: dict = dataclasses.field(default_factory=lambda: {"lr": 0.1})
        pair: Pair = None

    run = Run(torch.ones(3), batch_size=[3])
    assert (run[0].data, run.reward, run.sizes, run.options) == (1, 0.5, [64, 64], {"lr": 0.1}) and Run[int]
    same(torch.stack([Run(torch.ones(()), reward) for reward in (1.0, 2.0)]).reward, torch.tensor([1.0, 2.0]))
    run.pair = Pair(run.data, run.data, batch_size=[3])
    same(Run.from_dict(run.to_dict(), batch_size=[3]), run)
