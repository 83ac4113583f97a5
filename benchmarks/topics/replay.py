"""Time per step of a replayed stage, guards included, beside eager and a hand-written graph."""

from harness import Row, State, hand_capture, joined, mode_of, reason_of
from real_steps import Humanoid, pendulum
from small_steps import Chains

import graphcap

NEVER_SLOWER = 1 / 1.03


def quiet_humanoid(nworld=1):
    sim = Humanoid(nworld)
    sim.m.opt.warn_overflow = 0
    return sim


def against_hand(bench, label, sim, calls, speed_up, also_reset=(), cpu_target=None):
    sim.step()
    state = State([*sim.arrays().values(), *also_reset])
    auto, serial = graphcap.captured(sim.step), graphcap.captured(sim.step, schedule="serial")
    steps = {"eager": sim.step, "hand": hand_capture(sim.step), "serial": serial, "graphcap": auto}
    times = bench.compare(steps, calls, state)
    yield Row(
        f"{label}: faster than hand",
        times["hand"] / times["graphcap"],
        "x",
        bench.on_gpu(">=", speed_up),
        mode_of(auto),
        times,
        joined(state.agreement("hand", "graphcap"), reason_of(auto)),
    )
    target = bench.on_gpu("<=", 1.05) or cpu_target
    yield Row(f"{label}: serial / hand", times["serial"] / times["hand"], "x", target, mode_of(serial))


def chain(bench):
    yield from against_hand(bench, "Chain of 10 kernels", Chains(1, 10), 400, NEVER_SLOWER)


def independent_chains(bench):
    yield from against_hand(bench, "16 chains of 4 kernels", Chains(16, 4), 100, 2.5)


def humanoid(bench):
    sim = quiet_humanoid()
    yield from against_hand(bench, "Humanoid, 1 world", sim, 40, 1.5, [sim.d.qacc_warmstart], ("<=", 1.6))


def humanoids(bench):
    nworld = bench.size(4096, 4) if bench.device.is_cuda else 4
    sim = quiet_humanoid(nworld)
    yield from against_hand(bench, f"Humanoid, {nworld} worlds", sim, 40, 1.15, [sim.d.qacc_warmstart])


def xpbd(bench):
    yield from against_hand(bench, "Newton XPBD", pendulum("xpbd", 4), 40, NEVER_SLOWER, cpu_target=("<=", 1.6))


BENCHMARKS = (chain, independent_chains, humanoid, humanoids, xpbd)
