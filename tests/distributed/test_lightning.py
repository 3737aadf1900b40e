"""A real Lightning `Trainer` with tree batches."""

import copy

import lightning
import pytest
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.utils.data import DataLoader

import tdfunc
from tdfunc.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Pairs(tdfunc.TensorClass):
    x: torch.Tensor
    target: object
    word: object


KINDS = {
    "frozen": lambda entries: tdfunc.freeze(entries, [7], names=["row"]),
    "mutable": lambda entries: tdfunc.TensorDict(entries, [7], "cpu", ["row"]),
    "record": lambda entries: Pairs(**entries, batch_size=[7]),
}


def dataset(kind):
    return KINDS[kind]({"x": torch.randn(7, 2), "target": {"y": torch.randn(7, 1)}, "word": list("abcdefg")})


def loss_of(net, batch):
    return (net(batch["x"]) - batch["target", "y"]).square().mean()


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = torch.nn.Linear(2, 1), []

    def training_step(self, batch, index):
        self.seen.append(batch)
        # Lightning finds the size of a mapping by itself, but not that of a record.
        size = len(batch) if tdfunc.is_tensorclass(batch) else None
        self.log("rows", float(len(batch)), on_step=False, on_epoch=True, batch_size=size)
        return loss_of(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(module, loader, precision):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, precision=precision, **quiet)
    trainer.fit(module, loader)
    return trainer


@pytest.mark.parametrize(
    ("kind", "precision"), [*[(kind, "32-true") for kind in KINDS], ("mutable", "64-true"), ("record", "64-true")]
)
def test_fit_matches_a_plain_loop(kind, precision):
    data, module = dataset(kind), Regression()
    dtype = torch.float64 if precision == "64-true" else torch.float32
    net, batches = copy.deepcopy(module.net).to(dtype), data.to(dtype).split(4)
    trainer = fit(module, DataLoader(data, batch_size=4), precision)
    assert [type(batch) for batch in module.seen] == [type(data)] * 2
    for seen, batch in zip(module.seen, batches, strict=True):
        assert_close(seen.rename(None), batch.rename(None))
    assert trainer.callback_metrics["rows"] == pytest.approx((4 * 4 + 3 * 3) / 7)
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    for batch in batches:
        opt.zero_grad()
        loss_of(net, batch).backward()
        opt.step()
    assert_close(module.net.weight, net.weight)


def test_a_cast_of_frozen_batches_names_the_remedy():
    with pytest.raises(ValueError, match="frozen") as caught:
        fit(Regression(), DataLoader(dataset("frozen"), batch_size=4), "64-true")
    assert "thaw()" in str(caught.value.__cause__)


@pytest.mark.parametrize("kind", KINDS)
def test_moving_a_batch_keeps_its_size(kind):
    data = dataset(kind)
    (moved,) = move_data_to_device([data], torch.device("meta"))
    assert type(moved) is type(data) and moved.batch_size == (7,) and moved["target", "y"].is_meta
