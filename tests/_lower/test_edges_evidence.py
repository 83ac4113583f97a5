"""Generated programs really run on the CPU, in orders that their edges allow, and must equal the serial order."""

import random
from typing import Any

import numpy as np
import pytest
import warp as wp
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from graphcap._lower.edges import dependencies, limit_width
from graphcap._warp.analysis.operands import KernelOperands

wp.set_module_options({"enable_backward": False})

LENGTH = 4
SIZE = 48
Words = wp.array[wp.uint32]


@wp.struct
class Ends:
    source: Words
    target: Words


@wp.func
def mix(old: wp.uint32, new: wp.uint32):
    """Neither commutative nor idempotent, so that any change of order shows."""
    return (old ^ (old >> wp.uint32(7))) * wp.uint32(1664525) + new


@wp.func
def mix_into(target: Any, source: Any, i: int):
    target[i] = mix(target[i], source[i])


@wp.func
def mix_element(target: wp.ref[wp.uint32], new: wp.uint32):
    target = mix(target, new)


@wp.func
def flipped(first: Words, second: Words):
    return second, first


@wp.func
def apply(action: wp.Function, target: Words, source: Words, i: int):
    action(target, source, i)


@wp.func_native("target[i] = target[i] * 31u + value;")
def native_mix(target: Words, i: int, value: wp.uint32): ...


@wp.kernel
def direct(a: Words, b: Words):
    b[wp.tid()] = mix(b[wp.tid()], a[wp.tid()])


@wp.kernel
def into_input(a: Words, b: Words):
    a[wp.tid()] = mix(a[wp.tid()], b[wp.tid()])


@wp.kernel
def through_helpers(a: Words, b: Words):
    apply(mix_into, a, b, wp.tid())


@wp.kernel(enable_backward=False)  # for references, Warp 1.17 does not go by the module's option
def through_reference(a: Words, b: Words):
    mix_element(a[wp.tid()], b[wp.tid()])


@wp.kernel
def through_view(a: Words, b: Words):
    tail = a[2:]
    mix_into(tail, b, wp.tid() % 2)


@wp.kernel
def through_returned_arrays(a: Words, b: Words):
    source, target = flipped(a, b)
    mix_into(target, source, wp.tid())


@wp.kernel
def through_either(a: Words, b: Words):
    target = a if wp.tid() % 2 == 0 else b
    target[wp.tid()] = mix(target[wp.tid()], wp.uint32(1))


@wp.kernel
def through_local_struct(a: Words, b: Words):
    ends = Ends()
    ends.source = b
    ends.target = a
    mix_into(ends.target, ends.source, wp.tid())


@wp.kernel
def through_struct(ends: Ends):
    mix_into(ends.target, ends.source, wp.tid())


@wp.kernel
def through_atomic(a: Words, b: Words):
    old = wp.atomic_add(a, 0, b[wp.tid()])
    wp.atomic_xor(a, 1, mix(old, old))


@wp.kernel
def through_tiles(a: Words, b: Words):
    wp.tile_store(a, wp.tile_map(mix, wp.tile_load(a, shape=LENGTH), wp.tile_load(b, shape=LENGTH)))


@wp.kernel
def through_snippet(a: Words, b: Words):
    native_mix(a, wp.tid(), b[wp.tid()])


@wp.kernel
def from_address(a: Words, address: wp.uint64):
    mix_into(a, wp.array(ptr=address, shape=(1,), dtype=wp.uint32), 0)


@wp.kernel
def to_address(b: Words, address: wp.uint64):
    mix_into(wp.array(ptr=address, shape=(1,), dtype=wp.uint32), b, 0)


KERNELS = [
    direct,
    into_input,
    through_helpers,
    through_reference,
    through_view,
    through_returned_arrays,
    through_either,
    through_local_struct,
    through_struct,
    through_atomic,
    through_tiles,
    through_snippet,
    from_address,
    to_address,
]

slices = st.tuples(st.integers(0, SIZE - 2 * LENGTH), st.sampled_from([1, 1, 2, -1]))
programs = st.lists(st.tuples(st.sampled_from(KERNELS), slices, slices), min_size=2, max_size=12)


class Program:
    """Launches over slices of one buffer, which may overlap in any way."""

    def __init__(self, steps):
        self.memory = wp.zeros(SIZE, dtype=wp.uint32, device="cpu")
        self.launches = [self._record(kernel, self._view(*a), self._view(*b)) for kernel, a, b in steps]
        footprints = []
        for launch in self.launches:
            packed = [bytes(parameter) for parameter in launch.params]
            operands = KernelOperands(launch.kernel, [len(part) for part in packed], adjoint=False)
            footprints.append(operands.footprint(b"".join(packed)))
        self.edges = dependencies(footprints)
        self.serial = self.run(range(len(steps)))

    def _view(self, start, step):
        first = start if step > 0 else start + LENGTH - 1
        address = self.memory.ptr + 4 * first
        return wp.array(ptr=address, shape=LENGTH, strides=(4 * step,), dtype=wp.uint32, device="cpu")

    def _record(self, kernel, a, b):
        arguments = [a, b]
        if kernel is through_struct:
            arguments = [Ends()]
            arguments[0].target, arguments[0].source = a, b
        elif kernel in (from_address, to_address):
            arguments = [a, b.ptr]
        return wp.launch(kernel, 1 if kernel is through_tiles else LENGTH, arguments, device="cpu", record_cmd=True)

    def run(self, order):
        self.memory.numpy()[:] = np.random.default_rng(0).integers(2**32, size=SIZE)
        for op in order:
            self.launches[op].launch()
        return self.memory.numpy().tobytes()

    def always_equals_serial(self, edges, tries=8):
        rng = random.Random(0)
        return all(self.run(random_order(edges, rng)) == self.serial for _ in range(tries))


def random_order(edges, rng):
    order = []
    while ready := [op for op, before in enumerate(edges) if op not in order and set(before) <= set(order)]:
        order.append(rng.choice(ready))
    return order


@settings(max_examples=150)
@given(programs, st.integers(2, 4))
def test_every_order_that_the_edges_allow_equals_the_serial_one(steps, width):
    program = Program(steps)
    assert program.always_equals_serial(program.edges)
    assert program.always_equals_serial(limit_width(program.edges, width), tries=2)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.key)
def test_each_way_of_writing_needs_its_edge(kernel):
    first, second, elsewhere = (0, 1), (8, 1), (16, 1)
    target = second if kernel in (direct, to_address) else first
    program = Program([(kernel, first, second), (direct, target, elsewhere)])
    assert program.edges == [(), (0,)]
    assert not program.always_equals_serial([(), ()])


@pytest.mark.parametrize("kernel", [k for k in KERNELS if k not in (direct, through_either, from_address, to_address)])
def test_sharing_what_is_only_read_needs_no_edge(kernel):
    shared = (8, 1)
    assert Program([(kernel, (0, 1), shared), (kernel, (16, 1), shared)]).edges == [(), ()]


def test_the_generated_programs_notice_one_dropped_edge():
    def fails_without_an_edge(steps):
        program = Program(steps)
        return not program.always_equals_serial([*program.edges[:-1], program.edges[-1][1:]])

    found = find(programs, fails_without_an_edge, settings=settings(max_examples=500, phases=[Phase.generate]))
    assert Program(found).edges[-1]
