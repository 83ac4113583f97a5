"""Runs the programs of ``examples/`` as a user would, and reads what they print."""

import os
import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, device, *arguments):
    """Return the output of a program that has succeeded on this device. For the CPU, any GPU is hidden from it."""
    kind = str(device).partition(":")[0]
    environment = {**os.environ, **({"CUDA_VISIBLE_DEVICES": "-1"} if kind == "cpu" else {})}
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f" on {kind}" in done.stdout, done.stdout
    return done.stdout


def replays_in(printed):
    """Return the count of replays for each stage in a printed report."""
    rows = re.findall(r"^(\S+)(?: +[\d,]+){3} +([\d,]+)(?: +[\d,]+){2} +\d+%", printed, re.MULTILINE)
    return {stage: int(replays.replace(",", "")) for stage, replays in rows}
