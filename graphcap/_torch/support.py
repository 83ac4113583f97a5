"""Lists the internals of torch that graphcap uses, and checks that the installed version has them. Imports no torch."""

import functools
import importlib
import re

from graphcap._ir.requirements import Internal, Mismatch, examine

OLDEST, NEWEST = (2, 11), (2, 16)
"""The tests have met these versions. In another one, an internal may keep its name and change its meaning."""

_SETTINGS = """_is_any_autocast_enabled _is_torch_function_enabled _is_fwd_grad_enabled _set_grad_enabled
    autocast_decrement_nesting autocast_increment_nesting clear_autocast_cache is_autocast_cache_enabled is_grad_enabled
    set_autocast_cache_enabled set_autocast_dtype set_autocast_enabled"""

_OF_VMAP = """_add_batch_dim _vmap_increment_nesting get_dynamic_layer_stack_depth get_interpreter_stack get_unwrapped
    is_batchedtensor maybe_get_bdim maybe_get_level _vmap_decrement_nesting TransformType.Vmap"""

INTERNALS = (
    # dispatch.py, schemas.py and observed.py
    Internal("torch._ops.OpOverload", attributes="_schema _op_dk is_view has_kernel_for_dispatch_key overloadpacket"),
    Internal("torch._ops.OpOverloadPacket", attributes="overloads"),
    Internal("torch.ops.aten._local_scalar_dense"),
    Internal("torch.ops.aten._unsafe_view"),
    Internal("torch._C._dispatch_has_kernel_for_dispatch_key"),
    Internal("torch.utils._python_dispatch.TorchDispatchMode", attributes="_should_skip_dynamo"),
    Internal("torch.utils._pytree.tree_leaves", "tree"),
    Internal("torch.utils._pytree.tree_map_only", "type_or_types_or_pred func tree"),
    Internal("torch._C.DispatchKey.CompositeImplicitAutograd"),
    Internal("torch._C._push_on_torch_dispatch_stack"),
    Internal("torch._C._pop_torch_dispatch_stack"),
    Internal("torch._C._get_dispatch_stack_at"),
    Internal("torch._C._len_torch_dispatch_stack", tried_with=()),
    Internal(
        "torch.Tag",
        attributes="data_dependent_output dynamic_output_shape inplace_view nondeterministic_seeded pointwise",
    ),
    # Their hooks pass any arguments on.
    Internal("torch._tensor_str._str", is_hooked=True),
    Internal("torch.cuda.synchronize", is_hooked=True),
    Internal("torch.accelerator.synchronize", is_hooked=True),
    Internal("torch.cuda.Stream.synchronize", is_hooked=True),
    Internal("torch.cuda.Event.record", is_hooked=True),
    Internal("torch.cuda.CUDAGraph.replay", is_hooked=True),
    # probes.py, and the check of fused graphs
    Internal("torch._foreach_zero_"),
    Internal("torch._C._should_allow_numbers_as_tensors", tried_with=("add",)),
    Internal("torch._C._DisableAutocast"),
    # body_ops.py
    Internal("torch._C._ExcludeDispatchKeyGuard"),
    Internal("torch._C._dispatch_tls_local_exclude_set", tried_with=()),
    # counts of writes, in tensors.py
    Internal("torch._C._storage_Use_Count"),
    Internal("torch._C._AutoDispatchBelowADInplaceOrView"),
    Internal("torch._C._increment_version", tried_with=([],)),
    Internal("torch._C._autograd._unsafe_set_version_counter", tried_with=((), ())),
    # pools.py and capturer.py edit a captured graph before it is instantiated
    Internal("torch.cuda.CUDAGraph.__new__", "cls keep_graph"),
    Internal("torch.cuda.CUDAGraph", attributes="instantiate raw_cuda_graph raw_cuda_graph_exec"),
    # results.py, self_check.py and training
    *(Internal(f"torch.{name}") for name in ("_foreach_add_", "_foreach_copy_")),
    # copying.py
    *(Internal(f"torch._C._dynamo.guards.{name}") for name in ("_empty_strided_cpu", "_empty_strided_cuda")),
    # modes.py
    *(Internal(f"torch._C.{name}") for name in _SETTINGS.split()),
    Internal("torch.utils._device.DeviceContext"),
    Internal("torch.autograd.forward_ad._current_level"),
    Internal("torch._C._get_function_stack_at"),
    Internal("torch._C._are_functorch_transforms_active", tried_with=()),
    Internal("torch._C._is_tracing", tried_with=()),
    Internal("torch._C._autograd._top_saved_tensors_default_hooks", tried_with=(True,)),
    # autograd.py
    Internal("torch.autograd.graph._engine_run_backward"),
    Internal("torch.Tensor", attributes="_base _is_view _version _cdata _use_count"),
    Internal("torch.Tensor", attributes="_backward_hooks _post_accumulate_grad_hooks"),
    Internal("torch.autograd.function.FunctionMeta", attributes="_backward_cls"),
    Internal("torch.autograd.function.BackwardCFunction", attributes="_forward_cls"),
    # training
    Internal("torch.autograd._is_checkpoint_valid", tried_with=()),
    Internal("torch._C._autograd._get_current_graph_task_keep_graph", tried_with=()),
    Internal("torch._C._autograd._get_sequence_nr", tried_with=()),
    Internal("torch._C._autograd._get_creation_meta"),
    Internal("torch._C._autograd._set_creation_meta"),
    Internal("torch._C._autograd.CreationMeta.DEFAULT"),
    Internal("torch._C._current_graph_task_id", tried_with=()),
    Internal("torch._C._current_autograd_node", tried_with=()),
    Internal("torch.autograd.graph.Node", attributes="_input_metadata _sequence_nr"),
    Internal("torch._C._will_engine_execute_node"),
    Internal("torch._library.custom_ops.OPDEFS"),
    Internal(
        "torch._library.custom_ops.CustomOpDef", attributes="_backend_fns _init_fn _setup_context_fn _backward_fn"
    ),
    # batching.py
    *(Internal(f"torch._C._functorch.{name}") for name in _OF_VMAP.split()),
    Internal("torch._C._functorch.CVmapInterpreterPtr", attributes="batchSize randomness"),
    Internal("torch.utils._pytree.SUPPORTED_NODES"),
    # ranges.py
    Internal("torch._C._autograd._profiler_enabled", tried_with=()),
    # checks.py
    Internal("torch._C._dynamo.guards.TensorGuards", attributes="check"),
    # calls.py and scripts.py
    Internal("torch._C.ScriptModule", attributes="getattr setattr"),
    Internal("torch._C.TensorBase"),
    Internal("torch._C._InferenceMode"),
    # tensors.py
    Internal("torch._C.DisableTorchFunction"),
    Internal("torch._C._EnableTorchFunction"),
    Internal("torch._C._disabled_torch_function_impl"),
    Internal("torch._C.DisableTorchFunctionSubclass"),
    Internal("torch._C._DisableTorchDispatch"),
    Internal("torch._C._construct_storage_from_data_pointer"),
    Internal("torch._C._has_storage"),
    Internal("torch._C._is_alias_of"),
    Internal("torch._C._get_fp32_precision_getter", tried_with=("cuda", "conv")),
    Internal("torch._C._get_deterministic_algorithms", tried_with=()),
    Internal("torch._C._len_torch_function_stack", tried_with=()),
    Internal("torch.is_autocast_enabled", tried_with=("cuda",)),
    Internal("torch.get_autocast_dtype", tried_with=("cuda",)),
    Internal("torch.Tensor._make_subclass"),
    # __init__.py, and the kinds of values
    Internal("torch.cuda._initialized"),
    Internal("torch._VF.vf"),
)

CUDA_INTERNALS = tuple(
    Internal(f"torch._C.{name}")
    for name in """_cuda_getCurrentRawStream _cuda_getDevice _cuda_beginAllocateCurrentThreadToPool _cuda_releasePool
    _cuda_endAllocateToPool _free_And_Remove_DeleterFn _CUDAGraph.replay""".split()
)
"""Only a build for CUDA has these internals."""

COMPILER_INTERNALS = (
    Internal("torch._dynamo.eval_frame._stance.stance"),
    Internal("torch._dynamo.eval_frame._debug_get_cache_entry_list", "code"),
    Internal("torch._dynamo.convert_frame._compile"),
    Internal("torch._dynamo.utils.dynamo_timed"),
    Internal("torch._dynamo.utils.orig_code_map.get"),
    Internal("torch._dynamo.guards._get_closure_vars", ""),
    Internal("torch._C._dynamo.eval_frame._CacheEntry", attributes="code guard_manager"),
    Internal("torch._C._dynamo.guards.GuardManager", attributes="get_source get_child_managers get_leaf_guards"),
    Internal("torch._C._dynamo.guards.RootGuardManager", attributes="get_epilogue_lambda_guards"),
    Internal("torch._C._dynamo.guards.DictGuardManager", attributes="get_key_value_managers"),
    Internal("torch._C._dynamo.guards.LeafGuard", attributes="verbose_code_parts"),
)
"""Only a step with a compiled call needs these internals. See ``compiled.py`` and ``compiled_reads.py``."""

TRIPWIRE_INTERNALS = (
    Internal("torch.utils._python_dispatch.TorchDispatchMode", attributes="__enter__ __exit__"),
    Internal("torch.utils._python_dispatch._get_current_dispatch_mode", ""),
)
"""These are enough to notice that a step uses torch. Every version since 2.0 has them."""

SKIPPING_INTERNALS = (
    Internal("torch._C._dynamo.eval_frame.set_code_exec_strategy"),
    Internal("torch._C._dynamo.eval_frame._FrameExecStrategy"),
    Internal("torch._C._dynamo.eval_frame._FrameAction.SKIP"),
)
"""These keep ``torch.compile`` out of a stage, even out of one that runs eagerly."""


@functools.cache
def can_skip_frames() -> bool:
    return not _differences(SKIPPING_INTERNALS)


@functools.cache
def has_tripwire() -> bool:
    return not _differences(TRIPWIRE_INTERNALS)


@functools.cache
def mismatch() -> Mismatch | None:
    """Return None if steps that use torch may use graphs. Torch must have been imported to the end."""
    torch = importlib.import_module("torch")
    wanted = TRIPWIRE_INTERNALS + INTERNALS + (CUDA_INTERNALS if torch.version.cuda else ())
    release = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if OLDEST <= release <= NEWEST:
        return _mismatch_of(_differences(wanted))
    return _mismatch_of((*_differences(wanted), "it knows versions {}.{} to {}.{}".format(*OLDEST, *NEWEST)))


@functools.cache
def compiler_mismatch() -> Mismatch | None:
    """Return None if compiled calls may be replayed. The program must have made one, or this imports the compiler."""
    return _mismatch_of(_differences(COMPILER_INTERNALS))


def _mismatch_of(differences: tuple[str, ...]) -> Mismatch | None:
    torch = importlib.import_module("torch")
    return Mismatch("torch", str(torch.__version__), differences) if differences else None


def _differences(wanted: tuple[Internal, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text for _, text in map(examine, wanted) if text is not None))
