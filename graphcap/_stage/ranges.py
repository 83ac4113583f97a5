"""Optional NVTX ranges, one for each call of a stage, to find it in Nsight."""

import contextlib
import importlib
from typing import Any

from graphcap._launch.scopes import is_set

_NOTHING = contextlib.nullcontext()
_ENABLED = is_set("GRAPHCAP_NVTX")


def enabled() -> bool:
    return _ENABLED


def range_for(name: str) -> Any:
    return importlib.import_module("nvtx").annotate(name, domain="graphcap") if _ENABLED else _NOTHING
