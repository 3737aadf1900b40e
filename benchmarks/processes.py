"""Measuring in a new process, and reading its memory on Linux."""

import concurrent.futures
import multiprocessing
import pathlib


def in_new_process(fn, *args):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def resident(field):
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def forget_peak():
    pathlib.Path("/proc/self/clear_refs").write_text("5")
