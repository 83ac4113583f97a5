"""Runs a script or a ``-m`` module as ``python`` would run it."""

import builtins
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import Any, NamedTuple

from graphcap._cli import sources
from graphcap._cli.targets import did_you_mean
from graphcap.errors import GraphcapError

Compiler = Callable[[bytes, str], CodeType]


class UsageError(Exception):
    """The command line is wrong, and the program has not started."""


def compile_plainly(source: bytes, path: str) -> CodeType:
    return compile(source, path, "exec", dont_inherit=True)


class UserProgram(NamedTuple):
    given: str
    """This is the script or the module, as on the command line."""
    arguments: Sequence[str]
    is_module: bool
    name: str
    """The program would be imported under this name."""
    text: bytes
    """This is the program's source, if that can be read before it starts."""

    @property
    def words(self) -> list[str]:
        return [*(["-m"] if self.is_module else ["--"] * self.given.startswith("-")), self.given, *self.arguments]


def prepare(given: str, arguments: Sequence[str], is_module: bool = False) -> UserProgram:
    """Find the program, and give this process its ``sys.argv`` and ``sys.path``."""
    if not is_module:
        try:
            text = Path(given).read_bytes()
        except OSError as error:
            raise UsageError(f"cannot open {given!r}: {error.strerror}") from None
    sys.argv = ["-m" if is_module else given, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(given))
    if not is_module:
        return UserProgram(given, arguments, False, Path(given).stem, text)
    if not all(given.split(".")):
        raise UsageError(f"-m needs the full name of a module, not {given!r}")
    spec = sources.locate(f"{given}.__main__") or sources.locate(given)
    loader = spec and spec.loader
    text = loader.get_data(loader.path) if isinstance(loader, SourceFileLoader) else b""
    return UserProgram(given, arguments, True, spec.name if spec else given, text)


def execute(program: UserProgram, compiler: Compiler = compile_plainly) -> str | int | None:
    """Run the program, and return what to give to ``sys.exit``."""
    # runpy would put the old __main__ back before the program's threads and exit handlers have run.
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__builtins__=builtins, **{"__annotations__": {}} if sys.version_info < (3, 14) else {})
    try:
        exec((_load_module if program.is_module else _load_script)(program, compiler, vars(module)), vars(module))
    except SystemExit as ending:
        return ending.code
    except UsageError:
        raise
    except BaseException as error:  # noqa: BLE001 - shown as Python would, without graphcap's frames
        _hide_our_frames(error, set())
        sys.excepthook(type(error), error, error.__traceback__)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _load_script(program: UserProgram, compiler: Compiler, names: dict[str, Any]) -> CodeType:
    path = os.path.join(os.getcwd(), program.given)
    names.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    return compiler(program.text, path)


def _load_module(program: UserProgram, compiler: Compiler, names: dict[str, Any]) -> CodeType:
    try:
        spec = importlib.util.find_spec(program.given)
    except ModuleNotFoundError as error:
        if not f"{program.given}.".startswith(f"{error.name}."):  # a package above it has failed
            raise
        spec = None
    if spec is None:
        meant = [program.given.removesuffix(".py")] * program.given.endswith(".py")
        raise UsageError(
            f"no module named {program.given!r}.{did_you_mean(meant or sources.near_modules(program.given))}"
        )
    if spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{program.given}.__main__")
    if spec is None or not hasattr(spec.loader, "get_code"):
        raise UsageError(f"{program.given!r} cannot be run: it is a package without __main__, or has no Python code")
    loader: Any = spec.loader
    names.update(
        __file__=spec.origin, __cached__=spec.cached, __loader__=loader, __package__=spec.parent, __spec__=spec
    )
    sys.argv[0] = path = spec.origin or program.given
    source = loader.get_data(path) if path.endswith(".py") else None
    code: CodeType = loader.get_code(spec.name) if source is None else compiler(source, path)
    return code


def _hide_our_frames(error: BaseException | None, seen: set[int]) -> None:
    """Cut graphcap's frames from a traceback. Those below the program's last stay if they show a fault of ours."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    theirs = [at for at, entry in enumerate(entries) if not _is_ours(entry)]
    if theirs and not isinstance(error, GraphcapError | KeyboardInterrupt | SyntaxError):
        theirs += range(theirs[-1] + 1, len(entries))
    shown = None
    for at in reversed(theirs):
        shown = TracebackType(shown, entries[at].tb_frame, entries[at].tb_lasti, entries[at].tb_lineno)
    error.__traceback__ = shown
    for other in (error.__cause__, error.__context__, *(error.exceptions if isinstance(error, ExceptionGroup) else ())):
        _hide_our_frames(other, seen)


def _is_ours(entry: TracebackType) -> bool:
    module = str(entry.tb_frame.f_globals.get("__name__"))
    return module.startswith("graphcap._") or entry.tb_frame.f_code.co_filename == "<graphcap>"
