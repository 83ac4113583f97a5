"""Correct programs in plain Warp, to tell compute-sanitizer's own findings from graphcap's.

loop      launches a graph with a capture_while, and frees its arrays once it has read them back
branches  the same for a graph with two branches
load      keeps the GPU busy, to be run beside one of the others
"""

import argparse
import gc
import time

import warp as wp

wp.set_module_options({"enable_backward": False})

PASSES = 50


@wp.kernel
def count(total: wp.array(dtype=int), active: wp.array(dtype=int)):
    total[0] += 1
    active[0] = wp.where(total[0] < PASSES, 1, 0)


def loop(seconds):
    total, active = wp.zeros(1, dtype=int), wp.zeros(1, dtype=int)
    wp.launch(count, 1, [total, active])
    wp.synchronize()
    with wp.ScopedCapture(force_module_load=False) as capture:
        total.zero_()
        active.fill_(1)
        wp.capture_while(active, lambda: wp.launch(count, 1, [total, active]))
    launch_and_check(capture.graph, total, seconds)


def branches(seconds):
    totals, flags = ([wp.zeros(1, dtype=int) for _ in range(2)] for _ in range(2))
    main, side = wp.get_stream(), wp.Stream()
    wp.launch(count, 1, [totals[0], flags[0]])
    wp.synchronize()
    with wp.ScopedCapture(force_module_load=False) as capture:
        for total in totals:
            total.zero_()
        side.wait_stream(main)
        for stream, total, active in zip((main, side), totals, flags, strict=True):
            for _ in range(PASSES):
                wp.launch(count, 1, [total, active], stream=stream)
        main.wait_stream(side)
    launch_and_check(capture.graph, totals[1], seconds)


def launch_and_check(graph, total, seconds):
    launches, end = 0, time.monotonic() + seconds
    while time.monotonic() < end:
        wp.capture_launch(graph)
        launches += 1
        if total.numpy()[0] != PASSES:
            raise SystemExit(f"launch {launches} went wrong")
    print(f"{launches} launches were right")


def load(seconds):
    memory, end = wp.empty(2**26, dtype=float), time.monotonic() + seconds
    while time.monotonic() < end:
        for _ in range(20):
            memory.fill_(1.0)
        wp.synchronize()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("role", choices=["loop", "branches", "load"])
    parser.add_argument("seconds", type=float)
    options = parser.parse_args()
    wp.config.log_level = wp.LOG_WARNING
    {"loop": loop, "branches": branches, "load": load}[options.role](options.seconds)
    gc.collect()
    wp.synchronize()
