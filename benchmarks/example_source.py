"""Loads a third-party example so that each block which it captures by hand can be served in another way.

``with wp.ScopedCapture() as capture: BLOCK`` becomes a function, which is handed to ``Blocks.capture``.
"""

import ast
import contextlib
import importlib.util
import sys
import types

import warp as wp


def _is_call_of(node, name):
    return isinstance(node, ast.Call) and ast.unparse(node.func) == name


class _Rewriter(ast.NodeTransformer):
    def visit_With(self, node):
        self.generic_visit(node)
        *outer, last = node.items
        if not _is_call_of(last.context_expr, "wp.ScopedCapture") or last.optional_vars is None:
            return node
        name, scope = ast.unparse(last.optional_vars), ast.unparse(last.context_expr)
        made = ast.parse(f"def block(): pass\n{name} = _blocks.capture({scope}, block)").body
        for part in (part for statement in made for part in ast.walk(statement)):
            ast.copy_location(part, node)
        made[0].body = node.body
        return ast.copy_location(ast.With(outer, made), node) if outer else made

    def visit_Call(self, node):
        self.generic_visit(node)
        if _is_call_of(node, "wp.capture_launch"):
            node.func = ast.copy_location(ast.Name("_launch", ast.Load()), node.func)
        return node


class Blocks:
    """Serves the blocks of the twin that is being made or stepped."""

    def __init__(self):
        self.decorate = None
        """What to make of a block. None leaves it to the example's own capture."""
        self.made = []

    def capture(self, scope, block):
        if self.decorate is not None:
            self.made.append(self.decorate(block))
            return types.SimpleNamespace(graph=self.made[-1])
        with scope:
            block()
        self.made.append(scope.graph)
        return scope


def launch(graph, *args, **kwargs):
    return wp.capture_launch(graph, *args, **kwargs) if isinstance(graph, wp.Graph) else graph()


class Stop(Exception):
    """Ends an example's main program."""


def source_of(name):
    spec = importlib.util.find_spec(name)
    return spec.loader.get_source(name)


def load(name, blocks, as_main=False):
    module = importlib.util.module_from_spec(spec := importlib.util.find_spec(name))
    tree = ast.parse(source_of(name))
    if as_main:  # only its main program, as the names of its kernels' modules must stay
        for node in tree.body:
            if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test):
                node.test = ast.copy_location(ast.Constant(True), node.test)
    vars(module).update(_blocks=blocks, _launch=launch)
    sys.modules[name] = module
    with contextlib.suppress(Stop):
        exec(compile(_Rewriter().visit(tree), spec.origin, "exec"), vars(module))
    return module
