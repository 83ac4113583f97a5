"""What graphcap costs the host: on each replay, at the first capture, and where it cannot help."""

import statistics
import timeit

from harness import Row, entries_of, hand_capture, mode_of, reason_of
from real_steps import pendulum, quiet_humanoid
from small_steps import Chains, FewArrays, NeverTheSame

import graphcap

ABOUT_THE_SAME = 1.15
ABOUT_TEN_TIMES = 15


def start_up(bench, sim, schedule):
    """Seconds for a new stage's warm-up and capture, and how its next calls are served."""
    stage = graphcap.captured(sim.step, schedule=schedule)
    seconds = bench.seconds(stage, 2)
    bench.seconds(stage, 3)
    return seconds, mode_of(stage)


def in_eager_steps(bench, label, sim):
    sim.step()
    eager = statistics.median(bench.seconds(sim.step) for _ in range(bench.size(9, 3)))
    (first, mode), (second, _) = (start_up(bench, sim, "serial") for _ in range(2))
    times = {"eager step": eager * 1e6, "first stage": first * 1e6, "a second stage": second * 1e6}
    return Row(f"Warm-up and capture, {label}", first / eager, "steps", ("<=", 20), mode, times)


def first_capture(bench):
    """Kernels are analysed once in a process, so only the first scheduled capture shows the whole cost."""
    sim = quiet_humanoid()
    yield (serial := in_eager_steps(bench, "humanoid", sim))
    seconds, mode = start_up(bench, sim, "auto")
    times = {"serial": serial.times["a second stage"], "auto": seconds * 1e6}
    added = (times["auto"] - times["serial"]) / 1e6
    yield Row("Scheduling adds, humanoid", added, "s", bench.on_gpu("<=", 0.3), mode, times)
    yield in_eager_steps(bench, "Newton XPBD", pendulum("xpbd", 4))
    yield in_eager_steps(bench, "chain of 10", Chains(1, 10))


def scheduling_growth(bench):
    added = []
    start_up(bench, Chains(2, 2), "auto")
    for ops, repeats in bench.size(((1_000, 3), (10_000, 1)), ((20, 1), (200, 1))):
        sim, times = Chains(10, ops // 10), {}
        for schedule in ("serial", "auto"):
            seconds, mode = min(start_up(bench, sim, schedule) for _ in range(repeats))
            times[schedule] = seconds * 1e6
        added.append((times["auto"] - times["serial"]) / 1e6)
        yield Row(f"Scheduling adds, {ops:,} ops", added[-1], "s", None, mode, times)
    yield Row("Scheduling, ten times the ops", added[1] / abs(added[0]), "x", bench.on_gpu("<=", ABOUT_TEN_TIMES))


def guard_microseconds(stage, sim):
    names = {"check": entries_of(stage)[-1].check, "step": sim.step}
    if type(names["check"](sim.step, (), {})) is not list:
        raise RuntimeError("the guard does not hold, so its time would be that of a miss")
    return min(timeit.repeat("check(step, (), {})", globals=names, number=200, repeat=25)) / 200 * 1e6


def added_per_replay(bench, label, sim, burst, limit):
    sim.step()
    stages = {
        "serial": graphcap.captured(sim.step, schedule="serial"),
        "frozen": graphcap.captured(sim.step, schedule="serial", frozen=True),
        "auto": graphcap.captured(sim.step),
    }
    times = bench.host_times({"hand": hand_capture(sim.step), **stages}, burst)
    # A graph with branches costs the driver more to launch, which buys device time. So like is held against like.
    for name, suffix, most in (("serial", "", limit), ("frozen", ", frozen", 2.5)):
        added, shown = times[name] - times["hand"], times if name == "serial" else {}
        mode = mode_of(stages[name])
        yield Row(f"Host time added, {label}{suffix}", added, "µs", bench.on_gpu("<=", most), mode, shown)
    yield Row(f"The guard alone, {label}", guard_microseconds(stages["serial"], sim), "µs", ("<=", limit))


def few_arrays(bench):
    yield from added_per_replay(bench, "a few arrays", FewArrays(), 32, 4)


def humanoid(bench):
    yield from added_per_replay(bench, "humanoid", quiet_humanoid(), 2, 25)


def unread_state(bench):
    stages = {f"{count} unread arrays": graphcap.captured(FewArrays(count).step) for count in (100, 1000)}
    times = bench.host_times(stages, 32)
    small, large = times.values()
    mode = mode_of(stages["1000 unread arrays"])
    yield Row("Replay with ten times the unread state", large / small, "x", ("<=", ABOUT_THE_SAME), mode, times)


def ends_up_eager(bench):
    stage = graphcap.captured(NeverTheSame().step)
    times = bench.compare({"plain": NeverTheSame().step, "graphcap": stage}, 32, rounds=101)
    ratio = times["graphcap"] / times["plain"]
    yield Row("A stage that ends up eager / plain", ratio, "x", ("<=", 1.05), mode_of(stage), times, reason_of(stage))


BENCHMARKS = (first_capture, few_arrays, humanoid, unread_state, ends_up_eager, scheduling_growth)
