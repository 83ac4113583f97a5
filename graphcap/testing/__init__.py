"""Assertions, a probe and Hypothesis strategies for testing your own steps and loops."""

from graphcap._loops.loop import LoopRecord
from graphcap.testing._assertions import assert_absorbing, assert_lowerings_agree, assert_matches_eager
from graphcap.testing._probe import probe_loops, reset
from graphcap.testing._strategies import LoopShape, loop_shapes

__all__ = [
    "LoopRecord",
    "LoopShape",
    "assert_absorbing",
    "assert_lowerings_agree",
    "assert_matches_eager",
    "loop_shapes",
    "probe_loops",
    "reset",
]
