"""The updates of ``benchmarks/updates.py`` at small sizes, several of them in other people's libraries."""

import random
import warnings

import numpy as np
import pytest

import graphcap

torch = pytest.importorskip("torch")
updates = pytest.importorskip("updates")

LIBRARIES = {"molecular": "e3nn", "neural": "torchdiffeq", "stable": "stable_baselines3"}
LEAST_IN_GRAPHS = {updates.neural_ode: 0.7, updates.quasi_newton: 0}


def results_of(workload, device, wrap):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    step = workload(updates.Setup(str(device), wrap, is_small=True))
    return [step(number) for number in range(20 if device.is_cpu else 40)], step  # a GPU's graphs get to be fused


@pytest.mark.parametrize("workload", [*updates.AGAINST_HAND, *updates.AGAINST_PLAIN], ids=lambda each: each.__name__)
def test_graphs_serve_an_update_with_eagers_bits(torch, device, workload):
    stages = []

    def decorate(update):
        stages.append(graphcap.captured(update, strict=workload is not updates.quasi_newton))  # which waives the ledger
        return stages[0]

    has_threads = workload is not updates.physics_informed  # they decide the order of a second derivative's terms
    with warnings.catch_warnings(action="ignore"), torch.autograd.set_multithreading_enabled(has_threads):
        pytest.importorskip(LIBRARIES.get(workload.__name__.partition("_")[0], "torch"))
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            results_of(workload, device, lambda update: update)  # TorchScript tunes its kernels in its first calls
            expected, _ = results_of(workload, device, lambda update: update)
            found, _alive = results_of(workload, device, decorate)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert graphcap.stats(stages[0]).in_graphs >= LEAST_IN_GRAPHS.get(workload, 0.85), graphcap.explain(stages[0])
