"""Lets a loop over a sequence of batches fold: it takes each batch by a statement, with an index that is a variable.

One trace finds such loops by the iterators on the stack. The next gives them cursors before they start, so that no
guard and no statement is spent on each single batch.
"""

import dis
import itertools
import operator
import sys
import types
from collections.abc import Hashable, Sequence
from typing import Any

from graphcap._cpython.bytecode import Instruction, table_of
from graphcap._cpython.liveness import Running
from graphcap._guards.kinds import Kind, kind_of
from graphcap._trace.takeover.iterators import Cursor
from graphcap._trace.takeover.pile_uses import PilePlanner
from graphcap._trace.variables.piles import Piled, form_of, parts_of

RANGE_ITERATOR = type(iter(range(0)))
_OF_SEQUENCES: tuple[type, ...] = (type(iter([])), type(iter(())))
_FEWEST_BATCHES = 4
_MOST_FORMS = 3
"""Each form of a batch has a body of its own."""
_OF_ROWS = "iter"
_HEADS, _MAKE_ITERATORS = ("FOR_ITER", "GET_YIELD_FROM_ITER"), ("GET_ITER", "GET_YIELD_FROM_ITER")


def drawn_from(iterator: Any) -> list[Any]:
    """Return the iterators inside ``zip`` and ``enumerate``, or else the value itself. None stands for a count."""
    if type(iterator) not in (zip, enumerate):
        return [iterator]
    parts = iterator.__reduce__()[1]
    return [inner for part in (parts if type(iterator) is zip else (None, parts[0])) for inner in drawn_from(part)]


def items_to_come(iterator: Any) -> int:
    """Return about how many more items an iterator has, or 0 if that cannot be told."""
    sized = (inner for inner in drawn_from(iterator) if type(inner) in (RANGE_ITERATOR, *_OF_SEQUENCES))
    return min(map(operator.length_hint, sized), default=0)


def hints_for(planner: PilePlanner, links: Sequence[Running], slot: int, iterator: Any) -> set[Hashable]:
    """Return the entries of ``Hints.batches`` that would let a loop fold, whose iterator is in the first link."""
    code, offset = links[0].frame.f_code, links[0].offset
    is_given = code.co_varnames[:1] == (".0",)  # a comprehension may get its iterator from the code around it
    is_wanted = type(iterator) in (zip, enumerate, *_OF_SEQUENCES) or (is_given and type(iterator) is RANGE_ITERATOR)
    if not is_wanted or (calls := _calls_behind(planner, iterator)) is None:
        return set()
    heads = (item for item in _before(code, offset) if item.opname in _HEADS and item.top == slot)
    if (head := next(heads, None)) is None:
        return set()
    makers = _makers_of_the_iterator(code, head.offset)
    for around in (link.frame.f_code for link in links[1:] if is_given and not makers):
        later = itertools.dropwhile(lambda item: item.argval is not code, dis.get_instructions(around))
        if (getter := next((item for item in later if item.opname == "GET_ITER"), None)) is not None:
            makers = _makers_of_the_iterator(around, getter.offset)
    return makers and makers | calls


def _before(code: types.CodeType, offset: int) -> list[Instruction]:
    earlier = (item for item in table_of(code).instructions() if item.offsets and item.offset <= offset)
    return sorted(earlier, key=operator.attrgetter("offset"), reverse=True)


def _makers_of_the_iterator(code: types.CodeType, offset: int) -> set[Hashable]:
    """Return the last instruction up to this offset that makes an iterator, and the calls that make its operand."""
    earlier = _before(code, offset)
    if (last := next((item for item in earlier if item.opname in _MAKE_ITERATORS), None)) is None:
        return set()
    table, offsets = table_of(code), (item.offset for item in dis.get_instructions(code) if item.offset < last.offset)
    first = max((at for at in offsets if table.announces(at) and table.top_at(at) < last.top), default=0)
    calls = (item for item in earlier if item.family.name == "call" and first <= item.offset < last.offset)
    return {(id(code), item.offset) for item in (last, *calls)}


def _calls_behind(planner: PilePlanner, iterator: Any) -> set[Hashable] | None:
    """Return the calls that have made the tuples which an iterator draws from, or None if cursors are no use."""
    if type(iterator) in (zip, enumerate):
        found = [_calls_behind(planner, inner) for inner in drawn_from(iterator)]
        return None if None in found else {call for calls in found for call in calls or ()}
    if type(iterator) not in _OF_SEQUENCES:
        return set() if iterator is None or type(iterator) in (RANGE_ITERATOR, types.GeneratorType, Cursor) else None
    batches = iterator.__reduce__()[1][0]
    if type(batches) not in (list, tuple) or len(batches) < _FEWEST_BATCHES:
        return None
    if None in (forms := set(map(form_of, batches))) or len(forms) > _MOST_FORMS:
        return None
    if id(batches) in planner.inputs.known:
        return set()
    if not all(_is_own(planner, batch) for batch in batches):
        return None
    return set() if type(batches) is list else _call_that_made(planner, batches)


def _is_own(planner: PilePlanner, batch: Any) -> bool:
    """Tell whether the step has made a batch, and each of its tensors has a fixed size."""
    variable = planner.variables.live.get(id(batch))
    if id(batch) in planner.inputs.known or (kind_of(batch) is Kind.TENSOR and (not variable or variable.varies_with)):
        return False
    return all(_is_own(planner, part) for _, part in parts_of(batch) or ())


def _call_that_made(planner: PilePlanner, batches: tuple[Any, ...]) -> set[Hashable] | None:
    assert planner.script is not None
    if any(kind_of(batch) is not Kind.TENSOR for batch in batches):
        return None
    statements, live = planner.script.statements, planner.variables.live
    sources = {statements[live[id(batch)].index].reads for batch in batches}
    if len(sources) != 1 or len(reads := sources.pop()) != 1:
        return None
    call = statements[min(reads)]
    if f"r[{min(reads)}][0]" != statements[live[id(batches[0])].index].source:
        return None
    return set() if call.name == _OF_ROWS else {(call.name, call.site.line)}


def feeds_a_loop(planner: PilePlanner, instruction: Instruction) -> bool:
    """Tell whether an instruction is in the head of a ``for`` loop that is to take its items by cursors."""
    frame, hinted = planner.inputs.frame, planner.hints.batches
    is_hinted = bool(hinted) and frame is not None and (id(frame.f_code), instruction.offset) in hinted
    return is_hinted and planner.may_add_statements()


def cursor_over(planner: PilePlanner, value: Any) -> Cursor | None:
    """Return a cursor for a loop that is folded, if one can stand for the value's own iterator."""
    variable = planner.variables.live.get(id(value))
    if kind_of(value) is Kind.TENSOR:
        fits = form_of(value) is not None and value.ndim > 0
    elif type(value) in (list, tuple):
        ref = planner.inputs.known.get(id(value))
        fits = isinstance(variable, Piled) or (variable is None and (type(value) is list or ref is not None))
        if ref is not None and type(value) is tuple:  # a short tuple of numbers would be a value, and get no cursor
            source = f"{planner.inputs.scope.constant(_is_a_value)}({ref.name})"
            planner.inputs.learn(False, source, [ref], f"whether {ref.label} holds only a few numbers")
    else:
        fits = type(value) is range
    return Cursor(planner, value, 0, is_folded=True) if fits else None


def _is_a_value(items: object) -> bool:
    return kind_of(items) is Kind.VALUE


def enumerated(planner: PilePlanner, items: Any, start: int = 0) -> Any:
    """Stand in for ``enumerate``, whose own count could be no variable."""
    return zip(Cursor(planner, range(start, sys.maxsize), 0, is_folded=True), items, strict=False)
