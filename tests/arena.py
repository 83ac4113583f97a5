"""Records a function's ops as if they ran in one arena that uses freed memory again, and runs what the fuser makes."""

import random
import weakref

import stand_in_compiler
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from graphcap._ir.footprints import Footprint
from graphcap._ir.heard import Buffer, TorchOp, View, Work, views_in, with_views
from graphcap._ir.ops import Op, Primitive, whole_footprint
from graphcap._lower.edges import dependencies
from graphcap._lower.fuse.source import THREADS
from graphcap._torch import schemas

_BLOCK = 64


class Torchs(Primitive):
    """Stands for torch's own kernel."""

    def __init__(self, footprint):
        super().__init__(None)
        self._footprint = footprint

    def footprint(self, op):
        return self._footprint


class Arena(TorchDispatchMode):
    def __init__(self, work, inputs, size=1 << 20):
        super().__init__()
        self.memory, self.works = torch.full((size,), 0x55, dtype=torch.uint8), []
        self._buffers, self._references = {}, []
        self.views = list(map(self._view_of, inputs))
        for view, tensor in zip(self.views, inputs, strict=True):
            self.tensor(view).copy_(tensor)
        with self:
            results = schemas.tensors_in(work(*inputs))
        self.views += map(self._view_of, results)
        self.expected = [*inputs, *results]
        self._references.clear()

    def _view_of(self, tensor):
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self._buffers:
            start = self.memory.data_ptr()
            for other in sorted(self._buffers.values(), key=lambda buffer: buffer.start):
                if start + storage.nbytes() <= other.start:
                    break
                start = other.end + -other.end % _BLOCK
            self._buffers[key] = Buffer(start, start + storage.nbytes())
            self._references.append(weakref.ref(storage, lambda _: setattr(self._buffers.pop(key), "is_live", False)))
        buffer, dtype = self._buffers[key], str(tensor.dtype).removeprefix("torch.")
        address = buffer.start + tensor.storage_offset() * tensor.itemsize
        return View(buffer, dtype, tensor.itemsize, tuple(tensor.shape), tensor.stride(), address)

    def _described(self, item):
        if isinstance(item, list | tuple):
            return tuple(map(self._described, item))
        return self._view_of(item) if isinstance(item, torch.Tensor) else item

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if schemas.does_work(func):
            arguments, written = (
                self._described(schemas.inputs_of(func, args, kwargs)),
                schemas.written_by(func, args, kwargs),
            )
            outputs = self._described(list({id(each): each for each in schemas.tensors_in(written, result)}.values()))
            footprint = Footprint(*(tuple(view.span for view in views) for views in (views_in(arguments), outputs)))
            heard = TorchOp(func.overloadpacket.__name__, arguments, outputs, bool(written), func)
            self.works.append(Work(Op(Torchs(footprint), ()), heard))
        return result

    def tensor(self, view):
        offset = (view.address - self.memory.data_ptr()) // view.itemsize
        return self.memory.view(getattr(torch, view.dtype)).as_strided(view.shape, view.strides, offset)

    def run(self, steps, seed=0):
        """Run the steps in some order that their footprints allow. Return the inputs and the results."""
        needs = dependencies(whole_footprint(step.op) if isinstance(step, Work) else step.footprint for step in steps)
        pick, done = random.Random(seed), set()
        while ready := [at for at, earlier in enumerate(needs) if at not in done and done.issuperset(earlier)]:
            done.add(at := pick.choice(ready))
            if isinstance(step := steps[at], Work):
                self._run_by_torch(step.heard)
            else:
                kernel = stand_in_compiler.CpuFunction(stand_in_compiler.compile_for_cpu(step.source))
                kernel.launch(b"".join(step.arguments), step.blocks, THREADS)
        return list(map(self.tensor, self.views))

    def _run_by_torch(self, op):
        values, outputs = iter(with_views(op.arguments, self.tensor)), list(map(self.tensor, op.outputs))
        args, kwargs = [], {}
        for argument in op.overload._schema.arguments:
            value = outputs[0] if argument.is_out else next(values)
            kwargs.update({argument.name: value}) if argument.kwarg_only else args.append(value)
        results = schemas.tensors_in(op.overload(*args, **kwargs))
        for output, result in () if op.writes_operands else zip(outputs, results, strict=True):
            output.copy_(result)
