"""Every check of the project. ``nox`` runs all but ``bench``; ``nox -s tests -- -k swap`` passes arguments on."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests", "rl", "versions", "wheel"]
nox.options.default_venv_backend = "venv"
nox.options.error_on_missing_interpreters = True

ROOT = Path(__file__).parent.resolve()
TORCH = "torch==2.13.0"
SOLVERS = ("mujoco-warp==4.2.0", "newton==1.9.0")
TEST_TOOLS = (".[testing,nvtx]", "pytest-xdist", "coverage")
# The session `tests` has Python 3.11 and the newest of the rest. The oldest Warp records its own CPU graphs here.
VERSIONS = {
    "3.12": (("warp-lang==1.17.0", "cuda-bindings==12.9.4"), ()),
    "3.13": (("warp-lang==1.19.0", "cuda-bindings==13.0.0"), ("--stand-in",)),
    "3.14": ((), ("--stand-in",)),
}
"""For each further Python: the pins, and the options of pytest."""


def find_python(version: str) -> str | None:
    """An interpreter that really starts: the one on the path may be a pyenv shim that is not active."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    installed = (
        *sorted(pyenv.glob(f"versions/{version}.*/bin/python")),
        *ROOT.glob(f".nox/.python{version}/bin/python"),
    )
    for found in (shutil.which(f"python{version}"), *installed):
        if found and subprocess.run([found, "-c", ""], capture_output=True, check=False).returncode == 0:
            return str(found)
    return None


def forget_old_builds() -> None:
    """setuptools would ship the files in there that have since been deleted."""
    shutil.rmtree(ROOT / "build", ignore_errors=True)


def run_pytest(session: nox.Session, *arguments: str) -> None:
    # Unlike `python -m pytest`, this leaves the checkout off sys.path, so the installed package is tested.
    session.run("pytest", "-n", "2", "--dist", "loadfile", "--durations", "10", *arguments, *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting and the layers."""
    session.install("ruff==0.17.8", "import-linter==2.18")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session(python="3.11")
def types(session: nox.Session) -> None:
    """Check the package with strict mypy."""
    forget_old_builds()
    session.install(".[testing]", TORCH, "mypy==2.5.0")
    session.run("mypy", "graphcap")


@nox.session(python="3.11")
def tests(session: nox.Session) -> None:
    """Run every test, with torch and the real solvers."""
    forget_old_builds()
    session.install(*TEST_TOOLS, TORCH, *SOLVERS)
    run_pytest(session)


@nox.session(python="3.11")
def rl(session: nox.Session) -> None:
    """Hold mjlab's environments against their stock twins. It pins an older MuJoCo Warp than ``tests`` has."""
    forget_old_builds()
    session.install(*TEST_TOOLS, TORCH, "mjlab==1.6.0")
    session.run("python", "-c", "import mjlab.envs", env={"MUJOCO_GL": "disable"})  # or the tests would only skip
    session.run("pytest", "tests/real/test_rl_tasks.py", *session.posargs, env={"MUJOCO_GL": "disable"})


@nox.session
@nox.parametrize(
    ("python", "pins", "options"),
    [nox.param(find_python(version) or version, *rest, id=version) for version, rest in VERSIONS.items()],
)
def versions(session: nox.Session, pins: tuple[str, ...], options: tuple[str, ...]) -> None:
    """Run the tests without torch or the solvers, on the other Pythons and on older Warp and cuda-bindings."""
    forget_old_builds()
    session.install(*TEST_TOOLS, *pins)
    session.run("graphcap", "doctor")
    run_pytest(session, "--ignore", "tests/real", *options)


@nox.session
def wheel(session: nox.Session) -> None:
    """Install the wheel, and the last commit by its git URL, each into an empty environment, and run the demo."""
    forget_old_builds()
    with tempfile.TemporaryDirectory() as outside, session.chdir(outside):
        session.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", str(ROOT))
        sources = {"wheel": str(next(Path(outside).glob("graphcap-*.whl")))}
        if (ROOT / ".git").exists():
            sources["git"] = f"git+{ROOT.as_uri()}"
        else:
            session.warn("This is no git checkout, so only the wheel is installed.")
        for name, source in sources.items():
            programs = Path(outside, name, "Scripts" if os.name == "nt" else "bin")
            session.run("python", "-m", "venv", name)
            session.run(programs / "python", "-m", "pip", "install", "--quiet", source, external=True)
            session.run(programs / "graphcap", "demo", external=True)


@nox.session(python="3.11")
def bench(session: nox.Session) -> None:
    """Run the benchmarks."""
    forget_old_builds()
    session.install(".", TORCH, *SOLVERS)
    session.run("python", "benchmarks/run.py", *session.posargs)
