"""Patches the values of variables into the kernel nodes of a graph."""

import contextlib
from collections.abc import Sequence

from graphcap._cuda.interface import Driver
from graphcap._ir.ops import Node, Patch, flatten


class Bindings:
    def __init__(self, driver: Driver | None, graphs: Sequence[tuple[Sequence[Node], Sequence[Patch]]]) -> None:
        """Each of the ``graphs`` is given by its nodes, and by a patch for each of those."""
        self.values: list[bytes] | None = None
        """The graphs hold these values. It is None while that is not known."""
        # Without a current context, which a new thread lacks, a patch crashes the driver.
        self._current = contextlib.nullcontext if driver is None else driver.current
        self._nodes = [
            (patch, bytearray(op.data), [(slice(start, end), variable) for start, end, variable in op.bindings])
            for nodes, patches in graphs
            for node, patch in zip(flatten(nodes), patches, strict=False)
            if (op := node.ops[0]).bindings
        ]

    def bind(self, values: list[bytes]) -> None:
        """Give the variables their values for the next launch."""
        old, self.values = self.values or [b""] * len(values), None  # this may be interrupted
        if old != values:
            with self._current():
                for patch, data, bindings in self._nodes:
                    is_stale = False
                    for where, variable in bindings:
                        if values[variable] != old[variable]:
                            data[where], is_stale = values[variable], True
                    if is_stale:
                        patch(data)
        self.values = values
