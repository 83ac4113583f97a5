import re
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def write(tmp_path):
    """Writes files into the folder that commands run in: ``write({"pkg/sim.py": "..."})``."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())

    return write


@pytest.fixture
def plainly(tmp_path):
    def run(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, check=False)
        done.stderr = re.sub(r"(?m)^Warp CUDA (warning|error).*\n", "", done.stderr)  # it has found no driver
        return done

    return run


@pytest.fixture
def graphcap_run(plainly):
    return lambda *arguments: plainly("-m", "graphcap", "run", *arguments)
