"""``--suggest`` turns a profile into the ``--capture`` options to try."""

import collections
import re
import shlex
import statistics
from collections.abc import Sequence
from types import CodeType

from graphcap._cli import ranking, targets
from graphcap._cli.profiler import SMALL, FunctionProfile, Profile, Sample
from graphcap._cli.program import UserProgram
from graphcap._cli.ranking import Function, LaunchSite, Ranking
from graphcap._cli.targets import TargetError
from graphcap._cli.trials import Verdict
from graphcap._context.caller import is_installed
from graphcap._ir.causes import Line
from graphcap._report.guarded import duration

_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__", "__del__"})
_MANY_DECISIONS = 16
_HEADINGS = ("calls", "launches a call", "profiled time", "of all launches")


def suggestions(profile: Profile, program: UserProgram, command: Sequence[str]) -> str:
    profile = profile._replace(verdicts=_with_callers(profile))
    records = {record for stack, _, _ in profile.launches for record in stack}
    functions = {record: _described(record, profile) for record in records}
    launches: collections.Counter[LaunchSite] = collections.Counter()
    for (stack, line, is_small), count in profile.launches.items():
        where = str(Line(stack[0].code.co_filename, line)) if stack else ""
        launches[LaunchSite(tuple(functions[record] for record in reversed(stack)), where, is_small)] += count
    remarks = []
    if not profile.is_whole:
        remarks.append("The profile ends early: an interrupt, a debugger or another tracer has switched it off.")
    if launches and not profile.has_gpu:
        remarks.append("The program ran on the CPU. A replay saves its Python there, but launches only on a GPU.")
    return words_for(ranking.rank(launches), launches.total(), remarks, [*command, "run"], program.words)


def words_for(found: Ranking, total: int, remarks: Sequence[str], before: Sequence[str], after: Sequence[str]) -> str:
    """Put a ranking into words, which end with the command to try: ``before``, the options, and ``after``."""
    notes = [
        *(f"{each.name} ({each.where}) is a stage already." for each in found.stages),
        *(
            f"{_summary(each)}, but --capture {each.target} would not replay: {_for_the_command(each.obstacle)}"
            for each in found.blocked
        ),
        *(f"No trace has shown whether {each.name} replays." for each, _ in found.suggested if not each.is_tried),
        *(
            f"{each.name} tests {each.decisions} flags of the device's in a call. Each new combination of them costs a "
            "trace, so it gains only if they rarely change."
            for each, _ in found.suggested
            if each.decisions >= _MANY_DECISIONS
        ),
        *(f"{_summary(each)}, but {each.objection}" for each in found.unnamed),
        *(
            f"{line} launches in a loop {_place_of(each)}, which --capture cannot name. Move the loop's body into a "
            "function at the top level of its module, and capture that."
            for each, line in found.loops
        ),
        *(f"{_summary(each)}, but most are over {SMALL:,} elements, where graphs gain little." for each in found.large),
    ]
    if found.fragments:
        names, share = ", ".join(each.name for each, _ in found.fragments), sum(n for _, n in found.fragments) / total
        notes.append(f"Too small to gain by themselves, with {share:.0%} of all launches: {names}.")
    if not found.suggested:
        why = f"{total:,} launches, but not in a function that is called {ranking.LEAST_CALLS} times or more and spends"
        why = f" The program made {why} its time on them." if total else " The program launched no device work."
        return "\n".join([f"graphcap has nothing to suggest.{'' if notes else why}", *notes, *remarks])
    share = sum(count for _, count in found.suggested) / total
    if share < ranking.LEAST_SHARE_OF_PARTS and not found.stages:
        notes.insert(0, f"That is only {share:.0%} of all launches, so expect little gain from it alone.")
    options = [["--capture", str(function.target)] for function, _ in found.suggested]
    rows = [
        (f"{each.calls:,}", f"{each.launches_per_call:,}", duration(each.seconds), f"{count / total:.0%}")
        for each, count in found.suggested
    ]
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
    table = [
        "  ".join([*map(str.rjust, row, widths), last])
        for row, last in zip((_HEADINGS, *rows), ("try", *map(shlex.join, options)), strict=True)
    ]
    paragraphs = (
        "These functions are called often, and launch small device work:",
        "\n".join(table),
        "\n".join([*notes, *remarks]),
        "Run this, and once with --verify after 'run' to check it against eager execution:",
        shlex.join([*before, *(word for option in options for word in option), *after]),
    )
    return "\n\n".join(filter(None, paragraphs))


def _for_the_command(advice: str) -> str:
    """Spell ``host=`` as an option, and leave out the advice to run the command that is running."""
    advice = advice.replace(" graphcap run --suggest names those that replay.", "")
    return re.sub(r"write captured\(host=\[(.+?)\]\)", lambda found: f"add {_as_options(found[1])}", advice)


def _as_options(names: str) -> str:
    return " ".join(f"--host {name}" for name in names.split(", "))


def _summary(function: Function) -> str:
    counts = f"{function.calls:,} calls, launches a call: {function.launches_per_call:,}"
    return f"{function.name} ({function.where}) is called often ({counts})"


def _place_of(function: Function) -> str:
    return "at module level" if function.name == "<module>" else f"within one call of {function.name}"


def _with_callers(profile: Profile) -> dict[CodeType, Verdict]:
    """Judge functions by those that they call: one that no trial has reached, or whose trial met an unusual call."""
    verdicts = dict(profile.verdicts)
    blocking: dict[CodeType, Verdict] = {}
    launches, blocked = collections.Counter[CodeType](), collections.Counter[CodeType]()
    for (stack, _, _), count in profile.launches.items():
        codes = [record.code for record in stack]
        launches.update(dict.fromkeys(codes, count))
        at = next((at for at, code in enumerate(codes) if code in verdicts and verdicts[code].blocks_callers), None)
        if at is not None:
            blocked.update(dict.fromkeys(codes[at:], count))
            blocking |= dict.fromkeys(codes[at:], verdicts[codes[at]])
    for code, verdict in blocking.items():
        own = verdicts.get(code, Verdict(False))
        if not own.is_tried or (not own.obstacle and 2 * blocked[code] > launches[code]):
            verdicts[code] = verdict
    return verdicts


def _described(record: FunctionProfile, profile: Profile) -> Function:
    """Sum up a function's profile by medians, which leave out the call that compiled the kernels."""
    code, samples = record.code, list(record.latest) or [Sample(1, 0.0, 0.0)]
    launches, seconds, between = (statistics.median_low(column) for column in zip(*samples, strict=True))
    where = str(Line(code.co_filename, code.co_firstlineno))
    function = Function(code.co_qualname, where, record.calls, launches, seconds, between, is_stage=record.is_stage)
    function = function._replace(period=(record.first_launch, record.last_launch))
    if code.co_name == "<module>" or code.co_name in _CONSTRUCTORS:
        return function
    try:
        target = targets.target_of(code, record.names, profile.imported)
    except TargetError as error:
        is_foreign = is_installed(code.co_filename, str(record.names.get("__name__")))  # so not the user's to edit
        return function if is_foreign else function._replace(objection=str(error))
    verdict = profile.verdicts.get(code, Verdict(False))
    function = function._replace(target=str(target), is_tried=verdict.is_tried)
    return function._replace(obstacle=verdict.obstacle, decisions=verdict.decisions)
