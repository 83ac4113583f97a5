"""Finds the rule for a call. The first row that covers the call decides, and what no row covers is refused."""

from collections.abc import Hashable, Sequence
from types import CodeType, FunctionType
from typing import Any

from graphcap._cpython.memos import Memo, keep
from graphcap._guards.kinds import C_FUNCTIONS, kind_of, kind_of_type, package_of
from graphcap._rules import of_numpy, of_python, of_torch, of_warp
from graphcap._rules.callables import Call, Callee, Form, native
from graphcap._rules.rule import Rule, Trust

_UNKNOWN = Rule(native(".*"), "refuse")
_QUIET_PACKAGES = frozenset(
    """builtins math cmath operator _operator itertools functools _functools collections _collections _struct _bisect
    _heapq _random _abc _weakref weakref re _sre _contextvars contextvars time datetime types sys numpy nvtx""".split()
)
"""Their native code gives no GPU work, and neither wakes another thread nor waits for one."""


class Table:
    """Holds rows in order, and remembers for each callable which of them may apply."""

    def __init__(self, rows: Sequence[Rule]) -> None:
        self.rows = tuple(rows)
        self._of_code: Memo[tuple[Rule, ...]] = {}
        self._of_native: Memo[dict[Hashable, tuple[Rule, ...]]] = {}

    def rule_for(self, call: Call) -> Rule:
        function = call.function
        if type(function) is FunctionType:
            rules = self._rules_of_code(function.__code__, function.__globals__)
        else:
            rules = self._rules_of_native(call)
        for rule in rules:
            if rule.when is None or rule.when(call):
                break
        return rule

    def rule_for_code(self, code: CodeType, names: dict[str, Any]) -> Rule:
        """Return the rule of a Python function with these globals, whatever its arguments are."""
        return self._rules_of_code(code, names)[-1]

    def _rules_of_code(self, code: CodeType, names: dict[str, Any]) -> tuple[Rule, ...]:
        if found := self._of_code.get(id(code)):
            return found[0]
        callee = Callee("python", code, names.get("__name__") or "", code.co_qualname)
        return keep(self._of_code, code, self.search(callee))

    def _rules_of_native(self, call: Call) -> tuple[Rule, ...]:
        """Only the class of a callable object is looked at, as the object may have a ``__getattr__`` of the user's."""
        function, cls, kind, defined_in = call.function, type(call.function), None, None
        form: Form
        if cls in C_FUNCTIONS or "cython_function" in cls.__name__:
            name, defined_in = function.__name__, getattr(function, "__objclass__", None)
            if not call.has_receiver:
                form, subject = ("function", function) if defined_in is None else ("unbound", defined_in)
            elif issubclass(type(receiver := call.args[0]), type):
                form, subject = "class_method", receiver
            else:
                form, subject, kind = "method", type(receiver), kind_of(receiver)
        elif issubclass(cls, type):
            form, subject, name, kind = "class", function, function.__name__, kind_of_type(function)
        else:
            form, subject, name = "object", cls, ""
        found = self._of_native.get(id(subject))
        cache = found[0] if found else keep(self._of_native, subject, {})
        if (rules := cache.get(key := (form, name, kind, id(defined_in)))) is None:
            module = subject.__module__ if form in ("function", "class", "object") else None
            rules = cache[key] = self.search(Callee(form, subject, module or package_of(function), name, kind))
        return rules

    def search(self, callee: Callee) -> tuple[Rule, ...]:
        """Return the rows that cover a callable, up to the first that has no condition."""
        is_quiet, rules = callee.module.partition(".")[0] in _QUIET_PACKAGES, []
        for rule in (*self.rows, _UNKNOWN):
            if rule is _UNKNOWN or rule.covers.include(callee):
                rules.append(rule if rule.device else rule._replace(device="arguments" if is_quiet else "unheard"))
                if rule.when is None:
                    break
        return tuple(rules)


TABLE = Table([*of_torch.ROWS, *of_warp.ROWS, *of_python.ROWS, *of_numpy.ROWS, *of_python.BY_KIND])
rule_for, rule_for_code = TABLE.rule_for, TABLE.rule_for_code


def is_made_on_trust(function: Any) -> bool:
    """Return True for a closure that a trusted function of Warp's has made, as ``wp.copy`` does for a tape."""
    maker, _, name = function.__code__.co_qualname.partition(".<locals>.")
    module = function.__globals__.get("__name__") or ""
    if name != "<lambda>" or not module.startswith("warp."):
        return False
    return TABLE.search(Callee("python", None, module, maker))[-1].trust is Trust.READS_ARGUMENTS
