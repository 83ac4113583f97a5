import struct

import numpy as np
import pytest
import warp as wp

from graphcap._ir.footprints import CONSOLE, Footprint
from graphcap._warp.analysis.operands import KernelOperands


@wp.struct
class Inner:
    flag: wp.int8
    values: wp.array[float]


@wp.struct
class Outer:
    gain: wp.float16
    inner: Inner
    out: wp.array[float]


@wp.kernel
def scale(flag: wp.int8, source: wp.array[float], target: wp.array[float]):
    target[wp.tid()] = source[wp.tid()] * float(flag)


@wp.kernel
def read_grid(grid: wp.array2d[wp.vec3], handle: wp.handle):
    wp.expect_eq(grid[0, 0].x, 0.0)


@wp.kernel
def through_struct(state: Outer):
    state.out[wp.tid()] = state.inner.values[wp.tid()]


@wp.kernel
def scatter(target: wp.indexedarray[float]):
    target[wp.tid()] = 1.0


@wp.kernel
def through_elements(items: wp.array[Inner]):
    values = items[0].values
    values[0] = 1.0


@wp.kernel
def query(mesh: wp.uint64, out: wp.array[wp.vec3]):
    out[0] = wp.mesh_eval_position(mesh, 0, 0.0, 0.0)


def record(kernel, *inputs, adjoints=None):
    adjoint = adjoints is not None
    launch = wp.launch(kernel, 1, inputs, adj_inputs=adjoints or [], adjoint=adjoint, record_cmd=True)
    packed = [bytes(parameter) for parameter in launch.params]
    return KernelOperands(launch.kernel, [len(part) for part in packed], adjoint), b"".join(packed)


def whole(array):
    return array.ptr, array.ptr + array.capacity


def addresses(operands, data):
    return [struct.unpack_from("=Q", data, offset)[0] for offset in operands.pointers]


def test_pointers_and_descriptors_follow_an_unaligned_scalar(device):
    source, target = wp.zeros(4, requires_grad=True), wp.zeros(6)
    operands, data = record(scale, 1, source, target)
    assert addresses(operands, data) == [source.ptr, source.grad.ptr, target.ptr, 0]
    assert [data[where] for where in operands.arrays] == [bytes(source.__ctype__()), bytes(target.__ctype__())]
    assert operands.spans(data) == [
        ("source", whole(source)),
        ("source.grad", whole(source.grad)),
        ("target", whole(target)),
    ]
    assert operands.footprint(data) == Footprint(reads=(whole(source),), writes=(whole(target),))


def test_null_and_empty_arrays_cover_nothing(device):
    operands, data = record(scale, 1, None, wp.zeros(4)[2:2])
    assert operands.spans(data) == []
    assert operands.footprint(data) == Footprint()


@pytest.mark.parametrize(
    "index",
    [np.s_[:, :], np.s_[1:3, 2:4], np.s_[::2, ::3], np.s_[::-1, :], np.s_[3:0:-2, ::-1]],
    ids=str,
)
def test_a_view_spans_its_lowest_to_its_highest_element(device, index):
    grid = wp.zeros((4, 5), dtype=wp.vec3)
    offsets = (12 * np.arange(20).reshape(4, 5))[index]
    strides = tuple(12 * stride // offsets.itemsize for stride in offsets.strides)
    view = wp.array(ptr=grid.ptr + int(offsets[0, 0]), shape=offsets.shape, strides=strides, dtype=wp.vec3)
    operands, data = record(read_grid, view, 0)
    assert operands.spans(data) == [("grid", (grid.ptr + offsets.min(), grid.ptr + offsets.max() + 12))]


def test_a_broadcast_spans_one_row_and_printing_keeps_order(device):
    row = wp.zeros(5, dtype=wp.vec3)
    operands, data = record(read_grid, wp.array(ptr=row.ptr, shape=(9, 5), strides=(0, 12), dtype=wp.vec3), 0)
    assert operands.footprint(data) == Footprint(reads=(whole(row),), writes=(CONSOLE,))


def test_nested_structs(device):
    state = Outer()
    state.inner.values, state.out = wp.zeros(3), wp.zeros(3)
    operands, data = record(through_struct, state)
    assert addresses(operands, data) == [state.inner.values.ptr, 0, state.out.ptr, 0]
    assert [path for path, _ in operands.spans(data)] == ["state.inner.values", "state.out"]
    assert operands.footprint(data) == Footprint(reads=(whole(state.inner.values),), writes=(whole(state.out),))


def test_an_indexed_array_writes_its_base_and_reads_its_indices(device):
    base, indices = wp.zeros(8), wp.array([5, 1], dtype=int)
    operands, data = record(scatter, base[indices])
    assert addresses(operands, data) == [base.ptr, 0, indices.ptr, 0, 0, 0]
    assert operands.footprint(data) == Footprint(reads=(whole(indices),), writes=(whole(base),))


def test_elements_that_hold_arrays_are_a_barrier(device):
    operands, data = record(through_elements, wp.zeros(1, dtype=Inner))
    assert "items" in operands.footprint(data).writes_all


@pytest.mark.parametrize("kind", [wp.fabricarray[float], wp.Texture2D], ids=["fabric", "texture"])
def test_opaque_parameters_are_a_barrier(kind):
    def kernel(opaque: kind):
        pass

    operands = KernelOperands(wp.Kernel(kernel, module=wp.Module("opaque", None)), [16, 24], adjoint=False)
    assert operands.pointers == ()
    assert "opaque is a" in operands.footprint(bytes(40)).writes_all


def test_an_adjoint_launch_writes_every_gradient_but_no_input(device):
    source, target, seed = wp.zeros(4, requires_grad=True), wp.zeros(4), wp.zeros(4)
    operands, data = record(scale, 1, source, target, adjoints=[0, None, seed])
    footprint = operands.footprint(data)
    assert set(footprint.writes) == {whole(source.grad), whole(target), whole(seed)}
    assert (footprint.reads, footprint.writes_all) == ((whole(source),), None)
    assert ("adj_target", whole(seed)) in operands.spans(data)


def test_the_adjoint_of_an_indexed_array_is_an_ordinary_one(device):
    base, seed, indices = wp.zeros(8), wp.zeros(8), wp.array([5, 1], dtype=int)
    operands, data = record(scatter, base[indices], adjoints=[seed])
    assert addresses(operands, data)[-2:] == [seed.ptr, 0]


def test_a_query_by_id_reads_all_and_its_adjoint_writes_all(device):
    out = wp.zeros(1, dtype=wp.vec3)
    forward, data = record(query, 0, out)
    assert forward.footprint(data) == Footprint(writes=(whole(out),), reads_all="reads by id with mesh_eval_position")
    backward, data = record(query, 0, out, adjoints=[0, None])
    assert backward.footprint(data).writes_all


def test_a_launch_recorded_before_a_redefinition_is_a_barrier():
    @wp.func
    def helper(a: wp.array[float]):
        a[0] = 1.0

    def body(a: wp.array[float]):
        helper(a)

    kernel = wp.Kernel(body, module=wp.Module("redefined", None))
    kernel.module.get_module_hash()
    data = bytes(16) + bytes(wp.zeros(1, device="cpu").__ctype__())
    operands = KernelOperands(kernel, [16, len(data) - 16], adjoint=False)
    assert operands.footprint(data).writes_all is None

    @wp.func
    def helper(a: wp.array[float]):  # noqa: F811
        return a[0]

    kernel.module.unload()
    kernel.module.get_module_hash()
    assert "redefined" in operands.footprint(data).writes_all
    assert KernelOperands(kernel, [16, len(data) - 16], adjoint=False).footprint(data).writes == ()
