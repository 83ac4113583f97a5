"""The few kernels that graphcap itself puts in graphs.

Fills and copies become kernels because a kernel node can be patched to any size, and several can share one node.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import warp as wp

from graphcap._backend.kernels import Kernel
from graphcap._backend.ops import Op
from graphcap._backend.runtime import Device

MOST_MOVES = 8
LONGEST_PATTERN = 64
_BLOCK = 256
_BYTES_PER_BLOCK = 16 * _BLOCK

wp.set_module_options(
    {
        "enable_backward": False,
        "extra_build_options": wp.ModuleBuildOptions(
            extra_cuda_preamble='extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned int);'
        ),
    }
)

# Five words a move: destination, bytes, source (0 for a fill), eight bytes of pattern, and its first block.
_Moves = wp.types.vector(5 * MOST_MOVES, wp.uint64)
_Pattern = wp.types.vector(LONGEST_PATTERN, wp.uint8)

_MOVE = f"""
#if defined(__CUDA_ARCH__)
    using namespace wp;
    uint64 to = 0, size = 0, from = 0, pattern = 0, first = 0;
    #pragma unroll
    for (int i = 0; i < 5 * {MOST_MOVES}; i += 5)
        if (moves.c[i + 1] && moves.c[i + 4] <= blockIdx.x) {{
            to = moves.c[i]; size = moves.c[i + 1]; from = moves.c[i + 2];
            pattern = moves.c[i + 3]; first = moves.c[i + 4];
        }}
    struct alignas(16) Wide {{ uint64 low, high; }};
    const uint64 start = (blockIdx.x - first) * {_BYTES_PER_BLOCK};
    const uint64 end = size < start + {_BYTES_PER_BLOCK} ? size : start + {_BYTES_PER_BLOCK};
    if (((to | from | end) & 15) == 0) {{
        const uint64 at = start + 16 * threadIdx.x;
        if (at < end) *(Wide*)(to + at) = from ? *(const Wide*)(from + at) : Wide{{pattern, pattern}};
    }} else if (((to | from | end) & 3) == 0) {{
        for (uint64 at = start + 4 * threadIdx.x; at < end; at += 4 * {_BLOCK})
            *(uint32*)(to + at) = from ? *(const uint32*)(from + at) : uint32(pattern >> 8 * (at & 7));
    }} else {{
        for (uint64 at = start + threadIdx.x; at < end; at += {_BLOCK})
            *(uint8*)(to + at) = from ? *(const uint8*)(from + at) : uint8(pattern >> 8 * (at & 7));
    }}
#endif
"""

_TILE = """
#if defined(__CUDA_ARCH__)
    using namespace wp;
    const uint64 at = 4 * (uint64(blockIdx.x) * blockDim.x + threadIdx.x);
    for (uint64 i = at; i < at + 4 && i < size; ++i) *(uint8*)(to + i) = pattern.c[i % period];
#endif
"""

# One kernel counts the pass, reads the flag and sets the node, so that a cap costs no extra launch.
_DECIDE = """
    bool go = !flag || *(const int*)flag != 0;
    if (cap) {
        const int passes = again ? *(int*)counter + 1 : 0;
        *(int*)counter = passes;
        go = go && passes < cap;
    }
#if defined(__CUDA_ARCH__)
    if (use & 1) cudaGraphSetConditional(if_true, go);
    if (use & 2) cudaGraphSetConditional(if_false, !go);
#else
    ((int*)counter)[1] = go;
#endif
"""


@wp.func_native(_MOVE)  # type: ignore[untyped-decorator]
def _move(moves: _Moves):  # type: ignore[no-untyped-def,valid-type]
    ...


@wp.func_native(_TILE)  # type: ignore[untyped-decorator]
def _tile(to: wp.uint64, size: wp.uint64, period: wp.uint32, pattern: _Pattern):  # type: ignore[no-untyped-def,valid-type]
    ...


@wp.func_native(_DECIDE)  # type: ignore[untyped-decorator]
def _decide(  # type: ignore[no-untyped-def]
    flag: wp.uint64, counter: wp.uint64, cap: int, again: int, if_true: wp.uint64, if_false: wp.uint64, use: int
): ...


@wp.kernel  # type: ignore[untyped-decorator]
def move(moves: _Moves):  # type: ignore[no-untyped-def,valid-type]
    _move(moves)


@wp.kernel  # type: ignore[untyped-decorator]
def tile(to: wp.uint64, size: wp.uint64, period: wp.uint32, pattern: _Pattern):  # type: ignore[no-untyped-def,valid-type]
    _tile(to, size, period, pattern)


@wp.kernel  # type: ignore[untyped-decorator]
def decide(  # type: ignore[no-untyped-def]
    flag: wp.uint64, counter: wp.uint64, cap: int, again: int, if_true: wp.uint64, if_false: wp.uint64, use: int
):
    _decide(flag, counter, cap, again, if_true, if_false, use)


@functools.cache
def _site(kernel: Any, alias: str) -> Kernel:
    return Kernel(wp.Launch(kernel, wp.get_device(alias), block_dim=_BLOCK))


def _launch(kernel: Any, device: Device, threads: int, arguments: bytes) -> Op:
    site = _site(kernel, device.alias)
    return Op(site, bytes(site.types[0]((threads,))) + arguments)


def is_move(op: Op) -> bool:
    """Whether a fill or copy can share a node with others."""
    source = op.data[2]
    return isinstance(source, int) or 8 % len(source) == 0


def moves_op(ops: Sequence[Op]) -> Op:
    """One launch that does up to ``MOST_MOVES`` independent fills and copies, or a single fill of any pattern."""
    device = ops[0].site.device
    if not is_move(ops[0]):
        address, size, pattern = ops[0].data
        arguments = struct.pack(f"<QQI{LONGEST_PATTERN}s", address, size, len(pattern), pattern)
        return _launch(tile, device, -(-size // 4), arguments)
    words, blocks = b"", 0
    for op in ops:
        address, size, source = op.data
        copied = isinstance(source, int)
        pattern = b"" if copied else source * (8 // len(source))
        words += struct.pack("<QQQ8sQ", address, size, source if copied else 0, pattern, blocks)
        blocks += -(-size // _BYTES_PER_BLOCK)
    return _launch(move, device, blocks * _BLOCK, words.ljust(40 * MOST_MOVES, b"\0"))


def decide_op(op: Op, again: bool, if_true: int | None = None, if_false: int | None = None) -> Op:
    """The launch that sets a conditional's handles before its first pass, or after a pass (``again``)."""
    flag, counter, cap = (*op.data, 0, 0)[:3]
    use = (if_true is not None) + 2 * (if_false is not None)
    arguments = struct.pack("<QQiiQQi", flag, counter, cap, again, if_true or 0, if_false or 0, use)
    return _launch(decide, op.site.device, 1, arguments)
