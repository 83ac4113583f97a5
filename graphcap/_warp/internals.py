"""Every undocumented name that graphcap takes from Warp's modules. No other module imports from ``warp._src``.

Each is checked here, once. One that differs is noted and gets a placeholder, so that graphcap can still be imported.
``support.mismatch`` then keeps every call away from the code that would use it.
"""

import contextlib
import ctypes
from typing import Any, NoReturn

import warp as wp

from graphcap._ir.requirements import Internal, Mismatch, examine
from graphcap.errors import GraphcapError

PACKAGE = "warp._src"
CODEGEN, CONTEXT, TYPES = f"{PACKAGE}.codegen", f"{PACKAGE}.context", f"{PACKAGE}.types"

differences: list[str] = []


def _take(wanted: Internal) -> Any:
    found, difference = examine(wanted)
    if difference is None:
        return found
    differences.append(difference)

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise GraphcapError(str(Mismatch("Warp", wp.__version__, (difference,))))

    if wanted.is_hooked or wanted.parameters is not None:
        return refuse
    return found if isinstance(found, type) else type("Missing", (), {"__new__": refuse})


def internal(path: str, parameters: str | None = None, *, attributes: str = "") -> Any:
    return _take(Internal(f"{PACKAGE}.{path}", parameters, attributes=attributes))


def hooked(path: str, parameters: str | None) -> Any:
    return _take(Internal(f"{PACKAGE}.{path}", parameters, is_hooked=True))


launch = hooked(
    "context.launch",
    "kernel dim inputs outputs adj_inputs adj_outputs device stream adjoint record_tape record_cmd max_blocks "
    "block_dim",
)
launch_command = hooked("context.Launch.launch", "self stream")
capture_begin = hooked("context.capture_begin", "device stream force_module_load external apic capture_mode")
capture_end = hooked("context.capture_end", "device stream")
capture_if = hooked("context.capture_if", "condition on_true on_false stream **kwargs")
capture_while = hooked("context.capture_while", "condition while_body stream **kwargs")
capture_launch = hooked("context.capture_launch", "graph stream")
init_from_data = hooked("types.array._init_from_data", "self data dtype shape device copy pinned")
finalize_array = hooked("types.array.__del__", "self")
array_to_numpy = hooked("types.array.numpy", None)
stream_from_torch = hooked("torch.stream_from_torch", "stream_or_device")
refit_mesh = hooked("types.Mesh.refit", "self")
refit_bvh = hooked("types.Bvh.refit", "self")
rebuild_bvh = hooked("types.Bvh.rebuild", "self constructor")
build_hash_grid = hooked("types.HashGrid.build", "self points radius groups")

Adjoint = internal("codegen.Adjoint", attributes="args func tree resolved_static_expressions fun_lineno")
Struct = internal("codegen.Struct", attributes="vars ctype native_name")
StructInstance = internal("codegen.StructInstance", attributes="_cls _ctype")
builtin_operators = internal("codegen.builtin_operators")
extract_function_source = internal("codegen.Adjoint.extract_function_source", "func")
get_full_arg_spec = internal("codegen.get_full_arg_spec", "func")
resolve_closure_or_global = internal("codegen.resolve_closure_or_global", "func name")
KernelHooks = internal(
    "context.KernelHooks", attributes="forward backward forward_smem_bytes backward_smem_bytes cluster_dim"
)
ModuleBuildOptions = internal("context.ModuleBuildOptions", attributes="extra_cuda_preamble")
ModuleExec = internal("context.ModuleExec")
build_cpu_args_structs = internal("context._build_cpu_args_structs", "kernel hooks params adjoint")
build_kernel_launch_bounds = internal("context._build_kernel_launch_bounds", "dim kernel block_dim")
normalize_launch_dim = internal("context._normalize_launch_dim", "dim")
builtin_functions = internal("context.builtin_functions")
pack_arg = internal("context.pack_arg", "kernel arg_type arg_name value device adjoint")
ArrayAnnotationBase = internal("types._ArrayAnnotationBase")
array_t = internal("types.array_t")
concrete_array_type = internal("types.concrete_array_type", "t")
get_type_code = internal("types.get_type_code", "arg_type")
indexedarray_t = internal("types.indexedarray_t")
is_tile = internal("types.is_tile", "t")
is_warp_function_annotation = internal("types.is_warp_function_annotation", "annotation")
matches_array_class = internal("types.matches_array_class", "t cls")
scalar_and_bool_types = internal("types.scalar_and_bool_types")
scalar_base = internal("types.scalar_base")
strip_reference = internal("types.strip_reference", "arg")
type_is_generic = internal("types.type_is_generic", "t")
APIC_OP_IF = internal("apic.types.APIC_OP_IF")
APIC_OP_WHILE = internal("apic.types.APIC_OP_WHILE")
APICLaunchInfo = internal(
    "apic.types.APICLaunchInfo",
    attributes="kernel_key module_hash is_forward kernel_dim params adj_params num_params value_data value_data_size",
)
APICLaunchParamRecord = internal("apic.types.APICLaunchParamRecord")

context, deterministic = internal("context"), internal("deterministic")
build_cuda_kernel_params = internal("context._build_cuda_kernel_params", "params")
det_scatter_buf_t = internal("context.det_scatter_buf_t", attributes="keys capacity")
internal("deterministic.det_buffer_allocation_scope", "device stream_is_capturing")
_define_launch_class = internal("deterministic._deterministic_launch_class", "")
with contextlib.suppress(GraphcapError):  # the difference is noted already
    _define_launch_class()
DeterministicLaunch = internal("deterministic._DeterministicLaunchClass")
launch_deterministic_command = hooked("deterministic._DeterministicLaunchClass.launch", "self stream")

# These are used through their objects, or under a public name.
internal("context.runtime")
internal("context.Runtime", attributes="core tape captures context_map default_device _apic_graph _apic_capture")
internal("context.Device", attributes="_stream captures context_guard default_allocator memset memtile")
internal("context.Stream", attributes="cuda_stream cached_event is_blocking")
internal("context.Graph", attributes="graph graph_exec apic apic_state")
internal("context.Graph.__init__", "self device")
internal("context.Launch", attributes="hooks params bounds module_exec grid_stride fwd_args")
internal("context.Launch.__init__", "self kernel device hooks params params_addr bounds max_blocks block_dim adjoint")
internal("context.Kernel", attributes="adj hash generic_parent")
internal(
    "context.Function",
    attributes="""_has_external_builtin_contract user_overloads user_templates native_snippet adj_native_snippet
    replay_snippet custom_grad_func custom_replay_func""",
)
internal("context.Module", attributes="hashers")
internal("context.Module.get_module_hash", "self block_dim")
internal("context.ModuleHasher", attributes="function_hashes unique_kernels")
internal("types.Bvh", attributes="_constructor")
internal("types.array", attributes="ctype deleter _ref _grad _allocator _array_interface")
internal("tape.Tape.record_launch", "self kernel dim max_blocks inputs outputs device block_dim metadata")
internal("tape.Tape._check_kernel_array_access", "self kernel args")

ARRAY_MAX_DIMS = 4
INDICES_AT = 56
"""The pointers to an indexed array's indices lie at this offset in its descriptor."""

_LAYOUTS = (
    (array_t, {"data": 0, "grad": 8, "shape": 16, "strides": 32, "ndim": 48}),
    (indexedarray_t, {"data": 0, "indices": INDICES_AT, "shape": INDICES_AT + 8 * ARRAY_MAX_DIMS}),
)
differences += [
    f"{TYPES}.{kind.__name__} is laid out differently"
    for kind, offsets in _LAYOUTS
    if issubclass(kind, ctypes.Structure)
    and any(getattr(getattr(kind, name, None), "offset", None) != offset for name, offset in offsets.items())
]
