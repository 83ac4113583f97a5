"""The table of how a call is served."""

import pytest

from graphcap._stage.modes import Facts, History, MissFacts, Mode, after_hit, pick, rest

IN_VAIN = History(0, in_vain=3)
MISS, CLOCK = MissFacts(), MissFacts(is_endless=True)

TABLE = {
    "the surroundings come first": (Facts(Mode.EAGER, Mode.REPLAY), Mode.EAGER),
    "a plan fits": (Facts(known=Mode.REPLAY, is_stuck=True), Mode.REPLAY),
    "a breach is not captured again": (Facts(known=Mode.REFUSE), Mode.REFUSE),
    "a state that needs Python": (Facts(known=Mode.FOLLOW), Mode.FOLLOW),
    "the same, once following is given up": (Facts(known=Mode.FOLLOW, is_stuck=True), Mode.FALL_BACK),
    "the first call": (Facts(history=History(warmups=1)), Mode.WARM_UP),
    "the second call": (Facts(), Mode.CAPTURE),
    "two captures in vain": (Facts(history=History(0, in_vain=2), miss=MISS, follows=True), Mode.CAPTURE),
    "three captures in vain": (Facts(history=IN_VAIN, miss=MISS, follows=True), Mode.FOLLOW),
    "the same, but stuck": (Facts(history=IN_VAIN, miss=MISS, follows=True, is_stuck=True), Mode.FALL_BACK),
    "more patience where the other choice is eager": (Facts(history=IN_VAIN, miss=MISS), Mode.CAPTURE),
    "but not without end": (Facts(history=History(0, in_vain=8), miss=MISS), Mode.FALL_BACK),
    "and not for a value that never repeats": (Facts(history=IN_VAIN, miss=MissFacts(is_endless=True)), Mode.FALL_BACK),
    "a value comes back": (Facts(history=IN_VAIN, miss=MissFacts(lately=True), follows=True), Mode.CAPTURE),
    "it has come back, but the ledger is spent": (
        Facts(history=IN_VAIN, miss=MissFacts(lately=True), follows=True, is_affordable=False),
        Mode.FOLLOW,
    ),
    "a first miss that the ledger cannot pay for": (Facts(miss=MISS, is_affordable=False), Mode.FALL_BACK),
    "frozen guards keep missing": (
        Facts(history=IN_VAIN, miss=MISS, follows=True, is_frozen=True),
        Mode.THAW,
    ),
    "a number has missed once": (Facts(miss=CLOCK), Mode.CAPTURE),
    "a clock that has not been found yet": (Facts(history=IN_VAIN, miss=CLOCK, follows=True), Mode.FOLLOW),
    "a new variable earns a capture": (
        Facts(history=History(0, in_vain=9), miss=CLOCK._replace(is_new_variable=True)),
        Mode.CAPTURE,
    ),
}


@pytest.mark.parametrize(("facts", "expected"), TABLE.values(), ids=TABLE)
def test_pick(facts, expected):
    assert pick(facts, max_graphs=8) is expected


def test_a_first_hit_pays_for_the_captures_before_it():
    history = History(0, in_vain=2, misses=5, python_calls=7)
    assert after_hit(history, is_first=True, is_replay=True) == History(0)
    assert after_hit(history, is_first=False, is_replay=False) == history._replace(misses=0)


def test_rests_grow():
    assert [rest(calls) for calls in (23, 24, 32, 40, 10_000)] == [0, 6, 30, 126, 126]
    assert rest(1, affords_a_miss=False) == 126
