# mypy: disable-error-code="untyped-decorator"
"""Simulates a rope that swings from a nail, eagerly and with ``graphcap.captured``."""

import sys
import time
from collections.abc import Callable

import numpy as np
import warp as wp

import graphcap

wp.set_module_options({"enable_backward": False})

PARTICLES, SUBSTEPS, SWEEPS = 64, 5, 4
WARMUP_FRAMES, TIMED_FRAMES = 60, 200


@wp.kernel
def predict(x: wp.array[wp.vec3], v: wp.array[wp.vec3], dt: float, guess: wp.array[wp.vec3]) -> None:
    i = wp.tid()
    guess[i] = x[i]
    if i > 0:
        guess[i] = x[i] + (v[i] + wp.vec3(0.0, 0.0, -9.81) * dt) * dt


@wp.kernel
def tighten(x: wp.array[wp.vec3], parity: int, length: float) -> None:
    """Restore the length of every other link, so that no two threads share a particle."""
    i = 2 * wp.tid() + parity
    if i + 1 < x.shape[0]:
        link = x[i + 1] - x[i]
        excess = link - wp.normalize(link) * length
        share = wp.where(i == 0, 0.0, 0.5)
        x[i] = x[i] + excess * share
        x[i + 1] = x[i + 1] - excess * (1.0 - share)


@wp.kernel
def update_velocity(before: wp.array[wp.vec3], after: wp.array[wp.vec3], dt: float, v: wp.array[wp.vec3]) -> None:
    i = wp.tid()
    v[i] = (after[i] - before[i]) * (0.999 / dt)


class Rope:
    def __init__(self) -> None:
        self.length, self.dt, self.frame = 1.0 / PARTICLES, 1.0 / (240 * SUBSTEPS), 0
        self.x = wp.array([(i * self.length, 0.0, 0.0) for i in range(PARTICLES)], dtype=wp.vec3)
        self.x_next, self.v = wp.zeros_like(self.x), wp.zeros_like(self.x)

    def step(self) -> None:
        for _ in range(SUBSTEPS):
            wp.launch(predict, PARTICLES, [self.x, self.v, self.dt], [self.x_next])
            for sweep in range(2 * SWEEPS):
                wp.launch(tighten, PARTICLES // 2, [self.x_next, sweep % 2, self.length])
            wp.launch(update_velocity, PARTICLES, [self.x, self.x_next, self.dt], [self.v])
            self.x, self.x_next = self.x_next, self.x
        self.frame += 1


def seconds_per_frame(step: Callable[[], None]) -> float:
    for _ in range(WARMUP_FRAMES):
        step()
    wp.synchronize_device()
    start = time.perf_counter()
    for _ in range(TIMED_FRAMES):
        step()
    wp.synchronize_device()
    return (time.perf_counter() - start) / TIMED_FRAMES


if __name__ == "__main__":
    wp.config.log_level = wp.LOG_WARNING
    device = wp.get_device()
    print(
        f"A rope of {PARTICLES} particles, {SUBSTEPS * (2 * SWEEPS + 2)} launches a frame, on {device} ({device.name})"
    )
    plain, graphed = Rope(), Rope()
    step = graphcap.captured(stage="rope")(graphed.step)
    eager, captured = seconds_per_frame(plain.step), seconds_per_frame(step)
    equal = plain.frame == graphed.frame and all(
        np.array_equal(ours.numpy(), theirs.numpy()) for ours, theirs in ((graphed.x, plain.x), (graphed.v, plain.v))
    )
    print(f"eager     {eager * 1e6:8.1f} us a frame")
    print(f"captured  {captured * 1e6:8.1f} us a frame, {eager / captured:.1f} times as fast")
    print(f"results after {plain.frame} frames: {'equal' if equal else 'DIFFERENT'}")
    sys.exit(0 if equal else 1)
