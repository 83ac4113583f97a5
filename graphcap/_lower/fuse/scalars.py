"""The values that one thread computes. Equal values are one node, so whatever two assignments share is done once.

An *index* is a sum of integer nodes, each with a factor, and a constant. Each such node has a known range, which
removes most of the divisions that a change of shape would need.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple


class Index(NamedTuple):
    terms: tuple[tuple[int, int], ...] = ()
    """Each is a node and its factor."""
    constant: int = 0


class Scalar(NamedTuple):
    kind: str
    dtype: str
    operands: tuple[int, ...]
    """These nodes come before it. They include those of any index in ``data``."""
    data: Any = None


class Scalars:
    """Numbers the nodes, in an order in which they can be computed."""

    def __init__(self) -> None:
        self.nodes: list[Scalar] = []
        self._numbers: dict[Scalar, int] = {}
        self._limits: dict[int, int] = {}
        """The nodes of indices lie between zero and these."""

    def add(self, kind: str, dtype: str, operands: tuple[int, ...] = (), data: Any = None) -> int:
        if (found := self._numbers.get(node := Scalar(kind, dtype, operands, data))) is None:
            found = self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return found

    def of_index(self, kind: str, dtype: str, index: Index, *data: Any) -> int:
        return self.add(kind, dtype, tuple([node for node, _ in index.terms]), (index, *data))

    def ranging(self, node: int, extent: int) -> Index:
        """Return a node as an index that takes so many values."""
        self._limits[node] = extent - 1
        return Index(((node, 1),)) if extent > 1 else Index()

    def highest(self, index: Index) -> int:
        return index.constant + sum(factor * self._limits[node] for node, factor in index.terms)

    def behind(self, roots: Iterable[int]) -> set[int]:
        found = set(todo := list(roots))
        for number in todo:
            todo += (new := [node for node in self.nodes[number].operands if node not in found])
            found.update(new)
        return found

    def total(self, parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
        """Add indices up, each times a factor. A quotient and a remainder of one index are put together again."""
        terms: dict[int, int] = {}
        for index, times in parts:
            constant += index.constant * times
            for node, factor in index.terms if times else ():
                terms[node] = terms.get(node, 0) + factor * times
        for node, factor in terms.items() if len(terms) > 1 else ():
            if (rest := self.nodes[node]).kind == "remainder":
                whole, divisor = rest.data
                other = self._numbers.get(rest._replace(kind="quotient"), -1)
                if terms.get(other) == factor * divisor:
                    others = Index(tuple([term for term in terms.items() if term[0] not in (node, other)]))
                    return self.total([(others, 1), (whole, factor)], constant)
        return Index(tuple(sorted(terms.items())), constant)

    def divide(self, index: Index, divisor: int) -> tuple[Index, Index]:
        """Return the quotient and the remainder."""
        exact = Index(tuple([(n, f // divisor) for n, f in index.terms if not f % divisor]), index.constant // divisor)
        rest = Index(tuple([term for term in index.terms if term[1] % divisor]), index.constant % divisor)
        if (highest := self.highest(rest)) < divisor:
            return exact, rest
        if (common := math.gcd(divisor, *(factor for _, factor in rest.terms))) > 1:
            smaller = Index(tuple([(node, factor // common) for node, factor in rest.terms]), rest.constant // common)
            quotient, remainder = self.divide(smaller, divisor // common)
            remainder = self.total([(remainder, common)], rest.constant % common)
        else:
            quotient = self.ranging(self.of_index("quotient", "int32", rest, divisor), highest // divisor + 1)
            remainder = self.ranging(self.of_index("remainder", "int32", rest, divisor), divisor)
        return self.total([(exact, 1), (quotient, 1)]), remainder

    def digits(self, offset: Index, shape: tuple[int, ...], strides: Iterable[int]) -> tuple[Index, ...]:
        """Return the indices of the element at this offset, in a tensor whose dimensions are nested."""
        found = [Index()] * len(shape)
        for stride, axis in sorted(zip(strides, range(len(shape)), strict=True), reverse=True):
            if shape[axis] > 1:
                found[axis], offset = self.divide(offset, stride)
        return tuple(found)

    def within(self, index: Index, start: int, length: int) -> Index:
        """Count an index from the start of a piece. Outside the piece, the nearest element of it is meant."""
        shifted = index._replace(constant=index.constant - start)
        if shifted.constant >= 0 and self.highest(shifted) < length:
            return shifted
        return self.ranging(self.of_index("nearest", "int32", shifted, length - 1), length)

    def are_apart(self, first: Index, second: Index) -> bool:
        """Tell whether two indices never meet, whichever threads compute them. So it is for columns of a matrix."""
        for period in {0, *(factor for index in (first, second) for _, factor in index.terms)}:
            (low, high), (other_low, other_high) = (self._range_within(index, period) for index in (first, second))
            if (high < other_low or other_high < low) and (not period or max(high, other_high) < period):
                return True
        return False

    def _range_within(self, index: Index, period: int) -> tuple[int, int]:
        if period:
            index = Index(tuple([term for term in index.terms if term[1] % period]), index.constant % period)
        return index.constant, self.highest(index)
