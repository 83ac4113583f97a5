"""Takes an instruction over: one of its operands is exchanged for an object that answers whatever it is asked."""

from collections.abc import Callable
from typing import Any

from graphcap._cpython import frames
from graphcap._cpython.events import called_back

_ASKED = """call getitem setitem neg pos invert bool iter format contains lt le eq ne gt ge add sub mul matmul truediv
    floordiv mod pow lshift rshift and or xor getattribute setattr""".split()


class _Answer:
    __slots__ = ("work",)
    work: Callable[[], Any]


@called_back
def _answer(self: _Answer, *_: object, **__: object) -> Any:
    return object.__getattribute__(self, "work")()


for _name in _ASKED:
    setattr(_Answer, f"__{_name}__", _answer)


def answer(slot: int, work: Callable[[], Any]) -> None:
    """Have the instruction that is about to use this slot call ``work`` instead, and take that for its result."""
    stand_in = _Answer()
    object.__setattr__(stand_in, "work", work)
    frames.replace(slot, stand_in)
