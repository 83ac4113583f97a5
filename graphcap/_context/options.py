"""Holds the settings of one stage."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import warp as wp

from graphcap._context.scopes import CaptureClass
from graphcap._context.streams import check_choice


class Options(NamedTuple):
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
    if options.capture_class is not None and not isinstance(options.capture_class, CaptureClass):
        raise TypeError(f"capture_class must be a CaptureClass or None, not {options.capture_class!r}")
    check_choice(options.stream)
    paths: Any = given.get("ignore", ())
    paths = (paths,) if isinstance(paths, str) or not isinstance(paths, Iterable) else tuple(paths)
    if not all(isinstance(path, str) and path for path in paths):
        raise TypeError(f"ignore must hold paths such as 'self.viewer', not {options.ignore!r}")
    trust: Any = options.trust
    trust = (
        tuple(trust) if isinstance(trust, Iterable) and not isinstance(trust, str) and not callable(trust) else (trust,)
    )
    for item in trust:
        if not callable(item):
            raise TypeError(f"trust must hold the callables themselves, such as lib.lookup, not {item!r}")
    device = getattr(options.device, "alias", options.device)  # a name can be pickled
    return options._replace(ignore=paths, device=device, trust=trust)
