"""Captures torch's work into graphs. This is the seam between graphcap and torch's own graphs and allocator."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import warp as wp

from graphcap._cpython.interrupts import Undoing
from graphcap._cuda.assembly import Assembly
from graphcap._cuda.driver import driver_of
from graphcap._cuda.generated import GeneratedKernels, kernels_on
from graphcap._cuda.interface import Driver, Handle
from graphcap._cuda.marks import MarkedKernels
from graphcap._ir.footprints import Span
from graphcap._torch import generators, modes, pools, tensors, uses_cuda
from graphcap._torch.instances import Captured, Loose
from graphcap._warp.runtime import check


class Capturer:
    """The graphs of one capturer share their memory, so only one of them may be in use at a time."""

    alignment = 512
    """Torch's allocator rounds each block to this."""
    has_tier_2 = True

    def __init__(self, beside: "Capturer | None" = None) -> None:
        """Pass as ``beside`` the capturer that made the autograd nodes which this one is to run."""
        self.device: torch.device = beside.device if beside else torch.device("cuda", torch.cuda.current_device())
        self.warp_device: wp.Device = wp.get_cuda_device(self.device.index)
        self._pool: pools.GraphPool = pools.GraphPool(self.warp_device, beside._pool if beside else None)
        self.driver: Driver = driver_of(self._pool.device)
        self.stream: Any = self._pool.stream

    @staticmethod
    def has_pools() -> bool:
        """Tell whether torch's allocator is of the kind that can keep memory apart for a graph."""
        return torch.cuda.get_allocator_backend() == "native"

    def prepare(self, uses_library: bool, differentiates: bool = False) -> None:
        """Make what a capture cannot make for itself."""
        if not self._is_private:
            raise RuntimeError("torch's allocator keeps no memory apart for graphs")
        if uses_library:
            self._pool.make_workspaces()
        if differentiates:
            _in_autograds_thread(self._pool.make_workspaces, self.device)

    @functools.cached_property
    def _is_private(self) -> bool:
        return self._pool.is_private()

    def capture(self, work: Callable[[], object], assembly: Assembly | None, marks: Sequence[float]) -> Captured:
        """Make a graph of what ``work`` gives the device, draws included. The caller is ``alone``."""
        graph = self._capture_whole(work, keeps_graph=assembly is not None or bool(marks))
        if assembly is None and not marks:
            return Captured(generators.Launcher(graph, self.device))
        with self.driver.current():
            marked = MarkedKernels(self.driver, graph.raw_cuda_graph(), marks) if marks else None
        if assembly is not None:
            assembly.complete(graph.raw_cuda_graph())
        graph.instantiate()
        executable = graph.raw_cuda_graph_exec()
        if marked is not None:
            marked.connect(executable)
        captured = Captured(generators.Launcher(graph, self.device), patch=marked.patch if marked else None)
        return (
            captured._replace(bind=assembly.bindings(executable).bind, nodes=assembly.nodes) if assembly else captured
        )

    def _capture_whole(self, work: Callable[[], object], keeps_graph: bool) -> torch.cuda.CUDAGraph:
        try:
            return self._pool.capture_whole(work, keeps_graph)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # only a capture that ends well releases the generator
                pools.GraphPool(self._pool.device).capture_whole(bool, keeps_graph=False)
            raise
        finally:
            self._pool.measure()

    # Tier 2

    def capture_loose(self, work: Callable[[], object]) -> Loose:
        """Capture pieces that wait for nothing, as a pattern for graphs."""
        kept = pools.KeptGraph(self._capture_whole(work, keeps_graph=True))

        def seeder() -> Callable[[], object]:
            kept.graph.instantiate()
            return generators.Launcher(kept.graph, self.device)

        return Loose(self, kept.graph.raw_cuda_graph(), seeder)

    def launcher(self, executable: Handle) -> Callable[[], object]:
        """Return a function that launches a graph of graphcap's on torch's current stream."""
        launch, stream, ordinal = (
            self.driver.launcher(executable),
            torch._C._cuda_getCurrentRawStream,
            self.device.index,
        )
        return lambda: check(launch(stream(ordinal)), "launching a graph")

    def instantiate(self, graph: Handle) -> Handle:
        return self.driver.instantiate(graph, modes.current_stream())

    def marked(self, graph: Handle, marks: Sequence[float], needs_all: bool) -> MarkedKernels:
        return MarkedKernels(self.driver, graph, marks, needs_all)

    def generated_kernels(self) -> GeneratedKernels | None:
        return kernels_on(driver_of(self.warp_device), self.warp_device.arch)

    def prepare_lane(self, lane: int, differentiates: bool) -> None:
        self._pool.make_workspaces(lane)
        if differentiates:
            _in_autograds_thread(functools.partial(self._pool.make_workspaces, lane), self.device)

    def on_lane(self, lane: int, work: Callable[[], Any]) -> Any:
        """In a capture, do some work on a lane's stream. The capture's own stream then waits for it."""
        return self._pool.on_lane(lane, work) if lane else work()

    def has_memory(self, span: Span) -> bool:
        return self._pool.memory.overlaps(span)

    def timed(self, work: Callable[[], object]) -> Callable[[], float | None]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        stream = torch.cuda.current_stream(self.device)
        start.record(stream)
        work()
        end.record(stream)
        return lambda: start.elapsed_time(end) / 1e3 if end.query() else None  # type: ignore[no-untyped-call]

    # Memory and streams

    def capture_op(self, work: Callable[[], object]) -> tuple[Any, Handle]:
        """Return the result of one op, and a small graph of the work that would fill it in. The caller owns that."""
        result, graph = self._pool.capture(work)
        if not driver_of(self._pool.device).is_self_contained(graph):
            self.driver.destroy(graph)
            raise RuntimeError("the op needs the host's memory")
        return result, graph

    @property
    def is_spoilt(self) -> bool:
        """Tell whether a capture has broken off, after which torch begins no other in the same pool."""
        return self._pool.is_spoilt

    def making_nodes(self) -> contextlib.AbstractContextManager[object]:
        """Open a block, outside a capture, for autograd nodes that captures are to run. A node keeps its stream."""
        return torch.cuda.stream(pools.torch_stream(self.device.index, self.stream))

    def lending_stream(self) -> Undoing:
        """Open a block for a backward pass without a graph, through nodes that were made here and so use this stream.

        If that pass raises, torch does not have the caller's stream wait for what it has launched.
        """
        if torch.cuda.is_current_stream_capturing():
            return Undoing()
        self._pool.make_workspaces()
        own = pools.torch_stream(self.device.index, self.stream)
        return Undoing(functools.partial(torch.cuda.current_stream(self.device).wait_stream, own))

    def disown(self, tensor: torch.Tensor) -> None:
        """Let later graphs use a result's memory too."""
        torch._C._free_And_Remove_DeleterFn(tensor.untyped_storage()._cdata)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Tell whether the latest capture, or an earlier one, has allocated a tensor."""
        return tensor.is_cuda and self._pool.memory.overlaps(tensors.storage_span(tensor))

    def lasting(self, size: int) -> torch.Tensor:
        """During a capture, return bytes that are not the pool's."""
        return self._pool.lasting(size)

    def reserve(self, size: int) -> None:
        self._pool.reserve(size)

    def bytes_held(self) -> int:
        return sum(end - start for start, end in self._pool.memory.all())

    def headroom(self) -> tuple[int, int]:
        """Return how far torch's peak is above what it uses now, and how much of the device that peak leaves free."""
        stats, (free, total) = torch.cuda.memory_stats_as_nested_dict(self.device), torch.cuda.mem_get_info(self.device)
        used, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]["current"]
        most = min(reserved + free, int(total * torch.cuda.get_per_process_memory_fraction(self.device)))
        return used["peak"] - used["current"], most - used["peak"]

    def frees(self) -> int:
        """Count the blocks that torch has freed on the device. A call that raises this had scratch memory."""
        return int(torch.cuda.memory_stats_as_nested_dict(self.device)["allocation"]["all"]["freed"])


capturers: dict[str, type[Capturer]] = {"cuda": Capturer}
"""This has a capturer for each kind of device whose work goes into graphs, under torch's name for the kind."""


def current() -> type[Capturer]:
    """Return the capturer that was registered last."""
    return next(reversed(capturers.values()))


def is_on_device(tensor: torch.Tensor) -> bool:
    """Tell whether a graph can hold work on this tensor. A capture would not stop work on another GPU."""
    return tensor.get_device() == torch.cuda.current_device() if tensor.is_cuda else tensor.device.type in capturers


def makes_graphs() -> bool:
    return "cpu" in capturers or uses_cuda()


def takes_ops_of(device: wp.Device) -> bool:
    """Tell whether Warp's work on this device can share a graph with torch's."""
    if device.is_cpu:
        return "cpu" in capturers
    return uses_cuda() and bool(device.ordinal == torch.cuda.current_device())


def has_pools() -> bool:
    return makes_graphs() and current().has_pools()


def release_memory() -> None:
    """Give the memory of dead graphs back to the device, where Warp and other processes can have it too."""
    if uses_cuda():
        pools.empty_cache()


def _in_autograds_thread(work: Callable[[], None], device: torch.device) -> None:
    """Torch runs a device's backward passes in a thread of its own, which has library handles of its own."""
    with tensors.outside_modes():
        leaf = torch.empty(1, device=device, requires_grad=True)
        leaf.register_hook(lambda _: work())  # type: ignore[no-untyped-call]
        torch.autograd.grad(leaf, leaf, leaf.detach())
