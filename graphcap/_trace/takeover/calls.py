"""Turns calls into statements as their rules say: host calls, functions of variables, and torch's and Warp's own."""

import functools
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphcap import _torch
from graphcap._guards import places
from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.places import MISSING
from graphcap._ir.causes import Cause, Code, Severity
from graphcap._ir.statements import Role
from graphcap._rules.attributes import is_getter
from graphcap._rules.callables import Call, describe, split
from graphcap._rules.rule import Rule
from graphcap._rules.table import rule_for
from graphcap._torch import transforms
from graphcap._torch.uncompiled import keep_callbacks_from_compiler
from graphcap._trace.access import Access
from graphcap._trace.observer import needs_python
from graphcap._trace.takeover import (
    batching,
    collectives,
    definitions,
    draws,
    gradients,
    locks,
    plain_forms,
    pullbacks,
    read_backs,
    scripts,
    uploads,
)
from graphcap._trace.takeover.compiled import Compiled
from graphcap._trace.takeover.events import Events
from graphcap._trace.takeover.files import Files
from graphcap._trace.takeover.iterators import advancing, is_self_contained
from graphcap._trace.takeover.plain_data import PlainData
from graphcap._trace.takeover.planner import How, Operation, Planner, Work
from graphcap._trace.takeover.sealed import Sealed
from graphcap._trace.takeover.warning_calls import WarningCalls
from graphcap._trace.takeover.warp_calls import WarpCalls

_ROLES = {"compute": Role.COMPUTE, "host": Role.HOST, "device": Role.TORCH}
_IN_A_PARTIAL = ("checkpoint", "torch")
_OF_TORCH = (
    "compiled",
    "triton",
    "transform",
    "batching",
    "vjp",
    "pullback",
    "checkpoint",
    "hook",
    "sealed",
    "backward",
    "grouping",
    "collective",
    "reducer",
    "group_query",
)
_ON_DATA = ("json", "numbers", "pickle", "loads", "deepcopy")


def _name_of(function: Any) -> str:
    return getattr(function, "__name__", None) or getattr(function, "key", None) or getattr(function, "name", "")


class PlannedCalls:
    def __init__(self, access: Access, planner: Planner) -> None:
        self._access, self._inputs, self._planner = access, access.inputs, planner
        self._sealed = Sealed(access, planner)
        self._compiled = Compiled(access, planner, self._sealed)
        self._warp_calls, self._events = WarpCalls(planner), Events(access, planner)
        self._files, self._data, self._warnings = Files(access.inputs), PlainData(planner), WarningCalls(planner)

    def forecast(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Cause | bool:
        """Return what a call would be in a trace that had met no cause. See ``survey.Forecast``."""
        rule = rule_for(call := describe(callee, [*args, *kwargs.values()], tuple(kwargs)))
        if rule.statement == "compiled":
            keep_callbacks_from_compiler()
        if rule.statement == "warn":
            return self._warnings.is_usual(args, kwargs)
        if rule.statement in _ON_DATA and not self._data.looks_plain(args[0] if args else None):
            return False
        if rule.statement in ("range", "grouping"):  # torch's own bookkeeping, which is not worth telling
            return True
        if (how := self._how(call, rule)) is None:
            return False
        is_on_host = how.role is Role.HOST or rule.cause is not None
        return Cause(rule.cause or Code.HOST_CALL, (_name_of(call.function),)) if is_on_host else True

    def work_for(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
        """Return what to do in place of a call, or None to leave it as it is."""
        if type(callee) is functools.partial and rule_for(describe(callee.func, None)).statement in _IN_A_PARTIAL:
            return self.work_for(callee.func, [*callee.args, *args], callee.keywords | kwargs)
        rule = rule_for(call := describe(callee, [*args, *kwargs.values()], tuple(kwargs)))
        read_backs.refuse_call_if_sealed(self._planner, rule, callee, args, kwargs)
        if rule.statement is None and rule.replay not in _ROLES:
            return None
        if rule.statement in _OF_TORCH:
            return self._work_for_torch(rule, callee, args, kwargs)
        if rule.statement in _ON_DATA:
            return self._work_on_data(rule, callee, args, kwargs)
        function, receiver = split(callee)
        given, planner = list(args) if receiver is MISSING else [receiver, *args], self._planner
        work, name = functools.partial(callee, *args, **kwargs), _name_of(function)

        def plan(how: How | None, again: Any = function) -> Work | None:
            """Make the call a statement, for which a replay calls ``again``."""
            return how and planner.operation(planner.operation_of(name, again, given, kwargs)._replace(work=work), how)

        match rule.statement:
            case "kernel":
                is_new = id(callee) not in self._inputs.known and list(map(type, args)) == [types.FunctionType]
                return functools.partial(definitions.define, self._access, callee, args[0]) if is_new else None
            case "plain_form":
                self._access.uncacheable_effects += 1
                return functools.partial(plain_forms.OF_WARP[name], *given, **kwargs)
            case "stream":  # in a sealed call it is asked again, or a graph has taken its place
                return work if planner.script is not None and planner.script.is_sealed else None
            case "event" if ordering := self._events.work_for(function, given, kwargs):
                return ordering
            case "scripted_module" if in_graphs := scripts.call(planner, callee, args, kwargs):
                return in_graphs
            case "place":  # no guard can ask where a tensor of the step's own lies
                tensors = (_torch.batching.inside(item) for item in given if kind_of(item) is Kind.TENSOR)
                is_own = any(id(item) in planner.variables.live for item in (*given, *tensors))
                return plan(How(Role.HOST, only_looks=True)) if is_own else None
            case "print":
                return self._print(args, kwargs)
            case "warn":
                return self._warnings.work_for(args, kwargs)
            case "bound":  # the receiver is a constant
                return planner.operation(planner.operation_of(name, getattr(given[0], name), given[1:], kwargs))
            case "pick":
                return draws.pick(planner, function, given, kwargs)
            case "shuffle" if len(given) == 2 and not kwargs:
                return draws.shuffle(planner, function, *given)
            case "shuffle" if len(given) < 2 or type(given[1]) is not np.ndarray:
                return None
            case "lock" if not locks.is_of_logging(self._inputs.frame):
                needs_python(Code.LOCKS)
                return None
        if (how := self._how(call, rule)) is None:
            return None
        match rule.statement:
            case "lock":
                self._access.locks_held += 1 if name == "acquire" else -1
                return plan(how, getattr(locks, name))
            case "range":
                return plan(how, _torch.ranges.for_a_replay(function))
            case "to_torch" if len(args) == 1 and not kwargs:
                return uploads.view_of(planner, args[0]) or plan(how)
            case "tensor":
                return uploads.copy_of(planner, work) or plan(how)
            case "array_of_warp" if how.reads_back and len(args) < 3:
                return (upload := plan(how)) and uploads.into_a_temporary(planner, upload, call.args, kwargs)
        return plan(how)

    def _work_on_data(self, rule: Rule, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
        """Return work for a call that walks plain data. One that is a host call writes to its second argument."""
        how = How()
        if rule.replay == "host":
            if len(args) < 2 or not self._files.may_use(args[1]):
                return None
            how = How(Role.HOST, self._planner.is_on_cpu, receiver=args[1])
        if not args or type(function) is types.MethodType:
            return None
        match rule.statement:
            case "json":
                return self._data.as_json(function, args, kwargs, how)
            case "numbers":
                return self._data.computed(function, args, kwargs)
            case "pickle":
                return self._data.pickled(function, args, kwargs, how)
            case "loads":
                return self._data.loaded(function, args[0])
        return self._data.copied(args[0])

    def _work_for_torch(self, rule: Rule, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
        """Return work for a call into compiled code, autograd or ``torch.distributed``."""
        function, receiver = split(callee)
        given, planner, name = (
            list(args) if receiver is MISSING else [receiver, *args],
            self._planner,
            _name_of(function),
        )
        match rule.statement:
            case "compiled":
                return self._compiled.call(function, given, kwargs)
            case "triton":
                return self._compiled.launch(given[0], given[1:], kwargs) if given and _torch.usable() else None
            case "transform":
                return self._sealed.transform(transforms.name_of(function) or name, function, given, kwargs)
            case "batching" if planner.script is not None and planner.may_add_statements():
                return batching.wrapping(planner.script, planner.variables, function, given, kwargs)
            case "batching":
                return None
            case "vjp" if planner.may_add_statements():
                return functools.partial(pullbacks.vjp, *given, **kwargs)
            case "vjp" | "pullback":
                return self._sealed.transform("vjp", function, given, kwargs)
            case "checkpoint":
                return self._sealed.checkpoint(function, given, kwargs)
            case "hook":
                return gradients.hook(planner, function, given, kwargs)
            case "sealed":
                return self._sealed.forward(callee, args, kwargs)
            case "backward":
                return gradients.backward(planner, self._sealed, function, given, kwargs)
            case "grouping":
                return lambda: gradients.grouped(callee, *args, **kwargs)
            case "group_query":
                return collectives.query(planner, function, given, kwargs)
        return collectives.call(planner, function, given, kwargs, is_of_reducer=rule.statement == "reducer")

    def _how(self, call: Call, rule: Rule) -> How | None:
        """Describe the statement that a call would be, or return None if it would be none."""
        if (role := _ROLES.get(rule.replay)) is None:
            return None
        match rule.statement:
            case "torch" | "tensor":
                return How(role, is_torch=True)
            case "range":
                return How(role, is_torch=True, may_come_early=True)
            case "clears_casts":
                return How(role, is_torch=True, may_come_early=not gradients.has_cached_casts(self._planner))
            case "script" | "scripted_module":
                how = How(role, is_torch=True, is_a_script=True)
                return None if _torch.scripts.has_python_ops(call.function) else how
            case "flags":
                return How(role, is_torch=True, retains=True, records=True)
            case "warp" | "event" | "to_torch" | "array_of_warp":
                return self._warp_calls.how(call.function, rule.cause, list(call.positional), call.keywords)
            case "method" | "shuffle":
                return How(role, receiver=call.args[0])
            case "file":
                name, file = call.function.__name__, call.args[0]
                waits = name.startswith("write") and self._planner.is_on_cpu
                return How(role, waits, receiver=file) if self._files.may_use(file, name) else None
            case "lock":
                return How(role, True, receiver=call.args[0]) if locks.is_of_logging(self._inputs.frame) else None
            case "next":
                return advancing(call.args[0]) if is_self_contained(self._access, call.args[0]) else None
        return How(role, makes_arrays=rule.statement == "array")

    def _print(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
        if kwargs.get("file") is None:  # the step itself may have set it
            self._access.attribute(sys, "stdout")
            kwargs = kwargs | {"file": sys.stdout}
        planner, file = self._planner, kwargs["file"]
        if not self._files.may_use(file):
            return None
        how = How(Role.HOST, planner.is_on_cpu, receiver=file)
        return planner.operation(planner.operation_of("print", print, args, kwargs), how)

    def getter(self, owner: Any, name: str) -> Work | None:
        """Return what to do in place of reading an attribute that native code computes, such as a pybind11 property."""
        ref, planner = self._inputs.known.get(id(owner)), self._planner
        if ref is None or ref.kind is not Kind.OPAQUE or not is_getter(owner, places.lookup(type(owner), name)):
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
            self._inputs.learn(value, form.format(ref.name), [ref], f"{ref.label}.{name}").is_volatile = True
            return value

        return read_and_guard
