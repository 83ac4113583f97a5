"""Draw eager, hand capture and graphcap from the JSON of run.py.

python benchmarks/plot.py results.json [more.json ...] [--output docs/speed.svg]
"""

import argparse
import json
import textwrap
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

SERIES = {
    "eager": ("Eager", "#a3abb5"),
    "hand": ("Hand-written capture", "#e69f00"),
    "graphcap": ("graphcap", "#0072b2"),
}
INK, FAINT, PAPER = "#1f2328", "#59636e", "#ffffff"
"""The picture brings its own paper, since no one ink is easy to read on both light and dark pages."""
BAR = 0.27


def microseconds(value):
    return f"{value:,.0f} µs" if value >= 10 else f"{value:.1f} µs"


def label(series, times):
    if series != "graphcap":
        return microseconds(times[series])
    speeds = [f"{times[other] / times[series]:.3g}x {other}" for other in ("eager", "hand") if other in times]
    return f"{microseconds(times[series])}  (speed: {', '.join(speeds)})"


def draw(steps, hardware):
    """``steps`` maps a label to its microseconds in each series."""
    figure = Figure(figsize=(9, 1.3 + 0.62 * len(steps)), layout="constrained", facecolor=PAPER)
    axes = figure.subplots()
    drawn = [times[series] for times in steps.values() for series in SERIES if series in times]
    left, right = min(drawn) / 3, max(drawn) * 4
    right = max(right, max(times["graphcap"] for times in steps.values()) * (right / left) ** 0.6)
    bars = {}
    for position, times in enumerate(steps.values()):
        for offset, (series, (_, colour)) in enumerate(SERIES.items(), -1):
            y, style = position + offset * BAR, {"va": "center", "fontsize": 8.5, "textcoords": "offset points"}
            if series in times:
                bars[series] = axes.barh(y, times[series] - left, 0.9 * BAR, left=left, color=colour)
                weight = "bold" if series == "graphcap" else "normal"
                axes.annotate(label(series, times), (times[series], y), (4, 0), color=INK, weight=weight, **style)
            else:
                note = "none: a fixed graph would freeze values that change"
                axes.annotate(note, (left, y), (4, 0), color=FAINT, style="italic", **style)
    axes.set(xscale="log", xlim=(left, right), ylim=(len(steps) - 0.5, -0.5), axisbelow=True, facecolor=PAPER)
    axes.set_yticks(range(len(steps)), list(steps))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}" if value < 4 * max(drawn) else ""))
    axes.set_xlabel("Microseconds per step (log scale; shorter is faster)", color=INK)
    axes.tick_params(which="both", length=0, colors=INK)
    axes.grid(axis="x", color="#e6e9ed")
    axes.spines[:].set_visible(False)
    shown = [series for series in SERIES if series in bars]
    handles, names = [bars[series] for series in shown], [SERIES[series][0] for series in shown]
    figure.legend(handles, names, loc="outside upper center", ncols=3, frameon=False, labelcolor=INK)
    figure.supxlabel(textwrap.fill(hardware, 140), color=FAINT, fontsize=8)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path, help="where two files measure one step, the later counts")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs" / "speed.svg")
    args = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in args.results]
    steps = {row["plot"]: row["times"] for run in runs for row in run["rows"] if row["plot"]}
    if not steps:
        parser.error("these results hold no step to draw; run the replay topic")
    hardware = "; ".join(dict.fromkeys(run["hardware"] + (" (quick run)" if run["quick"] else "") for run in runs))
    with matplotlib.rc_context({"svg.hashsalt": "graphcap"}):  # with no date either, equal results give equal files
        draw(steps, hardware).savefig(args.output, dpi=120, metadata={"Date": None})


if __name__ == "__main__":
    main()
