"""Handles the calls that walk a nest of data, as those of ``json``, ``pickle``, ``copy`` and ``statistics`` do.

Data is *plain* if it consists of lists, tuples and dicts around numbers, strings, bytes, None and NumPy's arrays. No
Python of the user's runs when such a call walks it, so the call need not be traced. Any other data is left to the
tracer.
"""

import collections
import copy
import functools
import io
import itertools
import operator
import pickle
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from graphcap._guards.kinds import SIMPLE, Kind, kind_of
from graphcap._ir.statements import Role
from graphcap._trace.takeover.planner import How, Planner, Work
from graphcap._trace.variables.piles import Piled

_ATOMS = frozenset({*SIMPLE, bytes, np.bool_, *(np.dtype(code).type for code in np.typecodes["AllInteger"] + "efd")})
_NESTS = frozenset({list, tuple, dict})
_OF_JSON = _NESTS | {collections.OrderedDict, collections.defaultdict, collections.Counter}
"""JSON does not tell these mappings from a dict."""
_DEEPEST = 8
_MOST_PARTS = 50_000
_MOST_LOADED = 1024
"""Each value that is loaded from changing text costs a statement, unless it is in a list of nothing but atoms."""


def _is_flat(value: Any) -> bool:
    return type(value) is list and _ATOMS.issuperset(map(type, value))


def _parts(data: Any, is_leaf: Callable[[Any], bool], nests: Container[type] = _NESTS) -> list[Any] | None:
    """List each container and each leaf of plain data as often as it occurs. Return None for other data."""
    parts, level = list[Any](), [data]
    for _ in range(_DEEPEST):
        parts, below = parts + level, list[Any]()
        for part in level:
            if type(part) in _ATOMS or is_leaf(part):
                continue
            if type(part) not in nests or len(parts) + len(below) + len(part) > _MOST_PARTS:
                return None
            below += itertools.chain(*part.items()) if isinstance(part, dict) else part
        if not (level := below):
            return parts
    return None


def _is_plain(value: Any) -> bool:
    return _parts(value, _is_flat) is not None


def _has_repeats(parts: Sequence[Any], classes: Container[type]) -> bool:
    found = [id(part) for part in parts if type(part) in classes and (part or type(part) is not tuple)]
    return len(set(found)) != len(found)


def _rebuilt(data: Any, is_leaf: Callable[[Any], bool], exchange: Callable[[Any], Any]) -> Any:
    """Return new containers around what ``exchange`` gives for each leaf. The keys of a dict are no leaves."""
    if type(data) in _ATOMS or is_leaf(data):
        return exchange(data)
    if isinstance(data, dict):
        return {key: _rebuilt(item, is_leaf, exchange) for key, item in data.items()}
    return type(data)([_rebuilt(item, is_leaf, exchange) for item in data])


def _holds(value: Any, ids: Container[int]) -> bool:
    return id(value) in ids or (type(value) in (list, tuple) and any(_holds(item, ids) for item in value))


def _are_the_same_texts(value: Any, traced: Any) -> bool:
    if type(traced) in (list, tuple):
        return type(value) is type(traced) and all(map(_are_the_same_texts, value, traced))
    return value is traced or type(traced) not in (str, bytes)


class _Unpickler(pickle.Unpickler):
    """Loads only what needs no class or function, and so runs no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(name)


def _unpickled(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def _loaded(load: Callable[[Any], Any], text: Any) -> list[Any]:
    """Return a string that describes the containers of the data, then the data, and then its leaves.

    The string is empty if the text does not stand for plain data.
    """
    try:
        data = load(text)
    except Exception:  # noqa: BLE001  # the step's own call will raise it
        return [""]
    parts = _parts(data, _is_flat)
    if parts is None or len(parts) > _MOST_LOADED or _has_repeats(parts, _NESTS):
        return [""]
    leaves: list[Any] = []

    def note(leaf: Any) -> bool:
        leaves.append(leaf)
        return type(leaf) is list

    return [repr(_rebuilt(data, _is_flat, note)), data, *leaves]


def _list_at(items: list[Any], at: int) -> list[Any]:
    return list(items[at])


class PlainData:
    """Each public method returns what to do in place of a call, or None to leave the call as it is."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._inputs, self._variables = planner, planner.inputs, planner.variables

    def _is_whole(self, part: Any) -> bool:
        """Return whether a replay has a part of the data as one object, whose contents no guard has seen."""
        if type(part) is np.ndarray:
            return not part.dtype.hasobject
        return type(part) in _NESTS and id(part) in self._variables.live

    def looks_plain(self, data: Any) -> bool:
        return _parts(data, self._is_whole, _OF_JSON) is not None

    def _guarded_parts(self, data: Any, nests: Container[type] = _NESTS) -> list[Any] | None:
        """List the parts of plain data, and see to it that a replay's data is like it. Return None for other data."""
        script, live = self._planner.script, self._variables.live
        if (parts := _parts(data, self._is_whole, nests)) is None:
            return None
        containers = [part for part in parts if type(part) in nests]
        for container in containers:
            if (variable := live.get(id(container))) is None:
                self._planner.use(container)
                continue
            if script is None or not self._planner.may_add_statements(in_a_body=True):
                return None
            if isinstance(variable, Piled) or not _is_plain(container):
                return None
            script.branch(variable, f"not {self._inputs.scope.constant(_is_plain)}({variable.source})")
        return parts

    def _is_a_tree(self, parts: Sequence[Any]) -> bool:
        """Return whether no list or dict occurs twice, which a copy or a pickle would show. If so, that is guarded."""
        if _has_repeats(parts, (list, dict)):
            return False
        refs = [ref for part in parts if type(part) in _NESTS and (ref := self._inputs.known.get(id(part)))]
        if len(refs) > 1:
            ids = ", ".join(f"id({ref.name})" for ref in refs)
            self._inputs.require(refs[-1], f"len({{{ids}}}) != {len(set(refs))}", refs)
        return True

    def computed(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
        """Handle a function whose result follows from the values in its arguments."""
        if (parts := self._guarded_parts([*args, *kwargs.values()])) is None:
            return None
        return self._call(function, args, kwargs, How(), parts, functools.partial(function, *args, **kwargs))

    def as_json(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], how: How) -> Work | None:
        """Handle ``json.dumps`` or ``json.dump``. For the latter, ``how`` names the file."""
        options = [value for name, value in kwargs.items() if name != "default" or not _is_a_converter(value)]
        if (parts := self._guarded_parts([args[0], *options], _OF_JSON)) is None:
            return None
        data = _rebuilt(args[0], self._is_whole, lambda leaf: leaf)
        return self._call(function, [data, *args[1:]], kwargs, how, parts, functools.partial(function, *args, **kwargs))

    def pickled(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], how: How) -> Work | None:
        """Handle ``pickle.dumps`` or ``pickle.dump``, whose bytes also show which objects in the data are the same."""
        options = [arg for arg in (*args[1:], *kwargs.values()) if arg is not how.receiver]
        if not SIMPLE.issuperset(map(type, options)) or (parts := self._guarded_parts(args[0])) is None:
            return None
        variables = self._variables
        fixed = [part for part in parts if type(part) is tuple and part and kind_of(part) is Kind.VALUE]
        fixed = [part for part in fixed if not variables.holds_any(part)]
        if len(set(fixed)) != len(fixed) or _has_repeats(parts, (tuple,)) or not self._is_a_tree(parts):
            return None
        self._fix_identities([part for part in parts if type(part) in (str, bytes)])
        live, original = variables.live, variables.original_of
        work = functools.partial(function, _rebuilt(args[0], self._is_whole, original), *args[1:], **kwargs)
        data = _rebuilt(args[0], self._is_whole, lambda leaf: leaf if id(leaf) in live else original(leaf))
        return self._call(function, [data, *args[1:]], kwargs, how, [*parts, *options], work)

    def _fix_identities(self, texts: Sequence[Any]) -> None:
        """Guard which of some equal strings are one object, as a guard otherwise compares only their values."""
        live, constant = self._variables.live, self._inputs.scope.constant
        early = [found for found in {live.get(id(text)) for text in texts} if found and found.ref is not None]
        uses = collections.Counter(variable.ref for variable in early)
        for variable in (variable for variable in early if uses[variable.ref] > 1):
            self._variables.pin(variable)  # the guard computes one object for all of them
        counts = collections.Counter((type(text), text) for text in texts)
        ids = {id(text) for text in texts if counts[type(text), text] > 1 and id(text) not in live}
        for ref in list(self._inputs.refs) if ids else ():
            if (ref.kind is Kind.VALUE or ref.is_copy) and not ref.varies and _holds(ref.value, ids):
                self._inputs.require(ref, f"not {constant(_are_the_same_texts)}({ref.name}, {constant(ref.value)})")

    def _call(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], how: How, parts: list[Any], work: Work
    ) -> Work | None:
        planner, live = self._planner, self._variables.live
        if how.role is Role.COMPUTE and not any(id(part) in live or type(part) is np.ndarray for part in parts):
            return work
        return planner.operation(
            planner.operation_of(function.__name__, function, args, kwargs)._replace(work=work), how
        )

    def copied(self, data: Any) -> Work | None:
        """Handle ``copy.deepcopy``. The copy holds the very same numbers and strings, so variables pass through."""
        if (parts := self._guarded_parts(data)) is None or not self._is_a_tree(parts):
            return None
        wholes = {id(part): part for part in parts if self._is_whole(part)}
        if any(type(part) is not np.ndarray and not _is_flat(part) for part in wholes.values()) and len(wholes) > 1:
            return None  # one may hold another
        copiers = {key: self._planner.call("deepcopy", copy.deepcopy, part) for key, part in wholes.items()}
        if None in copiers.values():
            return None
        numbers = {id(part): part for part in parts if isinstance(part, np.generic)}
        return lambda: copy.deepcopy(data, numbers | {key: copier() for key, copier in copiers.items() if copier})

    def loaded(self, function: Any, text: Any) -> Work | None:
        """Handle ``json.loads`` or ``pickle.loads``. If the text changes, so may each leaf of the data."""
        if type(text) not in (str, bytes):
            return None
        planner, load = self._planner, _unpickled if function is pickle.loads else function
        if id(text) not in self._variables.live:
            return functools.partial(function, text) if _loads_plainly(load, text) else None
        if (work := planner.call("loads", functools.partial(_loaded, load), text, how=How(Role.HOST))) is None:
            return None
        flat = work()
        self._variables.pin_itself(form := self._item(flat, 0))
        if not form:
            return None
        at: Iterator[int] = itertools.count(2)
        return lambda: _rebuilt(flat[1], _is_flat, lambda _: self._item(flat, next(at)))

    def _item(self, items: list[Any], at: int) -> Any:
        name, take = ("list", _list_at) if type(items[at]) is list else ("getitem", operator.getitem)
        work = self._planner.call(name, take, items, at)
        return take(items, at) if work is None else work()


def _loads_plainly(load: Callable[[Any], Any], text: Any) -> bool:
    try:
        return _is_plain(load(text))
    except Exception:  # noqa: BLE001  # the step's own call will raise it
        return False


def _is_a_converter(value: object) -> bool:
    """Return True for a built-in class that serves as the ``default`` of ``json.dumps``."""
    return value is float or value is int or value is str
