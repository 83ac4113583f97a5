import dataclasses
import functools
import itertools
import logging
import types

import numpy as np
import pytest
import warp as wp
from support import Params, add_while_below, bump, flag, flag_below, full, plus_one, value, zeros

import graphcap
from graphcap.testing import assert_absorbing, assert_lowerings_agree, assert_matches_eager, probe_loops


class Sim:
    def __init__(self):
        self.cur, self.nxt = zeros(3), zeros(3)
        self.log, self.address, self.owner = logging.getLogger("sim"), self.cur.ptr, self

    @graphcap.captured
    def step(self, amount=1.0):
        wp.launch(plus_one, 3, [self.cur, self.nxt])
        bump(self.nxt, amount)
        self.cur, self.nxt = self.nxt, self.cur


class Stale:
    """Wrongly ignores its amount, which changes at the fourth call."""

    def __init__(self):
        self.x, self.amount, self.calls = zeros(3), 1.0, 0
        self.tail = self.x[1:]

    @graphcap.captured(ignore=["self.amount"])
    def push(self):
        bump(self.tail, self.amount)

    def step(self):
        self.calls += 1
        self.amount = 1.0 if self.calls < 4 else 1.001
        self.push()


def diverging(ours, theirs):
    """A make() whose second call returns what ``theirs`` does in the eager run, and what ``ours`` does in the other."""
    endings = iter([theirs, ours])

    def make():
        sim, ending, calls = Sim(), next(endings), itertools.count(1)
        return (lambda: sim.step() or (ending() if next(calls) == 2 else None)), sim

    return make


def as_closure(sim):
    return lambda: sim.step()


def as_pair(sim):
    return sim.step, {"deep": [sim]}


FORMS = {
    "object": (lambda sim: sim, "self"),
    "method": (lambda sim: sim.step, "self"),
    "closure": (as_closure, "sim"),
    "partial": (lambda sim: functools.partial(type(sim).step, sim), "self.args[0]"),
    "pair": (as_pair, "state['deep'][0]"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_passes_when_right_and_names_the_array_index_and_step_when_wrong(device, form):
    wrap, path = FORMS[form]
    assert_matches_eager(lambda: wrap(Sim()), on_graphs=True)
    with pytest.raises(AssertionError) as failure:
        assert_matches_eager(lambda: wrap(Stale()), steps=6)
    expected = f"at step 4 of 6: {path}.x[1] is 4.0 with graphcap and 4.001 eagerly (2 of 3 numbers differ)."
    assert expected in str(failure.value)


@pytest.mark.parametrize("decorated", ["method", "function"])
def test_state_is_found_behind_a_decorated_callable(device, decorated):
    starts = iter([1, 2])

    def make():
        x = full(next(starts))
        holder = type("Holder", (), {"step": graphcap.captured(lambda self: bump(self.x))})()
        holder.x = x
        return holder.step if decorated == "method" else graphcap.captured(lambda: bump(x))

    with pytest.raises(AssertionError, match=r"x\[0\] is 3.0 .* must build the same state"):
        assert_matches_eager(make)


def test_tolerances_and_ignore(device):
    assert_matches_eager(Stale, rtol=1e-2)
    assert_matches_eager(Stale, atol=1e-2)
    assert_matches_eager(Stale, ignore=["self.x", "self.t*"])
    with pytest.raises(AssertionError, match="step 5 of"):
        assert_matches_eager(Stale, atol=1.5e-3)


@dataclasses.dataclass(slots=True)
class Slotted:
    item: object


def struct(gain):
    params = Params()
    params.gain, params.source = gain, zeros()
    return params


def with_gradient(number):
    array = wp.zeros(1, dtype=float, requires_grad=True)
    array.grad.fill_(number)
    return array


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda n: n, "result is 1 with graphcap and 0 eagerly"),
        (lambda n: [1, 1.0][n], "result is 1.0 with graphcap and 1 eagerly"),
        (lambda n: full([0.0, -0.0][n]), "result[0] is -0.0"),
        (lambda n: full([0.0, np.nan][n]), "result[0] is nan"),
        (lambda n: zeros(n + 1), "result is a float32 array of shape (2,)"),
        (lambda n: [0] * n, "result[0] is 0 with graphcap and absent eagerly"),
        (lambda n: {"a": ({n},)}, "result['a'][0] is frozenset({1})"),
        (lambda n: np.array([[0, 0], [n, n]]), "result[1, 0] is 1"),
        (lambda n: Slotted(types.SimpleNamespace(x=full(n))), "result.item.x[0] is 1.0"),
        (lambda n: wp.vec3(0, n, 0), "result[1] is 1.0"),
        (lambda n: wp.float64(float(n)), "result is 1.0"),
        (struct, "result.gain is 1"),
        (with_gradient, "result.grad[0] is 1.0"),
    ],
)
def test_results_of_every_kind_are_compared(device, build, message):
    assert_matches_eager(diverging(lambda: build(1), lambda: build(1)), steps=2)
    with pytest.raises(AssertionError) as failure:
        assert_matches_eager(diverging(lambda: build(1), lambda: build(0)), steps=2)
    assert message in str(failure.value)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_tensors_are_compared(device, dtype):
    torch = pytest.importorskip("torch")

    def tensor(number):
        return lambda: torch.tensor([0, number], dtype=getattr(torch, dtype), device=str(device))

    assert_matches_eager(diverging(tensor(1), tensor(1)), steps=2)
    with pytest.raises(AssertionError, match=r"result\[1\] is"):
        assert_matches_eager(diverging(tensor(1), tensor(0)), steps=2)


def test_exceptions_are_compared(device):
    def failing(text):
        def fail():
            raise ValueError(text)

        return fail

    assert_matches_eager(diverging(failing("a"), failing("a")))
    with pytest.raises(AssertionError, match=r"step 2 of 10: it raises ValueError\('a'\) .* ValueError\('b'\) eagerly"):
        assert_matches_eager(diverging(failing("a"), failing("b")))
    with pytest.raises(AssertionError, match="it returns with graphcap and raises"):
        assert_matches_eager(diverging(lambda: None, failing("b")))


def test_arguments_are_passed_and_compared(device):
    assert_matches_eager(Sim, args=lambda index: (float(index % 2),), on_graphs=True)
    sizes = iter([1, 2])
    with pytest.raises(AssertionError, match=r"args\[0\] is a float32 array of shape \(2,\)"):
        assert_matches_eager(lambda: graphcap.captured(bump), steps=1, args=lambda _: (zeros(next(sizes)),))


def test_what_differs_from_the_start_and_is_never_written_does_not_count(device):
    garbage = iter([7, 8])

    def make():
        x = full(next(garbage), 3)
        head = x[:1]
        head.zero_()
        return graphcap.captured(lambda: bump(head)), x

    assert_matches_eager(make, on_graphs=True)


def test_on_graphs_gives_the_count_and_the_reason(device):
    def make(**options):
        x = zeros()
        return graphcap.captured(lambda: bump(x), stage="push", **options)

    assert_matches_eager(make, on_graphs=0.9)
    with pytest.raises(AssertionError, match="graphs served 9 of 10 calls, and on_graphs demands 95%"):
        assert_matches_eager(make, on_graphs=0.95)
    with pytest.raises(AssertionError, match=r"0 of 10 .* stage 'push' ran eagerly \(it is disabled\)"):
        assert_matches_eager(lambda: make(enabled=False), on_graphs=True)


@pytest.mark.parametrize("check", [assert_matches_eager, assert_lowerings_agree, assert_absorbing])
def test_nothing_passes_for_want_of_anything_to_compare(check):
    with pytest.raises(AssertionError, match="nothing to compare"):
        check(lambda: lambda: None)
    with pytest.raises(ZeroDivisionError):
        check(lambda: lambda: 1 / 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"make": 3}, TypeError, "make must be"),
        ({"make": lambda: 3}, TypeError, r"make\(\) must return"),
        ({"steps": 0}, ValueError, "at least 1"),
        ({"steps": True}, TypeError, "an integer"),
        ({"args": (1.0,)}, TypeError, "args must be a function"),
        ({"args": lambda _: 1.0}, TypeError, "args must return"),
        ({"atol": -1}, ValueError, "at least 0"),
        ({"on_graphs": 70}, ValueError, "between 0 and 1"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        assert_matches_eager(**{"make": Sim, **options})


class Solver:
    def __init__(self, body):
        self.x, self.active = zeros(), flag()
        self.body = getattr(self, body)

    @graphcap.bounded_loop(8, active="self.active", check_every=2)
    def absorbing(self):
        wp.launch(add_while_below, 1, [self.x, 3.0, self.active])

    @graphcap.bounded_loop(8, active="self.active", absorbing=True)
    def overshooting(self):
        bump(self.x)
        wp.launch(flag_below, 1, [self.x, 3.0, self.active])

    @graphcap.bounded_loop(8, active="self.active", index="it")
    def indexed(self, it):
        bump(self.x, float(it))
        wp.launch(flag_below, 1, [self.x, 3.0, self.active])

    def step(self):
        self.x.zero_()
        self.active.fill_(1)
        self.body()


class CapturedSolver(Solver):
    step = graphcap.captured(Solver.step)


@pytest.mark.parametrize("solver", [Solver, CapturedSolver])
def test_lowerings_that_agree(device, solver):
    with probe_loops() as loops:
        assert_lowerings_agree(lambda: solver("overshooting"))
    assert {loop.lowering for loop in loops} == {"poll", "if", "while"}
    assert_lowerings_agree(lambda: solver("absorbing"), lowerings=["poll", "if", "while", "unroll"])


def test_lowerings_that_disagree(device):
    with pytest.raises(AssertionError, match=r"step 1 of 3: self.x\[0\] is 8.0 with 'unroll' and 3.0 with 'poll'"):
        assert_lowerings_agree(lambda: Solver("overshooting"), lowerings=["if", "unroll"])


def test_the_default_lowerings_catch_a_step_that_depends_on_the_lowering(device):
    def make():
        x, active = zeros(), flag()

        def step():
            amount = 2.0 if loops and loops[-1].lowering == "while" else 1.0
            graphcap.bounded_loop(2, active=active)(lambda: bump(x, amount))()

        return step, x

    with probe_loops() as loops, pytest.raises(AssertionError, match=r"step 2 of 3: state\[0\] is 6.0 with 'while'"):
        assert_lowerings_agree(make)


def test_while_is_left_out_for_an_index_unless_it_is_named(device):
    assert_lowerings_agree(lambda: Solver("indexed"))
    with pytest.raises(graphcap.LoweringError, match="iteration number"):
        assert_lowerings_agree(lambda: Solver("indexed"), lowerings="while")
    with pytest.raises(ValueError, match="unknown lowering"):
        assert_lowerings_agree(lambda: Solver("indexed"), lowerings=["for"])


@pytest.mark.parametrize("solver", [Solver, CapturedSolver])
def test_absorbing(device, solver):
    assert_absorbing(lambda: solver("absorbing"))
    with pytest.raises(AssertionError, match=r"after the flag dropped .* self.x\[0\] is 8.0 with 'unroll' and 3.0"):
        assert_absorbing(lambda: solver("overshooting"))


def test_an_assertion_does_not_use_up_a_loops_one_warning(device):
    graphcap.testing.reset()
    assert_absorbing(lambda: Solver("absorbing"))
    solver = Solver("absorbing")
    with graphcap.lowering("unroll"), pytest.warns(graphcap.FallbackWarning, match="runs all 8"):
        solver.step()
    assert value(solver.x) == 3


def test_a_stage_and_a_loop_that_are_called_through_their_class(device):
    class Derived(CapturedSolver):
        def absorbing(self):
            Solver.absorbing(self)

        def step(self):
            CapturedSolver.step(self)

    assert_matches_eager(lambda: Derived("absorbing"), on_graphs=0.9)


def test_a_capture_counts_while_the_references_instance_is_still_alive(device):
    made = []
    assert_matches_eager(lambda: made.append(CapturedSolver("absorbing")) or made[-1], on_graphs=0.9)
