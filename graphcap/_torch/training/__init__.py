"""Runs forward and backward passes as graphs. docs/architecture.md says how the parts fit."""

from graphcap._torch.training import backward as backward
from graphcap._torch.training import functions as functions
from graphcap._torch.training import handover as handover
from graphcap._torch.training import passes as passes
from graphcap._torch.training import segments as segments
