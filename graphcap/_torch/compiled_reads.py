"""Finds what a compiled function reads of Python's state.

Dynamo has run the function's Python once, and has kept a tree of guards in its place. Each guard names its value by an
expression, so to evaluate those under the tracer is to read what the Python would.
"""

import ast
import builtins
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_OF_THE_VALUE_ALONE = frozenset(
    """TYPE_MATCH ID_MATCH NONE_MATCH TRUE_MATCH FALSE_MATCH NOT_NONE TENSOR_MATCH NO_TENSOR_ALIASING OBJECT_ALIASING
    STORAGE_OVERLAPPING DIMENSION_DYNAMIC_MARKING_GUARD""".split()
)
"""These kinds of guard look at nothing that their value holds."""
_ASKS_FOR_A_NAME = re.compile(r"(?:not )?(?:___dict_contains\('(\w+)', |hasattr\(.*?, '(\w+)'\))")
_CONVERSIONS = ("___as_tensor", "___from_numpy", "dict")
_LOCALS = "<locals>"


class Read(NamedTuple):
    source: str
    names: list[str]
    """Guards ask whether the value has these attributes."""
    is_whole: bool
    """A guard may look at all that the value holds."""


def reads_of(entry: Any) -> list[Read]:
    return list(_reads_below(entry.guard_manager.root))


def depends_on_data(entry: Any) -> bool:
    """Return True if dynamo has taken a tensor's value for a constant, so that another may lead to other Python."""
    root = entry.guard_manager.root
    guards = (*root.get_leaf_guards(), *root.get_epilogue_lambda_guards())
    tests = (part.partition("#")[0] for guard in guards for part in guard.verbose_code_parts())
    return any(test.count(".item()") > test.count("___as_tensor(") for test in tests)


def _reads_below(manager: Any) -> Iterator[Read]:
    is_by_position = hasattr(manager, "get_key_value_managers")
    pairs = manager.get_key_value_managers().values() if is_by_position else ()
    children = [item for pair in pairs for item in pair if item is not None]
    if (source := manager.get_source()) not in ("L", "G"):
        names, is_whole = [], is_by_position
        for guard in manager.get_leaf_guards():
            kind, asked = type(guard).__name__, _ASKS_FOR_A_NAME.match("".join(guard.verbose_code_parts()[:1]))
            if asked and (kind == "NO_HASATTR" or (kind == "DICT_CONTAINS" and source.endswith(".__dict__"))):
                names.append(asked[1] or asked[2])
            else:
                is_whole |= kind not in _OF_THE_VALUE_ALONE
        # An object's attributes are read one by one, so that the step may write its others.
        yield Read(source if is_whole else source.removesuffix(".__dict__"), names, is_whole)
    for child in (*children, *manager.get_child_managers()):
        yield from _reads_below(child)


class _Plain(ast.NodeTransformer):
    """Turns dynamo's expression into Python's own."""

    def __init__(self) -> None:
        self.helpers: dict[str, object] = {}

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        key = node.slice.value if isinstance(node.slice, ast.Constant) else None
        if isinstance(node.value, ast.Name) and node.value.id == "G" and type(key) is str:
            return ast.Name(key, ast.Load())
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = node.func.id if isinstance(node.func, ast.Name) else None
        if name == "__import__":
            package = ast.literal_eval(node.args[0]).partition(".")[0]
            return self._helper(package, sys.modules[package])
        visited: ast.AST = self.visit(node.args[0]) if name in _CONVERSIONS else self.generic_visit(node)
        return visited

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id == "L":
            return ast.Name(_LOCALS, ast.Load())
        known = vars(builtins) | sys.modules["torch._dynamo.guards"]._get_closure_vars()
        return self._helper(node.id, known[node.id])

    def _helper(self, name: str, value: object) -> ast.Name:
        """Pass a value in as a parameter, under a name that none of the user's globals can have."""
        self.helpers[f"<{name}>"] = value
        return ast.Name(f"<{name}>", ast.Load())


def reader_of(reads: list[Read], frame: types.FrameType) -> tuple[types.FunctionType, list[object]] | None:
    """Return a function that lists the values of the reads, or None if an expression is of an unknown kind.

    The function takes a dict of the frame's variables, and then the arguments that are returned with it.
    """
    plain = _Plain()
    try:
        values = [plain.visit(ast.parse(read.source, mode="eval").body) for read in reads]
    except (SyntaxError, KeyError, ValueError):
        return None
    parameters = ast.arguments([], [ast.arg(name) for name in (_LOCALS, *plain.helpers)], None, [], [], None, [])
    tree = ast.Expression(ast.Lambda(parameters, ast.List(values, ast.Load())))
    for node in ast.walk(tree):
        vars(node).update(lineno=frame.f_code.co_firstlineno, end_lineno=None, col_offset=0, end_col_offset=None)
    return eval(compile(tree, frame.f_code.co_filename, "eval"), frame.f_globals), list(plain.helpers.values())
