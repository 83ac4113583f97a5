"""Knows the calls by which torch runs the user's Python: of an ``autograd.Function``, a custom op or a transform."""

import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._library import custom_ops
from torch.autograd.function import BackwardCFunction

from graphcap._cpython.interrupts import Undoing
from graphcap._torch import autograd, schemas, tensors
from graphcap._torch.training.passes import current


class Parts(NamedTuple):
    """These attributes of ``owner`` hold the Python of a call's forward and backward pass."""

    owner: Any
    forward: Sequence[str]
    backward: Sequence[str]

    def own_methods(self) -> list[Any]:
        """List the methods of an ``autograd.Function`` that are not torch's defaults."""
        methods = ((name, getattr(self.owner, name)) for name in (*self.forward, *self.backward))
        return [method for name, method in methods if method is not getattr(torch.autograd.Function, name)]

    def code_of(self, names: Sequence[str]) -> set[types.CodeType]:
        functions = (getattr(self.owner, name) for name in names)
        return {function.__code__ for function in functions if type(function) is types.FunctionType}


def _is_apply(callee: Any) -> bool:
    """Return True for ``Function.apply``, which is written in Python up to torch 2.13, and in C from then on."""
    if type(callee) not in (types.MethodType, types.BuiltinMethodType) or not isinstance(cls := callee.__self__, type):
        return False
    apply = vars(torch.autograd.Function)["apply"]
    return issubclass(cls, torch.autograd.Function) and callee == apply.__get__(None, cls)


def parts_of(callee: Any) -> Parts | None:
    if _is_apply(callee):
        return Parts(callee.__self__, ("forward", "setup_context"), ("backward", "vjp"))
    if isinstance(callee, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        callee = custom_ops.OPDEFS.get("::".join(str(callee).split(".")[:2]))
    if type(callee) is custom_ops.CustomOpDef and len(callee._backend_fns) == 1:
        return Parts(callee, ("_init_fn", "_setup_context_fn"), ("_backward_fn",))
    return None


class FunctionCall:
    """A statement calls this in place of an ``autograd.Function``, a custom op or a transform."""

    def __init__(self, callee: Any) -> None:
        self._callee = callee
        self.is_hooked = True
        """It runs under the capture's hooks for saved tensors, which ``torch.func.grad`` would refuse."""
        self.finds_weights = False
        """Its Python may compute with weights that are none of its arguments."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recording = current.replay.recording
        with Undoing() as block:
            if recording is not None and not self.is_hooked:
                recording.record.saving().__exit__()
                block.undos.append(recording.record.saving().__enter__)
            if recording is not None and self.finds_weights:
                recording.give_proxies(block)
            return self._callee(*args, **kwargs)


def is_recorded(result: object) -> bool:
    return any(map(autograd.has_graph, schemas.tensors_in(result)))


def contexts_of(result: object) -> Iterator[Any]:
    with tensors.subclasses_disabled():
        nodes = [tensor.grad_fn for tensor in schemas.tensors_in(result)]
    return (node for node in nodes if isinstance(node, BackwardCFunction))
