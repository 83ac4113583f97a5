"""A reinforcement-learning environment as one stage: MuJoCo Warp physics, with rewards, resets and a policy in torch.

    pip install mujoco-warp
    python examples/torch_environment.py [--worlds 4096] [--steps 100]
    torchrun --nproc-per-node 2 examples/torch_environment.py         # a process for each GPU

The step never reads back: worlds are reset under a mask, and the device skips the reset if none has ended. So on a GPU,
which it uses if there is one, the whole step is one graph. On the CPU the step replays too, but torch's calls are made
one by one between Warp's graphs.
"""

import argparse
import os
import time
from pathlib import Path
from types import SimpleNamespace

import mujoco
import mujoco_warp
import torch
import torch.distributed as dist
import warp as wp

import graphcap
from graphcap.torch import WarpBridge

HUMANOID = Path(mujoco_warp.__file__).parent / "test_data" / "humanoid" / "humanoid.xml"


@wp.kernel(enable_backward=False)
def reset_worlds(
    done: wp.array(dtype=bool),
    start: wp.array(dtype=float),
    qpos: wp.array2d(dtype=float),
    qvel: wp.array2d(dtype=float),
    clock: wp.array(dtype=float),
):
    world = wp.tid()
    if done[world]:
        for i in range(qpos.shape[1]):
            qpos[world, i] = start[i]
        for i in range(qvel.shape[1]):
            qvel[world, i] = 0.0
        clock[world] = 0.0


class Environment:
    """Humanoids that are rewarded for moving forward, and start again when they fall or their time is up."""

    def __init__(self, nworld, substeps=4, episode_seconds=2.0, seed=0):
        self.substeps, self.episode_seconds = substeps, episode_seconds
        model = mujoco.MjModel.from_xml_path(str(HUMANOID))
        self.m = mujoco_warp.put_model(model)
        self.m.opt.warn_overflow = 0
        self.d = mujoco_warp.make_data(model, nworld=nworld, nconmax=24, njmax=64)
        self.start = wp.array(model.qpos0, dtype=float)
        self.flags = SimpleNamespace(done=wp.zeros(nworld, dtype=bool), any_done=wp.zeros(1, dtype=int))
        self.data, self.episode = WarpBridge(self.d), WarpBridge(self.flags)

        torch.manual_seed(seed)
        layers = torch.nn.Linear(model.nq - 2 + model.nv, 64), torch.nn.Tanh(), torch.nn.Linear(64, model.nu)
        self.policy = torch.nn.Sequential(*layers).to(self.data.qpos.device).requires_grad_(False)
        self.data.qvel[:] = 0.1 * torch.randn(nworld, model.nv)
        self.data.time[:] = episode_seconds * torch.rand(nworld)  # so that episodes do not all end at once

    @graphcap.captured(stage="environment")
    def step(self, action):
        """Apply an action. Returns the policy's next action, the observation, the reward and which worlds ended."""
        data = self.data
        data.ctrl[:] = action.clamp(-1.0, 1.0)
        self.simulate()

        reward = 1.0 + data.qvel[:, 0] - 0.1 * action.square().sum(dim=1)
        done = (data.qpos[:, 2] < 0.8) | (data.time > self.episode_seconds)
        self.episode.done[:] = done
        self.episode.any_done[:] = done.any()
        self.reset_if_any()

        observation = torch.cat([data.qpos[:, 2:], 0.1 * data.qvel], dim=1)
        return self.policy(observation), observation, reward, done

    def simulate(self):
        for _ in range(self.substeps):
            mujoco_warp.step(self.m, self.d)

    def reset_if_any(self):
        graphcap.LaunchContext.for_call().skip_unless(self.flags.any_done, self.reset)

    def reset(self, ctx=None):
        d = self.d
        wp.launch(reset_worlds, dim=d.nworld, inputs=[self.flags.done, self.start], outputs=[d.qpos, d.qvel, d.time])


def roll_out(env, action, steps):
    """Return the policy's next action, the mean reward, and the time of a step."""
    total, began = torch.zeros((), device=action.device), time.perf_counter()
    for _ in range(steps):
        action, _, reward, _ = env.step(action)
        total += reward.mean()
    wp.synchronize_device()
    return action, total / steps, (time.perf_counter() - began) / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.add_argument("--worlds", type=int, help="for each process; default: 4096 on a GPU, 4 on the CPU")
    parser.add_argument("--steps", type=int, default=100, help="for the reward, and again for each timing")
    args = parser.parse_args()

    on_gpu, distributed = not args.cpu and torch.cuda.is_available(), "RANK" in os.environ
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpu else "cpu"
    wp.config.log_level = wp.LOG_WARNING
    wp.set_device(device)
    if on_gpu:
        torch.cuda.set_device(device)
    if distributed:
        dist.init_process_group("nccl" if on_gpu else "gloo")

    env = Environment(args.worlds or (4096 if on_gpu else 4), seed=rank)
    action, reward, _ = roll_out(env, torch.zeros(env.data.ctrl.shape, device=device), args.steps)
    action, _, seconds = roll_out(env, action, args.steps)
    report = graphcap.report()
    with graphcap.disabled():
        _, _, plain_seconds = roll_out(env, action, args.steps)

    if distributed:
        dist.all_reduce(reward)
        dist.destroy_process_group()
    if rank == 0:
        print(f"The mean reward is {reward.item() / processes:.6f} in {processes} process(es) on {device}.")
        print(f"A step takes {plain_seconds * 1e3:.2f} ms plainly, and {seconds * 1e3:.2f} ms with graphcap.\n")
        print(report)


if __name__ == "__main__":
    main()
