"""What a plan does about the numbers that change between its calls."""

from collections.abc import Sequence
from typing import Any

from graphcap._graphs.program import Program
from graphcap._observe.hazards import line_of
from graphcap._observe.paths import Check
from graphcap._observe.variables import Variables


class Numbers:
    def __init__(self, program: Program, start: int, variables: Variables, checks: Sequence[Check]) -> None:
        """From ``start`` on, the guard finds the changing numbers and then the bytes for the holes."""
        changing, middle = variables.changing, start + len(variables.changing)
        self._read, self.packed = slice(start, middle), slice(middle, middle + len(variables.packed))
        self._fill = program.fill if variables.packed else None
        self._last = [ref.value for ref in changing]
        self.labels = [ref.label for ref in changing]
        where = next((line_of(check.position) for check in checks if check.ref in changing and check.position), "")
        self.reason = f"on call after call, {', '.join(self.labels)} change{'s' * (len(changing) == 1)}"
        self.reason += f" ({where} reads {'it' if len(changing) == 1 else self.labels[0]})" if where else ""

    def update(self, found: list[Any]) -> bool:
        """Patch the graphs for this call. True if its numbers are not the last call's."""
        if self._fill is not None:
            self._fill(found[self.packed])
        before, self._last = self._last, found[self._read]
        return before != self._last
