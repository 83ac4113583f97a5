"""Trains Stable-Baselines3's SAC on graphs, saves it, loads it and goes on training.

    pip install stable-baselines3
    python examples/sb3_training.py [--width 256] [--batch 256] [--steps 1500]

The library is not edited: one line decorates ``SAC.train``. As that is the class's method, the agent itself holds
nothing of graphcap's, and the loaded agent gets graphs of its own. The same run is made plainly, to compare the weights
and the time. It uses the GPU if there is one. On the CPU the update replays too, but gains no speed.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
from stable_baselines3 import SAC

import graphcap

SAC.train = graphcap.captured(SAC.train)


def train(args):
    """Return the agent that was loaded and trained further, and the time of one of its later steps."""
    options = {"batch_size": args.batch, "learning_starts": 10, "policy_kwargs": {"net_arch": [args.width] * 2}}
    agent = SAC("MlpPolicy", "Pendulum-v1", seed=0, **options).learn(args.steps)
    with tempfile.TemporaryDirectory() as folder:
        agent.save(Path(folder, "agent.zip"))
        agent.save_replay_buffer(Path(folder, "buffer.pkl"))
        loaded = SAC.load(Path(folder, "agent.zip"), env=agent.get_env())
        loaded.load_replay_buffer(Path(folder, "buffer.pkl"))
    for count in (args.steps // 2, args.steps - args.steps // 2):
        began = time.perf_counter()
        loaded.learn(count, reset_num_timesteps=False)
    return loaded, (time.perf_counter() - began) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=256, help="of the hidden layers")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--steps", type=int, default=1500, help="before saving, and again after loading")
    args = parser.parse_args()

    with graphcap.disabled():
        agent, plain_seconds = train(args)
    expected = list(agent.policy.parameters())
    agent, seconds = train(args)

    is_equal = all(map(torch.equal, agent.policy.parameters(), expected))
    counts = graphcap.stats(agent.train)
    print(f"The loaded agent made {counts.calls} updates on {agent.device}, of which {counts.replays} were replayed.")
    print(f"Its weights {'equal' if is_equal else 'DIFFER FROM'} those of plain calls.")
    print(f"Acting and updating take {plain_seconds * 1e3:.2f} ms plainly, and {seconds * 1e3:.2f} ms with graphcap.\n")
    print(graphcap.report())
    return 0 if is_equal else 1


if __name__ == "__main__":
    sys.exit(main())
