"""A replay's log leaves the passes of a loop out, and a side exit in a late pass still finds the right values."""

import types

import numpy as np
import pytest
from support import bump, twins, value, zeros

from graphcap._plan.logbook import Logbook


def summing(s):
    total, count = 0.0, 0
    while count < s.passes[0]:
        bump(s.x)
        total += value(s.x)
        count += 1
        if count == s.odd[0]:
            return total, count
    return total


def swapping(s):
    first, second = value(s.x), value(s.x) + 1
    for index in range(int(s.passes[0])):
        first, second = second, first + second * 0.5
        if index == s.odd[0]:
            bump(s.x, first - second)
    return first, second


def by_truth(s):
    left, seen = int(s.passes[0]), 0.0
    while True:
        left -= 1
        seen += (left or 0.25) + (left and 1.5)
        if not s.passes[0] > 0 or left == 0:
            return (left, seen) if s.odd[0] > 0 else seen


def nesting(s):
    total = 0.0
    for outer in range(int(s.passes[0]) // 2):
        for inner in range(int(s.passes[0])):
            total += outer * 0.5 + inner
            if total > s.odd[0] > 0:
                return f"{outer} {inner} {total}"
        bump(s.x, total)
    return total


def writing(s):
    for _ in range(int(s.passes[0])):
        s.last = value(s.x)
        bump(s.x, 1.0)
        if s.last % 64 == s.odd[0]:
            s.found = s.last
    return s.found


@pytest.mark.parametrize("body", [summing, swapping, by_truth, nesting, writing])
def test_a_side_exit_in_a_late_pass(device, monkeypatch, body):
    lengths, entries = [], Logbook.for_a_rerun

    def noted(log):
        lengths.append(sum(len(entry.span) for entry in entries(log)))
        return entries(log)

    def make():
        s = types.SimpleNamespace(x=zeros(), passes=np.zeros(1, int), odd=np.zeros(1, int), last=0.5, found=0.5)

        def call(step, number):
            s.passes[0], s.odd[0] = (4 + number % 5, -1) if number < 40 else (60, 50)
            lengths.clear() if number == 40 else None
            return step(s), s.last, s.found

        return body, call, (s.x,)

    monkeypatch.setattr(Logbook, "for_a_rerun", noted)
    twins(make, 60, last=10, bodies=1)
    assert 0 < max(lengths) < 300  # sixty passes make over twice as many statements
