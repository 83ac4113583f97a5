"""Holds a step with a loop over minibatches against its undecorated twin, and tells whether the loop has folded."""

import contextlib

from support import paths_of
from training_support import Learner, assert_in_graphs, records_of, steps

import graphcap

PASSES = 12


def learn(learner, batch):
    learner.optimiser.zero_grad()
    loss = learner.net(batch).square().mean()
    loss.backward()
    learner.optimiser.step()
    return loss


def run(body, device, kept=lambda: None, check=None, is_quiet_until=0, verifies_from=None, calls=18, last=5, **options):
    """``learner.kept`` begins as ``kept()``. It is compared after each call, and so is ``check(learner)``.

    The calls before ``is_quiet_until`` get small numbers, so that a branch on large ones is first taken late.
    """

    class Keeper(Learner):
        def __init__(self):
            super().__init__(device, "SGD", lr=0.01)
            self.kept, self.epochs = kept(), 0

        def batch(self, number):
            return super().batch(number) * (1.0 if number >= is_quiet_until else 0.5)

        def call(self, step, number):
            verifies = verifies_from is not None and number >= verifies_from
            with graphcap.verify() if verifies else contextlib.nullcontext():
                return super().call(step, number)

        def tolist(self):
            return super().tolist(), self.kept, check and check(self)

    return steps(body, calls, Keeper, last=last, **options)


def backward_passes_in(stage):
    return sum(path.statements[at].name == "backward" for path in paths_of(stage) for at in path.span)


def is_folded(stage):
    return any(way.moves is not None for path in paths_of(stage) for ways in path.ways.values() for way in ways)


def assert_folded(stage, most=4):
    """The plan has at most so many copies of the loop's body, and one graph serves many passes of a call."""
    assert is_folded(stage), graphcap.stats(stage)
    assert backward_passes_in(stage) <= most
    assert max(record.launches for record in records_of(assert_in_graphs(stage))) > 4 * graphcap.stats(stage).replays
    return stage


def folded(body, device, most=4, **options):
    return assert_folded(run(body, device, **options), most)
