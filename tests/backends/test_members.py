"""Members that run in shares, on threads, give what they give together."""

import functools
import os
import signal
import threading

import pytest
import torch
from jit_checks import check

import tdfunc
from tdfunc import debug, random
from tdfunc.backends.cpu import members
from tdfunc.testing import assert_close


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def shares_of(monkeypatch, threads):
    """Has all that can run in shares do so, in the given way, however small it is."""

    def force(size, in_lanes=False):
        threads(3)
        monkeypatch.setattr(members, "_LEAST_WORK", 0)
        monkeypatch.setattr(members, "_best_way", lambda *_: members._Way(1, size, in_lanes, 3))

    return force


def has_shares(fn, *args):
    return "thread.in_shares(" in debug.explain(fn, *args).source.partition('extern "C" int run')[2]


def learning(weights, key):
    """Rows, stacks, a branch, a loop whose length differs among members, lookups and routines."""

    def step(carry, x):
        weights, table = carry
        slope = tdfunc.grad(lambda w: (x @ w).tanh().sum())(weights)
        weights = tdfunc.cond(x.sum() > 0, lambda: weights - 0.1 * slope, lambda: weights)
        halved = tdfunc.while_loop(lambda y: y.abs().max() > 0.3, lambda y: y / 2, x[0])
        table = tdfunc.at(table)[halved.argmax()].add(weights[0].sort().values.cumsum(0))
        return (weights, table), table.sum()

    return tdfunc.scan(step, (weights, torch.zeros(6, 5)), random.normal(key, (4, 3, 6)))


def meeting(x):
    """The members meet in each step, so that shares lie inside the loop, along with what is the same for all."""

    def step(carry, _):
        x, phase, count = carry
        ramp = torch.arange(7.0).cumsum(0) * phase
        x = tdfunc.scan(lambda y, _: ((y + ramp[:, None] + phase + count).sin(), None), x, None, length=4)[0]
        return (x, phase.cos() + 1, count + 1), ((x - x.mean(0)).flatten().sort().values, phase * 2)

    return tdfunc.scan(step, (x, torch.ones(()), torch.ones(())), None, length=3)[1]


def overwriting(x):
    """A table that the members read, and that is then written without regard to them."""
    table = torch.zeros(20)
    table[:10] = x[0, 0]
    rows = x.sin().cumsum(1) + table[3:10, None]
    table[5:] += 1
    return rows, table


@pytest.mark.parametrize("size, in_lanes", [(1, False), (3, True)])
def test_shares_of_any_size_and_layout(shares_of, size, in_lanes):
    shares_of(size, in_lanes)
    keys, x = random.split(random.key(0), 7), torch.randn(7, 5)
    for fn, *args in [(tdfunc.vmap(learning), torch.randn(7, 6, 5), keys), (meeting, x), (overwriting, x)]:
        assert has_shares(fn, *args)
        check(fn, *args, compile=True, rtol=1e-4, atol=1e-5)


def relaxing(weights, steps=20):
    return tdfunc.scan(lambda x, _: ((x @ weights).tanh(), None), weights, None, length=steps)[0]


def test_results_repeat_and_follow_the_number_of_threads(threads):
    run, weights = tdfunc.jit(tdfunc.vmap(relaxing)), torch.randn(5, 32, 32) / 6
    threads(1)
    alone = run(weights)
    threads(3)
    assert has_shares(tdfunc.vmap(relaxing), weights)
    assert_close(first := run(weights), alone)
    assert all(torch.equal(run(weights), first) for _ in range(20))


def test_memory_stays_within_that_of_all_members_on_any_number_of_threads(threads):
    gradient, weights = tdfunc.vmap(tdfunc.grad(lambda w: relaxing(w, 400).sum())), torch.empty(128, 64, 64)
    for count in (1, 8, 64):
        threads(count)
        assert debug.explain(gradient, weights).workspace_bytes < 1.1 * 400 * weights.nbytes


def test_errors_and_callbacks(shares_of):
    shares_of(2)

    def walk(table, picks, seen=None):
        def step(total, pick):
            debug.check(total < 100, "too much: {total}", total=total)
            if seen is not None:
                debug.callback(seen, total)
            return total + table[pick], None

        return tdfunc.scan(step, table[0], picks)[0]

    run, tables, picks = tdfunc.jit(tdfunc.vmap(walk)), torch.ones(6, 3), torch.zeros(6, 4, dtype=torch.int64)
    assert has_shares(tdfunc.vmap(walk), tables, picks)
    with pytest.raises(IndexError, match=r"table\[pick\]"):
        run(tables, tdfunc.at(picks)[5, 2].set(3))
    with pytest.raises(tdfunc.CheckError, match="member 4"):
        run(tdfunc.at(tables)[4:].set(60.0), picks)
    assert run(tables, picks).tolist() == [5] * 6

    totals = []
    tdfunc.jit(tdfunc.vmap(functools.partial(walk, seen=lambda x: totals.append(x.item()))))(tables, picks)
    assert totals == [total for total in (1, 2, 3, 4) for _ in range(6)]


def test_ctrl_c_ends_a_loop_that_only_another_thread_is_in(shares_of, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    shares_of(1)
    run = tdfunc.jit(tdfunc.vmap(lambda x: tdfunc.while_loop(lambda y: y[0] > 0, lambda y: y.abs().sqrt(), x)))
    assert not run(torch.zeros(3, 8)).any()
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        run(torch.tensor([0.0, 0.0, 1.0])[:, None].repeat(1, 8))
