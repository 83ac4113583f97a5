"""Every ordinary way to get a value into a launch, or an effect out of a step, held against an undecorated twin.

A case returns its step, a function that changes what the step depends on, and optionally what else to compare.
"""

import abc
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import io
import itertools
import logging
import math
import operator
import os
import queue
import random
import sys
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Space

import numpy as np
import pytest
import warp as wp
from support import Params, add, add_array, add_params, add_vector, bump, full, plus_one, value, zeros

import graphcap
from graphcap._guards import shortcut

REPLAYED, NOT_REPLAYED = [], []
GAIN, COUNT = 1.0, 0
replayed, not_replayed = REPLAYED.append, NOT_REPLAYED.append


def setter(owner, name, new=5.0):
    return lambda: setattr(owner, name, new)


def helper(x):
    bump(x, GAIN)


@replayed
def global_of_a_helper(x):
    globals()["GAIN"] = 1.0
    return lambda: helper(x), lambda: globals().update(GAIN=5.0)


@replayed
def module_attribute(x):
    module = type(sys)("settings")
    module.gain = 1.0
    return lambda: bump(x, module.gain), setter(module, "gain")


@replayed
def closure_cell(x):
    gain = 1.0

    def change():
        nonlocal gain
        gain = 5.0

    return lambda: bump(x, gain), change


@replayed
def mutable_default(x):
    def step(gains=[1.0]):  # noqa: B006
        bump(x, gains[0])

    return step, lambda: step.__defaults__[0].insert(0, 5.0)


@replayed
def slot_and_property(x):
    class Model:
        __slots__ = ("raw",)

        @property
        def gain(self):
            return 2 * self.raw

    model = Model()
    model.raw = 1.0
    return lambda: bump(x, model.gain), setter(model, "raw")


@replayed
def class_attribute_of_a_base(x):
    base = type("Base", (), {"gain": 1.0})
    model = type("Model", (base,), {})()
    return lambda: bump(x, model.gain), setter(base, "gain")


@replayed
def class_attribute_then_shadowed(x):
    model = type("Model", (), {"gain": 1.0})()
    return lambda: bump(x, model.gain), setter(model, "gain")


@replayed
def method_replaced_on_the_class(x):
    cls = type("Model", (), {"gain": lambda self: 1.0})
    model = cls()
    return lambda: bump(x, model.gain()), setter(cls, "gain", lambda self: 5.0)


@replayed
def method_shadowed_on_the_instance(x):
    model = type("Model", (), {"gain": lambda self: 1.0})()
    return lambda: bump(x, model.gain()), setter(model, "gain", lambda: 5.0)


@replayed
def special_method_replaced(x):
    cls = type("Model", (), {"__call__": lambda self: 1.0})
    model = cls()
    return lambda: bump(x, model()), setter(cls, "__call__", lambda self: 5.0)


@replayed
def through_super(x):
    class Base:
        gain = 1.0

    class Model(Base):
        def step(self):
            bump(x, super().gain)

    return Model().step, setter(Base, "gain")


@replayed
def replaced_dict_and_class(x):
    model = type("Model", (), {"scale": 1.0})()
    model.gain, other = 1.0, type("Other", (), {"scale": 7.0})

    def change():
        model.__dict__, model.__class__ = {"gain": 5.0}, other

    return lambda: bump(x, model.gain * model.scale), change


@replayed
def function_attribute_and_code(x):
    def gain():
        return 1.0

    def change():
        gain.scale, gain.__code__ = 7.0, (lambda: 5.0).__code__

    gain.scale = 1.0
    return lambda: bump(x, gain() * gain.scale), change


@replayed
def unrelated_changes_on_every_call(x):
    model = Space(inner=Space(gain=1.0, rows=[[1.0]]), clock=0)

    def look():
        model.clock += 1
        model.inner = Space(**vars(model.inner))

    return lambda: bump(x, model.inner.gain * model.inner.rows[0][0]), lambda: model.inner.rows[0].insert(0, 5.0), look


@replayed
def getattr_hook(x):
    class Config:
        def __init__(self):
            self.values = {"gain": 1.0}

        def __getattr__(self, name):
            return self.values[name]

    config = Config()
    return lambda: bump(x, config.gain), lambda: config.values.update(gain=5.0)


@replayed
def computed_name_with_default(x):
    model = Space()
    return lambda: bump(x, getattr(model, "ga" + "in".lower(), 1.0)), setter(model, "gain")


@replayed
def attrgetter_and_vars(x):
    model = Space(a=1.0, b=1.0)
    return lambda: bump(x, operator.attrgetter("a")(model) * vars(model)["b"]), setter(model, "b")


@replayed
def missing_key(x):
    options = {}
    return lambda: bump(x, options.get("gain", 1.0)), lambda: options.update(gain=5.0)


@replayed
def summed_nested_lists(x):
    rows = [[1.0], [2.0, 3.0]]
    return lambda: bump(x, sum(map(sum, rows))), lambda: rows[1].append(4.0)


@replayed
def lists_from_a_generator(x):
    parts = [Space(row=[1.0]), Space(row=[2.0])]
    return lambda: bump(x, sum(map(sum, (part.row for part in parts)))), lambda: parts[1].row.append(4.0)


@replayed
def length_and_truth(x):
    items, flags = [0], set()
    return lambda: bump(x, float(len(items)) + (10.0 if flags else 0.0)), lambda: (items.append(0), flags.add(1))


@replayed
def membership(x):
    active = {"a"}
    return lambda: bump(x, 5.0 if "b" in active else 1.0), lambda: active.add("b")


@replayed
def stored_argument_list(x):
    inputs = [x, 1.0]
    return lambda: wp.launch(add, dim=1, inputs=inputs), lambda: inputs.__setitem__(1, 5.0)


@replayed
def unpacked_keywords(x):
    keywords = {"amount": 1.0}
    return lambda: bump(x, **keywords), lambda: keywords.update(amount=5.0)


@replayed
def partial_with_keywords(x):
    call = functools.partial(bump, x, amount=1.0)
    return lambda: call(), lambda: call.keywords.update(amount=5.0)


@replayed
def negative_zero(x):
    model = Space(sign=0.0)
    return lambda: bump(x, math.copysign(1.0, model.sign)), setter(model, "sign", -0.0)


@replayed
def enum_and_match(x):
    mode = enum.IntFlag("Mode", "A B")

    @dataclasses.dataclass
    class Options:
        flags: int

    options = Options(mode.A)

    def step():
        match options:
            case Options(flags) if flags & mode.B:
                bump(x, 5.0)
            case _:
                bump(x)

    return step, setter(options, "flags", mode.A | mode.B)


@replayed
def namedtuple_and_replace(x):
    pair = collections.namedtuple("Pair", "array gain")
    options = dataclasses.make_dataclass("Options", ["pair", "unused"])(pair(x, 1.0), 0)
    return lambda: bump(*dataclasses.replace(options, unused=1).pair), setter(options, "pair", pair(x, 5.0))


@replayed
def shallow_copy(x):
    model = type("Model", (), {})()
    model.gain = 1.0
    return lambda: bump(x, copy.copy(model).gain), setter(model, "gain")


@replayed
def weak_reference(x):
    model = type("Model", (), {"gain": 1.0})()
    ref, table = weakref.ref(model), weakref.WeakKeyDictionary({model: 1.0})
    return lambda: bump(x, ref().gain * table[model]), lambda: table.update({model: 5.0})


@replayed
def environment_variable(x):
    os.environ["GRAPHCAP_TEST_GAIN"] = "1"
    return lambda: bump(x, float(os.environ["GRAPHCAP_TEST_GAIN"])), lambda: os.environ.update(GRAPHCAP_TEST_GAIN="5")


@replayed
def cleared_lru_cache(x):
    source = [1.0]
    gain = functools.lru_cache(lambda key, scale: source[0] * scale)
    return lambda: bump(x, gain("a", scale=2)), lambda: (source.insert(0, 5.0), gain.cache_clear())


@replayed
def thread_local(x):
    local = threading.local()
    local.gain = 1.0
    return lambda: bump(x, local.gain), setter(local, "gain")


@replayed
def vector_edited_in_place(x):
    v = wp.vec3(1.0, 0.0, 0.0)
    return lambda: wp.launch(add_vector, 1, [x, v * 2.0]), lambda: v.__setitem__(1, 1.0)


@replayed
def struct_field(x):
    p = Params()
    p.gain, p.source = 1.0, full(1)
    return lambda: wp.launch(add_params, 1, [x, p]), setter(p, "gain")


@replayed
def vector_inside_a_struct(x):
    p = Params()
    p.source = full(1)
    return lambda: wp.launch(add_params, 1, [x, p]), lambda: p.offset.__setitem__(0, 5.0)


@replayed
def struct_written_by_the_step(x):
    p, model = Params(), Space(gain=1.0, source=full(1))

    def step():
        p.gain, p.source = model.gain, model.source
        p.offset[0] = 2.0
        wp.launch(add_params, 1, [x, p])

    return step, lambda: (setter(model, "gain")(), setter(p, "gain", 0.0)()), lambda: (p.gain, p.offset[0])


@replayed
def recorded_launch(x):
    command = wp.launch(add, 1, [x, 1.0], record_cmd=True)
    return command.launch, lambda: command.set_param_at_index(1, 5.0)


@replayed
def numpy_on_scalars(x):
    model = Space(gain=np.float32(4.0), table=np.zeros((2, 3)))
    return lambda: bump(x, float(np.sqrt(model.gain)) * model.table.shape[0]), setter(model, "table", np.zeros((4, 3)))


@replayed
def aliasing_appears(x):
    a, holder = Space(gain=1.0), Space(b=Space(gain=1.0))

    def step():
        a.gain = 3.0
        bump(x, holder.b.gain)
        a.gain = 1.0

    return step, setter(holder, "b", a)


@replayed
def rotated_ring(x):
    ring = collections.deque([zeros(), zeros(), zeros()])

    def step():
        wp.launch(plus_one, 1, [ring[0], ring[1]])
        ring.rotate(-1)

    return step, lambda: ring[0].fill_(50.0), lambda: [value(array) for array in ring]


@replayed
def swaps_in_containers_and_cells(x):
    pair, table, a, b = [zeros(), full(1)], {"a": 1, "b": 2}, 1.0, 2.0

    def step():
        nonlocal a, b
        wp.launch(add_array, 1, [x, pair[0]])
        pair.reverse()
        table["a"], table["b"], a, b = table["b"], table["a"], b, a

    return step, lambda: None, lambda: (value(pair[0]), dict(table), a, b)


@replayed
def flag_that_the_caller_resets(x):
    model = Space(dirty=True, gone=1)

    def step():
        bump(x)
        model.dirty = False
        model.info = {"shape": [x.shape], "v": wp.vec2(1.0, 2.0)}

    def look():
        seen = (model.dirty, model.info["shape"][:], list(model.info["v"]))
        model.dirty, model.info["v"][0] = True, 9.0
        model.info["shape"].clear()
        return seen

    return step, lambda: None, look


@replayed
def global_counter(x):
    globals()["COUNT"] = 0

    def step():
        global COUNT
        bump(x)
        COUNT += 2

    return step, lambda: globals().update(COUNT=100), lambda: COUNT


@replayed
def new_array_stored_on_self(x):
    model, kept = Space(), []

    def step():
        bump(x)
        model.previous = wp.clone(x)

    return step, lambda: None, lambda: (kept.append(model.previous), [value(array) for array in kept])


@replayed
def returned_object(x):
    result = dataclasses.make_dataclass("Result", ["obs", "done"], slots=True)
    kept = []
    return lambda: (bump(x), kept, result(wp.clone(x), False))[2].done, lambda: None


@replayed
def context_managers_and_quiet_logging(x):
    model, log = Space(gain=1.0), logging.getLogger("quiet")

    @contextlib.contextmanager
    def doubled():
        model.gain *= 2
        try:
            yield
        finally:
            model.gain /= 2

    def step():
        with doubled(), wp.ScopedDevice(x.device), wp.ScopedTimer("off", active=False), contextlib.suppress(KeyError):
            log.debug("gain %s", model.gain)
            bump(x, model.gain)
            {}["missing"]

    return step, setter(model, "gain"), lambda: model.gain


@replayed
def tape_that_lives_in_the_step(x):
    a, b = wp.full(1, 2.0, requires_grad=True), wp.zeros(1, requires_grad=True)

    def step():
        with wp.Tape() as tape:
            wp.launch(plus_one, 1, [a], [b])
        tape.backward(b)
        wp.launch(add_array, 1, [x, a.grad])
        tape.zero()

    return step, lambda: None


@replayed
def warp_utilities(x):
    numbers, scanned, total = full(1, 8), zeros(8), zeros()

    def step():
        wp.utils.array_scan(numbers, scanned)
        scanned[::2].fill_(2.0)
        wp.copy(numbers[:4], scanned[1::2])
        wp.utils.array_sum(scanned, out=total)
        wp.launch(add_array, 1, [x, total])
        numbers[:4].fill_(1.0)

    return step, lambda: numbers.fill_(3.0)


@replayed
def fills_of_every_width(x):
    arrays = [
        wp.zeros(37, dtype=t)[1:] for t in (wp.uint8, wp.int16, wp.int32, wp.float64, wp.vec3, wp.mat44, wp.mat44d)
    ]
    copies, model = [wp.zeros_like(array) for array in arrays], Space(n=3)

    def step():
        for array, other in zip(arrays, copies, strict=True):
            wide = hasattr(array.dtype, "_length_")
            array.fill_(array.dtype(*range(model.n, model.n + array.dtype._length_)) if wide else model.n)
            wp.copy(other, array, 1, 0, 33)
            array[:5].zero_()

    return step, setter(model, "n", 7), lambda: [array.numpy().tolist() for array in arrays + copies]


@replayed
def graph_of_the_users_own(x):
    bump(x)
    with wp.ScopedCapture() as capture:
        bump(x, 10.0)
    return lambda: (bump(x), wp.capture_launch(capture.graph), bump(x)), lambda: None


@replayed
def branch_on_is_capturing(x):
    return lambda: bump(x, 5.0 if x.device.is_capturing else 1.0), lambda: None


@replayed
def random_draws(x):
    rng, generator = random.Random(1), np.random.default_rng(1)
    return lambda: bump(x, rng.randint(0, 9) + float(generator.integers(9))), lambda: None


@replayed
def global_random_state(x):
    np.random.seed(1)
    return lambda: bump(x, float(np.random.randint(9))), lambda: None


@replayed
def iterator(x):
    counter = itertools.count()
    return lambda: bump(x, float(next(counter))), lambda: None


@not_replayed
def iterator_inside_a_list(x):
    sources = [itertools.count()]
    return lambda: bump(x, float(sum(map(next, sources)))), lambda: None


@replayed
def generator_in_a_loop(x):
    numbers = (float(n) for n in range(999))

    def step():
        for number in numbers:
            bump(x, number)
            break

    return step, lambda: None


@replayed
def numpy_array(x):
    gains = np.ones(2)
    return lambda: bump(x, float(gains[0])), lambda: gains.fill(5.0)


@replayed
def numpy_array_given_to_warp(x):
    gravity = np.ones(3)
    return lambda: wp.launch(add_vector, 1, [x, wp.vec3(gravity)]), lambda: gravity.fill(5.0)


@not_replayed
def numpy_arrays_through_an_iterator(x):
    table = {"a": np.ones(1)}
    return lambda: bump(x, float(sum(table.values())[0])), lambda: table["a"].fill(5.0)


@replayed
def assigned_from_numpy(x):
    staging, source = zeros(), np.ones(1, dtype=np.float32)
    return lambda: (staging.assign(source), wp.launch(add_array, 1, [x, staging])), lambda: source.fill(5.0)


@replayed
def printing(x):
    out = io.StringIO()
    return lambda: (bump(x), print("step", file=out)), lambda: None, out.getvalue


@not_replayed
def growing_log(x):
    log = []
    return lambda: (bump(x), log.append(len(log))), lambda: None, lambda: log[:]


@not_replayed
def queue_and_lock(x):
    messages, lock = queue.Queue(), threading.Lock()

    def step():
        with lock:
            bump(x)
        messages.put(1)

    return step, lambda: None, messages.qsize


@not_replayed
def launch_from_another_thread(x):
    def step():
        bump(x)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(wp.launch, add_array, 1, [x, x]).result()
        bump(x, -1.5)

    return step, lambda: None


@replayed
def class_read_through_vars(x):
    scales = type("Scales", (), {"gain": 1.0})
    return lambda: bump(x, vars(scales)["gain"]), setter(scales, "gain")


@replayed
def class_namespace_listed(x):
    scales = type("Scales", (), {"gain": 1.0})
    total = lambda: sum(item for item in scales.__dict__.values() if type(item) is float)  # noqa: E731
    return lambda: bump(x, total()), setter(scales, "another")


@replayed
def defaults_replaced(x):
    def gain(first=1.0, *, second=1.0):
        return first + second

    def change():
        gain.__defaults__, gain.__kwdefaults__["second"] = (2.0,), 3.0

    return lambda: bump(x, gain()), change


def looked_up(make, find):
    def case(x):
        active, model = [make()], Space(chosen=make())
        return lambda: bump(x, 1.0 + find(model.chosen, active)), setter(model, "chosen", active[0])

    case.__name__ = f"{type(make()).__name__}_looked_up_{len(REPLAYED)}"
    replayed(case)


SHARED = np.zeros(1, np.float32)
looked_up(lambda: lambda: 1, lambda item, items: item in items)
looked_up(lambda: lambda: 1, lambda item, items: len({item, items[0]}))
looked_up(lambda: wp.array(SHARED, copy=False, device="cpu"), lambda item, items: items.count(item))
looked_up(threading.Lock, lambda item, items: len({item: 0, items[0]: 0}))


@replayed
def address_in_a_text(x):
    model = Space(part=type("Part", (), {})())
    parts = [model.part, type(model.part)()]
    return lambda: (bump(x), f"{model.part}")[1] == repr(parts[0]), setter(model, "part", parts[1])


@replayed
def virtual_subclass(x):
    kind, model = abc.ABCMeta("Kind", (), {}), type("Model", (), {})()
    return lambda: bump(x, 1.0 + isinstance(model, kind)), lambda: kind.register(type(model))


@replayed
def array_pointed_elsewhere(x):
    first, second = zeros(), zeros()
    window = wp.array(ptr=first.ptr, dtype=float, shape=1)
    return lambda: window.fill_(2.0), setter(window, "ptr", second.ptr), lambda: (value(first), value(second))


@replayed
def proxy_of_a_dict_that_the_step_counts_in(x):
    counts = {"calls": 0}
    shown = types.MappingProxyType(counts)

    def step():
        counts["calls"] += 1
        bump(x, float(shown["calls"]))

    return step, lambda: None


@not_replayed
def new_class_that_is_kept(x):
    made = []

    def step():
        class Record:
            pass

        bump(x)
        made[:] = [*made[-1:], Record]

    return step, lambda: None, lambda: len(set(made))


@replayed
def counter_that_is_returned(x):
    model = Space(n=0)

    def step():
        bump(x)
        model.n += 1
        return model.n

    return step, lambda: None


@not_replayed
def array_that_replaces_its_input(x):
    model = Space(state=zeros())

    def step():
        new = wp.empty_like(model.state)
        wp.launch(plus_one, 1, [model.state, new])
        model.state = new

    return step, lambda: None, lambda: value(model.state)


@replayed
def reduction_read_on_the_host(x):
    return lambda: (bump(x), float(wp.utils.array_sum(x)))[1], lambda: None


def history(case, decorate):
    x = zeros()
    step, change, *look = case(x)
    step, seen = decorate(step), []
    for number in range(24):
        if number == 12:
            change()
        seen.append((step(), value(x), [see() for see in look]))
    return seen, step


@pytest.mark.parametrize("fewest_checks", [10**9, 0], ids=["plain", "shortcut"])
@pytest.mark.parametrize("case", REPLAYED, ids=lambda case: case.__name__)
def test_replays_like_eager(device, case, fewest_checks, monkeypatch):
    monkeypatch.setattr(shortcut, "FEWEST_CHECKS", fewest_checks)
    expected, _ = history(case, lambda step: step)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", graphcap.RecaptureWarning)
        seen, step = history(case, graphcap.captured)
    assert seen == expected
    assert graphcap.stats(step).replays >= 18


@pytest.mark.parametrize("case", NOT_REPLAYED, ids=lambda case: case.__name__)
def test_follows_like_eager(device, case):
    expected, _ = history(case, lambda step: step)
    seen, step = history(case, graphcap.captured)
    assert seen == expected
    assert graphcap.stats(step).follows >= 17
    assert graphcap.stats(step).replays == 0
    assert graphcap.stats(step).reason
