"""`shard` gives what one process would, on any number of ranks."""

import pytest
import torch
import torch.distributed as dist
from rank_pool import on_ranks

import tdfunc
from tdfunc import random
from tdfunc.distributed import shard
from tdfunc.testing import assert_close


class Score(tdfunc.TensorClass):
    total: torch.Tensor


def walk(members, scale, columns, *, shift):
    """Results of every kind, for any batch of members. The members of `columns` are its second dim."""
    steps = tdfunc.vmap(lambda key: random.normal(key, (3,)))(members["key"]) * scale + shift
    scores = Score(steps.sum(1), batch_size=members.batch_size)
    return {"members": members.set("steps", steps), "other": [scores, members.thaw(), members["name"], None]}, -columns


def compare_with_one_process(counts):
    for count in counts:
        rows = {
            "name": tdfunc.column([f"m{i}" for i in range(count)]),
            "ids": tdfunc.ragged([[1] * i for i in range(count)]),
        }
        members = tdfunc.freeze(rows | {"key": random.split(random.key(0), count)}, [count])
        args, seen = (members, torch.arange(3.0), torch.rand(2, count)), []

        def noted(mine, *rest, seen=seen, **options):
            seen.append(len(mine))
            return walk(mine, *rest, **options)

        got, want = shard(noted, (0, None, 1), (0, 1))(*args, shift=2), walk(*args, shift=2)
        assert_close(got, want, rtol=0, atol=0)
        assert list(map(type, got[0]["other"])) == list(map(type, want[0]["other"]))
        ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
        assert seen == [max(len(torch.arange(count).tensor_split(ranks)[rank]), 1)]


def test_without_a_process_group():
    compare_with_one_process([5])


@on_ranks(2)
def test_unequal_shares_on_two_ranks():
    compare_with_one_process([5])


@on_ranks(3)
def test_unequal_shares_and_idle_ranks_on_three():
    compare_with_one_process([7, 2, 1])


@on_ranks(2)
def test_a_mistake_on_one_rank_raises_on_all():
    def fail_on_the_second(x):
        return x[[2]]  # it has two members

    x = torch.arange(5.0)
    for call, error, message in [
        (lambda: shard(fail_on_the_second)(x), IndexError, "out of bounds"),
        (lambda: shard(torch.neg)(x[dist.get_rank() :]), tdfunc.MismatchError, "rank 1 has 4 members"),
        (lambda: shard(torch.add)(x, x[:4]), tdfunc.MismatchError, r"sizes \[4, 5\]"),
        (lambda: shard(torch.sum)(x), IndexError, "a row for each member"),
        (lambda: shard(lambda x: x[:2])(x), tdfunc.MismatchError, "a row for each member"),
        (lambda: shard(lambda x: x.sum().item())(x), tdfunc.MismatchError, "a row for each member"),
    ]:
        with pytest.raises(error, match=message):
            call()
