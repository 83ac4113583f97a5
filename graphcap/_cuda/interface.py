"""All that graphcap asks of the CUDA driver in order to build, patch, time and launch a graph."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, SupportsInt

Handle = SupportsInt
"""A handle stands for a graph, a node or an executable graph. Only the driver knows what is inside."""


class KernelShape(Protocol):
    function: Any
    block_dim: int
    shared_bytes: int


class KernelParams(Protocol):
    """The driver copies these parameters, and the arguments that they point at, when a node is added or updated."""

    gridDimX: int
    gridDimY: int
    gridDimZ: int


class Timer(Protocol):
    def timed(self, work: Callable[[], object]) -> Callable[[], float | None]:
        """Call ``work``. Return a function that gives its seconds on the current stream, or None until it is done."""


class Driver(Timer, Protocol):
    """Builds one device's graphs. ``after`` lists the nodes that a new one waits for. Failures are ``CaptureError``."""

    def current(self) -> AbstractContextManager[object]:
        """Return the scope in which graphs are built."""

    def relaxed(self) -> AbstractContextManager[object]:
        """Return a scope in which this thread may load modules and allocate while a capture is open."""

    def new_graph(self) -> Handle: ...

    def clone(self, graph: Handle) -> tuple[Handle, Callable[[Handle], Handle]]:
        """Return a copy of a graph, and a function that gives the copy of each of its nodes."""

    def remove_node(self, graph: Handle, node: Handle) -> None: ...

    def load(self, binary: bytes, name: str) -> Any:
        """Load a compiled module for good, and return its kernel of this name."""

    def kernel_params(self, kernel: KernelShape, arguments: int) -> KernelParams:
        """Describe a launch. ``arguments`` is the address of an array with one pointer for each parameter."""

    def copy_of_params(self, node: Handle) -> tuple[KernelParams, Sequence[Any], object]:
        """Describe a kernel node's launch. Also return a buffer for each argument, and what must be kept with those."""

    def add_kernel(self, graph: Handle, after: list[Handle], params: KernelParams) -> Handle: ...

    def new_condition(self, graph: Handle) -> int:
        """Make a value for a kernel to set and a conditional node to read. It is 0 at the start of each launch."""

    def add_conditional(self, graph: Handle, after: Handle, condition: int, repeats: bool) -> tuple[Handle, Handle]:
        """Add an if or while node, and return it with the empty graph that is its body."""

    def add_work(
        self, graph: Handle, after: list[Handle], work: Callable[[int | None], object], in_body: bool = False
    ) -> list[Handle]:
        """Add whatever ``work`` puts on the stream that it is given, and return the last nodes.

        With ``in_body``, Warp sees that the graph is a conditional's body, where nothing may be allocated.
        """

    def move_upload(self, node: Handle, keep: Callable[[bytes], int]) -> None:
        """Make a node that copies from the host read from ``keep(data)``, where ``data`` is its source's bytes now."""

    def add_graph(self, graph: Handle, after: list[Handle], child: Handle) -> Handle: ...

    def nodes_of(self, graph: Handle) -> list[tuple[Handle, str]]:
        """List each top-level node of a graph, with the driver's name for its type."""

    def dependencies_of(self, node: Handle) -> list[Handle]: ...

    def add_edges(self, graph: Handle, edges: Sequence[tuple[Handle, Handle]]) -> None:
        """Have the second node of each pair wait for the first."""

    def take_copy(self, graph: Handle, node: Handle) -> tuple[int, int, int] | None:
        """If a node is one plain copy on the device, remove it, and return its target, size and source."""

    def frontier(self, stream: Any) -> tuple[Handle, list[Handle]]:
        """Return the graph that a stream is capturing into, and the nodes that its next node would wait for."""

    def set_frontier(self, stream: Any, nodes: list[Handle]) -> None: ...

    def instantiate(self, graph: Handle, stream: int | None) -> Handle: ...

    # The next two are on the path of every call, so they hand out the driver's own functions, with nothing around them.

    def launcher(self, executable: Handle) -> Callable[[int | None], bool]:
        """Return a function that launches the graph on a stream, and tells whether that worked."""

    def updater(self, executable: Handle, node: Handle, params: KernelParams) -> Callable[[], Sequence[object]]:
        """Return a function that gives a kernel node the current ``params``. Its result begins with any error."""

    def destroy(self, graph: Handle | None, executable: Handle | None = None) -> None: ...
