"""Finishes a call that has left its plan: the body runs from the top, with what is done already answered from a log."""

import _thread
import functools
import logging
from collections.abc import Iterable
from typing import Any

import warp as wp

from graphcap import _torch
from graphcap._cpython.interrupts import Undoing, let_go
from graphcap._guards.kinds import Kind
from graphcap._ir.causes import Cause, Code
from graphcap._ir.listener import Call
from graphcap._ir.statements import KEEPS_SIZE, autograd_of
from graphcap._messages import words_for
from graphcap._plan import verify
from graphcap._plan.capture import Resumed, Trace, capture_call
from graphcap._plan.plan import Plan
from graphcap._plan.replay import SideExit
from graphcap._plan.verify_steps import Verifier
from graphcap._stage.cache import Cache
from graphcap._stage.states import State
from graphcap._trace.record.recorder import Recorder, claim
from graphcap._trace.variables.log import Log

logger = logging.getLogger("graphcap")


def replay(name: str, cache: Cache, state: State, found: list[Any], call: Call, verifies: bool) -> object:
    """Replay a plan with statements, and finish the call if it leaves the plan."""
    assert state.plan is not None
    cache.counts.replays += 1
    cache.cause = None
    verifier = Verifier(state.plan.paths) if verifies else None
    result = state.plan.replay(found, call, verifier)
    if type(result) is SideExit:
        result = (
            _verify(name, cache, state.plan, result, call)
            if result.is_at_end
            else _finish(name, cache, state, result, call)
        )
    if verifier is not None and verifier.faults:
        raise verify.error_for(name, verifier.faults[0])
    return result


def _verify(name: str, cache: Cache, plan: Plan, side: SideExit, call: Call) -> object:
    """Run the body against the log of a whole replay, and compare what the two have asked for."""
    log = Log(side.log, side.states, verifies=True)
    recorder, trace, result = _rerun(cache, plan, log, call)
    verify.check_trust(name, plan.trusted_calls, trace.trusted_calls or {}, in_order=False)
    verify.check_rerun(name, plan.paths, recorder.recording.top, log.repeated)
    verify.check_constants(name, side.path.effects.model, result)
    return result


def _finish(name: str, cache: Cache, state: State, side: SideExit, call: Call) -> object:
    plan, counts, feedback, error = state.plan, cache.counts, cache.feedback, side.exit.error
    assert plan is not None
    counts.replays, counts.captures, plan.lost_exits = counts.replays - 1, counts.captures + 1, plan.lost_exits + 1
    plan.labels.update(label for about in side.misses for label in about.numbers)
    plan.may_leave = True
    cache.cause = Cause(Code.TOO_MANY_PATHS, where=side.path.statements[side.exit.at].site.line)
    if (guess := side.wrong_guess) is not None:
        feedback.hints = feedback.hints._replace(unsteady=feedback.hints.unsteady | {guess.site.line})
    goes_on = guess is None and plan.may_grow(side) and _guard_holds(state, side, call)
    if _torch.is_out_of_memory(error) and _torch.shortage.make_room(cache.ledger) and side.may_try_again:
        error = None  # so the rerun makes the call, and goes on eagerly
    try:
        _, trace, result = _rerun(cache, plan, Log(side.log, side.states, error, goes_on), call)
        cache.cause = trace.cause
        if trace.remarks:
            cache.findings = cache.findings._replace(remarks=trace.remarks)
        logger.debug("stage %r left its plan: %s", name, words_for(trace.cause) if trace.cause else "captured")
        if trace.path is not None:
            plan.add(trace.path, side)
        plan.lost_exits -= trace.path is not None or (trace.cause is not None and trace.cause.code is Code.IN_DEBT)
        return result
    finally:
        if side.path.statements[side.exit.at].name == KEEPS_SIZE:  # last, so that the rerun has sketched the new sizes
            feedback.revise_sizes(was_a_guess=True)
        if feedback.hints != plan.hints:
            cache.forget(state)
        elif plan.is_a_loss or side.has_polled:
            cache.give_up_on(state, cache.cause)
        cache.review()


def _guard_holds(state: State, side: SideExit, call: Call) -> bool:
    """Return True if the plan's guard still holds. A new path relies on it, and another thread may have intervened.

    The replay itself may have changed whether a tensor needs a gradient, which does not count.
    """
    found = state.check(*call)
    if type(found) is list:
        return True
    is_of_a_tensor = state.trace.guard.about[found[0]].kind is Kind.TENSOR
    return is_of_a_tensor and any(autograd_of(statement).retains for statement in side.path.statements[: side.exit.at])


def _rerun(cache: Cache, plan: Plan, log: Log, call: Call) -> tuple[Recorder, Trace, object]:
    options = cache.options
    recorder = Recorder(None if options.device is None else wp.get_device(options.device))
    with Undoing(functools.partial(_let_go, log.locks), recorder.end):
        claim.wait_for(recorder)
        return recorder, *capture_call(recorder, call, cache.context, bool, Resumed(plan, log))


def _let_go(locks: Iterable[Any]) -> None:
    """Release the locks that a rerun holds, as it may have raised between taking one and the ``try`` after that."""
    for lock in locks:
        if type(lock) is _thread.RLock:
            let_go(lock)
