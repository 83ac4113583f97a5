"""``host=`` has each replay make a call again, in its turn and exactly once."""

import collections
import contextlib
import ctypes
import hashlib
import io
import itertools
import types
import zlib

import numpy as np
import pytest
import warp as wp
from support import add_array, assert_modes, bump, flag, full, repeat, twins, value, zeros

import graphcap

pytestmark = pytest.mark.filterwarnings("ignore::graphcap.GraphcapWarning")

EMPTY = zlib.compress(b"")


class Box:
    """Calls whichever function the current twin has put into it."""

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def hosted(make, calls=30, **options):
    """Hold a stage against its plain function. ``make`` is given a callable to fill, which is in ``host=``."""
    box = Box()

    def both():
        step, state = make(box)
        return step, lambda step, number: step(), state

    return twins(both, calls, host=[box], **{"last": 8} | options)


RESULTS = {
    "a float": (lambda n: n / 2, float),
    "None": (lambda n: None, lambda got: float(got is None)),
    "a string": (lambda n: "x" * (n + 1), len),
    "a flag": (lambda n: n % 3 == 0, lambda got: 2.0 if got else 3.0),
    "None at times": (lambda n: n if n % 3 else None, lambda got: 0 if got is None else got),
    "a tuple": (lambda n: (n, (n * 2.0, "unit")), lambda got: got[0] + got[1][0]),
    "an array": (lambda n: np.arange(n + 1.0), lambda got: got.sum()),
    "a list": (lambda n: [1.0] * (n + 1), sum),
    "a dict": (lambda n: {"gain": n + 0.5, "more": {"bias": n}}, lambda got: got["gain"] + got["more"]["bias"]),
    "a Warp array": (lambda n: full(n), value),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_the_result_is_a_variable(device, kind):
    give, take = RESULTS[kind]

    def make(poll):
        x, numbers = zeros(), itertools.count()
        poll.function = lambda: give(next(numbers))

        def step():
            bump(x, float(take(got := poll())))
            return got

        return step, x

    hosted(make)


def test_it_is_made_once_and_in_order_with_the_device_work_across_side_exits(device):
    def make(note):
        x, seen, state = zeros(), [], types.SimpleNamespace(count=0)
        note.function = lambda array, count, *, tag: seen.append((value(array), count, tag)) or len(seen)

        def step():
            state.count += 1
            bump(x)
            if note(x, state.count, tag="first") % 7 == 0:
                bump(x, 10.0)
                note(x, [state.count, {"a": 1}][0], tag="rare")
            bump(x)
            note(x, 0, tag="last")

        return step, (x, seen)

    hosted(make, 40)


def test_a_native_function_can_fill_an_older_array(device):
    libc = ctypes.CDLL(None)
    libc.memset.argtypes, libc.memset.restype = [np.ctypeslib.ndpointer(), ctypes.c_int, ctypes.c_size_t], None

    def make():
        x, memory = zeros(), np.zeros(4, np.uint8)

        def step(number):
            libc.memset(memory, libc.abs(-number), 4)
            bump(x, float(memory.sum()))

        return step, lambda step, number: step(number), x

    twins(make, 30, last=8, host=[libc.memset, libc.abs])


@pytest.mark.parametrize("whose", ["its own", "the class's"])
def test_a_method_of_an_opaque_object(device, whose):
    x, digest, expected = zeros(), hashlib.sha256(), hashlib.sha256()
    owner = digest if whose == "its own" else type(digest)

    @graphcap.captured(host=[owner.update, owner.hexdigest])
    def step():
        bump(x)
        digest.update(b"step")
        return digest.hexdigest()

    for _ in range(6):
        expected.update(b"step")
        assert step() == expected.hexdigest()
    assert_modes(step, eager=1, captures=1, replays=4)


@pytest.mark.parametrize("is_caught", [False, True])
def test_an_exception_comes_once_and_in_its_turn(device, is_caught):
    def make(poll):
        x, calls, state = zeros(), [], types.SimpleNamespace(before=0, after=0)
        caught = ZeroDivisionError if is_caught else ()
        poll.function = lambda: calls.append(0) or 1 / (len(calls) != 9)

        def step():
            state.before += 1
            bump(x)
            try:
                bump(x, poll())
            except caught:
                bump(x, 100.0)
            state.after += 1

        return step, (x, calls, state)

    hosted(make)


def test_it_may_change_older_objects_that_the_step_does_not_read(device):
    def make(note):
        x, rows, recent, log = zeros(), [], collections.deque(maxlen=3), types.SimpleNamespace(total=0.0)

        def function(rows, recent, log, metrics):
            rows.append(dict(metrics)), recent.append(metrics["x"])
            log.total += metrics["x"]

        note.function = function
        return lambda: (bump(x), note(rows, recent, log, {"x": value(x)}))[1], (x, rows, list(recent), log)

    hosted(make)


@pytest.mark.parametrize("every", [1, 9])
@pytest.mark.parametrize("reads", ["before", "after"])
@pytest.mark.parametrize("what", ["an older list", "an older object", "a new list"])
def test_a_change_to_an_argument_is_seen(device, what, reads, every):
    def make(fill):
        x, numbers, older, state = zeros(), itertools.count(1), [0.0], types.SimpleNamespace(gain=0.0)

        def function(out):
            if (number := next(numbers)) % every == 0:
                out.__setitem__(0, float(number)) if type(out) is list else setattr(out, "gain", float(number))

        def step():
            out = {"an older list": older, "an older object": state, "a new list": [1.0]}[what]
            if reads == "before":
                bump(x, out[0] if type(out) is list else out.gain)
            fill(out)
            bump(x, out[0] if type(out) is list else out.gain)

        fill.function = function
        return step, (x, older, state)

    step = hosted(make, 20, bodies=8)
    assert every == 1 or graphcap.stats(step).replays


OBSTACLES = {
    "can reach state": lambda state, call: (setattr(state, "count", state.count + 1), call(state)),
    "keeps a list": lambda state, call: call(made := [1]) or made.append(2),
    "a function that a replay cannot": lambda state, call: call(lambda: state.count),
    "returns a dict": lambda state, call: call(None).update(count=call(None)["count"] + 1),
}


@pytest.mark.parametrize("words", OBSTACLES)
def test_what_a_replay_could_not_repeat_is_not_replayed(device, words):
    def make(call):
        x, state, kept, own = zeros(), types.SimpleNamespace(count=0), [], {"count": 0}
        uses = {types.SimpleNamespace: lambda got: kept.append(got.count), list: kept.append, type(None): lambda _: own}
        call.function = lambda got: uses.get(type(got), lambda got: kept.append(got()))(got)
        return lambda: (bump(x), OBSTACLES[words](state, call))[0], (x, kept, own)

    explanation = str(graphcap.explain(hosted(make, 10, bodies=8)))
    assert words in explanation
    assert explanation.count("[host-") == explanation.count("[host-function]") + explanation.count("[host-call]")


def test_a_call_in_a_conditional_body_is_made_as_often_as_the_body_runs(device):
    def make(note):
        x, active, calls = zeros(), flag(), []
        note.function = lambda: calls.append(0)

        @graphcap.bounded_loop(3, active="active")
        def iterate(active):
            bump(x), note()

        return lambda: iterate(active), (x, calls)

    hosted(make, 10, bodies=8)


def test_it_may_launch_kernels(device):
    def make(launch):
        x = zeros()
        launch.function = lambda gain: wp.launch(add_array, 1, [x, gain])
        return lambda: (bump(made := full(2)), launch(made), bump(x))[1], x

    hosted(make)


@pytest.mark.parametrize("trains", [False, True])
def test_it_may_take_keep_change_and_give_tensors(torch, device, trains):
    def make(call):
        weight, kept = torch.ones(4, device=wp.device_to_torch(device), requires_grad=trains), []

        def function(hidden, scratch):
            kept.append(hidden.detach())
            scratch.add_(len(kept))
            return hidden * len(kept), hidden.sum().item()

        def step():
            weight.grad = None
            hidden, scratch = (weight * 2).sin().cos().tanh(), weight.detach().sin().cos().tanh().exp()
            scaled, number = call(hidden, scratch)
            loss = (scaled * scratch).sin().sum() * number
            if trains:
                loss.backward()
            with torch.no_grad():
                weight.sub_(weight.grad if trains else loss, alpha=0.01)
            return loss.detach()

        call.function = function
        return step, (weight, kept)

    hosted(make, 20)


def test_it_logs_from_a_loop_over_minibatches_in_the_steps_modes(torch, device):
    def make(log):
        net, rows = torch.nn.Linear(2, 2).to(wp.device_to_torch(device)), []
        optimiser, data = torch.optim.SGD(net.parameters(), lr=0.1), net.weight.new_ones(6, 4, 2)
        log.function = lambda loss, at: rows.append((loss.item(), at, torch.is_grad_enabled()))

        def step():
            for at, batch in enumerate(data):
                optimiser.zero_grad()
                (loss := net(batch).tanh().square().mean()).backward()
                optimiser.step()
                with torch.no_grad():
                    log(loss, at=at)

        return step, (rows, net.weight)

    hosted(make, 14, last=4)


def test_a_getter_is_read_in_its_turn_with_the_methods_that_change_it(device):
    def make():
        x, stream = zeros(), zlib.decompressobj()

        def step():
            before = len(stream.unused_data)
            stream.decompress(EMPTY)
            bump(x, float(len(stream.unused_data) * 2 + before))

        return step, lambda step, number: step(), x

    twins(make, 12, last=4, bodies=4, host=[type(zlib.decompressobj()).decompress])


def test_an_inner_stage_brings_its_list_along(device):
    x, libc = zeros(), ctypes.CDLL(None)
    inner = graphcap.captured(lambda: bump(x, float(libc.abs(-2))), host=[libc.abs])
    outer = graphcap.captured(lambda: (inner(), inner()))
    repeat(outer, 6)
    assert value(x) == 24
    assert_modes(outer, eager=1, captures=1, replays=4)


def test_a_graph_cache_takes_it_and_another_function_in_its_place_is_not_covered(device):
    x, first, second = zeros(), itertools.count().__next__, itertools.count(100).__next__
    state, cache = types.SimpleNamespace(poll=first), graphcap.GraphCache(host=[first])
    for number in range(10):
        state.poll = first if number < 8 else second
        cache.capture_or_replay("polling", lambda: bump(x, float(state.poll())))
    assert value(x) == sum(range(8)) + 201
    assert graphcap.stats("polling").replays == 6


def test_verify_makes_each_call_once(device):
    x, calls = zeros(), []

    def poll(array):
        calls.append(value(array))
        return len(calls)

    step = graphcap.captured(lambda: bump(x, float(poll(x))), host=[poll])
    with graphcap.verify():
        repeat(step, 6)
    assert calls == [0, 1, 3, 6, 10, 15]
    assert graphcap.stats(step).replays == 4


@pytest.mark.parametrize("fault", ["changes what was read", "changes what is read next", "reads", "appends"])
def test_verify_names_a_wrong_one(device, fault):
    x, state, rows = zeros(), types.SimpleNamespace(gain=1.0, count=0), []

    def meddle():
        if fault == "appends":
            rows.append(2)
        elif fault != "reads":
            state.gain += 1
        return state.count if fault == "reads" else 0

    @graphcap.captured(host=[meddle])
    def step():
        state.count += 1
        rows.append(1)
        if fault == "changes what was read":
            bump(x, state.gain)
        meddle()
        bump(x, state.gain)

    with (
        graphcap.verify(),
        pytest.raises(graphcap.VerificationError, match=r"wrong host=: .*meddle\(\) (changes|uses)"),
    ):
        repeat(step, 4)


def test_bad_lists_are_refused():
    with pytest.raises(TypeError, match="host must hold the callables themselves"):
        graphcap.captured(host=["os.getpid"])
    with pytest.raises(TypeError, match="host must hold"):
        graphcap.GraphCache(host=3)
    digest = hashlib.sha256()
    with pytest.raises(ValueError, match="in both trust and host"):
        graphcap.captured(host=[digest.update], trust=[digest.update])


@pytest.mark.parametrize("is_inside", [False, True])
def test_it_prints_where_the_step_has_redirected_the_output(device, is_inside):
    def make(report):
        x, report.function = zeros(), lambda: print("from the host")

        def step():
            with contextlib.redirect_stdout(captured := io.StringIO()):
                bump(x), is_inside and report()
            return report(), captured.getvalue()

        return step, x

    hosted(make, 12, bodies=8 if is_inside else 0)


def test_it_sees_an_attribute_that_the_step_has_set_on_a_tensor(torch, device):
    def make(read):
        x, read.function = torch.zeros(2, device=str(device)), lambda tensor: tensor.uses
        x.uses = 0

        def step():
            x.uses += 1
            return x.add_(1).clone(), read(x)

        return step, x

    hosted(make, 12, bodies=8)


def test_a_list_that_it_is_given_twice_is_one_object(device):
    def make(compare):
        x, compare.function = zeros(), lambda first, rest: first is rest[0]
        return lambda: (bump(x), compare(items := [1], (items,))), x

    hosted(make, 12, bodies=8)


def test_it_may_take_a_list_of_lists_whose_length_varies(device):
    def make(call):
        x, numbers = zeros(), itertools.count()
        call.function = lambda rows: [[1.0] for _ in range(5 - next(numbers) % 4)] if rows is None else len(rows)
        return lambda: (bump(x), call(call(None))), x

    hosted(make)


GIVEN_BACK = {
    "a new list": (lambda older: [1], lambda given: (given,)),
    "a new dict": (lambda older: {"key": 1}, lambda given: (given,)),
    "an older list": (lambda older: older, lambda given: (given,)),
    "an inner list": (lambda older: [[1]], lambda given: given.append(2) or (given,)),
}


@pytest.mark.parametrize("what", GIVEN_BACK)
def test_it_may_give_an_argument_back_at_times(device, what):
    argument, rarely = GIVEN_BACK[what]

    def make(call):
        x, numbers, older = zeros(), itertools.count(1), []
        call.function = lambda given: (given.copy(),) if next(numbers) % 9 else rarely(given)

        def step():
            bump(x)
            given = argument(older)
            inner = given[0] if what == "an inner list" else given
            (got,) = call(given)
            inner.clear() if type(inner) is dict else inner.append(0)
            return len(got), list(got) if type(got) is dict else got[:]

        return step, x

    assert graphcap.stats(hosted(make, bodies=8)).replays or what == "an inner list"


EDITS = {
    "its shape": lambda tensor, number: tensor.unsqueeze_(0),
    "its flag": lambda tensor, number: tensor.requires_grad_(not tensor.requires_grad),
    "an attribute": lambda tensor, number: setattr(tensor, "stamp", number),
}


@pytest.mark.parametrize("every", [1, 9])
@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize("what", EDITS)
def test_a_change_to_a_tensor_beyond_its_contents_is_seen(torch, device, what, is_older, every):
    def facts(tensor):
        return tensor.shape, tensor.requires_grad, getattr(tensor, "stamp", None), (tensor * 2).requires_grad

    def make(edit):
        x, numbers = torch.ones(2, device=str(device)), itertools.count(1)
        edit.function = lambda tensor: (number := next(numbers)) % every or EDITS[what](tensor, number) is None

        def step():
            tensor = x if is_older else x.sin()
            return tensor.ndim, edit(tensor), facts(tensor), tensor + 1

        return step, x

    assert graphcap.stats(hosted(make, 20, bodies=8)).replays or every == 1


def test_verify_accepts_a_constant_after_a_list_in_the_result(device):
    def make(poll):
        x, numbers = zeros(), itertools.count()
        poll.function = lambda: [1.0] * next(numbers)
        return lambda: (bump(x), poll(), "constant"), x

    with graphcap.verify():
        hosted(make, 12)


@pytest.mark.parametrize("verifies", [False, True])
def test_a_scope_of_torchs_around_it_is_no_change_of_state(torch, device, verifies):
    def make(ask):
        x, older = torch.ones(2, device=str(device)), []
        ask.function = lambda older: torch.is_grad_enabled()

        def step():
            with torch.no_grad():
                return x.add_(1).clone(), ask(older)

        return step, x

    with graphcap.verify() if verifies else contextlib.nullcontext():
        assert graphcap.stats(hosted(make, 16)).captures == 1


BEFORE_AND_AFTER = {
    "a changing number": (lambda held: held.numbers[0] + 1, lambda held, number: held.numbers.__setitem__(0, -5)),
    "a sum": (lambda held: sum(held.numbers), lambda held, number: held.numbers.__setitem__(0, -5)),
    "a mixed list": (lambda held: held.mixed[0], lambda held, number: held.mixed.__setitem__(0, number)),
    "a long list": (lambda held: held.long[0], lambda held, number: held.long.__setitem__(0, number)),
    "a new attribute": (lambda held: hasattr(held, "new"), lambda held, number: setattr(held, "new", 1)),
    "an array": (lambda held: held.array, lambda held, number: setattr(held, "array", held.array + 1)),
}


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("what", BEFORE_AND_AFTER)
def test_what_the_step_read_before_a_rare_change_stays_as_it_was(device, what, raises):
    (read, change), box = BEFORE_AND_AFTER[what], Box()

    def make():
        x, numbers = zeros(), itertools.count(1)
        held = types.SimpleNamespace(numbers=[0, 1], mixed=[0, Box()], long=[0] * 100, array=np.zeros(2))
        box.function = lambda held: (number := next(numbers)) % 11 or (change(held, number), 1 / (not raises))[1]

        def step():
            bump(x)
            seen.append(read(held))
            return box(held), read(held)

        seen = []
        return step, lambda step, number: (held.numbers.__setitem__(0, number), step()), (x, seen)

    twins(make, 32, last=4, host=[box])


@pytest.mark.parametrize("what", ["a number in a list", "a decision", "an array", "a tensor"])
def test_it_may_replace_a_value_that_changes_between_calls_anyway(torch, device, what):
    box, make_value = Box(), {"an array": np.array, "a tensor": torch.tensor}.get(what, int)

    def make():
        x, numbers, held = zeros(), itertools.count(1), [0]

        def function(held):
            if next(numbers) % 11 == 0:
                held[0] = make_value(-5)

        def step():
            bump(x), box(held)
            return held[0] >= 0 if what == "a decision" else held[0] * 3

        box.function = function
        return step, lambda step, number: (held.__setitem__(0, make_value(number)), step()), x

    twins(make, 32, last=4, host=[box])


@pytest.mark.parametrize("every", [1, 9])
def test_it_may_give_a_tensor_back_at_times(torch, device, every):
    def make(call):
        x, numbers = torch.ones(2, device=str(device)), itertools.count(1)
        call.function = lambda given: given + 1 if next(numbers) % every else given

        def step():
            got = call(given := x.mul(2).sin())
            return got is given, got.add_(1) * given

        return step, x

    hosted(make, 26)
