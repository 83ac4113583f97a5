"""mjlab's environments, unedited, with one line added."""

import pytest
from example_support import replays_in, run_example

import graphcap

torch = pytest.importorskip("torch")
pytest.importorskip("mjlab")
rl_tasks = pytest.importorskip("rl_tasks")
rl_training = pytest.importorskip("rl_training")
records_of = pytest.importorskip("training_support").records_of

STEPS = 60


def roll_out(task, device, decorate):
    """Episodes end at steps 7, 15 (two of them) and 32, and so on one that has been replayed before."""
    env, actions, history = rl_tasks.make(task, 4, str(device)), torch.Generator().manual_seed(1), []
    env.episode_length_buf[:] = env.max_episode_length - torch.tensor([7, 15, 15, 32], device=env.device)
    env.step = decorate(env.step)
    for _ in range(STEPS):
        action = torch.rand(4, env.action_manager.total_action_dim, generator=actions).to(env.device)
        with torch.inference_mode():
            result = env.step(action * 2 - 1)
        random_state = torch.cuda.get_rng_state() if device.is_cuda else torch.get_rng_state()
        kept = (result, random_state, env.common_step_counter, env.episode_length_buf)
        history.append(repr(torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, kept)))
    return history, env


@pytest.mark.parametrize("task", ["Mjlab-Cartpole-Balance", "Mjlab-Velocity-Flat-Unitree-Go1"])
def test_a_step_equals_its_stock_twin_across_resets(device, task):
    if device.is_cuda and "Cartpole" not in task:
        pytest.skip("contacts are summed in no fixed order")
    roll_out(task, device, lambda step: step)  # TorchScript's first calls have other bits
    (ours, env), (theirs, _) = (roll_out(task, device, decorate) for decorate in (graphcap.captured, lambda step: step))
    for number, (mine, stock) in enumerate(zip(ours, theirs, strict=True)):
        assert mine == stock, f"step {number}"
    assert "Episode_Termination/time_out': 2" in ours[14]
    assert graphcap.stats(env.step).replays >= STEPS - 10


def training(decorates):
    runner, history = rl_training.make("Mjlab-Velocity-Flat-Unitree-Go1", 4, 0, decorates), []
    runner.alg.num_learning_epochs = 2
    for number in range(16):
        runner.learn(1, number == 0)
        weights = [*runner.alg.actor.parameters(), *runner.alg.critic.parameters()]
        held = [*weights, *(weight.grad for weight in weights), runner.alg.storage.rewards]
        history.append(([tensor.detach().numpy().tobytes() for tensor in held], runner.alg.learning_rate))
    return history, runner


@pytest.mark.usefixtures("torch")
def test_whole_training_iterations_equal_their_stock_twins(device, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the runner takes the GPU, where contacts are summed in no fixed order")
    monkeypatch.setattr("graphcap._ir.ledger.MOST_DEBT", 100)  # so short a run could not pay for all of its paths
    roll_out("Mjlab-Velocity-Flat-Unitree-Go1", device, lambda step: step)
    (ours, runner), (theirs, _) = training(True), training(False)
    assert [mine == stock for mine, stock in zip(ours, theirs, strict=True)] == [True] * len(ours)
    ppo = runner.alg
    for stage in (runner.env.unwrapped.step, ppo.act, ppo.process_env_step, ppo.compute_returns):
        assert graphcap.stats(stage).replays >= 0.8 * graphcap.stats(stage).calls
    assert graphcap.stats(ppo.update).replays >= 4 and graphcap.stats(ppo.update).in_graphs > 0.9
    assert max(record.launches for record in records_of(ppo.update)) > 2 * graphcap.stats(ppo.update).replays


def test_the_example_runs_and_replays(device):
    printed = run_example("mjlab_training.py", device, "--task=Mjlab-Cartpole-Balance", "--worlds=4", "--iterations=3")
    replays = replays_in(printed)
    assert len(replays) == 5, printed
    assert replays["ManagerBasedRlEnv.step"] and replays["PPO.act"], printed
