"""Built-ins written out in Python. The tracer sees into these, so variables can pass through them."""

from collections.abc import Callable, Iterable
from typing import Any

from graphcap._trace.observer import traced


@traced
def call(function: Any, /, *args: object, **kwargs: object) -> Any:
    return function(*args, **kwargs)


@traced
def on_a_list(function: Any, items: Iterable[Any], /, *args: object, **kwargs: object) -> Any:
    return function([*items], *args, **kwargs)


@traced
def _sum(items: Iterable[Any], /, start: Any = 0) -> Any:
    """Floats are left to ``sum`` itself, which adds them in its own way. An array is added before it can change."""
    numbers = []
    for item in items:
        if isinstance(item, (int, float)):
            numbers.append(item)
        else:
            start, numbers = (sum(numbers, start) if numbers else start) + item, []
    return sum(numbers, start) if numbers else start


@traced
def _any(items: Iterable[Any], /) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


@traced
def _all(items: Iterable[Any], /) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


OF_A_GENERATOR: dict[int, Callable[..., Any]] = {id(sum): _sum, id(any): _any, id(all): _all}


@traced
def print_to(file: Any, texts: list[str], options: dict[str, Any]) -> None:
    for index, text in enumerate(texts):
        if index:
            file.write(" " if options.get("sep") is None else options["sep"])
        file.write(text)
    file.write("\n" if options.get("end") is None else options["end"])
    if options.get("flush"):
        file.flush()
