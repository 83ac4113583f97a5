"""Follow the arrays of one kernel or function through its syntax tree.

The walk ignores the order of statements: a variable holds whatever is assigned to it anywhere. An array that goes
where the walk cannot follow counts as written, and syntax that it does not know may write anything.
"""

import ast
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import warp as wp

from graphcap._warp import internals
from graphcap._warp.analysis.builtins import RAW_ADDRESS, is_plain
from graphcap._warp.analysis.calls import FunctionSummary
from graphcap._warp.analysis.values import (
    NOTHING,
    STACK,
    UNKNOWN_FUNCTION,
    Alias,
    Level,
    Value,
    aliases,
    field,
    loaded,
    nested,
)
from graphcap._warp.internals import builtin_operators

_ARRAY_METADATA = ("shape", "ndim", "dtype")
_POINTER: Value = frozenset({Alias((), "overwrites the address in an array", 0)})
# No real type nests this deep, but `pair = (pair, 0)` in a branch that is never compiled would not settle.
_MAX_NESTING = 12


def _dotted(node: ast.expr) -> tuple[str, ...] | None:
    path: list[str] = []
    while isinstance(node, ast.Attribute):
        path.append(node.attr)
        node = node.value
    return (node.id, *reversed(path)) if isinstance(node, ast.Name) else None


def _variables_behind(node: ast.expr) -> Iterator[str]:
    """Name the variables whose own storage an expression may evaluate to."""
    if isinstance(node, ast.IfExp):
        yield from _variables_behind(node.body)
        yield from _variables_behind(node.orelse)
    elif isinstance(node, ast.Attribute | ast.Subscript):
        yield from _variables_behind(node.value)
    elif isinstance(node, ast.Name):
        yield node.id


class Flow:
    """Walks one function, given what its parameters hold, and adds what it finds to the function's summary."""

    def __init__(self, adj: internals.Adjoint, parameters: dict[str, Value], summary: FunctionSummary) -> None:
        self._adj = adj
        self._summary = summary
        self._effects = summary.effects
        self._parameters = frozenset(parameters)
        self._variables = dict(parameters)
        self._used: set[str] = set()
        self._settled = False
        self._assignments = Counter(self._parameters)
        # Warp binds these names to one another's storage with no copy, so changing one may change another.
        self._shared: set[str] = set()

    def run(self) -> None:
        while not self._settled:
            self._settled = True
            self._used.clear()
            self._assignments = Counter(self._parameters)
            self._block(self._adj.tree.body[0].body)
        for name in self._shared:
            if self._assignments[name] > 1:
                self._effects.escape(loaded(self._variables.get(name, NOTHING)))

    def _block(self, statements: Iterable[ast.stmt]) -> None:
        for node in statements:
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    self._assign(target, node.value)
            elif isinstance(node, ast.If):
                self._value(node.test)
                # Only wp.static leaves a literal here. A named constant may have changed since compilation.
                known = node.test if isinstance(node.test, ast.Constant) else None
                if known is None or not isinstance(known.value, int):
                    self._block(node.body + node.orelse)
                else:
                    self._block(node.body if known.value else node.orelse)
            elif isinstance(node, ast.AugAssign):
                self._store(node.target, self._operate(node.op, node.target, node.value))
            elif isinstance(node, ast.Expr):
                self._value(node.value)
            elif isinstance(node, ast.Return):
                self._effects.returned |= loaded(self._value(node.value)) if node.value else NOTHING
            elif isinstance(node, ast.For):
                self._effects.escape(loaded(self._value(node.iter)))
                self._store(node.target, NOTHING)
                self._block(node.body + node.orelse)
            elif isinstance(node, ast.While):
                self._value(node.test)
                self._block(node.body + node.orelse)
            elif isinstance(node, ast.Assert):
                self._value(node.test)
            elif not isinstance(node, ast.Pass | ast.Break | ast.Continue):
                self._unknown(node)

    def _assign(self, target: ast.expr, source: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(source, ast.Tuple) and len(target.elts) == len(source.elts):
            # Unpacking copies nothing: after `p, q = a[i], a[j]`, the statement `p.x = 0.0` writes to a.
            values = [self._value(element) for element in source.elts]
            for name, element, value in zip(target.elts, source.elts, values, strict=True):
                self._share(name, element)
                if isinstance(name, ast.Name) and name.id not in self._adj.ref_params:
                    self._bind(name.id, value)
                else:
                    self._store(name, value)
            return
        if isinstance(source, ast.IfExp):
            self._share(target, source)
        self._store(target, self._value(source))

    def _share(self, target: ast.expr, source: ast.expr) -> None:
        if isinstance(source, ast.Name | ast.Attribute | ast.IfExp):
            self._shared.update(_variables_behind(target), _variables_behind(source))

    def _store(self, target: ast.expr, value: Value) -> None:
        value = loaded(value)
        if isinstance(target, ast.Name) and not self._read(target.id) and target.id not in self._adj.ref_params:
            self._bind(target.id, value)
            return
        if isinstance(target, ast.Tuple):
            for position, element in enumerate(target.elts):
                self._store(element, field(value, position))
            return
        if place := self._value(target):
            # Assigning to a name or a field replaces an array that it holds, and does not write into it.
            into_arrays = isinstance(target, ast.Subscript)
            self._effects.touch((alias for alias in aliases(place) if into_arrays or not alias.ndim), Level.WRITE)
        path = _dotted(target)
        if path is None or path[0] in self._adj.ref_params:
            self._effects.escape(value)
        elif value or len(path) == 1:
            for name in reversed(path[1:]):
                value = nested(value, name)
            self._bind(path[0], value)

    def _bind(self, name: str, value: Value) -> None:
        self._assignments[name] += 1
        held = self._variables.get(name)
        if held is None:
            # The assignment may be in a branch that is not compiled, where it hides no outer function.
            held = self._variables[name] = self._summary.user_function(name)
        if value <= held:
            return
        if any(len(alias.fields) > _MAX_NESTING for alias in aliases(value)):
            self._effects.escape(value)
            return
        self._variables[name] = held | value
        if name in self._used:
            self._settled = False

    def _read(self, name: str) -> Value:
        self._used.add(name)
        return self._variables.get(name, NOTHING)

    def _value(self, node: ast.expr) -> Value:
        return self._EXPRESSIONS.get(type(node), Flow._unknown)(self, node)

    def _unknown(self, node: ast.AST) -> Value:
        self._effects.mark(f"uses {type(node).__name__} syntax in {self._adj.fun_name}", Level.WRITE)
        return NOTHING

    def _constant(self, node: ast.Constant) -> Value:
        return NOTHING

    def _name(self, node: ast.Name) -> Value:
        self._used.add(node.id)
        held = self._variables.get(node.id)
        if held is not None:
            return held
        if hasattr(node, "warp_func"):
            return frozenset({node.warp_func})
        return self._summary.function((node.id,))

    def _attribute(self, node: ast.Attribute) -> Value:
        whole = self._value(node.value)
        if node.attr == "adjoint":
            self._effects.mark(f"uses wp.adjoint in {self._adj.fun_name}", Level.WRITE)
        if not whole:
            path = _dotted(node)
            found = self._summary.function(path) if path and path[0] not in self._variables else NOTHING
        else:
            describes = node.attr in _ARRAY_METADATA or node.attr == "ptr"
            found = field(whole, node.attr).union(
                alias for alias in aliases(whole) if not alias.fields and not (alias.ndim and describes)
            )
        return found | _POINTER if node.attr == "ptr" and not aliases(field(whole, "ptr")) else found

    def _subscript(self, node: ast.Subscript) -> Value:
        whole = self._value(node.value)
        index = node.slice
        dropped = 0
        for part in index.elts if isinstance(index, ast.Tuple) else (index,):
            self._value(part)
            dropped += not isinstance(part, ast.Slice)
        if not whole:
            return NOTHING
        found: set[Any] = set()
        for item in whole:
            if type(item) is not Alias:
                found.add(item)
                continue
            fields, root, ndim = item
            if not fields:
                self._effects.mark(root, Level.READ)
                found.add(Alias((), root, max(ndim - dropped, 0)))
            elif isinstance(fields[0], str) or not dropped:
                self._effects.mark(root, Level.ESCAPE)
            elif not isinstance(index, ast.Constant) or index.value not in range(64) or index.value == fields[0]:
                found.add(Alias(fields[1:], root, ndim))
        return frozenset(found)

    def _tuple(self, node: ast.Tuple | ast.List) -> Value:
        return NOTHING.union(*(nested(loaded(self._value(part)), at) for at, part in enumerate(node.elts)))

    def _choice(self, node: ast.IfExp) -> Value:
        self._value(node.test)
        return self._value(node.body) | self._value(node.orelse)

    def _boolean(self, node: ast.BoolOp) -> Value:
        return NOTHING.union(*map(self._value, node.values))

    def _scalar(self, node: ast.Compare | ast.UnaryOp | ast.Slice) -> Value:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self._value(child)
        return NOTHING

    def _binary(self, node: ast.BinOp) -> Value:
        return self._operate(node.op, node.left, node.right)

    def _operate(self, operator: ast.operator, left: ast.expr, right: ast.expr) -> Value:
        operands = [self._value(left), self._value(right)]
        # A function named `add` or `mul` that is in scope overloads the operator.
        if overloaded := self._summary.user_function(builtin_operators[type(operator)]):
            return self._summary.call(overloaded, operands, {})
        for operand in operands:
            if operand:
                self._effects.escape(loaded(operand))
        return NOTHING

    def _call(self, node: ast.Call) -> Value:
        path = None if hasattr(node.func, "warp_func") else _dotted(node.func)
        outer = self._summary.lookup(path) if path and path[0] not in self._parameters else None
        if outer is wp.static:
            return self._deferred_static(node)

        positional: list[Value] = []
        starred = False
        for argument in node.args:
            if isinstance(argument, ast.Starred):
                # Positions are unknown from here on, and the parts may be references to elements.
                starred = True
                argument = argument.value
            positional.append(self._value(argument))
        named = {keyword.arg or "": self._value(keyword.value) for keyword in node.keywords}
        if outer is wp.array and (view := self._raw_view(node)):
            return view
        if outer is type or outer is wp.address_of:
            # An address is only a number. Whatever turns one back into memory is a barrier itself.
            return NOTHING

        callees = self._value(node.func) if path is None or path[0] in self._variables else NOTHING
        if path is not None:
            self._used.add(path[0])
            callees |= self._summary.callee(outer, path[-1])
        if not callees and self._names_a_type(node.func):
            self._effects.escape(loaded(NOTHING.union(*positional, *named.values())))
            return NOTHING
        if not callees:
            self._effects.mark(f"calls {ast.unparse(node.func)}, which cannot be resolved", Level.WRITE)
        plain = (
            found for part in (*node.args, *(keyword.value for keyword in node.keywords)) if (found := _dotted(part))
        )
        return self._summary.call(callees, positional, named, starred=starred, argument_names=plain)

    def _raw_view(self, node: ast.Call) -> Value:
        """Return what `wp.array(ptr=..., shape=(...), dtype=...)` stands for, if its shape and type can be read off."""
        given = {keyword.arg: keyword.value for keyword in node.keywords}
        address, shape = given.get("ptr"), given.get("shape")
        dtype = _dotted(given["dtype"]) if "dtype" in given else None
        if not isinstance(shape, ast.Tuple) or not dtype or dtype[0] in self._variables:
            return NOTHING
        if not is_plain(self._summary.lookup(dtype)):
            return NOTHING
        while isinstance(address, ast.BinOp) and isinstance(address.op, ast.Add):
            address = address.left
        # An offset can lead out of a view into its neighbours, but not from a thread's stack into an array.
        base = self._value(address.value) if isinstance(address, ast.Attribute) and address.attr == "ptr" else NOTHING
        on_stack = base and all(type(item) is Alias and item.root is STACK and not item.fields for item in base)
        return frozenset({Alias((), STACK if on_stack else RAW_ADDRESS, len(shape.elts))})

    def _names_a_type(self, node: ast.expr) -> bool:
        """Return whether the node is `array.dtype` or `type(value)`, which generic code calls as a constructor."""
        if isinstance(node, ast.Call):
            return _dotted(node.func) == ("type",)
        return isinstance(node, ast.Attribute) and node.attr == "dtype"

    def _deferred_static(self, node: ast.Call) -> Value:
        """Follow a wp.static that Warp evaluates only as it compiles, such as a function picked by a loop variable."""
        if len(node.args) == 1 and isinstance(node.args[0], ast.Subscript):
            path = _dotted(node.args[0].value)
            if path and path[0] not in self._variables and not isinstance(node.args[0].slice, ast.Slice):
                return self._summary.functions_in(path)
        return frozenset({UNKNOWN_FUNCTION})

    _EXPRESSIONS: ClassVar[dict[type, Callable[["Flow", Any], Value]]] = {
        ast.Name: _name,
        ast.Constant: _constant,
        ast.Attribute: _attribute,
        ast.Subscript: _subscript,
        ast.Call: _call,
        ast.BinOp: _binary,
        ast.Tuple: _tuple,
        ast.List: _tuple,
        ast.IfExp: _choice,
        ast.BoolOp: _boolean,
        ast.Compare: _scalar,
        ast.UnaryOp: _scalar,
        ast.Slice: _scalar,
    }
