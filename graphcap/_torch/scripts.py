"""Finds what a TorchScript function or method reads, and calls a method with other tensors for its module's own."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from graphcap._cpython.interrupts import Undoing

Path = tuple[str, ...]
"""These names lead from a scripted module to an attribute."""
_OPAQUE = ("prim::SetAttr", "prim::CallMethod", "prim::CallFunction", "prim::Print", "prim::fork")


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def has_python_ops(script: Any) -> bool:
    return any(node.kind() == "prim::PythonOp" for node in _nodes(script.inlined_graph))


def attributes_read_by(method: Any) -> list[Path] | None:
    """List the tensors and plain values that a method reads of its module, or return None if it does more with that."""
    graph = method.inlined_graph
    modules: dict[int, Path] = {next(graph.inputs()).unique(): ()}
    found: dict[Path, None] = {}
    for node in _nodes(graph):
        if node.kind() == "prim::GetAttr" and (owner := modules.get(node.input().unique())) is not None:
            value = read(method, path := (*owner, node.s("name")))
            if isinstance(value, torch._C.ScriptModule):
                modules[node.output().unique()] = path
            elif isinstance(value, torch.Tensor | int | float | str | None):
                found[path] = None
            else:
                return None
        elif node.kind() in _OPAQUE or any(given.unique() in modules for given in node.inputs()):
            return None
    return list(found)


def read(method: Any, path: Path) -> Any:
    return functools.reduce(lambda module, name: module.getattr(name), path, method.owner)


class MethodCall:
    """A statement calls this, as a capture gives it proxies and buffers for the tensors of the method's module."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths

    def __call__(self, method: Any, held: Sequence[torch.Tensor], /, *args: Any, **kwargs: Any) -> Any:
        with Undoing() as block:
            for path, tensor in zip(self._paths, held, strict=True):
                module, name = read(method, path[:-1]), path[-1]
                if (own := module.getattr(name)) is not tensor:
                    block.undos.append(functools.partial(module.setattr, name, own))
                    module.setattr(name, tensor)
            return method(*args, **kwargs)
