"""How many traces it takes to find each kind of changing number."""

import random

import pytest
from support import bump, twins, zeros

from graphcap import stats


class Sim:
    def __init__(self):
        self.x, self.ring = zeros(), [zeros(), zeros()]
        self.t, self.gain, self.rate, self.hour, self.side = 0.0, 1.0, 1.0, 0, 0

    def tick(self):
        self.t += 0.5

    def added_to_in_another_method(self, number):
        bump(self.x, self.t)
        self.tick()

    def two_are_overwritten(self, number):
        bump(self.x, self.gain * self.rate)
        self.gain, self.rate = 0.5 * self.gain, 0.75 * self.rate

    def overwritten_with_a_draw(self, number):
        bump(self.x, self.gain)
        self.gain = random.random()

    def wraps_around(self, number):
        bump(self.x, self.hour)
        self.hour = (self.hour + 1) % 24

    def turns_a_flag(self, number):
        self.ring[self.side].fill_(self.side)
        self.side = 1 - self.side

    def is_given(self, number):
        bump(self.x, number)


@pytest.mark.parametrize(
    ("name", "values", "traces", "graphs"),
    [
        ("added_to_in_another_method", 1, 1, 1),
        ("two_are_overwritten", 1, 2, 1),
        ("overwritten_with_a_draw", 1, 2, 1),
        ("wraps_around", 1, 3, 1),
        ("turns_a_flag", 1, 2, 2),
        ("is_given", 3, 3, 3),
        ("is_given", 100, 4, 1),
    ],
)
def test_a_step_settles(device, name, values, traces, graphs):
    def make():
        sim = Sim()
        return getattr(sim, name), lambda step, number: step(number % values), vars(sim)

    found = stats(twins(make, 30, last=29 - traces))
    assert (found.captures, found.graphs) == (traces, graphs)
