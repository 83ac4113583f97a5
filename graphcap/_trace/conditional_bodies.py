"""Runs the Python of a conditional body under a tracer, and tells whether it has left Python state changed.

The device may skip or repeat such a body, while its Python runs only once. That is right only if it changes nothing.
"""

from typing import Any

from graphcap._context.caller import here
from graphcap._cpython.interrupts import came_from_a_handler
from graphcap._ir.causes import Abandon, Cause, Code, Severity
from graphcap._trace.journal import Journal
from graphcap._trace.observer import visibly
from graphcap._trace.tracer import Tracer


def rehearse(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Cause | None:
    """Call a body that the device may skip or repeat. If that would not be the same, undo the call and say why."""
    journal, where = Journal(), here()
    tracer.access.journals.append(journal)
    tracer.instructions.raised = False
    try:
        visibly(function, args, kwargs)
        changed = journal.lasting_change()
        cause = changed and Cause(Code.CHANGES, (changed,), where)
    except Abandon as abandon:
        cause = abandon.cause
    except BaseException as error:
        is_own = tracer.instructions.raised or isinstance(error, Exception)
        if not is_own or came_from_a_handler(error):
            journal.undo()
            raise
        cause = Cause(Code.RAISES, (type(error).__name__,), where, error=error)
    finally:
        tracer.access.journals.pop()
        tracer.access.on_read = None
    if not cause:
        return None
    journal.undo()
    return cause._replace(severity=Severity.EAGER, in_body=True)


def perform(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Cause | None:
    """Call a body that eager code always runs. If it leaves Python state changed, say which."""
    journal, journals = Journal(), tracer.access.journals
    journals.append(journal)
    try:
        visibly(function, args, kwargs)
        changed = journal.lasting_change()
    finally:
        journals.pop()
        for outer in journals[-1:]:
            outer.adopt(journal)
    return None if changed is None else Cause(Code.CHANGES, (changed,), here())
