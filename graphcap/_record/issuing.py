"""A recorder for the capture of sealed calls. It keeps nothing back, but hands each of Warp's ops to that capture."""

import gc
from collections.abc import Callable

import warp as wp

from graphcap._hooks import patcher
from graphcap._ir.causes import Cause
from graphcap._ir.footprints import Spans
from graphcap._ir.listener import T
from graphcap._ir.ops import Op, Primitive
from graphcap._messages import words_for
from graphcap._record.recorder import Recorder, State


class Issuing(Recorder):
    """A graph must keep it, as it owns the temporaries."""

    defers = False

    def __init__(self, device: wp.Device, issue: Callable[[Op], object]) -> None:
        super().__init__(device, beside_capture=True)
        self._issue, self._ops = issue, list[Op]()
        self.memory = Spans(())
        """Afterwards: that of the arrays which were made."""

    def run(self, work: Callable[[], T]) -> T:
        with self.opened(records_torch=False):
            result = work()
            gc.collect()  # an array that only a cycle holds would leave the arena, and be freed under the graph
            self.memory = Spans(self.arena.spans())
        return result

    def open(self, records_torch: bool) -> None:
        self._state = State.RECORDING
        patcher.install(self)

    def record(
        self, primitive: Primitive, data: object, stream: int | None, bodies: tuple[tuple[Op, ...], ...] = ()
    ) -> bool:
        self._ops.append(op := Op(primitive, data, bodies))
        self.unrecorded(self._issue, op)
        return True

    def _meet(self, cause: Cause, splits: bool) -> None:
        raise RuntimeError(words_for(cause))
