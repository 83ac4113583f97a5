"""One instance's graphs and counters."""

import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphcap._backend.runtime import Device
from graphcap._graphs.follow import Follower
from graphcap._launch.scopes import CaptureClass
from graphcap._observe.guards import Guard, Guarded, describe
from graphcap._observe.hazards import Hazard
from graphcap._observe.kinds import Kind, kind_of
from graphcap._stage import phases
from graphcap._stage.options import Options
from graphcap._stage.phases import History, Recurrence
from graphcap._stage.plan import Plan


class Entry:
    """One state of the step. It has a plan, or the hazard that rules one out."""

    __slots__ = ("breach", "check", "follows", "guard", "hazard", "hits", "loops", "next", "plan", "used", "variant")

    def __init__(self, guard: Guard, variant: Any, plan: Plan | None, hazard: Hazard | None) -> None:
        self.guard, self.check, self.variant, self.plan, self.hazard = guard, guard.check, variant, plan, hazard
        self.loops: Sequence[Any] = ()
        self.follows = False
        self.breach: str | None = None
        """How this state does more than the stage's declared class allows."""
        self.hits = self.used = self.next = 0


class Miss(NamedTuple):
    """The first thing that differs from the nearest old state."""

    about: Guarded
    now: str

    def __str__(self) -> str:
        about = self.about
        if about.kind in (Kind.ARRAY, Kind.TENSOR):
            change = f"is a new {'array' if about.kind is Kind.ARRAY else 'tensor'}"
        else:
            change = "has changed" if about.was == self.now else f"was {about.was} and is {self.now}"
        return f"{about.label} {change}" + (f" ({about.where} reads it)" if about.where else "")

    @property
    def is_avoidable(self) -> bool:
        """False for the states that the step moves through by itself, and for the branches that a variable takes."""
        return not self.about.written and not self.about.of_variable

    @property
    def advice(self) -> str:
        if self.about.kind is Kind.ARRAY:
            return "Write into the old one with .assign(...) to keep the graph."
        if self.about.kind is Kind.TENSOR:
            return "Write into the old one with .copy_(...) to keep the graph."
        if self.about.kind in (Kind.VALUE, Kind.BYTES):
            return "Keep a value that changes in a device array, to keep the graph."
        return "Set it before the first call, or name it in ignore= if the device work does not depend on it."


class Counters:
    __slots__ = ("captures", "eager", "follows", "replays")

    def __init__(self) -> None:
        self.eager = self.captures = self.replays = self.follows = 0

    def add(self, other: "Counters") -> None:
        for name in Counters.__slots__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class Cache(Counters):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.lock = threading.Lock()
        self.reason: str | None = None
        self.capture_class: CaptureClass | None = None
        self.misses: deque[Miss] = deque(maxlen=16)
        self.embedded: Any = None
        """What the step read when it was recorded into the user's own capture."""
        self.reset()

    def reset(self) -> None:
        self.history = History(self.options.warmup)
        self.entries: dict[int, Entry] = {}
        self.last: Entry | None = None
        self.expected: Entry | None = None
        """The entry with a plan that followed the last one before, which the next call tries first."""
        self.clock = self.python_calls = self.resting = 0
        self.rests_following = False
        self.device: Device | None = None
        self.follower: Follower | None = None
        self.follows_misses = False
        self.stuck: str | None = None
        """Why follow mode has been given up."""
        self.splits: Sequence[Hazard] = ()
        self.varying: set[str] = set()
        """The paths of the numbers that captures follow as variables."""
        self.is_frozen = self.options.frozen
        self._frozen_writes: set[str] | None = None
        self.floating: set[str] = set()
        self.fixed: set[str] = set()
        self.addresses: dict[str, int] = {}
        self.last_tensors: dict[int, weakref.ref[Any]] = {}
        self._recent: deque[Any] = deque(maxlen=max(self.options.max_graphs, 2))
        self._in_a_row = 0

    @property
    def graphs(self) -> int:
        pieces = len(self.follower.pieces) if self.follower is not None else 0
        return pieces + sum(entry.plan is not None for entry in list(self.entries.values()))

    def find(self, variant: Any, function: Any, args: Any, kwargs: Any) -> tuple[Entry | None, Any]:
        """An entry and what its guard found; or None, and how the guard that got furthest failed, if any."""
        nearest = None
        for entry in reversed(self.entries.values()):
            if entry.variant == variant:
                found = entry.check(function, args, kwargs)
                if type(found) is list:
                    return entry, found
                if nearest is None or found[0] > nearest[0]:
                    nearest = (*found, entry)
        return None, nearest

    def note_hit(self, entry: Entry) -> None:
        if not entry.hits or self.history.misses:
            self.history = phases.after_first_hit(self.history) if not entry.hits else self.history._replace(misses=0)
        if self.varying and self.follower is not None and not any(other.hits for other in self.entries.values()):
            self.follower.pieces.clear()  # the entries do their work from now on
        self._in_a_row = 0
        entry.hits += 1
        self.note_use(entry)

    def note_use(self, entry: Entry) -> None:
        self.clock = entry.used = self.clock + 1
        if self.last is not None:
            self.last.next = id(entry)  # not a reference: a cycle would keep evicted graphs until a collection
        following = self.entries.get(entry.next)
        self.last, self.expected = entry, following if following is not None and following.hits else None

    def note_miss(self, nearest: Any) -> tuple[Miss | None, Recurrence]:
        self.expected = self.last = None
        if nearest is None:
            return None, Recurrence()
        number, value, entry = nearest
        about = entry.guard.about[number]
        token = (about.label, _token(value))
        self._in_a_row = self._in_a_row + 1 if self._recent and self._recent[-1] == token else 0
        # A decision has only two outcomes, so that one of them comes back says little about the whole state.
        recurrence = Recurrence(self._in_a_row >= 4 if about.of_variable else token in self._recent, self._in_a_row)
        self._recent.append(token)
        self.misses.append(Miss(about, describe(value)))
        return self.misses[-1], recurrence

    def keep(self, entry: Entry) -> None:
        while self.entries and (len(self.entries) >= self.options.max_graphs or self.graphs >= self.options.max_graphs):
            oldest = min(self.entries.values(), key=lambda other: other.used)
            in_rotation = self.clock - oldest.used <= 2 * self.options.max_graphs
            hits = self.entries.pop(id(oldest)).hits
            self.history = phases.after_eviction(self.history, hits, in_rotation, bool(self.varying))
        self.entries[id(entry)] = entry
        self.note_use(entry)

    def stays_frozen(self, writes: Sequence[str] | None) -> bool:
        """Of a call that has run Python, with the paths that it wrote, or None if they are not known.

        A frozen guard holds only what its own call wrote, which is enough while every call writes the same paths.
        """
        if self.is_frozen and self.entries and (writes is None or set(writes) != self._frozen_writes):
            self.is_frozen, self.entries, self.last, self.expected = False, {}, None, None
            self.history = History(0)
        self._frozen_writes = None if writes is None else set(writes)
        return self.is_frozen

    def make_room(self) -> None:
        """Follow mode has more sequences of ops than it has graphs."""
        most = self.options.max_graphs
        self.drop_unused(keep=most // 4 or 1)
        if self.varying and len(self.entries) > (most // 2 or 1):  # it takes more branches than there are graphs
            del self.entries[id(min(self.entries.values(), key=lambda entry: entry.hits))]
            self.last = self.expected = None
            self.history = phases.after_eviction(self.history, 0, has_variables=True)

    def find_varying(self) -> None:
        """Take every number that two states disagree on, or that has caused a miss, to change again."""
        seen: dict[str, str] = {}
        for entry in self.entries.values():
            for about in entry.guard.about:
                if about.is_fixed_number and seen.setdefault(about.label, about.was) != about.was:
                    self.varying.add(about.label)
        self.varying.update(miss.about.label for miss in self.misses if miss.about.is_fixed_number)

    def drop_unused(self, keep: int) -> None:
        """Graphs that never hit only cost memory and guard time. The newest stay, to tell when the state settles."""
        unused = [key for key, entry in self.entries.items() if not entry.hits]
        for key in unused[: max(len(unused) - keep, 0)]:
            self.history = phases.after_eviction(self.history, self.entries.pop(key).hits)


class _Same:
    """Equal only for the very same live object: an address alone may have been reused."""

    def __init__(self, value: Any) -> None:
        self.ref = weakref.ref(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.ref() is other.ref() is not None


def _token(value: Any) -> Any:
    kind = kind_of(value)
    if kind is Kind.VALUE:
        return value
    if kind is Kind.BYTES:
        return describe(value)
    if type(value) in (list, tuple, dict):
        return tuple(map(_token, value)) if len(value) <= 16 else object()
    return _Same(value) if type(value).__weakrefoffset__ else type(value)
