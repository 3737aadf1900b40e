"""Runs a test's body on several real processes, joined by gloo on loopback. The processes serve many tests."""

import datetime
import functools
import importlib
import multiprocessing
import os
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist

TIMEOUT = 120
_workers = []


def _serve(rank, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    while True:
        module, name, arguments, size, rendezvous = pipe.recv()
        try:
            body = getattr(importlib.import_module(module), name).__wrapped__
            timeout = datetime.timedelta(seconds=TIMEOUT / 2)
            dist.init_process_group("gloo", rendezvous, timeout, size, rank)
            torch.manual_seed(0)
            body(**arguments)
            # No message may be left over, and no rank behind.
            count = torch.ones(1)
            dist.all_reduce(count)
            assert count == size
            dist.destroy_process_group()
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")
            return


def _run(size, *job):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tdfunc.distributed"])
    while len(_workers) < size:
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(len(_workers), theirs), daemon=True)
        process.start()
        theirs.close()
        _workers.append((process, ours))
    try:
        with tempfile.TemporaryDirectory() as folder:
            for _, pipe in _workers[:size]:
                pipe.send((*job, size, f"file://{folder}/rendezvous"))
            reports = [pipe.recv() if pipe.poll(TIMEOUT) else "a rank hangs" for _, pipe in _workers[:size]]
        if any(reports):
            pytest.fail("\n".join(filter(None, reports)), pytrace=False)
    except BaseException:
        while _workers:
            _workers.pop()[0].kill()
        raise


def on_ranks(size):
    """Run the decorated function on each of `size` ranks. Its arguments are pickled."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            _run(size, body.__module__, body.__name__, arguments)

        return test

    return decorate
