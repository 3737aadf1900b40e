"""Print the results that `make bench` saved as Markdown tables, and plot them."""

import argparse
import collections
import json
import pathlib

from matplotlib import figure


def tables_of(results):
    """`tables[table][row][side]`: the median time in milliseconds, or megabytes."""
    tables = collections.defaultdict(lambda: collections.defaultdict(dict))
    for result in results:
        info = result["extra_info"]
        if "table" in info:
            tables[info["table"]][info["row"]].update(info["cells"])
    return tables


def transposed(table):
    sides = dict.fromkeys(side for cells in table.values() for side in cells)
    return {side: {row: cells[side] for row, cells in table.items() if side in cells} for side in sides}


def markdown(table, title):
    columns = list(transposed(table))
    lines = [[title, *columns], ["---", *["--:"] * len(columns)]]
    lines += [[row, *[f"{cells[c]:.3g}" if c in cells else "" for c in columns]] for row, cells in table.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(table, path):
    chart = figure.Figure(figsize=(11, 3.4), layout="constrained")
    sides = list(transposed(table))
    for axes, (row, cells) in zip(
        chart.subplots(1, len(table), sharey=True, squeeze=False)[0], table.items(), strict=True
    ):
        values = [cells.get(side, 0) for side in sides]
        bars = axes.barh(sides, values, color=["tab:orange" if "tdfunc" in side else "tab:gray" for side in sides])
        axes.bar_label(bars, [f"{value:.3g}" for value in values], padding=2, fontsize=8)
        axes.set(title=row, xlabel="MB" if "MB" in row else "ms for one step", xlim=(0, 1.25 * max(values)))
    chart.axes[0].invert_yaxis()
    chart.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=pathlib.Path, help="pytest-benchmark's JSON")
    parser.add_argument("--plot", metavar="PATH", help="where to save the plot of the ensembles")
    args = parser.parse_args()
    saved = json.loads(args.results.read_bytes())
    machine, tables = saved["machine_info"], tables_of(saved["benchmarks"])
    print(f"{machine['cpu'].get('brand_raw')}, device {machine['device']}, torch {machine['torch']}\n")
    for name, table in tables.items():
        print(markdown(transposed(table) if name == "ensembles" else table, f"{name} (ms)"), end="\n\n")
    for result in saved["benchmarks"]:
        if "table" not in result["extra_info"]:
            print(result["name"], {name: float(f"{value:.3g}") for name, value in result["extra_info"].items()})
    if args.plot and "ensembles" in tables:
        plot(tables["ensembles"], args.plot)


if __name__ == "__main__":
    main()
