"""Gathers tasks into few kernels, and orders those among the work that is not fused.

The threads of a kernel cannot wait for each other. So two tasks share a kernel if they do not depend on each other, or
if each thread needs only what it has computed itself. Tasks of the second kind form a *crew*, which one thread runs.
"""

import dataclasses
import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import cast

from graphcap._ir.footprints import Span, Spans
from graphcap._ir.heard import Work
from graphcap._ir.ops import whole_footprint
from graphcap._lower.edges import dependencies
from graphcap._lower.fuse.scalars import Scalars
from graphcap._lower.fuse.tasks import Task, Touch, footprint_of, meet

LARGE = 1 << 19
"""So many threads fill the device, so they gain nothing from sharing a kernel."""
_MOST_NODES = 1200
"""Kernels are compiled side by side, and the largest decides how long that takes."""
_MOST_ARGUMENTS = 400
"""A kernel's arguments have 4 KiB, and each takes at most 8 bytes."""
_MOST_TOUCHES = 512
"""A write is compared with each touch of its memory, so a stage takes no further one after so many."""
_WORTH_SHARING = 6
"""Tasks that have so many nodes in common become a crew."""


@dataclasses.dataclass(eq=False)
class Crew:
    tasks: list[Task]
    nodes: set[int]
    arguments: set[object]

    @property
    def threads(self) -> int:
        return self.tasks[0].threads


def _fit(crews: Sequence[Crew]) -> bool:
    nodes, arguments = set[int]().union(*(c.nodes for c in crews)), set[object]().union(*(c.arguments for c in crews))
    return len(nodes) <= _MOST_NODES and len(arguments) <= _MOST_ARGUMENTS


class _Stage:
    """Holds crews that can all run at once."""

    def __init__(self, scalars: Scalars, memory: Spans) -> None:
        self._scalars, self._memory = scalars, memory
        self._crews: dict[int, Crew] = {}
        """This maps the root of each task to its crew."""
        self._touches: defaultdict[Span | None, list[tuple[Touch, Task]]] = defaultdict(list)
        self._computed_by: dict[int, int] = {}

    def admit(self, task: Task) -> bool:
        """Take a task whose predecessors are done or are here, or return False if it has to wait for the next stage."""
        if task.root in self._crews:  # the same check once more
            return True
        regions, bound = [self._memory.around(touch.span) for touch in task.touches], dict[Crew, None]()
        for touch, region in zip(task.touches, regions, strict=True):
            if touch.writes and len(self._touches[region]) > _MOST_TOUCHES:
                return False
            for other, owner in self._touches[region]:
                if (stays := meet(self._scalars, touch, other)) is not None:
                    if not stays or owner.threads != task.threads:
                        return False
                    bound[self._crews[owner.root]] = None
        numbers = (node for node in task.nodes if self._scalars.nodes[node].kind == "number")
        crews = [*bound, Crew([task], set(task.nodes), {*numbers, *(touch.buffer for touch in task.touches)})]
        if bound and not _fit(crews):
            return False
        for crew in self._sharing_with(task):
            crews += [crew] if crew not in crews and _fit([*crews, crew]) else []
        self._unite(crews)
        self._computed_by.update(dict.fromkeys(task.nodes, task.root))
        for touch, region in zip(task.touches, regions, strict=True):
            self._touches[region].append((touch, task))
        return True

    def _sharing_with(self, task: Task) -> list[Crew]:
        nodes, counts = self._scalars.nodes, defaultdict[Crew, int](int)
        for node in sorted(task.nodes & self._computed_by.keys()):
            counts[self._crews[self._computed_by[node]]] += bool(nodes[node].operands)
        return [crew for crew, count in counts.items() if count >= _WORTH_SHARING and crew.threads == task.threads]

    def _unite(self, crews: Sequence[Crew]) -> None:
        whole, *others = sorted(crews, key=lambda crew: -len(crew.tasks))
        for crew in others:
            whole.tasks += crew.tasks
            whole.nodes |= crew.nodes
            whole.arguments |= crew.arguments
        whole.tasks.sort(key=lambda task: task.definition.place)
        self._crews.update((task.root, whole) for task in whole.tasks)

    def kernels(self) -> Iterator[list[Crew]]:
        shared: list[Crew] = []
        nodes = arguments = 0
        for crew in dict.fromkeys(self._crews.values()):
            if crew.threads >= LARGE:
                yield [crew]
                continue
            nodes, arguments = nodes + len(crew.nodes), arguments + len(crew.arguments)
            if shared and (nodes > _MOST_NODES or arguments > _MOST_ARGUMENTS):
                yield shared
                shared, nodes, arguments = [], len(crew.nodes), len(crew.arguments)
            shared.append(crew)
        yield from [shared] if shared else []


def arrange(items: Sequence[Task | Work], scalars: Scalars) -> Iterator[Work | list[Crew]]:
    """Yield the work and the kernels in an order that is right. Tasks wait until nothing else can go on."""
    needs = dependencies(footprint_of([item]) if isinstance(item, Task) else whole_footprint(item.op) for item in items)
    memory = Spans(touch.span for item in items if isinstance(item, Task) for touch in item.touches)
    missing, followers = list(map(len, needs)), defaultdict[int, list[int]](list)
    ready: dict[type, list[int]] = {Task: [], Work: []}
    for at, earlier in enumerate(needs):
        ready[type(items[at])] += [] if earlier else [at]
        for other in earlier:
            followers[other].append(at)

    def finish(done: int) -> None:
        for at in followers[done]:
            missing[at] -= 1
            if not missing[at]:
                heapq.heappush(ready[type(items[at])], at)

    while ready[Work] or ready[Task]:
        while ready[Work]:
            yield cast(Work, items[at := heapq.heappop(ready[Work])])
            finish(at)
        stage, later = _Stage(scalars, memory), []
        while ready[Task]:
            task = cast(Task, items[at := heapq.heappop(ready[Task])])
            finish(at) if stage.admit(task) else later.append(at)
        ready[Task] = sorted(later)
        yield from stage.kernels()
