"""State that a step reads in a roundabout way. A replay must see each change to it."""

import collections
import contextlib
import io
import random
import types
from unittest import mock

import pytest
import warp as wp
from support import bump, twins, zeros

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")]


def test_a_kernel_of_the_steps_names_a_constant_that_its_class_inherits():
    def make():
        class Defaults:
            RATE = 1.0

        class Settings(Defaults):
            pass

        def step():
            @wp.kernel(module="unique", enable_backward=False)
            def advance(x: wp.array(dtype=float)):
                x[0] += Settings.RATE

            wp.launch(advance, 1, [x])

        def call(step, number):
            if number in (6, 12):
                (Defaults if number == 6 else Settings).RATE = float(number)
            step()

        return step, call, (x := zeros())

    twins(make, 20, last=4)


@pytest.mark.parametrize("layers", ["raw", "buffered", "patched"])
def test_a_text_file_ends_in_python(layers):
    def make():
        world = types.SimpleNamespace(x=zeros(), time=0, seen=[])

        def note(chunk):
            world.seen.append(world.time)
            return len(chunk)

        class Stream(io.RawIOBase):
            write, writable = staticmethod(note), staticmethod(lambda: True)

        streams = {"raw": Stream(), "buffered": io.BufferedWriter(Stream()), "patched": io.BytesIO()}
        file = io.TextIOWrapper(streams[layers], line_buffering=True)

        def step():
            world.time += 1
            bump(world.x)
            file.write("tick\n")

        def call(step, number):
            if number == 8:
                streams["patched"].write = note
            step()

        return step, call, world

    twins(make, 16, last=4, bodies=4)


@pytest.mark.parametrize("start", [0.5, 1000])
def test_a_changing_number_is_compared_by_identity(start):
    def make():
        world = types.SimpleNamespace(x=zeros(), time=start, last=None)

        def step():
            bump(world.x)
            is_untouched = world.last is world.time
            world.last = world.time = world.time + 1
            return is_untouched

        def call(step, number):
            if number % 7 == 6:
                world.time = world.time + 1 - 1  # an equal number, but another object
            return step()

        return step, call, world

    twins(make, 24, last=4, bodies=4)


@pytest.mark.parametrize("scope", ["no_grad", "inference_mode", "autocast"])
def test_a_generator_runs_in_the_scope_of_the_step(torch, device, scope):
    options = (torch.device(str(device)).type, torch.bfloat16) if scope == "autocast" else ()

    def make():
        weight = torch.ones(2, 2, device=str(device), requires_grad=True)

        def products():
            while True:
                yield weight @ weight

        items = products()

        def step():
            with getattr(torch, scope)(*options):
                item = next(items)
            return item, item.requires_grad, item.is_inference()

        return step, lambda step, number: step(), ()

    twins(make, 10, last=2, bodies=2)


def test_compiled_code_relies_on_an_attribute_being_absent(torch, device):
    def make():
        torch.compiler.reset()
        world = types.SimpleNamespace(gain=1.0)
        scaled = torch.compile(lambda x: x * getattr(world, "gain", 3.0), backend="eager")

        def step(x):
            del world.gain
            result = scaled(x)
            world.gain = 1.0
            return result

        return step, lambda step, number: step(torch.ones(2, device=str(device))), ()

    twins(make, 10, last=2, bodies=2)


@pytest.mark.parametrize(
    ("cls", "name", "read"),
    [
        (random.Random, "random", lambda generator: generator.random()),
        (collections.Counter, "get", lambda counts: counts.get("absent", 1)),
    ],
)
def test_a_class_of_the_standard_library_overrides_a_native_method(cls, name, read):
    def make():
        owner = random.Random(0) if cls is random.Random else cls()

        def call(step, number):
            with mock.patch.object(cls, name, lambda *_: 7) if 6 <= number < 10 else contextlib.nullcontext():
                return step()

        return lambda: read(owner), call, ()

    twins(make, 20, last=4)
