"""Expands each stored assignment into a *task*: what one thread loads, computes and stores."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphcap._ir.footprints import Footprint, Span
from graphcap._ir.heard import Buffer
from graphcap._lower.fuse.expressions import FLOATS, Access, Expression, narrowed
from graphcap._lower.fuse.inlining import Definition
from graphcap._lower.fuse.scalars import Index, Scalars

Position = tuple[Index, ...]
_MOST_CHOICES = 3
"""A stored choice among more pieces becomes a task for each, so that no thread computes what it does not store."""
PACKING = dict(bool="?", uint8="B", int8="b", int16="h", int32="i", int64="q", float32="f", float64="d")


class Touch(NamedTuple):
    """Each thread of a task reads or writes one element."""

    buffer: Buffer
    dtype: str
    element: Index
    span: Span
    writes: bool
    is_exclusive: bool = False
    """It is a write, and no two threads write the same element."""


class Task(NamedTuple):
    definition: Definition
    threads: int
    root: int
    """This node is the store or the check."""
    nodes: frozenset[int]
    touches: Sequence[Touch]


def footprint_of(tasks: Sequence[Task]) -> Footprint:
    touches = [touch for task in tasks for touch in task.touches]
    reads, writes = ({touch.span for touch in touches if touch.writes is kind} for kind in (False, True))
    return Footprint(tuple(reads), tuple(writes))


def meet(scalars: Scalars, first: Touch, second: Touch) -> bool | None:
    """Return None if the two can be made in any order, and else whether each element stays with one thread."""
    if not (first.writes or second.writes) or first.span[1] <= second.span[0] or second.span[1] <= first.span[0]:
        return None
    if first.buffer is not second.buffer or first.dtype != second.dtype:  # C++ takes two types not to alias
        return False
    if first.element == second.element and (first.is_exclusive or second.is_exclusive):
        return True
    return None if scalars.are_apart(first.element, second.element) else False


class Expander:
    def __init__(self) -> None:
        self.scalars = Scalars()
        self._values: dict[tuple[Expression, Position], int] = {}

    def tasks_of(self, definition: Definition) -> Iterator[Task]:
        shape, value, target = definition.assignment
        if target is None or value.kind != "choice" or len(value.operands) <= _MOST_CHOICES:
            yield self._task(definition, shape, value, target)
            return
        axis, lengths = value.data
        for start, length, piece in zip(itertools.accumulate((0, *lengths)), lengths, value.operands, strict=False):
            view = narrowed(target.view, axis, start, length)
            yield self._task(definition, view.shape, piece, target._replace(view=view))

    def _task(self, definition: Definition, shape: tuple[int, ...], value: Expression, target: Access | None) -> Task:
        """Neighbouring threads get neighbouring elements of the target."""
        scalars, threads = self.scalars, math.prod(shape)
        is_direct = target is not None and not target.gathered
        order = sorted(range(len(shape)), key=lambda at: target.view.strides[at] if target and is_direct else -at)
        strides = dict(zip(order, itertools.accumulate((1, *(shape[at] for at in order)), int.__mul__), strict=False))
        thread = scalars.ranging(scalars.add("thread", "int32", (), threads), threads)
        position = scalars.digits(thread, shape, map(strides.__getitem__, range(len(shape))))
        root, touches = self._value(definition, value, position), []
        if target is not None:
            element, tensor = self._element(definition, target, position), target.tensor
            operands = root, *(node for node, _ in element.terms)
            root = scalars.add("store", tensor.dtype, operands, (element, tensor.buffer, definition.place))
            touch = self._touch(tensor.dtype, element, tensor.buffer, tensor.itemsize)
            touches.append(touch._replace(writes=True, is_exclusive=is_direct))
        nodes = scalars.behind([root])
        loads = (scalars.nodes[node] for node in nodes if scalars.nodes[node].kind == "load")
        touches += (self._touch(load.dtype, *load.data[:3]) for load in loads)
        return Task(definition, threads, root, frozenset(nodes), touches)

    def _touch(self, dtype: str, element: Index, buffer: Buffer, itemsize: int) -> Touch:
        start, end = (buffer.start + at * itemsize for at in (element.constant, self.scalars.highest(element) + 1))
        return Touch(buffer, dtype, element, (start, min(end, buffer.end)), writes=False)

    def _element(self, definition: Definition, access: Access, position: Position) -> Index:
        """Return the element's offset in its buffer. An index that is out of range gives some element of the tensor."""
        parts = list(zip(position, access.view.strides, strict=True))
        for index, extent, stride in access.gathered:
            node = self.scalars.add("wrapped", "int32", (self._value(definition, index, position),), extent)
            parts.append((self.scalars.ranging(node, extent), stride))
        return self.scalars.total(parts, access.view.offset)

    def _value(self, definition: Definition, expression: Expression, position: Position) -> int:
        if (found := self._values.get(key := (expression, position))) is None:
            found = self._values[key] = self._new_value(definition, expression, position)
        return found

    def _new_value(self, definition: Definition, expression: Expression, position: Position) -> int:
        scalars, kind, dtype, data = self.scalars, expression.kind, expression.dtype, expression.data
        match kind:
            case "load":
                return self._load(definition, data, position)
            case "choice":
                return self._choose(definition, expression, position)
            case "position":
                return scalars.of_index(kind, dtype, position[data])
            case "number":  # as bytes, since 0.0 equals -0.0
                value = data if dtype in FLOATS or dtype == "bool" else int(data)
                return scalars.add(kind, dtype, (), struct.pack(PACKING[dtype], value))
        operands = tuple([self._value(definition, operand, position) for operand in expression.operands])
        return scalars.add(kind, dtype, operands, data if kind == "literal" else None)

    def _load(self, definition: Definition, access: Access, position: Position) -> int:
        element, tensor = self._element(definition, access, position), access.tensor
        if (source := definition.inlined.get(tensor)) is None:
            about = tensor.buffer, tensor.itemsize, definition.versions[tensor]
            return self.scalars.of_index("load", tensor.dtype, element, *about)
        shape, value, target = source.assignment
        assert target is not None
        offset = element._replace(constant=element.constant - target.view.offset)
        return self._value(source, value, self.scalars.digits(offset, shape, target.view.strides))

    def _choose(self, definition: Definition, expression: Expression, position: Position) -> int:
        """Compute each piece that a thread may be in, and pick one. So the threads of a warp do not part ways."""
        scalars, (axis, lengths), found = self.scalars, expression.data, None
        index, starts = position[axis], itertools.accumulate((0, *lengths))
        for start, length, piece in zip(starts, lengths, expression.operands, strict=False):
            if start <= scalars.highest(index) and index.constant < start + length:
                inner = (*position[:axis], scalars.within(index, start, length), *position[axis + 1 :])
                value = self._value(definition, piece, inner)
                if found is not None:
                    is_before = scalars.of_index("before", "bool", index, start)
                    value = scalars.add("where", expression.dtype, (is_before, found, value))
                found = value
        assert found is not None
        return found
