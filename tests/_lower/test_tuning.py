"""Tier 2 in whole stages: hot graphs are fused and get branches, and each way that this can fail costs only speed."""

import gc
import threading
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import warp as wp
from support import bump, has_graphs, paths_of, run_python, segments_of, tuners_of, twins

import graphcap
from graphcap._cuda.generated import GeneratedKernels
from graphcap._lower import layout, proving, tuning
from graphcap._lower.fuse import pointwise
from graphcap.errors import CaptureError

pytestmark = pytest.mark.usefixtures("tier_2")


def polynomial(x):
    return (x * 0.3 + 1).square() - x * x


@pytest.fixture
def make(torch, device):
    """Gives ``twins`` a step of a state and a new input."""

    def of(body):
        def made():
            s = SimpleNamespace(x=torch.rand(16, 3, device=str(device)), t=0, count=0)
            inputs = [torch.rand_like(s.x) for _ in range(100)]  # or the allocator's history would decide their places
            return lambda a: body(s, a), lambda step, number: step(inputs[number]), s

        return made

    return of


def simple(s, a):
    s.x.mul_(0.5).add_(polynomial(a))
    return polynomial(s.x), s.x > 1


def fused(step):
    assert all(tuner.findings.is_settled for tuner in tuners_of(step))
    return sum(tuner.form.fused_ops for tuner in tuners_of(step))


def test_a_hot_graph_is_fused_and_explain_says_so(make):
    step = twins(make(simple), 30, last=10)
    (tuner,) = tuners_of(step)
    assert (tuner.form.fused_ops, tuner.form.kernels) == (13, 1)
    assert "Fused: 13 ops have become 1 kernel, in 1 graph." in str(graphcap.explain(step))


def test_a_graph_that_is_not_hot_stays_in_tier_1(make, monkeypatch):
    monkeypatch.setattr("graphcap._torch.promotion.HOT", 12)
    step = twins(make(simple), 14, last=5)
    assert has_graphs(step) and not tuners_of(step)


def test_fusing_can_be_turned_off(make, monkeypatch):
    monkeypatch.setattr(GeneratedKernels, "are_ready", None)
    step = twins(make(simple), 30, last=10, fuse=False)
    assert has_graphs(step) and not fused(step)
    with pytest.raises(TypeError, match="fuse must be True or False"):
        graphcap.captured(simple, fuse="no")


def test_without_a_compiler_torchs_kernels_serve(make, torch, monkeypatch):
    monkeypatch.setattr("graphcap._torch.capturer.kernels_on", lambda *_: None)
    monkeypatch.setattr("stand_in_compiler.kernels_on", lambda *_: None)
    step = twins(make(simple), 30, last=10)
    assert has_graphs(step) and not fused(step)
    assert "NVRTC is not installed" in str(graphcap.explain(step))


def test_a_compiler_that_fails_costs_only_speed(make, monkeypatch):
    def fail(*_, **__):
        raise CaptureError("nvrtcCompileProgram failed")

    monkeypatch.setattr(GeneratedKernels, "are_ready", fail)
    step = twins(make(simple), 30, last=10)
    assert has_graphs(step) and not fused(step)
    assert "nvrtcCompileProgram failed" in str(graphcap.explain(step))


@pytest.fixture
def misspelt(monkeypatch):
    """Has ``neg`` give a zero the wrong sign, as ``0 - x`` does."""
    rule = pointwise.RULES["neg"]
    monkeypatch.setattr(proving, "_verdicts", {})
    monkeypatch.setitem(tuning.table.RULES, "neg", lambda op: rule.func(lambda x: 0 - x, *rule.args[1:], op))


def test_an_op_whose_probe_fails_stays_torchs(make, misspelt):
    step = twins(make(lambda s, a: polynomial(-polynomial(a))), 30, last=10)
    assert fused(step) == 10
    assert "a probe gave other bits than this torch: neg." in str(graphcap.explain(step))


def test_the_self_check_catches_what_no_probe_has(make, misspelt, monkeypatch):
    monkeypatch.setattr(proving.Proving, "_agrees", lambda *_: True)
    step = twins(make(lambda s, a: (s.x.add_(1), -(polynomial(a) * 0).abs())), 30, last=10)
    assert has_graphs(step) and not fused(step)
    assert "its fused form gave other bits" in str(graphcap.explain(step))


def test_a_graph_that_the_dispatch_mode_would_change_goes_back_to_tier_1(make, torch, monkeypatch):
    listener = pytest.importorskip("graphcap._torch.listening").Listener
    hear, mul = listener._hear, torch.ops.aten.mul.Tensor
    monkeypatch.setattr(listener, "_hear", lambda self, f, *rest: hear(self, f, *rest) + (f is mul))
    step = twins(make(lambda s, a: polynomial(a)), 30, last=10)
    assert has_graphs(step) and not tuners_of(step)
    assert [segment.refusal for segment in segments_of(step)] == [None]


def test_changing_numbers_are_arguments_of_the_kernel(make):
    def body(s, a):
        s.t += 1
        return polynomial(a * (0.1 * s.t) - 1 / s.t).clamp(max=0.5 * s.t)

    step = twins(make(body), 40, last=10)
    assert [tuner.form.kernels for tuner in tuners_of(step)] == [1]


def test_draws_and_warps_ops_go_on_between_fused_kernels(make, torch):
    def body(s, a):
        s.t += 1
        s.x.copy_(polynomial(a + torch.rand_like(a)))
        bump(wp.from_torch(s.x.view(-1)), 0.01 * s.t)
        return polynomial(s.x) + torch.randn_like(a)

    assert fused(twins(make(body), 40, last=10)) >= 12


def test_a_new_argument_that_only_warp_writes_is_written_once(make):
    def body(s, a):
        bump(wp.from_torch(a.view(-1)))
        return polynomial(a)

    assert fused(twins(make(body), 40, last=10)) == 5


def test_results_that_later_graphs_and_side_exits_need_are_stored(make):
    def body(s, a):
        first, second = polynomial(a), polynomial(a + 1)
        s.count += 1
        if first[0, 0] > 1.08 and s.count > 25:
            return polynomial(second)
        return polynomial(first)

    step = twins(make(body), 70, last=10, bodies=1)
    assert len(paths_of(step)) > 1 and sum(tuner.form.fused_ops for tuner in tuners_of(step)) > 10


def learner(torch, device, backward_inside):
    def make():
        nn = torch.nn
        nets = nn.ModuleList(nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2)) for _ in "ab").to(str(device))
        optimiser = torch.optim.Adam(nets.parameters(), 0.01)

        def loss_of(x):
            return sum(polynomial(net(x)).mean() for net in nets)

        def update(x, loss_of=loss_of):
            optimiser.zero_grad()
            (loss := loss_of(x)).backward()
            nn.utils.clip_grad_norm_(nets.parameters(), 1.0)
            optimiser.step()
            return loss.detach()

        def call(step, _):
            x = torch.rand(70, 6, device=str(device))
            return step(x) if backward_inside else update(x, step)

        return update if backward_inside else loss_of, call, [*nets.parameters()]

    return make


def test_an_update_is_fused_and_its_two_networks_run_side_by_side(torch, device):
    step = twins(learner(torch, device, True), 32, last=5)
    nodes = max((tuner.form.captured.nodes for tuner in tuners_of(step)), key=len)
    assert fused(step) > 30
    assert layout.length(nodes) < 0.75 * len(nodes)


def test_a_serial_schedule_has_no_branches(torch, device):
    step = twins(learner(torch, device, True), 32, last=5, schedule="serial")
    assert fused(step) and all(layout.is_a_chain(tuner.form.captured.nodes) for tuner in tuners_of(step))


def test_the_callers_backward_pass_is_fused_too(torch, device):
    step = twins(learner(torch, device, False), 80, last=5)
    assert sum(bool(tuner.form.fused_ops) for tuner in tuners_of(step)) == 2


def test_verify_checks_a_fused_graph(make, torch, device):
    body, call, _ = make(simple)()
    step = graphcap.captured(body)
    for number in range(20):
        call(step, number)
    (tuner,) = tuners_of(step)
    with graphcap.verify():
        call(step, 0)
        tuner._launch = bool
        with pytest.raises(graphcap.VerificationError):
            call(step, 0)


@pytest.fixture
def timed(monkeypatch):
    monkeypatch.setattr("graphcap._plan.capture.is_timed", lambda device: True)
    monkeypatch.setattr("graphcap._stage.cache.Cache.may_step_aside", False)


def until_settled(step, call):
    deadline = time.monotonic() + 120
    while not tuners_of(step) or not all(tuner.findings.is_settled for tuner in tuners_of(step)):
        call(step, 0)
        assert time.monotonic() < deadline
    return tuners_of(step)


def test_calls_do_not_wait_for_the_compiler(make, timed, monkeypatch):
    may_compile, init = threading.Event(), GeneratedKernels.are_ready
    monkeypatch.setattr(
        GeneratedKernels, "are_ready", lambda s, x, waits: not waits and may_compile.is_set() and init(s, x, waits)
    )
    body, call, _ = make(simple)()
    step = graphcap.captured(body)
    for number in range(30):
        call(step, number)
    assert "being compiled or timed" in str(graphcap.explain(step))
    may_compile.set()
    assert until_settled(step, call)[0].findings.times


@pytest.mark.parametrize("winner", [0, 1])
def test_a_fused_form_is_kept_only_if_it_wins(make, timed, monkeypatch, winner):
    monkeypatch.setattr("graphcap._lower.race.winner", lambda laps: winner)
    body, call, _ = make(simple)()
    (tuner,) = until_settled(step := graphcap.captured(body), call)
    assert bool(tuner.form.fused_ops) == bool(winner)
    assert f"us {'fused' if winner else 'unfused'} as one chain (chosen)" in str(graphcap.explain(step))


def test_a_stage_in_debt_promotes_nothing(make, monkeypatch):
    monkeypatch.setattr("graphcap._ir.ledger.Ledger.affords_tuning", lambda *_: False)
    step = twins(make(simple), 30, last=10)
    assert has_graphs(step) and not tuners_of(step)


def test_a_fused_graph_dies_with_its_stage_and_leaves_no_cycle(make):
    step = twins(make(simple), 30, last=10)
    tuner = weakref.ref(tuners_of(step)[0])
    gc.collect()
    gc.disable()
    try:
        for segment in segments_of(step):
            segment.drop_graphs()
        assert tuner() is None
    finally:
        gc.enable()


_OUT_OF_RANGE = """
import sys, torch, graphcap
from graphcap._torch import promotion
promotion.HOT = 1
if not torch.cuda.is_available():
    sys.path.insert(0, {tests!r})
    import stand_in_capturer
    stand_in_capturer.register(); stand_in_capturer.StandInCapturer.has_tier_2 = True
table, index = torch.rand(5, 3, device="{device}"), torch.tensor([0, 4, -5], device="{device}")
step = graphcap.captured(lambda: (table[index][0] * 2 + 1).abs() * 3 - 1)
for _ in range(20):
    step()
assert "Fused: 6 ops" in str(graphcap.explain(step))
index[2] = {bad}
try:
    step().cpu()
except RuntimeError as error:
    assert "device-side assert" in str(error)
else:
    sys.exit("no error")
"""


@pytest.mark.parametrize("bad", [5, -6])
def test_an_index_out_of_range_fails_although_its_row_is_not_used(torch, device, tmp_path, bad):
    if device.is_cpu and wp.is_cuda_available():
        pytest.skip("the program would use the GPU")
    run_python(tmp_path, _OUT_OF_RANGE.format(device=device, bad=bad, tests=str(Path(__file__).parents[1])))
