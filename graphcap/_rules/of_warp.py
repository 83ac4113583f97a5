"""The rules for Warp, most of which say that the tracer may take a Python function on trust."""

import ctypes
import inspect
from collections.abc import Sequence
from typing import Any

import warp as wp

from graphcap._ir.causes import Code
from graphcap._rules.callables import Call, classes, instances, python, subclass_of
from graphcap._rules.rule import Rule, Trust
from graphcap._warp import warp_types
from graphcap._warp.internals import CODEGEN, CONTEXT, PACKAGE, TYPES
from graphcap._warp.runtime import runtime

_UTILS, _TORCH = f"{PACKAGE}.utils", f"{PACKAGE}.torch"
_VALUE = r"((vector|matrix|quaternion|transformation)\.<locals>\.\w+|(scalar|float|int)_base|bool|b?float\d+)"
_MAKE_NO_WORK = (wp.array, wp.empty, wp.empty_like, wp.from_torch, wp.to_torch)

_READERS_IN_CONTEXT = r"""adj_copy capture_(launch|begin|end) init wait_stream
    get_(device|stream|cuda_device|cuda_device_count|preferred_device|suggested_block_size|cuda_\w+)
    is_(cpu|cuda|device)_available is_conditional_graph_supported is_mempool_supported
    Device\.(is_\w+|stream|context|has_\w+|__eq__|__str__|__repr__)
    Stream\.(wait_stream|is_capturing) Launch\.launch Function\.__call__"""
_FORWARDERS_IN_CONTEXT = r"\w+\.__del__ Runtime\.get_device ContextGuard\.__\w+__ Function\.get_overload"
_DEFINITIONS = r"""(kernel|func|func_native|func_grad|func_replay|struct|overload)(\.<locals>\.\w+)?
    (Kernel|Function)\.__init__"""
_EDITS_OF_VALUES = rf"{_VALUE}\.(__setitem__|__setattr__|set_\w+|__i(add|sub|mul|truediv|matmul)__)"
_READS_ON_HOST = r"\w*array\w*\.(numpy|list|cptr|__array__|__array_interface__|__str__)"
_READERS_IN_TYPES = rf"""{_VALUE}\.\w+ types?_\w+ vector matrix quaternion transformation constant
    (array|indexedarray|noncontiguous_array_base)\.__(new|init|len|getitem|ctype|repr|class_getitem)__
    (array|indexedarray|noncontiguous_array_base)\.(zero_|fill_|assign|to|flatten|reshape|view|contiguous|transpose)
    (array|indexedarray|noncontiguous_array_base)\.(__cuda_array_interface__|mark_\w+)
    array\dd(\.\w+)? _\w+Annotation\w*\.\w+ HashGrid\.build (Mesh|Bvh)\.refit Bvh\.rebuild
    Volume\.(rebuild|get_(grid_info|tiles|voxels|tile_count|voxel_count|voxel_size))"""
_READERS_IN_UTILS = "array_(scan|sum|inner|cast) (radix|segmented)_sort_pairs runlength_encode"


def works_on_the_cpu(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return True if a call whose statement is Warp's fills, copies or computes in the host's memory."""
    if function in _MAKE_NO_WORK or function.__name__ in ("flatten", "reshape"):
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


def runs_user_code(arguments: list[Any]) -> bool:
    """Return True if a trusted call is that of a user's ``@wp.func``, whose Python body Warp runs."""
    return bool(arguments) and isinstance(arguments[0], wp.Function) and not arguments[0].is_builtin()


def _argument(call: Call, index: int, name: str) -> Any:
    return call.positional[index] if index < len(call.positional) else call.keywords.get(name)


def _copies_between_devices(call: Call) -> bool:
    target, source = _argument(call, 0, "dest"), _argument(call, 1, "src")
    return isinstance(target, wp.array) and isinstance(source, wp.array) and target.device is not source.device


def _copies_to_the_host(call: Call) -> bool:
    return _copies_between_devices(call) and _argument(call, 0, "dest").device.is_cpu


def _reduces(call: Call) -> bool:
    """Return True if only the arrays of a sum or an inner product are passed by position."""
    return len(call.positional) == (2 if call.function is wp.utils.array_inner else 1)


def _trusted(module: str, names: str, trust: Trust = Trust.READS_ARGUMENTS, **columns: Any) -> Rule:
    return Rule(python(module, names), "skip", trust=trust)._replace(**columns)


def _work(module: str, names: str, **columns: Any) -> Rule:
    """Return a row for calls that are recorded as ops, unless a variable makes them statements."""
    return _trusted(module, names, replay="device", statement="warp")._replace(**columns)


def _host(module: str, names: str, cause: Code, **columns: Any) -> Rule:
    return _work(module, names, replay="host", cause=cause, **columns)


_NEW_ARRAY = Rule(classes(wp.array), "device", "constructor", device="heard", statement="array_of_warp")

ROWS = [
    _work(CONTEXT, "launch launch_tiled", variables="binds"),
    _host(CONTEXT, "copy", Code.READS_BACK, when=_copies_to_the_host),
    _host(CONTEXT, "copy", Code.UPLOADS, when=_copies_between_devices),
    _work(CONTEXT, "copy clone (zeros|ones|full|empty)(_like)?"),
    _host(CONTEXT, "from_numpy", Code.UPLOADS, trust=Trust.TRACED),
    _host(CONTEXT, "synchronize(_device|_stream|_event)?", Code.WAITS_IN_WARP, trust=Trust.READS_ON_HOST),
    _host(CONTEXT, r"(Stream\.)?(record|wait)_event", Code.RECORDS_EVENT, trust=Trust.TRACED, statement="event"),
    _trusted(CONTEXT, "capture_(if|while)", Trust.FORWARDS_ARGUMENTS, variables="passes"),
    _trusted(CONTEXT, _FORWARDERS_IN_CONTEXT, Trust.FORWARDS_ARGUMENTS),
    _trusted(CONTEXT, _READERS_IN_CONTEXT),
    _trusted(CONTEXT, r"kernel\.<locals>\.wrapper", Trust.DEFINES, statement="kernel"),
    _trusted(CONTEXT, _DEFINITIONS, Trust.DEFINES),
    _NEW_ARRAY._replace(replay="host", cause=Code.UPLOADS, when=lambda call: _argument(call, 0, "data") is not None),
    _NEW_ARRAY,
    _work(TYPES, r"array\.assign", when=lambda call: isinstance(_argument(call, 1, "src"), wp.array)),
    _host(TYPES, r"array\.assign", Code.UPLOADS),
    _host(TYPES, r"array\.(numpy|list)", Code.READS_ARRAY, trust=Trust.READS_ON_HOST),
    _work(TYPES, r"array\.(fill_|zero_|flatten|reshape)"),
    _trusted(TYPES, r"\w+\.__del__ is_\w+", Trust.FORWARDS_ARGUMENTS),
    _trusted(TYPES, _EDITS_OF_VALUES, Trust.EDITS_SELF),
    _trusted(TYPES, _READS_ON_HOST, Trust.READS_ON_HOST, replay="refuse"),
    _trusted(TYPES, _READERS_IN_TYPES),
    _trusted(CODEGEN, r"StructInstance\.(__setattr__|assign)", Trust.EDITS_STRUCT),
    _trusted(CODEGEN, "get_arg_type", Trust.FORWARDS_ARGUMENTS),
    _trusted(CODEGEN, r"Struct\.__call__"),
    _work(_UTILS, "array_(sum|inner)", when=lambda call: _reduces(call) and call.keywords.get("out") is not None),
    _host(_UTILS, "array_(sum|inner)", Code.READS_BACK, when=_reduces),
    _trusted(_UTILS, _READERS_IN_UTILS),
    _trusted(_UTILS, r"Scoped(Device|Stream|Capture)\.__(enter|exit)__", Trust.FORWARDS_ARGUMENTS),
    _work(_TORCH, "from_torch"),
    _work(_TORCH, "to_torch", statement="to_torch"),
    _trusted(_TORCH, "(dtype|device)_(from|to)_torch"),
    Rule(python(_TORCH, "stream_from_torch"), "skip", statement="stream"),
    _trusted(f"{PACKAGE}.tape", r"Tape\.(get_adjoint|record_scope_(begin|end))", Trust.EDITS_TAPE),
    _trusted(f"{PACKAGE}.deterministic", r"\w+\.<locals>\.DeterministicLaunch\.launch"),
    # Warp 1.17 only looks for deprecated names there. The tracer guards the attribute as it does any module's.
    _trusted("warp.config", r"_ConfigModule\.__getattribute__", Trust.FORWARDS_ARGUMENTS),
    # These two recycle memory from finalizers, which no tracer sees, so a trace calls a plain form of each.
    Rule(python(f"{PACKAGE}.fem.cache", r"TemporaryStore\.borrow"), "skip", statement="plain_form"),
    Rule(python(f"{PACKAGE}.sparse", r"BsrMatrix\._setup_nnz_sync_transfer"), "skip", statement="plain_form"),
    Rule(classes(warp_types.computes_a_value), "compute", "constructor", device="heard"),
    Rule(instances(wp.Function), "compute", when=lambda call: warp_types.computes_a_value(call.function)),
    Rule(
        instances(subclass_of(vars(ctypes)["_CFuncPtr"])),
        "refuse",
        device="heard",
        when=lambda call: warp_types.is_warp_function(call.function),
    ),
]
