"""``--capture`` decorates functions of a program that has not been edited."""

import collections
import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from graphcap._cli import sources, targets
from graphcap._cli.checkpoints import Finder, compile_with_checkpoints
from graphcap._cli.program import UsageError, UserProgram, compile_plainly
from graphcap._cli.targets import CaptureTarget, Definition, TargetError, did_you_mean
from graphcap._context.options import checked_options
from graphcap._report.stats import stats
from graphcap._stage.decorator import captured
from graphcap._trace.observer import traced

WARMUP = 3
"""The first call compiles kernels, so it takes more to give the report a plain call's time."""


@dataclasses.dataclass
class _Request:
    """Tracks what has become of one ``--capture`` option."""

    target: CaptureTarget
    label: str
    vouched: Mapping[str, Sequence[str]]
    """This has the names that were given with ``--trust`` and with ``--host``."""
    names: dict[str, Any] | None = None
    """These are the globals of the target's module, once that has started."""
    stages: dict[int, Any] = dataclasses.field(default_factory=dict)
    """The stages are listed by id. A module that runs twice, or defines the name again, makes several."""
    is_told: bool = False


class Captures:
    def __init__(self, program: UserProgram, spellings: Sequence[str], vouched: Mapping[str, Sequence[str]]) -> None:
        """Raise ``UsageError`` for all that is certain to be wrong. Nothing is decorated yet."""
        self._program = program
        self._source = sources.parsed(program.text, program.name.rpartition(".")[0]) if program.text else None
        wanted: dict[CaptureTarget, None] = {}
        refusals = []
        for spelling in spellings:
            try:
                wanted[self._checked(targets.parse(spelling))] = None
            except TargetError as error:
                refusals.append(f"--capture {spelling}: {error}")
        if refusals:
            raise UsageError("\n".join(refusals))
        uses = collections.Counter(target.name for target in wanted)
        self._requests = [_Request(each, each.name if uses[each.name] == 1 else str(each), vouched) for each in wanted]

    def _is_main(self, target: CaptureTarget) -> bool:
        return target.module in ("__main__", self._program.name)

    def _checked(self, target: CaptureTarget) -> CaptureTarget:
        is_own = self._source is not None and sources.defines(self._source.tree, target.path[0])
        if self._program.is_module and target.module == self._program.given and is_own:
            target = target._replace(module=self._program.name)  # a package stands for its __main__
        if self._is_main(target):
            if self._source is not None:
                sources.check(target, self._source)
        elif (module := sys.modules.get(target.module)) is not None:
            targets.resolve(target, _with_lazy_name(vars(module), target.path[0]))
        elif sources.locate(target.module) is None:
            self._doubt_module(target)
        elif (source := sources.source_of(target.module)) is not None:
            try:
                sources.check(target, source)
            except TargetError:
                if b"sys.path.insert" not in self._program.text:  # or another module of that name may come first
                    raise
        return target

    def _doubt_module(self, target: CaptureTarget) -> None:
        """Warn of a module that is not found. The program may add to ``sys.path``, so only a plain typo is refused."""
        meant = [target._replace(module=name) for name in sources.near_modules(target.module, [self._program.name])]
        fitting = [other for other in meant if self._defines(other)]
        words = f"there is no module {target.module!r} on the path.{did_you_mean(fitting or meant)}"
        if fitting and not re.search(rf"sys\.path|\b{re.escape(target.module)}\b".encode(), self._program.text):
            raise TargetError(words)
        _tell(target, f"{words} The program starts, as it may add one.")

    def _defines(self, target: CaptureTarget) -> bool:
        source = self._source if self._is_main(target) else sources.source_of(target.module)
        return source is not None and target.path in sources.functions_of(source.tree)

    def install(self) -> None:
        for module in dict.fromkeys(
            request.target.module for request in self._requests if request.target.module != "__main__"
        ):
            requests = [request for request in self._requests if request.target.module == module]
            sys.meta_path.insert(0, Finder(module, functools.partial(_decorate_defined, requests)))
            if module in sys.modules and not self._is_main(requests[0].target):
                _decorate_defined(requests, vars(sys.modules[module]), True, ())

    def compile_main(self, source: bytes, path: str) -> CodeType:
        if requests := [request for request in self._requests if self._is_main(request.target)]:
            return compile_with_checkpoints(source, path, functools.partial(_decorate_defined, requests))
        return compile_plainly(source, path)

    @property
    def has_failed(self) -> bool:
        return not all(request.stages for request in self._requests)

    def tell_of_unused(self) -> None:
        for request in self._requests:
            is_unreached = self._is_main(request.target) and request.target.path[0] not in (request.names or ())
            if request.names is None or (is_unreached and self._defines(request.target)):
                _tell(request.target, self._never_imported(request.target))
            elif not request.stages:
                _tell(request.target, _why_not(request, request.names))
            elif not any(stats(stage).calls for stage in request.stages.values()):
                others = _overrides(request.target, request.names) or targets.near(
                    request.target, targets.functions_in(request.names)
                )
                _tell(
                    request.target, f"it was never called.{did_you_mean(others)} --suggest names what is called often."
                )

    def _never_imported(self, target: CaptureTarget) -> str:
        if self._is_main(target):
            return "the program ended before it was defined."
        loaded = {
            name: vars(module) for name, module in list(sys.modules.items()) if issubclass(type(module), ModuleType)
        }
        close = [name for name in sources.near_modules(target.module, list(loaded)) if name in loaded]
        homes = [name for name, names in loaded.items() if _is_home_of(names.get(target.path[0]), name)]
        meant = [target._replace(module=name) for name in dict.fromkeys(homes + close) if name != target.module]
        return f"the program never imported {target.module!r}.{did_you_mean(meant[:3])}"


def _is_home_of(value: object, module: str) -> bool:
    return issubclass(type(value), type | FunctionType) and value.__module__ == module


def _tell(target: CaptureTarget, words: str) -> None:
    print(f"graphcap: --capture {target}: {words}", file=sys.stderr)


def _vouched(request: _Request, names: dict[str, Any]) -> dict[str, Any]:
    """Return the ``trust`` and ``host`` options of a target."""
    found = {key: [targets.vouched(key, name, names) for name in given] for key, given in request.vouched.items()}
    try:
        checked_options(**found)
    except ValueError as error:
        raise TargetError(f"{error}.") from None
    return found


def _why_not(request: _Request, names: dict[str, Any]) -> str:
    try:
        targets.resolve(request.target, names)
        _vouched(request, names)
    except TargetError as error:
        return str(error)
    return "it was defined too late to be decorated. Write @graphcap.captured above it."


def _overrides(target: CaptureTarget, names: dict[str, Any]) -> list[CaptureTarget]:
    owner = functools.reduce(
        lambda found, name: getattr(found, name, None), target.path[1:-1], names.get(target.path[0])
    )
    found, heirs = [], type.__subclasses__(owner) if inspect.isclass(owner) else []
    while heirs:
        heir = heirs.pop()
        heirs += type.__subclasses__(heir)
        if target.path[-1] in vars(heir) and "<locals>" not in heir.__qualname__:
            found.append(CaptureTarget(heir.__module__, (*heir.__qualname__.split("."), target.path[-1])))
    return found[:3]


def _with_lazy_name(names: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a module's globals, after asking its ``__getattr__`` for the name if that is missing."""
    if name not in names and "__getattr__" in names:
        try:
            names[name] = names["__getattr__"](name)
        except (AttributeError, ImportError):
            return names
    return names


def _decorate_defined(
    requests: Sequence[_Request], names: dict[str, Any], has_ended: bool, later: Collection[str]
) -> None:
    """Decorate whatever exists by now. A mistake is told once, and the program goes on."""
    for request in requests:
        request.names, head = names, request.target.path[0]
        is_defined = callable(names.get(head)) or inspect.ismodule(names.get(head))
        if request.target.name in later or not (has_ended or is_defined):
            continue
        try:
            place = targets.resolve(request.target, _with_lazy_name(names, head))
            stage = targets.stage_in(place.value)
            stage = _decorate(place, names, request) if stage is None else stage
            request.stages[id(stage)] = stage
        except TargetError as error:
            # The end of the program's own module is the end of the run, when all is told anyway.
            is_news = has_ended != (names.get("__name__") == "__main__")
            if is_news and not request.is_told and not request.stages:
                request.is_told = True
                _tell(request.target, f"{error} The program goes on.")


def _decorate(place: Definition, names: dict[str, Any], request: _Request) -> Any:
    decorate = captured(stage=request.label, warmup=WARMUP, **_vouched(request, names))
    owner, name, plain = place
    if inspect.isclass(owner):
        is_inherited = name not in vars(owner) and type(plain) is FunctionType
        if not hasattr(type(plain), "__get__"):  # a wrapper would bind where this does not
            plain = staticmethod(plain)
        stage = decorate(_heir(owner, name, plain) if is_inherited else plain)
        try:
            type.__setattr__(owner, name, stage)
        except TypeError:
            raise TargetError(f"{owner.__name__} cannot be changed. Name the function that calls it.") from None
        return stage
    targets.rebind(place, names, plain, stage := decorate(plain))
    return stage


def _heir(owner: type, name: str, inherited: Callable[..., object]) -> Callable[..., object]:
    """Return a method that calls ``super()``. A copy of the inherited one would hide a subclass's mixins."""

    @functools.wraps(inherited)
    @traced
    def method(self: object, /, *args: object, **kwargs: object) -> object:
        return getattr(super(owner, self), name)(*args, **kwargs)

    method.__module__, method.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    return method
