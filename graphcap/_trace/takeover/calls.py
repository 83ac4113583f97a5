"""The calls that become statements: host calls, pure functions of variables, and torch's and Warp's own."""

import functools
import io
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp

from graphcap import _torch
from graphcap._guards import places
from graphcap._guards.kinds import C_FUNCTIONS, Kind, kind_of, package_of, receiver_of
from graphcap._guards.paths import Ref
from graphcap._guards.places import MISSING
from graphcap._ir.causes import Cause, Code, Severity
from graphcap._ir.statements import Role
from graphcap._torch import compiled, transforms, triton_kernels
from graphcap._torch.uncompiled import keep_callbacks_from_compiler
from graphcap._trace import host_calls
from graphcap._trace.access import Access
from graphcap._trace.observer import needs_python, trust_of
from graphcap._trace.takeover import collectives, definitions, gradients, locks, plain_forms, uploads
from graphcap._trace.takeover.compiled import Compiled
from graphcap._trace.takeover.events import Events
from graphcap._trace.takeover.iterators import advancing, is_self_contained
from graphcap._trace.takeover.planner import How, Operation, Planner, Work
from graphcap._trace.takeover.sealed import Sealed
from graphcap._trace.takeover.warp_calls import WarpCalls
from graphcap._warp.trusted import Trust

_HAVE_PLANNED_PYTHON = ("warp", "torch", "random")
"""The packages with functions that are written in Python and may be statements all the same."""


def split(function: Any) -> tuple[Any, Any]:
    """A method's function and its receiver. Any other callable has ``MISSING`` for that."""
    if type(function) is types.MethodType:
        return function.__func__, function.__self__
    if type(function) in C_FUNCTIONS and not isinstance(receiver := receiver_of(function), type | None):
        found = getattr(type(receiver), function.__name__, function)
        if type(found) is types.FunctionType:  # it has come through super(), from the override
            inherited = (vars(base).get(function.__name__) for base in type(receiver).__mro__)
            found = next((item for item in inherited if type(item) in C_FUNCTIONS), function)
        return found, receiver
    return function, MISSING


def _defines_a_kernel(callee: object) -> bool:
    return type(callee) is types.FunctionType and trust_of(callee.__code__, callee.__globals__) is Trust.DEFINES_KERNEL


def _may_run_python(callee: Any) -> bool:
    """Whether it is of torch's, and may be the call of an ``autograd.Function`` or of a custom op."""
    function = split(callee)[0]
    if type(callee) is types.BuiltinMethodType and isinstance(callee.__self__, type) and _torch.usable():
        return issubclass(callee.__self__, _torch.loaded().autograd.Function)
    owner = function if type(function) is types.FunctionType else type(callee)
    module = getattr(owner, "__module__", None)
    return module in ("torch.autograd.function", "torch._ops", "torch._library.custom_ops") and bool(_torch.usable())


def _is_only_traced(callee: Any) -> bool:
    """Its ``__getattr__`` must not be asked what it is."""
    if type(callee) is types.FunctionType:
        return not (callee.__module__ or "").startswith(_HAVE_PLANNED_PYTHON)
    cls = type(callee)
    is_python = places.is_overridden(cls, "__call__") and places.lookup(cls, "__getattr__") is not MISSING
    return is_python and package_of(callee) not in _HAVE_PLANNED_PYTHON


def _name_of(function: Any) -> str:
    return getattr(function, "__name__", None) or getattr(function, "key", None) or getattr(function, "name", "")


def _receiver_among(function: Any, receiver: Any, given: list[Any]) -> Any:
    """Python calls a method that it has just looked up unbound."""
    is_method = hasattr(function, "__objclass__") or "." in getattr(function, "__qualname__", "")
    is_unbound = receiver is MISSING and given and is_method and not isinstance(function, types.BuiltinFunctionType)
    return given[0] if is_unbound else receiver


class PlannedCalls:
    def __init__(self, access: Access, planner: Planner) -> None:
        self._access, self._inputs, self._planner = access, access.inputs, planner
        self._sealed = Sealed(access, planner)
        self._compiled = Compiled(access, planner, self._sealed)
        self._warp_calls, self._events = WarpCalls(planner), Events(access, planner)
        self._files: set[Ref] = set()

    def work_for(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
        """What to do in place of a call, or None if it is to be left as it is."""
        if compiled.is_wrapper(callee) and _torch.usable():
            return self._compiled.call(callee, args, kwargs)
        if type(callee) is types.MethodType and triton_kernels.is_launch(callee.__func__):
            return self.work_for(callee.__func__, [callee.__self__, *args], kwargs)
        if triton_kernels.is_launch(callee) and args and _torch.usable():
            return self._compiled.launch(args[0], args[1:], kwargs)
        if (transform := transforms.name_of(callee)) is not None and _torch.usable():
            return self._sealed.transform(transform, callee, args, kwargs)
        if _is_only_traced(callee):
            return None
        if _may_run_python(callee) and (sealed := self._sealed.forward(callee, args, kwargs)) is not None:
            return sealed
        if (
            _defines_a_kernel(callee)
            and id(callee) not in self._inputs.known
            and list(map(type, args)) == [type(callee)]
        ):
            return functools.partial(definitions.define, self._access, callee, args[0])
        if callee is wp.stream_from_torch and self._planner.script is not None and self._planner.script.is_sealed:
            return functools.partial(callee, *args, **kwargs)  # it is asked again, or a graph has taken its place
        if callee is print and kwargs.get("file") is None:  # the step itself may have set it
            self._access.attribute(sys, "stdout")
            kwargs = kwargs | {"file": sys.stdout}
        function, receiver = split(callee)
        given = list(args) if receiver is MISSING else [receiver, *args]
        if (collective := collectives.work_for(self._planner, function, given, kwargs)) is not None:
            return collective
        if (plain := plain_forms.of_warp(function)) is not None:
            self._access.uncacheable_effects += 1
            return functools.partial(plain, *given, **kwargs)
        if getattr(function, "__name__", "") == "_group_tensors_by_device_and_dtype":
            return None if type(function) is types.FunctionType else lambda: gradients.grouped(callee, *args, **kwargs)
        if (ordering := self._events.work_for(function, given, kwargs)) is not None:
            return ordering
        name, receiver = _name_of(function), _receiver_among(function, receiver, given)
        if (how := self._how(function, name, receiver, given, kwargs)) is None:
            return None
        work = functools.partial(callee, *args, **kwargs)
        is_bare_view = function is wp.to_torch and len(args) == 1 and not kwargs
        if is_bare_view and (view := uploads.view_of(self._planner, args[0])) is not None:
            return view
        if type(how.receiver) in locks.TYPES:
            function = getattr(locks, name)
        if how.is_torch and name == "tensor" and (copy := uploads.copy_of(self._planner, work)) is not None:
            return copy
        is_backward = how.is_torch and _torch.autograd.is_backward(function)
        again = _torch.training.backward.run if is_backward else function
        what = self._planner.operation_of(name, again, given, kwargs)._replace(work=work)
        if is_backward:
            return gradients.backward(self._planner, self._sealed, what, kwargs["accumulate_grad"])
        planned = self._planner.operation(what, how)
        if planned is not None and function is wp.array and how.reads_back and len(args) < 3:
            return uploads.into_a_temporary(self._planner, planned, what.operands, kwargs)
        self._access.locks_held += (
            {"acquire": 1, "release": -1}.get(name, 0) if type(how.receiver) in locks.TYPES else 0
        )
        return planned

    def forecast(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Cause | bool:
        """What a call would be in a trace that had met no cause. See ``survey.Forecast``."""
        function, receiver = split(callee)
        if compiled.is_wrapper(callee) and _torch.usable():
            keep_callbacks_from_compiler()
            return True
        if triton_kernels.is_launch(function) or transforms.name_of(callee) is not None or _may_run_python(callee):
            return True
        if _is_only_traced(function):
            return False
        is_python, name = type(function) is types.FunctionType, _name_of(function)
        given = list(args) if receiver is MISSING else [receiver, *args]
        if id(function) in map(id, (float, int, bool)) and given and kind_of(given[0]) is Kind.TENSOR:
            return Cause(Code.TORCH_READS_BACK, (name,))
        if (function.__module__ if is_python else package_of(function)).partition(".")[0] == "torch":
            if not _torch.usable() or (role := _torch.calls.role_of(function, given)) is None:
                return False
            if name in _torch.calls.READ_BACK:
                return Cause(Code.TORCH_READS_BACK, (name,))
            return role is not Role.HOST or _torch.autograd.is_backward(function) or Cause(Code.HOST_CALL, (name,))
        receiver = _receiver_among(function, receiver, given)
        if type(receiver) in locks.TYPES and not locks.is_of_logging(self._inputs.frame):
            return False
        if function is print or type(receiver) in locks.TYPES:
            return Cause(Code.HOST_CALL, (name,))
        how = self._how(function, name, receiver, given, kwargs)
        return how is not None and (how.role is not Role.HOST or Cause(how.reads_back or Code.HOST_CALL, (name,)))

    def _how(self, function: Any, name: str, receiver: Any, given: list[Any], kwargs: dict[str, Any]) -> How | None:
        planner, is_python = self._planner, type(function) is types.FunctionType
        package = (function.__module__ or "").partition(".")[0] if is_python else package_of(function)
        if receiver is not MISSING and host_calls.is_host_method(receiver, name, given):
            if not self._runs_no_python(receiver):
                return None
            if type(receiver) in locks.TYPES and not locks.is_of_logging(self._inputs.frame):
                needs_python(Code.LOCKS)
                return None
            waits = type(receiver) in locks.TYPES or (name == "write" and planner.is_on_cpu)
            return How(Role.HOST, waits, receiver=receiver)
        if function is print:
            is_native = host_calls.is_host_method(kwargs["file"], "write") and self._runs_no_python(kwargs["file"])
            return How(Role.HOST, planner.is_on_cpu, receiver=kwargs["file"]) if is_native else None
        if not is_python and host_calls.is_host_function(function):
            return How(Role.HOST)
        if function is next and given:
            return advancing(given[0]) if is_self_contained(self._access, given[0]) else None
        if package == "torch":
            if _torch.mismatch() is not None or (role := _torch.calls.role_of(function, given)) is None:
                return None
            if _torch.calls.minds_modes(function, [*given, *kwargs.values()]):
                return None
            sets_flags = name in _torch.autograd.SETS_FLAGS
            return How(role, is_torch=True, retains=sets_flags, sets_flags=sets_flags)
        if package == "warp" and (is_python or function is wp.array):
            is_listed, code = host_calls.warp_call(function, receiver, given[receiver is not MISSING :], kwargs)
            if is_listed:
                return self._warp_calls.how(function, code, given, kwargs)
        if not is_python and host_calls.is_pure(function, receiver):
            makes_arrays = package == "numpy" and not isinstance(function, np.ufunc | type) and receiver is MISSING
            return How(makes_arrays=makes_arrays)
        return None

    def _runs_no_python(self, receiver: Any) -> bool:
        """The guard asks again for a file, as it takes any other of the same class in its place."""
        if not isinstance(receiver, io.IOBase):
            return True
        is_native, ref = host_calls.writes_natively(receiver), self._inputs.known.get(id(receiver))
        if ref is not None and ref not in self._files:
            self._files.add(ref)
            source = f"{self._inputs.scope.constant(host_calls.writes_natively)}({ref.name})"
            self._inputs.learn(is_native, source, [ref], f"whether C code alone writes {ref.label}").is_live = True
        return is_native

    def getter(self, owner: Any, name: str) -> Work | None:
        """For an attribute that C code computes, such as a pybind11 property of an older object."""
        ref, planner = self._inputs.known.get(id(owner)), self._planner
        if (
            ref is None
            or ref.kind is not Kind.OPAQUE
            or not host_calls.is_getter(owner, places.lookup(type(owner), name))
        ):
            return None
        self._access.uncacheable_effects += 1
        form, read = self._inputs.scope.attribute("{}", name), functools.partial(getattr, owner, name)
        if planner.hints.calls_getters:
            return planner.operation(Operation(name, form, [owner], read), How(Role.HOST, True, receiver=owner))
        if planner.writes_host_memory:  # the step's own work may have changed the answer
            planner.next_hints = planner.next_hints._replace(calls_getters=True)
            needs_python(Code.READS_STATE, ref.label, name, severity=Severity.PASSING)

        planner.has_guarded_a_getter = True

        def read_and_guard() -> Any:
            try:
                value = read()
            except Exception:
                needs_python(Code.READS_STATE, ref.label, name)
                raise
            self._inputs.learn(value, form.format(ref.name), [ref], f"{ref.label}.{name}").is_live = True
            return value

        return read_and_guard
