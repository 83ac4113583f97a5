"""What each kind of instruction reads, writes or calls. ``top`` is the index of the top of the stack in ``OBJECTS``."""

import collections
import sys
import types
from collections.abc import Sequence
from types import FrameType
from typing import Any

import numpy as np

from graphcap._cpython.bytecode import RESUMABLE, function_of_operator, table_of
from graphcap._cpython.frames import OBJECTS, locals_of, present
from graphcap._guards import places
from graphcap._guards.kinds import CONTAINERS, SIMPLE, Kind, contents, kind_of
from graphcap._ir.causes import Code
from graphcap._trace.access import Access
from graphcap._trace.calls import Calls
from graphcap._trace.floating_point import try_arithmetic
from graphcap._trace.observer import needs_python
from graphcap._trace.operands import looks_at_items


class Instructions:
    def __init__(self, access: Access, calls: Calls) -> None:
        self.access, self.calls, self.known = access, calls, access.known
        self.raised = False
        self.last_c_call: dict[int, int] = {}
        """By frame: the offset of the last call that it made into C code."""
        self._specials: dict[int, tuple[type, dict[int, list[str]]]] = {}
        self._defaults: set[tuple[int, str]] = set()

    def load_attribute(self, frame: FrameType, top: int, argument: tuple[str, bool]) -> None:
        self.access.attribute(OBJECTS[top], *argument)

    def load_super(self, frame: FrameType, top: int, name: str) -> None:
        child, receiver = OBJECTS[top - 1], OBJECTS[top]
        self.access.inherited(child, type(receiver) if isinstance(receiver, child) else receiver, name)

    def load_global(self, frame: FrameType, top: int, argument: tuple[str, bool]) -> None:
        self.access.global_name(frame.f_globals, frame.f_builtins, *argument)

    def load_cell(self, frame: FrameType, top: int, argument: tuple[int, bool]) -> None:
        self.access.cell(OBJECTS[locals_of(frame) + argument[0]], argument[1])

    def store_attribute(self, frame: FrameType, top: int, name: str) -> None:
        self.access.store_attribute(OBJECTS[top], name, OBJECTS[top - 1])

    def delete_attribute(self, frame: FrameType, top: int, name: str) -> None:
        self.access.attribute(OBJECTS[top], name)
        self.access.store_attribute(OBJECTS[top], name, places.MISSING)

    def store_global(self, frame: FrameType, top: int, name: str) -> None:
        self.access.store_global(frame.f_globals, name, OBJECTS[top])

    def delete_global(self, frame: FrameType, top: int, name: str) -> None:
        self.access.global_name(frame.f_globals, frame.f_builtins, name, False)
        self.access.store_global(frame.f_globals, name, places.MISSING)

    def store_cell(self, frame: FrameType, top: int, index: int) -> None:
        code, cell = frame.f_code, OBJECTS[locals_of(frame) + index]
        is_own = index < table_of(code).first_stack_slot - len(code.co_freevars) and not code.co_flags & RESUMABLE
        if not is_own or id(cell) in self.known:  # else this very call has made it, and nothing outside holds it yet
            self.access.store_cell(cell, OBJECTS[top])

    def delete_cell(self, frame: FrameType, top: int, index: int) -> None:
        self.access.cell(OBJECTS[locals_of(frame) + index], False)
        self.access.store_cell(OBJECTS[locals_of(frame) + index], places.MISSING)

    def load_item(self, frame: FrameType, top: int, counts: bool) -> None:
        container, key = OBJECTS[top - 1], OBJECTS[top]
        if counts and type(container) is dict:
            self.access.item(container, key, counts)
        else:
            self.calls.subscript(container, key)

    def load_slice(self, frame: FrameType, top: int, _: int) -> None:
        self.calls.subscript(OBJECTS[top - 2], slice(OBJECTS[top - 1], OBJECTS[top]))

    def store_item(self, frame: FrameType, top: int, _: int) -> None:
        self._store(OBJECTS[top - 1], OBJECTS[top], OBJECTS[top - 2])

    def store_slice(self, frame: FrameType, top: int, _: int) -> None:
        self._store(OBJECTS[top - 2], slice(OBJECTS[top - 1], OBJECTS[top]), OBJECTS[top - 3])

    def _store(self, container: Any, key: object, value: object) -> None:
        if places.is_overridden(type(container), "__setitem__") and kind_of(container) in CONTAINERS:
            return
        if kind_of(container) is Kind.OBJECT and (hook := places.borrowed(type(container), "__setitem__")) is not None:
            self.calls.judge(hook, [container, key, value])
        self.access.store_item(container, key, value)
        if kind_of(container) is Kind.TENSOR:
            self.calls.index_tensor(key)
        if kind_of(container) in (Kind.TENSOR, Kind.OPAQUE, Kind.BYTES):
            self.calls.read([key, value])
        elif type(key) is slice:
            self.calls.read([key])
            self.calls.iterate(value)

    def delete_item(self, frame: FrameType, top: int, _: int) -> None:
        if not places.is_overridden(type(OBJECTS[top - 1]), "__delitem__"):
            self.access.store_item(OBJECTS[top - 1], OBJECTS[top], places.MISSING)

    def binary(self, frame: FrameType, top: int, operator: str) -> None:
        left, right = OBJECTS[top - 1], OBJECTS[top]
        if type(left) in SIMPLE and type(right) in SIMPLE:
            return
        if operator == "+=" and type(left) in (list, collections.deque):
            self.calls.move([right])
            self.access.call_method(left, "__iadd__", (right,), False)
            return
        if operator.endswith("="):
            self.access.mutate(left)
        elif operator == "%" and type(left) is str:
            self.calls.show([right])
        if kind_of(left) in CONTAINERS and kind_of(right) in (*CONTAINERS, Kind.VALUE):
            (self.calls.move if operator[0] in "+*" else self.calls.read)([left, right])
        else:
            self._compute(frame, [left, right])
            if any(issubclass(type(operand), np.generic | np.ndarray) for operand in (left, right)):
                try_arithmetic(function_of_operator(operator), [left, right])

    def compare(self, frame: FrameType, top: int, _: int) -> None:
        left, right = OBJECTS[top - 1], OBJECTS[top]
        if type(left) not in SIMPLE or type(right) not in SIMPLE:
            self._compute(frame, [left, right])

    def _compute(self, frame: FrameType, values: list[Any]) -> None:
        if any(kind_of(value) is Kind.OPAQUE for value in values):
            self.last_c_call[id(frame)] = frame.f_lasti
        self.calls.read([value for value in values if not callable(value) or kind_of(value) in CONTAINERS])

    def contains(self, frame: FrameType, top: int, _: int) -> None:
        key, container = OBJECTS[top - 1], OBJECTS[top]
        if kind_of(container) in (Kind.MAPPING, Kind.SET):
            self.calls.read([] if callable(key) else [key])
            self.access.item(container, key)
        else:
            self._compute(frame, [key, container])

    def truth(self, frame: FrameType, top: int, _: int) -> None:
        if id(OBJECTS[top]) in self.known:
            self.access.size(OBJECTS[top], truth=True)

    def iterate(self, frame: FrameType, top: int, _: int) -> None:
        self.calls.iterate(OBJECTS[top])
        self.advance(frame, top, 0)

    def merge(self, frame: FrameType, top: int, _: int) -> None:
        self.iterate(frame, top, 0)
        if kind_of(OBJECTS[top]) in CONTAINERS:
            self.access.hashed(*contents(OBJECTS[top]))

    def join(self, frame: FrameType, top: int, count: int) -> None:
        """Strings are guarded where they are read."""

    def hash_keys(self, frame: FrameType, top: int, depths: Sequence[int]) -> None:
        self.access.hashed(*(OBJECTS[top - depth] for depth in depths))

    def get_iterator(self, frame: FrameType, top: int, _: int) -> None:
        if not self.access.sequences.is_skimming(OBJECTS[top]) and not self.calls.skim(OBJECTS[top], backwards=False):
            self.calls.iterate(OBJECTS[top])
            self.calls.note_iterator()

    def advance(self, frame: FrameType, top: int, _: int) -> None:
        iterator = OBJECTS[top]
        if not self.access.sequences.advance(iterator):
            self.access.use(iterator)
        if looks_at_items(iterator) or type(iterator).__module__ == "itertools":
            self.last_c_call[id(frame)] = frame.f_lasti

    def identical(self, frame: FrameType, top: int, _: int) -> None:
        left, right = self.known.get(id(OBJECTS[top - 1])), self.known.get(id(OBJECTS[top]))
        if (
            left is not None
            and right is not None
            and left is not right
            and left.kind is right.kind is not Kind.CONSTANT
        ):
            self.access.inputs.require(left, f"{left.name} is {right.name}", [right])

    def import_module(self, frame: FrameType, top: int, name: str) -> None:
        if not OBJECTS[top - 1]:  # not a relative import
            self.access.inputs.root(sys.modules, "sys.modules")
            self.access.item(sys.modules, name)

    def use(self, frame: FrameType, top: int, _: int) -> None:
        self.access.use(OBJECTS[top])

    def format(self, frame: FrameType, top: int, conversion: int) -> None:
        self._compute(frame, [OBJECTS[top]])
        self.calls.show([OBJECTS[top]], by_str=conversion & 3 < 2)  # neither !r nor !a

    def enter(self, frame: FrameType, top: int, _: int) -> None:
        manager = OBJECTS[top]
        self.access.use(manager)
        self.calls.judge(places.lookup(type(manager), "__enter__"), [manager])

    def load_special(self, frame: FrameType, top: int, name: str) -> None:
        self.access.use(OBJECTS[top])
        self.access.class_attribute(type(OBJECTS[top]), name)

    def match_class(self, frame: FrameType, top: int, positional: int) -> None:
        subject, cls, names = OBJECTS[top - 2], OBJECTS[top - 1], OBJECTS[top]
        for name in (*getattr(cls, "__match_args__", ())[:positional], *names):
            self.access.attribute(subject, name)

    def make_function(self, frame: FrameType, top: int, _: int) -> None:
        self.access.made_code.add(OBJECTS[top])

    def raise_error(self, frame: FrameType, top: int, _: int) -> None:
        self.raised = True

    def call(self, frame: FrameType, top: int, argument: tuple[int, tuple[str, ...], bool]) -> None:
        count, names, self.calls.uses_result = argument
        function, *args = present(top - count - 1, top)
        if self.calls.judge(function, args, names):
            self.last_c_call[id(frame)] = frame.f_lasti
        self.calls.uses_result = True

    def call_keywords(self, frame: FrameType, top: int, count: int) -> None:
        self.call(frame, top - 1, (count, OBJECTS[top], True))

    def call_unpacked(self, frame: FrameType, top: int, has_keywords: int) -> None:
        function, positional, *rest = present(top - 2 - has_keywords, top)
        keywords = rest[0] if rest else {}
        self.calls.iterate(positional)
        self.access.use(keywords)
        if isinstance(positional, list | tuple) and isinstance(keywords, dict):
            into_c = self.calls.judge(function, [*contents(positional), *keywords.values()], tuple(keywords))
        elif into_c := self.calls.judge(function, None):
            self.calls.read([positional, keywords])
        if into_c:
            self.last_c_call[id(frame)] = frame.f_lasti

    def unknown(self, frame: FrameType, top: int, opname: str) -> None:
        needs_python(Code.UNKNOWN_INSTRUCTION, opname)

    def _special_names(self, cls: type) -> dict[int, list[str]]:
        """By the id of each function: the special methods of a class that it serves as."""
        if id(cls) not in self._specials:
            names: dict[int, list[str]] = {}
            self._specials[id(cls)] = cls, names
            for name, entry in (item for base in cls.__mro__ for item in vars(base).items()):
                if type(entry) is types.FunctionType and name.startswith("__"):
                    names.setdefault(id(entry), []).append(name)
        return self._specials[id(cls)][1]

    def begin(self, function: types.FunctionType, arguments: list[Any]) -> None:
        """A Python function starts. Its closure and its defaults are inputs, unless the step has just made it."""
        inputs, code = self.access.inputs, function.__code__
        first = arguments[0] if arguments and code.co_argcount else None
        if id(function) not in self.known and self.access.has_made(function):
            return
        # Python finds a special method without an instruction of its own.
        for name in self._special_names(type(first)).get(id(function), ()):
            self.access.class_attribute(type(first), name)
        if id(function) not in self.known:
            inputs.learn(function, inputs.scope.constant(function), (), function.__qualname__)
        ref = self.known[id(function)]
        self.access.log += [id(function.__kwdefaults__)] if function.__kwdefaults__ else []
        if id(function) not in inputs.whole:
            inputs.whole.add(id(function))
            for index, (cell, name) in enumerate(zip(function.__closure__ or (), code.co_freevars, strict=True)):
                inputs.learn(cell, f"{ref.name}.__closure__[{index}]", [ref], name)
        for name in ("__defaults__", "__kwdefaults__"):
            defaults = getattr(function, name)
            if not defaults or (id(function), name) in self._defaults:
                continue
            if not set(map(id, arguments)).isdisjoint(map(id, defaults.values() if name[2] == "k" else defaults)):
                self._defaults.add((id(function), name))
                inputs.learn(defaults, f"{ref.name}.{name}", [ref], f"{ref.label}.{name}")
                inputs.learn_contents(defaults)
