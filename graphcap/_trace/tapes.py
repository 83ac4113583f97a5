"""The backward pass of a tape that the step has made follows from what is on the tape, so it needs no trace."""

from types import FunctionType
from typing import Any

import warp as wp

from graphcap._rules.table import is_made_on_trust
from graphcap._trace.access import Access
from graphcap._warp import internals

_SWITCH = "enable_backward"


def operands_of_backward(access: Access, function: FunctionType, arguments: list[Any]) -> list[Any] | None:
    """Return all that the call reads, if it is a backward pass that runs only Warp's Python and only edits its tape."""
    if function is not wp.Tape.backward or len(arguments) != 3:
        return None
    tape, loss, grads = arguments
    if type(tape) is not wp.Tape or grads is not None or not access.owns(tape):
        return None
    if not _is_warps(function) or not _is_warps(getattr(tape.get_adjoint, "__func__", None)):
        return None
    launches = [entry for entry in tape.launches if type(entry) is list]
    functions = [entry for entry in tape.launches if type(entry) is not list]
    if not all(_is_warps(entry) and is_made_on_trust(entry) and id(entry) not in access.known for entry in functions):
        return None
    if not all(_has_backward(access, kernel) for kernel in {entry[0] for entry in launches}):  # Warp would warn
        return None
    return [loss, launches, [cell.cell_contents for entry in functions for cell in entry.__closure__ or ()]]


def _is_warps(function: object) -> bool:
    return type(function) is FunctionType and str(function.__globals__.get("__name__")).startswith(internals.PACKAGE)


def _has_backward(access: Access, kernel: wp.Kernel) -> bool:
    """The kernel's own option comes before its module's."""
    access.attribute(kernel, "module")
    for owner in (kernel, kernel.module):
        access.attribute(owner, "options")
        access.item(owner.options, _SWITCH)
        if (is_on := owner.options.get(_SWITCH)) is not None:
            return is_on is True
    return False
