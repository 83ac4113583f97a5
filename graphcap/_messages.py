"""Puts causes and misses into words. These are only ever shown: no decision reads them.

This module stands below the rest of reporting, as a call may have to warn or raise with its words.
"""

import re

from graphcap._guards.guards import Miss, takes_size
from graphcap._guards.kinds import Kind
from graphcap._ir.causes import Cause, Code, Line
from graphcap._ir.statements import LEAST_FREE_SIZE

_SENTENCES = {
    Code.CALLS: "it calls {}()",
    Code.USES_OBJECT: "it uses the {} {}",
    Code.READS_NUMPY: "it reads the NumPy array {}",
    Code.READS_STATE: "it reads {}.{}",
    Code.SETS_STATE: "it sets {}.{}",
    Code.CHANGES: "it changes {}",
    Code.CHANGES_OBJECT: "it changes a {}",
    Code.RAISES: "it raises {}",
    Code.ADVANCES_ITERATOR: "it advances an iterator",
    Code.FILLS_CACHE: "it fills the cache of {}()",
    Code.TOO_MANY_CALLS: "it makes over {:,} host calls",
    Code.TOO_MANY_PATHS: "what it reads on the host leads it down more paths than a plan holds",
    Code.STRAYS: "it has left its plan among objects that the plan had not seen to be the same, or to be two",
    Code.VIEWS_TEMPORARY: "it may leave its plan while it keeps a view of a temporary Warp array",
    Code.USES_RESULT: "it gives {} to code that a replay cannot repeat",
    Code.WRITES_UNDER_LOCK: "it changes Python state while it holds a lock",
    Code.SLEEPS: "it sleeps, while other threads may read and change its state",
    Code.LOCKS: "it takes a lock, at which other threads may read and change its state",
    Code.WARNS: "it computes something that a replay would leave out, and that warns: {}",
    Code.DROPS_OBJECT: "it drops a {} that has a finalizer or weak references",
    Code.UNTRACEABLE: "it uses an object that the tracer cannot examine ({})",
    Code.INTERRUPTED: "a signal handler ran while it was traced",
    Code.CHANGED_MEANWHILE: "another thread or a signal handler changed {} during the call",
    Code.CONFIGURED: "wp.config.{} is set, which acts on each launch",
    Code.KEEPS_TOO_MANY_BYTES: "its calls give over {:,} MiB of results that a replay would have to keep to its end",
    Code.KEEPS_TOO_MUCH: "it returns or keeps over {:,} new objects",
    Code.TORCH_MODE: "it runs torch ops under {}",
    Code.TORCH_ALLOCATOR: "it runs a torch op, and torch's allocator keeps no memory apart for graphs ({})",
    Code.UNKNOWN_INSTRUCTION: "it runs the instruction {}",
    Code.REPLACES_TRACER: "it replaces or interrupts Python's trace function",
    Code.TOO_MANY_INSTRUCTIONS: "it runs over {:,} Python operations",
    Code.TOO_MANY_READS: "it reads over {:,} values",
    Code.ASKS_GRAPHCAP: "it asks graphcap about its stages",
    Code.LEAVES_SETTINGS: "it leaves the current device, stream, tape or a torch mode changed",
    Code.TRUSTED_MAKES: "the trusted {}() returns a new {}",
    Code.HOST_TAKES: "it gives the host function {}() a {} that a replay cannot supply",
    Code.HOST_READS: "the host function {}() can reach {}, which the step has changed or read at length",
    Code.HOST_CHANGES: "the host function {}() changes an argument that the step reads",
    Code.HOST_KEEPS: "the host function {}() keeps a list, a dict or a Warp array that the step has made",
    Code.HOST_GIVES: "the host function {}() returns a dict, a list or a tensor that something else holds too",
    Code.HOST_INSIDE: "it calls the host function {}() from code that torch or a graph runs",
    Code.HOST_IS_WRONG: "the host function {}() changes Python state that the step reads",
    Code.COMPARES_IDENTITY: "it compares a changing value with an equal one by identity",
    Code.READS_ARRAY: "it reads an array on the host with .{}()",
    Code.READS_BACK: "it reads device data on the host",
    Code.UPLOADS: "it uploads host data",
    Code.WAITS: "it waits for the device",
    Code.WAITS_IN_WARP: "it waits for the device with wp.{}()",
    Code.RECORDS_EVENT: "it records an event",
    Code.HOST_CALL: "it calls {}()",
    Code.VARIES: "a number or a size that changes reaches {}",
    Code.SIZE_VARIES: "dimension {} of {} varies between calls",
    Code.SIZE_GROWS: "the step gives dimension {} of {} another size in each call",
    Code.NEEDS_SIZE: "a line needs tensors of a fixed size, so each size costs a trace",
    Code.USES_HOST: "it uses ctx.host()",
    Code.CALLS_HOST_STAGE: "it calls the HOST stage {!r}",
    Code.POLLS: "it polls the flag of loop {!r} on the host",
    Code.RELEASES_BUFFER: "it releases a buffer borrowed outside the step",
    Code.DEFINES: "it defines a Warp kernel, function or struct",
    Code.TAPES: "it records on a wp.Tape",
    Code.GIVES_OBJECT: "it gives Warp a {} to read",
    Code.GIVES_FOREIGN_ARRAY: "it gives {} an array that is neither Warp's nor torch's",
    Code.USES_LIBRARY: "it calls Warp's native library",
    Code.CALLS_NATIVE: "it calls Warp's {}",
    Code.EXPANDED_LAUNCH: "it launches {}, which Warp expands into several steps",
    Code.OPENS_CAPTURE: "it opens a capture of its own",
    Code.SECOND_DEVICE: "it runs {} on {} beside its work on {}",
    Code.ALLOCATES: "it calls {}, which allocates scratch memory,",
    Code.OUTSIDE_GRAPHS: "it calls {}, which cannot be part of a graph,",
    Code.GRAPH_REFUSED: "it does work that CUDA refuses in a graph: {}",
    Code.GRAPH_DIFFERS: "its graph gave other results than eager execution for {}",
    Code.NO_ROOM: "the device has no room for its graphs",
    Code.COPIES_TOO_MUCH: "a graph would have to copy more than its launches cost",
    Code.NO_GRAPH: "no graph can stand for {}: {}",
    Code.TORCH_OP: "it runs a torch op ({})",
    Code.TORCH_ON_CPU: "it runs a torch op on the CPU, which no graph records ({})",
    Code.TORCH_UNCAPTURABLE: "it runs a torch op that a graph cannot hold ({})",
    Code.TORCH_AUTOGRAD: "it takes part in torch's autograd ({})",
    Code.TORCH_READS_BACK: "it needs a tensor's values on the host ({})",
    Code.TORCH_RESHAPES: "it changes the shape of a tensor in place ({})",
    Code.TORCH_DRAWS: "it draws random numbers ({})",
    Code.TORCH_PRINTS: "it prints a tensor",
    Code.TORCH_GRAPH: "it replays a torch graph",
    Code.TORCH_LISTED: "it indexes with a list of tensors",
    Code.BACKWARD_CALLS: "its backward pass calls Python ({})",
    Code.BACKWARD_OLDER: "its backward pass may reach the older graph of {}, or a hook on its node",
    Code.SEALED_CHANGES: "the Python that runs in {} changes an older object",
    Code.SEALED_READS: "the Python that runs in {} reads something that the step has changed",
    Code.COMPILES: "it has {} compiled or tuned",
    Code.SEALED_READS_BACK: "a Function, a hook, a checkpoint or a transform needs a tensor's values on the host ({})",
    Code.SEALED_TAKES: "it gives {} an object that a replay cannot supply",
    Code.COMPILED_BREAKS: "torch.compile leaves some of {} to Python, as at a graph break",
    Code.COMPILED_TAKES: "it gives the compiled {} an object that a replay cannot supply",
    Code.COMPILED_READS: "it cannot be told what the compiled {} reads",
    Code.SHARES_INPUT: "it reaches the memory of {} by a second route too, and that tensor may move between calls",
    Code.KEEPS_OBJECT: "it returns or keeps a new {}",
    Code.KEEPS_ADDRESS: "it keeps a new {} whose address it has taken",
    Code.STORES_ADDRESS: "it makes a host call while an array may hold the address of a temporary one",
    Code.KEEPS_ODD_TENSOR: "it returns or keeps a new tensor that a replay cannot make again",
    Code.KEEPS_FOREIGN_MEMORY: "it returns or keeps memory that it did not get from Warp's or torch's allocator",
    Code.KEEPS_UNSEEN: "it keeps a new array where graphcap cannot see it",
    Code.KEEPS_TOO_DEEP: "it returns or keeps objects that are nested too deeply",
    Code.UNOWNED_MEMORY: "it gives {} memory that it neither reached nor allocated",
    Code.KEEPS_MISSING: "on call after call, {}",
    Code.KEEPS_CHANGING: "it keeps changing",
    Code.NEVER_REPEATS: "it never launches the same sequence of ops twice",
    Code.MOSTLY_PYTHON: "it runs too much Python for each op to be followed",
    Code.SLOWER: "it takes {} µs a call on graphs, and {} µs without",
    Code.IN_DEBT: "it is {:.2g} s behind plain calls, and waits until later calls have made up for that",
    Code.RETRACES: "its last trace has shown how to trace it better",
    Code.DISABLED: "it is disabled",
    Code.DECLARED_HOST: "it is declared HOST",
    Code.RUNNING: "it is already running",
    Code.TAPE_OPEN: "a wp.Tape is open",
    Code.OTHER_CAPTURE: "a capture is open on another stream or thread",
    Code.OTHER_THREAD: "another thread is recording",
    Code.DEBUGGER: "a debugger is stepping through it",
    Code.UNSUPPORTED: "{}",
}


def words_for(cause: Cause) -> str:
    data = (words_for_miss(item) if isinstance(item, Miss) else item for item in cause.data)
    text = _SENTENCES[cause.code].format(*data) + " in a conditional body" * cause.in_body
    text = placed(text, cause.where)
    return text if cause.earlier is None else f"{words_for(cause.earlier)}, and {text}"


def placed(text: str, where: Line | str | None) -> str:
    return f"{text} ({where})" if where else text


_NOUNS = {Kind.ARRAY: "array", Kind.TENSOR: "tensor"}
_PATH = re.compile(r"(?:[\w.]|\[[^\]]*\])+")
_ADVICE = {
    Kind.ARRAY: "Write into the old one with .assign(...) to keep the graph. "
    "If a library makes it, copy it into an array of your own before the step.",
    Kind.TENSOR: "Keep its type, its device and its number of dimensions the same. One that only moves is soon taken "
    "at any address.",
    **dict.fromkeys((Kind.VALUE, Kind.BYTES), "Keep a value that changes in a device array, to keep the graph."),
}


def words_for_miss(miss: Miss, with_addresses: bool = False) -> str:
    about = miss.about
    if about.of_call:
        return f"it is called with {'other keywords' if about.cls is dict else 'another number of arguments'}"
    label = about.label
    if (dim := _other_dimension(miss)) is not None and about.shape is not None and miss.shape is not None:
        was = about.shape[dim] if about.shape[dim] is not None else f"{LEAST_FREE_SIZE} or more"
        label, change = f"dimension {dim} of {label}", f"was {was} and is {miss.shape[dim]}"
    elif about.kind in _NOUNS and not with_addresses:
        change = f"is a new {_NOUNS[about.kind]}"
    else:
        change = "has changed" if about.was == miss.now else f"was {about.was} and is {miss.now}"
    return f"{label} {change}" + (f" ({about.where} reads it)" if about.where else "")


def _other_dimension(miss: Miss) -> int | None:
    """Return the first dimension in which a tensor has a size that the guard does not take."""
    was, now = miss.about.shape, miss.shape
    if was is None or now is None or len(was) != len(now):
        return None
    return next((dim for dim, size in enumerate(was) if not takes_size(size, now[dim])), None)


def advice_for(miss: Miss) -> str:
    if miss.about.of_call:
        return "Each form of the call has its own graph. Pass the same arguments, in the same order, on every call."
    if _other_dimension(miss) is not None:
        return f"One more trace serves all its sizes from {LEAST_FREE_SIZE} on, unless a line needs them fixed."
    if miss.about.label.startswith("len(") and not miss.about.of_variable:
        return "Each length has its own graph. If it stops growing there is nothing to change, and else keep it fixed."
    if miss.about.of_variable:
        return "Python depends on it, so each value has its own graph. Raise max_graphs, or decide outside the step."
    if miss.about.written and miss.about.kind is Kind.ARRAY:
        return "The step rebinds this itself, so each array has its own graph. Copy a new one in with .assign(...)."
    if miss.about.written:
        return "The step changes this itself, so each state has its own graph. Raise max_graphs, or change it outside."
    if miss.about.numbers:
        return "If it goes on changing, the stage will treat it as a variable, and serve any value."
    otherwise = "Set it before the first call, or name it in ignore= if the device work does not depend on it."
    if not _PATH.fullmatch(miss.about.label) and miss.about.kind not in _NOUNS:  # so the user cannot name it
        return "Keep that the same from call to call, to keep the graph."
    return _ADVICE.get(miss.about.kind, otherwise)
