"""Changing numbers that lie in containers, or that pass through a special method, are variables."""

import collections
from types import SimpleNamespace

import pytest
from support import bump, twins, zeros

import graphcap


def changing(body, make_world, change=lambda world, number: None, captures=5, **options):
    """``body(world)`` gives a number, which the step adds to an array and returns. ``change`` precedes each call."""

    def make():
        world, x = make_world(), zeros()

        def step():
            bump(x, float(amount := body(world)))
            return amount

        return step, lambda step, number: (change(world, number), step())[1], (x, vars(world))

    stage = twins(make, 40, **options)
    assert graphcap.stats(stage).captures <= captures, graphcap.explain(stage)


class Buffer:
    def __init__(self):
        self.rows = 0

    def __len__(self):
        return self.rows * 2


def test_the_result_of_a_python_len_is_a_variable(device):
    changing(len, Buffer, lambda buffer, number: setattr(buffer, "rows", number))


def test_len_still_rejects_a_negative_result(device):
    changing(len, Buffer, lambda buffer, number: setattr(buffer, "rows", 30 - number), captures=12, bodies=9)


@pytest.mark.parametrize("result", ["three", 2.0, 1 << 80])
def test_len_raises_pythons_own_errors(device, result):
    sized = type("Sized", (), {"__len__": lambda _: result})()
    with pytest.raises((TypeError, OverflowError)) as expected:
        len(sized)
    step = graphcap.captured(lambda: len(sized))
    for _ in range(4):
        with pytest.raises(expected.type, match=str(expected.value)):
            step()


def test_a_module_may_count(torch, device):
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.n = 0

        def forward(self):
            self.n += 5
            return self.n

    changing(lambda module: module(), Counting, captures=1)


def counts():
    return SimpleNamespace(counts=[0, 10, 20])


def count(world):
    world.counts[0] += 1
    return world.counts[0]


def count_twice(world):
    world.counts[1] += 1
    world.counts[1] += 2
    return world.counts[1]


def count_from_both_ends(world):
    world.counts[-1] += 1
    world.counts[2] += 2
    return world.counts[-1]


def count_and_sum(world):
    world.counts[0] += 1
    return sum(world.counts)


@pytest.mark.parametrize("body", [count, count_twice, count_from_both_ends, count_and_sum])
def test_a_step_may_count_in_a_list(device, body):
    changing(body, counts, captures=1)


def test_the_two_ends_of_a_list_may_come_apart(device):
    def body(world):
        return world.counts[-1] + 100 * world.counts[2] + 10_000 * world.counts[-1]

    def change(world, number):
        world.counts[2:] = [number, -number][: 1 + (number % 9 == 8)]

    changing(body, counts, change, captures=8, bodies=3)


def loop(numbers):
    total = 0
    for number in numbers:
        total += number
    return total


READERS = {
    "an_item": lambda numbers: numbers[1],
    "the_last": lambda numbers: numbers[-1],
    "a_slice": lambda numbers: sum(numbers[1:3]),
    "a_built_in": max,
    "a_loop": loop,
    "a_copy": lambda numbers: list(numbers).pop(),
}


@pytest.mark.parametrize("length", [3, 40])
@pytest.mark.parametrize("name", READERS)
def test_the_numbers_in_a_list_argument_may_change(device, name, length):
    def make():
        return lambda numbers: READERS[name](numbers), lambda step, n: step([n * at for at in range(1, length + 1)]), ()

    assert graphcap.stats(twins(make, 40)).captures <= 5


def test_native_code_that_looks_at_them_pins_them(device):
    def change(world, number):
        world.counts[:] = [number % 7, 3, 5, 1, 2]

    def body(world):
        return len(set(world.counts)) + 10 * world.counts.index(3)

    changing(body, counts, change, captures=20, bodies=2)


def test_a_changing_list_may_index_a_tensor(torch, device):
    def make():
        table = torch.arange(48.0, device=str(device)).sin()

        def call(step, number):
            return step([(number * at + at) % 48 for at in range(1, 9)])

        return lambda indices: table[indices].mul(2).add(1).tanh().sum(), call, ()

    assert graphcap.stats(twins(make, 40)).captures <= 5


def test_a_variable_may_index_a_range(device):
    changing(lambda world: range(5, 500, 3)[world.rows], Buffer, lambda world, number: setattr(world, "rows", number))


def test_a_counter_may_be_in_a_dict_that_is_copied_whole(device):
    def body(world):
        world.__dict__.update(collections.OrderedDict(dict(world.__dict__)))
        world.rows += 2
        return world.rows

    changing(body, Buffer, captures=3)
