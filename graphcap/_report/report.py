"""``report``: one table of all stages."""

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

from graphcap._report.stats import Selection, Stats, select, summarise

_COUNTS = ("calls", "eager", "captures", "replays", "follows", "graphs")
_HEADINGS = ("stage", *_COUNTS, "memory", "why not replayed")
_NO_STAGES = "graphcap has no stages."
_LEAST_WIDTH = 120


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The counts of all stages at one moment. It shows as a table when printed, with rich and in a notebook."""

    stages: Sequence[Stats]

    def to_data(self) -> list[dict[str, Any]]:
        """One dict for each stage, of strings, integers and None."""
        return [
            {**vars(row), "calls": row.calls, "capture_class": row.capture_class and row.capture_class.name}
            for row in self.stages
        ]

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
        return f"<table><thead>{_html_row('th', _HEADINGS)}</thead><tbody>{rows}</tbody></table>"


def _cells(row: Stats) -> list[str]:
    reason = row.reason or ("it is warming up" if 0 < row.eager == row.calls else "")
    return [row.stage, *(f"{getattr(row, name):,}" for name in _COUNTS), decimal(row.bytes_held), reason]


def _html_row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def report() -> Report:
    """All stages by label: their calls by mode, graphs, memory held, and why any is not replayed."""
    by_label: dict[str, list[Selection]] = {}
    for selection in select(None):
        by_label.setdefault(selection.stage.name, []).append(selection)
    return Report(tuple(summarise(by_label[label]) for label in sorted(by_label)))
