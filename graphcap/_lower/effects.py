"""Generates the code with which a replay repeats the call's writes to Python state, and builds its result."""

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphcap._guards import places
from graphcap._guards.inputs import Inputs
from graphcap._guards.places import Place
from graphcap._guards.refs import Ref
from graphcap._lower.renewal import Copier, renewal_of
from graphcap._lower.results import Results
from graphcap._trace.access import Access
from graphcap._trace.journal import same_items, unchanged
from graphcap._trace.sequences import Edits
from graphcap._trace.tracer import Tracer
from graphcap._trace.variables.piles import Pile
from graphcap._warp import warp_types
from graphcap._warp.structs import field_of


class PythonEffects(NamedTuple):
    apply: Callable[..., Any] | None
    """Given what the guard found, whether the body has just run, and the statements' results, this ends a call."""
    wanted: Sequence[Ref]
    writes: Sequence[str]
    escaping: Sequence[int]
    """The call returns or keeps the results of these statements."""
    copies_arrays: bool
    model: object
    """``verify()`` compares the eager result with this."""


def changed_places(tracer: Tracer) -> set[tuple[int, Any]]:
    """Return the places that no longer hold what the step first read there. A whole container has the key None."""
    access = tracer.access
    changed = {
        identity
        for identity, place in access.written.items()
        if identity not in access.first_read
        or not unchanged(access.first_read[identity], now := places.get(place.holder, place.key))
        # With a variable, this call may only have happened to leave the old value there.
        or identity in access.varied
        or tracer.variables.holds_any(now)
    }
    containers = {holder for holder, _ in changed} & tracer.inputs.before.keys()
    for holder, ref in access.mutated.items():
        items = places.snapshot(ref.value)
        if not same_items(tracer.inputs.before[holder], items) or any(map(tracer.variables.holds_any, items)):
            containers.add(holder)
    return changed | {(holder, None) for holder in (*containers, *access.sequences.edits)}


def build_effects(tracer: Tracer, results: Results, result: object, changed: set[tuple[int, Any]]) -> PythonEffects:
    access, inputs = tracer.access, tracer.inputs
    constant = inputs.scope.constant
    stores: list[str] = []
    writes: list[str] = []
    for container, ref in access.mutated.items():
        if (container, None) in changed:
            items = results.listing(places.snapshot(ref.value))
            stores.append(f"{constant(places.restore)}({results.name_of(ref)}, {items})")
            writes.append(ref.label)
    for edits in access.sequences.edits.values():
        stores += _repeated(edits, results)
        writes.append(edits.ref.label)
    for ref, old in inputs.raw:
        if (now := warp_types.raw_value(ref.value)) != old:
            stores.append(f"{constant(warp_types.set_raw_value)}({results.name_of(ref)}, {constant(now)})")
            writes.append(ref.label)
            ref.place = ref.place or (id(ref.value), None)
            changed.add(ref.place)
    for identity, place in access.written.items():
        if identity in changed:
            value = places.get(place.holder, place.key)
            stores.append(
                _store(inputs, results, place, _counted(access, results, place, value), value is places.MISSING)
            )
            writes.append(access.source_of(place)[2])
    returned = results.source(result)
    wanted = list(results.wanted.values())
    facts = wanted, writes, results.escaping, results.copies_arrays, results.model(result)
    if not stores and result is None:
        return PythonEffects(None, *facts)
    body = [
        f"[{', '.join(ref.name for ref in wanted)}] = found[:{len(wanted)}]" if wanted else "pass",
        *_building(access, results, changed, [*stores, returned]),
        *stores,
    ]
    lines = ["def apply(found, ran, r=()):", *(f" {line}" for line in body), f" return {returned}"]
    return PythonEffects(inputs.scope.function("apply", lines), *facts)


def _building(access: Access, results: Results, changed: set[tuple[int, Any]], uses: Sequence[str]) -> list[str]:
    """Return the lines that build the call's new objects. A tape that replaces the last call's may be made of that."""
    scope, lines, slab = access.inputs.scope, results.lines, results.taped.share_a_slab(results.lines)
    gathers = [] if slab is None else [f"slab = {scope.constant(slab)}(); start = slab.ptr"]
    if (place := _place_of_the_tape(access, results, changed)) is not None:
        (span,) = results.tapes.values()
        before, own, after = map(
            _without_gaps, (lines[: span.start], lines[span.start : span.stop], lines[span.stop :])
        )
        copiers: dict[str, Copier] = {**results.copiers} if slab is None else {**results.copiers, "slab": slab}
        root, others, wanted = f"r{span.start}", [*before, *after, *uses], list(results.wanted)
        if renewal := renewal_of(scope, [*gathers, *own], others, root, wanted, copiers, results.device):
            owner = results.name_of(access.inputs.known[id(place.owner)])
            holder = owner if place.holder is place.owner else f"{scope.constant(places.instance_dict)}({owner})"
            return [*before, f"{root} = {scope.constant(renewal)}(found, {holder}, {place.key!r})", *after]
    return [*gathers, *_without_gaps(lines)]


def _without_gaps(lines: Sequence[str]) -> list[str]:
    return [line for line in lines if line != "pass"]


def _place_of_the_tape(access: Access, results: Results, changed: set[tuple[int, Any]]) -> Place | None:
    """Return the attribute, global or item in which the call leaves its only tape, if there is one."""
    for identity, place in access.written.items() if len(results.tapes) == 1 else ():
        is_in_a_dict = type(place.holder) is dict and type(place.key) is str
        if identity in changed and is_in_a_dict and id(place.holder.get(place.key)) in results.tapes:
            return place
    return None


def _store(inputs: Inputs, results: Results, place: Place, value: str, deletes: bool) -> str:
    """Return a line that stores a value in a place, without running any hook of the user's."""
    owner, cls, constant = results.name_of(inputs.known[id(place.owner)]), type(place.owner), inputs.scope.constant
    key = results.source(place.key)
    if isinstance(place.owner, warp_types.STRUCT_VALUE):  # Warp sets its bytes too, and the other attributes
        field = field_of(place.owner, place.key)
        return f"setattr({owner}, {constant(field)}, {results.source(vars(place.owner)[field])})"
    if not deletes and not place.is_attribute and cls is dict:
        return f"{owner}[{key}] = {value}"
    target = inputs.scope.attribute(owner, place.key) if place.is_attribute else ""
    if not deletes and target.startswith(owner) and _stores_directly(cls, place.key):
        if value in inputs.scope.names and place.holder is not place.owner:  # an idle store would cost the shortcut
            return f"if {owner}.__dict__.get({key}, {constant(places.MISSING)}) is not {value}: {target} = {value}"
        return f"{target} = {value}"
    holder = owner if place.holder is place.owner else f"{constant(places.instance_dict)}({owner})"
    return f"{constant(places.put)}({holder}, {key}, {value})"


def _counted(access: Access, results: Results, place: Place, value: object) -> str:
    """Return source for a place's new value. Python never switches threads within ``n += 1``, so lose no count."""
    variable, source = access.variables.live.get(id(value)), results.source(value)
    if variable is None or variable.counter is None or variable.counter.place != place.identity:
        return source
    if id(place.holder) in access.mutated:  # it has been put back whole by now
        return source
    old, (now, needs, _) = results.name_of(variable.counter), access.source_of(place)
    for ref in needs:
        results.name_of(ref)
    return f"({source} if ran or (now := {now}) is {old} else now + ({source} - {old}))"


def _repeated(edits: Edits, results: Results) -> list[str]:
    """Return source that edits a sequence again or, if the body has just done that, only puts fresh copies into it."""
    name, stored = results.name_of(edits.ref), dict[int, object]()
    edits.with_values(lambda value: stored.setdefault(id(value), value))
    kept = {index: item for index, item in enumerate(edits.ref.value) if id(item) in stored}
    # What has been taken out again need not be made, unless that depends on how full a deque was.
    needed = kept if getattr(edits.ref.value, "maxlen", None) is None else stored
    sources = {id(item): results.source(item) for item in needed.values()}
    lines = ["if not ran:"]
    for method, args in edits.with_values(lambda value: sources.get(id(value), "None")):
        given = (results.source(arg) if type(arg) is Pile else arg for arg in args)
        texts = (f"[{', '.join(arg)}]" if type(arg) is list else str(arg) for arg in given)
        lines.append(f" {name}.{method}({', '.join(texts)})")
    fresh = [f" {name}[{index}] = {sources[id(item)]}" for index, item in kept.items() if results.has_built(item)]
    return [*lines, "else:", *fresh] if fresh else lines


def _stores_directly(cls: type, name: str) -> bool:
    plain = not hasattr(type(places.lookup(cls, name)), "__set__") or cls is types.CellType
    return plain and not places.is_overridden(cls, "__setattr__") and not places.borrowed_c_method(cls, "__setattr__")
