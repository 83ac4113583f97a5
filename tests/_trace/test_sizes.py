"""What a call costs follows from what the step touches, and not from the size or depth of what that is in."""

import collections
from types import SimpleNamespace

import pytest
from support import assert_modes, bump, repeat, value, zeros

from graphcap import FallbackWarning, captured
from graphcap._report.stats import select

LONG = 100_000


def checks_of(step):
    (selection,) = select(step)
    return max(len(state.trace.guard.about) for cache in selection.caches for state in cache.states.all())


def numbers(cls):
    return lambda: cls(float(number) for number in range(LONG))


def table():
    return dict.fromkeys(range(LONG), 2.0)


def first_above(items, least):
    for item in items:
        if item > least:
            return item


TOUCHES = {
    "end of a deque": (numbers(collections.deque), lambda items: items[-1]),
    "item of a tuple": (numbers(tuple), lambda items: items[7]),
    "slice": (numbers(list), lambda items: sum(items[-10:])),
    "slot": (numbers(list), lambda items: items.__setitem__(3, 1.5)),
    "append": (numbers(list), lambda items: items.append(1.5)),
    "append and read": (numbers(list), lambda items: (items.append(1.5), items[-1])[1]),
    "ring": (
        lambda: collections.deque([1.0] * LONG, LONG),
        lambda items: (items.append(1.0), items[0] + len(items))[1],
    ),
    "member": (numbers(set), lambda items: float(5.0 in items)),
    "add a member": (numbers(set), lambda items: items.add(-1.0)),
    "early end of a loop": (numbers(list), lambda items: first_above(items, 2.0)),
    "loop from the end": (numbers(list), lambda items: first_above(reversed(items), 2.0)),
    "through items": (
        lambda: {"log": numbers(list)()},
        lambda logs: [log.append(1.0) for _, log in logs.items()].pop(),
    ),
    "first key": (table, lambda items: float(next(iter(items)))),
    "set and delete": (table, lambda items: (items.__setitem__("k", 1.0), len(items) + items.pop("k"))[1]),
}


@pytest.mark.parametrize("name", TOUCHES)
def test_a_few_items_of_a_long_container_take_a_few_checks(device, name):
    make, touch = TOUCHES[name]
    ours, theirs, x, y = make(), make(), zeros(), zeros()
    step = captured(lambda: bump(x, touch(ours) or 1.0))
    for _ in range(5):
        step()
        bump(y, touch(theirs) or 1.0)
    assert (value(x), ours == theirs) == (value(y), True)
    assert_modes(step, eager=1, captures=1, replays=3)
    assert checks_of(step) < 60
    constants = select(step)[0].caches[0].states.all()[0].check.__globals__.values()
    assert not [item for item in constants if isinstance(item, list | tuple) and len(item) > 100]


def test_many_objects_are_written(device):
    x, envs, history = zeros(), [SimpleNamespace(n=0) for _ in range(600)], [{"t": n} for n in range(300)]

    @captured
    def step():
        bump(x)
        history.append({"t": 0})
        for env in envs:
            env.n += 1

    repeat(step, 5)
    assert ({env.n for env in envs}, len({id(entry) for entry in history})) == ({5}, 305)
    assert_modes(step, eager=1, captures=1, replays=3)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_long_chain_of_objects(device, frozen):
    x, head = zeros(), None
    for _ in range(3000):
        head = SimpleNamespace(next=head, visits=0)

    @captured(frozen=frozen)
    def step():
        node = head
        while node.next is not None:
            node = node.next
        node.visits += 1
        bump(x)
        return node

    assert repeat(step, 4)[-1].visits == 4
    assert_modes(step, eager=1, captures=1, replays=2)


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: (inner,)])
def test_deep_nesting_is_handed_to_c(device, wrap):
    x, nested = zeros(), 1.0
    for _ in range(3000):
        nested = wrap(nested)
    step = captured(lambda: bump(x, float(len(list(nested)))))
    repeat(step, 4)
    assert value(x) == 4
    assert_modes(step, eager=1, captures=1, replays=2)


def test_past_the_limit_the_call_runs_eagerly_at_once(device):
    x, parts = zeros(), [SimpleNamespace(mass=1.0)] * LONG
    step = captured(lambda: bump(x, float(len(list(parts)))))
    with pytest.warns(FallbackWarning, match="reads over 50,000 values"):
        repeat(step, 3)
    assert (value(x), checks_of(step)) == (3 * LONG, 0)


def test_a_long_new_list_is_made_again(device):
    x = zeros()
    step = captured(lambda: (bump(x), [0.5] * LONG)[1])
    results = repeat(step, 4)
    assert results[2] == results[3] == [0.5] * LONG
    assert results[2] is not results[3]
    assert_modes(step, eager=1, captures=1, replays=2)
