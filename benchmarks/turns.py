"""Lets benchmarks prepare side by side, in processes of their own, while each is measured alone."""

import contextlib
import fcntl
import tempfile
from pathlib import Path

LOCK = Path(tempfile.gettempdir(), "graphcap-benchmarks.lock")
"""Commands that are started together take turns as well."""


class Turns:
    def __init__(self):
        self._file = LOCK.open("a")  # for the life of the process

    def share(self):
        """Wait until nobody is being measured, and keep it so."""
        fcntl.flock(self._file, fcntl.LOCK_SH)

    def take(self):
        """Wait until all others are idle, and keep it so."""
        self.release()
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def release(self):
        fcntl.flock(self._file, fcntl.LOCK_UN)

    def wait(self):
        self.share()
        self.release()

    @contextlib.contextmanager
    def alone(self):
        self.take()
        try:
            yield
        finally:
            self.release()
