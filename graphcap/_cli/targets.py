"""Parses what ``--capture`` names, finds it in a live module, and says why it may be no stage."""

import builtins
import difflib
import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import warp as wp

from graphcap._context.wrappers import handler_of
from graphcap._stage.stage import Stage

IS_A_CLASS = "{} is a class. Name one of its methods."
IS_A_PROPERTY = "{} is a property. Move its work into a method, and name that."
IS_LAZY = "{} is a generator or a coroutine, so a call does not do its work. Name a function that it calls."
IS_LOCAL = "{} is local to a function, where --capture cannot reach. Write @graphcap.captured above it."
IS_DEVICE_CODE = "{} is device code. Name the Python function that launches it."


class TargetError(Exception):
    """A target is malformed, does not exist or cannot be a stage."""


class CaptureTarget(NamedTuple):
    module: str
    path: tuple[str, ...]

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"


def parse(text: str) -> CaptureTarget:
    module, _, name = text.partition(":")
    path = tuple(name.split("."))
    if "<locals>" in path:
        raise TargetError(IS_LOCAL.format(path[-1]))
    is_a_module = all(re.fullmatch(r"[^/\\]+", part) for part in module.split(".")) and not module.endswith(".py")
    if is_a_module and all(map(str.isidentifier, path)):
        return CaptureTarget(module, path)
    raise TargetError("Write module:function or module:Class.method." + did_you_mean(_respellings(text)))


def _respellings(text: str) -> list[str]:
    if as_a_file := re.fullmatch(r"(?:.*[/\\])?([^:]+)\.py:+([\w.]+)(?:\(\))?", text):
        return [f"{as_a_file[1]}:{as_a_file[2]}"]
    words = re.split(r"[.:]+", text.removesuffix("()").strip(".:"))
    if not all(map(str.isidentifier, words)) or words[-1] == "py":
        return []
    cut = next((at for at, word in enumerate(words) if word[0].isupper()), len(words) - 1)
    return [f"{'.'.join(words[:cut]) or '__main__'}:{'.'.join(words[cut:])}"]


def did_you_mean(spellings: Iterable[object]) -> str:
    listed = " or ".join(map(str, spellings))
    return listed and f" Did you mean {listed}?"


def near(target: CaptureTarget, paths: Iterable[Sequence[str]]) -> list[CaptureTarget]:
    """Return the likeliest of a module's other functions. One with the same last name comes first."""
    others = {".".join(path): tuple(path) for path in paths if tuple(path) != target.path}
    alike = [name for name, path in others.items() if path[-1] == target.path[-1] or path[:-1] == target.path]
    ordinary = [name for name in others if not name.endswith("__") or name.endswith("__call__")]
    names = [name for name in alike if name in ordinary] + difflib.get_close_matches(target.name, ordinary)
    return [CaptureTarget(target.module, others[name]) for name in dict.fromkeys(names)][:3]


def missing(target: CaptureTarget, depth: int, paths: Iterable[Sequence[str]]) -> TargetError:
    """Return the error for a target of which ``target.path[depth]`` is the first name that does not exist."""
    owner = ".".join(target.path[:depth]) or f"module {target.module}"
    return TargetError(f"{owner} has no {target.path[depth]!r}.{did_you_mean(near(target, paths))}")


def functions_in(names: Mapping[str, Any], depth: int = 3) -> list[tuple[str, ...]]:
    """List the paths of a namespace's functions and methods. Nothing is evaluated."""
    paths: list[tuple[str, ...]] = []
    for name, value in list(names.items()):
        if issubclass(type(value), type):
            members = {key: member for base in reversed(value.__mro__) for key, member in vars(base).items()}
            paths += [(name, *path) for path in functions_in(members, depth - 1)] if depth else []
        elif issubclass(type(value), (staticmethod, classmethod, type(near))) or stage_in(value, deep=False):
            paths.append((name,))
    return paths


class Definition(NamedTuple):
    """A target is bound to ``value`` under this name of ``owner``. Without an owner it is a global."""

    owner: Any
    name: str
    value: Any


def resolve(target: CaptureTarget, names: Mapping[str, Any]) -> Definition:
    """Find a target among its module's globals, or raise why it can be no stage."""
    head, *rest = target.path
    if head not in names:
        raise missing(target, 0, functions_in(names))
    place = Definition(None, head, names[head])
    for depth, name in enumerate(rest, 1):
        owner = place.value
        if inspect.isroutine(owner):
            raise TargetError(IS_LOCAL.format(name))
        if not inspect.isclass(owner) and not inspect.ismodule(owner):
            meant = CaptureTarget(type(owner).__module__, (*type(owner).__qualname__.split("."), *target.path[depth:]))
            raise TargetError(f"{place.name} is an instance. Name the method by its class.{did_you_mean([meant])}")
        if inspect.isclass(owner) and name.startswith("__") and not name.endswith("__"):
            name = f"_{owner.__name__.lstrip('_')}{name}"
        scopes = [vars(scope) for scope in (owner.__mro__ if inspect.isclass(owner) else [owner])]
        if (scope := next((scope for scope in scopes if name in scope), None)) is None:
            raise missing(target, depth, functions_in({head: names[head]}))
        place = Definition(owner, name, scope[name])
    if (objection := _objection(place.value)) is not None:
        methods = functions_in({head: names[head]}) if objection is IS_A_CLASS else []
        raise TargetError(objection.format(target.name) + did_you_mean(near(target, methods)))
    return place


def rebind(place: Definition, names: dict[str, Any], old: Any, new: Any) -> None:
    """Put ``new`` in a function's place, and wherever a module has imported it, as far as ``old`` is there."""
    owner, name, _ = place
    if inspect.isclass(owner):
        if vars(owner).get(name) is old:
            type.__setattr__(owner, name, new)
        return
    modules = [module for key, module in list(sys.modules.items()) if key.partition(".")[0] != "graphcap"]
    # This leaves a lazy module asleep.
    scopes = [object.__getattribute__(module, "__dict__") for module in modules if issubclass(type(module), ModuleType)]
    for scope in (names if owner is None else vars(owner), *scopes):
        if scope.get(name) is old:
            scope[name] = new


def _objection(value: Any) -> str | None:
    if inspect.isclass(value):
        return IS_A_CLASS
    if isinstance(value, wp.Kernel | wp.Function):
        return IS_DEVICE_CODE
    if not callable(value) and not isinstance(value, classmethod):
        is_a_property = inspect.isdatadescriptor(value) or "property" in type(value).__name__
        return IS_A_PROPERTY if is_a_property else f"{{}} is of type {type(value).__name__}, and not a function."
    tests = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return IS_LAZY if any(test(layer) for layer in (value, inspect.unwrap(value)) for test in tests) else None


def stage_in(value: Any, deep: bool = True) -> Any:
    """Return the callable that ``captured`` has made, if ``value`` is one or, with ``deep``, wraps one."""

    def is_a_stage(layer: object) -> bool:
        return isinstance(handler_of(layer)[0], Stage)

    found = inspect.unwrap(value, stop=is_a_stage) if deep else value
    return found if is_a_stage(found) else None


def vouched(option: str, name: str, names: dict[str, Any]) -> Any:
    """Find what ``--trust`` or ``--host`` names, as the target's module would or with a module's full name in front."""
    head, *rest = name.split(".")
    scope = vars(builtins) | names
    try:
        found = functools.reduce(getattr, rest, scope[head]) if head in scope else pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise TargetError(f"--{option} {name} names nothing: {error}.") from None
    if not callable(found):
        raise TargetError(f"--{option} {name} is of type {type(found).__name__}, and cannot be called.")
    return found


def target_of(code: CodeType, names: dict[str, Any], imported: Container[str]) -> CaptureTarget:
    """Return a function's target, after the checks of ``--capture`` itself, so that no suggestion is refused."""
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise TargetError("it is a generator or a coroutine. Move its work into a plain function, and capture that.")
    if code.co_name == "<lambda>":
        raise TargetError("--capture cannot name a lambda. Wrap it in graphcap.captured(...).")
    if "<locals>" in code.co_qualname:
        raise TargetError(IS_LOCAL.format("it"))
    is_main = names is getattr(sys.modules.get("__main__"), "__dict__", None)
    module = "__main__" if is_main else getattr(names.get("__spec__"), "name", None)
    if module not in imported:
        raise TargetError("its file is not imported by name, as --capture needs. Write @graphcap.captured above it.")
    target = parse(f"{module}:{code.co_qualname}")
    resolve(target, names)
    return target
