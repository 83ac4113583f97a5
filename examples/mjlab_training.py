"""Trains a robot of mjlab's with rsl-rl's PPO, with the environment and the learner on graphs.

    pip install mjlab==1.6.0
    python examples/mjlab_training.py [--task TASK] [--worlds 4096] [--iterations 300] [--plain]

Neither library is edited: two subclasses decorate the five methods in which an iteration spends its time. The first
iterations are slower than plain ones, as each new combination of resets and pushes is traced. Compare the last ones
with those of ``--plain``. It uses the GPU if there is one; on the CPU, ask for a handful of worlds.
"""

import argparse
import dataclasses
import time

import mjlab.tasks  # noqa: F401  (it registers them)
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg
from mjlab.utils.torch import configure_torch_backends
from rsl_rl.algorithms import PPO

import graphcap

GO1 = "Mjlab-Velocity-Flat-Unitree-Go1"


class CapturedEnv(ManagerBasedRlEnv):
    step = graphcap.captured(ManagerBasedRlEnv.step)


class CapturedPPO(PPO):
    act = graphcap.captured(PPO.act)
    process_env_step = graphcap.captured(PPO.process_env_step)
    compute_returns = graphcap.captured(PPO.compute_returns)
    update = graphcap.captured(PPO.update)


def make_runner(task=GO1, worlds=4096, seed=0):
    """Return mjlab's runner as it ships."""
    device, config, agent = "cuda:0" if torch.cuda.is_available() else "cpu", load_env_cfg(task), load_rl_cfg(task)
    config.scene.num_envs, config.seed = worlds, seed
    env = RslRlVecEnvWrapper(ManagerBasedRlEnv(config, device=device), clip_actions=agent.clip_actions)
    return MjlabOnPolicyRunner(env, dataclasses.asdict(agent), device=device)


def decorate(runner):
    """Put this runner on graphs, and leave any other in the process as it is.

    To decorate all of them, write ``PPO.update = graphcap.captured(PPO.update)`` and so on in place of the subclasses.
    """
    runner.env.unwrapped.__class__, runner.alg.__class__ = CapturedEnv, CapturedPPO


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", default=GO1)
    parser.add_argument("--worlds", type=int, default=4096)
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--plain", action="store_true", help="train without graphcap, to compare the times")
    args = parser.parse_args()

    configure_torch_backends()
    runner = make_runner(args.task, args.worlds)
    if not args.plain:
        decorate(runner)
    for number in range(1, args.iterations + 1):
        began = time.perf_counter()
        runner.learn(1, init_at_random_ep_len=number == 1)
        reward = runner.alg.storage.rewards.mean().item()
        print(f"Iteration {number} on {runner.device}: {time.perf_counter() - began:.2f} s, mean reward {reward:.4f}")
    if not args.plain:
        print(f"\n{graphcap.report()}")


if __name__ == "__main__":
    main()
