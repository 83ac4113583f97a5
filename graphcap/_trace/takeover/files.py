"""Tells whether a host call may use a file, which is so if none of the user's Python runs when it does."""

import io
from typing import Any

from graphcap._guards import places
from graphcap._guards.inputs import Inputs
from graphcap._guards.refs import Ref
from graphcap._rules.of_host import is_file

WRITING = ("write", "flush")


def is_native(file: Any, methods: tuple[str, ...] = WRITING) -> bool:
    """Return True if native code alone serves these methods of a file, which may wrap a stream in Python."""
    while not any(_is_replaced(file, name) for name in methods):
        if isinstance(file, io.TextIOWrapper):
            file = io.TextIOWrapper.buffer.__get__(file)
        elif isinstance(file, io.BufferedWriter | io.BufferedRandom):
            file = file.raw
        else:
            return isinstance(file, io.FileIO | io.BytesIO | io.StringIO) or type(file).__name__ == "_WindowsConsoleIO"
    return False


def _is_replaced(file: Any, method: str) -> bool:
    return places.is_overridden(type(file), method) or method in (places.instance_dict(file) or ())


class Files:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._guarded: set[tuple[Ref, tuple[str, ...]]] = set()

    def may_use(self, file: Any, method: str = "write") -> bool:
        """Return True if a file's method runs no Python. The guard asks again, as it takes any file of that class."""
        if not is_file(type(file)):
            return False
        methods, constant = WRITING if method in WRITING else (*WRITING, method), self._inputs.scope.constant
        answer, ref = is_native(file, methods), self._inputs.known.get(id(file))
        if ref is not None and (ref, methods) not in self._guarded:
            self._guarded.add((ref, methods))
            source = f"{constant(is_native)}({ref.name}, {constant(methods)})"
            self._inputs.learn(answer, source, [ref], f"whether C code alone writes {ref.label}").is_volatile = True
        return answer
