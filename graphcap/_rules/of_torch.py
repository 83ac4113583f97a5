"""The rules for torch and Triton. They go by name, so this module imports neither."""

import sys
from collections.abc import Callable
from typing import Any

from graphcap import _torch
from graphcap._ir.causes import Code
from graphcap._rules.callables import Call, classes, functions, instances, native, python
from graphcap._rules.rule import Rule, Trust
from graphcap._torch import compiled, transforms, triton_kernels

_TORCH = r"torch(\..+)?"
_COLLECTIVES = """all_reduce reduce broadcast all_gather all_gather_into_tensor gather scatter reduce_scatter
    reduce_scatter_tensor all_to_all all_to_all_single barrier send recv"""
_ORDER_STREAMS = r"Stream\.(synchronize|wait_event|wait_stream) Event\.(record|synchronize|wait|query|elapsed_time)"
_SEEDING = "(manual_|initial_)?seed(_all)? (get|set)_rng_state(_all)?"
_OF_THE_ALLOCATOR = "(max_)?memory_(allocated|reserved) mem_get_info reset_peak_memory_stats empty_cache"
_NEED_THE_HOST = (
    "manual_seed seed (get|set)_state initial_seed run_backward apply_ map2?_ record_stream untyped_storage"
)
_PASS_THE_DISPATCHER = r"""\w*data_ptr _use_count _from_blob frombuffer from_file _cufft_\w+ _fix_weakref
    _\w*view_func\w* _make_wrapper_subclass"""
_OF_SCOPES = r"""_set_grad_enabled (set|is|get)_autocast_\w+ autocast_(in|de)crement_nesting
    _(is|len)_torch_function\w* _get_tracing_state"""
"""These read or set what ``modes.state`` guards."""
_CONSTANT = """_log_api_usage_once _nn_module_to _parse_to _infer_size _autocast_supported_devices _has_storage
    _stash_obj_in_tls _remove_obj_from_tls to_complex to_real"""
_QUERIES = r"""_?(get|is|has|len)_\w+ _cuda_(getDevice\w*|isInBadFork|isCurrentStreamCapturing)
    _accelerator_get(Accelerator|DeviceIndex) _cuda_(getArchFlags|getCompiledVersion|canDeviceAccessPeer|get_\w+)
    _cuda_tunableop_is_enabled get(Compile|Runtime)Version getVersionInt _\w+_(isBuilt|is_available)
    _profiler_enabled"""
_QUERIES_OF_TENSORS = "is_pinned _use_cudnn_rnn_flatten_weight"
_TAGS_OF_MODULES = r"_?GenerationTracker\.tag ExactWeakKeyDictionary\.__setitem__\.<locals>\.<lambda>"
_FROM_DATA = "tensor as_tensor asarray new_tensor new"
_SAFE_CLASSES = "device finfo iinfo _InferenceMode DisableTorchFunctionSubclass"


def is_reducer(value: Any) -> bool:
    """Return True for either of the two native objects of a ``DistributedDataParallel``."""
    cls = type(value)
    return cls.__name__ in ("Reducer", "Logger") and cls.__module__.startswith("torch.")


def _is_unsupported(_: Call) -> bool:
    return _torch.mismatch() is not None


def _is_exported(names: str) -> Callable[[Call], bool]:
    """Return a test for these functions of ``torch.distributed``, whose code may be that of one decorator."""
    listed = frozenset(names.split())

    def test(call: Call) -> bool:
        name = call.function.__name__
        return name in listed and getattr(sys.modules.get("torch.distributed"), name, None) is call.function

    return test


def _is_a_checkpoint(call: Call) -> bool:
    return call.function is getattr(sys.modules.get("torch.utils.checkpoint"), "checkpoint", None)


def _is_an_op_of(namespace: str) -> Callable[[Call], bool]:
    return lambda call: _torch.calls.namespace_of(call.function) == namespace


def _is_a_script(name: str) -> Callable[[Call], bool]:
    return lambda call: type(call.function).__name__ == name


def _has_receiver(test: Callable[[Any], bool]) -> Callable[[Call], bool]:
    """Return a test of the first argument, as pybind11's methods are functions that take their receiver there."""
    return lambda call: bool(call.args) and test(call.args[0])


def _is_a_generator(value: object) -> bool:
    return type(value) is _torch.loaded().Generator


def _is_an_op(call: Call) -> bool:
    return _torch.calls.is_op(call.function)


def _is_a_free_query(call: Call) -> bool:
    return call.is_complete and _torch.calls.is_free(call.function, call.args)


def _skipped(names: str, **columns: Any) -> Rule:
    """Return a row for native calls that read only their arguments and what the guard checks of torch's state."""
    return Rule(native(_TORCH, names), "skip", "everything", device="heard")._replace(**columns)


def _op(names: str, **columns: Any) -> Rule:
    """Return a row for native calls whose work all goes through the dispatcher."""
    return _skipped(names, replay="device", statement="torch")._replace(**columns)


def _host(names: str, **columns: Any) -> Rule:
    return Rule(native(_TORCH, names), "host", statement="torch")._replace(**columns)


_PYTHON = [
    Rule(python(_TORCH), "skip", when=_is_unsupported),
    Rule(python(r"torch\._dynamo\..+"), "device", statement="compiled", when=lambda c: compiled.is_wrapper(c.function)),
    Rule(python(r"triton\..+"), "device", statement="triton", when=lambda c: triton_kernels.is_launch(c.function)),
    Rule(
        python(r"torch\._functorch\..+"),
        "device",
        statement="transform",
        when=lambda call: transforms.name_of(call.function) is not None,
    ),
    Rule(python(r"torch\._functorch\.eager_transforms", "vjp"), "device", statement="vjp"),
    Rule(python(r"graphcap\._trace\.takeover\.pullbacks", "with_a_token pull_back"), "device", statement="pullback"),
    Rule(python(r"torch\._compile", ".*inner"), "device", statement="checkpoint", when=_is_a_checkpoint),
    # A checkpoint is a sealed call, and these hooks of its own keep what it saves.
    Rule(python(r"torch\.utils\.checkpoint", r"_\w+_hook\..+"), "skip", trust=Trust.FORWARDS_ARGUMENTS),
    Rule(python(r"torch\._tensor", r"Tensor\.register_hook"), "host", statement="hook"),
    Rule(python(r"torch\.autograd\.graph", "_engine_run_backward"), "device", statement="backward"),
    Rule(python(r"torch\.autograd\.function", r"\w+\.apply"), "device", statement="sealed"),
    # The dispatcher hears the calls of ops.
    Rule(python(r"torch\._(ops|library).*", r".*\.__call__"), "skip", trust=Trust.READS_ARGUMENTS),
    Rule(python(r"torch\._(ops|library).*"), "skip", trust=Trust.FORWARDS_ARGUMENTS),
    # Once dynamo has run, each new module is noted with the number of compiled calls so far, which only dynamo reads.
    Rule(python(r"torch\._dynamo\.(mutation_guard|utils)", _TAGS_OF_MODULES), "skip", trust=Trust.READS_NOTHING),
    # Recorded work keeps the order of the program, whatever its stream.
    Rule(python(r"torch\.cuda", r"(stream|StreamContext)(\..+)?"), "skip", trust=Trust.FORWARDS_ARGUMENTS),
    Rule(python(r"torch\.cuda", "synchronize current_stream"), "host", statement="torch"),
    Rule(python(r"torch\.random torch\.cuda\.random", _SEEDING), "host", statement="torch"),
    Rule(python(r"torch\.cuda\.memory", _OF_THE_ALLOCATOR), "host", statement="torch"),
    Rule(python(r"torch\.accelerator", "current_stream"), "host", statement="torch"),
    Rule(python(r"torch\.cuda\.streams", _ORDER_STREAMS), "host", statement="torch"),
    Rule(python(r"torch\.distributed\..+"), "host", statement="collective", when=_is_exported(_COLLECTIVES)),
    Rule(
        python(r"torch\.distributed\..+"),
        "ask",
        statement="group_query",
        when=_is_exported("get_rank get_world_size get_backend is_initialized"),
    ),
]

_NATIVE = [
    Rule(native(_TORCH), "refuse", when=_is_unsupported),
    Rule(classes(_TORCH), "refuse", when=_is_unsupported),
    Rule(classes(r"torch torch\._C", "Generator"), "host", statement="torch"),
    Rule(classes("torch", "Size"), "skip", "everything", variables="passes", device="heard"),
    Rule(classes(r"torch torch\._C", _SAFE_CLASSES), "skip", "everything", device="heard"),
    Rule(
        native(_TORCH), "refuse", device="changed", when=lambda c: _torch.calls.differs_under_modes(c.function, c.args)
    ),
    Rule(instances(r"torch\._ops"), "device", statement="torch", when=_is_an_op_of("aten")),
    Rule(instances(r"torch\._ops"), "host", statement="range", when=_is_an_op_of("profiler")),
    Rule(instances(r"torch\._ops torch\._library\.custom_ops"), "device", statement="sealed"),
    Rule(native(_TORCH, "apply"), "device", statement="sealed", when=_has_receiver(lambda cls: isinstance(cls, type))),
    # Neither can be skipped, as a script may fuse ops into kernels that bypass the dispatcher.
    Rule(instances(_TORCH), "device", statement="script", when=_is_a_script("ScriptFunction")),
    Rule(instances(_TORCH), "host", statement="scripted_module", when=_is_a_script("ScriptMethod")),
    Rule(functions(_TORCH, "_group_tensors_by_device_and_dtype"), "skip", statement="grouping"),
    _skipped("_add_batch_dim", statement="batching"),
    _skipped("_vmap_(in|de)crement_nesting is_batchedtensor maybe_get_(level|bdim)"),
    _op("_remove_batch_dim"),
    _host("_broadcast_coalesced", statement="collective"),
    _host(".+", statement="reducer", when=_has_receiver(is_reducer)),
    _host("item tolist numpy", device="waits", cause=Code.TORCH_READS_BACK),
    _host("from_numpy", device="waits"),
    _host(".+", device="waits", when=lambda call: call.function.__name__ in _torch.calls.SIZED_BY_A_HOST_TENSOR),
    _host("requires_grad_ detach_ retain_grad", device="waits", statement="flags"),
    _host("(get|set)_(state|offset) (manual_|initial_)?seed", device="waits", when=_has_receiver(_is_a_generator)),
    _host("is_capturing _unsafe_set_version_counter range(Push|Pop|Start|End)A? markA"),
    _op("clear_autocast_cache", replay="host", statement="clears_casts"),
    Rule(native(_TORCH, _NEED_THE_HOST), "refuse", device="waits"),
    Rule(native(_TORCH, _PASS_THE_DISPATCHER), "refuse"),
    _skipped("storage_offset is_set_to _is_view", replay="ask", statement="place", when=lambda call: call.is_complete),
    _skipped(_QUERIES_OF_TENSORS, replay="ask", when=lambda call: call.is_complete),
    _skipped(r"_has_torch_function\w*", variables="passes"),
    _skipped(_OF_SCOPES),
    _skipped("_set_sdp_.+", reads="attention", when=lambda call: call.function.__name__ in _torch.modes.OF_ATTENTION),
    _skipped(_CONSTANT),
    _skipped(".+", when=lambda call: call.function.__name__ in _torch.modes.SCOPED),
    _skipped("__enter__ __exit__", reads="others", when=_has_receiver(lambda value: _torch.calls.is_scope(value))),
    _skipped("set_eval_frame", when=_has_receiver(lambda callback: callback is None)),  # it keeps the compiler away
    _skipped("_cuda_(e|maybeE)xchangeDevice", when=lambda call: _torch.calls.keeps_the_device(call.args)),
    _skipped("numel", when=lambda call: call.function.__qualname__ == "Size.numel"),
    _skipped("set_ resize_ __eq__", when=_is_an_op),
    _op("tensor", statement="tensor", when=lambda call: not _torch.calls.has_listed_tensor(call.args)),
    _op(_FROM_DATA, reads=None, device=None, when=lambda call: _torch.calls.has_listed_tensor(call.args)),
    _op(_FROM_DATA),
    _op("cpu nonzero", cause=Code.TORCH_READS_BACK, when=_is_an_op),
    _op(".+", when=_is_an_op),
    _skipped(_QUERIES, replay="ask", when=_is_a_free_query),
    Rule(native(_TORCH), "refuse"),
]

ROWS = [*_PYTHON, *_NATIVE]
