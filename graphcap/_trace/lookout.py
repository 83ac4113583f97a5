"""Keeps anything from overtaking the pending work of a call whose body runs.

On the CPU any NumPy array, tensor or buffer may be a view of a Warp array, and reading it passes no hook. On a GPU,
another library or another thread may give the device work. So each instruction that is not known to be blind to the
device has the pending work run first.
"""

import functools
import gc
import sys
import types
from collections.abc import Callable
from types import FrameType
from typing import Any, cast

from graphcap import _torch
from graphcap._cpython.events import ENOUGH, Events, called_back
from graphcap._cpython.opcodes import Looks
from graphcap._cpython.stack import Stack
from graphcap._cpython.threads import renew_turn
from graphcap._guards import places
from graphcap._guards.kinds import C_FUNCTIONS, SIMPLE, Kind, is_native, kind_of, package_of, receiver_of, stays_on_host
from graphcap._ir.causes import Code, Severity
from graphcap._ir.listener import Call
from graphcap._rules.callables import describe, runs_python
from graphcap._rules.table import rule_for
from graphcap._trace.observer import Observer, needs_python, note_torch_call, note_unknown_call, visibly
from graphcap._warp import warp_types

_SIMPLE = frozenset(map(id, SIMPLE))
# An enum's members are slow to look up.
_AT_OPERANDS, _AT_CONTENTS, _AS_CALLEE = Looks.AT_OPERANDS, Looks.AT_CONTENTS, Looks.AS_CALLEE


def _is_blind(value: object) -> bool:
    """Return True if native code finds no array's memory in a value, short of looking into its items."""
    if id(cls := type(value)) in _SIMPLE:
        return True
    kind = kind_of(value)
    if kind is Kind.OPAQUE:
        iterates = cls.__module__ == "builtins" and hasattr(cls, "__next__") and cls not in (map, filter)
        return cls is types.GeneratorType or (iterates and all(map(_is_blind, gc.get_referents(value))))
    return kind is not Kind.TENSOR and (kind is not Kind.BYTES or warp_types.owns_its_bytes(value))


def _is_plain(value: object) -> bool:
    """Return True if native code finds no array's memory in a value, however deep it looks."""
    return kind_of(value) is Kind.VALUE or (kind_of(value) is Kind.BYTES and _is_blind(value))


def _is_blind_call(function: Any, args: list[object]) -> bool:
    # The function may be trusted, and then nobody sees what it does with a list.
    items = [item for arg in args if type(arg) in (list, tuple) for item in cast("list[object]", arg)]
    if not all(map(_is_blind, [*args, *items])):
        return False
    if runs_python(function) or (issubclass(type(function), type) and not is_native(function)):
        return True
    is_builtin = package_of(function) in ("builtins", "math") and receiver_of(function) is None
    return (is_builtin and all(map(_is_plain, args))) or rule_for(describe(function, args)).device == "never"


def _may_see_memory(stack: Stack) -> bool:
    looks = stack.instruction.family.looks
    if looks is _AT_OPERANDS:
        return not all(map(_is_blind, stack.operands()))
    if looks is _AT_CONTENTS:
        return not all(map(_is_plain, stack.operands()))
    if looks is not _AS_CALLEE:
        return True
    function, *args = stack.operands()
    return not _is_blind_call(function, args)


def _is_foreign(value: object) -> bool:
    """Return True if native code that uses the value may reach a GPU unheard."""
    cls = type(value)
    if id(cls) in _SIMPLE:
        return False
    if cls in (list, tuple):
        return len(items := cast("list[object]", value)) > 64 or any(map(_is_foreign, items))
    if cls in C_FUNCTIONS:
        return not _is_quiet(value, [])
    return kind_of(value) is Kind.OPAQUE and not stays_on_host(value)


def _is_quiet(function: Any, args: list[object]) -> bool:
    """Return True if a call gives no GPU work that the recorder would miss, and needs none that is pending."""
    if runs_python(function):
        return True
    call = describe(function, args)
    device = rule_for(call).device
    if device == "never":
        return True
    if issubclass(type(function), functools.partial):
        return _is_quiet(function.func, [*function.args, *args, *function.keywords.values()])
    if device == "arguments":
        return not any(map(_is_foreign, args))
    if package_of(call.function) == "torch":
        if _torch.refuses():
            return False
        note_torch_call(call.function, args)
    if device == "changed":
        needs_python(Code.CALLS, call.function.__name__, severity=Severity.EAGER)
    return device == "heard"


def _may_reach_a_gpu(stack: Stack) -> bool | None:
    """Return None in place of False if the instruction would need another class of operand to reach one."""
    family = stack.instruction.family
    if family.looks is _AS_CALLEE:
        if type(stack.callee()) is types.FunctionType:
            return False
        function, args, kwargs = stack.call()
        return (not args and stack.hides_arguments()) or not _is_quiet(function, [*args, *kwargs.values()])
    operands = stack.operands()
    if family.name == "binary" and stack.instruction.name in ("@", "@=") and kind_of(operands[0]) is Kind.TENSOR:
        return not _is_quiet(_torch.loaded().matmul, operands)
    if family.name == "enter":
        return not _is_quiet(places.lookup(type(operands[0]), "__enter__"), operands)
    if family.name.endswith("_item") and kind_of(operands[-2]) is Kind.TENSOR:
        return _torch.calls.has_listed_tensor(operands[-1] if type(operands[-1]) is tuple else operands[-1:])
    if family.looks is _AT_OPERANDS:
        operands = [operand for operand in operands if type(operand) not in (list, tuple)]
    return any(map(_is_foreign, operands)) or None


def may_overtake(stack: Stack, on_host: bool) -> bool | None:
    return _may_see_memory(stack) if on_host else _may_reach_a_gpu(stack)


@functools.lru_cache(maxsize=1)
def _has_foreign_arrays(modules: int) -> bool:
    """Return True if the process has a native class of device arrays, such as CuPy's, which any operator may get."""
    todo, seen = [object], set()
    while todo:
        cls = todo.pop()
        if id(cls) not in seen:
            seen.add(id(cls))
            todo += type.__subclasses__(cls)
            own = type.__dict__["__dict__"].__get__(cls)
            is_array = "__cuda_array_interface__" in own or "__dlpack__" in own
            if is_array and is_native(cls) and package_of(cls) not in ("numpy", "torch"):
                return True
    return False


class Lookout(Observer):
    """Observes an instance's followed calls."""

    def __init__(self, flush: Callable[[], None], on_host: bool) -> None:
        super().__init__()
        self._flush, self._on_host, self._skims = flush, on_host, False
        self._harmless: dict[int, set[int]] = {}
        """This maps the id of a function's table to the instructions that need no second look."""
        self.instructions = 0

    def follow(self, call: Call) -> object:
        self._skims, self.instructions = not self._on_host and not _has_foreign_arrays(len(sys.modules)), 0
        if not self._skims:
            self._harmless.clear()
        return self.observe(lambda: visibly(*call), self._skims)

    @called_back
    def events_of(self, frame: FrameType) -> Events:
        stack = Stack(frame)
        table = stack.table
        harmless = self._harmless.get(id(table)) or self._harmless.setdefault(id(table), set())

        def events(frame: FrameType, event: str, arg: object) -> object:
            if event != "opcode":
                return None
            if (offset := frame.f_lasti) in harmless or (instruction := table[offset]) is None:
                return ENOUGH
            self.instructions += 1
            stack.instruction = instruction
            verdict = may_overtake(stack, self._on_host)
            if verdict:
                if instruction.family.looks is _AS_CALLEE:
                    note_unknown_call(stack.callee())
                self._flush()
            if instruction.loads_a_counter:
                renew_turn()
            elif verdict is None and self._skims:
                harmless.add(offset)
            return None

        return events

    def __del__(self) -> None:
        if "hook" in vars(self):
            self.hook.release()
