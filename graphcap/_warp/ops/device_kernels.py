# mypy: disable-error-code="untyped-decorator,no-untyped-def,valid-type"
"""The few kernels that graphcap itself puts in graphs.

Fills and copies become kernels because a kernel node can be patched to any size, and several can share one node.
"""

import functools
import struct
from collections.abc import Sequence

import warp as wp

from graphcap._ir.ops import Op
from graphcap._warp import internals
from graphcap._warp.ops.basic import Copy, Fill, WideFill
from graphcap._warp.ops.kernels import Kernel

MOST_MOVES = 8
LONGEST_PATTERN = 64
PAGE = 512
_BLOCK = 256
_BYTES_PER_BLOCK = 16 * _BLOCK
_PREAMBLE = 'extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned int);'

if not internals.differences:  # otherwise no kernel here is ever compiled
    # Every option that would otherwise come from wp.config, but those that describe the machine.
    wp.set_module_options(
        {
            # The snippets take blockIdx.x for the block. Without a grid stride, Warp folds a large grid into rows.
            "default_grid_stride": True,
            "deterministic": wp.DeterministicMode.NOT_GUARANTEED,
            "deterministic_max_records": 0,
            "mode": "release",
            "optimization_level": 3,
            "max_unroll": 16,
            **dict.fromkeys(("enable_backward", "lineinfo", "compile_time_trace"), False),
            **dict.fromkeys(("enable_mathdx_gemm", "enable_mathdx_solver", "enable_mathdx_fft"), False),
            "extra_build_options": internals.ModuleBuildOptions(extra_cuda_preamble=_PREAMBLE),
        }
    )

# Five words a move: destination, bytes, source (0 for a fill), eight bytes of pattern, and its first block.
_Moves = wp.types.vector(5 * MOST_MOVES, wp.uint64)
_Pattern = wp.types.vector(LONGEST_PATTERN, wp.uint8)

# Each snippet also runs on the CPU, where the tests' stand-in for the driver calls it thread by thread.
_PLACE = f"""
    using namespace wp;
#if defined(__CUDA_ARCH__)
    const uint64 block = blockIdx.x, thread = threadIdx.x;
#else
    const uint64 block = tid / {_BLOCK}, thread = tid % {_BLOCK};
#endif
"""

_MOVE = f"""{_PLACE}
    uint64 to = 0, size = 0, from = 0, pattern = 0, first = 0;
    #pragma unroll
    for (int i = 0; i < 5 * {MOST_MOVES}; i += 5)
        if (moves.c[i + 1] && moves.c[i + 4] <= block) {{
            to = moves.c[i]; size = moves.c[i + 1]; from = moves.c[i + 2];
            pattern = moves.c[i + 3]; first = moves.c[i + 4];
        }}
    struct alignas(16) Wide {{ uint64 low, high; }};
    const uint64 start = (block - first) * {_BYTES_PER_BLOCK};
    const uint64 end = size < start + {_BYTES_PER_BLOCK} ? size : start + {_BYTES_PER_BLOCK};
    if (((to | from | end) & 15) == 0) {{
        const uint64 at = start + 16 * thread;
        if (at < end) *(Wide*)(to + at) = from ? *(const Wide*)(from + at) : Wide{{pattern, pattern}};
    }} else if (((to | from | end) & 3) == 0) {{
        for (uint64 at = start + 4 * thread; at < end; at += 4 * {_BLOCK})
            *(uint32*)(to + at) = from ? *(const uint32*)(from + at) : uint32(pattern >> 8 * (at & 7));
    }} else {{
        for (uint64 at = start + thread; at < end; at += {_BLOCK})
            *(uint8*)(to + at) = from ? *(const uint8*)(from + at) : uint8(pattern >> 8 * (at & 7));
    }}
"""

_TILE = f"""{_PLACE}
    const uint64 at = 4 * (block * {_BLOCK} + thread);
    for (uint64 i = at; i < at + 4 && i < size; ++i) *(uint8*)(to + i) = pattern.c[i % period];
"""

_GATHER = f"""
    const wp::uint32* page = (const wp::uint32*)((const wp::uint64*)pages)[tid / {PAGE // 4}];
    ((wp::uint32*)to)[tid] = page[tid % {PAGE // 4}];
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
#else  // a condition is the address of an int
    if (use & 1) *(int*)if_true = go;
    if (use & 2) *(int*)if_false = !go;
#endif
"""

_LATCH = """
    if (const int bad = *(const int*)status) {
        ((int*)words)[0] = bad;
        ((int*)words)[1] = number;
    }
"""


@wp.func_native(_LATCH)
def _latch(words: wp.uint64, number: int, status: wp.uint64): ...


@wp.func_native(_MOVE)
def _move(tid: int, moves: _Moves): ...


@wp.func_native(_TILE)
def _tile(tid: int, to: wp.uint64, size: wp.uint64, period: wp.uint32, pattern: _Pattern): ...


@wp.func_native(_GATHER)
def _gather(tid: int, to: wp.uint64, pages: wp.uint64): ...


@wp.func_native(_DECIDE)
def _decide(
    flag: wp.uint64, counter: wp.uint64, cap: int, again: int, if_true: wp.uint64, if_false: wp.uint64, use: int
): ...


@wp.kernel
def move(moves: _Moves):
    _move(wp.tid(), moves)


@wp.kernel
def tile(to: wp.uint64, size: wp.uint64, period: wp.uint32, pattern: _Pattern):
    _tile(wp.tid(), to, size, period, pattern)


@wp.kernel
def gather(to: wp.uint64, pages: wp.uint64):
    _gather(wp.tid(), to, pages)


@wp.kernel
def decide(
    flag: wp.uint64, counter: wp.uint64, cap: int, again: int, if_true: wp.uint64, if_false: wp.uint64, use: int
):
    _decide(flag, counter, cap, again, if_true, if_false, use)


@wp.kernel
def latch(words: wp.uint64, number: int, status: wp.uint64):
    _latch(words, number, status)


def block_dim_on(device: wp.Device) -> int:
    """Return the block size. With ``wp.config.enable_cpu_blocks``, a wider one on the CPU needs Warp's own launcher."""
    return _BLOCK if device.is_cuda else 1


@functools.cache
def _primitive(kernel: wp.Kernel, alias: str) -> Kernel:
    device = wp.get_device(alias)
    return Kernel(wp.Launch(kernel, device, block_dim=block_dim_on(device)))


def _launch(kernel: wp.Kernel, device: wp.Device, threads: int, arguments: bytes) -> Op:
    primitive = _primitive(kernel, device.alias)
    return Op(primitive, bytes(primitive.types[0]((threads,))) + arguments)


def is_move(op: Op) -> bool:
    """Return whether an op is a fill or copy that can share a node with others."""
    return isinstance(op.primitive, Fill | Copy) and not isinstance(op.primitive, WideFill)


def moves_op(ops: Sequence[Op]) -> Op:
    """Return one launch that does up to ``MOST_MOVES`` independent fills and copies, or one fill of any pattern."""
    device = ops[0].primitive.device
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


def gather_op(to: int, pages: wp.array) -> Op:
    """Return one launch that copies the pages at these addresses, one after the other."""
    return _launch(gather, pages.device, pages.size * PAGE // 4, struct.pack("QQ", to, pages.ptr))


def decide_op(op: Op, again: bool, if_true: int | None = None, if_false: int | None = None) -> Op:
    """Return the launch that sets a conditional's handles before its first pass or, with ``again``, after a pass."""
    flag, counter, cap = (*op.data, 0, 0)[:3]
    use = (if_true is not None) + 2 * (if_false is not None)
    arguments = struct.pack("<QQiiQQi", flag, counter, cap, again, if_true or 0, if_false or 0, use)
    return _launch(decide, op.primitive.device, 1, arguments)
