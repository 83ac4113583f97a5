"""Draw the README's plot from the tables of docs/benchmarks.md.

python benchmarks/plot.py [--output docs/speed.svg]
"""

import argparse
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

DOCS = Path(__file__).parents[1] / "docs"
SERIES = {
    "Eager": "#a3abb5",
    "Stock": "#5d6670",
    "torch.compile": "#cc79a7",
    "Hand": "#e69f00",
    "graphcap": "#0072b2",
}
NAMES = {"Stock": "Stock mjlab", "Hand": "Hand-written graph"}
SHOWN = (
    "MuJoCo Warp's humanoid, 1 world",
    "Newton XPBD",
    "mjlab Go1",
    "Reward terms of a legged robot",
    "Molecular dynamics with e3nn",
    "PPO, batch 4096",
    "PPO, batch 24,576",
    "Soft actor-critic on a buffer that grows",
    "Stable-Baselines3's SAC.train",
    "One token of Llama, with a static cache",
    "generate with Llama's default cache, which grows",
)
OTHER_BITS, UNREPEATABLE = "≠", "†"
INK, FAINT, PAPER = "#1f2328", "#59636e", "#ffffff"
"""The picture brings its own paper, since no one ink is easy to read on both light and dark pages."""
LEFT = 0.4


def tables(page):
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        heading, _, *rows = (
            [cell.replace("`", "").strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        yield [dict(zip(heading, row, strict=True)) for row in rows]


def workloads(page):
    """Each one's name, and by series its time in graphcap's, with the cell that gives it."""
    rows = {
        row["Workload"].rstrip(f" {UNREPEATABLE}"): row for each in tables(page) for row in each if "Workload" in row
    }
    for row in map(rows.__getitem__, SHOWN):
        cells = {series: row[series] for series in SERIES if row.get(series, "")[:1].isdigit()}
        times = {series: float(cell.split()[0].replace(",", "")) for series, cell in cells.items()}
        yield row["Workload"], {series: (times[series] / times["graphcap"], cell) for series, cell in cells.items()}


def draw(found):
    figure = Figure(figsize=(9, 0.9 + 0.155 * sum(len(bars) + 1 for _, bars in found)), layout="constrained")
    axes, top, ticks = figure.subplots(), 0, []
    for _, bars in found:
        for y, (series, (ratio, cell)) in enumerate(bars.items(), top):
            differs = OTHER_BITS in cell
            label = f"{cell.split()[0]} ms" + ", other bits" * differs
            axes.barh(y, ratio - LEFT, 0.9, left=LEFT, fc=SERIES[series], hatch="////" * differs, ec=PAPER, lw=0)
            style = {"va": "center", "fontsize": 8, "weight": "bold" if series == "graphcap" else "normal"}
            axes.annotate(label, (ratio, y), (4, 0), textcoords="offset points", color=INK, **style)
        ticks.append(top + (len(bars) - 1) / 2)
        top += len(bars) + 1
    axes.set(xscale="log", xlim=(LEFT, 70), ylim=(top - 1, -1), axisbelow=True)
    axes.set_yticks(ticks, [name for name, _ in found], fontsize=9)
    axes.set_xticks((1, 2, 5, 10, 20), ("1x", "2x", "5x", "10x", "20x"))
    note = f"Solid bars keep eager's bits. {UNREPEATABLE} Two eager runs differ too, as atomics add in no fixed order."
    scale = "Time on an H200 as a multiple of graphcap's (log scale; shorter is faster)"
    axes.set_xlabel(f"{scale}\n{note}", color=FAINT, fontsize=8.5)
    axes.tick_params(which="both", length=0, colors=INK)
    axes.grid(axis="x", color="#e6e9ed")
    axes.spines[:].set_visible(False)
    handles = [Patch(color=colour, label=NAMES.get(series, series)) for series, colour in SERIES.items()]
    handles.append(Patch(fc=FAINT, hatch="////", ec=PAPER, lw=0, label="Other bits than eager's"))
    style = {"frameon": False, "labelcolor": INK, "fontsize": 8.5, "columnspacing": 1.2}
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), **style)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=DOCS / "speed.svg")
    args = parser.parse_args()
    figure = draw(list(workloads((DOCS / "benchmarks.md").read_text(encoding="utf-8"))))
    with matplotlib.rc_context({"svg.hashsalt": "graphcap"}):  # with no date either, equal figures give equal files
        figure.savefig(args.output, dpi=120, facecolor=PAPER, metadata={"Date": None})


if __name__ == "__main__":
    main()
