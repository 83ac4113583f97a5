"""Fuses a capture's ops with only those spellings that a probe has confirmed, and has the kernels compiled."""

import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from graphcap import _torch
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
        probes = (kernel for sample in self._unproved.values() for kernel in kernels_for(sample))
        self._sources = {kernel.source for kernel in (*self.fused.kernels, *probes)}

    def is_compiled(self, waits: bool) -> bool:
        return self._generated.are_ready(self._sources, waits)

    def prove(self) -> bool:
        """Run the probes, once all is compiled. If one fails, fuse again without that op and return False."""
        for signature, sample in self._unproved.items():
            if signature not in self._verdicts:
                self._verdicts[signature] = self._agrees(sample)
        if not (holds := all(self._verdicts[self._sample_of(op)[0]] for op in self.fused.replaced)):
            self._fuse()
        return holds

    @property
    def unmatched(self) -> list[str]:
        """List the ops that stay torch's because their probes have failed."""
        return sorted({op.name for signature, op in self._samples.values() if not self._verdicts.get(signature, True)})

    def _agrees(self, sample: TorchOp) -> bool:
        try:
            ranges, device = samples.index_ranges(sample), self._capturer.device
            is_equal = bool(kernels_for(sample)) and _torch.probes.agrees(sample, ranges, self._launcher, device)
        except (RuntimeError, TypeError, IndexError) as error:
            if _torch.is_out_of_memory(error):
                raise
            log.debug("the probe of %s has raised %r", sample.overload, error)
            return False
        if not is_equal:
            log.debug("%s stays torch's, as its spelling gives other bits: %s", *samples.signature_of(sample))  # type: ignore[misc]
        return is_equal

    def _launcher(self, sample: TorchOp) -> Callable[[], object]:
        def add(kernels: Sequence[Kernel], graph: Any) -> None:
            after: list[Any] = []
            for source, blocks, arguments, *_ in kernels:
                after = [self._generated.add(graph, source, blocks, THREADS, arguments, after)]

        kernels = kernels_for(sample)
        self._generated.are_ready((kernel.source for kernel in kernels), waits=True)
        return _torch.instances.graph_of(self._capturer, functools.partial(add, kernels))
