"""Time per step of small replayed stages, guards included, beside eager and a hand-written graph."""

from harness import Row, TwinStates, hand_capture, joined, mode_of, reason_of
from small_steps import Chains

import graphcap

NEVER_SLOWER = 1 / 1.03


def against_hand(bench, label, make, calls, speed_up, also_reset=lambda sim: (), cpu_target=None):
    """Each variant has a simulation of its own, as a plain call may change counters that a stage guards."""
    sims = {name: make() for name in ("eager", "hand", "graphcap", "serial")}
    for sim in sims.values():
        sim.step()
    state = TwinStates({name: [*sim.arrays().values(), *also_reset(sim)] for name, sim in sims.items()})
    auto, serial = graphcap.captured(sims["graphcap"].step), graphcap.captured(sims["serial"].step, schedule="serial")
    steps = {"eager": sims["eager"].step, "hand": hand_capture(sims["hand"].step), "graphcap": auto, "serial": serial}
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
    yield from against_hand(bench, "Chain of 10 kernels", lambda: Chains(1, 10), 400, NEVER_SLOWER)


def independent_chains(bench):
    yield from against_hand(bench, "16 chains of 4 kernels", lambda: Chains(16, 4), 100, 2.5)


BENCHMARKS = (chain, independent_chains)
