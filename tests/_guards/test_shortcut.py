"""A large guard hits by comparing a few words of memory, and leaves every other verdict to the full guard."""

from types import SimpleNamespace

import pytest
from support import assert_modes, bump, full, repeat, value, zeros

from graphcap import captured
from graphcap._cpython import objects
from graphcap._guards import shortcut

pytestmark = pytest.mark.skipif(not objects.HAS_VERSIONS, reason="dicts have no version number in this Python")

PARTS = shortcut.FEWEST_CHECKS


class Part:
    weight = 1.0

    def __init__(self):
        self.gain, self.unread = 1.0, 0


class Model:
    def __init__(self, parts=PARTS):
        self.x, self.parts, self.table = zeros(), [Part() for _ in range(parts)], {"offset": 0.0}

    @captured
    def step(self):
        bump(self.x, sum([part.gain * part.weight for part in self.parts]) + self.table["offset"])


@pytest.fixture
def spy(monkeypatch):
    """Lists the shortcuts that are made, and counts how often a full guard behind one is compiled and called."""
    seen = SimpleNamespace(shortcuts=[], compiled=0, called=0)
    compile_checks = shortcut.compile_checks

    class Listed(shortcut.Shortcut):
        def __init__(self, *args):
            seen.shortcuts.append(self)
            super().__init__(*args)

    def compile_counted(scope, checks, wanted):
        guard = compile_checks(scope, checks, wanted)
        if not any(checks is made._checks for made in seen.shortcuts):
            return guard

        def counted(*args):
            seen.called += 1
            return guard(*args)

        seen.compiled += 1
        return counted

    monkeypatch.setattr(shortcut, "_RUNS_BEFORE_COMPILING", 0)
    monkeypatch.setattr(shortcut, "Shortcut", Listed)
    monkeypatch.setattr(shortcut, "compile_checks", compile_counted)
    return seen


@pytest.fixture
def model(device, spy):
    """Captured, and replayed once, on the full guard, which proves the shortcut."""
    model = Model()
    repeat(model.step, 3)
    assert_modes(model.step, eager=1, captures=1, replays=1)
    assert (len(spy.shortcuts), spy.called) == (1, 1)
    spy.called = 0
    return model


def test_a_small_guard_has_no_shortcut(device, spy):
    model = Model(parts=2)
    repeat(model.step, 5)
    assert_modes(model.step, eager=1, captures=1, replays=3)
    assert spy.shortcuts == []


def test_a_large_guard_hits_without_the_full_guard(model, spy):
    repeat(model.step, 7)
    assert_modes(model.step, eager=1, captures=1, replays=8)
    assert (value(model.x), spy.compiled, spy.called) == (10 * PARTS, 1, 0)


def replace_part(model, patch):
    model.parts[7] = Part()
    model.parts[7].gain = 2.0


CHANGES = {
    "attribute": lambda model, patch: setattr(model.parts[-1], "gain", 2.0),
    "shadowed_class_attribute": lambda model, patch: setattr(model.parts[0], "weight", 2.0),
    "class_attribute": lambda model, patch: patch.setattr(Part, "weight", 2.0),
    "namespace": lambda model, patch: setattr(model.parts[3], "__dict__", {"gain": 2.0}),
    "list_item": replace_part,
    "list_length": lambda model, patch: model.parts.append(Part()),
    "dict_item": lambda model, patch: model.table.update(offset=1.0),
    "array": lambda model, patch: setattr(model, "x", full(5)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_what_was_read_misses(model, spy, monkeypatch, name):
    CHANGES[name](model, monkeypatch)
    before = value(model.x)
    model.step()
    assert_modes(model.step, eager=1, captures=2, replays=1)
    assert spy.called >= 1
    assert value(model.x) - before == sum(part.gain * part.weight for part in model.parts) + model.table["offset"]


def test_a_change_to_what_was_not_read_is_revised_away(model, spy):
    for number in range(1, 8):
        model.parts[5].unread = number
        model.step()
        assert (spy.compiled, spy.called) == (1, 1)
    assert_modes(model.step, eager=1, captures=1, replays=8)
    assert value(model.x) == 10 * PARTS


@pytest.mark.parametrize("changed", [5, 6], ids=["revised", "untouched"])
def test_a_revised_shortcut_still_sees_what_was_read(model, changed):
    model.parts[5].unread = 1
    repeat(model.step, 2)
    model.parts[changed].gain = 2.0
    model.step()
    assert_modes(model.step, eager=1, captures=2, replays=3)
    assert value(model.x) == 6 * PARTS + 1


def test_revisions_end_when_ever_other_objects_are_touched(model, spy):
    for part in model.parts[:30]:
        part.unread = 1
        model.step()
    assert spy.called == shortcut._MOST_REVISIONS
    model.parts[-1].gain = 2.0
    model.step()
    assert_modes(model.step, eager=1, captures=2, replays=31)
    assert value(model.x) == 34 * PARTS + 1


def test_a_write_between_a_read_and_the_end_of_the_capture_is_not_vouched_for(device, monkeypatch):
    model, survey = Model(), shortcut.Shortcut.__init__

    def late(*args):
        model.parts[0].gain = 2.0
        survey(*args)

    monkeypatch.setattr(shortcut.Shortcut, "__init__", late)
    repeat(model.step, 6)
    assert value(model.x) == 6 * PARTS + 4
    assert_modes(model.step, eager=1, captures=2, replays=3)
