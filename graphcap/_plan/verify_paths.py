"""``verify()`` for a plan with host work. Its calls cannot be made twice, so the body is held against their log."""

from collections.abc import Mapping, Sequence

from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.refs import NAMES
from graphcap._ir.footprints import Spans
from graphcap._ir.ops import Op, flatten
from graphcap._ir.statements import Statement
from graphcap._lower.path import Path
from graphcap._plan.verify import fingerprint
from graphcap._plan.verify_steps import Verifier, unnamed
from graphcap._trace.variables.log import Repeated
from graphcap.errors import VerificationError


def _unbound(op: Op) -> Op:
    if not op.bindings:
        return op
    data = bytearray(op.data)
    for start, stop, _ in op.bindings:
        data[start:stop] = bytes(stop - start)
    return op._replace(data=bytes(data))


def _constants(statement: Statement, constants: Mapping[str, object]) -> list[str]:
    values = (constants.get(name, statement) for name in NAMES.findall(statement.source))
    return [repr(value) for value in values if kind_of(value) is Kind.VALUE]


def compare(name: str, paths: Sequence[Path], ops: Sequence[Op], repeated: Sequence[Repeated]) -> None:
    """``ops``: what the body has asked for. ``repeated``: each of its statements, with the one that the replay made."""
    lasting = Spans(array.span for path in paths for array in path.memory.arrays)
    planned = {fingerprint(_unbound(op), lasting) for path in paths for op in flatten(path.ops)}
    stale = [
        *(
            (f"kernel {op.primitive.name}", op.where)
            for op in flatten(ops)
            if fingerprint(_unbound(op), lasting) not in planned
        ),
        *(
            (new.name, new.site.line)
            for new, names, old, old_names in repeated
            if _constants(new, names) != _constants(old, old_names)
        ),
    ]
    if stale:
        raise VerificationError(
            f"stage {name!r} differs from eager execution: {stale[0][0]} would get other arguments ({stale[0][1]}). "
            "Check its frozen=, ignore= and trust= settings."
        )


def verifier_for(paths: Sequence[Path]) -> Verifier:
    arrays = {array.span: array for path in paths for array in path.memory.arrays}
    temporaries = [unnamed(path.streams.device, span) for path in paths for span in path.memory.arena.spans()]
    return Verifier(list(arrays.values()), temporaries)
