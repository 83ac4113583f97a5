"""A capture packs the arguments of a kernel that recurs by itself, with the same outcome as Warp."""

from types import SimpleNamespace

import pytest
import warp as wp
from support import add, assert_modes, repeat, twins, value, zeros

from graphcap import captured
from graphcap._warp.hooks import launches

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")]

MANY = 2 * launches._LAUNCHES_FOR_A_PACKER


def test_a_kernel_that_recurs_goes_past_warps_checks(monkeypatch):
    x, commands, record = zeros(), [], launches._record_command
    monkeypatch.setattr(launches, "_record_command", lambda *args: commands.append(None) or record(*args))

    @captured
    def step():
        for number in range(MANY):
            wp.launch(add, 1, [x, float(number)])

    repeat(step, 3)
    assert_modes(step, eager=1, captures=1, replays=1)
    assert (len(commands), value(x)) == (launches._LAUNCHES_FOR_A_PACKER, 3 * sum(range(MANY)))


LAST = {
    "a variable": lambda s: wp.launch(add, 1, [s.x, s.t]),
    "another size": lambda s: wp.launch(add, 3, [s.x, 1.0]),
    "no threads": lambda s: wp.launch(add, 0, [s.x, 1.0]),
    "a scalar of Warp's": lambda s: wp.launch(add, 1, [s.x, wp.float32(2.0)]),
    "outputs": lambda s: wp.launch(add, 1, [s.x], [1.0]),
    "a wrong type": lambda s: wp.launch(add, 1, [s.numbers, 1.0]),
    "too few": lambda s: wp.launch(add, 1, [s.x]),
}


@pytest.mark.parametrize("name", LAST)
def test_an_unusual_launch_after_many_usual_ones(name):
    def make():
        s = SimpleNamespace(x=zeros(3), numbers=wp.zeros(1, dtype=int), t=0.0)

        def step():
            s.t += 0.5
            for _ in range(MANY):
                wp.launch(add, 1, [s.x, 1.0])
            try:
                LAST[name](s)
            except RuntimeError as error:
                return str(error)

        return step, lambda step, number: step(), s.x

    twins(make, 8, last=4)
