import pytest
import warp as wp
from hypothesis import HealthCheck, settings

wp.config.log_level = wp.LOG_WARNING
settings.register_profile(
    "graphcap", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("graphcap")


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    """Each device in turn, as Warp's default device."""
    if request.param != "cpu" and not wp.is_cuda_available():
        pytest.skip("needs a GPU")
    with wp.ScopedDevice(request.param) as device:
        yield device


@pytest.fixture
def cuda():
    if not wp.is_cuda_available():
        pytest.skip("needs a GPU")
    with wp.ScopedDevice("cuda:0") as device:
        yield device
