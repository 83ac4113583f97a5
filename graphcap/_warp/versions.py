"""All that graphcap does differently for different versions of Warp."""

import re
from typing import Any

import warp as wp

VERSION = tuple(map(int, re.findall(r"\d+", wp.__version__)[:2]))
OLDEST = (1, 17)

HAS_CPU_BLOCKS = VERSION >= (1, 18)
"""Before, a CPU kernel runs thread by thread whatever ``block_dim`` its launch names."""

UNRECORDED_ON_CPU = frozenset() if VERSION >= (1, 20) else frozenset({"wp_array_fill_host"})
"""Native functions that run at once, and only that once, while a CPU graph is being recorded."""


def hashers_of(kernel: wp.Kernel) -> list[Any]:
    """Those of its module's hashers, one for each block size, that have seen this kernel."""
    hashers = kernel.module.hashers.values()
    if VERSION >= (1, 18):
        return [hasher for hasher in hashers if kernel in hasher.kernel_hashes]
    return [hasher for hasher in hashers if kernel.hash in hasher.unique_kernels]


def determinism_error(module: Any) -> type[Exception]:
    """What a deterministic launch raises. The class of its own came with 1.19."""
    return getattr(module, "WarpDeterminismError", RuntimeError)


def has_synchronized(result: bool | None) -> bool:
    """Before 1.19, ``wp_cuda_stream_synchronize`` returns nothing."""
    return result is not False
