"""Call a stage a million times among disturbances, beside an undecorated twin, and watch memory.

    python benchmarks/soak.py [--calls N] [--device D] [--seed S]

The exit status is 1 if the twins ever differ, if memory grows, or if fewer than half of the calls run on graphs.
"""

import argparse
import collections
import gc
import random
import sys
import time
import warnings

import warp as wp
from harness import FLAT_MIB, MIB, hardware, memory_in_use, share_on_graphs, silence_warp

import graphcap

SIZE = 32
CHECKPOINTS = 10
MEAN_CALLS_BETWEEN_EVENTS = 500


@wp.kernel(enable_backward=False)
def mix(current: wp.array(dtype=wp.uint32), gain: wp.array(dtype=wp.uint32), salt: int, out: wp.array(dtype=wp.uint32)):
    # No value is ever forgotten, so one dropped, doubled or stale launch shows in every later result.
    i = wp.tid()
    out[i] = current[i] * wp.uint32(1664525) + gain[i] + wp.uint32(salt)


class Planned(Exception):
    pass


class Plain:
    def __init__(self):
        self.current, self.next, self.gain = (wp.ones(SIZE, dtype=wp.uint32) for _ in range(3))
        self.salt, self.drift, self.fails = 1, 0, False

    def step(self):
        wp.launch(mix, dim=SIZE, inputs=[self.current, self.gain, self.salt], outputs=[self.next])
        self.current, self.next = self.next, self.current
        if self.drift:
            self.salt, self.drift = self.salt + 1, self.drift - 1
        if self.fails:
            self.fails = False
            raise Planned

    def state(self):
        return self.current.numpy().tolist(), self.next.numpy().tolist(), self.salt, self.drift, self.fails


class Captured(Plain):
    step = graphcap.captured(Plain.step, stage="soak")


def renewed(sim):
    fresh = type(sim)()
    vars(fresh).update(vars(sim))
    return fresh


def disturb(event, sim, number):
    """Returns the simulation to go on with."""
    if event == "rebind an input":
        sim.gain = wp.full(SIZE, number, dtype=wp.uint32)
    elif event == "rebind the state":
        sim.current = wp.clone(sim.current)
    elif event == "edit in place":
        sim.gain.fill_(number)
    elif event == "change a scalar":
        sim.salt = number
    elif event == "run a clock":
        sim.drift = 1 + number % 40
    elif event == "raise":
        sim.fails = True
    elif event == "invalidate" and isinstance(sim, Captured):
        graphcap.invalidate("soak")
    elif event == "collect garbage" and isinstance(sim, Captured):
        gc.collect()
    elif event == "drop the instance":
        sim.cycle = sim  # so that it dies whenever the collector next runs
        sim = renewed(sim)
        del sim.cycle
    return sim


EVENTS = (
    *("rebind an input", "rebind the state", "edit in place", "change a scalar", "run a clock"),
    *("raise", "invalidate", "collect garbage", "drop the instance"),
)


def advance(sim, calls):
    """Returns which calls raised."""
    raised = []
    for call in range(calls):
        try:
            sim.step()
        except Planned:
            raised.append(call)
    return raised


def soak(calls, device, rng):
    """Returns what went wrong."""
    plain, ours = Plain(), Captured()
    advance(plain, 1), advance(ours, 1)
    gc.freeze()  # or each collection would walk all of Warp
    done, events, samples, began = 1, collections.Counter(), [], time.perf_counter()
    for checkpoint in range(1, CHECKPOINTS + 1):
        while (left := calls * checkpoint // CHECKPOINTS - done) > 0:
            event, number = rng.choice(EVENTS), rng.randrange(1 << 20)
            # Half of the events come in quick succession, to land in warm-up and capture too.
            batch = min(left, rng.randint(1, rng.choice((4, 4 * MEAN_CALLS_BETWEEN_EVENTS))))
            plain, ours = disturb(event, plain, number), disturb(event, ours, number)
            events[event] += 1
            if (advance(plain, batch), plain.state()) != (advance(ours, batch), ours.state()):
                return [f"the twins differ within {batch} calls of call {done:,}, after '{event}'"]
            done += batch
        graphcap.invalidate("soak")  # so that every sample is taken with the same number of graphs
        samples.append(memory_in_use(device))
        memory = ", ".join(f"{kind} {used / MIB:,.2f} MiB" for kind, used in samples[-1].items())
        print(f"{done:>9,} calls, {time.perf_counter() - began:3.0f} s, equal; {memory}", flush=True)
    stats = graphcap.stats("soak")
    print(", ".join(f"{event}: {count}" for event, count in sorted(events.items())))
    print(f"{stats.replays:,} replays, {stats.follows:,} follows, {stats.captures:,} captures, {stats.eager:,} eager")
    settled = samples[1]  # until then the allocators' own caches are still filling
    grown = {kind: (used - settled[kind]) / MIB for kind, used in samples[-1].items()}
    problems = [f"{kind} memory grew by {amount:.1f} MiB" for kind, amount in grown.items() if amount > FLAT_MIB]
    if (share := share_on_graphs("soak")) < 0.5:
        problems.append(f"only {share:.0%} of calls ran on graphs: {stats.reason}")
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--device", help="default: Warp's default device")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    silence_warp()
    warnings.simplefilter("ignore", graphcap.GraphcapWarning)
    wp.set_device(wp.get_device(args.device))
    print(hardware(wp.get_device()))
    problems = soak(args.calls, wp.get_device(), random.Random(args.seed))
    print("FAILED: " + "; ".join(problems) if problems else "passed: equal to the twin, with flat memory")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
