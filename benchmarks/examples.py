"""Put @captured where each example of Warp and Newton captures by hand, or else on its step, and hold it against eager.

    python benchmarks/examples.py [name ...] [--device D] [--jobs N] [--json FILE]

Each example runs in a process of its own: twice eagerly, to learn how far eager differs from itself, once decorated,
and on a GPU with its own capture. With several jobs, the others wait while one is timed.
The exit status is 1 if any example differs, crashes or times out.
"""

import argparse
import concurrent.futures
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from example_steps import discover
from rich.console import Console
from rich.progress import track

WORKER = Path(__file__).with_name("example_trial.py")
SAMPLE = """basic_pendulum basic_shapes pyramid cable_twist cloth_hanging softbody_hanging tendon_pulley diffsim_ball
    diffsim_cloth diffsim_drone""".split()
"""These of Newton's examples cover rigid, soft and differentiable bodies, and compile in a fraction of the time."""
FAILURES = ("DIFFERS", "CRASHED", "TIMED OUT")


def run(name, args):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "result.json"
        settings = {key: getattr(args, key) for key in ("device", "steps", "seconds", "timers")}
        command = [sys.executable, "-X", "faulthandler", str(WORKER), name, str(report), json.dumps(settings)]
        limit = args.timeout * args.jobs  # it may have to wait for each of the others
        try:
            ended = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=limit)
        except subprocess.TimeoutExpired:
            return {"name": name, "verdict": "TIMED OUT", "reason": f"no result in {limit:g} s"}
        if ended.returncode == 0:
            return {"name": name, **json.loads(report.read_text())}
        reason = f"status {ended.returncode}: " + ended.stderr.strip().rpartition("\n")[2]
        return {"name": name, "verdict": "CRASHED", "reason": reason, "log": ended.stderr}


def table(results):
    lines = list(dict.fromkeys(result["hardware"] for result in results if "hardware" in result))
    width, variants = max(len(result["name"]) for result in results), ("eager", "hand", "graphcap")
    heads = " ".join(f"{variant + ' ms':>11}" for variant in variants)
    lines.append(f"{'example':<{width}} {'result':<12} {'mode':<7} {'on graphs':>9} {heads} {'slowest s':>9}")
    for result in results:
        line = f"{result['name']:<{width}} {result['verdict']:<12}"
        if times := result.get("microseconds"):
            line += f" {result['mode']:<7} {'{on_graphs}/{calls}'.format(**result):>9} "
            line += " ".join(f"{times[key] / 1e3:>11.3f}" if key in times else " " * 11 for key in variants)
            line += f" {result['slowest_call']:>9.2f}"
        lines.append(line.rstrip())
        lines += [f"    {result[key][:200]}" for key in ("difference", "reason") if result.get(key)]
    families = {result["name"].partition(".")[0] for result in results}
    for family in sorted(families) if len(families) > 1 else ():
        lines += ["", family, *summary([result for result in results if result["name"].startswith(f"{family}.")])]
    return "\n".join([*lines, "", *summary(results)])


def summary(results):
    tried = [result for result in results if result["verdict"] != "left out"]
    failed = sum(result["verdict"] in FAILURES for result in tried)
    replayed = sum(result.get("mode") == "replay" for result in tried)
    yield f"{len(tried) - failed} of {len(tried)} equal eager; {replayed} replay; {len(results) - len(tried)} left out"
    times = [result["microseconds"] for result in tried if "microseconds" in result]
    if slowest := [result["slowest_call"] for result in tried if "slowest_call" in result]:
        yield f"The slowest call took {max(slowest):.1f} s, where the target is 5"
    for other in ("hand", "eager"):
        if ratios := [time["graphcap"] / time[other] for time in times if other in time]:
            mean = statistics.geometric_mean(ratios)
            yield f"Time against {other}: geometric mean {mean:.2f}, worst {max(ratios):.2f}"
    if measured := [result for result in tried if "mebibytes" in result]:
        for title, values in (
            ("Seconds spent capturing", [result["capture_seconds"] for result in measured]),
            ("MiB held", [result["mebibytes"]["graphcap"] for result in measured]),
        ):
            yield f"{title}: median {statistics.median(values):.2f}, most {max(values):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="such as fluid, core.fluid, fem, newton or sample; default: all")
    parser.add_argument("--device", help="default: Warp's default device")
    parser.add_argument("--jobs", type=int, default=1, help="examples to compile and run at once")
    parser.add_argument("--steps", type=int, default=60, help="the most calls of each step")
    parser.add_argument("--seconds", type=float, default=2, help="a heavy step makes fewer calls, to take about this")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each example, compiling included")
    parser.add_argument("--no-timers", dest="timers", action="store_false", help="turn wp.ScopedTimer off")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    aliases = {name: {name, *name.split(".")} for name in discover()}
    for name in SAMPLE:
        aliases.get(f"newton.{name}", set()).add("sample")
    if unknown := set(args.names).difference(*aliases.values()):
        parser.error(f"no example {min(unknown)!r}; the examples are {', '.join(aliases)}")
    names = [name for name in aliases if not args.names or aliases[name] & set(args.names)]

    results, console = [], Console(stderr=True)
    random.Random(0).shuffle(names)  # neighbours would compile the same solver at the same time
    with concurrent.futures.ThreadPoolExecutor(args.jobs) as pool:
        finished = concurrent.futures.as_completed([pool.submit(run, name, args) for name in names])
        for future in track(finished, "Examples", len(names), console=console):
            results = sorted([*results, result := future.result()], key=lambda result: result["name"])
            if "log" in result:
                console.out(f"{result['name']}:\n{result['log'][-3000:]}", highlight=False)
            if args.json is not None:
                args.json.write_text(json.dumps(results, indent=1) + "\n")
    print(table(results))
    return any(result["verdict"] in FAILURES for result in results)


if __name__ == "__main__":
    sys.exit(main())
