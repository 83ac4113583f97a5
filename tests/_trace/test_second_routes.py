"""State that the step reaches by a second route: shared bytes, views of temporaries, and repeated calls."""

import contextlib
import contextvars
import copy
import functools
import sys

import numpy as np
import pytest
import warp as wp
from support import Params, bump, on_graphs, twins, zeros

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")]


class Box:
    def __init__(self, **fields):
        self.__dict__.update(fields)


PAD = Box(a=0.0)


def pad(c=PAD):
    """Enough reads for its caller to count as a repeat."""
    return c.a + c.a + c.a + c.a + c.a + c.a + c.a + c.a + c.a + c.a + c.a + c.a + c.a


@wp.struct
class Inner:
    g: float


@wp.struct
class Outer:
    k: float
    inner: Inner
    v: wp.vec3


@wp.kernel
def use(x: wp.array(dtype=float), o: Outer):
    x[0] += o.k + 10.0 * o.inner.g + o.v[0]


def same(make, share=0.9):
    assert on_graphs(twins(make, 40, bodies=20)) >= share


# Structs


@pytest.mark.parametrize("is_new", [False, True])
def test_a_recorded_launch_sees_a_changing_struct_field(is_new):
    def make():
        x, params = zeros(), Outer()
        command = wp.launch(use, 1, [x, params], record_cmd=True)

        def with_older(t):
            params.k = t
            command.launch()

        def with_new(t):
            own = Outer()
            made = wp.launch(use, 1, [x, own], record_cmd=True)
            own.k = t
            made.launch()

        return with_new if is_new else with_older, lambda step, n: step(n * 0.5), x

    same(make)


def test_a_failed_store_leaves_the_field_alone():
    def make():
        x, params = zeros(), Outer()

        def step(setting):
            with contextlib.suppress(TypeError):
                params.k = setting
            wp.launch(use, 1, [x, params])

        def call(step, n):
            params.k = float(n // 10)
            step("auto")
            return params.k

        return step, call, x

    same(make)


def test_storing_the_same_array_again_takes_its_new_grad():
    def make():
        x, params, grads = zeros(), Params(), [zeros(), zeros()]
        source = params.source = wp.zeros(1, requires_grad=True)

        def step():
            if params.source is not None:
                params.source = source
            bump(x)

        def call(step, n):
            source.grad = grads[n % 2]
            step()
            return params._ctype.source.grad == source.grad.ptr

        return step, call, x

    same(make)


def test_a_shallow_copy_shares_the_bytes_of_a_written_struct():
    def make():
        x, params = zeros(), Outer()
        twin = copy.copy(params)

        def step():
            params.inner.g = 5.0
            wp.launch(use, 1, [x, params])

        def call(step, n):
            twin.k = float(n // 10)
            step()

        return step, call, x

    same(make)


def test_returned_parts_of_a_new_struct_are_its_own():
    def make():
        x = zeros()

        def step():
            bump(x)
            params = Outer()
            return params, params.inner, params.v

        def call(step, n):
            params, inner, v = step()
            inner.g, v[0] = 3.0, 1.0
            wp.launch(use, 1, [x, params])

        return step, call, x

    same(make)


# NumPy's views of temporaries


def branching(take, read, dtype=float, fill=float):
    """``take`` makes something of a temporary's view. After a branch, the temporary is filled again."""

    def make():
        x, control = zeros(), wp.zeros(2, dtype=int)

        def step():
            temporary = wp.full((2, 4), fill(1), dtype=dtype)
            kept = take(temporary.numpy(), int(control.numpy()[1]))
            if control.numpy()[0] > 0:
                bump(x)
            temporary.fill_(fill(2))
            return read(kept)

        def call(step, n):
            control.assign([int(n > 20 and n % 2), 4 if n < 10 else 2])
            return step()

        return step, call, x

    same(make)


def total(view):
    return float(view.sum())


def test_unpacked_rows_stay_views():
    def second_row(view, _):
        _, second = view
        return second

    branching(second_row, total)


def test_views_in_a_tuple_result_stay_views():
    branching(lambda view, _: np.atleast_2d(view[0], view[1])[0], total)


def test_a_record_of_a_struct_array_stays_a_view():
    def inner(number):
        made = Inner()
        made.g = float(number)
        return made

    branching(lambda view, _: view[0, 0], lambda record: float(record["g"]), Inner, inner)


def test_a_ravel_that_was_a_view_and_is_now_a_copy():
    branching(lambda view, n: view[:, :n].ravel(), total)


def test_a_ravel_that_was_a_copy_and_is_now_a_view():
    branching(lambda view, n: view[:, : 6 - n].ravel(), total)


# Repeats


def with_two_configs(build):
    """``build(x, first, second)`` gives a step. The caller changes only ``second``."""

    def make():
        x, first, second = zeros(), Box(gain=1.0), Box(gain=2.0)

        def call(step, n):
            second.gain = float(n // 10)
            step()

        return build(x, first, second), call, x

    same(make)


def test_repeat_after_an_update_of_the_instance_dict():
    def build(x, first, second):
        model = Box(config=first)

        def helper():
            bump(x, model.config.gain + pad())

        def step():
            helper()
            model.__dict__.update(config=second)
            helper()
            model.__dict__.update(config=first)

        return step

    with_two_configs(build)


def test_repeat_that_returns_an_iterator_inside_an_object():
    def build(x, first, second):
        configs = [first, second, *(Box(gain=0.0) for _ in range(98))]

        def reader():
            pad()
            return Box(items=iter(configs))

        def step():
            bump(x, next(reader().items).gain)
            for config in reader().items:
                bump(x, config.gain)

        return step

    with_two_configs(build)


@pytest.mark.parametrize("through", ["partial", "kwdefaults"])
def test_repeat_after_an_inner_callable_got_other_keywords(through):
    def build(x, first, second):
        def apply(*, config=first):
            bump(x, config.gain)

        inner = functools.partial(apply, config=first) if through == "partial" else apply

        def helper():
            pad()
            inner()

        def step():
            keywords = inner.keywords if through == "partial" else inner.__kwdefaults__
            helper()
            keywords["config"] = second
            helper()
            keywords["config"] = first

        return step

    with_two_configs(build)


def test_repeat_that_reads_the_exception_being_handled():
    def build(x, first, second):
        def handle():
            bump(x, sys.exc_info()[1].args[0].gain + pad())

        def step():
            for config in (first, second):
                try:
                    raise KeyError(config)
                except KeyError:
                    handle()

        return step

    with_two_configs(build)


def test_repeat_under_print_launches():
    def make():
        x = zeros()

        def helper():
            bump(x, 1.0 + pad())

        def step():
            helper()
            wp.config.print_launches = True
            helper()
            wp.config.print_launches = False

        return step, lambda step, n: step(), x

    same(make, share=0)


def is_fresh(step, n):
    made = step()
    was_marked, made.mark = hasattr(made, "mark"), 1
    return not was_marked


def test_repeat_that_returns_a_new_class():
    def make():
        x = zeros()

        def factory():
            pad()

            class Made:
                pass

            return Made

        def step():
            bump(x)
            factory()
            return factory()

        return step, is_fresh, x

    same(make)


# Results and safe calls


def test_a_kept_closure_that_refers_to_itself():
    def make():
        x, hooks = zeros(), []

        def step():
            bump(x)

            def once():
                hooks.remove(once)

            hooks.append(once)

        def call(step, n):
            step()
            hooks[-1]()
            return len(hooks)

        return step, call, x

    same(make)


SETTINGS = contextvars.ContextVar("settings")


def test_a_new_default_of_a_context_variable_is_new_each_call():
    def make():
        x = zeros()

        def step():
            settings = SETTINGS.get(Box(gain=1.0))
            bump(x, settings.gain)
            return settings

        return step, is_fresh, x

    same(make)
