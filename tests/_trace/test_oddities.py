"""Python's odder protocols. A case gives a body, a change to its world, and what else to compare."""

import collections
import copy
import ctypes
import enum
import functools
import sys
import types
import weakref
from types import SimpleNamespace as NS
from unittest import mock

import numpy as np
import pytest
import warp as wp
import wrapt
from support import bump, value, zeros

import graphcap

pytestmark = pytest.mark.filterwarnings("ignore::graphcap.GraphcapWarning")
CASES = {}
NOT_REPLAYED = set(
    """item_store_through_a_proxy item_store_through_a_weak_proxy mock_with_a_dict_spec unhashable_class borg borg_write
    finalizer_runs_after_the_step weak_set_keeps_a_dropped_member exception_with_fields_formatted
    slice_bound_is_a_numpy_cell""".split()
)
Mode = enum.Enum("Mode", "A B")
Key = collections.namedtuple("Key", "a b")


def case(make):
    CASES[make.__name__] = make


def setter(owner, name, new):
    return lambda: setattr(owner, name, new)


def nothing():
    pass


def history(make, decorate):
    body, change, look = (*make(), nothing)[:3]
    x, seen = zeros(), []
    step = decorate(lambda: (bump(x), body())[1])
    for call in range(9):
        if call == 5:
            change()
        seen.append((repr(step()), repr(look()), value(x)))
    return seen, step


@case
def isinstance_with_a_stored_tuple():
    s = NS(kinds=(int, str), v=1.0)
    return lambda: isinstance(s.v, s.kinds), setter(s, "kinds", (float, str))


@case
def except_with_a_stored_tuple():
    s = NS(errors=(KeyError, OSError))

    def body():
        try:
            try:
                raise KeyError
            except s.errors:
                return "inner"
        except KeyError:
            return "outer"

    return body, setter(s, "errors", (OSError,))


@case
def tuple_key_into_a_local_dict():
    s = NS(key=(Mode.A, 0))
    return lambda: {(Mode.A, 0): 1.0, (Mode.B, 0): 2.0}[s.key], setter(s, "key", (Mode.B, 0))


@case
def namedtuple_key_after_summing_the_dict():
    s = NS(key=Key(0, 0), gains={(0, 0): 1.0, (0, 1): 2.0})
    return lambda: sum(s.gains.values()) * s.gains[s.key], setter(s, "key", Key(0, 1))


@case
def pairs_deduplicated_in_a_local_set():
    s = NS(pairs=[Key(0, 1), Key(0, 2)])
    return lambda: len({p for p in s.pairs}), setter(s, "pairs", [Key(0, 1), Key(0, 1)])


@case
def fresh_dict_keyed_by_tuple_returned():
    s = NS(k=(Mode.A, 1))
    return lambda: {s.k: 1, (Mode.A, 1): 2}, setter(s, "k", (Mode.B, 1))


@case
def tuple_key_written_then_read():
    s = NS(k=Key(0, 0), d={(0, 0): 0, (0, 1): 0})

    def body():
        s.d[s.k] = 1
        return s.d[0, 1]

    def look():
        s.d.update({(0, 0): 0, (0, 1): 0})

    return body, setter(s, "k", Key(0, 1)), look


@case
def validating_descriptor_without_get():
    class Positive:
        def __set_name__(self, owner, name):
            self.name = name

        def __set__(self, obj, value):
            assert value > 0
            obj.__dict__[self.name] = value

    class Sim:
        dt = Positive()

    s = Sim()
    s.dt = 1.0
    return lambda: s.dt, setter(s, "dt", 2.0)


@case
def vars_of_a_dict_subclass():
    class Config(dict):
        pass

    c = Config()
    c.dt = 1.0
    return lambda: vars(c)["dt"], setter(c, "dt", 2.0)


@case
def write_to_the_dunder_dict_of_a_dict_subclass():
    class Config(dict):
        def __setattr__(self, name, value):
            self.__dict__[name] = value

    c = Config()
    return lambda: setattr(c, "done", True), setter(c, "done", False), lambda: c.done


@case
def slot_of_a_dict_subclass():
    class Config(dict):
        __slots__ = ("dt",)

    c = Config()
    c.dt = 1.0
    return lambda: c.dt, setter(c, "dt", 2.0)


@case
def default_factory_replaced():
    d = collections.defaultdict(lambda: 1.0)

    def body():
        v = d["a"]
        del d["a"]
        return v

    return body, setter(d, "default_factory", lambda: 2.0)


@case
def copy_of_a_list_subclass():
    class Path(list):
        pass

    p = Path([1])
    p.speed = 1.0
    return lambda: copy.copy(p).speed, setter(p, "speed", 2.0)


@case
def deepcopy_of_a_dict_subclass():
    class D(dict):
        pass

    d = D(a=1)
    d.k = 1
    return lambda: copy.deepcopy(d).k, setter(d, "k", 2)


@case
def guard_evaluates_a_cached_property():
    class Sim:
        y = wp.zeros(1)

        @functools.cached_property
        def height(self):
            return float(self.y.numpy()[0])

    s = Sim()

    def body():
        bump(s.y)
        return s.height

    return body, lambda: delattr(s, "height")


@case
def guard_fills_an_lru_cache():
    y = wp.zeros(1)

    @functools.cache
    def height():
        return float(y.numpy()[0])

    def body():
        bump(y)
        return height()

    return body, height.cache_clear


@case
def table_on_an_enum_class():
    class Gait(enum.Enum):
        WALK = 1

        def speed(self):
            return Gait.speeds[self]

    Gait.speeds = {Gait.WALK: 1.0}
    return lambda: Gait.WALK.speed(), lambda: Gait.speeds.update({Gait.WALK: 2.0})


@case
def enum_property():
    s = NS(scale=1.0)

    class Gait(enum.Enum):
        WALK = 1

        @enum.property
        def speed(self):
            return s.scale

    return lambda: Gait.WALK.speed, setter(s, "scale", 2.0)


@case
def enum_missing_hook():
    aliases = {"w": 1}

    class Gait(enum.Enum):
        WALK = 1
        RUN = 2

        @classmethod
        def _missing_(cls, v):
            return cls(aliases[v])

    return lambda: Gait("w"), lambda: aliases.update(w=2)


@case
def enum_lookup_by_namedtuple():
    class Dir(enum.Enum):
        UP = (0, 1)
        DOWN = (0, -1)

    s = NS(v=Key(0, 1))
    return lambda: Dir(s.v), setter(s, "v", Key(0, -1))


@case
def enum_method_patched():
    class G(enum.Enum):
        A = 1

        def f(self):
            return 1

    return lambda: G.A.f(), setter(G, "f", lambda self: 2)


@case
def item_store_through_a_proxy():
    d = {}
    p = wrapt.ObjectProxy(d)

    def body():
        p["a"] = 1

    return body, d.clear, lambda: d


@case
def item_store_through_a_weak_proxy():
    d = collections.OrderedDict()
    p = weakref.proxy(d)

    def body():
        p["a"] = 1

    return body, d.clear, lambda: d


@case
def mock_with_a_dict_spec():
    m = mock.MagicMock(spec=dict)

    def body():
        m["a"] = 1

    return body, nothing, lambda: m.__setitem__.call_count


@case
def lru_cache_of_a_partial():
    f = functools.cache(functools.partial(pow, 2))
    return lambda: f(3), nothing


@case
def unhashable_class():
    class Meta(type):
        def __eq__(cls, other):
            return cls is other

    class C(metaclass=Meta):
        k = 1

    c = C()
    return lambda: c.k, nothing


@case
def counter_dicts_become_one():
    s = NS(a={"n": 0}, b={"n": 0})

    def body():
        s.a["n"] += 1
        return s.b["n"]

    return body, lambda: setattr(s, "a", s.b)


@case
def counter_cells_become_one():
    def mk():
        n = 0

        def inc():
            nonlocal n
            n += 1

        return inc, lambda: n

    (i1, _), (i2, g2) = mk(), mk()
    s = NS(inc=i1, get=g2)
    return lambda: (s.inc(), s.get()), setter(s, "inc", i2)


@case
def vectors_become_one():
    s = NS(a=wp.vec3(), b=wp.vec3())

    def body():
        s.a[0] = 1.0
        return s.b[0]

    def look():
        s.a[0] = 0.0

    return body, lambda: setattr(s, "a", s.b), look


@case
def finalizer_runs_after_the_step():
    pool = NS(live=0)

    class Request:
        def __init__(self):
            pool.live += 1

        def __del__(self):
            pool.live -= 1

    s = NS(request=Request())

    def look():
        s.request = Request()

    def body():
        s.request = None
        return pool.live

    return body, nothing, look


@case
def weak_set_keeps_a_dropped_member():
    class Body:
        pass

    alive, s = weakref.WeakSet(), NS()

    def look():
        s.body = Body()
        alive.add(s.body)

    def body():
        s.body = None
        return len(alive)

    return body, nothing, look


@case
def borg():
    class B:
        shared = {"k": 1}

        def __init__(self):
            self.__dict__ = B.shared

    return lambda: B().k, lambda: B.shared.update(k=2)


@case
def borg_write():
    class B:
        shared = {"k": 1}

        def __init__(self):
            self.__dict__ = B.shared

    def body():
        B().k = 1

    return body, lambda: B.shared.update(k=2), lambda: B.shared


@case
def bounded_deque_gets_none():
    d = collections.deque([0, 0, 0], maxlen=3)

    def body():
        d.appendleft("head")
        d.append("tail")

    return body, d.clear, lambda: list(d)


@case
def namespace_subclass_compared():
    class Params(NS):
        pass

    a, b = Params(k=1), Params(k=1)
    return lambda: a == b, setter(a, "k", 2)


@case
def index_of_a_namespace():
    items, want = [NS(k=1), NS(k=2)], NS(k=1)
    return lambda: items.index(want), setter(want, "k", 2)


@case
def namespace_from_a_mapping():
    d = {"k": 1}
    return (lambda: NS(d).k) if sys.version_info >= (3, 13) else nothing, lambda: d.update(k=2)


@case
def text_of_a_new_exception():
    bad = [1]
    return lambda: str(ValueError(bad)), lambda: bad.append(2)


@case
def exception_with_fields_formatted():
    e = OSError(1, "a")
    return lambda: str(e), setter(e, "strerror", "b")


@case
def callable_list():
    class Pipeline(list):
        def __call__(self):
            pass

    p = Pipeline([1])
    return lambda: 2 in p, lambda: p.append(2)


@case
def slice_bound_is_a_numpy_cell():
    n, items = np.array(1), [1, 2, 3]
    return lambda: items[:n], lambda: n.fill(2)


@case
def borrowed_setitem():
    class Bag:
        __setitem__ = object.__setattr__

    b = Bag()

    def body():
        b["done"] = True

    return body, setter(b, "done", False), lambda: b.done


@case
def ctypes_struct_property():
    class P(ctypes.Structure):
        _fields_ = [("a", ctypes.c_float)]
        scale = 1.0

    p = P(1.0)
    return lambda: p.a * p.scale, setter(P, "scale", 2.0)


@case
def special_method_added_later():
    class Box:
        pass

    b = Box()
    return lambda: 1 if b else 0, setter(Box, "__bool__", lambda self: False)


@case
def property_added_later():
    class C:
        pass

    c = C()
    log = []

    def body():
        c.k = 1

    return body, setter(C, "k", property(lambda s: 0, lambda s, v: log.append(v))), lambda: log


@case
def setattr_hook_added_later():
    class C:
        pass

    c = C()
    log = []

    def body():
        c.k = 1

    return body, setter(C, "__setattr__", lambda s, n, v: log.append(v)), lambda: log


@case
def getattr_added_later():
    class C:
        pass

    c = C()
    return lambda: getattr(c, "k", 0), setter(C, "__getattr__", lambda s, n: 1)


@case
def module_getattr_added():
    m = types.ModuleType("m")
    return lambda: getattr(m, "k", 0), setter(m, "__getattr__", lambda n: 1)


@case
def new_patched():
    class C:
        def __new__(cls):
            return 1

    return lambda: C(), setter(C, "__new__", lambda cls: 2)


@case
def aliased_special_method_patched():
    class A:
        def forward(self):
            return 1

        __call__ = forward

    a = A()
    return lambda: a.forward() + a(), setter(A, "__call__", lambda s: 2)


@case
def same_function_other_globals():
    code = compile("def f(): return K", "m", "exec")

    def load(k):
        names = {"K": k}
        exec(code, names)
        return names["f"]

    s = NS(f=load(1.0))
    return lambda: s.f(), setter(s, "f", load(2.0))


@case
def equal_ranges_with_other_steps():
    s = NS(r=range(0, 1, 5))
    return lambda: s.r.step, setter(s, "r", range(0, 1, 7))


@case
def class_name_shortcut():
    class C:
        pass

    parts = [NS(k=1) for _ in range(100)]  # enough checks for the shortcut
    return lambda: (sum([p.k for p in parts]), C.__name__), setter(C, "__name__", "D")


@pytest.mark.parametrize("name", CASES)
def test_like_eager(device, name):
    seen, step = history(CASES[name], graphcap.captured)
    assert seen == history(CASES[name], lambda step: step)[0]
    counts = graphcap.stats(step)
    assert counts.reason and not counts.replays if name in NOT_REPLAYED else counts.replays, counts
