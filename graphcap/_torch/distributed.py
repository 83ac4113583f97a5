"""The calls of ``torch.distributed`` that a replay makes again. Each rank makes all of its own, once and in order."""

import sys
from typing import Any

_COLLECTIVES = frozenset(
    """all_reduce reduce broadcast all_gather all_gather_into_tensor gather scatter reduce_scatter reduce_scatter_tensor
    all_to_all all_to_all_single barrier send recv _broadcast_coalesced""".split()
)
_QUERIES = frozenset("get_rank get_world_size get_backend is_initialized".split())


def _is_listed(function: object, names: frozenset[str]) -> bool:
    name = getattr(function, "__name__", None)
    return type(name) is str and name in names and getattr(sys.modules.get("torch.distributed"), name, None) is function


def is_collective(function: object) -> bool:
    return _is_listed(function, _COLLECTIVES)


def is_query(function: object) -> bool:
    return _is_listed(function, _QUERIES)


def is_reducer(value: Any) -> bool:
    """Whether it is one of the two native objects of a ``DistributedDataParallel``."""
    cls = type(value)
    return cls.__name__ in ("Reducer", "Logger") and cls.__module__.startswith("torch.")
