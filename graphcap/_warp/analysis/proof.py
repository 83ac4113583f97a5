"""Prove from a kernel's own code which of its arrays it only reads.

The proof needs only syntax trees and declared types, so it also holds for a kernel that came from Warp's disk cache
and was never built in this process. It assumes that indices stay within their arrays.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import warp as wp

from graphcap._warp import internals, versions
from graphcap._warp.analysis.builtins import arrays_in
from graphcap._warp.analysis.calls import FunctionSummary, ParameterValues
from graphcap._warp.analysis.flow import Flow
from graphcap._warp.analysis.values import NOTHING, UNKNOWN_FUNCTION, Alias, Level, ParameterArray

_MOST_REPEATS = 2000
"""Overloads that seem to call each other have summaries that depend on the caller, and so exponentially many."""


class KernelAccess(NamedTuple):
    """Says what a kernel's forward pass may do. Arrays go by paths such as ``"state.q"``; one in no set is unused."""

    reads: frozenset[str]
    """These arrays are read and never written."""
    writes: frozenset[str]
    gradients: frozenset[str]
    """The gradients of these written arrays may be written too."""
    reads_all: str | None
    writes_all: str | None
    prints: bool
    custom_adjoint: str | None
    """If the backward pass may run code that the forward pass does not show, this says why."""


def kernel_access(kernel: wp.Kernel) -> KernelAccess:
    """Return the access of a kernel with concrete types. Each version that Warp compiles is analysed once."""
    cache = _cache_of(kernel.adj)
    # Warp hashes a kernel with all that it calls, and compiles again when that changes. A kernel that has not been
    # loaded has no hash yet, and nothing holds its names in place.
    version, access = cache.get("access", (None, None))
    if access is None or version is None or version != kernel.hash:
        access = _analyse(kernel)
        cache["access"] = kernel.hash, access
    assert isinstance(access, KernelAccess)
    return access


def _cache_of(adj: internals.Adjoint) -> dict[Any, Any]:
    # A proof refers to callees, whose globals lead back to the caller. That would keep a weak key alive for good.
    cache: dict[Any, Any] = vars(adj).setdefault("_graphcap_proofs", {})
    return cache


def _analyse(kernel: wp.Kernel) -> KernelAccess:
    inputs = frozenset(
        (parameter.label, Alias(fields, ParameterArray(parameter.label, fields, ndim), ndim))
        for parameter in kernel.adj.args
        for fields, ndim in arrays_in(parameter.type)
    )
    summary = _Prover().walk(kernel.adj, inputs)
    arrays: dict[str, Level] = {}
    unseen: dict[str, Level] = {}
    for root, level in summary.effects.levels.items():
        if isinstance(root, str):
            unseen[root] = level
        else:
            arrays[".".join(map(str, (root.parameter, *root.fields)))] = level
    for name in _rebound(kernel, summary):
        unseen[f"{name} was bound to another function after the kernel was compiled"] = Level.WRITE
    return KernelAccess(
        reads=frozenset(path for path, level in arrays.items() if level is Level.READ),
        writes=frozenset(path for path, level in arrays.items() if level >= Level.WRITE),
        gradients=frozenset(path for path, level in arrays.items() if level is Level.ESCAPE),
        reads_all=min((reason for reason, level in unseen.items() if level is Level.READ), default=None),
        writes_all=min((reason for reason, level in unseen.items() if level >= Level.WRITE), default=None),
        prints=summary.effects.prints,
        custom_adjoint=summary.effects.custom_adjoint,
    )


def _rebound(kernel: wp.Kernel, summary: FunctionSummary) -> Iterator[str]:
    """Name the functions that the kernel calls now, but that Warp did not see when it hashed the code that runs."""
    hashers = versions.hashers_of(kernel)
    pending, seen = [summary], {summary}
    while pending:
        current = pending.pop()
        for function in current.called_by_name:
            if any(function not in hasher.function_hashes for hasher in hashers):
                yield function.key
        pending.extend(current.callees - seen)
        seen |= current.callees


class _Prover:
    """Analyses one kernel, and reuses the summaries of functions that have not changed."""

    def __init__(self) -> None:
        self._active: set[tuple[Any, ParameterValues]] = set()
        self._current: dict[FunctionSummary, bool] = {}
        self._latest: dict[tuple[Any, ParameterValues], FunctionSummary] = {}
        self._met_again: set[tuple[Any, ParameterValues]] = set()
        self._repeats = 0

    def walk(self, adj: internals.Adjoint, inputs: ParameterValues) -> FunctionSummary:
        parameters = {parameter.label: NOTHING for parameter in adj.args}
        for name, item in inputs:
            parameters[name] |= {item}
        summary = FunctionSummary(adj, self._summarise)
        Flow(adj, parameters, summary).run()
        self._current[summary] = True
        return summary

    def _summarise(self, function: wp.Function, inputs: ParameterValues) -> FunctionSummary | None:
        """Return the summary of one overload, or None while that very summary is being made."""
        cache = _cache_of(function.adj)
        summary: FunctionSummary | None = cache.get(inputs)
        if summary is not None and self._is_current(summary):
            return summary
        if (key := (function, inputs)) in self._active:
            self._met_again.add(key)
            return None
        if (summary := self._latest.get(key)) is not None:
            # With no arrays given, whatever this summary has left to a caller has reached the kernel through that one.
            if not inputs:
                return summary
            self._repeats += not summary.reusable
            if self._repeats > _MOST_REPEATS and not summary.reusable:
                summary.effects.mark("it has too many overloads that may call each other", Level.WRITE)
                return summary
        self._active.add(key)
        summary = self._latest[key] = self.walk(function.adj, inputs)
        self._active.remove(key)
        if not inputs and key in self._met_again and summary.effects.returned:  # but for its result
            summary.effects.mark(f"{function.adj.fun_name} may call itself", Level.WRITE)
        # A function passed as an argument must not live as long as the helper that it was passed to.
        if summary.reusable and all(type(item) is Alias or item is UNKNOWN_FUNCTION for _, item in inputs):
            cache[inputs] = summary
        return summary

    def _is_current(self, summary: FunctionSummary) -> bool:
        if summary not in self._current:
            self._current[summary] = summary.is_current() and all(map(self._is_current, summary.callees))
        return self._current[summary]
