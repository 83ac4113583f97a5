"""The RL environment of ``examples/``, and the ways to run it without graphcap. All of them share its arrays."""

import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import warp as wp
from harness import hand_capture

EXAMPLE = Path(__file__).parents[1] / "examples" / "torch_environment.py"

_spec = importlib.util.spec_from_file_location(EXAMPLE.stem, EXAMPLE)
_example = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_example)
Environment = _example.Environment

_FIELDS = ("ctrl", "qpos", "qvel", "time")
_streams = []
"""Warp forgets a torch stream for the whole process when a wrapper of it dies, so none may."""


class Plain(Environment):
    """Eager, on plain tensors."""

    step = Environment.step.__wrapped__

    def __init__(self, env):
        vars(self).update(vars(env))
        self.data = SimpleNamespace(**{name: wp.to_torch(getattr(env.d, name)) for name in _FIELDS})
        self.episode = SimpleNamespace(**{name: wp.to_torch(array) for name, array in vars(env.flags).items()})

    def reset_if_any(self):
        self.reset()


class PhysicsGraph(Plain):
    """The usual way: a graph for the physics, and torch eager."""

    def __init__(self, env):
        super().__init__(env)
        self.simulate = hand_capture(self.simulate)


class OneGraph(Plain):
    """The whole step in a graph that torch owns and Warp joins, with static inputs and outputs. CUDA only."""

    def __init__(self, env, action):
        super().__init__(env)
        self.action, self.graph = action.clone(), torch.cuda.CUDAGraph()
        side = torch.cuda.Stream(action.device)
        stream = wp.stream_from_torch(side)
        _streams.append(stream)
        torch.cuda.synchronize(action.device)
        with wp.ScopedStream(stream), torch.cuda.stream(side):
            super().step(self.action)  # cuBLAS sets itself up on each stream's first use
            with (
                torch.cuda.graph(self.graph, stream=side),
                wp.ScopedCapture(stream=stream, force_module_load=False, external=True) as self.capture,
            ):
                self.results = super().step(self.action)
        torch.cuda.synchronize(action.device)

    def reset_if_any(self):
        wp.capture_if(self.flags.any_done, self.reset)

    def step(self, action):
        self.action.copy_(action)
        self.graph.replay()
        return self.results
