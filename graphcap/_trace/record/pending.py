"""Keeps track of the recorded ops that have not run yet: their device and streams, and what has to wait for them."""

import functools
import threading
from collections.abc import Callable

import warp as wp

from graphcap._ir.ops import Op, Recording, Runner, issue_all
from graphcap._warp.runtime import current_stream, handle_of, run_joined, stream_of, wait


class Pending:
    def __init__(self, recording: Recording, device: wp.Device | None) -> None:
        self.lock = threading.RLock()
        self.runner: Runner = issue_all
        self.device: wp.Device | None = None
        self.stream: wp.Stream | None = None
        self.streams: set[int | None] = set()
        """The work was meant for these streams. It runs on one, in step with the others."""
        self.done = 0
        """So many of the recording's ops have run."""
        self.launched_before = 0
        """In a rerun, the replay has launched so many of the ops already."""
        self.is_held_back = False
        """The rerun's further ops cannot run yet, as the replay still has the contents of their temporaries."""
        self._recording = recording
        self._releases: list[Callable[[], object]] = []
        if device is not None:
            self.adopt(device)

    def adopt(self, device: wp.Device) -> None:
        self.device, self.stream = device, current_stream(device)
        self.streams.add(handle_of(self.stream))

    def restart(self, runner: Runner) -> None:
        """Forget a finished call."""
        if (stream := stream_of(self.device)) is not self.stream:  # the last call's temporaries may still be in use
            wait(self.stream, handle_of(stream), handle_of(self.stream))
        self._recording.ops = self._recording.top = []
        self.runner, self.done, self.stream, self.streams = runner, 0, stream, {handle_of(stream)}

    @property
    def recorded(self) -> int:
        return len(self._recording.top)

    def take(self) -> list[Op]:
        """Return the pending ops, which the caller must now run."""
        top = self._recording.top
        end = len(top)
        ops, self.done = top[max(self.done, self.launched_before) : end], end
        return ops

    def run(self, runner: Runner | None = None) -> None:
        if self.done < len(self._recording.top):
            ops, runner = self.take(), runner or self.runner
            if len(self.streams) == 1 and stream_of(self.device) is self.stream:
                runner(ops, handle_of(self.stream))
            else:
                run_joined(self.device, tuple(self.streams), functools.partial(runner, ops))

    def make_way(self) -> None:
        """Run the pending ops, as another thread has work that may rely on them. The caller holds the lock."""
        if not self.is_held_back:
            self.run(issue_all)

    def after(self, release: Callable[[], object]) -> None:
        """Put off a free, or anything else that the pending work must not meet."""
        self._releases.append(release)

    def release(self, forgets_streams: bool) -> None:
        while self._releases:
            self._releases.pop(0)()
            if forgets_streams:  # one of them may be gone now, and later work names its streams again
                self.streams = {handle_of(self.stream)}
