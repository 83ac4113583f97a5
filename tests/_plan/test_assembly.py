"""What steps do that assemble and differentiate systems: they upload, name and keep things, and read losses back."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
from support import add_array, bump, square, twins, zeros

from graphcap._report.stats import select

pytestmark = pytest.mark.usefixtures("device")


@wp.struct
class Terms:
    values: wp.array(dtype=float)


@wp.kernel
def add_terms(x: wp.array(dtype=float), terms: Terms):
    x[wp.tid()] += terms.values[wp.tid()]


def replayed(body, **options):
    def make():
        s = SimpleNamespace(x=zeros(4))
        return lambda: body(s), lambda step, _: step(), s

    return twins(make, **options)


def test_work_on_an_upload_of_constants_is_in_a_graph():
    def body(s):
        terms = wp.array([1.0, 2.0, 3.0, 4.0], dtype=float)
        wp.launch(add_array, 4, [terms, s.x])
        wp.launch(add_array, 4, [s.x, terms])
        return terms

    (state,) = select(replayed(body))[0].caches[0].states.all()
    assert [op.primitive.name for op in state.plan.paths[0].programs[0].ops] == ["add_array"] * 2


def test_an_upload_of_new_data_goes_into_a_struct():
    def body(s):
        terms = Terms()
        terms.values = wp.array(np.random.rand(random.choice([4, 6])), dtype=float)
        if random.random() < 0.3:
            bump(s.x)
        wp.launch(add_terms, 4, [s.x, terms])

    replayed(body)


def test_a_temporary_that_only_the_host_has_filled_survives_a_side_exit():
    def body(s):
        terms = wp.empty(4)
        terms.assign(np.random.rand(4))
        if random.random() < 0.3:
            bump(s.x)
        wp.launch(add_array, 4, [s.x, terms])

    replayed(body)


def test_a_new_loss_with_a_gradient_is_read_back():
    def body(s):
        weights, loss = wp.clone(s.x, requires_grad=True), wp.zeros(1, requires_grad=True)
        with wp.Tape() as tape:
            wp.launch(square, 1, [weights], [loss])
        tape.backward(loss)
        wp.launch(add_array, 4, [s.x, weights.grad])
        bump(s.x)
        return float(loss.numpy()[0]), float(weights.grad.numpy()[0])

    replayed(body, calls=30)


class Tools:
    @staticmethod
    def first():
        return 1

    @staticmethod
    def second():
        return 2

    def __str__(self):
        return "tools"


def test_a_static_method_is_kept_and_then_replaced():
    first = vars(Tools)["first"]

    def make():
        s, x = SimpleNamespace(), zeros()
        Tools.first = first

        def step():
            bump(x)
            s.callback = Tools.first

        def call(step, number):
            if number == 20:
                Tools.first = staticmethod(Tools.second)
            step()
            return s.callback()

        return step, call, [x]

    twins(make)


def test_a_new_object_with_a_text_of_its_own_is_named_and_kept():
    def body(s):
        bump(s.x)
        tools = Tools()
        return f"{tools}, {tools!s}, {str(tools)}, {format(tools)}", tools  # noqa: RUF010

    def make():
        s = SimpleNamespace(x=zeros())
        return lambda: body(s), lambda step, _: step()[0], s

    twins(make)
