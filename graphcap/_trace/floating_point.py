"""A replay leaves out NumPy's arithmetic on constants, which is only right if that has no error to report."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphcap._cpython import warning_hook
from graphcap._cpython.interrupts import is_interrupt
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.causes import Code
from graphcap._rules.of_numpy import is_native_ufunc
from graphcap._trace.observer import current_observer, needs_python


def _is_numbers(value: Any, depth: int = 0) -> bool:
    if type(value) in (list, tuple):
        return depth < 4 and all(_is_numbers(item, depth + 1) for item in value)
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    if type(value) is np.ufunc:
        return is_native_ufunc(value)
    return kind_of(value) is Kind.VALUE or issubclass(type(value), np.dtype) or _is_a_number_class(value)


def _is_a_number_class(value: object) -> bool:
    return isinstance(value, type) and value.__module__ in ("builtins", "numpy") and value is not object


def try_arithmetic(function: Callable[..., Any], args: Sequence[Any], names: Sequence[str] = ()) -> None:
    """Make the call on copies, to see if it meets an error such as a division by zero.

    What NumPy does about one depends on ``np.seterr`` and on the warning filters of that moment.
    """
    if (observer := current_observer()) is None or not observer.is_complete or not _is_numbers(list(args)):
        return
    copies = [arg.copy() if type(arg) is np.ndarray else arg for arg in args]
    split = len(copies) - len(names)
    try:
        with np.errstate(all="raise"), warning_hook.muted():
            function(*copies[:split], **dict(zip(names, copies[split:], strict=True)))
    except FloatingPointError as error:
        needs_python(Code.WARNS, str(error))
    except Exception as error:  # the step's own call is about to say so
        if is_interrupt(error):
            raise
