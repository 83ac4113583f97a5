"""Fuses a capture's ops with only those spellings that a probe has confirmed, and has the kernels compiled."""

import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from graphcap import _torch
from graphcap._cpython.interrupts import is_interrupt
from graphcap._cuda.generated import GeneratedKernels
from graphcap._ir.footprints import Footprint
from graphcap._ir.heard import TorchOp, Work
from graphcap._ir.ops import Op, Primitive
from graphcap._lower.fuse import Fused, fuse, samples
from graphcap._lower.fuse.source import THREADS, Kernel

log = logging.getLogger("graphcap")
_verdicts: "weakref.WeakKeyDictionary[GeneratedKernels, dict[Hashable, bool]]" = weakref.WeakKeyDictionary()
"""For each device, this says of each sample that has been probed whether the fuser gives torch's bits."""


class _Unfused(Primitive):
    """Stands for torch's own kernel in a probe, which never runs it."""

    def footprint(self, op: Op) -> Footprint:
        return Footprint()


def kernels_for(sample: TorchOp) -> list[Kernel]:
    return fuse([Work(Op(_Unfused(None), ()), sample)]).kernels  # type: ignore[arg-type]


class Proving:
    """The spellings are expected to hold, so their probes are compiled together with the kernels that use them."""

    def __init__(self, works: Sequence[Work], capturer: Any, generated: GeneratedKernels) -> None:
        self._works, self._capturer, self._generated = works, capturer, generated
        self._verdicts = _verdicts.setdefault(generated, {})
        self._samples: dict[int, tuple[Hashable, TorchOp]] = {}
        self._fuse()

    def _sample_of(self, op: TorchOp) -> tuple[Hashable, TorchOp]:
        if id(op) not in self._samples:
            sample = samples.sample_of(op)
            self._samples[id(op)] = samples.signature_of(sample), sample
        return self._samples[id(op)]

    def _fuse(self) -> None:
        self.fused: Fused = fuse(self._works, lambda op: self._verdicts.get(self._sample_of(op)[0], True))
        unknown = (self._sample_of(op) for op in self.fused.replaced)
        self._unproved = {signature: sample for signature, sample in unknown if signature not in self._verdicts}
        self._probes = {signature: kernels_for(sample) for signature, sample in self._unproved.items()}
        self._sources = {kernel.source for own in (self.fused.kernels, *self._probes.values()) for kernel in own}

    def is_compiled(self, waits: bool) -> bool:
        return self._generated.are_ready(self._sources, waits)

    def probe(self, most: int | None) -> bool:
        """Run at most so many probes, once all is compiled. Return whether that has left none."""
        left = [signature for signature in self._unproved if signature not in self._verdicts]
        for signature in left[:most]:
            self._verdicts[signature] = self._agrees(self._unproved[signature], self._probes[signature])
        return most is None or len(left) <= most

    def holds(self) -> bool:
        """Tell whether all probes have passed. If not, fuse again without the ops that have failed."""
        if not (holds := all(self._verdicts[self._sample_of(op)[0]] for op in self.fused.replaced)):
            self._fuse()
        return holds

    @property
    def unmatched(self) -> list[str]:
        """List the ops that stay torch's because their probes have failed."""
        return sorted({op.name for signature, op in self._samples.values() if not self._verdicts.get(signature, True)})

    def _agrees(self, sample: TorchOp, kernels: Sequence[Kernel]) -> bool:
        launcher, ranges = functools.partial(self._launcher, kernels), samples.index_ranges(sample)
        try:
            is_equal = bool(kernels) and _torch.probes.agrees(sample, ranges, launcher, self._capturer.device)
        except (RuntimeError, TypeError, IndexError) as error:
            if is_interrupt(error) or _torch.is_out_of_memory(error):
                raise
            log.debug("%s stays torch's, as its probe has raised %r", sample.overload, error)
            return False
        if not is_equal:
            log.debug("%s stays torch's, as its spelling gives other bits for %s", sample.overload, sample.arguments)
        return is_equal

    def _launcher(self, kernels: Sequence[Kernel], addresses: Mapping[int, int]) -> Callable[[], object]:
        def add(graph: Any) -> None:
            after: list[Any] = []
            for kernel in kernels:
                real = kernel._replace(pointers=list(map(addresses.__getitem__, kernel.pointers)))
                after = [self._generated.add(graph, real.source, real.blocks, THREADS, real.arguments, after)]

        return _torch.instances.graph_of(self._capturer, add)
