"""mjlab's environments, for the benchmarks and the tests."""

import contextlib
import io

import mjlab.tasks  # noqa: F401  (it registers them)
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks.registry import load_env_cfg

TASKS = {
    "go1": "Mjlab-Velocity-Flat-Unitree-Go1",
    "g1": "Mjlab-Velocity-Flat-Unitree-G1",
    "cartpole": "Mjlab-Cartpole-Balance",
}


def make(task, worlds, device):
    """An environment whose episodes end at different steps."""
    config = load_env_cfg(task)
    config.scene.num_envs, config.seed = worlds, 0
    with contextlib.redirect_stdout(io.StringIO()):
        env = ManagerBasedRlEnv(config, device=device)
        env.reset()
    env.episode_length_buf[:] = torch.randint_like(env.episode_length_buf, int(env.max_episode_length))
    return env
