"""Fuses a capture's small ops into generated kernels that keep every bit. This pass is pure.

``table`` spells each op as assignments. ``inlining`` picks those to store, ``tasks`` expands them to what one thread
does, ``kernels`` gathers the tasks, and ``source`` writes the code. ``samples`` says how to probe a spelling.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphcap._ir.heard import TorchOp, Work
from graphcap._ir.ops import whole_footprint
from graphcap._lower.fuse import inlining, kernels, source, table
from graphcap._lower.fuse.inlining import Definition, Item
from graphcap._lower.fuse.kernels import LARGE, Crew
from graphcap._lower.fuse.source import Kernel
from graphcap._lower.fuse.tasks import Expander, Task, meet


class Fused(NamedTuple):
    steps: list[Work | Kernel]
    """These do all the work, if they run in this order."""
    replaced: list[TorchOp]
    """The kernels stand for these ops."""

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]


def fuse(works: Sequence[Work], may_replace: Callable[[TorchOp], bool] = lambda _: True) -> Fused:
    kept = {id(work) for work in works if work.heard is None or not may_replace(work.heard)}
    while isinstance(outcome := _expand(inlining.link(_items_of(works, kept))), Work):
        kept.add(id(outcome))
    items, expander = outcome
    steps: list[Work | Kernel] = []
    for step in kernels.arrange(items, expander.scalars):
        steps.append(step if isinstance(step, Work) else _as_it_was(step) or source.write(step, expander.scalars))
    unfused = {id(step) for step in steps}
    return Fused(steps, [work.heard for work in works if work.heard and id(work) not in unfused])


def _items_of(works: Sequence[Work], kept: set[int]) -> list[Item]:
    items, epoch = list[Item](), 0
    for work in works:
        assignments = None if id(work) in kept or work.heard is None else table.spell(work.heard)
        items += [work] if assignments is None else [Definition(each, work, epoch) for each in assignments]
        epoch += assignments is None
    return items


def _expand(items: Sequence[Item]) -> tuple[list[Task | Work], Expander] | Work:
    """Return the tasks among the other work, or an op that cannot be fused after all.

    A task must not overwrite what its other threads read. If inlining has brought that about, it is taken back.
    """
    while True:
        inlining.decide(items)
        expander, found, is_sound = Expander(), list[Task | Work](), True
        for item in items:
            found += [item] if isinstance(item, Work) else expander.tasks_of(item) if item.is_stored else ()
        for definition in _undermined([task for task in found if isinstance(task, Task)], expander):
            if not definition.inlined:
                return definition.work
            for other in definition.inlined.values():
                other.is_stored = other.is_only_stored = True
            is_sound = False
        if is_sound:
            return found, expander


def _undermined(tasks: Sequence[Task], expander: Expander) -> list[Definition]:
    """List the definitions that read what they write, other than each thread its own element."""
    by_definition: dict[Definition, list[Task]] = {}
    for task in tasks:
        by_definition.setdefault(task.definition, []).append(task)

    def is_undermined(own: list[Task]) -> bool:
        writes = [(touch, task) for task in own for touch in task.touches if touch.writes]
        reads = [(touch, task) for task in own for touch in task.touches if not touch.writes]
        meetings = ((meet(expander.scalars, a, b), ours is theirs) for a, ours in writes for b, theirs in reads)
        return any(stays is not None and not (stays and is_one_task) for stays, is_one_task in meetings)

    return [definition for definition, own in by_definition.items() if is_undermined(own)]


def _as_it_was(crews: Sequence[Crew]) -> Work | None:
    """Return the op if a kernel would be just one large op on dense tensors, where torch's own is at least as fast.

    An op that has scratch memory must wait for everything, and so cannot take a kernel's place in the order.
    """
    (task, *others), work = crews[0].tasks, crews[0].tasks[0].definition.work
    is_alone = task.threads >= LARGE and not others and not task.definition.inlined
    assert work.heard is not None
    is_vectorised = all(touch.element.terms == task.touches[0].element.terms for touch in task.touches)
    is_whole = len(work.heard.outputs) == 1 and table.is_pointwise(work.heard.name)
    return work if is_alone and is_vectorised and is_whole and not whole_footprint(work.op).writes_all else None
