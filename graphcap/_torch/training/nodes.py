"""The autograd graph that a capture has built, kept so that it stands for every launch."""

import functools
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch.autograd.function import BackwardCFunction

from graphcap._torch import tensors
from graphcap._torch.autograd import is_inert_view

MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"


class NoGraph(RuntimeError):
    """What is being captured has to be done call by call."""


class Saved:
    """A tensor that autograd keeps for a backward pass. The collector cannot see that, so it must not hold a record."""

    def __init__(self, tensor: torch.Tensor, places: Sequence[int]) -> None:
        """``places``: where passes note the versions of the tensors that it is a view of."""
        self.tensor, self.places, self.version = tensor, places, tensor._version
        self.is_stale = False
        """A later call of the same capture overwrites it."""


class Node:
    __slots__ = ("edges", "function", "number", "record", "saved")

    def __init__(self, function: Any, record: "Record", number: int) -> None:
        """Without a ``function`` it is an *entry*: the record's input of this number."""
        self.function, self.record, self.number = function, record, number
        self.edges: list[Edge | None] = []
        self.saved: list[Saved] | None = None
        """What it reads, which shows when it first runs."""

    @property
    def is_python(self) -> bool:
        return isinstance(self.function, BackwardCFunction)

    @property
    def may_save(self) -> bool:
        if self.saved is not None:
            return bool(self.saved)
        cls = type(self.function)
        is_built_in = cls.__name__[-1].isdigit() and not self.is_python
        return not is_built_in or any(name.startswith("_raw_saved") for name in vars(cls))


Edge = tuple[Node, int]
"""A node, and the number of one of the tensors that its call made."""


class _Unpacked(threading.local):
    def __init__(self) -> None:
        self.saved: list[Saved] = []
        self.replaced: dict[Saved, torch.Tensor] = {}


unpacked = _Unpacked()


def proxy_for(tensor: torch.Tensor) -> torch.Tensor:
    """A leaf over the same memory, with a count of writes of its own. So no node refers to the caller's tensors."""
    leaf = tensor.data.requires_grad_() if tensor.requires_grad else tensor.data
    if type(tensor) is not torch.Tensor:
        leaf = tensors.alias_as(type(tensor), leaf)
        vars(leaf).update(vars(tensor))
    return leaf


class Record:
    """What autograd has recorded in one capture. Its inputs are proxies, or results of the ``upstream`` records."""

    def __init__(self, inputs: Sequence[torch.Tensor], proxied: Iterable[int], upstream: Sequence["Record"]) -> None:
        self.upstream: list[Record] = list(
            dict.fromkeys(each for record in upstream for each in (*record.upstream, record))
        )
        self.proxies = {index: inputs[index] for index in proxied}
        self.entries = {id(proxy): Node(None, self, at) for at, proxy in self.proxies.items() if proxy.requires_grad}
        self.nodes: dict[Any, Node] = {}
        self.made: dict[int, Edge | None] = {}
        """By id: each of its results, with its edge if it is differentiable."""
        self.saved_inputs: dict[tuple[Record, int], int] = {}
        self.own_saved: list[torch.Tensor] = []
        """A pass notes the versions of these two, and finds them by places from 0 up and from -1 down."""
        self.buffers: dict[int, torch.Tensor] = {}
        """By input: the copy that its graph reads, if it has one."""
        self.copies: dict[int, torch.Tensor] = {}
        """The same by place, for those that are saved."""
        self.saved_whole: list[tuple[int, Saved]] = []
        """With their places: the inputs that are saved themselves, and not as views."""
        self.places_in: dict[int, list[int]] = {}
        """By the address of a storage: the places of the saved tensors in it that are no inputs."""
        self.fills: dict[Any, Sequence[Any]] = {}
        """By a Python node that takes zeros for missing gradients: the extent of each output that is a tensor."""
        self.launches = self.breaks = 0
        """``breaks``: how often its results had to be handed over before the end of a replay."""
        self.leases: list[weakref.ref[Any]] = []
        self.is_dropped = False
        self.layouts: dict[object, Any] = {}
        self.shop: Any = None
        """It owns the memory."""
        self.backward_shop: Any = None
        """Gives the workshop for the graphs of the caller's backward passes."""
        self._saved: list[Saved] = []
        self._kept: list[torch.Tensor] = []
        self._spans = {at: tensors.span_of(proxy) for at, proxy in self.proxies.items() if not proxy.is_inference()}

    def saving(self) -> torch.autograd.graph.saved_tensors_hooks:
        """Torch would hold the saved tensors against the versions of the capture."""
        return torch.autograd.graph.saved_tensors_hooks(functools.partial(_pack, weakref.ref(self)), _unpack)

    def pack(self, tensor: torch.Tensor) -> Saved:
        whole = next((at for at, proxy in self.proxies.items() if proxy is tensor), None)
        with tensors.subclasses_disabled():
            tensor, (start, end) = tensor.detach(), tensors.span_of(tensor)
        places = [
            self.saved_inputs.setdefault((record, at), len(self.saved_inputs))
            for record in (*self.upstream, self)
            for at, span in record._spans.items()
            if span[0] < end and start < span[1]
        ]
        if not places:
            self.own_saved.insert(0, tensor)
            places.append(-len(self.own_saved))
            self.places_in.setdefault(tensors.storage_span(tensor)[0], []).extend(places)
        self._saved.append(Saved(tensor, places))
        if (self, whole) in self.saved_inputs:
            self.saved_whole.append((self.saved_inputs[self, cast(int, whole)], self._saved[-1]))
        return self._saved[-1]

    def edge_of(self, tensor: torch.Tensor) -> Edge:
        for record in self.upstream:
            if (edge := record.made.get(id(tensor))) is not None:
                return edge
        if tensor.grad_fn is None:
            return self._entry(tensor), 0
        todo: list[Node] = []
        edge = self._node(tensor.grad_fn, todo), tensor.output_nr
        for node in todo:
            node.edges = [earlier and (self._node(earlier, todo), at) for earlier, at in node.function.next_functions]
        return edge

    def edge_by_id(self, key: int) -> Edge | None:
        return (self.entries[key], 0) if key in self.entries else self.made.get(key)

    def _entry(self, leaf: torch.Tensor) -> Node:
        for record in (self, *self.upstream):
            if id(leaf) in record.entries:
                return record.entries[id(leaf)]
        raise NoGraph("a leaf is no operand of the calls")

    def _node(self, function: Any, new: list[Node]) -> Node:
        if type(function).__name__ == "AccumulateGrad":
            return self._entry(function.variable)
        for record in (self, *self.upstream):
            if function in record.nodes:
                return record.nodes[function]
        new.append(Node(function, self, len(self.nodes)))
        return self.nodes.setdefault(function, new[-1])

    def conclude(self, results: Sequence[torch.Tensor]) -> None:
        if any(proxy.grad_fn is not None or proxy.grad is not None for proxy in self.proxies.values()):
            raise NoGraph("an input joins autograd's graph in place, or is given a gradient")
        buffers = ((place, owner.buffers.get(at)) for (owner, at), place in self.saved_inputs.items())
        self.copies = {place: buffer.data for place, buffer in buffers if buffer is not None}
        for saved in self._saved:
            saved.is_stale = saved.tensor._version != saved.version
        for result in results:
            is_differentiable = result.requires_grad and not is_inert_view(result)
            self.made[id(result)] = self.edge_of(result) if is_differentiable else None
            if is_differentiable and (base := result._base) is not None and base.grad_fn is not None:
                self._kept.append(base)
                self.made.setdefault(id(base), self.edge_of(base))
        self._kept += results


def _pack(record: "weakref.ref[Record]", tensor: torch.Tensor) -> Saved:
    return cast(Record, record()).pack(tensor)


def _unpack(saved: Saved) -> torch.Tensor:
    unpacked.saved.append(saved)
    return unpacked.replaced.get(saved, saved.tensor)


def layout_at(edge: Edge) -> Any:
    """Something with the shape and dtype of the gradient that goes there."""
    node, number = edge
    return node.record.proxies[node.number] if node.function is None else node.function._input_metadata[number]
