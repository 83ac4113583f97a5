"""Draw the README's plot from the first two tables of docs/benchmarks.md.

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
NAMES = {"Stock": "Stock mjlab", "Hand": "Hand-written capture"}
INK, FAINT, PAPER = "#1f2328", "#59636e", "#ffffff"
"""The picture brings its own paper, since no one ink is easy to read on both light and dark pages."""
LEFT = 0.4


def tables(page):
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        heading, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines())
        yield [dict(zip(heading, row, strict=True)) for row in rows]


def workloads(page):
    """Each one's name, and by series its time in graphcap's with the bar's label."""
    steps, families, *_ = tables(page)
    for row in steps:
        times = {series: row[series] for series in SERIES if row[series]}
        yield row["Workload"], {name: (float(ms) / float(row["graphcap"]), f"{ms} ms") for name, ms in times.items()}
    for row in families[:2]:
        ratios = {"Eager": 1 / float(row["Against eager"]), "Hand": 1 / float(row["Against hand"]), "graphcap": 1}
        name = f"{row['Examples']}, {row['Measured']} examples\n({row['Have a hand capture']} with a hand capture)"
        yield name, {series: (ratio, f"{ratio:.2f}x") for series, ratio in ratios.items()}


def draw(found):
    figure = Figure(figsize=(9, 0.9 + 0.155 * sum(len(bars) + 1 for _, bars in found)), layout="constrained")
    axes, top, ticks = figure.subplots(), 0, []
    for _, bars in found:
        for y, (series, (ratio, label)) in enumerate(bars.items(), top):
            axes.barh(y, ratio - LEFT, 0.9, left=LEFT, color=SERIES[series])
            style = {"va": "center", "fontsize": 8, "weight": "bold" if series == "graphcap" else "normal"}
            axes.annotate(label, (ratio, y), (4, 0), textcoords="offset points", color=INK, **style)
        ticks.append(top + (len(bars) - 1) / 2)
        top += len(bars) + 1
    axes.set(xscale="log", xlim=(LEFT, 50), ylim=(top - 1, -1), axisbelow=True)
    axes.set_yticks(ticks, [name for name, _ in found], fontsize=9)
    axes.set_xticks((1, 2, 5, 10, 20), ("1x", "2x", "5x", "10x", "20x"))
    axes.set_xlabel("Time as a multiple of graphcap's (log scale; shorter is faster; H200 unless noted)", color=FAINT)
    axes.tick_params(which="both", length=0, colors=INK)
    axes.grid(axis="x", color="#e6e9ed")
    axes.spines[:].set_visible(False)
    handles = [Patch(color=colour, label=NAMES.get(series, series)) for series, colour in SERIES.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False, labelcolor=INK)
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
