"""Finds the rule for a call. The first row that covers the call decides, and what no row covers is refused."""

from collections.abc import Hashable, Sequence
from types import CodeType, FunctionType
from typing import Any

from graphcap._cpython.memos import Memo, keep
from graphcap._guards.kinds import C_FUNCTIONS, Kind, kind_of, kind_of_type, package_of
from graphcap._rules import of_host, of_numpy, of_python, of_torch, of_warp
from graphcap._rules.callables import Call, Callee, Form, native
from graphcap._rules.rule import Rule, Trust

_UNKNOWN = Rule(native(".*"), "refuse")
_QUIET_PACKAGES = frozenset(
    """builtins math cmath operator _operator itertools functools _functools collections _collections _struct _bisect
    _heapq _random _abc _weakref weakref re _sre _contextvars contextvars time datetime types sys numpy nvtx
    binascii zlib unicodedata _stat _statistics _string _json _hashlib _blake2 resource""".split()
)
"""Their native code gives no GPU work, and neither wakes another thread nor waits for one."""


class RuleTable:
    """Holds rows in order, and remembers for each callable which of them may apply."""

    def __init__(self, rows: Sequence[Rule]) -> None:
        self.rows = tuple(rows)
        self._by_identity: Memo[tuple[Rule, ...]] = {}
        """This is for code objects, native functions and classes."""
        self._by_class: Memo[dict[Hashable, tuple[Rule, ...]]] = {}
        """This is for methods and callable objects."""
        self._only_traced: Memo[bool] = {}

    def rule_for(self, call: Call) -> Rule:
        found = self._by_identity.get(id(call.function))
        for rule in found[0] if found else self._rules_of(call):
            if rule.when is None or rule.when(call):
                break
        return rule

    def rule_for_code(self, code: CodeType, names: dict[str, Any]) -> Rule:
        """Return the rule of a Python function with these globals, whatever its arguments are."""
        return self._rules_of_code(code, names)[-1]

    def is_only_traced(self, function: FunctionType) -> bool:
        """Return whether a call of this function needs nothing but a trace of its code, whatever its arguments are."""
        if found := self._only_traced.get(id(code := function.__code__)):
            return found[0]
        rules = self._rules_of_code(code, function.__globals__)
        is_plain = all(rule.replay == "skip" and not rule.statement and rule.trust is Trust.TRACED for rule in rules)
        return keep(self._only_traced, code, is_plain)

    def _rules_of_code(self, code: CodeType, names: dict[str, Any]) -> tuple[Rule, ...]:
        if found := self._by_identity.get(id(code)):
            return found[0]
        callee = Callee("python", code, names.get("__name__") or "", code.co_qualname)
        return keep(self._by_identity, code, self.search(callee))

    def _rules_of(self, call: Call) -> tuple[Rule, ...]:
        function, cls = call.function, type(call.function)
        if call.has_receiver and issubclass(type(receiver := call.args[0]), type):
            return self._rules_in_class("class_method", receiver, function)
        if call.has_receiver:
            return self._rules_in_class("method", type(receiver), function, kind_of(receiver))
        if cls is FunctionType:
            return self._rules_of_code(function.__code__, function.__globals__)
        if issubclass(cls, type):
            callee = Callee("class", function, function.__module__ or "", function.__name__, kind_of_type(function))
        elif cls not in C_FUNCTIONS and "cython_function" not in cls.__name__:
            return self._rules_in_class("object", cls, None)  # its __getattr__ may be the user's, so it is not asked
        elif hasattr(function, "__objclass__"):
            return self._rules_in_class("unbound", function.__objclass__, function)
        else:
            callee = Callee("function", function, function.__module__ or "", function.__name__)
        return keep(self._by_identity, function, self.search(callee))

    def _rules_in_class(self, form: Form, cls: type, method: Any, kind: Kind | None = None) -> tuple[Rule, ...]:
        found = self._by_class.get(id(cls))
        cache = found[0] if found else keep(self._by_class, cls, {})
        name = "" if method is None else method.__name__
        if (rules := cache.get(key := (form, name, kind, id(getattr(method, "__objclass__", None))))) is None:
            module = (cls.__module__ or "") if method is None else package_of(method)
            rules = cache[key] = self.search(Callee(form, cls, module, name, kind))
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


TABLE = RuleTable([*of_torch.ROWS, *of_warp.ROWS, *of_host.ROWS, *of_python.ROWS, *of_numpy.ROWS, *of_python.BY_KIND])
rule_for, rule_for_code, is_only_traced = TABLE.rule_for, TABLE.rule_for_code, TABLE.is_only_traced


def is_made_on_trust(function: Any) -> bool:
    """Return True for a closure that a trusted function of Warp's has made, as ``wp.copy`` does for a tape."""
    maker, _, name = function.__code__.co_qualname.partition(".<locals>.")
    module = function.__globals__.get("__name__") or ""
    if name != "<lambda>" or not module.startswith("warp."):
        return False
    return TABLE.search(Callee("python", None, module, maker))[-1].trust is Trust.READS_ARGUMENTS
