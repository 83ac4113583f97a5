import contextlib
import warnings

import pytest
import warp as wp
from support import add_array, add_while_below, bump, flag, flag_below, plus_one, repeat, value, zeros

import graphcap
from graphcap import CaptureClass, LaunchContext, bounded_loop, captured, stats
from graphcap._loops import choice
from graphcap._loops.choice import Shape, Situation, Where, choose, groups


def counting_loop(limit, n_iters, **options):
    """Not absorbing: x shows exactly how many iterations ran."""
    x, active = zeros(), flag()

    @bounded_loop(n_iters, active=active, **options)
    def iterate():
        bump(x)
        wp.launch(flag_below, 1, [x, limit, active])

    def solve():
        x.zero_()
        active.fill_(int(limit > 0))
        iterate()

    return solve, x


def in_stage(solve):
    step = captured(solve)
    repeat(step, 4)
    assert stats(step).replays == 2


def in_capture(solve):
    with wp.ScopedCapture() as capture:
        solve()
    repeat(wp.capture_launch, 2, capture.graph)


@pytest.mark.parametrize("run", [lambda solve: solve(), in_stage, in_capture], ids=["eager", "stage", "capture"])
@pytest.mark.parametrize("lowering", [None, "while", "if"])
@pytest.mark.parametrize(
    ("limit", "n_iters", "first_check", "check_every", "expected"),
    [
        (7, 20, 0, 1, 7),
        (7, 20, 0, 5, 10),
        (99, 23, 2, 5, 23),
        (0, 20, 0, 1, 0),
        (0, 20, 3, 4, 3),
        (5, 0, 0, 1, 0),
        (9, 2, 5, 1, 2),
    ],
)
def test_iterations_that_run(device, run, lowering, limit, n_iters, first_check, check_every, expected):
    solve, x = counting_loop(float(limit), n_iters, first_check=first_check, check_every=check_every)
    with graphcap.lowering(lowering):
        run(solve)
    assert value(x) == expected


def test_options_as_paths_and_callables_are_guarded(device):
    class Solver:
        def __init__(self):
            self.x, self.active, self.bound = zeros(), flag(), 3

        @bounded_loop("self.bound", active="self.active", check_every=lambda self, gain: 2, index="it")
        def iterate(self, it, gain):
            bump(self.x, gain * it)

        @captured
        def step(self):
            self.iterate(10.0)

    solver = Solver()
    repeat(solver.step, 3)
    solver.bound = 5
    repeat(solver.step, 3)
    assert value(solver.x) == 3 * 30 + 3 * 100
    assert (stats(solver.step).replays, stats(solver.step).capture_class) == (3, CaptureClass.BOUNDED)


@pytest.mark.parametrize("run", [in_stage, in_capture])
def test_nested_loops_that_allocate(device, run):
    total, x, inner_active, outer_active = zeros(), zeros(), flag(), flag()

    @bounded_loop(50, active=inner_active)
    def inner():
        one = wp.ones(1, dtype=float)
        wp.launch(add_array, 1, [total, one])
        wp.launch(add_while_below, 1, [x, 3.0, inner_active])

    @bounded_loop(50, active=outer_active)
    def outer():
        x.zero_()
        inner_active.fill_(1)
        inner()
        wp.launch(flag_below, 1, [total, 10.0, outer_active])

    run(lambda: (total.zero_(), outer_active.fill_(1), outer()) and None)
    assert value(total) == 12


class Swapper:
    def __init__(self):
        self.cur, self.nxt, self.active, self.passes = zeros(), zeros(), flag(), 0

    def once(self):
        wp.launch(plus_one, 1, [self.cur, self.nxt])
        self.cur, self.nxt = self.nxt, self.cur
        wp.launch(flag_below, 1, [self.cur, 5.0, self.active])

    odd = bounded_loop(20, active="self.active")(once)
    even = bounded_loop(20, active="self.active", check_every=2)(once)

    def own_while(self):
        wp.capture_while(self.active, self.once)

    @bounded_loop(20, active="self.active")
    def counted(self):
        bump(self.cur)
        self.passes += 1
        wp.launch(flag_below, 1, [self.cur, 5.0, self.active])

    def solve(self, name):
        self.cur.zero_()
        self.active.fill_(1)
        getattr(self, name)()


@pytest.mark.parametrize(
    ("name", "changed"), [("odd", "self.cur"), ("own_while", "self.cur"), ("counted", "self.passes")]
)
def test_window_that_changes_python_state(device, name, changed):
    sim = Swapper()
    step = captured(sim.solve)
    with pytest.warns(graphcap.FallbackWarning, match=f"changes {changed} in a conditional body"):
        repeat(step, 4, name)
    assert (value(sim.cur), sim.passes) == (5, 20 if name == "counted" else 0)


def test_even_swap_is_fine(device):
    sim = Swapper()
    in_stage(lambda: sim.solve("even"))
    assert value(sim.cur) == 6


def test_changed_state_in_the_users_capture_is_an_error_and_is_undone(device):
    sim = Swapper()
    before = sim.cur
    with wp.ScopedCapture() as capture:
        bump(before)
        with pytest.raises(graphcap.LoweringError, match=r"self\.cur"):
            sim.odd()
    wp.capture_launch(capture.graph)
    assert (sim.cur is before, value(before)) == (True, 1)


def test_swap_of_local_variables_is_noticed(device):
    result, active = zeros(), flag()

    @captured
    def step():
        a, b = zeros(), zeros()
        active.fill_(1)

        def body():
            nonlocal a, b
            wp.launch(plus_one, 1, [a, b])
            a, b = b, a
            wp.launch(flag_below, 1, [a, 4.0, active])

        wp.capture_while(active, body)
        wp.copy(result, a)

    with pytest.warns(graphcap.FallbackWarning, match="variable of the enclosing function"):
        repeat(step, 3)
    assert value(result) == 4


@pytest.mark.parametrize("effect", ["print", "append", "raise", "read"])
def test_branch_that_is_not_taken_has_no_effect(device, capsys, effect):
    x, off, log = zeros(), flag(0), []
    effects = {"print": lambda: print("no"), "append": lambda: log.append(1), "raise": lambda: 1 / 0, "read": x.numpy}
    step = captured(lambda: wp.capture_if(off, effects[effect], lambda: bump(x)))
    with pytest.warns(graphcap.FallbackWarning, match="conditional body"):
        repeat(step, 3)
    assert (value(x), log, capsys.readouterr().out) == (3, [], "")


def test_kernel_first_defined_in_a_branch_that_is_not_taken(device):
    x, condition, cache = zeros(), flag(0), {}

    def branch():
        if "kernel" not in cache:

            @wp.kernel(module="unique", enable_backward=False)
            def add_ten(x: wp.array(dtype=float)):
                x[0] += 10.0

            cache["kernel"] = add_ten
        wp.launch(cache["kernel"], 1, [x])

    step = captured(lambda: wp.capture_if(condition, branch))
    repeat(step, 5)
    condition.fill_(1)
    repeat(step, 2)
    assert (value(x), stats(step).replays) == (20, 4)


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda x: x.numpy(), r"\.numpy\(\)"),
        (lambda x: wp.synchronize(), "waits"),
        (lambda x: wp.utils.array_sum(x, out=x), "scratch"),
    ],
)
def test_what_cuda_forbids_in_a_body_is_an_error_on_both_devices(device, action, cause):
    x = zeros()
    iterate = bounded_loop(3, active=flag())(lambda: action(x))
    with wp.ScopedCapture(), pytest.raises(graphcap.NotCapturableError, match=rf"{cause}.*test_loops\.py:\d+"):
        iterate()


def test_unconditional_unrolls_warns_once_and_keeps_its_own_graph(device):
    x, active = zeros(), flag(0)
    iterate = bounded_loop(3, active=active)(lambda: bump(x) if device.is_cpu else bump(x, 1.0))
    step = captured(lambda: iterate())
    repeat(step, 3)
    with graphcap.unconditional(), pytest.warns(graphcap.FallbackWarning, match="runs all 3") as said:
        repeat(step, 2)
        with graphcap.unconditional(False):
            step()
    assert (value(x), len(said), stats(step).graphs) == (6, 1, 2)


@pytest.mark.parametrize("run", [in_stage, in_capture])
@pytest.mark.parametrize("scope", [contextlib.nullcontext, graphcap.unconditional])
def test_context_loop_and_skip(device, run, scope):
    x, active, skipped, recorded = zeros(), flag(), zeros(), []
    down = flag(0)

    def solve():
        ctx = LaunchContext.for_call(device)
        ctx.fill(x, 0.0)
        ctx.fill(active, 1)
        ctx.bounded_loop(
            30, lambda ctx, it: ctx.launch(add_while_below, 1, [x, 11.0, active]), active=active, check_every=2
        )
        recorded[:] = [ctx.skip_unless(down, lambda ctx: ctx.launch(add_while_below, 1, [skipped, 9.0, down]))]

    with scope(), warnings.catch_warnings():
        solve()
        assert recorded == [False]
        recorded[:] = [scope is contextlib.nullcontext]
        run(solve) if run is in_capture else repeat(step := captured(solve), 5)
    assert (value(x), value(skipped), recorded) == (11, 0, [scope is contextlib.nullcontext])
    assert run is in_capture or stats(step).replays >= 2


def test_skip_really_skips_in_a_graph(device):
    x, condition = zeros(), flag(0)
    step = captured(lambda: LaunchContext.for_call(device).skip_unless(condition, lambda ctx: bump(x)))
    assert repeat(step, 4) == [False, True, True, True]
    condition.fill_(1)
    step()
    assert value(x) == 2


@pytest.mark.parametrize("follows", [False, True])
def test_skipped_body_that_rebinds_still_runs(device, follows):
    sim, down = Swapper(), flag(0)

    def keep(ctx):
        ctx.copy(sim.nxt, sim.cur)
        sim.cur, sim.nxt = sim.nxt, sim.cur

    step = captured(lambda n: (bump(sim.cur, n), LaunchContext.for_call(device).skip_unless(down, keep))[1])
    amounts = [float(n) if follows else 1.0 for n in range(13)]
    assert not any([step(amount) for amount in amounts])
    assert value(sim.cur) == sum(amounts)
    assert stats(step).eager <= 2


def test_impossible_lowerings(device):
    indexed = bounded_loop(3, active=flag(), index="it")(lambda it: None)
    with graphcap.lowering("while"), pytest.raises(graphcap.LoweringError, match="iteration number"):
        indexed()
    with wp.ScopedCapture(), graphcap.lowering("poll"), pytest.raises(graphcap.LoweringError, match="open capture"):
        indexed()
    with (
        graphcap.unconditional(),
        graphcap.lowering("if"),
        pytest.raises(graphcap.LoweringError, match="unconditional"),
    ):
        indexed()
    with pytest.raises(ValueError, match="'poll', 'if'"):
        graphcap.lowering("for")


@pytest.mark.parametrize("n_iters", [60_000, 10**9])
def test_huge_recording_is_refused(device, n_iters):
    x = zeros()
    iterate = bounded_loop(n_iters, active=flag(), index="it")(lambda it: (bump(x), bump(x)))
    with wp.ScopedCapture(), pytest.raises(graphcap.LoweringError, match="100,000"):
        iterate()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"n_iters": True}, TypeError),
        ({"n_iters": 2.0}, TypeError),
        ({"n_iters": -1}, ValueError),
        ({"n_iters": 2, "check_every": 0}, ValueError),
        ({"n_iters": 2, "first_check": -1}, ValueError),
        ({"n_iters": 2, "active": 1}, TypeError),
        ({"n_iters": 2, "active": lambda: zeros()}, TypeError),
        ({"n_iters": 2, "active": lambda: wp.zeros(2, dtype=int)}, TypeError),
        ({"n_iters": 2, "active": "self.active"}, ValueError),
        ({"n_iters": 2, "index": "it"}, ValueError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error):
        bounded_loop(**options)(lambda: None)()


def test_flag_on_another_device(cuda):
    with pytest.raises(ValueError, match="is on cpu"):
        LaunchContext.for_call(cuda).skip_unless(wp.zeros(1, dtype=int, device="cpu"), lambda ctx: None)


@pytest.mark.parametrize(
    ("where", "on_cuda", "obstacle", "facts", "expected"),
    [
        (Where.EAGER, True, None, (True, False, False), "poll"),
        (Where.EAGER, True, None, (True, False, True), "unroll"),
        (Where.EAGER, False, None, (True, False, True), "poll"),
        (Where.STAGE, True, None, (True, False, False), "while"),
        (Where.STAGE, True, None, (False, False, False), "unroll"),
        (Where.CAPTURE, False, None, (True, True, True), "if"),
        (Where.CAPTURE, True, "an old driver", (True, False, False), "unroll"),
    ],
)
def test_choice(where, on_cuda, obstacle, facts, expected):
    choice = choose(Situation(where, on_cuda, obstacle), None, *facts)
    assert choice.lowering == expected
    assert choice.reason


def test_windows_and_groups():
    shape = Shape(12, 2, 4)
    assert [list(shape.window(start)) for start in shape.starts] == [[2, 3, 4, 5], [6, 7, 8, 9], [10, 11]]
    assert [len(group) for group in groups(40)] == [4, 8, 16, 12]


@pytest.mark.parametrize(("absorbing", "lowering"), [(False, "poll"), (True, "unroll")])
def test_a_stage_on_a_driver_without_conditionals_keeps_to_the_flag(absorbing, lowering):
    situation = choice.Situation(choice.Where.STAGE, True, "the driver is too old", may_unroll=False)
    assert choice.choose(situation, None, True, False, absorbing).lowering == lowering
