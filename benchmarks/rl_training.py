"""The runner of ``examples/mjlab_training.py``, stock or decorated, for the benchmarks and the tests."""

import contextlib
import io
import runpy
from pathlib import Path

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "mjlab_training.py"))


def make(task, worlds, seed, decorates):
    with contextlib.redirect_stdout(io.StringIO()):
        runner = EXAMPLE["make_runner"](task, worlds, seed)
    if decorates:
        EXAMPLE["decorate"](runner)
    return runner
