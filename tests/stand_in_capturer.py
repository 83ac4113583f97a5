"""Stands in for torch's CUDA graphs on the CPU. Like them, it does no work in a capture, and fixes addresses."""

import contextlib
import ctypes
import functools
import math
import sys
import types
import weakref

import stand_in_compiler
import torch
import warp as wp
from stand_in_driver import StandInDriver
from torch.utils._pytree import tree_map_only

from graphcap._cuda.marks import MarkedKernels
from graphcap._torch import capturer, tensors
from graphcap._torch.instances import Captured, Loose
from graphcap._torch.schemas import OpKind, counting_writes, kind_of, tensors_in, written_by
from graphcap._torch.tripwire import LightMode


def _frozen(tensor):
    """The same memory, whatever becomes of the tensor."""
    start, end = tensors.span_of(tensor)
    if start == end:
        return tensor.clone()
    flat = torch.frombuffer((ctypes.c_char * (end - start)).from_address(start), dtype=tensor.dtype)
    frozen = flat.as_strided(tensor.shape, tensor.stride())
    torch._C._set_conj(frozen, tensor.is_conj())
    torch._C._set_neg(frozen, tensor.is_neg())
    return frozen


def _spoil(tensor):
    return tensor.fill_(0.375 if tensor.is_floating_point() else 0)  # wrong, but fit for any op


class _Capture(LightMode):
    def __init__(self, driver, stream, numbers):
        super().__init__()
        self.numbers = numbers
        self.driver, self.stream, self.memory, self.draws, self.made = driver, stream, [], [], []

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace != "aten":  # a custom op, whose own calls are captured
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if torch.Tag.inplace_view in func.tags and kind_of(func) is OpKind.CAPTURABLE:
            return func(*args, **kwargs)
        if kind_of(func) is not OpKind.CAPTURABLE:
            raise RuntimeError("operation not permitted when stream is capturing")
        written, state = written_by(func, args, kwargs), torch.get_rng_state()
        saved = [tensor.clone() for tensor in written]
        run = functools.partial(func, *args, **kwargs)
        result = counting_writes(run, func, args, kwargs) if func.__name__.startswith("_foreach_") else run()
        torch.set_rng_state(state)
        for tensor, old in zip(written, saved, strict=True):
            _frozen(tensor).copy_(old)
        older = set(map(tensors.storage_span, tensors_in(args, kwargs)))
        made = {at: t for at, t in enumerate(tensors_in(result)) if tensors.storage_span(t) not in older}
        lifted = args if func is torch.ops.aten.lift_fresh.default else ()
        self.memory += [tensor.untyped_storage() for tensor in (*made.values(), *lifted)]
        for tensor in made.values():
            self.made.append(_frozen(_spoil(tensor)))
        if made or written:
            self._add(func, *tree_map_only(torch.Tensor, _frozen, (args, kwargs, made)))
        return result

    def _add(self, func, args, kwargs, made):
        is_training = torch.is_grad_enabled()  # some kernels keep more for a backward pass then

        numbers = self.numbers

        def work(stream):
            given = tree_map_only(float, lambda x: numbers.get(x, x), (args, kwargs)) if numbers else (args, kwargs)
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.inference_mode():
                with torch.set_grad_enabled(is_training):
                    results = tensors_in(func(*given[0], **given[1]))
                for at, tensor in made.items():
                    tensor.copy_(results[at])

        (node,) = self.stream.frontier = self.driver.add_work(self.stream.graph, self.stream.frontier, work)
        if torch.Tag.nondeterministic_seeded in func.tags:  # a real graph gives each draw its offset in advance
            node.after_draw, self.draws = self.draws, [node]
        if func is torch.ops.aten.copy_.default and _is_a_plain_copy(*args[:2]):
            node.copy = args[0].data_ptr(), args[0].nbytes, args[1].data_ptr()


def _is_a_plain_copy(target, source):
    is_alike = isinstance(source, torch.Tensor) and tensors.extent(target) == tensors.extent(source)
    return is_alike and target.is_contiguous() and target.numel() and tensors.is_ordinary(source)


def _patch(numbers, marks, values):
    numbers.update(zip(marks, values, strict=True))
    return all(math.isfinite(value) and abs(value) < 3e38 for value in values)


class _Marked(MarkedKernels):
    """Generated kernels have real arguments, and torch's ops take their numbers from a dict."""

    def __init__(self, driver, graph, marks, numbers):
        super().__init__(driver, graph, marks, needs_all=False)
        self._patch_ops = functools.partial(_patch, numbers, marks)

    def patch(self, numbers):
        return self._patch_ops(numbers) and super().patch(numbers)


class StandInCapturer:
    """Takes the place of ``Capturer``, and builds its graphs on the stand-in driver.

    Its graphs do not really share memory, but each launch spoils all that the one before it has made.
    """

    device, driver, alignment = torch.device("cpu"), StandInDriver(), 64
    is_spoilt = False
    has_tier_2 = False
    """Each kernel takes a run of the C++ compiler, so only the tests that ask for ``tier_2`` have it."""

    def __init__(self, beside=None):
        self.memory, self._made, self._in_use, self._held = [], [], [], 0
        self.warp_device, self._numbers = wp.get_device("cpu"), {}
        self.stream = types.SimpleNamespace(graph=None, frontier=[])

    @staticmethod
    def has_pools():
        return True

    def prepare(self, uses_library, differentiates=False):
        pass

    def capture_op(self, work, numbers=None):
        self.stream.graph, self.stream.frontier = self.driver.new_graph(), []
        try:
            with _Capture(self.driver, self.stream, numbers) as capture:
                self.memory.append(capture.memory)
                self._made = capture.made
                return work(), self.stream.graph
        except BaseException:
            self.driver.destroy(self.stream.graph)
            raise

    def capture(self, work, assembly, marks):
        _, graph = self.capture_op(work, numbers := {})
        if assembly is not None:
            assembly.complete(graph)
        executable = self.driver.instantiate(graph, None)
        launch = functools.partial(self._launch, self.driver.launcher(executable), self._made)
        self._held = max(self._held, sum(tensor.nbytes for tensor in self._made))
        weakref.finalize(launch, self.driver.destroy, graph, executable)

        patch = functools.partial(_patch, numbers, marks)
        bind, nodes = (assembly.bindings(executable).bind, assembly.nodes) if assembly else (None, ())
        return Captured(launch, bind, patch if marks else None, nodes)

    def capture_loose(self, work):
        _, graph = self.capture_op(work, numbers := {})
        self._held = max(self._held, sum(tensor.nbytes for tensor in self._made))
        loose = Loose(_OfOneCapture(self, numbers), graph, lambda: bool)
        weakref.finalize(loose, self.driver.destroy, graph)
        return loose

    def launcher(self, executable):
        return functools.partial(self.driver.launcher(executable), None)

    def instantiate(self, graph):
        return self.driver.instantiate(graph, None)

    def generated_kernels(self):
        return stand_in_compiler.kernels_on(self.driver)

    def prepare_lane(self, lane, differentiates):
        pass

    def on_lane(self, lane, work):
        return work()

    def has_memory(self, span):
        return True

    def timed(self, work):
        return self.driver.timed(work)

    def _launch(self, launcher, made):
        with tensors.outside_modes(), torch.inference_mode():
            list(map(_spoil, self._in_use if made is not self._in_use else ()))
        self._in_use = made
        launcher(None)

    def holds(self, tensor):
        return True

    def lasting(self, size):
        with torch._C._DisableTorchDispatch():
            return torch.empty(size, dtype=torch.uint8)

    def reserve(self, size):
        pass

    def bytes_held(self):
        return self._held

    def headroom(self):
        return self._held, 1 << 40

    def lending_stream(self):
        return contextlib.nullcontext()

    making_nodes = lending_stream

    def disown(self, tensor):
        pass

    def frees(self):
        return 0


class _OfOneCapture:
    """Stands for the capturer in the graphs of one capture for tier 2."""

    def __init__(self, capturer, numbers):
        self.driver, self.device, self.instantiate = capturer.driver, capturer.device, capturer.instantiate
        self._capturer, self._made, self._numbers = capturer, capturer._made, numbers

    def launcher(self, executable):
        return functools.partial(self._capturer._launch, self.driver.launcher(executable), self._made)

    def marked(self, graph, marks, needs_all):
        return _Marked(self.driver, graph, marks, self._numbers)


def register(setitem=dict.__setitem__, setattr=setattr):
    """Have torch's work on the CPU go into graphs. A test passes the two methods of its ``monkeypatch``."""
    setitem(capturer.capturers, "cpu", StandInCapturer)
    # Optimisers then choose their foreach forms, as on a GPU.
    optimisers = sys.modules["torch.optim.optimizer"]
    devices = [*optimisers._get_foreach_kernels_supported_devices(), "cpu"]
    setattr(optimisers, "_get_foreach_kernels_supported_devices", lambda: devices)
