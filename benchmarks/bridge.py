"""Host time of reading Warp data through WarpBridge and TorchArray: python benchmarks/bridge.py [device]."""

import argparse
import timeit
from types import SimpleNamespace

import torch
import warp as wp

from graphcap.torch import WarpBridge

STATEMENTS = {
    "cached attribute": "bridge.qpos",
    "nested attribute": "bridge.opt.gravity",
    "scalar attribute": "bridge.nq",
    "slice, TorchArray": "array[:, 1:]",
    "slice, plain tensor": "plain[:, 1:]",
    "add_, TorchArray": "array.add_(1.0)",
    "add_, plain tensor": "plain.add_(1.0)",
}


def _microseconds(statement: str, names: dict[str, object]) -> float:
    """The best of many short runs, which other processes disturb least."""
    number = 500
    return min(timeit.repeat(statement, globals=names, number=number, repeat=30)) / number * 1e6


def measure(device: wp.DeviceLike) -> dict[str, float]:
    """Host microseconds per statement."""
    device = wp.get_device(device)
    data = SimpleNamespace(
        nq=7,
        qpos=wp.zeros((16, 7), dtype=float, device=device),
        opt=SimpleNamespace(gravity=wp.zeros(1, dtype=wp.vec3, device=device)),
    )
    bridge = WarpBridge(data)
    names = {"bridge": bridge, "array": bridge.qpos, "plain": wp.to_torch(data.qpos)}
    times = {label: _microseconds(statement, names) for label, statement in STATEMENTS.items()}
    if device.is_cuda:
        wp.synchronize_device(device)
        with torch.cuda.stream(torch.cuda.Stream(device.ordinal)):
            times["add_, TorchArray, side stream"] = _microseconds("array.add_(1.0)", names)
        wp.synchronize_device(device)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", help="default: Warp's default device")
    for label, time in measure(parser.parse_args().device).items():
        print(f"{label:32}{time:8.2f} µs")


if __name__ == "__main__":
    main()
