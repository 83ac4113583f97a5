"""Stable-Baselines3 saves an agent's attributes one by one, and loads them into a new agent."""

import warnings

import pytest

import graphcap

sb3 = pytest.importorskip("stable_baselines3")


def trained_after_loading(torch, device, path, decorate):
    """Return an agent that was trained, saved, loaded and trained again, and its weights as they were loaded."""
    settings = {"learning_starts": 4, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}}
    agent = sb3.SAC("MlpPolicy", "Pendulum-v1", seed=1, device=str(device), **settings)
    decorate(agent)
    agent.learn(8).save(path)
    loaded = sb3.SAC.load(path, env=agent.get_env(), device=str(device))
    before = torch.nn.utils.parameters_to_vector(loaded.policy.parameters())
    return loaded.learn(20), before


@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_loaded_agent_trains_its_own_weights(torch, device, tmp_path, monkeypatch, where):
    def decorate(agent):
        if where == "class":
            monkeypatch.setattr(sb3.SAC, "train", graphcap.captured(sb3.SAC.train))
        else:
            agent.train = graphcap.captured(agent.train)

    plain, _ = trained_after_loading(torch, device, tmp_path / "plain", lambda agent: None)
    with warnings.catch_warnings(action="ignore", category=graphcap.RecaptureWarning):
        ours, before = trained_after_loading(torch, device, tmp_path / "ours", decorate)
    expected, found = (torch.nn.utils.parameters_to_vector(agent.policy.parameters()) for agent in (plain, ours))
    assert torch.equal(found, expected)
    assert not torch.equal(found, before)
    assert graphcap.stats(ours.train).replays > 0
