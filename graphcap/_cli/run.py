"""``graphcap run``: this process becomes the program's, and says at its exit what graphcap did."""

import atexit
import os
import sys
from collections.abc import Callable, Sequence

from graphcap._cli import verification
from graphcap._cli.capture import Captures
from graphcap._cli.profiler import Profiler
from graphcap._cli.program import Program, UsageError, execute
from graphcap._cli.suggest import suggestions
from graphcap._report.explain import advice_on
from graphcap._report.report import report
from graphcap._report.stats import select

Status = str | int | None


def run(program: Program, spellings: Sequence[str] = (), verifies: bool = False) -> Status:
    """A program that succeeds still fails with 1 for a difference, and with 2 for a target that was not decorated."""
    captures = Captures(program, spellings)
    differences = verification.start() if verifies else []
    captures.install()
    status: Status = 1

    def finish() -> None:
        _print_report()
        if verifies:
            print(f"\n{verification.verdict(report().stages, differences)}")
        sys.stdout.flush()
        captures.tell_of_unused()
        if differences and not status:  # it came in a thread or an exit handler, after the status was given
            os._exit(1)

    process = os.getpid()
    status = _execute_then(lambda: execute(program, captures.compile_main), finish)
    if not status and os.getpid() == process:
        status = 1 if differences else 2 if captures.has_failed else status
    return status


def suggest(program: Program, command: Sequence[str]) -> Status:
    """``command``: the words that start ``graphcap`` here."""
    os.environ["GRAPHCAP_DISABLE"] = "1"  # a replay would hide its launches
    profiler = Profiler()

    def profiled() -> Status:
        profiler.start()
        return execute(program)

    return _execute_then(profiled, lambda: print(f"\n{suggestions(profiler.stop(), program, command)}"))


def _print_report() -> None:
    print(f"\n{(table := report())}")
    for row in table.stages:
        if lines := list(advice_on(select(row.stage))):
            print(f"\nStage {row.stage!r}", *lines, sep="\n  ")


def _execute_then(start: Callable[[], Status], finish: Callable[[], None]) -> Status:
    """``finish`` comes after the program's threads and exit handlers, however it ends."""
    process = os.getpid()

    def at_exit() -> None:
        if os.getpid() == process:  # a forked child inherits the handler
            finish()

    atexit.register(at_exit)
    try:
        return start()
    except UsageError:
        atexit.unregister(at_exit)
        raise
