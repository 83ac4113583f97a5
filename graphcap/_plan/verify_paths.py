"""``verify()`` for a plan with host work. Its calls cannot be made twice, so the body is held against their log."""

from collections.abc import Sequence

from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.paths import NAMES
from graphcap._ir.footprints import Spans
from graphcap._ir.ops import Op, flatten
from graphcap._ir.statements import Statement
from graphcap._plan.plan import Plan
from graphcap._plan.verify import fingerprint
from graphcap._plan.verify_steps import Verifier, unnamed
from graphcap.errors import VerificationError


def _unbound(op: Op) -> Op:
    if not op.bindings:
        return op
    data = bytearray(op.data)
    for start, stop, _ in op.bindings:
        data[start:stop] = bytes(stop - start)
    return op._replace(data=bytes(data))


def _constants(statement: Statement) -> list[str]:
    values = (statement.names.get(name, statement) for name in NAMES.findall(statement.source))
    return [repr(value) for value in values if kind_of(value) is Kind.VALUE]


def compare(
    name: str, plans: Sequence[Plan], ops: Sequence[Op], repeated: Sequence[tuple[Statement, Statement]]
) -> None:
    """``ops``: what the body has asked for. ``repeated``: each of its statements, with the one that the replay made."""
    lasting = Spans(array.span for plan in plans for array in plan.arrays)
    planned = {fingerprint(_unbound(op), lasting) for plan in plans for op in flatten(plan.program.ops)}
    stale = [
        *(
            (f"kernel {op.primitive.name}", op.where)
            for op in flatten(ops)
            if fingerprint(_unbound(op), lasting) not in planned
        ),
        *((new.name, new.where) for new, old in repeated if _constants(new) != _constants(old)),
    ]
    if stale:
        raise VerificationError(
            f"stage {name!r} differs from eager execution: {stale[0][0]} would get other arguments ({stale[0][1]}). "
            "Check its frozen=, ignore= and trust= settings."
        )


def verifier_for(plans: Sequence[Plan]) -> Verifier:
    arrays = {array.span: array for plan in plans for array in plan.arrays}
    temporaries = [unnamed(plan.program.device, span) for plan in plans for span in plan.arena.spans()]
    return Verifier(list(arrays.values()), temporaries)
