"""Marks are found among a kernel's arguments, and numbers are put in their places."""

import contextlib
import ctypes
import math
import struct
import types

import numpy as np
import pytest

from graphcap._cuda.marks import MarkedKernels, new_marks
from graphcap.errors import CaptureError

LAYOUT = struct.Struct("<Qffffifdd")


def arguments_for(a, b, c):
    return LAYOUT.pack(0x7F00_0000_0200, a, b, -b, 1 / c, 7, a, c, a)


def kernel_with(marks):
    """Return the patcher of a graph with one kernel, and a list that gets its arguments at each update."""
    packed, updates = arguments_for(*marks[:3]), []
    argument = (ctypes.c_char * len(packed)).from_buffer_copy(packed)
    driver = types.SimpleNamespace(
        nodes_of=lambda graph: [(1, "MEMSET"), (2, "KERNEL")],
        copy_of_params=lambda node: (None, [argument], None),
        updater=lambda *_: lambda: (updates.append(bytes(argument)) or 0,),
        current=contextlib.nullcontext,
    )
    kernels = MarkedKernels(driver, 0, marks)
    kernels.connect(0)
    return kernels, updates


def test_marks_are_apart_in_every_precision():
    marks = new_marks(2000)
    assert len(set(np.float32([*marks, *(1 / mark for mark in marks)]))) == 4000


def test_each_form_of_a_number_is_written_in_its_precision_and_only_when_it_changes():
    kernels, updates = kernel_with(new_marks(3))
    assert all(map(kernels.patch, [(0.1, 2.5, 3.0), (0.1, 2.5, 3.0), (-7.0, 0.0, 1e-3)]))
    assert updates == [arguments_for(0.1, 2.5, 3.0), arguments_for(-7.0, 0.0, 1e-3)]


@pytest.mark.parametrize("numbers", [(math.nan, 1.0, 1.0), (1.0, math.inf, 1.0), (1.0, 1e39, 1.0), (1.0, 1.0, 0.0)])
def test_a_number_that_torch_may_treat_in_its_own_way_is_left_to_torch(numbers):
    kernels, updates = kernel_with(new_marks(3))
    assert [kernels.patch(each) for each in ((1.0, 2.0, 3.0), numbers, (1.0, 2.0, 3.0))] == [True, False, True]
    assert updates == [arguments_for(1.0, 2.0, 3.0)] * 2


def test_a_number_that_no_kernel_is_given_cannot_be_patched():
    with pytest.raises(CaptureError, match="not among the arguments"):
        kernel_with(new_marks(4))
