"""graphcap's own kernels compile for CUDA, which needs no GPU, and no setting of Warp's changes them."""

import pytest
import warp as wp
from support import run_python

from graphcap._warp.ops import device_kernels


@pytest.mark.parametrize("arch", [75, 90])
def test_they_compile_to_ptx(tmp_path, arch):
    wp.compile_aot_module(device_kernels, arch=arch, module_dir=tmp_path, use_ptx=True)
    (ptx,) = [path.read_text() for path in tmp_path.glob("*.ptx")]
    assert all(f".entry {name}_" in ptx for name in ("move", "tile", "gather", "decide", "latch"))
    assert "cudaGraphSetConditional" in ptx


OTHER_DEFAULTS = """
import warp as wp

config = wp.config
config.default_grid_stride, config.mode, config.optimization_level, config.max_unroll = False, "debug", 0, 1
config.deterministic, config.deterministic_max_records = wp.DeterministicMode.GPU_TO_GPU, 3
config.lineinfo = config.compile_time_trace = config.enable_cpu_blocks = True
config.enable_mathdx_gemm = config.enable_mathdx_solver = config.enable_mathdx_fft = False
"""


def test_other_defaults_give_the_same_module(tmp_path):
    source = """
        from graphcap._warp.ops import device_kernels
        print(device_kernels.move.module.get_module_hash(256).hex())
        """
    found = run_python(tmp_path, OTHER_DEFAULTS, source)
    assert found.split()[-1] == device_kernels.move.module.get_module_hash(256).hex()


def test_a_large_fill_is_whole_under_other_defaults(tmp_path, device):
    source = f"""
        import graphcap
        from graphcap._ir.ops import Op
        from graphcap._warp.ops.basic import Fill, primitive_of
        from graphcap._warp.ops.device_kernels import moves_op

        array = wp.empty(80_000_000, dtype=float, device="{device}")
        op = moves_op([Op(primitive_of(Fill, array.device), (array.ptr, array.capacity, b"0"))])
        assert op.primitive.grid(op.data)[1:] == (1, 1)
        assert array.device.is_cuda or op.primitive.block_dim == 1
        step = graphcap.captured(lambda: array.zero_())
        for _ in range(4):
            array.fill_(1.0)
            step()
            assert not array.numpy().any()
        print(graphcap.stats(step).replays)
        """
    assert run_python(tmp_path, OTHER_DEFAULTS, source).split()[-1] == "2"
