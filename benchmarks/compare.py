"""Time tdfunc as it is beside tdfunc at another commit, and fail if something has become slower.

The two take turns, and each case keeps its best time, since a shared machine's speed drifts.
"""

import argparse
import json
import pathlib
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parents[1]
CASES = "(test_containers or test_step) and not 10000 and not large"


def best_times(folder):
    """`python -m` puts `folder` first on the path, so its copy of tdfunc is the one that runs."""
    output = folder / "results.json"
    command = [sys.executable, "-m", "pytest", "-q", "benchmarks", "-k", CASES, "--benchmark-quiet"]
    subprocess.run([*command, "--sides=^tdfunc(?!.*compiled)", f"--benchmark-json={output}"], cwd=folder, check=True)
    infos = [result["extra_info"] for result in json.loads(output.read_bytes())["benchmarks"]]
    return {f"{info['row']}: {side}": best for info in infos for side, best in info["best"].items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--limit", type=float, default=1.3, help="the greatest slowdown that passes")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        base, head = pathlib.Path(scratch, "base"), pathlib.Path(scratch, "head")
        subprocess.run(["git", "archive", "-o", f"{base}.tar", args.base, "tdfunc"], cwd=ROOT, check=True)
        shutil.unpack_archive(f"{base}.tar", base)
        shutil.copytree(ROOT / "tdfunc", head / "tdfunc")
        for folder in (base, head):
            shutil.copytree(ROOT / "benchmarks", folder / "benchmarks")
        rounds = [(best_times(base), best_times(head)) for _ in range(args.rounds)]
    ratios = {name: min(new[name] for _, new in rounds) / min(old[name] for old, _ in rounds) for name in rounds[0][0]}
    for name, ratio in ratios.items():
        print(f"{ratio:5.2f}x the time of the base  {name}{'  REGRESSION' * (ratio > args.limit)}")
    sys.exit(max(ratios.values()) > args.limit)


if __name__ == "__main__":
    main()
