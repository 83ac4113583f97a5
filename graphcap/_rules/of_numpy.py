"""The rules for NumPy's native code."""

from typing import Any

import numpy as np

from graphcap._guards import places
from graphcap._rules.callables import Call, classes, functions, instances, methods, native, split, subclass_of
from graphcap._rules.rule import Rule

GENERATORS = (np.random.Generator, np.random.RandomState)
_NUMPY = r"numpy(\..+)?"
_MAKE_ARRAYS = (
    "array asarray asanyarray ascontiguousarray asfortranarray arange zeros fromiter frombuffer promote_types"
)
_SCALARS = (np.float32, np.float64, np.int32, np.int64)


def is_native_ufunc(value: Any) -> bool:
    """Return False for a ufunc from ``np.frompyfunc``, which takes only objects and may do anything."""
    return type(value) is np.ufunc and not all("O" in signature for signature in value.types)


def _is_numpys_ufunc(call: Call) -> bool:
    return getattr(np, call.function.__name__, None) is call.function


def _is_of_a_generator(call: Call) -> bool:
    """Return True for a method of a generator itself."""
    if not call.args or type(call.args[0]) not in GENERATORS:
        return False
    function = split(call.function)[0]
    return places.lookup(type(call.args[0]), getattr(function, "__name__", "")) is function


def _saves_nothing(call: Call) -> bool:
    return not call.function.__name__.startswith("save")


def _is_of_a_ufunc(call: Call) -> bool:
    return is_native_ufunc(call.args[0] if call.has_receiver else call.function)


ROWS = [
    Rule(native(_NUMPY, "shuffle"), "host", statement="shuffle", when=_is_of_a_generator),
    Rule(native(_NUMPY, "(?!_|spawn).+"), "host", statement="method", when=_is_of_a_generator),
    Rule(functions(r"numpy\.random(\..+)?", "seed ranf sample default_rng"), "host"),
    Rule(classes(np.random.RandomState), "host"),
    Rule(functions(_NUMPY, _MAKE_ARRAYS), "compute", "everything", statement="array"),
    Rule(functions(_NUMPY, "empty"), "compute", statement="array"),
    Rule(instances(type(np.prod)), "compute", "everything", "arrays", statement="array", when=_saves_nothing),
    Rule(instances(np.ufunc), "compute", "everything", "outputs", does_arithmetic=True, when=_is_numpys_ufunc),
    Rule(instances(np.ufunc), "skip", "everything", "outputs", does_arithmetic=True, when=_is_of_a_ufunc),
    Rule(methods(np.ufunc), "compute", "everything", does_arithmetic=True, when=_is_of_a_ufunc),
    Rule(methods(np.ndarray, "tofile dump"), "refuse"),
    Rule(methods(np.ndarray, "resize setflags"), "skip", "everything"),
    Rule(methods(np.ndarray, "fill sort put"), "compute", "others", "first", does_arithmetic=True),
    Rule(methods(np.ndarray), "compute", "everything", does_arithmetic=True),
    Rule(methods(subclass_of(np.number, np.bool_)), "compute", "everything", does_arithmetic=True),
    Rule(classes(_SCALARS), "compute", "everything", does_arithmetic=True),
    Rule(classes(subclass_of(np.number)), "skip", "everything", does_arithmetic=True),
    Rule(classes(np.dtype), "compute", "everything"),
]
