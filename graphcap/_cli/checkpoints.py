"""Lets ``--capture`` look at a module between its statements, as a script calls its functions long before it ends."""

import ast
import functools
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

import wrapt

Callback = Callable[[dict[str, Any], bool, Collection[str]], None]
"""This gets a module's globals, whether its body has ended, and the names that it is yet to decorate itself."""

_PLACEHOLDER = "\0graphcap's checkpoint"
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def compile_with_checkpoints(source: bytes, path: str, callback: Callback) -> CodeType:
    """Compile a module so that it runs ``callback`` after its statements. It has the same lines, and no new globals."""
    tree = compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    futures = [node.lineno for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    assignments = (node for node in ast.walk(tree) if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call))
    own = {ast.unparse(node.targets[0]): node.lineno for node in assignments if "captured" in ast.unparse(node.value)}
    _add_checkpoints(tree, max(futures, default=0), in_loop=False)
    tree.body.append(_checkpoint(tree.body[-1].lineno if tree.body else 1, has_ended=True))
    code = compile(tree, path, "exec", dont_inherit=True)

    def arrive(has_ended: bool) -> None:
        frame = sys._getframe(1)
        callback(
            frame.f_globals, has_ended, [name for name, line in own.items() if frame.f_lineno < line and not has_ended]
        )

    return code.replace(co_consts=tuple(arrive if each == _PLACEHOLDER else each for each in code.co_consts))


def _add_checkpoints(node: ast.AST, first_line: int, in_loop: bool) -> None:
    in_loop = in_loop or isinstance(node, ast.For | ast.While)
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.excepthandler | ast.match_case) and not isinstance(child, _DEFINITIONS):
            _add_checkpoints(child, first_line, in_loop)
    for field in ("body", "orelse", "finalbody"):
        block: list[ast.stmt] = getattr(node, field, [])
        for at, statement in reversed(list(enumerate(block))):
            is_rare = not in_loop or isinstance(statement, (*_DEFINITIONS, ast.ImportFrom))
            if is_rare and statement.lineno >= first_line:
                block.insert(at + 1, _checkpoint(statement.lineno, has_ended=False))


def _checkpoint(line: int, has_ended: bool) -> ast.stmt:
    # The compiler would warn of a string that is called directly.
    return ast.increment_lineno(ast.parse(f"{_PLACEHOLDER!r}.__call__({has_ended})").body[0], line - 1)


class _SourceLoader(SourceFileLoader):
    """This loader neither reads nor writes cached bytecode."""

    compiler: Callable[[bytes, str], CodeType]

    def get_code(self, fullname: str) -> CodeType:
        return self.compiler(self.get_data(self.path), self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceFileLoader, (self.name, self.path)


class _OtherLoader(wrapt.ObjectProxy):  # type: ignore[misc]
    """Wraps the loader of a module without a source file, which gets one checkpoint, at its end."""

    def __init__(self, loader: object, callback: Callback) -> None:
        super().__init__(loader)
        self._self_callback = callback

    def exec_module(self, module: ModuleType) -> None:
        self.__wrapped__.exec_module(module)
        self._self_callback(vars(module), True, ())


class Finder:
    """This entry of ``sys.meta_path`` gives one module checkpoints, whenever the program imports it."""

    def __init__(self, module: str, callback: Callback) -> None:
        self._module, self._callback = module, callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._module:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.loader = loader = _SourceLoader(name, spec.loader.path)
            loader.compiler = functools.partial(compile_with_checkpoints, callback=self._callback)
        elif spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _OtherLoader(spec.loader, self._callback)
        return spec
