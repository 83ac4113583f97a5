"""Serves a call in follow mode: the body runs, and its device work goes into graphs that are patched to fit."""

import warp as wp

from graphcap._cpython.interrupts import Undoing
from graphcap._ir import prices
from graphcap._ir.causes import Cause, Code, Severity
from graphcap._ir.listener import Call
from graphcap._ir.ops import Runner, flatten
from graphcap._plan.matching import Matcher
from graphcap._trace.lookout import Lookout
from graphcap._trace.observer import visibly
from graphcap._trace.record.recorder import Recorder, claim

MOST_CALLS_WITHOUT_A_GRAPH = 24
_MOST_INSTRUCTIONS_PER_OP = 250
"""A lookout checks instructions, which would cost a step of mostly Python many times its own time."""


class Follower:
    """Follows the calls of one instance."""

    def __init__(self, device: wp.Device, schedules: bool) -> None:
        self.device = device
        self.matcher = Matcher(device, schedules)
        self.recorder = Recorder(device, is_following=True)
        self._lookout = Lookout(self.recorder.expose, device.is_cpu)
        self.seconds = 0.0
        """All the calls that it has followed have taken this long."""
        self.loss = 0.0
        """By its price, the latest call has taken so much longer than a plain one."""
        self.kernels = 0
        """The latest call has had so many of Warp's ops and of torch's."""
        self._heavy_calls = 0
        """So many calls in a row ran mostly Python. One alone may have imported a module, or logged an error."""
        self._last_cause: Cause | None = None

    @property
    def used_a_graph(self) -> bool:
        return self.matcher.last_hit == self.matcher.calls

    def follow(self, call: Call, runner: Runner) -> object:
        """Run the body, and have ``runner`` launch its ops. That is the matcher's ``run``, or something around it."""
        recorder = self.recorder
        with Undoing(recorder.end):
            self.matcher.calls, self.matcher.ops_in_graphs = self.matcher.calls + 1, 0
            if not claim.take(recorder):  # another thread has just begun to record
                return visibly(*call)
            recorder.restart(runner)
            recorder.open(records_torch=False)
            result = self._lookout.follow(call)
            watched, top = self._lookout.instructions, recorder.recording.top
            self.loss = max(watched * prices.WATCHED - len(top) * prices.OP, 0)
            self.kernels = len(top) + (recorder.torch.count if recorder.torch else 0)
            least_ops = watched // _MOST_INSTRUCTIONS_PER_OP - 10
            is_heavy = least_ops > 0 and least_ops > sum(1 for _ in flatten(top))
            self._heavy_calls = self._heavy_calls + 1 if is_heavy else 0
            return result

    def obstacle(self, python_calls: int) -> Cause | None:
        """Return a reason to give following up, if the latest call has shown one."""
        cause, matcher = self.recorder.cause, self.matcher
        before, self._last_cause = self._last_cause, cause
        if cause is not None and cause.severity is Severity.EAGER and (before == cause or not cause.may_pass):
            return cause
        if matcher.failure is not None:
            return Cause(Code.GRAPH_REFUSED, (matcher.failure,))
        if min(matcher.calls - matcher.last_hit - 1, python_calls) >= MOST_CALLS_WITHOUT_A_GRAPH:
            return Cause(Code.NEVER_REPEATS)
        return Cause(Code.MOSTLY_PYTHON) if self._heavy_calls > 1 else None
