"""Turns an operation that involves the host or a variable into something that a guard or a replay repeats."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphcap import _torch
from graphcap._context.caller import here
from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.places import MISSING
from graphcap._ir.causes import Code
from graphcap._ir.hints import Hints
from graphcap._ir.listener import own_listener
from graphcap._ir.statements import DynamicSize, DynamicValue, HostCall, Role
from graphcap._trace.access import Access
from graphcap._trace.takeover import batching
from graphcap._trace.takeover.kept import KeptFunctions
from graphcap._trace.takeover.rows import Made, PickedRows
from graphcap._trace.variables.operands import NotPlain, Operands
from graphcap._trace.variables.script import Planned, Script, Seal
from graphcap._trace.variables.variables import is_scalar, is_warp_value
from graphcap._warp.runtime import runtime

Work = Callable[[], Any]
STATEMENTS_BETWEEN_LOOKS = 256
"""After each so many, a trace asks whether the ledger can pay for more."""


class Operation(NamedTuple):
    name: str
    form: str
    """This is the operation's source, with ``{}`` for each operand."""
    operands: Sequence[Any]
    work: Work


class How(NamedTuple):
    """Says what is known of an operation beside its operands."""

    role: Role = Role.COMPUTE
    waits: bool = False
    """The operation may need the work that is pending."""
    is_torch: bool = False
    makes_arrays: bool = False
    reads_back: Code | None = None
    receiver: object = MISSING
    """This operand has state of its own, and is known to be safe to use in this way."""
    retains: bool = False
    """The operation is autograd's own, which holds on to its operands."""
    only_looks: bool = False
    """The operation asks about its tensors, and gives the device no work."""
    seal: Seal | None = None
    """This makes the call, if that runs the user's Python. See ``sealed.py``."""
    records: bool = False
    """The operation adds to autograd's graph, or changes whether or how a tensor takes part in it."""
    takes_objects: bool = False
    """Any older object may be an operand."""
    keeps_objects: bool = False
    """The user's Python gets the operands, and may keep them for a backward pass."""
    is_optional: bool = False
    """Only its operands make the operation a statement. Else it would be recorded as ops, or its answer guarded."""
    precedes_bodies: bool = False
    """The operation needs nothing of the open conditional bodies, which eager code is sure to run once."""
    may_come_early: bool = False
    """The operation may be made ahead of the device calls before it. See ``HostCall``."""
    may_use_torch: bool = False
    """The operation runs untraced Python, such as a generator's, so a replay must open torch's scopes around it."""
    is_a_script: bool = False
    """The operation is TorchScript's, which may look at sizes and launch kernels where no dispatch mode hears it."""


PURE = How()


def is_data(value: object) -> bool:
    return type(value) is np.ndarray or kind_of(value) is Kind.TENSOR


def _are_plain(operands: Operands) -> bool:
    return all(type(tensor) is _torch.loaded().Tensor for tensor in operands.tensors)


class Planner:
    def __init__(self, access: Access, script: Script | None, hints: Hints) -> None:
        self.access, self.inputs, self.variables, self.script = access, access.inputs, access.variables, script
        self.use = access.use
        self.hints = self.next_hints = hints
        """The next trace should be made with ``next_hints``."""
        self.has_sized = False
        """The step has allocated a Warp array whose size is a variable."""
        self.has_guarded_a_getter = False
        self.has_communication_hook = False
        """The step has used a ``DistributedDataParallel`` that calls Python in a backward pass."""
        self.kept = KeptFunctions(access.known, access.made_code)
        self.loops = set(hints.loops)
        """These loops run backward passes. Each goes by the id of its code and the offset at which a pass starts."""
        self.recorded_events: list[Any] = []
        """The step has recorded these older events of Warp's, so a wait for one is no host call."""
        self._next_look = STATEMENTS_BETWEEN_LOOKS
        self._scopes = _torch.modes.Scopes() if _torch.usable() else None
        self._rows = None if script is None else PickedRows(script, self.variables, self.inputs.scope.constant)

    def operands(self) -> Operands:
        return Operands(self.inputs, self.variables, self.use, None if self.script is None else self.script.loans)

    def may_add_statements(self, in_a_body: bool = False) -> bool:
        """``in_a_body`` is for a statement that may come ahead of the conditional body that is being recorded."""
        if self.script is None or not self.script.is_open or (listener := own_listener()) is None:
            return False
        if self.script.is_sealed:
            return False
        return in_a_body or not (listener.recording.bodies or self.access.journals)

    @property
    def is_in_a_sealed_call(self) -> bool:
        return self.script is not None and self.script.is_sealed

    @property
    def writes_host_memory(self) -> bool:
        """Return whether the step's work so far may have written the host's memory."""
        listener = own_listener()
        has_ops = listener is not None and bool(listener.recording.top or listener.recording.ops)
        return (has_ops and self.is_on_cpu) or (self.script is not None and self.script.writes_host_memory)

    @property
    def is_on_cpu(self) -> bool:
        """Return whether the step's work is for the CPU, where kernels print and write the host's memory."""
        listener = own_listener()
        return bool(((listener and listener.pending.device) or runtime().default_device).is_cpu)

    @property
    def is_beside_a_gpu(self) -> bool:
        """Return whether work for the CPU is the host's affair, as the step's graphs are a GPU's."""
        listener = own_listener()
        return self.hints.is_on_gpu or bool(listener and listener.pending.device and listener.pending.device.is_cuda)

    def call(self, name: str, function: Any, *operands: object, how: How = PURE) -> Work | None:
        return self.operation(self.operation_of(name, function, operands, {}), how)

    def operation_of(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Operation:
        constant = self.inputs.scope.constant
        holes = ["{}"] * len(args) + [f"**{{{{{constant(key)}: {{}}}}}}" for key in kwargs]
        form, work = f"{constant(function)}({', '.join(holes)})", functools.partial(function, *args, **kwargs)
        return Operation(name, form, [*args, *kwargs.values()], work)

    def operation(self, what: Operation, how: How = PURE) -> Work | None:
        """Return what to do in place of the operation, or None to leave it as it is."""
        operands, role = self.operands(), how.role
        if self.script is not None and self.script.made >= self._next_look and self.may_add_statements():
            self._next_look = self.script.made + STATEMENTS_BETWEEN_LOOKS
            self.script.on_progress() if not self.script.is_catching_up else None
        operands.are_kept = how.keeps_objects
        source_of = operands.anything if how.takes_objects else operands.source
        try:
            sources = [operands.receiver(item) if item is how.receiver else source_of(item) for item in what.operands]
        except NotPlain:
            return None
        source, is_torch = what.form.format(*sources), how.is_torch or bool(operands.tensors or how.seal)
        is_arrays = is_torch or (what.name != "is" and (operands.has_numpy or operands.has_arrays or how.makes_arrays))
        is_pure = role is Role.COMPUTE and not is_arrays
        if is_pure and not operands.variables:
            return None
        if is_pure and operands.is_early:
            return self._early(what, source, operands) if self.variables.has_room() else None
        if self.script is None or not self.may_add_statements(is_pure or how.precedes_bodies):
            return None
        has_stream = is_batched = False
        if how.only_looks and not operands.batched:
            is_torch = is_arrays = False
        elif is_torch or (how.may_use_torch and self._scopes is not None):
            if self._scopes is None or (scopes := self._scopes.now()) is None:
                return None
            # An optimiser asks dozens of tensors for their number, which no scope changes.
            for scope in (
                () if what.name == "item" and not scopes.has_stream and _are_plain(operands) else scopes.makers
            ):
                source = f"{self.inputs.scope.constant(scope)}(lambda: {source})"
            has_stream, is_batched = scopes.has_stream, scopes.is_batched
            if (operands.batched and not is_batched) or (is_batched and how.seal):
                return None
            role = Role.HOST if has_stream or operands.has_numpy else Role.TORCH if role is Role.COMPUTE else role
        elif is_arrays:
            role = Role.HOST
        layouts = [_torch.tensors.extent(tensor) for tensor in operands.tensors]
        waits, is_heard = how.waits or is_arrays, is_torch and not how.retains
        only_asks = is_pure or how.only_looks or (how.is_optional and how.role is Role.COMPUTE)
        facts = how.reads_back, layouts, how.retains, how.only_looks, how.seal, how.records
        for_a_rerun = only_asks or how.is_optional, only_asks
        planned = Planned(role, what.name, source, operands, waits, is_heard, *facts, *for_a_rerun, has_stream)
        guesses_size = is_heard and operands.has_numpy and self._may_guess_size(self.script, operands)
        if guesses_size or how.may_come_early:
            planned = planned._replace(guesses_size=guesses_size, may_come_early=how.may_come_early)
        if is_batched:
            return functools.partial(batching.run, self.script, self.variables, planned, what.work)
        is_one_op = is_heard and not how.is_a_script and how.seal is None
        if is_one_op and self._rows is not None and self._rows.may_concern(what.name, operands.variables):
            return functools.partial(self._run_on_rows, planned, what, sources)
        return functools.partial(self.script.run, planned, what.work)

    def _run_on_rows(self, planned: Planned, what: Operation, sources: Sequence[str]) -> Any:
        assert self.script is not None
        assert self._rows is not None
        index, is_new = len(self.script.statements), not self.script.is_catching_up
        result = self.script.run(planned, what.work)
        if is_new and self.script.is_open:
            self._rows.note(Made(index, what.operands, sources, what.form.format(*sources), result))
        return result

    def _may_guess_size(self, script: Script, operands: Operands) -> bool:
        """A batch that NumPy has drawn mostly keeps its size, unlike what follows from the device's data."""
        sources = (item for variable in operands.variables for item in variable.varies_with)
        made = (script.statements[item.statement] for item in sources if isinstance(item, DynamicSize | DynamicValue))
        is_from_the_device = any(isinstance(statement, HostCall) and statement.reads_back for statement in made)
        return not is_from_the_device and here() not in self.hints.unsteady

    def _early(self, what: Operation, source: str, operands: Operands) -> Work:
        """Return work that computes with early variables, and has the guard do the same."""
        is_operator = what.form.startswith(("{}", "-", "~", "+"))
        labels = [operands.label(item, is_operator) for item in what.operands]
        label = what.form.format(*labels) if is_operator else f"{what.name}({', '.join(labels)})"
        variables = self.variables

        def work() -> Any:
            value = MISSING
            try:
                value = what.work()
            finally:
                is_new = is_warp_value(value) and not any(value is item for item in what.operands)
                is_decision = type(value) in (bool, np.bool_)
                if not (is_new or is_decision or is_scalar(value)):  # an exception, too, may depend on the values
                    for variable in operands.variables:
                        variables.pin(variable)
            if is_decision:  # each outcome is a plan of its own
                variables.pin(variables.derive(value, source, label, operands.variables))
            elif is_new or is_scalar(value):
                value = variables.add(variables.derive(value, source, label, operands.variables), value)
            return value

        return work
