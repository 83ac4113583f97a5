"""Whose Python is traced, and whose is taken on trust: parts of Warp's, torch's and graphcap's own."""

import weakref
from types import CodeType, FrameType

from graphcap._warp.trusted import Trust, trust_in_warp

_READ_THEIR_ARGUMENTS = ("graphcap.scratch", "graphcap._context.temporary", "graphcap._context.pool")
_trust: "weakref.WeakKeyDictionary[CodeType, Trust]" = weakref.WeakKeyDictionary()


def trust_in(frame: FrameType) -> Trust:
    code = frame.f_code
    trust = _trust.get(code)
    if trust is None:
        module = frame.f_globals.get("__name__") or ""
        if module in _READ_THEIR_ARGUMENTS:
            trust = Trust.READS_ARGUMENTS
        elif module in ("enum", "graphcap.torch._array") or module.startswith("graphcap._"):
            trust = Trust.FORWARDS_ARGUMENTS
        elif module.startswith(("torch._ops", "torch._library")):  # the dispatcher hears these calls
            trust = Trust.READS_ARGUMENTS if code.co_name == "__call__" else Trust.FORWARDS_ARGUMENTS
        else:
            trust = trust_in_warp(module, code.co_qualname)
        _trust[code] = trust
    return trust
