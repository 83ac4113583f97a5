"""Warp's deterministic mode. It expands a launch only on CUDA, so the last tests make it do so on the CPU."""

import contextlib
import types

import numpy as np
import pytest
import warp as wp
from support import assert_modes, assert_same_arrays, flag, keep_python, repeat

from graphcap import bounded_loop, captured, explain, stats, verify
from graphcap._ir.ops import Body, Op
from graphcap._loops.splice import separate_recorder
from graphcap._lower.graph import Program
from graphcap._warp import expansion, internals
from graphcap._warp.hooks import library
from graphcap._warp.ops.basic import If, primitive_of
from graphcap._warp.ops.expanded import KernelPass, StatusCheck
from graphcap._warp.runtime import current_stream, handle_of, runtime

wp.set_module_options({"deterministic": wp.DeterministicMode.RUN_TO_RUN})

SIZE = 700


@wp.kernel
def gather(values: wp.array[float], scale: float, totals: wp.array[float]):
    i = wp.tid()
    wp.atomic_add(totals, i % 3, scale * values[i])


@wp.kernel
def gather_some_doubles(values: wp.array[float], totals: wp.array[wp.float64]):
    """Doubles are summed in a tree, so their rounding shows where the records stand."""
    i = wp.tid()
    if i % 7 != 0:
        wp.atomic_add(totals, i % 3, wp.float64(values[i]) / wp.float64(3.0))


@wp.kernel(enable_backward=False)
def compact(values: wp.array[float], count: wp.array[int], kept: wp.array[float]):
    i = wp.tid()
    if values[i] > 0.0:
        slot = wp.atomic_add(count, 0, 1)
        kept[slot] = values[i]


@wp.kernel(enable_backward=False)
def gather_often(times: wp.array[int], totals: wp.array[float]):
    for _ in range(times[0]):
        wp.atomic_add(totals, 0, 1.0)


@wp.kernel(enable_backward=False)
def count_down(left: wp.array[int]):
    left[0] = left[0] - 1


class Sums:
    def __init__(self):
        numbers = np.random.default_rng(0).normal(size=SIZE) * 10.0 ** (np.arange(SIZE) % 9)
        self.values = wp.array(numbers, dtype=float, requires_grad=True)
        self.totals, self.doubles = wp.zeros(3, dtype=float, requires_grad=True), wp.zeros(3, dtype=wp.float64)
        self.count, self.kept, self.left = flag(0), wp.zeros(SIZE, dtype=float), flag(0)
        self.command = wp.launch(gather, SIZE, [self.values, 0.3, self.totals], record_cmd=True)

    def arrays(self):
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, wp.array)}
        return arrays | {"gradient": self.values.grad}

    def floats(self):
        wp.launch(gather, SIZE, [self.values, 0.1, self.totals])

    def some_doubles(self):
        wp.launch(gather_some_doubles, SIZE, [self.values, self.doubles])

    def slots(self):
        self.count.zero_()
        wp.launch(compact, SIZE, [self.values, self.count, self.kept])

    def recorded_command(self):
        self.command.launch()

    def with_a_tape(self):
        with wp.Tape() as tape:
            self.floats()
        self.totals.grad.fill_(1.0)
        tape.backward()

    def one_pass(self):
        self.floats()
        self.slots()
        wp.launch(count_down, 1, [self.left])

    def in_warps_loop(self):
        self.left.fill_(3)
        wp.capture_while(self.left, self.one_pass)

    def in_a_bounded_loop(self):
        self.left.fill_(3)
        self.iterate()

    iterate = bounded_loop(10, active="self.left")(one_pass)


WAYS = ["floats", "some_doubles", "slots", "recorded_command", "with_a_tape", "in_warps_loop", "in_a_bounded_loop"]


@pytest.mark.parametrize("way", WAYS)
def test_a_replay_has_eagers_bits(device, way):
    ours, theirs = Sums(), Sums()
    step = captured(getattr(ours, way))
    for _ in range(6):
        step(), getattr(theirs, way)()
        assert_same_arrays(ours.arrays(), theirs.arrays())
    assert_modes(step, eager=1, captures=1, replays=4)
    assert ("deterministic_" in str(explain(step))) == device.is_cuda or way == "with_a_tape"
    with verify():
        step()


def test_a_followed_call_has_eagers_bits(device):
    def advance(sums, scale):
        keep_python()
        wp.launch(gather, SIZE, [sums.values, scale, sums.totals])
        sums.slots()
        return sums.totals.numpy().tolist()

    ours, theirs, step = Sums(), Sums(), captured(advance)
    assert [step(ours, n / 7) for n in range(12)] == [advance(theirs, n / 7) for n in range(12)]
    assert_same_arrays(ours.arrays(), theirs.arrays())
    assert stats(step).follows >= 5, stats(step)


def test_a_loop_in_the_users_capture_has_eagers_bits(device):
    ours, theirs = Sums(), Sums()
    Sums().in_a_bounded_loop()  # loads the kernels
    with wp.ScopedCapture() as capture:
        ours.in_a_bounded_loop()
    repeat(wp.capture_launch, 2, capture.graph), repeat(theirs.in_a_bounded_loop, 2)
    assert_same_arrays(ours.arrays(), theirs.arrays())


def test_too_many_records_raise_from_a_replay_as_they_do_eagerly(cuda):
    times, totals = flag(1), wp.zeros(1, dtype=float)

    def plain():
        wp.launch(gather_often, 2000, [times, totals])

    step = captured(plain)
    repeat(step, 3)
    times.fill_(50)
    with pytest.raises(RuntimeError, match="deterministic_max_records") as eagerly:
        plain()
    with pytest.raises(eagerly.type, match=r"gather_often.*deterministic_max_records"):
        step()
    times.fill_(1), totals.zero_(), step()
    assert totals.numpy()[0] == 2000
    assert_modes(step, eager=1, captures=1, replays=3)


@pytest.mark.parametrize("in_body", [False, True])
def test_a_watch_raises_once_from_a_graph(device, in_body):
    status, always, watch = flag(0), flag(1), primitive_of(StatusCheck, device, "some_kernel")
    op = Op(watch, watch.data_for(status.ptr))
    ops = [Op(primitive_of(If, device), (always.ptr,), ((op,), ()))] if in_body else [op]
    program = Program(device, ops, [handle_of(current_stream(device))], schedules=True)
    program.launch()
    status.fill_(1)
    for run in (program.launch, lambda: watch.issue(op, handle_of(current_stream(device)))):
        with pytest.raises(RuntimeError, match=r"'some_kernel'.*deterministic_max_records"):
            run()
    status.zero_()
    program.launch()


def expanded_on_cpu(monkeypatch, kernel, arguments, body):
    """The ops that Warp's own expansion leaves. They are never run: the sorts and the passes exist only for CUDA."""
    plain = wp.launch(kernel, SIZE, arguments, record_cmd=True)
    parts = {name: getattr(plain, name) for name in ("kernel", "device", "hooks", "params", "bounds", "block_dim")}
    command = internals.DeterministicLaunch(det_meta=plain.hooks.det_launch_meta, fwd_args=arguments, **parts)
    monkeypatch.setattr(wp, "ScopedStream", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(library, "device_of", lambda context: plain.device)
    for step in ("sort_reduce", "counter_scan"):
        monkeypatch.setitem(vars(library.library), f"wp_deterministic_{step}_workspace_size", lambda *_: 64)
    monkeypatch.setitem(vars(library.library), "wp_cuda_stream_get_capture_id", lambda stream: 0)
    before = runtime().captures, dict(vars(internals.deterministic)), dict(vars(internals.context))
    with separate_recorder(plain.device) as recorder, recorder.recording.body(body) as ops:
        command.launch(types.SimpleNamespace(cuda_stream=None))
    assert recorder.cause is None
    assert runtime().captures is before[0]
    assert (vars(internals.deterministic), vars(internals.context)) == before[1:]
    return ops


@pytest.mark.parametrize("body", [Body.REHEARSED, Body.CAPTURED])
def test_a_sum_expands_into_fills_a_pass_and_a_sort(monkeypatch, body):
    with wp.ScopedDevice("cpu"):
        sums = Sums()
        ops = expanded_on_cpu(monkeypatch, gather, [sums.values, 0.5, sums.totals], body)
    watch = ["status of gather"] * (body is Body.REHEARSED)
    steps = [op for op in ops if op.primitive.name != "fill"]
    assert [op.primitive.name for op in steps] == ["gather", "deterministic_sort_reduce", *watch]
    assert all(op.primitive.in_body and op.primitive.in_graph for op in ops)

    launch, sort = steps[:2]
    keys, _, count, destination, *_ = sort.data
    assert destination == sums.totals.ptr and launch.primitive.footprint(launch).writes_all
    last_fill = [op.data for op in ops[: ops.index(launch)] if op.data[0] == keys][-1]
    assert last_fill == (keys, 8 * count, expansion.LAST_KEY if watch else b"\xff" * 4)
    if watch:
        status = steps[2].primitive.footprint(steps[2]).reads[0][0]
        assert status.to_bytes(8, "little") in launch.data


def test_a_counter_expands_into_two_passes_that_can_be_relocated(monkeypatch):
    with wp.ScopedDevice("cpu"):
        sums = Sums()
        ops = expanded_on_cpu(monkeypatch, compact, [sums.values, sums.count, sums.kept], Body.REHEARSED)
    names = [op.primitive.name for op in ops if op.primitive.name != "fill" and "validate" not in op.primitive.name]
    scan, writeback = "deterministic_counter_scan", "deterministic_counter_writeback"
    assert names == ["compact", "copy", scan, "compact", writeback, "status of compact"]

    first = next(op for op in ops if isinstance(op.primitive, KernelPass))
    counter = sums.count.ptr.to_bytes(8, "little")
    moved = first.primitive.relocated(first, lambda address: 4096 if address == sums.count.ptr else address)
    assert (first.data.count(counter), moved.data.count(counter)) == (2, 0)
