"""The ``graphcap`` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from graphcap._cli.doctor import doctor
from graphcap._cli.run import run_script

# graphcap does not watch its own modules, so the demo runs as a script, like any user's code.
_DEMO = Path(__file__).parent / "_cli" / "demo.py"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="graphcap", description="CUDA graphs for unchanged Warp steps.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run a small simulation eagerly and captured, and compare the two")
    commands.add_parser("doctor", help="print versions, devices and what each supports")
    run = commands.add_parser(
        "run", help="run a script as python would, then print the report", usage="%(prog)s [-h] script.py [args ...]"
    )
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its own arguments")
    given = parser.parse_args(argv)
    if given.command == "doctor":
        return doctor()
    if given.command == "demo":
        return run_script(str(_DEMO), _DEMO.read_bytes(), [])
    if not given.script:
        run.error("name the script to run")
    script, *arguments = given.script
    try:
        source = Path(script).read_bytes()
    except OSError as error:
        run.error(f"cannot open {script!r}: {error.strerror}")
    return run_script(script, source, arguments)


if __name__ == "__main__":
    sys.exit(main())
