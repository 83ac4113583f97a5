"""Finds a run's tensors in each replay, and the key under which its segment keeps the graph for them."""

import struct
from collections.abc import Sequence
from typing import Any

import torch

from graphcap._ir.runs import RunFacts
from graphcap._torch import modes
from graphcap._torch.buffers import VECTOR_BYTES
from graphcap._torch.picking import operands_at

_ALIGNMENTS = bytes(low % VECTOR_BYTES for low in range(256))
"""This translates the lowest byte of an address."""
_address_of = torch.Tensor.data_ptr

Addresses = tuple[int, ...]


class RunKeys:
    """A key has the stream, the addresses of the inputs that are used in place, all alignments, and what varies."""

    def __init__(self, facts: RunFacts) -> None:
        self.given_in, self._numbers_in = operands_at(facts.tensors), operands_at(facts.numbers)
        self._on_host, self._varying = facts.on_host, facts.varying
        self._varies = bool(facts.numbers or facts.on_host or facts.varying)
        self._as_bytes = struct.Struct(f"<{len(facts.tensors)}Q").pack
        self._latest: tuple[Addresses | None, object, bytes, bytes] = None, None, b"", b""
        """The latest run had these addresses and these inputs in place, which gave these two parts of its key."""

    def find(
        self, found: list[Any], results: list[Any], in_place: Sequence[int]
    ) -> tuple[list[torch.Tensor], Addresses, object]:
        """Return a run's tensors, their addresses and its key. While the addresses stay, they are the same object."""
        given = self.given_in(found, results)
        addresses, (latest, were_in_place, places, alignments) = tuple(map(_address_of, given)), self._latest
        if addresses == latest and in_place is were_in_place:
            addresses = latest
        else:
            places = struct.pack(f"{len(in_place)}Q", *map(addresses.__getitem__, in_place))
            alignments = self._as_bytes(*addresses)[::8].translate(_ALIGNMENTS)  # a buffer serves those aligned alike
            self._latest = addresses, in_place, places, alignments
        key: tuple[object, ...] = modes.current_stream(), places, alignments
        if self._varies:
            key += tuple(map(repr, self._numbers_in(found, results)))
            key += tuple([repr(given[index].item()) for index in self._on_host])  # a kernel gets these as numbers
            key += tuple([(given[index].shape, given[index].stride()) for index in self._varying])
        return given, addresses, key


def sizes_in(key: Any) -> object:
    """Return what sets a run apart, without any addresses."""
    return key[:1], key[2:]
