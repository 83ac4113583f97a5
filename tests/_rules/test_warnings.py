"""A step's own warnings are shown exactly as plain calls show them."""

import warnings
from types import SimpleNamespace

import pytest
from support import bump, repeat, segments_of, value, zeros

import graphcap

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(autouse=True)
def pythons_own_format(monkeypatch):
    """Some libraries replace it when they are imported."""
    monkeypatch.setattr(warnings, "formatwarning", warnings._formatwarning_orig)


class OldWarning(UserWarning):
    pass


def near(step):
    return step()


def far(step):
    return near(step)


def from_elsewhere(step):
    return step()


def shown(step, action, calls=10, between=lambda number: None):
    """List what each call has shown or raised. The last calls come from another line."""
    outcomes = []
    with warnings.catch_warnings(record=True, action=action) as said:
        warnings.simplefilter("ignore", graphcap.errors.GraphcapWarning)
        for number in range(calls):
            between(number)
            try:
                far(step) if number < 6 else from_elsewhere(step)
            except Warning as error:
                outcomes.append(repr(error))
            outcomes.append([(repr(item.message), item.filename, item.lineno) for item in said])
    return outcomes


def replays_of(make, action, **options):
    step = graphcap.captured(make())
    assert shown(step, action, **options) == shown(make(), action, **options)
    return graphcap.stats(step).replays


@pytest.mark.parametrize("action", ["ignore", "default", "once", "module", "always", "error"])
@pytest.mark.parametrize("level", [0, 2, 3, 4, 5])
def test_any_filter_and_stack_level(action, level):
    def helper():
        warnings.warn("old", OldWarning, stacklevel=level)

    def make():
        x = zeros()
        return lambda: (bump(x), helper())

    assert replays_of(make, action) >= (0 if action == "error" else 6)


@pytest.mark.parametrize("action", ["ignore", "default", "always"])
@pytest.mark.parametrize("wrap", [str, OldWarning])
def test_a_text_that_changes(action, wrap):
    def make():
        x = zeros()
        return lambda: (bump(x), warnings.warn(wrap(f"at {value(x) // 2}"), stacklevel=1))

    assert replays_of(make, action) >= (6 if wrap is str else 0)


@pytest.mark.parametrize("action", ["default", "always"])
def test_a_side_exit_neither_loses_nor_doubles_one(action):
    def make():
        x = zeros()

        def step():
            bump(x)
            warnings.warn(OldWarning("before"), stacklevel=2)
            if value(x) % 4 == 0:
                warnings.warn("in a branch", stacklevel=1)

        return step

    assert replays_of(make, action, calls=16) >= 10


@pytest.mark.parametrize("later", ["default", "always", "error"])
@pytest.mark.parametrize("at_first", ["ignore", "default", "always"])
def test_the_filters_change_between_calls(at_first, later):
    def make():
        x = zeros()
        return lambda: (bump(x), warnings.warn("old", OldWarning, stacklevel=1))

    def between(number):
        if number == 5:
            warnings.simplefilter(later, OldWarning)

    assert replays_of(make, at_first, between=between) >= 3


def test_a_hook_that_shows_warnings_sees_the_steps_state():
    s, x, seen = SimpleNamespace(n=0), zeros(), []

    @graphcap.captured
    def step():
        bump(x)
        s.n += 1
        warnings.warn("old", stacklevel=1)

    with warnings.catch_warnings(action="always"):
        repeat(step, 4)
        warnings.simplefilter("ignore", graphcap.errors.GraphcapWarning)
        warnings.showwarning = lambda *_: seen.append(s.n)
        repeat(step, 4)
    assert seen == [5, 6, 7, 8]


def test_a_step_that_sets_filters_keeps_its_python():
    def make():
        x = zeros()

        def step():
            bump(x)
            warnings.warn("shown each time, as setting a filter makes Python forget", stacklevel=1)
            with warnings.catch_warnings(action="ignore"):
                warnings.warn("hidden", stacklevel=1)

        return step

    assert replays_of(make, "default") == 0


@pytest.mark.parametrize("action", ["ignore", "default"])
def test_a_silent_warning_cuts_no_graph(device, torch, action):
    x = torch.ones(4, device=device.alias)

    @graphcap.captured
    def step():
        y = (x * 2 + 1).sin().cos()
        warnings.warn("old", stacklevel=2)
        return (y * 2 + 1).sin().cos()

    with warnings.catch_warnings(record=True, action=action):
        repeat(step, 8)
    assert (len(segments_of(step)), graphcap.stats(step).replays) == (1, 6)
