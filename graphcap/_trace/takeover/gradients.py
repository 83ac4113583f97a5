"""Makes statements of backward passes, and of reads and writes of the state that autograd keeps in tensors."""

import functools
from collections.abc import Callable
from typing import Any

from graphcap import _torch
from graphcap._cpython.liveness import loops_around
from graphcap._ir.causes import Code
from graphcap._ir.statements import ACCUMULATES, CLEARS_GRAD, DIFFERENTIATES, FINDS_HOOKS, Role
from graphcap._trace.observer import is_entrance, needs_python, traced
from graphcap._trace.takeover.planner import How, Operation, Planner, Work
from graphcap._trace.takeover.sealed import Sealed


def read(planner: Planner, tensor: Any, name: str) -> Work | None:
    """Return work that reads an attribute which the step's own calls may change, so that no guard can stand for it."""
    role = Role.HOST if name in _torch.autograd.HELD else Role.COMPUTE
    what = Operation(name, f"{{}}.{name}", [tensor], functools.partial(getattr, tensor, name))
    work, script = planner.operation(what, How(role, only_looks=True, may_come_early=name == "grad")), planner.script
    if work is None or script is None or name != "grad" or id(tensor) not in planner.inputs.known:
        return work

    def read_once() -> Any:
        """Clipping and optimisers ask again and again, and each question would end a graph."""
        known = script.gradients
        return known[id(tensor)] if id(tensor) in known else known.setdefault(id(tensor), work())

    return read_once


def store(planner: Planner, tensor: Any, name: str, value: object) -> Work | None:
    if name == "grad" and value is None and id(tensor) in planner.inputs.known:
        return planner.call(CLEARS_GRAD, setattr, tensor, name, None, how=How(Role.HOST, retains=True, may_come_early=True))
    how = How(Role.HOST, retains=True, records=name == "requires_grad")
    return planner.call(f"setting {name}", setattr, tensor, name, value, how=how)


def grouped(group: Callable[..., Any], lists: Any, with_indices: bool = False) -> Any:
    """Stand in for ``_group_tensors_by_device_and_dtype``. Its answer, order included, follows from what is guarded."""
    with _torch.tensors.subclasses_disabled():
        groups = [(key, indices) for key, (_, indices) in group(lists, True).items()]
    return _pick(lists, groups, with_indices)


@traced
def _pick(lists: Any, groups: list[tuple[Any, list[int]]], with_indices: bool) -> Any:
    copies = [[*items] for items in lists]
    return {
        key: ([[items[at] for at in indices] if items else [] for items in copies], indices if with_indices else [])
        for key, indices in groups
    }


def backward(planner: Planner, sealed: Sealed, what: Operation, accumulates: bool) -> Work | None:
    roots, script = what.operands[0], planner.script
    role = Role.TORCH if _torch.autograd.fits_a_graph(*what.operands[:5], accumulates) else Role.HOST
    how = How(role, retains=True, records=bool(what.operands[3]), seal=sealed.backward if sealed.contexts else None)
    work = planner.operation(what._replace(name=ACCUMULATES if accumulates else DIFFERENTIATES), how)
    python_behind = functools.partial(_torch.autograd.python_behind, sealed=frozenset(sealed.contexts))
    check = planner.call(FINDS_HOOKS, python_behind, roots, how=How(role, only_looks=True))
    if script is None or work is None or check is None:
        return None

    frame = planner.inputs.frame
    while planner.hints.folds and frame is not None and not is_entrance(frame):
        planner.loops.update((id(frame.f_code), start) for start in loops_around(frame.f_code, frame.f_lasti))
        frame = frame.f_back

    def run() -> Any:
        name = check() or ("a communication hook" if planner.has_communication_hook else None)
        if name is not None:
            needs_python(Code.BACKWARD_CALLS, name)
        elif script.older_graph is not None:  # nothing shows which hooks it has
            needs_python(Code.BACKWARD_OLDER, script.older_graph)
        return work() if script.is_open else what.work()

    return run
