import contextlib
import sys
import threading

import pytest

from graphcap._cpython.threads import pausing


@contextlib.contextmanager
def running(work):
    """Another thread calls ``work`` over and over, and has done so once when the block starts."""
    started, stop = threading.Event(), threading.Event()

    def loop():
        while not stop.is_set():
            work()
            started.set()

    (thread := threading.Thread(target=loop)).start()
    try:
        started.wait()
        yield started
    finally:
        stop.set()
        thread.join()


def never(*_):
    return False


def test_another_thread_stands_still_and_then_goes_on():
    calls = []
    with running(lambda: calls.append(sys.getprofile())) as has_run:
        with pausing(never, never) as is_alone:
            before = len(calls)
            threading.Event().wait(0.05)
            assert is_alone and len(calls) <= before + 1
        has_run.clear()
        assert has_run.wait(30)
        has_run.clear()
        assert has_run.wait(30) and calls[-1] is None


def test_an_exempt_thread_goes_on():
    with running(bool) as has_run, pausing(never, lambda: True):
        has_run.clear()
        assert has_run.wait(30)


def test_a_thread_that_stays_busy_is_reported(monkeypatch):
    monkeypatch.setattr("graphcap._cpython.threads._LONGEST_WAIT", 0.05)
    with running(bool), pausing(lambda frame: True, lambda: True) as is_alone:
        assert not is_alone


def test_an_exception_lets_the_others_go():
    with running(bool) as has_run:
        with pytest.raises(KeyboardInterrupt), pausing(never, never):
            raise KeyboardInterrupt
        has_run.clear()
        assert has_run.wait(5)
