"""Trains mjlab's Go1 with rsl-rl, both unedited: ``python docs/mjlab_training.py``."""

import dataclasses

import mjlab.tasks  # noqa: F401  (it registers them)
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg
from mjlab.utils.torch import configure_torch_backends

import graphcap


def make_runner(task="Mjlab-Velocity-Flat-Unitree-Go1", worlds=4096, seed=0):
    device, config, agent = "cuda:0" if torch.cuda.is_available() else "cpu", load_env_cfg(task), load_rl_cfg(task)
    config.scene.num_envs, config.seed = worlds, seed
    env = RslRlVecEnvWrapper(ManagerBasedRlEnv(config, device=device), clip_actions=agent.clip_actions)
    return MjlabOnPolicyRunner(env, dataclasses.asdict(agent), device=device)


def decorate(runner):
    env, ppo = runner.env.unwrapped, runner.alg
    env.step = graphcap.captured(env.step)
    ppo.act = graphcap.captured(ppo.act)
    ppo.process_env_step = graphcap.captured(ppo.process_env_step)
    ppo.compute_returns = graphcap.captured(ppo.compute_returns)
    ppo.update = graphcap.captured(ppo.update)


if __name__ == "__main__":
    configure_torch_backends()
    runner = make_runner()
    decorate(runner)
    runner.learn(300, init_at_random_ep_len=True)
    print(graphcap.report())
