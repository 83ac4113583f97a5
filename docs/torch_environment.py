"""A reinforcement-learning environment as one stage: MuJoCo Warp physics, with rewards and a policy in torch.

    python docs/torch_environment.py                                  # one device
    torchrun --nproc-per-node 2 docs/torch_environment.py             # a process for each GPU

On CUDA the whole step is one graph. Warp's CPU graphs cannot hold torch ops, so there it warns and runs eagerly.
"""

import argparse
import os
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
    time: wp.array(dtype=float),
):
    world = wp.tid()
    if done[world]:
        for i in range(qpos.shape[1]):
            qpos[world, i] = start[i]
        for i in range(qvel.shape[1]):
            qvel[world, i] = 0.0
        time[world] = 0.0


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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.add_argument("--worlds", type=int, help="for each process; default: 4096 on a GPU, 4 on the CPU")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    on_gpu, distributed = not args.cpu and torch.cuda.is_available(), "RANK" in os.environ
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpu else "cpu"
    wp.set_device(device)
    if on_gpu:
        torch.cuda.set_device(device)
    if distributed:
        dist.init_process_group("nccl" if on_gpu else "gloo")

    env = Environment(args.worlds or (4096 if on_gpu else 4), seed=rank)
    action, total = torch.zeros(env.data.ctrl.shape, device=device), torch.zeros((), device=device)
    for _ in range(args.steps):
        action, _, reward, _ = env.step(action)
        total += reward.mean()

    if distributed:
        dist.all_reduce(total)
        dist.destroy_process_group()
    if rank == 0:
        print(f"mean reward {total.item() / (args.steps * processes):.6f} in {processes} process(es)")
        print(graphcap.stats("environment"))


if __name__ == "__main__":
    main()
