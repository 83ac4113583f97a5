"""Probes a spelling of the fuser's: torch and the generated kernel each do one op on hard data, and must agree."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from graphcap._ir.heard import TorchOp, View, views_in, with_views
from graphcap._torch import tensors

_ELEMENTS, _MOST_ROUNDS = 256, 32
"""An op with a small result is repeated on other data, until so many elements have been compared."""
_POOL = 1 << 14
_SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, 20.0, 89.0, -104.0, math.inf, -math.inf, math.nan]

Kernels = Callable[[Mapping[int, int]], Callable[[], object]]
"""Given the real address for each of a sample's buffers, returns a function that launches the sample's kernels."""


@functools.cache
def _pool(dtype: torch.dtype, device: torch.device, is_hard: bool) -> torch.Tensor:
    """Return test data. Ordinary numbers show how an op rounds, and the hard ones what it does at the edges."""
    random = np.random.default_rng(0)
    if dtype is torch.bool:
        return torch.from_numpy(random.random(_POOL) < (0.1 if is_hard else 0.7)).to(device)
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        low, high = (limits.min, limits.max) if is_hard else (max(limits.min, -9), 9)
        return torch.from_numpy(random.integers(low, high, _POOL, endpoint=True)).to(dtype).to(device)
    values, facts = random.standard_normal(_POOL) * 2, torch.finfo(dtype)
    if is_hard:
        edges = [*_SPECIAL, facts.max, facts.min, facts.tiny, facts.tiny * facts.eps, -facts.tiny / 3]
        values *= np.exp2(random.uniform(-1, 1, _POOL) ** 5 * min(math.log2(facts.max), 1000))
        values = np.where(random.random(_POOL) < 0.3, random.choice(edges, _POOL), values)
    return torch.from_numpy(values).to(dtype).to(device)


def agrees(sample: TorchOp, ranges: Mapping[View, tuple[int, int]], kernels: Kernels, device: torch.device) -> bool:
    """Tell whether both ways give the same bytes. ``ranges`` has the values that each index may take."""
    with tensors.outside_modes(), torch.no_grad(), torch._C._DisableAutocast():
        views = list(dict.fromkeys(views_in(sample[1:3])))
        memory = {
            view: torch.empty(view.span[1] - view.buffer.start, dtype=torch.uint8, device=device) for view in views
        }
        twins = {view: torch.empty_like(data) for view, data in memory.items()}
        launch = kernels({view.buffer.start: data.data_ptr() for view, data in twins.items()})
        rounds = 2 * min(math.ceil(_ELEMENTS / sample.outputs[0].size), _MOST_ROUNDS // 2)
        ours, theirs, random = [], [], np.random.default_rng(0)
        numbers = [item for item in sample.arguments if type(item) in (int, float) and math.isfinite(item)]
        for turn in range(rounds):
            for view, data in memory.items():
                _fill(flat := data.view(getattr(torch, view.dtype)), ranges.get(view), bool(turn % 2), random)
                if turn % 2 and numbers and view not in ranges:
                    _put_in(flat, numbers)
                twins[view].copy_(data)
            expected = _by_torch(sample, {view: _tensor(view, data) for view, data in memory.items()})
            launch()
            theirs.append(expected.reshape(-1).clone())
            ours.append(_tensor(sample.outputs[0], twins[sample.outputs[0]]).reshape(-1).clone())
        first, second = (torch.cat(side).view(torch.uint8) for side in (ours, theirs))
        return ours[0].dtype is theirs[0].dtype and torch.equal(first, second)


def _fill(flat: torch.Tensor, allowed: tuple[int, int] | None, is_hard: bool, random: np.random.Generator) -> None:
    if allowed is not None:
        flat.copy_(torch.from_numpy(random.integers(*allowed, len(flat))))
        return
    pool, start = _pool(flat.dtype, flat.device, is_hard), int(random.integers(_POOL // 2))
    if len(flat) > _POOL // 2:
        pool = pool.repeat(len(flat) // _POOL + 2)
    flat.copy_(pool[start : start + len(flat)])


def _put_in(flat: torch.Tensor, numbers: Sequence[float]) -> None:
    """Put an op's own numbers and their neighbours among its data, as only those show how it compares with them."""
    if flat.dtype.is_floating_point:
        steps = [1 + at * torch.finfo(flat.dtype).eps / 2 for at in range(-2, 3)]
        near = np.array([number * step for number in numbers for step in steps])
    else:
        near = np.array([(int(number) + at) % (1 << 64) for number in numbers for at in (-1, 0, 1)], np.uint64)
        near = near.view(np.int64)
    if len(near) <= len(flat) // 8:
        flat[: len(near)].copy_(torch.from_numpy(near).to(flat.dtype))


def _tensor(view: View, data: torch.Tensor) -> torch.Tensor:
    return data.view(getattr(torch, view.dtype)).as_strided(view.shape, view.strides, view.offset)


def _by_torch(sample: TorchOp, given: Mapping[View, torch.Tensor]) -> torch.Tensor:
    func, values = sample.overload, iter(with_views(sample.arguments, given.__getitem__))
    takes_numbers = torch._C._should_allow_numbers_as_tensors(sample.name)
    args, kwargs = list[Any](), dict[str, Any]()
    for argument in func._schema.arguments:
        value = given[sample.outputs[0]] if argument.is_out else next(values)
        if isinstance(value, int | float) and isinstance(argument.type, torch.TensorType) and not takes_numbers:
            value = torch.tensor(value, dtype=getattr(torch, sample.outputs[0].dtype), device="cpu")
        kwargs.update({argument.name: value}) if argument.kwarg_only else args.append(value)
    result = func(*args, **kwargs)
    return given[sample.outputs[0]] if sample.writes_operands else result[0] if isinstance(result, list) else result
