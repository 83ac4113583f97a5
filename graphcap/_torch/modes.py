"""Torch's settings and modes: all that decides, beside an op's arguments, which kernels run and what Python sees."""

import functools
from types import CodeType
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

_C: Any = torch._C

SCOPED = """is_grad_enabled is_inference_mode_enabled is_autocast_cache_enabled _is_any_autocast_enabled _is_tracing
    _is_fwd_grad_enabled _is_torch_function_enabled _len_torch_dispatch_stack
    _are_functorch_transforms_active""".split()
"""What the step's own scopes, and graphcap's dispatch mode, may change for a while."""

_CHOOSE_KERNELS = """get_default_dtype _get_default_device _get_deterministic_algorithms
    _get_deterministic_algorithms_warn_only _get_deterministic_fill_uninitialized_memory _get_blas_preferred_backend
    _get_linalg_preferred_backend _get_cublas_allow_bf16_reduced_precision_reduction _get_cublas_allow_fp16_accumulation
    _get_cublas_allow_fp16_reduced_precision_reduction _get_sm_carveout_experimental _get_cudnn_enabled
    _get_cudnn_benchmark _get_cudnn_deterministic _get_cudnn_depthwise_kernel _cuda_get_cudnn_benchmark_limit
    _cuda_tunableop_is_enabled _get_flash_sdp_enabled _get_fa3_sdp_enabled _get_mem_efficient_sdp_enabled
    _get_math_sdp_enabled _get_cudnn_sdp_enabled _get_math_sdp_allow_fp16_bf16_reduction _get_sdp_priority_order
    _get_mkldnn_enabled""".split()
"""Which of these exist depends on torch's version and build."""

_GETTERS = [getattr(_C, name) for name in (*SCOPED, *_CHOOSE_KERNELS) if hasattr(_C, name)]
_GETTERS += [functools.partial(_C._get_fp32_precision_getter, "cuda", kind) for kind in ("matmul", "conv", "rnn")]
_GETTERS += [
    functools.partial(getter, kind)
    for getter in (_C.is_autocast_enabled, _C.get_autocast_dtype)
    for kind in ("cpu", "cuda")
]


def state() -> list[Any]:
    found = [getter() for getter in _GETTERS]
    found += (forward_ad._current_level, torch.cuda._initialized and _C._cuda_getDevice())
    for index in range(_C._len_torch_function_stack()):
        mode = _C._get_function_stack_at(index)
        found.append(mode.device if type(mode) is DeviceContext else type(mode))
    return found


def outer_mode() -> str | None:
    """The name of something that is open and wants to see each op, as a replay would not let it."""
    modes = [_C._get_function_stack_at(index) for index in range(_C._len_torch_function_stack())]
    modes += [_C._get_dispatch_stack_at(index) for index in range(_C._len_torch_dispatch_stack())]
    named = {
        "a torch.func transform": _C._are_functorch_transforms_active(),
        "forward-mode autograd": forward_ad._current_level >= 0,
        "torch.jit.trace": _C._is_tracing(),
        **{type(mode).__name__: type(mode) is not DeviceContext for mode in modes},
    }
    return next((name for name, is_open in named.items() if is_open), None)


def keep_from_compiler(code: CodeType) -> None:
    """Have ``torch.compile`` leave this code, and all that it calls, as it is."""
    frames = _C._dynamo.eval_frame
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP))
