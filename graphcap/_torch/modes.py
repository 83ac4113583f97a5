"""Torch's settings and modes: all that decides, beside an op's arguments, which kernels run and what Python sees."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import warp as wp
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from graphcap._cpython.interrupts import Undoing
from graphcap._torch import batching

_C: Any = torch._C

SCOPED = """is_grad_enabled is_inference_mode_enabled is_autocast_cache_enabled _is_any_autocast_enabled _is_tracing
    _is_fwd_grad_enabled _is_torch_function_enabled _len_torch_dispatch_stack
    _are_functorch_transforms_active""".split()
"""The step's own scopes, and graphcap's dispatch mode, may change these settings for a while."""

_CHOOSE_KERNELS = """get_default_dtype _get_default_device _get_deterministic_algorithms
    _get_deterministic_algorithms_warn_only _get_deterministic_fill_uninitialized_memory""".split()

_OF_LIBRARIES = """_get_blas_preferred_backend _get_linalg_preferred_backend
    _get_cublas_allow_bf16_reduced_precision_reduction _get_cublas_allow_fp16_accumulation
    _get_cublas_allow_fp16_reduced_precision_reduction _get_sm_carveout_experimental _get_cudnn_enabled
    _get_cudnn_benchmark _get_cudnn_deterministic _get_cudnn_depthwise_kernel _cuda_get_cudnn_benchmark_limit
    _cuda_tunableop_is_enabled _get_fa3_sdp_enabled _get_math_sdp_allow_fp16_bf16_reduction
    _get_mkldnn_enabled""".split()
"""Which of these exist depends on torch's version and build."""

_KERNELS_OF_ATTENTION = "flash mem_efficient math cudnn overrideable".split()
OF_ATTENTION = {f"_set_sdp_use_{name}": f"_get_{name}_sdp_enabled" for name in _KERNELS_OF_ATTENTION}
"""``sdpa_kernel`` changes these settings for a while. This maps each setter to its getter."""
OF_ATTENTION["_set_sdp_priority_order"] = "_get_sdp_priority_order"
_OF_ATTENTION = [getattr(_C, name) for name in OF_ATTENTION.values()]

_GETTERS = [getattr(_C, name) for name in (*SCOPED, *_CHOOSE_KERNELS) if hasattr(_C, name)]
_THERE_AND_BACK = _C.autocast_increment_nesting, _C.autocast_decrement_nesting


def autocast_nesting() -> int:
    """The outermost scope clears the cache of cast weights. C code makes both calls, so no interrupt comes between."""
    _, depth = map(operator.call, _THERE_AND_BACK)
    return int(depth)


def _has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


_KINDS = ("cpu", "cuda")
_OF_AUTOCAST = [
    functools.partial(ask, kind) for kind in _KINDS for ask in (_C.is_autocast_enabled, _C.get_autocast_dtype)
]
_GETTERS += [torch.is_anomaly_enabled, _has_saved_tensor_hooks, *_OF_AUTOCAST, autocast_nesting]
_ALL_GETTERS = [*_GETTERS, *_OF_ATTENTION, *(getattr(_C, name) for name in _OF_LIBRARIES if hasattr(_C, name))]
_ALL_GETTERS += [functools.partial(_C._get_fp32_precision_getter, "cuda", kind) for kind in ("matmul", "conv", "rnn")]


def state(of_libraries: bool = True) -> list[Any]:
    """Return torch's settings. Those of cuBLAS, cuDNN and their like are half the cost, and few steps need them."""
    found = list(map(operator.call, _ALL_GETTERS if of_libraries else _GETTERS))
    found += (forward_ad._current_level, torch.cuda._initialized and _C._cuda_getDevice())
    for index in range(_C._len_torch_function_stack()):
        mode = _C._get_function_stack_at(index)
        found.append(mode.device if type(mode) is DeviceContext else type(mode))
    return found


def outer_mode() -> str | None:
    """Return the name of something that is open and wants to see each op, as a replay would not let it."""
    modes = [_C._get_function_stack_at(index) for index in range(_C._len_torch_function_stack())]
    modes += [_C._get_dispatch_stack_at(index) for index in range(_C._len_torch_dispatch_stack())]
    named = {
        "a torch.func transform": _C._are_functorch_transforms_active(),
        "forward-mode autograd": forward_ad._current_level >= 0,
        "hooks for saved tensors": _has_saved_tensor_hooks() and torch.is_grad_enabled(),
        "anomaly detection": torch.is_anomaly_enabled(),
        "torch.jit.trace": _C._is_tracing(),
        **{type(mode).__name__: type(mode) is not DeviceContext for mode in modes},
    }
    return next((name for name, is_open in named.items() if is_open), None)


def current_stream() -> int:
    return int(torch.cuda._initialized and _C._cuda_getCurrentRawStream(_C._cuda_getDevice()))


def state_and_stream() -> list[Any]:
    return [*state(), current_stream()]


class Opened(NamedTuple):
    makers: list[Callable[[Callable[[], Any]], Any]]
    """Each makes a call inside one scope."""
    has_stream: bool
    is_batched: bool
    """A ``vmap`` is open."""


class Scopes:
    """The scopes of torch's that the step opens, which a statement has to open again."""

    _AUTOGRAD = frozenset(map(SCOPED.index, ("is_grad_enabled", "is_inference_mode_enabled", "_is_fwd_grad_enabled")))
    _HOOKS = SCOPED.index("_is_torch_function_enabled")
    _AUTOCAST = frozenset(
        map(
            _GETTERS.index,
            (_C.is_autocast_cache_enabled, _C._is_any_autocast_enabled, *_OF_AUTOCAST, autocast_nesting),
        )
    )
    _ATTENTION = frozenset(map(_ALL_GETTERS.index, _OF_ATTENTION))
    _REPEATABLE = _AUTOGRAD | _AUTOCAST | _ATTENTION | {_HOOKS}
    _TRANSFORMS = SCOPED.index("_are_functorch_transforms_active")
    _OURS = SCOPED.index("_len_torch_dispatch_stack")

    def __init__(self) -> None:
        self._outer, self._stream = state(), current_stream()

    def now(self) -> Opened | None:
        """Return the scopes that are open, or None if a statement cannot repeat one of them."""
        inner, stream = state(), current_stream()
        inner[self._OURS] -= 1
        differing = {index for index, (old, new) in enumerate(zip(self._outer, inner, strict=False)) if old != new}
        if levels := self._TRANSFORMS in differing and batching.open_levels():
            differing.remove(self._TRANSFORMS)
        if len(self._outer) != len(inner) or not differing <= self._REPEATABLE:
            return None
        if self._HOOKS in differing and (inner[self._HOOKS] or _C._len_torch_function_stack()):
            return None
        makers: list[Any] = [_without_hooks] if self._HOOKS in differing else []
        makers += [functools.partial(batching.in_levels, levels)] if levels else []
        if differing & self._AUTOGRAD == {0}:
            makers.append(functools.partial(_grad_scope, inner[0]))
        elif differing & self._AUTOGRAD:
            makers.append(functools.partial(_autograd_scope, inner[0], inner[1]))
        makers += [functools.partial(_autocast_scope, _autocast())] if differing & self._AUTOCAST else []
        makers += [functools.partial(_attention_scope, attention())] if differing & self._ATTENTION else []
        has_stream = stream != self._stream
        if has_stream and not self._stream:  # CUDA keeps a blocking stream in order with the default one
            ours = wp.get_cuda_device(_C._cuda_getDevice()).stream
            has_stream = stream != ours.cuda_stream or not ours.is_blocking
        if has_stream:
            makers.append(functools.partial(_stream_scope, torch.cuda.current_stream()))
        return Opened(makers, has_stream, bool(levels))


def _grad_scope(grad: bool, work: Callable[[], Any]) -> Any:
    """An optimiser makes dozens of calls in this one. Should an interrupt leave it open, ``recover`` closes it."""
    before = _C.is_grad_enabled()
    try:
        _C._set_grad_enabled(grad)
        return work()
    finally:
        _C._set_grad_enabled(before)


def _autograd_scope(grad: bool, inference: bool, work: Callable[[], Any]) -> Any:
    with torch._C._InferenceMode(inference):
        torch._C._set_grad_enabled(grad)  # the scope puts it back
        return work()


def _autocast() -> list[Any]:
    return [_C.is_autocast_cache_enabled(), *[ask() for ask in _OF_AUTOCAST]]


def _set_autocast(settings: list[Any]) -> None:
    _C.set_autocast_cache_enabled(settings[0])
    for kind, is_enabled, dtype in zip(_KINDS, settings[1::2], settings[2::2], strict=True):
        _C.set_autocast_enabled(kind, is_enabled)
        _C.set_autocast_dtype(kind, dtype)


def _autocast_scope(settings: list[Any], work: Callable[[], Any]) -> Any:
    """Run work under these settings. The cache of cast weights stays, as a statement of its own clears that."""
    with Undoing(functools.partial(_set_autocast, _autocast())):
        _set_autocast(settings)
        return work()


def attention() -> tuple[Any, ...]:
    """Return the settings that choose the kernel of ``scaled_dot_product_attention``."""
    *switches, order = map(operator.call, _OF_ATTENTION)
    return *switches, tuple(order)


def _set_attention(settings: tuple[Any, ...]) -> None:
    for setter, value in zip(OF_ATTENTION, settings, strict=True):
        getattr(_C, setter)(value)


def _attention_scope(settings: tuple[Any, ...], work: Callable[[], Any]) -> Any:
    with Undoing(functools.partial(_set_attention, attention())):
        _set_attention(settings)
        return work()


def recover(grad: bool) -> None:
    """A replay was cut short, perhaps in a scope or before it had cleared the cache of cast weights."""
    _C._set_grad_enabled(grad)
    if not autocast_nesting():
        _C.clear_autocast_cache()


def _without_hooks(work: Callable[[], Any]) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return work()


def _stream_scope(stream: torch.cuda.Stream, work: Callable[[], Any]) -> Any:
    with torch.cuda.stream(stream):
        return work()
