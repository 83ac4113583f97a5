"""Hooks for kernel launches: the slow way through Warp's own checks, and a fast way for kernels that recur."""

import functools
import sys
from collections.abc import Hashable, Sequence
from threading import get_ident
from typing import Any, TypeAlias, cast

import warp as wp

from graphcap._cpython import frames
from graphcap._cpython.interrupts import is_interrupt
from graphcap._ir.causes import Code, Severity
from graphcap._ir.listener import Listener, active, own_listener, run_in_order
from graphcap._ir.ops import Op
from graphcap._warp import internals, warp_types
from graphcap._warp.hooks.expansions import record_expansion
from graphcap._warp.hooks.patcher import Handler, hook, redirect
from graphcap._warp.ops.kernels import Kernel
from graphcap._warp.ops.packers import PACKING_ERRORS, is_foreign_array, make_packer
from graphcap._warp.runtime import current_stream, handle_of, runtime
from graphcap._warp.versions import HAS_CPU_BLOCKS

Launched: TypeAlias = Kernel | wp.Launch
"""A recorded launch gives its primitive or, if Warp expanded it, its command. Both know the kernel and its options."""

_LAUNCHES_FOR_A_PACKER = 12
"""A packer costs about as much to make as this many slow launches, so a capture makes one only after so many."""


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
    if is_ours and listener is not None and listener.is_following:
        try:
            pack = listener.packers[kernel, block_dim, max_blocks, adjoint]
            where = stream or (state.default_device if device is None else state.get_device(device))._stream
            if where is listener.pending.stream:
                listener.recording.ops.append(op := pack(dim, inputs, outputs, adj_inputs, adj_outputs))
                if state.tape is None:
                    return None
        except PACKING_ERRORS as error:
            if is_interrupt(error):
                raise
    head = (kernel, dim, inputs, outputs, adj_inputs, adj_outputs, device, stream, adjoint, record_tape)
    if not is_ours:
        return run_in_order(_LAUNCH.original, *head, record_cmd, max_blocks, block_dim)
    launched = op.primitive if op else frames.untraced(_record_launch, listener, head, max_blocks, block_dim)
    if launched is not None and record_tape and state.tape:
        _record_on_tape(state.tape, launched, dim, inputs, outputs)
    return None


def _record_launch(listener: Listener, head: tuple[Any, ...], max_blocks: int, block_dim: int) -> Launched | None:
    """Record a launch that ``_launch`` could not pack. Return None if Warp has done the launch and its taping."""
    kernel, dim, *arguments, device, stream, adjoint, _ = head
    key = kernel, block_dim, max_blocks, adjoint
    if not listener.is_following and (op := _packed(listener, key, stream, device, dim, *arguments)) is not None:
        if listener.record(op.primitive, op.data, handle_of(listener.pending.stream)):
            return cast(Kernel, op.primitive)
        listener.unrecorded(_LAUNCH.original, *head, False, max_blocks, block_dim)
        return None
    command = _LAUNCH.original(*head, True, max_blocks, block_dim)
    launched = None if command is None else _record_command(listener, command, stream)
    if launched is None and command is not None:
        listener.unrecorded(_LAUNCH.original, *head, False, max_blocks, block_dim)
    elif isinstance(launched, Kernel):
        launched.slow_launches += 1
        pays = listener.is_following or launched.slow_launches >= _LAUNCHES_FOR_A_PACKER
        if pays and (packer := make_packer(launched, arguments)):
            listener.packers[key] = packer
    return launched


def _packed(
    listener: Listener, key: Hashable, stream: wp.Stream | None, device: wp.DeviceLike, *arguments: object
) -> Op | None:
    """Pack a launch with its packer, or return None. ``_launch`` has the same code inline for followed calls."""
    try:
        pack = listener.packers.get(key)
        if pack is not None and (stream or runtime().get_device(device)._stream) is listener.pending.stream:
            return pack(*arguments)
    except PACKING_ERRORS as error:
        if is_interrupt(error):
            raise
    return None


def _record_command(listener: Listener, command: wp.Launch, stream: wp.Stream | None) -> Launched | None:
    is_expanded, device = type(command) is internals.DeterministicLaunch, command.device
    runs_as_blocks = device.is_cpu and command.block_dim > 1 and HAS_CPU_BLOCKS
    if runs_as_blocks or not (is_expanded or type(command) is wp.Launch):
        listener.interrupt(Code.EXPANDED_LAUNCH, command.kernel.key, severity=Severity.EAGER)
        return None
    given = command.fwd_args or ()
    if any(map(is_foreign_array, (parameter.type for parameter in command.kernel.adj.args), given)):
        listener.interrupt(Code.GIVES_FOREIGN_ARRAY, command.kernel.key)
        return None
    listener.hold([value for value in given if not isinstance(value, (wp.array, *warp_types.BUNDLES))])
    stream = stream or current_stream(device)
    if is_expanded:
        if not listener.takes(device, handle_of(stream), command.kernel.key):
            return None
        record_expansion(listener, command, stream, functools.partial(_EXPAND.original, command, stream))
        return command
    key = command.hooks, command.block_dim, command.max_blocks, command.adjoint, len(command.params)
    primitive: Kernel = listener.primitives.get(key) or listener.primitives.setdefault(key, Kernel(command))
    if not command.bounds.size:
        return primitive
    return primitive if listener.record(primitive, b"".join(command.params), handle_of(stream)) else None


def _record_on_tape(
    tape: wp.Tape, launched: Launched, dim: int | Sequence[int], inputs: Sequence[object], outputs: Sequence[object]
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


def _launch_expanded(command: wp.Launch, stream: wp.Stream | None) -> None:
    if (listener := own_listener()) is not None:
        _launch_command(listener, _EXPAND.original, command, stream)
    else:
        run_in_order(_EXPAND.original, command, stream)


_EXPAND = redirect(internals.launch_deterministic_command, _launch_expanded)
_LAUNCH = redirect(internals.launch, _launch)
