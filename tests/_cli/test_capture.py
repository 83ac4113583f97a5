"""``graphcap run --capture`` and ``--verify``, on whole programs."""

import py_compile
import re
import textwrap

import pytest

KERNEL = """
import warp as wp

@wp.kernel
def bump(x: wp.array(dtype=float), by: float):
    x[wp.tid()] += by

def launch(x, by=1.0):
    wp.launch(bump, dim=1, inputs=[x, by])
"""


@pytest.fixture(autouse=True)
def kernels(write):
    write({"kernels.py": KERNEL})


def capturing(*targets):
    return [word for target in targets for word in ("--capture", target)]


def replays(done):
    """By stage."""
    heading, *rows = done.stdout[done.stdout.rindex("\nstage ") + 1 :].split("\n\n")[0].splitlines()
    column = heading.split().index("replays")
    return {row.split()[0]: int(row.split()[column]) for row in rows if not row.startswith((" ", "*"))}


def test_every_kind_of_target_replays(write, graphcap_run, tmp_path):
    write(
        {
            "pkg/__init__.py": "print('pkg is imported')\nfrom .sim import Sim, exported",
            "pkg/sim.py": """
                '''Its docstring.'''
                from __future__ import annotations
                import dataclasses
                import graphcap
                from kernels import launch

                def free(x): launch(x)
                TABLE = [free]
                def exported(x): launch(x)

                @graphcap.captured(stage="own")
                def decorated(x): launch(x)

                def assigned(x): launch(x)
                assigned = graphcap.captured(assigned, stage="by_hand")

                class Base:
                    def inherited(self, x): launch(x)

                @dataclasses.dataclass
                class Sim(Base):
                    def step(self, x): self.__private(x)
                    def __private(self, x): launch(x)
                    def __call__(self, x): launch(x)
                    @staticmethod
                    def static(x): launch(x)
                    @classmethod
                    def of_class(cls, x): launch(x)
                    class Inner:
                        def step(self, x): launch(x)

                class Mixin(Base):
                    def inherited(self, x): launch(x, 100.0)
                class Diamond(Sim, Mixin): ...
            """,
            "compiled.py": "from kernels import launch\ndef step(x): launch(x)",
            "main.py": """
                print("main starts")
                import warp as wp
                from pkg.sim import *
                import pkg.sim
                from compiled import step

                x, sim, inner, diamond = wp.zeros(1), Sim(), Sim.Inner(), Diamond()
                for _ in range(7):
                    for each in TABLE[0], exported, decorated, assigned, step, sim, sim.step, sim.static, Sim.of_class:
                        each(x)
                    sim.inherited(x), inner.step(x), diamond.inherited(x)
                print(x.numpy(), pkg.sim.__doc__)
            """,
        }
    )
    py_compile.compile(tmp_path / "compiled.py", tmp_path / "compiled.pyc")
    (tmp_path / "compiled.py").unlink()
    methods = ["Sim.__private", "Sim.__call__", "Sim.static", "Sim.of_class", "Sim.inherited", "Sim.Inner.step"]
    names = ["free", "free", "decorated", "assigned", *methods]
    done = graphcap_run(*capturing(*(f"pkg.sim:{name}" for name in names), "pkg:exported", "compiled:step"), "main.py")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("main starts\npkg is imported\n")
    assert "[777.] Its docstring." in done.stdout
    stages = ["free", "exported", "own", "by_hand", "step", *methods]
    assert replays(done) == dict.fromkeys(stages, 3) | {"Sim.inherited": 6, "own": 5, "by_hand": 5}


SCRIPT = """\
# coding: utf-8
import pickle, sys
import warp as wp

@wp.kernel
def bump(x: wp.array(dtype=float)):
    x[wp.tid()] += 1.0  # é

class Sim:
    def step(self, x):
        wp.launch(bump, dim=1, inputs=[x])

if __name__ == "__main__":
    def step(x):
        wp.launch(bump, dim=1, inputs=[x])

    x, sim = wp.zeros(1), pickle.loads(pickle.dumps(Sim()))
    for _ in range(7):
        sim.step(x), step(x)
    assert pickle.loads(pickle.dumps(step)) is step
    names = sorted(set(globals()))
    print("saw", x.numpy(), sys.argv, sys.path[0], __file__, __package__, __spec__ and __spec__.name, names)
    sys.exit(7)
"""


@pytest.mark.parametrize(
    ("file", "command", "module"),
    [
        ("a folder/my-sim.py", ["./a folder/my-sim.py"], "my-sim"),
        ("pkg/sim.py", ["-m", "pkg.sim"], "pkg.sim"),
        ("pkg/__main__.py", ["-m", "pkg"], "pkg"),
    ],
)
def test_the_programs_own_functions_replay_and_it_sees_no_change(write, plainly, graphcap_run, file, command, module):
    write({file: b"\xef\xbb\xbf" + SCRIPT.replace("\n", "\r\n").encode()})
    command = [*command, "--capture", "x", "--ver", "-m", "--", "-h"]
    plain, ours = plainly(*command), graphcap_run(*capturing("__main__:Sim.step", f"{module}:step"), *command)
    assert (ours.returncode, ours.stderr) == (7, "")
    assert re.search("saw .*", ours.stdout)[0] == re.search(r"saw \[14.\].*", plain.stdout)[0]
    assert replays(ours) == {"Sim.step": 3, "step": 3}


def test_a_traceback_through_an_import_and_a_stage_is_that_of_python(write, plainly, graphcap_run):
    sim = """
        # coding: latin-1
        def step():
            raise KeyError("é")
        try:
            step()
        except KeyError as error:
            raise ValueError from error
    """
    write({"sim.py": textwrap.dedent(sim).encode("latin-1"), "main.py": "import sim"})
    ours = graphcap_run("--capture", "sim:step", "main.py")
    assert (ours.returncode, ours.stderr) == (1, plainly("main.py").stderr)


def test_a_module_that_is_imported_already_is_decorated(write, plainly):
    write(
        {
            "user.py": "from kernels import launch",
            "main.py": "import user, warp as wp\nx = wp.zeros(1)\nfor _ in range(7): user.launch(x)",
        }
    )
    done = plainly("-c", "import user, graphcap.__main__ as m; m.main('run --capture kernels:launch main.py'.split())")
    assert replays(done) == {"launch": 3}


def test_mistakes_that_the_source_shows_are_refused_before_the_start(write, graphcap_run):
    write(
        {
            "pkg/__init__.py": "print('started')\nfrom .sim import Sim",
            "pkg/sim.py": "class Base:\n def step(self): ...\nclass Sim(Base): ...",
            "main.py": "print('started')\ndef advance(): ...",
        }
    )
    done = graphcap_run(*capturing("pkg:Sim.stpe", "main:advanse", "kernel:launch", "pkg.sim.Sim.step"), "main.py")
    assert (done.returncode, done.stdout) == (2, "")
    meant = ["pkg:Sim.step", "main:advance", "kernels:launch", "pkg.sim:Sim.step"]
    assert re.findall(r"Did you mean ([\w.:]+)", done.stderr) == meant


def test_other_mistakes_are_told_and_the_program_finishes(write, graphcap_run):
    write(
        {
            "later/sim.py": """
                class Sim(dict):
                    def step(self): ...
                class Heir(Sim):
                    def step(self): ...
            """,
            "main.py": "import sys\nsys.path.append('later')\nimport sim\nsim.Heir().step()\nprint('finished')",
        }
    )
    done = graphcap_run(*capturing("sim:Sim.stpe", "sim:Sim.step", "kernels:launch", "simm:Sim.step"), "main.py")
    assert done.returncode == 2
    assert "finished" in done.stdout
    for said in (
        "sim:Sim.stpe: Sim has no 'stpe'. Did you mean sim:Sim.step? The program goes on.",
        "sim:Sim.step: it was never called. Did you mean sim:Heir.step?",
        "kernels:launch: the program never imported 'kernels'.",
        "simm:Sim.step: the program never imported 'simm'. Did you mean sim:Sim.step",  # and perhaps a package
    ):
        assert said in done.stderr


def test_a_missing_module_to_run_is_explained(graphcap_run):
    done = graphcap_run("-m", "kernel")
    assert (done.returncode, done.stdout) == (2, "")
    assert "no module named 'kernel'. Did you mean kernels" in done.stderr  # installed packages may follow


def test_verify_says_what_it_has_checked(write, graphcap_run):
    script = "from kernels import *\ndef idle(): ...\nx = wp.zeros(1)\nfor _ in range(7): launch(x)\nprint(x.numpy())"
    write({"main.py": script})
    done = graphcap_run("--verify", *capturing("kernels:launch", "main:idle"), "main.py")
    assert done.returncode == 0
    assert "[7.]" in done.stdout
    assert "Verified launch: 3 replayed calls matched eager execution." in done.stdout
    assert "Not verified idle" in done.stdout


@pytest.mark.parametrize(
    "ending",
    [
        "with contextlib.suppress(Exception): main()",
        "threading.Thread(target=lambda: (threading.main_thread().join(), main())).start()",
    ],
)
def test_verify_fails_on_a_difference_that_the_program_survives(write, graphcap_run, ending):
    script = """
        import contextlib, threading, graphcap
        from kernels import *

        class Sim:
            x, by = wp.zeros(1), 1.0
            @graphcap.captured(ignore=["self.by"])
            def step(self): launch(self.x, self.by)

        def main():
            sim = Sim()
            for sim.by in (1.0, 1.0, 1.0, 2.0): sim.step()
    """
    write({"main.py": textwrap.dedent(script) + ending})
    done = graphcap_run("--verify", "main.py")
    assert done.returncode == 1
    assert "Verification FAILED in 1 call. The first: stage 'Sim.step' differs" in done.stdout


def test_the_printed_advice_can_be_followed_without_an_edit(write, graphcap_run):
    script = """
        import locale, resource
        from kernels import *
        def step(x): launch(x, float(resource.getpagesize() > len(locale.getlocale())))
        x = wp.zeros(1)
        for _ in range(7): step(x)
    """
    write({"main.py": script})
    first = graphcap_run("--capture", "main:step", "main.py")
    names = re.findall(r"captured\(host=\[(.*?)\]\)", first.stdout)
    assert (replays(first), sorted(names)) == ({"step": 0}, ["locale.getlocale", "resource.getpagesize"])
    assert "write --host NAME" in first.stdout
    options = (f"--{option}={name}" for option, name in zip(("host", "trust"), sorted(names), strict=True))
    second = graphcap_run("--verify", "--capture", "main:step", *options, "main.py")
    assert "Verified step: 3 replayed calls" in second.stdout
    wrong = graphcap_run("--capture", "main:step", "--trust", "locale.getlocal", "main.py")
    assert (wrong.returncode, "--trust locale.getlocal names nothing" in wrong.stderr) == (2, True)


@pytest.mark.parametrize("ending", ["sys.stdout = open('out.txt', 'w')", "sys.stdout.close()"])
def test_the_report_goes_to_the_first_output(write, graphcap_run, tmp_path, ending):
    write({"main.py": f"import sys\nfrom kernels import *\nlaunch(wp.zeros(1))\n{ending}", "out.txt": ""})
    done = graphcap_run("--capture", "kernels:launch", "main.py")
    assert (done.stderr, replays(done), (tmp_path / "out.txt").read_text()) == ("", {"launch": 0}, "")


def test_a_program_that_fails_early_is_not_said_to_lack_its_target(write, graphcap_run):
    write({"main.py": "import sys\n1 / 0\ndef step(): ..."})
    done = graphcap_run("--capture", "main:step", "main.py")
    assert (done.returncode, "the program ended before it was defined" in done.stderr) == (1, True)
