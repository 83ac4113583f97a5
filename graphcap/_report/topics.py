"""Groups causes by what to do about them. Each topic's code heads an entry in ``docs/reference/errors.md``."""

from typing import NamedTuple

from graphcap._ir.causes import Code
from graphcap._ir.remarks import Remark


class Topic(NamedTuple):
    code: str
    advice: str
    """In the advice, ``{}`` stands for the last of the cause's data."""
    causes: str = ""
    """This lists the names of the codes that belong to the topic."""


_IN_A_BODY = Topic(
    "loop-body",
    "Move this line out of the body of the loop or conditional, and keep what changes there in a device array.",
    "CHANGES CHANGES_OBJECT POLLS",
)
_ITERATOR = Topic("iterator", "Call next() before the step, and pass the item in.", "ADVANCES_ITERATOR")
NO_GAIN = Topic(
    "no-gain",
    "Remove the other causes and the dearest host calls, or the decorator.",
    "SLOWER MOSTLY_PYTHON COPIES_TOO_MUCH",
)
_CAUSES = (
    Topic(
        "unknown-call",
        "Make this call before or after the step, and pass in what the step needs of its result.",
        "CALLS",
    ),
    Topic(
        "host-function",
        "Give it numbers, strings, tuples, arrays or tensors, and let it return what it changes. "
        "Or call it outside the step.",
        "HOST_TAKES HOST_READS HOST_CHANGES HOST_KEEPS HOST_GIVES HOST_INSIDE HOST_IS_WRONG",
    ),
    Topic(
        "opaque-object",
        "Read or set it outside the step, and pass numbers, arrays or tensors in and out.",
        "USES_OBJECT READS_NUMPY READS_STATE SETS_STATE GIVES_OBJECT UNTRACEABLE DROPS_OBJECT",
    ),
    _ITERATOR,
    _IN_A_BODY,
    Topic("raises", "Test for the condition, so that no call in the step raises in the usual course.", "RAISES"),
    Topic(
        "host-result",
        "Take plain numbers out of it first, with float() or int(), or return it and use it after the step.",
        "USES_RESULT VIEWS_TEMPORARY TORCH_LISTED",
    ),
    Topic(
        "many-paths",
        "Decide on the device, with a mask or an index array, or return the value and decide after the step.",
        "TOO_MANY_PATHS STRAYS",
    ),
    Topic(
        "too-large",
        "Decorate a smaller function, such as the body of its outermost loop.",
        "TOO_MANY_CALLS TOO_MANY_INSTRUCTIONS TOO_MANY_READS KEEPS_TOO_MANY_BYTES KEEPS_TOO_MUCH KEEPS_TOO_DEEP",
    ),
    Topic("identity", "Compare numbers and strings with == in place of is.", "COMPARES_IDENTITY"),
    Topic("lock", "Take the lock or sleep outside the step, and not inside it.", "LOCKS SLEEPS WRITES_UNDER_LOCK"),
    Topic("warns", "Mend what the warning is about, or compute this before the step.", "WARNS"),
    Topic(
        "set-up",
        "Do this once, before the first call. If it happens only at the start, there is nothing to change.",
        "DEFINES FILLS_CACHE COMPILES TRUSTED_MAKES",
    ),
    Topic(
        "settings",
        "Change such settings outside the step, and turn debugging modes off.",
        """CONFIGURED LEAVES_SETTINGS TORCH_MODE TORCH_ALLOCATOR REPLACES_TRACER UNKNOWN_INSTRUCTION ASKS_GRAPHCAP""",
    ),
    Topic("tape", "Make the wp.Tape inside the step, and run its backward pass there too.", "TAPES TAPE_OPEN"),
    Topic(
        "outside-graphs",
        "Move this line out of the step, and decorate what comes before and after it.",
        """USES_LIBRARY CALLS_NATIVE EXPANDED_LAUNCH OPENS_CAPTURE SECOND_DEVICE ALLOCATES OUTSIDE_GRAPHS GRAPH_REFUSED
        USES_HOST CALLS_HOST_STAGE TORCH_GRAPH TORCH_OP TORCH_ON_CPU TORCH_UNCAPTURABLE TORCH_AUTOGRAD TORCH_DRAWS
        READS_ARRAY READS_BACK UPLOADS WAITS WAITS_IN_WARP RECORDS_EVENT TORCH_READS_BACK TORCH_PRINTS
        HOST_CALL VARIES SIZE_VARIES SIZE_GROWS NEEDS_SIZE""",
    ),
    Topic(
        "dropped-graph",
        "The results are eager's, as these calls are made one by one. If their time matters, remove that reason, or "
        "decorate the parts of the step that come before and after this line.",
        "GRAPH_DIFFERS NO_ROOM NO_GRAPH",
    ),
    Topic(
        "foreign-memory",
        "Make a Warp array or a tensor over that memory once, before the first call, and let the step use it.",
        "GIVES_FOREIGN_ARRAY KEEPS_FOREIGN_MEMORY UNOWNED_MEMORY STORES_ADDRESS SHARES_INPUT RELEASES_BUFFER",
    ),
    Topic(
        "new-object",
        "Return numbers, arrays, tensors or plain objects of them, and make this object after the step.",
        "KEEPS_OBJECT KEEPS_ADDRESS KEEPS_ODD_TENSOR KEEPS_UNSEEN",
    ),
    Topic(
        "reshape", "Use the form that gives a new tensor: x = x.unsqueeze(0), not x.unsqueeze_(0).", "TORCH_RESHAPES"
    ),
    Topic(
        "backward-hook",
        "Use register_hook or a checkpoint with use_reentrant=False, or change the gradients after backward().",
        "BACKWARD_CALLS",
    ),
    Topic("older-graph", "Compute {} inside the step, or pass it in with .detach().", "BACKWARD_OLDER"),
    Topic(
        "function-state",
        "Pass what it reads as an argument, and change Python state outside it.",
        "SEALED_CHANGES SEALED_READS SEALED_READS_BACK",
    ),
    Topic(
        "function-argument",
        "Give {} tensors without attributes, numbers, tuples, or objects from before the call.",
        "SEALED_TAKES",
    ),
    Topic(
        "compiled",
        "Compile only what torch.compile(fullgraph=True) takes, and give it tensors and numbers.",
        "COMPILED_BREAKS COMPILED_READS COMPILED_TAKES",
    ),
    Topic(
        "changing-input",
        "Keep the arrays, the shapes and the launches the same from call to call.",
        "KEEPS_MISSING KEEPS_CHANGING NEVER_REPEATS",
    ),
    NO_GAIN,
    Topic(
        "in-debt",
        "It goes on by itself once later calls have paid. To get there sooner, decorate a smaller part of the step, or "
        "pass strict=True, which captures whatever that costs.",
        "IN_DEBT RETRACES",
    ),
    Topic(
        "surroundings",
        "Nothing in the step needs to change. It replays once this is no longer so.",
        "DISABLED DECLARED_HOST RUNNING OTHER_CAPTURE OTHER_THREAD DEBUGGER INTERRUPTED CHANGED_MEANWHILE",
    ),
    Topic("unsupported", "Run graphcap doctor, and install a version that it supports.", "UNSUPPORTED"),
)
_HOST_CALLS = (
    Topic(
        "read-back",
        "The host waits for the device here. Keep the value in an array or a tensor, and read it after the step.",
        "READS_ARRAY READS_BACK TORCH_READS_BACK TORCH_PRINTS",
    ),
    Topic("upload", "Upload it once before the first call, or give a kernel its numbers as arguments.", "UPLOADS"),
    Topic("wait", "Remove it, as the step's work keeps its order anyway.", "WAITS WAITS_IN_WARP RECORDS_EVENT"),
    Topic(
        "varies",
        "Keep that number in a tensor on the device, or that size fixed with a mask, as torch.where does.",
        "VARIES",
    ),
    Topic(
        "varying-size",
        "Each size gets graphs of its own once it has come back. If there are many, pad to a few sizes before the "
        "step, and mask the padding. That may change the last bits of the results.",
        "SIZE_VARIES NEEDS_SIZE",
    ),
    Topic(
        "growing-size",
        "Allocate it once at its largest size, write into that in place, and mask the rest. For a decoder that is a "
        "static cache, which makes the whole step one graph. It may change the last bits of the results.",
        "SIZE_GROWS",
    ),
    Topic("host-call", "If its time matters, make this call outside the step, or less often.", "HOST_CALL"),
)
_OWN_ADVICE = {
    Code.NO_ROOM: "The results are eager's. Free some device memory, or decorate a smaller part of the step.",
    Code.GRAPH_DIFFERS: "The results are eager's. Move this line out of the step, and report it as a bug.",
    Code.SEALED_READS_BACK: "Decide on the device, as torch.where does. A Function may read back if its methods use "
    "nothing but their arguments and torch.",
}
"""These causes need another remedy than the rest of their topic."""
OF_THE_WHOLE_STEP = frozenset(
    """no-gain in-debt surroundings unsupported dropped-graph changing-input too-large set-up settings tape
    backward-hook older-graph compiled varies varying-size growing-size""".split()
)
"""The advice of these topics asks for no change to the line at which they were met, so it holds in a library too."""
TOPICS = (*_CAUSES, *_HOST_CALLS)
_BY_CODE = [
    {Code[name]: topic for topic in topics for name in topic.causes.split()} for topics in (_CAUSES, _HOST_CALLS)
]
_BY_CODE[0] |= {code: _BY_CODE[0][code]._replace(advice=advice) for code, advice in _OWN_ADVICE.items()}


def topic_of(remark: Remark) -> Topic:
    cause = remark.cause
    if cause.code is Code.USES_OBJECT and cause.data[0].endswith(("generator", "iterator")) and not cause.in_body:
        return _ITERATOR
    if not remark.is_host_call:
        return _IN_A_BODY if cause.in_body else _BY_CODE[0][cause.code]
    if cause.code in (Code.GRAPH_DIFFERS, Code.NO_ROOM, Code.NO_GRAPH, Code.COPIES_TOO_MUCH):
        return _BY_CODE[0][cause.code]
    is_an_upload = cause.data[:1] in (("tensor",), ("as_tensor",), ("asarray",), ("new_tensor",), ("cuda",))
    return _BY_CODE[1].get(Code.UPLOADS if is_an_upload else cause.code, _HOST_CALLS[-1])
