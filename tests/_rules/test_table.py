"""Each case names a call and how a replay treats it. To test a new row of the table, add a case."""

import bisect
import collections
import gc
import heapq
import math
import operator
import os
import random
import re
import struct
import subprocess
import sys
import time
import weakref
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
from support import bump, keep_python, repeat, twins, zeros

import graphcap
from graphcap._rules.callables import describe, functions
from graphcap._rules.rule import Rule
from graphcap._rules.table import TABLE, RuleTable, rule_for
from graphcap._trace import lookout
from graphcap._trace.tracer import Tracer

# The replay, the callable, and its arguments as a function of a number that changes in mid-run.
CASES = [
    ("compute", abs, lambda n: [-n]),
    ("compute", len, lambda n: [[0] * n]),
    ("compute", repr, lambda n: [[n]]),
    ("compute", str, lambda n: [n]),
    ("compute", math.hypot, lambda n: [n, 2.0]),
    ("compute", operator.mul, lambda n: [n, 3]),
    ("compute", struct.pack, lambda n: ["i", n]),
    ("compute", zlib.crc32, lambda n: [bytes(n)]),
    ("compute", str.zfill, lambda n: ["1", n]),
    ("compute", np.sqrt, lambda n: [n]),
    ("compute", np.prod, lambda n: [(n, 2)]),
    ("compute", np.zeros, lambda n: [n]),
    ("compute", np.float32, lambda n: [n]),
    ("compute", wp.sin, lambda n: [float(n)]),
    ("skip", getattr, lambda n: [SimpleNamespace(a=n), "a"]),
    ("skip", setattr, lambda n: [SimpleNamespace(a=0), "a", n]),
    ("skip", isinstance, lambda n: [n, (str, int if n > 1 else float)]),
    ("skip", hash, lambda n: [(n, 1)]),
    ("skip", list, lambda n: [[n]]),
    ("skip", dict, lambda n: [[("a", n)]]),
    ("skip", list.append, lambda n: [[], n]),
    ("skip", list.reverse, lambda n: [[0, n]]),
    ("skip", dict.get, lambda n: [{"a": n}, "a"]),
    ("skip", dict.update, lambda n: [{"a": 0}, {"a": n}]),
    ("skip", dict.setdefault, lambda n: [{}, "a", n]),
    ("skip", set.add, lambda n: [set(), n]),
    ("skip", collections.deque.rotate, lambda n: [collections.deque([0, n])]),
    ("skip", heapq.heappushpop, lambda n: [[n], 0]),
    ("skip", operator.itemgetter(0), lambda n: [[n]]),
    ("compute", re.compile("a").findall, lambda n: ["a" * n]),
    ("ask", sys.getrecursionlimit, lambda n: []),
    ("host", os.getpid, lambda n: []),
    ("host", os.getcwd, lambda n: []),
    ("host", np.random.seed, lambda n: [n]),
    ("host", print, lambda n: [n]),
    ("host", random.random, lambda n: []),
    ("host", random.uniform, lambda n: [0, n]),
    ("host", np.random.rand, lambda n: [2]),
    ("host", wp.synchronize, lambda n: []),
    ("host", wp.array.numpy, lambda n: [zeros(n)]),
    ("device", wp.array.fill_, lambda n: [zeros(), float(n)]),
    ("refuse", time.sleep, lambda n: [0]),
    ("refuse", os.chdir, lambda n: ["."]),
]


def name_of(case):
    return getattr(case[1], "__qualname__", type(case[1]).__name__)


@pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning")
@pytest.mark.parametrize(("replay", "function", "arguments"), CASES, ids=map(name_of, CASES))
def test_a_call_is_replayed_as_its_rule_says(device, replay, function, arguments):
    assert rule_for(describe(function, arguments(1))).replay == replay

    def make():
        state = SimpleNamespace(x=zeros(), args=None)

        def step():
            bump(state.x)
            return function(*state.args)

        def call(step, number):
            if number in (0, 8):
                state.args = arguments(1 + number)
            return step()

        return step, call, state

    step = twins(make, 24, last=6, bodies=6 * (replay == "refuse"))
    assert (graphcap.stats(step).replays == 0) == (replay == "refuse")


@pytest.mark.parametrize(
    ("source", "replay", "reach"),
    [
        ("torch.add, [x, x]", "device", "heard"),
        ("x.sum, []", "device", "heard"),
        ("torch.ops.aten.add, [x, x]", "device", "unheard"),
        ("torch.tensor, [[x]]", "device", "unheard"),
        ("torch.Tensor.item, [x]", "host", "waits"),
        ("torch.Generator().get_state, []", "host", "waits"),
        ("torch.cuda.synchronize, []", "host", "unheard"),
        ("torch.is_grad_enabled, []", "skip", "heard"),
        ("torch.get_default_dtype, []", "ask", "heard"),
        ("x.is_pinned, []", "ask", "heard"),
        ("x.data_ptr, []", "refuse", "unheard"),
        ("torch.linalg.svdvals, [x]", "refuse", "changed"),
    ],
)
def test_the_rules_of_torch(source, replay, reach):
    torch = pytest.importorskip("torch")
    rule = rule_for(describe(*eval(source, {"torch": torch, "x": torch.ones(2, 2)})))
    assert (rule.replay, rule.device) == (replay, reach)


def test_every_row_is_consistent():
    calls = Tracer().calls
    assert {rule.reads for rule in TABLE.rows} - {None} == calls.readers.keys()
    assert {rule.writes for rule in TABLE.rows} - {None} == calls.writers.keys()
    for rule in TABLE.rows:
        assert rule.reads is None or rule.replay != "refuse", rule
        assert rule.reads is not None or rule.writes is None, rule
        is_skipped_in_c = rule.replay in ("skip", "ask") and rule.covers.forms != ("python",) and not rule.statement
        assert rule.reads is not None or not is_skipped_in_c, rule


def test_a_method_has_one_rule_whether_it_is_bound_or_not():
    assert rule_for(describe([].append, [1])) == rule_for(describe(list.append, [[], 1]))
    assert rule_for(describe(list.append, None)).replay == "refuse"


def test_an_earlier_row_comes_first():
    table, call = RuleTable([Rule(functions("_bisect"), "host"), *TABLE.rows]), describe(bisect.bisect_left, [[], 1])
    assert (table.rule_for(call).replay, rule_for(call).replay) == ("host", "compute")


def test_the_table_keeps_no_class_alive():
    class Items(list):
        pass

    rule_for(describe(Items, [])), rule_for(describe(Items().append, [1]))
    gone = weakref.ref(Items)
    del Items
    gc.collect()
    assert gone() is None


def test_the_table_imports_no_torch():
    source = "import sys, graphcap._rules.table; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source], check=False).returncode == 0


@pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning")
@pytest.mark.parametrize("has_row", [False, True])
def test_one_row_reaches_the_tracer_follow_mode_and_explain(device, monkeypatch, has_row):
    rows = [Rule(functions("posix nt", "get_inheritable"), "host", device="heard")] * has_row
    monkeypatch.setattr(TABLE, "__dict__", vars(RuleTable([*rows, *TABLE.rows])))
    x = zeros()
    alone = graphcap.captured(lambda: (bump(x), os.get_inheritable(1)))
    after_a_cause = graphcap.captured(lambda: (bump(x), keep_python(), os.get_inheritable(1)))
    repeat(alone, 6), repeat(after_a_cause, 6)
    assert (graphcap.stats(alone).replays > 0) == has_row
    assert lookout._is_quiet(os.get_inheritable, [1]) == has_row
    expected = "host call: get_inheritable" if has_row else "it calls posix.get_inheritable"
    assert expected in str(graphcap.explain(after_a_cause))
