"""The hook before full collections, and the search for entries that only keep themselves alive."""

import gc

import pytest

from graphcap._cpython.collector import before_full_collections, unneeded


@pytest.fixture(autouse=True)
def own_callbacks():
    before = list(gc.callbacks)
    yield
    gc.callbacks[:] = before


def test_only_a_full_collection_runs_the_work():
    runs, seen = [], []
    gc.collect()
    before_full_collections(lambda: runs.append(1))
    for generation in (0, 1, 2):
        gc.collect(generation)
        seen.append(len(runs))
    assert seen == [0, 0, 1]


def test_an_interrupt_in_the_work_is_not_lost():
    errors = [KeyboardInterrupt]

    def interrupt():
        if errors:
            raise errors.pop()

    def collect():
        gc.collect()
        for _ in range(1000):
            pass

    gc.collect()
    gc.callbacks.clear()  # one that is written in Python would swallow it
    before_full_collections(interrupt)
    with pytest.raises(KeyboardInterrupt):
        collect()


def test_an_entry_is_needed_while_its_key_is_reachable_from_a_needed_one():
    kept, chained, lost = [], [], []
    table = [[kept, chained], [chained], [lost]]
    entries = {id(entry): [id(entry[0])] for entry in table}
    del chained, lost
    assert unneeded([table], entries) == {id(table[2])}
    del kept
    assert unneeded([table], entries) == entries.keys()
