"""Runs a guard's checks without compiling them, which is quicker for a large guard that runs only once or twice.

A thousand checks have only a few dozen forms. Each form is compiled once, as a function of the names in it.
"""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from graphcap._cpython.interrupts import is_interrupt
from graphcap._guards.places import MISSING
from graphcap._guards.refs import NAMES, Check, GlobalScope, Ref, in_order

_split = re.compile(f"({NAMES.pattern})").split


@functools.lru_cache(1024)
def _function_for(form: tuple[str, ...]) -> Callable[..., Any]:
    """Compile an expression, given the text around its names."""
    parameters = [f"a{number}" for number in range(1, len(form))]
    body = "".join(name + text for name, text in zip(("", *parameters), form, strict=True))
    return GlobalScope().function("guard", [f"def guard(fn, args, kwargs, {', '.join(parameters)}): return {body}"])


def interpret_checks(scope: GlobalScope, checks: Sequence[Check], wanted: Sequence[Ref], *call: Any) -> Any:
    """Return what the function from ``compile_checks`` would return for this call."""
    values = scope.names | dict(zip(("fn", "args", "kwargs"), call, strict=True))
    loaded: set[Ref] = set()

    def evaluate(source: str) -> Any:
        parts = _split(source)
        if len(parts) == 3 and not parts[0] and parts[2].startswith(".") and parts[2][1:].isidentifier():
            return getattr(values[parts[1]], parts[2][1:])
        return _function_for(tuple(parts[::2]))(*call, *map(values.__getitem__, parts[1::2]))

    def load(refs: Iterable[Ref]) -> None:
        for ref in in_order(refs, loaded):
            values[ref.name] = evaluate(ref.source)

    number = 0
    try:
        for number, (ref, fails, needs, *_) in enumerate(checks):
            load((*needs, ref))
            if evaluate(fails):
                return number, values[ref.name]
        number = 0
        load(wanted)
    except Exception as error:  # whatever goes wrong in loading a ref, the step would have found something else there
        if is_interrupt(error):
            raise
        return number, MISSING
    return [values[ref.name] for ref in wanted]
