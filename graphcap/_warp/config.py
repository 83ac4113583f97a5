"""Guards ``wp.config``, which Warp's trusted functions read on the step's behalf."""

from collections.abc import Callable
from typing import Any

import warp as wp

from graphcap._cpython import objects

_OPTIONS = vars(wp.config)
_NOISY = ("print_launches", "verify_cuda", "verify_autograd_array_access")


def noisy_option() -> str | None:
    """Name a set option that makes Warp print or check at each launch, as a graph cannot, or return None."""
    return next((name for name in _NOISY if _OPTIONS.get(name)), None)


def config_check(constant: Callable[[Any], str]) -> str:
    """Return an expression that is true once any option is not what it is now."""
    options = {name: value for name, value in _OPTIONS.items() if not name.startswith("_")}
    values = tuple(_OPTIONS.values())
    word = objects.version_of(_OPTIONS)
    seen = [None if word is None else word.value]

    def unchanged() -> bool:
        version = None if word is None else word.value
        if tuple(_OPTIONS.values()) != values and not options.items() <= _OPTIONS.items():
            return False
        seen[0] = version
        return True

    differs = f"not {constant(unchanged)}()"
    return differs if word is None else f"{constant(word)}.value != {constant(seen)}[0] and {differs}"
