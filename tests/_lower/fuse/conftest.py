import pytest

from graphcap._cuda.generated import GeneratedKernels
from graphcap._lower import proving


@pytest.fixture
def trusting(device, torch, tier_2, monkeypatch):
    """Has the CPU use every spelling without a probe, as its own kernels round otherwise than a GPU's."""
    if device.is_cpu:
        monkeypatch.setattr(proving, "_verdicts", {})
        monkeypatch.setattr(proving, "kernels_for", lambda sample: [])
        monkeypatch.setattr(proving.Proving, "_agrees", lambda *_: True)


@pytest.fixture
def sources(monkeypatch):
    """Collects the source of each generated kernel that goes into a graph."""
    seen, add = set(), GeneratedKernels.add
    monkeypatch.setattr(GeneratedKernels, "add", lambda self, *args: seen.add(args[1]) or add(self, *args))
    return seen
