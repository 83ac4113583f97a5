"""Measure graphcap against its targets, beside eager execution, hand-written capture and torch.compile.

    python benchmarks/run.py [topic | topic.benchmark ...] [--jobs N] [--device D] [--quick] [--json FILE]

Each benchmark has a process of its own, and an empty cache of fused kernels. Several may import and compile at once,
but each is measured while the others are idle. A target for a GPU is shown as a bare figure on the CPU. The exit status
is 1 if a benchmark failed to run.
"""

import argparse
import concurrent.futures
import dataclasses
import faulthandler
import functools
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from turns import Turns

TOPICS = "simulation training decoding costs replay torch loops follow overhead memory".split()
WITH_MJLAB = ["rl_tasks", "rl_training"]
"""These need mjlab 1.6.0, whose pins differ from those of the other benchmarks."""


def benchmarks_of(topic):
    return {f"{topic}.{each.__name__}": each for each in importlib.import_module(f"topics.{topic}").BENCHMARKS}


def names_in(topic, send):
    send("names", list(benchmarks_of(topic)))


def measure(name, args, send):
    turns = Turns()

    def in_time(wait):
        """A hang costs one benchmark. Waiting for a turn is none."""
        faulthandler.cancel_dump_traceback_later()
        wait()
        faulthandler.dump_traceback_later(args.timeout, exit=True)

    @functools.cache
    def take_turn():
        in_time(turns.take)
        print(f"[{time.time() - args.began:4.0f} s] {name}", file=sys.stderr, flush=True)

    in_time(turns.share)
    wp, harness, graphcap = map(importlib.import_module, ("warp", "harness", "graphcap"))
    harness.silence_warp()
    warnings.simplefilter("ignore", graphcap.GraphcapWarning)  # each row shows its mode and reason
    wp.set_device(wp.get_device(args.device))
    benchmark = benchmarks_of(name.partition(".")[0])[name]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        importlib.import_module("graphcap._cuda.compiler").cache_folder = lambda: Path(empty)
        for row in benchmark(harness.Bench(wp.get_device(), args.quick, take_turn)):
            send("row", {"benchmark": name, **dataclasses.asdict(row), "met": row.met})
    send("hardware", harness.hardware(wp.get_device()))


def _serve(pipe, work, *given):
    faulthandler.enable()
    try:
        work(*given, lambda *message: pipe.send(message))
    except Exception as error:  # noqa: BLE001
        traceback.print_exc()
        pipe.send(("error", f"{type(error).__name__}: {error}"))
    sys.stdout.flush()
    os._exit(0)  # the next one's turn should not wait for the interpreter to tidy up


def in_a_process(work, *given):
    """Return what ``work(*given, send)`` has sent, as pairs of a kind and its content."""
    context, messages = multiprocessing.get_context("spawn"), []
    ours, theirs = context.Pipe(duplex=False)
    worker = context.Process(target=_serve, args=(theirs, work, *given))
    worker.start()
    theirs.close()
    try:
        while True:
            messages.append(ours.recv())
    except EOFError:
        worker.join()
    return messages + [("error", f"the process ended with status {worker.exitcode}")] * bool(worker.exitcode)


def run_all(args):
    results, names = {"hardware": "", "quick": args.quick, "rows": [], "errors": {}}, []

    def note(name, messages):
        for kind, content in messages:
            if kind == "names":
                names.extend(each for each in content if {name, each} & set(args.topics))
            elif kind == "row":
                results["rows"].append(content)
            elif kind == "hardware":
                results["hardware"] = content
            else:
                results["errors"][name] = content

    def save():
        if args.json is not None:
            args.json.write_text(json.dumps(results, indent=1) + "\n")

    with concurrent.futures.ThreadPoolExecutor(args.jobs) as pool:
        topics = list(dict.fromkeys(wanted.partition(".")[0] for wanted in args.topics))
        for topic, messages in zip(topics, pool.map(functools.partial(in_a_process, names_in), topics), strict=True):
            note(topic, messages)
        results["errors"] |= {name: "no such benchmark" for name in args.topics if "." in name and name not in names}
        for first in range(0, len(names), args.jobs):  # in waves, as each newcomer would hold up all the others
            wave = {pool.submit(in_a_process, measure, name, args): name for name in names[first : first + args.jobs]}
            for future in concurrent.futures.as_completed(wave):
                note(wave[future], future.result())
                save()
    results["rows"].sort(key=lambda row: names.index(row["benchmark"]))
    save()
    return results


def figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def words_for(start):
    seconds, calls, mebibytes, is_settled = start
    when = "settles in" if is_settled else "has NOT settled after"
    return f"graphcap {when} {seconds:.2g} s and {calls:,} calls, and holds {mebibytes:,.0f} MiB"


def table(results):
    rows = results["rows"]
    lines = [results["hardware"] + (" (--quick: the figures mean little)" if results["quick"] else "")]
    width, topic = max((len(row["name"]) for row in rows), default=0), None
    for row in rows:
        if topic != (topic := row["benchmark"].partition(".")[0]):
            lines.append(f"\n{topic}")
        target = "{} {:.3g}".format(*row["target"]) if row["target"] else ""
        verdict = {True: "met", False: "MISSED", None: ""}[row["met"]]
        measured = f"{figure(row['value']):>6} {row['unit']:<5}"
        lines.append(f" {row['name']:<{width}} {measured} {target:<7} {verdict:<6} {row['mode']}".rstrip())
        times = ", ".join(f"{name} {figure(value)}" for name, value in row["times"].items())
        if details := "; ".join(filter(None, (times and f"µs: {times}", row["note"][:250]))):
            lines.append(f"    {details}")
        if start := row["starts"].get("graphcap"):
            by_hand = row["starts"].get("hand")
            lines.append(f"    {words_for(start)}" + (f" (hand: {by_hand[2]:,.0f})" if by_hand else ""))
    lines += [f"FAILED {name}: {problem[:200]}" for name, problem in results["errors"].items()]
    verdicts = [row["met"] for row in rows]
    lines.append(f"\n{verdicts.count(True)} met, {verdicts.count(False)} missed, {len(results['errors'])} failed")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    listed = f"default: {' '.join(TOPICS)}; with mjlab also {' '.join(WITH_MJLAB)}"
    parser.add_argument("topics", nargs="*", default=list(TOPICS), help=listed)
    parser.add_argument("--jobs", type=int, default=1, help="benchmarks to prepare at once")
    parser.add_argument("--device", help="default: Warp's default device")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that the benchmarks run")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    parser.add_argument("--timeout", type=float, default=300, help="seconds to prepare a benchmark, and to measure it")
    args = parser.parse_args()
    if unknown := [name for name in args.topics if name.partition(".")[0] not in TOPICS + WITH_MJLAB]:
        parser.error(f"no topic {unknown[0]!r}; the topics are {', '.join(TOPICS + WITH_MJLAB)}")
    args.began = time.time()
    results = run_all(args)
    print(table(results))
    return bool(results["errors"])


if __name__ == "__main__":
    sys.exit(main())
