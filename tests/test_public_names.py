"""A name that is listed here must keep working, so adding one is a decision."""

import importlib
import subprocess
import sys

import pytest

PUBLIC = {
    "graphcap": """
        captured GraphCache bounded_loop LaunchContext CaptureClass StreamPolicy register_stream_policy
        conditional unconditional lowering disabled verify stats explain report invalidate
        GraphcapError CaptureError NotCapturableError LoweringError SharedStageError VerificationError
        GraphcapWarning FallbackWarning RecaptureWarning RebindAfterCaptureWarning
    """,
    "graphcap.scratch": """
        Temporary TemporaryStore borrow_temporary borrow_temporary_like set_default_temporary_store
        capture_event synchronize_event
    """,
    "graphcap.dynamic": """
        dynamic_kernel dynamic_func dynamic_struct setup_dynamic_attributes
        argument_struct populate_argument_struct cached_arg_value
    """,
    "graphcap.torch": "TorchArray WarpBridge graph",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    if name == "graphcap.torch":
        pytest.importorskip("torch")
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert [public for public in module.__all__ if not callable(getattr(module, public, None))] == []


def test_importing_loads_neither_torch_nor_the_cuda_bindings(tmp_path):
    source = "import sys, graphcap, graphcap.scratch, graphcap.dynamic; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path, text=True).split()
    assert "graphcap" in loaded
    assert not {"torch", "cuda.bindings"} & set(loaded)
