"""Holds a step's temporaries. A graph owns its arena, so no one else is handed an address that it writes."""

import sys
from collections import deque
from collections.abc import Callable, Mapping

from graphcap._cuda.driver import driver_of
from graphcap._ir.footprints import Span
from graphcap._ir.listener import Space
from graphcap._ir.temporaries import Block, Lifetimes, Temporaries
from graphcap._warp import blocks
from graphcap._warp.runtime import device_of

_GRAIN = 512
_SLACK = 1 << 20


def should_reuse(held: int, peak: int, size: int) -> bool:
    """Return whether to take a dead block rather than a new one.

    Reuse makes ops wait for each other that need not, so it starts only as the arena nears its bound of twice the
    eager peak plus 2 MiB. The rest of the bound is left for requests that no dead block fits.
    """
    return held + size > 1.5 * peak + _SLACK


class Arena:
    """An arena holds blocks. Each is an ordinary allocation, so an array that outlives the call can leave with it."""

    def __init__(self, beside_capture: bool = False) -> None:
        self.held = self.peak = 0
        self.graphs: list[Callable[[], object]] = []
        """These weak references lead to the step's own graphs, which may be launched on blocks whose arrays died."""
        self.is_bypassed = False
        """While this is True, new arrays get ordinary memory and do not count as the step's temporaries."""
        self._beside_capture = beside_capture
        self._blocks: dict[int, tuple[Space, int]] = {}
        self.allocations = 0
        """The next temporary gets this number. Two runs of a step give the same temporary the same number."""
        self._live: dict[int, int | None] = {}
        """This maps the address of each block in use to the number of its temporary, if the step can reach that."""
        self._lifetimes: Lifetimes | None = None
        """They are kept from the first time that a trace asks for the temporaries."""
        self._in_use = 0
        # By space and size: blocks that this call has not touched, and those whose arrays died in it, oldest first.
        self._untouched: dict[tuple[Space, int], deque[int]] = {}
        self._dead: dict[tuple[Space, int], deque[int]] = {}
        self._free = blocks.free

    def take(self, space: Space, size: int) -> int | None:
        if self.is_bypassed:
            return blocks.allocate(space, size, None)
        size += -size % _GRAIN
        self.peak = max(self.peak, self._in_use + size)
        untouched = self._untouched.get((space, size))
        address = untouched.popleft() if untouched else self._reused(space, size) or self._new(space, size)
        address = address or self._reused(space, size, is_short=True)
        if address:
            self._live[address], self.allocations = self.allocations, self.allocations + 1
            self._in_use += self._blocks[address][1]
            if self._lifetimes is not None:
                self._lifetimes.begin(self.allocations - 1, self._block_at(address))
        return address

    def _reused(self, space: Space, size: int, is_short: bool = False) -> int | None:
        if not (is_short or should_reuse(self.held, self.peak, size)) or any(
            graph() is not None for graph in self.graphs
        ):
            return None
        fitting = [key[1] for key, dead in self._dead.items() if dead and key[0] == space and key[1] >= size]
        return self._dead[space, min(fitting)].popleft() if fitting else None

    def _new(self, space: Space, size: int) -> int | None:
        stream = driver_of(device_of(space[1])).stream if self._beside_capture and space[1] else None
        address = blocks.allocate(space, size, stream)
        if address:
            self._blocks[address] = (space, size)
            self.held += size
        return address

    def give_back(self, address: int) -> bool:
        """Take a block back. Return False if it is not the arena's."""
        if address not in self._live:
            return False
        if (number := self._live.pop(address)) is not None and self._lifetimes is not None:
            self._lifetimes.end(number)
        self._in_use -= self._blocks[address][1]
        self._dead.setdefault(self._blocks[address], deque()).append(address)
        return True

    @property
    def is_in_use(self) -> bool:
        return bool(self._live)

    def in_use(self) -> Temporaries:
        if self._lifetimes is None:
            self._lifetimes = Lifetimes()
            for address, number in list(self._live.items()):
                if number is not None:
                    self._lifetimes.begin(number, self._block_at(address))
        return self._lifetimes.now()

    def _block_at(self, address: int) -> Block:
        space, size = self._blocks[address]
        return Block(address, size, space[1])

    def renumber(self, moves: Mapping[int, int], allocations: int) -> None:
        """Give the live temporaries the numbers that they have on another path of a plan."""
        for address, number in list(self._live.items()):
            self._live[address] = None if number is None else moves.get(number)
        self.allocations, self._lifetimes = allocations, None

    def end_call(self) -> list[Span]:
        """Let go of the blocks whose arrays are still alive, without freeing them, and return their spans."""
        escaped = [(address, address + self._forget(address)[1]) for address in self._live.keys() & self._blocks.keys()]
        self._live, self._in_use, self.graphs, self._lifetimes = {}, 0, [], None
        return escaped

    def recycle(self) -> None:
        """Give the next call the addresses that the last one had, and free what that left unused beyond the bound.

        This is only for an arena whose graphs are patched before each launch. A plan's is never recycled.
        """
        for unused in self._untouched.values():
            while unused and self.held > 2 * (self.peak + _SLACK):
                address = unused.pop()
                self._free(self._forget(address)[0], address)
        self.allocations, self._dead, self._untouched = 0, {}, {}
        for address, key in self._blocks.items():
            self._untouched.setdefault(key, deque()).append(address)

    def _forget(self, address: int) -> tuple[Space, int]:
        key = self._blocks.pop(address)
        self.held -= key[1]
        return key

    def hand_over(self) -> "Arena":
        """Between calls, move every block to a new arena, which this one keeps, as a plan may use them too."""
        other = self._handed = Arena()
        blocks, held = self._blocks, self.held
        self._blocks, self.held, self._untouched = {}, 0, {}
        other._blocks, other.held = blocks, held
        return other

    def spans(self) -> list[Span]:
        return [(address, address + size) for address, (_, size) in self._blocks.items()]

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # the modules' globals may be gone
            return
        # Warp's frees wait for its blocking streams, and for the end of any capture.
        for address, (space, _) in vars(self).get("_blocks", {}).items():
            if address not in self._live:  # else an interrupt has left it with its array
                self._free(space, address)
