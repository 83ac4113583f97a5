"""Plans the operations that are given a pile. Each is a host call, as the number of items differs between replays."""

import functools
from collections.abc import Callable
from typing import Any

from graphcap import _torch
from graphcap._context.caller import here
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.statements import Role
from graphcap._trace.takeover.planner import PURE, How, Operation, Planner, Work, is_data
from graphcap._trace.variables.operands import NotPlain, Operands
from graphcap._trace.variables.piles import NESTED, Pile, Piled, kinds_among
from graphcap._trace.variables.piling import A_BATCH, A_LIST, PilingScript
from graphcap._trace.variables.variables import Variable

ASKS = How(Role.HOST, only_looks=True)
_OF_THE_LENGTH = ("len", "bool", "more")


class PileOperands(Operands):
    """A list that a pile covers is written out as any other list is, but with the pile in place of its first items."""

    only_moves = False
    """The operation passes the items on without looking at them."""
    is_sealed = False
    unpile: Callable[[Variable], None]

    def source(self, value: Any, depth: int = 0) -> str:
        if not self.only_moves and isinstance(pile := self._live.get(id(value)), Piled) and NESTED in pile.kinds:
            self.unpile(pile)  # the result may be one of its containers
        if not isinstance(pile := self._live.get(id(value)), Piled):
            return super().source(value, depth)
        if not self.only_moves:
            self._note_items(pile, depth)
        self.variables.append(pile)
        if type(value) is tuple or (self.only_moves and not depth and not pile.rest()):
            return pile.source
        return f"[*{pile.source}, {''.join(f'{self.source(item, depth + 1)}, ' for item in pile.rest())}]"

    def anything(self, value: Any, depth: int = 0) -> str:
        self.is_sealed = True
        return super().anything(value, depth)

    def _note_items(self, pile: Piled, depth: int) -> None:
        items = pile.value()
        tensors = [item for item in items[: pile.length] if kind_of(item) is Kind.TENSOR] if pile.kinds else []
        if NESTED in pile.kinds or self.is_sealed or not all(map(_torch.tensors.is_plain, tensors) if tensors else ()):
            raise NotPlain
        self.tensors += tensors
        self.sequences += [] if depth else [items]
        self.has_inner_lists |= depth > 0
        self.has_numpy = True  # an item may be an array, and no graph holds a call that is given one


class PilePlanner(Planner):
    script: PilingScript | None
    _only_moves = False

    def operands(self) -> PileOperands:
        loans = None if self.script is None else self.script.loans
        operands = PileOperands(self.inputs, self.variables, self.use, loans)
        operands.only_moves, self._only_moves = self._only_moves, False
        operands.unpile = self.variables.pin
        return operands

    def may_add_to(self, items: object) -> bool:
        """Tell whether a value is a list that begins with a pile, and may get more items without any statement."""
        is_piled = type(items) is list and isinstance(self.variables.live.get(id(items)), Piled)
        return is_piled and self.may_add_statements()

    def is_plain_item(self, item: Any) -> bool:
        """Tell whether a value is a number, a string, an array or a tensor that a replay could put on a pile."""
        if kind_of(item) is Kind.VALUE:
            return type(item) is not tuple or not self.variables.holds_any(item)
        variable = self.variables.live.get(id(item))
        if variable is None or variable.ref is not None or id(item) in self.inputs.known or not is_data(item):
            return False
        if self.script is None or self.script.statements[variable.index].result.views_temporary:
            return False
        return kind_of(item) is not Kind.TENSOR or (_torch.tensors.is_plain(item) and not vars(item))

    def operation(self, what: Operation, how: How = PURE) -> Work | None:
        if (script := self.script) is None or not self.hints.loops:
            return super().operation(what, how)
        if how.role is not Role.HOST and self.hints.batches and (what.name, here()) in self.hints.batches:
            how = how._replace(role=Role.HOST)
        if isinstance(pile := self.variables.live.get(id(what.operands[0])) if what.operands else None, Piled):
            if what.name in _OF_THE_LENGTH:
                return self._ask(what)
            if what.name in ("getitem", A_BATCH) and len(what.operands) == 2:
                return self._item(script, pile, what)
        work = super().operation(what, how)
        piles = [item for item in what.operands if isinstance(self.variables.live.get(id(item)), Piled)]
        return functools.partial(self._unless_a_list, script, work, piles) if work and piles else work

    def _ask(self, what: Operation) -> Work | None:
        self._only_moves = True
        return super().operation(what, ASKS)

    def _item(self, script: PilingScript, pile: Piled, what: Operation) -> Work:
        """Return work that takes an item or a slice: by a statement, or else from the list once that is unpacked."""
        (items, key), work = what.operands, None
        if type(key) is int and id(key) not in self.variables.live and -len(pile.rest()) <= key < 0:
            return what.work
        is_nested = NESTED in kinds_among(pile.rest()) or (NESTED in pile.kinds and what.name != A_BATCH)
        if not is_nested and self.may_add_statements():
            if type(key) is int:
                work = self._ask(what)
            elif type(key) is slice and type(items) is list:
                work = self._slice(script, pile, key)
        if work is None:
            self.variables.pin(pile)
            self.variables.pin_within([key])
        return work or what.work

    def _slice(self, script: PilingScript, pile: Piled, key: slice) -> Work | None:
        """A slice of a pile is another pile."""
        if any(type(bound) is not int and bound is not None for bound in (key.start, key.stop, key.step)):
            return None
        self.variables.pin_itself(key.step)  # a replay must not meet a step of 0
        if key.step == 0 or not all(map(self.is_plain_item, pile.rest())):
            return None
        operands = self.operands()
        operands.only_moves = True
        source = f"{self.inputs.scope.constant(Pile)}({operands.source(pile.value(), 1)}[{operands.source(key)}])"

        def work() -> Any:
            kinds = pile.kinds | kinds_among(pile.rest())
            return self.variables.add(*script.pile(source, operands, pile.value()[key], kinds))

        return work

    def _unless_a_list(self, script: PilingScript, work: Work, piles: list[Any]) -> Any:
        """Refuse a result that may be a list which was given, or that may hide tensors from later statements."""
        result = work()
        if type(result) is list and (any(result is items for items in piles) or kinds_among(result)):
            script.refuse_use(A_LIST)
        return result
