"""Building C++ into a shared library, which is kept in a cache."""

import concurrent.futures
import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tdfunc import _torch

#: After so many seconds, a compiler that is still working says so.
_PATIENCE = 10


class CompilerError(RuntimeError):
    """There is no C++ compiler, or it does not work."""


def _compiler() -> str:
    """The one that `torch.compile` would use. If that is only torch's default and is missing, another will do."""
    named = _torch.cpp_compiler()
    return next(filter(shutil.which, [named, "g++", "clang++", "c++"]), named) if named in ("g++", "clang++") else named


def _output_of(command: list[str], text: str = "") -> str:
    try:
        return subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True).stdout
    except subprocess.CalledProcessError as error:
        lines = [line for line in error.stderr.splitlines() if "error" in line and "linker" not in line]
        raise CompilerError(f"{command[0]} failed: {(lines or [error.stderr])[0][:300]}") from None


@functools.cache
def _command(compiler: str) -> tuple[list[str], str]:
    """A compiler with its flags, and the macros that it predefines, which tell its version and the processor."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    command = [compiler, *(["-march=native", "-mprefer-vector-width=512"] if is_x86 else ["-mcpu=native"])]
    macros = "".join(sorted(_output_of([*command, "-x", "c++", "-dM", "-E", "-"]).splitlines()))
    # No flag may change a result: floats are rounded after every operation, and integers wrap around, as in torch.
    exact = "-ffp-contract=off -fwrapv -fno-math-errno -fno-trapping-math -fno-builtin -fno-strict-aliasing"
    speed = "-O2 -fopenmp-simd -fno-exceptions -fno-rtti -fno-asynchronous-unwind-tables -pipe"
    # Only the marked loops are vectorized. In straight code, g++ 12 takes a true comparison for -1 instead of 1.
    speed += " -fno-tree-vectorize -fno-tree-slp-vectorize"
    if "__clang__" not in macros:  # these passes move work into branches, which stops a loop from being vectorized
        speed += " -fno-thread-jumps -fno-tree-pre -fno-tree-sink -fno-code-hoisting"
    return [*command, "-std=c++17", "-w", "-fPIC", *exact.split(), *speed.split()], macros


def _compile(command: list[str], files: list[str], library: str) -> None:
    """Compile the files at the same time, and link them."""
    objects, start = [f"{library}.{i}.o" for i in range(len(files))], time.monotonic()
    commands = [[*command, "-c", "-x", "c++", "-", "-o", each] for each in objects]
    with concurrent.futures.ThreadPoolExecutor(len(files)) as pool:
        jobs = [pool.submit(_output_of, *each) for each in zip(commands, files, strict=True)]
        while concurrent.futures.wait(jobs, _PATIENCE).not_done:
            print(f"tdfunc.jit: still compiling a large function ({time.monotonic() - start:.0f} s)", file=sys.stderr)
    for job in jobs:
        job.result()
    _output_of([command[0], "-shared", *objects, "-o", library, "-lm"])


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def library(files: Callable[[int], list[str]], seconds: float = 0) -> ctypes.PyDLL:
    """A program, compiled or found in the cache. A library ends with a digest of itself, which shows any damage.

    Args:
        files: Gives its C++ as so many files.
        seconds: Roughly how long it takes to compile as one.
    """
    try:
        command, macros = _command(_compiler())
        name = _digest(repr([files(1), command[1:], macros]).encode()).decode()[:40]
        path = Path(_torch.compiler_cache_folder(), "tdfunc", f"{name}.so")
        content = path.read_bytes() if path.exists() else b""
        if content[-64:] != _digest(content[:-64]):
            path.parent.mkdir(parents=True, exist_ok=True)
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # so that nobody loads half a file
                draft = Path(folder, path.name)
                _compile(command, files(min(cores, 16, 1 + int(seconds / 0.2))), str(draft))
                draft.write_bytes((content := draft.read_bytes()) + _digest(content))
                draft.replace(path)
        return ctypes.PyDLL(str(path))
    except OSError as error:
        raise CompilerError(str(error)) from None


def header(name: str) -> str:
    """The text of one of the C++ files in this folder."""
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
