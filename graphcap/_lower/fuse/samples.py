"""Describes the *probe* of an op: the same op on test data, by torch's kernel and by the fuser's."""

import itertools
from collections.abc import Hashable
from typing import Any

from graphcap._ir.heard import Buffer, TorchOp, View, views_in, with_views
from graphcap._lower.fuse import table

LENGTH = 4096
"""A pointwise op is probed on vectors of this length."""
_SPACING = 1 << 32
_TAKE_A_SHAPE = frozenset("zeros ones full new_zeros new_ones new_full".split())


def sample_of(op: TorchOp) -> TorchOp:
    """Return the op to probe. Its buffers lie far apart, at addresses that stand for real ones."""
    if op.name.startswith("_foreach_"):
        lists = (item[:1] if type(item) is tuple else item for item in op.arguments)
        op = op._replace(arguments=tuple(lists), outputs=op.outputs[:1])
    starts, places = itertools.count(_SPACING, _SPACING), dict[View, View]()
    is_pointwise = table.is_pointwise(op.name)
    are_scalars = table.is_a_formula(op.name) and not any(view.shape for view in op.outputs)
    if takes_a_shape := op.name in _TAKE_A_SHAPE:
        op = op._replace(arguments=tuple([(LENGTH,) if type(item) is tuple else item for item in op.arguments]))

    def placed(view: View) -> View:
        if view not in places:
            is_a_vector = takes_a_shape or (is_pointwise and (view.shape or are_scalars))
            layout = view._replace(shape=(LENGTH,), strides=(1,)) if is_a_vector else view
            layout = layout._replace(address=(start := next(starts)))
            places[view] = layout._replace(buffer=Buffer(start, max(layout.span[1], start + 1)))
        return places[view]

    return op._replace(arguments=with_views(op.arguments, placed), outputs=with_views(op.outputs, placed))


def signature_of(sample: TorchOp) -> Hashable:
    """Return what is equal for two samples if one probe stands for both. It tells 1 from 1.0, and 0.0 from -0.0."""
    return sample.overload, repr(with_views((sample.arguments, sample.outputs), lambda view: view[1:5]))


def index_ranges(sample: TorchOp) -> dict[View, tuple[int, int]]:
    """Return the values that each operand may have which is an index."""
    checks: list[Any] = [each.value.data for each in table.spell(sample) or () if each.target is None]
    ranges: dict[View, tuple[int, int]] = {}
    for index, low, high in checks:
        view = next(view for view in views_in(sample.arguments) if view.buffer is index.buffer)
        old_low, old_high = ranges.get(view, (low, high))
        ranges[view] = max(low, old_low), min(high, old_high)
    return ranges
