import html
import io
import json

import pytest
import warp as wp
from rich.console import Console
from support import assert_modes, bump, repeat, zeros

import graphcap
from graphcap._report.report import Report


def row_of(label):
    (row,) = [row for row in graphcap.report().to_data() if row["stage"] == label]
    return row


def line_of(label):
    (line,) = [line for line in str(graphcap.report()).splitlines() if line.startswith(f"{label} ")]
    return line


@pytest.fixture
def label(device):
    return f"counted-{device}"


def test_calls_are_counted_by_mode(label):
    step = graphcap.captured(stage=label)(bump)
    repeat(step, 10, zeros())
    assert line_of(label).split()[:7] == [label, "10", "1", "1", "8", "0", "1"]
    row = row_of(label)
    assert (row["calls"], row["replays"], row["reason"], row["capture_class"]) == (10, 8, None, "STATIC")


def test_the_data_survives_json(device):
    step = graphcap.captured(bump)
    repeat(step, 3, zeros())
    data = graphcap.report().to_data()
    assert data
    assert_modes(step, eager=1, captures=1, replays=1)
    assert json.loads(json.dumps(data)) == data


def test_the_memory_of_temporaries_is_shown(device):
    @graphcap.captured(stage=f"temporaries-{device}")
    def step(x):
        wp.copy(x, wp.clone(x))

    repeat(step, 3, zeros(10_000))
    assert row_of(f"temporaries-{device}")["bytes_held"] >= 40_000
    assert " kB" in line_of(f"temporaries-{device}")


def test_stages_that_share_a_label_share_a_row(device):
    steps = [graphcap.captured(stage=f"shared-{device}")(bump) for _ in range(2)]
    for step in steps:
        repeat(step, 4, zeros())
    row = row_of(f"shared-{device}")
    assert (row["calls"], row["captures"], row["replays"]) == (8, 2, 4)


@pytest.mark.parametrize(("settings", "reason"), [({"enabled": False}, "it is disabled"), ({}, "it is warming up")])
def test_anything_but_replay_has_a_reason(settings, reason):
    step = graphcap.captured(**settings)(bump)
    step(zeros())
    assert str(Report([graphcap.stats(step)])).splitlines()[1].endswith(reason)


def test_a_report_is_a_snapshot():
    step, x = graphcap.captured(stage="snapshot")(bump), zeros()
    step(x)
    report = graphcap.report()
    step(x)
    assert [(row.calls, row.captures) for row in report.stages if row.stage == "snapshot"] == [(1, 0)]
    assert_modes(step, eager=1, captures=1)


@pytest.mark.parametrize("name", ["[bold]x[/bold]", "[/oops]", ":smile:", "<script>&amp;", 'a\\"b'])
def test_a_label_stays_text(name):
    step = graphcap.captured(stage=name)(bump)
    report = Report([graphcap.stats(step)])
    page = io.StringIO()
    Console(file=page, width=160).print(report)
    assert name in page.getvalue()
    assert name in str(report)
    assert f"<td>{html.escape(name)}</td>" in report._repr_html_()


def test_an_empty_report_says_so():
    assert "no stages" in str(Report([]))
    assert "no stages" in Report([])._repr_html_()
    assert Report([]).to_data() == []
