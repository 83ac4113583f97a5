"""Keeps the autograd graph that a capture has built, so that it can stand for every launch of the captured graph.

The graphs that a replay launches one after the other form a *chain*. Their inputs, recorded calls and saved tensors are
numbered along the chain, so a set of any of these is a *mask*: the bits of one integer.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from graphcap._cpython.interrupts import Undoing
from graphcap._cpython.weak import private
from graphcap._ir.runs import FromStatement, RunFacts, TorchCall, Values
from graphcap._ir.statements import CLEARS_CASTS, autograd_of
from graphcap._torch import tensors
from graphcap._torch.autograd import is_inert_view, is_of_a_leaf, nodes_behind
from graphcap._torch.picking import Picker, items_at
from graphcap._torch.rooms import Room
from graphcap._torch.schemas import tensors_in
from graphcap._torch.tensors import set_versions


class NoGraph(RuntimeError):
    """The calls that are being captured cannot be a graph, and have to be made one by one."""


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def bits_of(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask).bit_length() - 1
        mask ^= lowest


class SavedItem:
    """Autograd keeps this item for a backward pass.

    The garbage collector cannot see autograd's reference, so an item that referred to its record would leak both.
    """

    def __init__(self, number: int, tensor: torch.Tensor | None = None, place: int = -1) -> None:
        """An item without a ``tensor`` is a number or a function's context, which no pack hook is given."""
        self.number, self.tensor, self.place = number, tensor, place
        self.version = 0 if tensor is None else tensor._version
        self.is_whole = False
        """The tensor is an input and no view of one, so it follows an assignment to that input's ``data``."""
        self.is_counted = True
        """The tensor shares its version counter with the tensor of its place."""
        self.is_on_host = False
        """Outside a capture the node expects the tensor on the CPU, as attention's node does its seed."""


def mask_of(saved: Iterable[SavedItem]) -> int:
    return sum({1 << item.number for item in saved})


class SavedMemory(NamedTuple):
    """Saved tensors lie in this memory. A chain numbers these, and calls each a *place*."""

    memory: torch.Tensor
    """The graphs read this tensor."""
    input: int | None
    """This is the number of the input that owns the memory, if any does."""
    is_buffer: bool = False
    """The memory is a static buffer, which holds a copy of what eager code would read."""


class Ancestry(NamedTuple):
    """These masks name the recorded calls and the saved items behind a differentiable result."""

    steps: int = 0
    saved: int = 0


class RecordedCall(NamedTuple):
    """Autograd has recorded this call. A chain numbers these, and calls each a *step*."""

    statement: int
    call: TorchCall
    packed: Sequence[SavedItem]
    """The call gave these items to the pack hook, in this order."""


class _Reader:
    """Holds the callback for unpacked items. One backward pass at a time runs captured nodes, in any thread."""

    read: Callable[[SavedItem], torch.Tensor | None] | None = None


_reader = _Reader()


def reading(read: Callable[[SavedItem], torch.Tensor | None]) -> Undoing:
    """Open a block in which ``read`` is shown each item that a node unpacks.

    ``read`` may return a tensor to take the saved one's place. The caller holds ``capture_streams``.
    """
    block = Undoing(functools.partial(setattr, _reader, "read", _reader.read))
    _reader.read = read
    return block


def _unpack(saved: SavedItem) -> Any:
    other = _reader.read and _reader.read(saved)
    tensor = saved.tensor if other is None else other
    if tensor is not None and saved.is_on_host and not torch.cuda.is_current_stream_capturing():
        return tensor.cpu()
    return tensor


def _note_run(saved: SavedItem, _: object) -> None:
    _unpack(saved)


def proxy_for(tensor: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    """Return a leaf over the same memory, with its own version counter, so no node refers to the caller's tensor.

    ``tensor`` is the ``given`` input, or its buffer. A weight's proxy does not keep its memory: see ``WeightWatch``.
    """
    leaf = tensor.data
    if tensor is given and isinstance(tensor, torch.nn.Parameter) and leaf.numel():
        tensors.move_to(leaf, tensors.storage_at(leaf.device, tensors.storage_span(leaf)))
    leaf = leaf.requires_grad_() if given.requires_grad else leaf
    if type(tensor) is not torch.Tensor:
        leaf = tensors.alias_as(type(tensor), leaf)
        vars(leaf).update(vars(tensor))
    return leaf


class AutogradRecord:
    """Holds what autograd has recorded in one capture, whose inputs are proxies or results of earlier records."""

    def __init__(
        self,
        room: Room,
        earlier: Sequence["AutogradRecord"],
        inputs: Sequence[torch.Tensor],
        proxied: Iterable[int],
        buffered: Iterable[int],
    ) -> None:
        self.room = room
        self.previous = last = earlier[-1] if earlier else None
        self.first_input: int = last.first_input + len(last.inputs) if last else 0
        self.first_saved: int = last.first_saved + len(last.saved) if last else 0
        self.first_place: int = last.first_place + len(last.places) if last else 0
        self.first_step: int = last.first_step + len(last.steps) if last else 0
        self.inputs: Sequence[torch.Tensor] = inputs
        self.proxies: dict[int, torch.Tensor] = {self.first_input + at: inputs[at] for at in proxied}
        """These inputs, by number, are leaves that were made for this record."""
        self.buffered = {self.first_input + at for at in buffered}
        self.successors: dict[int, torch.Tensor] = {}
        """For the inputs at these places, which are earlier graphs' results, it changes these tensors in place."""
        self.saved: list[SavedItem] = []
        self.places: list[SavedMemory] = []
        self.steps: list[RecordedCall] = []
        self.clearings: list[int] = []
        """These statements clear autocast's cache."""
        self.origins: dict[int, Ancestry] = {}
        """This maps the id of each differentiable result to what lies behind that result."""
        self.stale: int = last.stale if last else 0
        """This masks the saved tensors that a later call of the same capture overwrites."""
        self.contexts: int = last.contexts if last else 0
        """This masks the contexts of functions. No backward pass frees them, but another launch spoils them."""
        self.unused_contexts: int = last.unused_contexts if last else 0
        """This masks the contexts that no backward pass of their graph has finished with."""
        self.unseen = 0
        """This masks the items that stand for all that a call has saved past the hooks."""
        self.freed = 0
        """This masks the items of its own that the backward passes in its graph free."""
        self.lasting_places: list[tuple[int, SavedMemory]] = []
        """A later backward pass may read these places, which come with their numbers."""
        self.launches = self.breaks = 0
        """``breaks`` counts how often the calls had to be made again, or the backward pass could not use a graph."""
        self.is_dropped = False
        self.layouts: dict[object, Any] = {}
        """This caches a ``Handover`` for each set of results of the chain that ends with this record."""
        self.listed: dict[int, list[SavedItem]] = {}
        """This caches the items of masks, for the chain that ends with this record."""
        self.issuer: Any = None
        """This owns the memory of the arrays that sealed calls have made."""
        self.make_again: Any = None
        """Given a statement's number, this returns a function that makes that call alone."""
        self.last_node = 0
        """This is autograd's sequence number after the capture. Each thread counts these, and they order nodes."""
        self._by_storage: weakref.WeakKeyDictionary[Any, Ancestry] = private(weakref.WeakKeyDictionary())
        """This does not go by addresses, as a capture uses those again."""
        self._needed: set[int] = set()
        """Recorded calls use or give these statements' results, which making those calls again would not supply."""
        self._remade: set[int] = set()
        """These statements are recorded calls that give one differentiable tensor."""
        self._items: set[int] = set()
        """The tensors with these ids are items of such results."""
        self._place_numbers: dict[object, int] = {}
        self._kept: list[torch.Tensor] = []
        self._earlier, self._seen = list(earlier), set[Any]()
        self._current: tuple[int, int] | None = None

    def chain(self) -> list["AutogradRecord"]:
        return [*self._earlier, self]

    @functools.cached_property
    def leaf_numbers(self) -> dict[int, int]:
        """Map the id of each differentiable proxy of the chain to the number of its input."""
        return {id(proxy): at for at, proxy in proxies_of(self.chain()).items() if proxy.requires_grad}

    @functools.cached_property
    def leaves(self) -> tuple[list[int], Picker]:
        """Return the numbers of its own differentiable proxies, and a way to pick those from a chain's inputs."""
        numbers = [at for at, proxy in self.proxies.items() if proxy.requires_grad]
        return numbers, items_at(numbers)

    def items(self, saved: int) -> list[SavedItem]:
        """List its own among the items of a mask."""
        return [self.saved[at] for at in bits_of(saved >> self.first_saved & (1 << len(self.saved)) - 1)]

    # While its calls are made

    def saving(self) -> torch.autograd.graph.saved_tensors_hooks:
        """Return hooks that take over saved tensors. Without them, torch would check the capture's versions."""
        return torch.autograd.graph.saved_tensors_hooks(functools.partial(_pack, weakref.ref(self)), _unpack)

    def pack(self, original: torch.Tensor) -> SavedItem:
        with tensors.subclasses_disabled():
            tensor, (start, end) = original.detach(), tensors.span_of(original)
            around = [item for item in self._proxy_spans if item[0] < end and start < item[1]]
            sharer = next((item for item in around if _shares_count(item[3], tensor)), None)
            if owner := sharer or next(iter(around), None):
                place = SavedMemory(
                    owner[3].data, owner[2], any(owner[2] in record.buffered for record in self.chain())
                )
            else:
                place = SavedMemory(tensor, None)
        self.saved.append(
            saved := SavedItem(self.first_saved + len(self.saved), tensor, self._number_of(place, original))
        )
        saved.is_whole, saved.is_counted = owner is not None and owner[3] is original, sharer is owner
        return saved

    @functools.cached_property
    def _proxy_spans(self) -> list[tuple[int, int, int, torch.Tensor]]:
        proxies = proxies_of(self.chain())
        spans = ((tensors.span_of(proxy), at, proxy) for at, proxy in proxies.items() if not proxy.is_inference())
        return [(start, end, at, proxy) for (start, end), at, proxy in spans]

    def _number_of(self, place: SavedMemory, original: torch.Tensor) -> int:
        key = (tensors.identity(place.memory), original._version) if place.input is None else place.input
        if key not in self._place_numbers:
            self._place_numbers[key] = self.first_place + len(self.places)
            self.places.append(place)
        return self._place_numbers[key]

    def turn_to(self, index: int | None, facts: RunFacts, values: Values) -> None:
        """End the call that has been running, as statement ``index`` comes next, or with None no more."""
        if self._current is not None:
            with tensors.subclasses_disabled():
                self._end_step(*self._current, facts, values)
        self._current = None if index is None else (index, len(self.saved))

    def _end_step(self, index: int, first: int, facts: RunFacts, values: Values) -> None:
        call = facts.calls[index]
        if not autograd_of(call.statement).records:
            return
        packed, written = self.saved[first:], list(map(values.of, call.written))
        made = [tensor for tensor in (*tensors_in(values.results[index]), *written) if tensor.grad_fn is not None]
        if saves_unseen := autograd_of(call.statement).saves_unseen:
            self.saved.append(whole := SavedItem(self.first_saved + len(self.saved)))
            self.unseen |= 1 << whole.number
        for node in self.new_nodes(made):
            is_context = isinstance(node, BackwardCFunction)
            if saves_unseen:
                node.register_prehook(functools.partial(_note_run, whole))
            elif is_context or (not packed and any(name.startswith("_raw_saved") for name in vars(type(node)))):
                self.saved.append(saved := SavedItem(self.first_saved + len(self.saved)))
                self.contexts |= is_context << saved.number
                node.register_prehook(functools.partial(_note_run, saved))
        steps = 1 << self.first_step + len(self.steps)
        saved_bits = (1 << len(self.saved) - first) - 1 << self.first_saved + first
        self.steps.append(RecordedCall(index, call, packed))
        for tensor in (*made, *map(values.of, call.tensors)):
            if tensor.grad_fn is not None:
                origin = self._origin_of(tensor)
                steps, saved_bits = steps | origin.steps, saved_bits | origin.saved
        for tensor in made:
            self._by_storage[tensor.untyped_storage()] = Ancestry(steps, saved_bits)
        own = (operand for operand in call.tensors if type(operand) is FromStatement)
        self._needed.update(operand.index for operand in own if operand.index not in self._remade)
        is_single = isinstance(result := values.results[index], torch.Tensor) and result.grad_fn is not None
        (self._remade if is_single else self._needed).add(index)
        self._items.update(() if isinstance(result, torch.Tensor) else map(id, tensors_in(result)))

    def needs(self, index: int, result: object) -> bool:
        """Tell whether a dead result must be kept, so that the calls can be made again. See ``rebuilding``."""
        return index in self._needed or id(result) in self._items

    def _origin_of(self, tensor: torch.Tensor) -> Ancestry:
        """Return what lies behind a tensor's storage, as views and writes in place tie all of its tensors together."""
        found = (record._by_storage.get(tensor.untyped_storage()) for record in reversed(self.chain()))
        return next(filter(None, found), Ancestry())

    def new_nodes(self, roots: Iterable[torch.Tensor]) -> list[Any]:
        """List the nodes behind these tensors that the chain has not met yet, without those of leaves.

        Raises ``NoGraph`` if a leaf behind them is the caller's own, and no proxy.
        """

        def is_met(node: Any, _: int = 0) -> bool:
            return any(node in record._seen for record in (self, *self._earlier))

        nodes = nodes_behind((root.grad_fn for root in roots if not is_met(root.grad_fn)), is_met)
        self._seen.update(nodes)
        if any(is_of_a_leaf(node) and id(node.variable) not in self.leaf_numbers for node in nodes):
            raise NoGraph("a leaf is no operand of the calls")
        return [node for node in nodes if not is_of_a_leaf(node)]

    def free(self, saved: int) -> None:
        """Note all that the graph's own backward passes free. No replay needs to track those items."""
        self.freed = saved >> self.first_saved << self.first_saved
        lasting = {item.place for item in self.saved if not saved >> item.number & 1}
        self.lasting_places = [pair for pair in enumerate(self.places, self.first_place) if pair[0] in lasting]

    def conclude(self, results: Sequence[torch.Tensor], facts: RunFacts) -> None:
        if any(proxy.grad_fn is not None or proxy.grad is not None for proxy in self.proxies.values()):
            raise NoGraph("an input joins autograd's graph in place, or is given a gradient")
        self.stale |= sum(1 << s.number for s in self.saved if s.tensor is not None and s.tensor._version != s.version)
        self.clearings = [index for index, call in facts.calls.items() if call.statement.name == CLEARS_CASTS]
        for result in (*results, *self.successors.values()):
            if result.requires_grad and not is_inert_view(result) and result.grad_fn is not None:
                self.origins[id(result)] = self._origin_of(result)
                self._kept.append(result)
        self.new_nodes(self._kept)
        self.last_node = torch._C._autograd._get_sequence_nr()


def proxies_of(records: Iterable[AutogradRecord]) -> dict[int, torch.Tensor]:
    return {at: proxy for record in records for at, proxy in record.proxies.items()}


def _pack(record: "weakref.ref[AutogradRecord]", tensor: torch.Tensor) -> SavedItem:
    alive = record()
    assert alive is not None
    return alive.pack(tensor)


def _shares_count(proxy: torch.Tensor, tensor: torch.Tensor) -> bool:
    """Return True if two tensors share a version counter. Torch does not say, so this raises one to see."""
    version, other = proxy._version, tensor._version
    set_versions((proxy,), (version + 1,))
    shares = tensor._version != other
    set_versions((proxy,), (version,))
    return shares
