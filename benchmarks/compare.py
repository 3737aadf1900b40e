"""Time tdfunc as it is beside tdfunc at another commit, and fail if something has become slower.

The two take turns, and each case keeps its best time, since a shared machine's speed drifts. Noise only adds time, so
while a case looks slower the turns go on: a false alarm fades, and a regression stays.
"""

import argparse
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parents[1]
CASES = "(test_containers or test_step) and not 10000 and not large"
# Fixed limits keep glibc from handing large blocks back to the system in one process and not in the next.
STEADY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30), "PYTHONHASHSEED": "0"}


def best_times(folder):
    """`python -m` puts `folder` first on the path, so its copy of tdfunc is the one that runs."""
    output = folder / "results.json"
    command = [sys.executable, "-m", "pytest", "-q", "benchmarks", "-k", CASES, "--benchmark-quiet"]
    command += ["--sides=^tdfunc(?!.*(compile|jit))", f"--benchmark-json={output}"]
    subprocess.run(command, cwd=folder, env=os.environ | STEADY, check=True)
    infos = [result["extra_info"] for result in json.loads(output.read_bytes())["benchmarks"]]
    return {f"{info['row']}: {side}": best for info in infos for side, best in info["best"].items()}


def slowdowns(base, head, most_rounds, limit):
    olds, news = [], []
    for _ in range(most_rounds):
        olds.append(best_times(base))
        news.append(best_times(head))
        ratios = {name: min(new[name] for new in news) / min(old[name] for old in olds) for name in olds[0]}
        if len(olds) >= 3 and max(ratios.values()) <= limit:
            break
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=8, help="the most turns that each commit gets")
    parser.add_argument("--limit", type=float, default=1.3, help="the greatest slowdown that passes")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        base, head = pathlib.Path(scratch, "base"), pathlib.Path(scratch, "head")
        subprocess.run(["git", "archive", "-o", f"{base}.tar", args.base, "tdfunc"], cwd=ROOT, check=True)
        shutil.unpack_archive(f"{base}.tar", base)
        shutil.copytree(ROOT / "tdfunc", head / "tdfunc")
        for folder in (base, head):
            shutil.copytree(ROOT / "benchmarks", folder / "benchmarks")
        ratios = slowdowns(base, head, args.rounds, args.limit)
    for name, ratio in ratios.items():
        print(f"{ratio:5.2f}x the time of the base  {name}{'  REGRESSION' * (ratio > args.limit)}")
    sys.exit(max(ratios.values()) > args.limit)


if __name__ == "__main__":
    main()
