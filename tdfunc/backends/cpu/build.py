"""Compiling C++ into a shared library, with the compiler and the cache folder that `torch.compile` uses."""

import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from tdfunc import _torch


class CompilerError(RuntimeError):
    """There is no C++ compiler, or it does not work."""


def _flags() -> list[str]:
    # No flag may change a result: floats are rounded after every operation, and integers wrap around, as in torch.
    exact = [
        "-ffp-contract=off",
        "-fwrapv",
        "-fno-math-errno",
        "-fno-trapping-math",
        "-fno-builtin",
        "-fno-strict-aliasing",
    ]
    processor = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    threads = "-fopenmp" if sys.platform == "linux" else "-fopenmp-simd"
    return ["-std=c++17", "-O2", "-ftree-vectorize", "-w", "-fPIC", processor, threads, *exact]


def _run(command: list[str], text: str) -> str:
    try:
        return subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True).stdout
    except subprocess.CalledProcessError as error:
        lines = [line for line in error.stderr.splitlines() if "error" in line]
        raise CompilerError(f"{command[0]} failed: {(lines or [error.stderr])[0][:300]}") from None


@functools.cache
def _identity(compiler: str) -> str:
    """The macros that a compiler predefines here. They tell its version and the processor's instructions."""
    return "".join(sorted(_run([compiler, *_flags(), "-x", "c++", "-dM", "-E", "-"], "").splitlines()))


def load_library(source: str) -> ctypes.CDLL:
    """`source`, compiled, or found in the cache on disk."""
    compiler = _torch.cpp_compiler()
    try:
        digest = hashlib.sha256(repr([source, _flags(), _identity(compiler)]).encode()).hexdigest()
        library = Path(_torch.compiler_cache_folder(), "tdfunc", f"{digest[:40]}.so")
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=library.parent) as folder:  # so that nobody loads half a file
                draft = os.path.join(folder, library.name)
                _run([compiler, *_flags(), "-shared", "-x", "c++", "-", "-o", draft, "-lm"], source)
                os.replace(draft, library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise CompilerError(str(error)) from None
