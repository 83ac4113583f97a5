"""Generates the Python functions that make a path's statements and launch its ops."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any

from graphcap._guards.refs import GlobalScope, Ref
from graphcap._ir.ops import Op, flatten
from graphcap._ir.runs import Exit, Step
from graphcap._ir.statements import Branch, DeviceCall, HostCall, Settled, Statement
from graphcap._lower.graph import Program
from graphcap._lower.liveness import Drops
from graphcap._trace.variables.variables import Variable

Launcher = Callable[[list[Any], list[Any], Any], None]
"""Launches the ops between two statements. It takes the two lists of ``Values``, and a ``Watcher`` or None."""
Checks = Mapping[int, bool]
_NO_CHECKS: Checks = {}


class Codegen:
    """Every function takes ``f``, the list that the guard has found, and ``r``, the statements' results."""

    def __init__(
        self, scope: GlobalScope, statements: Sequence[Statement], wanted: Sequence[Ref], packed: Sequence[Variable]
    ) -> None:
        """The guard finds the ``wanted`` values. ``packed`` lists the bytes that are bound into launches."""
        self.scope, self._statements, self._packed = scope, statements, packed
        self.wanted = wanted
        self.found = {ref.name: (index, ref) for index, ref in enumerate(wanted)}
        self.seconds: defaultdict[int, list[float]] = defaultdict(lambda: [0.0])
        """Replays add up here how long each host call with a remark takes."""

    def _loads(self, names: Iterable[str]) -> list[str]:
        return [f" {name} = f[{self.found[name][0]}]" for name in sorted(set(names))]

    def _packed_for(self, ops: Sequence[Op]) -> tuple[list[str], str] | None:
        """Return the lines that load the variables of these ops, and source for the list of their bytes."""
        packed, used = self._packed, {binding.variable for op in flatten(ops) for binding in op.bindings}
        if not used:
            return None
        values = ", ".join(packed[index].source if index in used else "b''" for index in range(max(used) + 1))
        return self._loads(packed[index].source for index in used if packed[index].ref is not None), f"[{values}]"

    def packer(self, ops: Sequence[Op]) -> Callable[[list[Any], list[Any]], list[bytes]] | None:
        if (packed := self._packed_for(ops)) is None:
            return None
        return self.scope.function("pack", ["def pack(f, r):", *packed[0], f" return {packed[1]}"])

    def program_step(self, program: Program) -> Step:
        packed = self._packed_for(program.ops)
        bind = [] if packed is None else [*packed[0], f" {self.scope.constant(program)}.bind({packed[1]})"]
        head = f"def step(f, r, program={self.scope.constant(program)}):"
        return self.scope.function("step", [head, *bind, " program.launch()"])

    def function(
        self, items: Iterable[int | Launcher], drops: Drops, done: Container[int] = (), checks: Checks = _NO_CHECKS
    ) -> Callable[..., Exit | None]:
        return self.scope.function("step", self.lines(items, drops, done, checks))

    def lines(
        self, items: Iterable[int | Launcher], drops: Drops, done: Container[int] = (), checks: Checks = _NO_CHECKS
    ) -> list[str]:
        """Return the source of a function that makes these statements and launches, with one line for each.

        With a watcher, the statements in ``done`` have been made already, and it answers the ``checks``. It drops dead
        results itself, if at all, and so its ``drop`` returns None.
        """
        constant, statements = self.scope.constant, self._statements
        made, body = dict[int, int](), list[str]()
        for item in items:
            if not isinstance(item, int):
                body.append(f"  {constant(item)}(f, r, watcher)")
                continue
            if item in checks:
                made[len(body)], (flag,) = item, statements[item].reads
                body.append(f"  r[{item}] = watcher.assume(r[{flag}], {checks[item]}) if watcher else bool(r[{flag}])")
            elif type(statements[item]) is not Settled:
                made[len(body)] = item
                body.append(f"  {self._line(item, 'not watcher' if item in done else '')}")
            if dead := drops.get(item):
                stores = "; ".join(f"r[{index}] = {constant(mark)}" for index, mark in dead.items())
                body.append(f"  if not watcher or watcher.drop({tuple(dead)}): {stores}")
        loads = self._loads(name for index in made.values() for name in statements[index].inputs)
        at_line = {number + len(loads) + 3: index for number, index in made.items()}
        origins = {line: statements[index].site.origin for line, index in at_line.items()}
        return [
            f"def step(f, r, watcher=None, origins={constant(origins)}):",
            *loads,
            " try:",
            *body,
            "  pass",
            " except BaseException as error:",
            f"  if (at := {constant(at_line)}.get(error.__traceback__.tb_lineno)) is None: raise",
            f"  return {constant(Exit)}(at, error)",
        ]

    def _line(self, index: int, condition: str) -> str:
        statement, constant = self._statements[index], self.scope.constant
        store = f"r[{index}] = {statement.source}"
        match statement:
            case Branch() if condition:
                return f"if {condition} and ({statement.source}): return {constant(Exit(index))}"
            case _ if condition:
                return f"if {condition}: {store}"
            case Branch():
                return f"if {statement.source}: return {constant(Exit(index))}"
            case DeviceCall():
                return f"watcher and watcher.before_call({index}); {store}"
            case HostCall(remark=remark) if remark is not None:
                clock, seconds = constant(perf_counter), constant(self.seconds[index])
                return f"began = {clock}(); {store}; {seconds}[0] += {clock}() - began"
        return store


def compile_one(scope: GlobalScope, sources: Mapping[int, Sequence[str]], index: int) -> Callable[..., Exit | None]:
    return scope.function("step", sources[index])
