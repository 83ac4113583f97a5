"""Records sealed calls while torch captures them. Each of Warp's ops is handed to that capture at once."""

import gc
from collections.abc import Callable

import warp as wp

from graphcap._cpython.interrupts import Undoing
from graphcap._cuda import cuda_graph
from graphcap._cuda.interface import Driver
from graphcap._ir.causes import Cause
from graphcap._ir.footprints import Spans
from graphcap._ir.listener import T, own_listener
from graphcap._ir.ops import Op, Primitive, serial
from graphcap._messages import words_for
from graphcap._trace.record.recorder import Phase, Recorder
from graphcap._warp import internals
from graphcap._warp.hooks import patcher


def _stream_from_torch(stream_or_device: object) -> object:
    """Every op goes to the capture anyway, and to switch to its stream would make that wait for work outside it."""
    listener = own_listener()
    return _STREAM.original(stream_or_device) if listener is None else listener.pending.device.stream


_STREAM = patcher.Redirect(internals.stream_from_torch, _stream_from_torch)


class IssuingRecorder(Recorder):
    """The captured graph must keep this recorder alive, as it owns the temporaries."""

    defers = False

    def __init__(self, device: wp.Device, driver: Driver, stream: object) -> None:
        """The capture is open on ``stream``."""
        super().__init__(device, beside_capture=True)
        self._driver, self._stream, self._ops = driver, stream, list[Op]()
        self.memory = Spans(())
        """After ``run``, this is the memory of the arrays that the work has made."""

    def run(self, work: Callable[[], T]) -> T:
        with self.opened(records_torch=False), Undoing(lambda: setattr(_STREAM.function, "__code__", _STREAM.code)):
            _STREAM.function.__code__ = _STREAM.detour
            result = work()
            gc.collect(0)  # an array that only a new cycle holds would leave the arena, and be freed under the graph
            self.memory = Spans(self.arena.spans())
        return result

    def open(self, records_torch: bool) -> None:
        self._phase = Phase.RECORDING
        patcher.install(self)

    def record(
        self, primitive: Primitive, data: object, stream: int | None, bodies: tuple[tuple[Op, ...], ...] = ()
    ) -> bool:
        self._ops.append(op := Op(primitive, data, bodies))
        # As a node, since some ops can be issued only on Warp's current stream, which is not the capture's.
        self.unrecorded(cuda_graph.append_to_capture, self._driver, self._stream, serial([op]))
        return True

    def _meet(self, cause: Cause, splits: bool) -> None:
        raise RuntimeError(words_for(cause))
