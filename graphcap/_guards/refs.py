"""Refs say how a step reached each of its inputs. Flat generated code follows them again and checks what it finds."""

import dataclasses
import enum
import keyword
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from graphcap._context.caller import Position
from graphcap._cpython.interrupts import is_interrupt
from graphcap._cpython.warning_hook import GENERATED
from graphcap._guards.kinds import Kind
from graphcap._guards.places import MISSING

NAMES = re.compile(r"(?<![.\w])[vc]\d+\b")
"""This pattern finds the names of refs and constants in generated source."""
_varies = operator.attrgetter("varies")


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Ref:
    """A ref is one way to reach an object from the call's arguments or from a constant, such as ``self.model.dt``."""

    name: str
    """Generated code keeps the value in a variable of this name."""
    source: str
    """This expression gives the value, once the refs in ``needs`` have been loaded."""
    needs: Sequence["Ref"]
    label: str
    """Messages and ``ignore=`` spell the ref like this."""
    value: Any
    kind: Kind
    depth: int = 1
    place: Any = None
    """If the value was read from a ``Place``, this is the identity of that place."""
    is_ignored: bool = False
    """True if the user asked for this ref to be left unguarded."""
    is_copy: bool = False
    """True if the value lists the contents of another object, and was made for the guard."""
    is_volatile: bool = False
    """True if the value may change although none of the objects in ``needs`` has."""
    varies: bool = False
    """True if the value is a variable, so that only its type is guarded."""
    is_placed: bool = False
    """True if the value is an array whose address is guarded."""
    free_dims: frozenset[int] = frozenset()
    """If there are any, the value is a tensor that may have any strides, and any size in these dimensions."""
    is_derived: bool = False
    """True if the value is a variable that is computed from other variables."""

    def __post_init__(self) -> None:
        for need in self.needs:
            if need.depth >= self.depth:
                self.depth = need.depth + 1

    @property
    def of_variable(self) -> bool:
        """Return whether the value is a variable, or the pinned value of one."""
        return self.varies or any(map(_varies, self.needs))


def in_order(refs: Iterable[Ref], done: set[Ref]) -> Iterator[Ref]:
    """Yield the refs and all that they need, each after its needs. Skip those in ``done``, and add the others to it."""
    todo = list(refs)[::-1]
    while todo:
        if not done.issuperset(needs := todo[-1].needs):
            todo += [need for need in reversed(needs) if need not in done]
        elif (ref := todo.pop()) not in done:
            done.add(ref)
            yield ref


def leading_through(places: set[Any], refs: Iterable[Ref]) -> set[Ref]:
    """Return the refs that pass through one of the places."""
    found: set[Ref] = set()
    for ref in in_order(refs, set()) if places else ():
        if ref.place in places or not found.isdisjoint(ref.needs):
            found.add(ref)
    return found


class Compares(enum.Enum):
    """Says what a check looks at, so that a shortcut can make it in a quicker way."""

    ANYTHING = enum.auto()
    IDENTITY = enum.auto()
    """It asks only which objects its refs lead to."""
    DISTINCTNESS = enum.auto()
    """It asks only whether its needs lead to as many objects."""
    LAYOUT = enum.auto()
    """It passes each tensor that has the class, the layout and the flags of one that it has passed."""


class Check(NamedTuple):
    ref: Ref
    fails: str
    """This expression is true when the call no longer matches the trace."""
    needs: Sequence[Ref]
    position: Position | None
    compares: Compares = Compares.ANYTHING


class GlobalScope:
    """Holds the globals of generated code. The user's keys and values enter it as constants, never as text."""

    def __init__(self) -> None:
        self.names: dict[str, Any] = {"__name__": GENERATED}
        self._by_id: dict[int, str] = {}

    def for_only(self, checks: Sequence[Check]) -> "GlobalScope":
        """Return a scope that keeps alive only the constants which these checks use."""
        refs = in_order((ref for check in checks for ref in (check.ref, *check.needs)), set())
        used = set(NAMES.findall(" ".join([*(check.fails for check in checks), *(ref.source for ref in refs)])))
        scope = GlobalScope()
        scope.names |= {name: self.names[name] if name in used else None for name in self._by_id.values()}
        return scope

    def constant(self, value: Any) -> str:
        name = self._by_id.get(id(value))
        if name is None:
            name = self._by_id[id(value)] = f"c{len(self.names)}"
            self.names[name] = value
        return name

    def attribute(self, owner: str, name: str) -> str:
        if name.isidentifier() and name.isascii() and not keyword.iskeyword(name):
            return f"{owner}.{name}"
        return f"getattr({owner}, {self.constant(name)})"

    def function(self, name: str, lines: Iterable[str]) -> Callable[..., Any]:
        made: dict[str, Callable[..., Any]] = {}  # among the globals, it would make a cycle that delays frees
        exec(compile("\n".join(lines), f"<graphcap {name}>", "exec"), self.names, made)
        return made[name]


def compile_checks(scope: GlobalScope, checks: Sequence[Check], wanted: Sequence[Ref]) -> Callable[..., Any]:
    """Generate the function that becomes ``Guard.check``."""
    lines = ["def guard(fn, args, kwargs):", " try:"]
    check_at_line: dict[int, int] = {}
    loaded: set[Ref] = set()

    def load(refs: Iterable[Ref]) -> None:
        lines.extend(f"  {ref.name} = {ref.source}" for ref in in_order(refs, loaded) if ref.source != ref.name)

    for number, check in enumerate(checks):
        first = len(lines)
        load((*check.needs, check.ref))
        lines.append(f"  if {check.fails}: return {number}, {check.ref.name}")
        check_at_line.update(dict.fromkeys(range(first + 1, len(lines) + 1), number))
    load(wanted)
    lines.append(f"  return [{', '.join(ref.name for ref in wanted)}]")
    # Whatever goes wrong in loading a ref, the step would have found something else there.
    lines.append(" except Exception as error:")
    lines.append(f"  if {scope.constant(is_interrupt)}(error): raise")
    lines.append(
        f"  return {scope.constant(check_at_line)}.get(error.__traceback__.tb_lineno, 0), {scope.constant(MISSING)}"
    )
    return scope.function("guard", lines)
