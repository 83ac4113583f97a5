"""Keeps a loop's dead tensors from piling up in a replay's log.

A rerun needs a tensor for each result, but never its values once it is dead. So a *spare* will do: the tensor that the
same statement gave in an earlier pass.
"""

from collections.abc import Iterable
from typing import Any

from graphcap import _torch
from graphcap._trace.variables.log import LogEntry


class Spares:
    def __init__(self) -> None:
        self._spares: dict[tuple[int, int], Any] = {}
        self._living: list[tuple[LogEntry, int]] = []

    def note(self, entry: LogEntry, indices: Iterable[int]) -> None:
        self._living += [(entry, index) for index in indices if index in entry.span]

    def ids(self) -> set[int]:
        return set(map(id, self._spares.values()))

    def sweep(self, alive: Iterable[Any]) -> None:
        """Exchange the noted results for spares, but for those that are ``alive``."""
        noted, self._living, living, layout = self._living, [], set(map(id, alive)), _torch.tensors.layout
        exchanged: dict[int, Any] = {}
        for entry, index in noted:
            result = entry.results[index - entry.span.start]
            if id(result) in living:
                self._living.append((entry, index))
                continue
            spare = self._spares.setdefault((id(entry.statements), index), result)
            if spare is not result and layout(spare) == layout(result):
                exchanged[id(result)] = spare
        for results in {id(entry): entry.results for entry, _ in noted}.values() if exchanged else ():
            results[:] = [
                tuple(map(exchanged.get, map(id, item), item)) if type(item) is tuple else exchanged.get(id(item), item)
                for item in results
            ]
