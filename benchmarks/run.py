"""Measure graphcap against its targets, beside eager execution and hand-written capture.

    python benchmarks/run.py [topic | topic.benchmark ...] [--device D] [--quick] [--json FILE]

A target for a GPU is shown as a bare figure on the CPU. The exit status is 1 if a benchmark failed to run.
"""

import argparse
import dataclasses
import faulthandler
import gc
import importlib
import json
import multiprocessing
import sys
import time
import traceback
import warnings
from pathlib import Path

TOPICS = "overhead replay loops follow memory torch training fusion updates decoding costs".split()
"""Those with torch are last, so that the others are measured without it loaded."""


def work(pipe, args, seen):
    """Run the benchmarks that are not in ``seen``. Stops early where the next one needs a new process."""
    faulthandler.enable()
    wp, harness, graphcap = map(importlib.import_module, ("warp", "harness", "graphcap"))
    harness.silence_warp()
    warnings.simplefilter("ignore", graphcap.GraphcapWarning)  # each row shows its mode and reason
    wp.set_device(wp.get_device(args.device))
    bench, is_fresh = harness.Bench(wp.get_device(), args.quick), True
    pipe.send(("hardware", harness.hardware(bench.device)))
    for topic in dict.fromkeys(wanted.partition(".")[0] for wanted in args.topics):
        if topic in seen:
            continue
        pipe.send(("import", topic))
        for benchmark in importlib.import_module(f"topics.{topic}").BENCHMARKS:
            name = f"{topic}.{benchmark.__name__}"
            if name in seen or not {topic, name} & set(args.topics):
                continue
            if getattr(benchmark, "needs_fresh_process", False) and not is_fresh:
                pipe.send(("restart", None))
                return
            is_fresh = False
            pipe.send(("start", name))
            try:
                for row in benchmark(bench):
                    pipe.send(("row", {"benchmark": name, **dataclasses.asdict(row), "met": row.met}))
            except Exception as error:  # noqa: BLE001
                traceback.print_exc()
                pipe.send(("error", f"{type(error).__name__}: {error}"))
            gc.collect()
            if bench.device.is_capturing or not is_healthy(wp):
                pipe.send(("restart", None))
                return
    pipe.send(("done", None))


def is_healthy(wp):
    """Some CUDA errors spoil every later call in the process."""
    try:
        return wp.ones(1, dtype=int).numpy()[0] == 1
    except RuntimeError:
        return False


def supervise(args, results, seen):
    """Serve one worker process, so that a crash or a hang costs one benchmark. Returns whether work is left."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    worker = context.Process(target=work, args=(theirs, args, seen))
    worker.start()
    theirs.close()
    current = None
    try:
        while ours.poll(args.timeout):
            kind, content = ours.recv()
            if kind in ("done", "restart"):
                worker.join(20)
                return kind == "restart"
            if kind == "hardware":
                results["hardware"] = content
            elif kind == "import":
                current = content
            elif kind == "start":
                seen.add(current := content)
                print(f"[{time.monotonic() - args.began:4.0f} s] {current}", file=sys.stderr, flush=True)
            elif kind == "row":
                results["rows"].append(content)
                save(results, args.json)
            else:
                results["errors"][current] = content
        problem = f"no result in {args.timeout:g} s"
    except EOFError:
        worker.join(20)
        problem = f"the process ended with status {worker.exitcode}"
    finally:
        worker.kill()
    results["errors"][current or "start-up"] = problem
    seen.add(current)
    return current is not None


def save(results, path):
    if path is not None:
        path.write_text(json.dumps(results, indent=1) + "\n")


def figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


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
        if details := "; ".join(filter(None, (times and f"µs: {times}", row["note"][:200]))):
            lines.append(f"    {details}")
    lines += [f"FAILED {name}: {problem[:200]}" for name, problem in results["errors"].items()]
    verdicts = [row["met"] for row in rows]
    lines.append(f"\n{verdicts.count(True)} met, {verdicts.count(False)} missed, {len(results['errors'])} failed")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("topics", nargs="*", default=list(TOPICS), help=f"default: {' '.join(TOPICS)}")
    parser.add_argument("--device", help="default: Warp's default device")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that the benchmarks run")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    parser.add_argument("--timeout", type=float, default=300, help="seconds to wait for a row, compiling included")
    args = parser.parse_args()
    if unknown := [name for name in args.topics if name.partition(".")[0] not in TOPICS]:
        parser.error(f"no topic {unknown[0]!r}; the topics are {', '.join(TOPICS)}")
    args.began = time.monotonic()
    results, seen = {"hardware": "", "quick": args.quick, "rows": [], "errors": {}}, set()
    while supervise(args, results, seen):
        pass
    if not results["errors"]:
        results["errors"] = {name: "no such benchmark" for name in args.topics if "." in name and name not in seen}
    save(results, args.json)
    print(table(results))
    return bool(results["errors"])


if __name__ == "__main__":
    sys.exit(main())
