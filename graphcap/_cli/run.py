"""``graphcap run``: this process becomes the script's."""

import atexit
import builtins
import os
import sys
import types
from collections.abc import Sequence

from graphcap._report.report import report
from graphcap._stage import stage


def run_script(script: str, source: bytes, arguments: Sequence[str]) -> int:
    """Run ``source`` as ``python script arguments`` would. The report is printed when the process exits."""
    path = os.path.abspath(script)
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    # runpy would put the old __main__ back before the script's threads and exit handlers have run.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__file__=path, __builtins__=builtins, __cached__=None)
    stage.retained.append([])
    atexit.register(_print_report, os.getpid())
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - shown as Python would, without graphcap's frames
        frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _print_report(process: int) -> None:
    if os.getpid() == process:  # a forked child inherits the handler
        print(f"\n{report()}")
