"""Takes over calls of compiled code: of what ``torch.compile`` has made, and of Triton's kernels.

Each is a sealed call that a replay makes again on the host, so its own checks, caches and compilers stay in charge.
"""

import functools
import operator
import types
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from graphcap import _torch
from graphcap._cpython import frames
from graphcap._cpython.events import with_events
from graphcap._cpython.interrupts import Undoing, is_interrupt
from graphcap._guards import places
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.causes import Code, Severity
from graphcap._torch import compiled, compiled_reads, support, triton_kernels
from graphcap._torch.compiled import Part
from graphcap._torch.uncompiled import keep_callbacks_from_compiler
from graphcap._trace.access import Access
from graphcap._trace.observer import Observer, current_observer, needs_python, visibly
from graphcap._trace.takeover.planner import Planner, Work
from graphcap._trace.takeover.sealed import Sealed


def _fall_back(code: Code, *data: object) -> None:
    """Have the step run eagerly. Follow mode would open a dispatch mode, under which some ops round in another way."""
    needs_python(code, *data, severity=Severity.EAGER)


class _Gate:
    """Picks the frames to trace within one call of compiled code. See ``observer.Gate``."""

    def __init__(self, name: str, part_of: Callable[[FrameType, bool], Part], access: Access) -> None:
        self._name, self._part_of, self._access = name, part_of, access
        self.has_entered = False
        """The compiled function itself has been traced, and not just something that it has called."""
        self._awaited_code: types.CodeType | None = None

    def admits(self, frame: FrameType, observer: Observer) -> bool | None:
        is_called_by_users = frame.f_back is not None and observer.hook.observes(frame.f_back)
        if frame.f_code is self._awaited_code:
            self._awaited_code = None
        part = self._part_of(frame, is_called_by_users)
        if part is Part.COMPILER:
            _fall_back(Code.COMPILES, self._name)
            observer.unhook()
        elif part is Part.CUDA_GRAPHS:
            _fall_back(Code.TORCH_GRAPH)
        elif part is Part.UNCOMPILED:
            _fall_back(Code.COMPILED_BREAKS, self._name)
        elif part is Part.USERS and is_called_by_users:
            return None
        return part in (Part.USERS, Part.REWRITTEN)

    def begins(self, frame: FrameType) -> None:
        self.has_entered |= compiled.is_in_wrapper(frame.f_back)
        if (original := compiled.original_of(code := frame.f_code)) is None:
            return
        inputs = self._access.inputs
        if (entry := compiled.entry_of(original, code)) is None or not self._read(frame, entry):
            _fall_back(Code.COMPILED_READS, self._name)
            return
        ask = inputs.scope.constant(functools.partial(compiled.is_cached, original, code))
        inputs.learn(True, f"{ask}()", (), f"whether torch.compile still has its code for {self._name}")

    def _read(self, frame: FrameType, entry: Any) -> bool:
        """Have the tracer see what dynamo's guards have just read."""
        access, code, reads = self._access, frame.f_code, compiled_reads.reads_of(entry)
        if compiled_reads.depends_on_data(entry) or (made := compiled_reads.reader_of(reads, frame)) is None:
            return False
        reader, helpers = made
        variables = dict(zip(code.co_varnames, frames.arguments_in(frame), strict=False))
        cells = frames.function_of(frame).__closure__ or ()
        for name, cell in zip(code.co_freevars, cells, strict=True):
            if any(read.source == f"L[{name!r}]" for read in reads):
                access.cell(cell)
                variables[name] = places.get(cell, "cell_contents")
        access.made_code.add(reader.__code__)
        self._awaited_code = reader.__code__
        try:
            values = with_events(functools.partial(visibly, reader, [variables, *helpers], {}))
        except (LookupError, AttributeError, TypeError, NameError) as error:
            if is_interrupt(error):
                raise
            return False
        access.inputs.frame = frame
        for read, value in zip(reads, values, strict=True):
            for name in read.names:
                access.attribute(value, name)
            if kind_of(value) is not Kind.TENSOR:
                access.variables.pin_itself(value)
                access.use(value if read.is_whole else None)
            if read.is_whole and kind_of(value) is Kind.OBJECT and (own := places.instance_dict(value)) is not None:
                access.attribute(value, "__dict__")  # a guard of an unknown kind may look at any attribute
                access.use(own)
        return self._awaited_code is None


class Compiled:
    def __init__(self, access: Access, planner: Planner, sealed: Sealed) -> None:
        self._access, self._planner, self._sealed = access, planner, sealed

    def call(self, wrapper: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
        """Return work that calls a function which ``torch.compile`` has made."""
        access, inputs, at = self._access, self._access.inputs, compiled.place_of_function(wrapper)
        cell = wrapper.__closure__[at]
        name = _name_of(cell.cell_contents)
        keep_callbacks_from_compiler()
        if (mismatch := support.compiler_mismatch()) is not None:
            _fall_back(Code.UNSUPPORTED, mismatch)
            return None
        if not self._require_itself(wrapper, name):
            return None
        ref, stance = inputs.known[id(wrapper)], compiled.stance()
        asked = inputs.new_ref(stance, f"{inputs.scope.constant(compiled.stance)}()", (), "torch.compile's stance")
        inputs.require(asked, f"{asked.name} != {inputs.scope.constant(stance)}")
        if id(cell) not in inputs.known:
            inputs.learn(cell, f"{ref.name}.__closure__[{at}]", [ref], ref.label)
        access.cell(cell)
        gate = _Gate(name, compiled.part_of, access)

        def around(work: Work) -> Any:
            result = _within(gate, work)
            if not gate.has_entered:
                _fall_back(Code.COMPILED_BREAKS, name)
            return result

        if (work := self._sealed.on_host(name, operator.call, [wrapper, *args], kwargs, around)) is None:
            self._refuse(name)
            return None

        def run() -> Any:
            result = work()
            if contexts := _torch.autograd.compiled_behind(result):
                self._sealed.contexts |= contexts
                self._sealed.around_backward = functools.partial(_within, _Gate("backward", compiled.part_of, access))
            return result

        return run

    def launch(self, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
        """Return work that launches a Triton kernel."""
        access, layers = self._access, list(triton_kernels.layers_of(kernel))
        function, hooks = layers[-1], triton_kernels.hooks_of(kernel)
        name = getattr(function, "__name__", type(function).__name__)
        hooks += [kwargs["grid"]] if callable(kwargs.get("grid")) else []
        if not self._require_itself(kernel, name):
            return None
        for layer in layers[:-1]:
            access.attribute(layer, "fn")

        def around(work: Work) -> Any:
            observer = current_observer()
            assert observer is not None
            observer.callbacks |= {hook.__code__ for hook in hooks}
            for used in function.__code__.co_names if type(function) is types.FunctionType else ():
                if used in function.__globals__:
                    access.global_name(function.__globals__, {}, used)
            return _within(_Gate(name, triton_kernels.part_of, access), work)

        given, runs_python = [kernel, *args], bool(hooks) or len(layers) > 2
        are_seen = all(type(hook) is types.FunctionType for hook in hooks)
        work = are_seen and self._sealed.on_host(name, triton_kernels.launch, given, kwargs, around, runs_python)
        if not work:
            self._refuse(name)
            return None
        return lambda: (box := work()) and access.inputs.root(box.__func__, f"the binary of {name}").value

    def _refuse(self, name: str) -> None:
        is_for_operands = self._planner.may_add_statements()
        _fall_back(Code.COMPILED_TAKES if is_for_operands else Code.CALLS, name)

    def _require_itself(self, callee: object, name: str) -> bool:
        """Guard the callee by its identity, as it has state that no tracer sees."""
        inputs = self._access.inputs
        if (ref := inputs.known.get(id(callee))) is None:
            _fall_back(Code.CALLS, name)
            return False
        inputs.require_identity(ref)
        return True


def _within(gate: _Gate, work: Work) -> Any:
    if (observer := current_observer()) is None:
        return work()
    with Undoing(functools.partial(setattr, observer, "gate", observer.gate)):
        observer.gate = gate
        return work()


def _name_of(function: Any) -> str:
    inner = getattr(function, "__wrapped__", function)
    inner = inner.__self__ if type(inner) is types.MethodType and inner.__name__.endswith("_call_impl") else inner
    return getattr(inner, "__name__", None) or type(inner).__name__
