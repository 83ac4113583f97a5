import pytest

from graphcap._cli.ranking import Function, LaunchSite, rank


def function(name, calls, launches=10, between=1e-5, **fields):
    return Function(name, "sim.py:1", calls, launches, between, between, **({"target": f"sim:{name}"} | fields))


MODULE = function("<module>", 1, target=None)
MAIN, STEP, SOLVE = function("main", 1), function("step", 100), function("solve", 1000)
LATER = function("later", 100, period=(101, 1100))
BLOCKED = function("blocked", 100, obstacle="it calls abs()")
LOCAL = function("local", 100, target=None, objection="it is local")


def ranked(launches, is_small=True):
    found = rank({LaunchSite((MODULE, *stack), "sim.py:9", is_small): count for stack, count in launches.items()})
    found = found._replace(suggested=[each for each, _ in found.suggested], loops=[each for each, _ in found.loops])
    found = found._replace(fragments=[each for each, _ in found.fragments])
    return {kind: [each.name for each in listed] for kind, listed in found._asdict().items() if listed}


@pytest.mark.parametrize(
    ("launches", "expected"),
    [
        pytest.param({}, {}, id="no launches"),
        pytest.param({(MAIN,): 2}, {}, id="nothing repeats"),
        pytest.param({(MAIN, STEP, SOLVE): 1000}, {"suggested": ["step"]}, id="the outermost that repeats"),
        pytest.param({(STEP, STEP): 1000}, {"suggested": ["step"]}, id="recursion"),
        pytest.param({(STEP, SOLVE): 90, (SOLVE,): 900}, {"suggested": ["solve", "step"]}, id="a callee on its own"),
        pytest.param({(STEP,): 1000, (function("add", 5),): 5}, {"suggested": ["step"]}, id="set-up"),
        pytest.param(
            {(LATER,): 1000, (function("build", 7, period=(1, 100)),): 100},
            {"suggested": ["later"]},
            id="set-up in a short run",
        ),
        pytest.param(
            {(LATER,): 1000, (function("train", 20, period=(1, 100)),): 500},
            {"suggested": ["later", "train"]},
            id="an earlier phase",
        ),
        pytest.param({(function("epoch", 5), STEP): 1000}, {"suggested": ["step"]}, id="a rare driver"),
        pytest.param({(function("episode", 50, 10**5), SOLVE): 10**6}, {"suggested": ["solve"]}, id="a long driver"),
        pytest.param(
            {(function("update", 5), STEP): 500, (function("update", 5),): 500},
            {"suggested": ["update"]},
            id="rare, with work of its own",
        ),
        pytest.param({(function("frame", 100, between=0.1), STEP): 1000}, {"suggested": ["step"]}, id="time elsewhere"),
        pytest.param({(function("own", 100, is_stage=True), SOLVE): 1000}, {"stages": ["own"]}, id="a stage"),
        pytest.param({(MAIN, LOCAL): 1000}, {"unnamed": ["local"]}, id="a local function"),
        pytest.param({(LOCAL, SOLVE): 1000}, {"suggested": ["solve"]}, id="within a local function"),
        pytest.param(
            {(BLOCKED,): 800, (BLOCKED, SOLVE): 200},
            {"blocked": ["blocked"], "fragments": ["solve"]},
            id="a fragment of what cannot replay",
        ),
        pytest.param({(): 800, (STEP,): 200}, {"loops": ["<module>"], "fragments": ["step"]}, id="a loop's fragment"),
        pytest.param(
            {(BLOCKED,): 80_000, (BLOCKED, function("physics", 100, 200)): 20_000},
            {"suggested": ["physics"], "blocked": ["blocked"]},
            id="a long part of what cannot replay",
        ),
        pytest.param({(): 1000}, {"loops": ["<module>"]}, id="a module-level loop"),
        pytest.param({(MAIN,): 500, (MAIN, STEP): 500}, {"suggested": ["step"], "loops": ["main"]}, id="main's loop"),
    ],
)
def test_the_ranking(launches, expected):
    assert ranked(launches) == expected


def test_large_work_is_not_suggested():
    assert ranked({(MAIN, STEP, SOLVE): 1000}, is_small=False) == {"large": ["step"]}
