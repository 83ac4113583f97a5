"""Which of torch's C functions the tracer may let pass, because all their work goes through the dispatcher."""

import re
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from graphcap._ir.statements import Role
from graphcap._torch import autograd, modes, tensors

_NAMESPACES = frozenset({"torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special"})
_READS_ON_HOST = re.compile(r"item|tolist|numpy|manual_seed|seed|(get|set)_state|initial_seed|run_backward|from_numpy")
_CHANGES_TENSOR = re.compile(r"requires_grad_|detach_|retain_grad|apply_|map2?_|record_stream|untyped_storage")
_PASSES_THE_DISPATCHER = re.compile(
    r"\w*data_ptr|_use_count|_from_blob|frombuffer|from_file|_cufft_\w+|_fix_weakref|_\w*view_func\w*|_make_wrapper_subclass"
)
_SCOPE_CALLS = re.compile(
    r"_set_grad_enabled|(set|is|get)_autocast_\w+|autocast_(in|de)crement_nesting|clear_autocast_cache"
    r"|_(has|is|len)_torch_function\w*|_get_tracing_state|" + "|".join(modes.SCOPED)
)
"""They read or set what ``modes.state`` guards."""
_CONSTANT_CALLS = re.compile(
    r"_log_api_usage_once|_nn_module_to|_parse_to|_infer_size|_autocast_supported_devices|_has_storage"
    r"|_stash_obj_in_tls|_remove_obj_from_tls"
)
_QUERIES = re.compile(
    r"_?(get|is|has|len)_\w+|_cuda_(getDevice\w*|isInBadFork|isCurrentStreamCapturing)"
    r"|_accelerator_get(Accelerator|DeviceIndex)"
)
_QUERIES_OF_TENSORS = frozenset(
    {"_is_view", "storage_offset", "is_pinned", "is_set_to", "_use_cudnn_rnn_flatten_weight"}
)

ASKED_AGAIN = frozenset({"is_leaf", "retains_grad", "output_nr", "names", "name", "grad_dtype"})
"""Attributes of a tensor that a guard reads for itself."""
_OF_THE_LAYOUT = frozenset(
    "T H mT mH data real imag requires_grad shape dtype layout device ndim nbytes itemsize".split()
)
_MINDS_MODES = re.compile(r"linalg_(eigvalsh?|svdvals|matrix_rank|cond)|nuclear_norm")
_PRODUCTS = re.compile(r"(linalg_|i|__[ri]?)?matmul(__)?|_?scaled_dot_product_attention(_math)?")
SIZE_BY_DATA_UNHEARD = frozenset({"tensor_split", "_reshape_from_tensor", "_pad_packed_sequence"})
"""They take sizes from a tensor on the CPU, and the dispatcher hears only the ops that follow."""
_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})
_SCOPES: Any = (torch._C._InferenceMode, torch._C.DisableTorchFunctionSubclass)
_SAFE_TYPES = (torch.device, torch.Size, torch.finfo, torch.iinfo, *_SCOPES)


def has_listed_tensor(args: Sequence[Any]) -> bool:
    """Torch reads a tensor inside a list of numbers on the host, with the dispatcher switched off."""
    nested = (leaf for arg in args if isinstance(arg, list | tuple) for leaf in tree_leaves(arg))
    return any(isinstance(leaf, torch.Tensor) for leaf in nested)


def is_safe(function: Any, args: Sequence[Any] | None = None) -> bool:
    name = getattr(function, "__name__", "")
    if isinstance(function, type):
        return function in _SAFE_TYPES
    if isinstance(function, torch.ScriptFunction | torch.ScriptMethod):
        return False  # its compiled graph may fuse ops into kernels that bypass the dispatcher
    if _READS_ON_HOST.fullmatch(name) or _CHANGES_TENSOR.fullmatch(name) or _PASSES_THE_DISPATCHER.fullmatch(name):
        return False
    if minds_modes(function, args) or name in SIZE_BY_DATA_UNHEARD:
        return False
    if name == "set_eval_frame":  # torch keeps its compiler away from optimisers in this way
        return args is not None and args[0] is None
    if name in _FROM_DATA:
        return not has_listed_tensor(args or ())
    receiver = getattr(function, "__self__", None)
    if getattr(function, "__qualname__", "") == "Size.numel":
        return True
    if isinstance(receiver, (torch.Tensor, *_SCOPES)) or getattr(function, "__objclass__", None) is torch._C.TensorBase:
        return True
    if name in ("__enter__", "__exit__"):
        return bool(args) and isinstance(args[0], _SCOPES)  # type: ignore[index]
    if getattr(function, "__qualname__", "").startswith("_VariableFunctionsClass."):
        return True
    if getattr(function, "__module__", None) in _NAMESPACES:
        return True
    return bool(_SCOPE_CALLS.fullmatch(name) or _CONSTANT_CALLS.fullmatch(name))


def minds_modes(function: object, args: Sequence[Any] | None) -> bool:
    """Whether it computes in another way, with other rounding or fewer checks, while any dispatch mode is open."""
    name = getattr(function, "__name__", "")
    if _PRODUCTS.fullmatch(name) or name.endswith("quantile"):
        with tensors.subclasses_disabled():
            shapes = [arg.shape for arg in args or () if isinstance(arg, torch.Tensor) and not arg.is_nested]
        batches = {shape[0] for shape in shapes[:3] if len(shape) == 3}  # under a mode, a batch of one is folded away
        return len(shapes) > 1 if name.endswith("quantile") else 1 in batches and len(batches) > 1
    if name not in ("linalg_norm", "linalg_matrix_norm") or not args:
        return _MINDS_MODES.fullmatch(name) is not None
    # These do when they take singular values: for a matrix, and an order of "nuc", 2 or -2.
    plain = [arg for arg in args if type(arg) in (int, float, str)]
    has_two_dims = any(type(arg) in (tuple, list) and len(arg) == 2 for arg in args)
    is_matrix = name == "linalg_matrix_norm" or has_two_dims or (len(plain) == 1 and getattr(args[0], "ndim", 0) == 2)
    return is_matrix and any(arg in ("nuc", 2, -2) for arg in plain)


def scopes_opened(function: Any, args: Sequence[Any] | None) -> int:
    step = {"__enter__": 1, "__exit__": -1}.get(getattr(function, "__name__", ""), 0)
    return step if args and isinstance(args[0], torch._C._InferenceMode) else 0


_CALLED_ON_HOST = {*autograd.SETS_FLAGS, *SIZE_BY_DATA_UNHEARD} | {
    "item",
    "tolist",
    "numpy",
    "from_numpy",
    "clear_autocast_cache",
    "is_capturing",
    "_unsafe_set_version_counter",
}
_WAITS = (
    *(
        torch.cuda.synchronize,
        torch.cuda.Stream.synchronize,
        torch.cuda.Stream.wait_event,
        torch.cuda.Stream.wait_stream,
    ),
    *(torch.cuda.Event.record, torch.cuda.Event.synchronize, torch.cuda.Event.wait, torch.cuda.Event.query),
    *(torch.cuda.Event.elapsed_time, torch.cuda.current_stream, torch.accelerator.current_stream),
)

READ_BACK = frozenset({"item", "tolist", "cpu", "numpy", "nonzero"})


def role_of(function: Any, args: Sequence[Any]) -> Role | None:
    """How a replay can make this call again, if it can."""
    name = getattr(function, "__name__", "")
    if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        namespace = str(function).partition(".")[0]
        return {"aten": Role.TORCH, "profiler": Role.HOST}.get(namespace)
    if isinstance(function, torch.ScriptFunction | torch.ScriptMethod):
        if any(node.kind() == "prim::PythonOp" for node in _nodes(function.inlined_graph)):  # type: ignore[union-attr]
            return None
        return Role.TORCH if isinstance(function, torch.ScriptFunction) else Role.HOST  # its weights are no operands
    if isinstance(function, types.FunctionType):
        return Role.HOST if function in _WAITS or autograd.is_backward(function) else None
    if args and type(args[0]) is torch.Generator and name in ("get_state", "set_state", "manual_seed", "initial_seed"):
        return Role.HOST
    if name in _CALLED_ON_HOST or re.fullmatch(r"range(Push|Pop|Start|End)A?|markA", name):
        return Role.HOST
    if (
        isinstance(function, type)
        or getattr(function, "__qualname__", "") == "Size.numel"
        or name.startswith(("__e", "set_eval_frame"))
        or _SCOPE_CALLS.fullmatch(name)
        or _CONSTANT_CALLS.fullmatch(name)
    ):
        return None
    is_own = name in _FROM_DATA or (is_safe(function, args) and name not in _QUERIES_OF_TENSORS)
    return Role.TORCH if is_own and name not in ("set_", "resize_") else None


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def looks_at_classes(function: object) -> bool:
    return getattr(function, "__name__", "").startswith("_has_torch_function") or function is torch.Size


def has_python_hook(value: object) -> bool:
    """Whether torch hands a call with this argument to Python that is traced, before it looks at any other."""
    if isinstance(value, torch.Tensor) and tensors.runs_no_hook(value):
        return False
    hook = getattr(type(value), "__torch_function__", None)
    return isinstance(getattr(hook, "__func__", hook), types.FunctionType)


def is_query(function: Any, args: Sequence[Any] | None) -> bool:
    """Whether it only reads state that no other guard covers, so that asking again guards it."""
    name = getattr(function, "__name__", "")
    if args is None or isinstance(function, type):
        return False
    # A method may read what the step's own work changes, such as a generator's offset.
    is_free = "." not in getattr(function, "__qualname__", "") or function.__qualname__.startswith(
        ("pybind11", "PyCapsule")
    )
    is_free &= all(isinstance(arg, str | int | torch.Tensor | torch.device) for arg in args)
    return name in _QUERIES_OF_TENSORS or (is_free and bool(_QUERIES.fullmatch(name)) and not is_safe(function, args))


def follows_from_layout(attribute: str) -> bool:
    return attribute in _OF_THE_LAYOUT or attribute.startswith("is_")


def is_seen(function: Any) -> bool:
    """Whether a call that a replay cannot repeat at least gives the device no work behind the dispatcher's back."""
    name = getattr(function, "__name__", "")
    return bool(_READS_ON_HOST.fullmatch(name) or _CHANGES_TENSOR.fullmatch(name)) or name in SIZE_BY_DATA_UNHEARD
