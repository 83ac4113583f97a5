"""Apply the effects of a call, and remember what each name meant so that a redefinition is noticed."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import warp as wp

from graphcap._warp import internals
from graphcap._warp.analysis.builtins import Use, arrays_in, as_callee, is_plain, resolve, use_of, why_unseen
from graphcap._warp.analysis.snippets import is_confined
from graphcap._warp.analysis.values import (
    NOTHING,
    STACK,
    UNKNOWN_FUNCTION,
    Alias,
    Level,
    MemoryEffects,
    ParameterArray,
    Root,
    Value,
    aliases,
    functions,
    loaded,
    nested,
)
from graphcap._warp.internals import Struct, resolve_closure_or_global

ParameterValues = frozenset[tuple[str, Any]]
"""These pairs say which aliases and functions each parameter holds. Calls with equal pairs share a summary."""

Summarise = Callable[[Any, ParameterValues], "FunctionSummary | None"]


def overloads_of(function: wp.Function) -> tuple[Any, ...]:
    """Return every definition, in Python or as a snippet, that a call of this function might pick."""
    if function.is_builtin():
        return _python_overloads(function, len(function.overloads))
    found = (function, *function.user_overloads.values(), *function.user_templates.values())
    # An instance of a generic function has its template's code, except that wp.static was evaluated anew.
    return tuple(dict.fromkeys(f for f in found if f.generic_parent is None or f.adj.resolved_static_expressions))


@cache
def _python_overloads(builtin: wp.Function, count: int) -> tuple[Any, ...]:
    """Return the overloads written in Python. A built-in only ever gains more, so ``count`` is the cache's version."""
    return tuple(overload for overload in builtin.overloads if overload.func is not None)


def _member_names(kind: Any) -> Iterator[str]:
    kind = internals.strip_reference(kind)
    if internals.is_tile(kind) or wp.types.is_array(kind):
        kind = kind.dtype
    if isinstance(kind, Struct):
        for name, member in kind.vars.items():
            yield name
            yield from _member_names(member.type)


def _is_transparent(kind: Any) -> bool:
    """Return whether the analysis follows all that a snippet can reach through a parameter of this type."""
    kind = internals.strip_reference(kind)
    if internals.is_tile(kind) or wp.types.is_array(kind):
        return kind.dtype is Any or internals.type_is_generic(kind.dtype) or is_plain(kind.dtype)
    if isinstance(kind, Struct):
        return all(_is_transparent(member.type) for member in kind.vars.values())
    return is_plain(kind) or internals.type_is_generic(kind)


class FunctionSummary:
    """Holds the effects of one function for one set of inputs, and the definitions that they were derived from."""

    def __init__(self, adj: internals.Adjoint, summarise: Summarise) -> None:
        self.effects = MemoryEffects()
        self.reusable = True
        self.callees: set[FunctionSummary] = set()
        self.overloads: dict[Any, tuple[Any, ...]] = {}
        self.called_by_name: set[Any] = set()
        self._function = adj.func
        self._summarise = summarise
        self._paths: dict[tuple[str, ...], Any] = {}
        self._outer_functions: dict[str, Value] = {}

    def is_current(self) -> bool:
        """Return whether every name that the function uses still means the same. Its callees answer for themselves."""
        return (
            all(resolve(self._function, path) is found for path, found in self._paths.items())
            and all(self._outer_function(name) == found for name, found in self._outer_functions.items())
            and all(overloads_of(function) == found for function, found in self.overloads.items())
        )

    def lookup(self, path: tuple[str, ...]) -> Any:
        if path not in self._paths:
            self._paths[path] = resolve(self._function, path)
        return self._paths[path]

    def function(self, path: tuple[str, ...]) -> Value:
        """Return the Warp function that a dotted name stands for, if it is one."""
        found = self.lookup(path)
        return frozenset({found}) if isinstance(found, wp.Function) else NOTHING

    def user_function(self, name: str) -> Value:
        """Return the Warp function of this name in the closure or among the globals, if there is one."""
        found = self._outer_functions.get(name)
        if found is None:
            found = self._outer_functions[name] = self._outer_function(name)
        return found

    def _outer_function(self, name: str) -> Value:
        if name not in self._function.__globals__ and name not in self._function.__code__.co_freevars:
            return NOTHING
        found = resolve_closure_or_global(self._function, name)
        return frozenset({found}) if isinstance(found, wp.Function) else NOTHING

    def functions_in(self, path: tuple[str, ...]) -> Value:
        """Return the Warp functions in the list, tuple or dict that a dotted name stands for."""
        table = self.lookup(path)
        if type(table) not in (list, tuple, dict):
            return frozenset({UNKNOWN_FUNCTION})
        entries = table.values() if isinstance(table, dict) else table
        found = frozenset(entry if isinstance(entry, wp.Function) else UNKNOWN_FUNCTION for entry in entries)
        # A list can change while its name stays bound.
        self.reusable &= UNKNOWN_FUNCTION in found
        return frozenset({UNKNOWN_FUNCTION}) if UNKNOWN_FUNCTION in found else found

    def callee(self, found: Any, name: str) -> Value:
        callee = as_callee(found, name)
        if isinstance(callee, wp.Function) and not callee.is_builtin():
            self.called_by_name.add(callee)
        return NOTHING if callee is None else frozenset({callee})

    def call(
        self,
        callees: Value,
        positional: list[Value],
        named: dict[str, Value],
        *,
        starred: bool = False,
        argument_names: Iterable[tuple[str, ...]] = (),
    ) -> Value:
        """Note what calling any of these may do, and return what the result may hold."""
        everything = NOTHING.union(*positional, *named.values())
        result = NOTHING
        for callee in callees:
            if isinstance(callee, Struct):
                self.effects.escape(loaded(everything) if starred else NOTHING)
                members = {**dict(zip(callee.vars, positional, strict=False)), **named}
                result = result.union(*(nested(loaded(value), name) for name, value in members.items()))
            elif not isinstance(callee, wp.Function):
                self.effects.mark(f"calls {UNKNOWN_FUNCTION}", Level.WRITE)
            else:
                if callee.is_builtin():
                    first = named.get("op", positional[0] if positional else NOTHING)
                    result |= self._builtin(callee, everything, first, argument_names)
                if overloads := self._overloads(callee):
                    fits = [] if starred else [(f, self._bind(f, positional, named)) for f in overloads]
                    results = [self._enter(overload, bound) for overload, bound in fits if bound is not None]
                    result = result.union(*results or (self._unfollowed(f, everything) for f in overloads))
        return result

    def _overloads(self, function: wp.Function) -> tuple[Any, ...]:
        if function not in self.overloads:
            self.overloads[function] = overloads_of(function)
        return self.overloads[function]

    def _builtin(self, builtin: wp.Function, given: Value, first: Value, names: Iterable[tuple[str, ...]]) -> Value:
        use = use_of(builtin)
        if use is Use.VALUES and not given:
            return NOTHING
        if use is Use.FORWARDS:
            return loaded(given)
        if use is Use.ALLOCATES:
            return frozenset({Alias((), STACK, 1)})
        if use is Use.OPENS_MESH:
            reason = "uses the arrays of a mesh through mesh_get"
            self.effects.mark(reason, Level.READ)
            return frozenset(Alias(fields, reason, ndim) for fields, ndim in arrays_in(wp.Mesh))
        if use is Use.WRITES:
            self._write(builtin, given)
        elif use in (Use.READS, Use.QUERIES):
            self.effects.touch(aliases(loaded(given)), Level.READ)
        else:
            self.effects.escape(loaded(given))

        if use is Use.PRINTS:
            self.effects.prints = True
        elif use is Use.QUERIES:
            self.effects.mark(why_unseen(builtin), Level.READ)
        elif use is Use.MAPS:
            self._map(builtin, functions(first))
        elif use is Use.UNKNOWN or (use is Use.CASTS and not any(is_plain(self.lookup(name)) for name in names)):
            self.effects.mark(why_unseen(builtin), Level.WRITE)
        return NOTHING

    def _write(self, builtin: wp.Function, given: Value) -> None:
        # Built-ins get copies of elements, except those that Warp's own stores are made of.
        if builtin.key.startswith(("atomic_", "tile_")):
            given = loaded(given)
        for alias in aliases(given):
            self.effects.mark(alias.root, Level.ESCAPE if alias.fields else Level.WRITE)

    def _map(self, builtin: wp.Function, operators: Value) -> None:
        for operator in operators or {UNKNOWN_FUNCTION}:
            if not isinstance(operator, wp.Function):
                self.effects.mark(f"gives {builtin.key} a function that cannot be resolved", Level.WRITE)
                continue
            if operator.is_builtin():
                self.effects.escape(self._builtin(operator, NOTHING, NOTHING, ()))
            for overload in self._overloads(operator):
                self.effects.escape(self._unfollowed(overload, NOTHING))

    def _unfollowed(self, overload: wp.Function, given: Value) -> Value:
        """Note a call with arguments whose positions are unknown."""
        by_reference = bool(overload.adj.ref_params)
        self.effects.escape(given if by_reference else loaded(given))
        takes_function = (
            name for name, kind in overload.input_types.items() if internals.is_warp_function_annotation(kind)
        )
        return self._enter(overload, dict.fromkeys(takes_function, frozenset({UNKNOWN_FUNCTION})))

    def _bind(self, overload: wp.Function, positional: list[Value], named: dict[str, Value]) -> dict[str, Value] | None:
        """Return the value of each parameter, or None if the call cannot mean this overload."""
        names = overload.input_types
        bound = dict(zip(names, positional, strict=False)) | named
        if len(bound) != len(positional) + len(named):
            return None
        for name, value in overload.defaults.items():
            bound.setdefault(name, frozenset({value}) if isinstance(value, wp.Function) else NOTHING)
        return bound if bound.keys() == names.keys() else None

    def _enter(self, overload: wp.Function, bound: dict[str, Value]) -> Value:
        inputs: set[tuple[str, Any]] = set()
        roots: dict[Root, list[Root]] = {}
        for name, value in bound.items():
            if name not in overload.adj.ref_params:
                value = loaded(value)
                if value and is_plain(overload.input_types[name]):
                    continue  # A number cannot hold an array, so this one is meant for another overload.
            for item in value:
                if type(item) is Alias:
                    source = ParameterArray(name, item.fields, item.ndim)
                    roots.setdefault(source, []).append(item.root)
                    item = Alias(item.fields, source, item.ndim)
                inputs.add((name, item))

        if overload.custom_grad_func or overload.custom_replay_func or overload.native_snippet is not None:
            self.effects.custom_adjoint = f"{overload.adj.fun_name} may have an adjoint of its own"
        if overload.native_snippet is not None:
            return self._snippet(overload, (root for group in roots.values() for root in group))

        callee = self._summarise(overload, frozenset(inputs))
        if callee is None:
            # Warp has no recursion, so this call means another overload, or another instance of a generic one.
            self.reusable = False
            if any(map(internals.type_is_generic, overload.input_types.values())):
                self.effects.mark(f"the generic function {overload.adj.fun_name} may call itself", Level.WRITE)
            return NOTHING
        self.callees.add(callee)
        self.reusable &= callee.reusable
        effects = callee.effects
        self.effects.prints |= effects.prints
        self.effects.custom_adjoint = self.effects.custom_adjoint or effects.custom_adjoint
        for inner, level in effects.levels.items():
            for root in roots.get(inner, (inner,)):
                self.effects.mark(root, level)
        return effects.returned and functions(effects.returned).union(
            Alias(fields, root, ndim)
            for fields, inner, ndim in aliases(effects.returned)
            for root in roots.get(inner, (inner,))
        )

    def _snippet(self, overload: wp.Function, given: Iterable[Root]) -> Value:
        for root in given:
            self.effects.mark(root, Level.ESCAPE)
        # The declared types include the result: an array that a snippet returns could point anywhere.
        result = overload.adj.arg_types.get("return")
        members = {name for kind in overload.input_types.values() for name in _member_names(kind)}
        if not (
            (result is None or is_plain(result))
            and all(map(_is_transparent, overload.input_types.values()))
            and is_confined(overload.native_snippet, overload.input_types, members)
        ):
            self.effects.mark(f"native snippet {overload.adj.fun_name}", Level.WRITE)
        return NOTHING
