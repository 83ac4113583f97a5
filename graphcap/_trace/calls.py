"""Guards what a call of native code reads, and notes what it writes, as its rule says. Without a rule it is refused."""

import collections
import enum
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphcap import _torch
from graphcap._guards import places
from graphcap._guards.kinds import CONTAINERS, Kind, kind_of, kind_of_type, package_of, severity_of
from graphcap._guards.places import MISSING
from graphcap._ir.causes import Code
from graphcap._ir.listener import needs_host
from graphcap._rules.callables import Call, describe, runs_python, split
from graphcap._rules.rule import Rule
from graphcap._rules.table import rule_for
from graphcap._trace import contexts
from graphcap._trace.access import Access
from graphcap._trace.caches import Caches
from graphcap._trace.expected import UNKNOWN
from graphcap._trace.floating_point import try_arithmetic
from graphcap._trace.host_names import host_name
from graphcap._trace.observer import needs_python, note_torch_call, note_unknown_call


class Calls(Caches):
    def __init__(self, access: Access) -> None:
        super().__init__(access)
        self.uses_result, self.asked_torch = True, False
        access.judge = self.judge
        self._is_in_a_handler = sys.exception() is not None
        self.readers: dict[str, Callable[[Call], object]] = {
            "nothing": lambda call: None,
            "everything": lambda call: self.read(call.args),
            "others": lambda call: self.read(call.args[1:]),
            "items": lambda call: self.move(call.args),
            "other_items": lambda call: self.move(call.args[1:]),
            "positional_items": lambda call: self.move(call.positional),
            "repr": lambda call: self._read_as_text(call, by_str=False),
            "str": lambda call: self._read_as_text(call, by_str=True),
            "hash": self._read_hash,
            "address": lambda call: self._pin(call.args[0]),
            "size": lambda call: access.size(call.args[0]) if call.args else None,
            "truth": lambda call: access.size(call.args[0], truth=True) if call.args else None,
            "classes": lambda call: access.hashed(*call.args[1:2]),
            "instance_check": lambda call: self.ask_again(issubclass, (type(call.args[1]), call.args[0])),
            "subclass_check": lambda call: self.ask_again(issubclass, (call.args[1], call.args[0])),
            "attribute": lambda call: access.attribute(*call.args[:2]),
            "attributes": lambda call: access.attribute(call.args[0], "__dict__"),
            "state": lambda call: self._read_state(call.args[0]),
            "item": lambda call: access.item(*call.args[:2]),
            "subscript": lambda call: self.subscript(*call.args[:2]),
            "getter": lambda call: self._get(call.function, call.args[0]),
            "forwards": lambda call: self._iterate_over(call.args[0], backwards=False),
            "backwards": lambda call: self._iterate_over(call.args[0], backwards=True),
            "next": lambda call: self._advance(call.args[0]),
            "iteration": lambda call: self.iterate(call.args[0]),
            "constructor": lambda call: self._read_constructor(call.function),
            "construction": lambda call: self._judge_native(call.args[0], call.args[1:], call.names) or None,
            "cache": lambda call: self._await_cached(call.function, call.args, call.names),
            "referent": lambda call: self._read_referent(call.function),
            "context_variable": self._read_context_variable,
            "settable": lambda call: contexts.may_write(access, call.args[0]),
            "token": lambda call: contexts.may_reset(access, *call.args[:2]),
            "attention": self._read_attention,
            "exception": lambda call: self._read_outer_exception(),
            "task": lambda call: self._read_running_loop(),
            "pointer": lambda call: access.is_in_warp(),  # only Warp's own code is known not to follow one
            "new_receiver": lambda call: id(call.args[0]) not in self.known,
        }
        """Each guards what a call reads, or returns False if it cannot. ``Rule.reads`` names one."""
        self.writers: dict[str, Callable[[Call], object]] = {
            "first": lambda call: access.mutate(call.args[0]),
            "container": self._write_container,
            "attribute": self._write_attribute,
            "item": lambda call: access.store_item(*call.args[:3]),
            "items": lambda call: self._write_items(*call.args),
            "default": lambda call: self._write_default(*call.args[:3]),
            "member": lambda call: access.store_item(call.args[0], call.args[1], True),
            "removal": lambda call: access.store_item(call.args[0], call.args[1], MISSING),
            "context_variable": lambda call: contexts.write(access, *call.args[:2]),
            "old_value": lambda call: contexts.reset(access, *call.args[:2]),
            "arrays": self._write_arrays,
            "outputs": self._write_outputs,
            "iterator": lambda call: self.note_iterator(),
            "class": lambda call: setattr(self, "on_result", access.new_classes.append),
        }
        """Each notes what a call changes or makes. ``Rule.writes`` names one."""

    def judge(self, function: Any, args: Sequence[Any] | None, names: tuple[str, ...] = ()) -> bool:
        """Account for a call, and return True if native code will run it. ``args`` is None if they are not known."""
        cls = type(function)
        if cls is types.FunctionType:
            if function.__code__.co_flags & inspect.CO_GENERATOR and self.access.journals:
                self.access.journals[-1].iterators.add(function.__code__)
            return False
        if cls is types.MethodType:
            return self.judge(function.__func__, None if args is None else [function.__self__, *args], names)
        if cls is staticmethod or cls.__name__ == "instancemethod":  # the latter is how pybind11 keeps a method
            return self.judge(function.__func__, args, names)
        if issubclass(cls, enum.EnumType):
            self.access.hashed(*args or ())
        if runs_python(function):
            return False
        if issubclass(cls, functools.partial):
            self.access.log.append(id(function.keywords))
            given = None if args is None else [*function.args, *args, *function.keywords.values()]
            return self.judge(function.func, given, (*names, *function.keywords))
        return self._judge_native(function, args, names)

    def _judge_native(self, function: Any, args: Sequence[Any] | None, names: tuple[str, ...]) -> bool:
        is_of_torch = package_of(function) == "torch"
        if is_of_torch and _torch.refuses():
            return True
        rule = rule_for(call := describe(function, args, names))
        if is_of_torch and not isinstance(function, type):
            note_torch_call(function, args)
            self.asked_torch |= rule.reads is not None
        if rule.replay == "ask":
            self.ask_again(split(function)[0], call.args)
        if rule.reads is None or self.readers[rule.reads](call) is False:
            self._refuse(call, rule)
            return True
        if rule.does_arithmetic:
            try_arithmetic(split(function)[0], call.args, names)
        if rule.writes is not None:
            self.writers[rule.writes](call)
        return rule.reads != "constructor"

    def _refuse(self, call: Call, rule: Rule) -> None:
        note_unknown_call(function := call.function)
        if rule.replay == "refuse" and rule.cause is not None:
            needs_python(rule.cause)
            return
        name, package = places.name_of(function), package_of(function)
        name = function.__name__ if name.startswith(("pybind11", "PyCapsule")) else name
        name = name if package in ("builtins", "") or "." in name else f"{package.lstrip('_')}.{name}"
        written = host_name(self.access)
        if rule.device == "waits":
            needs_host(Code.CALLS, name, written)
        else:
            needs_python(Code.CALLS, name, written, severity=severity_of(function))

    def subscript(self, container: Any, key: object) -> None:
        kind = kind_of(container)
        self.access.item(container, key)
        if kind is Kind.TENSOR:
            self.index_tensor(key)
        if kind is Kind.OBJECT and (hook := places.borrowed_c_method(type(container), "__getitem__")) is not None:
            self.judge(hook, [container, key])
        elif kind is Kind.TENSOR or kind is Kind.OPAQUE or type(key) is slice:
            self.read([key])
        elif kind is not Kind.MAPPING:
            self.access.use(key)
        elif isinstance(container, collections.defaultdict) and key not in container:
            self.access.attribute(container, "default_factory")
            self.judge(container.default_factory, ())
            self.access.store_item(container, key, UNKNOWN)

    def index_tensor(self, key: Any) -> None:
        if _torch.calls.has_listed_tensor(key if type(key) is tuple else (key,)):
            needs_host(Code.TORCH_LISTED)

    def _get(self, getter: Any, owner: object) -> None:
        for key in getter.__reduce__()[1]:
            if type(getter) is operator.itemgetter:
                self.subscript(owner, key)
            elif "." in key:
                self._refuse(call := describe(getter, None), rule_for(call))
            else:
                self.access.attribute(owner, key)

    def _iterate_over(self, iterable: object, backwards: bool) -> None:
        if not self.skim(iterable, backwards):
            self.move([iterable])

    def _advance(self, iterator: object) -> None:
        if not self.access.sequences.advance(iterator):
            self.iterate(iterator)

    def _read_as_text(self, call: Call, by_str: bool) -> None:
        self.read(call.args)
        self.show(call.args, by_str)

    def _read_hash(self, call: Call) -> None:
        self.read(call.args)
        self._pin(tuple(call.args))

    def _read_state(self, value: object) -> None:
        if kind_of(value) in CONTAINERS:
            self.move([value])
        if (attributes := places.instance_dict(value)) is not None:
            self.access.attribute(value, "__dict__")
            self.access.use(attributes)

    def _read_constructor(self, cls: type) -> None:
        """The class's Python is traced, but no instruction looks its ``__new__`` up."""
        if kind_of_type(cls) is Kind.OBJECT and type(cls.__new__) is types.FunctionType:
            self.access.class_attribute(cls, "__new__")

    def _read_referent(self, weak: Any) -> None:
        if (ref := self.known.get(id(weak))) is not None:
            self.inputs.learn(weak(), f"{ref.name}()", [ref], f"{ref.label}()")

    def _read_context_variable(self, call: Call) -> None:
        variable, *default = call.args
        if places.get(*contexts.read(self.access, variable)[1:3]) is MISSING and not default:
            self.ask_again(variable.get, ())  # for the variable's own default

    def _read_attention(self, call: Call) -> None:
        """A replay leaves the setting as it is, which is right only if it is what the trace has found and left."""
        self.ask_again(_torch.modes.attention, ())
        self.read(call.args)

    def _read_outer_exception(self) -> None:
        """The answer is the step's own affair, unless its caller is handling an exception."""
        self.access.uncacheable_effects += 1
        if self._is_in_a_handler:
            needs_python(Code.CALLS, "sys.exc_info")
        self.inputs.learn(None, f"{self.inputs.scope.constant(sys.exception)}()", (), "the exception being handled")

    def _read_running_loop(self) -> bool:
        """``logging`` asks for the current task, and that only raises while no event loop runs."""
        self.ask_again(running_loop := sys.modules["_asyncio"]._get_running_loop, ())
        return running_loop() is None

    def _write_container(self, call: Call) -> None:
        args = tuple(call.args[1:]) if call.is_complete else None
        self.access.call_method(call.args[0], call.function.__name__, args, self.uses_result)

    def _write_attribute(self, call: Call) -> None:
        owner, name, value, *_ = *call.args, MISSING
        self.access.store_attribute(owner, name, value, past_hook=call.has_receiver)

    def _write_items(self, mapping: Any, other: dict[Any, Any]) -> None:
        for key, value in other.items():
            self.access.store_item(mapping, key, value)

    def _write_default(self, mapping: Any, key: object, value: object = None) -> None:
        if not dict.__contains__(mapping, key):
            self.access.store_item(mapping, key, value)

    def _write_arrays(self, call: Call) -> None:
        for array in (arg for arg in call.args if isinstance(arg, np.ndarray)):
            self.access.mutate(array)

    def _write_outputs(self, call: Call) -> None:
        if "out" in call.names or len(call.positional) > call.function.nin:
            self._write_arrays(call)
