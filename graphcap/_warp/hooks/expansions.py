"""Records a launch that Warp expands into several steps. Warp's own expansion runs, and each step becomes an op.

Its fills, copies, allocations and native calls reach the library like anyone's. Only the passes of the kernel, which
do not go through ``wp.launch``, are taken here.
"""

from collections.abc import Callable
from typing import Any

import warp as wp

from graphcap._ir.listener import Listener
from graphcap._ir.ops import Body
from graphcap._warp import expansion
from graphcap._warp.hooks.library import library
from graphcap._warp.ops.basic import Fill, primitive_of
from graphcap._warp.ops.expanded import KernelPass, StatusCheck
from graphcap._warp.runtime import handle_of


def record_expansion(listener: Listener, command: wp.Launch, stream: wp.Stream, expand: Callable[[], object]) -> None:
    """Record the steps that ``expand`` takes to launch the command. The listener must take work on its device."""
    device, where = command.device, handle_of(stream)
    # In a capture of the user's, plain code gets the captured expansion as it is: with Warp's keys, and without errors.
    is_eager = not listener.recording.is_in(Body.CAPTURED)
    statuses: set[int] = set()

    def launch(listener: Listener, symbol: str, real: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        values = args[8].values
        hidden = values[len(command.params) :]
        if is_eager:
            statuses.update(filter(None, [expansion.status_in(hidden)]))
            for address, size in expansion.key_buffers_in(hidden):
                listener.record(primitive_of(Fill, device), (address, size, expansion.LAST_KEY), where)
        if not command.bounds.size or listener.record(
            _primitive_for(listener, command, values), b"".join(values), where
        ):
            return 0
        return real(*args)

    handlers = {"wp_cuda_launch_kernel": launch, "wp_cuda_stream_is_capturing": lambda *_: True}
    # Every other thread's launch waits for this lock.
    with listener.pending.lock, library.handling(handlers), expansion.as_if_captured():
        expand()
    for status in statuses:  # its array has died, but the arena has given the block to no one yet
        check = primitive_of(StatusCheck, device, command.kernel.key)
        assert isinstance(check, StatusCheck)
        listener.record(check, check.data_for(status), where)


def _primitive_for(listener: Listener, command: wp.Launch, values: list[Any]) -> KernelPass:
    key = KernelPass, command.hooks, command.block_dim, command.max_blocks, command.adjoint, len(values)
    if key not in listener.primitives:
        options = command.bounds, command.max_blocks, command.block_dim, command.adjoint
        whole = wp.Launch(command.kernel, command.device, command.hooks, values, None, *options)
        whole.module_exec = command.module_exec  # the module may have been loaded again since
        listener.primitives[key] = KernelPass(whole, len(values) - len(command.params))
    found: KernelPass = listener.primitives[key]
    return found
