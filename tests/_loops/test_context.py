import asyncio
import gc
import threading

import pytest
import warp as wp
from support import add, bump, full, repeat, value, zeros

import graphcap
from graphcap import LaunchContext, captured, stats
from graphcap._context.streams import wrapper_of


def test_launch_copy_fill_and_capturing(device):
    ctx = LaunchContext.for_call(device, wp.Stream() if device.is_cuda else None)
    x, y = zeros(2), zeros(2)
    wp.synchronize()
    with wp.ScopedCapture(device, ctx.stream) as capture:
        assert ctx.capturing
        ctx.fill(x, 2.0)
        ctx.launch(add, 2, [x, 1.0])
        ctx.copy(y, x, 1, 0, 1)
        ctx.sync()
    assert (ctx.capturing, y.numpy().tolist()) == (False, [0, 0])
    wp.capture_launch(capture.graph)
    assert y.numpy().tolist() == [0, 3]


def test_cpu_has_no_stream():
    assert LaunchContext.for_call("cpu", "warp") == LaunchContext.current("cpu") == LaunchContext.resolve(None, "cpu")
    assert LaunchContext.current("cpu").stream is None


def test_bad_choices(device):
    with pytest.raises(ValueError, match="'auto', 'warp', 'torch'"):
        LaunchContext.for_call(device, "fastest")
    with pytest.raises(TypeError, match=r"wp\.Stream"):
        LaunchContext.for_call(device, 0)
    with pytest.raises(ValueError, match="built in"):
        graphcap.register_stream_policy("auto", print)
    if device.is_cuda:
        with pytest.raises(ValueError, match="belongs to cuda:0"):
            LaunchContext.for_call("cpu", device.stream)
        with pytest.raises(ValueError, match="context is on cpu"):
            LaunchContext.resolve(LaunchContext.current("cpu"), device)


def test_order_of_choice(cuda):
    explicit, ambient, default, own = wp.Stream(), wp.Stream(), wp.Stream(), cuda.stream
    pinned = LaunchContext.current(cuda)
    assert LaunchContext.for_call(cuda).stream is own
    assert LaunchContext.for_call(cuda, default=default).stream is default
    with LaunchContext.for_call(cuda, ambient).scope():
        assert (cuda.stream, pinned.stream) == (ambient, own)
        assert LaunchContext.for_call(cuda, default=default).stream is ambient
        assert LaunchContext.for_call(cuda, explicit, default=default).stream is explicit
        seen = []
        thread = threading.Thread(target=lambda: seen.append(LaunchContext.for_call(cuda).stream))
        thread.start()
        thread.join()
    assert (seen, cuda.stream) == ([own], own)


def test_scopes_of_tasks_may_end_in_any_order(cuda):
    own = cuda.stream

    async def task(stream, pauses):
        with LaunchContext.for_call(cuda, stream).scope():
            for _ in range(pauses):
                await asyncio.sleep(0)
            return LaunchContext.for_call(cuda).stream

    async def both(streams):
        return await asyncio.gather(task(streams[0], 1), task(streams[1], 3))

    streams = [wp.Stream(), wp.Stream()]
    assert asyncio.run(both(streams)) == streams
    assert cuda.stream is own


@pytest.mark.parametrize("how", ["stream", "policy", "null", "inside"])
def test_stage_on_another_stream_is_ordered_with_the_caller(cuda, how):
    side, x = wp.Stream(), zeros(4_000_000)
    graphcap.register_stream_policy("side", lambda device: side)

    def body():
        with wp.ScopedStream(side if how == "inside" else None, sync_exit=True):
            bump(x)

    step = captured(body, stream={"stream": side, "policy": "side", "null": cuda.null_stream, "inside": "auto"}[how])
    totals = []
    for number in range(8):
        x.fill_(10.0 * number)
        step()
        totals.append(wp.clone(x[-1:]))
    assert [value(total) for total in totals] == [10 * number + 1 for number in range(8)]
    assert stats(step).replays == 6


def test_step_that_takes_a_context_replays(device):
    x = zeros()

    @captured
    def step(ctx):
        with ctx.scope():
            ctx.copy(x, full(2))
            ctx.launch(add, dim=1, inputs=[x, 1.0])

    for _ in range(4):
        step(LaunchContext.for_call(device))
    assert (value(x), stats(step).replays) == (3, 2)


def test_one_wrapper_for_each_foreign_handle(cuda):
    torch = pytest.importorskip("torch")
    side, warps_own = torch.cuda.Stream(), wp.Stream()
    with torch.cuda.stream(side):
        first = id(LaunchContext.for_call(cuda, "torch").stream)
        gc.collect()
        assert id(LaunchContext.for_call(cuda, "torch").stream) == first
        assert LaunchContext.for_call(cuda).stream is cuda.stream
    assert wrapper_of(cuda, warps_own.cuda_stream) is warps_own
    x = zeros()
    repeat(step := captured(lambda: bump(x), stream="torch"), 4)
    assert (value(x), stats(step).replays) == (4, 2)
