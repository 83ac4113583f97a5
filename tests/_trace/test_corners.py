"""Python's less usual corners. Each case is run plainly and decorated: the histories agree, in the stated modes."""

import collections
import contextlib
import enum
import functools
import gc
import itertools
import operator
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import warp as wp
from support import add, add_array, add_while_below, assert_modes, bump, flag, full, repeat, square, value, zeros

import graphcap

pytestmark = pytest.mark.filterwarnings("ignore::graphcap.GraphcapWarning")


class Plain:
    def __init__(self, **fields):
        self.__dict__.update(fields)


class AttrDict(dict):
    __getattr__ = dict.get
    __setattr__ = dict.__setitem__


def setter(owner, name, new=5.0):
    return lambda: setattr(owner, name, new)


def history(case, decorate):
    x = zeros()
    step, change, *look = case(x)
    step, seen = decorate(step), []
    for number in range(16):
        if number == 8 and change:
            change()
        seen.append((step(), value(x), [see() for see in look]))
    return seen, step


def compare(case, modes):
    seen, step = history(case, graphcap.captured)
    assert seen == history(case, lambda step: step)[0]
    assert_modes(step, **modes)


def like_eager(**modes):
    def decorate(case):
        def test(device):
            compare(case, modes)

        return test

    return decorate


def like_eager_on_the_cpu(**modes):
    def decorate(case):
        def test():
            with wp.ScopedDevice("cpu"):
                compare(case, modes)

        return test

    return decorate


replays = like_eager(eager=1, captures=1, replays=14)
captures_the_change = like_eager(eager=1, captures=2, replays=13)


# Tapes


@like_eager(eager=2, captures=1, follows=13, reason="records on a wp.Tape")
def test_tape_that_outlives_the_step(x):
    tape = wp.Tape()
    a, loss = (wp.full(1, 3.0, requires_grad=True) for _ in range(2))

    def forward():
        with tape:
            wp.launch(square, 1, [a], [loss])

    def gradient():
        tape.backward(loss)
        found = value(a.grad)
        tape.reset()
        return found

    return forward, None, gradient


# Special methods and getters that are written in C


@captures_the_change
def test_attrdict_read(x):
    config = AttrDict(gain=1.0)
    return lambda: bump(x, config.gain), setter(config, "gain")


@like_eager(eager=2, captures=3, follows=11, reason=r"on call after call, state\['frame'\]")
def test_attrdict_write(x):
    state = AttrDict(frame=0)

    def step():
        bump(x)
        state.frame += 1

    return step, None, lambda: state.frame


@captures_the_change
def test_property_of_attrgetter(x):
    class Model(Plain):
        gain = property(operator.attrgetter("_gain"))

    model = Model(_gain=1.0)
    return lambda: bump(x, model.gain), setter(model, "_gain")


@like_eager(eager=1, captures=3, replays=12)
def test_property_of_lru_cache(x):
    class Model(Plain):
        @property
        @functools.cache
        def gain(self):
            return self._gain

    model = Model(_gain=1.0)
    return lambda: bump(x, model.gain), lambda: (setattr(model, "_gain", 5.0), Model.gain.fget.cache_clear())


@replays
def test_returned_attrdict_raises_nothing(x):
    class Observation(dict):
        def __getattr__(self, name):
            return self[name]

    return lambda: (bump(x), Observation(done=False)), None


@replays
def test_returned_dict_that_is_its_own_namespace(x):
    class Bunch(dict):
        def __init__(self, **fields):
            super().__init__(**fields)
            self.__dict__ = self

    sim = Plain()

    def step():
        bump(x)
        sim.info = Bunch(reward=1)

    def look():
        sim.info.reward = 2
        return sim.info["reward"]

    return step, None, look


# Values that reach C code unseen


@captures_the_change
def test_filter_in_a_for_loop(x):
    bodies = [Plain(contacts=[])]

    def step():
        for _ in filter(lambda body: body.contacts, bodies):
            bump(x)

    return step, lambda: bodies[0].contacts.append(1)


@captures_the_change
def test_chain_over_a_generator_in_a_for_loop(x):
    groups = [Plain(gains=[1.0])]

    def step():
        for gain in itertools.chain.from_iterable(group.gains for group in groups):
            bump(x, gain)

    return step, lambda: groups[0].gains.append(5.0)


@like_eager(eager=2, captures=1, follows=13, reason="reads the NumPy array gain.numbers")
def test_array_protocol_under_an_operator(x):
    class Quantity(Plain):
        def __array__(self, dtype=None, copy=None):
            return self.numbers

    gain = Quantity(numbers=np.ones(1))
    return lambda: bump(x, float((np.array([1.0]) * gain)[0])), lambda: gain.numbers.fill(5.0)


@like_eager(eager=2, captures=1, follows=13, reason="calls str.format")
def test_str_format_reads_attributes(x):
    sim = Plain(frame=0)

    def step():
        bump(x)
        sim.frame += 1
        return "frame {0.frame}".format(sim)  # noqa: UP032

    return step, None


@captures_the_change
def test_mutable_value_of_an_enum(x):
    class Material(enum.Enum):
        STEEL = {"density": 1.0}

    return lambda: bump(x, Material.STEEL.value["density"]), lambda: Material.STEEL.value.update(density=5.0)


def test_buffer_for_each_thread(device):
    buffers = collections.defaultdict(zeros)
    step = graphcap.captured(lambda: bump(buffers[threading.get_ident()]))
    repeat(step, 5)
    thread = threading.Thread(target=repeat, args=(step, 5))
    thread.start()
    thread.join()
    assert [value(buffer) for buffer in buffers.values()] == [5, 5]
    assert_modes(step, eager=1, captures=3, replays=6)


def test_torch_grad_mode_without_a_torch_op(device):
    torch = pytest.importorskip("torch")
    x = zeros()
    step = graphcap.captured(lambda: bump(x, 1.0 if torch.is_grad_enabled() else 5.0))
    repeat(step, 5)
    with torch.no_grad():
        repeat(step, 5)
    assert value(x) == 30
    assert_modes(step, eager=1, captures=2, replays=7)


# NumPy memory that is made in the step


@like_eager_on_the_cpu(eager=1, captures=1, replays=14)
def test_numpy_view_taken_before_the_first_launch(x):
    def step():
        view = x.numpy()
        bump(x)
        view[0] *= 2.0

    return step, None


@like_eager_on_the_cpu(eager=1, captures=1, replays=14)
def test_new_numpy_array_as_an_output(x):
    def step():
        out = np.zeros(1, np.float32)
        wp.launch(add, 1, [out, 1.0])
        return float(out[0])

    return step, None


@like_eager_on_the_cpu(eager=1, captures=1, replays=14)
def test_new_numpy_array_as_an_input(x):
    def step():
        amount = np.zeros(1, np.float32)
        for k in range(3):
            amount[0] = k
            wp.launch(add_array, 1, [x, amount])

    return step, None


@like_eager_on_the_cpu(eager=1, captures=1, replays=14)
def test_new_numpy_array_wrapped_without_a_copy(x):
    def step():
        out = np.zeros(1, np.float32)
        bump(wp.array(out, copy=False))
        return float(out[0])

    return step, None


# Conditional bodies


@like_eager(eager=1, captures=2, replays=13)
def test_cached_array_first_made_in_a_branch_that_is_not_taken(x):
    taken = flag(0)
    constant = functools.cache(lambda: full(3))
    return lambda: wp.capture_if(taken, lambda: wp.launch(add_array, 1, [x, constant()])), lambda: taken.fill_(1)


@like_eager(eager=13, captures=3, reason="profile.calls|in a conditional body")
def test_cleanup_in_an_abandoned_body(x):
    taken, profile = flag(1), Plain(calls=0)

    @contextlib.contextmanager
    def section():
        try:
            yield
        finally:
            profile.calls += 1

    def body():
        with section():
            bump(x)
            x.numpy()

    return lambda: wp.capture_if(taken, body), None, lambda: profile.calls


def in_a_loop(make_body):
    active, count = flag(), zeros()

    @graphcap.bounded_loop(10, active=active)
    def iterate(body):
        body()
        wp.launch(add_while_below, 1, [count, 3.0, active])

    def step():
        active.fill_(1)
        count.zero_()
        iterate(make_body())

    return step, None


@like_eager(eager=15, captures=1, reason="advances an iterator in a conditional body")
def test_outer_iterator_in_a_body_that_also_enumerates(x):
    def make_body():
        numbers = itertools.count(1)

        def body():
            for _, array in enumerate([x]):
                bump(array, float(next(numbers)))

        return body

    return in_a_loop(make_body)


@like_eager(eager=15, captures=1, reason="the result of zeros .* in a conditional body")
def test_numpy_out_in_a_body(x):
    def make_body():
        t = np.zeros(1)
        return lambda: bump(x, float(np.add(t, 1, out=t)[0]))

    return in_a_loop(make_body)


# What the step makes and keeps


@like_eager(eager=1, captures=3, replays=12)
def test_address_of_a_new_array(x):
    sim = Plain(buffer=None)

    def step():
        if sim.buffer is None:
            sim.buffer = full(2)
            sim.address = sim.buffer.ptr
        wp.launch(add_array, 1, [x, sim.buffer])

    return step, setter(sim, "buffer", None), lambda: sim.address == sim.buffer.ptr


@like_eager(eager=1, captures=3, replays=12)
def test_id_of_a_new_array_as_a_key(x):
    sim = Plain(buffer=None)

    def step():
        if sim.buffer is None:
            sim.buffer = full(2)
            sim.gains = {id(sim.buffer): 1.0}
        bump(x, sim.gains[id(sim.buffer)])

    return step, setter(sim, "buffer", None)


@replays
def test_new_token_on_every_call(x):
    sim, tokens = Plain(), set()

    def step():
        bump(x)
        sim.version = object()

    return step, None, lambda: tokens.add(sim.version) or len(tokens)


# Smaller gaps in the guards


@captures_the_change
def test_identity_of_two_lists(x):
    sim = Plain(a=[1], b=[1])
    return lambda: bump(x, 1.0 if sim.a is sim.b else 5.0), lambda: setattr(sim, "b", sim.a)


@captures_the_change
def test_identity_of_closures_of_one_factory(x):
    first, second = ((lambda k: lambda: k)(k) for k in range(2))
    sim = Plain(law=second)
    return lambda: bump(x, 1.0 if sim.law is first else 5.0), setter(sim, "law", first)


@captures_the_change
def test_deque_of_another_length(x):
    sim = Plain(recent=collections.deque(maxlen=2))
    step = lambda: (bump(x), sim.recent.append(1))  # noqa: E731
    return step, setter(sim, "recent", collections.deque([1, 1], maxlen=5)), lambda: list(sim.recent)


@captures_the_change
def test_class_attribute_after_a_temporary_override(x):
    class Sim:
        gain = 1.0

    sim = Sim()

    def step():
        sim.gain = 3.0
        bump(x, sim.gain)
        del sim.gain
        bump(x, sim.gain)

    return step, setter(Sim, "gain")


@captures_the_change
def test_method_patched_between_super_and_its_owner(x):
    class Base:
        def gain(self):
            return 1.0

    class Middle(Base):
        pass

    class Sim(Middle):
        def gain(self):
            return super().gain()

    sim = Sim()
    return lambda: bump(x, sim.gain()), setter(Middle, "gain", lambda self: 5.0)


@like_eager(eager=1, captures=1, replays=14)
def test_counter_that_raises(x):
    sim = Plain(total=0, costs={})

    def step():
        bump(x)
        try:
            sim.total += sim.costs["step"]
        except KeyError:
            sim.total = 3

    return step, setter(sim, "total", 9), lambda: sim.total


@captures_the_change
def test_module_imported_again(x):
    def load(gain):
        sys.modules["found_settings"] = module = types.ModuleType("found_settings")
        module.gain = gain

    def step():
        import found_settings

        bump(x, found_settings.gain)

    load(1.0)
    return step, lambda: load(5.0)


# Leaks


def fail():
    raise ValueError


LEAKS = {
    "lru_cache_of_a_method": (lambda s: setattr(s, "f", functools.cache(s.gain)), lambda s: bump(s.x, s.f())),
    "branch_that_would_raise": (lambda s: setattr(s, "bad", flag(0)), lambda s: wp.capture_if(s.bad, fail)),
    "method_as_a_key": (lambda s: setattr(s, "table", {s.gain: 1.0}), lambda s: bump(s.x, s.table[s.gain])),
}


@pytest.mark.parametrize("name", LEAKS)
def test_instance_dies(device, name):
    prepare, work = LEAKS[name]

    class Sim:
        def gain(self):
            return 1.0

        @graphcap.captured
        def step(self):
            work(self)

    sim = Sim()
    sim.x = zeros()
    prepare(sim)
    repeat(sim.step, 5)
    if name == "branch_that_would_raise":
        assert_modes(sim.step, eager=4, captures=1, reason="raises ValueError in a conditional body")
    else:
        assert_modes(sim.step, eager=1, captures=1, replays=3)
    alive = weakref.ref(sim)
    del sim
    gc.collect()
    assert alive() is None


# Ordinary steps that ought to replay


@replays
def test_clock_with_a_numpy_dt_replays(x):
    sim = Plain(t=0.0, dt=np.float64(0.1))

    def step():
        bump(x)
        sim.t += sim.dt

    return step, None, lambda: sim.t


@replays
def test_counter_in_a_dict_replays(x):
    counts = {"steps": 0}

    def step():
        bump(x)
        counts["steps"] += 1

    return step, None, lambda: counts["steps"]


@replays
def test_weak_proxy_of_a_parent_replays(x):
    parent = Plain(gain=1.0)
    proxy = weakref.proxy(parent)
    return lambda: bump(x, proxy.gain), None, lambda: parent.gain
