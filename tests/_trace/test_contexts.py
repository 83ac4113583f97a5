import contextvars

import numpy as np
import pytest
import support

import graphcap

SCALE = contextvars.ContextVar("scale", default=1.0)
pytestmark = pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning")


def scoped(x):
    support.bump(x, SCALE.get())
    token = SCALE.set(5.0)
    try:
        support.bump(x, SCALE.get())
    finally:
        SCALE.reset(token)
    support.bump(x, SCALE.get(7.0))


def lasting(x):
    support.bump(x, SCALE.get())
    SCALE.set(3.0)


def by_the_token(x):
    token = SCALE.set(4.0)
    support.bump(x, 0.5 if token.old_value is token.MISSING else token.old_value)
    SCALE.reset(token)


def amount():
    return SCALE.get()


def around_repeats(x):
    for value in (None, None, None, 6.0, None):
        token = value and SCALE.set(value)
        support.bump(x, amount())
        token and SCALE.reset(token)


def history(step):
    x, seen = support.zeros(), []
    for number in range(14):
        if number == 7:
            SCALE.set(2.0)
        step(x)
        seen.append((x.numpy().tolist(), SCALE.get(None)))
    return seen


@pytest.mark.parametrize("body", [scoped, lasting, by_the_token, around_repeats])
def test_a_context_variable_is_read_and_left_as_by_plain_calls(device, body):
    step = graphcap.captured(body)
    assert contextvars.Context().run(history, step) == contextvars.Context().run(history, body)
    assert graphcap.stats(step).replays >= 8


def test_a_token_from_before_the_call_is_used_up(device):
    step, x = graphcap.captured(lambda token: (support.bump(x, SCALE.get()), SCALE.reset(token))), support.zeros()
    for _ in range(6):
        step(SCALE.set(2.0))
        assert SCALE.get(None) is None
    assert x.numpy()[0] == 12


def test_a_token_that_is_returned_can_be_used(device):
    step, x = graphcap.captured(lambda: (support.bump(x, 1.0), SCALE.set(2.0))[1]), support.zeros()
    for _ in range(6):
        SCALE.reset(step())
        assert SCALE.get(None) is None


def test_a_host_call_sees_numpys_own_context(device, capsys):
    x = support.zeros()

    @graphcap.captured
    def step():
        support.bump(x, 0.123456)
        with np.printoptions(precision=1):
            print(x.numpy()[:1])

    for _ in range(6):
        step()
    assert capsys.readouterr().out.split() == ["[0.1]", "[0.2]", "[0.4]", "[0.5]", "[0.6]", "[0.7]"]
