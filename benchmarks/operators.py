"""Run the samples of torch's own operator tests (OpInfo) through a stage, and compare the bits with plain calls.

    python benchmarks/operators.py [NAME ...] [--device D] [--samples N] [--jobs N]     # needs expecttest

The exit status is 1 if any sample differs or crashes.
"""

import argparse
import collections
import importlib
import itertools
import multiprocessing
import multiprocessing.connection
import sys
import warnings

GOOD = ("replayed", "not replayed", "eager does not repeat", "eager raises")


def bits(torch, tree):
    """A result as plain data. A NaN has no particular bits."""
    found = []
    for leaf in torch.utils._pytree.tree_leaves(tree):
        if isinstance(leaf, torch.Tensor):
            dense = leaf.detach().to_dense().resolve_conj().resolve_neg().cpu()
            layout = leaf.stride() if leaf.layout is torch.strided and leaf.numel() > 1 else None
            dense = torch.view_as_real(dense) if dense.is_complex() else dense
            dense = torch.where(dense.isnan(), torch.nan, dense.double()) if dense.is_floating_point() else dense
            leaf = leaf.dtype, leaf.shape, leaf.device, layout, hash(dense.numpy().tobytes())
        found.append(repr(leaf))
    return type(tree), found


def judge(torch, graphcap, info, sample):
    function = info.op
    given = [
        leaf
        for leaf in torch.utils._pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
        if isinstance(leaf, torch.Tensor)
    ]
    start = [tensor.clone() for tensor in given]

    def history(step):
        seen = []
        for number in range(4):
            for tensor, first in zip(given, start, strict=True):
                if tensor.layout is torch.strided and not torch.equal(tensor, first) and 0 not in tensor.stride():
                    tensor.copy_(first)
            if (
                number == 3
                and given
                and given[0].is_floating_point()
                and given[0].layout is torch.strided
                and 0 not in given[0].stride()
            ):
                given[0].mul_(0.5)  # a stale result must show
            torch.manual_seed(number)
            seen.append((bits(torch, step(sample.input, *sample.args, **sample.kwargs)), bits(torch, given)))
        return seen

    try:
        expected = history(function)
    except Exception:  # noqa: BLE001
        return "eager raises", ""
    step = graphcap.captured(lambda *args, **kwargs: function(*args, **kwargs))
    try:
        found = history(step)
    except Exception as error:  # noqa: BLE001
        return "RAISES", repr(error)[:200]
    if found != expected:
        is_steady = "empty" not in info.name and all(history(function) == expected for _ in range(6))
        return "DIFFERS" if is_steady else "eager does not repeat", ""
    counts = graphcap.stats(step)
    return ("replayed", "") if counts.replays else ("not replayed", counts.reason or "")


def work(pipe, args, start):
    """Every ``args.jobs``-th operator from ``start`` on."""
    warnings.simplefilter("ignore")
    torch, wp, graphcap = map(importlib.import_module, ("torch", "warp", "graphcap"))
    wp.config.log_level = wp.LOG_WARNING
    wp.set_device(args.device)
    # Its wrapper seeds each random op, which would rule out a replay. ``judge`` seeds outside the step.
    importlib.import_module("torch.testing._utils").wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    database = importlib.import_module("torch.testing._internal.common_methods_invocations").op_db
    for index in range(start, len(database), args.jobs):
        info = database[index]
        dtypes = info.supported_dtypes(torch.device(args.device).type)
        if dtypes and (not args.names or info.full_name in args.names):
            pipe.send((index, info.full_name, None))
            dtype = torch.float32 if torch.float32 in dtypes else min(dtypes, key=str)
            samples = list(itertools.islice(info.sample_inputs(args.device, dtype), 40))
            for sample in samples[:: max(len(samples) // args.samples, 1)][: args.samples]:
                pipe.send((index, info.full_name, judge(torch, graphcap, info, sample)))
    pipe.send(None)


def verdicts(args):
    """A worker that dies costs one operator."""
    context, running = multiprocessing.get_context("spawn"), {}

    def begin(start):
        ours, theirs = context.Pipe(duplex=False)
        context.Process(target=work, args=(theirs, args, start), daemon=True).start()
        running[ours] = None

    for start in range(args.jobs):
        begin(start)
    while running:
        for pipe in multiprocessing.connection.wait(list(running)):
            try:
                message = pipe.recv()
            except EOFError:
                if (last := running.pop(pipe)) is None:
                    raise SystemExit("a worker could not start") from None
                yield last[1], "CRASHES", ""
                begin(last[0] + args.jobs)
                continue
            running[pipe] = message
            if message is None:
                del running[pipe]
            elif message[2] is not None:
                yield message[1], *message[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="default: all operators")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--samples", type=int, default=4, help="the most samples of each operator")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--reasons", action="store_true", help="also say why a sample is not replayed")
    args = parser.parse_args()
    counts, names = collections.Counter(), set()
    for name, verdict, detail in verdicts(args):
        counts[verdict] += 1
        names.add(name)
        if verdict not in GOOD or (args.reasons and detail):
            print(f"{name}: {verdict} {detail}", flush=True)
    print(
        f"{counts.total()} samples of {len(names)} operators:", ", ".join(f"{n} {v}" for v, n in counts.most_common())
    )
    return any(verdict not in GOOD for verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
