"""The rules for Python's built-ins and standard library that stay inside the step, and for graphcap's Python."""

import collections
import contextvars
import ctypes
import datetime
import functools
import itertools
import operator
import re
import struct
import types
import weakref

from graphcap._guards import places
from graphcap._guards.kinds import CONTAINERS, LRU_CACHE, Kind, is_native, kind_of, kind_of_type
from graphcap._ir.causes import Code
from graphcap._rules.callables import (
    Call,
    Callables,
    class_methods,
    classes,
    functions,
    has_args,
    has_computed_call,
    instances,
    methods,
    native,
    python,
    subclass_of,
)
from graphcap._rules.of_host import SYSTEM
from graphcap._rules.rule import Rule, Trust

_BUILTINS = "abs all any bin chr divmod hex max min oct ord pow round sorted sum"
_OPERATORS = """abs add and_ eq floordiv ge getitem gt index invert le lshift lt matmul mod mul ne neg not_ or_ pos pow
    rshift sub truediv truth xor is_ is_not concat contains countOf indexOf inv length_hint"""
_HEAP_EDITS = "heap(ify|push|pop|replace|pushpop) _?heap(ify|replace|pop)_max"
_CODECS = r"(utf_\d+(_[lb]e)?|ascii|latin_1|(raw_)?unicode_escape|escape)_(en|de)code"
_STATISTICS = "(f|geometric_|harmonic_)?mean median(_low|_high)? p?(stdev|variance) quantiles covariance correlation"
_SETTINGS = (
    "getrecursionlimit getswitchinterval getdefaultencoding getfilesystemenc.+ get_int_max_str_digits is_finalizing"
)
_MAKERS = "__new__ fromkeys from_bytes from_iterable fromhex from_buffer_copy"
_OF_CLASSES = "__subclasscheck__ __subclasshook__ __class_getitem__ __init_subclass__ mro"
_READ_ALL_ITEMS = """index count __eq__ __ne__ __or__ __hash__ union intersection difference issubset issuperset
    isdisjoint get __getitem__ __contains__"""
_KEYED = (Kind.MAPPING, Kind.SET)
_INSTANCES = (Kind.OBJECT, Kind.TENSOR)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_GETTERS = (operator.attrgetter, operator.itemgetter)
_KEEP_ARGUMENTS = (functools.partial, weakref.ref, types.MethodType, slice)


def _has_one_argument(call: Call) -> bool:
    return len(call.args) == 1


def _is_complete(call: Call) -> bool:
    return call.is_complete


def _has_a_name(call: Call) -> bool:
    return len(call.args) > 1 and issubclass(type(call.args[1]), str)


def _is_an_attribute_hook(call: Call) -> bool:
    return call.has_receiver and _has_a_name(call)


def _is_of_a_tensor(call: Call) -> bool:
    return bool(call.args) and kind_of(call.args[0]) is Kind.TENSOR


def _formats_attributes(call: Call) -> bool:
    return re.search(r"{[^}:!]*\.", call.args[0]) is not None


def _has_no_slots(call: Call) -> bool:
    return not hasattr(type(call.args[0]), "__slots__")


def _merges_one_dict(call: Call) -> bool:
    return len(call.args) == 2 and not call.names and type(call.args[1]) is dict


def _is_built_in_python(call: Call) -> bool:
    return places.is_overridden(call.function, "__init__") or type(call.function.__new__) is types.FunctionType


def _is_filled_in_python(call: Call) -> bool:
    """The native ``__new__`` of a mutable container looks at no argument."""
    return places.is_overridden(call.function, "__init__") and kind_of_type(call.function) in CONTAINERS


def _is_a_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_make") and type(cls.__new__) is types.FunctionType


def _has_native_state(cls: type) -> bool:
    return kind_of_type(cls) is Kind.OPAQUE or (kind_of_type(cls) is Kind.CONSTANT and is_native(cls))


_FUNCTIONS = [
    Rule(functions("builtins", _BUILTINS), "compute", "everything"),
    Rule(functions("builtins", "repr ascii"), "compute", "repr"),
    Rule(functions("builtins", "format"), "compute", "str"),
    Rule(functions("builtins", "len"), "compute", "size", variables="moves", device="never"),
    Rule(functions("math"), "compute", "everything"),
    Rule(functions("cmath"), "skip", "everything"),
    Rule(functions("_operator", _OPERATORS), "compute", "everything"),
    Rule(functions("_functools", "reduce"), "compute", "everything"),
    Rule(functions("_struct", "pack unpack unpack_from calcsize"), "compute", "everything"),
    Rule(functions("_bisect", "bisect_left bisect_right"), "compute", "everything"),
    Rule(functions("_ctypes", "sizeof alignment POINTER"), "compute", "everything"),
    Rule(functions("zlib", "crc32 adler32 compress decompress"), "compute", "everything"),
    Rule(functions("binascii unicodedata _stat _statistics"), "compute", "everything"),
    Rule(functions("_codecs", f"encode decode {_CODECS}"), "compute", "everything"),
    Rule(functions("_json", "encode_basestring(_ascii)?"), "compute", "everything"),
    Rule(functions("_string", "formatter_parser formatter_field_name_split"), "skip", "everything", "iterator"),
    Rule(functions("_struct", "iter_unpack"), "skip", "everything", "iterator"),
    Rule(functions("sys", "intern"), "compute", "everything"),
    Rule(functions(SYSTEM, "fspath strerror _path_normpath _path_splitroot(_ex)?"), "compute", "everything"),
    Rule(functions("_heapq", _HEAP_EDITS), "skip", "everything", "first", when=has_args(1)),
    Rule(functions("_bisect", "insort_left insort_right"), "skip", "everything", "first", when=has_args(1)),
    Rule(functions("_collections", "_count_elements"), "skip", "everything", "first", when=has_args(1)),
    Rule(functions("builtins", "hash"), "skip", "hash"),
    Rule(functions("builtins", "id"), "skip", "address", when=has_args(1)),
    Rule(functions("builtins", "iter"), "skip", "forwards", variables="moves", when=_has_one_argument),
    Rule(functions("builtins", "isinstance"), "skip", "classes", variables="passes", device="never"),
    Rule(functions("builtins", "callable"), "skip", "nothing", variables="passes"),
    Rule(functions("builtins", "issubclass"), "skip", "classes"),
    Rule(functions("builtins", "__build_class__"), "skip", "nothing", "class"),
    Rule(functions("_abc", "_abc_instancecheck"), "skip", "instance_check", variables="passes", when=has_args(2)),
    Rule(functions("_abc", "_abc_subclasscheck"), "skip", "subclass_check", when=has_args(2)),
    Rule(functions("sys", "exc_info"), "skip", "exception"),
    Rule(functions("_asyncio", "current_task"), "skip", "task", when=lambda call: not call.args),
    Rule(functions("_thread", "get_ident get_native_id"), "ask", "nothing", when=_is_complete),
    Rule(functions("sys", _SETTINGS), "ask", "nothing", when=_is_complete),
    Rule(functions(SYSTEM, "cpu_count sched_getaffinity"), "ask", "nothing", when=_is_complete),
    Rule(functions("_ctypes", "byref pointer addressof"), "skip", "pointer"),
    Rule(instances(type(vars(ctypes)["_cast"])), "skip", "pointer", when=lambda c: c.function is vars(ctypes)["_cast"]),
    Rule(instances(LRU_CACHE), "skip", "cache", when=_is_complete),
    Rule(instances(subclass_of(weakref.ref)), "skip", "referent"),
    Rule(instances(has_computed_call), "skip", "nothing", when=lambda call: not call.is_complete),
    Rule(instances(_GETTERS), "skip", "getter", when=has_args(1)),
]

_ON_DATA = [
    Rule(python("json", "dumps"), "compute", statement="json"),
    Rule(python("statistics", _STATISTICS), "compute", statement="numbers"),
    Rule(functions("_pickle", "dumps"), "compute", statement="pickle"),
    Rule(python("json", "loads"), "compute", statement="loads", when=_has_one_argument),
    Rule(functions("_pickle", "loads"), "compute", statement="loads", when=_has_one_argument),
    Rule(python("copy", "deepcopy"), "compute", statement="deepcopy", when=_has_one_argument),
]
"""These have statements for plain data only. With other data, the Python among them is traced."""

_ATTRIBUTES = [
    Rule(
        functions("builtins", "getattr"), "skip", "attribute", variables="attribute", device="never", when=_has_a_name
    ),
    Rule(functions("builtins", "hasattr"), "skip", "attribute", variables="name", device="never", when=_has_a_name),
    Rule(functions("builtins", "setattr"), "skip", "nothing", "attribute", variables="attribute", when=has_args(3)),
    Rule(functions("builtins", "delattr"), "skip", "attribute", "attribute", when=_has_a_name),
    Rule(functions("builtins", "vars"), "skip", "attributes", when=has_args(1)),
    Rule(native(".*", "__getattribute__"), "skip", "attribute", when=_is_an_attribute_hook),
    Rule(native(".*", "__setattr__"), "skip", "nothing", "attribute", variables="stores", when=_is_an_attribute_hook),
    Rule(native(".*", "__delattr__"), "skip", "attribute", "attribute", when=_is_an_attribute_hook),
]

_CONTAINER_METHODS = [
    Rule(methods(CONTAINERS, "__len__"), "skip", "size", variables="moves"),
    Rule(methods(CONTAINERS, "__getitem__"), "skip", "subscript", when=has_args(2)),
    Rule(methods(CONTAINERS, "get"), "skip", "item", variables="stores", when=has_args(2)),
    Rule(methods(_KEYED, "__contains__"), "skip", "item", when=has_args(2)),
    Rule(methods(Kind.MAPPING, "__setitem__"), "skip", "nothing", "item", variables="stores", when=has_args(3)),
    Rule(methods(Kind.MAPPING, "setdefault"), "skip", "item", "default", variables="stores", when=has_args(2)),
    Rule(methods(Kind.MAPPING, "update"), "skip", "other_items", "items", variables="merges", when=_merges_one_dict),
    Rule(methods(_KEYED, "add"), "skip", "nothing", "member", when=has_args(2)),
    Rule(methods(_KEYED, "pop"), "skip", "nothing", "removal", variables="stores", when=has_args(2)),
    Rule(methods(_KEYED, "__delitem__ discard remove"), "skip", "nothing", "removal", when=has_args(2)),
    Rule(methods((*CONTAINERS, Kind.OBJECT), "__reduce_ex__"), "skip", "state", when=_has_no_slots),
    Rule(methods(CONTAINERS, "items keys values copy __iter__"), "skip", "items", variables="moves"),
    Rule(methods(CONTAINERS, "__reversed__ __add__ __getnewargs__"), "skip", "items"),
    Rule(methods(CONTAINERS, _READ_ALL_ITEMS), "skip", "everything"),
    Rule(methods(CONTAINERS, "__repr__"), "skip", "repr"),
    Rule(methods(CONTAINERS, "extend"), "skip", "other_items", "container", variables="merges"),
    Rule(methods(CONTAINERS, "__iadd__"), "skip", "other_items", "container"),
    Rule(methods(CONTAINERS, "update __init__"), "skip", "others", "container", variables="merges"),
    Rule(methods(subclass_of(list), "append"), "skip", "nothing", "container", variables="appends", device="never"),
    Rule(methods(CONTAINERS, "append appendleft"), "skip", "nothing", "container", variables="appends"),
    Rule(methods(CONTAINERS, "insert __setitem__ pop"), "skip", "nothing", "container", variables="stores"),
    Rule(methods(CONTAINERS, "clear popleft"), "skip", "nothing", "container", variables="moves"),
    Rule(methods(CONTAINERS, "add __delitem__ rotate"), "skip", "nothing", "container"),
    Rule(methods(CONTAINERS, "(?!sort).*"), "skip", "nothing", "container", when=_has_one_argument),
    Rule(methods(CONTAINERS), "skip", "everything", "container"),
]

_OTHER_METHODS = [
    Rule(methods(str, "format.*"), "compute", when=_formats_attributes),
    Rule(methods(Kind.VALUE, "format.*"), "compute", "repr"),
    Rule(methods(Kind.VALUE), "compute", "everything"),
    Rule(Callables(("unbound",), (str,), "(?!format|_).*"), "skip", "nothing"),  # as in map(str.strip, lines)
    Rule(methods(subclass_of(str), "format.*"), "skip", "repr"),
    Rule(methods(subclass_of(int, float, str)), "skip", "everything"),
    Rule(methods((datetime.datetime, datetime.date, datetime.timedelta)), "compute"),
    Rule(
        methods(re.Pattern, "match fullmatch search sub subn split findall"), "compute", "everything", statement="bound"
    ),
    Rule(methods(re.Pattern, "finditer"), "skip", "everything", "iterator"),
    Rule(methods(re.Match, "group groups start end span"), "compute", "everything"),
    Rule(methods(re.Match, "groupdict"), "skip", "everything"),
    Rule(methods(struct.Struct, "pack unpack unpack_from"), "compute", "everything", statement="bound"),
    Rule(methods((types.GeneratorType, *_VIEWS)), "skip", "iteration"),
    Rule(methods(contextvars.ContextVar, "get"), "skip", "context_variable", variables="passes", when=_is_complete),
    Rule(methods(contextvars.ContextVar, "set"), "skip", "settable", "context_variable", "passes", when=has_args(2)),
    Rule(methods(contextvars.ContextVar, "reset"), "skip", "token", "old_value", when=has_args(2)),
    Rule(methods((types.FunctionType, classmethod, staticmethod), "__get__"), "skip", "nothing"),
    Rule(methods(_INSTANCES, "__eq__ __ne__"), "skip", "everything"),
    Rule(methods(_INSTANCES, "__init__"), "skip", "nothing", when=_has_one_argument),
    Rule(methods(_INSTANCES, "__init__ with_traceback"), "skip", "new_receiver"),
    Rule(methods(functools.partial, "__setstate__"), "skip", "new_receiver"),
    Rule(methods(subclass_of(property), "__init__"), "skip", "nothing", when=lambda call: call.args[0].fget is None),
    Rule(class_methods(object, "__new__"), "skip", "everything", variables="passes"),
    Rule(class_methods(tuple, "__new__"), "skip", "everything", variables="moves"),
    Rule(class_methods((int, float, bytes), "from_bytes fromhex"), "compute", "everything"),
    Rule(class_methods(".*", _MAKERS), "skip", "everything", "iterator"),
    Rule(class_methods(".*", "__instancecheck__"), "skip", "nothing", variables="passes"),
    Rule(class_methods(".*", _OF_CLASSES), "skip", "nothing"),
    Rule(class_methods(".*", "__call__"), "skip", "construction"),
]

_CLASSES = [
    Rule(classes(type), "skip", "nothing", variables="passes", device="never", when=_has_one_argument),
    Rule(classes(super), "skip", "nothing", variables="passes", device="never"),
    Rule(classes(bool), "compute", "truth", variables="moves", cause=Code.TORCH_READS_BACK, when=_is_of_a_tensor),
    Rule(classes(bool), "compute", "truth", variables="moves"),
    Rule(classes((int, float)), "compute", "everything", cause=Code.TORCH_READS_BACK, when=_is_of_a_tensor),
    Rule(classes((int, float)), "compute", "everything"),
    Rule(classes(str), "compute", "str"),
    Rule(classes(bytes), "compute", "everything"),
    Rule(classes(range), "compute", "everything", device="never"),
    Rule(classes((list, tuple)), "skip", "items", variables="moves"),
    Rule(classes((zip, enumerate)), "skip", "items", variables="moves", device="never"),
    Rule(classes(reversed), "skip", "backwards", variables="moves", when=_has_one_argument),
    Rule(classes((reversed, collections.deque, itertools.chain, itertools.islice)), "skip", "items"),
    Rule(classes((dict, collections.OrderedDict)), "skip", "everything", variables="pairs"),
    Rule(classes((map, filter, "itertools")), "skip", "everything", "iterator"),
    Rule(classes((*_GETTERS, struct.Struct)), "skip", "everything"),
    Rule(classes(types.SimpleNamespace), "skip", "positional_items", variables="passes", device="heard"),
    Rule(classes(_KEEP_ARGUMENTS), "skip", "nothing", variables="passes", device="heard"),
    Rule(classes(subclass_of(BaseException)), "skip", "nothing", device="heard"),
    Rule(classes(object), "skip", "nothing"),
    Rule(classes(_is_a_named_tuple), "skip", "nothing", variables="packs"),
    Rule(classes(subclass_of(dict, list, set)), "skip", "nothing", variables="passes", when=_is_filled_in_python),
    Rule(classes((Kind.VALUE, *CONTAINERS)), "skip", "nothing", when=_is_built_in_python),
    Rule(classes((Kind.VALUE, *CONTAINERS)), "skip", "everything"),
    Rule(classes(_has_native_state), "refuse"),
    Rule(classes(Kind.OBJECT), "skip", "constructor", variables="passes", device="heard"),
    Rule(classes((Kind.ARRAY, Kind.BYTES)), "skip", "constructor", device="heard"),
    Rule(classes(".*"), "skip", "constructor"),
]

_PYTHON = [
    Rule(python(r"graphcap\.(scratch|_context\.temporary|_context\.pool)"), "skip", trust=Trust.READS_ARGUMENTS),
    Rule(python(r"enum graphcap\.torch\._array graphcap\._.*"), "skip", trust=Trust.FORWARDS_ARGUMENTS),
    Rule(python("logging", r"Logger\.findCaller"), "skip", trust=Trust.READS_STACK),
    Rule(python(".*"), "skip"),
]

ROWS = [*_FUNCTIONS, *_ON_DATA, *_ATTRIBUTES]
BY_KIND = [*_CONTAINER_METHODS, *_OTHER_METHODS, *_CLASSES, *_PYTHON]
"""These end the table, as they also cover whole kinds of objects from any library."""
