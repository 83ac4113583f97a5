"""The ``graphcap`` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from graphcap._cli.doctor import doctor
from graphcap._cli.program import UsageError, prepare
from graphcap._cli.run import Status, run, suggest

# graphcap does not watch its own modules, so the demo runs as a script, like any user's code.
_DEMO = Path(__file__).parent / "_cli" / "demo.py"


def main(argv: Sequence[str] | None = None) -> Status:
    """Returns what to give to ``sys.exit``."""
    parser = argparse.ArgumentParser(prog="graphcap", description="CUDA graphs for unchanged Warp steps.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run a small simulation eagerly and captured, and compare the two")
    commands.add_parser("doctor", help="print versions, devices and what each supports")
    runner = commands.add_parser(
        "run",
        help="run a program as python would, then print the report",
        usage="%(prog)s [-h] [--suggest | [--capture TARGET]... [--host NAME]... [--trust NAME]... [--verify]] "
        "PROGRAM [args ...]",
        allow_abbrev=False,
    )
    runner.add_argument(
        "--capture",
        action="append",
        default=[],
        metavar="TARGET",
        help="decorate module:function or module:Class.method; the script is __main__; may be repeated",
    )
    for option in ("host", "trust"):
        effect = f"give the targets {option}=[NAME]; may be repeated"
        runner.add_argument(f"--{option}", action="append", default=[], metavar="NAME", help=effect)
    runner.add_argument("--verify", action="store_true", help="check every replay against eager execution")
    runner.add_argument("--suggest", action="store_true", help="profile the program, and name what to capture")
    runner.add_argument("-m", action="store_true", help="run a module, as python -m does")
    runner.add_argument("script", nargs=argparse.REMAINDER, help="script.py or, with -m, a module; then its arguments")
    given = parser.parse_args(argv)
    if given.command == "doctor":
        return doctor()
    if given.command == "demo":
        return run(prepare(str(_DEMO), []))
    words = given.script[1:] if given.script[:1] == ["--"] else given.script
    if not words:
        runner.error(f"name the {'module' if given.m else 'script'} to run")
    if given.suggest and (given.capture or given.verify):
        runner.error("--suggest profiles a plain run, so it does not go with --capture or --verify")
    if (given.trust or given.host) and not given.capture:
        runner.error(f"--{'host' if given.host else 'trust'} applies to the targets of --capture, so name one")
    if both := sorted({*given.trust} & {*given.host}):
        runner.error(f"{both[0]} is given with both --host and --trust: a replay either makes a call or skips it")
    try:
        program = prepare(words[0], words[1:], given.m)
        if given.suggest:
            return suggest(program, [sys.orig_argv[0], "-m", "graphcap"] if __name__ == "__main__" else ["graphcap"])
        return run(program, given.capture, given.verify, trust=given.trust, host=given.host)
    except UsageError as error:
        runner.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
