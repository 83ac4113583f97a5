"""All that graphcap does differently for different versions of Warp."""

import re
from typing import Any

import warp as wp

VERSION = tuple(map(int, re.findall(r"\d+", wp.__version__)[:2]))
OLDEST = (1, 17)

HAS_CPU_BLOCKS = VERSION >= (1, 18)
"""Before 1.18, a CPU kernel runs thread by thread whatever ``block_dim`` its launch names."""

UNRECORDED_ON_CPU = frozenset() if VERSION >= (1, 20) else frozenset({"wp_array_fill_host"})
"""These native functions run at once, and only that once, while a CPU graph is being recorded."""


def hashers_of(kernel: wp.Kernel) -> list[Any]:
    """Return the hashers that have seen a kernel. Its module has one hasher for each block size."""
    hashers = kernel.module.hashers.values()
    if VERSION >= (1, 18):
        return [hasher for hasher in hashers if kernel in hasher.kernel_hashes]
    return [hasher for hasher in hashers if kernel.hash in hasher.unique_kernels]


def determinism_error(module: Any) -> type[Exception]:
    """Return the class of error that a deterministic launch raises. It has had one of its own since 1.19."""
    return getattr(module, "WarpDeterminismError", RuntimeError)


def has_synchronized(result: bool | None) -> bool:
    """Return whether ``wp_cuda_stream_synchronize`` has succeeded, given its result. Before 1.19 that is None."""
    return result is not False
