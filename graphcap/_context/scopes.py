"""Holds every scope in one frozen value, local to the thread and the task."""

import enum
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

LOWERINGS = ("poll", "if", "while", "unroll")


class CaptureClass(enum.Enum):
    """Says how much a stage does beyond a fixed sequence of launches."""

    STATIC = "static"
    """The stage is a fixed sequence."""
    BOUNDED = "bounded"
    """The stage also has loops and skips that the device decides."""
    HOST = "host"
    """The stage also reads, uploads or waits on the host."""


class Settings(NamedTuple):
    unconditional: bool = False
    lowering: str | None = None
    conditional: bool = False
    disabled: bool = False
    verify: bool = False
    streams: tuple[Any, ...] = ()
    """The enclosing ``LaunchContext.scope()`` blocks are listed here, outermost first."""
    declared: tuple[str, CaptureClass] | None = None
    """The innermost running stage that declared a capture class has its name and that class here."""
    probes: tuple[list[Any], ...] = ()

    @property
    def variant(self) -> tuple[bool, str | None]:
        """Return the settings that change what a stage records."""
        return self[:2]


DEFAULT = Settings()
_settings = ContextVar("graphcap_settings", default=DEFAULT)
settings = _settings.get


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def is_verifying() -> bool:
    return settings().verify or is_set("GRAPHCAP_VERIFY")


def change(**fields: Any) -> None:
    new = settings()._replace(**fields)
    _settings.set(DEFAULT if new == DEFAULT else new)


def restorer() -> Callable[[], object]:
    """Return a function that brings back the settings of this moment."""
    return functools.partial(_settings.set, settings())


@contextmanager
def changed(**fields: Any) -> Iterator[None]:
    restore = restorer()
    try:
        change(**fields)
        yield
    finally:
        restore()


def disabled() -> AbstractContextManager[None]:
    """Run every stage eagerly in this block. Their graphs are kept."""
    return changed(disabled=True)


def verify() -> AbstractContextManager[None]:
    """Check every graph launch in this block against eager execution. This is slow."""
    return changed(verify=True)


def unconditional(enabled: bool = True) -> AbstractContextManager[None]:
    """Record no conditional node of graphcap's in this block: loops unroll, and skipped bodies run."""
    return changed(unconditional=bool(enabled))


def conditional(enabled: bool = True) -> AbstractContextManager[None]:
    """Allow conditional nodes in a capture of torch's current stream that graphcap did not start."""
    return changed(conditional=bool(enabled))


def lowering(name: str | None) -> AbstractContextManager[None]:
    """Force how bounded loops run in this block: "poll", "if", "while" or "unroll". None restores the default."""
    if name is not None and name not in LOWERINGS:
        raise ValueError(f"unknown lowering {name!r}; the lowerings are {', '.join(map(repr, LOWERINGS))}")
    return changed(lowering=name)
