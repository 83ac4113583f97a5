"""Runs many lines of generated source, and compiles them only once they have run often.

Python takes as long to compile such a line as to run it a hundred times. But the lines that build a tape have only a
few dozen shapes, which differ in their names and numbers. At first, only a small function for each shape is compiled.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from graphcap._guards.refs import GlobalScope

_RUNS_BEFORE_COMPILING = 32
_OPERANDS = re.compile(r"(?<![.\w])([rvc]?\d+|slab|start)\b")

_Step = tuple[Callable[..., None], list[str]]


class Recipe:
    def __init__(self, scope: GlobalScope, lines: Sequence[str], inputs: Sequence[str], result: str) -> None:
        """The lines are simple statements, which use the scope's constants and the ``inputs``, and set ``result``."""
        self._lines, self._inputs, self.result = lines, inputs, result
        self._scope = GlobalScope()  # the given one may come to hold this, and a cycle would delay frees
        self._runs = 0
        self._compiled: Callable[..., Any] | None = None
        self._steps: list[_Step] = []
        shapes: dict[tuple[str, ...], Callable[..., None]] = {}
        for line in lines:
            pieces = _OPERANDS.split(line)
            if (shape := tuple(pieces[::2])) not in shapes:
                shapes[shape] = self._function_for(shape)
            self._steps.append((shapes[shape], pieces[1::2]))
        self.names = {operand for _, operands in self._steps for operand in operands}
        """The lines mention these names and numbers."""
        self._constants = {name: scope.names[name] for name in self.names if name[0] == "c"}
        self._scope.names.update(self._constants)
        self._constants |= {name: int(name) for name in self.names if name.isdigit()}

    def _function_for(self, shape: Sequence[str]) -> Callable[..., None]:
        parameters = [f"p{index}" for index in range(len(shape) - 1)]
        line = "".join(f"{text}values[{name}]" for text, name in zip(shape, parameters, strict=False)) + shape[-1]
        return self._scope.function("line", [f"def line(values, {', '.join(parameters)}): {line}"])

    def __call__(self, found: Sequence[object]) -> Any:
        """Return the result. ``found`` begins with the values of the inputs."""
        self._runs += 1
        if self._runs <= _RUNS_BEFORE_COMPILING:
            return self._run(found)[self.result]
        if self._compiled is None:
            head = f"[{', '.join(self._inputs)}] = found[:{len(self._inputs)}]"
            body = (f" {line}" for line in (head, *self._lines, f"return {self.result}"))
            self._compiled = self._scope.function("recipe", ["def recipe(found):", *body])
        return self._compiled(found)

    def everything(self, found: Sequence[object]) -> dict[str, Any]:
        """Return by name all that the lines make, without the constants and inputs that they only give another name."""
        values = self._run(found)
        given = set(map(id, (*self._constants.values(), *found)))
        return {name: value for name, value in values.items() if id(value) not in given}

    def _run(self, found: Sequence[object]) -> dict[str, Any]:
        values = self._constants.copy()
        values.update(zip(self._inputs, found, strict=False))
        for function, operands in self._steps:
            function(values, *operands)
        return values
