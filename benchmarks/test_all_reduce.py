"""`all_reduce` of a tree beside a loop over its leaves, on two ranks over gloo. This process is rank 0."""

import datetime
import multiprocessing
import statistics
import time

import pytest
import torch
import torch.distributed as dist

import tdfunc
from tdfunc.distributed import all_reduce

ROUNDS = 15


def loop(tree):
    """In place and with no check, which is the least that a loop can do."""
    for leaf in tree.values(include_nested=True, leaves_only=True):
        dist.all_reduce(leaf)


def join(rank, rendezvous, packed):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rendezvous, datetime.timedelta(seconds=120), 2, rank)
    tree = tdfunc.freeze({f"layer{i}": {"weight": torch.zeros(8, 8), "bias": torch.zeros(8)} for i in range(250)})
    return tree, tdfunc.pack(tree) if packed else tree


def follow(rendezvous, packed):
    plain, tree = join(1, rendezvous, packed)
    for _ in range(ROUNDS):
        loop(plain)
        all_reduce(tree)
    dist.destroy_process_group()


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_all_reduce_of_500_leaves(benchmark, packed, tmp_path, monkeypatch):
    if benchmark.disabled:
        pytest.skip("there is nothing to compare without timings")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    rendezvous, loops = f"file://{tmp_path}/rendezvous", []
    peer = multiprocessing.get_context("spawn").Process(target=follow, args=(rendezvous, packed), daemon=True)
    peer.start()
    plain, tree = join(0, rendezvous, packed)

    def time_loop():  # between the rounds, so that both see the same load
        start = time.perf_counter()
        loop(plain)
        loops.append(time.perf_counter() - start)

    try:
        benchmark.pedantic(lambda: all_reduce(tree), setup=time_loop, rounds=ROUNDS)
    finally:
        dist.destroy_process_group()
        peer.join(60)
    ours, theirs = benchmark.stats["median"], statistics.median(loops)
    benchmark.extra_info.update(loop_median=theirs, speedup=theirs / ours)
    print(f"\nall_reduce {ours * 1e3:.1f} ms, loop {theirs * 1e3:.0f} ms: {theirs / ours:.0f}x")
    assert theirs / ours >= 10
