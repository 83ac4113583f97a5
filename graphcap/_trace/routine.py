"""Settles the instructions that teach the trace nothing new, at a fraction of the cost of the full accounting.

Most instructions read what has been read before, or work on plain objects that the step has made. Each method here is
named after a family of instructions, and returns True only if the instruction involves no variable, no tensor and no
opaque object, and needs no new check. In any other case it changes nothing, and the tracer takes its usual way.
"""

from collections.abc import Callable
from types import FrameType, FunctionType, MethodType

from graphcap._cpython.opcodes import FAMILIES, Family
from graphcap._cpython.stack import Stack
from graphcap._guards.kinds import CONTAINERS, SIMPLE, Kind, known_kind_of
from graphcap._rules.table import is_only_traced
from graphcap._trace.access import Access
from graphcap._trace.takeover.trust import Trusted
from graphcap._warp.warp_types import STRUCT_MEMORY


def _ids(*classes: object) -> frozenset[int]:
    """Classes go by their ids, as hashing one may run the code of its metaclass."""
    return frozenset(map(id, classes))


_SIMPLE, _KEYS = _ids(*SIMPLE), _ids(int, str)
_SEQUENCES, _KEYED, _INDEXED = _ids(list, tuple), _ids(dict, set), _ids(list, tuple, dict)
_ITERATORS = _ids(*map(type, map(iter, ([0], (0,), range(1), {0: 0}, {0: 0}.values(), {0: 0}.items()))))
_PLAIN_KINDS = frozenset({Kind.OBJECT, Kind.CONSTANT, Kind.ARRAY, Kind.FUNCTION, Kind.VALUE, *CONTAINERS})
_SHOW_VARIABLES = frozenset({"f_locals", STRUCT_MEMORY})
_APPEND = list.append
_LOWEST_ADDRESS = 1 << 16


class Routine:
    def __init__(self, access: Access, trusted: Trusted, last_c_call: dict[int, int], has_cursors: bool) -> None:
        """With ``has_cursors``, a loop may take the items of one of the step's own lists by a cursor."""
        self._has_cursors = has_cursors
        self._access, self._trusted, self._last_c_call = access, trusted, last_c_call
        self._known, self._live = access.known, access.variables.live
        self.by_family: dict[Family, Callable[[FrameType, Stack], bool]] = {
            family: getattr(self, family.name) for family in FAMILIES if hasattr(self, family.name)
        }

    def _is_own(self, value: object) -> bool:
        """Return whether the step has made the object, and no variable or conditional body is concerned with it."""
        return id(value) not in self._known and id(value) not in self._live and not self._access.journals

    def load_attribute(self, frame: FrameType, stack: Stack) -> bool:
        owner, name = stack.peek(), stack.instruction.name
        is_plain = known_kind_of(owner) in _PLAIN_KINDS and id(owner) not in self._live and name not in _SHOW_VARIABLES
        return is_plain and self._access.rereads_attribute(owner, name)

    def load_global(self, frame: FrameType, stack: Stack) -> bool:
        return self._access.rereads_global(frame.f_globals, stack.instruction.name)

    def store_attribute(self, frame: FrameType, stack: Stack) -> bool:
        owner = stack.peek()
        return (id(type(owner)), stack.instruction.name) in self._access.plain_stores and self._is_own(owner)

    def load_item(self, frame: FrameType, stack: Stack) -> bool:
        return id(type(container := stack.peek(1))) in _INDEXED and self._looks_up(container, stack.peek())

    def contains(self, frame: FrameType, stack: Stack) -> bool:
        return id(type(container := stack.peek())) in _KEYED and self._looks_up(container, stack.peek(1))

    def _looks_up(self, container: object, key: object) -> bool:
        if id(type(key)) not in _KEYS or id(key) in self._live or id(container) in self._live:
            return False
        if type(key) is int and key >= _LOWEST_ADDRESS:  # it may equal a key that is a variable
            return False
        return id(container) not in self._known or self._access.rereads_item(container, key)

    def binary(self, frame: FrameType, stack: Stack) -> bool:
        left, right, live = stack.peek(1), stack.peek(), self._live
        return id(type(left)) in _SIMPLE and id(type(right)) in _SIMPLE and not (id(left) in live or id(right) in live)

    compare = binary

    def identical(self, frame: FrameType, stack: Stack) -> bool:
        right = stack.peek()
        return right is None or type(right) is bool or known_kind_of(right) is Kind.CONSTANT

    def truth(self, frame: FrameType, stack: Stack) -> bool:
        if id(value := stack.peek()) in self._live:
            return False
        if id(value) in self._known:
            return self._access.rereads_truth(value)
        return id(type(value)) in _SIMPLE or id(type(value)) in _INDEXED

    def hash_keys(self, frame: FrameType, stack: Stack) -> bool:
        for depth in stack.instruction.key_depths:
            if id(type(key := stack.peek(depth))) not in _KEYS or id(key) in self._live:
                return False
        return True

    def iterate(self, frame: FrameType, stack: Stack) -> bool:
        return id(type(items := stack.peek())) in _SEQUENCES and self._is_own(items)

    def get_iterator(self, frame: FrameType, stack: Stack) -> bool:
        return not self._has_cursors and self.iterate(frame, stack)

    def advance(self, frame: FrameType, stack: Stack) -> bool:
        iterator = stack.peek()
        is_plain = id(type(iterator)) in _ITERATORS and self._is_own(iterator)
        return is_plain and not self._access.sequences.is_skimming(iterator)

    def call(self, frame: FrameType, stack: Stack) -> bool:
        if self._access.journals or self._trusted.has_any():
            return False
        if type(callee := stack.callee()) is MethodType:
            callee = callee.__func__
        if type(callee) is FunctionType:
            return is_only_traced(callee)
        if callee is not isinstance and callee is not type and callee is not len and callee is not _APPEND:
            return False
        _, args, kwargs = stack.call()
        if kwargs or len(args) != (1 if callee is type or callee is len else 2):
            return False
        if callee is isinstance:
            is_settled = issubclass(type(args[1]), type) or (type(args[1]) is tuple and self._are_classes(args[1]))
        else:
            is_settled = callee is type or (id(type(args[0])) in _INDEXED and self._is_own(args[0]))
        if is_settled:
            self._last_c_call[id(frame)] = frame.f_lasti
        return is_settled

    def _are_classes(self, items: tuple[object, ...]) -> bool:
        return self._is_own(items) and all(issubclass(type(item), type) for item in items)
