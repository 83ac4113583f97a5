"""Generated steps that read and edit containers of any size, with a caller who edits them too, against plain twins."""

import collections
import warnings

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st
from support import bump, value, zeros

import graphcap

SEQUENCE = """seen += [c[{i}]]; seen += [len(c)]; seen += [bool(c)]; c[{i}] = {v}; c.append({v}); c.append([{v}])
seen += [c.pop()]; del c[{i}]; c.extend([{v}, 7]); c += ({v},); c[{i}] = c[{j}]; c.append(c[{i}]); seen += [{v} in c]
seen += [next(iter(c))]; seen += [next(reversed(c))]; seen += [first(c, {v})]; c.reverse(); c.clear(); c.pop()"""
LINES = {
    "list": f"{SEQUENCE}; seen += c[{{i}}:{{j}}]; seen += c[{{i}}:]; seen += c[:{{j}}]; c.insert({{i}}, {{v}})\n"
    "seen += [c.pop({i})]; c.pop(0); c[{i}:{j}] = [{v}]",
    "deque": f"{SEQUENCE}; c.appendleft({{v}}); seen += [c.popleft()]; c.popleft(); c.rotate({{i}})",
    "dict": """seen += [c[{v}]]; seen += [c.get({i})]; c[{i}] = {v}; c[{v}] = [{i}]; del c[{v}]; seen += [len(c)]
seen += [c.pop({i}, None)]; seen += [c.setdefault({i}, {v})]; seen += [{i} in c]; seen += [next(iter(c))]; c[{v}] += 1
seen += [next(reversed(c))]; c.update({{{i}: 1}}); c.popitem(); seen += list(c)[-2:]; seen += [first(c, {v})]""",
    "set": """seen += [{i} in c]; c.add({i}); c.discard({i}); c.remove({v}); seen += [len(c)]; seen += [bool(c)]
seen += sorted(c)[:2]; c |= {{{i}}}""",
}
MAKERS = {
    "list": lambda size, _: [number % 3 for number in range(size)],
    "deque": lambda size, bounded: collections.deque([n % 3 for n in range(size)], size + 1 if bounded else None),
    "dict": lambda size, _: dict.fromkeys(range(size), 1),
    "set": lambda size, _: set(range(size)),
}


def first(items, unwanted):
    for item in items:
        if item != unwanted:
            return item


def compiled(lines):
    """An error in one line does not end the step."""
    body = "".join(
        f"    try: {line}\n    except (LookupError, TypeError, StopIteration): seen += [None]\n" for line in lines
    )
    names = {"first": first, "bump": bump}
    exec(f"def step(c, x):\n    seen = []\n    bump(x)\n{body}    return seen", names)
    return names["step"]


def shown(container):
    return repr(sorted(container) if type(container) is set else container)


@pytest.mark.parametrize("kind", LINES)
def test_a_step_that_edits_a_container_equals_its_twin(device, kind):
    forms, indices = LINES[kind].replace("\n", "; ").split("; "), st.integers(-3, 3)
    line = st.builds(
        lambda form, **slots: form.format(**slots), st.sampled_from(forms), i=indices, j=indices, v=st.integers(0, 2)
    )
    replays = []

    @settings(max_examples=120)
    @given(
        st.lists(line, min_size=1, max_size=4),
        st.lists(st.lists(line, max_size=1), min_size=8, max_size=8),
        st.sampled_from([0, 2, 5, 70]),
        st.booleans(),
    )
    def run(lines, between, size, bounded):
        note("\n".join(lines))
        plain, x = compiled(lines), zeros()
        step, ours, theirs = (
            graphcap.captured(plain, warmup=0),
            MAKERS[kind](size, bounded),
            MAKERS[kind](size, bounded),
        )
        for edit in map(compiled, between):
            assert repr(step(ours, x)) == repr(plain(theirs, x))
            assert shown(ours) == shown(theirs)
            edit(ours, x), edit(theirs, x)
        assert value(x) == 32
        replays.append(graphcap.stats(step).replays)

    with warnings.catch_warnings(action="ignore", category=graphcap.GraphcapWarning):
        run()
    assert sum(replays) > 2 * len(replays)
