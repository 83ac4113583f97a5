"""A step may keep objects in a dict by their ``id``, though each call has other objects."""

import collections
import copy
import functools
from types import SimpleNamespace

import pytest
from support import twins

import graphcap

pytestmark = pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")


class Node:
    def __init__(self, *parts):
        self.parts = list(parts)


def given(body, arguments, **options):
    """All arguments are kept alive, so that none has the address of an earlier one."""

    def make():
        kept = [arguments(number) for number in range(30)]
        return body, lambda step, number: step(*kept[number]), ()

    return twins(make, 30, **{"last": 10} | options)


def distinct(*objects):
    seen = {}
    for each in objects:
        if id(each) not in seen:
            seen[id(each)] = len(seen)
    return [seen.get(id(each)) for each in objects]


def test_one_trace_serves_any_objects(device):
    assert graphcap.stats(given(distinct, lambda _: (node := Node(), Node(), [], node))).captures == 1


@pytest.mark.parametrize("cls", [Node, list, dict])
def test_it_matters_which_objects_are_the_same(device, cls):
    given(distinct, lambda number: (first := cls(), first if number % 4 == 3 else cls()))


def test_a_step_may_replace_an_object_with_a_deep_copy(device):
    def make():
        world = SimpleNamespace(node=Node(shared := [1], shared, functools.partial(divmod, 7)))

        def step():
            world.node = copy.deepcopy(world.node)

        def call(step, _):
            old, (first, second, partial) = world.node, (step(), world.node.parts)[1]
            return first, first is second, first is old.parts[0], partial is old.parts[2], partial(2)

        return step, call, ()

    twins(make, 30)


SPECIAL = Node()
ADDRESS = id(SPECIAL)


def table_of(node):
    table = {}
    table[id(node)] = 1
    return table


def popped(node):
    table = table_of(node)
    table.pop(ADDRESS, None)
    return len(table)


def updated(node):
    table = table_of(node)
    table.update({ADDRESS: 2})
    return len(table)


USES = {
    "compared": lambda node: id(node) == ADDRESS,
    "in_arithmetic": lambda node: id(node) - ADDRESS == 0,
    "looked_up_among_numbers": lambda node: id(node) in {ADDRESS: 1},
    "found_by_a_number": lambda node: ADDRESS in table_of(node),
    "got_by_a_number": lambda node: table_of(node).get(ADDRESS),
    "popped": popped,
    "updated": updated,
    "merged": lambda node: len({ADDRESS: 2, **table_of(node)}),
    "in_a_copy": lambda node: ADDRESS in table_of(node).copy(),
    "in_another_mapping": lambda node: ADDRESS in collections.OrderedDict(table_of(node).items()),
    "in_a_set": lambda node: ADDRESS in set(table_of(node)),
    "in_a_list": lambda node: ADDRESS in list(table_of(node)),
}


@pytest.mark.parametrize("name", USES)
def test_any_other_use_depends_on_the_address(device, name):
    usual = Node()
    given(USES[name], lambda number: [SPECIAL if number % 6 == 5 else usual], bodies=2)


def test_a_returned_address_is_that_of_the_calls_own_object(device):
    def new():
        return (node := Node()), id(node)

    older, newer, nodes = graphcap.captured(lambda node: id(node)), graphcap.captured(new), [Node() for _ in range(6)]
    assert [older(node) for node in nodes] == [*map(id, nodes)]
    assert all(id(node) == address for node, address in [newer() for _ in nodes])
