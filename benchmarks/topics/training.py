"""Whole training updates, beside plain calls, a hand graph and ``torch.compile``."""

import statistics

import frameworks
import learners
import torch
import updates
import warp as wp
from harness import MIB, Row, Start, Times, joined, mode_of, most_lost
from settling import Course
from torch_trial import Trial, benchmarks_of, note_on, plainly

import graphcap


def lightning_step(bench):
    """The trainer owns the loop, so this times its batches: the step, the backward pass and the optimiser."""

    def fit(wrap, batches):
        torch.manual_seed(0)
        setup, course = updates.Setup(wp.device_to_torch(bench.device), wrap, bench.quick), Course()
        return *frameworks.lightning_fit(setup, bench.size(batches, 12), after_batch=course.note), course

    fit(plainly, 2)  # which loads the kernels
    bench.take_turn()
    (expected, plain_seconds, *_), (found, seconds, model, course) = fit(plainly, 250), fit(graphcap.captured, 250)
    stage, calls = model.training_step, course.calls_to_settle
    start = Start(course.elapsed[calls], calls, model.counts.bytes_held / MIB, course.is_quiet)
    both = {"eager": plain_seconds, "graphcap": seconds}
    times = Times({name: 1e6 * statistics.median(each[-50:]) for name, each in both.items()}, {"graphcap": start})
    agreement = "equals" if all(map(torch.equal, expected, found)) else "differs from"
    note = joined(f"graphcap {agreement} eager", note_on(stage, model.counts))
    ratio = times["eager"] / times["graphcap"]
    yield Row("Lightning step: faster than eager", ratio, "x", bench.on_gpu(">=", 1), mode_of(stage), times, note)
    yield Row("  Time lost on the way", most_lost(seconds, plain_seconds), "s", ("<=", 5))


_WITHOUT_HAND = updates.AGAINST_PLAIN | frameworks.AGAINST_PLAIN
BENCHMARKS = (
    *benchmarks_of(
        Trial(learners.ppo_update, 1.4, has_hand=True, has_compile=True),
        Trial(learners.large_ppo_update, 1, has_hand=True, has_compile=True),
        Trial(updates.soft_actor_critic, 1.5, has_hand=True, has_compile=True),
        Trial(updates.physics_informed, 1.5, has_hand=True, has_compile=True),
        Trial(updates.residual_network, 0.95, has_hand=True),
        Trial(learners.through_a_simulation, 1 / 1.1, has_hand=True),
        *(Trial(workload, least, calls=60) for workload, least in _WITHOUT_HAND.items()),
    ),
    lightning_step,
)
