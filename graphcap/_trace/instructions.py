"""Accounts for what an instruction reads, writes or calls. There is one method for each family in ``opcodes.py``."""

import collections
import sys
import types
from types import FrameType
from typing import Any

import numpy as np

from graphcap._cpython.bytecode import RESUMABLE, function_of_operator
from graphcap._cpython.stack import Stack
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
        """This maps the id of a frame to the offset of the last call that it made into C code."""
        self._specials: dict[int, tuple[type, dict[int, list[str]]]] = {}
        self._defaults: set[tuple[int, str]] = set()

    def load_attribute(self, frame: FrameType, stack: Stack) -> None:
        self.access.attribute(stack.peek(), stack.instruction.name)

    def load_super(self, frame: FrameType, stack: Stack) -> None:
        child, receiver = stack.peek(1), stack.peek()
        self.access.inherited(
            child, type(receiver) if isinstance(receiver, child) else receiver, stack.instruction.name
        )

    def load_global(self, frame: FrameType, stack: Stack) -> None:
        self.access.global_name(frame.f_globals, frame.f_builtins, stack.instruction.name)

    def load_cell(self, frame: FrameType, stack: Stack) -> None:
        self.access.cell(stack.cell())

    def store_attribute(self, frame: FrameType, stack: Stack) -> None:
        self.access.store_attribute(stack.peek(), stack.instruction.name, stack.peek(1))

    def delete_attribute(self, frame: FrameType, stack: Stack) -> None:
        self.access.attribute(stack.peek(), stack.instruction.name)
        self.access.store_attribute(stack.peek(), stack.instruction.name, places.MISSING)

    def store_global(self, frame: FrameType, stack: Stack) -> None:
        self.access.store_global(frame.f_globals, stack.instruction.name, stack.peek())

    def delete_global(self, frame: FrameType, stack: Stack) -> None:
        self.access.global_name(frame.f_globals, frame.f_builtins, stack.instruction.name)
        self.access.store_global(frame.f_globals, stack.instruction.name, places.MISSING)

    def store_cell(self, frame: FrameType, stack: Stack) -> None:
        code, cell = frame.f_code, stack.cell()
        is_free = stack.instruction.arg >= stack.table.first_stack_slot - len(code.co_freevars)
        is_own = not is_free and not code.co_flags & RESUMABLE
        if not is_own or id(cell) in self.known:  # else this very call has made it, and nothing outside holds it yet
            self.access.store_cell(cell, stack.peek())

    def delete_cell(self, frame: FrameType, stack: Stack) -> None:
        self.access.cell(stack.cell())
        self.access.store_cell(stack.cell(), places.MISSING)

    def load_item(self, frame: FrameType, stack: Stack) -> None:
        self.calls.subscript(stack.peek(1), stack.peek())

    def load_slice(self, frame: FrameType, stack: Stack) -> None:
        self.calls.subscript(stack.peek(2), slice(stack.peek(1), stack.peek()))

    def store_item(self, frame: FrameType, stack: Stack) -> None:
        self._store(stack.peek(1), stack.peek(), stack.peek(2))

    def store_slice(self, frame: FrameType, stack: Stack) -> None:
        self._store(stack.peek(2), slice(stack.peek(1), stack.peek()), stack.peek(3))

    def _store(self, container: Any, key: object, value: object) -> None:
        if places.is_overridden(type(container), "__setitem__") and kind_of(container) in CONTAINERS:
            return
        if (
            kind_of(container) is Kind.OBJECT
            and (hook := places.borrowed_c_method(type(container), "__setitem__")) is not None
        ):
            self.calls.judge(hook, [container, key, value])
        self.access.store_item(container, key, value)
        if kind_of(container) is Kind.TENSOR:
            self.calls.index_tensor(key)
        if kind_of(container) in (Kind.TENSOR, Kind.OPAQUE, Kind.BYTES):
            self.calls.read([key, value])
        elif type(key) is slice:
            self.calls.read([key])
            self.calls.iterate(value)

    def delete_item(self, frame: FrameType, stack: Stack) -> None:
        if not places.is_overridden(type(stack.peek(1)), "__delitem__"):
            self.access.store_item(stack.peek(1), stack.peek(), places.MISSING)

    def binary(self, frame: FrameType, stack: Stack) -> None:
        left, operator, right = stack.peek(1), stack.instruction.name, stack.peek()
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

    def compare(self, frame: FrameType, stack: Stack) -> None:
        left, right = stack.peek(1), stack.peek()
        if type(left) not in SIMPLE or type(right) not in SIMPLE:
            self._compute(frame, [left, right])

    def _compute(self, frame: FrameType, values: list[Any]) -> None:
        if any(kind_of(value) is Kind.OPAQUE for value in values):
            self.last_c_call[id(frame)] = frame.f_lasti
        self.calls.read([value for value in values if not callable(value) or kind_of(value) in CONTAINERS])

    def contains(self, frame: FrameType, stack: Stack) -> None:
        key, container = stack.peek(1), stack.peek()
        if kind_of(container) in (Kind.MAPPING, Kind.SET):
            self.calls.read([] if callable(key) else [key])
            self.access.item(container, key)
        else:
            self._compute(frame, [key, container])

    def truth(self, frame: FrameType, stack: Stack) -> None:
        if id(stack.peek()) in self.known:
            self.access.size(stack.peek(), truth=True)

    def iterate(self, frame: FrameType, stack: Stack) -> None:
        self.calls.iterate(stack.peek())
        self.advance(frame, stack)

    def merge(self, frame: FrameType, stack: Stack) -> None:
        self.iterate(frame, stack)
        if kind_of(stack.peek()) in CONTAINERS:
            self.access.hashed(*contents(stack.peek()))

    def join(self, frame: FrameType, stack: Stack) -> None:
        """Strings are guarded where they are read."""

    def hash_keys(self, frame: FrameType, stack: Stack) -> None:
        self.access.hashed(*map(stack.peek, stack.instruction.key_depths))

    def get_iterator(self, frame: FrameType, stack: Stack) -> None:
        if not self.access.sequences.is_skimming(stack.peek()) and not self.calls.skim(stack.peek(), backwards=False):
            self.calls.iterate(stack.peek())
            self.calls.note_iterator()

    def advance(self, frame: FrameType, stack: Stack) -> None:
        iterator = stack.peek()
        if not self.access.sequences.advance(iterator):
            self.access.use(iterator)
        if looks_at_items(iterator) or type(iterator).__module__ == "itertools":
            self.last_c_call[id(frame)] = frame.f_lasti

    def identical(self, frame: FrameType, stack: Stack) -> None:
        left, right = self.known.get(id(stack.peek(1))), self.known.get(id(stack.peek()))
        if (
            left is not None
            and right is not None
            and left is not right
            and left.kind is right.kind is not Kind.CONSTANT
        ):
            self.access.inputs.require(left, f"{left.name} is {right.name}", [right])

    def import_module(self, frame: FrameType, stack: Stack) -> None:
        if not stack.peek(1):  # not a relative import
            self.access.inputs.root(sys.modules, "sys.modules")
            self.access.item(sys.modules, stack.instruction.name)

    def use(self, frame: FrameType, stack: Stack) -> None:
        self.access.use(stack.peek())

    def format(self, frame: FrameType, stack: Stack) -> None:
        value = stack.operands()[0]
        self._compute(frame, [value])
        self.calls.show([value], by_str=stack.instruction.conversion in ("", "s"))

    def enter(self, frame: FrameType, stack: Stack) -> None:
        manager = stack.peek()
        self.access.use(manager)
        self.calls.judge(places.lookup(type(manager), "__enter__"), [manager])

    def load_special(self, frame: FrameType, stack: Stack) -> None:
        self.access.use(stack.peek())
        self.access.class_attribute(type(stack.peek()), stack.instruction.name)

    def match_class(self, frame: FrameType, stack: Stack) -> None:
        subject, cls, names = stack.peek(2), stack.peek(1), stack.peek()
        for name in (*getattr(cls, "__match_args__", ())[: stack.instruction.arg], *names):
            self.access.attribute(subject, name)

    def make_function(self, frame: FrameType, stack: Stack) -> None:
        self.access.made_code.add(stack.peek())

    def raise_error(self, frame: FrameType, stack: Stack) -> None:
        self.raised = True

    def call(self, frame: FrameType, stack: Stack) -> None:
        function, args, kwargs = stack.call()
        self.calls.uses_result = stack.instruction.uses_result
        if self.calls.judge(function, [*args, *kwargs.values()], tuple(kwargs)):
            self.last_c_call[id(frame)] = frame.f_lasti
        self.calls.uses_result = True

    def call_unpacked(self, frame: FrameType, stack: Stack) -> None:
        function, positional, *keywords = stack.operands()
        self.calls.iterate(positional)
        if not stack.hides_arguments():
            self.call(frame, stack)
        elif self.calls.judge(function, None):
            self.calls.read([positional, *keywords])
            self.last_c_call[id(frame)] = frame.f_lasti

    def unknown(self, frame: FrameType, stack: Stack) -> None:
        needs_python(Code.UNKNOWN_INSTRUCTION, stack.instruction.opname)

    def _special_names(self, cls: type) -> dict[int, list[str]]:
        """Return the names of a class's special methods, by the id of the function that serves as each."""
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
        if function.__kwdefaults__:
            self.access.log.append(id(function.__kwdefaults__))
        if id(function) not in inputs.whole:
            inputs.whole.add(id(function))
            for index, (cell, name) in enumerate(zip(function.__closure__ or (), code.co_freevars, strict=True)):
                inputs.learn(cell, f"{ref.name}.__closure__[{index}]", [ref], name)
        for name in ("__defaults__", "__kwdefaults__") if function.__defaults__ or function.__kwdefaults__ else ():
            defaults = getattr(function, name)
            if not defaults or (id(function), name) in self._defaults:
                continue
            if not set(map(id, arguments)).isdisjoint(map(id, defaults.values() if name[2] == "k" else defaults)):
                self._defaults.add((id(function), name))
                inputs.learn(defaults, f"{ref.name}.{name}", [ref], f"{ref.label}.{name}")
                inputs.learn_contents(defaults)
