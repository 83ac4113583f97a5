"""Torch views of Warp data. Importing this package imports torch."""

from graphcap.torch._array import TorchArray
from graphcap.torch._bridge import WarpBridge
from graphcap.torch._graph import graph

__all__ = ["TorchArray", "WarpBridge", "graph"]
