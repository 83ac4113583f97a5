"""graphcap's pytest plugin.

pytest loads it for every project in the environment, and importing anything under ``graphcap`` imports Warp. So it
lives outside the package, and imports either only when a test has asked for it.
"""

import importlib
import sys
from collections.abc import Iterator
from typing import Any

import pytest

_WARNINGS = {"fallback": "FallbackWarning", "recapture": "RecaptureWarning"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("graphcap").addoption(
        "--graphcap-strict",
        action="store_true",
        help="fail any test in which graphcap warns of a fallback or recapture",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "graphcap_strict(fallback=True, recapture=True): fail the test if graphcap warns of a fallback or recapture",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "graphcap_device" in metafunc.fixturenames and not _chooses_devices(metafunc):
        aliases = [device.alias for device in importlib.import_module("warp").get_devices()]
        metafunc.parametrize("graphcap_device", aliases, indirect=True)


def _chooses_devices(metafunc: pytest.Metafunc) -> bool:
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        if "graphcap_device" in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return True
    return False


def pytest_itemcollected(item: pytest.Item) -> None:
    mark = item.get_closest_marker("graphcap_strict")
    if mark is None and not item.config.getoption("graphcap_strict"):
        return
    if mark is not None and (mark.args or mark.kwargs.keys() - _WARNINGS.keys()):
        raise pytest.UsageError(f"{item.nodeid}: graphcap_strict takes only the keywords fallback and recapture")
    for topic, category in _WARNINGS.items():
        if mark is None or mark.kwargs.get(topic, True):
            # First, so that a filterwarnings mark on the test itself wins.
            item.add_marker(pytest.mark.filterwarnings(f"error::graphcap.errors.{category}"), append=False)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    if "graphcap" in sys.modules:
        importlib.import_module("graphcap.testing").reset()


@pytest.fixture
def graphcap_device(request: pytest.FixtureRequest) -> Iterator[Any]:
    """A pytest fixture that runs a test once for each of Warp's devices, with that one as the default device.

    Choose the devices with ``@pytest.mark.parametrize("graphcap_device", ["cuda:0"], indirect=True)``. A CUDA device
    is skipped where there is no GPU.

    Yields:
        The ``wp.Device``.

    Examples:
        >>> import warp as wp
        >>> def test_arrays_are_on_the_device(graphcap_device):
        ...     assert wp.zeros(4).device == graphcap_device
        ...     print("passed on", graphcap_device)
        >>> with wp.ScopedDevice("cpu") as device:  # pytest does this for each device
        ...     test_arrays_are_on_the_device(device)
        passed on cpu
    """
    wp = importlib.import_module("warp")
    alias = getattr(request, "param", None)
    if str(alias).startswith("cuda") and not wp.is_cuda_available():
        pytest.skip("needs a GPU")
    with wp.ScopedDevice(wp.get_device(alias)) as device:
        yield device
