"""Simulates heat in a plate with an implicit Warp solver, plainly and on graphs.

    python examples/warp_solver.py [--cells 128] [--steps 200]

The step moves a source of heat by a clock, swaps buffers, and iterates until the solution has converged. ``@captured``
puts it on graphs, and ``@bounded_loop`` lets the device end the iteration, so that the host never waits for it.
It needs only graphcap, and uses the GPU if there is one.
"""

import argparse
import math
import sys
import time

import numpy as np
import warp as wp

import graphcap

wp.config.log_level = wp.LOG_WARNING
wp.set_module_options({"enable_backward": False})


@wp.kernel
def add_heat(temperature: wp.array2d(dtype=float), x: float, y: float, amount: float, out: wp.array2d(dtype=float)):
    i, j = wp.tid()
    offset = wp.vec2(float(i), float(j)) / float(out.shape[0]) - wp.vec2(x, y)
    out[i, j] = temperature[i, j] + amount * wp.exp(-100.0 * wp.length_sq(offset))


@wp.kernel
def jacobi_sweep(
    target: wp.array2d(dtype=float),
    guess: wp.array2d(dtype=float),
    coupling: float,
    tolerance: float,
    better: wp.array2d(dtype=float),
    active: wp.array(dtype=int),
):
    """Improve the inner cells, and raise the flag if any of them still moves. The rim stays cold."""
    row, column = wp.tid()
    i, j = row + 1, column + 1
    neighbours = guess[i - 1, j] + guess[i + 1, j] + guess[i, j - 1] + guess[i, j + 1]
    value = (target[i, j] + coupling * neighbours) / (1.0 + 4.0 * coupling)
    better[i, j] = value
    if wp.abs(value - guess[i, j]) > tolerance:
        active[0] = 1


class Plate:
    def __init__(self, cells):
        self.cells, self.dt, self.diffusivity, self.tolerance, self.time = cells, 0.02, 0.005, 1e-5, 0.0
        self.temperature, self.spare, self.target = (wp.zeros((cells, cells), dtype=float) for _ in range(3))
        self.active = wp.zeros(1, dtype=int)

    @graphcap.captured
    def step(self):
        x, y = 0.5 + 0.25 * math.cos(self.time), 0.5 + 0.25 * math.sin(self.time)
        wp.launch(add_heat, self.target.shape, [self.temperature, x, y, 10.0 * self.dt], [self.target])
        self.active.fill_(1)
        self.solve()
        self.time += self.dt

    # The device decides how many groups of sweeps run, so each group must undo its own swaps: 4 is even.
    @graphcap.bounded_loop(200, active="self.active", check_every=4)
    def solve(self):
        """One sweep. A call repeats it until the flag stays down, and at most 200 times."""
        inner, coupling = (self.cells - 2, self.cells - 2), self.diffusivity * self.dt * self.cells**2
        self.active.zero_()
        inputs = [self.target, self.temperature, coupling, self.tolerance]
        wp.launch(jacobi_sweep, inner, inputs, [self.spare, self.active])
        self.temperature, self.spare = self.spare, self.temperature


def simulate(plate, steps):
    """Return the final temperatures, and the time of a step in the second half of the run."""
    for count in (steps // 2, steps - steps // 2):
        began = time.perf_counter()
        for _ in range(count):
            plate.step()
        wp.synchronize_device()
    return plate.temperature.numpy(), (time.perf_counter() - began) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cells", type=int, default=128, help="along each side of the plate")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    with graphcap.disabled():
        expected, plain_seconds = simulate(Plate(args.cells), args.steps)
    plate = Plate(args.cells)
    found, seconds = simulate(plate, args.steps)

    is_equal = np.array_equal(found, expected)
    print(f"After {args.steps} steps on {wp.get_device()}, the hottest cell is at {found.max():.4f}.")
    print(f"The temperatures {'equal' if is_equal else 'DIFFER FROM'} those of plain calls.")
    print(f"A step takes {plain_seconds * 1e3:.3f} ms plainly, and {seconds * 1e3:.3f} ms with graphcap.\n")
    print(graphcap.report())
    return 0 if is_equal else 1


if __name__ == "__main__":
    sys.exit(main())
