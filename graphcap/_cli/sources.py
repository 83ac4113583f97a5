"""Checks a target before the program starts, from source files alone. Nothing is imported or run."""

import ast
import difflib
import importlib.util
import pkgutil
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import NamedTuple

from graphcap._cli import targets
from graphcap._cli.targets import CaptureTarget, TargetError

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_MAKE_NAMES = frozenset({"globals", "locals", "vars", "exec", "setattr", "__dict__", "modules"})
"""With these a module can bind names that its source does not show."""
_PLAIN_DECORATORS = frozenset({"staticmethod", "classmethod", "dataclass", "contextmanager"})
_PLAIN_BASES = frozenset({"object", "ABC", "abc.ABC"})
_MOST_HOPS = 12


class ParsedModule(NamedTuple):
    tree: ast.Module
    package: str | None = None


def locate(module: str) -> ModuleSpec | None:
    """Do as ``importlib.util.find_spec`` does, without importing the packages above the module."""
    parent = module.rpartition(".")[0]
    path = _search_path(parent) if parent else None
    if parent and not path:
        return None
    try:
        return next(filter(None, (finder.find_spec(module, path) for finder in sys.meta_path)), None)
    except KeyError:  # a namespace package looks for its parent among the imported modules
        spec = ModuleSpec(module, None)
        spec.submodule_search_locations = [str(Path(folder, module.rpartition(".")[2])) for folder in path or ()]
        return spec


def _search_path(package: str) -> list[str]:
    spec = locate(package)
    return list(spec.submodule_search_locations or ()) if spec else []


def parsed(text: bytes, package: str | None = None) -> ParsedModule | None:
    """Return None if the source is not Python. Running it will say so, and will give its warnings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ParsedModule(ast.parse(text), package)
    except (SyntaxError, ValueError):
        return None


def source_of(module: str) -> ParsedModule | None:
    spec = locate(module)
    if spec is None or not isinstance(spec.loader, SourceFileLoader):
        return None
    return parsed(spec.loader.get_data(spec.loader.path), spec.parent)


def near_modules(module: str, others: Sequence[str] = ()) -> list[str]:
    """Return names close to the first part of ``module`` that cannot be found, each with the remaining parts."""
    parts = module.split(".")
    at = next((at for at in range(len(parts)) if locate(".".join(parts[: at + 1])) is None), len(parts) - 1)
    path = _search_path(".".join(parts[:at])) if at else None
    names = {found.name for found in pkgutil.iter_modules(path)} | set(() if at else others)
    close = difflib.get_close_matches(parts[at], sorted(names - {parts[at]}))
    return [".".join([*parts[:at], name, *parts[at + 1 :]]) for name in close]


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield all nodes of a module, class or function, without the bodies of those in it."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _Function | ast.ClassDef | ast.Lambda):
            yield from _in_scope(child)


def _bindings(scope: ast.AST, name: str) -> list[ast.AST]:
    def binds(node: ast.AST) -> bool:
        if isinstance(node, ast.Import | ast.ImportFrom):
            return any((alias.asname or alias.name.partition(".")[0]) in (name, "*") for alias in node.names)
        if isinstance(node, ast.Name):
            return node.id == name and isinstance(node.ctx, ast.Store)
        return isinstance(node, _Function | ast.ClassDef) and node.name == name

    return list(filter(binds, _in_scope(scope)))


def defines(scope: ast.AST, name: str) -> bool:
    return any(isinstance(node, _Function | ast.ClassDef) for node in _bindings(scope, name))


def functions_of(scope: ast.AST) -> list[tuple[str, ...]]:
    paths: list[tuple[str, ...]] = []
    for node in _in_scope(scope):
        if isinstance(node, ast.ClassDef):
            paths += [(node.name, *path) for path in functions_of(node)]
        elif isinstance(node, _Function):
            paths.append((node.name,))
    return paths


def may_bind_unseen(tree: ast.Module, name: str) -> bool:
    """Return whether the module may give itself, or a class, this name by other means than a statement in its body."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Global) and name in node.names:
            return True
        if isinstance(node, ast.Attribute) and node.attr == name and isinstance(node.ctx, ast.Store):
            return True
        if (
            isinstance(node, ast.Call)
            and getattr(node.func, "id", "") in ("globals", "setattr")
            and not _is_on_self(node)
        ):
            return True
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in _in_scope(tree)}
    return bool(used & _MAKE_NAMES or _bindings(tree, "__getattr__"))


def _is_on_self(call: ast.Call) -> bool:
    return bool(call.args) and getattr(call.args[0], "id", "") == "self"


def _decorators(node: _Function | ast.ClassDef) -> set[str]:
    return {ast.unparse(getattr(each, "func", each)).rpartition(".")[2] for each in node.decorator_list}


def _definition(source: ParsedModule, name: str, hops: int) -> tuple[ParsedModule, ast.AST] | None:
    """Return the one statement that defines a global, behind any ``from ... import``, or None if that is uncertain."""
    found = _bindings(source.tree, name)
    if len(found) != 1 or not hops:
        return None
    if not isinstance(node := found[0], ast.ImportFrom):
        return source, node
    original = next((alias.name for alias in node.names if (alias.asname or alias.name) == name), None)
    try:
        other = source_of(importlib.util.resolve_name("." * node.level + (node.module or ""), source.package))
    except ImportError:
        return None
    return _definition(other, original, hops - 1) if other and original else None


def _lineage(source: ParsedModule, node: ast.ClassDef, name: str, hops: int) -> list[ast.ClassDef] | None:
    """Return a class and its bases, or None if it may get ``name`` from somewhere else."""
    if node.keywords or _decorators(node) - _PLAIN_DECORATORS or may_bind_unseen(source.tree, name):
        return None
    classes = [node]
    for base in map(ast.unparse, node.bases):
        if base not in _PLAIN_BASES:
            home, found = _definition(source, base, hops) or (source, None)
            above = _lineage(home, found, name, hops - 1) if isinstance(found, ast.ClassDef) else None
            if above is None or any(_bindings(each, "__init_subclass__") for each in above):
                return None
            classes += above
    return classes


def check(target: CaptureTarget, source: ParsedModule) -> None:
    """Raise if the source shows for certain that the target does not exist, or can be no stage."""
    head = target.path[0]
    if not _bindings(source.tree, head) and not may_bind_unseen(source.tree, head):
        functions = functions_of(source.tree)
        is_defined = any(getattr(node, "name", None) == head for node in ast.walk(source.tree))
        if is_defined and not any(head in path for path in functions):
            raise TargetError(targets.IS_LOCAL.format(head))
        raise targets.missing(target, 0, functions)
    source, node = _definition(source, head, _MOST_HOPS) or (source, None)
    for depth, name in enumerate(target.path[1:], 1):
        if isinstance(node, _Function) and _bindings(node, name):
            raise TargetError(targets.IS_LOCAL.format(name))
        if not isinstance(node, ast.ClassDef):
            return
        found = _bindings(node, name)
        classes = None if name.startswith("_") else _lineage(source, node, name, _MOST_HOPS)
        if classes and not any(_bindings(each, name) for each in classes):
            paths = [(*target.path[:depth], *path) for each in classes for path in functions_of(each)]
            raise targets.missing(target, depth, paths + functions_of(source.tree))
        node = found[0] if len(found) == 1 else None
    if isinstance(node, ast.ClassDef) and _decorators(node) <= _PLAIN_DECORATORS:
        methods = [(*target.path, *path) for path in functions_of(node)]
        raise TargetError(targets.IS_A_CLASS.format(target.name) + targets.did_you_mean(targets.near(target, methods)))
    if isinstance(node, _Function) and (objection := _objection(node)) is not None:
        raise TargetError(objection.format(target.name))


def _objection(node: _Function) -> str | None:
    decorators = _decorators(node)
    if decorators & {"property", "cached_property"}:
        return targets.IS_A_PROPERTY
    if any(ast.unparse(each).startswith(("wp.kernel", "warp.kernel")) for each in node.decorator_list[:1]):
        return targets.IS_DEVICE_CODE
    yields = any(isinstance(each, ast.Yield | ast.YieldFrom) for each in _in_scope(node))
    is_lazy = yields or isinstance(node, ast.AsyncFunctionDef)
    return targets.IS_LAZY if is_lazy and decorators <= _PLAIN_DECORATORS else None
