"""Which targets are refused, from the source and in the live module."""

import re
import textwrap

import pytest

from graphcap._cli import sources, targets
from graphcap._cli.targets import TargetError

MODULE = textwrap.dedent("""
    import contextlib, functools

    def step():
        def inner(): ...
    def frames():
        yield
    async def serve(): ...
    @contextlib.contextmanager
    def scope():
        yield

    class Base:
        def advance(self): ...
    class Sim(Base):
        @property
        def energy(self): ...
        @functools.cached_property
        def mass(self): ...
        @staticmethod
        def each():
            yield

    sim, dt = Sim(), 0.1
""")


def from_source(name, text=MODULE):
    sources.check(targets.parse(f"m:{name}"), sources.parsed(text.encode()))


def live(name, text=MODULE):
    exec(text, names := {"__name__": "m"})
    targets.resolve(targets.parse(f"m:{name}"), names)


@pytest.mark.parametrize(
    ("spelling", "said"),
    [
        ("step", "Did you mean __main__:step?"),
        ("Sim.step", "Did you mean __main__:Sim.step?"),
        ("pkg.sim.step", "Did you mean pkg.sim:step?"),
        ("sim::Sim:step()", "Did you mean sim:Sim.step?"),
        ("folder/sim.py:Sim.step", "Did you mean sim:Sim.step?"),
        ("sim:main.<locals>.step", "is local"),
        *((text, "Write module:function") for text in ("", ":", "sim:", ".sim:step", "sim.py", "sim:a b")),
    ],
)
def test_a_malformed_target_is_respelled(spelling, said):
    with pytest.raises(TargetError, match=re.escape(said)):
        targets.parse(spelling)


@pytest.mark.parametrize("check", [from_source, live])
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("stepp", "module m has no 'stepp'. Did you mean m:step?"),
        ("advance", "Did you mean m:Base.advance"),
        ("Sim.advanse", "Sim has no 'advanse'. Did you mean m:Sim.advance"),
        ("Bsae.advance", "module m has no 'Bsae'. Did you mean m:Base.advance"),
        ("Base", "is a class. Name one of its methods. Did you mean m:Base.advance?"),
        ("step.inner", "is local"),
        *((name, "is a property") for name in ("Sim.energy", "Sim.mass")),
        *((name, "is a generator") for name in ("frames", "serve", "scope", "Sim.each")),
    ],
)
def test_what_can_be_no_stage_is_refused(check, name, said):
    with pytest.raises(TargetError, match=re.escape(said)):
        check(name)


@pytest.mark.parametrize(
    ("check", "name", "said"),
    [
        (live, "sim.advance", "Did you mean m:Sim.advance?"),
        (live, "dt", "of type float"),
        (from_source, "inner", "local"),
    ],
)
def test_what_only_one_check_can_tell(check, name, said):
    with pytest.raises(TargetError, match=re.escape(said)):
        check(name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("dumps", "from json import *"),
        ("dumps", "from json import dumps"),
        ("step", "globals()['step'] = print"),
        ("step", "def make():\n    globals()['step'] = print\nmake()"),
        ("step", "def make():\n    global step\n    def step(): ...\nmake()"),
        ("step", "try:\n    from nowhere import step\nexcept ImportError:\n    def step(): ..."),
        ("step", "def run(f): return lambda: list(f())\n@run\ndef step(): yield"),
        ("Sim.step", "class Sim: ...\nSim.step = print"),
        ("Sim.step", "class Sim: ...\nsetattr(Sim, 'step', print)"),
        ("Sim.step", "class Sim: ...\ndef add():\n    setattr(Sim, 'step', print)\nadd()"),
        ("Sim.encode", "import json\nclass Sim(json.JSONEncoder): ..."),
        ("Sim.encode", "from json import JSONEncoder\nclass Sim(JSONEncoder): ..."),
        ("Sim.__step", "class Sim:\n    def __step(self): ..."),
    ],
)
def test_the_source_never_refuses_what_exists(name, text):
    from_source(name, text)
    live(name, text)
