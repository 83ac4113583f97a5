from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphcap._ir.footprints import Footprint
from graphcap._lower.edges import critical_path, dependencies, limit_width

A, B = (0, 8), (8, 16)


def reads(*spans):
    return Footprint(reads=spans)


def writes(*spans):
    return Footprint(writes=spans)


@pytest.mark.parametrize(
    ("footprints", "expected"),
    [
        pytest.param([], [], id="no ops"),
        pytest.param([writes(A), reads(A)], [(), (0,)], id="read after write"),
        pytest.param([reads(A), reads(A), writes(A)], [(), (), (0, 1)], id="write after reads"),
        pytest.param([writes(A), writes(A), writes(A)], [(), (0,), (1,)], id="write after write"),
        pytest.param([writes(A), writes(B)], [(), ()], id="neighbours"),
        pytest.param([writes(A), writes(B), reads((7, 9))], [(), (), (0, 1)], id="one byte of each"),
        pytest.param([writes(A), writes((4, 4))], [(), ()], id="empty span"),
        pytest.param([Footprint((A,), (A,))], [()], id="in place"),
        pytest.param(
            [writes(A), reads(B), Footprint(reads_all="mesh"), Footprint(reads_all="mesh"), writes((20, 21))],
            [(), (), (0,), (0,), (2, 3)],
            id="reads all",
        ),
        pytest.param([reads(A), reads(B), Footprint(writes_all="raw"), reads(A)], [(), (), (0, 1), (2,)], id="barrier"),
    ],
)
def test_dependencies(footprints, expected):
    assert dependencies(footprints) == expected


spans = st.lists(st.tuples(st.integers(0, 30), st.integers(1, 8)).map(lambda s: (s[0], sum(s))), max_size=2).map(tuple)
rarely = st.sampled_from([None] * 9 + ["unseen"])
programs = st.lists(st.builds(Footprint, spans, spans, rarely, rarely), max_size=12)


def conflict(first, second):
    def clobbers(writer, other):
        touched = other.reads + other.writes
        overlap = any(a < d and c < b for a, b in writer.writes for c, d in touched)
        return writer.writes_all or overlap or (writer.writes and other.reads_all)

    return clobbers(first, second) or clobbers(second, first)


def ancestors(deps):
    found = []
    for before in deps:
        found.append(set(before).union(*(found[op] for op in before)))
    return found


def is_reduced(deps):
    above = ancestors(deps)
    return not any(a in above[b] for before in deps for a in before for b in before)


@given(programs)
def test_edges_order_exactly_what_pairwise_conflicts_order(footprints):
    pairwise = [[j for j in range(i) if conflict(footprints[j], op)] for i, op in enumerate(footprints)]
    deps = dependencies(footprints)
    assert ancestors(deps) == ancestors(pairwise)
    assert is_reduced(deps)


@given(programs, st.integers(1, 3), st.data())
def test_limiting_keeps_the_order_and_bounds_the_width(footprints, width, data):
    deps = dependencies(footprints)
    costs = data.draw(st.none() | st.lists(st.integers(0, 9), min_size=len(deps), max_size=len(deps)))
    limited = limit_width(deps, width, costs)
    above = ancestors(limited)
    assert all(earlier < op for op, before in enumerate(limited) for earlier in before)
    assert all(old <= new for old, new in zip(ancestors(deps), above, strict=True))
    assert is_reduced(limited)
    for group in combinations(range(len(deps)), width + 1):
        assert any(a in above[b] for a, b in combinations(group, 2))


@pytest.mark.parametrize(("width", "length"), [(1, 64), (4, 16), (8, 8), (16, 4), (99, 4)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_equal_chains_are_packed_perfectly(width, length, interleaved):
    chain = [op % 16 if interleaved else op // 4 for op in range(64)]
    deps = dependencies([writes((at, at + 1)) for at in chain])
    limited = limit_width(deps, width)
    assert len(critical_path(limited)) == length
    assert (limited == deps) == (width >= 16)


def test_short_ops_leave_a_lane_to_a_long_one_that_comes_later():
    assert limit_width([(), (), (), ()], 2, costs=[1, 1, 1, 10]) == [(), (0,), (1,), ()]


def test_critical_path_follows_the_costs():
    deps = [(), (0,), (), (1, 2)]
    assert critical_path(deps) == [0, 1, 3]
    assert critical_path(deps, [1, 1, 5, 1]) == [2, 3]
    assert critical_path([]) == []


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="width must be at least 1"):
        limit_width([()], 0)
    with pytest.raises(ValueError, match="2 costs for 1 ops"):
        critical_path([()], [1, 2])
