"""Generated steps with host work, with a side exit forced at each of their lines once their graphs are built."""

import collections
import contextlib
import io
import itertools
import os
import random
import threading
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import support
import warp as wp
from host_programs import HELPERS, program

import graphcap
from graphcap._plan import plan
from graphcap._report.stats import select
from graphcap._warp import blocks

UNCOMPARED = ("noise", "junk")


@wp.kernel
def store(x: wp.array(dtype=int), seed: int):
    x[0] = seed


class Poison:
    """Fills the arena's blocks with NaNs while no call may count on them, and keeps those that it frees, to look at."""

    def __init__(self, monkeypatch, device):
        self._device, self._sizes, self._freed = device, {}, []
        allocate, self._free = blocks.allocate, blocks.free

        def allocate_poisoned(space, size, stream=None):
            address = allocate(space, size, stream)
            self._sizes[address] = size
            return address

        monkeypatch.setattr(blocks, "allocate", allocate_poisoned)
        monkeypatch.setattr(blocks, "free", lambda *block: self._freed.append([*block, False]))

    def _bytes(self, space, address):
        device = self._device if space[1] else wp.get_device("cpu")
        return blocks.bytes_over(device, (address, address + self._sizes.get(address, 0)))

    def spread(self, stage):
        states = (state for cache in select(stage)[0].caches for state in cache.states.all() if state.plan)
        for path in (path for state in states for path in state.plan.paths):
            for address, (space, _) in path.memory.arena._blocks.items():
                self._bytes(space, address).fill_(255)
        for block in self._freed:
            if not block[2]:
                self._bytes(*block[:2]).fill_(255)
                block[2] = True

    def assert_untouched(self):
        while self._freed:
            space, address, is_poisoned = self._freed.pop()
            assert not is_poisoned or (self._bytes(space, address).numpy() == 255).all(), "a freed block was written"
            self._free(space, address)


@contextlib.contextmanager
def company(s):
    """A thread with work of its own, which also flips a flag that the step reads. No result depends on that."""
    done, own = threading.Event(), support.zeros(2)

    def work():
        for turn in itertools.takewhile(lambda _: not done.wait(0.002), itertools.count()):
            support.bump(own)
            s.noise = turn // 15 % 2 == 1

    (thread := threading.Thread(target=work)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def state_and_scope(torch):
    s = SimpleNamespace(x=support.zeros(2), y=support.zeros(2), switch=support.zeros(), t=0.0, n=0, log={}, seen=[])
    s.sums, s.big, s.bits, s.junk, s.noise = support.zeros(2), support.zeros(), support.flag(), support.zeros(), False
    s.start, s.rows_of_v, where = np.ones(2, np.float32), [*np.ones((3, 2), np.float32)], str(s.x.device)
    scope = {**vars(support), "rng": random.Random(0), "gen": np.random.default_rng(0), "ticks": itertools.count()}
    scope |= {"torch": torch, "time": time, "store": store, "rows": itertools.cycle(tuple(s.rows_of_v))}
    if torch:
        torch.manual_seed(0)
        s.view, s.u, s.rows = wp.to_torch(s.x), torch.zeros(8, device=where), torch.zeros(3, 8, device=where)
        s.ring = [torch.rand(8, device=where) for _ in range(3)]
        scope["tensors"] = itertools.cycle(tuple(s.ring))
    return s, scope


def history(made, decorate, torch, poison=None):
    s, scope = state_and_scope(torch)
    exec(HELPERS + made.source, scope)
    step, results, states, canaries = decorate(scope["step"]), [], [], collections.deque(maxlen=6)
    switches = [*[0] * 14, *(at for at in range(1, made.exits + 1) for at in (at, 0, at)), *[0] * 10]
    beside = company(s) if made.has_company and poison else contextlib.nullcontext()
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(action="ignore"), beside:
        for number, switch in enumerate(switches):
            s.switch.fill_(switch)
            if poison:
                poison.spread(step)
                canaries.append(support.full(7, (2, 100_000, 300_000)[number % 3]))
            verifies = made.verifies and not made.has_company and number % 11 == 10
            try:
                with graphcap.verify() if verifies else contextlib.nullcontext():
                    results.append(step(s, torch and torch.rand(8, device=str(s.x.device))))
            except (ArithmeticError, KeyError, ValueError) as error:
                results.append(repr(error))
            states.append(support.plain({name: item for name, item in vars(s).items() if name not in UNCOMPARED}))
            assert all((canary.numpy() == 7).all() for canary in canaries), "an array of the caller's was written"
    return (states, support.plain(results), printed.getvalue(), scope["rng"].random()), step


def check_programs(monkeypatch, device, torch, examples):
    monkeypatch.setattr(plan, "_UNPROVEN_PATHS", 64)
    monkeypatch.setattr(plan, "_LOST_EXITS", 1000)
    served, poison, first = collections.Counter(), Poison(monkeypatch, device), int(os.environ.get("GRAPHCAP_SEED", 0))
    for seed in range(first, first + int(os.environ.get("GRAPHCAP_EXAMPLES", examples))):
        made = program(seed, torch is not None)
        expected, _ = history(made, lambda step: step, torch)
        try:
            seen, step = history(made, graphcap.captured, torch, poison)
            poison.assert_untouched()
        except Exception as error:
            error.add_note(f"GRAPHCAP_SEED={seed}\n{made.source}")
            raise
        if seen != expected:
            pytest.fail(f"GRAPHCAP_SEED={seed}: {support.first_difference(seen, expected)}\n{made.source}")
        served.update(calls=graphcap.stats(step).calls, replays=graphcap.stats(step).replays)
    assert served["replays"] > 0.4 * served["calls"], served


def test_host_work_equals_eager(device, monkeypatch):
    check_programs(monkeypatch, device, None, 30)


def test_host_work_with_torch_equals_eager(device, torch, monkeypatch):
    check_programs(monkeypatch, device, torch, 20)
