"""An op goes to the busiest lane that is free, and waits for whatever may share its lane's hidden memory."""

from types import SimpleNamespace

import pytest

pytest.importorskip("torch")
lanes = pytest.importorskip("graphcap._torch.lanes")
schemas = pytest.importorskip("graphcap._torch.schemas")


@pytest.mark.parametrize(
    ("busy_until", "ready", "number"), [((0, 0, 0), 0, 0), ((1, 0, 0), 0, 1), ((1, 3, 2), 2, 2), ((5, 3, 4), 1, 1)]
)
def test_the_choice_of_a_lane(busy_until, ready, number):
    assert lanes.pick([lanes.Lane(*pair) for pair in enumerate(busy_until)], ready).number == number


def test_scratch_may_lie_in_what_was_freed_before_and_in_what_is_made_after():
    lane, (first, second, third) = lanes.Lane(1), (SimpleNamespace(writes=[]) for _ in range(3))
    lane.note_made([(100, 200)])
    lane.freed.append((100, 200))
    lane.note_hidden(first, has_scratch=False)
    lane.note_hidden(second, has_scratch=True)
    lane.note_made([(300, 400)])
    lane.note_hidden(third, has_scratch=True)
    assert [first.writes, third.writes] == [[lane.token]] * 2
    assert second.writes == [lane.token, (100, 200), (300, 400)]


def test_the_first_lane_has_the_workspace_of_the_ops_in_conditional_bodies():
    assert lanes.Lane(0).token == schemas.WORKSPACE != lanes.Lane(1).token
