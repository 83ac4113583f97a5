"""The backward pass of the step's own tape is not traced, unless it may do more than launch what is on the tape."""

from types import SimpleNamespace

import pytest
import warp as wp
from support import bump, square, twins, value, zeros

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")]


def make_model():
    x, copy, loss = (wp.full(1, number, dtype=float, requires_grad=True) for number in (3.0, 0.0, 0.0))
    return SimpleNamespace(x=x, copy=copy, loss=loss, extra=zeros(), gain=1.0)


def forward(m):
    for _ in range(30):
        wp.copy(m.copy, m.x)
        wp.launch(square, 1, [m.copy], [m.loss])


def training(m, on_tape=lambda tape: None, passes=1):
    def step():
        with wp.Tape() as tape:
            for _ in range(passes):
                forward(m)
            on_tape(tape)
        tape.backward(m.loss)

    def call(step, number):
        m.gain = 1.0 + (number >= 5)
        step()
        return value(m.x.grad), value(m.extra)

    return step, call, m.loss


def test_a_long_backward_pass_is_not_traced(monkeypatch):
    monkeypatch.setattr("graphcap._trace.tracer.MOST_INSTRUCTIONS", 4000)
    twins(lambda: training(make_model(), passes=10), 5, last=3)


def test_a_function_of_the_users_on_the_tape_is_traced():
    def make():
        m = make_model()
        return training(m, lambda tape: tape.record_func(lambda: bump(m.extra, m.gain), [m.x]))

    twins(make, 10, last=2)


def test_a_method_of_the_users_is_traced():
    def make():
        m = make_model()

        def get_adjoint(tape, array):
            bump(m.extra, m.gain)
            return wp.Tape.get_adjoint(tape, array)

        return training(m, lambda tape: setattr(tape, "get_adjoint", lambda array: get_adjoint(tape, array)))

    twins(make, 10, last=2)


def test_an_argument_that_is_put_on_the_tape_later_is_guarded():
    def make():
        m, other = make_model(), make_model()
        m.inputs = [m.copy]

        def exchange(tape):
            tape.launches[-1][3] = m.inputs

        step, call, state = training(m, exchange)

        def call_and_edit(step, number):
            m.inputs[0] = other.x if number >= 5 else m.copy
            return call(step, number), value(other.x.grad)

        return step, call_and_edit, state

    twins(make, 10, last=2)


def test_the_temporaries_that_only_a_kept_tape_holds_share_one_allocation():
    def make():
        m = make_model()

        def step():
            m.tape, state = wp.Tape(), m.x
            with m.tape:
                for size in range(1, 400, 30):
                    wp.launch(square, 1, [state], [(state := wp.zeros(size, requires_grad=True))[:1]])
                    bump(m.extra)
            m.last = state
            m.tape.backward(grads={state: wp.ones(len(state))})

        def call(step, number):
            m.x.fill_(1 + number / 65536)
            step()
            arrays = [array for launch in m.tape.launches for array in launch[3] + launch[4] if type(array) is wp.array]
            owners.append(
                (len({id(array._ref) for array in arrays if array._ref is not None}), m.last._ref is arrays[1]._ref)
            )
            return arrays, [array.grad for array in arrays]

        return step, call, ()

    owners = []
    twins(make, 8, last=5)
    assert owners[-1] == (2, False)
