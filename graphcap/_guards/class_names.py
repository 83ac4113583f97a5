"""Tells whether a class has gained an attribute that could change what a step does, though the step never names it.

Python looks unseen for special methods and properties. Libraries also leave notes of their own on classes, as
``torch.compile`` and ``pickle`` do, and those matter only to code that reads them, which has its own checks.
"""

from typing import Any

_CACHE_OF_COPYREG = "__slotnames__"


class ClassNames:
    def __init__(self, names: dict[str, Any]) -> None:
        self._traced, self._harmless_size = frozenset(names), len(names)

    def differ(self, names: dict[str, Any]) -> bool:
        """Judge the class's ``__dict__``, whose size is no longer the traced one."""
        if len(names) != self._harmless_size:
            gained = [(name, value) for name, value in list(names.items()) if name not in self._traced]
            if len(names) != len(self._traced) + len(gained) or not all(_is_harmless(*item) for item in gained):
                return True
            self._harmless_size = len(names)
        return False


def _is_harmless(name: object, value: object) -> bool:
    """No protocol asks for a private name, and only a data descriptor comes before an instance's own attribute."""
    is_private = type(name) is str and name.startswith("_") and (not name.endswith("_") or name == _CACHE_OF_COPYREG)
    return is_private and not hasattr(type(value), "__set__") and not hasattr(type(value), "__delete__")
