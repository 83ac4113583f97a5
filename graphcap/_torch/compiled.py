"""Recognises what ``torch.compile`` makes, and what runs inside a call of that. Imports none of torch's compiler."""

import enum
import sys
import types
from types import CodeType, FrameType
from typing import Any

from graphcap._cpython import frames
from graphcap._cpython.bytecode import codes_in
from graphcap._torch.transforms import is_the_users

_EVAL_FRAME = "torch._dynamo.eval_frame"
_DISABLED = "DisableContext.__call__.<locals>._fn"
_LAYERS = ("torch.nn.modules.", "torch.nn.functional")
"""Dynamo starts no graph in these, so they run as they are, unless a function that it compiles has called them."""
_COMPILERS = frozenset(
    {
        ("torch._dynamo.convert_frame", "_compile"),
        ("torch._dynamo.utils", "dynamo_timed"),  # also a backward pass, which is compiled when it first runs
        ("random", "getstate"),  # from torch 2.16 on, dynamo's C code saves that state first
        ("triton.compiler.compiler", "compile"),
        ("triton.runtime.autotuner", "_bench"),
    }
)
_CALLED_BY_DYNAMO = ("torch._dynamo.convert_frame", "torch._dynamo.guards")
"""Dynamo calls into these modules as any frame starts, so they look as if the frame's caller had called them."""
_BEFORE_THE_GRAPH = frozenset(
    "call_size call_stride call_storage_offset record_pregraph_bytecode_enter record_pregraph_bytecode_exit".split()
)
_ASKED_BY_GUARDS = frozenset("__getattr__ __getattribute__ __getitem__ __len__ __eq__ __hash__".split())


class Part(enum.Enum):
    """Says what a frame is to the compiled call in which it starts."""

    COMPILER = enum.auto()
    CUDA_GRAPHS = enum.auto()
    REWRITTEN = enum.auto()
    """This is dynamo's code for a function. It loads the inputs, calls the graph, and makes the function's writes."""
    UNCOMPILED = enum.auto()
    """Dynamo has left this code to Python, and its branches may depend on what tensors hold."""
    USERS = enum.auto()
    """The user's Python runs in the graph or around it, as a custom op's does."""
    PLUMBING = enum.auto()


def is_wrapper(function: Any) -> bool:
    """Return True if ``torch.compile`` has made this function. A compiled module calls such a wrapper."""
    return type(function) is types.FunctionType and is_of_wrapper(function.__code__, function.__globals__)


def is_of_wrapper(code: CodeType, names: dict[str, Any]) -> bool:
    return code.co_name == "compile_wrapper" and names.get("__name__") == _EVAL_FRAME


def is_in_wrapper(frame: FrameType | None) -> bool:
    return frame is not None and is_of_wrapper(frame.f_code, frame.f_globals)


def may_be_disabled(function: types.FunctionType) -> bool:
    """Return True for the functions of torch's optimisers that the first ``torch.compile`` wraps in ``disable``."""
    name = function.__code__.co_name
    is_listed = name == "_init_group" or name.startswith("_fused_")
    return is_listed and str(function.__globals__.get("__name__")).startswith("torch.optim.")


def undisabled(function: Any) -> Any:
    """Return the function that a wrapper from ``disable`` calls with the compiler off, or else the argument."""
    while type(function) is types.FunctionType and function.__code__.co_qualname == _DISABLED:
        if function.__globals__.get("__name__") != _EVAL_FRAME or "fn" not in function.__code__.co_freevars:
            break
        function = (function.__closure__ or ())[place_of_function(function)].cell_contents
    return function


def place_of_function(wrapper: types.FunctionType) -> int:
    """Return the number of the wrapper's cell that holds the function to be compiled."""
    return wrapper.__code__.co_freevars.index("fn")


def stance() -> tuple[Any, ...]:
    return tuple(vars(sys.modules[_EVAL_FRAME]._stance).values())


def original_of(code: CodeType) -> CodeType | None:
    """Return a function's own code, if ``code`` is what dynamo has made of it."""
    utils = sys.modules.get("torch._dynamo.utils")
    return None if utils is None else utils.orig_code_map.get(code)


def entry_of(original: CodeType, rewritten: CodeType) -> Any:
    """Return the entry of dynamo's cache for the rewritten code, or None if that has been dropped."""
    entries = sys.modules[_EVAL_FRAME]._debug_get_cache_entry_list(original)
    return next((entry for entry in entries if entry.code is rewritten), None)


def is_cached(original: CodeType, rewritten: CodeType) -> bool:
    return entry_of(original, rewritten) is not None


def module_of(frame: FrameType | None) -> str:
    """Return the name of a frame's module, which is empty for generated code."""
    name = frame and frame.f_globals.get("__name__")
    return name if type(name) is str else ""


def is_of_a_model(module: str) -> bool:
    """Return True if the user may have written this module."""
    return bool(module) and module.partition(".")[0] not in ("torch", "triton") and is_the_users(module)


def is_compiler(frame: FrameType) -> bool:
    return (module_of(frame), frame.f_code.co_name) in _COMPILERS


def part_of(frame: FrameType, is_called_by_users: bool) -> Part:
    code, module, caller = frame.f_code, module_of(frame), frame.f_back
    assert caller is not None
    if is_compiler(frame):
        return Part.COMPILER
    if module == "torch._inductor.cudagraph_trees":
        return Part.CUDA_GRAPHS
    if module in _CALLED_BY_DYNAMO:
        return Part.PLUMBING
    if original_of(code) is not None:
        return Part.UNCOMPILED if _has_a_break(code) else Part.REWRITTEN
    is_from_a_layer = is_called_by_users and module_of(caller).startswith(_LAYERS) and not _is_under_a_graph(caller)
    if is_in_wrapper(caller) or is_from_a_layer:
        if module.startswith(_LAYERS) or (code.co_name in _ASKED_BY_GUARDS and is_of_a_model(module)):
            return Part.USERS
        if is_of_a_model(module) or is_in_wrapper(frame) or module == "torch._dynamo.external_utils":
            return Part.UNCOMPILED
        if not module:  # dynamo generates one such function, for its guards on sizes
            return Part.PLUMBING if code.co_name == "guard" else Part.UNCOMPILED
        return Part.PLUMBING if is_in_wrapper(caller) else Part.USERS
    if is_called_by_users:
        return Part.PLUMBING if _is_the_graph(frame, caller) else Part.USERS
    is_from_torch = module_of(caller).partition(".")[0] in ("torch", "graphcap", "")
    return Part.USERS if is_from_torch and is_of_a_model(module) else Part.PLUMBING


def _is_under_a_graph(frame: FrameType | None) -> bool:
    while frame is not None and not is_in_wrapper(frame) and original_of(frame.f_code) is None:
        frame = frame.f_back
    return frame is not None and not is_in_wrapper(frame)


def _has_a_break(rewritten: CodeType) -> bool:
    """Return True if the code has a graph break, after which it loads or makes a function for the rest."""
    made = (inner.co_name for inner in codes_in(rewritten))
    return any(name.startswith(("__resume_at", "torch_dynamo_resume_in")) for name in (*rewritten.co_names, *made))


def _is_the_graph(frame: FrameType, caller: FrameType) -> bool:
    """Return True if a frame is of the compiled graph, or of one of the helpers that load the graph's inputs."""
    function, names = frames.function_of(frame), caller.f_globals
    if function.__module__ == "torch._dynamo.utils" and function.__name__ in _BEFORE_THE_GRAPH:
        return True
    return any(name.startswith("__compiled_fn") and names.get(name) is function for name in caller.f_code.co_names)
