"""Traces are written as text, with one letter for each statement or op."""

from types import SimpleNamespace

import pytest

from graphcap._ir.ops import Op
from graphcap._ir.statements import (
    Branch,
    Compute,
    DeviceCall,
    DynamicInput,
    DynamicSize,
    HostCall,
    Join,
    Progress,
    Site,
)
from graphcap._lower.cut import CutFacts, OnHost, cut
from graphcap._lower.runs import Run

KINDS = dict.fromkeys("dsn", DeviceCall) | {"h": HostCall, "b": Branch, "j": Join, "r": Join, "q": Compute}
"""The ops are ``w``, and ``p`` for one that cannot be undone. ``r`` is a join before a test that only ever raises."""
VARIATIONS = {"s": [DynamicSize(0)], "q": [DynamicSize(0)], "n": [DynamicInput(0)]}
"""``s`` and ``q`` vary with a size that depends on data, and ``n`` with a changing number."""


def parts_of(text, makes_graphs=True, entry=None):
    """Return the trace again, with a graph of torch's calls in square brackets and the host's part in round ones."""
    statements, ops = [], []
    for letter in text:
        if letter not in KINDS:
            ops.append(Op(SimpleNamespace(is_torch=False), letter))
            continue
        sizes, nothing = frozenset(VARIATIONS.get(letter, ())), frozenset()
        site = Site(None, None, False)
        statements.append(KINDS[letter](letter, "", nothing, nothing, sizes, site, Progress(len(ops))))

    def spell(item):
        return statements[item].name if isinstance(item, int) else "".join(op.data for op in item.ops)

    def show(part):
        if isinstance(part, Run):
            return f"[{''.join(map(spell, part.items))}]"
        return f"({''.join(map(spell, part.span))})" if isinstance(part, OnHost) else spell(part)

    facts = CutFacts(makes_graphs, lambda op: makes_graphs and op.data == "w", None, entry=entry)
    facts = facts._replace(is_at_a_check=lambda index: statements[index].name == "r")
    return " ".join(map(show, cut(statements, range(len(statements)), ops, facts)))


@pytest.mark.parametrize(
    ("trace", "parts"),
    [
        ("www", "www"),
        ("dwdwdw", "[dwdwdw]"),
        ("hdwdw", "(h) [dwdw]"),
        ("ddwwhwwdd", "[ddww] (h) [wwdd]"),
        ("ddbdd", "[ddbdd]"),
        ("dddh", "(dddh)"),
        ("dw", "(d) w"),
        ("wwwwhwwww", "wwww (h) wwww"),
        ("ddddpdddd", "[dddd] p [dddd]"),
        ("ddddjdddd", "[dddd] [dddd]"),
        ("hssssdd", "(h) [ssssdd]"),
        ("hsssswwdd", "(h) [ssss] [wwdd]"),
        ("nndnndnn", "[nndnndnn]"),
        ("nnnnddddnnnn", "[nnnn] [dddd] [nnnn]"),
        ("nnnndh", "[nnnn] (dh)"),
        ("hssssjqbssss", "(h) [ssss] (qb) [ssss]"),
        ("hssrqbss", "(h) [ssrqbss]"),
        ("hjqbssjqbss", "(h) (qb) [ssjqbss]"),
        ("hjqbssssjhbssssjqbssss", "(h) (qb) [ssss] (hb) [ssss] (qb) [ssss]"),
        ("hjqbssssjqbh", "(h) (qb) [ssss] (qbh)"),
        ("hjqbsjqbs", "(h) (qbs) (qbs)"),
        ("hssss" + "d" * 25, f"(h) [ssss] [{'d' * 25}]"),
    ],
)
def test_a_trace_is_cut_only_where_it_must_be(trace, parts):
    assert parts_of(trace) == parts


def test_no_run_holds_the_join_at_which_its_own_path_comes_in():
    assert parts_of("hssssrqbssss", entry=5) == "(h) [ssss] (qb) [ssss]"


def test_without_graphs_of_torchs_only_the_ops_stay_together():
    assert parts_of("ddddwwdddd", makes_graphs=False) == "(dddd) ww (dddd)"
