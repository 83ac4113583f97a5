"""Examples of Newton and warp.fem, unedited, with the decorator where they capture by hand or on their steps."""

import json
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
    files = (tmp_path / "result.json", tmp_path / "turns")
    subprocess.run([sys.executable, examples.WORKER, name, *files, settings], check=True)
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["verdict"] in ("bitwise", "within noise"), result
    assert (result["mode"], result["compared"] > 1) == ("replay", True), result
