"""Torch views of Warp data. Importing this package imports torch."""

from graphcap.torch._array import TorchArray
from graphcap.torch._bridge import WarpBridge

__all__ = ["TorchArray", "WarpBridge"]
