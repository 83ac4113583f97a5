"""Examples of Newton and warp.fem, unedited, with the decorator where they capture by hand or on their steps."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("newton")
examples = pytest.importorskip("examples")


@pytest.mark.parametrize(
    "name",
    [
        *("core.wave", "fem.convection_diffusion", "fem.shallow_water"),
        *("newton.basic_pendulum", "newton.basic_conveyor_forces", "newton.diffsim_ball"),
    ],
)
def test_an_example_replays_and_equals_eager(device, tmp_path, name):
    settings = json.dumps({"device": device.alias, "steps": 8, "seconds": 1, "timers": True})
    alone = {**os.environ, "TMPDIR": str(tmp_path)}  # with a lock of its own, it waits for no benchmark
    subprocess.run([sys.executable, examples.WORKER, name, tmp_path / "result.json", settings], env=alone, check=True)
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["verdict"] in ("bitwise", "within noise"), result
    assert (result["mode"], result["compared"] > 1) == ("replay", True), result
