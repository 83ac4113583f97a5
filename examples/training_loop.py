"""Trains a small torch classifier, plainly and on graphs, and compares the weights bit for bit.

    python examples/training_loop.py [--width 256] [--batch 512] [--steps 2000]

One decorator covers the whole update: dropout, the backward pass, clipping, AdamW and a learning-rate schedule. There
are no static buffers and no ``capturable=True``. It needs torch, and uses the GPU if there is one. On the CPU the
update replays too, but gains no speed.
"""

import argparse
import math
import sys
import time

import torch
from torch import nn

import graphcap

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ARMS = 3


def spiral(count):
    """Return noisy points on the arms of a spiral, and the arm of each."""
    arm, radius = torch.randint(ARMS, (count,), device=DEVICE), torch.rand(count, device=DEVICE)
    angle = 2 * math.pi * (arm / ARMS + radius) + 0.2 * torch.randn(count, device=DEVICE)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm


class Trainer:
    def __init__(self, width, steps):
        hidden = nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1)
        self.net = nn.Sequential(*hidden, nn.Linear(width, ARMS)).to(DEVICE)
        self.optimiser = torch.optim.AdamW(self.net.parameters(), lr=3e-3)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimiser, steps)

    @graphcap.captured
    def update(self, points, labels):
        self.optimiser.zero_grad()
        loss = nn.functional.cross_entropy(self.net(points), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)
        self.optimiser.step()
        self.schedule.step()
        return loss.detach()


def train(args):
    """Return the trainer, its first and last loss, and the time of an update in the second half of the run."""
    torch.manual_seed(0)
    trainer, losses = Trainer(args.width, args.steps), []
    batches = [spiral(args.batch) for _ in range(args.steps)]
    for half in (batches[: args.steps // 2], batches[args.steps // 2 :]):
        began = time.perf_counter()
        losses += [trainer.update(points, labels) for points, labels in half]
        if DEVICE == "cuda":
            torch.cuda.synchronize()
    return trainer, (losses[0].item(), losses[-1].item()), (time.perf_counter() - began) / len(half)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=256, help="of the hidden layers")
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()

    with graphcap.disabled():
        trainer, _, plain_seconds = train(args)
    expected = list(trainer.net.parameters())
    trainer, (first, last), seconds = train(args)

    is_equal = all(map(torch.equal, trainer.net.parameters(), expected))
    print(f"In {args.steps} updates on {DEVICE}, the loss went from {first:.3f} to {last:.3f}.")
    print(f"The weights {'equal' if is_equal else 'DIFFER FROM'} those of plain calls.")
    print(f"An update takes {plain_seconds * 1e3:.3f} ms plainly, and {seconds * 1e3:.3f} ms with graphcap.\n")
    print(graphcap.report())
    return 0 if is_equal else 1


if __name__ == "__main__":
    sys.exit(main())
