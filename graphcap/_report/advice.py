"""Says what to change in a stage: its causes and host calls, dearest first. Pure, but for reading source lines."""

import itertools
import linecache
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from graphcap._context.caller import is_installed
from graphcap._guards.guards import Miss
from graphcap._ir.causes import Cause, Code, Line, Severity
from graphcap._ir.remarks import HostName, Remark, Site
from graphcap._messages import advice_for, placed, words_for
from graphcap._report.guarded import count, duration
from graphcap._report.topics import NO_GAIN, OF_THE_WHOLE_STEP, Topic, topic_of

_MOST_CAUSES, _MOST_HOST_CALLS = 100, 8
_IN_FULL = 3
"""Later host calls get one line, unless they are the first of their topic."""
_MOST_NAMES = 4
_WIDTH = 112


class Entry(NamedTuple):
    topic: Topic
    remarks: Sequence[Remark]
    """This is one cause, the causes within one call of a library, or the host calls of one topic on one line."""

    @property
    def rank(self) -> tuple[bool, int, float, float]:
        first = self.remarks[0]
        gravity = 0 if first.is_host_call or self.topic is NO_GAIN else first.cause.severity
        return first.is_host_call, -gravity, -round(self.kept_out, 2), -self.seconds

    @property
    def kept_out(self) -> float:
        return sum(remark.kept_out for remark in self.remarks)

    @property
    def seconds(self) -> float:
        return sum(remark.seconds for remark in self.remarks)


def entries_of(remarks: Sequence[Remark]) -> list[Entry]:
    """Group and rank remarks. Causes lead, as each costs all of the step's Python, and then what keeps most out."""
    groups: dict[object, list[Remark]] = {}
    calling = {remark.site for remark in remarks if remark.cause.code is Code.CALLS}
    for remark in remarks:
        if remark.cause.code is Code.USES_OBJECT and remark.site in calling:  # it has looked the method up
            continue
        if remark.is_host_call and _is_bookkeeping(remark):
            continue
        topic = topic_of(remark)
        # Within one call of a library, remarks with the same remedy are one thing to change.
        if not remark.is_host_call:
            key: object = remark.site[:1], _host_name(remark) is not None or _remedy(Entry(topic, [remark]))
        elif (library := _library_of(remark)) is not None and topic.code not in OF_THE_WHOLE_STEP:
            key = library, _package_at(remark.site[0]) or remark.site[0]
        else:
            key = remark.site[:2]
        is_own_line = not remark.is_host_call and len(remark.site) < 2
        words = words_for(remark.cause._replace(where=None)) * is_own_line
        groups.setdefault((topic, key, words), []).append(remark)
    return sorted((Entry(topic_of(group[0]), group) for group in groups.values()), key=lambda entry: entry.rank)


def _is_bookkeeping(remark: Remark) -> bool:
    """An optimiser's own host calls take microseconds, and no user can leave them out."""
    is_torchs = bool(remark.site) and PurePath(remark.site[-1].file).parts[-3:-1] == ("torch", "optim")
    return is_torchs and not remark.kept_out


def advice(remarks: Sequence[Remark], seconds: float | None) -> Iterator[str]:
    """Yield the lines of advice for a stage whose calls now take ``seconds`` each."""
    entries = entries_of(remarks)
    if entries:
        yield "What to change, dearest first (docs/reference/errors.md has each code):"
    causes = sum(not entry.remarks[0].is_host_call for entry in entries)
    shown = min(causes + _MOST_HOST_CALLS, _MOST_CAUSES)
    for number, entry in enumerate(entries[:shown], 1):
        heading = f"  {number}. [{entry.topic.code}] {_title(entry)}"
        if number > causes + _IN_FULL and any(other.topic is entry.topic for other in entries[causes : number - 1]):
            yield f"{placed(heading, next(iter(entry.remarks[0].site), None))}, {_frequency(entry)}"
            continue
        prose = textwrap.wrap(_cost(entry, seconds, bool(causes)), _WIDTH) + textwrap.wrap(_remedy(entry), _WIDTH)
        yield from (heading, *(f"     {line}" for line in (*_source(entry.remarks[0].site), *prose)))
    if len(entries) > shown:
        yield f"  and {len(entries) - shown} cheaper ones"


def _title(entry: Entry) -> str:
    first = entry.remarks[0]
    if not first.is_host_call or not _is_one_call(entry):
        return words_for(first.cause._replace(where=None))
    names = list(dict.fromkeys(_name(remark.cause) for remark in entry.remarks))
    return "host call: " + ", ".join(names[:_MOST_NAMES] + ["..."] * (len(names) > _MOST_NAMES))


def _is_one_call(entry: Entry) -> bool:
    """Tell whether an entry is about host calls, and not about device calls that have no graph."""
    return entry.topic.code not in ("varies", "varying-size", "growing-size", "dropped-graph", NO_GAIN.code)


def _name(cause: Cause) -> str:
    return str(cause.data[0]) if cause.data else words_for(cause._replace(where=None))


def _source(site: Site) -> Iterator[str]:
    for depth, line in enumerate(site):
        text = textwrap.shorten(linecache.getline(line.file, line.number), 100, placeholder=" ...")
        yield f"{'  in ' if depth else 'at '}{line}" + (f": {text}" if text else "")


def _frequency(entry: Entry) -> str:
    times = sum(remark.times for remark in entry.remarks)
    often = "once" if times == 1 else f"{times:,.0f} times" if times >= 10 else f"{times:.2g} times"
    return f"{often} a call" + (f", for about {duration(entry.seconds)}" if entry.seconds else "")


def _cost(entry: Entry, seconds: float | None, is_from_a_trace: bool) -> str:
    first = entry.remarks[0]
    if first.is_host_call:
        kept_out = f"It keeps {entry.kept_out:.0%} of a call's kernels out of graphs. " * (entry.kept_out >= 0.005)
        made = f"It is made {_frequency(entry)}{' under the tracer' * (is_from_a_trace and bool(entry.seconds))}."
        return (kept_out + made * _is_one_call(entry)).strip()
    whole = f", {duration(seconds)} a call" if seconds else ""
    if first.cause.code is Code.SLOWER:
        return f"It runs plainly{whole}."
    is_eager = first.cause.severity is Severity.EAGER and first.cause.code is not Code.TOO_MANY_PATHS
    lost = "graphs and the replay" if is_eager else "replay"
    return f"It costs the {lost}: all of the step's Python runs{whole}."


def in_brief(remarks: Sequence[Remark]) -> str:
    """Return the dearest of these remarks and its remedy in one paragraph."""
    first, *others = entries_of(remarks)
    more = f" ({count(len(others), 'more cause')} will show under --capture.)" if others else ""
    return f"{placed(_title(first), next(iter(first.remarks[0].site), None))}. {_remedy(first)}{more}"


def _remedy(entry: Entry) -> str:
    first = entry.remarks[0]
    data = first.cause.data
    if data and isinstance(data[0], Miss):
        return advice_for(data[0])
    if names := list(dict.fromkeys(filter(None, map(_host_name, entry.remarks)))):
        return _for_host(names)
    library = _library_of(first)
    if library not in (None, "torch") and entry.topic.code == "varies":
        return f"This is inside {library}, so it is yours to change only if you pass it in. {entry.topic.advice}"
    if library is None or entry.topic.code in OF_THE_WHOLE_STEP:
        return entry.topic.advice.format(*data[-1:])
    if first.is_host_call:
        return f"This is inside {library}, and needs no change of yours: a replay makes the call too."
    outside = "" if _package_at(first.site[0]) else f"Make the call at {first.site[0]} outside the step, or decorate"
    return (
        f"This is inside {library}. {outside or 'Decorate'} a smaller function that does not reach this line, "
        f"such as one of yours that {library} calls. graphcap run --suggest names those that replay."
    )


def _host_name(remark: Remark) -> HostName | None:
    data = remark.cause.data
    return data[-1] if data and isinstance(data[-1], HostName) and not remark.cause.in_body else None


def _for_host(names: Sequence[HostName]) -> str:
    condition = "If it touches none of the step's Python state but its arguments"
    listed = ", ".join(name.text for name in names)
    if all(name.is_in_reach for name in names):
        return f"{condition}, write captured(host=[{listed}]), and each replay makes the call again."
    return (
        f"{condition}, list it in captured(host=[...]), and each replay makes the call again. "
        f"It has no name to import: pass the very object that this code knows as {listed}."
    )


def _library_of(remark: Remark) -> str | None:
    """Name the installed package in which a remark's line lies, if the user's own line is not the one to change.

    Warp, NumPy and the top level of torch only do what their caller has asked for.
    """
    for line in remark.site:
        package, parts = _package_at(line), PurePath(line.file).parts
        is_a_layer = package == "torch" and remark.is_host_call and parts[-2] not in ("torch", "cuda")
        if is_a_layer or package not in (None, "torch", "numpy", "warp"):
            return package
    return None


def _package_at(line: Line) -> str | None:
    parts = PurePath(line.file).with_suffix("").parts if is_installed(line.file) else ()
    return next((inner for outer, inner in itertools.pairwise(parts) if outer.endswith("-packages")), None)
