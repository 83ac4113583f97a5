"""Notices a step's first op on a version of torch that graphcap does not support, and lets the step run eagerly.

This needs only ``support.TRIPWIRE_INTERNALS``, so a step that leaves torch alone replays and follows beside any
version.
"""

import functools
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from graphcap import _torch
from graphcap._ir.listener import run_in_order


class LightMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """This dispatch mode needs no other internal of torch's."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import all of dynamo

    def enter(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]

    @property
    def is_innermost(self) -> bool:
        return _get_current_dispatch_mode() is self

    def leave(self) -> None:
        # While an op is being dispatched the mode is off the stack. The recorder closes once more after the step.
        if self.is_innermost:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]


class Tripwire(LightMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        _torch.refuses()
        return run_in_order(functools.partial(func, *args, **kwargs or {}))
