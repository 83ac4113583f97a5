"""Defines ``report``, which makes one table of all stages."""

import dataclasses
import html
import io
import shutil
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from graphcap._report.guarded import duration
from graphcap._report.stats import Selection, Stats, select, summarise

_COUNTS = ("calls", "eager", "captures", "replays", "follows", "graphs")
_HEADINGS = ("stage", *_COUNTS, "in graphs", "memory", "a call", "plain", "capturing", "why not replayed")
_NO_STAGES = "graphcap has no stages."
_LEAST_WIDTH = 160
_OF_THE_FIRST = "* The first call, which may have compiled kernels. With warmup=3 there are plain calls to compare."


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Holds the counts of all stages at one moment. ``report`` returns it.

    It shows as a table when printed, with rich and in a notebook.

    Attributes:
        stages: The counts for each label, sorted by label.

    Examples:
        >>> import graphcap, warp as wp
        >>> clear = graphcap.captured(lambda x: x.zero_(), stage="clear")
        >>> clear(wp.ones(4))
        >>> rows = {row["stage"]: row for row in graphcap.report().to_data()}
        >>> rows["clear"]["calls"]
        1
    """

    stages: Sequence[Stats]

    def to_data(self) -> list[dict[str, Any]]:
        """Return the fields of each label's ``Stats`` as a dict that is ready for ``json.dumps``."""
        return [
            {**vars(row), "calls": row.calls, "capture_class": row.capture_class and row.capture_class.name}
            for row in self.stages
        ]

    def _note(self) -> str | None:
        return _OF_THE_FIRST if any(row.plain_seconds is None and row.first_seconds for row in self.stages) else None

    def __rich__(self) -> Table | Text:
        if not self.stages:
            return Text(_NO_STAGES)
        first, *numbers, last = _HEADINGS
        table = Table(
            Column(first, overflow="fold"),
            *(Column(heading, justify="right", no_wrap=True) for heading in numbers),
            Column(last, overflow="fold"),
            box=None,
            pad_edge=False,
            caption=self._note(),
            caption_justify="left",
        )
        for row in self.stages:
            table.add_row(*map(Text, _cells(row)))
        return table

    def __repr__(self) -> str:
        page = io.StringIO()
        width = max(shutil.get_terminal_size().columns, _LEAST_WIDTH)
        Console(file=page, width=width, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in page.getvalue().splitlines())

    def _repr_html_(self) -> str:
        if not self.stages:
            return f"<p>{_NO_STAGES}</p>"
        rows = "".join(_html_row("td", _cells(row)) for row in self.stages)
        note = f"<p>{text}</p>" if (text := self._note()) else ""
        return f"<table><thead>{_html_row('th', _HEADINGS)}</thead><tbody>{rows}</tbody></table>{note}"


def _cells(row: Stats) -> list[str]:
    reason = row.reason or ("it is warming up" if 0 < row.eager == row.calls else "")
    plain = duration(row.plain_seconds) or (duration(row.first_seconds) + "*" * bool(row.first_seconds))
    times = duration(row.seconds), plain, duration(row.capture_seconds)
    counts = [f"{getattr(row, name):,}" for name in _COUNTS]
    return [row.stage, *counts, f"{row.in_graphs:.0%}", decimal(row.bytes_held), *times, reason]


def _html_row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def report() -> Report:
    """List all stages by label: their calls by mode, graphs, memory held, times, and why any is not replayed.

    Returns:
        A table to print, which also gives its rows as data.

    Examples:
        >>> import graphcap, warp as wp
        >>> x, clear = wp.ones(4), graphcap.captured(lambda x: x.zero_(), stage="clear")
        >>> for _ in range(5):
        ...     clear(x)
        >>> print(graphcap.report())  # doctest: +NORMALIZE_WHITESPACE
        stage  calls  eager  captures  replays  follows  graphs  in graphs ...
        clear      5      1         1        3        0       1       100% ...
    """
    by_label: dict[str, list[Selection]] = {}
    for selection in select(None):
        by_label.setdefault(selection.name, []).append(selection)
    return Report(tuple(summarise(by_label[label]) for label in sorted(by_label)))
