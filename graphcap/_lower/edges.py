"""Which ops must wait for which. Ops go by their position in the recorded order; a set of them is a bit mask."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from graphcap._ir.footprints import Footprint, Span

Dependencies = Sequence[Sequence[int]]


class _Memory:
    """The address space, cut into ranges that each have one last writer and one set of readers since."""

    def __init__(self) -> None:
        self._starts: list[float] = [float("-inf")]
        self._writer = [0]
        self._readers = [0]

    def _cut(self, address: int) -> int:
        at = bisect_right(self._starts, address)
        if self._starts[at - 1] == address:
            return at - 1
        self._starts.insert(at, address)
        self._writer.insert(at, self._writer[at - 1])
        self._readers.insert(at, self._readers[at - 1])
        return at

    def _ranges(self, span: Span) -> tuple[int, int]:
        """Return the first range of a span and the one after its last. Most spans are one range already."""
        starts = self._starts
        at = bisect_right(starts, span[0])
        if at < len(starts) and starts[at] == span[1] and starts[at - 1] == span[0]:
            return at - 1, at
        return self._cut(span[0]), self._cut(span[1])

    def read(self, span: Span, op: int) -> int:
        """Note a read, and return the ops that it waits for."""
        conflicts = 0
        for at in range(*self._ranges(span)):
            conflicts |= self._writer[at]
            self._readers[at] |= op
        return conflicts

    def write(self, span: Span, op: int) -> int:
        """Note a write, and return the ops that it waits for."""
        first, last = self._ranges(span)
        conflicts = self._writer[first] | self._readers[first]
        self._writer[first], self._readers[first] = op, 0
        if last > first + 1:
            for at in range(first + 1, last):
                conflicts |= self._writer[at] | self._readers[at]
            del self._starts[first + 1 : last], self._writer[first + 1 : last], self._readers[first + 1 : last]
        return conflicts


class _Reduction:
    """A graph that grows op by op, and keeps only the edges that no longer path implies."""

    def __init__(self) -> None:
        self.edges: list[tuple[int, ...]] = []
        self.finished_with: list[int] = []
        """Each op has a set here of itself and all the ops that come before it."""

    def add(self, waits_for: int) -> None:
        direct = []
        implied = 0
        while waits_for:
            # The latest op cannot be implied by another, as edges only lead forwards.
            latest = waits_for.bit_length() - 1
            direct.append(latest)
            implied |= self.finished_with[latest]
            waits_for &= ~implied
        self.finished_with.append(implied | 1 << len(self.edges))
        self.edges.append(tuple(reversed(direct)))


def dependencies(footprints: Iterable[Footprint]) -> list[tuple[int, ...]]:
    """Return for each op the earlier ops that it must wait for, without those that the others imply."""
    graph = _Reduction()
    memory = _Memory()
    barrier = writers = readers_of_all = 0
    for index, footprint in enumerate(footprints):
        op = 1 << index
        if footprint.writes_all is not None:
            graph.add(op - 1)
            memory = _Memory()
            barrier, writers, readers_of_all = op, 0, 0
            continue
        waits_for = barrier
        for span in footprint.reads:
            if span[0] < span[1]:
                waits_for |= memory.read(span, op)
        if footprint.reads_all is not None:
            waits_for |= writers
            readers_of_all |= op
        for span in dict.fromkeys(footprint.writes):
            if span[0] < span[1]:
                waits_for |= memory.write(span, op) | readers_of_all
                writers |= op
        graph.add(waits_for & ~op)
    return graph.edges


def critical_path(deps: Dependencies, costs: Sequence[float] | None = None) -> list[int]:
    """Return the ops of the costliest chain, in order. Without costs, every op counts as one."""
    finish = finish_times(deps, _checked(deps, costs))
    path = []
    before: Sequence[int] = range(len(deps))
    while before:
        path.append(max(before, key=lambda op: (finish[op], op)))
        before = deps[path[-1]]
    return path[::-1]


def limit_width(deps: Dependencies, width: int, costs: Sequence[float] | None = None) -> list[tuple[int, ...]]:
    """Add forward edges until at most ``width`` ops can run at once, keeping the critical path short.

    The best choice is NP-hard, so this takes the best of a few greedy ones.
    """
    if width < 1:
        raise ValueError(f"width must be at least 1, not {width}")
    costs = _checked(deps, costs)
    remaining = list(costs)
    for op in reversed(range(len(deps))):
        for earlier in deps[op]:
            remaining[earlier] = max(remaining[earlier], costs[earlier] + remaining[op])
    bound = max(max(remaining, default=0.0), sum(costs) / width)

    best, edges = _fill_lanes(deps, width, costs, None)
    # Starting each op at once can take the lane that a more urgent one needs. So try letting ops use their slack.
    for deadline in (bound, (2 * bound + best) / 3, (bound + 2 * best) / 3):
        if best <= deadline * (1 + 1e-9):
            break
        length, other = _fill_lanes(deps, width, costs, [deadline - time for time in remaining])
        if length < best:
            best, edges = length, other
    return edges


def _fill_lanes(
    deps: Dependencies, width: int, costs: Sequence[float], latest_start: Sequence[float] | None
) -> tuple[float, list[tuple[int, ...]]]:
    """Put each op at the end of one of ``width`` chains. Returns the length of the critical path, and the edges.

    With ``latest_start``, an op opens a new lane only if it would be late in all the others.
    """
    graph = _Reduction()
    finish: list[float] = []
    tails: list[int] = []
    for op, before in enumerate(deps):
        ready = max((finish[earlier] for earlier in before), default=0.0)
        waits_for = implied = 0
        for earlier in before:
            waits_for |= 1 << earlier
            implied |= graph.finished_with[earlier]
        latest = ready if latest_start is None else max(ready, latest_start[op])
        in_time = [tail for tail in tails if finish[tail] <= latest]
        free = [tail for tail in in_time if implied >> tail & 1]
        # Of the lanes that will do, the busiest leaves the most room for the ops to come.
        if free:
            tail = max(free, key=finish.__getitem__)
        elif len(tails) < width and (latest_start is None or not in_time):
            tail = None
        else:
            tail = max(in_time, key=finish.__getitem__) if in_time else min(tails, key=finish.__getitem__)
        if tail is not None:
            tails.remove(tail)
            waits_for |= 1 << tail
            ready = max(ready, finish[tail])
        tails.append(op)
        graph.add(waits_for)
        finish.append(ready + costs[op])
    return max(finish, default=0.0), graph.edges


def _checked(deps: Dependencies, costs: Sequence[float] | None) -> Sequence[float]:
    if costs is None:
        return [1.0] * len(deps)
    if len(costs) != len(deps):
        raise ValueError(f"got {len(costs)} costs for {len(deps)} ops")
    return costs


def finish_times(deps: Dependencies, costs: Sequence[float]) -> list[float]:
    finish: list[float] = []
    for before, cost in zip(deps, costs, strict=True):
        finish.append(max((finish[earlier] for earlier in before), default=0.0) + cost)
    return finish
