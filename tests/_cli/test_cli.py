import json
import re
import subprocess
import sys
import textwrap

import pytest
import warp as wp

from graphcap.__main__ import main

STEPS = """
import sys
import warp as wp
import graphcap

def main():
    @graphcap.captured(stage="local")
    def step(x):
        x.fill_(1.0)

    x = wp.zeros(1)
    for _ in range(5):
        step(x)

main()
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments, script=None):
        if script is not None:
            (tmp_path / "folder").mkdir(exist_ok=True)
            (tmp_path / "folder" / "script.py").write_text(textwrap.dedent(script))
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, check=False)

    return run


def test_the_demo_replays_and_equals_eager(python):
    done = python("-m", "graphcap", "demo")
    assert done.returncode == 0, done.stderr
    assert f" on {wp.get_preferred_device()} " in done.stdout
    assert re.search(r"eager +[\d.]+ us.*\ncaptured +[\d.]+ us.*\nresults .*: equal", done.stdout)
    assert int(re.search(r"^rope +260 +\d+ +\d+ +(\d+)", done.stdout, re.MULTILINE)[1]) > 250
    assert "Warning" not in done.stderr


def test_the_demo_fails_when_the_results_differ(python):
    script = """
        import sys
        import graphcap
        from graphcap.__main__ import main

        graphcap.captured = lambda **_: lambda step: lambda: (step(), step.__self__.v.zero_())
        sys.exit(main(["demo"]))
    """
    done = python("folder/script.py", script=script)
    assert done.returncode == 1
    assert "DIFFERENT" in done.stdout


def test_a_script_sees_what_python_would_show_it(python):
    script = """
        import json, pickle, sys

        class Mine: ...

        pickle.dumps(Mine())
        print(json.dumps([__name__, __file__, __spec__, sys.argv, sys.path[0]]))
    """
    command = ("folder/script.py", "--help", "-x", "--", "two words")
    plain = python(*command, script=script)
    ours = python("-m", "graphcap", "run", *command)
    assert ours.returncode == 0, ours.stderr
    assert json.loads(ours.stdout.splitlines()[0]) == json.loads(plain.stdout)


@pytest.mark.parametrize(
    ("ending", "code", "said"),
    [("", 0, ""), ("sys.exit(3)", 3, ""), ("sys.exit('gave up')", 1, "gave up"), ("raise KeyboardInterrupt", 130, "")],
)
def test_the_exit_code_is_kept_and_local_stages_are_reported(python, ending, code, said):
    done = python("-m", "graphcap", "run", "folder/script.py", script=STEPS + ending)
    assert done.returncode == code
    assert said in done.stderr
    assert re.search(r"^local +5 +1 +1 +3 +0", done.stdout, re.MULTILINE)


@pytest.mark.parametrize("script", ["def f():\n    1 / 0\nf()", "def f(:"])
def test_a_traceback_is_that_of_python(python, script):
    plain = python("folder/script.py", script=script)
    ours = python("-m", "graphcap", "run", "folder/script.py")
    assert (ours.returncode, ours.stderr) == (1, plain.stderr)
    assert "no stages" in ours.stdout


def test_the_report_waits_for_threads(python):
    script = STEPS.removesuffix("main()\n") + textwrap.dedent("""
        import threading
        threading.Thread(target=lambda: (threading.main_thread().join(), main())).start()
    """)
    done = python("-m", "graphcap", "run", "folder/script.py", script=script)
    assert re.search(r"^local +5 +1 +1 +3 ", done.stdout, re.MULTILINE), done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["run", "missing.py"], "cannot open 'missing.py': No such file"), (["run"], "name the script"), ([], "required")],
)
def test_a_wrong_command_is_explained(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_the_doctor_trains_through_a_stage(torch, device, capsys, monkeypatch):
    assert main(["doctor"]) == 0
    assert f"A training update on {device} is replayed" in capsys.readouterr().out
    monkeypatch.setattr("graphcap._torch.training.backward._Backward.deliver", lambda *_: None)
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert f"A training update on {device} gives other weights" in output and ", not supported" in output


def test_the_doctor_lists_versions_and_devices(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "160")
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert re.search(rf"warp-lang +{re.escape(wp.__version__)}", output)
    assert re.search(r"^cpu .* yes +yes +yes +no", output, re.MULTILINE)
    for device in wp.get_cuda_devices():
        assert re.search(rf"^{device} .*sm_{device.arch} +yes +\w+ +yes +yes", output, re.MULTILINE)
