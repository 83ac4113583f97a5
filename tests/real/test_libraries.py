"""The updates of ``benchmarks/frameworks.py`` at small sizes. None of their libraries knows of graphcap."""

import warnings

import pytest

import graphcap

torch = pytest.importorskip("torch")
updates = pytest.importorskip("updates")
frameworks = pytest.importorskip("frameworks")

CALLS = 16
MOST_CAPTURES = {frameworks.torchrl_sac: 1, frameworks.skrl_sac: 2, frameworks.skrl_ppo: 7}


@pytest.fixture(autouse=True)
def _without_their_warnings(monkeypatch):
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # importing Lightning replaces it
    with warnings.catch_warnings(action="ignore"):
        yield


def small_setup(device, wrap):
    torch.manual_seed(0)
    return updates.Setup(str(device), wrap, is_small=True)


def assert_served_by_graphs(stage, launches, calls, captures, counts=None):
    counts, explanation = counts or graphcap.stats(stage), graphcap.explain(stage)
    assert counts.captures <= captures, explanation
    assert counts.replays >= calls - 1 - captures, explanation
    assert counts.in_graphs >= 0.7, explanation
    assert launches


@pytest.mark.parametrize("workload", MOST_CAPTURES, ids=lambda each: each.__name__)
def test_graphs_serve_an_agents_update_with_eagers_bits(torch, device, launches, workload):
    pytest.importorskip("torchrl" if workload is frameworks.torchrl_sac else "skrl.agents.torch")
    stages, outcomes = [], []
    for wrap in (lambda update: update), (lambda update: stages.append(graphcap.captured(update)) or stages[0]):
        step = workload(small_setup(device, wrap))
        outcomes.append([step(number) for number in range(CALLS)])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert_served_by_graphs(stages[0], launches, CALLS, MOST_CAPTURES[workload])


def test_a_trainer_logs_the_same_metrics_from_a_replayed_step(torch, device, launches):
    pytest.importorskip("lightning")
    expected, *_ = frameworks.lightning_fit(small_setup(device, lambda step: step), CALLS, epochs=2)
    found, _, model = frameworks.lightning_fit(small_setup(device, graphcap.captured), CALLS, epochs=2)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert_served_by_graphs(model.training_step, launches, 2 * CALLS, captures=4, counts=model.counts)
