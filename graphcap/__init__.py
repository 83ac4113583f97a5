"""CUDA graphs for unchanged Warp and PyTorch steps, with the results of eager execution."""

from graphcap._context.scopes import CaptureClass, conditional, disabled, lowering, unconditional, verify
from graphcap._context.streams import StreamPolicy, register_stream_policy
from graphcap._loops.context import LaunchContext
from graphcap._loops.decorator import bounded_loop
from graphcap._report.explain import explain
from graphcap._report.report import report
from graphcap._report.stats import invalidate, stats
from graphcap._stage.decorator import GraphCache, captured
from graphcap.errors import (
    CaptureError,
    FallbackWarning,
    GraphcapError,
    GraphcapWarning,
    LoweringError,
    NotCapturableError,
    RebindAfterCaptureWarning,
    RecaptureWarning,
    SharedStageError,
    VerificationError,
)

__all__ = [
    "CaptureClass",
    "CaptureError",
    "FallbackWarning",
    "GraphCache",
    "GraphcapError",
    "GraphcapWarning",
    "LaunchContext",
    "LoweringError",
    "NotCapturableError",
    "RebindAfterCaptureWarning",
    "RecaptureWarning",
    "SharedStageError",
    "StreamPolicy",
    "VerificationError",
    "bounded_loop",
    "captured",
    "conditional",
    "disabled",
    "explain",
    "invalidate",
    "lowering",
    "register_stream_policy",
    "report",
    "stats",
    "unconditional",
    "verify",
]
