"""graphcap's own kernels compile for CUDA, which needs no GPU."""

import pytest
import warp as wp

from graphcap._ops import device_kernels


@pytest.mark.parametrize("arch", [75, 90])
def test_they_compile_to_ptx(tmp_path, arch):
    wp.compile_aot_module(device_kernels, arch=arch, module_dir=tmp_path, use_ptx=True)
    (ptx,) = [path.read_text() for path in tmp_path.glob("*.ptx")]
    assert all(f".entry {name}_" in ptx for name in ("move", "tile", "decide"))
    assert "cudaGraphSetConditional" in ptx
