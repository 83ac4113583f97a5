"""Tells which of Warp's temporaries were alive at each moment of a call, without a copy of the list for each moment."""

import bisect
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Block(NamedTuple):
    address: int
    size: int
    context: int | None
    """This is CUDA's context, or None for the host's memory."""


@dataclasses.dataclass(slots=True)
class _Life:
    number: int
    block: Block
    born: int
    died: float = math.inf


class Lifetimes:
    """Lists each temporary with the moments at which it was made and freed. Each of those events is a moment."""

    def __init__(self) -> None:
        self.by_number: dict[int, _Life] = {}
        self.by_address: dict[int, list[_Life]] = {}
        self._addresses: list[int] = []
        self._is_sorted = True
        self._moment = self._alive = 0

    def begin(self, number: int, block: Block) -> None:
        self._moment, self._alive = self._moment + 1, self._alive + 1
        self.by_number[number] = life = _Life(number, block, self._moment)
        if block.address not in self.by_address:
            self._addresses.append(block.address)
            self._is_sorted = False
        self.by_address.setdefault(block.address, []).append(life)

    def end(self, number: int) -> None:
        self._moment, self._alive = self._moment + 1, self._alive - 1
        self.by_number[number].died = self._moment

    def at(self, address: int) -> list[_Life]:
        """List the temporaries that have had the block around an address, oldest first."""
        if not self._is_sorted:
            self._addresses.sort()
            self._is_sorted = True
        index = bisect.bisect_right(self._addresses, address)
        lives = self.by_address[self._addresses[index - 1]] if index else []
        return lives if lives and address - lives[0].block.address < lives[0].block.size else []

    def now(self) -> "Temporaries":
        return Temporaries(self, self._moment, self._alive)


class Temporaries(Mapping[int, Block]):
    """Maps the number of each temporary that was alive at one moment to its block."""

    __slots__ = ("_count", "_moment", "lifetimes")

    def __init__(self, lifetimes: Lifetimes, moment: int, count: int) -> None:
        self.lifetimes, self._moment, self._count = lifetimes, moment, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        lives = list(self.lifetimes.by_number.values())
        return (life.number for life in lives if life.born <= self._moment < life.died)

    def __getitem__(self, number: int) -> Block:
        life = self.lifetimes.by_number[number]
        if not life.born <= self._moment < life.died:
            raise KeyError(number)
        return life.block

    def place_of(self, address: int) -> tuple[int, int] | None:
        """Return the number of the temporary that holds an address, and the offset in it."""
        lives = self.lifetimes.at(address) if self._count else []
        index = bisect.bisect_right(lives, self._moment, key=lambda life: life.born)
        if not index or lives[index - 1].died <= self._moment:
            return None
        return lives[index - 1].number, address - lives[index - 1].block.address


NO_TEMPORARIES = Lifetimes().now()
