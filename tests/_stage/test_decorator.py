import copy
import cProfile
import functools
import gc
import inspect
import io
import os
import pdb
import pickle
import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import warp as wp
from support import add_array, assert_modes, bump, flag, full, plus_one, repeat, run_python, value, zeros

import graphcap
from graphcap import CaptureClass, GraphCache, LaunchContext, captured, stats


class Sim:
    def __init__(self):
        self.gain, self.child = 1.0, SimpleNamespace(owner=self)
        self.bound, self.own, self.cache = self.step, captured(self.plain), GraphCache(warmup=2)

    def plain(self, x):
        bump(x, self.child.owner.gain)

    @captured
    def step(self, x, *, times: int = 1) -> None:
        """Adds the gain."""
        for _ in range(times):
            self.plain(x)

    @captured
    @classmethod
    def of_class(cls, x):
        bump(x, float(len(cls.__name__)))

    @classmethod
    @captured
    def of_class_inside(cls, x):
        bump(x, float(len(cls.__name__)))

    @captured
    @staticmethod
    def static(x):
        bump(x, 3.0)


class Slotted:
    __slots__ = ("gain",)

    @captured
    def step(self, x):
        bump(x, self.gain)


class Callable:
    def __call__(self, x):
        bump(x, 3.0)


@captured
def at_top_level(x):
    bump(x, 3.0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Sim.of_class,
        lambda: Sim.of_class_inside,
        lambda: Sim().static,
        lambda: captured(Callable()),
        lambda: captured(functools.partial(bump, amount=3.0)),
        lambda: pickle.loads(pickle.dumps(at_top_level)),
    ],
)
def test_kinds_of_callable(device, make):
    x, step = zeros(), make()
    graphcap.invalidate()
    before = stats(step).replays
    repeat(step, 5, x)
    assert (value(x), stats(step).replays - before) == (15, 3)


def generator():
    yield


async def coroutine():
    pass


async def asynchronous_generator():
    yield


@pytest.mark.parametrize("function", [Sim, generator, coroutine, asynchronous_generator])
def test_what_does_no_work_when_it_is_called_is_refused(function):
    with pytest.raises(TypeError, match="does its work when it is called"):
        captured(function)


def test_signature_docstring_and_keywords(device):
    sim, x = Sim(), zeros()
    assert str(inspect.signature(sim.step)) == "(x, *, times: int = 1) -> None"
    assert (sim.step.__doc__, sim.step.__name__) == ("Adds the gain.", "step")
    for _ in range(3):
        sim.step(x), sim.step(x=x, times=10), Sim.step(sim, x)
    assert value(x) == 36
    assert stats(sim.step).replays >= 5


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda sim: pickle.loads(pickle.dumps(sim))])
def test_a_copy_starts_cold(device, clone):
    sim, x = Sim(), zeros()
    for step in (sim.bound, sim.own):
        repeat(step, 3, x)
    other = clone(sim)
    other.gain = 100.0
    assert stats(other.step).calls == stats(other.own).calls == 0
    for step in (other.bound, other.own):
        repeat(step, 3, x)
    assert (value(x), stats(other.own).replays) == (606, 1)


def test_cache_dies_with_its_instance(device):
    sim, x = Sim(), zeros()
    repeat(sim.step, 3, x)
    assert_modes(sim.step, eager=1, captures=1, replays=1)
    calls, refs = stats(Sim.step).calls, [weakref.ref(sim), weakref.ref(x)]
    del sim, x
    gc.collect()
    assert [ref() for ref in refs] == [None, None]
    assert stats(Sim.step).calls == calls


def test_instances_without_weak_references(device):
    a, b, x = Slotted(), Slotted(), zeros()
    a.gain, b.gain = 1.0, 10.0
    graphcap.invalidate(Slotted.step)
    for _ in range(4):
        a.step(x), b.step(x)
    assert value(x) == 44
    assert stats(Slotted.step).replays >= 5


@pytest.mark.parametrize(
    ("options", "modes"), [({"warmup": 0}, (0, 1, 4)), ({"warmup": 3}, (3, 1, 1)), ({"enabled": False}, (5, 0, 0))]
)
def test_phases(device, options, modes):
    x = zeros()
    step = captured(lambda: bump(x), **options)
    repeat(step, 5)
    assert (value(x), (stats(step).eager, stats(step).captures, stats(step).replays)) == (5, modes)


def test_disabled_and_invalidate(device):
    x = zeros()
    step = captured(lambda: bump(x), stage="to invalidate")
    repeat(step, 3)
    with graphcap.disabled():
        repeat(step, 2)
    assert (stats(step).eager, stats(step).reason) == (3, "it is disabled")
    step()
    assert (stats(step).replays, stats(step).reason) == (2, None)
    graphcap.invalidate("to invalidate")
    assert stats(step).graphs == 0
    repeat(step, 3)
    assert (value(x), stats(step).captures) == (9, 2)


def test_disabled_by_the_environment():
    code = "import graphcap as g; s = g.captured(lambda: 1); [s() for _ in range(4)]; print('eager', g.stats(s).eager)"
    output = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, "GRAPHCAP_DISABLE": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "eager 4" in output.stdout


def test_least_recently_used_graph_goes_first(device):
    a, b, c = arrays = [zeros() for _ in range(3)]
    step = captured(lambda x: bump(x), max_graphs=2, warmup=0)
    for x in (a, a, a, b, b, b, a, c, c, a):
        step(x)
    assert (stats(step).captures, stats(step).graphs) == (3, 2)
    step(b)
    assert (stats(step).captures, [value(x) for x in arrays]) == (4, [5, 4, 2])


@pytest.mark.filterwarnings("ignore::graphcap.GraphcapWarning")
@pytest.mark.parametrize(("ring", "most_captures", "least_replays"), [(6, 6, 290), (12, 18, 156)])
def test_ring_of_inputs_does_not_churn(device, ring, most_captures, least_replays):
    arrays = [zeros() for _ in range(ring)]
    step = captured(lambda x: bump(x))
    for number in range(300):
        step(arrays[number % ring])
    assert {value(x) for x in arrays} == {300 / ring}
    assert stats(step).captures <= most_captures
    assert stats(step).replays >= least_replays
    assert stats(step).eager == 2


def test_recapture_warning_names_the_array_and_the_fix(device):
    model, x = SimpleNamespace(gravity=full(1)), zeros()
    step = captured(lambda: wp.launch(add_array, 1, [x, model.gravity]), stage="physics")
    with pytest.warns(graphcap.RecaptureWarning) as said:
        for _ in range(5):
            repeat(step, 3)
            model.gravity = full(1)
    assert len(said) == 1
    assert "(3 of 8 graphs): model.gravity is a new array (test_decorator.py:" in str(said[0].message)
    assert said[0].filename.endswith("support.py")


def test_strict_raises_and_loses_nothing(device):
    x, on = zeros(), flag()
    step = captured(lambda: (bump(x), wp.capture_if(on, lambda: x.numpy()), bump(x)), strict=True)
    step()
    for _ in range(2):
        with pytest.raises(graphcap.NotCapturableError, match=r"\.numpy\(\)"):
            step()
    assert (value(x), stats(step).calls) == (4, 2)


def test_ignored_path_is_not_guarded(device):
    class Env:
        def __init__(self):
            self.x, self.viewer, self.viewers = zeros(), SimpleNamespace(frame=0), 1.0

        @captured(ignore="self.viewer")
        def step(self):
            bump(self.x, self.viewers + 0 * self.viewer.frame)

    env = Env()
    for number in range(8):
        env.viewer, env.viewers = SimpleNamespace(frame=number), 1.0 + number // 4
        env.step()
    assert (value(env.x), stats(env.step).captures) == (12, 2)


def test_frozen_step_still_follows_its_own_swap(device):
    sim = SimpleNamespace(cur=zeros(), nxt=zeros())

    @captured(frozen=True)
    def step():
        wp.launch(plus_one, 1, [sim.cur, sim.nxt])
        sim.cur, sim.nxt = sim.nxt, sim.cur

    repeat(step, 9)
    assert (value(sim.cur), stats(step).replays) == (9, 6)


def test_graph_cache_hits_on_fresh_callables(device):
    cache, sim, x = GraphCache(), Sim(), zeros()
    for _ in range(5):
        cache.capture_or_replay("method", sim.plain, (x,))
        assert cache.capture_or_replay("lambda", lambda amount: bump(x, amount) or 7, kwargs={"amount": 10.0}) == 7
    for amount in (100.0, 100.0, 1000.0):
        cache.capture_or_replay("default", lambda amount=amount: bump(x, amount))
    assert (value(x), stats("method").replays, stats("lambda").replays) == (1255, 3, 3)
    cache.invalidate("method")
    assert (stats("method").graphs, stats("lambda").graphs) == (0, 1)
    del cache
    gc.collect()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"warmup": -1}, ValueError),
        ({"warmup": True}, TypeError),
        ({"max_graphs": 0}, ValueError),
        ({"outputs": "copy"}, ValueError),
        ({"schedule": "wide"}, ValueError),
        ({"stream": "nope"}, ValueError),
        ({"stream": 3}, TypeError),
        ({"ignore": [1]}, TypeError),
        ({"stage": 1}, TypeError),
        ({"capture_class": "static"}, TypeError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match=next(iter(options))):
        captured(**options)


def test_bad_targets():
    with pytest.raises(TypeError, match="stage='physics'"):
        captured("physics")
    with pytest.raises(TypeError, match="callable"):
        captured(3)
    with pytest.raises(ValueError, match="no stage 'unheard of'"):
        stats("unheard of")
    with pytest.raises(TypeError, match="decorated"):
        stats(bump)


def test_capture_classes(device):
    x, on = zeros(), flag()

    def host():
        ops = LaunchContext.for_call(device).host()
        ops.upload(x, ops.read(x) + 1)

    def skip():
        LaunchContext.for_call(device).skip_unless(on, lambda ctx: bump(x))

    declared = captured(host, capture_class=CaptureClass.HOST, strict=True)
    repeat(declared, 3)
    assert (value(x), stats(declared).eager) == (3, 3)
    with wp.ScopedCapture(), pytest.raises(graphcap.NotCapturableError, match="HOST"):
        declared()
    for step, expected in ((lambda: bump(x), "STATIC"), (skip, "BOUNDED")):
        repeat(inferred := captured(step), 3)
        assert stats(inferred).capture_class is CaptureClass[expected]
    with pytest.warns(graphcap.FallbackWarning, match="ctx.host"):
        repeat(inferred := captured(host), 3)
    assert stats(inferred).capture_class is CaptureClass.HOST
    too_much = [
        (host, "BOUNDED"),
        (skip, "STATIC"),
        (lambda: x.numpy(), "BOUNDED"),
        (lambda: wp.capture_if(on, x.zero_), "STATIC"),
    ]
    for step, name in too_much:
        with pytest.raises(graphcap.NotCapturableError, match=f"declared {name}"):
            repeat(stage := captured(step, capture_class=CaptureClass[name]), 2)
        with pytest.raises(graphcap.NotCapturableError, match=f"declared {name}"):
            stage()
        assert stats(stage).captures <= 1


def test_rebind_after_the_users_capture_warns_once(device):
    sim = SimpleNamespace(x=zeros())
    step = captured(lambda: bump(sim.x))
    with wp.ScopedCapture() as capture:
        step()
    repeat(step, 4)
    old, sim.x = weakref.ref(sim.x), zeros()
    with pytest.warns(graphcap.RebindAfterCaptureWarning, match=r"sim\.x") as said:
        repeat(step, 3)
    graphcap.invalidate(step)
    wp.capture_launch(capture.graph)
    assert (len(said), value(sim.x), value(old())) == (1, 3, 5)


def test_under_cprofile(device):
    x = zeros()
    step = captured(lambda: bump(x))
    with cProfile.Profile() as profile:
        repeat(step, 4)
        zeros()
    assert (value(x), stats(step).replays) == (4, 2)
    calls = {getattr(entry.code, "co_name", ""): entry.callcount for entry in profile.getstats()}
    assert (calls["bump"], calls["repeat"], calls["zeros"]) == (2, 1, 1)


def test_under_coverage(device):
    coverage = pytest.importorskip("coverage")
    x = zeros()

    @captured(warmup=0)
    def step():
        bump(x)

    measurement = coverage.Coverage(data_file=None, config_file=False, include=__file__)

    def run():
        repeat(step, 3)
        return sys._getframe().f_lineno

    with measurement.collect():
        last_line = run()
    assert {step.__code__.co_firstlineno + 2, last_line} <= set(measurement.get_data().lines(__file__))
    assert (value(x), stats(step).replays) == (3, 2)


def test_under_pdb(device):
    x, output = zeros(), io.StringIO()
    step = captured(lambda: bump(x))
    debugger = pdb.Pdb(stdin=io.StringIO("break bump\n" + "continue\n" * 5), stdout=output, nosigint=True, readrc=False)
    debugger.use_rawinput, outer = False, sys.gettrace()
    debugger.runcall(lambda: repeat(step, 3))
    debugger.clear_all_breaks()
    sys.settrace(outer)
    assert output.getvalue().count(")bump()") == 3
    repeat(step, 3)
    assert (value(x), stats(step).replays) == (6, 2)


def test_an_unbound_method_pickles(device):
    sim, x = Sim(), zeros()
    repeat(pickle.loads(pickle.dumps(Sim.step)), 4, sim, x)
    assert value(x) == 4
    assert_modes(sim.step, eager=1, captures=1, replays=2)


def test_an_instance_that_outlives_graphcaps_modules_dies_quietly(device, tmp_path):
    program = f"""
        import os, sys
        import warp as wp
        import graphcap

        class Sim:
            @graphcap.captured
            def step(self, x):
                wp.copy(x, wp.clone(x))

        sim, x = Sim(), wp.zeros(4, device="{device}")
        for _ in range(4):
            sim.step(x)
        print(graphcap.stats(sim.step).replays, "replays", flush=True)
        os.dup2(1, 2)
        os.kept, sys.kept = sim, list(sys.modules.values())  # modules that are held are cleared, the newest first
        """
    assert run_python(tmp_path, program).endswith("2 replays\n")
