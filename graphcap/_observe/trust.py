"""Whose Python the watcher follows, and whose it takes on trust: parts of Warp's, torch's and graphcap's own."""

import weakref
from types import CodeType, FrameType

from graphcap._backend import warp_api
from graphcap._backend.warp_api import Trust

_OWN_TRUST = {
    **dict.fromkeys(("_backend", "_control", "_launch", "_observe", "_stage"), Trust.FORWARDS_ARGUMENTS),
    **dict.fromkeys(("_memory", "scratch"), Trust.READS_ARGUMENTS),
}
_trust: "weakref.WeakKeyDictionary[CodeType, Trust]" = weakref.WeakKeyDictionary()


def trust_in(frame: FrameType) -> Trust:
    code = frame.f_code
    trust = _trust.get(code)
    if trust is None:
        module = frame.f_globals.get("__name__") or ""
        package, _, rest = module.partition(".")
        if module in ("enum", "graphcap.torch._array"):
            trust = Trust.FORWARDS_ARGUMENTS
        elif module.startswith(("torch._ops", "torch._library")):  # the dispatcher hears these calls
            trust = Trust.READS_ARGUMENTS if code.co_name == "__call__" else Trust.FORWARDS_ARGUMENTS
        elif package == "graphcap":
            trust = _OWN_TRUST.get(rest.partition(".")[0], Trust.TRACED)
        else:
            trust = warp_api.trust_in(module, code.co_qualname)
        _trust[code] = trust
    return trust
