"""Under ``graphcap run``, this process becomes the program's, and says at its exit what graphcap did."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Sequence

from graphcap._cli import verification
from graphcap._cli.capture import Captures
from graphcap._cli.profiler import Profiler
from graphcap._cli.program import UsageError, UserProgram, execute
from graphcap._cli.suggest import suggestions
from graphcap._report.explain import advice_on
from graphcap._report.report import report
from graphcap._report.stats import select

Status = str | int | None


def run(
    program: UserProgram, spellings: Sequence[str] = (), verifies: bool = False, **vouched: Sequence[str]
) -> Status:
    """Run a program. If it succeeds, still return 1 for a difference, and 2 for a target that was not decorated."""
    captures = Captures(program, spellings, vouched)
    differences = verification.start() if verifies else []
    captures.install()
    status: Status = 1

    def finish(say: Callable[[str], None]) -> None:
        say(_report(bool(spellings)))
        if verifies:
            say(verification.verdict(report().stages, differences))
        captures.tell_of_unused()
        if differences and not status:  # it came in a thread or an exit handler, after the status was given
            os._exit(1)

    process = os.getpid()
    status = _execute_then(lambda: execute(program, captures.compile_main), finish)
    if not status and os.getpid() == process:
        status = 1 if differences else 2 if captures.has_failed else status
    return status


def suggest(program: UserProgram, command: Sequence[str]) -> Status:
    """Profile a program, and print what to capture. ``command`` has the words that start ``graphcap`` here."""
    os.environ["GRAPHCAP_DISABLE"] = "1"  # a replay would hide its launches
    profiler = Profiler()

    def profiled() -> Status:
        profiler.start()
        return execute(program)

    return _execute_then(profiled, lambda say: say(suggestions(profiler.stop(), program, command)))


def _report(has_targets: bool) -> str:
    table = report()
    advice = {row.stage: "\n  ".join(advice_on(select(row.stage))) for row in table.stages}
    parts = [str(table), *(f"Stage {name!r}\n  {text}" for name, text in advice.items() if text)]
    if has_targets and any("host=[" in text for text in advice.values()):
        parts.append("With --capture, write --host NAME for host=[NAME].")
    return "\n\n".join(parts)


def _execute_then(start: Callable[[], Status], finish: Callable[[Callable[[str], None]], None]) -> Status:
    """Run ``start``. Call ``finish``, with a function that prints, once all threads and exit handlers have ended."""
    process, first = os.getpid(), sys.stdout
    descriptor = os.dup(first.fileno())  # the program may close its output, or send it to a file

    def say(text: str) -> None:
        with contextlib.suppress(ValueError):
            first.flush()
        with open(descriptor, "w", encoding=first.encoding, errors="replace", closefd=False) as output:
            print(f"\n{text}", file=output)

    def at_exit() -> None:
        if os.getpid() == process:  # a forked child inherits the handler
            finish(say)

    atexit.register(at_exit)
    try:
        return start()
    except UsageError:
        atexit.unregister(at_exit)
        raise
