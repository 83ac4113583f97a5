"""Makes wrapt's function wrappers safe to pickle and copy."""

import copy
import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any, SupportsIndex

import wrapt

from graphcap._context.ownership import Ownership
from graphcap._torch.uncompiled import uncompiled


@uncompiled
def _uncompilable(*args: object, **kwargs: object) -> None:
    """``torch.compile`` would take a wrapper for the function in it. Shown this function, it leaves the call alone."""


class _Bound(wrapt.BoundFunctionWrapper):  # type: ignore[misc]
    @property
    def _torchdynamo_inline(self) -> Any:
        return self._self_parent._torchdynamo_inline

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self._self_instance is None:
            parent = self._self_parent
            if parent._is_global():  # pickle's own way wants the same object from each look-up
                return pkgutil.resolve_name, (f"{parent.__module__}:{parent.__qualname__}",)
            return parent.__reduce_ex__(protocol)
        return getattr, (self._self_instance, self.__name__)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        instance = self._self_instance
        if instance is None or isinstance(instance, type):
            return self
        return self._self_parent.__get__(copy.deepcopy(instance, memo), type(instance))


class Wrapper(wrapt.FunctionWrapper):  # type: ignore[misc]
    """Wraps a decorated callable. A copy is decorated anew, so it shares no graph with the original."""

    __bound_function_wrapper__ = _Bound

    @property
    def _torchdynamo_inline(self) -> Any:
        return _uncompilable

    @classmethod
    def make(
        cls, function: Any, call: Callable[..., Any], again: Callable[[Any, Any], Any], options: object
    ) -> "Wrapper":
        """Wrap a function. A copy calls ``again(function, options)``, which must decorate it in the same way."""
        if not callable(function) and not isinstance(function, classmethod):
            raise TypeError(f"expected a function or another callable, not {type(function).__name__}")
        wrapper = cls(function, call)
        wrapper._self_again = (again, options)
        wrapper._self_ownership = Ownership(wrapper) if type(function) is types.MethodType else None
        return wrapper

    def _name_in_owner(self) -> str | None:
        return None if self._self_ownership is None else self._self_ownership.find_name()

    def _is_global(self) -> bool:
        path = getattr(self.__wrapped__, "__qualname__", "").split(".")
        module = sys.modules.get(getattr(self.__wrapped__, "__module__", ""))
        return functools.reduce(lambda owner, name: inspect.getattr_static(owner, name, None), path, module) is self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        again, options = self._self_again
        if self._is_global() and "." not in self.__qualname__:
            return self.__wrapped__.__qualname__
        return _restored, (again, self.__wrapped__, options, self._name_in_owner())

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        again, options = self._self_again
        if self._is_global():
            return self
        return _restored(again, copy.deepcopy(self.__wrapped__, memo), options, self._name_in_owner())


def _restored(again: Callable[[Any, Any], Any], function: Any, options: object, name: str | None) -> Any:
    """Decorate the copy of a function. Pickles name this function, so it must stay where it is.

    A wrapper that was the attribute ``name`` of its own object, and is copied without it, brings a copy of the object
    along. That copy gets a wrapper of its own, so that this one is free to serve whichever object it is put into.
    """
    wrapper = again(function, options)
    if name is not None and wrapper._self_ownership is not None:
        wrapper._self_ownership.name = name
        if type(vars(function.__self__).get(name)) is Wrapper:
            vars(function.__self__)[name] = again(function, options)
    return wrapper


def as_method(function: Any, instance: object) -> Any:
    """Return a real method for the opaque proxy that wrapt hands over in a call such as ``Class.method(instance)``."""
    if type(function) is wrapt.PartialCallableObjectProxy and instance is not None:
        return types.MethodType(function.__wrapped__, instance)
    return function


def handler_of(function: Any) -> tuple[Any, Any]:
    """Return what a decorated callable calls and the instance that it is bound to, or (None, None) for any other."""
    function = function.__func__ if type(function) is types.MethodType else function
    while issubclass(type(function), (wrapt.FunctionWrapper, wrapt.BoundFunctionWrapper)):
        handler = getattr(function._self_wrapper, "__self__", None)
        if handler is not None:
            inner = function.__wrapped__
            return handler, inner.__self__ if type(inner) is types.MethodType else None
        function = function.__wrapped__
    return None, None
