"""Collectives and DistributedDataParallel in a stage, under torchrun: two ranks on the CPU, and one on a GPU."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

PROGRAM = """
import sys
import warnings

import torch
import torch.distributed as dist
import warp as wp
import stand_in_capturer
from support import plain
from training_support import Learner, launches_of

import graphcap

device = sys.argv[1]
wp.set_device(device)
if device == "cpu":
    stand_in_capturer.register()
dist.init_process_group("gloo" if device == "cpu" else "nccl")
rank = dist.get_rank()
warnings.simplefilter("error", graphcap.FallbackWarning)


def by_hand(learner):
    for weight in learner.net.parameters():
        dist.all_reduce(weight.grad, op=dist.ReduceOp.SUM)
        weight.grad /= dist.get_world_size()


def history(decorate, wraps):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    learner, flag, seen = Learner(device, net=net), torch.zeros((), device=device), []
    ids = None if device == "cpu" else [0]
    model = torch.nn.parallel.DistributedDataParallel(net, device_ids=ids) if wraps else net

    @decorate
    def step(batch):
        learner.optimiser.zero_grad()
        loss = model(batch).square().mean()
        if flag.item():  # each rank leaves its plan on other calls
            loss = loss * 2
        loss.backward()
        wraps or by_hand(learner)
        learner.optimiser.step()
        total = loss.detach().clone()
        dist.all_reduce(total, group=dist.group.WORLD)
        return total

    for number in range(50):
        flag.fill_(number > 12 and number % (7 + rank) == 0)
        if number == 20 and rank and decorate is graphcap.captured:
            graphcap.invalidate(step)
        seen.append(plain([step(learner.batch(number + 100 * rank)), learner.tolist()]))
    return seen, step


for wraps in (False, True):
    (expected, _), (seen, step) = history(lambda step: step, wraps), history(graphcap.captured, wraps)
    assert seen == expected
    assert graphcap.stats(step).replays >= 40 and launches_of(step)[1] >= 10, str(graphcap.explain(step))
dist.destroy_process_group()
"""


def test_ranks_that_capture_on_different_calls_stay_in_step(device, tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    with socket.create_server(("127.0.0.1", 0)) as free:
        ranks = [f"--nproc-per-node={1 + device.is_cpu}", f"--master-port={free.getsockname()[1]}"]
    ranks += ["--local-addr=127.0.0.1", "--master-addr=127.0.0.1"]
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parents[1]), *sys.path])
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *ranks, script, device.alias],
        env=os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
