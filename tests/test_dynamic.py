import copy
import enum
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import warp as wp

from graphcap.dynamic import (
    argument_struct,
    cached_arg_value,
    dynamic_func,
    dynamic_kernel,
    dynamic_struct,
    populate_argument_struct,
    setup_dynamic_attributes,
)
from graphcap.errors import GraphcapWarning


class Order(enum.IntEnum):
    FIRST = 1


@dataclass(frozen=True, slots=True)
class Scheme:
    degree: int


class Tag:
    def __init__(self, text):
        self.text = text

    def __eq__(self, other):
        return self.text == other.text

    def __hash__(self):
        return hash(self.text)


def filler(suffix, value=1.0, options=None):
    @dynamic_kernel(suffix, options)
    def fill(out: wp.array[float]):
        out[wp.tid()] = value

    return fill


def result_of(kernel, *inputs):
    out = wp.zeros(1)
    wp.launch(kernel, 1, [*inputs, out])
    return out.numpy()[0]


def distinct_suffixes():
    return [
        *(1, 1.0, True, "1", b"1", (1,), (1.0,), None, 0.0, -0.0, float("nan"), Order.FIRST, np.float32(1)),
        *(wp.float32, wp.float64, wp.vec4, wp.quat, wp.types.matrix((1, 11), float), wp.types.matrix((11, 1), float)),
        *(wp.float32(1.0), wp.vec2(1.0, 2.0), wp.vec2(1.0, 3.0), wp.array[float], wp.array2d[float], wp.sin, wp.cos),
        *(Scheme(1), Scheme(2), Tag("a"), Tag("b"), {"a", "b"}, {"a": 1}, Scheme, wp.get_device("cpu")),
    ]


def test_equal_suffixes_share_a_kernel_and_others_do_not():
    kernels = [filler(suffix) for suffix in distinct_suffixes()]
    assert all(kernel is filler(suffix) for kernel, suffix in zip(kernels, distinct_suffixes(), strict=True))
    assert len({kernel.key for kernel in kernels}) == len(kernels)


def test_spellings_of_one_type_are_one_suffix():
    assert filler(wp.array(dtype=float)) is filler(wp.array[wp.float32])
    assert filler(wp.vec3) is filler(wp.types.vector(3, float))


def test_classes_of_one_name_are_different_suffixes():
    first, second = (filler(type("Local", (), {})) for _ in range(2))
    assert first.key != second.key


@pytest.mark.parametrize("suffix", [object(), (1, [threading.Lock()]), np.zeros(2)], ids=["object", "nested", "numpy"])
def test_a_suffix_without_a_value_is_refused(suffix):
    with pytest.raises(TypeError, match="suffix holds a"):
        filler(suffix)


def test_misuse_is_named():
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        filler(loop)
    with pytest.raises(TypeError, match="suffix holds a array"):
        filler(wp.zeros(1, device="cpu"))
    with pytest.raises(TypeError, match="plain Python function, not Kernel"):
        dynamic_kernel("again")(filler(0))
    with pytest.raises(TypeError, match="plain class"):
        dynamic_struct(0)(filler)
    with pytest.raises(TypeError, match="kernel_options must be a dict"):
        filler(0, options=True)
    with pytest.raises(ValueError, match="fastmath"):
        filler(0, options={"fastmath": True})


def test_options_are_part_of_the_key_and_stay_in_their_kernel():
    kernel = filler("options", options={"fast_math": True, "enable_backward": False})
    assert kernel is filler("options", options={"enable_backward": False, "fast_math": True})
    assert kernel.module.options["fast_math"]
    assert not filler("options").module.options["fast_math"]
    assert filler("options") is filler("options", options={})


def test_two_definitions_of_one_name_are_two_kernels():
    @dynamic_kernel("same")
    def fill(out: wp.array[float]):
        out[0] = 1.0

    first = fill

    @dynamic_kernel("same")
    def fill(out: wp.array[float]):
        out[0] = 2.0

    assert first.key != fill.key


def test_closures_that_differ_under_one_suffix_each_get_their_constant(device):
    assert [result_of(filler("closure", value)) for value in (2.0, 3.0, 2.0)] == [2.0, 3.0, 2.0]


def test_a_loop_variable_keeps_the_value_it_had_at_the_definition(device):
    kernels = []
    for value in (2.0, 3.0):

        @dynamic_kernel(value)
        def fill(out: wp.array[float]):
            out[0] = value  # noqa: B023

        kernels.append(fill)
    assert [result_of(kernel) for kernel in kernels] == [2.0, 3.0]


def test_only_mentioned_attributes_of_an_enclosed_object_count():
    def make(solver):
        @dynamic_kernel("solver")
        def fill(out: wp.array[float]):
            out[0] = solver.settings.gain

        return fill

    def solver(gain, clock):
        made = SimpleNamespace(clock=clock, settings=SimpleNamespace(gain=gain))
        made.settings.settings = made
        return made

    assert make(solver(2.0, clock=0)) is make(solver(2.0, clock=1))
    assert make(solver(2.0, clock=0)) is not make(solver(3.0, clock=0))


def test_slots_of_an_enclosed_object_count():
    def make(scheme):
        @dynamic_kernel("slots")
        def fill(out: wp.array[int]):
            out[0] = scheme.degree

        return fill

    assert make(Scheme(1)) is make(Scheme(1)) is not make(Scheme(2))


def test_the_signature_counts_on_request():
    def make(dtype, allow_overloads):
        @dynamic_kernel("signature", allow_overloads=allow_overloads)
        def double(values: wp.array(dtype=dtype)):
            values[0] += values[0]

        return double

    assert make(float, False) is make(int, False)
    assert make(float, True) is make(wp.float32, True)
    assert make(float, True) is not make(int, True)


def test_functions_and_structs_compose_with_kernels(device):
    def make(factor):
        @dynamic_struct("pair")
        class Pair:
            left: float
            right: wp.array(dtype=float)

        @dynamic_func("scale")
        def scale(pair: Pair):
            return factor * (pair.left + pair.right[0])

        @dynamic_kernel("apply")
        def apply(pair: Pair, out: wp.array[float]):
            out[0] = scale(pair)

        return Pair, scale, apply

    assert all(first is second for first, second in zip(make(2.0), make(2.0), strict=True))
    for factor in (2.0, 5.0):
        struct, _, kernel = make(factor)
        assert result_of(kernel, populate_argument_struct(struct, {"left": 3.0, "right": wp.ones(1)})) == 4 * factor


def test_structs_differ_by_suffix_and_by_fields():
    def make(suffix, dtype):
        @dynamic_struct(suffix)
        class Box:
            value: dtype

        return Box

    assert make(0, float) is make(0, float)
    assert len({make(0, float).key, make(1, float).key, make(0, int).key}) == 3


def test_a_new_variant_leaves_the_earlier_ones_loaded(device):
    kernel = filler("closure", 2.0)
    loaded = kernel.module.load(device)
    filler(("later", device.alias))
    assert kernel.module.load(device) is loaded


def test_threads_get_one_kernel():
    barrier = threading.Barrier(4)

    def make(_):
        barrier.wait()
        return filler("threads")

    with ThreadPoolExecutor(4) as threads:
        assert len(set(map(id, threads.map(make, range(4))))) == 1


def test_names_and_hashes_are_the_same_in_every_process(tmp_path):
    script = tmp_path / "names.py"
    script.write_text(
        """
import sys
import warp as wp
from graphcap.dynamic import *

class Tag:
    def __init__(self): self.words = {"a", "b", "c", "d"}
    def __eq__(self, other): return True

def make(suffix):
    Args = argument_struct({"gain": float, "values": wp.array(dtype=wp.vec3)})
    @dynamic_struct(suffix)
    class Box:
        value: float
    @dynamic_func(suffix)
    def scale(gain: float, values: wp.array[wp.vec3]):
        return gain * values[0][0]
    @dynamic_kernel(suffix, {"fast_math": True, "max_unroll": 2})
    def fill(args: Args, box: Box, out: wp.array[float]):
        out[0] = scale(*args) + box.value
    return Args.key, Box.key, scale.key, fill.key, fill.module.name, fill.module.get_module_hash().hex()

suffixes = [Tag(), frozenset("wxyz"), (wp.vec3, make), {"p": 1, "q": 2.0}]
print("names", sorted(make(suffix) for suffix in suffixes[:: int(sys.argv[1])]))
"""
    )

    def names(seed, direction):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        run = subprocess.run([sys.executable, script, direction], env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return run.stdout[run.stdout.index("names [") :]

    assert names("1", "1") == names("2", "-1")


def test_argument_structs_are_keyed_by_names_types_and_order():
    struct = argument_struct({"a": float, "b": wp.array(dtype=int)})
    assert struct is argument_struct({"a": wp.float32, "b": wp.array[int]})
    assert struct is not argument_struct({"b": wp.array[int], "a": float})
    assert struct is not argument_struct({"a": float, "b": wp.array2d[int]})


@pytest.mark.parametrize("types", [{"gain": str}, {"gain": 3}, {"gain": Any}, {"gain": wp.array[Any]}, {"gain 2": int}])
def test_a_bad_field_declaration_is_named(types):
    with pytest.raises((TypeError, ValueError), match="gain"):
        argument_struct(types)


@pytest.mark.parametrize(
    ("field_type", "value"),
    [
        (float, "fast"),
        (int, 1.5),
        (bool, "no"),
        (wp.vec3, (1.0, 2.0)),
        (wp.array[float], 1.0),
        (wp.array[float], np.zeros(2)),
        (argument_struct({"inner": int}), 1),
    ],
)
def test_an_ill_typed_value_is_named(field_type, value):
    with pytest.raises(TypeError, match="field 'gain'"):
        populate_argument_struct(argument_struct({"gain": field_type}), {"gain": value})


def test_an_unknown_field_changes_nothing_and_a_missing_one_warns():
    args = argument_struct({"gain": float, "count": int})()
    with pytest.raises(ValueError, match="no field 'gian'"):
        populate_argument_struct(args, {"count": 2, "gian": 1.0})
    with pytest.warns(GraphcapWarning, match=r"\['count'\]"):
        assert populate_argument_struct(args, {"gain": 2.0}) is args
    assert (args.gain, args.count) == (2.0, 0)
    with pytest.raises(TypeError, match="Warp struct"):
        populate_argument_struct({}, {})


@wp.func
def affine(x: float, gain: float, offset: float):
    return gain * x + offset


def test_a_struct_parameter_can_be_spread(device):
    Args = argument_struct({"gain": float, "offset": float})
    Outer = argument_struct({"inner": Args})
    Empty = argument_struct({})

    @dynamic_func("spread")
    def nested(x: Any, outer: Outer):
        return affine(x, *outer.inner)

    @dynamic_kernel("spread")
    def apply(x: Any, args: Args, outer: Outer, empty: Empty, out: wp.array[float]):
        pair = wp.vec2(*args)
        out[0] = affine(*empty, affine(x, *args), *pair, *empty) + nested(x, outer)

    args = populate_argument_struct(Args, {"gain": 2.0, "offset": 1.0})
    assert result_of(apply, 3.0, args, populate_argument_struct(Outer, {"inner": args}), Empty()) == 15.0 + 7.0


class Body:
    @cached_arg_value
    def arg(self, device):
        """Kernel arguments."""
        return [device.alias]


def test_cached_values_are_per_object_until_invalidated(device):
    body, other = Body(), Body()
    value, others = body.arg(device), other.arg(device)
    assert value is body.arg(device.alias) is body.arg()
    assert value is not others
    for scope in (None, device, device.alias):
        body.arg.invalidate(body, scope)
        assert body.arg(device) is not value
        value = body.arg(device)
    assert other.arg(device) is others
    assert Body.arg.__doc__ == "Kernel arguments."


def test_invalidating_one_device_keeps_the_others(cuda):
    body = Body()
    on_host, on_gpu = body.arg("cpu"), body.arg(cuda)
    Body.arg.invalidate(body, cuda)
    assert body.arg("cpu") is on_host
    assert body.arg(cuda) is not on_gpu


def test_a_copy_and_an_override_have_caches_of_their_own():
    class Child(Body):
        @cached_arg_value
        def arg(self, device):
            return [super().arg(device)]

    child = Child()
    value = child.arg("cpu")
    assert Body.arg(child, "cpu") is value[0]
    Child.arg.invalidate(copy.copy(child))
    assert child.arg("cpu") is value


def test_an_object_without_room_for_the_cache_is_named():
    class Slotted:
        __slots__ = ()
        arg = Body.arg

    with pytest.raises(TypeError, match="Slotted takes no new attributes"):
        Slotted().arg("cpu")


def test_generated_attributes_are_shared_by_class_and_key():
    class Space:
        def __init__(self, degree):
            self.degree = degree
            constructors = {"nodes": lambda space: [space.degree], "edges": lambda space: [space.nodes]}
            setup_dynamic_attributes(self, constructors, key=degree)

    class Child(Space):
        pass

    first, second = Space(1), Space(1)
    assert first.edges is second.edges
    assert first.edges[0] is second.nodes
    assert all(other.nodes is not first.nodes for other in (Space(2), Space(1.0), Child(1)))


def test_kernels_that_differ_only_in_a_native_snippet_are_told_apart(device):
    def run(snippet):
        @wp.func_native(snippet)
        def native(a: float) -> float: ...

        @dynamic_kernel(suffix=0)
        def apply(x: wp.array(dtype=float)):
            x[0] = native(2.0)

        wp.launch(apply, 1, [x := wp.zeros(1)])
        return x.numpy()[0]

    assert [run(f"return a * {factor}.0f;") for factor in (3, 5, 3)] == [6, 10, 6]
