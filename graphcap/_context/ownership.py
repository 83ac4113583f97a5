"""Keeps ``obj.step = captured(obj.step)`` from acting on the wrong object.

Such a wrapper is bound to ``obj`` for good, and Python does not tell it through which object it was reached. If the
attributes of ``obj`` are given to another object, by ``copy.copy`` or by a library that saves and restores them one by
one, that object's ``step`` would go on acting on ``obj``, or on a hidden copy of it.

No hook runs when that happens, but the wrapper gains a reference. So a call that finds a new reference count asks the
garbage collector which objects hold the wrapper.
"""

import gc
import inspect
import types
import weakref
from typing import Any

from graphcap._ir.causes import Code, Severity
from graphcap._ir.listener import needs_host
from graphcap.errors import SharedStageError

_WITH_ONE_HOLDER = 3
"""The references of the holder, of the caller, and of the code that counts them."""
_MOST_SEARCHES = 32
"""A search walks the whole heap, and a program may collect references to a wrapper without end."""


def _attributes(instance: object) -> dict[str, Any]:
    return vars(instance) if type(instance).__dictoffset__ and not isinstance(instance, type) else {}


def name_in(owner: object, wrapper: object) -> str | None:
    """Return the attribute in which an object keeps a wrapper, if there is one."""
    return next((name for name, value in list(_attributes(owner).items()) if value is wrapper), None)


def _holders(wrapper: object, name: str, owner: object) -> list[object]:
    """Find the instances of the owner's class, of its subclasses or of its bases that keep a wrapper under a name.

    Objects with one ``__dict__`` between them have the same state, and count as one.
    """
    cls, referrers = type(owner), gc.get_referrers(wrapper)
    if namespaces := [each for each in referrers if type(each) is dict and each.get(name) is wrapper]:
        referrers += gc.get_referrers(*namespaces)
    related = [each for each in referrers if cls in type(each).__mro__ or type(each) in cls.__mro__]
    holders = (each for each in (*related, owner) if _attributes(each).get(name) is wrapper)
    return list({id(_attributes(each)): each for each in holders}.values())


def _method_of(holder: object, method: types.MethodType) -> types.MethodType:
    """Return the holder's own version of another object's method."""
    function, name = method.__func__, getattr(method, "__name__", "")
    if inspect.getattr_static(type(method.__self__), name, None) is function:
        function = inspect.getattr_static(type(holder), name, function)
    return types.MethodType(function, holder)


class Ownership:
    """Watches who holds the wrapper of a bound method."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper: weakref.ref[Any] = weakref.ref(wrapper)
        self.checked: set[int] = set()
        """The wrapper's reference counts at which nothing was wrong."""
        self.name: str | None = None
        """The attribute of the method's object in which the wrapper is kept, or was when it was saved."""

    def find_name(self) -> str | None:
        wrapper: Any = self.wrapper()
        self.name = name_in(wrapper.__wrapped__.__self__, wrapper) or self.name
        return self.name

    def check(self, references: int) -> types.MethodType:
        """Return the method to call. A wrapper that has moved to another object is bound to that one from now on."""
        wrapper: Any = self.wrapper()
        method: types.MethodType = wrapper.__wrapped__
        owner, name = method.__self__, self.find_name()
        if len(self.checked) >= _MOST_SEARCHES:
            return method
        if name is not None and (references > _WITH_ONE_HOLDER or _attributes(owner).get(name) is not wrapper):
            if len(holders := _holders(wrapper, name, owner)) > 1:
                del holders
                gc.collect()  # a copy that is dead does no harm
                holders = _holders(wrapper, name, owner)
            if len(holders) > 1:
                raise _shared(method, name, len(holders))
            if holders and holders[0] is not owner:
                needs_host(Code.CALLS, f"{name}, which has moved to another object", severity=Severity.EAGER)
                method = wrapper.__wrapped__ = _method_of(holders[0], method)
                self.checked.clear()
        self.checked.add(references)
        return method


def _shared(method: types.MethodType, name: str, count: int) -> SharedStageError:
    cls = type(method.__self__).__name__
    path = f"{cls}.{getattr(method, '__name__', name)}"
    return SharedStageError(
        f"{count} {cls} objects share the attribute {name!r}, as after a shallow copy. It is a decorated method of "
        "just one of them, and cannot tell which is meant. Delete that attribute, and decorate the class instead: "
        f"{path} = graphcap.captured({path})"
    )
