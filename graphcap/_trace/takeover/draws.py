"""Makes host calls of the draws that pick from a sequence of values, or that shuffle one."""

import collections
import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.statements import Role
from graphcap._trace.takeover.planner import How, Planner, Work
from graphcap._trace.variables.variables import Variable

_ITERATORS: tuple[type, ...] = (type(iter([])), type(reversed([])))


def _holds_values(planner: Planner, items: Any) -> bool:
    """Return whether a replay can pick among these items itself. It would need a path for each other object."""
    if type(items) not in (list, tuple):
        return type(items) is np.ndarray or kind_of(items) is Kind.VALUE
    return id(items) in planner.variables.live or all(kind_of(item) is Kind.VALUE for item in items)


def pick(planner: Planner, function: Any, given: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
    """Return work for ``choice``, ``choices`` or ``sample``. The generator is the first that is ``given``."""
    if len(given) > 1 and type(given[1]) is collections.deque:
        planner.use(given[1])
        given = [given[0], list(given[1]), *given[2:]]
    if not all(_holds_values(planner, items) for items in (*given[1:], *kwargs.values())):
        return None
    what = planner.operation_of(function.__name__, function, given, kwargs)
    if (work := planner.operation(what, How(Role.HOST, receiver=given[0]))) is None or what.name == "choice":
        return work

    def as_the_steps_own() -> Any:
        """The step may edit a list only if a statement is known to have made it."""
        copier = planner.call("list", list, picked := work())
        return picked if copier is None else copier()

    return as_the_steps_own


def _shuffled(shuffle: Callable[..., None], generator: object, items: list[Any]) -> list[Any]:
    shuffle(generator, items := list(items))
    return items


def shuffle(planner: Planner, function: Any, generator: object, items: Any) -> Work | None:
    """Return work that shuffles an array, or a list that the step has made. The list becomes a variable."""
    variables, how = planner.variables, How(Role.HOST, receiver=generator)
    if type(items) is np.ndarray:
        return planner.call("shuffle", function, generator, items, how=how)
    if type(items) is not list or id(items) in planner.inputs.known or id(items) in variables.borrowed:
        return None
    before = variables.live.get(id(items))
    if not _holds_values(planner, items) or (before is not None and not (type(before) is Variable and before.is_own)):
        return None
    if before is None and any(type(holder) in _ITERATORS for holder in gc.get_referrers(items)):
        return None  # an open iterator would hand out the items in their traced order
    again = functools.partial(_shuffled, function)
    if (work := planner.call("shuffle", again, generator, items, how=how)) is None:
        return None

    def in_place() -> None:
        items[:] = result = work()
        variables.drop(id(items))
        if (variable := variables.live.get(id(result))) is not None:
            variables.drop(id(result))
            variable.is_own = True
            variables.add(variable, items)

    return in_place
