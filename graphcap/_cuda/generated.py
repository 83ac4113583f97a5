"""Keeps the generated kernels of one device: those that are being compiled, and those that have been loaded."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import Any

from graphcap._cuda import compiler
from graphcap._cuda.interface import Driver, Handle


@dataclasses.dataclass
class _Shape:
    function: Any
    block_dim: int
    shared_bytes: int = 0


class GeneratedKernels:
    """Kernels go by their source. One that has been loaded stays so, as any graph may be running it."""

    def __init__(self, driver: Driver, compile_one: Callable[[str], bytes]) -> None:
        self._driver, self._compile = driver, compile_one
        self._pending: dict[str, futures.Future[bytes]] = {}
        self._binaries: dict[str, bytes] = {}
        self._functions: dict[str, Any] = {}

    def are_ready(self, sources: Iterable[str], waits: bool) -> bool:
        """Tell whether these have been compiled, and start on those that nobody has asked for yet.

        Raises ``CaptureError`` if one has failed. This deals with other threads, so those must not be paused.
        """
        wanted, pending = {source for source in sources if source not in self._binaries}, self._pending.copy()
        if new := wanted - pending.keys():
            pending |= compiler.in_background(self._compile, new)
            self._pending |= pending
        if futures.wait(map(pending.__getitem__, wanted), None if waits else 0).not_done:
            return False
        for source in wanted:
            self._binaries[source] = pending[source].result()
            self._pending.pop(source, None)
        return True

    def add(
        self, graph: Handle, source: str, blocks: int, threads: int, arguments: Sequence[bytes], after: list[Handle]
    ) -> Handle:
        """Add a node for a kernel that is ready."""
        if source not in self._functions:
            with self._driver.relaxed():
                self._functions[source] = self._driver.load(self._binaries[source], "fused")
        buffers = [ctypes.create_string_buffer(data, len(data)) for data in arguments]
        pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
        params = self._driver.kernel_params(_Shape(self._functions[source], threads), ctypes.addressof(pointers))
        params.gridDimX, params.gridDimY, params.gridDimZ = blocks, 1, 1
        return self._driver.add_kernel(graph, after, params)


@functools.cache
def kernels_on(driver: Driver, architecture: int) -> GeneratedKernels | None:
    """Return None if there is no compiler."""
    if compiler.version() is None:
        return None
    compiler.trim(folder := compiler.cache_folder())
    return GeneratedKernels(
        driver, functools.partial(compiler.cached, architecture=f"sm_{architecture}", folder=folder)
    )
