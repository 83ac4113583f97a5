"""Host calls are made again by a replay: once, in order, and with the body skipped."""

import contextlib
import datetime
import io
import itertools
import logging
import random
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
from support import add, add_array, bump, full, repeat, scale, twins, value, zeros

import graphcap
from graphcap._trace.takeover import locks


def with_state(body):
    def make():
        s = SimpleNamespace(x=zeros(4), y=zeros(4), n=0, last=None, seen=[])
        return lambda: body(s), lambda step, number: step(), s

    return make


def timer(s):
    with wp.ScopedTimer("step", print=False, synchronize=True):
        bump(s.x)
    began = time.perf_counter()
    return time.perf_counter() >= began, len(datetime.datetime.now().strftime("%H:%M"))


def printing(s):
    s.n += 1
    print("before", s.n, sep="-")
    bump(s.x)
    print(f"frame {s.n:03d}: {s.x.numpy()[0]:.2f} %d" % s.n, flush=True)


def python_draws(s):
    bump(s.x, random.random() + random.gauss(0.0, 1.0))
    return random.randint(0, 9)


def numpy_draws(s):
    s.y.assign(np.random.rand(4).astype(np.float32))
    wp.launch(add_array, 4, [s.x, s.y])
    return np.random.uniform(size=2)


def branch_on_a_read_back(s):
    bump(s.x)
    if (seen := float(s.x.numpy()[0])) > 6:
        s.x.zero_()
        bump(s.y, seen)
        s.last = seen
    return seen


def history(s):
    bump(s.x)
    s.seen.append(s.x.numpy().sum().item())


def reduction(s):
    bump(s.x)
    wp.launch(scale, 4, [s.y, 1.0 / wp.utils.array_sum(s.x)])
    bump(s.y)


def launch_of_any_size(s):
    bump(s.y)
    wp.launch(add, 1 + int(s.y.numpy()[0]) % 4, [s.x, 1.0])


def temporary_across_a_branch(s):
    fresh = wp.clone(s.x)
    bump(fresh, 2.0)
    if random.random() < 0.3:
        bump(fresh, 0.5)
    wp.copy(s.x, fresh)


def indices_from_numpy(s):
    bump(s.x, random.random())
    total = 0.0
    for index in np.flatnonzero(np.random.rand(4) < 0.5):
        total += s.x.numpy()[index]
    return float(total)


def error_that_is_caught(s):
    with contextlib.suppress(KeyError):
        bump(s.x, random.random())
        raise KeyError
    bump(s.y)


@pytest.mark.parametrize(
    "body",
    [
        *(timer, printing, python_draws, numpy_draws, branch_on_a_read_back, history, reduction, launch_of_any_size),
        *(temporary_across_a_branch, indices_from_numpy, error_that_is_caught),
    ],
)
def test_replays_like_eager(device, body):
    twins(with_state(body), 120)


def counting():
    number = 0
    while True:
        number += 1
        yield number * 0.5


def noise(generator):
    while True:
        yield generator.random()


ITERATORS = {
    "count": lambda: itertools.count(0.5),
    "cycle": lambda: itertools.cycle([1.0, 2.0, 4.0]),
    "list": lambda: iter([float(number) for number in range(200)]),
    "generator": counting,
    "expression": lambda: (0.25 * number for number in range(1000)),
    "draws": lambda: noise(random.Random(4)),
}


@pytest.mark.parametrize("kind", ITERATORS)
@pytest.mark.parametrize("by_loop", [False, True])
def test_an_older_iterator(device, kind, by_loop):
    def make():
        x, numbers = zeros(), ITERATORS[kind]()

        def loop():
            for number in numbers:
                bump(x, number)
                break

        return loop if by_loop else lambda: bump(x, next(numbers)), lambda step, number: step(), x

    twins(make)


def test_an_iterator_that_runs_out(device):
    def make():
        x, numbers = zeros(), iter(range(58))
        return lambda: (bump(x), bump(x, float(next(numbers)))), lambda step, number: step(), x

    twins(make, bodies=2)


def test_a_generator_that_changes_the_steps_state_keeps_its_python(device):
    def make():
        s = SimpleNamespace(x=zeros(), gain=0.0)

        def ramp():
            while True:
                s.gain += 1.0
                yield 1.0

        numbers = ramp()
        return lambda: bump(s.x, next(numbers) * s.gain), lambda step, number: step(), s

    assert graphcap.stats(twins(make, bodies=20)).follows >= 50


def test_a_generator_that_reads_what_the_step_writes_keeps_its_python(device):
    def make():
        x, gain = zeros(), 0.0

        def gains():
            while True:
                yield gain

        def body():
            nonlocal gain
            gain = 2.0
            bump(x, next(numbers))
            gain = 0.0

        numbers = gains()
        return body, lambda step, number: step(), x

    assert graphcap.stats(twins(make, bodies=20)).follows >= 50


class Lines(logging.Handler):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def emit(self, record):
        self.state.seen.append((record.getMessage(), record.funcName, record.lineno, self.state.n))


@pytest.mark.parametrize("level", [logging.DEBUG, logging.ERROR])
def test_logging_reaches_each_handler_with_the_state_of_that_moment(device, level):
    def make():
        s, text = SimpleNamespace(x=zeros(), n=0, last=None, seen=[]), io.StringIO()
        logger, stream = logging.Logger("sim", level), logging.StreamHandler(text)
        stream.setFormatter(logging.Formatter("%(name)s:%(lineno)d %(levelname)s %(message)s"))
        logger.addHandler(stream), logger.addHandler(Lines(s))

        def body():
            bump(s.x)
            s.n += 1
            logger.info("step %d reached %.1f", s.n, s.x.numpy()[0])
            s.n += 1

        return body, lambda step, number: (step(), text.getvalue()), s

    twins(make)


def test_logging_with_the_time_and_a_file(device, tmp_path, caplog):
    logger, x = logging.getLogger("a simulator"), zeros()
    handler = logging.FileHandler(tmp_path / "log")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.addHandler(handler)

    @graphcap.captured
    def step():
        bump(x)
        logger.warning("at %d", int(value(x)))

    try:
        for _ in range(40):
            step()
    finally:
        logger.removeHandler(handler), handler.close()
    assert [line.split(" ", 2)[2] for line in (tmp_path / "log").read_text().splitlines()] == caplog.messages
    assert caplog.messages == [f"at {number}" for number in range(1, 41)]
    assert all(a.created < b.created for a, b in itertools.pairwise(caplog.records))
    assert graphcap.stats(step).replays >= 30, graphcap.explain(step)


def test_printing_to_a_file_written_in_python(device):
    class Tee:
        def __init__(self, state):
            self.state = state

        def write(self, text):
            self.state.seen.append((text, self.state.n))

    def make():
        s = SimpleNamespace(x=zeros(), n=0, seen=[])
        file = Tee(s)

        def body():
            s.n += 1
            bump(s.x)
            print("frame", s.n, value(s.x), file=file, sep=", ")

        return body, lambda step, number: step(), s

    twins(make)


def test_another_stdout_is_printed_to(device):
    x, files = zeros(), [io.StringIO() for _ in range(30)]
    step = graphcap.captured(lambda: (bump(x), print(value(x))))
    for file in files:
        with contextlib.redirect_stdout(file):
            step()
    assert [file.getvalue() for file in files] == [f"{float(number)}\n" for number in range(1, 31)]
    assert graphcap.stats(step).replays >= 26


def test_nvtx_ranges(device):
    nvtx = pytest.importorskip("nvtx")

    def body(s):
        with nvtx.annotate("physics"):
            bump(s.x)

    twins(with_state(body))


def test_a_handler_that_changes_state_under_its_lock_keeps_the_python(device):
    class Counting(logging.Handler):
        def emit(self, record):
            record.args[0].n += 1

    logger = logging.Logger("sim")
    logger.addHandler(Counting())

    def body(s):
        logger.error("%s", s)
        bump(s.x)

    assert "holds a lock" in graphcap.stats(twins(with_state(body), bodies=20)).reason


def test_an_interrupted_replay_lets_go_of_a_handlers_lock(device, monkeypatch):
    class Interrupting(list):
        def __iadd__(self, taken):
            self.extend(taken)
            raise KeyboardInterrupt

    logger, x, handler = logging.Logger("sim"), zeros(), logging.StreamHandler(io.StringIO())
    logger.addHandler(handler)
    step = graphcap.captured(lambda: (bump(x), logger.error("at %f", value(x))))
    repeat(step, 6)
    replays = graphcap.stats(step).replays
    monkeypatch.setattr(locks.held, "locks", Interrupting())
    with pytest.raises(KeyboardInterrupt):
        step()
    assert (handler.lock._is_owned(), graphcap.stats(step).replays) == (False, replays + 1)


def test_numpy_in_and_out(device):
    def make():
        x, staged = zeros(2), zeros(2)

        def body(action):
            staged.assign(np.clip(action, -1, 20))
            wp.launch(add_array, 2, [x, staged])
            action[0] = -1
            return x.numpy().copy()

        def call(step, number):
            action = np.array([number, 1], np.float32)
            return step(action), action

        return body, call, x

    twins(make)


def test_a_copy_to_pinned_memory_with_an_event(cuda):
    def make():
        x, host, event = zeros(), wp.zeros(1, device="cpu", pinned=True), wp.Event()

        def body():
            bump(x)
            wp.copy(host, x)
            wp.record_event(event)
            bump(x)
            wp.synchronize_event(event)
            return float(host.numpy()[0])

        return body, lambda step, number: step(), x

    twins(make)


def test_a_native_property_is_read_again(device):
    def make():
        x, file = zeros(), io.BytesIO()

        def call(step, number):
            if number == 20:
                file.close()
            step()

        return lambda: (bump(x, 2.0 + file.closed), bump(x, 1.0 + file.closed)), call, x

    twins(make)


@pytest.mark.parametrize("raises_at", [5, 45])
def test_a_host_call_that_raises_leaves_what_came_before(device, raises_at):
    def make():
        s = SimpleNamespace(x=full(raises_at), y=zeros(), n=0)

        def body():
            s.n += 1
            print("tick")
            bump(s.x, -1.0)
            try:
                bump(s.y, 1.0 / value(s.x))
            finally:
                bump(s.y, random.random())
            s.n += 10

        return body, lambda step, number: step(), s

    twins(make, bodies=1)


def test_a_branch_first_taken_on_call_10_000(device):
    x, y, draws = zeros(), zeros(), random.Random(0)

    @graphcap.captured
    def step():
        bump(x)
        number = draws.random()
        if value(x) == 10_000:
            bump(y, 7.0)
        return number

    results, plain = [step() for _ in range(10_010)], random.Random(0)
    assert results == [plain.random() for _ in results]
    assert (value(x), value(y), graphcap.stats(step).replays) == (10_010, 7, 10_007)


def test_verify_makes_each_host_call_once(device):
    def make():
        body, _, state = with_state(printing)()

        def call(step, number):
            with graphcap.verify() if number > 30 else contextlib.nullcontext():
                return step()

        return body, call, state

    twins(make)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (lambda s: bump(s.x, s.gain + 0 * len(s.x.numpy())), "\\+ would get other arguments"),
        (lambda s: (print(), bump(s.x, s.gain)), "kernel add would get other arguments"),
        (lambda s: (bump(s.x), print(s.gain)), "print would get other arguments"),
        (lambda s: (s.gain > 1 and bump(s.x), value(s.x)), "did not reach numpy"),
    ],
)
def test_verify_catches_a_wrong_ignore(device, body, named):
    step, s = graphcap.captured(body, ignore=["s.gain"]), SimpleNamespace(x=zeros(), gain=1.0)
    with graphcap.verify():
        for _ in range(6):
            step(s)
        assert graphcap.stats(step).replays >= 3
        s.gain = 2.0
        with pytest.raises(graphcap.VerificationError, match=named):
            step(s)


OFFSET = 1.0


@wp.func
def offset():
    return OFFSET


def test_a_kernel_that_is_defined_on_each_call(device, monkeypatch):
    def make():
        s = SimpleNamespace(x=zeros(), gain=2.0)
        monkeypatch.setitem(globals(), "OFFSET", 1.0)

        def body():
            gain = s.gain

            @wp.kernel(module="unique", enable_backward=False)
            def push(x: wp.array(dtype=float)):
                x[0] += wp.static(gain) + offset()

            wp.launch(push, 1, [s.x])

        def call(step, number):
            s.gain = 2.0 if number < 10 else 3.0
            monkeypatch.setitem(globals(), "OFFSET", 1.0 if number < 20 else 5.0)
            step()

        return body, call, s

    with warnings.catch_warnings(action="ignore", category=graphcap.RecaptureWarning):
        twins(make)
