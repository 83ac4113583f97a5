import cProfile
import resource
import types

from support import bump, repeat, value, zeros

from graphcap import captured, stats


def test_a_profiler_that_comes_later_hides_nothing_of_a_followed_function(device):
    x, state = zeros(), types.SimpleNamespace(amount=1.0)

    def helper():
        bump(x, state.amount)

    followed = captured(lambda: (helper(), helper(), resource.getpagesize()))
    repeat(followed, 6)
    assert stats(followed).follows
    cProfile.Profile().runcall(helper)
    repeat(step := captured(lambda: helper()), 4)
    state.amount = 100.0
    step()
    assert (value(x), stats(step).replays) == (117, 2)
