import importlib.util
import os
import pathlib
import subprocess
import sys
import tomllib

import pytest
import warp as wp

pytest_plugins = ["pytester"]

ROOT = pathlib.Path(__file__).parents[2]
# An editable install that is older than the entry point does not know the module.
SPEC = importlib.util.find_spec("graphcap_pytest")
FOLDER = pathlib.Path(SPEC.origin).parent if SPEC else ROOT

STEPS = """
import pytest
import graphcap
from support import bump, flag, repeat, zeros

step = graphcap.captured(lambda x: bump(x), stage="shared")

def fall_back():
    x = zeros()
    loop = graphcap.bounded_loop(2, active=flag())(bump)
    with graphcap.unconditional():
        repeat(graphcap.captured(lambda: loop(x)), 3)

def recapture():
    for x in [zeros() for _ in range(4)]:
        repeat(step, 3, x)
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.syspathinsert(FOLDER)
    pytester.makeini("[pytest]\nfilterwarnings = default")

    def run(source, *options):
        pytester.makepyfile(STEPS + source)
        return pytester.runpytest_inprocess("-p", "graphcap_pytest", "--strict-markers", "-v", *options)

    return run


def test_the_entry_point_names_a_module_that_is_packaged():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert list(project["project"]["entry-points"]["pytest11"].values()) == project["tool"]["setuptools"]["py-modules"]


def test_a_project_without_graphcap_imports_nothing(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\ndef test():\n    assert {'warp', 'graphcap', 'graphcap_pytest'} & set(sys.modules) == "
        "{'graphcap_pytest'}"
    )
    env = {**os.environ, "PYTHONPATH": str(FOLDER), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "graphcap_pytest"]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "1 passed" in result.stdout, result.stdout + result.stderr


def test_the_fixture_goes_over_the_devices(run):
    result = run("""
def test_each(graphcap_device):
    assert zeros().device == graphcap_device

@pytest.mark.parametrize("graphcap_device", ["cpu"], indirect=True)
def test_chosen(graphcap_device):
    assert zeros().device.is_cpu
""")
    result.assert_outcomes(passed=len(wp.get_devices()) + 1)
    result.stdout.fnmatch_lines([f"*test_each?{device}? PASSED*" for device in wp.get_devices()])


def test_each_test_gets_new_stages_and_warnings(run):
    run("""
@pytest.mark.parametrize("again", range(2))
def test(again):
    assert (graphcap.stats(step).calls, graphcap.stats(step).graphs) == (0, 0)
    with pytest.warns(graphcap.RecaptureWarning):
        recapture()
    with pytest.warns(graphcap.FallbackWarning):
        fall_back()
""").assert_outcomes(passed=2)


@pytest.mark.parametrize(
    ("mark", "options", "failing"),
    [
        ("", [], []),
        ("", ["--graphcap-strict"], ["fall_back", "recapture"]),
        ("@pytest.mark.graphcap_strict", [], ["fall_back", "recapture"]),
        ("@pytest.mark.graphcap_strict(recapture=False)", [], ["fall_back"]),
        ("@pytest.mark.graphcap_strict(fallback=False)", ["--graphcap-strict"], ["recapture"]),
        ("@pytest.mark.filterwarnings('ignore::graphcap.FallbackWarning')", ["--graphcap-strict"], ["recapture"]),
    ],
)
def test_strictness(run, mark, options, failing):
    source = f"""
def replay():
    repeat(step, 4, zeros())

{mark}
@pytest.mark.parametrize("action", [fall_back, recapture, replay])
def test(action):
    action()
"""
    result = run(source, *options)
    result.assert_outcomes(passed=3 - len(failing), failed=len(failing))
    result.stdout.fnmatch_lines([f"*test?{name}? FAILED*" for name in failing])


def test_an_expected_warning_passes_when_strict(run):
    source = "def test():\n    with pytest.warns(graphcap.FallbackWarning):\n        fall_back()"
    run(source, "--graphcap-strict").assert_outcomes(passed=1)


def test_a_misspelt_keyword_is_refused(run):
    result = run("@pytest.mark.graphcap_strict(fallbacks=False)\ndef test(): pass")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*takes only the keywords fallback and recapture*"])
