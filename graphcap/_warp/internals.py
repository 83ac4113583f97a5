"""Every undocumented name that graphcap takes from Warp's modules. No other module imports from ``warp._src``."""

import pkgutil
from typing import Any

import warp as wp

from graphcap.errors import GraphcapError

PACKAGE = "warp._src"


def internal(path: str) -> Any:
    """An undocumented part of Warp, or an error that names the version which lacks it."""
    try:
        return pkgutil.resolve_name(f"{PACKAGE}.{path}")
    except (ImportError, AttributeError) as error:
        raise GraphcapError(f"graphcap does not support Warp {wp.__version__}: it has no {PACKAGE}.{path}") from error


CODEGEN, CONTEXT, TYPES = f"{PACKAGE}.codegen", f"{PACKAGE}.context", f"{PACKAGE}.types"

Adjoint = internal("codegen.Adjoint")
Struct = internal("codegen.Struct")
StructInstance = internal("codegen.StructInstance")
builtin_operators = internal("codegen.builtin_operators")
get_full_arg_spec = internal("codegen.get_full_arg_spec")
resolve_closure_or_global = internal("codegen.resolve_closure_or_global")
KernelHooks = internal("context.KernelHooks")
ModuleExec = internal("context.ModuleExec")
build_cpu_args_structs = internal("context._build_cpu_args_structs")
build_kernel_launch_bounds = internal("context._build_kernel_launch_bounds")
normalize_launch_dim = internal("context._normalize_launch_dim")
builtin_functions = internal("context.builtin_functions")
pack_arg = internal("context.pack_arg")
ARRAY_MAX_DIMS = internal("types.ARRAY_MAX_DIMS")
ArrayAnnotationBase = internal("types._ArrayAnnotationBase")
init_from_data = internal("types.array._init_from_data")
array_t = internal("types.array_t")
concrete_array_type = internal("types.concrete_array_type")
get_type_code = internal("types.get_type_code")
indexedarray_t = internal("types.indexedarray_t")
is_tile = internal("types.is_tile")
is_warp_function_annotation = internal("types.is_warp_function_annotation")
matches_array_class = internal("types.matches_array_class")
scalar_and_bool_types = internal("types.scalar_and_bool_types")
scalar_base = internal("types.scalar_base")
strip_reference = internal("types.strip_reference")
type_is_generic = internal("types.type_is_generic")
APIC_OP_IF = internal("apic.types.APIC_OP_IF")
APIC_OP_WHILE = internal("apic.types.APIC_OP_WHILE")
APICLaunchInfo = internal("apic.types.APICLaunchInfo")
APICLaunchParamRecord = internal("apic.types.APICLaunchParamRecord")
