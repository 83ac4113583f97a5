"""Says which attributes of an opaque object the tracer may let a step look up."""

import _random
import _thread
import types

import numpy as np

from graphcap._guards.kinds import package_of
from graphcap._rules.of_host import DIGESTS, FILES
from graphcap._rules.of_numpy import GENERATORS
from graphcap._rules.of_torch import is_reducer

_WITH_HOST_METHODS = (_random.Random, *GENERATORS, *FILES, *DIGESTS, _thread.RLock, _thread.LockType)


def has_host_methods(value: object) -> bool:
    """Return True if looking a method up on an opaque object is harmless, as the call will be judged anyway."""
    return type(value) is np.ndarray or issubclass(type(value), _WITH_HOST_METHODS) or is_reducer(value)


def describes_a_device(value: object) -> bool:
    """Return True for torch's record of a GPU, which never changes. Autocast asks it whether bfloat16 works."""
    return type(value).__name__ == "_CudaDeviceProperties" and package_of(value) == "torch"


def is_getter(owner: object, descriptor: object) -> bool:
    """Return True if native code alone reads this attribute of an opaque object."""
    is_known = package_of(owner) in ("builtins", "torch", "weakref") and not describes_a_device(owner)
    if type(owner) is np.ndarray or is_known:
        return False
    if type(descriptor) is property:
        return descriptor.fget is not None and type(descriptor.fget) is not types.FunctionType
    return type(descriptor) in (types.GetSetDescriptorType, types.MemberDescriptorType)
