"""A guard gives the same verdict whether it is compiled or interpreted."""

import types

import pytest
from support import bump, zeros

from graphcap._guards.interpreted import interpret_checks
from graphcap._guards.refs import compile_checks
from graphcap._trace.tracer import Tracer

CHANGES = {
    "nothing": lambda s, call: None,
    "number": lambda s, call: setattr(s, "gain", 3.0),
    "array": lambda s, call: setattr(s, "x", zeros()),
    "missing attribute": lambda s, call: delattr(s, "items"),
    "item": lambda s, call: s.items.update(a=[5.0]),
    "keyword": lambda s, call: call[2].update(offset=2.0),
    "further keyword": lambda s, call: call[2].update(other=2.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_both_ways_agree(device, change):
    s = types.SimpleNamespace(x=zeros(), gain=2.0, items={"a": [1.0]})
    call = lambda s, offset: bump(s.x, s.gain * sum(s.items["a"]) + offset), (s,), {"offset": 1.0}
    bump(s.x)
    tracer = Tracer()
    tracer.trace(call)
    guard = tracer.inputs.scope, tracer.inputs.checks, [tracer.inputs.known[id(s.x)]]
    tracer.release()
    CHANGES[change](s, call)
    verdict = interpret_checks(*guard, *call)
    assert verdict == compile_checks(*guard)(*call)
    assert (verdict == [s.x]) is (change == "nothing")
