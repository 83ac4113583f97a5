"""The typed view of a frame's stack, the table of opcodes, and the check of both against the interpreter."""

import ast
import collections
import functools
import sys
from pathlib import Path

import pytest

import graphcap
from graphcap._cpython import _memory, objects, opcodes, references, stack, startup
from graphcap._cpython.events import Hook
from graphcap._cpython.references import is_held_only_by
from graphcap._cpython.stack import Stack

PACKAGE = Path(graphcap.__file__).parent
Pair = collections.namedtuple("Pair", "first second")


class Backwards(list):
    def __iter__(self):
        return reversed(self)


def echo(*args, **kwargs):
    return args, kwargs


def observe(function, family, look):
    """Call the function, and show ``look`` the stack before each of its instructions of one family."""

    def on_start(frame):
        if frame.f_code is not function.__code__:
            return None
        view = Stack(frame)

        def on_event(frame, event, arg):
            instruction = view.table[frame.f_lasti] if event == "opcode" else None
            if instruction is not None and instruction.family.name.startswith(family):
                view.instruction = instruction
                look(view)

        return on_event

    hook = Hook()
    hook.install(on_start, False)
    try:
        return function()
    finally:
        hook.remove()
        hook.release()


PAIR, BACKWARDS = Pair(1, 2), Backwards([1, 2])
CALLS = {
    "nothing": (lambda: echo(), (echo, [], {})),
    "arguments": (lambda: echo(1, 2), (echo, [1, 2], {})),
    "keywords": (lambda: echo(1, a=2, b=3), (echo, [1], {"a": 2, "b": 3})),
    "method": (lambda: "ab".split(sep="a"), (str.split, ["ab"], {"sep": "a"})),
    "unpacked": (lambda: echo(*PAIR), (echo, [1, 2], {})),
    "unpacked with keywords": (lambda: echo(*PAIR, a=3), (echo, [1, 2], {"a": 3})),
    "items that only code can tell": (lambda: echo(*BACKWARDS, a=3), (echo, [], {"a": 3})),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_form_of_call_is_decoded(name):
    (function, expected), seen = CALLS[name], []
    observe(function, "call", lambda view: seen.append((view.call(), view.callee(), view.hides_arguments())))
    assert seen == [(expected, expected[0], name == "items that only code can tell")]


@pytest.mark.parametrize(
    ("family", "function"),
    [
        *(("call", function) for function, _ in CALLS.values()),
        ("load_attribute", lambda: PAIR.first),
        ("load_item", lambda: PAIR[0]),
        ("binary", lambda: PAIR + PAIR),
    ],
)
def test_an_instruction_is_answered(family, function):
    assert observe(function, family, lambda view: view.answer(lambda: "the answer")) == "the answer"


def test_an_operand_is_replaced():
    assert observe(lambda: echo(1, a=2), "call", lambda view: view.replace(view.depths()[1], 5)) == ((5,), {"a": 2})


def test_the_outer_callee_must_get_nothing_else():
    seen = []
    observe(lambda: (tuple(echo()), echo(echo(), 1)), "call", lambda view: seen.append(view.outer_callee()))
    assert seen == [tuple, None, None, None]


def test_no_opcode_is_in_two_families():
    assert sum(len(family.opcodes.split()) for family in opcodes.FAMILIES) == len(opcodes.FAMILY_OF)


def test_a_local_variable_counts_as_a_holder():
    holder = [object()]
    fetch = functools.partial(holder.__getitem__, 0)
    assert is_held_only_by(fetch, [holder])
    local = holder[0]
    assert not is_held_only_by(fetch, [holder])
    assert is_held_only_by(fetch, [holder, sys._getframe()]) and local


FAULTS = {
    "frames": (_memory, "_FUNCTION", 5),
    "reference counts": (references, "_OF_THE_QUESTION", references._OF_THE_QUESTION + 1),
    "value stacks": (stack, "replace", lambda slot, value: None),
    "tuples": (objects, "_item_slot", lambda items, index: (id(items) >> 3) + 1),
    "numbers": (objects, "distinct", lambda value: value),
    "dict versions": (objects, "_DICT_VERSION", 2),
}


@pytest.mark.parametrize("subject", FAULTS)
def test_another_layout_is_refused_at_the_start(monkeypatch, subject):
    if subject == "dict versions" and not objects.HAS_VERSIONS:
        pytest.skip("dicts have no version number in this Python")
    startup.check_interpreter()
    monkeypatch.setattr(*FAULTS[subject])
    with pytest.raises(graphcap.GraphcapError, match=f"its {subject} are not laid out"):
        startup.check_interpreter()


def test_raw_memory_stays_in_one_folder():
    raw = {"_memory", "WORDS", "OBJECTS", "ADDRESSES", "pythonapi", "py_object", "PyObj_FromPtr", "getrefcount"}
    found = set()
    for path in set(PACKAGE.rglob("*.py")) - set((PACKAGE / "_cpython").iterdir()):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                dotted = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
                names = set(".".join(dotted).split("."))
            else:
                names = {node.attr} - {"_memory"} if isinstance(node, ast.Attribute) else set()
            found |= {path.name} if names & raw else set()
    assert not found
