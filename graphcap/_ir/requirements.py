"""What graphcap needs of another package's internals, and how the installed version differs from that."""

import inspect
import pkgutil
from types import FunctionType
from typing import Any, NamedTuple

_MOST_SHOWN = 3


class Internal(NamedTuple):
    path: str
    parameters: str | None = None
    """A Python function's parameters are spelled as in ``"self data *rest **options"``. Later ones need defaults."""
    is_hooked: bool = False
    """It must be written in Python, and have no further parameters, as its hook takes its place."""
    attributes: str = ""
    """A class, or each of its instances, must have these attributes."""
    tried_with: tuple[object, ...] | None = None
    """A C function shows no signature, so one without effects is called with these arguments to test it."""


class Mismatch(NamedTuple):
    """A package whose internals are not those that graphcap was written for."""

    package: str
    version: str
    differences: tuple[str, ...]

    def __str__(self) -> str:
        shown, more = self.differences[:_MOST_SHOWN], len(self.differences) - _MOST_SHOWN
        rest = f"; and {more} more, which `graphcap doctor` lists" * (more > 0)
        return f"graphcap does not support {self.package} {self.version}: {'; '.join(shown)}{rest}"


def examine(wanted: Internal) -> tuple[Any, str | None]:
    """Return the named object, and how it differs from what is wanted."""
    try:
        found = pkgutil.resolve_name(wanted.path)
    except (ImportError, AttributeError):
        return None, f"it has no {wanted.path}"
    if lacking := [name for name in wanted.attributes.split() if not _has(found, name)]:
        return found, f"{wanted.path} has no {', '.join(lacking)}"
    if wanted.tried_with is not None:
        try:
            found(*wanted.tried_with)
        except (TypeError, RuntimeError):
            return found, f"{wanted.path} does not take {wanted.tried_with}"
    if wanted.parameters is None and not wanted.is_hooked:
        return found, None
    if not isinstance(function := inspect.unwrap(found), FunctionType):
        return found, f"{wanted.path} is not a Python function"
    return found, None if wanted.parameters is None else _other_parameters(wanted, function, wanted.parameters.split())


def _other_parameters(wanted: Internal, function: FunctionType, expected: list[str]) -> str | None:
    parameters = list(inspect.signature(function).parameters.values())
    stars: dict[object, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    names = [stars.get(parameter.kind, "") + parameter.name for parameter in parameters]
    further = parameters[len(expected) :]
    are_optional = all(parameter.default is not parameter.empty or parameter.kind in stars for parameter in further)
    if names[: len(expected)] == expected and (not further or (are_optional and not wanted.is_hooked)):
        return None
    return f"{wanted.path} takes ({', '.join(names)}), not ({', '.join(expected)})"


def _has(cls: type, name: str) -> bool:
    """Making an instance may need a GPU or a compiler, so an attribute that a method names is taken to be there."""
    methods = (inspect.unwrap(value) for base in cls.__mro__ for value in vars(base).values() if callable(value))
    named = (isinstance(method, FunctionType) and name in method.__code__.co_names for method in methods)
    return hasattr(cls, name) or any(named)
