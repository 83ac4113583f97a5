"""The fuser's pure decisions, by tables."""

import itertools
import random

import pytest

from graphcap._lower.fuse import reductions
from graphcap._lower.fuse.scalars import Index, Scalars


def value_of(scalars, index, thread):
    def of_node(number):
        kind, _, _, data = scalars.nodes[number]
        if kind == "thread":
            return thread
        inner = value_of(scalars, data[0], thread)
        return {"quotient": inner // data[1], "remainder": inner % data[1]}[kind]

    return index.constant + sum(factor * of_node(node) for node, factor in index.terms)


def threads(scalars, count):
    return scalars.ranging(scalars.add("thread", "int32", (), count), count)


def test_the_digits_of_an_offset_add_up_to_it_without_a_division():
    thread = threads(scalars := Scalars(), 5 * 3 * 4)
    digits = scalars.digits(thread, (5, 3, 4), (12, 4, 1))
    assert scalars.total(zip(digits, (12, 4, 1), strict=True)) == thread


@pytest.mark.parametrize("seed", range(20))
def test_division_and_ranges_agree_with_plain_integers(seed):
    pick, scalars = random.Random(seed), Scalars()
    digits = scalars.digits(threads(scalars, 60), (5, 3, 4), (12, 4, 1))
    first, second = (
        scalars.total([(d, pick.choice([0, 1, 2, 6, 24])) for d in digits], pick.randrange(9)) for _ in "ab"
    )
    quotient, remainder = scalars.divide(first, divisor := pick.randint(1, 12))
    for thread in range(60):
        found = [value_of(scalars, index, thread) for index in (quotient, remainder)]
        assert tuple(found) == divmod(value_of(scalars, first, thread), divisor)
        assert found[0] <= scalars.highest(quotient) and found[1] <= scalars.highest(remainder)
    ours, theirs = ({value_of(scalars, index, thread) for thread in range(60)} for index in (first, second))
    assert not scalars.are_apart(first, second) or ours.isdisjoint(theirs)


def test_the_columns_of_a_matrix_are_apart():
    row, column = (scalars := Scalars()).digits(threads(scalars, 30), (10, 3), (3, 1))
    blocks = [scalars.total([(row, 8), (column, 1)], start) for start in (0, 3, 5, 6)]
    apart = [scalars.are_apart(*pair) for pair in itertools.combinations(blocks, 2)]
    assert apart == [True, True, False, False, False, False]  # the last block reaches into the next row
    assert scalars.are_apart(Index((), 1), Index((), 2))


@pytest.mark.parametrize(("length", "rows", "count"), [(3, 4096, 2), (12, 4096, 8), (32, 1, 32), (63, 4096, 32)])
def test_a_row_is_divided_among_as_many_threads_as_in_aten(length, rows, count):
    assert reductions.threads_for(length, rows) == count
