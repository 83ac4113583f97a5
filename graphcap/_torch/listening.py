"""Captures a run for tier 2. A dispatch mode hears each op, those of autograd's engine too, and takes its nodes apart.

The result is a graph in which no op waits for another, with a list that says what each op is and which memory it uses.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from graphcap._cpython.interrupts import Undoing
from graphcap._cuda.assembly import join_pieces, take_piece
from graphcap._cuda.cuda_graph import Piece
from graphcap._ir.footprints import Footprint, Spans
from graphcap._ir.heard import Buffer, TorchOp, View, Work, views_in
from graphcap._ir.ops import Op, flatten
from graphcap._ir.runs import RunFacts, Values
from graphcap._torch import lanes, schemas, tensors
from graphcap._torch.allocations import Allocations
from graphcap._torch.capturer import Capturer, is_on_device
from graphcap._torch.instances import Captured, Loose
from graphcap._torch.lanes import LANES, Lane
from graphcap._torch.rooms import Room, bytes_to_spare
from graphcap._torch.schemas import Arguments, Keywords, tensors_in
from graphcap._torch.self_check import Written
from graphcap._torch.watchers import Pieces, Watcher

_MOST_TO_KEEP = 1 << 27
_FILLS_THE_DEVICE = 1 << 24
"""An op on so many bytes gains nothing from a lane, where its result could not use the memory of others."""
_FREE_FOR_WORKSPACES = 1 << 32
"""Torch keeps the workspaces of lanes for good, so they are made only while the device has so much to spare."""
_TAKE_HOST_SCALARS = frozenset("add add_ sub sub_ mul mul_ div div_ fill_ masked_fill masked_fill_ index_put_".split())


class Recording(NamedTuple):
    """All that tier 2 builds graphs from."""

    capturer: Capturer
    graph: Loose
    works: Sequence[Work]
    made: Sequence[Buffer]
    written: Sequence[Written]
    """It writes this memory, which something may read afterwards."""
    marks: Sequence[float]
    facts: RunFacts


class _Mode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self, hear: Callable[[OpOverload, Arguments, Keywords], Any]) -> None:
        self._hear = hear

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import all of dynamo

    def run(self, work: Callable[[], Any]) -> Any:
        depth = torch._C._len_torch_dispatch_stack()

        def close() -> None:
            if torch._C._len_torch_dispatch_stack() > depth:
                torch._C._pop_torch_dispatch_stack(None)

        with Undoing(close):
            torch._C._push_on_torch_dispatch_stack(self)
            return work()

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if schemas.is_composite(func):  # in inference mode it arrives whole
            key = torch._C.DispatchKey.CompositeImplicitAutograd
            return self.run(functools.partial(func._op_dk, key, *args, **kwargs))
        if schemas.is_pure_view(func):
            return func(*args, **kwargs)
        with tensors.subclasses_disabled():
            hear = functools.partial(self._hear, func, args, kwargs)
            return schemas.counting_writes(hear, func, args, kwargs) if "_foreach_" in func.__name__ else hear()


class Listener(Watcher):
    def __init__(self, facts: RunFacts, values: Values, room: Room) -> None:
        super().__init__(facts, values)
        self._room = 0  # a dead result that was spared would seem to be live
        self._ledger, self._capturer = room.ledger, room.capturer
        self._allocations = Allocations(min(bytes_to_spare(room) // 2, _MOST_TO_KEEP))
        self._works: list[Work] = []
        self._line: Any = None
        self._lanes = [Lane(number) for number in range(2 * LANES)]
        has_workspaces = self._ledger.tuning.has_branches and room.capturer.headroom()[1] > _FREE_FOR_WORKSPACES
        self._for_libraries = self._lanes[: LANES if has_workspaces and facts.uses_library else 1]
        self._ready: dict[int, int] = {}
        """This says after how many of torch's own ops in a row each storage has been written."""

    def capture(self, capturer: Capturer, work: Callable[[], object], marks: Sequence[float]) -> Captured:
        concluded: list[Any] = []

        def listen() -> None:
            _Mode(self._hear).run(work)
            self._take_unheard()
            join_pieces(capturer.driver, capturer.stream, [each.op for each in self._works])
            concluded.extend(self._allocations.conclude(self._works))

        for lane in self._for_libraries[1:]:
            capturer.prepare_lane(lane.number, self.facts.differentiates)
        graph = capturer.capture_loose(listen)
        works, older = concluded
        works = [each._replace(op=graph.adopt(each.op)) for each in works]
        graph.detach()
        self._mind_unheard_allocations(works, older)
        made = self._allocations.dtypes
        if not all(capturer.has_memory((buffer.start, buffer.end)) for buffer in made):
            raise RuntimeError("an op has returned older memory")
        written = [Written((buffer.start, buffer.end), dtype) for buffer, dtype in made.items() if buffer.is_live]
        outputs = (view for each in works if each.heard for view in each.heard.outputs)
        written += {Written(v.span, getattr(torch, v.dtype)) for v in outputs if v.buffer not in made and v.size}
        recording = Recording(capturer, graph, works, list(made), written, marks, self.facts)
        tuner = self._ledger.tuning.start(recording, self._ledger)
        return Captured(tuner.launch, tuner.bind, tuner.patch if marks else None, tuner=tuner)

    def before_call(self, index: int | None) -> None:
        if index is not None and index in self.facts.calls:
            self._line = self.facts.calls[index].statement.site.line

    def take_ops(self, ops: Sequence[Op]) -> None:
        self._take_unheard()
        self._works += map(Work, ops)

    def _take_unheard(self) -> None:
        """Some work passes the dispatcher by, such as TorchScript's kernels, and Warp's in a sealed call."""
        self._take("work that torch does not describe", Footprint(writes_all="its memory is not known"), None)

    def _take(self, name: str, footprint: Footprint, heard: TorchOp | None) -> Piece | None:
        capturer = self._capturer
        if (piece := take_piece(capturer.warp_device, capturer.driver, capturer.stream, name, footprint)) is not None:
            self._works.append(Work(Op(piece, (), where=self._line), heard))
        return piece

    def _hear(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        name, given, capturer = func.overloadpacket.__name__, tensors_in(args, kwargs), self._capturer
        if not _is_described_by_its_operands(func) or not all(map(tensors.is_ordinary, given)):
            return func(*args, **kwargs)
        self._take_unheard()
        takes_numbers = name in _TAKE_HOST_SCALARS and any(tensor.dim() for tensor in given)  # or their dtypes count
        arguments = tuple([self._described(item, takes_numbers) for item in schemas.inputs_of(func, args, kwargs)])
        operands, before = views_in(arguments), {_storage_of(tensor) for tensor in given}
        ready = max((self._ready.get(storage, 0) for storage in before), default=0)
        stays = schemas.does_work(func) and not self._ledger.tuning.may_fuse(name, arguments)
        lane = self._lane_for(func, operands, ready) if stays else self._lanes[0]
        frees = capturer.frees()
        result = capturer.on_lane(lane.number, functools.partial(func, *args, **kwargs))
        has_scratch, written = capturer.frees() != frees, schemas.written_by(func, args, kwargs)
        if not all(map(tensors.is_ordinary, results := tensors_in(result))):
            return result
        made = self._note_allocations(filter(is_on_device, (*results, *written)), before, lane)
        ends = {id(tensor): tensor for tensor in (*written, *results) if is_on_device(tensor)}.values()
        outputs = tuple(map(self._allocations.view_of, ends))
        writes = (*(view.span for view in outputs), *((buffer.start, buffer.end) for buffer in made))
        # The lane cannot rely on an op that may be fused away, so that waits for everything if it is not.
        barrier = "it has scratch memory" if has_scratch and not stays else None
        footprint = Footprint(tuple([view.span for view in operands]), writes, writes_all=barrier)
        piece = self._take(name, footprint, TorchOp(name, arguments, outputs, bool(written), func))
        if piece is not None and stays:
            lane.busy_until = ready = max(ready, lane.busy_until) + 1
            if has_scratch or schemas.may_use_a_library(func):
                lane.note_hidden(piece, has_scratch)
        self._ready.update(dict.fromkeys(map(_storage_of, ends), ready))
        return result

    def _lane_for(self, func: OpOverload, operands: Sequence[View], ready: int) -> Lane:
        if not operands or any(view.size * view.itemsize > _FILLS_THE_DEVICE for view in operands):
            return self._lanes[0]
        return lanes.pick(self._for_libraries if schemas.may_use_a_library(func) else self._lanes[LANES:], ready)

    def _note_allocations(self, results: Iterable[torch.Tensor], before: set[int], lane: Lane) -> list[Buffer]:
        made = []
        for tensor in results:
            if (storage := _storage_of(tensor)) and storage not in before and not self._allocations.find(storage):
                made.append(self._allocations.add(tensor, lane.freed.append))
        lane.note_made((buffer.start, buffer.end) for buffer in made)
        return made

    def _described(self, item: Any, takes_numbers: bool) -> Any:
        if isinstance(item, list | tuple):
            return tuple([self._described(each, takes_numbers) for each in item])
        if not isinstance(item, torch.Tensor):
            return item
        if is_on_device(item):
            return self._allocations.view_of(item)
        return item.item() if takes_numbers and item.is_cpu and not item.dim() else ...

    def _mind_unheard_allocations(self, works: Sequence[Work], older: Sequence[Buffer]) -> None:
        """Memory that the capture has allocated past the dispatcher may lie where any op has had its scratch."""
        with tensors.subclasses_disabled():
            inputs = Spans(tensors.storage_span(self.values.of(operand)) for operand in self.facts.tensors)
        of_warp = [work.op for work in works if not isinstance(work.op.primitive, Piece)]
        spans = [(buffer.start, buffer.end) for buffer in older]
        spans += (span for op in flatten(of_warp) for span in op.primitive.spans(op))
        unheard = [span for span in spans if self._capturer.has_memory(span) and not inputs.overlaps(span)]
        for work in works if unheard and self._lanes[0].with_scratch is not None else ():
            if isinstance(piece := work.op.primitive, Piece) and self._lanes[0].token in piece.writes:
                piece.writes += unheard


def watcher_for(facts: RunFacts, values: Values, room: Room, is_promoted: bool) -> Watcher:
    if is_promoted:
        return Listener(facts, values, room)
    return Watcher(facts, values) if facts.arrange is None else Pieces(facts, values, room.capturer)


@functools.cache
def _is_described_by_its_operands(func: OpOverload) -> bool:
    """Any other op may reach beyond its tensors, or point one at older memory, which would then seem to be new."""
    return func.namespace == "aten" and torch.Tag.inplace_view not in func.tags and "as_strided" not in func.__name__


def _storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
