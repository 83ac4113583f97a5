import pytest

from graphcap._stage import phases
from graphcap._stage.phases import Action, History, Recurrence, after_eviction, after_first_hit, after_miss, decide


@pytest.mark.parametrize(
    ("history", "recurrence", "expected"),
    [
        (History(warmups=1), Recurrence(), Action.WARM_UP),
        (History(0), Recurrence(), Action.CAPTURE),
        (History(0, unpaid=2), Recurrence(), Action.CAPTURE),
        (History(0, unpaid=3), Recurrence(), Action.RUN_PYTHON),
        (History(0, unpaid=3), Recurrence(lately=True), Action.CAPTURE),
        (History(0, unpaid=11), Recurrence(lately=True), Action.RUN_PYTHON),
        (History(0, wasted=11), Recurrence(True, in_a_row=1), Action.RUN_PYTHON),
        (History(0, wasted=11), Recurrence(True, in_a_row=8), Action.CAPTURE),
    ],
)
def test_decide(history, recurrence, expected):
    assert decide(history, recurrence, patience=3, max_graphs=8) is expected


def test_transitions():
    history = after_miss(after_miss(History(1), Action.WARM_UP), Action.CAPTURE)
    assert history == History(0, unpaid=1)
    assert after_first_hit(after_miss(history, Action.RUN_PYTHON)) == History(0)
    assert after_eviction(after_eviction(history, hits=0), hits=9) == history


def test_a_number_becomes_a_variable_once_that_is_cheap_or_needed():
    def decisions(action, follows):
        cases = ((0, 1), (0, phases.MISSES_BEFORE_VARIABLES), (phases.FOLLOWS_BEFORE_VARIABLES, 1))
        return [phases.makes_variable(action, calls, follows, misses) for calls, misses in cases]

    assert decisions(Action.CAPTURE, True) == [False, True, False]
    assert decisions(Action.RUN_PYTHON, True) == [False, False, True]
    assert decisions(Action.RUN_PYTHON, False) == [True, True, True]
    assert decisions(Action.WARM_UP, False) == [False, False, False]
