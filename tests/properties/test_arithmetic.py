"""Generated Python that moves changing numbers about, against the same Python undecorated."""

import collections
import math
import warnings

import support
import warp as wp
from hypothesis import given, note, settings
from hypothesis import strategies as st

import graphcap

PLACES = ("a", "b", "s.t", "s.u", "s.frame", "s.table['k']")
FORMS = (
    *("({} + {})", "({} - {})", "({} * {} % 7)", "({} / {})", "(-{})", "({} or {})", "({} and {})", "min({}, {})"),
    *("({} if {} > {} else 0.5)", "(1 if {} < {} <= {} else 2)", "math.sin({})", "int({})", "(a := {})", "s.half"),
    *("second({}, {})", "second(y={}, x={})", "(0 if (b := {}) is None else 1)", "(not {})", "wp.vec2({}, 1.0)[0]"),
    *("[{}, {}][1]", "sum([{}, {}])", "getattr(s, 'u')", "vars(s)['t']", "sum([i * s.t for i in range(2)])"),
)
leaves = st.sampled_from((*PLACES, "n", "s.t", "0.25", "2"))


def filled(forms, parts):
    return st.builds(lambda form, *items: form.format(*items), st.sampled_from(forms), *[parts] * 3)


expressions = st.recursive(leaves, lambda inner: filled(FORMS, inner), max_leaves=6)
places = st.sampled_from(PLACES)
simple = st.one_of(
    st.builds("{} = {}".format, places, expressions),
    st.builds("{} += {}".format, places, expressions),
    st.builds("{0}, {1} = {1}, {2}".format, places, places, expressions),
    st.builds("{}, {} = both({}, {})".format, places, places, expressions, expressions),
    st.builds("wp.launch(add, 1, [s.x, {}])".format, expressions),
    st.builds("bump(s.x, {})".format, expressions),
    st.builds("given = [s.x, {}]; a = {}; wp.launch(add, 1, inputs=given)".format, expressions, expressions),
)
statements = st.one_of(
    simple,
    simple,
    st.builds("if {}:\n  {}".format, expressions, simple),
    st.builds("for _ in range(2):\n  {}".format, simple),
    st.builds("try:\n  {}\n except ZeroDivisionError:\n  {}".format, simple, simple),
)


class Sim:
    def __init__(self):
        self.x, self.t, self.u, self.frame, self.table = support.zeros(), 0.0, 1.0, 0, {"k": 0.5}

    @property
    def half(self):
        return self.t / 2


def observed(step, sim, number):
    try:
        result = step(sim, number)
    except (ArithmeticError, ValueError) as error:
        result = error
    return repr((result, sim.t, sim.u, sim.frame, sim.table, support.value(sim.x)))


def test_a_stage_with_variables_equals_its_twin(device):
    served = collections.Counter()

    @settings(max_examples=120)
    @given(st.lists(statements, min_size=1, max_size=5), expressions, st.lists(st.integers(-3, 3), max_size=6))
    def check(lines, result, later):
        head = ["a = b = 1.0", "s.t += 0.25", "s.frame += 1", "bump(s.x, s.t)"]
        source = "def step(s, n):\n" + "".join(f" {line}\n" for line in (*head, *lines, f"return {result}"))
        note(source)
        scope = {"wp": wp, "math": math, "add": support.add, "bump": support.bump}
        exec("def second(x, y): return y\ndef both(x, y): return y, x\n" + source, scope)
        step, ours, plain = graphcap.captured(scope["step"]), Sim(), Sim()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", graphcap.GraphcapWarning)
            for number in [*(0.5 * call for call in range(-4, 8)), *map(float, later)]:
                assert observed(step, ours, number) == observed(scope["step"], plain, number)
        served[graphcap.stats(step).replays >= 8] += 1

    check()
    assert min(served[True], served[False]) >= 15, served
