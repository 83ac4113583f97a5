"""Makes statements of backward passes, and of reads and writes of the state that autograd keeps in tensors."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from graphcap import _torch
from graphcap._cpython.bytecode import table_of
from graphcap._cpython.liveness import loops_around
from graphcap._ir.causes import Code
from graphcap._ir.statements import (
    ACCUMULATES,
    CLEARS_CASTS,
    CLEARS_GRAD,
    DIFFERENTIATES,
    FINDS_HOOKS,
    Role,
    autograd_of,
)
from graphcap._trace.observer import is_entrance, needs_python, traced
from graphcap._trace.takeover import pullbacks
from graphcap._trace.takeover.planner import How, Operation, Planner, Work, is_data
from graphcap._trace.takeover.sealed import Sealed, held_by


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
        return planner.call(
            CLEARS_GRAD, setattr, tensor, name, None, how=How(Role.HOST, retains=True, may_come_early=True)
        )
    how = How(Role.HOST, retains=True, records=name == "requires_grad")
    return planner.call(f"setting {name}", setattr, tensor, name, value, how=how)


def has_cached_casts(planner: Planner) -> bool:
    """Return whether a statement has used autocast's cache since that was cleared. A disabled scope clears it too."""
    latest_first = reversed(planner.script.statements if planner.script is not None else [])
    since = itertools.takewhile(lambda statement: statement.name != CLEARS_CASTS, latest_first)
    return any(autograd_of(statement).casts for statement in since)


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


def hook(planner: Planner, register: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
    """Return work that hooks a tensor of the step's own, if the step drops the handle. The hook runs in each replay."""
    frame = planner.inputs.frame
    instruction = frame and table_of(frame.f_code)[frame.f_lasti]
    if not instruction or instruction.uses_result or len(args) != 2 or kwargs or id(args[0]) in planner.inputs.known:
        return None
    if not planner.may_add_statements() or not planner.kept.add(args[1], frame):
        return None
    planner.variables.pin_within(held_by(args[1:], planner.inputs.known))
    what = planner.operation_of("register_hook", functools.partial(_dropping, register), args, {})
    return planner.operation(what, How(Role.HOST, retains=True, records=True, takes_objects=True, keeps_objects=True))


def _dropping(function: Callable[..., object], *args: object) -> None:
    function(*args)


def backward(planner: Planner, sealed: Sealed, engine: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
    roots, seeds, retains, creates, wanted, *_ = args
    script, accumulates = planner.script, kwargs["accumulate_grad"]
    if script is None:
        return None
    if sealed.has_pullbacks:
        pullbacks.drop_unused(planner.inputs.frame)
    hooked = _with_guarded_hooks(planner, roots)
    role = Role.TORCH if _torch.autograd.fits_a_graph([*roots, *seeds, *wanted], creates and accumulates) else Role.HOST
    runs_python = sealed.contexts or hooked or planner.kept.any
    how = How(role, retains=True, records=bool(creates), seal=sealed.backward if runs_python else None)
    name, plainly = ACCUMULATES if accumulates else DIFFERENTIATES, functools.partial(engine, *args, **kwargs)
    what = planner.operation_of(name, _torch.training.backward.run, [hooked, *args], kwargs)
    work = planner.operation(what._replace(work=plainly), how)
    python_behind = functools.partial(_torch.autograd.python_behind, sealed=sealed.contexts | sealed.closed)
    check = planner.call(FINDS_HOOKS, python_behind, roots, hooked, how=How(role, only_looks=True))
    if work is None or check is None:
        return None
    _note_loops(planner)

    def run() -> Any:
        if (found := check() or ("a communication hook" if planner.has_communication_hook else None)) is not None:
            labels = {planner.inputs.known[id(leaf)].label for leaf in hooked}  # a rerun has the replay's answer
            planner.next_hints = planner.next_hints._replace(unsteady=planner.next_hints.unsteady | labels)
            needs_python(Code.BACKWARD_CALLS, found)
        elif script.older_graph is not None:  # nothing shows which hooks it has
            needs_python(Code.BACKWARD_OLDER, script.older_graph)
        planner.kept.check()
        sealed.check_closed()
        result = work() if script.is_open else plainly()
        if accumulates and not retains:
            planner.kept.clear()
        return result

    return run


def _with_guarded_hooks(planner: Planner, roots: Sequence[Any]) -> list[Any]:
    """List the older leaves behind these tensors that have hooks, and guard which hooks those are."""
    inputs, leaves = planner.inputs, _torch.autograd.hooked_behind([root for root in roots if is_data(root)])
    found = [(leaf, inputs.known[id(leaf)]) for leaf in leaves if id(leaf) in inputs.known]
    for leaf, ref in found:
        inputs.learn(
            leaf._backward_hooks, f"{ref.name}._backward_hooks", [ref], f"the hooks of {ref.label}"
        ).is_volatile = True
        planner.use(leaf._backward_hooks)
    return [leaf for leaf, _ in found]


def _note_loops(planner: Planner) -> None:
    frame = planner.inputs.frame
    while planner.hints.folds and frame is not None and not is_entrance(frame):
        planner.loops.update((id(frame.f_code), start) for start in loops_around(frame.f_code, frame.f_lasti))
        frame = frame.f_back
