"""What made a guard miss, and what to write instead."""

from graphcap._guards.guards import Miss
from graphcap._guards.kinds import Kind

_NOUNS = {Kind.ARRAY: "array", Kind.TENSOR: "tensor"}
_ADVICE = {
    Kind.ARRAY: "Write into the old one with .assign(...) to keep the graph.",
    Kind.TENSOR: "Write into the old one with .copy_(...) to keep the graph.",
    **dict.fromkeys((Kind.VALUE, Kind.BYTES), "Keep a value that changes in a device array, to keep the graph."),
}


def words_for_miss(miss: Miss, with_addresses: bool = False) -> str:
    about = miss.about
    if about.kind in _NOUNS and not with_addresses:
        change = f"is a new {_NOUNS[about.kind]}"
    else:
        change = "has changed" if about.was == miss.now else f"was {about.was} and is {miss.now}"
    return f"{about.label} {change}" + (f" ({about.where} reads it)" if about.where else "")


def advice_for(miss: Miss) -> str:
    if miss.about.of_variable:
        return "Python depends on it, so each value has its own graph."
    if miss.about.written:
        return "The step changes this itself, so each state has its own graph."
    otherwise = "Set it before the first call, or name it in ignore= if the device work does not depend on it."
    return _ADVICE.get(miss.about.kind, otherwise)
