"""The RL environment of the examples, alone and in two processes. Run as a script, this file is one of the two."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import warnings
from datetime import timedelta

import pytest
import warp as wp

import graphcap

torch = pytest.importorskip("torch")
pytest.importorskip("mujoco_warp")

STEPS = 12
WORLDS = 4
ON_LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def environment():
    return pytest.importorskip("environment")


def roll_out(env, step, steps=STEPS):
    action, results = torch.zeros(env.data.ctrl.shape, device=env.data.ctrl.device), []
    for _ in range(steps):
        results.append(step(action))
        action = results[-1][0]
    return [torch.stack(column) for column in zip(*results, strict=True)]


def test_the_environment_equals_eager(device, environment):
    # Two worlds, in episodes of five steps, leave some steps with a reset and some without.
    ours, theirs = (environment.Environment(2, substeps=2, episode_seconds=0.045) for _ in range(2))
    expected = roll_out(theirs, environment.Plain(theirs).step)
    results = roll_out(ours, ours.step)

    tolerance = 0.0 if device.is_cpu else 1e-3  # on CUDA, contacts are summed in no fixed order
    torch.testing.assert_close(results, expected, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(wp.to_torch(ours.d.time), wp.to_torch(theirs.d.time), rtol=0, atol=0)
    resets = expected[-1].any(dim=1)
    assert resets[2:].any() and not resets[2:].all()
    stats = graphcap.stats(ours.step)
    if device.is_cuda:
        assert stats.replays >= 0.7 * STEPS, stats
        assert stats.graphs == 1
    else:
        assert stats.replays >= 0.5 * STEPS, stats


def test_torchrun_averages_the_reward_over_two_processes(environment):
    expected = 0.0
    with wp.ScopedDevice("cpu"):
        for rank in range(2):
            env = environment.Environment(WORLDS, seed=rank)
            expected += roll_out(env, environment.Plain(env).step, 3)[2].mean().item() / 2
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    example = [str(environment.EXAMPLE), "--cpu", f"--worlds={WORLDS}", "--steps=3"]
    command = [sys.executable, *torchrun, *address, *example]
    ended = subprocess.run(command, env=ON_LOOPBACK, capture_output=True, text=True, timeout=600)

    assert ended.returncode == 0, ended.stderr
    (reward,) = re.findall(r"mean reward is (\S+) in 2 process", ended.stdout)
    assert float(reward) == pytest.approx(expected, abs=1e-5)


def test_a_collective_inside_a_step_is_never_dropped(tmp_path):
    commands = [[sys.executable, __file__, str(rank), (tmp_path / "store").as_uri()] for rank in range(2)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(command, env=ON_LOOPBACK, **pipes)) for command in commands]
        for process in processes:
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=300) for process in processes]

    expected = 0.0
    for _ in range(STEPS):
        expected = (expected + 1) + (expected + 2) + 10
    for process, (printed, errors) in zip(processes, outputs, strict=True):
        assert process.returncode == 0, errors
        assert json.loads(printed.splitlines()[-1]) == {"value": expected, "warnings": []}


@wp.kernel(enable_backward=False)
def add(x: wp.array(dtype=float), amount: float):
    x[wp.tid()] += amount


def sum_between_launches(rank, store):
    wp.set_device("cpu")
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    x = wp.zeros(1, dtype=float)
    tensor = wp.to_torch(x)

    @graphcap.captured
    def step():
        wp.launch(add, dim=1, inputs=[x, rank + 1.0])
        torch.distributed.all_reduce(tensor)
        wp.launch(add, dim=1, inputs=[x, 10.0])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", graphcap.GraphcapWarning)
        for _ in range(STEPS):
            step()
    torch.distributed.destroy_process_group()
    said = [warning.category.__name__ for warning in caught if issubclass(warning.category, graphcap.GraphcapWarning)]
    print(json.dumps({"value": tensor.item(), "warnings": said}))


if __name__ == "__main__":
    sum_between_launches(int(sys.argv[1]), sys.argv[2])
