"""Looks at what is around a call: the stream that it works on, and anything that forces the mode that serves it."""

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import warp as wp

from graphcap import _torch
from graphcap._context import scopes, streams
from graphcap._context.options import Options
from graphcap._context.scopes import DEFAULT, CaptureClass, Settings, is_set, settings
from graphcap._cpython.interrupts import Undoing
from graphcap._ir.causes import Cause, Code
from graphcap._ir.listener import is_recording, run_in_order
from graphcap._stage.cache import Cache
from graphcap._stage.modes import Mode
from graphcap._torch import side_stream
from graphcap._warp import support
from graphcap._warp.runtime import any_warp_capture, handle_of, is_capturing, is_idle, runtime, wait

_NVTX = is_set("GRAPHCAP_NVTX")
_NOTHING = nullcontext()


class Surroundings(NamedTuple):
    forced: Mode | None = None
    obstacle: Code | None = None
    device: wp.Device | None = None
    stream: wp.Stream | None = None


def is_undisturbed(device: wp.Device | None) -> bool:
    """Return True if no tape, capture or torch side stream is open, which a graph launch would have to respect."""
    if device is None:  # the step has only made torch's calls, on its current device
        return is_idle() and not (_torch.uses_cuda() and side_stream(-1))
    return is_idle() and (device.ordinal < 0 or not side_stream(device.ordinal))


def usual_settings(options: Options) -> Settings | None:
    """Return the settings under which a call may go straight to its expected graph, if there are any."""
    return DEFAULT if options.stream == "auto" and not _NVTX and not is_set("GRAPHCAP_VERIFY") else None


@contextmanager
def entering(name: str, cache: Cache) -> Iterator[Surroundings]:
    """Open the block of a call, on its stream. Unless a mode is forced, the block holds the cache's lock."""
    options = cache.options
    with Undoing() as block:
        if options.capture_class is not None:
            block.undos.append(scopes.restorer())
            scopes.change(declared=(name, options.capture_class))
        if is_recording():
            yield Surroundings(Mode.INLINE)
            return
        device = cache.findings.device or wp.get_device(options.device)
        if (unsupported := support.mismatch() or _torch.mismatch(for_every_stage=True)) is not None:
            _go_to_its_stream(device, options.stream, block)
            obstacle, cache.cause = _declined(options), Cause(Code.UNSUPPORTED, (unsupported,))
            yield Surroundings(Mode.FALL_BACK if obstacle is None else Mode.EAGER, obstacle)
            return
        is_usual = options.stream == "auto" and is_undisturbed(device) and not settings().streams
        stream = None if is_usual else _go_to_its_stream(device, options.stream, block)
        block.undos.append(functools.partial(cache.lock.release, holder := object()))
        if not is_usual and (is_capturing(device, stream) or is_capturing(runtime().cpu_device, None)):
            yield Surroundings(Mode.EMBED, None, device, stream)
        elif (obstacle := _obstacle(options)) is not None or not cache.lock.take(holder):
            yield Surroundings(Mode.EAGER, obstacle or Code.RUNNING)
        else:
            with importlib.import_module("nvtx").annotate(name, domain="graphcap") if _NVTX else _NOTHING:
                run_in_order(bool)  # another thread's pending work comes first
                yield Surroundings()


def _obstacle(options: Options) -> Code | None:
    if runtime().tape is not None:
        return Code.TAPE_OPEN
    if any_warp_capture():
        return Code.OTHER_CAPTURE
    return _declined(options)


def _declined(options: Options) -> Code | None:
    if not options.enabled or settings().disabled or is_set("GRAPHCAP_DISABLE"):
        return Code.DISABLED
    return Code.DECLARED_HOST if options.capture_class is CaptureClass.HOST else None


def _go_to_its_stream(device: wp.Device, choice: wp.Stream | str | None, block: Undoing) -> wp.Stream | None:
    """For the rest of the block, work on the chosen stream, in step with torch's current one."""
    stream = streams.choose(device, choice)
    side = side_stream(device.ordinal) if device.is_cuda else 0
    if stream is None or side == stream.cuda_stream or is_capturing(device, stream):
        side = 0
    elif side and choice in ("auto", None) and streams.ambient_stream(device) is None:
        stream, side = streams.wrapper_of(device, side), 0
    elif side and (capturing := streams.capturing_torch_stream(device)) is not None:
        stream, side = capturing, 0
    if stream is not None and stream is not device.stream:
        streams.enter(device, stream, block.undos)
    if side:
        block.undos.append(functools.partial(wait, stream, side, handle_of(stream)))
        wait(stream, handle_of(stream), side)
    return stream
