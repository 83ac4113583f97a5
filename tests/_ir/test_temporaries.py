"""Each view of the lifetimes is what a copy taken at that moment would be."""

import random

import pytest

from graphcap._ir.temporaries import Block, Lifetimes


@pytest.mark.parametrize("seed", range(5))
def test_a_view_keeps_its_moment(seed):
    draw, lifetimes, alive, seen = random.Random(seed), Lifetimes(), {}, []
    free = [Block(1000 * at, 512, None) for at in draw.sample(range(1, 20), 8)]
    for number in range(200):
        if alive and (not free or draw.random() < 0.5):
            lifetimes.end(dead := draw.choice(list(alive)))
            free.append(alive.pop(dead))
        else:
            alive[number] = free.pop(draw.randrange(len(free)))
            lifetimes.begin(number, alive[number])
        seen.append((lifetimes.now(), dict(alive)))
    for view, copy in seen:
        assert (dict(view), len(view)) == (copy, len(copy))
        places = {block.address + 511: (number, 511) for number, block in copy.items()}
        for address in (at * 1000 + offset for at in range(21) for offset in (511, 512)):
            assert view.place_of(address) == places.get(address)
