"""Time a warm borrow and release, in graphcap's store and in warp.fem's.

python benchmarks/borrow.py [device]
"""

import sys
import timeit

import warp as wp
import warp.fem

from graphcap.scratch import TemporaryStore

CALLS = 2000
ROUNDS = 15


def measure(device: wp.DeviceLike) -> dict[str, float]:
    """Microseconds per borrow and release: the best round, with the stores taking turns to share any noise."""
    device = wp.get_device(device)
    stores = {"graphcap": TemporaryStore(), "warp.fem": warp.fem.TemporaryStore()}
    best = dict.fromkeys(stores, float("inf"))
    for _ in range(ROUNDS):
        for name, store in stores.items():
            seconds = timeit.timeit(
                lambda store=store: store.borrow((1024,), wp.float32, device=device).release(), number=CALLS
            )
            best[name] = min(best[name], seconds / CALLS * 1e6)
    return best


def main() -> None:
    device = wp.get_device(sys.argv[1] if len(sys.argv) > 1 else None)
    for name, microseconds in measure(device).items():
        print(f"{device.alias} ({device.name})  {name:<9} {microseconds:6.2f} µs")


if __name__ == "__main__":
    main()
