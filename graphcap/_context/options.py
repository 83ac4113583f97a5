"""Holds the settings of one stage."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

import warp as wp

from graphcap._context.scopes import CaptureClass
from graphcap._context.streams import check_choice


class Vouched(NamedTuple):
    """This is a callable that the user has listed in ``host=``, or else in ``trust=``."""

    function: Any
    is_host: bool


class Options(NamedTuple):
    """A pickled stage holds these by position, so a new field goes at the end."""

    stage: str | None = None
    warmup: int = 1
    enabled: bool = True
    device: wp.DeviceLike = None
    stream: wp.Stream | str | None = "auto"
    max_graphs: int = 8
    strict: bool = False
    ignore: tuple[str, ...] = ()
    frozen: bool = False
    outputs: str = "fresh"
    capture_class: CaptureClass | None = None
    schedule: str = "auto"
    trust: tuple[Any, ...] = ()
    host: tuple[Any, ...] = ()
    fuse: bool = True

    @property
    def vouched(self) -> list[Vouched]:
        return [*(Vouched(each, False) for each in self.trust), *(Vouched(each, True) for each in self.host)]


def checked_options(**given: Any) -> Options:
    options = Options(**given)
    if options.stage is not None and not isinstance(options.stage, str):
        raise TypeError(f"stage must be a string, not {type(options.stage).__name__}")
    for name, least in (("warmup", 0), ("max_graphs", 1)):
        value = getattr(options, name)
        if isinstance(value, bool) or not isinstance(value, int):
            raise TypeError(f"{name} must be an integer, not {value!r}")
        if value < least:
            raise ValueError(f"{name} must be at least {least}, not {value}")
    for name, allowed in (("outputs", ("fresh", "reuse")), ("schedule", ("auto", "serial"))):
        if getattr(options, name) not in allowed:
            raise ValueError(f"{name} must be {allowed[0]!r} or {allowed[1]!r}, not {getattr(options, name)!r}")
    if not isinstance(options.fuse, bool):
        raise TypeError(f"fuse must be True or False, not {options.fuse!r}")
    if options.capture_class is not None and not isinstance(options.capture_class, CaptureClass):
        raise TypeError(f"capture_class must be a CaptureClass or None, not {options.capture_class!r}")
    check_choice(options.stream)
    paths: Any = given.get("ignore", ())
    paths = (paths,) if isinstance(paths, str) or not isinstance(paths, Iterable) else tuple(paths)
    if not all(isinstance(path, str) and path for path in paths):
        raise TypeError(f"ignore must hold paths such as 'self.viewer', not {options.ignore!r}")
    trust, host = _callables("trust", options.trust, "lib.lookup"), _callables("host", options.host, "lib.poll")
    for item in trust:
        if any(item is other or (inspect.isroutine(item) and item == other) for other in host):
            raise ValueError(f"{item!r} is in both trust and host: a replay either skips a call or makes it again")
    device = getattr(options.device, "alias", options.device)  # a name can be pickled
    return options._replace(ignore=paths, device=device, trust=trust, host=host)


def _callables(option: str, given: Any, example: str) -> tuple[Any, ...]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str) and not callable(given)
    items = tuple(given) if is_several else (given,)
    for item in items:
        if not callable(item):
            raise TypeError(f"{option} must hold the callables themselves, such as {example}, not {item!r}")
    return items
