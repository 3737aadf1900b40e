"""accelerate with tree batches. It keeps its settings in a singleton, so only one test makes an `Accelerator`."""

import os
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import send_to_device
from rank_pool import on_ranks
from torch.utils.data import DataLoader

import tdfunc
from tdfunc.distributed import all_gather
from tdfunc.testing import assert_close


class Words(tdfunc.TensorClass):
    x: torch.Tensor
    word: object


def datasets():
    entries = {"x": torch.randn(8, 2), "word": list("abcdefgh")}
    return tdfunc.freeze(entries, [8]), tdfunc.TensorDict(entries, [8]), Words(**entries, batch_size=[8])


class Encoder(torch.nn.Linear):
    def forward(self, batch):
        return batch.copy().set("x", super().forward(batch["x"]))


def test_send_to_device_keeps_the_batch_size():
    for data in datasets():
        moved = send_to_device({"batch": data}, "meta")["batch"]
        assert type(moved) is type(data) and moved.batch_size == (8,) and moved["x"].is_meta
        assert moved["word"].tolist() == list("abcdefgh")


@on_ranks(2)
def test_prepare_on_two_ranks():
    rank = dist.get_rank()
    launcher = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}
    with mock.patch.dict(os.environ, {"OMP_NUM_THREADS": "1"} | {k: str(v) for k, v in launcher.items()}):
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    model = accelerator.prepare(Encoder(2, 2))
    for data in datasets():
        batches = list(accelerator.prepare(DataLoader(data, batch_size=2)))
        assert_close(batches, data.split(2)[rank::2])
        assert_close(all_gather(batches[0]), data[:4])
        with torch.no_grad():
            out = model(batches[0])
        assert type(out) is type(data) and out["x"].dtype == torch.float32
        if tdfunc.is_tensorclass(data):
            assert out.batch_size == (2,)
        else:  # accelerate rebuilds mappings from their items, so the batch size has to be given again
            assert out.batch_size == ()
            assert tdfunc.freeze(out, [2])[1]["word"] == batches[0][1]["word"]
            gathered = accelerator.gather(batches[0].select("x"))
            assert gathered.batch_size == ()
            assert_close(tdfunc.freeze(gathered, "auto")["x"], data["x"][:4])
