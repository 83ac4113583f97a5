"""A replay makes its tape out of the last call's only if the program cannot tell."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import warp as wp
from support import bump, repeat, square, twins

import graphcap
from graphcap._cpython.interrupts import Undoing
from graphcap._cpython.objects import HAS_VERSIONS
from graphcap._lower.renewal import Renewal
from graphcap._warp import blocks

pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning"),
    pytest.mark.skipif(not HAS_VERSIONS, reason="needs the versions of dicts"),
]
CALLS, MEDDLES_AT = 16, 8


@wp.struct
class Settings:
    shift: wp.vec3
    weights: wp.array(dtype=float)


@wp.kernel
def adjust(x: wp.array(dtype=float), settings: Settings, by: wp.vec3, gain: float, out: wp.array(dtype=float)):
    out[0] = gain * x[0] * settings.weights[0] + settings.shift[0] + by[0]


@pytest.fixture
def renewals(monkeypatch):
    """Lists for each attempt whether the old tape's parts were used again."""
    seen, renewed = [], Renewal._renewed

    def spy(*args):
        tape = renewed(*args)
        seen.append(tape is not None)
        return tape

    monkeypatch.setattr(Renewal, "_renewed", spy)
    return seen


def simulation(size=1, finish=lambda m, state: None):
    m = SimpleNamespace(x=wp.ones(1, requires_grad=True), loss=wp.zeros(1, requires_grad=True), gain=1.0, steps=0)
    weights = wp.ones(1)

    def step():
        m.tape, state, settings = wp.Tape(), m.x, Settings()
        settings.weights = weights
        with m.tape:
            for _ in range(8):
                moved = wp.zeros(size, requires_grad=True)
                wp.launch(adjust, 1, [state, settings, wp.vec3(0.5), m.gain], [moved])
                state = wp.clone(moved)
            wp.launch(square, 1, [state], [m.loss])
        m.tape.backward(m.loss)
        m.steps += 1
        finish(m, state)

    return m, step


def temporary(tape):
    return tape.launches[2][4][0]


def first(array):
    """``array.numpy()`` would leave a cache in the array, which counts as an edit."""
    return wp.array(ptr=array.ptr, dtype=float, shape=1).numpy().tolist()


def describe(tape):
    launch, array = tape.launches[0], temporary(tape)
    settings, by, gain = launch[3][1:4]
    values = first(array), first(array.grad), list(settings.shift), list(by), gain
    extras = [hasattr(each, "note") for each in (tape, array, tape.launches[1])]
    return len(tape.launches), len(launch[3]), sorted(launch[7]), len(tape.gradients), values, extras


def compare(meddle=lambda m: None, look=lambda kept: None, **options):
    """Meddle with one call's tape. After each later call, look at what that has kept, and at the newest tape."""

    def make():
        (m, step), kept = simulation(**options), []

        def call(step, number):
            m.x.fill_(1.0 + number)
            step()
            seen = describe(m.tape), [look(each) for each in kept], m.x.grad.numpy().tolist()
            m.tape.zero()
            if number == MEDDLES_AT:
                kept.append(meddle(m))
            return seen

        return step, call, ()

    twins(make, CALLS, last=CALLS - 4)


@pytest.mark.parametrize("size", [1, 20_000], ids=["in a slab", "in blocks of their own"])
def test_an_untouched_tape_is_renewed(size, renewals):
    compare(size=size)
    assert len(renewals) >= 10
    assert all(renewals)


KEEPING = {
    "the tape": (lambda m: m.tape, describe),
    "its attributes": (lambda m: vars(m.tape), lambda kept: first(kept["launches"][2][4][0])),
    "its launches": (lambda m: m.tape.launches, lambda kept: first(kept[2][4][0])),
    "a temporary": (lambda m: temporary(m.tape), first),
    "a gradient": (lambda m: temporary(m.tape).grad, first),
    "a slice": (lambda m: temporary(m.tape)[:1], first),
    "a closure": (lambda m: m.tape.launches[1], lambda kept: None),
    "a weak reference to the tape": (lambda m: weakref.ref(m.tape), lambda kept: kept() is None),
    "a weak reference to a temporary": (lambda m: weakref.ref(temporary(m.tape)), lambda kept: kept() is None),
    "a weak reference to a closure": (lambda m: weakref.ref(m.tape.launches[1]), lambda kept: kept() is None),
}
EDITS = {
    "a reset": lambda m: m.tape.reset(),
    "one launch less": lambda m: m.tape.launches.pop() and None,
    "one more input": lambda m: m.tape.launches[0][3].append(1),
    "another number": lambda m: m.tape.launches[0][3].__setitem__(3, 7.0),
    "a vector": lambda m: m.tape.launches[0][3][2].__setitem__(1, 7.0),
    "a struct's vector": lambda m: m.tape.launches[0][3][1].shift.__setitem__(1, 7.0),
    "metadata": lambda m: m.tape.launches[0][7].update(note=1),
    "an attribute of the tape": lambda m: setattr(m.tape, "note", 1),
    "an attribute of an array": lambda m: setattr(temporary(m.tape), "note", 1),
    "an attribute of a closure": lambda m: setattr(m.tape.launches[1], "note", 1),
    "no gradient": lambda m: setattr(temporary(m.tape), "grad", None),
    "no tape": lambda m: delattr(m, "tape"),
    "another tape": lambda m: setattr(m, "tape", wp.Tape()),
}


@pytest.mark.parametrize("name", KEEPING)
def test_what_the_caller_keeps_of_an_old_tape_stays_as_it_was(name, renewals):
    compare(*KEEPING[name])
    assert renewals.count(False) == 1
    assert renewals[0]


def test_numpys_view_of_an_old_temporary_stays_as_it_was(renewals):
    compare(lambda m: temporary(m.tape).numpy(), lambda kept: kept.tolist())
    assert renewals[0]


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_of_the_old_tape_does_not_reach_the_new_one(name, renewals):
    compare(EDITS[name])
    assert renewals.count(False) == 1
    assert renewals[0]


def test_a_changing_number_on_the_tape_is_the_calls_own(renewals):
    def make():
        m, _ = simulation()
        m.states = [wp.zeros(1, requires_grad=True) for _ in range(30)]

        def step():
            m.tape = wp.Tape()
            with m.tape:
                for state in m.states:
                    wp.launch(square, 1, [m.x], [state])
            m.tape.gain = m.gain
            bump(m.x, m.gain)

        def call(step, number):
            m.gain = 1.0 + number / 8 if number < 7 or number == 37 else m.gain
            step()
            return m.tape.gain

        return step, call, m.x

    twins(make, 40, last=30)
    assert renewals[-2:] == [True, False]


def test_a_caller_who_keeps_every_tape_gets_new_ones_and_is_rarely_watched(renewals):
    def make():
        (m, step), tapes = simulation(), []

        def call(step, number):
            m.x.fill_(1.0 + number)
            step()
            tapes.append(m.tape)
            return [describe(tape) for tape in tapes[-3:]]

        return step, call, ()

    twins(make, 50, last=45)
    assert renewals == [False, False]


def test_a_temporary_that_the_step_also_keeps_elsewhere_is_new_each_time(renewals):
    compare(lambda m: m.last, first, finish=lambda m, state: setattr(m, "last", state))
    assert not any(renewals)


def test_a_tape_that_the_step_also_keeps_elsewhere_is_new_each_time(renewals):
    compare(lambda m: m.tapes, lambda kept: describe(kept[0]), finish=lambda m, _: setattr(m, "tapes", [m.tape]))
    assert not any(renewals)


def test_a_dropped_tape_is_freed_at_once(renewals):
    def drop(m):
        array = weakref.ref(temporary(m.tape))
        m.tape = None
        return array() is None

    compare(drop, lambda was_freed: was_freed)
    assert renewals[0]


def test_an_invalidated_plan_gives_its_temporaries_back_without_a_collection(monkeypatch):
    step, arrays, maker = graphcap.captured(simulation()[1]), [], blocks.view_maker
    monkeypatch.setattr(blocks, "view_maker", lambda array: (arrays.append(weakref.ref(array)), maker(array))[1])
    repeat(step, 8)
    assert graphcap.stats(step).replays >= 4
    gc.collect()
    with Undoing(gc.enable):
        gc.disable()
        graphcap.invalidate(step)
        assert arrays
        assert not any(array() is not None for array in arrays)


def test_the_old_tape_is_not_overwritten_while_another_stream_reads_it(device, renewals):
    if device.is_cpu:
        pytest.skip("needs streams")
    side, ballast = wp.Stream(device), wp.zeros(1 << 26)

    def read_late(m):
        copy = wp.zeros(1, requires_grad=False)
        with wp.ScopedStream(side):
            for _ in range(200):
                ballast.zero_()
            wp.copy(copy, temporary(m.tape), count=1)
        return copy

    compare(read_late, first)
    assert all(renewals)
