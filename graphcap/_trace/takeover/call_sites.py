"""Decides what a call instruction does with variables."""

import functools
import sys
import types
from typing import Any

from graphcap._cpython.stack import Stack
from graphcap._guards import places
from graphcap._guards.kinds import C_FUNCTIONS, CONTAINERS, Kind, kind_of, package_of
from graphcap._ir.causes import Cause
from graphcap._rules.callables import has_computed_call, split
from graphcap._trace.observer import is_traced
from graphcap._trace.takeover import batches, plain_forms
from graphcap._trace.takeover.instructions import Operators
from graphcap._trace.takeover.iterators import Cursor
from graphcap._trace.takeover.planner import Work, is_data
from graphcap._trace.takeover.trust import Trusted
from graphcap._trace.variables.piles import Piled


class Takeover(Operators):
    trusted: Trusted

    def forecast(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Cause | bool:
        """Return what a call would be in a trace that had met no cause. See ``survey.Forecast``."""
        return self.trusted.covers(callee, args) or self._calls.forecast(callee, args, kwargs)

    def load_attribute(self, stack: Stack) -> bool:
        owner = stack.peek()
        if kind_of(owner) is Kind.OPAQUE and self.trusted.covers(
            places.lookup(type(owner), stack.instruction.name), [owner]
        ):
            return True
        return super().load_attribute(stack)

    def call(self, stack: Stack) -> bool:
        callee, args, kwargs = stack.call()
        if callee is zip or callee is enumerate:
            if self._take_cursors(stack):
                return True
            callee, args, kwargs = stack.call()
        if self._takes_a_flag(callee, args):
            self._arrive()
            callee, args, kwargs = stack.call()
        if callee is map and not kwargs and _is_listed_at_once(stack, args):
            return self._take(stack, functools.partial(plain_forms.mapped, *args))
        return self._call(stack, callee, args, kwargs)

    def _take_cursors(self, stack: Stack) -> bool:
        """Give ``zip`` or ``enumerate`` cursors in place of sequences. Return True if the call is taken over too."""
        is_folded = batches.feeds_a_loop(self._planner, stack.instruction)
        for depth, value in zip(stack.depths()[1:], stack.call()[1], strict=False):
            is_wanted = is_folded or is_data(value) or isinstance(self._live.get(id(value)), Piled)
            if is_wanted and (cursor := self._cursor_over(value, is_folded)) is not None:
                stack.replace(depth, cursor)
        callee, args, kwargs = stack.call()
        if not is_folded or callee is not enumerate or not args or id(args[0]) in self._access.known:
            return False
        starts = [*args[1:], *kwargs.values()]
        if type(args[0]) not in (Cursor, zip, types.GeneratorType) or kwargs.keys() - {"start"}:
            return False
        if len(starts) > 1 or any(type(start) is not int or id(start) in self._live for start in starts):
            return False
        return self._take(stack, functools.partial(batches.enumerated, self._planner, args[0], *starts))

    def call_unpacked(self, stack: Stack) -> bool:
        function, positional, *keywords = stack.operands()
        if is_data(positional) and positional.ndim and (items := self._planner.call("iter", tuple, positional)):
            stack.replace(stack.depths()[1], positional := items())
        self._pin_itself(positional)
        is_new_generator = type(positional) is types.GeneratorType and id(positional) not in self._access.known
        if is_new_generator and package_of(function) == "torch":  # so see the call again
            stack.replace(stack.depths()[0], functools.partial(plain_forms.call, function))
            return True
        if not stack.hides_arguments():
            self._access.use(positional)  # nothing else would guard its items if the call becomes a statement
            return self._call(stack, *stack.call())
        if type(function) is not types.FunctionType:
            self._pin([positional, *keywords])
        return False

    def _call(self, stack: Stack, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> bool:
        self._passing.moves = False
        if self._take(stack, self.trusted.work_for(callee, args, kwargs, stack.instruction.uses_result)):
            return True
        if callee is getattr and len(args) > 1 and type(args[1]) is str and self._attribute(stack, args[0], args[1]):
            return True
        if type(callee) is types.MethodWrapperType and callee.__name__ == "__get__" and args and is_data(args[0]):
            return self._attribute(stack, args[0], getattr(callee.__self__, "__name__", ""))
        if args and self._take(stack, self._consumer(callee, args, kwargs)):
            return True
        if callee is functools.reduce and not kwargs and _folds_tensors(args) and self._planner.may_add_statements():
            return self._take(stack, functools.partial(plain_forms.reduced, *args))
        if not kwargs and (pair := _factors(callee, args)) and self._take(stack, self._product(*pair)):
            return True
        if len(args) == 1 and not kwargs and self._take(stack, self._about_an_object(callee, args[0])):
            return True
        if has_computed_call(type(callee)):
            return self._take(stack, functools.partial(plain_forms.call_through_property, callee, *args, **kwargs))
        is_length = callee is len and len(args) == 1 and id(args[0]) not in self._live
        work = None if is_length else self._calls.work_for(callee, args, kwargs)
        if self._take(stack, work):
            return True
        if callee is print and self._take(stack, self._print(args, kwargs)):
            return True
        if self._live or self._variables.has_sources or self._variables.labels:
            self._passing.give(callee, args, kwargs)
        return False

    def _about_an_object(self, callee: Any, value: Any) -> Work | None:
        """Return work that stands for a built-in which would hide that its result changes from call to call."""
        if callee is len and kind_of(value) in (Kind.OBJECT, *CONTAINERS) and id(value) not in self._live:
            is_in_python = type(method := places.lookup(type(value), "__len__")) is types.FunctionType
            return functools.partial(plain_forms.length, value) if is_in_python and is_traced(method) else None
        frame = self._access.inputs.frame
        is_for_a_key = callee is id and frame is not None and frame.f_code.co_name != "__hash__"  # a hash is pinned
        if is_for_a_key and self._variables.borrowed_as(value) is None and self._variables.has_room():
            return functools.partial(self._passing.addresses.take, value)
        return None

    def _consumer(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Work | None:
        """Return work that stands for a built-in which takes a new generator's items, as those may be variables."""
        if callee is str.join and type(args[0]) is str:
            callee, args = args[0].join, args[1:]
        if not args or type(args[0]) is not types.GeneratorType or id(args[0]) in self._access.known:
            return None
        if not self._planner.may_add_statements() and not self._planner.is_in_a_sealed_call:
            return None
        if id(callee) in plain_forms.OF_A_GENERATOR:
            return functools.partial(plain_forms.OF_A_GENERATOR[id(callee)], *args, **kwargs)
        is_join = type(callee) is types.BuiltinFunctionType and callee.__qualname__ == "str.join"
        takes_all = is_join or ((callee is min or callee is max or callee is sorted) and len(args) == 1 and not kwargs)
        return functools.partial(plain_forms.on_a_list, callee, *args) if takes_all else None

    def _print(self, args: list[Any], kwargs: dict[str, Any]) -> Work | None:
        """Return work that prints, if the file's class is written in Python, so that its methods are traced."""
        file = sys.stdout if kwargs.get("file") is None else kwargs["file"]
        if not all(places.is_overridden(type(file), name) for name in ("write", "flush")[: 1 + ("flush" in kwargs)]):
            return None
        texts = [self._planner.call("str", str, value) for value in args]
        for value, text in zip(args, texts, strict=True):
            if text is None and (kind_of(value) is not Kind.VALUE or self._variables.holds_any(value)):
                return None
        self._pin(kwargs.values())
        pairs = list(zip(args, texts, strict=True))
        return lambda: plain_forms.print_to(file, [text() if text else str(value) for value, text in pairs], kwargs)


def _factors(callee: Any, args: list[Any]) -> list[Any]:
    """Return the two operands if this is a call of torch's ``matmul``, as a function or as a method."""
    if type(callee) not in C_FUNCTIONS or callee.__name__ != "matmul" or package_of(callee) != "torch":
        return []
    receiver = split(callee)[1]
    given = [receiver, *args] if kind_of(receiver) is Kind.TENSOR else args
    return given if len(given) == 2 else []


def _folds_tensors(args: list[Any]) -> bool:
    """Return whether a call is as in ``reduce(operator.add, tensors)``, where C code would ask for torch's ops."""
    return len(args) in (2, 3) and type(args[1]) in (list, tuple) and Kind.TENSOR in map(kind_of, args[1])


def _is_listed_at_once(stack: Stack, args: list[Any]) -> bool:
    """Return whether a call is as in ``tuple(map(function, arrays))``, which would show variables to C code."""
    if len(args) != 2 or type(split(args[0])[0]) is not types.FunctionType:
        return False
    if type(args[1]) not in (list, tuple) or not any(map(is_data, args[1])):
        return False
    return stack.outer_callee() is list or stack.outer_callee() is tuple
