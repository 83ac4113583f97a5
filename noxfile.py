"""Every check of the project. ``nox -s tests -- -k swap`` passes arguments on.

Plain ``nox`` needs only the Python that runs it. ``nox -t wide`` adds other Pythons and other versions of the packages.
"""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "docs", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.error_on_missing_interpreters = True

ROOT = Path(__file__).parent.resolve()
TORCH = "torch==2.13.0"
SOLVERS = ("mujoco-warp==4.2.0", "newton==1.9.0")
LEARNERS = """e3nn==0.6.0 torchdiffeq==0.2.5 stable-baselines3==2.9.2 transformers==5.17.0 skrl==2.1.1 torchrl==0.15.0
    tensordict==0.15.7 lightning==2.6.6 tensorboard==2.22.0""".split()
TEST_TOOLS = (".[testing,nvtx]", "pytest-xdist", "coverage", "expecttest")
NEWEST_TORCH = "torch==2.16.*"
RUFF = "ruff==0.17.8"
DOC_TOOLS = """mkdocs==1.6.1 mkdocs-material==9.8.3 mkdocstrings==1.0.8 mkdocstrings-python==2.0.12
    griffelib==2.5.0""".split()

OF_PYTHON = """_cpython _guards _rules _trace _plan/test_ambient_state.py _plan/test_host_calls.py
    _plan/test_joins.py _plan/test_meanwhile.py _plan/test_tree.py _context/test_ownership.py""".split()
OF_WARP = "_cuda _loops _lower _warp test_dynamic.py".split()
OF_WARPS_INTERNALS = "_warp/hooks _warp/test_internals.py _warp/test_support.py".split()
OF_TORCH = """_rules _torch torch_support _trace/test_stale_reads.py properties/test_training.py _lower/test_tuning.py
    _lower/fuse/test_sequences.py""".split()
VERSIONS = {
    "3.12": (("warp-lang==1.17.0", "cuda-bindings==12.9.4"), [*OF_PYTHON, *OF_WARP], ()),
    "3.13": (
        ("warp-lang==1.19.0", "cuda-bindings==13.0.0"),
        [*OF_PYTHON, *OF_WARPS_INTERNALS],
        ("--stand-in",),
    ),
    "3.14": ((), OF_PYTHON, ("--stand-in",)),
}
"""For each further Python: the pins, the tests that depend on those versions, and the options of pytest."""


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


def install_quickly(session: nox.Session, *requirements: str) -> None:
    """uv unpacks large packages in a fraction of pip's time."""
    forget_old_builds()
    session.install("uv")
    session.run("uv", "pip", "install", "--quiet", *requirements)


def run_pytest(session: nox.Session, *arguments: str) -> None:
    # Unlike `python -m pytest`, this leaves the checkout off sys.path, so the installed package is tested.
    options = "-n", "auto", "--maxprocesses", "8", "--dist", "loadfile", "--no-loadscope-reorder", "--durations", "10"
    session.run("pytest", *options, *arguments, *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting and the layers."""
    session.install(RUFF, "import-linter==2.18")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """Check the package with strict mypy."""
    forget_old_builds()
    session.install("--no-compile", ".[testing]", TORCH, "mypy==2.5.0")
    # A cache from an earlier run can hide errors that a fresh checkout has.
    session.run("mypy", "--no-incremental", "graphcap")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/, and fail on any broken link. ``nox -s docs -- serve`` shows it in a browser."""
    session.install(*DOC_TOOLS, RUFF)  # mkdocstrings formats signatures with ruff
    session.run("mkdocs", *(session.posargs or ["build", "--strict"]))


@nox.session
def tests(session: nox.Session) -> None:
    """Run every test, with torch, the real solvers and the libraries that train."""
    forget_old_builds()
    session.install(*TEST_TOOLS, TORCH, "nvidia-cuda-nvrtc==13.*", *SOLVERS, *LEARNERS)
    run_pytest(session)


@nox.session(tags=["wide"])
def rl(session: nox.Session) -> None:
    """Hold mjlab's environments against their stock twins. It pins an older MuJoCo Warp than ``tests`` has."""
    session.install("--no-compile", TORCH)
    install_quickly(session, *TEST_TOOLS, TORCH, "mjlab==1.6.0")
    session.run("python", "-c", "import mjlab.envs", env={"MUJOCO_GL": "disable"})  # or the tests would only skip
    session.run("pytest", "tests/real/test_rl_tasks.py", *session.posargs, env={"MUJOCO_GL": "disable"})


@nox.session(tags=["wide"])
@nox.parametrize(
    ("python", "pins", "paths", "options"),
    [nox.param(find_python(version) or version, *rest, id=version) for version, rest in VERSIONS.items()],
)
def versions(session: nox.Session, pins: tuple[str, ...], paths: list[str], options: tuple[str, ...]) -> None:
    """Run the tests that depend on the version of Python, Warp or cuda-bindings, without torch."""
    install_quickly(session, *TEST_TOOLS, *pins)
    session.run("graphcap", "doctor")
    run_pytest(session, *(f"tests/{path}" for path in paths), "--dist", "worksteal", *options)


@nox.session(python=find_python("3.13") or "3.13", tags=["wide"])
def newest_torch(session: nox.Session) -> None:
    """Run torch's tests on its newest version, which is a download of 3 GB, under the tracer of Python 3.12 on."""
    install_quickly(session, *TEST_TOOLS, NEWEST_TORCH)
    session.run("graphcap", "doctor")
    run_pytest(session, *(f"tests/{path}" for path in OF_TORCH), "--dist", "worksteal")


def readme_example() -> tuple[str, list[str], list[list[str]]]:
    """Return the README's first program, the lines that it says are printed, and its ``graphcap`` commands."""
    page = (ROOT / "README.md").read_text("utf-8")
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    first = [language for language, _ in blocks].index("python")
    printed = next(text for language, text in blocks[first:] if language == "text")
    lines = [line for language, text in blocks if language == "sh" for line in text.splitlines()]
    lines += re.findall(r"`(graphcap [^`]*example.py)`", page)
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("graphcap ")]
    return blocks[first][1], printed.splitlines(), commands


def follow_the_readme(session: nox.Session, programs: Path) -> None:
    """Do in the current folder what the README tells a new user to do, with the programs of one environment."""
    example, expected, commands = readme_example()
    Path("example.py").write_text(example, "utf-8")
    options = {"external": True, "env": {"PYTHONPATH": None}}
    output = str(session.run(programs / "python", "example.py", silent=True, **options))
    if missing := [line for line in expected if line not in output.splitlines()]:
        session.error(f"The README's example does not print {missing}. It prints:\n{output}")
    if not commands:
        session.error("The README has no graphcap command.")
    for _, *arguments in [["graphcap", "doctor"], ["graphcap", "demo"], *commands]:
        session.run(programs / "graphcap", *arguments, **options)


@nox.session
@nox.parametrize("torch", [nox.param(None, id="without_torch"), nox.param(NEWEST_TORCH, id="newest_torch")])
def wheel(session: nox.Session, torch: str | None) -> None:
    """Install the wheel, and the last commit by its git URL, each into an empty environment, and follow the README."""
    forget_old_builds()
    if torch:
        session.install("uv")
    with tempfile.TemporaryDirectory() as outside:
        session.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", outside, str(ROOT))
        sources = [str(next(Path(outside).glob("graphcap-*.whl")))]
        if (ROOT / ".git").exists():
            sources.append(f"git+{ROOT.as_uri()}")
        else:
            session.warn("This is no git checkout, so only the wheel is installed.")
        for source in sources:
            with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
                programs = Path(folder, "env", "Scripts" if os.name == "nt" else "bin")
                session.run("python", "-m", "venv", "env")
                if torch:  # uv downloads and unpacks it once, and links it from its cache into both environments
                    session.run("uv", "pip", "install", "--quiet", "--python", programs / "python", torch)
                session.run(programs / "python", "-m", "pip", "install", "--quiet", source, external=True)
                follow_the_readme(session, programs)


@nox.session
def bench(session: nox.Session) -> None:
    """Run the benchmarks."""
    forget_old_builds()
    session.install(".", TORCH, *SOLVERS, *LEARNERS)
    session.run("python", "benchmarks/run.py", *session.posargs)
