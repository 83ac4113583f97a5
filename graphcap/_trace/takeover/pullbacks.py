"""Makes sealed calls of ``torch.func.vjp`` and of the function that it returns.

That function holds tensors which no trace sees. So the statement returns it on an empty tensor, a *token*, whose death
a trace does see. A graph can hold these calls if the token dies within its run.
"""

import types
from collections.abc import Callable
from typing import Any

from graphcap import _torch
from graphcap._cpython.bytecode import instruction_start
from graphcap._cpython.liveness import Running
from graphcap._ir.statements import CARRIED
from graphcap._trace.observer import is_entrance, traced


def with_a_token(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    torch = _torch.loaded()
    result, pullback, *rest = torch.func.vjp(*args, **kwargs)
    token = torch.empty(0, device=_torch.schemas.tensors_in(result)[0].device)
    setattr(token, CARRIED, pullback)
    return result, token, *rest


def pull_back(token: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(token, CARRIED)(*args, **kwargs)


@traced
def vjp(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    result, token, *rest = with_a_token(*args, **kwargs)
    return result, _function_for(token), *rest


@traced
def _function_for(token: Any) -> Callable[..., Any]:
    def wrapper(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        return pull_back(token, cotangents, retain_graph, create_graph)

    return wrapper


_WRAPPER = traced(_function_for(None)).__code__
_READ_BY_NAME = frozenset({"locals", "vars", "eval", "exec", "f_locals", "breakpoint"})
"""Code that mentions one of these may read a local variable that no instruction loads."""


def drop_unused(frame: types.FrameType | None) -> None:
    """Let go of the pullbacks in local variables that are never read again, so that their tokens die."""
    while frame is not None and not is_entrance(frame):
        offset = instruction_start(frame.f_code, frame.f_lasti)
        dead = Running(frame, offset, range(frame.f_code.co_nlocals, 0)).dead_slots()
        for slot in dead if _READ_BY_NAME.isdisjoint(frame.f_code.co_names) else ():
            if type(held := slot.get()) is types.FunctionType and held.__code__ is _WRAPPER:
                slot.replace(None)
        frame = frame.f_back
