"""Accounts for context variables. Each is a place like any other, which a step may read, write and put back."""

import contextvars
import sys
from typing import Any

from graphcap._guards import places
from graphcap._guards.places import MISSING, Place
from graphcap._trace.access import Access

_RUN_UNTRACED = frozenset({*sys.stdlib_module_names, "numpy", "torch", "warp"})
"""Statements run the Python of these packages, which would miss a setting that a replay has not made."""
_OF_SDPA_KERNEL = "torch.nn.attention"
"""No op reads the variable that this module sets. Only ``varlen_attn`` does, in Python that is traced."""


def read(access: Access, variable: contextvars.ContextVar[Any]) -> Place:
    access.inputs.root(variable, f"the context variable {variable.name}")
    access.read_place(place := Place(variable, variable, places.IN_CONTEXT, False))
    return place


def may_write(access: Access, variable: contextvars.ContextVar[Any]) -> bool:
    """A conditional body is undone after its rehearsal, and no variable can be emptied without its token."""
    frame = access.inputs.frame
    module = "" if frame is None else str(frame.f_globals.get("__name__"))
    read(access, variable)  # a token shows the old value
    return (module == _OF_SDPA_KERNEL or module.partition(".")[0] not in _RUN_UNTRACED) and not access.journals


def may_reset(access: Access, variable: contextvars.ContextVar[Any], token: object) -> bool:
    """A token serves once, so a replay could not use up an older one."""
    is_own = type(token) is contextvars.Token and id(token) not in access.known and token.var is variable
    return is_own and may_write(access, variable)


def write(access: Access, variable: contextvars.ContextVar[Any], value: object) -> None:
    access.write(read(access, variable), value)


def reset(access: Access, variable: contextvars.ContextVar[Any], token: contextvars.Token[Any]) -> None:
    write(access, variable, MISSING if token.old_value is contextvars.Token.MISSING else token.old_value)
