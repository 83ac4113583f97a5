"""Tier 2: finds the fastest form of a hot graph, while that graph goes on serving calls.

A *form* is one executable graph for the run. The first has torch's own kernels, and has passed the self-check against
the calls made one by one. The others are fused, or have branches. Each of those passes the self-check against the
first, and then all are timed against each other on launches that happen anyway.
"""

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from graphcap import _torch
from graphcap._cpython.interrupts import Undoing, is_interrupt
from graphcap._cuda.assembly import Assembly
from graphcap._cuda.cuda_graph import Piece
from graphcap._cuda.exclusive import exclusively, is_exclusive
from graphcap._ir import prices
from graphcap._ir.heard import Work
from graphcap._ir.ledger import Ledger
from graphcap._ir.listener import active
from graphcap._ir.ops import Node, Op, serial
from graphcap._lower import layout
from graphcap._lower.fuse import table
from graphcap._lower.fuse.source import THREADS, Kernel
from graphcap._lower.proving import Proving
from graphcap._lower.race import Race

Arrange = Callable[[Sequence[Op]], Sequence[Node]]
_SECONDS_BETWEEN_LOOKS = 0.005
_PROBES_IN_A_CALL = 12


class Tuning(NamedTuple):
    """Says what tier 2 may do with one stage's graphs."""

    fuses: bool
    has_branches: bool

    def may_fuse(self, name: str, arguments: Sequence[Any]) -> bool:
        return table.may_fuse(name, arguments)

    def start(self, recording: Any, ledger: Ledger) -> "Tuner":
        return Tuner(recording, self, ledger)


class Form(NamedTuple):
    captured: Any
    fused_ops: int = 0
    """So many ops have become so many ``kernels``."""
    kernels: int = 0


@dataclasses.dataclass
class Findings:
    """What ``explain`` tells of a graph in tier 2."""

    ops: int
    is_settled: bool = False
    times: list[tuple[Form, float]] = dataclasses.field(default_factory=list)
    unmatched: Sequence[str] = ()
    """These ops stay torch's, as their probes have failed."""
    refusal: str | None = None
    compile_seconds: float = 0.0


class Tuner:
    def __init__(self, recording: Any, tuning: Tuning, ledger: Ledger) -> None:
        self._recording, self._tuning, self._ledger = recording, tuning, ledger
        self.written = list(recording.written)
        """The self-check compares this memory."""
        self.findings = Findings(len(recording.works))
        self._numbers: Sequence[float] | None = None
        self._values: list[bytes] | None = None
        self._first_layout = recording.facts.arrange or serial
        self._forms = [self._build(recording.works, self._first_layout)]
        """These have passed the self-check. The first serves while no race is on."""
        self._unchecked: list[Form] = []
        self._proving: Proving | None = None
        self._race: Race | None = None
        self._price = prices.of_tuning(sum(len(work.heard.outputs) if work.heard else 1 for work in recording.works))
        self._began = self._next_look = 0.0
        self._next: Callable[[Tuner], bool] | None = Tuner._begin
        self._launch = self._forms[0].captured.launch

    @property
    def form(self) -> Form:
        return self._forms[0]

    def patch(self, numbers: Sequence[float]) -> bool:
        if self._next is None:
            return self._forms[0].captured.patch(numbers)  # type: ignore[no-any-return]
        self._numbers = numbers
        return all(form.captured.patch(numbers) for form in (*self._forms, *self._unchecked))

    def bind(self, values: list[bytes]) -> None:
        self._values = values
        for form in (*self._forms, *self._unchecked):
            form.captured.bind(values)

    def launch(self) -> None:
        if self._next is None or not self._advance(self._next):
            self._launch()

    # The steps of tuning. Each returns whether it has also done the launch's work.

    def _advance(self, step: "Callable[[Tuner], bool]") -> bool:
        if is_exclusive() or active.listener is not None:
            return False
        if self._race is None and not self._ledger.affords_tuning(self._price):
            return False
        try:
            return step(self)
        except Exception as error:  # whatever it was, no work has been done, and the first form can go on serving
            if is_interrupt(error) or step is Tuner._run_a_lap:
                raise
            logging.getLogger("graphcap").debug("a graph stays as it is", exc_info=True)
            self.findings.refusal = f"{type(error).__name__}: {error}".partition("\n")[0]
            self._settle(0)
            return False

    def _begin(self) -> bool:
        generated = self._recording.capturer.generated_kernels() if self._tuning.fuses else None
        if generated is None:
            self.findings.refusal = "NVRTC is not installed" if self._tuning.fuses else None
            self._next = Tuner._build_forms
        else:
            with self._paying():
                self._proving = Proving(self._recording.works, self._recording.capturer, generated)
            self._began, self._next = perf_counter(), Tuner._await_kernels
            self._proving.is_compiled(waits=False)
        return False

    def _await_kernels(self) -> bool:
        """Without the clock the call waits for the compiler, so that each run takes the same course."""
        assert self._proving is not None
        if (is_timed := self._ledger.is_timed) and perf_counter() < self._next_look:
            return False
        self._next_look = perf_counter() + _SECONDS_BETWEEN_LOOKS
        if self._proving.is_compiled(waits=not is_timed):
            self.findings.compile_seconds, self._next = perf_counter() - self._began, Tuner._probe
        return False

    def _probe(self) -> bool:
        assert self._proving is not None
        with self._paying():
            if self._proving.probe(_PROBES_IN_A_CALL if self._ledger.is_timed else None):
                self._next = Tuner._build_forms if self._proving.holds() else Tuner._await_kernels
        return False

    def _build_forms(self) -> bool:
        steps, fused_ops = self._recording.works, 0
        if (proving := self._proving) is not None:
            steps, fused_ops = proving.fused.steps, len(proving.fused.replaced)
            self.findings.unmatched = proving.unmatched
        with self._paying(), exclusively() as is_alone:  # some of Warp's ops are captured
            if is_alone:
                forms = [self._build(steps, serial, fused_ops)] if fused_ops else []
                if self._tuning.has_branches and (fused_ops or self._first_layout is serial):
                    forms += filter(None, [self._build_with_branches(steps, fused_ops)])
                self._unchecked, self._next = list(filter(self._is_up_to_date, forms)), Tuner._check_a_form
        return False

    def _is_up_to_date(self, form: Form) -> bool:
        if self._values is not None:
            form.captured.bind(self._values)
        return self._numbers is None or form.captured.patch(self._numbers)

    def _check_a_form(self) -> bool:
        if self._unchecked:
            with self._paying(), exclusively() as is_alone:
                return is_alone and self._launch_checked()
        if self._ledger.is_timed and len(self._forms) > 1:
            self._race, self._next = Race(self._recording.capturer, len(self._forms)), Tuner._run_a_lap
        else:
            self._settle(len(self._forms) - 1)
        return False

    def _launch_checked(self) -> bool:
        recording, form = self._recording, self._unchecked[0]
        made = [(buffer.start, buffer.end) for buffer in recording.made]
        launches = self.form.captured.launch, form.captured.launch
        is_equal = _torch.self_check.graphs_agree(recording.capturer.device, *launches, self.written, made)
        self._forms, self._unchecked = [*self._forms, *[form] * is_equal], self._unchecked[1:]
        if not is_equal and form.fused_ops:  # torch's own kernels can still have branches
            self._proving, self._forms, self._unchecked, self._next = None, self._forms[:1], [], Tuner._build_forms
        if not is_equal:
            self.findings.refusal = f"its {'fused form' if form.fused_ops else 'form with branches'} gave other bits"
        return is_equal

    def _run_a_lap(self) -> bool:
        assert self._race is not None
        launches = [functools.partial(_launch_form, form) for form in self._forms]
        if (winner := self._race.launch(launches, None)) is not None:
            self.findings.times = [
                (_outline_of(form), time) for form, time in zip(self._forms, self._race.times, strict=True)
            ]
            self._settle(winner)
        return True

    def _settle(self, winner: int) -> None:
        form = self._forms[winner]
        self._next, self._launch, self._forms, self._unchecked = None, form.captured.launch, [form], []
        self._proving = self._race = self._recording = None
        self.findings.is_settled, self.written = True, []

    def _paying(self) -> Undoing:
        began = perf_counter()
        return Undoing(lambda: self._ledger.spend(self._price, perf_counter() - began))

    # Building

    def _build_with_branches(self, steps: Sequence[Work | Kernel], fused_ops: int) -> Form | None:
        form = self._build(steps, layout.best_guess, fused_ops)
        return None if layout.is_a_chain(form.captured.nodes) else form

    def _build(self, steps: Sequence[Work | Kernel], arrange: Arrange, fused_ops: int = 0) -> Form:
        capturer, marks = self._recording.capturer, self._recording.marks
        kept = {id(step) for step in steps}
        dropped = [work.op.primitive for work in self._recording.works if id(work) not in kept]
        assembly = Assembly(capturer.driver, arrange)

        def complete(graph: Any, find: Callable[[Any], Any]) -> None:
            for node in (node for piece in dropped for node in piece.nodes):
                capturer.driver.remove_node(graph, find(node))
            assembly.ops += [self._op_for(step, graph, find) for step in steps]
            assembly.complete(graph)

        captured = self._recording.graph.instance(complete, assembly, marks, needs_all_marks=not fused_ops)
        return Form(captured, fused_ops, sum(isinstance(step, Kernel) for step in steps))

    def _op_for(self, step: Work | Kernel, graph: Any, find: Callable[[Any], Any]) -> Op:
        if isinstance(step, Work):
            piece = step.op.primitive
            return step.op._replace(primitive=piece.in_a_copy(find)) if isinstance(piece, Piece) else step.op
        capturer = self._recording.capturer
        node = capturer.generated_kernels().add(graph, step.source, step.blocks, THREADS, step.arguments, [])
        name = "fused: " + ", ".join(name for name, _ in Counter(step.names).most_common(4))
        return Op(Piece(capturer.warp_device, name, [node], [node], [node], step.footprint), ())


def _launch_form(form: Form, _: object) -> None:
    form.captured.launch()


def _outline_of(form: Form) -> Form:
    """Return a form without its graph."""
    return form._replace(captured=form.captured._replace(launch=None, bind=None, patch=None))
