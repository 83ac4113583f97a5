"""Each program of ``examples/`` runs at a small size, with no download, and its stages replay."""

import importlib.util

import pytest
from example_support import EXAMPLES, replays_in, run_example

SMALL_RUNS = {
    "generate.py": ("torch transformers", "--random-layers=1 --tokens=8 --rounds=1"),
    "sb3_training.py": ("torch stable_baselines3", "--width=8 --batch=8 --steps=24"),
    "torch_environment.py": ("torch mujoco_warp", "--worlds=2 --steps=5"),
    "training_loop.py": ("torch", "--width=16 --batch=32 --steps=20"),
    "warp_solver.py": ("", "--cells=32 --steps=20"),
}
"""For each program: the packages that it needs, and its arguments."""

NEEDS_MJLAB = "mjlab_training.py"
"""mjlab has an environment of its own in CI, where ``tests/real/test_rl_tasks.py`` runs this one."""

PROGRAMS = sorted(path.name for path in EXAMPLES.glob("*.py"))


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != NEEDS_MJLAB])
def test_the_example_runs_and_replays(device, name):
    assert name in SMALL_RUNS, "give the new example a row in SMALL_RUNS"
    packages, arguments = (words.split() for words in SMALL_RUNS[name])
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        pytest.skip(f"needs {', '.join(missing)}")
    printed = run_example(name, device, *arguments)
    replays = replays_in(printed)
    assert replays and all(replays.values()), printed


def test_the_index_lists_each_example():
    index = (EXAMPLES / "README.md").read_text(encoding="utf-8")
    assert sorted([*SMALL_RUNS, NEEDS_MJLAB]) == PROGRAMS
    assert [name for name in PROGRAMS if f"]({name})" not in index] == []
