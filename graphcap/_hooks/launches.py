"""Hooks for kernel launches: the slow way through Warp's own checks, and a fast way for followed calls."""

import sys
from collections.abc import Sequence
from threading import get_ident
from typing import Any

import warp as wp

from graphcap._cpython import frames
from graphcap._hooks.patcher import Handler, hook, redirect
from graphcap._ir.causes import Code, Severity
from graphcap._ir.listener import Listener, active, run_in_order
from graphcap._ops.kernels import Kernel
from graphcap._ops.packers import PACKING_ERRORS, is_foreign_array, make_packer
from graphcap._warp import internals, warp_types
from graphcap._warp.runtime import current_stream, handle_of, runtime
from graphcap._warp.versions import HAS_CPU_BLOCKS


def _launch(
    kernel: wp.Kernel,
    dim: int | Sequence[int],
    inputs: Sequence[object],
    outputs: Sequence[object],
    adj_inputs: Sequence[object],
    adj_outputs: Sequence[object],
    device: wp.DeviceLike,
    stream: wp.Stream | None,
    adjoint: bool,
    record_tape: bool,
    record_cmd: bool,
    max_blocks: int,
    block_dim: int,
) -> object:
    listener, state, op = active.listener, runtime(), None
    is_ours = active.thread == get_ident() and not record_cmd
    if is_ours and listener is not None:
        try:
            pack = listener.packers[kernel, block_dim, max_blocks, adjoint]
            where = stream or (state.default_device if device is None else state.get_device(device))._stream
            if where is listener.pending.stream:
                listener.recording.ops.append(op := pack(dim, inputs, outputs, adj_inputs, adj_outputs))
                if state.tape is None:
                    return None
        except PACKING_ERRORS:
            pass
    head = (kernel, dim, inputs, outputs, adj_inputs, adj_outputs, device, stream, adjoint, record_tape)
    if not is_ours:
        return run_in_order(_LAUNCH.original, *head, record_cmd, max_blocks, block_dim)
    primitive = op.primitive if op else frames.untraced(_record_launch, listener, head, max_blocks, block_dim)
    if isinstance(primitive, Kernel) and record_tape and state.tape:
        _record_on_tape(state.tape, primitive, dim, inputs, outputs)
    return None


def _record_launch(listener: Listener, head: tuple[Any, ...], max_blocks: int, block_dim: int) -> Kernel | None:
    """Through Warp's own checks. None if Warp has dealt with the launch, tape and all."""
    kernel, _, *arguments, _, stream, adjoint, _ = head
    command = _LAUNCH.original(*head, True, max_blocks, block_dim)
    primitive = None if command is None else _record_command(listener, command, stream)
    if primitive is None and command is not None:
        listener.unrecorded(_LAUNCH.original, *head, False, max_blocks, block_dim)
    elif primitive is not None and listener.is_following and (packer := make_packer(primitive, arguments)):
        listener.packers[kernel, block_dim, max_blocks, adjoint] = packer
    return primitive


def _record_command(listener: Listener, command: wp.Launch, stream: wp.Stream | None) -> Kernel | None:
    # Warp expands some launches into several, such as a deterministic one.
    if type(command) is not wp.Launch or (command.device.is_cpu and command.block_dim > 1 and HAS_CPU_BLOCKS):
        listener.interrupt(Code.EXPANDED_LAUNCH, command.kernel.key, severity=Severity.EAGER)
        return None
    given = command.fwd_args or ()
    if any(map(is_foreign_array, (parameter.type for parameter in command.kernel.adj.args), given)):
        listener.interrupt(Code.GIVES_FOREIGN_ARRAY, command.kernel.key)
        return None
    listener.hold([value for value in given if not isinstance(value, (wp.array, *warp_types.BUNDLES))])
    key = command.hooks, command.block_dim, command.max_blocks, command.adjoint, len(command.params)
    primitive: Kernel = listener.primitives.get(key) or listener.primitives.setdefault(key, Kernel(command))
    if not command.bounds.size:
        return primitive
    where = handle_of(stream or current_stream(primitive.device))
    return primitive if listener.record(primitive, b"".join(command.params), where) else None


def _record_on_tape(
    tape: wp.Tape, launched: Kernel, dim: int | Sequence[int], inputs: Sequence[object], outputs: Sequence[object]
) -> None:
    frame = sys._getframe(3)
    caller = {"file": frame.f_code.co_filename, "lineno": frame.f_lineno, "func": frame.f_code.co_name}
    kernel, (dim, _) = launched.kernel, internals.normalize_launch_dim(dim)
    tape.record_launch(
        kernel, dim, launched.max_blocks, inputs, outputs, launched.device, launched.block_dim, {"caller": caller}
    )
    if wp.config.verify_autograd_array_access:
        tape._check_kernel_array_access(kernel, [*inputs, *outputs])


@hook(internals.launch_command)
def _launch_command(listener: Listener, original: Handler, command: wp.Launch, stream: wp.Stream | None) -> None:
    if _record_command(listener, command, stream) is None:
        listener.unrecorded(original, command, stream)


_LAUNCH = redirect(internals.launch, _launch)
