"""What all benchmarks share: rows, fair timing, and the hand-written capture that they are held against."""

import dataclasses
import gc
import itertools
import operator
import os
import platform
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import warp as wp
from settling import WARM_CALLS, Course

import graphcap
from graphcap._cuda.driver import call, cuda
from graphcap._report.stats import select

MIB = 2**20
FLAT_MIB = 4
"""Allocators take memory from the system in pieces of up to 2 MiB, so growth within two of them is no trend."""
SECONDS_TO_SETTLE = 30

_RELATIONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


class Start(NamedTuple):
    """What a step has cost on its way to a steady state."""

    seconds: float
    """So long have the calls taken until it has settled, as ``settling.py`` defines that."""
    calls: int
    mebibytes: float
    """The process has come to hold so much more device memory between calls."""
    is_settled: bool = True


class Times(dict):
    """Microseconds per call by variant, with the ``Start`` of each."""

    def __init__(self, times, starts):
        super().__init__(times)
        self.starts = starts


@dataclasses.dataclass
class Row:
    """One measured figure. ``target`` is a relation and a number, such as ``("<=", 1.05)``."""

    name: str
    value: float
    unit: str
    target: tuple[str, float] | None = None
    mode: str = ""
    times: dict[str, float] = dataclasses.field(default_factory=dict)
    """The microseconds that the figure comes from."""
    note: str = ""
    starts: dict[str, Start] = dataclasses.field(init=False)

    def __post_init__(self):
        self.starts, self.times = getattr(self.times, "starts", {}), dict(self.times)

    @property
    def met(self):
        return None if self.target is None else bool(_RELATIONS[self.target[0]](self.value, self.target[1]))


@dataclasses.dataclass(frozen=True)
class Bench:
    """The settings of one run."""

    device: wp.Device
    quick: bool
    take_turn: Callable[[], None] = lambda: None
    """Waits until other benchmarks are idle, which they then stay. Each method that measures calls it."""

    def size(self, full, quick):
        return quick if self.quick else full

    def on_gpu(self, relation, number):
        """A target that is set for a GPU only."""
        return (relation, number) if self.device.is_cuda else None

    def sync(self):
        wp.synchronize_device(self.device)

    def seconds(self, step, calls=1, wait=True):
        """Wall time of a batch that starts on an idle device. Without ``wait``, the host's share of it."""
        self.take_turn()
        self.sync()
        began = time.perf_counter()
        for _ in range(calls):
            step()
        if wait:
            self.sync()
        return time.perf_counter() - began

    def memory(self):
        """The mebibytes of device memory in live arrays and tensors, and in the pools of graphs."""
        if self.device.is_cpu:
            return 0
        held = own_device_memory(self.device)
        if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            for segment in torch.cuda.memory_snapshot():
                held += segment["total_size" if any(segment["segment_pool_id"]) else "allocated_size"]
        return held / MIB

    def settle(self, step, least, memory_before, patience=SECONDS_TO_SETTLE):
        """Call a step until its stages have settled, and return its ``Start`` and the seconds of each call.

        It must then be called ``WARM_CALLS`` times more to show that. With no ``patience``, it is called just ``least``
        times.
        """
        course = Course()
        while len(course.seconds) < least or not (course.is_quiet or self.quick or course.elapsed[-1] >= patience):
            course.note(self.seconds(step), wait_for_the_compiler())
        calls = course.calls_to_settle
        is_settled = course.is_quiet or (not patience and calls < least)
        return Start(course.elapsed[calls], calls, self.memory() - memory_before, is_settled), course.seconds

    def warm(self, steps):
        """Give each step the same number of calls, so that twins stay level, and return the ``Start`` of each."""
        calls = WARM_CALLS if self.device.is_cuda else self.size(WARM_CALLS, 12)
        return {name: self.settle(step, calls, self.memory(), patience=0)[0] for name, step in steps.items()}

    def race(self, steps, rounds=5, seconds=0.05):
        """Microseconds per call of steps that are warm: the median of rounds in which they take turns."""
        once = {name: self.seconds(step, 2) / 2 for name, step in steps.items()}
        batches = {name: self.size(max(round(seconds / each), 2), 1) for name, each in once.items()}
        samples = {name: [] for name in steps}
        for turn in range(self.size(rounds, 1)):
            for name in _rotated(list(steps), turn):
                samples[name].append(self.seconds(steps[name], batches[name]) / batches[name] * 1e6)
        return {name: statistics.median(times) for name, times in samples.items()}

    def compare(self, steps, calls, state=None, rounds=7):
        """Microseconds per call of each step: the median of rounds in which they take turns.

        All batches have the same length, so twins stay level. Steps that share a simulation pass its ``State``.
        """
        calls, rounds = self.size(calls, min(calls, 3)), self.size(rounds, 2)
        samples, starts = {name: [] for name in steps}, {}
        for name, step in steps.items():
            if state is not None:
                state.restore()
            starts |= self.warm({name: step})
        gc.collect()
        for turn in range(rounds):
            for name in _rotated(list(steps), turn):
                if state is not None:
                    state.restore()
                samples[name].append(self.seconds(steps[name], calls) / calls * 1e6)
                if state is not None and turn == rounds - 1:
                    state.note_end(name)
        return Times({name: statistics.median(times) for name, times in samples.items()}, starts)

    def host_times(self, steps, burst, rounds=200):
        """Host microseconds per call, in bursts so short that no call waits for room in the launch queue."""
        samples = {name: [] for name in steps}
        self.warm(steps)
        for turn in range(self.size(rounds, 5)):
            for name in _rotated(list(steps), turn):
                samples[name].append(self.seconds(steps[name], burst, wait=False) / burst * 1e6)
        self.sync()
        return {name: statistics.median(times) for name, times in samples.items()}


def wait_for_the_compiler():
    """Return how long that took. Calls do not wait for it, but further ones would put a step ahead of its twins."""
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("graphcap-compiler")]
    began = time.perf_counter()
    for thread in threads:
        thread.join()
    return time.perf_counter() - began if threads else 0.0


def _rotated(names, turn):
    return names[turn % len(names) :] + names[: turn % len(names)]


class State:
    """Arrays that are put back in place before each batch, as a solver's cost depends on their values."""

    def __init__(self, arrays):
        self._arrays = [array for array in arrays if array.size]
        self._saved = [wp.clone(array) for array in self._arrays]
        self._ends = {}

    def restore(self):
        for array, saved in zip(self._arrays, self._saved, strict=True):
            wp.copy(array, saved)

    def note_end(self, name):
        self._ends[name] = [array.numpy().copy() for array in self._arrays]

    def agreement(self, *names):
        """How the named steps' last batches ended beside eager's, since a wrong result has no speed."""
        return ", ".join(f"{name} {agreement(self._ends[name], self._ends['eager'])}" for name in names)


class TwinStates(State):
    """The same for steps that each have a simulation of their own, whose arrays are given by the step's name."""

    def __init__(self, arrays):
        super().__init__(itertools.chain(*arrays.values()))
        self._own = arrays

    def note_end(self, name):
        self._ends[name] = [array.numpy().copy() for array in self._own[name]]


def agreement(ours, eager):
    gaps = [np.abs(a.astype(float) - b).max() for a, b in zip(ours, eager, strict=True) if a.tobytes() != b.tobytes()]
    return f"differs from eager by {np.max(gaps):.1e}" if gaps else "equals eager"


def hand_capture(step):
    """The graph that a user would write. The step's kernels must have run once."""
    with wp.ScopedCapture(force_module_load=False) as capture:
        step()
    graph = capture.graph
    return lambda: wp.capture_launch(graph)


def mode_of(stage):
    """How most calls were served, and their share."""
    stats = graphcap.stats(stage)
    counts = {"replay": stats.replays, "follow": stats.follows, "eager": stats.eager, "capture": stats.captures}
    mode = max(counts, key=counts.get)
    return f"{mode} {counts[mode] / stats.calls:.0%}"


def reason_of(stage):
    return graphcap.stats(stage).reason or ""


def share_on_graphs(stage):
    stats = graphcap.stats(stage)
    return (stats.replays + stats.follows + stats.captures * bool(stats.graphs)) / stats.calls


def entries_of(stage):
    """The recorded states of a stage that can be replayed."""
    return [entry for cache in select(stage)[0].caches for entry in cache.states.all() if entry.plan is not None]


def most_lost(ours, plain, share=1.1):
    """The seconds by which a run has been furthest behind so many times the plain one."""
    return max(itertools.accumulate(a - share * b for a, b in zip(ours, plain, strict=True)))


def joined(*notes):
    return "; ".join(filter(None, notes))


def named(name, measure, *given):
    """Return a benchmark of this name, which calls ``measure(bench, *given)``."""

    def benchmark(bench):
        return measure(bench, *given)

    benchmark.__name__ = name
    return benchmark


def silence_warp():
    wp.config.log_level = wp.LOG_WARNING
    wp.ScopedTimer.enabled = False


def memory_in_use(device):
    """Bytes of resident host memory and of device memory, once all that is dead has been freed."""
    gc.collect()
    wp.synchronize_device(device)
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    if device.is_cpu:
        return {"host": host}
    # The driver's count covers graphs but is coarse. The pool's is exact.
    used = {"host": host, "device": device.total_memory - device.free_memory}
    return used | ({"pool": wp.get_mempool_used_mem_current(device)} if device.is_mempool_enabled else {})


def own_device_memory(device):
    """Bytes that Warp's pool and CUDA's graphs have handed to this process, whatever others do on the device."""
    if device.is_cpu:
        return 0
    gc.collect()
    wp.synchronize_device(device)
    in_graphs = cuda().CUgraphMem_attribute.CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT
    return wp.get_mempool_used_mem_current(device) + int(
        call("cuDeviceGetGraphMemAttribute", device.ordinal, in_graphs)
    )


def hardware(device):
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    parts = [f"{cpu} ({os.cpu_count()} cores)", f"Warp {wp.__version__}", f"Python {platform.python_version()}"]
    if device.is_cuda:
        parts.insert(0, "{}, CUDA driver {}.{}".format(device.name, *wp.get_cuda_driver_version()))
    return ", ".join(parts)
