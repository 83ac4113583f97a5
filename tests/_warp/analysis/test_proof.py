"""The proof needs no compiled code, so most kernels here are only declared, each in no loaded module."""

import gc
import weakref
from typing import Any

import pytest
import warp as wp

from graphcap._warp.analysis.proof import kernel_access
from graphcap._warp.analysis.snippets import is_confined

Floats = wp.array[float]
Vectors = wp.array[wp.vec3]
Grid = wp.array2d[float]


@wp.struct
class Pair:
    left: Floats
    right: Floats
    gain: float


@wp.struct
class Nest:
    pair: Pair
    extra: Floats


@wp.func
def put(target: Floats, source: Floats):
    target[0] = source[0]


@wp.func
def peek(target: Floats, source: Floats):
    return target[0] + source[0]


@wp.func
def overloaded(x: float, y: Floats):
    y[0] = x


@wp.func
def overloaded(x: Floats, y: Floats):  # noqa: F811
    overloaded(x[0], y)


@wp.func
def generic_put(target: Any, source: Any):
    target[0] = source[0]


@wp.func
def apply(action: wp.Function, x: Floats, y: Floats):
    action(x, y)


@wp.func
def apply_default(x: Floats, y: Floats, action: wp.Function = put):
    action(x, y)


@wp.func
def bump(x: wp.ref[float], by: float):
    x += by


@wp.func
def repoint(pair: wp.ref[Pair], to: Floats):
    pair.left = to


@wp.func
def swapped(x: Floats, y: Floats):
    return y, x


@wp.func
def paired(x: Floats, y: Floats):
    return Pair(x, y, 1.0)


@wp.func
def row_of(grid: Grid):
    return grid[0]


@wp.func_native("x[0] = y;")
def native_put(x: Floats, y: float): ...


@wp.func_native("*(float*)address = 1.0f;")
def native_poke(address: wp.uint64): ...


@wp.func_native("wp::array_t<float> out; return out;")
def native_array() -> Floats: ...


@wp.func
def noisy(x: float):
    wp.printf("%f\n", x)
    return x


ACTIONS = [peek, put]
WRITES_A_READS_B = []


def case(function):
    WRITES_A_READS_B.append(function)
    return function


@case
def store(a: Floats, b: Floats, unused: Floats):
    a[0] = b[0] + float(unused.shape[0])


@case
def augmented(a: Floats, b: Floats):
    a[0] *= b[0]


@case
def atomic(a: Floats, b: Floats):
    wp.atomic_max(a, 0, b[0])


@case
def component(a: Vectors, b: Vectors):
    copy = b[0]
    copy[1] = 2.0
    copy.x = 3.0
    a[0].y = copy.z


@case
def unpacked_reference(a: Vectors, b: Vectors):
    p, q = a[0], b[0]
    p.x = q.x


@case
def view(a: Grid, b: Grid):
    row = a[0]
    part = row[1:3]
    part[0] = b[0][1]


@case
def column(a: Grid, b: Grid):
    picked = a[:, 0]
    picked[0] = b[0, 0]


@case
def alias_set_later_in_a_loop(a: Floats, b: Floats):
    late = wp.zeros(shape=2, dtype=float)
    for i in range(b.shape[0]):
        late[0] = b[i]
        late = a


@case
def conditional(a: Floats, b: Floats):
    chosen = a if b[0] > 0.0 else a[1:]
    other = wp.where(b[1] > 0.0, chosen, chosen)
    other[0] = 1.0


@case
def in_a_tuple(a: Floats, b: Floats):
    both = (a, b)
    target = both[0]
    source = both[1]
    target[0] = source[0]


@case
def helper(a: Floats, b: Floats):
    put(source=b, target=a)


@case
def helper_with_overloads(a: Floats, b: Floats):
    overloaded(b, a)


@case
def generic_helper(a: Grid, b: Floats):
    generic_put(a[0], b)


@case
def function_argument(a: Floats, b: Floats):
    apply(peek, b, a)
    apply(put, a, b)


@case
def default_function_argument(a: Floats, b: Floats):
    apply_default(a, b)


@case
def function_in_a_local(a: Floats, b: Floats):
    action = put
    action(a, b)


@case
def static_function(a: Floats, b: Floats):
    wp.static(ACTIONS[1])(a, b)
    if wp.static(len(ACTIONS) == 0):
        b[0] = 1.0


@case
def static_function_in_a_loop(a: Floats, b: Floats):
    for i in range(2):
        wp.static(ACTIONS[i])(a, b)


@case
def by_reference(a: Vectors, b: Floats):
    local = b[0]
    bump(local, 1.0)
    bump(a[0].x, b[1])


@case
def stored_through_a_reference(a: Floats, b: Floats):
    pair = Pair()
    repoint(pair, a)
    pair.left[0] = b[0]


@case
def returned_tuple(a: Floats, b: Floats):
    source, target = swapped(a, b)
    target[0] = source[0]


@case
def returned_struct(a: Floats, b: Floats):
    pair = paired(a, b)
    pair.left[0] = pair.right[0]


@case
def returned_view(a: Grid, b: Grid):
    row_of(a)[0] = row_of(b)[0]


@case
def local_struct(a: Floats, b: Floats):
    nest = Nest()
    nest.pair.left = a
    nest.pair.right = b
    nest.pair.gain = 2.0
    put(nest.pair.left, nest.pair.right)


@case
def struct_shared_by_unpacking(a: Floats, b: Floats):
    pair = Pair()
    same, gain = pair, b[0]
    same.left = a
    pair.left[0] = gain


@case
def tiles(a: Floats, b: Floats):
    tile = wp.tile_load(b, shape=4, storage="shared")
    tile[0] = 1.0
    wp.tile_store(a, wp.tile_map(wp.sin, tile))


@case
def tile_atomic(a: Floats, b: Floats):
    wp.tile_atomic_add(a, wp.tile_load(b, shape=4))


@case
def confined_snippet(a: Floats, b: Floats):
    native_put(a, b[0])


@case
def view_of_the_stack(a: Floats, b: Floats):
    local = wp.zeros(shape=4, dtype=float)
    half = wp.array(ptr=local.ptr + wp.uint64(8), shape=(2,), dtype=float)
    half[0] = b[0]
    a[0] = a.dtype(local[2])


def access_of(function):
    return kernel_access(wp.Kernel(function, module=wp.Module(function.__name__, None)))


@pytest.mark.parametrize("function", WRITES_A_READS_B, ids=lambda function: function.__name__)
def test_finds_the_write_and_proves_the_read(function):
    access = access_of(function)
    assert (access.writes, access.reads) == ({"a"}, {"b"})
    assert (access.reads_all, access.writes_all) == (None, None)


def test_struct_fields_are_told_apart():
    def kernel(nest: Nest):
        put(nest.pair.right, nest.extra)

    access = access_of(kernel)
    assert (access.writes, access.reads) == ({"nest.pair.right"}, {"nest.extra"})


def test_an_overloaded_operator_is_followed():
    @wp.func
    def add(x: Pair, y: Pair):
        x.left[0] = y.right[0]
        return 0.0

    def kernel(p: Pair, q: Pair):
        p + q
        add  # noqa: B018

    access = access_of(kernel)
    assert (access.writes, access.reads) == ({"p.left"}, {"q.right"})


def mesh_query(id: wp.uint64, a: Floats):
    a[0] = wp.mesh_query_point(id, wp.vec3(), 1.0).u


def mesh_read(id: wp.uint64, a: Floats):
    point = wp.mesh_get(id).points[0]
    point.x = 1.0


def grid_query(id: wp.uint64, a: Floats):
    for index in wp.hash_grid_query(id, wp.vec3(), 1.0):
        a[index] = 1.0


def volume_lookup(id: wp.uint64, a: Floats):
    a[0] = wp.volume_lookup_f(id, 0, 0, 0)


def raw_read(address: wp.uint64, a: Floats):
    a[0] = wp.array(ptr=address, shape=(1,), dtype=float)[0]


@pytest.mark.parametrize("function", [mesh_query, mesh_read, grid_query, volume_lookup, raw_read])
def test_reads_of_unseen_memory(function):
    access = access_of(function)
    assert access.reads_all
    assert access.writes_all is None


def mesh_write(id: wp.uint64):
    points = wp.mesh_get(id).points
    points[0] = wp.vec3()


def volume_store(id: wp.uint64):
    wp.volume_store_f(id, 0, 0, 0, 1.0)


def raw_write(a: Floats):
    beyond = wp.array(ptr=a.ptr + wp.uint64(64), shape=(1,), dtype=float)
    beyond[0] = 1.0


def raw_structs(address: wp.uint64):
    left = wp.array(ptr=address, shape=(1,), dtype=Pair)[0].left
    left[0] = 1.0


def overwritten_address(a: Floats, address: wp.uint64):
    a.ptr = address


def cast_to_struct(bits: wp.vec4ul):
    wp.cast(bits, Pair).left[0] = 1.0


def poking_snippet(address: wp.uint64):
    native_poke(address)


def snippet_that_returns_an_array():
    native_array()[0] = 1.0


def computed_function(a: Floats):
    for i in range(2):
        wp.static(ACTIONS[i] or put)(a, a)


def gradient_call(a: Floats):
    a[0] = wp.grad(noisy)(1.0)


def unknown_syntax(a: Floats):
    [put(a, a) for _ in range(2)]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (mesh_write, "mesh_get"),
        (volume_store, "volume"),
        (raw_write, "raw address"),
        (raw_structs, "raw address"),
        (overwritten_address, "overwrites the address"),
        (cast_to_struct, "cast"),
        (poking_snippet, "native snippet native_poke"),
        (snippet_that_returns_an_array, "native snippet native_array"),
        (computed_function, "wp.static"),
        (gradient_call, "wp.grad"),
        (unknown_syntax, "ListComp"),
    ],
)
def test_writes_to_unseen_memory_say_why(function, reason):
    assert reason in access_of(function).writes_all


def test_printing_is_found_in_a_mapped_function():
    def kernel(a: Floats):
        wp.tile_map(noisy, wp.tile_load(a, shape=4))

    assert access_of(kernel).prints
    assert not access_of(tiles).prints


def test_only_a_snippet_can_write_a_gradient_going_forwards():
    assert access_of(confined_snippet).gradients == {"a"}
    assert access_of(atomic).gradients == set()


def test_a_redefined_function_is_noticed_through_its_caller():
    @wp.func
    def inner(a: Floats):
        return a[0]

    @wp.func
    def outer(a: Floats):
        return inner(a)

    def kernel(a: Floats):
        outer(a)

    assert access_of(kernel).reads == {"a"}

    @wp.func
    def inner(a: Floats):  # noqa: F811
        a[0] = 1.0
        return 0.0

    assert access_of(kernel).writes == {"a"}


def test_a_name_rebound_behind_warps_back_is_a_barrier():
    action = put

    @wp.kernel(module="unique")
    def kernel(a: Floats, b: Floats):
        action(a, b)

    kernel.module.get_module_hash()
    action = peek
    assert "another function" in kernel_access(kernel).writes_all


def test_a_hashed_kernel_is_analysed_once():
    kernel = wp.kernel(helper, module="unique")
    kernel.module.get_module_hash()
    assert kernel_access(kernel) is kernel_access(kernel)


def test_the_proof_keeps_no_kernel_alive():
    kernel = wp.Kernel(function_argument, module=wp.Module("short_lived", None))
    kernel_access(kernel)
    alive = weakref.ref(kernel.adj)
    kernel.module._detach_references()
    del kernel
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "snippet",
    [
        "WP_TILE_SYNC();",
        "t.data(wp::tile_coord(i)) = x; // a (float*) in a comment",
        "#if defined(__CUDA_ARCH__)\nreturn __ffsll((long long)x) - 1;\n#else\nreturn x * 2.0f;\n#endif",
        "const float4 v = *reinterpret_cast<const float4*>(&t.data(wp::tile_coord(i))); return wp::vec2(v.x, v.y);",
        "__shared__ int seen[32]; seen[threadIdx.x] = i; __syncthreads(); a[i] = seen[0];",
        'unsigned s = 0; asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(s), "l"(wp::address(a, i)));',
    ],
)
def test_confined_snippets(snippet):
    assert is_confined(snippet, ["a", "t", "i", "x"])


@pytest.mark.parametrize(
    "snippet",
    [
        "*(float*)x = 1.0f;",
        "*(float const *)x;",
        "(*(float(*)[4])x)[0] = 1.0f;",
        "*reinterpret_cast<float*>(x) = 1.0f;",
        "*reinterpret_cast<uint64_t*>(&a.data) = x;",
        "(uint64_t&)a.data = x;",
        "*(decltype(a.data))x = 1.0f;",
        "wp::array_t<float>(x, 1)[0] = 1.0f;",
        "wp::mesh_get(x).points[0] = wp::vec3();",
        "t.bvh.node_counts[0] = 0;",
        "static int calls; calls += 1;",
        "counter += 1;",
        "void elsewhere(int); elsewhere(i);",
        'printf("%d", i);',
        '#include "other.h"',
        "#define i counter\ni = 0;",
        'asm volatile("st.global.f32 [%0], %1;" :: "l"(x), "f"(1.0f));',
        'unsigned s = 0; asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(s), "l"(x));',
    ],
)
def test_snippets_that_may_reach_further(snippet):
    assert not is_confined(snippet, ["a", "t", "i", "x"])


# The proof knows no types of values, so each of these overloads seems to call all the others.
for Number in (
    wp.int8,
    wp.int16,
    wp.int32,
    wp.int64,
    wp.uint8,
    wp.uint16,
    wp.uint32,
    wp.uint64,
    wp.float16,
    wp.float64,
):

    @wp.func
    def widened(x: Number):
        return widened(wp.float32(x))

    @wp.func
    def stored(x: Number, y: Floats):
        stored(wp.float32(x), y)


@wp.func
def widened(x: float):  # noqa: F811
    return x


@wp.func
def stored(x: float, y: Floats):  # noqa: F811
    y[0] = x


def test_many_overloads_that_seem_to_call_each_other_are_each_followed_once():
    def widen(a: Floats, b: Floats):
        a[0] = widened(wp.float64(b[0]))

    access = kernel_access(wp.Kernel(widen, module=wp.Module("widen", None)))
    assert (access.reads, access.writes, access.writes_all) == ({"b"}, {"a"}, None)


def test_with_arrays_the_proof_gives_up_on_them_and_assumes_the_worst():
    def store(a: Floats, b: Floats):
        stored(wp.float64(b[0]), a)

    access = kernel_access(wp.Kernel(store, module=wp.Module("store", None)))
    assert "too many overloads" in access.writes_all
    assert "a" in access.writes
