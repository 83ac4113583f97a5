"""Writes some built-ins and two of Warp's methods out in plain Python, so that the tracer sees all that they do."""

import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

import warp as wp

from graphcap._trace.observer import traced


@traced
def call(function: Any, /, *args: object, **kwargs: object) -> Any:
    return function(*args, **kwargs)


@traced
def call_through_property(callee: Any, /, *args: object, **kwargs: object) -> Any:
    found: Any = type(callee).__call__
    return found.fget(callee)(*args, **kwargs)


@traced
def length(sized: Any) -> int:
    """Stand in for ``len`` of an object whose ``__len__`` is written in Python."""
    count = operator.index(type(sized).__len__(sized))
    if count < 0:
        raise ValueError("__len__() should return >= 0")
    if count > sys.maxsize:
        raise OverflowError("cannot fit 'int' into an index-sized integer")
    return count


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


@traced
def mapped(function: Any, items: Iterable[Any]) -> list[Any]:
    """Stand in for a ``map`` that is made into a list or a tuple at once."""
    results = []
    for item in items:
        try:
            results.append(function(item))
        except StopIteration:
            break
    return results


@traced
def reduced(function: Any, items: Iterable[Any], /, *initial: Any) -> Any:
    """Stand in for ``functools.reduce`` over items of which there is at least one."""
    result, is_first = initial[0] if initial else None, not initial
    for item in items:
        result, is_first = item if is_first else function(result, item), False
    return result


@traced
def product(left: Any, right: Any) -> Any:
    """Stand in for the product of two batches, of which one has a single matrix.

    Eager code expands that one. Under a dispatch mode torch would fold it away, which rounds in another way.
    """
    if left.shape[0] == 1 and not left.requires_grad:
        left = left.expand(right.shape[0], -1, -1)
    elif right.shape[0] == 1 and not right.requires_grad:
        right = right.expand(left.shape[0], -1, -1)
    return left @ right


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


@traced
def _borrow(
    store: Any, shape: Any, dtype: Any, pinned: bool = False, device: Any = None, requires_grad: bool = False
) -> Any:
    """Lend an array as ``warp.fem`` does without a pool. The arena does that pool's job, and has no pinned memory."""
    array = wp.array(shape=shape, dtype=dtype, device=device, requires_grad=requires_grad)
    return store.add_temporary_convenience_methods(array)


@traced
def _transfer_buffer(matrix: object) -> tuple[Any, None]:
    """A copy into memory that is not pinned has ended when it returns, so it needs no event."""
    return wp.empty(1, dtype=wp.int32, device="cpu"), None


OF_WARP: dict[str, Callable[..., Any]] = {"borrow": _borrow, "_setup_nnz_sync_transfer": _transfer_buffer}
