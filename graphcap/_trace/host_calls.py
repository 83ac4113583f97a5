"""The calls that a replay can make again. None of them runs Python of the user's, or sees the step's Python state."""

import _random
import _thread
import datetime
import gc
import inspect
import io
import os
import random
import time
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp

from graphcap._guards import places
from graphcap._guards.kinds import NUMBERS, Kind, kind_of, package_of
from graphcap._ir.causes import Code
from graphcap._torch.distributed import is_reducer
from graphcap._trace import safe
from graphcap._warp import warp_types
from graphcap._warp.runtime import runtime

_CLOCKS = """time time_ns perf_counter perf_counter_ns monotonic monotonic_ns process_time process_time_ns thread_time
    thread_time_ns strftime localtime gmtime ctime""".split()
_FUNCTIONS = frozenset(
    map(id, (os.getpid, gc.disable, gc.enable, gc.isenabled, *(getattr(time, name) for name in _CLOCKS)))
)
_DRAWS = """random getrandbits uniform triangular randint randrange gauss normalvariate lognormvariate expovariate
    vonmisesvariate gammavariate betavariate paretovariate weibullvariate""".split()
_METHODS: dict[type, Sequence[str] | None] = {
    random.Random: (*_DRAWS, "getstate", "setstate"),
    np.random.Generator: None,
    np.random.RandomState: None,
    io.TextIOWrapper: ("write", "flush"),
    io.StringIO: ("write", "flush"),
    _thread.RLock: ("acquire", "release"),
    _thread.LockType: ("acquire", "release"),
}
"""By class: the methods that are host calls. None stands for all that are public and change no list."""
_PURE = frozenset(map(id, (bool, str, len, range, np.dtype, *NUMBERS)))
_OF_WARP_ARRAYS = {"numpy": Code.READS_ARRAY, "list": Code.READS_ARRAY, "assign": Code.UPLOADS}
_OF_WARP = {
    **dict.fromkeys(
        (wp.synchronize, wp.synchronize_device, wp.synchronize_stream, wp.synchronize_event), Code.WAITS_IN_WARP
    ),
    **dict.fromkeys((wp.record_event, wp.Stream.record_event, wp.wait_event, wp.Stream.wait_event), Code.RECORDS_EVENT),
    wp.from_numpy: Code.UPLOADS,
}
_TAKE_VARIABLES = [
    getattr(wp, name)
    for name in """launch launch_tiled copy clone zeros ones empty full zeros_like ones_like empty_like full_like
    from_torch to_torch""".split()
]
_MAKE_NO_WORK = (wp.array, wp.empty, wp.empty_like, wp.from_torch, wp.to_torch)
_VIEWS = ("flatten", "reshape")


def has_host_methods(value: object) -> bool:
    """Whether looking a method up on an opaque object is harmless, as calling it is judged anyway."""
    return type(value) is np.ndarray or issubclass(type(value), (*_METHODS, _random.Random)) or is_reducer(value)


def is_host_method(receiver: object, name: str, args: Sequence[object] = ()) -> bool:
    cls = type(receiver)
    base = next((base for base in _METHODS if issubclass(cls, base)), None)
    if base is None or name.startswith("_") or places.lookup(cls, name) is not places.lookup(base, name):
        return False
    if cls is not base and not issubclass(base, io.IOBase):
        return False
    names = _METHODS[base]
    return (
        name in names
        if names is not None
        else name != "spawn" and (name != "shuffle" or (bool(args) and type(args[-1]) is np.ndarray))
    )


def _is_replaced(file: Any, method: str) -> bool:
    return places.is_overridden(type(file), method) or method in (places.instance_dict(file) or ())


def writes_natively(file: Any) -> bool:
    """Whether C code alone writes and flushes a text file. It may wrap a stream that is written in Python."""
    while not any(_is_replaced(file, name) for name in ("write", "flush")):
        if isinstance(file, io.TextIOWrapper):
            file = io.TextIOWrapper.buffer.__get__(file)
        elif isinstance(file, io.BufferedWriter | io.BufferedRandom):
            file = file.raw
        else:
            return isinstance(file, io.FileIO | io.BytesIO | io.StringIO) or type(file).__name__ == "_WindowsConsoleIO"
    return False


def is_host_function(function: object) -> bool:
    if type(function) is types.BuiltinFunctionType and function.__self__ is datetime.datetime:
        return function.__name__ == "now"
    is_native = type(function) is not types.FunctionType and not isinstance(function, type)
    return id(function) in _FUNCTIONS or (is_native and package_of(function) == "nvtx")


def describes_a_device(value: object) -> bool:
    """Torch has one such object for each device, which never changes. Autocast asks it whether bfloat16 works."""
    return type(value).__name__ == "_CudaDeviceProperties" and package_of(value) == "torch"


def is_getter(owner: object, descriptor: object) -> bool:
    """Whether an attribute of an opaque object is read by C code alone."""
    is_known = package_of(owner) in ("builtins", "torch", "weakref") and not describes_a_device(owner)
    if type(owner) is np.ndarray or is_known:
        return False
    if type(descriptor) is property:
        return descriptor.fget is not None and type(descriptor.fget) is not types.FunctionType
    return type(descriptor) in (types.GetSetDescriptorType, types.MemberDescriptorType)


def is_native_ufunc(value: Any) -> bool:
    """One that ``np.frompyfunc`` has made only takes objects, and may do anything."""
    return type(value) is np.ufunc and not all("O" in signature for signature in value.types)


def is_pure(function: Any, receiver: object) -> bool:
    """Whether it gives the same for the same operands, and changes at most a NumPy array among them."""
    cls = type(function)
    if receiver is not places.MISSING:
        name = getattr(function, "__name__", "")
        if type(receiver) is np.ndarray:
            return name not in ("tofile", "dump", "resize", "setflags")
        is_a_time = type(receiver) in (datetime.datetime, datetime.timedelta)
        return kind_of(receiver) is Kind.VALUE or is_a_time or is_native_ufunc(receiver)
    if cls is np.ufunc:
        return getattr(np, function.__name__, None) is function
    if cls is type(np.prod):
        return not function.__name__.startswith("save")
    if cls is types.BuiltinFunctionType:
        package = package_of(function)
        is_listed = function.__name__ in safe.COMPUTES.get(package, ()) and function is not hash
        return package == "math" or is_listed or function is len or function is np.empty
    return id(function) in _PURE or warp_types.computes_a_value(function)


def works_on_the_cpu(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Of a call that ``warp_call`` lists: whether it fills, copies or computes in the host's memory."""
    if function in _MAKE_NO_WORK or function.__name__ in _VIEWS:
        return False
    names = inspect.unwrap(function).__code__.co_varnames
    named = dict(zip(names, args, strict=False)) | kwargs
    device = getattr(named.get("stream"), "device", named.get("device"))
    if device is None and isinstance(first := named.get(names[0]), wp.array):
        device = first.device
    try:
        return bool(runtime().get_device(device).is_cpu)
    except (ValueError, RuntimeError):  # the step's own call will say so
        return False


def warp_call(function: Any, receiver: object, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[bool, Code | None]:
    """Whether a replay can make this call of Warp's again and, if it always needs the host, why."""
    if isinstance(receiver, wp.array):
        name = function.__name__
        if name == "assign" and isinstance(args[0] if args else kwargs.get("src"), wp.array):
            return True, None
        return name in ("fill_", "zero_", *_VIEWS, *_OF_WARP_ARRAYS), _OF_WARP_ARRAYS.get(name)
    if function is wp.array:
        return True, None if (args[0] if args else kwargs.get("data")) is None else Code.UPLOADS
    if function is wp.copy:
        named = dict(zip(("dest", "src"), args, strict=False)) | kwargs
        target, source = named.get("dest"), named.get("src")
        if isinstance(target, wp.array) and isinstance(source, wp.array) and target.device is not source.device:
            return True, Code.READS_BACK if target.device.is_cpu else Code.UPLOADS
    if function in (wp.utils.array_sum, wp.utils.array_inner) and len(args) == 1 + (function is wp.utils.array_inner):
        return True, None if kwargs.get("out") is not None else Code.READS_BACK
    return function in _TAKE_VARIABLES or function in _OF_WARP, _OF_WARP.get(function)
